"""NFS 3, the mount protocol and the RPC beneath them, call by call."""

import itertools
import os
import random
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from cluster import stopped
from conftest import discard
from data import assert_same, noise
from harness import GIB, KIB, MIB, PATIENCE_SECONDS, Node, wait_for
from network import can_make_namespaces
from nfs import (
    AUTH_NONE,
    LAST_FRAGMENT,
    MOUNT,
    NFS,
    NOBODY,
    Kind,
    Nfs3,
    NfsError,
    Procedure,
    auth_sys,
    opaque,
    sattr,
    u32,
    u64,
)

READ, LOOKUP, MODIFY, EXTEND, DELETE, EXECUTE = (1 << bit for bit in range(6))
numbers = itertools.count()


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """All tests here share it, and leave it running."""
    node = Node(tmp_path_factory.mktemp("nfs3") / "node", drives=1, drive_size="4G")
    try:
        node.start().run("share", "create", "common", "--owner", "0:0")
        yield node
    finally:
        discard([node])


@pytest.fixture
def connect(node):
    with ExitStack() as undo:
        yield lambda source=None, **who: undo.enter_context(
            Nfs3(node.nfs_port, source=source, auth=auth_sys(**who))
        )


@pytest.fixture
def nfs(connect):
    return connect()


@pytest.fixture
def top(nfs):
    """An empty directory that anyone may write in."""
    return nfs.mkdir(nfs.mount("/common"), f"test{next(numbers)}", 0o777)


def new_share(node, nfs, *flags):
    name = f"share{next(numbers)}"
    node.run("share", "create", name, "--owner", "0:0", "--mode", "777", *flags)
    return name, nfs.mount(f"/{name}")


def put(nfs, directory, name, data=b"", mode=0o644):
    file = nfs.create(directory, name, mode=mode)
    if data:
        nfs.write(file, 0, data)
    return file


@contextmanager
def fails(status):
    with pytest.raises(NfsError, match=f"^{status}$"):
        yield


def again(nfs, change):
    """Makes a change, and returns a function that sends it again with its xid, on a new connection."""
    xid = nfs.xid
    change()

    def retransmit():
        latest, nfs.xid = nfs.xid, xid
        nfs.reconnect()
        try:
            return change()
        finally:
            nfs.xid = latest

    return retransmit


# RPC.


def test_what_is_not_served_is_refused_in_the_words_of_rpc(nfs, top):
    def answer(record):
        nfs.send(record)
        return nfs.receive()[1].words()

    for program, version in [(NFS, 3), (NFS, 4), (MOUNT, 3)]:
        assert answer(nfs.record(program, version, 0)) == [0, 0, 0, 0]
        assert answer(nfs.record(program, version, 22)) == [0, 0, 0, 3]
    assert answer(nfs.record(100227, 3, 0)) == [0, 0, 0, 1]
    assert answer(nfs.record(NFS, 2, 0)) == [0, 0, 0, 2, 3, 4]
    assert answer(nfs.record(MOUNT, 1, 0)) == [0, 0, 0, 2, 3, 3]
    assert answer(u32(1, 0, 3, NFS, 3, 0) + 2 * AUTH_NONE) == [1, 0, 2, 2]
    for credentials in [u32(6, 0), u32(1, 0), u32(1, 1 << 30), auth_sys(groups=range(17))]:
        assert answer(u32(1, 0, 2, NFS, 3, 0) + credentials + AUTH_NONE) == [1, 1, 1]
    assert answer(u32(1, 0, 2, NFS, 3, 0) + AUTH_NONE + u32(6, 0)) == [1, 1, 3]
    for args in [b"", opaque(bytes(65)), opaque(top), opaque(top) + u32(0xFFFFFFFF)]:
        assert answer(nfs.record(NFS, 3, Procedure.LOOKUP, args)) == [0, 0, 0, 4]
    assert answer(nfs.record(MOUNT, 3, 1, opaque("/" * 1025))) == [0, 0, 0, 4]
    nfs.send(u32(1, 1, 0))
    assert nfs.getattr(top).kind == Kind.DIRECTORY


