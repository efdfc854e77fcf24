"""Growing, shrinking and rearranging a cluster while it serves."""

import errno
import time

import nbd
import pytest
from client import MOVE_PAUSE_SECONDS, Client, timed_in_soak
from cluster import needs_namespaces
from data import check, fill, noise, write_all
from harness import GIB, MIB, PATIENCE_SECONDS, wait_for


def protection(node, pool):
    found = node.pool(pool)
    return found["copies"], found["failure_domain"], found["failures_survived"]


def names(node):
    return [other["name"] for other in node.json("node", "list")["nodes"]]


@timed_in_soak
def test_moves_and_maintenance_under_load(make_cluster, pauses):
    cluster = make_cluster()
    first, second, third = cluster.nodes
    first.run("pool", "create", "pairs", "--protect", "copies:2")
    with Client(first, "v") as client:
        for owner in second, first, third:
            assert (
                f"owned by node {owner.name}"
                in second.run("volume", "move", "v", "--node", owner.name).stdout
            )
            assert first.owner("v") == owner.name
            pauses.note(f"a move to {owner.name}", client, MOVE_PAUSE_SECONDS)
        assert second.json("volume", "move", "v", "--pool", "pairs")["pool"] == "pairs"
        pauses.note("a move to another pool", client, MOVE_PAUSE_SECONDS)

        first.run("node", "grace", "1s")
        first.run("volume", "move", "v", "--node", third.name)
        assert "can be stopped" in first.run("node", "maintenance", third.name).stdout
        assert first.sees(third)["stores"] == 0 and third.name in second.wait_problem("node_maintenance")
        pauses.note("its owner enters maintenance", client, MOVE_PAUSE_SECONDS)
        first.refuses("volume", "move", "v", "--node", third.name)
        first.refuses("node", "maintenance", second.name)

        third.stop()
        wait_for(lambda: not first.sees(third)["up"], "the stop to be noticed")
        pauses.note("that node stops", client, MOVE_PAUSE_SECONDS)
        first.refuses("node", "maintenance", second.name)
        time.sleep(3)
        assert not any(drive["given_up"] for drive in first.status()["drives"])
        third.start()
        third.run("node", "maintenance", third.name, "--off")
        cluster.wait_healthy()
        pauses.note("it returns", client, MOVE_PAUSE_SECONDS)
    assert "node_maintenance" not in third.problems()


@timed_in_soak
def test_a_single_machine_becomes_a_cluster_and_then_leaves_it(make_cluster, pauses):
    cluster = make_cluster(0)
    first = cluster.new_node().start()
    contents = fill(first, "old")
    first.run("snapshot", "create", "old@s")
    assert protection(first, "default") == (1, "drive", 0)
    first.restart("--cluster", "--node-name", first.name)
    second = cluster.add()

    with Client(second, "busy", owner=first) as client:
        third = cluster.add()
        cluster.wait_healthy()
        assert protection(third, "default") == (3, "host", 2)
        listed = second.run("drive", "list").stdout
        assert all(f" {node.name} " in listed for node in cluster.nodes)
        fourth = cluster.add()
        pauses.note("nodes join", client, MOVE_PAUSE_SECONDS)

        assert "has left" in first.run("node", "remove", first.name).stdout
        assert first.process.wait(PATIENCE_SECONDS) == 0
        cluster.nodes.remove(first)
        first.drives[0].unlink()
        cluster.wait_healthy()
        pauses.note("the owner is removed", client, MOVE_PAUSE_SECONDS)
    assert protection(fourth, "default") == (3, "host", 2)
    check(fourth, "old", contents)
    check(third, "old@s", contents)


@pytest.mark.soak
def test_a_drain_is_cancelled_or_refused_and_a_dead_node_is_removed(make_cluster, pauses):
    cluster = make_cluster(4)
    first, second, third, fourth = cluster.nodes
    first.run("node", "grace", "1h")
    first.run("pool", "create", "strict", "--protect", "copies:3", "--failure-domain", "host")
    contents = fill(first, "resting", 96 * MIB)
    with Client(first, "busy") as client:
        # A drain cannot end while two of the other three hosts are all that run.
        fourth.stop()
        first.run("node", "drain", third.name)
        assert third.name in second.wait_problem("node_draining")
        first.run("node", "drain", third.name, "--cancel")
        fourth.start()
        cluster.wait_healthy()
        assert not first.sees(third)["draining"]

        second.kill()
        assert first.json("node", "remove", second.name) == {"node": second.name, "draining": False}
        cluster.nodes.remove(second)
        cluster.wait_healthy()
        assert "strict" in first.refuses("node", "remove", third.name)
        pauses.note("a dead node is removed", client)
    assert names(fourth) == [first.name, third.name, fourth.name]
    assert "removed" in second.run("up").stderr
    check(fourth, "resting", contents)


@pytest.mark.soak
def test_drives_are_added_and_removed_from_any_node(make_cluster):
    cluster = make_cluster()
    first, second, third = cluster.nodes
    with Client(first, "v", owner=third):
        new = second.json("drive", "add", f"{second.root}/new.img,size=512M,sparse")
        assert new["node"] == first.sees(second)["id"]
        assert "by its id" in first.refuses("drive", "remove", second.drives[0])
        first.run("drive", "remove", first.drive(second.drives[0])["id"])
        second.drives[0].unlink()
        cluster.wait_healthy()
    third.run("scrub", "--wait")


