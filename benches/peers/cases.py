"""The cases: each one's load, and the engines that run it. Engines that a target compares are placed side by side."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import engines
import floors
from engines import MIB, RECORD_OVERHEAD, Figures, Load
from jvm import Jvm, rocketmq_settings
from rounds import Case, Choice, Run, Steady

DEFAULT = "default"
DIRECT = "direct"
NO_RECYCLING = "no recycling"
PATHS = {DEFAULT: "", DIRECT: "--write-path direct", NO_RECYCLING: "--no-recycle"}
MSYNC = "--io msync"
ROCKETMQ = "RocketMQ"
CHRONICLE = "Chronicle Queue"
FLOOR = "floor"
REWRITING_FLOOR = "rewriting floor"
NO_FALLOCATE = "strace -f --seccomp-bpf -o /dev/null -e trace=fallocate -e inject=fallocate:retval=0"
RATE = "msgs_per_sec"
CPU = "cpu_us_per_message"


def retained(segment_mib: int) -> Load:
    return Load(segment=segment_mib * MIB, retain=2 * segment_mib * MIB)


LONE = retained(1)
PIPELINED = replace(retained(32), in_flight=256)
DEEP = replace(retained(32), in_flight=4096)
LARGE = replace(retained(32), in_flight=64, size=64 << 10)
SMALL = replace(retained(32), durable=False, size=128)
BUFFERED = Load(segment=128 * MIB, durable=False, retain=1024 * MIB)
BACKLOG = Load(segment=128 * MIB, durable=False, read=250_000)


def describe(load: Load) -> str:
    parts = ["durable" if load.durable else "buffered", f"{load.size:,} B bodies"]
    parts.append(f"{load.read:,} messages" if load.read else f"{load.threads} × {load.in_flight:,} in flight")
    parts += [f"{load.rate:,} a second"] if load.rate else []
    parts.append(f"segments of {load.segment // MIB} MiB")
    parts += [f"{load.retain // MIB:,} MiB retained"] if load.retain else []
    return ", ".join(parts)


def batching_settings(load: Load) -> dict[str, list[str]]:
    """The candidate settings of the peers that commit a batch at a time. Their Rust files explain the words."""
    if load.threads > 1:
        short, long = "batch_wait_us=20", "batch_wait_us=1000"

        def with_each_wait(words: str) -> list[str]:
            return [words, f"{words} {short}", f"{words} {long}"]

        return {
            "RocksDB": with_each_wait("vector=1"),
            "SQLite": [*with_each_wait("page_size=16384"), f"page_size=4096 {long}"],
            "commonware": [*with_each_wait("io=uring"), f"io=tokio {long}"],
            "walrus": with_each_wait("io=mmap"),
        }
    lone = load.in_flight == 1
    return {
        "RocksDB": ["vector=0", "vector=1", "vector=1 io=direct"],
        "SQLite": [f"page_size={size}" for size in ((2048, 4096) if lone else (16384, 65536))],
        "commonware": ["io=uring", "io=tokio"],
        "walrus": ["io=mmap", "io=uring", "io=osync" if lone else "io=pwrite"],
    }


def new_case(load: Load, shown: tuple[str, ...], runs: dict[str, Run], most_rounds: int | None = None) -> Case:
    return Case("", shown, runs, about=describe(load), most_rounds=most_rounds)


@dataclass
class Bench:
    """Builds the cases for one filesystem. `done` holds those that have been measured on it."""

    store: Path
    warmup: float
    seconds: float
    jvms: dict[str, Jvm]
    done: dict[str, Case] = field(default_factory=dict)

    def steady(self, run: Callable[[float, float], Figures], load: Load, record: int, segments: int = 1) -> Run:
        """Warms up with the retained size and `segments` more. At a fixed rate the run is twice as long."""
        messages = (load.retain + segments * load.segment) / record if load.retain else 0
        rates = [float(load.rate)] if load.rate else []
        return Steady(run, self.store, messages, self.warmup, self.seconds * (2 if load.rate else 1), rates)

    def ours(self, load: Load, flags: str = "", under: str = "") -> Run:
        """A recycled segment waits in the pool for one more segment before it is written."""
        run = partial(engines.uringlog, self.store, load, flags, under=under)
        return self.steady(run, load, load.size + RECORD_OVERHEAD, 1 if "--no-recycle" in flags else 2)

    def paths(self, load: Load, *names: str) -> dict[str, Run]:
        return {name: self.ours(load, PATHS[name]) for name in names}

    def rust(self, name: str, load: Load, settings: str = "") -> Run:
        # okaywal recycles files of its own size, whatever the load retains, and walrus deletes nothing.
        load = replace(load, retain=0) if name in ("okaywal", "walrus") else load
        # These two reuse space only after they have freed some.
        segments = 2 if name in ("rocksdb", "sqlite") else 1
        return self.steady(partial(engines.rust_peer, name, self.store, load, settings), load, load.size, segments)

    def batching_peers(self, load: Load) -> dict[str, Run]:
        return {
            name: self.choice({words: self.rust(name.lower(), load, words) for words in settings})
            for name, settings in batching_settings(load).items()
        }

    def raft_log(self, load: Load) -> Run:
        if load.in_flight > 1:
            settings = [f"flushes={count} batch_wait_us=0" for count in (1, 2, 4)]
        else:
            settings = [f"batch_wait_us={wait}" for wait in ((0, 20) if load.threads == 1 else (20, 150, 1000))]
        return self.choice({words: self.rust("raft-log", load, words) for words in settings})

    def rocketmq(self, load: Load) -> Run:
        candidates: dict[str, Run] = {}
        for profile in ("v4", "v5"):
            for settings in rocketmq_settings(load):
                run = partial(self.jvms[profile].run, self.store, load, settings)
                name = f"{profile[1]}.x {settings or 'with its defaults'}"
                record = load.size + RECORD_OVERHEAD
                candidates[name] = partial(run, 0, 0) if load.read else self.steady(run, load, record)
        return self.choice(candidates)

    @staticmethod
    def choice(candidates: dict[str, Run]) -> Choice:
        """The candidates share their rates, so that only the first needs a run to size its warm-up."""
        steady = [run for run in candidates.values() if isinstance(run, Steady)]
        for run in steady:
            run.rates = steady[0].rates
        return Choice(candidates)

    def floor(self, load: Load) -> dict[str, Run]:
        return {FLOOR: partial(floors.growing, self.store, load, self.seconds)}

    def rewriting_floor(self, load: Load) -> dict[str, Run]:
        return {REWRITING_FLOOR: partial(floors.rewriting, self.store, load, self.seconds)}

    def pipelined(self, load: Load) -> Case:
        runs = self.paths(load, NO_RECYCLING) | self.floor(load) | self.rewriting_floor(load)
        runs |= self.paths(load, DIRECT) | {MSYNC: self.ours(load, MSYNC)} | self.paths(load, DEFAULT)
        runs |= {ROCKETMQ: self.rocketmq(load), "raft-log": self.raft_log(load)} | self.batching_peers(load)
        runs |= {"raft-engine": self.rust("raft-engine", load)}
        return new_case(load, (RATE, CPU, "amplification", "heap_mib"), runs)

    def blocking(self, load: Load) -> Case:
        runs = {ROCKETMQ: self.rocketmq(load), "raft-log": self.raft_log(load)}
        runs |= {name: self.rust(name, load) for name in ("okaywal", "raft-engine")}
        runs |= self.paths(load, DEFAULT) | self.batching_peers(load) | self.paths(load, DIRECT, NO_RECYCLING)
        if load.threads == 1:
            return new_case(load, (RATE, "kib_per_message"), self.floor(load) | runs | self.rewriting_floor(load))
        return new_case(load, (RATE,), runs)

    def small(self) -> Case:
        chronicle = self.steady(partial(self.jvms["chronicle"].run, self.store, SMALL, ""), SMALL, SMALL.size)
        runs = {"commitlog": self.rust("commitlog", SMALL), ROCKETMQ: self.rocketmq(SMALL), DEFAULT: self.ours(SMALL)}
        runs |= {CHRONICLE: chronicle, "raft-engine": self.rust("raft-engine", SMALL)}
        return new_case(SMALL, (RATE, "amplification", "heap_mib"), runs)

    def two_producers(self) -> Case:
        runs = {DEFAULT: self.ours(SMALL), "2 producers": self.ours(replace(SMALL, threads=2))}
        return new_case(SMALL, (RATE, "heap_mib"), runs)

    def half_of_rocketmq(self, fastest: Load, case: str = "") -> int:
        """Half of RocketMQ's median rate in a case that has been measured, or else of its best in a trial."""
        if case in self.done and (rates := self.done[case].values(ROCKETMQ, RATE)):
            return int(statistics.median(rates) / 2)
        found = []
        for profile in ("v4", "v5"):
            found.append(self.jvms[profile].run(self.store, fastest, rocketmq_settings(fastest)[-1], 0.5, 1)[RATE])
            engines.clear(self.store)
        return int(max(found) / 2)

    def fixed_durable(self) -> Case:
        load = replace(retained(8), in_flight=4096, rate=self.half_of_rocketmq(PIPELINED, "durable-256"))
        runs = self.paths(load, NO_RECYCLING, DEFAULT) | {ROCKETMQ: self.rocketmq(load)} | self.paths(load, DIRECT)
        return new_case(load, ("ack_us.p99", "ack_us.p50", RATE, "rate_missed"), runs)

    def fixed_buffered(self) -> Case:
        fastest = replace(retained(32), durable=False)
        load = replace(fastest, in_flight=4096, rate=self.half_of_rocketmq(fastest))
        runs = {DEFAULT: self.ours(load), ROCKETMQ: self.rocketmq(load)}
        return new_case(load, ("append_us.p999", RATE, "rate_missed"), runs)

    def backlog(self) -> Case:
        ours = partial(engines.rust_peer, "backlog", self.store, BACKLOG, "", 0, 0)
        return new_case(BACKLOG, ("cold", "cached"), {DEFAULT: ours, ROCKETMQ: self.rocketmq(BACKLOG)})

    def timed(self, load: Load, flags: str, warmup: float, seconds: float, split_pool: bool = False) -> Run:
        run = partial(engines.uringlog, self.store, load, flags, split_pool=split_pool)
        return Steady(run, self.store, 0, warmup, seconds)

    def memory(self) -> Case:
        """One round, long enough for a checkpoint to fall into it."""
        runs = {name: self.timed(DEEP, PATHS[name], 0.1, 5.5, True) for name in (DEFAULT, DIRECT)}
        runs["buffered, 128 B"] = self.timed(SMALL, "", 0.1, 5.5, True)
        return new_case(DEEP, ("heap_mib", "pool_mib"), runs, most_rounds=1)

    def sustained(self) -> Case:
        disk: Run = partial(floors.sequential, self.store, 4)
        runs = {DEFAULT: self.timed(BUFFERED, "", 0.5, 10), "disk": disk}
        return new_case(BUFFERED, ("log_mib_per_sec", "log_bytes", "amplification", "heap_mib"), runs, most_rounds=3)

    def queues(self) -> Case:
        runs = {f"{count} queues": self.timed(PIPELINED, f"--queues {count}", 0.5, 3) for count in (8, 80, 800)}
        return new_case(PIPELINED, (RATE,), runs)

    def more_data(self) -> Case:
        load = replace(PIPELINED, retain=0)
        runs = {f"after {warmup} s": self.timed(load, "", warmup, self.seconds) for warmup in (0.6, 6)}
        return new_case(load, (RATE,), runs)

    def parts(self, load: Load) -> Case:
        runs = {"--warm off": self.ours(load, "--warm off"), DEFAULT: self.ours(load)}
        runs |= {flags: self.ours(load, flags) for flags in ("--io uring", MSYNC)}
        return new_case(load, (RATE,), runs | {"no fallocate": self.ours(load, MSYNC, NO_FALLOCATE)})

    def idle(self) -> Case:
        runs: dict[str, Run] = {DEFAULT: partial(engines.idle, self.store, 2)}
        return Case("", ("cpu_us_per_sec",), runs, about="an open store, 6 s after its only append", most_rounds=1)


CASES: dict[str, Callable[[Bench], Case]] = {
    "durable-256": lambda bench: bench.pipelined(PIPELINED),
    "durable-4096": lambda bench: bench.pipelined(DEEP),
    "fixed-durable": Bench.fixed_durable,
    "producers-16": lambda bench: bench.blocking(replace(retained(2), threads=16)),
    "producers-64": lambda bench: bench.blocking(replace(retained(4), threads=64)),
    "buffered-128": Bench.small,
    "memory": Bench.memory,
    "durable-64k": lambda bench: bench.pipelined(LARGE),
    "producers-1": lambda bench: bench.blocking(LONE),
    "backlog": Bench.backlog,
    "idle": Bench.idle,
    "buffered-two": Bench.two_producers,
    "fixed-buffered": Bench.fixed_buffered,
    "sustained": Bench.sustained,
    "parts-1": lambda bench: bench.parts(LONE),
    "parts-256": lambda bench: bench.parts(PIPELINED),
    "queues": Bench.queues,
    "more-data": Bench.more_data,
}