def test_a_call_may_come_in_fragments(nfs, top):
    file, data = put(nfs, top, "f"), noise(1, MIB)
    record = nfs.record(NFS, 3, Procedure.WRITE, opaque(file) + u64(0) + u32(MIB, 2) + opaque(data))
    parts = [record[:3], b"", record[3:70001], record[70001:]]
    nfs.socket.sendall(b"".join(u32(len(part)) + part for part in parts) + u32(LAST_FRAGMENT))
    assert nfs.results()[1].u32() == 0
    assert_same(nfs.read(file)[0], data, "the file")


@pytest.mark.parametrize(
    "stream",
    [
        u32(0xFFFFFFFF),
        2 * (u32(MIB) + bytes(MIB)),
        u32(0) * 5000,
        u32(LAST_FRAGMENT | 4, 1),
        b"GET / HTTP/1.1\r\n\r\n",
    ],
    ids=["huge", "huge in parts", "endless", "short", "http"],
)
def test_what_is_no_record_ends_only_its_connection(connect, nfs, top, stream):
    other = connect()
    with pytest.raises(ConnectionError):
        other.socket.sendall(stream)
        other.receive()
    assert nfs.getattr(top)


def test_mangled_calls_are_all_answered(node, nfs):
    _, top = new_share(node, nfs)
    file, rng = put(nfs, top, "f", b"data"), random.Random(1)
    in_top = opaque(top) + opaque("g")
    samples = [
        (Procedure.SETATTR, opaque(file) + sattr(0o644, 0, 0, 9, (1, 1), (2, 2)) + u32(0)),
        (Procedure.READ, opaque(file) + u64(1) + u32(9)),
        (Procedure.WRITE, opaque(file) + u64(1) + u32(4, 0) + opaque("data")),
        (Procedure.CREATE, in_top + u32(0) + sattr(0o644, size=0)),
        (Procedure.SYMLINK, in_top + sattr() + opaque("f")),
        (Procedure.MKNOD, in_top + u32(3) + sattr() + u32(1, 2)),
        (Procedure.RENAME, in_top + opaque(top) + opaque("h")),
        (Procedure.LINK, opaque(file) + in_top),
        (Procedure.READDIRPLUS, opaque(top) + u64(0, 0) + u32(999, 999)),
    ]
    for procedure, args in samples:
        for at in range(0, len(args), 4):
            words = [0, 1, 0x7FFFFFFF, 0xFFFFFFFF, rng.getrandbits(32)]
            mangled = [args[:at] + u32(word) + args[at + 4 :] for word in words]
            mangled.append(args[:at] + u64(2**64 - 1) + args[at + 8 :])
            nfs.send(*(nfs.record(NFS, 3, procedure, args) for args in mangled))
            for _ in mangled:
                reply = nfs.receive()[1].words()
                assert reply == [0, 0, 0, 4] or (reply[3] == 0 and reply[4] not in (5, 10006, 10008))


def test_a_client_that_stalls_holds_up_no_other(connect, nfs, top):
    file = put(nfs, top, "f", noise(2, MIB))
    silent, deaf = connect(), connect()
    silent.socket.sendall(u32(LAST_FRAGMENT | MIB, 1))
    deaf.send(*(deaf.record(NFS, 3, Procedure.READ, opaque(file) + u64(0) + u32(MIB)) for _ in range(300)))
    assert len(nfs.read(file)[0]) == nfs.write(file, 0, bytes(MIB))[1] == MIB
    assert len({deaf.results()[0] for _ in range(300)}) == 300


def test_one_address_gets_only_so_many_connections(connect):
    clients = [connect("127.0.0.77") for _ in range(257)]
    with pytest.raises(ConnectionError):
        clients[-1].call(NFS, 3, 0)
    for client in [clients[-2], connect()]:
        client.call(NFS, 3, 0).end()


# The mount protocol, and who may do what.


