"""A verifying NBD client that runs beside a test, and the record of how long it was kept waiting."""

import threading
import time

import nbd
import pytest
from harness import MIB, wait_for
from load import DEPTH, Load, Request

DEATH_PAUSE_SECONDS = 10
MOVE_PAUSE_SECONDS = 1
# Leaves most of a small machine to the nodes and their etcd.
REST_SECONDS = 0.02

# Runs a test once in `tools/test`, and once more in `tools/soak`, where its pauses have limits.
timed_in_soak = pytest.mark.parametrize(
    "pauses", ["untimed", pytest.param("timed", marks=pytest.mark.soak)], indirect=True
)


class Client(Load):
    """Runs for as long as its `with` block, and then verifies its volume.

    Any error fails the test. So does a lost connection, unless the client `reconnects`: then it tries
    `node`, which the test may change, and verifies the whole volume before it goes on.
    """

    def __init__(self, node, name, copies=None, owner=None, reconnects=False):
        super().__init__(node, name, copies, size=16 * MIB, seed=name)
        if owner:
            node.run("volume", "move", name, "--node", owner.name)
        self.reconnects = reconnects
        self.connections_lost = 0
        self._failure = None
        self._finishing = self._abandoned = False
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self):
        self.connect()
        self._thread.start()
        self.advance()
        self.longest_wait = 0
        return self

    def __exit__(self, error, *_):
        if error:
            self._abandoned = True
            self._thread.join(5)
            return
        self.advance()
        self._finishing = True
        self._wait(lambda: not self._thread.is_alive())
        self.verify()

    def advance(self, requests=200):
        """Waits until so many requests that have not been sent yet are answered."""
        goal = self.acknowledged + DEPTH + requests
        self._wait(lambda: self.acknowledged >= goal)

    def _wait(self, condition):
        wait_for(lambda: self._failure or condition(), f"I/O on {self.name}")
        if self._failure:
            raise AssertionError(f"the client of {self.name} failed") from self._failure

    def _work(self):
        try:
            while not (self._abandoned or self._finishing and self._handle and not self._in_flight):
                self._turn()
                time.sleep(REST_SECONDS)
        except Exception as failure:
            self._failure = failure
        self._handle = None

    def _reconnect(self):
        """A change of the lost connection may land until its range is written again, and never after."""
        doubts = self.model.in_doubt
        self.verify()
        self.model.in_doubt = doubts
        handle = self.node.connect(self.name)
        for offset, length in sorted({(request.offset, request.length) for request in doubts}):
            fresh = Request(offset, length, self.rng.randbytes(length))
            doubts.append(fresh)
            handle.pwrite(fresh.written, offset)
            self.model.contents[fresh.span] = fresh.written
        self.model.in_doubt, self._handle = [], handle

    def _turn(self):
        try:
            if not self._handle:
                self._reconnect()
            elif self._finishing:
                self._collect()
            else:
                self.step()
        except nbd.Error:
            if self._handle:
                if not (self.reconnects and (self._handle.aio_is_dead() or self._handle.aio_is_closed())):
                    raise
                self.connections_lost += 1
                self.connection_lost()
            time.sleep(0.1)


class Pauses:
    """Notes the longest that a request waited. Only soak tests hold it to a limit."""

    def __init__(self, test):
        self.test = test

    def note(self, what, client, limit_seconds=None):
        """Covers the time since the last note on this client."""
        client.advance()
        seconds, client.longest_wait = client.longest_wait, 0
        self.note_seconds(what, seconds, limit_seconds)

    def note_seconds(self, what, seconds, limit_seconds):
        self.test.user_properties.append(("pause", f"{seconds:6.2f} s  {self.test.name}: {what}"))
        if limit_seconds and self.test.get_closest_marker("soak"):
            assert seconds <= limit_seconds, f"{what}: took {seconds:.2f} s"
