"""The measurements of `tools/bench` that are about erasure codes and hybrid pools."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import bench_rig as rig
from bench_rig import MIB, POOL, Node, lasting

SETTLE_SECONDS = 180
RAW_GOAL = 1.7
DISKS = 3
FLASHES = 2


def settling(node: Node, data_bytes: int, seconds: int) -> dict[str, float]:
    """Overwrites the volume at random, and then watches its raw use."""
    node.fio("randwrite", "4k", 32, data_bytes, *lasting(seconds))
    began, history = time.monotonic(), list[tuple[float, float]]()
    while (elapsed := time.monotonic() - began) < SETTLE_SECONDS:
        history.append((elapsed, node.status()["raw_used_bytes"] / data_bytes))
        time.sleep(1)
    return {
        "raw use over data, as the writes end": history[0][1],
        f"the same after {SETTLE_SECONDS} s": history[-1][1],
        f"seconds until it is at most {RAW_GOAL}": next(
            (at for at, ratio in history if ratio <= RAW_GOAL), float("inf")
        ),
    }


@contextmanager
def modelled_node(varve: Path, root: Path, disk_bytes: int, flash_bytes: int) -> Iterator[Node]:
    """A node with modelled disks, and with flash unless that has no size."""
    drives = [(disk_bytes, "hdd")] * DISKS + [(flash_bytes, "ssd")] * (FLASHES if flash_bytes else 0)
    os.environ["VARVE_MODELLED_DISKS"] = ":".join(str(rig.drive_path(root, n)) for n in range(DISKS))
    with rig.node_with(varve, root, drives, [f"--protect=copies:{rig.COPIES}"]) as node:
        yield node


def flash_written_bytes(node: Node) -> int:
    return int(node.ask("pool", "show", POOL)["flash_written_bytes"])


def stream(node: Node, data_bytes: int) -> dict[str, float]:
    before = flash_written_bytes(node)
    rate = node.fio("write", "4m", 4, data_bytes)
    # The checkpoint that follows counts too.
    time.sleep(3)
    return {
        "sequential write, MiB/s": rate.mib_s,
        "its bytes written to flash, %": 100 * (flash_written_bytes(node) - before) / data_bytes,
    }


def random_writes(node: Node, data_bytes: int, seconds: int) -> dict[str, float]:
    return {
        f"4 KiB random write, depth {depth}, IOPS": node.fio(
            "randwrite", "4k", depth, data_bytes, *lasting(length)
        ).iops
        for depth, length in [(32, seconds), (1, min(seconds, 10))]
    }


def cache_hits(node: Node, data_bytes: int, hot_bytes: int) -> dict[str, float]:
    """95% of the reads go to `hot_bytes`, and the rest anywhere else. A scan reads every block once."""
    hot_share = max(round(100 * hot_bytes / data_bytes), 1)
    skew = f"--random_distribution=zoned:95/{hot_share}:5/{100 - hot_share}"

    def skewed(passes: float) -> tuple[float, float]:
        before = node.ask("pool", "show", POOL)["cache"]
        amount = f"--io_size={int(passes * hot_bytes)}"
        rate = node.fio("randread", "4k", 32, data_bytes, "--norandommap", skew, amount)
        after = node.ask("pool", "show", POOL)["cache"]
        hits, flash_hits, misses = (after[n] - before[n] for n in ("memory_hits", "flash_hits", "misses"))
        return 100 * (hits + flash_hits) / (hits + flash_hits + misses), rate.iops

    skewed(6)
    warm, iops = skewed(1)
    node.fio("read", "128k", 8, data_bytes)
    scanned, _ = skewed(1)
    node.stop(kill=True)
    node.start()
    time.sleep(3)
    return {
        "skewed reads, IOPS": iops,
        "their cache hits, %": warm,
        "the same after a full scan": scanned,
        "the same after kill -9": skewed(1)[0],
        "cached on flash, MiB": node.ask("pool", "show", POOL)["cache"]["flash_used_bytes"] / MIB,
    }