def test_mounting(node, connect):
    nfs = connect("127.0.0.9")
    name, top = new_share(node, nfs)
    inner = nfs.mkdir(nfs.mkdir(top, "a"), "b")
    put(nfs, top, "f")
    nfs.symlink(top, "s", "a")
    assert nfs.mount(f"/{name}/a/b") == inner == nfs.mount(f"//{name}/a/./b/")
    assert nfs.mount(f"/{name}/../..") == top
    for path in ["", "/", "/nothing", f"/{name}/nothing", b"/\xe9", "/" + "x" * 1000]:
        with fails("NOENT"):
            nfs.mount(path)
    for path in ["f", "f/x", "s"]:
        with fails("NOTDIR"):
            nfs.mount(f"/{name}/{path}")

    assert nfs.mounts()[:2] == [("127.0.0.9", f"/{name}"), ("127.0.0.9", f"/{name}/a/b")]
    assert connect("127.0.0.11").mounts() == []
    nfs.call(MOUNT, 3, 3, opaque(f"/{name}")).end()
    assert len(nfs.mounts()) == 3
    nfs.call(MOUNT, 3, 4).end()
    assert nfs.mounts() == []


def test_the_allow_list_holds_for_every_call(node, nfs, connect):
    name, top = new_share(node, nfs)
    file, other = put(nfs, top, "f", b"secret"), connect("127.0.0.2")
    assert other.read(file) == (b"secret", True)
    node.run("share", "allow", name, "127.0.0.1")
    for call in [
        lambda: other.mount(f"/{name}"),
        lambda: other.getattr(file),
        lambda: other.read(file),
        lambda: other.write(file, 0, b"x"),
        lambda: other.page(top),
        lambda: other.remove(top, "f"),
        lambda: other.fsstat(top),
    ]:
        with fails("ACCES"):
            call()
    assert nfs.exports()[f"/{name}"] == [b"127.0.0.1/32"]
    assert "/common" in other.exports() and f"/{name}" not in other.exports()


def test_read_only(node, nfs):
    name, top = new_share(node, nfs)
    file = put(nfs, top, "f", b"data")
    node.run("share", "export", name, "--read-only")
    for change in [
        lambda: nfs.write(file, 0, b"x"),
        lambda: nfs.setattr(file, size=0),
        lambda: nfs.create(top, "f", guarded=False, size=0),
        lambda: nfs.mkdir(top, "d"),
        lambda: nfs.link(file, top, "g"),
        lambda: nfs.rename(top, "f", top, "g"),
        lambda: nfs.remove(top, "f"),
    ]:
        with fails("ROFS"):
            change()
    assert (nfs.read(file)[0], nfs.access(file), nfs.access(top)) == (b"data", READ, READ | LOOKUP)
    node.run("share", "export", name, "--read-write")
    nfs.remove(top, "f")


def test_root_squash(node, nfs):
    name, top = new_share(node, nfs)
    private = put(nfs, top, "private", b"x", 0o660)
    node.run("share", "export", name, "--root-squash")
    made = put(nfs, top, "f")
    assert nfs.getattr(made)[3:5] == (NOBODY, NOBODY)
    with fails("ACCES"):
        nfs.read(private)
    with fails("PERM"):
        nfs.setattr(made, uid=0)


def test_permissions(nfs, connect, top):
    owner, friend, stranger = connect(uid=10, gid=20), connect(uid=11, gid=21, groups=[5, 20]), connect()
    stranger.auth = AUTH_NONE
    file, directory = put(owner, top, "f", b"data", 0o740), owner.mkdir(top, "d", 0o750)
    everyone = owner, friend, stranger
    assert [who.access(file) for who in everyone] == [READ | MODIFY | EXTEND | EXECUTE, READ, 0]
    assert [who.access(directory) for who in everyone] == [0x1F, READ | LOOKUP, 0]
    assert owner.access(file, READ | DELETE) == READ
    assert friend.read(file)[0] == b"data"
    for call in [
        lambda: friend.write(file, 0, b"x"),
        lambda: friend.create(directory, "f"),
        lambda: stranger.read(file),
        lambda: stranger.lookup(directory, "f"),
        lambda: stranger.page(directory),
    ]:
        with fails("ACCES"):
            call()
    with fails("PERM"):
        friend.setattr(file, mode=0o777)
    with fails("PERM"):
        owner.mknod(top, "disk", Kind.BLOCK, 8, 0)
    assert nfs.getattr(put(stranger, top, "g"))[3:5] == (NOBODY, NOBODY)


