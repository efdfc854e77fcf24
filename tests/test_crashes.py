"""kill -9 under load loses nothing that was acknowledged."""

import threading
import time

import nbd
import pytest
from data import check, fill
from load import Load

MOST_SNAPSHOTS = 3


class Rounds:
    """A load with snapshots coming and going, on drives small enough that the cleaner has to run."""

    def __init__(self, make_node, seed):
        self.node = make_node(drive_size="384M")
        self.load = Load(self.node, "v", copies=2, seed=seed)
        self.rng = self.load.rng
        self.snapshots = {}
        self.in_doubt = None
        self.snapshots_made = 0
        self.killed = threading.Event()

    def run(self, count):
        for number in range(count):
            self.load_until_killed()
            if number % 4 == 3:
                self.kill_during_start()
            self.node.start()
            self.verify()
        self.node.run("scrub", "--wait")
        self.node.wait_protected()

    def load_until_killed(self):
        def kill():
            self.killed.set()
            self.node.kill()

        self.killed.clear()
        self.load.connect()
        self.load.run(100)
        self.change_snapshots()
        killer = threading.Timer(self.rng.uniform(0, 1.5), kill)
        killer.start()
        try:
            while True:
                self.load.run(self.rng.randrange(2000))
                if not self.killed.is_set():
                    self.change_snapshots()
        except nbd.Error:
            if not self.killed.is_set():
                raise
        finally:
            killer.join()
        self.load.connection_lost()

    def change_snapshots(self):
        if len(self.snapshots) < MOST_SNAPSHOTS:
            self.snapshots_made += 1
            verb, name = "create", f"v@s{self.snapshots_made}"
            self.snapshots[name] = self.load.picture()
        else:
            verb, name = "delete", self.rng.choice(list(self.snapshots))
        done = self.node.run("snapshot", verb, name, check=False)
        if done.returncode != 0:
            assert self.killed.is_set(), done.stderr
            self.in_doubt = name
        elif verb == "delete":
            del self.snapshots[name]

    def kill_during_start(self):
        self.node.spawn()
        time.sleep(self.rng.uniform(0, 0.3))
        assert self.node.running()
        self.node.kill()

    def verify(self):
        self.load.verify()
        listed = {f"v@{snapshot['name']}" for snapshot in self.node.json("snapshot", "list")["snapshots"]}
        if self.in_doubt not in listed:
            self.snapshots.pop(self.in_doubt, None)
        self.in_doubt = None
        assert listed == set(self.snapshots)
        for name, model in self.snapshots.items():
            model.verify(self.node, name)


def test_a_few_kills_under_load(make_node):
    Rounds(make_node, seed=1).run(6)


@pytest.mark.soak
def test_200_kills_under_load(make_node):
    Rounds(make_node, seed=2).run(200)


def test_acknowledged_commands_survive_a_kill(node):
    contents = fill(node, "a", copies=2)
    node.run("snapshot", "create", "a@s")
    node.run("clone", "a@s", "b")
    node.run("volume", "rename", "b", "c")
    node.run("volume", "grow", "c", "1G")
    node.run("volume", "allow", "c", "127.0.0.1")
    node.run("volume", "delete", "a", "--with-snapshots")
    node.kill()
    node.start()

    [volume] = node.json("volume", "list")["volumes"]
    assert (volume["name"], volume["pool"], volume["size_bytes"]) == ("c", "copies2", 1 << 30)
    assert volume["allow"] == ["127.0.0.1/32"]
    check(node, "c", contents)
