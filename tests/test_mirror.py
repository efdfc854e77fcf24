"""Peers and mirrors, between two real clusters."""

import itertools
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import nbd
import pytest
from botocore.exceptions import ClientError
from cluster import Cluster
from conftest import discard
from data import check, fill, noise
from datasets import Volume, one_of_each
from harness import MIB, once_detached, wait_for
from network import Loopback
from nfs import NfsError


def pair(near, far):
    invitation = far.json("peer", "invite", "near")["invitation"]
    near.run("peer", "add", "far", "-", input=invitation)
    return invitation


def mirror(node, name):
    return node.json("mirror", "show", name)


def metrics(node):
    token = (node.dir / "admin.token").read_text().strip()
    url = f"http://{node.listen}:{node.admin_port}/metrics"
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read().decode()


@pytest.fixture
def make_sites(tmp_path):
    """Makes two clusters of `size` nodes, which are peers."""
    with ExitStack() as undo:

        def make(size):
            network = undo.enter_context(Loopback())
            sites = [Cluster(tmp_path / name, network) for name in ("near", "far")]
            for site in sites:
                undo.callback(discard, site.ever_made)
                for _ in range(size):
                    site.add()
            for site in sites:
                site.wait_healthy()
            pair(sites[0].nodes[0], sites[1].nodes[0])
            return sites

        yield make


@pytest.mark.parametrize("size", [1, pytest.param(3, marks=pytest.mark.soak)])
def test_the_second_site_takes_over_from_one_that_is_killed_and_service_returns(make_sites, size):
    first, second = make_sites(size)
    near, far = first.nodes[-1], second.nodes[-1]
    datasets, is_killed = one_of_each(near), threading.Event()
    for dataset in datasets:
        near.run("mirror", "create", dataset.name, "far", "--every", "1s", "--wait")
    began = [mirror(far, dataset.name)["snapshot"] for dataset in datasets]

    def churn(dataset):
        with suppress(Exception):
            for seed in itertools.count():
                dataset.change(seed)
                is_killed.wait(0.2)
        assert is_killed.is_set()

    with ThreadPoolExecutor(3) as pool:
        loads = [pool.submit(churn, dataset) for dataset in datasets]
        try:
            for dataset, old in zip(datasets, began, strict=True):
                wait_for(
                    lambda name=dataset.name, old=old: mirror(far, name)["snapshot"] != old,
                    "a round under load",
                )
        finally:
            is_killed.set()
            first.kill(first.nodes)
    assert all(load.exception() is None for load in loads)

    last = [far.json("mirror", "promote", dataset.name)["snapshot"] for dataset in datasets]
    promoted = [dataset.at(far).admit() for dataset in datasets]
    held = [dataset.contents() for dataset in promoted]
    for dataset in promoted:
        dataset.change("at the second site")

    first.start(first.nodes)
    first.wait_healthy()
    assert [dataset.contents_at(name) for dataset, name in zip(datasets, last, strict=True)] == held
    for dataset, other in zip(datasets, promoted, strict=True):
        dataset.change("unaware")
        for node in (near, far):
            wait_for(lambda node=node, name=dataset.name: mirror(node, name)["diverged"], "the split to show")
        assert dataset.name in near.problems()["mirror_diverged"]
        unaware, served = dataset.contents(), other.contents()
        [kept] = near.json("mirror", "rejoin", dataset.name, "--force")["kept_snapshots"]
        once_detached(far, "mirror", "switch", dataset.name)
        assert (mirror(near, dataset.name)["role"], mirror(far, dataset.name)["role"]) == (
            "primary",
            "replica",
        )
        assert (dataset.contents(), dataset.contents_at(kept)) == (served, unaware)
        dataset.change("home again")
        synced = near.json("mirror", "sync", dataset.name)["snapshot"]
        assert other.contents_at(mirror(far, dataset.name)["snapshot"]) == dataset.contents(), synced
    assert not any(code.startswith("mirror") for node in (near, far) for code in node.problems())


