"""NFS 4.1 and 4.2, compound by compound."""

import itertools
from contextlib import ExitStack

import nfs4 as v4
import pytest
from conftest import discard
from data import assert_same, noise
from harness import MIB, Node, wait_for
from network import can_make_namespaces, ip
from nfs import NfsError, auth_sys, opaque, u32, u64
from nfs4 import ANONYMOUS, CURRENT, GET_HANDLE, READ, TO_THE_END, WRITE, Code, Denied, Nfs4, op

numbers = itertools.count()
FLOATING = "10.1.0.100"
NEW = v4.guarded(mode=0o666)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """All tests here share it, and leave it running."""
    node = Node(tmp_path_factory.mktemp("nfs4") / "node", drives=1, drive_size="4G")
    try:
        node.start().run("share", "create", "common", "--owner", "0:0")
        yield node
    finally:
        discard([node])


@pytest.fixture
def connect(node):
    with ExitStack() as undo:
        yield lambda uid=0, **options: undo.enter_context(
            Nfs4(node.nfs_port, auth=auth_sys(uid, uid), **options)
        )


@pytest.fixture
def nfs(connect):
    return connect().begin()


@pytest.fixture
def other(connect):
    return connect(source="127.0.0.2").begin()


@pytest.fixture
def top(nfs):
    return nfs.on(nfs.find("common"), v4.mkdir(f"case{next(numbers)}"), GET_HANDLE)


def fails(status):
    return pytest.raises(NfsError, match=f"^{status}$")


def obstacle(client, handle, offset=0, length=TO_THE_END, mode=WRITE):
    try:
        return client.on(handle, v4.probe_lock(offset, length, mode))
    except Denied as denied:
        return denied.lock


def status_of(client, handle):
    try:
        client.on(handle, v4.get_attrs("size"))
    except NfsError as error:
        return str(error)
    return "OK"


def restart(node, *clients):
    node.kill()
    node.start()
    for client in clients:
        client.reconnect()


def test_compounds_out_of_order_or_beyond_the_limits_are_refused(connect):
    nfs = connect()
    for minor_version in (0, 3):
        with fails("MINOR_VERS_MISMATCH"):
            connect(minor_version=minor_version).compound(v4.PUT_ROOT)
    with fails("OP_NOT_IN_SESSION"):
        nfs.compound(v4.PUT_ROOT)
    nfs.exchange_id()
    limits = nfs.create_session()
    assert (limits["cached"], limits["operations"], limits["slots"]) == (2048, 64, 64)
    assert MIB + 4096 < limits["reply"] <= limits["request"] < 2 * MIB
    with fails("BADSLOT"):
        nfs.run(v4.PUT_ROOT, slot=64)
    with fails("SEQ_MISORDERED"):
        nfs.run(v4.PUT_ROOT, step=2)
    for status, ops in {
        "TOO_MANY_OPS": [v4.PUT_ROOT] * 64,
        "NOFILEHANDLE": [GET_HANDLE],
        "OP_ILLEGAL": [v4.seek(ANONYMOUS, 0, hole=True)],
        "NOTSUPP": [op(Code.OPENATTR, u32(0))],
        "BADXDR": [op(Code.LOOKUP, u32(2**32 - 1))],
        "BADHANDLE": [v4.put(b"junk")],
        "BADNAME": [v4.PUT_ROOT, v4.lookup("..")],
        "BADCHAR": [v4.PUT_ROOT, v4.lookup("a/b")],
        "NAMETOOLONG": [v4.PUT_ROOT, v4.lookup("n" * 256)],
        "GRACE": [v4.PUT_ROOT, v4.lookup("common"), v4.open_file("early", NEW)],
        "ROFS": [v4.PUT_ROOT, v4.mkdir("new")],
    }.items():
        with fails(status):
            nfs.run(*ops)
    for _ in range(3):
        nfs.create_session()
    with fails("NOSPC"):
        nfs.create_session()


