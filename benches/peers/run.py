"""The command line of scripts/bench-peers. It measures one case after another, and rewrites the report after each."""

import argparse
import math
import signal
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import report
from cases import CASES, Bench
from jvm import Jvm
from machine import host, peer_versions, rocketmq_version
from report import table
from rounds import FAILURES, Case, OutOfTime, measure
from targets import TARGETS

# network.py takes these from here.
__all__ = ["Case", "host", "rocketmq_version", "table"]

FILESYSTEMS = ("root", "xfs")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench-peers", epilog=f"The cases: {', '.join(CASES)}.")
    add = parser.add_argument
    add("work", type=Path, help=argparse.SUPPRESS)
    add("--rounds", type=int, default=7, help="paired rounds of each case (7)")
    add("--seconds", type=float, default=0.5, help="the timed part of a run (0.5)")
    add("--warmup", type=float, default=0.2, help="the shortest warm-up, in seconds (0.2)")
    add("--cases", nargs="+", default=["targets", "all"], help="names such as durable-256 or xfs:backlog, targets, all")
    add("--filesystems", nargs="+", choices=FILESYSTEMS, default=["root"], help="for cases that name none (root)")
    add("--minutes", type=float, default=math.inf, help="start no run after this long")
    add("--output", type=Path, default=Path("results"), help="where peers.md and peers.json go (results)")
    add("--add", action="store_true", help="keep the other cases that are in the output")
    options = parser.parse_args()
    if min(options.rounds, options.seconds, options.warmup, options.minutes) <= 0:
        parser.error("rounds and times must be above 0")
    options.plan = plan(options.cases, options.filesystems)
    for filesystem, name in options.plan:
        if filesystem not in FILESYSTEMS or name not in CASES:
            parser.error(f"there is no case {filesystem}:{name}")
    return options


def plan(names: list[str], filesystems: list[str]) -> list[tuple[str, str]]:
    """Each filesystem and case once, in the order asked for."""
    places = []
    for word in names:
        if word == "targets":
            places += [(target.filesystem, target.case) for target in TARGETS]
            places += [("root", "memory"), ("xfs", "backlog")]
            continue
        named, _, name = word.rpartition(":")
        for filesystem in [named] if named else filesystems:
            places += [(filesystem, case) for case in (CASES if name == "all" else [name])]
    return list(dict.fromkeys(places))


def run_case(bench: Bench, filesystem: str, name: str, rounds: int, deadline: float) -> Case:
    began = time.monotonic()
    try:
        case = CASES[name](bench)
    except FAILURES as error:
        case = Case(name, (), {}, failures={"the preparation": str(error)})
    case.name = name
    case.filesystem = filesystem
    try:
        measure(case, bench.store, rounds, deadline)
    except OutOfTime:
        print(f"{filesystem}: {name}: out of time after {case.round_count()} rounds", file=sys.stderr)
    case.wall_seconds = time.monotonic() - began
    bench.done[name] = case
    return case


def main() -> None:
    options = arguments()
    # An orderly exit ends the paused JVMs.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("bench-peers: terminated"))
    deadline = time.monotonic() + options.minutes * 60
    about = host(options.work) | {"peers": peer_versions()}
    cases = {(case.filesystem, case.name): case for case in report.read(options.output)} if options.add else {}
    page = ""
    with ExitStack() as stack:
        jvms = {name: stack.enter_context(closing(Jvm(name, options.work))) for name in ("v4", "v5", "chronicle")}
        benches = {
            name: Bench(options.work / name / "store", options.warmup, options.seconds, jvms) for name in FILESYSTEMS
        }
        for filesystem, name in options.plan:
            if time.monotonic() > deadline:
                break
            case = run_case(benches[filesystem], filesystem, name, options.rounds, deadline)
            if case.rounds or case.failures:
                cases[filesystem, name] = case
                not_run = [":".join(place) for place in options.plan if place not in cases]
                page = report.write(options.output, about, list(cases.values()), not_run)
    print(page)
    if any(case.failures for case in cases.values()):
        sys.exit("bench-peers: some engines failed; the report names them")


if __name__ == "__main__":
    main()
