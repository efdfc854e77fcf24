"""`varve share` and its routes. The protocols have their own tests."""

import json
import os
import socket

import pytest
from conftest import discard
from harness import GIB, KIB, Node, free_port
from mounts import Mount, needs_fuse
from nfs import Nfs3, NfsError
from test_api import Api

LOOPBACK = ["127.0.0.0/8", "::1/128"]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """The tests share it, and each has its own names."""
    node = Node(tmp_path_factory.mktemp("shares") / "n", drives=2, drive_size="2G")
    try:
        yield node.start()
    finally:
        discard([node])


@pytest.fixture
def nfs(node):
    with Nfs3(node.nfs_port) as client:
        yield client


def test_a_new_share_says_how_to_connect_and_belongs_to_its_maker(node, nfs):
    said = node.run("share", "create", "home").stdout
    assert f"port={node.nfs_port} 127.0.0.1:/home" in said and "varve mount home" in said
    top = nfs.getattr(nfs.mount("/home"))
    assert (top.uid, top.gid, top.mode) == (os.geteuid(), os.getegid(), 0o755)
    share = node.json("share", "show", "home")
    expected = {
        "kind": "share",
        "uris": ["127.0.0.1:/home"],
        "allow": LOOPBACK,
        "limit_bytes": None,
        "holders": 0,
        "nfs": {"address": f"127.0.0.1:{node.nfs_port}", "read_only": False, "root_squash": False},
        "smb": None,
        "joins": [],
        "keys": [],
        "users": [],
    }
    assert {field: share[field] for field in expected} == expected
    assert "127.0.0.1:/home" in node.run("share", "list").stdout
    assert "not exported" in node.run("share", "show", "home").stdout
    assert not (node.dir / "smb").exists()

    node.run("share", "create", "open", "--owner", "7:8", "--mode", "1777", "--limit", "1.5", "GB")
    top = nfs.getattr(nfs.mount("/open"))
    assert (top.uid, top.gid, top.mode) == (7, 8, 0o1777)
    assert node.json("share", "show", "open")["limit_bytes"] == 1.5 * GIB


def test_bad_input_is_refused_with_its_cause(node):
    node.run("volume", "create", "disk", "1G")
    node.run("share", "create", "plain")
    cases = {
        "not a valid share name": ["create", "a/b"],
        "disk": ["create", "disk"],
        "no pool": ["create", "x", "--pool", "none"],
        "no tenant": ["create", "x", "--tenant", "none"],
        "UID:GID": ["create", "x", "--owner", "root"],
        "must be below": ["create", "x", "--owner", "4294967295:0"],
        "octal": ["create", "x", "--mode", "999"],
        "not a size": ["create", "x", "--limit", "lots"],
        "with its unit": ["set", "plain", "--limit", "10"],
        "is a volume": ["show", "disk"],
        "no share named": ["export", "absent", "--read-only"],
        "not an address": ["export", "plain", "--read-only", "--allow", "10.0.0.0/33"],
        "cannot be used with": ["export", "plain", "--smb", "--root-squash"],
        "SHARE:/PATH": ["join", "plain", "plain"],
        "is kept for": ["key", "create", "plain", "local"],
        "no key named": ["key", "revoke", "plain", "absent"],
        "not a valid user name": ["user", "add", "plain", "a %u\n[b]"],
        "at most 32": ["user", "add", "plain", "a" * 33],
        "no user named": ["user", "remove", "plain", "absent"],
    }
    for words, command in cases.items():
        assert words in node.refuses("share", *command), command
    assert "is a share" in node.refuses("volume", "delete", "plain")
    assert "no share named" in node.refuses("share", "show", "x")
    assert not node.json("share", "show", "plain")["nfs"]["read_only"]


