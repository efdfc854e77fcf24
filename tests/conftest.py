"""Fixtures for the end-to-end tests, which `tools/test` and `tools/soak` run."""

import shutil

import pytest
from harness import VARVE, Node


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

    logs = []
    for node in nodes:
        node.kill()
        logs.append(node.log())
        print(f"--- log of {node.root.name} ---\n{logs[-1][-8000:]}")
        shutil.rmtree(node.root)
    assert not any("panicked" in log for log in logs), "a node panicked"


@pytest.fixture
def node(make_node):
    """A running node with three sparse 512 MiB drives, so its default pool keeps three copies."""
    return make_node()
