"""SMB, with the real smbd that a node supervises and with smbclient."""

import fcntl
import os
import random
import re
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from conftest import discard
from harness import MIB, PATIENCE_SECONDS, Node, wait_for
from mounts import Mount, needs_fuse
from network import can_make_namespaces

pytestmark = [needs_fuse, pytest.mark.skipif(not can_make_namespaces(), reason="needs root")]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """The tests share it. Its path is one that smb.conf would misread, and too long for a socket."""
    root = tmp_path_factory.mktemp("smb") / f"%U 'a'; #{'long' * 25}"
    node = Node(root, drives=1, drive_size="2G", listen="127.0.0.21")
    try:
        yield node.start()
    finally:
        discard([node])


class User:
    def __init__(self, node, share, name, password):
        self.node, self.share, self.name, self.password = node, share, name, password

    def on(self, share):
        return User(self.node, share, self.name, self.password)

    def spawn(self, *flags):
        command = ["smbclient", "-s", "/dev/null", f"//{self.node.listen}/{self.share}", "-U", self.name]
        command += ["-p", str(self.node.smb_port), "-t", str(PATIENCE_SECONDS), *flags]
        return subprocess.Popen(
            ["stdbuf", "-oL", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={"PATH": os.environ["PATH"], "PASSWD": self.password, "TZ": "UTC", "LANG": "C.UTF-8"},
            text=True,
        )

    def tries(self, commands, *flags):
        """All that smbclient prints."""
        return self.spawn("-c", commands, *flags).communicate(timeout=PATIENCE_SECONDS)[0]

    def does(self, commands):
        said = self.tries(commands)
        assert "NT_STATUS" not in said, said
        return said

    @contextmanager
    def session(self):
        """Gives a function that lists a name over one connection, and says whether that works."""
        client = self.spawn()

        def lists(name):
            print("ls", name, file=client.stdin, flush=True)
            ends = (line for line in client.stdout if "blocks available" in line or "NT_STATUS" in line)
            return "blocks available" in next(ends, "")

        with client:
            try:
                yield lists
            finally:
                client.kill()


def export(node, share, *flags):
    """A new share over SMB, and its first user."""
    node.run("share", "create", share, *flags)
    exported = node.json("share", "export", share, "--smb")
    assert exported["smb"]["trouble"] is None
    return User(node, share, exported["first_user"]["name"], exported["first_user"]["password"])


def processes():
    """The parent and the arguments of each process that lives."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent = (path / "stat").read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                found[int(path.name)] = int(parent), (path / "cmdline").read_bytes().split(b"\0")
    return found


def children(pid, word=None):
    return [
        child for child, (parent, words) in processes().items() if parent == pid and word in [None, *words]
    ]


def family(pid):
    return [member for child in children(pid) for member in [child, *family(child)]]


def test_files_are_the_same_over_smb_and_a_mount(node, tmp_path):
    user = export(node, "alike", "--owner", "1234:5678")
    data = random.Random(1).randbytes(3 * MIB + 5)
    (tmp_path / "sent").write_bytes(data)
    with Mount(node, "alike", tmp_path / "mount", "--no-cache") as mount:
        user.does(f'mkdir é; put {tmp_path}/sent é/a; rename é/a "é/b c"; setea "é/b c" colour red')
        file = mount / "é/b c"
        assert file.read_bytes() == data
        assert (file.stat().st_uid, file.stat().st_gid) == (1234, 5678)
        assert os.getxattr(file, "user.colour") == b"red"

        with user.session() as lists:
            assert not lists("new")
            (mount / "new").write_text("from the mount")
            assert lists("new")
        assert "from the mount" in user.does("get new -")
        with open(mount / "new", "r+") as held:
            fcntl.lockf(held, fcntl.LOCK_EX)
            assert "NT_STATUS_FILE_LOCK_CONFLICT" in user.tries("get new -")

        (mount / "new").chmod(0o600)
        assert "NT_STATUS_ACCESS_DENIED" in user.tries("get new -")
        (mount / "out").symlink_to("/etc/passwd")
        assert "NT_STATUS" in user.tries("get out -")
        user.does('rm "é/b c"')
        assert not file.exists()


def test_only_a_shares_users_get_in(node):
    node.run("tenant", "create", "rival")
    ours, theirs = export(node, "ours"), export(node, "theirs", "--tenant", "rival")
    assert "NT_STATUS_LOGON_FAILURE" in User(node, "ours", "ours", "wrong").tries("ls")
    assert "NT_STATUS_ACCESS_DENIED" in User(node, "ours", "%", "").tries("ls")
    assert "NT_STATUS" in ours.tries("ls", "--max-protocol=SMB2_10")
    # The two have the same uid.
    assert "tree connect failed" in theirs.on("ours").tries("ls")
    assert "theirs" not in ours.tries("", "-L", node.listen)

    password = 'é %U "$(x)" \'; #'
    node.run("share", "user", "add", "ours", "Root", "--uid", 7, "--password-stdin", input=f"{password}\n")
    second = User(node, "ours", "ROOT", password)
    assert "NT_STATUS_ACCESS_DENIED" in second.tries("mkdir d")
    with second.session() as lists:
        assert lists("*")
        node.run("share", "user", "remove", "ours", "root")
        wait_for(lambda: not lists("*"), "the connection to be closed")
    assert "NT_STATUS_LOGON_FAILURE" in second.tries("ls")

    old = User(node, "ours", ours.name, ours.password)
    ours.password = node.json("share", "user", "password", "ours", ours.name)["password"]
    assert "NT_STATUS_LOGON_FAILURE" in old.tries("ls")
    ours.does("mkdir d")
    assert node.json("share", "export", "ours", "--smb", "--read-only")["first_user"] is None
    assert "NT_STATUS_ACCESS_DENIED" in ours.tries("mkdir e")
    ours.does("ls d")
    node.run("share", "export", "ours", "--no-smb")
    assert "NT_STATUS" in ours.tries("ls")
    theirs.does("ls")

    for name, words in [("Global", "SMB takes no share"), ("THEIRS", "cannot tell its name")]:
        node.run("share", "create", name)
        assert words in node.refuses("share", "export", name, "--smb")


def test_snapshots_are_previous_versions(node, tmp_path):
    user = export(node, "past", "--owner", "1000:1000")
    for text in ["earlier", "later"]:
        (tmp_path / text).write_text(f"<{text}>")
    user.does(f"mkdir d; put {tmp_path}/earlier d/f; put {tmp_path}/earlier d/gone")
    node.run("snapshot", "create", "past@one")
    user.does(f"put {tmp_path}/later d/f; rm d/gone")
    [version] = re.findall(r"^@GMT-[\d.-]+$", user.does("allinfo d/f"), re.MULTILINE)
    said = user.does(f"get {version}/d/f -; get d/f -; get {version}/d/gone -")
    assert re.findall("<.*?>", said) == ["<earlier>", "<later>", "<earlier>"]
    assert "gone" in user.does(f"ls {version}/*; ls {version}/d/*")
    assert "<earlier>" in user.does("get d/.snapshot/one/f -")

    assert "--no-smb" in node.refuses("snapshot", "rollback", "past@one")
    node.run("snapshot", "rollback", "past@one", "--force")
    assert "<earlier>" in user.does("get d/f -")


def test_children_are_restarted_and_end_with_the_node(make_node):
    node = make_node(drives=1)
    node.run("share", "create", "s")
    with socket.create_server((node.listen, node.smb_port)):
        said = node.run("share", "export", "s", "--smb").stdout
        assert "choose another --smb-port" in said
        assert "choose another --smb-port" in node.run("share", "show", "s").stdout
    user = User(node, "s", "s", said.partition("only now: ")[2].split()[0])

    def wait_served():
        wait_for(lambda: node.json("share", "show", "s")["smb"]["trouble"] is None, "the trouble to end")
        wait_for(lambda: "blocks available" in user.tries("ls"), "the share to be served")

    wait_served()
    user.does("mkdir kept")
    for word in [b"--foreground", b"mount"]:
        [victim] = children(node.process.pid, word)
        os.kill(victim, signal.SIGKILL)
        wait_for(lambda: set(children(node.process.pid, word)) - {victim}, "a new process")  # noqa: B023
        wait_served()

    for end in [node.kill, node.stop]:
        with user.session() as lists:
            assert lists("kept")
            members = family(node.process.pid)
            assert len(members) >= 3
            end()
            wait_for(lambda: not processes().keys() & members, "the children to end")  # noqa: B023
        assert str(node.dir) not in Path("/proc/mounts").read_text()
        node.start()
        wait_served()

    node.run("share", "export", "s", "--no-smb")
    assert family(node.process.pid) == []


def test_a_missing_samba_is_named(make_node):
    node = make_node(drives=1, start=False)
    node.prefix = ("env", "PATH=/nowhere")
    node.start().run("share", "create", "s")
    assert "apt install samba" in node.refuses("share", "export", "s", "--smb")
    assert node.json("share", "show", "s")["smb"] is None


@pytest.mark.soak
def test_every_node_of_a_cluster_serves_the_share(make_cluster):
    nodes = make_cluster().nodes
    first = export(nodes[0], "s")
    key = nodes[1].json("share", "key", "create", "s", "k")
    assert sorted(key["addresses"]) == sorted(f"{node.listen}:{node.mount_port}" for node in nodes)
    users = [User(node, "s", first.name, first.password) for node in nodes]
    for user in users:
        wait_for(lambda: "NT_STATUS" not in user.tries(f"mkdir {user.node.name}"), "SMB")  # noqa: B023

    nodes[0].run("share", "move", "s", "--node", nodes[0].name)
    with users[1].session() as lists:
        assert all(lists(node.name) for node in nodes)
        nodes[0].kill()
        assert all(lists(node.name) for node in nodes)
        nodes[2].run("share", "user", "remove", "s", first.name)
        wait_for(lambda: not lists("*"), "the other node to shut the user out")
