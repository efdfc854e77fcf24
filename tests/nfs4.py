"""A raw client of NFS 4.1. An operation is its bytes, and a function that reads its result."""

import enum
import random
from collections import namedtuple

from nfs import NFS, STATUSES, NfsError, Reader, Rpc, opaque, u32, u64

Code = enum.IntEnum(
    "Code",
    "ACCESS CLOSE COMMIT CREATE DELEGPURGE DELEGRETURN GETATTR GETFH LINK LOCK LOCKT LOCKU LOOKUP LOOKUPP "
    "NVERIFY OPEN OPENATTR OPEN_CONFIRM OPEN_DOWNGRADE PUTFH PUTPUBFH PUTROOTFH READ READDIR READLINK REMOVE "
    "RENAME RENEW RESTOREFH SAVEFH SECINFO SETATTR SETCLIENTID SETCLIENTID_CONFIRM VERIFY WRITE "
    "RELEASE_LOCKOWNER BACKCHANNEL_CTL BIND_CONN_TO_SESSION EXCHANGE_ID CREATE_SESSION DESTROY_SESSION "
    "FREE_STATEID GET_DIR_DELEGATION GETDEVICEINFO GETDEVICELIST LAYOUTCOMMIT LAYOUTGET LAYOUTRETURN "
    "SECINFO_NO_NAME SEQUENCE SET_SSV TEST_STATEID WANT_DELEGATION DESTROY_CLIENTID RECLAIM_COMPLETE "
    "ALLOCATE COPY COPY_NOTIFY DEALLOCATE IO_ADVISE LAYOUTERROR LAYOUTSTATS OFFLOAD_CANCEL OFFLOAD_STATUS "
    "READ_PLUS SEEK WRITE_SAME CLONE GETXATTR SETXATTR LISTXATTRS REMOVEXATTR",
    start=3,
)
NAMES = STATUSES | {
    0: "OK", 10003: "BAD_COOKIE", 10004: "NOTSUPP", 10008: "DELAY", 10009: "SAME", 10010: "DENIED",
    10011: "EXPIRED", 10012: "LOCKED", 10013: "GRACE", 10015: "SHARE_DENIED", 10017: "CLID_INUSE",
    10020: "NOFILEHANDLE", 10021: "MINOR_VERS_MISMATCH", 10022: "STALE_CLIENTID", 10024: "OLD_STATEID",
    10025: "BAD_STATEID", 10027: "NOT_SAME", 10029: "SYMLINK", 10032: "ATTRNOTSUPP", 10033: "NO_GRACE",
    10034: "RECLAIM_BAD", 10036: "BADXDR", 10037: "LOCKS_HELD", 10038: "OPENMODE", 10039: "BADOWNER",
    10040: "BADCHAR", 10041: "BADNAME", 10044: "OP_ILLEGAL", 10052: "BADSESSION", 10053: "BADSLOT",
    10063: "SEQ_MISORDERED", 10067: "REP_TOO_BIG_TO_CACHE", 10068: "RETRY_UNCACHED_REP",
    10070: "TOO_MANY_OPS", 10071: "OP_NOT_IN_SESSION", 10074: "CLIENTID_BUSY", 10076: "SEQ_FALSE_RETRY",
    6: "NXIO", 10095: "NOXATTR", 10096: "XATTR2BIG",
}  # fmt: skip

READ, WRITE, BOTH = 1, 2, 3
TO_THE_END = 2**64 - 1
ANONYMOUS, CURRENT = bytes(16), u32(1, 0, 0, 0)

Op = namedtuple("Op", "data read")
Opened = namedtuple("Opened", "handle stateid")


def pair(first, second):
    return lambda reply: (first(reply), second(reply))


def read_stateid(reply):
    return reply.fixed(16)


def read_change(reply):
    return reply.bool(), reply.u64(), reply.u64()


def read_mask(reply):
    return sum(reply.u32() << 32 * index for index in range(reply.u32()))


def write_id(value):
    return opaque(str(value))


# Each attribute's number, and how it is read and written.
ATTRIBUTES = {
    "type": (1, Reader.u32, u32),
    "change": (3, Reader.u64, u64),
    "size": (4, Reader.u64, u64),
    "fsid": (8, pair(Reader.u64, Reader.u64), None),
    "acl": (12, None, u32),
    "handle": (19, Reader.opaque, None),
    "fileid": (20, Reader.u64, None),
    "mode": (33, Reader.u32, u32),
    "links": (35, Reader.u32, None),
    "owner": (36, Reader.opaque, write_id),
    "group": (37, Reader.opaque, write_id),
    "space_free": (43, Reader.u64, None),
    "mtime": (53, pair(Reader.u64, Reader.u32), None),
    "set_mtime": (54, None, lambda time: u32(1) + u64(time[0]) + u32(time[1])),
}


