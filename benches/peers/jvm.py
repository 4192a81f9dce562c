"""The Java peers. Each has one JVM for all its runs, so that its JIT is warm, and it is paused between them."""

import json
import signal
import subprocess
import threading
from pathlib import Path

from engines import GRACE_SECONDS, MIB, Figures, Load, clear, figures

WARM = "warmMapedFileEnable=true"
POOL = "transientStorePoolEnable=true transientStorePoolSize=5 commitIntervalCommitLog=10"
SPIN = "useReentrantLockWhenPutMessage=false"
JIT_SECONDS = 1.5
BUFFERED = Load(segment=32 * MIB, retain=64 * MIB, durable=False, size=128)
DURABLE = Load(segment=32 * MIB, retain=64 * MIB, in_flight=256)
CHRONICLE_OPTIONS = [
    f"--add-opens={package}=ALL-UNNAMED"
    for package in (
        "java.base/java.io",
        "java.base/java.lang",
        "java.base/java.lang.reflect",
        "java.base/java.util",
        "java.base/jdk.internal.misc",
        "jdk.unsupported/sun.misc",
    )
]


def rocketmq_settings(load: Load) -> list[str]:
    """The settings to try. The transient pool is for asynchronous flush: with SYNC_FLUSH, a send awaits its timer."""
    if load.read:
        return [""]
    return ["", WARM] if load.durable else ["", WARM, POOL, f"{POOL} {SPIN}"]


class Jvm:
    """It starts when it is first needed, and again if it has died."""

    def __init__(self, profile: str, home: Path) -> None:
        self.profile = profile
        self.home = home
        self.process: subprocess.Popen[str] | None = None

    def start(self, store: Path) -> None:
        if self.process and self.process.poll() is None:
            return
        chronicle = self.profile == "chronicle"
        main = [*CHRONICLE_OPTIONS, "uringlog.interop.ChronicleBench"] if chronicle else ["uringlog.interop.Bench"]
        script = 'source scripts/common.sh; java_line "$@"; exec "${java[@]}"'
        command = ["bash", "-c", script, "bench-peers", self.profile, str(self.home), *main]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        for load in (BUFFERED,) if chronicle else (BUFFERED, DURABLE):
            self.ask(store, load, "", JIT_SECONDS, JIT_SECONDS)
            clear(store)

    def run(self, store: Path, load: Load, settings: str, warmup: float, seconds: float) -> Figures:
        self.start(store)
        if load.read:
            # The count of messages ends the writing, not the clock.
            warmup, seconds = 0, GRACE_SECONDS
        return self.ask(store, load, settings, warmup, seconds)

    def ask(self, store: Path, load: Load, settings: str, warmup: float, seconds: float) -> Figures:
        process = self.process
        assert process and process.stdin and process.stdout
        words = load.words(store, warmup, seconds)
        words += f" flushDiskType={'SYNC' if load.durable else 'ASYNC'}_FLUSH mappedFileSizeCommitLog={load.segment}"
        watchdog = threading.Timer(warmup + seconds + GRACE_SECONDS, process.kill)
        watchdog.start()
        try:
            process.send_signal(signal.SIGCONT)
            print(f"{words} {settings}".strip(), file=process.stdin)
            answer = next((line for line in process.stdout if line.startswith("{")), None)
        finally:
            watchdog.cancel()
        if answer is None:
            raise RuntimeError(f"the JVM of {self.profile} ended with status {process.wait()}")
        process.send_signal(signal.SIGSTOP)
        return figures(json.loads(answer))

    def close(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
