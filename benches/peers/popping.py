"""The networked part of scripts/bench-jobs: pops and acknowledgements, beside a real broker with SYNC_FLUSH."""

import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from engines import URINGLOG
from network import Server, java, start
from run import Case, table

ROUNDS = 5
# Each run reads these anew, in a group of its own. It must not get to their end.
BACKLOG = 400_000


def workers(home: Path, count: int, warmup: float, server: Server) -> list[str]:
    return java(home, "uringlog.interop.PopLoad", f"127.0.0.1:{server.port}", count, warmup, 2)


def fill(server: Server) -> None:
    load = f"bench --connect 127.0.0.1:{server.port} --rate 20k --warmup 0s --duration {BACKLOG // 20_000}s"
    subprocess.run([URINGLOG, *load.split()], check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    work = Path(sys.argv[1])
    with ExitStack() as stack:
        # A broker keeps its leases in the timer wheel.
        servers = start(stack, work, "timerWheelEnable=true")
        time.sleep(3)
        for server in servers.values():
            fill(server)
            # This warms the broker's JIT.
            server.measure(partial(workers, work, 16, 10))
        cases = []
        for count in (1, 16):
            runs = {name: partial(it.measure, partial(workers, work, count, 4)) for name, it in servers.items()}
            cases.append(Case(f"16 workers, {count} in each pop", ("msgs_per_sec",), dict(runs)))
        for _ in range(ROUNDS):
            for case in cases:
                for name, run in case.runs.items():
                    case.rounds.setdefault(name, []).append(run())
    print(table(cases))


if __name__ == "__main__":
    main()