def test_a_session_serves_any_connection_of_its_address_and_no_other(nfs, connect):
    nfs.reconnect()
    assert nfs.compound(op(Code.BIND_CONN_TO_SESSION, nfs.session + u32(1, 0), v4.Reader.words))[0][4:] == [
        1,
        0,
    ]
    stranger = connect(source="127.0.0.2")
    stranger.session, stranger.number = nfs.session, nfs.number
    with fails("BADSESSION"):
        stranger.run(v4.PUT_ROOT)
    with fails("CLID_INUSE"):
        connect(uid=7, name=nfs.name).exchange_id()
    with fails("CLIENTID_BUSY"):
        nfs.compound(op(Code.DESTROY_CLIENTID, u64(nfs.client_id)))
    nfs.end()
    with fails("STALE_CLIENTID"):
        nfs.create_session()


def test_a_retry_gets_the_first_reply_and_changes_nothing(nfs, other, top):
    first = nfs.on(top, v4.mkdir("once"))
    other.on(top, v4.remove("once"))
    nfs.reconnect()
    assert nfs.on(top, v4.mkdir("once"), step=0) == first
    with fails("SEQ_FALSE_RETRY"):
        nfs.on(top, v4.mkdir("else"), step=0)
    assert nfs.list(top) == {}

    file = nfs.open(top, "file", v4.guarded(size=MIB))
    nfs.on(file.handle, v4.read(file.stateid))
    with fails("RETRY_UNCACHED_REP"):
        nfs.on(file.handle, v4.read(file.stateid), step=0)
    with fails("REP_TOO_BIG_TO_CACHE"):
        nfs.on(file.handle, *[GET_HANDLE] * 60, cache=True)


def test_the_pseudo_root_shows_what_the_client_may_use(node, nfs, other):
    node.run("share", "create", "private", "--owner", "0:0")
    node.run("share", "allow", "private", "127.0.0.1/32")
    root, private = nfs.find(), nfs.find("private")
    shares = nfs.list(root, "fsid", "handle", most_bytes=150)
    assert shares["private"]["handle"] == private
    assert (
        len({nfs.on(root, v4.get_attrs("fsid"))["fsid"], shares["common"]["fsid"], shares["private"]["fsid"]})
        == 3
    )
    assert nfs.on(private, v4.PARENT, GET_HANDLE) == root
    assert "common" in other.list(root) and "private" not in other.list(root)
    with fails("ACCES"):
        other.on(private, v4.get_attrs("size"))
    with fails("NOENT"):
        nfs.find("missing")

    file = nfs.open(private, "file", NEW)
    node.run("snapshot", "create", "private@then")
    nfs.on(file.handle, v4.write(file.stateid, 0, b"later"), v4.close(file.stateid))
    then = nfs.find("private", ".snapshot", "then")
    assert nfs.on(then, v4.get_attrs("fsid")) != nfs.on(private, v4.get_attrs("fsid"))
    assert nfs.on(then, v4.open_file("file", access=READ), v4.read(CURRENT)) == (True, b"")
    node.run("share", "export", "private", "--read-only")
    for directory in (then, private):
        with fails("ROFS"):
            nfs.open(directory, "file")


def test_data_and_attributes_come_back(nfs, top):
    data, file = noise(1, MIB), nfs.open(top, "file", NEW)
    assert nfs.on(file.handle, v4.write(file.stateid, 5, data)) == (MIB, 2)
    is_end, found = nfs.on(file.handle, v4.read(file.stateid, 5))
    assert_same(found, data, "the file")
    assert is_end and nfs.on(file.handle, v4.read(ANONYMOUS, 0, 5)) == (False, bytes(5))

    before = nfs.on(file.handle, v4.get_attrs("change"))["change"]
    nfs.on(
        file.handle,
        v4.set_attrs(file.stateid, size=9, mode=0o640, owner=7, group=8, set_mtime=(1299196800, 5)),
    )
    expected = {
        "change": before + 1,
        "size": 9,
        "mode": 0o640,
        "owner": b"7",
        "group": b"8",
        "mtime": (1299196800, 5),
    }
    assert nfs.on(file.handle, v4.get_attrs(*expected)) == expected
    assert nfs.on(top, v4.get_attrs("space_free"))["space_free"] > MIB
    nfs.on(file.handle, op(Code.VERIFY, v4.fattr(size=9)), op(Code.NVERIFY, v4.fattr(size=8)))
    for status, operation in {
        "NOT_SAME": op(Code.VERIFY, v4.fattr(size=8)),
        "SAME": op(Code.NVERIFY, v4.fattr(size=9)),
        "BADOWNER": v4.set_attrs(owner="ann@example.org"),
        "ATTRNOTSUPP": v4.set_attrs(acl=0),
        "INVAL": v4.set_attrs(type=2),
    }.items():
        with fails(status):
            nfs.on(file.handle, operation)


