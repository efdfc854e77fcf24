"""`varve mount`, through system calls. What is expected is what Linux does on a local disk."""

import ctypes
import errno
import fcntl
import itertools
import mmap
import os
import shutil
import signal
import sqlite3
import stat
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
from conftest import discard
from data import noise
from harness import GIB, KIB, MIB, PATIENCE_SECONDS, Node, varve, wait_for
from mounts import Mount, is_mounted, needs_fuse

pytestmark = needs_fuse
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

NOBODY = 65534
KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE = 1, 2, 16
NO_REPLACE, EXCHANGE = 1, 2
LIBC = ctypes.CDLL(None, use_errno=True)
_numbers = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("mount") / "n", drives=1, drive_size="4G")
    with ExitStack() as undo:
        undo.callback(discard, [node])
        node.start().run("share", "create", "both")
        yield node


@pytest.fixture(scope="module")
def mounts(server):
    root = server.root.parent
    with Mount(server, "both", root / "one") as one, Mount(server, "both", root / "two") as two:
        yield one, two


@pytest.fixture
def here(mounts):
    """An empty directory."""
    path = mounts[0] / f"d{next(_numbers)}"
    path.mkdir()
    return path


@pytest.fixture
def there(mounts, here):
    """The same directory, through another mount."""
    return mounts[1] / here.name


def new_share(node, *flags):
    name = f"s{next(_numbers)}"
    node.run("share", "create", name, *flags)
    return name


@contextmanager
def opened(path, flags=os.O_RDWR | os.O_CREAT, mode=0o644):
    descriptor = os.open(path, flags, mode)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def fails(*numbers):
    with pytest.raises(OSError) as caught:
        yield
    assert caught.value.errno in numbers


def call(function, *arguments):
    if function(*arguments) != 0:
        raise OSError(ctypes.get_errno(), function.__name__)


def fallocate(descriptor, mode, offset, length):
    call(LIBC.fallocate, descriptor, mode, ctypes.c_int64(offset), ctypes.c_int64(length))


def rename2(source, target, flags):
    call(LIBC.renameat2, -100, bytes(source), -100, bytes(target), flags)


def as_nobody(directory, script):
    """It starts in the directory, so the path to that may be closed to it."""
    options = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "timeout": PATIENCE_SECONDS}
    return subprocess.run(["sh", "-c", script], cwd=directory, check=False, **options).returncode


@contextmanager
def python(script, *arguments):
    """Another process, since a process's own byte-range locks never conflict."""
    command = [sys.executable, "-u", "-c", f"import fcntl, os, signal, sys\n{script}", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def is_granted(lock, *arguments):
    try:
        lock(*arguments)
    except BlockingIOError:
        return False
    return True


# Names and attributes.


def test_every_kind_of_file_is_the_same_through_another_mount(here, there):
    (here / "file").write_bytes(b"data")
    os.link(here / "file", here / "hard")
    (here / "soft").symlink_to("x" * 4095)
    (here / "directory").mkdir(0o700)
    os.mkfifo(here / "fifo", 0o600)
    os.mknod(here / "socket", stat.S_IFSOCK | 0o600)
    os.utime(here / "file", ns=(-1_500_000_001, (1 << 33) * 10**9 + 999_999_999))
    fields = ["mode", "ino", "nlink", "uid", "size", "blocks", "atime_ns", "mtime_ns", "ctime_ns"]

    def described(top):
        found = {path.name: path.lstat() for path in top.iterdir()}
        return {name: [getattr(one, f"st_{field}") for field in fields] for name, one in found.items()}

    assert described(here) == described(there)
    assert len(described(there)) == 6
    found = (there / "hard").stat()
    assert (found.st_nlink, found.st_atime_ns, found.st_mtime_ns % 10**9) == (2, -1_500_000_001, 999_999_999)
    assert os.readlink(there / "soft") == "x" * 4095
    (here / "hard").unlink()
    assert (here / "file").stat().st_nlink == 1


def test_a_name_is_any_255_bytes(here, there):
    names = [b"caf\xe9", b"x" * 255, b"a\nb"]
    for name in names:
        (here / os.fsdecode(name)).write_bytes(name)
    assert sorted(os.listdir(bytes(there))) == sorted(names)
    assert (there / os.fsdecode(names[0])).read_bytes() == names[0]
    with fails(errno.ENAMETOOLONG):
        (here / ("x" * 256)).touch()


def test_rename_can_refuse_to_replace_and_can_exchange(here, there):
    (here / "a").write_text("a")
    (here / "b").mkdir()
    with fails(errno.EEXIST):
        rename2(here / "a", here / "b", NO_REPLACE)
    rename2(here / "a", here / "b", EXCHANGE)
    assert (there / "a").is_dir() and (there / "b").read_text() == "a"


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.soak)])
def test_unlinking_while_listing_skips_nothing(here, count):
    for number in range(count):
        os.mknod(here / f"file-{number}")
    with os.scandir(here) as entries:
        assert sum(os.unlink(entry.path) is None for entry in entries) == count
    here.rmdir()