def test_a_replica_follows_its_primary_and_takes_no_writes(make_node):
    near, far = make_node(drives=1), make_node(drives=1)
    pair(near, far)
    volume, share, bucket = datasets = one_of_each(near)
    monday = volume.snapshot("monday")
    for dataset in datasets:
        near.run("mirror", "create", dataset.name, "far", "--every", "1d", "--wait")
    # The gateway has the old snapshot open when the new one arrives.
    assert bucket.at(far).contents() == bucket.contents()
    for dataset in (volume, bucket):
        dataset.change("second")
        near.run("mirror", "sync", dataset.name)
        assert dataset.at(far).contents() == dataset.contents()
    assert volume.at(far).contents_at("monday") == monday

    with pytest.raises(nbd.Error):
        volume.at(far).change("refused")
    with pytest.raises(ClientError):
        bucket.at(far).change("refused")
    with pytest.raises(NfsError):
        share.at(far).change("refused")
    far.run("share", "allow", "share", "--add", "192.0.2.0/24")
    assert far.json("share", "key", "create", "share", "standby")
    assert "replica" in far.refuses("snapshot", "create", "volume@mine")
    assert "switch" in far.refuses("mirror", "promote", "volume")
    assert "replica here" in far.refuses("mirror", "switch", "volume")
    assert "cannot be deleted" in near.refuses(
        "snapshot", "delete", f"volume@{mirror(near, 'volume')['snapshot']}"
    )
    assert "mirrored" in near.refuses("volume", "rename", "volume", "other")
    client = near.connect("volume")
    assert "in use" in near.refuses("mirror", "switch", "volume")
    client.shutdown()

    # An idle mirror takes no snapshot, and deletions follow.
    near.run("snapshot", "delete", "volume@monday")
    [own] = volume.snapshots()
    assert near.json("mirror", "sync", "volume")["snapshot"] == own
    assert volume.snapshots() == volume.at(far).snapshots() == [own]
    assert [found["lag_seconds"] is not None for found in far.status()["mirrors"]] == [True] * 3
    assert 'varve_mirror_lag_seconds{dataset="volume",peer="near",role="replica"}' in metrics(far)

    far.stop()
    assert "cannot reach" in near.refuses("mirror", "switch", "volume")
    volume.change("while it is away")
    assert "volume" in near.problems()["mirror_failing"]
    far.start()
    once_detached(near, "mirror", "switch", "volume")
    assert volume.at(far).contents() == volume.contents()
    far.run("mirror", "delete", "bucket")
    bucket.at(far).change("on its own")
    assert "no end of this mirror" in near.refuses("mirror", "sync", "bucket")


def test_the_way_back_sends_only_what_has_changed(make_node):
    near, far = make_node(drives=1), make_node(drives=1)
    pair(near, far)
    contents = fill(near, "db", 16 * MIB)
    assert near.json("mirror", "create", "db", "far", "--as", "db-copy", "--wait")["sent_bytes"] > 16 * MIB
    far.run("mirror", "promote", "db-copy", "--force")
    far.connect("db-copy").pwrite(noise("new", MIB), 0)
    assert near.json("mirror", "rejoin", "db", "--force")["kept_snapshots"] == []
    assert MIB < far.json("mirror", "sync", "db-copy")["sent_bytes"] < MIB + MIB // 16
    assert far.json("mirror", "switch", "db-copy", "--force")["sent_bytes"] < MIB // 16
    check(near, "db", noise("new", MIB) + contents[MIB:])


def test_only_a_peer_is_heard_and_only_about_its_own_replicas(make_node):
    near, far, stranger = (make_node(drives=1) for _ in range(3))
    invitation = pair(near, far)
    assert "works once" in stranger.refuses("peer", "add", "far", invitation)
    assert "no whole invitation" in stranger.refuses("peer", "add", "far", invitation[:-3])
    assert "own invitation" in far.refuses(
        "peer", "add", "self", far.json("peer", "invite", "self")["invitation"]
    )
    assert invitation not in far.run("--json", "audit").stdout + near.run("--json", "audit").stdout

    theirs = fill(far, "db", MIB)
    Volume(near, "db").create()
    assert "no end of this mirror" in near.refuses("mirror", "create", "db", "far")
    assert "absent" in near.refuses("mirror", "create", "db", "far", "--as", "copy", "--pool", "absent")
    assert "no peer" in near.refuses("mirror", "create", "db", "absent")
    assert near.json("mirror", "list")["mirrors"] == []
    check(far, "db", theirs)
    near.run("mirror", "create", "db", "far", "--as", "copy", "--wait")
    assert "--force" in far.refuses("peer", "remove", "near")
    far.run("peer", "remove", "near", "--force")
    assert "does not know this cluster" in near.refuses("mirror", "sync", "db")
    pair(near, far)
    near.run("mirror", "sync", "db")


@pytest.mark.soak
def test_a_first_copy_that_cannot_end_keeps_its_snapshot_and_can_be_given_up(make_node):
    near, far = make_node(drives=1), make_node(drives=1, drive_size="64M")
    pair(near, far)
    fill(near, "db", 72 * MIB)
    near.run("snapshot", "create", "db@old")
    assert "full" in near.refuses("mirror", "create", "db", "far", "--wait")
    assert "cannot be deleted" in near.refuses("snapshot", "delete", "db@old")
    assert len(Volume(near, "db").snapshots()) == 2, "no snapshots pile up"
    near.run("mirror", "delete", "db")
    assert "nothing to serve" in far.refuses("mirror", "promote", "db")
    far.run("mirror", "delete", "db")
    assert far.json("volume", "list")["volumes"] == []
