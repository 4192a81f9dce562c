"""The peak anonymous memory of a running process, in MiB."""

import re
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

Sample = Callable[[int], dict[str, float]]


def all_as_heap(pid: int) -> dict[str, float]:
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return {"heap_mib": int(found[1]) / 1024} if found else {}


def heap_and_pool(pid: int) -> dict[str, float]:
    """The direct path's pool is the mappings that ask for huge pages. Reading them walks the page tables."""
    sizes = {"heap_mib": 0.0, "pool_mib": 0.0}
    mappings = Path(f"/proc/{pid}/smaps").read_text()
    for kib, flags in re.findall(r"^Anonymous:\s*(\d+).*?^VmFlags:([^\n]*)", mappings, re.DOTALL | re.MULTILINE):
        sizes["pool_mib" if "hg" in flags.split() else "heap_mib"] += int(kib) / 1024
    return sizes


def watch(process: subprocess.Popen[bytes], sample: Sample, timeout: float) -> tuple[bytes, dict[str, float]]:
    """Samples a process until it ends, and returns its output and the peaks. It is killed after `timeout`."""
    peaks: dict[str, float] = {}
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=0.05)[0], peaks
        with suppress(ProcessLookupError):
            for name, size in sample(process.pid).items():
                peaks[name] = max(size, peaks.get(name, 0))
    process.kill()
    raise subprocess.TimeoutExpired(process.args, timeout)