def test_crossed_moves_from_two_mounts_leave_no_loop(here, there):
    def move(source, target):
        try:
            source.rename(target)
        except OSError:
            return 0
        return 1

    with ThreadPoolExecutor(2) as pool:
        for turn in map(str, range(10)):
            (here / turn / "red/y").mkdir(parents=True)
            (here / turn / "blue/x").mkdir(parents=True)
            one = pool.submit(move, here / turn / "red", here / turn / "blue/x/red")
            two = pool.submit(move, there / turn / "blue", there / turn / "red/y/blue")
            assert one.result() + two.result() == 1
            assert sum(len(names) for _, names, _ in os.walk(here / turn)) == 4


def test_extended_attributes(here, there):
    (here / "f").touch()
    with fails(errno.ENODATA):
        os.getxattr(here / "f", "user.a")
    with fails(errno.ENODATA):
        os.setxattr(here / "f", "user.a", b"", os.XATTR_REPLACE)
    os.setxattr(here / "f", "user.a", noise(1, 60 * KIB))
    os.setxattr(here / "f", "user.b", b"", os.XATTR_CREATE)
    with fails(errno.EEXIST):
        os.setxattr(here / "f", "user.b", b"", os.XATTR_CREATE)
    assert sorted(os.listxattr(there / "f")) == ["user.a", "user.b"]
    assert os.getxattr(there / "f", "user.a") == noise(1, 60 * KIB)
    os.removexattr(there / "f", "user.a")
    assert os.listxattr(here / "f") == ["user.b"]
    with fails(errno.EOPNOTSUPP):
        os.getxattr(here / "f", "system.posix_acl_access")


@needs_root
def test_a_plain_user_is_held_to_the_modes(here):
    here.chmod(0o1777)
    (here / "secret").touch(0o600)
    assert as_nobody(here, "cat secret") != 0
    assert as_nobody(here, "rm -f secret") != 0
    assert as_nobody(here, "umask 222; echo x | dd of=own conv=fsync status=none") == 0
    own = (here / "own").stat()
    assert (own.st_mode & 0o7777, own.st_uid, own.st_gid, own.st_size) == (0o444, NOBODY, NOBODY, 2)
    for change in ["echo x >> f", "echo x 1<> f", "truncate -s 1 f", ": > f", "fallocate -l 9000 f"]:
        (here / "f").write_text("by root")
        (here / "f").chmod(0o6777)
        with open(here / "f", "a") as file:
            file.write("again")
        assert (here / "f").stat().st_mode & 0o7777 == 0o6777
        assert as_nobody(here, change) == 0
        assert (here / "f").stat().st_mode & 0o7777 == 0o777, change


@needs_root
def test_a_write_takes_capabilities_away(here):
    (here / "f").touch()
    for flags in [os.O_WRONLY, os.O_RDWR]:
        os.setxattr(here / "f", "security.capability", struct.pack("<5I", 0x2000000, 1 << 10, 0, 0, 0))
        with opened(here / "f", flags) as file:
            os.write(file, b"x")
        assert os.listxattr(here / "f") == []


