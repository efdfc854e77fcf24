"""A small iSCSI initiator, for what libiscsi's tools cannot send or do not show."""

import hashlib
import itertools
import socket
import struct
from dataclasses import dataclass

from harness import PATIENCE_SECONDS

GOOD, CHECK, CONFLICT = 0, 2, 0x18
NO_TAG = 0xFFFFFFFF


def _crc_of_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


_CRCS = [_crc_of_byte(byte) for byte in range(256)]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _CRCS[(crc ^ byte) & 0xFF]
    return struct.pack("<I", crc ^ 0xFFFFFFFF)


class Stream:
    def __init__(self, host, port, source=None):
        self.socket = socket.create_connection((host, port), PATIENCE_SECONDS, source and (source, 0))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def take(self, length):
        data = b""
        while len(data) < length:
            if not (part := self.socket.recv(length - len(data))):
                raise ConnectionResetError
            data += part
        return data

    def is_closed(self):
        """Waits for the next byte, or the end."""
        try:
            return not self.take(1)
        except ConnectionError:
            return True


class Refused(Exception):
    """Its argument is the status."""


@dataclass
class Answer:
    status: int
    data: bytes
    # The key, and the code with its qualifier.
    sense: tuple | None


class Iscsi(Stream):
    def __init__(self, node, source=None, host=None):
        super().__init__(host or node.listen, node.iscsi_port, source)
        self.digests, self.number, self.tags = False, 1, itertools.count(1)
        self.sector = 512

    def pdu(self, opcode, flags, tag, word=0, tail=b"", data=b"", lun=bytes(8)):
        header = struct.pack(
            ">BBxxI8sIIII16s", opcode, flags, len(data), lun, tag, word, self.number, 0, tail
        )
        self.number += opcode in (0, 1, 4, 6)
        data += bytes(-len(data) % 4)
        return b"".join(part + crc32c(part) if self.digests and part else part for part in (header, data))

    def send(self, *args, **options):
        self.socket.sendall(self.pdu(*args, **options))

    def receive(self):
        header = self.take(48)
        assert not self.digests or self.take(4) == crc32c(header)
        length = int.from_bytes(header[5:8])
        data = self.take(length + -length % 4)
        assert not (self.digests and length) or self.take(4) == crc32c(data)
        return header, data[:length]

    def step(self, flags, **keys):
        text = "".join(f"{key}={value}\0" for key, value in keys.items()).encode()
        self.send(0x43, flags, 0, data=text, lun=b"\x80isid\0\0\0")
        header, data = self.receive()
        if status := int.from_bytes(header[36:38]):
            raise Refused(status)
        return dict(pair.split("=", 1) for pair in data.decode().split("\0") if pair)

    def log_in(self, target, name="iqn.2026-01.test:a", chap=None, digests=False, **keys):
        """With no target, for discovery."""
        kind = {"TargetName": target} if target else {"SessionType": "Discovery"}
        self.step(0x81, InitiatorName=name, AuthMethod="CHAP" if chap else "None", **kind)
        if chap:
            asked = self.step(0, CHAP_A="7")
            proof = bytes([int(asked["CHAP_I"])]) + chap[1].encode() + bytes.fromhex(asked["CHAP_C"][2:])
            self.step(0x81, CHAP_N=chap[0], CHAP_R="0x" + hashlib.sha256(proof).hexdigest())
        digest = "CRC32C" if digests else "None"
        self.step(0x87, HeaderDigest=digest, DataDigest=digest, **keys)
        self.digests = digests
        assert not target or self.command(b"\0").sense == (6, 0x2900)
        return self

    def discover(self):
        self.send(4, 0x80, 1, NO_TAG, data=b"SendTargets=All\0")
        text = b""
        while True:
            header, data = self.receive()
            text += data
            if header[1] & 0x80:
                return [pair.split("=")[1] for pair in text.decode().split("\0") if pair]
            self.send(4, 0x80, 1, int.from_bytes(header[20:24]))

    def command(self, cdb, data=b"", room=0):
        tag = next(self.tags)
        self.send(1, 0x81 | 0x20 * bool(data) | 0x40 * bool(room), tag, len(data) or room, cdb, data[:8192])
        return self.finish(tag, data)

    def finish(self, tag, data=b""):
        read = b""
        while True:
            header, part = self.receive()
            assert int.from_bytes(header[16:20]) == tag
            if header[0] == 0x31:
                transfer, offset, length = struct.unpack(">I16xII", header[20:])
                self.send(5, 0x80, tag, transfer, struct.pack(">8xI", offset), data[offset : offset + length])
            elif header[0] == 0x21:
                return Answer(header[3], read, (part[4], int.from_bytes(part[14:16])) if part else None)
            elif (read := read + part) and header[1] & 1:
                return Answer(header[3], read, None)

    def good(self, cdb, data=b"", room=0):
        """Tries again after a unit attention, as any initiator does."""
        while ((answer := self.command(cdb, data, room)).sense or [0])[0] == 6:
            pass
        assert answer.status == GOOD, answer
        return answer.data

    def span(self, opcode, offset, length):
        return struct.pack(">BxQI", opcode, offset // self.sector, length // self.sector)

    def read(self, offset, length):
        return self.good(self.span(0x88, offset, length), room=length)

    def write(self, offset, data):
        return self.command(self.span(0x8A, offset, len(data)), data)

    def reserve(self, action, key=0, other=0, mode=0):
        """PERSISTENT RESERVE OUT."""
        return self.command(bytes([0x5F, action, mode, 0, 0, 0, 0, 0, 24]), struct.pack(">QQ8x", key, other))

    def name(self):
        """The NAA designator."""
        return self.good(bytes([0x12, 1, 0x83, 1, 0]), room=256)[4:16]

    def copy(self, source, source_offset, offset, length):
        """From the disk with the designator `source` to this one."""
        targets = b"".join(struct.pack(">B3x28s", 0xE4, name) for name in (source, self.name()))
        sectors = [number // self.sector for number in (length, source_offset, offset)]
        segment = struct.pack(">BxHHH2xHQQ", 2, 24, 0, 1, *sectors)
        listed = struct.pack(">xBH4xI4x", 0x18, len(targets), len(segment)) + targets + segment
        return self.command(struct.pack(">B9xI", 0x83, len(listed)), listed)