def test_names_are_made_moved_and_listed_in_pages(nfs, top):
    (is_atomic, before, after), _ = nfs.on(top, v4.symlink("link", "there"))
    assert is_atomic and after == before + 1
    assert nfs.on(top, v4.lookup("link"), op(Code.READLINK, read=v4.Reader.opaque)) == b"there"
    with fails("SYMLINK"):
        nfs.open(top, "link")
    file = nfs.open(top, "file", NEW)
    nfs.on(file.handle, v4.SAVE, v4.put(top), op(Code.LINK, opaque("twin"), v4.read_change))
    nfs.on(top, v4.SAVE, v4.rename("file", "moved"))
    nfs.run(*(each for number in range(30) for each in (v4.put(top), v4.mkdir(f"d{number}"))))
    listed = nfs.list(top, "type", "links", most_bytes=300)
    assert set(listed) == {"link", "twin", "moved", *(f"d{number}" for number in range(30))}
    assert listed["twin"] == {"type": 1, "links": 2}
    assert nfs.list(top, "type") == {name: {"type": attrs["type"]} for name, attrs in listed.items()}
    with fails("TOOSMALL"):
        nfs.list(top, most_bytes=20)


def test_holes_are_made_found_and_copied(connect, top):
    nfs, data = connect(minor_version=2).begin(), noise(2, MIB)
    (handle, stateid), target = nfs.open(top, "file", NEW), nfs.open(top, "copy", NEW)
    nfs.on(handle, v4.write(stateid, MIB, data), op(Code.DEALLOCATE, stateid + u64(MIB, 8192)))
    assert nfs.on(handle, v4.seek(stateid, 0, hole=False)) == (False, MIB + 8192)
    assert nfs.on(handle, v4.seek(stateid, MIB + 8192, hole=True)) == (True, 2 * MIB)
    assert nfs.on(handle, v4.SAVE, v4.put(target.handle), v4.copy(stateid, target.stateid, MIB, 0, 0)) == MIB
    assert_same(nfs.on(target.handle, v4.read(ANONYMOUS))[1], bytes(8192) + data[8192:], "the copy")
    assert nfs.on(handle, op(Code.ALLOCATE, stateid + u64(0, 3 * MIB)), v4.get_attrs("size")) == {
        "size": 3 * MIB
    }
    with fails("NXIO"):
        nfs.on(handle, v4.seek(stateid, 2 * MIB, hole=False))
    with fails("BAD_STATEID"):
        nfs.on(handle, v4.SAVE, v4.put(target.handle), v4.copy(target.stateid, target.stateid, 0, 0, 1))


def test_extended_attributes(connect, top):
    nfs = connect(minor_version=2).begin()
    nfs.on(top, v4.set_xattr("one", b"1"), v4.set_xattr("two", bytes(65536)))
    assert nfs.on(top, v4.get_xattr("two")) == bytes(65536)
    assert [nfs.on(top, v4.list_xattrs(cookie, 24)) for cookie in (0, 1)] == [
        (1, [b"one"], False),
        (2, [b"two"], True),
    ]
    nfs.on(top, op(Code.REMOVEXATTR, opaque("one"), v4.read_change))
    for status, operation in {
        "NOXATTR": v4.get_xattr("one"),
        "EXIST": v4.set_xattr("two", b"", mode=1),
        "XATTR2BIG": v4.set_xattr("two", bytes(65537)),
        "TOOSMALL": v4.list_xattrs(0, 20),
    }.items():
        with fails(status):
            nfs.on(top, operation)