def test_a_removed_directory_and_fifo_still_answer(here):
    (here / "d").mkdir()
    os.mkfifo(here / "p")
    with opened(here / "d", os.O_RDONLY) as directory, opened(here / "p", os.O_RDWR) as fifo:
        (here / "d").rmdir()
        (here / "p").unlink()
        assert (os.fstat(directory).st_nlink, os.fstat(fifo).st_nlink) == (0, 0)


# Contents.


@pytest.mark.parametrize("flags", [os.O_WRONLY, os.O_RDWR], ids=["past the cache", "through it"])
def test_large_and_overlapping_writes_keep_their_order(here, there, flags):
    model = bytearray(noise(2, 20 * MIB))
    with opened(here / "f", flags | os.O_CREAT) as file:
        assert os.write(file, model) == len(model)
        for turn in range(200):
            offset, data = turn * 7919 % 40_000 + MIB - 20_000, noise(turn, 1 + turn * 331 % 9000)
            model[offset : offset + len(data)] = data
            os.pwrite(file, data, offset)
        os.pwrite(file, b"end", len(model))
        assert os.lseek(file, 0, os.SEEK_END) == len(model) + 3
    assert (there / "f").read_bytes() == model + b"end"
    assert (here / "f").read_bytes() == model + b"end"


def test_a_reader_sees_each_write_on_its_own_mount(here):
    model = bytearray(noise(3, 3 * MIB))
    (here / "f").write_bytes(model)
    with opened(here / "f", os.O_RDONLY) as reader, opened(here / "f", os.O_WRONLY) as writer:
        assert os.read(reader, MIB) == model[:MIB]
        for offset in [5, MIB + 500 * KIB, 2 * MIB + 1, 3 * MIB]:
            os.pwrite(writer, b"new", offset)
            model[offset : offset + 3] = b"new"
            assert os.pread(reader, 200, offset - 5) == model[offset - 5 : offset + 195]
        os.pwrite(writer, b"far", 5 * MIB)
        assert os.pread(reader, 10, 4 * MIB) == bytes(10)
        assert os.pread(reader, 10, 5 * MIB) == b"far"


def test_a_time_that_is_set_or_seen_before_closing_stays(server, tmp_path):
    march_2011 = 1_299_196_800
    with Mount(server, new_share(server), tmp_path / "m") as mount:
        with opened(mount / "set") as one, opened(mount / "seen") as other:
            os.write(one, b"x" * 5000)
            os.utime(one, (march_2011, march_2011))
            os.write(other, b"x")
            seen = os.fstat(other)
        mount.restart()
        assert (mount / "set").stat().st_mtime == march_2011
        assert (mount / "seen").stat().st_mtime_ns == seen.st_mtime_ns


def test_what_is_cut_off_does_not_come_back(here, there):
    with opened(here / "f") as file:
        os.write(file, b"A" * 64 * KIB)
        os.ftruncate(file, 4 * KIB)
        os.pwrite(file, b"B" * 4 * KIB, 128 * KIB)
    for top in [here, there]:
        assert (top / "f").read_bytes() == b"A" * 4 * KIB + bytes(124 * KIB) + b"B" * 4 * KIB
    (there / "f").write_bytes(b"short")
    assert (here / "f").read_bytes() == b"short"


def test_data_is_never_called_a_hole(here):
    data = noise(4, 8 * MIB - 100)
    with opened(here / "f") as file:
        os.pwrite(file, data, GIB)
        assert os.lseek(file, 0, os.SEEK_DATA) == GIB
        assert os.lseek(file, GIB, os.SEEK_HOLE) == GIB + len(data)
        assert os.pread(file, 8 * MIB, GIB) == data
        with fails(errno.ENXIO):
            os.lseek(file, GIB + len(data), os.SEEK_DATA)
        with mmap.mmap(file, MIB) as mapped:
            mapped[64 * KIB] = 1
            assert os.lseek(file, 0, os.SEEK_DATA) <= 64 * KIB
            assert os.lseek(file, 64 * KIB, os.SEEK_HOLE) > 64 * KIB
        assert os.fstat(file).st_blocks * 512 < 10 * MIB


