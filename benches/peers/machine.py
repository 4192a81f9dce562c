"""The machine and the versions that a report was measured with."""

import platform
import re
import subprocess
from datetime import date
from pathlib import Path


def pom_version(profile: str, name: str) -> str:
    pattern = f"<id>{profile}</id>.*?<{name}.version>(.*?)<"
    return str(re.findall(pattern, Path("interop/pom.xml").read_text(), re.DOTALL)[0])


def rocketmq_version(profile: str) -> str:
    return pom_version(profile, "rocketmq")


def host(work: Path) -> dict[str, object]:
    def output(*command: str) -> str:
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True).splitlines()[0]

    cpus = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    crates = re.findall(r'(\S+) = .*"=(.*?)"', Path("benches/peers/Cargo.toml").read_text())
    return {
        "date": date.today().isoformat(),
        "kernel": platform.release(),
        "cpu": f"{len(cpus)} x {cpus[0]}" if cpus else platform.machine(),
        "root": output("findmnt", "-n", "-o", "FSTYPE", "-T", str(work)),
        "xfs": "an image on the root filesystem, loop-mounted",
        "rustc": output("rustc", "--version"),
        "java": output("java", "-version"),
        "rocketmq": [rocketmq_version(profile) for profile in ("v5", "v4")],
        "peers": dict(crates) | {"chronicle-queue": pom_version("chronicle", "artifact")},
    }