def test_each_way_to_create(nfs, top, connect):
    for name, attrs in {"old": {}, "new": {"mode": 0o640}}.items():
        made = nfs.open(top, name, v4.exclusive(1, **attrs))
        assert nfs.open(top, name, v4.exclusive(1, **attrs)).handle == made.handle
        for how in (v4.exclusive(2, **attrs), NEW):
            with fails("EXIST"):
                nfs.open(top, name, how)
    nfs.on(made.handle, v4.write(ANONYMOUS, 0, b"data"))
    for size, left in ((9, 4), (0, 0)):
        found = nfs.on(
            top, v4.open_file("new", v4.unchecked(size=size, mode=0o777)), v4.get_attrs("size", "mode")
        )
        assert found == {"size": left, "mode": 0o640}

    user = connect(uid=7).begin()
    with fails("ACCES"):
        user.open(top, "new", v4.unchecked(), access=READ)
    own = user.open(top, "own", v4.guarded(mode=0o444))
    assert user.on(own.handle, v4.write(own.stateid, 0, b"x"), v4.get_attrs("mode")) == {"mode": 0o444}
    with fails("ACCES"):
        user.open(top, "own")


def test_stateids_follow_their_opens(nfs, other, top):
    handle, first = nfs.open(top, "file", NEW, access=READ)
    with fails("OPENMODE"):
        nfs.on(handle, v4.write(first, 0, b"x"))
    second = nfs.on(handle, v4.open_file(access=WRITE))
    assert (first[:4], second) == (u32(1), u32(2) + first[4:])
    nfs.on(handle, v4.write(u32(0) + first[4:], 0, b"x"))
    third = nfs.on(handle, v4.downgrade(second, READ))
    assert nfs.run(v4.check_stateids(second, third, ANONYMOUS)) == ["OLD_STATEID", "OK", "BAD_STATEID"]
    for client, file, status, operation in (
        (nfs, handle, "INVAL", v4.downgrade(third, WRITE)),
        (nfs, handle, "OPENMODE", v4.lock(third, 0, 1)),
        (nfs, handle, "LOCKS_HELD", v4.free(third)),
        (nfs, handle, "BAD_STATEID", v4.close(CURRENT)),
        (nfs, top, "BAD_STATEID", v4.close(third)),
        (other, handle, "BAD_STATEID", v4.read(third)),
    ):
        with fails(status):
            client.on(file, operation)
    nfs.on(handle, v4.close(third))
    assert nfs.run(v4.check_stateids(third)) == ["BAD_STATEID"]


def test_an_open_can_deny_others_of_the_same_machine(nfs, top, connect):
    neighbour, (handle, stateid) = connect().begin(), nfs.open(top, "file", NEW, deny=WRITE)
    for modes in ({"access": WRITE}, {"access": READ, "deny": READ}):
        with fails("SHARE_DENIED"):
            neighbour.open(top, "file", **modes)
    with fails("LOCKED"):
        neighbour.on(handle, v4.write(ANONYMOUS, 0, b"x"))
    nfs.on(handle, v4.close(stateid))
    neighbour.open(top, "file")


def test_locks_hold_between_owners_and_clients(nfs, other, top):
    handle, opened = nfs.open(top, "file", NEW)
    theirs = other.open(top, "file").stateid
    held = nfs.on(handle, v4.lock(opened, 10, 30))
    for client, operation in (
        (other, v4.lock(theirs, 39, 5, READ)),
        (nfs, v4.lock(opened, 0, 11, owner="second")),
    ):
        with pytest.raises(Denied) as denied:
            client.on(handle, operation)
        assert denied.value.lock == (10, 30, WRITE)
    held = nfs.on(handle, v4.unlock(held, 20, 10))
    other.on(handle, v4.lock(theirs, 20, 10), v4.unlock(CURRENT, 0, TO_THE_END), v4.free(CURRENT))
    with fails("LOCKS_HELD"):
        nfs.run(v4.free(held))
    for client, stateid in ((nfs, opened), (other, theirs)):
        client.on(handle, v4.lock(stateid, 100, TO_THE_END, READ))
    for length in (0, TO_THE_END - 1):
        with fails("INVAL"):
            nfs.on(handle, v4.lock(opened, 5, length))
    nfs.on(handle, v4.close(opened))
    assert obstacle(nfs, handle) == (100, TO_THE_END, READ)


