"""How a case is measured: warm-ups that reach a steady state, trials of a peer's settings, and paired rounds."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from engines import Figures, clear

Run = Callable[[], Figures]
FAILURES = (OSError, RuntimeError, ValueError, subprocess.SubprocessError)
LONGEST_WARM_UP = 2.0


def lower_is_better(figure: str) -> bool:
    return "_us" in figure


@dataclass
class Case:
    """`runs` is in the order of a round, and the first figure in `shown` decides between a peer's settings."""

    name: str
    shown: tuple[str, ...]
    runs: dict[str, Run]
    rounds: dict[str, list[Figures]] = field(default_factory=dict)
    filesystem: str = "root"
    about: str = ""
    most_rounds: int | None = None
    settings: dict[str, str] = field(default_factory=dict)
    trials: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    wall_seconds: float = 0

    def values(self, engine: str, figure: str) -> list[float]:
        return [found[figure] for found in self.rounds.get(engine, []) if figure in found]

    def round_count(self) -> int:
        return max(map(len, self.rounds.values()), default=0)


@dataclass
class Steady:
    """A run whose warm-up lasts until it has written `messages`, judging by the rates of its earlier runs."""

    run: Callable[[float, float], Figures]
    store: Path
    messages: float
    shortest_warm_up: float
    seconds: float
    rates: list[float] = field(default_factory=list)

    def __call__(self) -> Figures:
        if self.messages and not self.rates:
            self.rates.append(self.run(self.shortest_warm_up / 2, self.shortest_warm_up)["msgs_per_sec"])
            clear(self.store)
        warmup = self.shortest_warm_up
        if self.messages:
            warmup = max(warmup, min(self.messages / statistics.median(self.rates), LONGEST_WARM_UP))
        found = self.run(round(warmup, 3), self.seconds)
        self.rates.append(found["msgs_per_sec"])
        return {"seconds": self.seconds} | found | {"warmup_seconds": warmup}


@dataclass
class Choice:
    """A peer with several versions or settings. `choose` keeps the best of them for the rounds."""

    candidates: dict[str, Run]
    chosen: str = ""

    def __call__(self) -> Figures:
        return self.candidates[self.chosen]()

    def choose(self, figure: str, attempt: Callable[[Run], Figures]) -> dict[str, list[float]]:
        """Runs each candidate once and the best two again, and returns what they gave."""
        trials = {name: [attempt(run)[figure]] for name, run in self.candidates.items()}

        def ranked(names: list[str]) -> list[str]:
            return sorted(names, key=lambda name: statistics.mean(trials[name]), reverse=not lower_is_better(figure))

        finalists = ranked(list(trials))[:2]
        for name in reversed(finalists):
            trials[name].append(attempt(self.candidates[name])[figure])
        self.chosen = ranked(finalists)[0]
        return trials


class OutOfTime(Exception):
    pass


def measure(case: Case, store: Path, rounds: int, deadline: float) -> None:
    """Fills in the case. An engine that fails is left out of it, and a round that the deadline cuts is dropped."""

    def attempt(run: Run) -> Figures:
        if time.monotonic() > deadline:
            raise OutOfTime
        try:
            return run()
        finally:
            clear(store)

    def fail(engine: str, error: Exception) -> None:
        print(f"{case.name}: {engine} failed: {error}", file=sys.stderr)
        case.failures[engine] = str(error).replace(str(store), "STORE")
        case.rounds.pop(engine, None)

    for engine, run in case.runs.items():
        if isinstance(run, Choice):
            try:
                case.trials[engine] = run.choose(case.shown[0], attempt)
                case.settings[engine] = run.chosen
            except FAILURES as error:
                fail(engine, error)
    for number in range(min(rounds, case.most_rounds or rounds)):
        order = [engine for engine in case.runs if engine not in case.failures]
        found = {}
        for engine in reversed(order) if number % 2 else order:
            began = time.monotonic()
            try:
                found[engine] = attempt(case.runs[engine]) | {"wall_seconds": time.monotonic() - began}
            except FAILURES as error:
                fail(engine, error)
        for engine, figures in found.items():
            case.rounds.setdefault(engine, []).append(figures)
        print(f"{case.filesystem}: {case.name}: round {number + 1}", file=sys.stderr)
