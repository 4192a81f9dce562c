"""scripts/bench-bystanders: how long one client waits while others load the server.

The bystander makes one small request every few milliseconds. It runs in a process of its own, so that making the
load does not delay it. Each row has a new store, which is deleted afterwards.
"""

import argparse
import json
import os
import selectors
import socket
import struct
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

SEND, PULL, QUERY_BY_KEY, HEARTBEAT, LIST_CONSUMERS, SEND_BATCH = 10, 11, 12, 34, 38, 320
SUCCESS, SYSTEM_BUSY, FLUSH_DISK_TIMEOUT = 0, 2, 10
# A send gets one of the last two only after 5 s, which the bystander's longest wait then shows.
DONE_OR_TIMED_OUT = (SUCCESS, SYSTEM_BUSY, FLUSH_DISK_TIMEOUT)
RESPONSE_FLAG = 1
# In seconds: the longest that any step may take, and the bystander's pause between requests.
PATIENCE = 120
PAUSE = 0.005

# Preloaded into the server. The first sync after the file $SLOW_SYNC appears takes 3 s, as do those that overlap it.
SLOW_SYNC = """
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int fdatasync(int fd) {
    const char *trigger = getenv("SLOW_SYNC");
    if (access(trigger, F_OK) == 0) {
        for (int step = 0; step < 300 && access(trigger, F_OK) == 0; step++) usleep(10000);
        unlink(trigger);
    }
    return syscall(SYS_fdatasync, fd);
}
"""


def require(holds: bool, failure: str) -> None:
    if not holds:
        raise RuntimeError(failure)


def request(code: int, body: bytes = b"", **fields: object) -> bytes:
    """A frame with a binary header."""
    pairs = b""
    for name, value in fields.items():
        text = str(value).encode()
        pairs += struct.pack(">H", len(name)) + name.encode() + struct.pack(">I", len(text)) + text
    header = struct.pack(">hBhiiII", code, 0, 401, 0, 0, 0, len(pairs)) + pairs
    return struct.pack(">II", 4 + len(header) + len(body), 1 << 24 | len(header)) + header + body


def send(topic: str, body: bytes) -> bytes:
    return request(SEND, body, topic=topic, queueId=0, sysFlag=0, bornTimestamp=0, flag=0)


def pull(topic: str) -> bytes:
    return request(PULL, consumerGroup="g", topic=topic, queueId=0, queueOffset=0, maxMsgNums=1, sysFlag=4)


class Connection:
    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.input = bytearray()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def receive(self) -> list[int]:
        """Reads once, and returns the codes of the responses that are now whole. It skips notifications."""
        data = self.socket.recv(1 << 20)
        require(bool(data), "the server closed a connection")
        self.input += data
        codes = []
        start = 0
        while len(self.input) >= start + 4:
            end = start + 4 + int.from_bytes(self.input[start : start + 4], "big")
            if end > len(self.input):
                break
            # Responses have our binary header, and the server's own requests have a JSON one.
            if self.input[start + 4] == 1:
                code, _language, _version, _opaque, flag = struct.unpack_from(">hBhii", self.input, start + 8)
                if flag & RESPONSE_FLAG:
                    codes.append(code)
            start = end
        del self.input[:start]
        return codes

    def call(self, requests: Sequence[bytes], accepted: Sequence[int] = (SUCCESS,)) -> None:
        self.socket.sendall(b"".join(requests))
        self.expect(len(requests), accepted)

    def expect(self, count: int, accepted: Sequence[int] = (SUCCESS,)) -> None:
        while count > 0:
            for code in self.receive():
                require(code in accepted, f"a request was answered with code {code}")
                count -= 1


@dataclass
class Server:
    port: int
    metrics_port: int

    def metric(self, name: str) -> int:
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(f"http://127.0.0.1:{self.metrics_port}/metrics", timeout=PATIENCE) as response:
            words = [line.split() for line in response.read().decode().splitlines()]
        return next(int(line[1]) for line in words if line[0] == name)


