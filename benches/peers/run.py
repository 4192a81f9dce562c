"""The cases of scripts/bench-peers. Each round runs every engine of every case once."""

import argparse
import json
import platform
import re
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from pathlib import Path

import engines
from engines import MIB, Figures, Load, RocketMq

LONE = Load(segment=2 * MIB)
PIPELINED = Load(segment=64 * MIB, in_flight=256)
SMALL = Load(segment=64 * MIB, durable=False, size=128)
BUFFERED = Load(segment=128 * MIB, durable=False, retain=1024 * MIB)
NO_FALLOCATE = "strace -f --seccomp-bpf -o /dev/null -e trace=fallocate -e inject=fallocate:retval=0"
RATE = ("msgs_per_sec",)


@dataclass
class Case:
    name: str
    shown: tuple[str, ...]
    runs: dict[str, Callable[[], Figures]]
    rounds: dict[str, list[Figures]] = field(default_factory=dict)


@dataclass
class Bench:
    """Builds the cases for one filesystem."""

    store: Path
    seconds: float
    brokers: dict[str, RocketMq]
    only: str
    long_run: float = 1
    cases: list[Case] = field(default_factory=list)
    best: dict[tuple[str, Load], tuple[float, str]] = field(default_factory=dict)

    def ours(self, load: Load, flags: str = "", under: str = "", seconds: float = 0) -> Callable[[], Figures]:
        return partial(engines.uringlog, self.store, load, seconds or self.seconds, flags, under)

    def peers(self, load: Load, *names: str) -> dict[str, Callable[[], Figures]]:
        return {name: partial(engines.rust_peer, name, self.store, load, self.seconds) for name in names}

    def tune(self, name: str, load: Load) -> tuple[float, str]:
        """RocketMQ's highest rate under a load, and the settings that give it."""
        if (name, load) not in self.best:
            run = partial(self.brokers[name].run, self.store, load, 1)
            self.best[name, load] = max((run(it)["msgs_per_sec"], it) for it in RocketMq.candidates(load))
        return self.best[name, load]

    def rocketmq(self, load: Load, tuned_on: Load | None = None) -> dict[str, Callable[[], Figures]]:
        def run(name: str) -> Figures:
            settings = "" if load.read else self.tune(name, tuned_on or load)[1]
            return self.brokers[name].run(self.store, load, self.seconds, settings)

        return {name: partial(run, name) for name in self.brokers}

    def add(self, name: str, shown: tuple[str, ...], runs: Callable[[], dict[str, Callable[[], Figures]]]) -> None:
        if self.only in name:
            self.cases.append(Case(name, shown, runs()))

    def against(self, load: Load, *names: str) -> dict[str, Callable[[], Figures]]:
        return {"uringlog": self.ours(load)} | self.rocketmq(load) | self.peers(load, *names)

    def at_half_rate(self, fastest: Load) -> dict[str, Callable[[], Figures]]:
        """Half of RocketMQ's highest rate, with segments for ten rolls, of which retention keeps three."""
        rate = int(max(self.tune(name, fastest)[0] for name in self.brokers) / 2)
        segment = max(1, int(rate * self.seconds * 1150 / 10 / MIB)) * MIB
        load = replace(fastest, rate=rate, in_flight=4096, segment=segment, retain=3 * segment)
        return {"uringlog": self.ours(load)} | self.rocketmq(load, fastest)

    def sustained(self) -> Figures:
        """A run in which the log grows by at least 8 GiB. One that is too short only tells how long it must be."""
        while (found := self.ours(BUFFERED, seconds=self.long_run)())["log_bytes"] < 8192 * MIB:
            self.long_run *= 1.3 * 8192 * MIB / found["log_bytes"]
        return found

    def disk_rate(self) -> Figures:
        found = engines.rust_peer("floor", self.store, replace(BUFFERED, size=MIB), 4)
        return {"log_mib_per_sec": found["msgs_per_sec"]}

    def group_floor(self) -> Figures:
        found = engines.rust_peer("floor", self.store, replace(LONE, size=256 * 1024), self.seconds)
        return {"msgs_per_sec": found["msgs_per_sec"] * 256}

    def add_peer_cases(self) -> None:
        durable = ("raft-engine", "okaywal")
        self.add("durable, 1 producer", (*RATE, "kib_per_message"), lambda: self.against(LONE, *durable, "floor"))
        for threads in (16, 64):
            load = Load(segment=16 * MIB, threads=threads)
            self.add(f"durable, {threads} producers", RATE, partial(self.against, load, *durable))
        shown = (*RATE, "amplification", "heap_mib")
        self.add("durable, 256 in flight", shown, lambda: self.against(PIPELINED) | {"floor": self.group_floor})
        two = {"uringlog, 2 producers": self.ours(replace(SMALL, threads=2))}
        self.add("buffered, 128 B", shown, lambda: self.against(SMALL, "raft-engine", "commitlog") | two)
        shown = ("log_mib_per_sec", "amplification", "heap_mib")
        self.add("buffered, 1 KiB, 8 GiB", shown, lambda: {"uringlog": self.sustained, "disk": self.disk_rate})
        self.add("fixed rate, durable", (*RATE, "ack_us.p99"), partial(self.at_half_rate, PIPELINED))
        fastest = replace(BUFFERED, retain=0)
        self.add("fixed rate, buffered", (*RATE, "append_us.p999"), partial(self.at_half_rate, fastest))
        self.add("backlog", ("cached", "cold"), partial(self.against, replace(fastest, read=500_000)))

    def add_own_cases(self) -> None:
        queues = {f"{count} queues": self.ours(PIPELINED, f"--queues {count}", seconds=3) for count in (8, 80, 800)}
        self.add("more queues", RATE, lambda: queues)
        stored = {f"after {time}": self.ours(PIPELINED, f"--warmup {time}") for time in ("600ms", "6s")}
        self.add("more data", RATE, lambda: stored)
        for name, load in (("1 producer", LONE), ("256 in flight", PIPELINED)):
            runs = {flags: self.ours(load, flags) for flags in ("--io auto", "--io uring", "--io msync", "--warm off")}
            runs["--io msync, no fallocate"] = self.ours(load, "--io msync", NO_FALLOCATE)
            self.add(f"parts, {name}", RATE, runs.copy)
        self.add("idle", ("cpu_us_per_sec",), lambda: {"uringlog": partial(engines.idle, self.store, 2)})


