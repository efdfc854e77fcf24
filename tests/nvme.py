"""A small NVMe/TCP host. The kernel's is tried in test_san_guest.py."""

import hashlib
import itertools
import struct

from iscsi import Refused, Stream, crc32c

DISCOVERY = "nqn.2014-08.org.nvmexpress.discovery"
CONFLICT = 0x83


class Queue(Stream):
    def __init__(self, node, digests=False, source=None, host=None):
        super().__init__(host or node.listen, node.nvme_port, source)
        self.digests, self.ids, self.events = digests, itertools.count(1), []
        self.socket.sendall(struct.pack("<BBBBI3xB116x", 0, 0, 128, 0, 128, 3 * digests))
        assert self.take(128)[11] == 3 * digests

    def pdu(self, kind, fields, data=b"", flags=0):
        digest, length = 4 * self.digests, 8 + len(fields)
        flags |= self.digests * (3 if data else 1)
        whole = length + digest + (len(data) + digest if data else 0)
        header = struct.pack("<BBBBI", kind, flags, length, length + digest if data else 0, whole) + fields
        return b"".join(part + crc32c(part) if self.digests and part else part for part in (header, data))

    def receive(self):
        header = self.take(24)
        assert not header[1] & 1 or self.take(4) == crc32c(header)
        data = self.take(int.from_bytes(header[4:8], "little") - 24 - 4 * (header[1] & 3).bit_count())
        assert not header[1] & 2 or self.take(4) == crc32c(data)
        return header, data

    def capsule(self, opcode, words=b"", data=b"", room=0, namespace=1):
        """`words` are the command's from the tenth on. Returns its id too."""
        number, inside = next(self.ids), data if len(data) <= 8192 else b""
        fields = opcode, 0x40, number, namespace, len(data) or room, 1 if inside else 0x5A, words
        return number, self.pdu(4, struct.pack("<BBHI24xI3xB24s", *fields), inside)

    def finish(self, number, data=b""):
        """The status, the result and the data."""
        read = b""
        while True:
            header, part = self.receive()
            read += part
            if header[0] == 9:
                half = len(data) // 2
                for offset, piece in [(0, data[:half]), (half, data[half:])]:
                    fields = header[8:12] + struct.pack("<II4x", offset, len(piece))
                    self.socket.sendall(self.pdu(6, fields, piece, 4 * bool(offset)))
            elif header[0] != 7:
                assert header[0] == 5, header
                result, answered, status = struct.unpack("<Q4xHH", header[8:])
                if answered == number:
                    return status >> 1 & 0x7FF, result, read
                self.events.append(result)

    def command(self, opcode, words=b"", data=b"", **options):
        number, capsule = self.capsule(opcode, words, data, **options)
        self.socket.sendall(capsule)
        return self.finish(number, data)

    def good(self, *args, **options):
        status, result, data = self.command(*args, **options)
        if status:
            raise Refused(status)
        return data or result

    def connect(self, target, name, queue=0, controller=0xFFFF, patience_ms=0):
        host = hashlib.sha256(name.encode()).digest()
        data = struct.pack("<16sH238x256s256s256x", host, controller, target.encode(), name.encode())
        return self.good(0x7F, struct.pack("<HHH2xI", 0, queue, 31, patience_ms), data, namespace=1)

    def log(self, page, length):
        return self.good(2, struct.pack("<BxI", page, length // 4 - 1), room=length)


class Nvme:
    def __init__(self, node, target, name="nqn.2026-01.test:a", queues=1, patience_ms=0, **options):
        self.admin, self.queues, self.sector = Queue(node, **options), [], 512
        try:
            self.id = self.admin.connect(target, name, patience_ms=patience_ms)
        except Refused:
            self.admin.socket.close()
            raise
        self.admin.good(0x7F, struct.pack("<IIQ", 0, 0x14, 0x460001), namespace=0)
        for number in range(1, queues + 1):
            self.queues.append(Queue(node, **options))
            self.queues[-1].connect(target, name, number, self.id)
        self.io = self.queues[0] if queues else None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for queue in [*self.queues, self.admin]:
            queue.socket.close()

    def span(self, offset, length):
        return struct.pack("<QH", offset // self.sector, length // self.sector - 1)

    def read(self, offset, length):
        return self.queues[-1].good(2, self.span(offset, length), room=length)

    def write(self, offset, data):
        return self.io.command(1, self.span(offset, len(data)), data)[0]

    def size(self):
        page = self.admin.good(6, room=4096)
        return int.from_bytes(page[:8], "little") << page[130]

    def ask_for_event(self):
        self.admin.good(9, struct.pack("<II", 0x0B, 0x900))
        self.admin.socket.sendall(self.admin.capsule(0x0C)[1])

    def events(self):
        """The logs that events so far have named."""
        self.admin.good(0x18)
        return [result >> 16 for result in self.admin.events]

    def reserve(self, opcode, action, *keys, kind=0):
        return self.io.command(opcode, bytes([action, kind]), struct.pack(f"<{len(keys)}Q", *keys))[0]