def test_the_limit_and_the_export_reach_clients(node, nfs):
    node.run("share", "create", "terms", "--mode", "777", "--limit", "8K")
    top = nfs.mount("/terms")
    file = nfs.create(top, "f")
    with pytest.raises(NfsError, match="DQUOT|NOSPC"):
        nfs.write(file, 0, bytes(12 * KIB))
    assert node.json("share", "set", "terms", "--limit", "none")["limit_bytes"] is None
    nfs.write(file, 0, b"x" * 12 * KIB)
    assert node.json("share", "show", "terms")["count"] == {"items": 1, "bytes": 12 * KIB}

    share = node.json("share", "export", "terms", "--read-only", "--root-squash", "--allow", "192.0.2.9/24")
    assert share["allow"] == [*LOOPBACK, "192.0.2.0/24"]
    with pytest.raises(NfsError, match="ROFS"):
        nfs.create(top, "g")
    assert "read-write, root squashed" in node.run("share", "export", "terms", "--read-write").stdout
    assert nfs.getattr(nfs.create(top, "g")).uid == 65534
    assert node.json("share", "allow", "terms", "--remove", *LOOPBACK)["allow"] == ["192.0.2.0/24"]
    with pytest.raises(NfsError, match="ACCES"):
        nfs.getattr(top)


def test_snapshots_clones_moves_and_deletes(node, nfs):
    node.run("share", "create", "work", "--limit", "1G")
    top = nfs.mount("/work")
    nfs.write(nfs.create(top, "f"), 0, b"kept")
    assert ".snapshot/one" in node.run("snapshot", "create", "work@one").stdout
    nfs.remove(top, "f")
    [snapshot] = node.json("snapshot", "list", "work")["snapshots"]
    assert nfs.names(nfs.mount(snapshot["uris"][0].partition(":")[2])) == [b"f"]
    assert "varve mount copy" in node.run("clone", "work@one", "copy").stdout
    assert node.json("share", "show", "copy")["limit_bytes"] is None
    assert "its 1 file" in node.run("snapshot", "rollback", "work@one").stdout
    assert node.json("share", "show", "work")["limit_bytes"] == GIB

    node.run("pool", "create", "single", "--protect", "copies:1")
    file = nfs.lookup(nfs.mount("/copy"), "f")
    assert node.json("share", "move", "copy", "--pool", "single")["pool"] == "single"
    assert nfs.read(file) == (b"kept", True)
    assert "copy" in node.refuses("pool", "delete", "single")

    assert "not empty" in node.refuses("share", "delete", "work", "--with-snapshots")
    assert "snapshot" in node.refuses("share", "delete", "work", "--force")
    node.run("share", "delete", "work", "--force", "--with-snapshots")
    nfs.remove(nfs.mount("/copy"), "f")
    assert node.json("share", "delete", "copy") == {"deleted": "copy"}


@needs_fuse
def test_a_mounted_share_is_in_use(node, tmp_path):
    node.run("share", "create", "busy")
    node.run("snapshot", "create", "busy@one")
    delete = ["share", "delete", "busy", "--with-snapshots"]
    with Mount(node, "busy", tmp_path / "mount") as mount:
        with open(mount / "f", "w"):
            (mount / "f").unlink()
        assert node.json("share", "show", "busy")["holders"] == 1
        assert "in use by 1 client" in node.refuses(*delete)
        assert "in use by 1 client" in node.refuses("snapshot", "rollback", "busy@one")
    node.run(*delete)


def test_joins(node, nfs):
    node.run("tenant", "create", "other")
    for name, tenant in [("outer", "default"), ("inner", "default"), ("foreign", "other")]:
        node.run("share", "create", name, "--tenant", tenant)
    path = "/a b/c&d:é"
    assert node.json("share", "join", "inner", f"outer:{path}")["joins"] == [{"path": path, "share": "inner"}]
    assert nfs.lookup(nfs.mount("/outer"), "a b", "c&d:é") == nfs.mount("/inner")
    assert "loop" in node.refuses("share", "join", "outer", "inner:/back")
    assert "different tenants" in node.refuses("share", "join", "foreign", "outer:/x")
    assert "is joined at" in node.refuses("share", "delete", "inner")
    assert node.json("share", "unjoin", f"outer:{path}/")["joins"] == []
    node.run("share", "delete", "inner")

    assert node.json("tenant", "show", "other")["shares"] == ["foreign"]
    assert [share["name"] for share in node.json("share", "list", "--tenant", "other")["shares"]] == [
        "foreign"
    ]
    assert "foreign" in node.refuses("tenant", "delete", "other")