def test_a_client_that_restarts_loses_its_locks(nfs, other, top, connect):
    handle, opened = nfs.open(top, "file", NEW)
    nfs.on(handle, v4.lock(opened, 0, 1))
    connect(name=nfs.name, verifier=2, source="127.0.0.3").begin().open(top, "file")
    assert obstacle(other, handle), "another machine of the same name took it away"
    connect(name=nfs.name, verifier=2).begin()
    wait_for(lambda: not obstacle(other, handle), "the lock to go")
    with fails("BADSESSION"):
        nfs.run(v4.PUT_ROOT)


def test_an_unlinked_file_lives_until_its_last_close(nfs, other, top):
    handle, first = nfs.open(top, "file", NEW)
    second = nfs.on(handle, v4.open_file(owner="second"))
    other.on(top, v4.remove("file"))
    nfs.on(handle, v4.write(first, 0, b"kept"), v4.close(first))
    assert nfs.on(handle, v4.read(second)) == (True, b"kept")
    assert nfs.on(handle, v4.get_attrs("links")) == {"links": 0}
    nfs.on(handle, v4.close(second))
    wait_for(lambda: status_of(nfs, handle) == "STALE", "the file to go")


def test_a_client_has_only_so_many_opens(nfs, other, top):
    files = [nfs.open(top, f"f{number}", NEW) for number in range(32)]
    owners = itertools.count()
    with fails("NOSPC"):
        for file in itertools.islice(itertools.cycle(files), 300):
            nfs.on(file.handle, *(v4.open_file(owner=str(next(owners))) for _ in range(60)))
    assert 16_000 < next(owners) < 16_500
    other.open(top, "f0")
    nfs.on(files[0].handle, v4.close(files[0].stateid), v4.open_file())


def test_a_share_is_in_use_until_its_client_leaves(node, nfs):
    node.run("share", "create", "brief", "--owner", "0:0")
    nfs.on(nfs.find("brief"), v4.open_file("file", NEW), v4.close(CURRENT))
    assert node.json("share", "show", "brief")["holders"] == 1
    nfs.end()
    assert node.json("share", "show", "brief")["holders"] == 0


def test_clients_reclaim_after_a_kill_and_nobody_waits_for_them(node, connect):
    node.run("share", "create", "killed", "--owner", "0:0")
    nfs, forgetful, newcomer = connect().begin(), connect().begin(), connect(source="127.0.0.2")
    top, before = nfs.find("killed"), (nfs.server_owner, nfs.server_scope)
    (handle, opened), unlinked = nfs.open(top, "file", NEW), nfs.open(top, "unlinked", NEW)
    nfs.on(handle, v4.lock(opened, 0, 20))
    nfs.on(unlinked.handle, v4.write(unlinked.stateid, 0, b"kept"), v4.put(top), v4.remove("unlinked"))
    forgetful.on(handle, v4.open_file(), v4.lock(CURRENT, 100, 1))
    restart(node, nfs, forgetful, newcomer)

    newcomer.begin(reclaims=True)
    with fails("RECLAIM_BAD"):
        newcomer.on(handle, v4.open_file(reclaim=True))
    newcomer.run(v4.RECLAIM_COMPLETE)
    newcomer.on(handle, v4.open_file(), v4.lock(CURRENT, 50, 1))
    assert obstacle(newcomer, handle, 0, 50) == (0, 20, WRITE)

    with fails("BADSESSION"):
        nfs.run(v4.PUT_ROOT)
    with fails("STALE_CLIENTID"):
        nfs.create_session()
    nfs.begin(reclaims=True)
    assert nfs.server_owner != before[0] and nfs.server_scope == before[1]
    with fails("BAD_STATEID"):
        nfs.on(handle, v4.read(opened))
    opened = nfs.on(handle, v4.open_file(reclaim=True))
    nfs.on(handle, v4.lock(opened, 0, 10, reclaim=True))
    for never_held in (
        v4.lock(opened, 10, 11, reclaim=True),
        v4.lock(opened, 10, 1, owner="else", reclaim=True),
    ):
        with fails("RECLAIM_BAD"):
            nfs.on(handle, never_held)
    kept = nfs.on(unlinked.handle, v4.open_file(reclaim=True))
    nfs.run(v4.RECLAIM_COMPLETE)
    assert (obstacle(newcomer, handle, 0, 50), obstacle(newcomer, handle, 10, 40)) == ((0, 10, WRITE), None)
    with fails("NO_GRACE"):
        nfs.on(handle, v4.lock(opened, 10, 10, reclaim=True))

    assert obstacle(newcomer, handle, 100, 1)
    forgetful.begin().open(top, "file")
    assert not obstacle(newcomer, handle, 100, 1)
    assert nfs.on(unlinked.handle, v4.read(kept)) == (True, b"kept")
    nfs.on(unlinked.handle, v4.close(kept))
    wait_for(lambda: status_of(nfs, unlinked.handle) == "STALE", "the unlinked file to go")


