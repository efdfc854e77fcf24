"""An NFS client for benchmarks, over libnfs, and an NFS-Ganesha on loopback to measure against.

    python3 tools/nfs_load.py 'nfs://127.0.0.1/home?nfsport=2049&mountport=2049' [URL...]

Each worker has a connection of its own, and one request in flight. Every write is asked to be stable.
The client caches nothing. Reads follow the writes, so a server may answer them from its cache.
"""

import argparse
import ctypes
import functools
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_uint64, c_void_p
from pathlib import Path

MIB = 1 << 20
SMALL_BYTES = 4096
PATIENCE = 120  # seconds


class Url(ctypes.Structure):
    _fields_ = [("server", c_char_p), ("path", c_char_p), ("file", c_char_p)]


@functools.cache
def libnfs() -> ctypes.CDLL:
    """The version is pinned: later ones take the arguments of reads and writes in another order."""
    library = ctypes.CDLL("libnfs.so.13")
    transfer: list[type] = [c_void_p, c_uint64, c_uint64, c_void_p]
    signatures: dict[str, list[type]] = {
        "destroy_context": [],
        "get_error": [],
        "parse_url_dir": [c_char_p],
        "set_timeout": [c_int],
        "mount": [c_char_p, c_char_p],
        "mkdir": [c_char_p],
        "rmdir": [c_char_p],
        "create": [c_char_p, c_int, c_int, c_void_p],
        "open": [c_char_p, c_int, c_void_p],
        "close": [c_void_p],
        "stat64": [c_char_p, c_void_p],
        "unlink": [c_char_p],
        "pread": transfer,
        "pwrite": transfer,
    }
    for name, arguments in signatures.items():
        getattr(library, f"nfs_{name}").argtypes = [c_void_p, *arguments]
    library.nfs_init_context.restype = c_void_p
    library.nfs_get_error.restype = c_char_p
    library.nfs_parse_url_dir.restype = POINTER(Url)
    return library


class Mount:
    def __init__(self, url: str) -> None:
        self.context = libnfs().nfs_init_context()
        self.buffer = ctypes.create_string_buffer(MIB)
        self.stream = c_void_p()
        if not (parsed := libnfs().nfs_parse_url_dir(self.context, url.encode())):
            raise ValueError(f"{url} is not an nfs:// URL")
        libnfs().nfs_set_timeout(self.context, PATIENCE * 1000)
        self.call("mount", parsed.contents.server, parsed.contents.path)

    def close(self) -> None:
        libnfs().nfs_destroy_context(self.context)

    def call(self, name: str, *arguments: object) -> int:
        result: int = getattr(libnfs(), f"nfs_{name}")(self.context, *arguments)
        if result < 0:
            cause = libnfs().nfs_get_error(self.context) or b""
            raise OSError(-result, f"{name}: {cause.decode(errors='replace')}")
        return result

    def create(self, path: bytes) -> c_void_p:
        file = c_void_p()
        self.call("create", path, os.O_WRONLY | os.O_EXCL | os.O_SYNC, 0o644, byref(file))
        return file


def rate(mounts: list[Mount], count: int, step: Callable[[Mount, int], object]) -> float:
    """Steps a second. The workers take the numbers below `count` in order."""
    numbers = iter(range(count))

    def work(mount: Mount) -> None:
        for number in numbers:
            step(mount, number)

    began = time.perf_counter()
    with ThreadPoolExecutor(len(mounts)) as pool:
        list(pool.map(work, mounts))
    return count / (time.perf_counter() - began)


def small_files(mounts: list[Mount], directory: bytes, count: int) -> dict[str, float]:
    """A create includes one write of 4 KiB."""
    data = os.urandom(SMALL_BYTES)

    def path(number: int) -> bytes:
        return b"%s/%d" % (directory, number)

    def create(mount: Mount, number: int) -> None:
        file = mount.create(path(number))
        mount.call("pwrite", file, 0, SMALL_BYTES, data)
        mount.call("close", file)

    return {
        "creates/s": rate(mounts, count, create),
        "stats/s": rate(mounts, count, lambda mount, n: mount.call("stat64", path(n), mount.buffer)),
        "deletes/s": rate(mounts, count, lambda mount, n: mount.call("unlink", path(n))),
    }


def large_file(mounts: list[Mount], path: bytes, mebibytes: int) -> dict[str, float]:
    """Each MiB is another window on some noise, and a read checks both its ends."""
    noise = os.urandom(64 * MIB)
    address = ctypes.cast(c_char_p(noise), c_void_p).value or 0

    def start(number: int) -> int:
        return number * 1_000_003 % (len(noise) - MIB)

    def write(mount: Mount, number: int) -> None:
        if mount.call("pwrite", mount.stream, number * MIB, MIB, address + start(number)) != MIB:
            raise OSError(f"MiB {number} was written in part")

    def read(mount: Mount, number: int) -> None:
        length, at = mount.call("pread", mount.stream, number * MIB, MIB, mount.buffer), start(number)
        ends = noise[at : at + 16], noise[at + MIB - 16 : at + MIB]
        if length != MIB or (mount.buffer[:16], mount.buffer[MIB - 16 :]) != ends:
            raise OSError(f"MiB {number} is not what was written")

    mounts[0].call("close", mounts[0].create(path))
    for mount in mounts:
        mount.call("open", path, os.O_RDWR | os.O_SYNC, byref(mount.stream))
    figures = {"write MiB/s": rate(mounts, mebibytes, write), "read MiB/s": rate(mounts, mebibytes, read)}
    for mount in mounts:
        mount.call("close", mount.stream)
    mounts[0].call("unlink", path)
    return figures


