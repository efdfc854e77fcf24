"""A raw client of ONC RPC, NFS 3 and the mount protocol, which sends whatever it is told to."""

import enum
import random
import socket
import struct
from collections import namedtuple

from harness import PATIENCE_SECONDS

NFS, MOUNT = 100003, 100005
LAST_FRAGMENT = 1 << 31
NOBODY = 65534

Procedure = enum.IntEnum(
    "Procedure",
    "NULL GETATTR SETATTR LOOKUP ACCESS READLINK READ WRITE CREATE MKDIR SYMLINK MKNOD REMOVE RMDIR RENAME "
    "LINK READDIR READDIRPLUS FSSTAT FSINFO PATHCONF COMMIT",
    start=0,
)
Kind = enum.IntEnum("Kind", "FILE DIRECTORY BLOCK CHARACTER SYMLINK SOCKET FIFO")
STATUSES = {
    1: "PERM", 2: "NOENT", 5: "IO", 13: "ACCES", 17: "EXIST", 18: "XDEV", 20: "NOTDIR", 21: "ISDIR",
    22: "INVAL", 27: "FBIG", 28: "NOSPC", 30: "ROFS", 31: "MLINK", 63: "NAMETOOLONG", 66: "NOTEMPTY",
    69: "DQUOT", 70: "STALE", 10001: "BADHANDLE", 10002: "NOT_SYNC", 10005: "TOOSMALL",
    10006: "SERVERFAULT", 10007: "BADTYPE", 10008: "JUKEBOX",
}  # fmt: skip

Attr = namedtuple("Attr", "kind mode links uid gid size used major minor fsid inode atime mtime ctime")
Entry = namedtuple("Entry", "inode name cookie attr handle")


def u32(*values):
    return struct.pack(f">{len(values)}I", *values)


def u64(*values):
    return struct.pack(f">{len(values)}Q", *values)


def opaque(data):
    data = data.encode() if isinstance(data, str) else data
    return u32(len(data)) + data + bytes(-len(data) % 4)


def auth_sys(uid=0, gid=0, groups=(), machine="test", stamp=0):
    return u32(1) + opaque(u32(stamp) + opaque(machine) + u32(uid, gid, len(groups), *groups))


AUTH_NONE = u32(0, 0)


def sattr(mode=None, uid=None, gid=None, size=None, atime=None, mtime=None):
    """A time is "now", or seconds and nanoseconds."""
    fields = [u32(0) if value is None else u32(1, value) for value in (mode, uid, gid)]
    fields.append(u32(0) if size is None else u32(1) + u64(size))
    fields += [u32(0) if not time else u32(1) if time == "now" else u32(2, *time) for time in (atime, mtime)]
    return b"".join(fields)


