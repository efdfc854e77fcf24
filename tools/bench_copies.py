"""The measurements of `tools/bench` that are about streams."""

import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import bench_rig as rig
from bench_rig import MIB, POOL, Node

BLOCK_BYTES = 4096
# Long enough for a checkpoint, so that the change lies in the index's runs.
SETTLE_SECONDS = 4


def increment(node: Node, name: str, stream: Path, change: Callable[[], object]) -> dict[str, float]:
    """Makes a change to a dataset that has a copy, and measures the stream that carries it there."""
    base = node.ask("snapshot", "list", name)["snapshots"][-1]["name"]
    change()
    node.ask("snapshot", "create", f"{name}@{base}x")
    node.stop()
    node.start()
    time.sleep(SETTLE_SECONDS)
    stream.unlink(missing_ok=True)
    before, began = node.counters(), time.monotonic()
    sent = node.ask("send", f"{name}@{base}x", "--from", base, "--output", stream)["sent_bytes"]
    sent_at = time.monotonic()
    read_bytes = node.counters_since(before)["drive_read_bytes"]
    received_from = time.monotonic()
    node.ask("receive", f"{name}-copy", "--input", stream)
    return {
        "stream, MiB": sent / MIB,
        "read from drives, MiB": read_bytes / MIB,
        "send, ms": (sent_at - began) * 1e3,
        "receive, ms": (time.monotonic() - received_from) * 1e3,
    }


def measure(node: Node, name: str, root: Path, change: Callable[[], object], rounds: int) -> dict[str, float]:
    stream = root / "stream"
    stream.unlink(missing_ok=True)
    node.ask("snapshot", "create", f"{name}@s")
    began = time.monotonic()
    whole = node.ask("send", f"{name}@s", "--output", stream)["sent_bytes"] / MIB
    sent_at = time.monotonic()
    node.ask("receive", f"{name}-copy", "--input", stream, "--pool", POOL)
    full = {"full stream, MiB": whole, "full send, ms": (sent_at - began) * 1e3}
    full["full receive, ms"] = (time.monotonic() - sent_at) * 1e3
    found = [increment(node, name, stream, change) for _ in range(rounds)]
    return full | {key: statistics.median(one[key] for one in found) for key in found[0]}


def volume(node: Node, root: Path, size: int, blocks: int, rounds: int) -> dict[str, float]:
    """It is filled at random, so its index has an entry for each block."""
    node.create_volume(size)
    node.fio("randwrite", "4k", 32, size)

    def change() -> None:
        node.fio("randwrite", "4k", 32, size, f"--io_size={blocks * BLOCK_BYTES}")

    return measure(node, "vol", root, change, rounds)


def share(node: Node, root: Path, files: int, changed: int, rounds: int) -> dict[str, float]:
    """Its files have one block each, and some of them are written anew."""
    paths = [root / "tree" / f"{number // 1000}" / f"{number}" for number in range(files)]

    def write(some: list[Path]) -> None:
        for path in some:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(random.randbytes(BLOCK_BYTES))
        rig.run(*node.command, "import", root / "tree", "files", "--pool", POOL)

    write(paths)
    return measure(node, "files", root, lambda: write(random.sample(paths, changed)), rounds)
