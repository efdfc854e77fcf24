"""Trees with every kind of file, and a comparison of two that does not use Varve."""

import os
import stat
import struct
import subprocess

from data import noise
from harness import MIB

IS_ROOT = os.geteuid() == 0
LONG_AGO_NS = 1_234_567_890_123_456_789


def make_every_kind(top):
    (top / "a/b/empty").mkdir(parents=True)
    (top / "plain").write_bytes(b"pear")
    (top / "nothing").touch()
    (top / "large").write_bytes(noise(1, 3 * MIB + 17))
    (top / os.fsdecode(b"caf\xe9 \n\x1b[2J")).write_bytes(b"not UTF-8")
    (top / ("n" * 255)).write_bytes(b"longest")
    with open(top / "holes", "wb") as file:
        for offset in [5, 2 * MIB + 4000, 9 * MIB]:
            os.pwrite(file.fileno(), b"x" * 200, offset)
        file.truncate(12 * MIB + 1)
    for name in ["a/twin", "a/b/twin"]:
        os.link(top / "plain", top / name)
    for name, target in [("outward", "/etc"), ("dangling", "nowhere"), ("loop", "."), ("a/up", "../plain")]:
        os.symlink(target, top / name)
    os.link(top / "dangling", top / "a/dangling", follow_symlinks=False)
    os.mkfifo(top / "pipe")
    os.mknod(top / "socket", stat.S_IFSOCK | 0o640)
    for name in ["", "a", "plain", "nothing"]:
        os.setxattr(top / name, "user.colour", b"\0\xff" + name.encode())
    os.setxattr(top / "plain", "user.empty", b"")
    if IS_ROOT:
        os.mknod(top / "block", stat.S_IFBLK | 0o600, os.makedev(240, 70_000))
        os.mknod(top / "character", stat.S_IFCHR | 0o600, os.makedev(241, 3))
        for number, name in enumerate(["", "a", "large", "dangling", "pipe"]):
            os.chown(top / name, 1000 + number, 4_000_000_000 - number, follow_symlinks=False)
        os.setxattr(top / "dangling", "trusted.note", b"on a link", follow_symlinks=False)
        os.setxattr(top / "large", "security.capability", struct.pack("<5I", 0x2000001, 1 << 13, 0, 0, 0))
    for name, mode in [("large", 0o6755), ("a", 0o2750), ("a/b", 0o1777), ("nothing", 0o400), ("", 0o751)]:
        os.chmod(top / name, mode)
    for number, path in enumerate([top, *walk(top)]):
        os.utime(path, ns=(LONG_AGO_NS, LONG_AGO_NS + number), follow_symlinks=False)
    os.utime(top / "nothing", ns=(0, -1_500_000_001))


def walk(top):
    return sorted(top / above / name for above, folders, others in os.walk(top) for name in folders + others)


def survey(top):
    """All that an import is to keep, by path."""
    found, first_names = {}, {}
    for path in [top, *walk(top)]:
        about, name = path.lstat(), str(path.relative_to(top))
        names = os.listxattr(path, follow_symlinks=False)
        found[name] = (
            (about.st_mode, about.st_uid, about.st_gid, about.st_rdev, about.st_mtime_ns),
            first_names.setdefault((about.st_dev, about.st_ino), name),
            {key: os.getxattr(path, key, follow_symlinks=False) for key in names},
            os.readlink(path) if path.is_symlink() else path.is_file() and hash(path.read_bytes()),
        )
    return found


def rsync_differences(source, copy):
    command = ["rsync", "-naHAXc", "--itemize-changes", "--delete", f"{source}/", f"{copy}/"]
    return subprocess.run(command, capture_output=True, check=True).stdout.splitlines()


def posix_acl(group, named_user):
    """The owner may read and write, and so may the user and the mask; others may not."""
    entries = [(0x01, 6, -1), (0x02, 6, named_user), (0x04, group, -1), (0x10, 6, -1), (0x20, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def descend(top, depth, make=False):
    """A descriptor of the directory that deep in a chain whose path no system call would take."""
    here = os.open(top, os.O_DIRECTORY)
    for _ in range(depth):
        if make:
            os.mkdir("d" * 60, dir_fd=here)
        above, here = here, os.open("d" * 60, os.O_DIRECTORY, dir_fd=here)
        os.close(above)
    return here
