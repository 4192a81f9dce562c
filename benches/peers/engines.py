"""One run of each engine. Every run gets an empty directory, and returns its figures by name."""

import json
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Figures = dict[str, float]
MIB = 1 << 20
WARM_UP = 0.5
URINGLOG = "target/release/uringlog"
PEERS = "target/peers/release/peers"


@dataclass(frozen=True)
class Load:
    """The segment size is small enough for each run to roll."""

    segment: int
    durable: bool = True
    size: int = 1024
    threads: int = 1
    in_flight: int = 1
    rate: int = 0
    retain: int = 0
    read: int = 0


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
    subprocess.run(["sync"], check=True)


def peer(store: Path, *arguments: object) -> Figures:
    output = subprocess.check_output([PEERS, *map(str, arguments)])
    clear(store)
    return figures(json.loads(output))


def rust_peer(engine: str, store: Path, load: Load, seconds: float) -> Figures:
    mode = "durable" if load.durable else "buffered"
    return peer(store, engine, store, mode, load.size, load.threads, seconds, load.segment)


def uringlog(store: Path, load: Load, seconds: float, flags: str = "", under: str = "") -> Figures:
    if load.read:
        return peer(store, "backlog", store, load.read, load.segment)
    line = f"bench --json --duration {seconds * 1000:.0f}ms --size {load.size} --producers {load.threads}"
    line += f" --in-flight {load.in_flight} --segment-size {load.segment} {flags}"
    line += "" if "--warmup" in flags else f" --warmup {WARM_UP * 1000:.0f}ms"
    line += "" if load.durable else " --flush interval"
    line += f" --rate {load.rate}" if load.rate else ""
    line += f" --retention-size {load.retain}" if load.retain else ""
    command = [*under.split(), URINGLOG, *line.split(), "--dir", str(store)]
    heap = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().split()
            heap = max(heap, int(status[status.index("RssAnon:") + 1]) if "RssAnon:" in status else 0)
            time.sleep(0.05)
        report = figures(json.loads(process.communicate()[0]))
    clear(store)
    written = report["disk_bytes_written"]
    return report | {
        "heap_mib": heap / 1024,
        "amplification": written / report["log_bytes"],
        "kib_per_message": written / report["messages"] / 1024,
        "log_mib_per_sec": report["log_bytes"] / report["seconds"] / MIB,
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
    clear(store)
    return {"cpu_us_per_sec": used / 1000 / seconds}


class RocketMq:
    """One JVM for all runs, so that its JIT is warm."""

    WARM = "warmMapedFileEnable=true"
    POOL = "transientStorePoolEnable=true transientStorePoolSize=5 commitIntervalCommitLog=10"
    SPIN = "useReentrantLockWhenPutMessage=false"

    def __init__(self, line: str, home: Path) -> None:
        script = 'source scripts/common.sh; run_interop "$@"'
        command = ["bash", "-c", script, "bench-peers", line, str(home), "Bench"]
        self.jvm = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)

    @classmethod
    def candidates(cls, load: Load) -> list[str]:
        """The transient pool is for asynchronous flush: with SYNC_FLUSH, each send waits for its timer."""
        return ["", cls.WARM] if load.durable else ["", cls.WARM, cls.POOL, f"{cls.POOL} {cls.SPIN}"]

    def run(self, store: Path, load: Load, seconds: float, settings: str) -> Figures:
        assert self.jvm.stdin and self.jvm.stdout
        flush = "SYNC_FLUSH" if load.durable else "ASYNC_FLUSH"
        words = f"dir={store} size={load.size} threads={load.threads} inflight={load.in_flight} rate={load.rate}"
        words += f" retain={load.retain} read={load.read} flushDiskType={flush} mappedFileSizeCommitLog={load.segment}"
        words += " seconds=600 warmup=0" if load.read else f" seconds={seconds} warmup={WARM_UP}"
        print(f"{words} {settings}".strip(), file=self.jvm.stdin)
        report = next(json.loads(line) for line in self.jvm.stdout if line.startswith("{"))
        clear(store)
        return figures(report)

    def close(self) -> None:
        self.jvm.communicate()
