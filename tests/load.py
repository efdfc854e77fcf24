"""A random load that knows what every read must return, also after a crash.

An acknowledged change must be there. Of a change that was in flight when the node died or a snapshot was
taken, each 4 KiB block may be old or new, but never a mixture, and once read it must stay as it was read.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import nbd
from data import assert_same, read_all
from harness import KIB, MIB

BLOCK = 4 * KIB
DEPTH = 16


@dataclass
class Request:
    offset: int
    length: int
    written: bytes | None = None
    read_into: nbd.Buffer | None = None
    sent: float = field(default_factory=time.monotonic)

    @property
    def span(self):
        return slice(self.offset, self.offset + self.length)

    def overlaps(self, other):
        return self.offset < other.offset + other.length and other.offset < self.offset + self.length

    def pieces(self):
        """For each block that a change touches: its part of the volume, and the new bytes."""
        start, end = self.offset, self.offset + self.length
        while start < end:
            stop = min(end, (start // BLOCK + 1) * BLOCK)
            yield slice(start, stop), self.written[start - self.offset : stop - self.offset]
            start = stop


@dataclass
class Model:
    """What an export must hold."""

    contents: bytearray
    in_doubt: list[Request] = field(default_factory=list)

    def verify(self, node, export):
        handle = node.connect(export)
        found = read_all(handle, handle.get_size())
        handle.shutdown()
        for request in self.in_doubt:
            for span, new in request.pieces():
                if found[span] == new:
                    self.contents[span] = new
        self.in_doubt = []
        assert_same(found, self.contents, export)


class Load:
    """Keeps reads, writes and trims in flight on a new volume. No two in flight share a byte."""

    def __init__(self, node, name, copies=None, size=32 * MIB, seed=1):
        node.create_volume(name, size, copies)
        self.node = node
        self.name = name
        self.rng = random.Random(seed)
        self.model = Model(bytearray(size))
        self.acknowledged = 0
        self.longest_wait = 0
        self._handle = None
        self._in_flight = {}

    def connect(self):
        self._handle = self.node.connect(self.name)

    def step(self):
        """Tops up the queue and takes the answers that have come. Raises nbd.Error if one is an error."""
        while len(self._in_flight) < DEPTH:
            self._submit()
        self._collect()

    def run(self, requests):
        """Steps until so many more requests are answered."""
        goal = self.acknowledged + requests
        while self.acknowledged < goal:
            self.step()

    def during(self, work):
        """Runs the load before, while and after another thread calls `work`, then verifies the volume."""
        self.connect()
        self.run(200)
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(work)
            while not result.done():
                self.step()
        self.run(200)
        while self._in_flight:
            self._collect()
        self._handle.shutdown()
        self.verify()
        return result.result()

    def picture(self):
        """The model of a snapshot that is taken before the next step."""
        return Model(self.model.contents.copy(), self._unanswered_changes())

    def connection_lost(self):
        self.model.in_doubt = self._unanswered_changes()
        self._in_flight, self._handle = {}, None

    def verify(self):
        self.model.verify(self.node, self.name)

    def _unanswered_changes(self):
        return [request for request in self._in_flight.values() if request.written is not None]

    def _submit(self):
        request = self._free_range()
        # A request that cannot be sent may still have gone out in part, so it is on record first.
        self._in_flight[None] = request
        action = self.rng.choices(["write", "read", "trim", "zero"], [70, 22, 5, 3])[0]
        if action == "read":
            request.read_into = nbd.Buffer(request.length)
            cookie = self._handle.aio_pread(request.read_into, request.offset)
        elif action == "write":
            request.written = self.rng.randbytes(request.length)
            cookie = self._handle.aio_pwrite(request.written, request.offset)
        else:
            request.written = bytes(request.length)
            send = self._handle.aio_trim if action == "trim" else self._handle.aio_zero
            cookie = send(request.length, request.offset)
        self._in_flight[cookie] = self._in_flight.pop(None)

    def _free_range(self):
        while True:
            unit, most = self.rng.choices(
                [(BLOCK, 1), (BLOCK, 16), (1, 10_000), (BLOCK, 256)], [60, 20, 17, 3]
            )[0]
            length = unit * self.rng.randint(1, most)
            request = Request(self.rng.randrange(0, len(self.model.contents) - length + 1, unit), length)
            if not any(map(request.overlaps, self._in_flight.values())):
                return request

    def _collect(self):
        # Sending may have taken in answers too, so they are looked for before any wait.
        if not self._take_answers():
            self._handle.poll(100)
            self._take_answers()

    def _take_answers(self):
        answered = 0
        for cookie, request in list(self._in_flight.items()):
            if not self._handle.aio_command_completed(cookie):
                continue
            del self._in_flight[cookie]
            answered += 1
            self.longest_wait = max(self.longest_wait, time.monotonic() - request.sent)
            if request.written is None:
                what = f"a read of {request.length} bytes at {request.offset}"
                assert_same(request.read_into.to_bytearray(), self.model.contents[request.span], what)
            else:
                self.model.contents[request.span] = request.written
        self.acknowledged += answered
        return answered