@dataclass
class Bench:
    binary: str
    work: Path

    @property
    def store(self) -> str:
        return str(self.work / "store")

    @contextmanager
    def serving(self, flags: str, environment: dict[str, str] | None = None) -> Iterator[Server]:
        command = [self.binary, "serve", self.store, "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
        log = self.work / "server.log"
        with log.open("w") as errors:
            process = subprocess.Popen(command + flags.split(), stderr=errors, env=os.environ | (environment or {}))
        try:
            wait_until(lambda: ", with " in log.read_text() or process.poll() is not None)
            said = log.read_text()
            require(process.poll() is None, f"the server did not start: {said}")
            port = said.partition("listening on 127.0.0.1:")[2].partition(" ")[0]
            metrics_port = said.partition("metrics at http://127.0.0.1:")[2].partition("/")[0]
            yield Server(int(port), int(metrics_port))
        finally:
            process.kill()
            process.wait()

    def beside(self, server: Server, probe: bytes, load: Callable[[], str]) -> str:
        """Runs `load`, which says what it did, while the bystander repeats `probe`. Returns the row's result."""
        running = self.work / "bystander-runs"
        with ProcessPoolExecutor(1) as processes:
            bystander = processes.submit(stand_by, server.port, probe, running)
            wait_until(lambda: running.exists() or bystander.done())
            try:
                done = load()
            finally:
                running.unlink(missing_ok=True)
            waits = sorted(bystander.result())
        median = waits[len(waits) // 2]
        return f"longest wait {waits[-1] * 1000:.1f} ms, median {median * 1000:.1f} ms of {len(waits)}; {done}"


def wait_until(holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        require(time.monotonic() < deadline, "a step took too long")
        time.sleep(0.01)


def stand_by(port: int, probe: bytes, running: Path) -> list[float]:
    """Creates the file `running`, and repeats a request until that is deleted. Returns each wait in seconds."""
    waits: list[float] = []
    with Connection(port) as connection:
        # The first request may create a topic or fill a cache.
        connection.call([probe])
        running.touch()
        while running.exists() or not waits:
            began = time.monotonic()
            connection.call([probe], DONE_OR_TIMED_OUT)
            waits.append(time.monotonic() - began)
            time.sleep(PAUSE)
    return waits


def hot_key(bench: Bench) -> str:
    """A pull, beside 16 connections that query a key of 2 million messages, again and again for 3 s."""
    message = b'{"topic":"t","keys":["hot"],"body":"x"}\n'
    put = [bench.binary, "put", bench.store, "--format", "jsonl", "--flush", "none", "--segment-size", "256MiB"]
    subprocess.run(put, input=message * 2_000_000, stdout=subprocess.DEVNULL, check=True)
    query = request(QUERY_BY_KEY, topic="t", key="hot", maxNum=32, beginTimestamp=0, endTimestamp=1 << 62)

    with bench.serving("") as server:

        def keep_asking(until: float) -> int:
            count = 0
            with Connection(server.port) as connection:
                while time.monotonic() < until:
                    connection.call([query])
                    count += 1
            return count

        def load() -> str:
            with ThreadPoolExecutor(16) as threads:
                counts = threads.map(keep_asking, [time.monotonic() + 3] * 16)
            return f"{sum(counts)} queries were answered"

        return bench.beside(server, pull("t"), load)


def slow_sync(bench: Bench) -> str:
    """A pull, beside 24 senders of 16 MiB each, which a sync of 3 s holds back."""
    library = bench.work / "slow_sync.so"
    trigger = bench.work / "slow-sync"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=SLOW_SYNC.encode(), check=True)
    environment = {"LD_PRELOAD": str(library), "SLOW_SYNC": str(trigger)}
    large = send("t", bytes(1 << 20))
    # The senders keep step, so that all of them still have messages when the store has no more room.
    in_step = threading.Barrier(24, timeout=PATIENCE)

    # The ring would bypass the preloaded library.
    with bench.serving("--io syscall --segment-size 512MiB", environment) as server:
        with Connection(server.port) as connection:
            connection.call([send("old", b"x")])

        def send_all(_: int) -> None:
            with Connection(server.port) as connection:
                for _ in range(16):
                    in_step.wait()
                    connection.socket.sendall(large)
                connection.expect(16, (SUCCESS, FLUSH_DISK_TIMEOUT))

        def load() -> str:
            trigger.touch()
            with ThreadPoolExecutor(24) as threads:
                list(threads.map(send_all, range(24)))
            require(not trigger.exists(), "no sync was slow")
            stalls = server.metric("uringlog_append_stalls_total")
            # A sender or two may have got all their messages in.
            require(stalls >= 20, f"only {stalls} appends were held back")
            return f"appends stalled {stalls} times"

        return bench.beside(server, pull("old"), load)


def exchange(fleet: Sequence[Connection], requests: Sequence[Sequence[bytes]]) -> None:
    """Sends each connection its requests, and reads until all are answered and no notification has come for 1 s."""
    with selectors.DefaultSelector() as selector:
        for connection, own in zip(fleet, requests):
            connection.socket.sendall(b"".join(own))
            selector.register(connection.socket, selectors.EVENT_READ, connection)
        unanswered = sum(map(len, requests))
        while ready := selector.select(PATIENCE if unanswered else 1):
            for key, _ in ready:
                codes = key.data.receive()
                require(not any(codes), f"a request was refused: {codes}")
                unanswered -= len(codes)
        require(unanswered == 0, "the server is silent")


def groups(bench: Bench) -> str:
    """A send, beside 300 connections that each join 100 groups, list the members of each, and leave."""
    names = [f"g{number}" for number in range(100)]
    consumers = [{"groupName": name} for name in names]
    bodies = [json.dumps({"clientID": f"c{number}", "consumerDataSet": consumers}) for number in range(300)]
    joins = [[request(HEARTBEAT, body.encode())] for body in bodies]
    listings = [request(LIST_CONSUMERS, consumerGroup=name) for name in names]

    with bench.serving("--segment-size 64MiB") as server:

        def load() -> str:
            with ExitStack() as stack:
                fleet = [stack.enter_context(Connection(server.port)) for _ in joins]
                exchange(fleet, joins)
                exchange(fleet, [listings] * len(fleet))
            wait_until(lambda: server.metric("uringlog_server_connections") <= 1)
            return f"{len(fleet)} connections joined, listed and left {len(names)} groups"

        return bench.beside(server, send("t", b"x"), load)


def keyed_batch(queue: int, first: int, count: int) -> bytes:
    """A batch for one of 30,000 queues. Each message has a unique key, as those of Java's clients do."""
    body = b"x" * 32
    messages = []
    for number in range(first, first + count):
        properties = b"UNIQ_KEY\x01%032X\x02" % number
        head = struct.pack(">IIIII", 22 + len(body) + len(properties), 0, 0, 0, len(body))
        messages.append(head + body + struct.pack(">H", len(properties)) + properties)
    topic = f"t{queue // 1000}"
    return request(SEND_BATCH, b"".join(messages), b=topic, e=queue % 1000, f=0, g=0, h=0)


def queues(bench: Bench) -> str:
    """A send, beside 40,000 messages a second over 30,000 queues for 40 s, in batches of 4."""
    rate, seconds, batch_size, steps_per_second = 40_000, 40, 4, 50
    batches = [keyed_batch(at % 30_000, at * batch_size, batch_size) for at in range(rate * seconds // batch_size)]
    per_step = rate // batch_size // steps_per_second

    with bench.serving("--queues 1000 --segment-size 256MiB") as server:

        def load() -> str:
            began = time.monotonic()
            with Connection(server.port) as connection:
                for step in range(seconds * steps_per_second):
                    time.sleep(max(0, began + step / steps_per_second - time.monotonic()))
                    connection.call(batches[step * per_step : (step + 1) * per_step], DONE_OR_TIMED_OUT)
            return f"{rate * seconds / (time.monotonic() - began):.0f} messages a second were sent"

        return bench.beside(server, send("t", b"x"), load)


ROWS = {"hot-key": hot_key, "slow-sync": slow_sync, "groups": groups, "queues": queues}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-bystanders", usage="%(prog)s [ROW ...]")
    parser.add_argument("binary", help=argparse.SUPPRESS)
    parser.add_argument("work", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)} (default: all)")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}; the rows are {', '.join(ROWS)}")
    for name in options.rows or ROWS:
        with tempfile.TemporaryDirectory(dir=options.work) as work:
            print(f"{name}: {ROWS[name](Bench(options.binary, Path(work)))}", flush=True)
        # Deleting a store leaves work for the disk, which must not fall to the next row.
        os.sync()


if __name__ == "__main__":
    main()
