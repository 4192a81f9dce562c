"""Puts a cluster of three through seeded faults under load, and checks all that its producers and consumers have seen.

scripts/cluster-faults runs it, in namespaces of its own, with the nodes' disks made. Each node gets a network namespace.
Usage: cluster_faults.py URINGLOG FAULT-NODE WORK FAULTS SEED
"""

import fcntl
import json
import os
import random
import shutil
import signal
import struct
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fault_checker import Checker

IDS = (1, 2, 3)
PORT = 10920
PEERS = ",".join(f"{n}=10.9.0.{n}:{PORT}" for n in IDS)
PATIENCE = 60.0
SHUTDOWN = 0x8004587D
NO_LOG_FLUSH = 2
LOOP_MAJOR = 7
STEP_SECONDS = 7200

Heal = Callable[[], None]
Fault = Callable[[int], Heal]


def sh(line: str) -> None:
    subprocess.run(line.split(), check=True)


class Run:
    def __init__(self, uringlog: str, fault_node: str, work: Path, seed: int) -> None:
        self.uringlog = uringlog
        self.fault_node = fault_node
        self.work = work
        self.random = random.Random(seed)
        self.nodes: dict[int, subprocess.Popen[bytes]] = {}
        self.lives = 0
        self.blocks = 0
        self.frozen: set[int] = set()
        self.made: Counter[str] = Counter()

    def set_up(self) -> None:
        sh("ip link add hub type bridge")
        sh("ip address add 10.9.0.254/24 dev hub")
        sh("ip link set hub up")
        for n in IDS:
            sh(f"ip netns add node{n}")
            sh(f"ip link add to{n} type veth peer name wire netns node{n}")
            sh(f"ip link set to{n} master hub up")
            sh(f"ip -n node{n} address add 10.9.0.{n}/24 dev wire")
            sh(f"ip -n node{n} link set wire up")
            self.disk(n).mkdir()
            self.mount(n)
            self.set_clock(n, 0)

    def set_clock(self, n: int, step_seconds: int) -> None:
        (self.work / "new-clock").write_text(f"{step_seconds:+}\n")
        (self.work / "new-clock").replace(self.work / f"clock{n}")

    def check_is_own_mount(self, n: int) -> None:
        if os.major(self.disk(n).stat().st_dev) != LOOP_MAJOR or not self.disk(n).is_mount():
            raise RuntimeError(f"{self.disk(n)} is no loop mount")

    def disk(self, n: int) -> Path:
        return self.work / f"disk{n}"

    def mount(self, n: int) -> None:
        subprocess.run(["mount", "-o", "loop", self.work / f"image{n}", self.disk(n)], check=True)

    def unmount(self, n: int) -> None:
        # The kernel closes a dead process's rings, and their files, a moment later.
        self.wait_until(
            f"disk {n} is free",
            lambda: subprocess.run(["umount", self.disk(n)], check=False, capture_output=True).returncode == 0,
        )

    def start(self, n: int, is_quiet: bool = False) -> None:
        self.lives += 1
        life = "quiet" if is_quiet else str(self.lives)
        path = self.random.choice(["mmap", "mmap", "staged", "direct"])
        line = ["nsenter", f"--net=/run/netns/node{n}", self.fault_node, str(self.disk(n) / "store"), str(n), PEERS]
        clock = {
            **os.environ,
            "LD_PRELOAD": os.environ["LIBFAKETIME"],
            "FAKETIME_TIMESTAMP_FILE": str(self.work / f"clock{n}"),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }
        with open(self.work / f"seen-{self.lives}", "w") as seen:
            self.nodes[n] = subprocess.Popen([*line, path, life], stdin=subprocess.PIPE, stdout=seen, env=clock)

    def end(self, n: int) -> None:
        node = self.nodes.pop(n)
        if node.poll() is not None:
            raise RuntimeError(f"node {n} has ended by itself, with status {node.returncode}")
        node.kill()
        node.wait()

    def close(self, n: int) -> None:
        node = self.nodes.pop(n)
        node.communicate(timeout=PATIENCE)
        if node.returncode != 0:
            raise RuntimeError(f"node {n} has closed with status {node.returncode}")

    def cluster(self, words: str) -> "subprocess.CompletedProcess[bytes]":
        running = ",".join(f"10.9.0.{n}:{PORT}" for n in self.nodes)
        line = [self.uringlog, "cluster", *words.split(), "--peer", running]
        return subprocess.run(line, check=False, capture_output=True)

    def status(self) -> dict[str, Any]:
        """What the leader says, or nothing if there is none."""
        for n, node in self.nodes.items():
            if node.poll() is not None:
                raise RuntimeError(f"node {n} has ended by itself, with status {node.returncode}")
        answer = self.cluster("status --json")
        status: dict[str, Any] = json.loads(answer.stdout) if answer.returncode == 0 else {}
        return status if status.get("role") == "leader" else {}

    def has_group(self, n: int) -> bool:
        line = [self.uringlog, "cluster", "status", "--json", "--peer", f"10.9.0.{n}:{PORT}"]
        answer = subprocess.run(line, check=False, capture_output=True)
        status: dict[str, Any] = json.loads(answer.stdout) if answer.returncode == 0 else {"role": "joining"}
        return status["role"] != "joining" and not any(it["problems"] for it in status["nodes"])

    def is_whole(self, most_lag: int = 1 << 20) -> bool:
        # Just after a wipe, the leader still reports the node as it was. Once it has a group again, the leader knows.
        if not all(self.has_group(n) for n in IDS):
            return False
        nodes = self.status().get("nodes", [])
        fit = [it for it in nodes if it["role"] != "learner" and it["silent_ms"] is not None and it["silent_ms"] < 100]
        return len(fit) == len(IDS) and all(it["lag_bytes"] <= most_lag for it in fit)

    def wait_until(self, what: str, holds: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not holds():
            if time.monotonic() > deadline:
                asked = ([self.uringlog, "cluster", "status", "--peer", f"10.9.0.{n}:{PORT}"] for n in self.nodes)
                for line in asked:
                    subprocess.run(line, check=False)
                raise RuntimeError(f"never happened: {what}")
            time.sleep(0.05)

    def kill(self, n: int) -> Heal:
        self.end(n)
        return lambda: self.start(n)

    def restart(self, n: int) -> Heal:
        self.close(n)
        return lambda: self.start(n)

    def pause(self, n: int) -> Heal:
        node = self.nodes[n]
        node.send_signal(signal.SIGSTOP)
        return lambda: node.send_signal(signal.SIGCONT)

    def power_cut(self, *ids: int) -> Heal:
        # A machine without power says nothing more, and ext4 can report success for a sync that the cut overtook.
        for n in ids:
            self.nodes[n].send_signal(signal.SIGSTOP)
        for n in ids:
            os.waitid(os.P_PID, self.nodes[n].pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            self.check_is_own_mount(n)
            root = os.open(self.disk(n), os.O_RDONLY)
            fcntl.ioctl(root, SHUTDOWN, struct.pack("I", NO_LOG_FLUSH))
            os.close(root)
            self.end(n)
            self.unmount(n)
            self.mount(n)

        def heal() -> None:
            for n in ids:
                self.start(n)

        return heal

    def wipe(self, n: int) -> Heal:
        self.end(n)
        shutil.rmtree(self.disk(n) / "store")
        return lambda: self.start(n)

    def flipped_bit(self, n: int) -> Heal:
        """After a power cut, in the last bytes of the log, anywhere in the log, or in one of the store's own files."""
        heal = self.power_cut(n)
        store = self.disk(n) / "store"
        used = {file: len(file.read_bytes().rstrip(b"\0")) for file in store.glob("commitlog/0*")}
        segments = sorted(file for file, length in used.items() if length)
        own = sorted(file for file in store.glob("uringlog.*") if file.is_file() and file.stat().st_size)
        file, within = self.random.choice(
            [(segments[-1], 4000), (self.random.choice(segments), 1 << 30), (self.random.choice(own), 1 << 30)]
        )
        content = file.read_bytes()
        length = max(1, len(content.rstrip(b"\0")))
        at = length - 1 - self.random.randrange(min(length, within))
        with open(file, "r+b") as spoiled:
            spoiled.seek(at)
            spoiled.write(bytes([content[at] ^ 1 << self.random.randrange(8)]))
        return heal

    def hung_disk(self, n: int) -> Heal:
        self.freeze(n, "--freeze")
        self.frozen.add(n)
        return lambda: self.thaw(n)

    def thaw(self, n: int) -> None:
        self.frozen.remove(n)
        self.freeze(n, "--unfreeze")

    def freeze(self, n: int, flag: str) -> None:
        self.check_is_own_mount(n)
        subprocess.run(["fsfreeze", flag, self.disk(n)], check=True)

    def clock_step(self, n: int) -> Heal:
        """The node is offered the lead, too."""
        self.set_clock(n, self.random.choice([-STEP_SECONDS, STEP_SECONDS]))
        self.cluster(f"transfer {n}")
        return lambda: self.set_clock(n, 0)

    def block(self, links: list[tuple[int, int]], selector: str = "") -> Heal:
        """Drops what the first of each pair sends to the second."""
        # Two faults may block one link, and each takes only its own rule away.
        self.blocks += 1
        rule = self.blocks

        def change(verb: str) -> None:
            for sender, receiver in links:
                sh(f"ip -n node{sender} rule {verb} pref {rule} to 10.9.0.{receiver} {selector} blackhole")

        change("add")
        return lambda: change("del")

    def partition(self, n: int) -> Heal:
        others = self.random.sample([other for other in IDS if other != n], self.random.choice([1, 2, 2]))
        return self.block([link for other in others for link in [(n, other), (other, n)]])

    def one_way_partition(self, n: int) -> Heal:
        """Either all packets in one direction are lost, or only those of the connections that one side has opened."""
        is_deaf = self.random.random() < 0.5
        links = [(other, n) if is_deaf else (n, other) for other in IDS if other != n]
        return self.block(links, self.random.choice(["", f"ipproto tcp dport {PORT}"]))

    def round(self) -> None:
        """One fault, or two at once, which may leave no majority for a while."""
        self.wait_until("a node leads", self.status)
        leader = self.status().get("leader", 1)
        targets = self.random.sample(IDS, 2)
        if self.random.random() < 0.6:
            targets = [leader, next(n for n in targets if n != leader)]
        faults: list[Fault] = [self.kill, self.pause, self.partition, self.one_way_partition, self.power_cut]
        faults.append(self.hung_disk)
        chosen = self.random.choices(faults, k=self.random.choice([1, 1, 2]))
        special = self.random.random()
        if special < 0.05:
            self.made["power cut of all nodes"] += 1
            self.power_cut(*IDS)()
            return
        if special < 0.4:
            # A second disk or clock must not go wrong before the first is right again.
            self.wait_until("all nodes have caught up", self.is_whole)
            chosen[0] = self.random.choice([self.wipe, self.flipped_bit, self.flipped_bit, self.clock_step])
        elif special < 0.45:
            chosen[0] = self.restart
        heals = [fault(n) for fault, n in zip(chosen, targets)]
        self.made.update(fault.__name__.replace("_", " ") for fault in chosen)
        time.sleep(self.random.choice([0.05, 0.3, 0.7, 1.2, 3.0]) * self.random.uniform(0.5, 1))
        self.random.shuffle(heals)
        for heal in heals:
            heal()
            time.sleep(self.random.uniform(0, 0.3))

    def settle(self) -> None:
        """Lets the nodes run without producers until all have everything, and closes them."""
        for n in IDS:
            self.end(n)
            self.start(n, is_quiet=True)
        self.wait_until("all nodes have caught up", self.is_whole)
        # By then each node has also read its whole log, and mended it.
        time.sleep(4)
        self.wait_until("all nodes have everything", lambda: self.is_whole(most_lag=0))
        time.sleep(0.5)
        leader = self.status().get("leader")
        for n in sorted(IDS, key=lambda n: n == leader):
            self.close(n)


def main() -> None:
    uringlog, fault_node, work, faults, seed = sys.argv[1:]
    run = Run(uringlog, fault_node, Path(work), int(seed))
    checker = Checker(uringlog)
    run.set_up()
    try:
        for n in IDS:
            run.start(n)
        while run.made.total() < int(faults):
            run.round()
        run.settle()
        checker.check_stores([run.disk(n) / "store" for n in IDS])
    except RuntimeError as error:
        checker.problems.append(str(error))
    finally:
        for n in list(run.frozen):
            run.thaw(n)
        for node in run.nodes.values():
            node.kill()
            node.wait()
    checker.check_seen(sorted(Path(work).glob("seen-*")))
    kinds = ", ".join(f"{count} {kind}" for kind, count in run.made.most_common())
    print(f"seed {seed}: {run.made.total()} faults ({kinds})")
    print(checker.summary())
    sys.exit(bool(checker.problems))


if __name__ == "__main__":
    main()