def test_fallocate_punches_zeroes_and_extends(here, there):
    with opened(here / "f") as file:
        os.write(file, b"x" * 40_000)
        fallocate(file, PUNCH_HOLE | KEEP_SIZE, 100, 20_000)
        fallocate(file, 0, 0, 50_000)
        fallocate(file, KEEP_SIZE, 0, 90_000)
        assert os.lseek(file, 0, os.SEEK_HOLE) == 4096
        assert os.fstat(file).st_size == 50_000
        fallocate(file, ZERO_RANGE, 39_000, 21_000)
    for top in [here, there]:
        assert (top / "f").read_bytes() == b"x" * 100 + bytes(20_000) + b"x" * 18_900 + bytes(21_000)


def test_copy_file_range_takes_buffered_data(here, there):
    data = noise(5, 3 * MIB + 17)
    with opened(here / "a") as source, opened(here / "b") as target:
        os.write(source, data)
        assert os.copy_file_range(source, target, 4 * MIB, 0, 0) == len(data)
        assert os.copy_file_range(source, target, 5000, 1, len(data)) == 5000
        os.pwrite(source, b"later", 0)
    assert (there / "b").read_bytes() == data + data[1:5001]


def test_mappings_and_programs(here, there):
    with opened(here / "f") as file:
        os.ftruncate(file, 10_000)
        with mmap.mmap(file, 10_000) as mapped:
            os.pwrite(file, b"written", 5000)
            assert mapped[5000:5007] == b"written"
            mapped[9990:] = b"0123456789"
            mapped.flush()
            assert (there / "f").read_bytes() == mapped[:]
    shutil.copy("/bin/sh", here / "sh")
    assert subprocess.run([there / "sh", "-c", "exit 7"], check=False).returncode == 7


@pytest.mark.parametrize("flag", [os.O_SYNC, os.O_DSYNC, os.O_DIRECT], ids=["sync", "dsync", "direct"])
def test_some_writes_are_stored_when_they_return(here, there, flag):
    (here / "f").write_bytes(bytes(4096))
    with (
        opened(here / "f", os.O_RDWR | flag) as writer,
        mmap.mmap(-1, 4096) as page,
        opened(there / "f", os.O_RDONLY | os.O_DIRECT) as reader,
    ):
        for turn in range(3):
            page[:] = noise(turn, 4096)
            os.pwrite(writer, page, 0)
            page[:] = bytes(4096)
            assert os.preadv(reader, [page], 0) == 4096 and page[:] == noise(turn, 4096)


def test_an_open_file_outlives_its_name_and_then_goes(server, tmp_path):
    share, data = new_share(server), noise(6, MIB)
    with Mount(server, share, tmp_path / "a") as one, Mount(server, share, tmp_path / "b") as two:
        empty = os.statvfs(one.path)
        with opened(one / "f") as file:
            os.write(file, data)
            with opened(one / "f") as again:
                os.fsync(again)
            (two / "f").unlink()
            os.write(file, b"more")
            with opened(f"/proc/self/fd/{file}", os.O_RDONLY) as again:
                assert os.read(again, 2 * MIB) == data + b"more"
            assert os.fstat(file).st_nlink == 0
        in_use = empty.f_files - empty.f_ffree
        wait_for(lambda: (now := os.statvfs(two.path)).f_files - now.f_ffree == in_use, "the file to go")


# Two mounts.


