"""The Ansible role, on machines that boot systemd. VARVE_OLD_BIN names the release before this one."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from client import Client
from data import check, fill
from harness import REPO
from machines import FLOATING, Floating, Machines, needs_machines, package, wait_healthy

pytestmark = [
    pytest.mark.soak,
    pytest.mark.timeout(1800),
    needs_machines,
    pytest.mark.skipif(not shutil.which("ansible-playbook"), reason="needs ansible-core"),
]

DRIVE, SPARE = "/dev/nvme1n1", "/dev/nvme2n1"


class Site:
    def __init__(self, machines, packages):
        self.machines, self.packages = machines, packages
        self.nodes = [machines.add(DRIVE) for _ in range(3)]
        self.deb = package(packages / "package")

    def play(self, *flags, succeeds=True, **variables):
        """Runs the playbook, and returns the names of the hosts that it has changed."""
        root = self.machines.root
        hosts = {
            node.name: {
                "ansible_host": str(node.init) if node.running() else "off",
                "varve_listen": node.listen,
                "varve_drives": list(node.loops),
            }
            for node in self.nodes
        }
        common = {
            "ansible_connection": "machine",
            "ansible_become": False,
            "ansible_python_interpreter": "/usr/bin/python3",
            "varve_package": str(self.deb),
            "varve_wait_seconds": 120,
        }
        inventory = root / "inventory.json"
        inventory.write_text(json.dumps({"varve": {"hosts": hosts, "vars": common | variables}}))
        environment = os.environ | {
            "ANSIBLE_CONNECTION_PLUGINS": str(REPO / "tests/ansible_plugins"),
            "ANSIBLE_HOME": str(root / "ansible"),
            "ANSIBLE_PIPELINING": "1",
            "LC_ALL": "C.UTF-8",
        }
        done = subprocess.run(
            ["ansible-playbook", "-vvv", "-i", inventory, REPO / "integrations/ansible/cluster.yml", *flags],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=environment,
            check=False,
        )
        self.said = done.stdout + done.stderr
        assert (done.returncode == 0) == succeeds, self.said[-5000:]
        return set(re.findall(r"^(\S+) +: ok=\d+ +changed=[1-9]", done.stdout, re.MULTILINE))

    def pids(self):
        return [node.service("MainPID") for node in self.nodes]

    def versions(self):
        return [node.status()["version"] for node in self.nodes]

    def assert_no_token_is_left(self):
        # All of a cluster's tokens start alike.
        start = self.nodes[0].json("node", "token")["token"][:12]
        assert start not in self.said
        for node in self.nodes:
            assert start not in node.sh("journalctl --all; cat /proc/[0-9]*/cmdline || true").stdout
            assert node.sh(f"grep -rlsF -D skip -e {start} /etc /run /root /tmp", check=False).stdout == ""


@pytest.fixture
def site(tmp_path, tmp_path_factory):
    with Machines(tmp_path) as machines:
        yield Site(machines, tmp_path_factory.getbasetemp())


def test_a_cluster_is_formed_and_grown_and_then_left_alone(site):
    first, second, third = site.nodes
    assert site.play("--check") == {"node1", "node2", "node3"}
    first.sh("test ! -e /usr/bin/varve")
    assert site.play() == {"node1", "node2", "node3"}
    first.run("status")
    wait_healthy(site.nodes)
    site.assert_no_token_is_left()
    pids, kept = site.pids(), fill(first, "kept")
    assert site.play() == set()

    # A newcomer at the head of the inventory must not found a cluster of its own.
    site.nodes.insert(0, site.machines.add(DRIVE))
    second.plug(SPARE)
    with Client(first, "busy"):
        assert site.play() == {"node4", "node2"}
    wait_healthy(site.nodes)
    site.assert_no_token_is_left()
    assert len(first.status()["drives"]) == 5
    assert site.play() == site.play("--check") == set()
    assert site.pids()[1:] == pids
    check(site.nodes[0], "kept", kept)

    # A node that cannot start ends the run, and the next run mends it.
    site.play(succeeds=False, varve_flags=["--memry", "2G"])
    assert "--memry" in site.said and site.pids()[1:] == pids
    assert site.play() == {"node4"}
    assert "node_maintenance" not in third.problems()
    wait_healthy(site.nodes)


def test_no_cluster_is_founded_while_a_host_is_silent(site):
    site.nodes[2].power_off()
    assert site.play(succeeds=False) == set()
    assert "a cluster may exist on node3" in site.said
    site.play(succeeds=False, varve_package="/nowhere.deb")
    assert "Set varve_package" in site.said


@pytest.mark.skipif(not os.environ.get("VARVE_OLD_BIN"), reason="needs VARVE_OLD_BIN")
def test_a_rolling_upgrade_under_load_and_a_way_back(site, pauses):
    first, second, _ = site.nodes
    new, old = site.deb, package(site.packages / "old", Path(os.environ["VARVE_OLD_BIN"]))
    site.deb = old
    site.play()
    was = site.versions()[0]
    first.run("address", "add", f"{FLOATING}/24", "--interface", "eth1")
    kept = fill(first, "kept")

    with Client(Floating(first), "busy", reconnects=True) as client:
        site.deb = new
        # A client of a node that is not restarted keeps its connection.
        with Client(second, "steady", owner=first):
            assert site.play("--limit", first.name) == {first.name}
        assert site.play() == {"node2", "node3"}
        now = site.versions()[0]
        assert site.versions() == [now] * 3 and now != was
        pauses.note("three nodes are upgraded", client)

        site.deb = old
        assert site.play("--limit", second.name) == {second.name}
        assert site.versions() == [now, was, now]
        check(second, "kept", kept)
        first.refuses("upgrade", "finish")
        pauses.note("one goes back", client)

        site.deb = new
        assert second.name in site.play(varve_finish_upgrade=True)
        state = first.json("upgrade", "status")
        assert {node["newest_format"] for node in state["nodes"]} == {state["format"]}
        assert site.play(varve_finish_upgrade=True) == set()
        pauses.note("the upgrade is finished", client)

    wait_healthy(site.nodes)
    for node in site.nodes:
        check(node, "kept", kept)
    first.run("scrub", "--wait")