def test_a_change_whose_reply_died_with_the_node_is_made_once(node, top, connect):
    changes = [
        [v4.mkdir("made")],
        [v4.open_file("opened", NEW)],
        [v4.remove("doomed")],
        [v4.SAVE, v4.rename("a", "b")],
    ]
    clients = [connect(source=f"127.0.0.{number + 2}").begin() for number in range(len(changes))]
    for name in ("doomed", "a"):
        clients[0].on(top, v4.mkdir(name))
    for client, change in zip(clients, changes, strict=True):
        client.on(top, *change)
    restart(node, *clients)
    for client, change in zip(clients, changes, strict=True):
        with fails("BADSESSION"):
            client.on(top, *change, step=0)
        client.begin().on(top, *change)
        with fails("(EXIST|NOENT)"):
            client.on(top, *change)
    assert set(clients[0].list(top)) == {"made", "opened", "b"}


@pytest.mark.soak
@pytest.mark.skipif(not can_make_namespaces(), reason="needs root, for network namespaces")
def test_locks_follow_an_address_from_node_to_node(make_cluster):
    cluster = make_cluster()
    first, second, third = cluster.nodes
    for node in (first, second):
        node.restart("--listen", "0.0.0.0", "--cluster-listen", node.listen)
        cluster.wait_healthy()
    first.run("share", "create", "moved", "--owner", "0:0")
    first.run("share", "allow", "moved", "10.1.0.0/24")
    first.run("share", "move", "moved", "--node", first.name)
    ip("-n", first.host.name, "address", "add", f"{FLOATING}/24", "dev", "eth1")

    def fail_over(source, target, length):
        nfs.close()
        for node, change in ((source, "delete"), (target, "add")):
            ip("-n", node.host.name, "address", change, f"{FLOATING}/24", "dev", "eth1")
        ip("neighbour", "flush", "to", FLOATING)
        nfs.connect()
        with fails("BADSESSION"):
            nfs.run(v4.PUT_ROOT)
        nfs.begin(reclaims=True)
        held = nfs.on(handle, v4.open_file(reclaim=True), v4.lock(CURRENT, 0, length, reclaim=True))
        assert nfs.on(handle, v4.RECLAIM_COMPLETE, v4.read(held)) == (True, b"kept")
        assert (obstacle(other, handle), obstacle(other, handle, length)) == ((0, length, WRITE), None)

    # They are one machine's mounts through two nodes.
    with Nfs4(2049, "same", host=FLOATING) as nfs, Nfs4(2049, "same", host=third.listen) as other:
        handle, opened = nfs.begin().open(nfs.find("moved"), "file", NEW)
        nfs.on(handle, v4.lock(opened, 0, 40), v4.write(CURRENT, 0, b"kept"))
        other.begin().on(handle, v4.open_file())
        fail_over(first, second, 30)
        fail_over(second, first, 20)
        first.kill()
        fail_over(first, second, 10)
