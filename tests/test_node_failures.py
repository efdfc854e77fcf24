"""Nodes that die, stop or are cut off, under clients that check every answer."""

import contextlib
import random
import time

import nbd
import pytest
from client import DEATH_PAUSE_SECONDS, Client, timed_in_soak
from cluster import needs_namespaces, stopped
from data import check, fill, noise
from devices import frozen, needs_loop_devices
from harness import MIB, wait_for


def rebuilt_bytes(node):
    return node.status()["counters"]["rebuilt_bytes"]


def drives_of(member, seen_by):
    status = seen_by.status()
    [number] = [node["id"] for node in status["nodes"] if node["name"] == member.name]
    return [drive for drive in status["drives"] if drive["node"] == number]


def answer(handle, cookie):
    """Whether a request succeeded."""
    try:
        while not handle.aio_command_completed(cookie):
            handle.poll(100)
    except nbd.Error:
        return False
    return True


@pytest.mark.parametrize("deaths", [1, pytest.param(3, marks=pytest.mark.soak)])
def test_nodes_die_in_turn(make_cluster, pauses, deaths):
    cluster = make_cluster()
    pool = cluster.nodes[0].pool("default")
    assert (pool["copies"], pool["failure_domain"]) == (3, "host")
    clients = []
    for victim in cluster.nodes[:deaths]:
        near, far = cluster.others(victim)
        with (
            Client(near, f"owned-by-{victim.name}", owner=victim) as remote,
            Client(victim, f"served-by-{victim.name}", owner=far, reconnects=True) as local,
        ):
            local.node = far
            victim.kill()
            pauses.note(f"{victim.name} is killed", remote, DEATH_PAUSE_SECONDS)
            local.advance()
            assert local.connections_lost == 1
            assert near.owner(remote.name) != victim.name

            assert victim.name in far.wait_problem("node_down")
            assert victim.name in far.wait_problem("voters_missing")
            assert far.run("status", check=False).returncode == 1
            victim.start()
            cluster.wait_healthy()
            pauses.note(f"{victim.name} returns", remote, DEATH_PAUSE_SECONDS)
        clients += [remote, local]
    for client in clients:
        client.verify()
    cluster.nodes[0].run("scrub", "--wait")


@timed_in_soak
def test_a_stopped_node_wakes_and_does_no_harm(make_cluster, pauses):
    cluster = make_cluster()
    victim, other, _ = cluster.nodes
    other.create_volume("v", MIB)
    other.run("volume", "move", "v", "--node", victim.name)
    writer, reader = victim.connect("v"), victim.connect("v")
    writer.pwrite(noise("old", 4096), 0)
    new, seen = noise("new", 4096), nbd.Buffer(4096)

    with Client(other, "busy", owner=victim) as client:
        with stopped(victim.process.pid, victim.etcd_pid()):
            late_write = writer.aio_pwrite(noise("late", 4096), 0)
            pauses.note("the owner is stopped", client, DEATH_PAUSE_SECONDS)
            other.connect("v").pwrite(new, 0)
            late_read = reader.aio_pread(seen, 0)
        assert not answer(writer, late_write)
        assert not answer(reader, late_read) or seen.to_bytearray() == new
        cluster.wait_healthy()
        pauses.note("it wakes", client, DEATH_PAUSE_SECONDS)
    for node in cluster.nodes:
        check(node, "v", new)


def partition(cluster, pauses, one_way):
    victim, near, _ = cluster.nodes
    with (
        Client(near, "outside", owner=victim) as outside,
        Client(victim, "inside", owner=victim, reconnects=True) as inside,
    ):
        with cluster.cut_off(victim, one_way):
            pauses.note("the owner is cut off", outside, DEATH_PAUSE_SECONDS)
            assert victim.name in near.wait_problem("node_down")
            assert near.name in victim.wait_problem("quorum_lost")
            wait_for(lambda: near.owner("inside") != victim.name, "a takeover")
            answered = inside.acknowledged
            outside.advance()
            assert inside.acknowledged == answered
        cluster.wait_healthy()
        pauses.note("it is joined again", outside, DEATH_PAUSE_SECONDS)


@needs_namespaces
@timed_in_soak
def test_a_node_is_cut_off(make_cluster, pauses):
    partition(make_cluster(), pauses, one_way=False)


@needs_namespaces
@pytest.mark.soak
def test_a_node_is_heard_but_hears_nothing(make_cluster, pauses):
    partition(make_cluster(), pauses, one_way=True)


@pytest.mark.parametrize("rounds", [1, pytest.param(8, marks=pytest.mark.soak)])
def test_all_die_at_once_and_start_in_any_order(make_cluster, rounds):
    cluster = make_cluster()
    dice = random.Random(rounds)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Client(node, node.name, reconnects=True)) for node in cluster.nodes]
        for _ in range(rounds):
            cluster.kill(cluster.nodes)
            for node in dice.sample(cluster.nodes, 3):
                node.spawn()
                time.sleep(dice.uniform(0, 0.5 * rounds))
            for node in cluster.nodes:
                node.wait_ready()
            for client in clients:
                client.advance()
        assert all(client.connections_lost >= rounds for client in clients)
    cluster.wait_healthy()
    cluster.nodes[0].run("scrub", "--wait")