def test_an_open_sees_what_another_mount_has_closed(here, there):
    assert not (there / "f").exists()
    for turn in range(20):
        data = noise(turn, 5000 + turn // 4)
        if turn % 4 == 0:
            (here / "f").write_bytes(data)
        elif turn % 4 == 1:
            with opened(here / "f") as file:
                before = os.fstat(file)
                os.write(file, data)
                os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        elif turn % 4 == 2:
            (here / "new").write_bytes(data)
            (here / "new").rename(here / "f")
        else:
            (here / "f").rename(here / "old")
            (here / "f").write_bytes(data)
            assert (there / "old").read_bytes() != data
        assert (there / "f").read_bytes() == data, turn
    (here / "f").unlink()
    with fails(errno.ENOENT):
        (there / "f").read_bytes()


def test_an_open_follows_a_replaced_link(here, there):
    for name in "ab":
        (here / name).write_text(name)
        (here / "new").symlink_to(name)
        (here / "new").rename(here / "current")
        assert (there / "current").read_text() == name


def test_a_file_that_keeps_changing_can_be_opened(here, there):
    (here / "f").touch()
    script = "f = os.open(sys.argv[1], os.O_WRONLY | os.O_SYNC); print()\nwhile True: os.write(f, b'x')"
    with python(script, here / "f") as writer:
        writer.stdout.readline()
        seen = [(there / "f").read_bytes() for _ in range(50)]
    assert seen == sorted(seen) and set(seen[-1]) <= set(b"x")


def test_appends_take_turns_by_opening_or_by_locking(here, there):
    expected = b"012345abcdef"
    for turn in range(6):
        with open([here, there][turn % 2] / "f", "a") as file:
            file.write(str(turn))
    with (
        opened(here / "f", os.O_RDWR | os.O_APPEND) as one,
        opened(there / "f", os.O_WRONLY | os.O_APPEND) as two,
    ):
        for at, file in enumerate([one, two] * 3, start=6):
            fcntl.flock(file, fcntl.LOCK_EX)
            os.write(file, expected[at : at + 1])
            assert file == two or os.pread(file, at, 0) == expected[:at]
            fcntl.flock(file, fcntl.LOCK_UN)
    assert (here / "f").read_bytes() == (there / "f").read_bytes() == expected


def test_byte_range_locks_hold_across_mounts(here, there):
    exclusive, shared = fcntl.LOCK_EX | fcntl.LOCK_NB, fcntl.LOCK_SH | fcntl.LOCK_NB
    with opened(here / "f") as one, opened(there / "f") as two:
        fcntl.lockf(one, exclusive, 10, 100)
        fcntl.lockf(one, shared, 0, 200)
        assert not is_granted(fcntl.lockf, two, shared, 1, 109)
        assert not is_granted(fcntl.lockf, two, exclusive, 1, 1 << 62)
        assert is_granted(fcntl.lockf, two, shared, 0, 110)
        found = fcntl.fcntl(two, fcntl.F_GETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 150, 100, 0))
        assert struct.unpack("hhqqi4x", found) == (fcntl.F_RDLCK, 0, 200, 0, 0)
        # Closing any of a process's descriptors ends its locks.
        os.close(os.open(here / "f", os.O_RDONLY))
        assert is_granted(fcntl.lockf, two, exclusive)


def test_flock_and_description_locks_end_with_the_last_descriptor(here, there):
    def lock_description(file):
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))

    for lock in [lambda file: fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB), lock_description]:
        with opened(there / "f") as far:
            with opened(here / "f") as near:
                with opened(here / "f") as first:
                    lock(first)
                    os.close(os.dup(first))
                    assert not is_granted(lock, near) and not is_granted(lock, far)
                assert is_granted(lock, near)
            wait_for(lambda lock=lock, far=far: is_granted(lock, far), "the lock")
        (here / "f").unlink()


def test_a_wait_for_a_lock_can_be_interrupted_and_then_sees_the_data(here, there):
    script = """
f = os.open(sys.argv[1], os.O_RDWR)
print(os.pread(f, 99, 0).decode())
signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    fcntl.lockf(f, fcntl.LOCK_EX)
except ZeroDivisionError:
    print("interrupted")
fcntl.lockf(f, fcntl.LOCK_EX)
print(os.pread(f, 99, 0).decode())
"""
    (here / "f").write_text("old")
    with opened(here / "f") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        with python(script, there / "f") as waiter:
            assert [waiter.stdout.readline() for _ in range(2)] == ["old\n", "interrupted\n"]
            os.write(file, b"new and longer")
            fcntl.lockf(file, fcntl.LOCK_UN)
            assert waiter.stdout.readline() == "new and longer\n"


