"""Pools on a real Ceph cluster, and cold tiers on its S3 gateway."""

import signal

import nbd
import pytest
from ceph import Ceph
from client import Client
from data import check, fill
from harness import free_port, once_detached, wait_for
from pools import check_all, conform, tier, use_every_feature, wait_converted


@pytest.fixture
def ceph(tmp_path):
    """Name it before `make_node`, so that nodes start in its network and end first."""
    with Ceph(tmp_path / "ceph") as cluster:
        yield cluster


def test_a_pool_on_ceph(ceph, make_node, tmp_path):
    conform(tmp_path / "conform", "ceph", ceph.conf, "rep2")
    node, others = make_node(), ceph.objects("rep2")
    on_ceph = ["pool", "create", "p", "--ceph", ceph.conf, "--ceph-pool"]
    assert "has no pool absent" in node.refuses(*on_ceph, "absent")
    node.run(*on_ceph, "rep2")
    assert "set that on the Ceph pool" in node.refuses("pool", "set", "p", "--protect", "copies:2")
    expected = use_every_feature(node, "p")
    assert len(ceph.objects("rep2")) > len(others)
    assert node.status()["raw_used_bytes"] < len(expected["v"])
    assert "found 0 damaged" in node.run("scrub", "--wait").stdout

    with Client(node, "moving") as client:
        node.run("volume", "move", "moving", "--pool", "p")
        client.advance()
        ceph.signal_osds(signal.SIGSTOP)
        try:
            wait_for(lambda: "ceph_unreachable" in node.problems(), "the outage to be reported")
        finally:
            ceph.signal_osds(signal.SIGCONT)
    node.wait_protected()
    check_all(node, expected)

    for volume in ["moving", "twin", "v"]:
        once_detached(node, "volume", "delete", volume, "--force", "--with-snapshots")
    node.run("pool", "delete", "p")
    assert sorted(ceph.objects("rep2")) == sorted(others)


def test_a_cold_tier(ceph, make_node, tmp_path):
    ceph.start_gateway()
    conform(tmp_path / "conform", "copies:2", "cold", ceph.create_bucket("conform"), ceph.credentials)
    node, url = make_node(), ceph.create_bucket("cold")
    create = ["pool", "create", "p", "--protect", "ec:2+1", "--cold-after", "1s", "--cold-credentials"]
    assert "NoSuchBucket" in node.refuses(*create, ceph.credentials, "--cold", url + "-absent")
    wrong = tmp_path / "wrong"
    wrong.write_text(ceph.credentials.read_text().replace("peersecret", "hush"))
    assert "403" in node.refuses(*create, wrong, "--cold", url)
    node.run(*create, ceph.credentials, "--cold", url + "/some/prefix")
    expected = use_every_feature(node, "p")
    wait_converted(node, "p", "cold")
    assert ceph.keys("cold") and all(key.startswith("some/prefix/") for key in ceph.keys("cold"))
    check_all(node.restart(), expected)

    ceph.kill_gateway()
    node.restart()
    expected["new"] = fill(node, "new", pool="p")
    check(node, "new", expected["new"])
    with pytest.raises(nbd.Error):
        check(node, "v", expected["v"])
    wait_for(lambda: "cold_unreachable" in node.problems(), "the outage to be reported")
    ceph.start_gateway()
    wait_for(lambda: "cold_unreachable" not in node.problems(), "the outage to end")
    check_all(node, expected)

    node.run("pool", "set", "p", "--cold-after", "never")
    wait_for(lambda: tier(node, "p", "cold")["stored_bytes"] == 0, "the data to come back")
    wait_for(lambda: not ceph.keys("cold"), "the bucket to be emptied")
    check_all(node, expected)


def test_what_cannot_be_reached_gets_a_clear_error(make_node, tmp_path, monkeypatch):
    conf, keys = tmp_path / "ceph.conf", tmp_path / "keys"
    conf.write_text(f"[global]\nmon host = v2:127.0.0.1:{free_port()}\nauth client required = none\n")
    keys.write_text("aws_access_key_id = a\naws_secret_access_key = b\n")
    node, on_ceph = make_node(), ["pool", "create", "p", "--ceph-pool", "rep2", "--ceph"]
    assert "cannot be read" in node.refuses(*on_ceph, tmp_path / "absent.conf")
    assert "cannot connect to the Ceph cluster" in node.refuses(*on_ceph, conf)

    cold = ["pool", "create", "p", "--protect", "copies:2", "--cold-credentials", keys, "--cold"]
    assert "the cold tier at" in node.refuses(*cold, f"http://127.0.0.1:{free_port()}/bucket")
    for url in ["", "bucket", "ftp://127.0.0.1/bucket", "http://127.0.0.1", "http://a:b@127.0.0.1/bucket"]:
        node.refuses(*cold, url)

    monkeypatch.setenv("VARVE_LIBRADOS", str(tmp_path / "absent.so"))
    assert "install the package librados2" in node.restart().refuses(*on_ceph, conf)
    assert [pool["name"] for pool in node.json("pool", "list")["pools"]] == ["default"]
