"""The cluster state goes silent, fills up, or is lost."""

import itertools
import time

import pytest
from client import Client
from cluster import stopped
from data import check, fill, noise
from harness import MIB, remove_tree, wait_for


@pytest.mark.parametrize("seconds", [8, pytest.param(60, marks=pytest.mark.soak)])
def test_two_of_three_voters_stop_for_a_while(make_cluster, pauses, seconds):
    cluster = make_cluster()
    first, second, third = cluster.nodes
    with Client(first, "v", owner=second) as client:
        with stopped(second.etcd_pid(), third.etcd_pid()):
            until = time.monotonic() + seconds
            for node in first, second:
                assert third.name in node.wait_problem("quorum_lost")
            asked = time.monotonic()
            status, nodes = third.run("status", check=False), third.run("node", "list")
            pauses.note_seconds("`status` and `node list` answer", time.monotonic() - asked, 10)
            assert status.returncode == 1 and "What to do: Start the nodes" in status.stdout
            assert "the quorum is lost" in nodes.stdout and first.name in nodes.stdout
            time.sleep(max(until - time.monotonic(), 0))
        pauses.note(f"no quorum for {seconds} s", client)
        cluster.wait_healthy()


@pytest.mark.soak
def test_etcd_is_filled_to_its_quota(make_cluster, pauses):
    cluster = make_cluster(flags=["--etcd-quota", "16M"])
    first, second, _ = cluster.nodes
    junk = noise("junk", MIB // 4).hex()
    with Client(first, "v", owner=second, reconnects=True) as client:
        numbers = itertools.count()

        def is_full_for_good():
            # While defragmenting makes room, Varve clears the alarm, and there is more to fill.
            first.etcdctl("put", f"junk/{next(numbers)}", input=junk, check=False)
            return any("even when compacted" in node.log() for node in cluster.nodes)

        wait_for(is_full_for_good, "etcd to fill up")
        assert "NOSPACE" in second.wait_problem("etcd_full")
        # Long enough for checkpoints to be refused.
        time.sleep(15)
        wait_for(lambda: second.run("status", check=False).returncode == 1, "the status to fail")

        wait_for(lambda: first.etcdctl("del", "--prefix", "junk/", check=False).returncode == 0, "a delete")
        cluster.wait_healthy()
        pauses.note("etcd is full", client)
    check(second, "new", fill(first, "new"))


def test_all_of_etcd_is_lost_and_recovered_from_the_drives(make_cluster):
    cluster = make_cluster()
    first, second, third = cluster.nodes
    contents = fill(first, "v", copies=2)
    first.run("snapshot", "create", "v@s")
    second.run("clone", "v@s", "c")
    second.run("volume", "allow", "c", "--add", second.clients)
    before = first.status()

    with Client(third, "busy", owner=first, reconnects=True) as client:
        cluster.kill(cluster.nodes)
        for node in cluster.nodes:
            remove_tree(node.dir / "etcd")
        second.run("recover", "--drive", *second.drives)
        cluster.start(cluster.nodes)
        cluster.wait_healthy()
    assert client.connections_lost >= 1

    after = third.status()
    assert after["cluster_id"] == before["cluster_id"] and after["generation"] > before["generation"]
    for node, export in zip(cluster.nodes, ["v", "v@s", "c"], strict=True):
        check(node, export, contents)
    check(first, "new", fill(third, "new"))
    first.run("scrub", "--wait")