def test_an_owner_writes_the_file_it_made_read_only(connect, top):
    user = connect(uid=1000, gid=1000)
    file = user.create(top, "f", mode=0o444)
    assert user.write(file, 0, b"data")[2] == user.commit(file)
    assert (user.getattr(file).mode, user.read(file)[0]) == (0o444, b"data")


# The procedures.


def test_limits(node, nfs):
    _, top = new_share(node, nfs, "--limit", "2M")
    info = nfs.ask(Procedure.FSINFO, top)
    assert info.post_op().inode == 1
    assert info.words() == [MIB, MIB, 4096, MIB, MIB, 4096, 64 * KIB, 1 << 27, 0, 0, 1, 0x1B]
    conf = nfs.ask(Procedure.PATHCONF, top)
    assert conf.post_op() and conf.words() == [65000, 255, 1, 1, 0, 1]
    file = put(nfs, top, "f", noise(3, MIB))
    assert nfs.fsstat(top)[:3] == [2 * MIB, MIB, MIB]
    nfs.write(file, MIB, noise(4, MIB))
    with fails("DQUOT"):
        nfs.write(file, 2 * MIB, b"x")
    with fails("FBIG"):
        nfs.write(file, 1 << 59, b"x")


def test_reads_and_writes_match_a_model(nfs, top):
    file, model, rng = put(nfs, top, "f"), bytearray(), random.Random(5)
    for size in [1, 3, 4096, 5000, 64 * KIB, 300 * KIB + 1, MIB] * 3:
        offset, data = rng.choice([rng.randrange(3 * MIB), rng.randrange(3) * MIB]), rng.randbytes(size)
        (before, after), count, _ = nfs.write(file, offset, data)
        assert (before[0], after.size, count) == (len(model), max(len(model), offset + size), size)
        model.extend(bytes(after.size - len(model)))
        model[offset : offset + size] = data
        offset = rng.randrange(len(model))
        data, is_end = nfs.read(file, offset, size)
        assert_same(data, model[offset : offset + size], f"the read at {offset}")
        assert is_end == (offset + size >= len(model))
    assert nfs.read(file, len(model)) == nfs.read(file, 2**64 - 1) == (b"", True)
    assert nfs.read(file, 0, 0) == (b"", False)
    assert nfs.write(file, GIB, b"")[0][1].size == len(model)
    assert len(nfs.read(file, 0, 0xFFFFFFFF)[0]) == nfs.write(file, 0, bytes(MIB + 1))[1] == MIB
    with fails("INVAL"):
        nfs.ask(Procedure.WRITE, file, u64(0) + u32(9, 0) + opaque("data"))
    with fails("ISDIR"):
        nfs.read(top)
    with fails("ISDIR"):
        nfs.write(top, 0, b"x")


def test_writes_in_flight_together_all_land(nfs, top):
    file, data = put(nfs, top, "f"), noise(6, 300 * 3000)
    parts = [u64(at) + u32(3000, 0) + opaque(data[at : at + 3000]) for at in range(0, len(data), 3000)]
    random.Random(6).shuffle(parts)
    nfs.ask_all(Procedure.WRITE, file, parts)
    assert_same(nfs.read(file)[0], data, "the file")


def test_what_was_truncated_away_reads_as_zeros(nfs, top):
    file = put(nfs, top, "f", b"A" * 64 * KIB)
    nfs.setattr(file, size=4 * KIB)
    nfs.write(file, 128 * KIB, b"B" * 4 * KIB)
    assert_same(nfs.read(file)[0], b"A" * 4 * KIB + bytes(124 * KIB) + b"B" * 4 * KIB, "the file")


def test_attributes(nfs, connect, top):
    file, march_2011 = put(nfs, top, "f", b"data"), (1299196800, 123456789)
    old = nfs.getattr(file)
    before, after = nfs.setattr(file, old.ctime, mode=0o100600, uid=7, gid=8, atime=(1, 2), mtime=march_2011)
    assert before == (4, old.mtime, old.ctime)
    assert after == old._replace(mode=0o600, uid=7, gid=8, atime=(1, 2), mtime=march_2011, ctime=after.ctime)
    nfs.commit(file)
    assert connect().getattr(file) == after
    with fails("NOT_SYNC"):
        nfs.setattr(file, old.ctime, size=0)
    with fails("INVAL"):
        nfs.setattr(file, mtime=(1, 10**9))
    assert nfs.setattr(file, mtime="now", uid=0xFFFFFFFF)[1].mtime > march_2011
    assert nfs.getattr(file).uid == 7


