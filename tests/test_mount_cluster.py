"""The mount port: keys, what a node refuses, and mounts of a cluster whose nodes die."""

import errno
import fcntl
import itertools
import os
import random
import select
import socket
import struct
import threading
from contextlib import ExitStack, suppress

import pytest
from cluster import stopped
from data import noise
from harness import KIB, MIB, PATIENCE_SECONDS, varve, wait_for
from mounts import Mount, needs_fuse

pytestmark = needs_fuse

# A call's number, the lengths of its body, data and reply, and a checksum.
HEADER = struct.Struct("<QIIII")
PREAMBLE = b"varvemount\x01\x01\0\0\0\0"
NO_ENTRY, REFUSED, READ_ONLY, INVALID = 1, 8, 9, 11
# Root, who claims that it may write.
CALLER = bytes([1, 0, 0, 0, 0, 0, 0])


def make_key(node, share, name, *flags):
    return node.json("share", "key", "create", share, name, *flags)["token"]


def error_of(call, *args):
    try:
        call(*args)
    except OSError as error:
        return error.errno
    return None


def refusal(share, token, path):
    path.mkdir(exist_ok=True)
    done = varve("mount", share, path, env=os.environ | {"VARVE_SHARE_KEY": token}, check=False)
    assert done.returncode == 1
    return done.stderr


def read_to_end(connection):
    received = b""
    with suppress(ConnectionResetError):
        while part := connection.recv(65536):
            received += part
    return received


