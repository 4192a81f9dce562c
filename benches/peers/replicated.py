"""scripts/bench-replication: a group of three beside a SYNC_MASTER with two slaves, and beside one node."""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from engines import URINGLOG, Figures
from network import (
    BROKER,
    BROKER_SETTINGS,
    NAME_SERVER,
    SHOWN,
    Server,
    generator,
    java_client,
    rocketmq,
    serving,
    start_name_server,
)
from report import markdown
from run import Case, host, rocketmq_version, table
from targets import quartiles

GROUP, DIRECT, LONE, ROCKETMQ = "three nodes", "three nodes, direct", "one node", "RocketMQ"
# Each node takes clients on its port, and other nodes on the next.
PORTS = {GROUP: [11011, 11021, 11031], DIRECT: [11111, 11121, 11131]}
LONE_PORT = 11041
# The Java client needs a long warm-up each time.
JAVA_ROUNDS = 3
SETTLING_SECONDS = 1.5
# With the default of one, a 5.x master waits for no slave. A paused master must not drop its slaves.
REPLICA_SETTINGS = """
totalReplicas=3
inSyncReplicas=2
haHousekeepingInterval=600000
haTransferBatchSize=1048576
"""

Client = Callable[[Server], list[str]]


def start_brokers(stack: ExitStack, work: Path) -> Server:
    start_name_server(stack, work)
    processes = []
    for number, role in enumerate(["SYNC_MASTER", "SLAVE", "SLAVE"]):
        port = BROKER + 10 * number
        own = f"brokerId={number}\nbrokerRole={role}\nhaListenPort={port + 1}\n"
        settings = BROKER_SETTINGS + REPLICA_SETTINGS + own
        processes += rocketmq(stack, work, "broker.BrokerStartup", settings, port).processes
    return Server(processes, BROKER, NAME_SERVER)


def start_node(stack: ExitStack, work: Path, port: int, flags: str) -> Server:
    line = f"--listen 127.0.0.1:{port} --retention-size 3GiB {flags}"
    return stack.enter_context(serving([URINGLOG, "serve", str(work / str(port)), *line.split()], port, port))


def peers(group: str) -> str:
    return ",".join(f"{node}=127.0.0.1:{port + 1}" for node, port in enumerate(PORTS[group], 1))


def start_group(stack: ExitStack, work: Path, group: str, flags: str) -> Server:
    processes = []
    for node, port in enumerate(PORTS[group], 1):
        processes += start_node(stack, work, port, f"--node-id {node} --peers {peers(group)} {flags}").processes
    return Server(processes, PORTS[group][0], PORTS[group][0])


def measure(name: str, server: Server, client: Client) -> Figures:
    """A pause can change who leads, so the load waits until that is settled."""
    server.resume()
    time.sleep(SETTLING_SECONDS)
    if name in PORTS:
        status = json.loads(subprocess.check_output([URINGLOG, "cluster", "status", "--json", "--peer", peers(name)]))
        server.port = server.routes = PORTS[name][status["leader"] - 1]
    return server.measure(client)


def ratios(cases: list[Case]) -> str:
    rows = []
    for case in cases:
        for group, other in ((GROUP, ROCKETMQ), (DIRECT, ROCKETMQ), (GROUP, LONE)):
            for figure in SHOWN[:2]:
                pairs = zip(case.values(group, figure), case.values(other, figure))
                low, median, high = quartiles([ours / theirs for ours, theirs in pairs])
                rows.append([case.name, figure, group, other, f"{median:.2f}×", f"{low:.2f} to {high:.2f}"])
    return markdown(["Case", "Figure", "uringlog", "Against", "Ratio", "Quartiles"], 4, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-replication")
    parser.add_argument("work", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=2)
    options = parser.parse_args()
    clients: dict[str, Client] = {
        "generator, 1 in flight": partial(generator, 1, 1, options.seconds),
        "generator, 256 in flight": partial(generator, 1, 256, options.seconds),
        "Java client, 256 in flight": partial(java_client, options.work, 256, options.seconds),
    }

    with ExitStack() as stack:
        servers = {
            ROCKETMQ: start_brokers(stack, options.work),
            GROUP: start_group(stack, options.work, GROUP, ""),
            DIRECT: start_group(stack, options.work, DIRECT, "--write-path direct"),
            LONE: start_node(stack, options.work, LONE_PORT, ""),
        }
        # A slave learns of its master from the NameServer, and connects within five seconds.
        time.sleep(12)
        # This warms the brokers' JIT.
        for name, server in servers.items():
            measure(name, server, partial(generator, 4, 64, 30 if name == ROCKETMQ else 1))
        cases = [
            Case(case, SHOWN, {name: partial(measure, name, server, client) for name, server in servers.items()})
            for case, client in clients.items()
        ]
        for number in range(options.rounds):
            for case in cases if number < JAVA_ROUNDS else cases[:-1]:
                for name in reversed(case.runs) if number % 2 else case.runs:
                    case.rounds.setdefault(name, []).append(case.runs[name]())

    about = {name: value for name, value in host(options.work).items() if name != "xfs"}
    about["rocketmq"] = rocketmq_version("net5")
    raw = {"host": about, "seconds": options.seconds, "cases": {case.name: case.rounds for case in cases}}
    text = "# The current run with replication\n\nWritten by `scripts/bench-replication`. "
    text += f"[Performance](../docs/performance.md#replicated) explains it.\n\n{ratios(cases)}\n\n{table(cases)}\n"
    Path("results/replication.json").write_text(json.dumps(raw) + "\n")
    Path("results/replication.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
