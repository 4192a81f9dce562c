"""The ratios that the report publishes, and the targets among them."""

import statistics
from dataclasses import dataclass
from typing import Any

from cases import CHRONICLE, CPU, DEFAULT, DIRECT, FLOOR, MSYNC, NO_RECYCLING, PATHS, RATE, REWRITING_FLOOR, ROCKETMQ
from rounds import Case, lower_is_better

Row = dict[str, Any]
DURABLE_PEERS = (ROCKETMQ, "okaywal", "raft-engine", "raft-log", "commonware", "RocksDB", "SQLite", "walrus")
BUFFERED_PEERS = (ROCKETMQ, CHRONICLE, "commitlog", "raft-engine")
HEAP_LIMIT_MIB = 32


def quartiles(values: list[float]) -> list[float]:
    return statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3


@dataclass(frozen=True)
class Ratio:
    """`ours` over `theirs` in each round. Of several engines on a side, the one with the best median counts."""

    case: str
    ours: tuple[str, ...]
    theirs: tuple[str, ...]
    goal: float | None = None
    figure: str = RATE
    filesystem: str = "root"

    def best(self, case: Case, engines: tuple[str, ...]) -> str | None:
        medians = {name: statistics.median(found) for name in engines if (found := case.values(name, self.figure))}
        choose = min if lower_is_better(self.figure) else max
        return choose(medians, key=medians.__getitem__) if medians else None

    def row(self, case: Case | None) -> Row:
        row: Row = {"case": self.case, "filesystem": case.filesystem if case else self.filesystem}
        row |= {"figure": self.figure, "ours_of": self.ours, "theirs_of": self.theirs}
        row |= {"goal": self.goal, "at_most": lower_is_better(self.figure), "met": None}
        if not case or not (ours := self.best(case, self.ours)) or not (theirs := self.best(case, self.theirs)):
            return row
        pairs = zip(case.values(ours, self.figure), case.values(theirs, self.figure), strict=True)
        ratios = [above / below for above, below in pairs]
        low, median, high = quartiles(ratios)
        row |= {"ours": ours, "theirs": theirs, "ratios": ratios, "median": median, "quartiles": [low, high]}
        # A peer that failed might have been the best, so then there is no verdict.
        if self.goal is not None and not any(name in case.failures for name in self.theirs):
            meets = [value <= self.goal if row["at_most"] else value >= self.goal for value in (low, median, high)]
            row |= {"met": meets[1], "clear": meets[0] == meets[2]}
        return row


TARGETS = [
    Ratio("producers-1", (DEFAULT,), DURABLE_PEERS, 1),
    Ratio("producers-16", (DEFAULT,), DURABLE_PEERS, 1.25),
    Ratio("producers-64", (DEFAULT,), DURABLE_PEERS, 1.25),
    Ratio("durable-256", (DEFAULT,), DURABLE_PEERS, 1.6),
    Ratio("durable-256", (DEFAULT,), (ROCKETMQ,), 3),
    Ratio("durable-4096", (DEFAULT,), (MSYNC,), 1.2),
    Ratio("fixed-durable", (DEFAULT,), (ROCKETMQ,), 0.5, "ack_us.p99"),
    Ratio("fixed-durable", (DEFAULT,), (ROCKETMQ,), 1, "ack_us.p50"),
    Ratio("buffered-128", (DEFAULT,), (CHRONICLE,), 0.7),
    Ratio("backlog", (DEFAULT,), (ROCKETMQ,), 1.2, "cold"),
]


def other_ratios() -> list[Ratio]:
    """Each applies to its case on every filesystem that the case ran on."""
    ratios = []
    pipelined = ("durable-256", "durable-4096", "durable-64k")
    for case in (*pipelined, "producers-1", "producers-16", "producers-64"):
        for path in (DEFAULT, DIRECT):
            ratios += [Ratio(case, (path,), (peer,)) for peer in DURABLE_PEERS]
            ratios.append(Ratio(case, (path,), DURABLE_PEERS))
        ratios += [Ratio(case, (path,), (FLOOR,)) for path in PATHS]
        ratios += [Ratio(case, (path,), (REWRITING_FLOOR,)) for path in (DEFAULT, DIRECT)]
        ratios += [Ratio(case, (DEFAULT,), (other,)) for other in (NO_RECYCLING, MSYNC)]
    ratios += [Ratio(case, (DIRECT,), (DEFAULT,), figure=CPU) for case in pipelined]
    for figure in ("ack_us.p99", "ack_us.p50"):
        ratios += [Ratio("fixed-durable", (path,), (ROCKETMQ,), figure=figure) for path in PATHS]
    ratios.append(Ratio("fixed-buffered", (DEFAULT,), (ROCKETMQ,), figure="append_us.p999"))
    ratios += [Ratio("buffered-128", (DEFAULT,), (peer,)) for peer in BUFFERED_PEERS]
    ratios.append(Ratio("buffered-128", (DEFAULT,), BUFFERED_PEERS))
    ratios.append(Ratio("buffered-two", ("2 producers",), (DEFAULT,)))
    ratios += [Ratio("backlog", (DEFAULT,), (ROCKETMQ,), figure=figure) for figure in ("cold", "cached")]
    ratios.append(Ratio("sustained", (DEFAULT,), ("disk",), figure="log_mib_per_sec"))
    for case in ("parts-1", "parts-256"):
        for without, with_it in (("--warm off", DEFAULT), (MSYNC, "--io uring"), ("no fallocate", MSYNC)):
            ratios.append(Ratio(case, (without,), (with_it,)))
    ratios += [Ratio("queues", (f"{count * 10} queues",), (f"{count} queues",)) for count in (8, 80)]
    ratios.append(Ratio("more-data", ("after 6 s",), ("after 0.6 s",)))
    return ratios


def target_rows(cases: list[Case]) -> list[Row]:
    by_place = {(case.filesystem, case.name): case for case in cases}
    return [target.row(by_place.get((target.filesystem, target.case))) for target in TARGETS]


def other_rows(cases: list[Case]) -> list[Row]:
    rows = (ratio.row(case) for case in cases for ratio in other_ratios() if ratio.case == case.name)
    return [row for row in rows if "median" in row]


def heap_row(cases: list[Case]) -> Row:
    """The highest heap of any run. There is a verdict only if the direct path's heap was measured too."""
    row: Row = {"limit_mib": HEAP_LIMIT_MIB, "met": None}
    peaks = [
        (peak, case.name, engine)
        for case in cases
        for engine in case.rounds
        for peak in case.values(engine, "heap_mib")
    ]
    if peaks:
        peak, name, engine = max(peaks)
        row |= {"peak_mib": peak, "case": name, "engine": engine}
        if peak >= HEAP_LIMIT_MIB or any(case.values(DIRECT, "heap_mib") for case in cases):
            row["met"] = peak < HEAP_LIMIT_MIB
    return row
