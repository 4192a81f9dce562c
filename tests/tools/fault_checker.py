"""Judges a fault run by what its nodes have printed, and by their stores at the end.

Retention deletes most messages before the end. But if one were lost or taken back, another would take its place in its
queue, and someone would see that one there. So every sighting of a place must agree with every other.
"""

import json
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

Place = tuple[int, int]


class Sighting(NamedTuple):
    name: str
    offset: int
    store_ms: int


class Checker:
    def __init__(self, uringlog: str) -> None:
        self.uringlog = uringlog
        self.problems: list[str] = []
        self.by_place: dict[Place, Sighting] = {}
        self.places: dict[str, Place] = {}
        # The log offset from which all three final stores have every message, and where their queues end.
        self.log_start: int | None = None
        self.queue_ends: dict[int, int] = {}
        self.in_stores: set[Place] = set()
        self.counts = {"acked": 0, "read": 0, "timed": 0}

    def check_stores(self, stores: list[Path]) -> None:
        """Each is sound, and all have the same bytes and the same queues."""
        for store in stores:
            if subprocess.run([self.uringlog, "verify", store], check=False, stdout=subprocess.DEVNULL).returncode:
                self.problems.append(f"{store} is damaged")
        stats = [json.loads(subprocess.check_output([self.uringlog, "stat", store, "--json"])) for store in stores]
        ends = [(it["max_offset"], {queue["queue"]: queue["max_offset"] for queue in it["queues"]}) for it in stats]
        if any(end != ends[0] for end in ends):
            self.problems.append(f"the logs end differently: {ends}")
        self.log_start = max(stat["min_offset"] for stat in stats)
        self.queue_ends = ends[0][1]
        for start in range(self.log_start or 0, ends[0][0], stats[0]["segment_size"]):
            if len({(store / "commitlog" / f"{start:020}").read_bytes() for store in stores}) > 1:
                self.problems.append(f"the segments at {start} differ")
        for line in subprocess.check_output([self.uringlog, "dump", stores[0]]).splitlines():
            record = json.loads(line)
            if "deliver_at_ms" in record:
                continue
            place = (record["queue"], record["queue_offset"])
            self.in_stores.add(place)
            self.note("stored", place, Sighting(record["keys"][0], record["offset"], record["store_ms"]))

    def check_seen(self, files: list[Path]) -> None:
        timed = []
        for file in files:
            # A node that was killed may have left half a line.
            for line in file.read_text().split("\n")[:-1]:
                kind, name, *numbers = line.split()
                self.counts[kind] += 1
                if kind == "timed":
                    timed.append(name)
                    continue
                queue, queue_offset, offset, store_ms = map(int, numbers)
                self.note(kind, (queue, queue_offset), Sighting(name, offset, store_ms))
        if not all(self.counts.values()):
            self.problems.append("there is too little to judge")
        if self.log_start is None:
            return
        self.problems += [f"the timed message {name} was never delivered" for name in timed if name not in self.places]
        for (queue, queue_offset), seen in self.by_place.items():
            is_missing = seen.offset >= self.log_start and (queue, queue_offset) not in self.in_stores
            if is_missing or queue_offset >= self.queue_ends.get(queue, 0):
                self.problems.append(f"{seen} has vanished")

    def note(self, kind: str, place: Place, seen: Sighting) -> None:
        if seen.name.startswith("late"):
            self.problems.append(f"{seen} was {kind} long before its time")
        if seen.store_ms > time.time() * 1000:
            self.problems.append(f"{seen} has the time of a clock that was ahead")
        if (other := self.by_place.setdefault(place, seen)) != seen:
            self.problems.append(f"{seen} was {kind} at {place}, where {other} was seen too")
        if (first := self.places.setdefault(seen.name, place)) != place:
            self.problems.append(f"{seen.name} was {kind} at {place}, and was seen at {first} too")

    def summary(self) -> str:
        counts = "{acked} acknowledgements, {timed} timed messages and {read} reads".format(**self.counts)
        if self.problems:
            return "\n".join([*self.problems[:10], f"FAILED: {len(self.problems)} problems in {counts}"])
        return f"{counts}: none lost, moved, taken back or stored twice, and the logs are identical"
