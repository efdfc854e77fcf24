"""Fixtures for the end-to-end tests, which `tools/test` and `tools/soak` run."""

from contextlib import ExitStack

import pytest
from client import Pauses
from cluster import Cluster
from devices import system
from gateway import Gateway
from harness import VARVE, Node, remove_tree
from network import Loopback, Namespaces, can_make_namespaces


def pytest_sessionstart():
    if not VARVE.is_file():
        pytest.exit(f"{VARVE} does not exist: run tools/test, or set VARVE_BIN", returncode=2)


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    lines = [line for report in reports for name, line in report.user_properties if name == "pause"]
    if lines:
        terminalreporter.section("longest pauses")
        terminalreporter.line("\n".join(lines))


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """Keeps a command without --dir away from the developer's own node."""
    monkeypatch.delenv("VARVE_DIR", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


@pytest.fixture
def make_node(tmp_path):
    """Makes nodes with the arguments of `Node`, and starts them unless `start` is false."""
    nodes = []

    def make(start=True, **options):
        node = Node(tmp_path / f"n{len(nodes)}", **options)
        nodes.append(node)
        return node.start() if start else node

    yield make
    discard(nodes)


def discard(nodes):
    logs = []
    for node in nodes:
        node.kill()
    for node in nodes:
        logs.append(node.log())
        print(f"--- log of {node.root.name} ---\n{logs[-1][-8000:]}")
        remove_tree(node.root)
    assert not any("panicked" in log for log in logs), "a node panicked"


@pytest.fixture
def node(make_node):
    """A running node with three sparse 512 MiB drives, so its default pool keeps three copies."""
    return make_node()


@pytest.fixture(scope="session")
def gateway(tmp_path_factory):
    """A node that many tests share. Each makes its own buckets, and leaves the node running."""
    gateway = Gateway(tmp_path_factory.mktemp("shared"), drives=1, drive_size="4G")
    with ExitStack() as undo:
        undo.callback(gateway.keystone.shutdown)
        undo.callback(discard, [gateway.node])
        yield gateway.start()


@pytest.fixture
def make_cluster(tmp_path):
    """Makes a cluster of `size` nodes, and waits until it is healthy. A test may make only one."""
    with ExitStack() as undo:

        def make(size=3, two_networks=False, **options):
            network = (Namespaces if can_make_namespaces() else Loopback)(two_networks)
            cluster = Cluster(tmp_path, undo.enter_context(network))
            undo.callback(discard, cluster.ever_made)
            for _ in range(size):
                cluster.add(**options)
            cluster.wait_healthy()
            return cluster

        yield make


@pytest.fixture
def make_loop(tmp_path):
    """Makes a loop device and its sparse file. Name it before `make_node`, so that nodes end first."""
    with ExitStack() as undo:

        def make(size_bytes, mount_on=None):
            backing = tmp_path / "backing.img"
            with open(backing, "xb") as file:
                file.truncate(size_bytes)
            undo.callback(backing.unlink)
            device = system("losetup", "--find", "--show", backing)
            undo.callback(system, "losetup", "--detach", device)
            if mount_on:
                system("mkfs.ext4", "-q", device)
                mount_on.mkdir()
                system("mount", device, mount_on)
                undo.callback(system, "umount", "--lazy", mount_on)
            return device, backing

        yield make


@pytest.fixture
def pauses(request):
    return Pauses(request.node)