def test_the_three_ways_to_create(nfs, top):
    file = nfs.create(top, "f", verifier=1)
    assert nfs.create(top, "f", verifier=1) == file
    with fails("EXIST"):
        nfs.create(top, "f", verifier=2)
    with fails("EXIST"):
        nfs.create(top, "f")
    nfs.setattr(file, mode=0o640)
    nfs.write(file, 0, b"data")
    assert nfs.create(top, "f", guarded=False, mode=0o777) == file and nfs.getattr(file).size == 4
    assert nfs.create(top, "f", guarded=False, mode=0o777, size=0) == file
    assert (nfs.getattr(file).mode, nfs.getattr(file).size) == (0o640, 0)
    nfs.mkdir(top, "d")
    with fails("EXIST"):
        nfs.create(top, "d", guarded=False)


def test_links_and_special_files(nfs, top):
    target = b"../\xe9" + b"x" * 4091
    link = nfs.symlink(top, "s", target)
    assert (nfs.readlink(link), nfs.getattr(link).kind, nfs.getattr(link).size) == (
        target,
        Kind.SYMLINK,
        4095,
    )
    with fails("NAMETOOLONG"):
        nfs.symlink(top, "t", target + b"x")
    for kind, device in {Kind.BLOCK: (8, 1), Kind.CHARACTER: (1, 3), Kind.SOCKET: (), Kind.FIFO: ()}.items():
        attr = nfs.getattr(nfs.mknod(top, kind.name, kind, *device))
        assert (attr.kind, attr.major, attr.minor) == (kind, *(device or (0, 0)))
    with fails("BADTYPE"):
        nfs.mknod(top, "f", Kind.FILE)
    file = put(nfs, top, "f", b"data")
    with fails("INVAL"):
        nfs.readlink(file)
    assert nfs.link(file, top, "g")[0].links == 2
    nfs.remove(top, "f")
    assert nfs.lookup(top, "g") == file and nfs.getattr(file).links == 1
    nfs.remove(top, "g")
    with fails("STALE"):
        nfs.getattr(file)


def test_removing_and_renaming(nfs, top):
    directory = nfs.mkdir(top, "d")
    file, replaced = put(nfs, top, "f"), put(nfs, directory, "g")
    for status, change in [
        ("NOENT", lambda: nfs.remove(top, "nothing")),
        ("NOENT", lambda: nfs.rename(top, "nothing", top, "x")),
        ("ISDIR", lambda: nfs.remove(top, "d")),
        ("NOTDIR", lambda: nfs.rmdir(top, "f")),
        ("NOTDIR", lambda: nfs.lookup(file, "x")),
        ("NOTEMPTY", lambda: nfs.rmdir(top, "d")),
        ("INVAL", lambda: nfs.rename(top, "d", directory, "x")),
        ("EXIST", lambda: nfs.link(file, directory, "g")),
    ]:
        with fails(status):
            change()
    (_, left), (_, entered) = nfs.rename(top, "f", directory, "g")
    assert (left, entered) == (nfs.getattr(top), nfs.getattr(directory))
    assert nfs.lookup(top, "d", "..", "d", ".", "g") == file != replaced
    nfs.remove(directory, "g")
    assert nfs.rmdir(top, "d")[1].links == 2 and nfs.names(top) == []


def test_crossed_renames_make_no_loop(nfs, connect, top):
    other = connect()
    red, blue = nfs.mkdir(top, "red"), nfs.mkdir(top, "blue")
    for client, name, into in [(nfs, "red", blue), (other, "blue", red)]:
        client.send(client.record(NFS, 3, Procedure.RENAME, b"".join(map(opaque, [top, name, into, "x"]))))
    assert sorted(client.results()[1].u32() for client in (nfs, other)) == [0, 22]
    (left,) = nfs.names(top)
    assert {nfs.lookup(top, left), nfs.lookup(top, left, "x")} == {red, blue}