def mask(names):
    bits = sum(1 << ATTRIBUTES[name][0] for name in names)
    return u32(2, bits & 0xFFFFFFFF, bits >> 32)


def fattr(**values):
    written = (write(values[name]) for name, (_, _, write) in ATTRIBUTES.items() if name in values)
    return mask(values) + opaque(b"".join(written))


def read_attrs(reply):
    bits, values = read_mask(reply), Reader(reply.opaque())
    return values.end({name: read(values) for name, (bit, read, _) in ATTRIBUTES.items() if bits >> bit & 1})


def op(code, args=b"", read=lambda _: None):
    return Op(u32(code) + args, read)


PUT_ROOT, SAVE, PARENT = op(Code.PUTROOTFH), op(Code.SAVEFH), op(Code.LOOKUPP)
GET_HANDLE = op(Code.GETFH, read=Reader.opaque)
RECLAIM_COMPLETE = op(Code.RECLAIM_COMPLETE, u32(0))


def put(handle):
    return op(Code.PUTFH, opaque(handle))


def lookup(name):
    return op(Code.LOOKUP, opaque(name))


def get_attrs(*names):
    return op(Code.GETATTR, mask(names), read_attrs)


def set_attrs(stateid=ANONYMOUS, **values):
    return op(Code.SETATTR, stateid + fattr(**values), read_mask)


def mkdir(name, mode=0o777):
    return op(Code.CREATE, u32(2) + opaque(name) + fattr(mode=mode), pair(read_change, read_mask))


def symlink(name, target):
    return op(Code.CREATE, u32(5) + opaque(target) + opaque(name) + fattr(), pair(read_change, read_mask))


def remove(name):
    return op(Code.REMOVE, opaque(name), read_change)


def rename(name, to_name):
    return op(Code.RENAME, opaque(name) + opaque(to_name), pair(read_change, read_change))


def read_directory(cookie, most_bytes, *names):
    def result(reply):
        reply.fixed(8)
        return reply.chain(lambda: (reply.u64(), reply.opaque().decode(), read_attrs(reply))), reply.bool()

    return op(Code.READDIR, u64(cookie, 0) + u32(0, most_bytes) + mask(names), result)


def unchecked(**values):
    return u32(0) + fattr(**values)


def guarded(**values):
    return u32(1) + fattr(**values)


def exclusive(verifier, **values):
    return (u32(3) + u64(verifier) + fattr(**values)) if values else u32(2) + u64(verifier)


def open_file(name=None, create=None, access=BOTH, deny=0, owner="owner", reclaim=False):
    """Without a name it opens the current file."""

    def result(reply):
        stateid, *_ = read_stateid(reply), read_change(reply), reply.u32(), read_mask(reply)
        assert reply.u32() == 0, "a delegation"
        return stateid

    claim = u32(1, 0) if reclaim else u32(0) + opaque(name) if name else u32(4)
    how = u32(1) + create if create else u32(0)
    return op(Code.OPEN, u32(0, access, deny) + u64(0) + opaque(owner) + how + claim, result)


def close(stateid):
    return op(Code.CLOSE, u32(0) + stateid, read_stateid)


def downgrade(stateid, access, deny=0):
    return op(Code.OPEN_DOWNGRADE, stateid + u32(0, access, deny), read_stateid)


def read(stateid, offset=0, count=1 << 20):
    return op(Code.READ, stateid + u64(offset) + u32(count), pair(Reader.bool, Reader.opaque))


def write(stateid, offset, data):
    """It asks for an unstable write, and gives the count and how stable it was."""
    args = stateid + u64(offset) + u32(0) + opaque(data)
    return op(Code.WRITE, args, lambda reply: (reply.u32(), reply.u32(), reply.u64())[:2])


def lock(open_stateid, offset, length, mode=WRITE, owner="locker", reclaim=False):
    locker = u32(1, 0) + open_stateid + u32(0) + u64(0) + opaque(owner)
    return op(Code.LOCK, u32(mode, reclaim) + u64(offset, length) + locker, read_stateid)


def probe_lock(offset, length, mode=WRITE):
    return op(Code.LOCKT, u32(mode) + u64(offset, length, 0) + opaque("prober"))


def unlock(stateid, offset, length):
    return op(Code.LOCKU, u32(WRITE, 0) + stateid + u64(offset, length), read_stateid)


def free(stateid):
    return op(Code.FREE_STATEID, stateid)


def check_stateids(*stateids):
    args = u32(len(stateids)) + b"".join(stateids)
    return op(Code.TEST_STATEID, args, lambda reply: [NAMES[reply.u32()] for _ in range(reply.u32())])


def seek(stateid, offset, hole):
    return op(Code.SEEK, stateid + u64(offset) + u32(hole), pair(Reader.bool, Reader.u64))


