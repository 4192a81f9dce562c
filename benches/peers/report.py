"""Writes peers.json and peers.md, and reads the cases of a peers.json back."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

import targets
from rounds import Case
from targets import Row

INTRODUCTION = """# The current run

Written by `scripts/bench-peers`. [Performance](../docs/performance.md#method) explains it. Each ratio is the median of
the ratios of single rounds, with their quartiles. "default", "direct" and "no recycling" are uringlog's paths.
"default" has no flags: it uses mmap and the ring, recycles segments, and spaces its syncs by itself. "direct" adds
`--write-path direct`, and "no recycling" adds `--no-recycle`. Every target is for "default"."""


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"


def markdown(header: list[str], text_columns: int, rows: Iterable[list[str]]) -> str:
    rule = "|" + "---|" * text_columns + "--:|" * (len(header) - text_columns)
    return "\n".join([f"| {' | '.join(header)} |", rule, *(f"| {' | '.join(row)} |" for row in rows)])


def table(cases: list[Case]) -> str:
    rows = (
        [case.name, figure, engine, *map(number, (statistics.median(values), min(values), max(values)))]
        for case in cases
        for figure in case.shown
        for engine in case.rounds
        if (values := case.values(engine, figure))
    )
    return markdown(["Case", "Figure", "Engine", "Median", "Lowest", "Highest"], 3, rows)


def ratio_cells(row: Row) -> list[str]:
    def side(name: str) -> str:
        engines = row[f"{name}_of"]
        return str(engines[0]) if len(engines) == 1 else f"best peer: {row.get(name, 'unknown')}"

    cells = [row["case"], row["filesystem"], row["figure"], side("ours"), side("theirs")]
    if "median" not in row:
        return [*cells, "", "", "0"]
    low, high = row["quartiles"]
    return [*cells, f"{row['median']:.2f}×", f"{low:.2f} to {high:.2f}", str(len(row["ratios"]))]


def verdict(row: Row) -> str:
    if row["met"] is None:
        return "not measured in full"
    return ("**met**" if row["met"] else "missed") + ("" if row.get("clear", True) else ", within the noise")


def ratio_sections(goals: list[Row], heap: Row, others: list[Row]) -> list[str]:
    header = ["Case", "Filesystem", "Figure", "uringlog", "Against", "Ratio", "Quartiles", "Rounds"]
    rows = (
        [*ratio_cells(row), f"{'at most' if row['at_most'] else 'at least'} {row['goal']}×", verdict(row)]
        for row in goals
    )
    sentence = f"Heap at full load under {heap['limit_mib']} MiB, besides the write path's pool: {verdict(heap)}."
    if "peak_mib" in heap:
        sentence += f" The highest of any run was {heap['peak_mib']:.1f} MiB ({heap['case']}: {heap['engine']})."
    return [
        "## Targets",
        markdown([*header, "Target", "Result"], 5, rows),
        '"Within the noise" means that the target lies between the quartiles.',
        sentence,
        "## Other ratios",
        markdown(header, 5, map(ratio_cells, others)),
    ]


def what_ran(cases: list[Case]) -> str:
    def span(case: Case, figure: str) -> str:
        values = [value for engine in case.rounds for value in case.values(engine, figure)]
        return f"{min(values):.2f} to {max(values):.2f} s" if values else "-"

    rows = (
        [
            case.name,
            case.filesystem,
            case.about,
            "; ".join(f"{engine} {settings}" for engine, settings in case.settings.items()),
            str(case.round_count()),
            span(case, "warmup_seconds"),
            span(case, "seconds"),
            f"{case.wall_seconds:.0f} s",
        ]
        for case in cases
    )
    return markdown(["Case", "Filesystem", "Load", "Peers' settings", "Rounds", "Warm-up", "Timed", "In all"], 4, rows)


def write(folder: Path, host: dict[str, object], cases: list[Case], not_run: list[str]) -> str:
    """Returns the page's text."""
    goals = targets.target_rows(cases)
    heap = targets.heap_row(cases)
    others = targets.other_rows(cases)
    saved = [{it.name: getattr(case, it.name) for it in fields(case) if it.name != "runs"} for case in cases]
    raw = {"host": host, "targets": goals, "heap": heap, "ratios": others, "not_run": not_run, "cases": saved}
    parts = [INTRODUCTION, f"The host: {host['cpu']}, Linux {host['kernel']}. The root filesystem is {host['root']}."]
    parts += [*ratio_sections(goals, heap, others), "## What ran", what_ran(cases)]
    parts += [f"Not run: {', '.join(not_run)}."] if not_run else []
    for case in cases:
        parts += [f"In {case.name} on {case.filesystem}, {name} failed: {why}" for name, why in case.failures.items()]
    for filesystem in dict.fromkeys(case.filesystem for case in cases):
        parts += [f"## Figures on {filesystem}", table([case for case in cases if case.filesystem == filesystem])]
    page = "\n\n".join(parts) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in (("peers.json", json.dumps(raw) + "\n"), ("peers.md", page)):
        draft = folder / f"{name}.new"
        draft.write_text(text)
        draft.replace(folder / name)
    return page


def read(folder: Path) -> list[Case]:
    return [Case(runs={}, **saved) for saved in json.loads((folder / "peers.json").read_text())["cases"]]