@pytest.mark.soak
def test_a_pool_over_racks_survives_losing_one(make_cluster, pauses):
    cluster = make_cluster(0)
    for rack in "abcab":
        cluster.add("--rack", rack)
    cluster.wait_healthy()
    first, second, _, fourth, _ = cluster.nodes
    assert [node["rack"] for node in first.json("node", "list")["nodes"]] == list("abcab")
    first.refuses("pool", "create", "four", "--protect", "copies:4", "--failure-domain", "rack")
    first.run("pool", "create", "copies2", "--protect", "copies:2", "--failure-domain", "rack")
    volumes = {name: fill(first, name, 64 * MIB, copies=2) for name in "wxyz"}
    assert protection(first, "copies2") == (2, "rack", 1)

    with Client(second, "busy", copies=2, owner=first) as client:
        cluster.kill([first, fourth])
        pauses.note("a rack dies", client)
        for name, contents in volumes.items():
            check(second, name, contents)


@needs_namespaces
@pytest.mark.soak
def test_clients_and_nodes_keep_to_their_own_networks(make_cluster):
    cluster = make_cluster(two_networks=True)
    first, second, third = cluster.nodes
    contents = fill(first, "v", 64 * MIB)
    first.run("volume", "move", "v", "--node", second.name)
    check(first, "v", contents)
    assert first.sees(third)["address"].startswith(f"{third.host.cluster_address}:")
    assert sum(cluster.network.sent_bytes(node.host, 2) for node in cluster.nodes) >= 2 * 64 * MIB
    assert cluster.network.sent_bytes(first.host, 1) in range(64 * MIB, 72 * MIB)
    assert all(cluster.network.sent_bytes(node.host, 1) < 4 * MIB for node in (second, third))
    with cluster.cut_off(third):
        third.wait_problem("quorum_lost")
        check(first, "v", contents)
    cluster.wait_healthy()


@pytest.mark.soak
def test_all_nodes_come_back_on_new_addresses(make_cluster):
    cluster = make_cluster()
    first = cluster.nodes[0]
    contents, before = fill(first, "v"), first.status()
    for node in cluster.nodes:
        node.stop()
    moves = [node.move_to(cluster.network.add_host()) for node in cluster.nodes]
    for node, flags in zip(cluster.nodes, moves, strict=True):
        node.spawn(*flags, *([] if node is first else ["--peer", first.host.cluster_address]))
    for node in cluster.nodes:
        node.wait_ready()
    cluster.wait_healthy()
    assert first.status()["cluster_id"] == before["cluster_id"]
    for node in cluster.nodes:
        assert first.sees(node)["address"].startswith(f"{node.host.cluster_address}:")
        check(node, "v", contents)


@pytest.mark.soak
def test_a_full_pool_reads_and_deletes_and_then_takes_writes_again(make_cluster):
    cluster = make_cluster(drive_size="256M")
    first, second, third = cluster.nodes
    kept = fill(first, "kept")
    fill(first, "doomed", 96 * MIB)
    first.create_volume("filler", GIB)
    first.run("volume", "move", "filler", "--node", third.name)
    handle = second.connect("filler")
    with pytest.raises(nbd.Error) as refusal:
        write_all(handle, noise("filler", 200 * MIB))
    assert refusal.value.errnum == errno.ENOSPC
    # What is left may be too little for that write, and enough for smaller ones.
    assert {"pool_full", "pool_nearly_full"} & set(first.problems())
    check(third, "kept", kept)
    third.run("volume", "delete", "doomed", "--force")

    def written():
        try:
            write_all(handle, kept)
        except nbd.Error as error:
            assert error.errnum == errno.ENOSPC
            return False
        return True

    wait_for(written, "writes to resume")
    check(first, "filler", kept)


@pytest.mark.soak
def test_a_change_through_one_node_shows_through_another(make_cluster):
    first, second, third = make_cluster().nodes
    first.create_volume("v", GIB)
    first.run("volume", "move", "v", "--node", third.name)
    handle = second.connect("v")
    handle.trim(GIB, 0)
    handle.pwrite(b"before", 0)
    first.run("snapshot", "create", "v@s")
    first.run("volume", "grow", "v", "2G")
    handle.pwrite(b"after!", 0)

    grown = second.connect("v")
    assert (grown.get_size(), grown.pread(4096, 3 * GIB // 2)) == (2 * GIB, bytes(4096))
    grown.pwrite(b"far", 3 * GIB // 2)
    assert first.connect("v").pread(3, 3 * GIB // 2) == b"far"
    snapshot = third.connect("v@s")
    assert (snapshot.get_size(), snapshot.pread(6, 0)) == (GIB, b"before")
    assert "force" in first.refuses("snapshot", "rollback", "v@s")


@pytest.mark.soak
def test_only_the_controller_starts_scheduled_scrubs(make_cluster):
    cluster = make_cluster()
    [controller] = [node for node in cluster.nodes if cluster.nodes[0].sees(node)["controller"]]
    started = "started a scheduled scrub"
    for node in cluster.others(controller):
        node.restart("--scrub-every", "1s")
        cluster.wait_healthy()
    time.sleep(3)
    assert not any(started in node.log() for node in cluster.nodes)
    controller.kill()
    wait_for(lambda: any(started in node.log() for node in cluster.nodes), "a scrub")