def test_sqlite_counts_right_from_two_mounts(here, there):
    script = """
import sqlite3
database = sqlite3.connect(sys.argv[1], timeout=120, isolation_level=None)
for _ in range(25):
    database.execute("begin immediate")
    database.execute("insert into t select max(n) + 1, randomblob(3000) from t")
    database.execute("commit")
"""
    with closing(sqlite3.connect(here / "db")) as database:
        database.executescript("create table t (n unique, filler); insert into t values (0, 0)")
        with python(script, here / "db") as one, python(script, there / "db") as two:
            assert [one.wait(PATIENCE_SECONDS), two.wait(PATIENCE_SECONDS)] == [0, 0]
        assert database.execute("select count(*), max(n) from t").fetchall() == [(51, 50)]
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]


def test_a_mount_that_has_lost_its_lock_writes_nothing_more(server, here, tmp_path):
    script = """
locked, plain = (os.open(sys.argv[1] + name, os.O_RDWR | os.O_CREAT) for name in ["/f", "/plain"])
fcntl.lockf(locked, fcntl.LOCK_EX)
os.write(locked, b"late")
print(), input()
for step in [lambda: os.write(locked, b"later"), lambda: os.fsync(locked), lambda: os.write(plain, b"x")]:
    try: print(step())
    except OSError as error: print(-error.errno)
"""
    with Mount(server, "both", tmp_path / "m", "--lease", "3s") as mount:
        with python(script, mount / here.name) as holder:
            holder.stdout.readline()
            mount.process.send_signal(signal.SIGSTOP)
            try:
                with opened(here / "f") as file:
                    fcntl.lockf(file, fcntl.LOCK_EX)
                    os.write(file, b"successor")
            finally:
                mount.process.send_signal(signal.SIGCONT)
            assert holder.communicate("\n", PATIENCE_SECONDS)[0].split() == [f"-{errno.EIO}"] * 2 + ["1"]
        assert (mount / here.name / "f").read_bytes() == b"successor"


def test_without_caches_everything_shows_at_once(server, here, tmp_path):
    with Mount(server, "both", tmp_path / "m", "--no-cache") as mount:
        there = mount / here.name
        with opened(there / "f") as file:
            os.write(file, b"abc")
            assert (here / "f").read_bytes() == os.pread(file, 9, 0) == b"abc"
            (here / "f").write_bytes(b"xyz!")
            assert os.pread(file, 9, 0) == b"xyz!"
            (here / "f").rename(here / "g")
            assert not (there / "f").exists() and os.listdir(there) == ["g"]


# Shares.


def test_snapshots_and_joined_shares_have_inodes_of_their_own(server, tmp_path):
    parent, child = new_share(server), new_share(server)
    server.run("share", "join", child, f"{parent}:/child")
    with Mount(server, parent, tmp_path / "m") as mount:
        (mount / "d").mkdir()
        (mount / "d/f").write_text("then")
        (mount / "child/f").write_text("child")
        server.run("snapshot", "create", f"{parent}@first")
        (mount / "d/f").write_text("now")
        assert sorted(os.listdir(mount.path)) == ["child", "d"]
        assert os.listdir(mount / ".snapshot") == ["first"]
        old = mount / "d/.snapshot/first/f"
        assert old.read_text() == (mount / ".snapshot/first/d/f").read_text() == "then"
        paths = [".", "d", "d/f", "child", "child/f", ".snapshot", ".snapshot/first", old]
        assert len({(mount / path).stat().st_ino for path in paths}) == len(paths)
        for change in [lambda: old.write_text("x"), old.unlink, lambda: old.chmod(0)]:
            with fails(errno.EROFS):
                change()
        with fails(errno.EXDEV):
            (mount / "d/f").rename(mount / "child/g")
        with opened(old, os.O_RDONLY) as source:
            for name in ["d/f", "child/f"]:
                with opened(mount / name) as target:
                    assert os.copy_file_range(source, target, 9, 0, 1) == 4
        assert [(mount / name).read_text() for name in ["d/f", "child/f"]] == ["nthen", "cthen"]


