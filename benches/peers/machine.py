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


def output(*command: str) -> str:
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True).splitlines()[0]


def peer_versions() -> dict[str, str]:
    crates = re.findall(r'(\S+) = .*"=(.*?)"', Path("benches/peers/Cargo.toml").read_text())
    rocksdb = re.findall(r'"librocksdb-sys"\nversion = ".*\+(.*)"', Path("benches/peers/Cargo.lock").read_text())
    libraries = {"librocksdb": rocksdb[0], "libsqlite3": output("pkg-config", "--modversion", "sqlite3")}
    return dict(crates) | libraries | {"chronicle-queue": pom_version("chronicle", "artifact")}


def host(work: Path) -> dict[str, object]:
    cpus = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "date": date.today().isoformat(),
        "kernel": platform.release(),
        "cpu": f"{len(cpus)} x {cpus[0]}" if cpus else platform.machine(),
        "root": output("findmnt", "-n", "-o", "FSTYPE", "-T", str(work)),
        "xfs": "an image on the root filesystem, loop-mounted",
        "rustc": output("rustc", "--version"),
        "java": output("java", "-version"),
        "rocketmq": [rocketmq_version(profile) for profile in ("v5", "v4")],
    }