class Reader:
    def __init__(self, data):
        self.data, self.at = data, 0

    def fixed(self, length):
        start, self.at = self.at, self.at + length + -length % 4
        assert self.at <= len(self.data), "the reply is too short"
        return self.data[start : start + length]

    def u32(self):
        return int.from_bytes(self.fixed(4))

    def u64(self):
        return int.from_bytes(self.fixed(8))

    def bool(self):
        return (False, True)[self.u32()]

    def opaque(self):
        return self.fixed(self.u32())

    def words(self):
        """All that is left."""
        return [self.u32() for _ in range((len(self.data) - self.at) // 4)]

    def chain(self, read):
        items = []
        while self.bool():
            items.append(read())
        return items

    def time(self):
        return self.u32(), self.u32()

    def attr(self):
        return Attr(*struct.unpack(">5I2Q2I2Q", self.fixed(60)), self.time(), self.time(), self.time())

    def post_op(self):
        return self.attr() if self.bool() else None

    def wcc(self):
        """The size, mtime and ctime before, and the attributes after."""
        return (self.u64(), self.time(), self.time()) if self.bool() else None, self.post_op()

    def end(self, result=None):
        assert self.at == len(self.data), "the reply is too long"
        return result


class Rpc:
    """One connection. Set `xid` back to send a call again."""

    def __init__(self, port, host="127.0.0.1", source=None, auth=None):
        self.address, self.source = (host, port), source
        self.auth = auth or auth_sys()
        self.xid = random.SystemRandom().getrandbits(31)
        self.connect()

    def connect(self):
        self.socket = socket.create_connection(
            self.address, PATIENCE_SECONDS, self.source and (self.source, 0)
        )
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.stream = self.socket.makefile("rb")

    def close(self):
        self.stream.close()
        self.socket.close()

    def reconnect(self):
        self.close()
        self.connect()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def record(self, program, version, procedure, args=b""):
        """A call with the next xid."""
        self.xid += 1
        return u32(self.xid, 0, 2, program, version, procedure) + self.auth + AUTH_NONE + args

    def send(self, *records):
        self.socket.sendall(b"".join(u32(LAST_FRAGMENT | len(record)) + record for record in records))

    def receive(self):
        """The xid of the next reply, and a reader at whether it was accepted."""
        mark = self.stream.read(4)
        if not mark:
            raise ConnectionResetError("the server has closed the connection")
        reply = Reader(self.stream.read(int.from_bytes(mark) ^ LAST_FRAGMENT))
        xid = reply.u32()
        assert reply.u32() == 1
        return xid, reply

    def results(self):
        """The xid of the next reply, which must be a success, and a reader at its results."""
        xid, reply = self.receive()
        assert reply.fixed(16) == bytes(16), f"the call was refused: {Reader(reply.data).words()}"
        return xid, reply

    def call(self, program, version, procedure, args=b""):
        self.send(self.record(program, version, procedure, args))
        xid, results = self.results()
        assert xid == self.xid
        return results


class NfsError(Exception):
    """Its text is the status's name."""


# What follows the status of a failure: "a" for attributes, "w" for both sides of a change.
FAILURES = dict(enumerate(["", "", "w", *"aaaa", *"wwwwwww", "ww", "aw", *"aaaaa", "w"]))


class Nfs3(Rpc):
    """Each method checks that the reply has the form that RFC 1813 gives, and raises `NfsError`."""

    def ask(self, procedure, handle, args=b""):
        reply = self.call(NFS, 3, procedure, opaque(handle) + args)
        if status := reply.u32():
            for part in FAILURES[procedure]:
                (reply.post_op if part == "a" else reply.wcc)()
            raise NfsError(reply.end(STATUSES[status]))
        return reply

    def ask_all(self, procedure, handle, all_args):
        """Sends the calls together. All must succeed."""
        self.send(*(self.record(NFS, 3, procedure, opaque(handle) + args) for args in all_args))
        replies = dict(self.results() for _ in all_args)
        assert [reply.u32() for reply in replies.values()] == [0] * len(all_args)
        return [replies[xid] for xid in sorted(replies)]

    def mount(self, path):
        reply = self.call(MOUNT, 3, 1, opaque(path))
        if status := reply.u32():
            raise NfsError(reply.end(STATUSES[status]))
        handle = reply.opaque()
        assert reply.words() == [2, 1, 0]
        return handle

    def mounts(self):
        reply = self.call(MOUNT, 3, 2)
        return reply.end(reply.chain(lambda: (reply.opaque().decode(), reply.opaque().decode())))

    def exports(self):
        reply = self.call(MOUNT, 3, 5)
        return reply.end(dict(reply.chain(lambda: (reply.opaque().decode(), reply.chain(reply.opaque)))))

    def getattr(self, handle):
        reply = self.ask(Procedure.GETATTR, handle)
        return reply.end(reply.attr())

    def setattr(self, handle, guard=None, **fields):
        reply = self.ask(Procedure.SETATTR, handle, sattr(**fields) + (u32(1, *guard) if guard else u32(0)))
        return reply.end(reply.wcc())

    def lookup(self, handle, *names):
        for name in names:
            reply = self.ask(Procedure.LOOKUP, handle, opaque(name))
            handle = reply.opaque()
            assert reply.post_op() and reply.end(reply.post_op())
        return handle

    def access(self, handle, wanted=0x3F):
        reply = self.ask(Procedure.ACCESS, handle, u32(wanted))
        reply.post_op()
        return reply.end(reply.u32())

    def readlink(self, handle):
        reply = self.ask(Procedure.READLINK, handle)
        reply.post_op()
        return reply.end(reply.opaque())

    def read(self, handle, offset=0, count=1 << 20):
        """The data, and whether it reaches the end."""
        reply = self.ask(Procedure.READ, handle, u64(offset) + u32(count))
        _, count, is_end, data = reply.post_op(), reply.u32(), reply.bool(), reply.opaque()
        assert count == len(data)
        return reply.end((data, is_end))

    def write(self, handle, offset, data):
        """Asks for an unstable write. Returns both sides of the change, the count and the verifier."""
        reply = self.ask(Procedure.WRITE, handle, u64(offset) + u32(len(data), 0) + opaque(data))
        change, count, stability, verifier = reply.wcc(), reply.u32(), reply.u32(), reply.fixed(8)
        assert stability == 2
        return reply.end((change, count, verifier))

    def commit(self, handle):
        reply = self.ask(Procedure.COMMIT, handle, u64(0) + u32(0))
        reply.wcc()
        return reply.end(reply.fixed(8))

    def _make(self, procedure, directory, name, args):
        reply = self.ask(procedure, directory, opaque(name) + args)
        assert reply.bool()
        handle = reply.opaque()
        assert reply.post_op() and reply.wcc()[1]
        return reply.end(handle)

    def create(self, directory, name, guarded=True, verifier=None, **fields):
        how = u32(2) + u64(verifier) if verifier is not None else u32(guarded) + sattr(**fields)
        return self._make(Procedure.CREATE, directory, name, how)

    def mkdir(self, directory, name, mode=0o755):
        return self._make(Procedure.MKDIR, directory, name, sattr(mode))

    def symlink(self, directory, name, target):
        return self._make(Procedure.SYMLINK, directory, name, sattr(0o777) + opaque(target))

    def mknod(self, directory, name, kind, *device):
        return self._make(Procedure.MKNOD, directory, name, u32(kind) + sattr(0o644) + u32(*device))

    def remove(self, directory, name, procedure=Procedure.REMOVE):
        reply = self.ask(procedure, directory, opaque(name))
        return reply.end(reply.wcc())

    def rmdir(self, directory, name):
        return self.remove(directory, name, Procedure.RMDIR)

    def rename(self, directory, name, to, to_name):
        reply = self.ask(Procedure.RENAME, directory, opaque(name) + opaque(to) + opaque(to_name))
        return reply.end((reply.wcc(), reply.wcc()))

    def link(self, handle, directory, name):
        reply = self.ask(Procedure.LINK, handle, opaque(directory) + opaque(name))
        return reply.end((reply.post_op(), reply.wcc()))

    def page(self, directory, cookie=0, count=8192, plus=False):
        """Some entries, and whether they are the last."""

        def entry():
            inode, name, cookie = reply.u64(), reply.opaque(), reply.u64()
            attr = reply.post_op() if plus else None
            return Entry(inode, name, cookie, attr, reply.opaque() if plus and reply.bool() else None)

        procedure = Procedure.READDIRPLUS if plus else Procedure.READDIR
        reply = self.ask(procedure, directory, u64(cookie, 0) + u32(count) * (1 + plus))
        assert len(reply.data) - reply.at <= count
        assert reply.post_op() and reply.u64() == 0
        return reply.end((reply.chain(entry), reply.bool()))

    def pages(self, directory, **options):
        cookie, is_end = 0, False
        while not is_end:
            entries, is_end = self.page(directory, cookie, **options)
            if entries:
                cookie = entries[-1].cookie
                yield entries

    def entries(self, directory, **options):
        return [entry for page in self.pages(directory, **options) for entry in page]

    def names(self, directory):
        return sorted(entry.name for entry in self.entries(directory)[2:])

    def fsstat(self, handle):
        """All, free and available bytes, and the same for files."""
        reply = self.ask(Procedure.FSSTAT, handle)
        reply.post_op()
        numbers = [reply.u64() for _ in range(6)]
        assert reply.words() == [0]
        return numbers
