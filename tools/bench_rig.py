"""What `tools/bench` measures with: a node of its own, a Ceph cluster of its own, and fio.

Invariant: whatever is started here is ended, by its process id, when its `with` block ends.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).resolve().parent
MIB = 1 << 20
DRIVES = 3
CODED_DRIVES = 6
COPIES = 2
POOL = "bench"


def size(text: str) -> int:
    """Bytes from `512M` or `1.5GiB`, rounded down to the largest request."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(?:i?B)?", text, re.IGNORECASE)
    count = int(float(match[1]) * 1024 ** ("MGT".index(match[2].upper()) + 2)) if match else 0
    if count < 4 * MIB:
        raise argparse.ArgumentTypeError(f"'{text}' is not a size of 4M or more, such as 512M or 3G")
    return whole_requests(count)


def whole_requests(count: float) -> int:
    return int(count) // (4 * MIB) * (4 * MIB)


def run(*command: object, allowed: tuple[int, ...] = (0,)) -> str:
    try:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise SystemExit(
            f"bench: {command[0]} is not installed; `tools/bench --help` lists what it needs"
        ) from None
    if done.returncode not in allowed:
        raise SystemExit(f"bench: {' '.join(map(str, command))} failed:\n{done.stderr or done.stdout}")
    return done.stdout


@contextmanager
def scratch(parent: Path, needed_bytes: int) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(parent).free < needed_bytes:
        raise SystemExit(f"bench: {parent} needs {needed_bytes // MIB} MiB free; choose another --scratch")
    with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as directory:
        yield Path(directory).resolve()


@dataclass(frozen=True)
class Rate:
    iops: float
    mib_s: float
    p9999_us: float


class Node:
    """A node that serves one volume."""

    process: subprocess.Popen[str] | None = None
    uri = ""

    def __init__(self, varve: Path, root: Path) -> None:
        self.command = [str(varve), "--dir", str(root / "node")]
        self.log = root / "node.log"

    def spawn(self, *flags: object) -> None:
        """Waits until the node is ready."""
        with self.log.open("a") as log:
            command = [*self.command, "up", "--rpcbind=off", *map(str, flags)]
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        assert self.process.stdout
        if not any(line.startswith("ready") for line in self.process.stdout):
            raise SystemExit("bench: the node did not start")

    def start(self, *flags: object) -> float:
        """Returns the seconds until the node was ready."""
        began = time.monotonic()
        self.spawn(*flags)
        seconds = time.monotonic() - began
        # The port is a fresh one at each start.
        self.uri = next((volume["uris"][0] for volume in self.ask("volume", "list")["volumes"]), "")
        return seconds

    def stop(self, kill: bool = False) -> None:
        if self.process:
            (self.process.kill if kill else self.process.terminate)()
            self.process.communicate()
            self.process = None

    def ask(self, *words: object) -> Any:
        return json.loads(run(*self.command, "--json", *words))

    def status(self) -> Any:
        # It exits 1 while data lacks a copy, and reports all the same.
        return json.loads(run(*self.command, "--json", "status", allowed=(0, 1)))

    def endpoint(self, protocol: str) -> tuple[str, int]:
        endpoints = json.loads((self.log.parent / "node/endpoints.json").read_text())
        host, _, port = endpoints[protocol].rpartition(":")
        return host, int(port)

    def counters(self) -> dict[str, int]:
        return dict(self.status()["counters"])

    def counters_since(self, before: dict[str, int]) -> dict[str, int]:
        return {name: count - before[name] for name, count in self.counters().items()}

    def create_volume(self, size_bytes: int) -> None:
        self.uri = self.ask("volume", "create", "vol", f"{size_bytes // MIB}M", "--pool", POOL)["uris"][0]

    def peak_rss_mib(self) -> float:
        return self._status_mib("VmHWM")

    def forget_peak(self) -> None:
        assert self.process
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    def rss_mib(self) -> float:
        return self._status_mib("VmRSS")

    def _status_mib(self, field: str) -> float:
        return int(self._proc("status").split(f"{field}:")[1].split()[0]) / 1024

    def cpu_seconds(self) -> float:
        user, system = self._proc("stat").rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def _proc(self, file: str) -> str:
        assert self.process
        return Path(f"/proc/{self.process.pid}/{file}").read_text()

    def fio_command(self, pattern: str, block: str, depth: int, size_bytes: int, *options: str) -> list[str]:
        return [
            *["fio", "--name=bench", "--thread", "--output-format=json", "--lat_percentiles=1"],
            *["--ioengine=nbd", f"--uri={self.uri}", "--refill_buffers", "--randrepeat=0"],
            *[f"--rw={pattern}", f"--bs={block}", f"--iodepth={depth}", f"--size={size_bytes}", *options],
        ]

    def fio(self, pattern: str, block: str, depth: int, size_bytes: int, *options: str) -> Rate:
        """Runs one workload. Without options it visits each block of `size_bytes` once."""
        output = run(*self.fio_command(pattern, block, depth, size_bytes, *options))
        side = first_job(output)[pattern.removeprefix("rand")]
        return Rate(side["iops"], side["bw"] / 1024, side["lat_ns"]["percentile"]["99.990000"] / 1e3)