class Relay(threading.Thread):
    """Stands between a mount and its node. On one machine their frames are not encrypted."""

    def __init__(self, node):
        super().__init__(daemon=True)
        self.node = (node.listen, node.mount_port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.pairs = {}
        self.to_node = []
        # The request that holds these bytes is passed on, and its connection is cut before the reply.
        self.marker = None
        self.cuts = 0
        self.is_stopping = False
        self.start()

    def run(self):
        doomed = None
        while not self.is_stopping:
            for end in select.select([self.listener, *self.pairs], [], [], 0.05)[0]:
                if end is self.listener:
                    near, far = end.accept()[0], socket.create_connection(self.node, PATIENCE_SECONDS)
                    self.pairs |= {near: far, far: near}
                    self.to_node.append(far)
                elif end in self.pairs:
                    data = b""
                    with suppress(OSError):
                        data = end.recv(MIB)
                    if self.marker and self.marker in data:
                        doomed, self.marker = self.pairs[end], None
                    if not data or (end is doomed and len(data) > HEADER.size):
                        self.cuts += end is doomed
                        self.part(end)
                    else:
                        with suppress(OSError):
                            self.pairs[end].sendall(data)

    def part(self, end):
        """Closes only the mount's side, so that the node's can be taken over."""
        other = self.pairs.pop(end)
        del self.pairs[other]
        (other if end in self.to_node else end).close()

    def __enter__(self):
        return self

    def stop(self):
        self.is_stopping = True
        self.join()

    def __exit__(self, *_):
        self.stop()
        for end in [self.listener, *self.pairs, *self.to_node]:
            end.close()


def number(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)


def take_number(data):
    value = 0
    for shift in itertools.count(0, 7):
        byte = data.pop(0)
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value


class Session:
    """Sends what no mount would, on a connection that has proved a key."""

    def __init__(self, connection):
        self.connection = connection
        self.reader = connection.makefile("rb")

    def ask(self, body, data=b""):
        """The fault's number, or else the bytes of the answer."""
        call = 1 << 60
        self.connection.sendall(HEADER.pack(call, len(body), len(data), 64 * KIB, 0) + body + data)
        while True:
            answered, body_bytes, data_bytes, *_ = HEADER.unpack(self.reader.read(HEADER.size))
            reply = bytearray(self.reader.read(body_bytes + data_bytes))
            if answered == call:
                take_number(reply)
                return reply[1] if reply[0] else reply[2:]

    def look_up(self, share):
        return self.ask(b"\0" + number(len(share)) + share)

    def top_of(self, share):
        return number(take_number(self.look_up(share)[1 + len(share) :])) + b"\0\1"


def take_over(undo, node, share, path, *flags):
    """The first connection of a mount that has been killed."""
    relay = undo.enter_context(Relay(node))
    token = make_key(node, share, path.name, "--address", relay.address, *flags)
    with Mount(None, share, path, token=token) as mount:
        os.listdir(mount.path)
        mount.kill()
    relay.stop()
    return Session(relay.to_node[0])


def test_a_key_opens_its_share_and_those_joined_beneath_until_it_is_revoked(node, tmp_path):
    for share in ("top", "child", "grandchild"):
        node.run("share", "create", share)
    node.run("share", "join", "child", "top:/c")
    node.run("share", "join", "grandchild", "child:/g")
    key_file, token = tmp_path / "key", make_key(node, "top", "laptop")
    key_file.write_text(token + "\n")
    key_file.chmod(0o600)
    with Mount(node, "top", tmp_path / "m", "--key-file", key_file, "--no-cache") as mount:
        (mount / "c/g/file").write_text("deep")
        with Mount(None, "top", tmp_path / "r", token=make_key(node, "top", "r", "--read-only")) as reader:
            assert (reader / "c/g/file").read_text() == "deep"
            assert error_of((reader / "c/g/file").unlink) == errno.EROFS

        with open(mount / "c/g/file", "rb", buffering=0) as kept:
            node.run("share", "unjoin", "top:/c")
            wait_for(lambda: error_of(os.pread, kept.fileno(), 4, 0) == errno.EACCES, "the child to be lost")
            with suppress(OSError):
                kept.close()
        assert os.listdir(mount / "c") == []

        node.run("share", "key", "revoke", "top", "laptop")
        wait_for(lambda: error_of(os.listdir, mount.path) == errno.EACCES, "the key to be refused")
        assert error_of(os.mkdir, mount / "late") == errno.EACCES
        mount.kill()

    revoked = refusal("top", token, tmp_path / "m")
    assert "is refused" in revoked
    make_key(node, "top", "laptop")
    assert refusal("top", token, tmp_path / "m") == revoked
    node.run("share", "delete", "top", "--force")
    assert refusal("top", token, tmp_path / "m") == revoked
    node.stop()
    assert "no node serves" in refusal("top", token, tmp_path / "m")


def test_the_port_believes_only_the_key(node, tmp_path):
    for share in ("ours", "theirs"):
        node.run("share", "create", share)
    for sent, answer in [
        (b"GET / HTTP/1.1\r\n\r\n", b""),
        (PREAMBLE.replace(b"t\x01", b"t\x02"), b"varvemount\x01"),
        (PREAMBLE + noise("hello", 999), b"varvemount\x01"),
    ]:
        with socket.create_connection((node.listen, node.mount_port), PATIENCE_SECONDS) as stranger:
            stranger.sendall(sent)
            assert read_to_end(stranger)[:11] == answer

    with ExitStack() as undo:
        theirs = take_over(undo, node, "theirs", tmp_path / "theirs")
        ours = take_over(undo, node, "ours", tmp_path / "ours", "--read-only")
        ask, own, foreign = ours.ask, ours.top_of(b"ours"), theirs.top_of(b"theirs")
        assert ours.look_up(b"theirs") == ours.look_up(b"absent") == NO_ENTRY
        assert b"ours" in ask(b"\1") and b"theirs" not in ask(b"\1")
        assert isinstance(ask(b"\4" + CALLER + own + b"\0"), bytearray)
        for name, request in {
            "survey": b"\2" + foreign[:-2] + b"\0",
            "whereabouts": b"\3" + foreign + b"\0",
            "stat": b"\4" + CALLER + foreign + b"\0",
            "copy from": b"\4" + CALLER + own + bytes([23, 0]) + foreign + b"\0\1",
            "read": b"\5" + CALLER + foreign + b"\0\1",
            "write": b"\6" + CALLER + foreign + b"\0",
        }.items():
            assert ask(request) == REFUSED, name
        assert ask(b"\6" + CALLER + own + b"\0", b"data") == READ_ONLY
        assert ask(b"\4" + CALLER + own + bytes([10, 1])) == INVALID

        with Mount(node, "ours", tmp_path / "writer") as writer, open(writer / "locked", "wb") as held:
            assert try_lock(held)
            file = own[:-1] + number(os.fstat(held.fileno()).st_ino)
            in_the_way = ask(b"\4" + CALLER + file + bytes([9, 1, 1, 4, 0, 99, 0, 0]))
            assert in_the_way[1:7] == bytes([1, 0, 0, 4, 5, 14]), "it shows the range, but not the holder"
            (writer / "locked").unlink()

        greedy = b"\5" + CALLER + own + b"\0" + number(MIB)
        malformed = [
            HEADER.pack(1, MIB + 1, 0, 0, 0),
            HEADER.pack(1, 0, 0xFFFFFFFF, 0, 0),
            HEADER.pack(1, 3, 0, 0, 0) + b"\x7f\1\2",
            HEADER.pack(1, len(greedy), 0, 0, 0) + greedy,
        ]
        more = [take_over(undo, node, "ours", tmp_path / name) for name in ("third", "fourth")]
        for session, frame in zip([ours, theirs, *more], malformed, strict=True):
            session.connection.sendall(frame)
            session.connection.settimeout(PATIENCE_SECONDS / 2)
            assert len(read_to_end(session.connection)) % HEADER.size == 0

    with Relay(node) as relay:
        token = make_key(node, "ours", "relayed", "--address", relay.address)
        with Mount(None, "ours", tmp_path / "m", token=token) as mount:
            # Repeated without its first sending being known, it would find the name taken.
            relay.marker = b"whose-reply-is-lost"
            (mount / "link").symlink_to("whose-reply-is-lost")
            assert relay.cuts == 1
            assert os.listdir(mount.path) == ["link"]


class Worker(threading.Thread):
    """Overwrites parts of a file, renames it, and checks every step. Any error fails the test."""

    SIZE = 4 * MIB

    def __init__(self, directory):
        super().__init__(daemon=True)
        self.directory, self.model = directory, bytearray(self.SIZE)
        self.rounds, self.failure, self.is_stopping = 0, None, False
        directory.mkdir()
        (directory / "0").write_bytes(self.model)
        self.start()

    def run(self):
        dice = random.Random(self.directory.name)
        try:
            while not self.is_stopping:
                self.step(dice)
                self.rounds += 1
        except (OSError, AssertionError) as failure:
            self.failure = failure

    def step(self, dice):
        path, following = self.directory / str(self.rounds), self.directory / str(self.rounds + 1)
        length, unit = dice.choice([(100, 1), (70_000, 1), (600_000, 1), (MIB, MIB)])
        offset, data = dice.randrange(0, self.SIZE - length, unit), dice.randbytes(length)
        with open(path, "r+b", buffering=0) as file:
            assert os.pwrite(file.fileno(), data, offset) == length
            os.fsync(file.fileno())
            self.model[offset : offset + length] = data
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            offset = dice.randrange(self.SIZE - length)
            assert os.pread(file.fileno(), length, offset) == self.model[offset : offset + length]
        path.rename(following)
        assert os.listdir(self.directory) == [following.name]

    def carries_on(self):
        goal = self.rounds + 4
        wait_for(lambda: self.failure or self.rounds >= goal, "the mount to carry on")
        if self.failure:
            raise self.failure

    def finish(self, seen_at):
        self.carries_on()
        self.is_stopping = True
        self.join()
        assert not self.failure
        assert (seen_at / self.directory.name / str(self.rounds)).read_bytes() == self.model


def try_lock(file):
    return error_of(fcntl.lockf, file, fcntl.LOCK_EX | fcntl.LOCK_NB, 10, 5) is None


def owner_of(cluster, share):
    running = next(node for node in cluster.nodes if node.running())
    name = running.json("share", "show", share)["node"]
    return next(node for node in cluster.nodes if node.name == name)


def mount_through(node, path):
    """Its key names only that node, and it has no node's directory."""
    token = make_key(node, "s", path.name, "--address", f"{node.listen}:{node.mount_port}")
    return Mount(None, "s", path, token=token)


def check_stream(node, writer, reader, size):
    def counters():
        return node.status()["counters"]

    before, contents = counters(), noise(size, size)

    def relayed_once(counter):
        wait_for(lambda: counters()[counter] - before[counter] >= size, "the stream to be counted")
        return counters()["owner_relayed_bytes"] - before["owner_relayed_bytes"]

    with open(writer / f"large{size}", "wb", buffering=0) as file:
        for offset in range(0, size, MIB):
            file.write(contents[offset : offset + MIB])
    written = relayed_once("client_written_bytes")
    assert (reader / f"large{size}").read_bytes() == contents
    read = relayed_once("client_read_bytes") - written
    print(f"of {size} bytes, {written} were written and {read} read through the owner")
    assert max(written, read) < size / 100


def test_mounts_stream_past_the_owner_and_outlast_its_moves_and_deaths(make_cluster, tmp_path):
    cluster = make_cluster()
    first = cluster.nodes[0]
    first.run("pool", "create", "two", "--protect", "copies:2")
    first.run("share", "create", "s", "--pool", "two")
    owner = owner_of(cluster, "s")
    with (
        mount_through(owner, tmp_path / "a") as a,
        mount_through(cluster.others(owner)[0], tmp_path / "b") as b,
    ):
        check_stream(first, a, b, 48 * MIB - 1000)

        with open(a / "locked", "wb") as held, open(b / "locked", "r+b") as wanted:
            assert try_lock(held) and not try_lock(wanted)
            worker = Worker(a / "work")
            worker.carries_on()

            # Large writes go through the two other nodes, so each death is also a gateway's.
            heir = cluster.others(owner)[0]
            first.run("share", "move", "s", "--node", heir.name)
            worker.carries_on()
            owner.kill()
            worker.carries_on()
            owner.start()
            cluster.wait_healthy()
            heir.kill()
            worker.finish(b)

            assert not try_lock(wanted)
            fcntl.lockf(held, fcntl.LOCK_UN)
            assert try_lock(wanted)


@pytest.mark.soak
def test_mounts_outlast_nodes_that_stop_and_wake(make_cluster, tmp_path):
    cluster = make_cluster(drive_size="4G")
    first = cluster.nodes[0]
    first.run("pool", "create", "two", "--protect", "copies:2")
    first.run("share", "create", "s")
    with mount_through(first, tmp_path / "a") as a, mount_through(first, tmp_path / "b") as b:
        workers = [Worker(a / "one"), Worker(a / "two"), Worker(b / "three")]
        first.run("share", "move", "s", "--pool", "two")
        for node in cluster.nodes:
            with stopped(node.process.pid):
                for worker in workers:
                    worker.carries_on()
            cluster.wait_healthy()
        for worker, other in zip(workers, [b, b, a], strict=True):
            worker.finish(other)
        check_stream(first, a, b, 250 * MIB)