def test_a_full_share_fails_fsync_and_close(server, tmp_path):
    with Mount(server, new_share(server, "--limit", "1M"), tmp_path / "m") as mount:
        space = os.statvfs(mount.path)
        assert space.f_blocks * space.f_frsize == MIB
        (mount / "full").write_bytes(noise(7, MIB))
        with opened(mount / "a") as file:
            os.write(file, b"x")
            with fails(errno.EDQUOT):
                os.fsync(file)
        with fails(errno.EDQUOT), opened(mount / "b") as file:
            os.write(file, b"x" * 4096)
        assert (mount / "b").read_bytes() == b""
        (mount / "full").unlink()
        wait_for(lambda: os.statvfs(mount.path).f_bavail > 0, "room")
        (mount / "b").write_bytes(b"fits")


def test_a_mount_carries_on_when_its_node_is_killed(make_node, tmp_path):
    # The files are open in another process: a child of this one would close them, and so wait for the
    # node that it is to become.
    script = """
import random
os.chdir(sys.argv[1])
data = random.Random(8).randbytes(6 << 20)
file, unlinked = (os.open(name, os.O_RDWR | os.O_CREAT) for name in ["f", "gone"])
fcntl.flock(file, fcntl.LOCK_EX)
os.write(unlinked, b"kept"), os.fsync(unlinked), os.unlink("gone")
os.write(file, data[:3_000_000])
print(), input()
os.write(file, data[3_000_000:]), os.fsync(file)
print(), input()
os.posix_fadvise(unlinked, 0, 0, os.POSIX_FADV_DONTNEED)
print(os.pread(unlinked, 9, 0).decode())
"""
    node = make_node(drives=1)
    share = new_share(node)
    with (
        Mount(node, share, tmp_path / "m") as mount,
        Mount(node, share, tmp_path / "other") as other,
        python(script, mount.path) as writer,
    ):
        writer.stdout.readline()
        node.kill()
        print(file=writer.stdin, flush=True)
        node.start()
        assert writer.stdout.readline() == "\n"
        assert (other / "f").read_bytes() == noise(8, 6 * MIB)
        with opened(other / "f") as rival:
            assert not is_granted(fcntl.flock, rival, fcntl.LOCK_SH | fcntl.LOCK_NB)
        assert writer.communicate("\n", PATIENCE_SECONDS)[0] == "kept\n"


def test_a_small_file_costs_few_requests(server, tmp_path, monkeypatch):
    monkeypatch.setenv("VARVE_LOG", "trace")
    with Mount(server, new_share(server), tmp_path / "m") as mount:
        for number in range(20):
            with opened(mount / str(number), os.O_WRONLY | os.O_CREAT) as file:
                for _ in range(10):
                    os.write(file, bytes(4096))
    asked = Counter(
        line.split("request ")[1].split()[0] for line in mount.log().splitlines() if "for node" in line
    )
    look_up, create, write, flush, get_xattr = "1", "35", "16", "25", "22"
    assert [asked[opcode] for opcode in [look_up, create, write, flush]] == [20, 20, 200, 20]
    assert asked[get_xattr] <= 20


# The command.


def test_a_key_mounts_its_own_share_and_may_be_read_only(server, here, tmp_path):
    (here / "f").write_text("x")
    key = tmp_path / "key"
    key.write_text(server.json("share", "key", "create", "both", "reader", "--read-only")["token"] + "\n")
    with Mount(server, "both", tmp_path / "m", "--key-file", key) as mount:
        assert (mount / here.name / "f").read_text() == "x"
        with fails(errno.EROFS):
            (mount / "new").touch()
    for share, path, message in [("other", mount.path, "not of other"), ("both", key, "Not a directory")]:
        assert message in varve("mount", share, path, "--key-file", key, check=False).stderr
    assert "nothing" in server.refuses("mount", "nothing", mount.path)


