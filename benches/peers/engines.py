"""One run of uringlog or of a Rust peer. Every run gets an empty directory, and returns its figures by name."""

import json
import os
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import memory

Figures = dict[str, float]
MIB = 1 << 20
URINGLOG = "target/release/uringlog"
PEERS = "target/peers/release/peers"
# What a record of uringlog holds besides its body, with the benchmark's topic, tag and key. RocketMQ's is similar.
RECORD_OVERHEAD = 144
# A run that takes this much longer than it was asked to has hung.
GRACE_SECONDS = 30


@dataclass(frozen=True)
class Load:
    """The segment size is small enough for each run to roll. With `retain`, older segments are deleted."""

    segment: int
    durable: bool = True
    size: int = 1024
    threads: int = 1
    in_flight: int = 1
    rate: int = 0
    retain: int = 0
    read: int = 0

    def words(self, store: Path, warmup: float, seconds: float) -> str:
        """The load as the Rust and Java peers take it."""
        return (
            f"dir={store} durable={int(self.durable)} size={self.size} threads={self.threads}"
            f" inflight={self.in_flight} rate={self.rate} segment={self.segment} retain={self.retain}"
            f" read={self.read} warmup={warmup} seconds={seconds}"
        )


def figures(report: dict[str, Any]) -> Figures:
    if report.get("errors") or report.get("verified") is False:
        raise RuntimeError(f"the run failed: {report}")
    flat = {name: value for name, value in report.items() if type(value) in (int, float)}
    for kind in ("ack_us", "append_us"):
        flat |= {f"{kind}.{name}": value for name, value in report.get(kind, {}).items()}
    return flat


def clear(store: Path) -> None:
    """Removes a store, and waits until its filesystem has finished with that."""
    shutil.rmtree(store, ignore_errors=True)
    os.sync()


def rust_peer(engine: str, store: Path, load: Load, settings: str, warmup: float, seconds: float) -> Figures:
    command = [PEERS, engine, *load.words(store, warmup, seconds).split(), *settings.split()]
    return figures(json.loads(subprocess.check_output(command, timeout=warmup + seconds + GRACE_SECONDS)))


def uringlog(
    store: Path, load: Load, flags: str, warmup: float, seconds: float, under: str = "", split_pool: bool = False
) -> Figures:
    """`under` is a command to run it in. The direct path reports its heap only with `split_pool`, which slows it."""
    line = f"bench --json --duration {seconds * 1000:.0f}ms --warmup {warmup * 1000:.0f}ms --size {load.size}"
    line += f" --producers {load.threads} --in-flight {load.in_flight} --segment-size {load.segment} {flags}"
    line += "" if load.durable else " --flush interval"
    line += f" --rate {load.rate}" if load.rate else ""
    line += f" --retention-size {load.retain}" if load.retain else ""
    command = [*under.split(), URINGLOG, *line.split(), "--dir", str(store)]
    sample = memory.heap_and_pool if split_pool else memory.all_as_heap
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output, peaks = memory.watch(process, sample, warmup + seconds + GRACE_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    report = json.loads(output)
    if load.durable and load.in_flight > 1 and "--io" not in flags and report["io"] != "uring":
        raise RuntimeError(f"the ring is not available: the store used {report['io']}")
    found = figures(report)
    if not under and (split_pool or report["write_path"] != "direct"):
        found |= peaks
    return found | {
        "rate_missed": int(report["rate_missed"]),
        "amplification": found["disk_bytes_written"] / found["log_bytes"],
        "kib_per_message": found["disk_bytes_written"] / found["messages"] / 1024,
        "log_mib_per_sec": found["log_bytes"] / found["seconds"] / MIB,
    }


def idle(store: Path, seconds: float) -> Figures:
    """How often the threads of an open store run, once its last checkpoint is done."""
    command = [URINGLOG, "put", str(store), "--topic", "t"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0) as process:

        def nanoseconds() -> dict[Path, int]:
            tasks = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
            return {task: int(task.read_text().split()[0]) for task in tasks}

        assert process.stdin
        process.stdin.write(b"one\n")
        time.sleep(6)
        before = nanoseconds()
        time.sleep(seconds)
        used = sum(now - before.get(task, 0) for task, now in nanoseconds().items())
    return {"cpu_us_per_sec": used / 1000 / seconds}