def test_secrets_are_shown_once(node):
    api = Api(node)
    node.run("share", "create", "locked")
    key = node.json("share", "key", "create", "locked", "laptop", "--read-only")
    assert key["token"] and key["addresses"] == [f"127.0.0.1:{node.mount_port}"]
    assert "already has a key" in node.refuses("share", "key", "create", "locked", "laptop")
    far = node.json("share", "key", "create", "locked", "far", "--address", "192.0.2.1")
    assert far["addresses"] == ["192.0.2.1:9404"]
    assert api("POST", "/shares/locked/mount") == api("POST", "/shares/locked/mount")
    assert len(node.json("share", "user", "add", "locked", "Ann", "--uid", 5)["password"]) >= 20

    node.run("share", "key", "revoke", "locked", "far")
    share = node.json("share", "show", "locked")
    assert share["keys"] == node.json("share", "key", "list", "locked")["keys"]
    assert [(key.pop("created_unix") > 0, key) for key in share["keys"]] == [
        (True, {"name": "laptop", "read_only": True}),
        (True, {"name": "local", "read_only": False}),
    ]
    assert share["users"] == node.json("share", "user", "list", "locked")["users"]
    assert share["users"] == [{"name": "ann", "uid": 5, "gid": os.getegid()}]


def test_a_users_name_means_one_user(node):
    node.run("tenant", "create", "rival")
    for name, tenant in [("first", "default"), ("second", "default"), ("theirs", "rival")]:
        node.run("share", "create", name, "--tenant", tenant)
    node.run("share", "user", "add", "first", "bea", "--uid", 9, "--password-stdin", input="sésame\n")
    assert "already has the user" in node.refuses("share", "user", "add", "first", "BEA")
    assert "another tenant has" in node.refuses("share", "user", "add", "theirs", "bea")
    add = ["share", "user", "add", "second", "bea"]
    assert "another password, uid or gid" in node.refuses(*add, "--uid", 10)
    assert "another password, uid or gid" in node.refuses(*add, "--password-stdin", input="other")
    for bad in ["", "\n", "two\nlines\n", "x" * 128]:
        assert "one line" in node.refuses(*add, "--password-stdin", input=bad)
    assert "white space" in node.refuses(*add, "--password-stdin", input="sésame \n")
    assert node.json(*add, "--password-stdin", input="\ufeffsésame\r\n")["uid"] == 9
    node.run("share", "user", "remove", "second", "bea")
    assert "keeps the password" in node.run(*add).stdout


def test_bad_requests_change_nothing(node):
    api = Api(node)
    assert api("POST", "/shares", {"name": "wire", "limit_bytes": GIB})[0] == 201
    before = api("GET", "/shares/wire")
    for method, route, body in [
        ("POST", "/shares", {"name": "x", "mode": 0o10000}),
        ("POST", "/shares", {"name": "x", "uid": -1}),
        ("PUT", "/shares/wire/limit", {}),
        ("PATCH", "/shares/wire/nfs", {"readonly": True}),
        ("POST", "/shares/wire/joins", {"path": "/../x", "share": "wire"}),
        ("DELETE", "/shares/wire/joins", None),
        ("POST", "/shares/wire/keys", {"name": "k", "addresses": ["nowhere"]}),
        ("POST", "/shares/wire/keys", {"name": "k", "addresses": ["192.0.2.1:1"] * 9}),
        ("POST", "/shares/wire/users", {"name": "u", "password": "a\0b"}),
    ]:
        assert api.error(method, route, body) == (400, "invalid"), (route, body)
    assert api("GET", "/shares/wire") == before


def test_ports_can_be_taken_any_or_off(make_node):
    node = make_node(drives=1, start=False)
    for flag in ["--nfs-port", "--mount-port"]:
        with socket.create_server(("127.0.0.1", free_port())) as taken:
            flags = node.first_flags()
            flags[flags.index(flag) + 1] = taken.getsockname()[1]
            assert f"{flag} PORT, or off" in node.refuses("up", *flags)
    node.start().run("share", "create", "s")

    node.restart("--nfs-port", 0, "--mount-port", "off", "--smb-port", "off")
    port = int(json.loads((node.dir / "endpoints.json").read_text())["nfs"].rpartition(":")[2])
    with Nfs3(port) as nfs:
        assert nfs.names(nfs.mount("/s")) == []
    node.restart("--nfs-port", "off")
    assert "NFS is off" in node.run("share", "create", "t").stdout
    assert "--mount-port" in node.refuses("share", "key", "create", "s", "k")
    assert "--smb-port" in node.refuses("share", "export", "s", "--smb")
    assert node.json("share", "show", "s")["keys"] == []
