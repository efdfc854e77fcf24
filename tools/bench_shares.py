"""Shares for `tools/bench`: mounts of Varve's and of Ceph's, and the work that is timed on them.

Invariant: whatever is started or mounted here is ended when its `with` block ends.
"""

import os
import random
import socket
import statistics
import struct
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from pathlib import Path

import bench_rig as rig
from bench_rig import MIB, TOOLS, Node

SHARE = "files"
POSTMARK = [
    "buffering false",
    "size 500 100000",
    "read 4096",
    "write 4096",
    "number 2000",
    "transactions 4000",
]
SAMPLES = 500

# Mounts afresh, so that nothing is cached, and gives the directory.
Mounter = Callable[[], AbstractContextManager[Path]]
Figures = dict[str, float]


@contextmanager
def mounted(command: list[str], directory: Path) -> Iterator[Path]:
    """`command` stays in the foreground, and takes the directory last."""
    directory.mkdir(exist_ok=True)
    log_file = directory.with_suffix(".log")
    with log_file.open("a") as log:
        process = subprocess.Popen([*command, directory], stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not directory.is_mount():
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"bench: {command[0]} did not mount:\n{log_file.read_text()[-2000:]}")
            time.sleep(0.05)
        yield directory
    finally:
        process.terminate()
        process.wait()


def own_share(node: Node, root: Path) -> Mounter:
    node.ask("share", "create", SHARE, "--pool", rig.POOL)
    return lambda: mounted([*node.command, "mount", SHARE], root / "varve-mount")


@contextmanager
def ceph_share(root: Path, drive_bytes: int) -> Iterator[Mounter]:
    print(rig.run("ceph", "--version").strip(), flush=True)
    with rig.own_ceph(root, drive_bytes, 4 * MIB):
        rig.run(TOOLS / "ceph-peer", "fs", root)
        while "up:active" not in rig.run("ceph", "mds", "stat"):
            time.sleep(0.5)
        yield lambda: mounted(["ceph-fuse", "-f", "--pid-file="], root / "mount")


def postmark_seconds(directory: Path) -> float:
    script = "".join(f"set {setting}\n" for setting in POSTMARK) + "run\nquit\n"
    began = time.monotonic()
    done = subprocess.run(
        ["postmark"], input=script, cwd=directory, capture_output=True, text=True, check=True
    )
    if "Error" in done.stdout + done.stderr or "Deleting files...Done" not in done.stdout:
        raise SystemExit(f"bench: Postmark failed:\n{done.stdout}{done.stderr}")
    return time.monotonic() - began


def one_round(mount: Mounter, file_bytes: int) -> Figures:
    """The write ends with an fsync, and the read is through a new mount."""
    noise, mebibytes = memoryview(os.urandom(65 * MIB)), file_bytes // MIB

    def piece(number: int) -> memoryview:
        return noise[number % 64 * MIB + number // 64 :][:MIB]

    with mount() as directory:
        figures = {"Postmark, s": postmark_seconds(directory)}
        began = time.monotonic()
        with (directory / "large").open("wb", buffering=0) as file:
            for number in range(mebibytes):
                file.write(piece(number))
            os.fsync(file.fileno())
        figures["1 MiB writes, MiB/s"] = mebibytes / (time.monotonic() - began)
    with mount() as directory:
        began, buffer = time.monotonic(), bytearray(MIB)
        with (directory / "large").open("rb", buffering=0) as reader:
            for number in range(mebibytes):
                if reader.readinto(buffer) != MIB or buffer[-64:] != piece(number)[-64:]:
                    raise SystemExit("bench: the file does not read back")
        figures["1 MiB reads, uncached, MiB/s"] = mebibytes / (time.monotonic() - began)
        (directory / "large").unlink()
    return figures


def medians(rounds: list[Figures]) -> Figures:
    return {name: statistics.median(figures[name] for figures in rounds) for name in rounds[0]}


def opaque(data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + data + bytes(-len(data) % 4)


class Directory:
    """A share's top directory over NFS 3. A client of our own caches nothing, and can fill it fast."""

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.replies, self.sent, self.files = self.socket.makefile("rb"), 0, 0
        reply = self.call(1, [opaque(f"/{SHARE}".encode())], program=100005)
        self.handle = opaque(reply[4:][: struct.unpack_from(">I", reply)[0]])

    def call(self, procedure: int, each: Iterable[bytes], program: int = 100003) -> bytes:
        """Sends them all at once, and gives the last result."""
        credential = struct.pack(">I", 1) + opaque(struct.pack(">5I", 0, 0, os.getuid(), os.getgid(), 0))
        records, reply = [], b""
        for arguments in each:
            self.sent += 1
            head = struct.pack(">6I", self.sent, 0, 2, program, 3, procedure) + credential + bytes(8)
            records.append(struct.pack(">I", 1 << 31 | len(head) + len(arguments)) + head + arguments)
        self.socket.sendall(b"".join(records))
        for _ in records:
            reply = self.replies.read(int.from_bytes(self.replies.read(4), "big") & ~(1 << 31))
            if reply[8:28] != bytes(20):
                raise SystemExit(f"bench: NFS procedure {procedure} failed: {reply[:28].hex()}")
        return reply[28:]

    def entry(self, number: int) -> bytes:
        """Names arrive in no order."""
        return self.handle + opaque(b"%016x" % (number * 0x9E3779B97F4A7C15 % 2**64))

    def create(self, count: int) -> None:
        guarded_with_no_attributes = struct.pack(">I", 1) + bytes(24)
        entries = (self.entry(self.files + number) + guarded_with_no_attributes for number in range(count))
        while some := list(islice(entries, 256)):
            self.call(8, some)
        self.files += count

    def look_up(self) -> None:
        self.call(3, [self.entry(random.randrange(self.files))])

    def list_page(self) -> None:
        """With attributes. Cookies count the entries."""
        cookie = random.randrange(3, self.files - 1000)
        self.call(17, [self.handle + struct.pack(">QQII", cookie, 0, 32768, 32768)])


def median_us(step: Callable[[], None]) -> float:
    times = []
    for _ in range(SAMPLES):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6


def directory_costs(directory: Directory, files: int) -> Figures:
    began, more = time.monotonic(), files - directory.files
    directory.create(more)
    rate = more / (time.monotonic() - began)
    # The checkpoint that follows a pause moves the newest entries from memory to the drives.
    time.sleep(5)
    return {
        "creations a second on the way there": rate,
        "look-up, µs": median_us(directory.look_up),
        "32 KiB page of a listing, µs": median_us(directory.list_page),
        "creation, µs": median_us(lambda: directory.create(1)),
    }
