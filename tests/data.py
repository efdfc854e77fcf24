"""Putting known bytes in volumes, and damage on drives."""

import os
import random

from harness import MIB

CHUNK = 4 * MIB


def noise(seed, length):
    """Incompressible bytes that depend only on `seed`."""
    return random.Random(seed).randbytes(length)


def write_all(handle, data, offset=0):
    for start in range(0, len(data), CHUNK):
        handle.pwrite(data[start : start + CHUNK], offset + start)


def read_all(handle, length, offset=0):
    chunks = (handle.pread(min(CHUNK, length - start), offset + start) for start in range(0, length, CHUNK))
    return b"".join(chunks)


def assert_same(found, expected, what):
    """Names the first difference, where pytest would try to print megabytes."""
    if found != expected:
        assert len(found) == len(expected), f"{what}: {len(found)} bytes instead of {len(expected)}"
        at = next(at for at in range(0, len(found), 512) if found[at : at + 512] != expected[at : at + 512])
        raise AssertionError(f"{what}: the sector at byte {at} is wrong")


def fill(node, name, length=24 * MIB, copies=None, pool="default"):
    """Creates a volume full of noise, written in large and small pieces, and returns its contents."""
    node.create_volume(name, length, copies, pool)
    contents = bytearray(noise(name, length))
    handle = node.connect(name)
    write_all(handle, contents)
    rng = random.Random(name)
    for offset in rng.sample(range(0, length, 4096), 50):
        contents[offset : offset + 4096] = rng.randbytes(4096)
        handle.pwrite(contents[offset : offset + 4096], offset)
    handle.shutdown()
    return bytes(contents)


def check(node, export, expected):
    """The export starts with `expected`."""
    handle = node.connect(export)
    assert_same(read_all(handle, len(expected)), expected, export)
    handle.shutdown()


def scribble(path, start=0):
    """Overwrites a drive file with garbage from `start` to its end, in place."""
    garbage = noise("garbage", MIB)
    size = path.stat().st_size
    with open(path, "r+b") as file:
        file.seek(start)
        while file.tell() < size:
            file.write(garbage[: size - file.tell()])
        file.flush()
        os.fsync(file.fileno())
