"""scripts/bench-network: `uringlog serve` beside a real broker with SYNC_FLUSH, under the same clients."""

import argparse
import json
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from engines import URINGLOG, Figures, figures
from run import Case, host, rocketmq_version, table

NAME_SERVER, BROKER, OURS = 9876, 10911, 10921
SHOWN = ("msgs_per_sec", "ack_us.p99", "anonymous_mib")
BROKER_SETTINGS = f"""
brokerName=broker
brokerIP1=127.0.0.1
brokerIP2=127.0.0.1
bindAddress=127.0.0.1
namesrvAddr=127.0.0.1:{NAME_SERVER}
flushDiskType=SYNC_FLUSH
brokerFastFailureEnable=false
timerWheelEnable=false
diskMaxUsedSpaceRatio=95
"""


@dataclass
class Server:
    processes: "list[subprocess.Popen[bytes]]"
    port: int
    routes: int

    def resume(self) -> None:
        for process in self.processes:
            process.send_signal(signal.SIGCONT)

    def pause(self) -> None:
        for process in self.processes:
            process.send_signal(signal.SIGSTOP)

    def anonymous_kib(self) -> int:
        statuses = (Path(f"/proc/{process.pid}/status").read_text().split() for process in self.processes)
        return sum(int(status[status.index("RssAnon:") + 1]) for status in statuses)

    def measure(self, client: Callable[["Server"], list[str]]) -> Figures:
        """The server runs only meanwhile, so that its background work costs its rival nothing."""
        self.resume()
        peak = 0
        with subprocess.Popen(client(self), stdout=subprocess.PIPE) as load:
            while load.poll() is None:
                peak = max(peak, self.anonymous_kib())
                time.sleep(0.1)
            report = json.loads(load.communicate()[0].splitlines()[-1])
        self.pause()
        subprocess.run(["sync"], check=True)
        return figures(report) | {"anonymous_mib": peak / 1024}


def java(home: Path, main: str, *arguments: object) -> list[str]:
    script = 'source scripts/common.sh; java_line "$@"; exec "${java[@]}"'
    return ["bash", "-c", script, "bench-network", "net5", str(home), main, *map(str, arguments)]


@contextmanager
def serving(command: list[str], port: int, routes: int) -> Iterator[Server]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 60
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"it did not start: {command}")
                time.sleep(0.1)
            yield Server([process], port, routes)
        finally:
            process.kill()


def generator(producers: int, in_flight: int, seconds: float, server: Server) -> list[str]:
    line = f"bench --json --connect 127.0.0.1:{server.port} --producers {producers} --in-flight {in_flight}"
    return [URINGLOG, *line.split(), "--warmup", "500ms", "--duration", f"{seconds * 1000:.0f}ms"]


def java_client(home: Path, in_flight: int, seconds: float, server: Server) -> list[str]:
    return java(home, "uringlog.interop.Load", f"127.0.0.1:{server.routes}", in_flight, 8, seconds)


def rocketmq(stack: ExitStack, work: Path, main: str, settings: str, port: int) -> Server:
    file = work / f"{port}.conf"
    file.write_text(f"rocketmqHome={work}\nstorePathRootDir={work}/broker{port}\n{settings}\nlistenPort={port}\n")
    return stack.enter_context(serving(java(work, f"org.apache.rocketmq.{main}", "-c", file), port, NAME_SERVER))


def start_name_server(stack: ExitStack, work: Path) -> None:
    rocketmq(stack, work, "namesrv.NamesrvStartup", "bindAddress=127.0.0.1", NAME_SERVER)


def start(stack: ExitStack, work: Path, more_settings: str = "") -> dict[str, Server]:
    start_name_server(stack, work)
    broker = rocketmq(stack, work, "broker.BrokerStartup", BROKER_SETTINGS + more_settings, BROKER)
    ours = [URINGLOG, "serve", str(work / "ours"), "--listen", f"127.0.0.1:{OURS}", "--retention-size", "3GiB"]
    return {"RocketMQ": broker, "uringlog": stack.enter_context(serving(ours, OURS, OURS))}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-network")
    parser.add_argument("work", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    clients: dict[str, Callable[[Server], list[str]]] = {
        f"generator, {producers} x {in_flight} in flight": partial(generator, producers, in_flight, options.seconds)
        for producers, in_flight in ((1, 1), (16, 1), (1, 64), (1, 256))
    }
    clients["Java client, 1 x 256 in flight"] = partial(java_client, options.work, 256, options.seconds)

    with ExitStack() as stack:
        servers = start(stack, options.work)
        time.sleep(3)
        # This warms the broker's JIT.
        servers["RocketMQ"].measure(partial(generator, 4, 64, 25))
        servers["uringlog"].measure(partial(generator, 4, 64, 1))
        cases = [
            Case(case, SHOWN, {name: partial(server.measure, client) for name, server in servers.items()})
            for case, client in clients.items()
        ]
        for _ in range(options.rounds):
            for case in cases:
                for name, run in case.runs.items():
                    case.rounds.setdefault(name, []).append(run())

    about = {name: value for name, value in host(options.work).items() if name != "xfs"}
    about["rocketmq"] = rocketmq_version("net5")
    raw = {"host": about, "seconds": options.seconds, "cases": {case.name: case.rounds for case in cases}}
    text = "# The current run over the network\n\nWritten by `scripts/bench-network`. "
    text += f"[Performance](../docs/performance.md#over-the-network) explains it.\n\n{table(cases)}\n"
    Path("results/network.json").write_text(json.dumps(raw) + "\n")
    Path("results/network.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