def first_job(output: str) -> Any:
    """From fio's JSON, which its warnings may precede."""
    return json.loads(output[output.index("{") :])["jobs"][0]


def lasting(seconds: int) -> list[str]:
    return ["--norandommap", "--time_based", f"--runtime={seconds}"]


def write_amplification(counters: dict[str, int]) -> float:
    """Bytes written to each copy for a byte that a client wrote."""
    return counters["drive_written_bytes"] / counters["client_written_bytes"] / COPIES


def drive_path(root: Path, number: int) -> Path:
    return root / f"drive{number}.img"


@contextmanager
def node_with(
    varve: Path, root: Path, drives: list[tuple[int, str]], pool: list[str], *flags: object
) -> Iterator[Node]:
    """Each drive is a size and a class, and `pool` is the flags of `varve pool create`."""
    root.mkdir(exist_ok=True)
    node = Node(varve, root)
    named = [
        f"--drive={drive_path(root, number)},size={size_bytes // MIB}M,class={kind}"
        for number, (size_bytes, kind) in enumerate(drives)
    ]
    try:
        ports = ["nbd", "iscsi", "nvme", "s3", "nfs", "mount", "admin"]
        node.start(*(f"--{port}-port=0" for port in ports), *named, *flags)
        node.ask("pool", "create", POOL, *pool)
        yield node
    except SystemExit as failure:
        raise SystemExit(f"{failure}\nThe node's log ends:\n{node.log.read_text()[-4000:]}") from None
    finally:
        node.stop(kill=True)


def own_node(varve: Path, root: Path, drive_bytes: int, *flags: object) -> AbstractContextManager[Node]:
    return node_with(varve, root, [(drive_bytes, "ssd")] * DRIVES, [f"--protect=copies:{COPIES}"], *flags)


@contextmanager
def own_ceph(root: Path, drive_bytes: int, image_bytes: int, coded: bool = False) -> Iterator[str]:
    """Gives the image as a target for `block-duel`. Its data has two copies, or a 4+2 code."""
    osds = CODED_DRIVES if coded else DRIVES
    os.environ.update(CEPH_CONF=f"{root}/ceph.conf", OSDS=str(osds), OSD_SIZE=str(drive_bytes))
    try:
        run(TOOLS / "ceph-peer", "up", root)
        if coded:
            run(TOOLS / "ceph-peer", "ec", root)
        data_pool = ["--data-pool", "ec42"] if coded else []
        run("rbd", "create", "rep2/vol", "--size", f"{image_bytes // MIB}M", *data_pool)
        yield "rbd:rep2/vol"
    finally:
        run(TOOLS / "ceph-peer", "down", root)
