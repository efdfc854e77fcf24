"""Hosts for a test cluster: network namespaces where they can be made, and loopback addresses elsewhere.

Invariant: the machine's own network is never changed. The switches are bridges in a namespace of their own,
which the test enters, so addresses and ports cannot clash with those of another run.
"""

import ctypes
import functools
import os
import random
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass

CLONE_NEWNET = 0x40000000
# A frame sent here reaches nobody, and its sender is not told.
NOBODY = "02:00:00:00:00:00"


@dataclass
class Host:
    name: str
    address: str
    # On a second network, if the hosts have one.
    cluster_address: str
    # Put before a command, to run it on this host.
    prefix: tuple[str, ...] = ()


def ip(*words):
    subprocess.run(["ip", *map(str, words)], check=True)


@functools.cache
def can_make_namespaces():
    name = f"varve-{os.getpid()}-probe"
    try:
        made = subprocess.run(["ip", "netns", "add", name], capture_output=True, check=False).returncode == 0
    except FileNotFoundError:
        return False
    if made:
        ip("netns", "delete", name)
    return made


def _enter(namespace):
    """Moves this thread, and so the threads and processes that it starts from now on."""
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


class Loopback(ExitStack):
    """Hosts that cannot be cut off from each other."""

    clients = "127.0.0.0/8"

    def __init__(self, two_networks=False):
        super().__init__()
        dice = random.SystemRandom()
        self._stem = f"127.{dice.randrange(1, 255)}.{dice.randrange(256)}"
        self._two_networks = two_networks
        self._count = 0

    def add_host(self):
        self._count += 1
        last = self._count + (100 if self._two_networks else 0)
        return Host(f"host{self._count}", f"{self._stem}.{self._count}", f"{self._stem}.{last}")


class Namespaces(ExitStack):
    """A namespace for each host. The test has an address on the first network only."""

    clients = "10.1.0.0/24"

    def __init__(self, two_networks=False):
        super().__init__()
        self._stem = f"varve-{os.getpid()}-{random.SystemRandom().getrandbits(24):06x}"
        self._networks = [1, 2] if two_networks else [1]
        self._count = 0

    def __enter__(self):
        with ExitStack() as undo:
            undo.push(super().__enter__())
            with open(f"/run/netns/{self._add_namespace('switch')}") as switch:
                self.callback(_enter, self.enter_context(open("/proc/thread-self/ns/net")))
                _enter(switch)
            for network in self._networks:
                ip(
                    "link",
                    "add",
                    f"net{network}",
                    "up",
                    "address",
                    f"02:00:00:00:{network:02}:fe",
                    "type",
                    "bridge",
                )
            ip("address", "add", "10.1.0.254/24", "dev", "net1")
            undo.pop_all()
        return self

    def _add_namespace(self, role):
        name = f"{self._stem}-{role}"
        ip("netns", "add", name)
        self.callback(ip, "netns", "delete", name)
        ip("-n", name, "link", "set", "lo", "up")
        return name

    def add_host(self):
        self._count += 1
        number, name = self._count, self._add_namespace(self._count)
        for network in self._networks:
            port, card = f"port{network}-{number}", f"eth{network}"
            ip(
                "link",
                "add",
                port,
                "up",
                "master",
                f"net{network}",
                "type",
                "veth",
                "peer",
                card,
                "netns",
                name,
            )
            ip("-n", name, "address", "add", f"10.{network}.0.{number}/24", "dev", card)
            ip("-n", name, "link", "set", card, "up")
        prefix = ("nsenter", f"--net=/run/netns/{name}")
        return Host(name, f"10.1.0.{number}", f"10.{self._networks[-1]}.0.{number}", prefix)

    def drop(self, sender, receiver):
        """Silently loses what one host sends to another's cluster address."""
        card = f"eth{self._networks[-1]}"
        ip("-n", sender.name, "neighbour", "replace", receiver.cluster_address, "lladdr", NOBODY, "dev", card)

    def mend(self, host):
        """Undoes each `drop` of what this host sends."""
        ip("-n", host.name, "neighbour", "flush", "all", "nud", "permanent")

    def sent_bytes(self, host, network):
        """What a host has sent on network 1 or 2."""
        lines = subprocess.check_output([*host.prefix, "cat", "/proc/net/dev"], text=True).splitlines()
        return next(int(line.split()[9]) for line in lines if line.split()[0] == f"eth{network}:")