def test_names_are_bytes(nfs, top):
    names = [b"caf\xe9", b"n" * 255]
    assert [put(nfs, top, name) for name in names] == [nfs.lookup(top, name) for name in names]
    for status, name in [("NAMETOOLONG", "n" * 256), ("INVAL", ""), ("INVAL", "a/b"), ("INVAL", "a\0b")]:
        with fails(status):
            nfs.create(top, name)
    for name in [".", "..", ".snapshot"]:
        with pytest.raises(NfsError):
            nfs.mkdir(top, name)
    assert nfs.names(top) == names


def test_made_up_handles(nfs, top):
    for handle in [b"", top[:-1], top + b"\0", b"\2" + top[1:]]:
        with fails("BADHANDLE"):
            nfs.getattr(handle)
    for at in [4, 12, 20]:
        with fails("STALE"):
            nfs.getattr(top[:at] + u64(2**63 + 5) + top[at + 8 :])


@pytest.mark.parametrize("plus", [False, True])
def test_a_listing_goes_on_from_any_cookie(nfs, top, plus):
    handles = {name: put(nfs, top, name) for name in (b"n" * length for length in range(1, 256, 15))}
    entries = nfs.entries(top, count=600, plus=plus)
    here, above = nfs.getattr(top).inode, nfs.getattr(nfs.lookup(top, "..")).inode
    assert [entry[:3] for entry in entries[:2]] == [(here, b".", 1), (above, b"..", 2)]
    assert sorted(entry.name for entry in entries[2:]) == list(handles)
    for at, entry in enumerate(entries):
        assert nfs.page(top, entry.cookie, 0xFFFFFFFF, plus) == (entries[at + 1 :], True)
    for entry in entries[2:] if plus else []:
        assert (entry.handle, entry.attr) == (handles[entry.name], nfs.getattr(entry.handle))
    for count in [0, 110]:
        with fails("TOOSMALL"):
            nfs.page(top, 0, count, plus)
    with fails("NOTDIR"):
        nfs.page(handles[b"n"], plus=plus)


@pytest.mark.parametrize("count", [1500, pytest.param(10_000, marks=pytest.mark.soak)])
def test_unlinking_while_listing_skips_nothing(nfs, top, count):
    directory, names = nfs.mkdir(top, "d"), [b"file%d" % number for number in range(count)]
    for at in range(0, count, 250):
        nfs.ask_all(
            Procedure.CREATE, directory, [opaque(name) + u32(1) + sattr() for name in names[at : at + 250]]
        )
    assert len(nfs.entries(directory, count=MIB, plus=True)) == count + 2
    seen = []
    for page in nfs.pages(directory):
        found = [entry.name for entry in page if entry.cookie > 2]
        nfs.ask_all(Procedure.REMOVE, directory, list(map(opaque, found)))
        seen += found
    assert sorted(seen) == sorted(names)
    nfs.rmdir(top, "d")


# Snapshots, joins and moves.


def test_snapshots(node, nfs):
    name, top = new_share(node, nfs)
    directory = nfs.mkdir(top, "d")
    file = put(nfs, directory, "f", b"old")
    node.run("snapshot", "create", f"{name}@monday")
    nfs.write(file, 0, b"new")
    snapshots = nfs.lookup(directory, ".snapshot")
    assert (nfs.names(top), nfs.names(snapshots)) == ([b"d"], [b"monday"])
    old = nfs.lookup(snapshots, "monday", "f")
    assert nfs.read(old)[0] == b"old"
    assert nfs.read(nfs.lookup(nfs.mount(f"/{name}/.snapshot/monday/d"), "f"))[0] == b"old"
    assert len({nfs.getattr(handle).fsid for handle in (file, snapshots, old)}) == 3
    with fails("ROFS"):
        nfs.write(old, 0, b"x")
    with fails("XDEV"):
        nfs.link(old, directory, "g")
    node.run("snapshot", "rollback", f"{name}@monday", "--force")
    with fails("STALE"):
        nfs.read(file)
    top = nfs.mount(f"/{name}")
    assert nfs.read(nfs.lookup(top, "d", "f"))[0] == b"old"
    old = nfs.lookup(top, ".snapshot", "monday")
    node.run("snapshot", "delete", f"{name}@monday")
    with fails("STALE"):
        nfs.getattr(old)
    node.run("share", "delete", name, "--force")
    with fails("STALE"):
        nfs.getattr(top)