def table(cases: list[Case]) -> str:
    def number(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"

    lines = ["| Case | Figure | Engine | Median | Lowest | Highest |", "|---|---|---|--:|--:|--:|"]
    for case in cases:
        for figure in case.shown:
            for engine, rounds in case.rounds.items():
                if values := [found[figure] for found in rounds if figure in found]:
                    spread = map(number, (statistics.median(values), min(values), max(values)))
                    lines.append(f"| {' | '.join([case.name, figure, engine, *spread])} |")
    return "\n".join(lines)


def rocketmq_version(profile: str) -> str:
    pattern = f"<id>{profile}</id>.*?<rocketmq.version>(.*?)<"
    return str(re.findall(pattern, Path("interop/pom.xml").read_text(), re.DOTALL)[0])


def host(work: Path) -> dict[str, object]:
    def output(*command: str) -> str:
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True).splitlines()[0]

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
        "peers": dict(re.findall(r'(\S+) = .*"=(.*?)"', Path("benches/peers/Cargo.toml").read_text())),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-peers")
    parser.add_argument("work", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--only", default="")
    parser.add_argument("--filesystems", nargs="+", choices=("root", "xfs"), default=("root", "xfs"))
    options = parser.parse_args()

    brokers = {f"RocketMQ {line[1]}": RocketMq(line, options.work) for line in ("v5", "v4")}
    for broker in brokers.values():
        for load in (SMALL, PIPELINED):
            broker.run(options.work / "root/store", load, 2, "")
    raw: dict[str, object] = {"host": host(options.work), "seconds": options.seconds}
    text = "# The current run\n\nWritten by `scripts/bench-peers`. [Performance](../docs/performance.md) explains it.\n"
    for filesystem in options.filesystems:
        bench = Bench(options.work / filesystem / "store", options.seconds, brokers, options.only)
        bench.add_peer_cases()
        if filesystem == "root":
            bench.add_own_cases()
        for _ in range(options.rounds):
            for case in bench.cases:
                for engine, run in case.runs.items():
                    case.rounds.setdefault(engine, []).append(found := run())
                    shown = {name: round(found[name], 2) for name in case.shown if name in found}
                    print(f"{filesystem}: {case.name}: {engine}: {shown}", file=sys.stderr)
        settings = {f"{name}, {load}": best[1] for (name, load), best in bench.best.items()}
        raw[filesystem] = {"rocketmq_settings": settings, "cases": {case.name: case.rounds for case in bench.cases}}
        text += f"\n## Filesystem: {filesystem}\n\n{table(bench.cases)}\n"
        if not options.only:
            Path("results/peers.json").write_text(json.dumps(raw) + "\n")
            Path("results/peers.md").write_text(text)
    for broker in brokers.values():
        broker.close()
    print(text)


if __name__ == "__main__":
    main()
