"""The measurements of `tools/bench iscsi`. `qemu-img bench` is the client, since it speaks both protocols."""

import os
import re
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import bench_rig as rig
from bench_rig import MIB

BLOCK = 4096
# The client has no random offsets. A step of a prime number of blocks scatters them.
STEP = 7919 * BLOCK
TARGET = "iqn.2026-01.test:bench"


@contextmanager
def tgt(root: Path, size_bytes: int) -> Iterator[str]:
    """A file that is written in full beforehand, and synchronously from then on."""
    image = root / "tgt.img"
    with image.open("wb") as file:
        for _ in range(size_bytes // MIB):
            file.write(os.urandom(MIB))
        os.fsync(file.fileno())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    control = ["--control-port", str(port % 30000 + 1)]
    command = ["tgtd", "--foreground", *control, "--iscsi", f"portal=127.0.0.1:{port}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as daemon:
        try:
            time.sleep(1)
            admin = ["tgtadm", *control, "--lld=iscsi", "--tid=1"]
            rig.run(*admin, "--mode=target", "--op=new", f"--targetname={TARGET}")
            rig.run(
                *admin,
                "--mode=logicalunit",
                "--op=new",
                "--lun=1",
                f"--backing-store={image}",
                "--bsoflags=sync:direct",
            )
            rig.run(*admin, "--mode=target", "--op=bind", "--initiator-address=127.0.0.1")
            yield f"iscsi://127.0.0.1:{port}/{TARGET}/1"
        finally:
            daemon.kill()


def rate(url: str, flags: list[str], count: int) -> float:
    sizes = ["-c", count, "-d", 32, "-s", BLOCK, "-S", STEP]
    said = rig.run("qemu-img", "bench", "-f", "raw", "-t", "none", *sizes, *flags, url)
    return count / float(re.findall(r"completed in ([\d.]+) seconds", said)[0])


def rates(urls: dict[str, str], seconds: int, rounds: int) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {name: {} for name in urls}
    for workload, flags in [("4 KiB write, IOPS", ["-w", "--pattern=165"]), ("4 KiB read, IOPS", [])]:
        counts = {name: int(rate(url, flags, 20000) * seconds) for name, url in urls.items()}
        runs = [{name: rate(url, flags, counts[name]) for name, url in urls.items()} for _ in range(rounds)]
        for name in urls:
            found[name][workload] = statistics.median(run[name] for run in runs)
    return found