def test_joins(node, nfs):
    (outer, top), (inner, inner_top) = new_share(node, nfs), new_share(node, nfs)
    file = put(nfs, inner_top, "f")
    node.run("share", "join", inner, f"{outer}:/in")
    assert nfs.lookup(top, "in") == inner_top == nfs.mount(f"/{outer}/in")
    assert nfs.getattr(top).fsid != nfs.getattr(inner_top).fsid == nfs.getattr(file).fsid
    entry = nfs.entries(top, plus=True)[2]
    assert (entry.name, entry.attr, entry.handle) == (b"in", None, None)
    with fails("XDEV"):
        nfs.rename(inner_top, "f", top, "f")
    with fails("ACCES"):
        nfs.rmdir(top, "in")
    node.run("share", "allow", inner, "--none")
    with fails("ACCES"):
        nfs.lookup(top, "in")


def test_handles_and_the_memory_of_changes_move_with_a_share(node, nfs):
    name, top = new_share(node, nfs)
    file = put(nfs, top, "f", noise(7, MIB))
    attr, retransmit = nfs.getattr(file), again(nfs, lambda: nfs.rename(top, "f", top, "g"))
    node.run("pool", "create", "other", "--protect", "copies:1")
    node.run("share", "move", name, "--pool", "other")
    retransmit()
    assert nfs.mount(f"/{name}") == top and nfs.getattr(file)[:-1] == attr[:-1]
    assert_same(nfs.read(file)[0], noise(7, MIB), "the file")


# Retransmissions and restarts.


def test_a_retransmission_takes_effect_once_also_after_a_crash(node, nfs, top):
    file, cut = put(nfs, top, "f"), put(nfs, top, "cut")
    verifier = nfs.commit(file)
    changes = [
        lambda: nfs.create(top, "a"),
        lambda: nfs.mkdir(top, "d"),
        lambda: nfs.symlink(top, "s", "a"),
        lambda: nfs.link(file, top, "l"),
        lambda: nfs.rename(top, "l", top, "m"),
        lambda: nfs.remove(top, "m"),
        lambda: nfs.mkdir(top, "e"),
        lambda: nfs.rmdir(top, "e"),
        lambda: nfs.write(file, 0, b"old"),
        lambda: nfs.write(file, MIB, bytes(MIB)),
        lambda: nfs.setattr(cut, size=1),
        lambda: nfs.create(top, "cut", guarded=False, size=0),
    ]
    retransmissions = [again(nfs, change) for change in changes]
    for handle, offset in [(file, 0), (file, MIB), (cut, 0)]:
        nfs.write(handle, offset, b"new")
    put(nfs, top, "m")
    listing = nfs.entries(top, plus=True)
    for restart in [lambda: None, lambda: node.kill() or node.start(), node.restart]:
        restart()
        answers = [retransmit() for retransmit in retransmissions]
        assert answers[0] == nfs.lookup(top, "a") and nfs.commit(file) == verifier
        assert nfs.entries(top, plus=True) == listing
        assert {nfs.read(*place, 3)[0] for place in [(file, 0), (file, MIB), (cut, 0)]} == {b"new"}


def test_a_retransmission_may_overtake_its_original(nfs, top):
    nfs.send(*[nfs.record(NFS, 3, Procedure.MKDIR, opaque(top) + opaque("d") + sattr())] * 8)
    assert [nfs.results()[1].u32() for _ in range(8)] == [0] * 8


def test_an_xid_that_is_used_again_is_no_retransmission(nfs, connect, top):
    file, data = put(nfs, top, "f"), bytearray(8 * KIB)
    for data[-1] in [1, 2]:
        nfs.xid = 1
        nfs.write(file, 0, bytes(data))
        assert nfs.read(file)[0] == data
    nfs.xid = 1
    made = nfs.mkdir(top, "d")
    for other in [connect("127.0.0.2"), connect(machine="other"), connect(uid=1)]:
        other.xid = 1
        with fails("EXIST"):
            other.mkdir(top, "d")
    later = connect(stamp=60)
    later.xid = 1
    assert later.mkdir(top, "d") == made