def test_stopping_stores_what_open_files_have_written(server, here, tmp_path):
    script = """
file = os.open(sys.argv[1], os.O_RDWR)
fcntl.flock(file, fcntl.LOCK_EX)
os.write(file, b"last!")
print(), input()
"""
    (here / "f").touch()
    with Mount(server, "both", tmp_path / "m") as mount, python(script, mount / here.name / "f") as writer:
        writer.stdout.readline()
        mount.stop()
        with opened(here / "f") as file:
            assert is_granted(fcntl.flock, file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            assert os.read(file, 9) == b"last!"


@needs_root
def test_it_ends_when_it_is_unmounted_and_names_a_dead_mount(server, tmp_path):
    with Mount(server, "both", tmp_path / "m") as mount:
        subprocess.run(["umount", mount.path], check=True)
        assert mount.process.wait(PATIENCE_SECONDS) == 0
        mount.start().process.kill()
        mount.process.wait(PATIENCE_SECONDS)
        assert "umount" in server.refuses("mount", "both", mount.path)
    assert not is_mounted(mount.path)


@needs_root
def test_a_mount_unmounts_only_itself(server, here, tmp_path):
    with Mount(server, "both", tmp_path / "m") as old, opened(old / here.name, os.O_RDONLY):
        assert "already" in server.refuses("mount", "both", old.path)
        subprocess.run(["umount", "--lazy", old.path], check=True)
        with Mount(server, "both", old.path) as new:
            old.process.terminate()
            assert old.process.wait(PATIENCE_SECONDS) == 0
            assert (new / here.name).is_dir()


def test_a_mounted_share_is_not_deleted(server, tmp_path):
    share = new_share(server)
    with Mount(server, share, tmp_path / "m"):
        assert "--force" in server.refuses("share", "delete", share)
    server.run("share", "delete", share)


# Other people's suites.


def suite(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} does not name the program")


@pytest.mark.soak
@needs_root
def test_pjdfstest(server, tmp_path):
    program, settings = suite("VARVE_PJDFSTEST"), tmp_path / "pjdfstest.toml"
    settings.write_text("""
        features = { posix_fallocate = {}, rename_ctime = {}, utime_now = {}, utimensat = {} }
        settings = { naptime = 0.02 }
        dummy_auth = { entries = [["nobody", "nogroup"], ["daemon", "daemon"]] }
    """)
    # Its users must be able to reach the mount.
    with tempfile.TemporaryDirectory() as top, Mount(server, new_share(server), f"{top}/m") as mount:
        os.chmod(top, 0o755)
        command = [program, "-c", settings, "-p", mount.path, "-s", top]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and " 0 failed" in done.stdout


@pytest.mark.soak
@pytest.mark.parametrize(
    "file_bytes, most_bytes, count", [(256 * KIB, 64 * KIB, 1_000_000), (16 * MIB, 2 * MIB, 10_000)]
)
def test_fsx(here, tmp_path, file_bytes, most_bytes, count):
    program, settings = suite("VARVE_FSX"), tmp_path / "fsx.toml"
    rare = "close_open invalidate truncate fsync fdatasync posix_fallocate punch_hole sendfile posix_fadvise"
    weights = "".join(f"{name} = 1\n" for name in [*rare.split(), "copy_file_range"])
    settings.write_text(f"flen = {file_bytes}\n[opsize]\nmax = {most_bytes}\n[weights]\n{weights}")
    # fsx 0.3.2 never unmaps what it has read by mmap, so a long run slows, and dies of vm.max_map_count.
    each = min(count, 50_000)
    for seed in range(1, 1 + count // each):
        command = [program, "-f", settings, "-N", str(each), "-S", str(seed), "-P", tmp_path, here / "f"]
        assert subprocess.run(command, check=False).returncode == 0, f"seed {seed}"