def copy(source, target, source_offset, offset, length):
    """From the saved file to the current one. It gives the count."""
    args = source + target + u64(source_offset, offset, length) + u32(1, 1, 0)
    return op(Code.COPY, args, lambda reply: (reply.u32(), reply.u64(), reply.fixed(20))[1])


def get_xattr(name):
    return op(Code.GETXATTR, opaque(name), Reader.opaque)


def set_xattr(name, value, mode=0):
    return op(Code.SETXATTR, u32(mode) + opaque(name) + opaque(value), read_change)


def list_xattrs(cookie, most_bytes):
    def result(reply):
        return reply.u64(), [reply.opaque() for _ in range(reply.u32())], reply.bool()

    return op(Code.LISTXATTRS, u64(cookie) + u32(most_bytes), result)


class Denied(NfsError):
    """`lock` is the offset, length and mode of what is in the way."""

    def __init__(self, lock):
        super().__init__("DENIED")
        self.lock = lock


class Nfs4(Rpc):
    """It uses one slot. `name` and `verifier` say which client it is, and in which of its lives."""

    def __init__(self, port, name=None, verifier=1, minor_version=1, **options):
        super().__init__(port, **options)
        self.minor_version = minor_version
        self.name, self.verifier = name or f"client {random.SystemRandom().random()}", verifier

    def compound(self, *ops):
        """All results, or else it raises `NfsError`."""
        args = opaque("tag") + u32(self.minor_version, len(ops)) + b"".join(each.data for each in ops)
        reply = self.call(NFS, 4, 1, args)
        status, tag, count, results = NAMES[reply.u32()], reply.opaque(), reply.u32(), []
        assert tag == b"tag"
        for each in ops[:count]:
            code, outcome = reply.u32(), NAMES[reply.u32()]
            assert u32(code) == each.data[:4] or outcome == "OP_ILLEGAL"
            if outcome == "DENIED":
                raise Denied(
                    reply.end((reply.u64(), reply.u64(), reply.u32(), reply.u64(), reply.opaque())[:3])
                )
            if outcome == "OK" or code == Code.SETATTR:
                results.append(each.read(reply))
        if reply.end(status) != "OK":
            raise NfsError(status)
        assert count == len(ops)
        return results

    def exchange_id(self):
        def result(reply):
            self.client_id, self.creations = reply.u64(), reply.u32()
            reply.fixed(16)
            self.server_owner, self.server_scope, _ = reply.opaque(), reply.opaque(), reply.u32()

        self.compound(op(Code.EXCHANGE_ID, u64(self.verifier) + opaque(self.name) + u32(0, 0, 0), result))

    def create_session(self):
        """Returns the limits that it is given."""
        channel = u32(0, *[2 << 20] * 3, 1000, 1000, 0)
        args = u64(self.client_id) + u32(self.creations, 0) + 2 * channel + u32(0, 0)
        [(self.session, words)] = self.compound(
            op(Code.CREATE_SESSION, args, pair(read_stateid, Reader.words))
        )
        self.creations, self.number = self.creations + 1, 0
        return dict(zip(("request", "reply", "cached", "operations", "slots"), words[3:8], strict=True))

    def begin(self, reclaims=False):
        self.exchange_id()
        self.create_session()
        if not reclaims:
            self.run(RECLAIM_COMPLETE)
        return self

    def end(self):
        self.compound(op(Code.DESTROY_SESSION, self.session))
        self.compound(op(Code.DESTROY_CLIENTID, u64(self.client_id)))

    def run_all(self, *ops, step=1, slot=0, cache=False):
        """With a `step` of zero it is a retry."""

        def result(reply):
            assert (reply.fixed(16), reply.u32(), reply.u32()) == (self.session, number, slot)
            self.number, self.flags = number, int.from_bytes(reply.fixed(12)[8:])

        number = self.number + step
        return self.compound(op(Code.SEQUENCE, self.session + u32(number, slot, slot, cache), result), *ops)[
            1:
        ]

    def run(self, *ops, **options):
        """The last result."""
        return self.run_all(*ops, **options)[-1]

    def on(self, handle, *ops, **options):
        return self.run(put(handle), *ops, **options)

    def find(self, *names):
        return self.run(PUT_ROOT, *map(lookup, names), GET_HANDLE)

    def open(self, directory, name, create=None, **options):
        _, stateid, handle = self.run_all(put(directory), open_file(name, create, **options), GET_HANDLE)
        return Opened(handle, stateid)

    def list(self, directory, *names, most_bytes=4096):
        found, cookie, is_end = [], 0, False
        while not is_end:
            entries, is_end = self.on(directory, read_directory(cookie, most_bytes, *names))
            found += [entry[1:] for entry in entries]
            cookie = entries[-1][0] if entries else cookie
        assert len(dict(found)) == len(found)
        return dict(found)