@pytest.mark.soak
def test_a_client_carries_on_through_another_node(make_cluster):
    first, second, _ = make_cluster().nodes
    first.run("share", "create", "home", "--mode", "777")
    first.run("share", "allow", "home", "--add", first.clients)
    first.run("share", "move", "home", "--node", second.name)
    with Nfs3(second.nfs_port, second.listen) as old, Nfs3(first.nfs_port, first.listen) as new:
        top = old.mount("/home")
        new.xid = old.xid
        file = put(old, top, "f", b"old")
        with stopped(second.process.pid):
            old.send(old.record(NFS, 3, Procedure.WRITE, opaque(file) + u64(0) + u32(3, 2) + opaque("bad")))
            assert new.create(top, "f", mode=0o644) == file
            new.write(file, 0, b"new")
        with pytest.raises(ConnectionError):
            old.receive()
        assert new.read(file)[0] == b"new"


# Other programs.


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, timeout=PATIENCE_SECONDS, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_libnfs(node, nfs, tmp_path):
    name, top = new_share(node, nfs)
    nfs.mkdir(top, "d", 0o777)
    data, url = (
        noise(8, 3 * MIB + 5),
        f"nfs://127.0.0.1/{name}%s?nfsport={node.nfs_port}&mountport={node.nfs_port}",
    )
    (tmp_path / "f").write_bytes(data)
    run("nfs-cp", tmp_path / "f", url % "/d/f")
    assert_same(run("nfs-cat", url % "/d/f"), data, "the copy")
    assert run("nfs-ls", "-R", url % "").split()[-2:] == [b"%d" % len(data), b"d/f"]


@contextmanager
def own_rpcbind():
    """Starts an rpcbind with a network and a /run of its own. Gives the prefix that runs a command there."""
    script = "ip link set lo up; mount -t tmpfs tmpfs /run; mkdir /run/rpcbind; exec rpcbind -f"
    rpcbind = subprocess.Popen(["unshare", "--net", "--mount", "sh", "-ec", script])
    try:

        def is_up():
            assert rpcbind.poll() is None
            with open(f"/proc/{rpcbind.pid}/comm") as name:
                return name.read() == "rpcbind\n" and os.path.exists(
                    f"/proc/{rpcbind.pid}/root/run/rpcbind.sock"
                )

        wait_for(is_up, "rpcbind")
        yield "nsenter", "--target", str(rpcbind.pid), "--net", "--mount"
    finally:
        rpcbind.kill()
        rpcbind.wait()


def test_rpcbind(make_node):
    if not can_make_namespaces():
        pytest.skip("it needs namespaces")

    def start(node):
        node.prefix, node.nfs_port, node.rpcbind = there, 2049, True
        return node.start()

    def registered():
        rows = [line.split()[:4] for line in run(*there, "rpcinfo").decode().splitlines()[1:]]
        return sorted(row for row in rows if row[0] != "100000")

    def entries(node):
        programs = [(NFS, 3), (NFS, 4), (MOUNT, 3)]
        return [[str(program), str(version), "tcp", f"{node.listen}.8.1"] for program, version in programs]

    first, second = (make_node(start=False, drives=1, listen=host) for host in ["127.0.0.1", "127.0.0.2"])
    with own_rpcbind() as there:
        start(first).run("share", "create", "home", prefix=there)
        wait_for(lambda: registered() == entries(first), "the first node's entries")
        assert run(*there, "showmount", "--no-headers", "-e", "127.0.0.1").startswith(b"/home ")
        assert run(*there, "nfs-ls", "nfs://127.0.0.1/home") == b""

        start(second)
        wait_for(lambda: "another NFS server" in second.log(), "the second node to stand back")
        second.stop()
        assert registered() == entries(first)

        first.kill()
        second.start()
        wait_for(lambda: registered() == entries(second), "the dead node's entries to be replaced")
        second.stop()
        assert registered() == []