def measure(url: str, workers: int = 1, files: int = 2000, mebibytes: int = 512) -> dict[str, float]:
    """Works in a directory of its own, which it removes."""
    directory = b"/load-%s" % os.urandom(4).hex().encode()
    with ExitStack() as undo:
        mounts = [undo.enter_context(closing(Mount(url))) for _ in range(workers)]
        mounts[0].call("mkdir", directory)
        figures = small_files(mounts, directory, files) | large_file(mounts, directory + b"/large", mebibytes)
        mounts[0].call("rmdir", directory)
    return figures


# Given a plain 127.0.0.1, Ganesha 4.3 listens on every address. It takes the mapped form only on a
# machine that has some IPv6 address besides ::1, and otherwise does not start.
GANESHA = """
NFS_CORE_PARAM {{
    Bind_addr = ::ffff:127.0.0.1; NFS_Port = {port}; MNT_Port = {mount_port}; Protocols = 3, 4;
    Enable_UDP = false; Enable_NLM = false; Enable_RQUOTA = false; Enable_NFS_Stats = false;
    mount_path_pseudo = true;
}}
NFSv4 {{ Graceless = true; RecoveryRoot = "/run/recovery"; Only_Numeric_Owners = true; }}
NFS_KRB5 {{ Active_krb5 = false; }}
EXPORT {{
    Export_Id = 1; Path = "{path}"; Pseudo = "/peer"; Protocols = 3, 4; Transports = TCP;
    Access_Type = RW; Squash = None; SecType = sys; MaxRead = 1048576; MaxWrite = 1048576;
    {backend}
}}
{rest}
"""
# Ganesha will not serve NFS 3 without an rpcbind, which cannot be held to loopback. So this one has
# no network, and is reached by its socket in a /run that only the two of them see.
LAUNCH = """
mount -t tmpfs tmpfs /run
mkdir -p /run/rpcbind /run/ganesha /run/recovery
unshare --net rpcbind -f &
until [ -S /run/rpcbind.sock ]; do sleep 0.05; done
exec ganesha.nfsd -F -f "$1" -L "$2" -p /run/ganesha/pid
"""


@contextmanager
def start_ganesha(directory: Path, ceph_conf: Path | None = None, port: int = 20490) -> Iterator[str]:
    """Gives the URL of an NFS-Ganesha on `port` and the next. Needs root.

    It serves the file system of `tools/ceph-peer fs` if given that cluster's `ceph.conf`, with the
    cache settings of Ganesha's own sample for Ceph. Otherwise it serves `directory/files`.
    """
    directory = directory.resolve()
    (directory / "files").mkdir(parents=True, exist_ok=True)
    parts = {"path": str(directory / "files"), "backend": "FSAL { Name = VFS; }", "rest": ""}
    if ceph_conf:
        parts = {
            "path": "/",
            "backend": "Attr_Expiration_Time = 0; FSAL { Name = CEPH; }",
            "rest": f'MDCACHE {{ Dir_Chunk = 0; }}\nCEPH {{ Ceph_Conf = "{ceph_conf.resolve()}"; }}',
        }
    conf, log = directory / "ganesha.conf", directory / "ganesha.log"
    conf.write_text(GANESHA.format(port=port, mount_port=port + 1, **parts))
    log.write_text("")
    for needed in (port, port + 1):
        socket.create_server(("127.0.0.1", needed)).close()
    namespaces = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
    environment = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    process = subprocess.Popen([*namespaces, "sh", "-ec", LAUNCH, "sh", conf, log], env=environment)
    try:
        deadline = time.monotonic() + PATIENCE
        while "NFS SERVER INITIALIZED" not in log.read_text():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"NFS-Ganesha did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.1)
        yield f"nfs://127.0.0.1/peer?nfsport={port}&mountport={port + 1}"
    finally:
        process.kill()
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("urls", metavar="URL", nargs="+")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--files", type=int, default=2000)
    parser.add_argument("--mebibytes", type=int, default=512)
    options = parser.parse_args()
    for workers in options.workers:
        for url in options.urls:
            figures = measure(url, workers, options.files, options.mebibytes)
            print(f"{url}, {workers} at once:", ", ".join(f"{n:.0f} {unit}" for unit, n in figures.items()))


if __name__ == "__main__":
    main()