@pytest.mark.soak
def test_data_is_rebuilt_only_after_the_grace_time(make_cluster):
    cluster = make_cluster()
    first, second, victim = cluster.nodes
    first.run("node", "grace", "1h")
    contents = fill(first, "v", 128 * MIB, copies=2)
    first.run("volume", "move", "v", "--node", first.name)
    # Segments are placed at random, and the test needs a node that has many.
    if first.sees(second)["held_bytes"] > first.sees(victim)["held_bytes"]:
        second, victim = victim, second
    cluster.wait_healthy()
    held_bytes, before = first.sees(victim)["held_bytes"], rebuilt_bytes(first)
    assert held_bytes > 32 * MIB

    victim.kill()
    assert "once it has been down for 1 hour" in first.wait_problem("node_down")
    check(second, "v", contents)
    # Longer than a failed drive of a running node is waited for.
    time.sleep(12)
    [drive] = drives_of(victim, first)
    assert (drive["state"], drive["given_up"]) == ("unreachable", False)
    victim.start()
    cluster.wait_healthy()
    assert rebuilt_bytes(first) - before < held_bytes / 8
    assert first.sees(victim)["held_bytes"] > held_bytes * 7 / 8

    first.run("node", "grace", "1s")
    victim.kill()
    wait_for(lambda: drives_of(victim, first)[0]["given_up"], "the grace time to pass")
    wait_for(lambda: first.status()["protected"], "the rebuild")
    assert first.sees(victim)["held_bytes"] == 0
    assert rebuilt_bytes(first) - before > held_bytes / 2
    check(second, "v", contents)


@pytest.mark.soak
def test_a_dead_node_is_rebuilt_under_load_and_another_can_then_die(make_cluster, pauses):
    cluster = make_cluster(5)
    first, second, third, *_ = cluster.nodes
    first.run("node", "grace", "5s")
    resting = fill(first, "resting", 96 * MIB, copies=2)
    with Client(first, "busy", copies=2, owner=second) as client:
        for victim in second, third:
            victim.kill()
            pauses.note(f"{victim.name} is killed", client, DEATH_PAUSE_SECONDS)
            first.connect("resting").trim(8 * MIB, 0)
            wait_for(lambda: first.status()["protected"], "the rebuild")
            pauses.note("its data is rebuilt", client, DEATH_PAUSE_SECONDS)
    check(first, "resting", bytes(8 * MIB) + resting[8 * MIB :])


@needs_loop_devices
@pytest.mark.soak
def test_a_hung_drive_is_passed_over_and_named(make_loop, make_cluster, tmp_path, pauses):
    mount_point = tmp_path / "mounted"
    make_loop(1024 * MIB, mount_on=mount_point)
    cluster = make_cluster(2)
    first, second = cluster.nodes
    third = cluster.add("--drive", f"{mount_point}/hung.img,size=512M", drives=0)
    cluster.wait_healthy()
    with Client(first, "v", owner=second) as client:
        with frozen(mount_point):
            assert f"hung.img on {third.name}" in first.wait_problem("drive_stalled")
            pauses.note("a drive hangs", client, DEATH_PAUSE_SECONDS)
            assert first.sees(third)["up"]
        cluster.wait_healthy()
    first.run("scrub", "--wait")


@pytest.mark.soak
def test_drives_that_swap_paths_are_not_rebuilt(make_cluster):
    cluster = make_cluster(drives=2)
    first, _, last = cluster.nodes
    contents = fill(first, "v", 96 * MIB)
    first.run("volume", "move", "v", "--node", first.name)
    cluster.wait_healthy()
    before, paths = rebuilt_bytes(first), [drive["path"] for drive in drives_of(last, first)]
    last.stop()
    one, two = last.drives
    aside = one.rename(last.root / "aside")
    two.rename(one)
    aside.rename(two)
    last.start()
    cluster.wait_healthy()
    assert [drive["path"] for drive in drives_of(last, first)] == paths[::-1]
    assert rebuilt_bytes(first) - before < 8 * MIB
    check(last, "v", contents)


@pytest.mark.soak
def test_a_blank_drive_ends_up_with_a_whole_copy(make_cluster):
    cluster = make_cluster()
    kept, *others = cluster.nodes
    contents = fill(kept, "v", 64 * MIB)
    kept.stop()
    kept.drives[0].unlink()
    with open(kept.drives[0], "wb") as blank:
        blank.truncate(512 * MIB)
    kept.start()
    cluster.wait_healthy()
    for node in others:
        node.stop()
        node.drives[0].unlink()
        node.start()
    check(kept, "v", contents)
