"""Fixtures for the end-to-end tests, which `tools/test` and `tools/soak` run."""

from contextlib import ExitStack

import pytest
from cluster import Cluster
from harness import VARVE, Node, remove_tree
from network import Loopback, Namespaces, can_make_namespaces


def pytest_sessionstart():
    if not VARVE.is_file():
        pytest.exit(f"{VARVE} does not exist: run tools/test, or set VARVE_BIN", returncode=2)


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
