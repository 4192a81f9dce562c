"""What the device gives a bare loop of writes, which encodes, indexes and hands over nothing."""

import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engines import MIB, RECORD_OVERHEAD, Figures, Load

BLOCK = 4096
BUFFER = 8 * MIB
GROWING_FILE = 2048 * MIB
REWRITTEN_FILE = 64 * MIB


@contextmanager
def new_file(store: Path, flags: int = 0) -> Iterator[int]:
    store.mkdir()
    file = os.open(store / "floor", os.O_WRONLY | os.O_CREAT | flags)
    try:
        yield file
    finally:
        os.close(file)


def random_buffer() -> memoryview:
    """Aligned for O_DIRECT. With huge pages, a write goes to the device in few pieces."""
    buffer = mmap.mmap(-1, BUFFER, mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    buffer.write(os.urandom(MIB) * (BUFFER // MIB))
    return memoryview(buffer)


def write(file: int, data: memoryview, offset: int) -> None:
    if os.pwrite(file, data, offset) != len(data):
        raise OSError("a write of the floor was cut short")


def growing(store: Path, load: Load, seconds: float) -> Figures:
    """One O_DIRECT, O_DSYNC write for all the messages in flight, into blocks that are allocated and not yet written.

    For a lone message the blocks are written beforehand, as a log can afford to do at that rate.
    """
    window = load.threads * load.in_flight
    group = window * (load.size + RECORD_OVERHEAD)
    size = REWRITTEN_FILE if window == 1 else GROWING_FILE
    buffer = random_buffer()
    with new_file(store, os.O_DIRECT | os.O_DSYNC) as file:
        os.posix_fallocate(file, 0, size)
        if window == 1:
            for offset in range(0, size, BUFFER):
                write(file, buffer, offset)
        os.fsync(file)
        groups = 0
        began = time.monotonic()
        while (elapsed := time.monotonic() - began) < seconds and (groups + 1) * group <= size:
            first_block = groups * group // BLOCK
            groups += 1
            last_block = (groups * group - 1) // BLOCK
            write(file, buffer[: (last_block - first_block + 1) * BLOCK], first_block * BLOCK)
    return {"msgs_per_sec": groups * window / elapsed, "seconds": elapsed}


def rewriting(store: Path, load: Load, seconds: float) -> Figures:
    """One pwrite and fdatasync for all the messages in flight, going round a file that is written and cached."""
    window = load.threads * load.in_flight
    buffer = random_buffer()
    group = buffer[: window * (load.size + RECORD_OVERHEAD)]
    with new_file(store) as file:
        # Larger writes would make larger folios, and a small write would then dirty all of one.
        piece = buffer[: 64 << 10]
        for offset in range(0, REWRITTEN_FILE, len(piece)):
            write(file, piece, offset)
        os.fsync(file)
        groups = 0
        began = time.monotonic()
        while (elapsed := time.monotonic() - began) < seconds:
            write(file, group, groups % (REWRITTEN_FILE // len(group)) * len(group))
            os.fdatasync(file)
            groups += 1
    return {"msgs_per_sec": groups * window / elapsed, "seconds": elapsed}


def sequential(store: Path, seconds: float) -> Figures:
    """Writes of 1 MiB, synced every 128 MiB. The file is emptied at 1 GiB, so that the kernel can reuse memory."""
    piece = random_buffer()[:MIB]
    with new_file(store) as file:
        written = 0
        began = time.monotonic()
        while time.monotonic() - began < seconds:
            write(file, piece, written % 1024 * MIB)
            written += 1
            if written % 128 == 0:
                os.fdatasync(file)
            if written % 1024 == 0:
                os.ftruncate(file, 0)
        os.fdatasync(file)
        elapsed = time.monotonic() - began
    return {"log_mib_per_sec": written / elapsed, "seconds": elapsed}
