"""The LUNs of old arrays as protected drives."""

import os

import pytest
from data import check, fill
from devices import system
from harness import MIB, once_detached, wait_for

ON_ARRAYS = ["pool", "create", "old", "--protect", "copies:1", "--class", "protected"]


def lun(node, name="lun"):
    path = node.root / f"{name}.img"
    return path, f"{path},size=512M,sparse,protected"


def test_a_lun_holds_a_pool_of_its_own_and_is_drained(make_node):
    node = make_node(drives=2)
    path, spec = lun(node)
    assert "class protected" in node.refuses(*ON_ARRAYS)
    before = node.pool("default")
    node.run("drive", "add", spec)
    after = node.pool("default")
    assert (after["copies"], after["nominal_bytes"]) == (2, before["nominal_bytes"])
    assert "there are 2" in node.refuses("pool", "create", "three", "--protect", "copies:3")
    ordinary = fill(node, "ordinary")
    assert node.drive(path)["held_bytes"] == 0

    assert "survives what their array does, but is offline without" in node.run(*ON_ARRAYS).stdout
    assert "as its array does" in node.run("pool", "list").stdout
    node.run("volume", "move", "ordinary", "--pool", "old")
    node.run("snapshot", "create", "ordinary@then")
    wait_for(lambda: node.drive(path)["held_bytes"] >= len(ordinary), "the data to be counted on the LUN")
    node.wait_protected()
    assert node.status()["health"]["summary"].startswith("Healthy")
    assert "pool_single_copy" not in node.problems()
    kept = fill(node, "kept")

    # Without its path, only its own pool suffers, and status says so.
    node.stop()
    path.rename(node.root / "away")
    node.start()
    assert node.run("status", check=False).returncode == 1
    assert (
        "pool old" in node.problems()["pool_offline"]
        and "pool default" not in node.problems()["pool_offline"]
    )
    check(node, "kept", kept)
    (node.root / "away").rename(path)
    node.wait_protected()
    check(node, "ordinary", ordinary)

    assert "move its volumes" in node.refuses("drive", "remove", path)
    once_detached(node, "volume", "move", "ordinary", "--pool", "default")
    node.run("pool", "delete", "old")
    node.run("drive", "remove", path)
    node.wait_protected()
    node.stop()
    # The data has ordinary protection again.
    os.unlink(path)
    os.unlink(node.drives[0])
    node.start()
    check(node, "ordinary", ordinary)
    check(node, "ordinary@then", ordinary)


def test_no_drive_becomes_protected_or_ordinary_by_accident(make_node):
    node = make_node(drives=0, start=False)
    path, spec = lun(node)
    assert "an ordinary --drive" in node.refuses(
        "up", *node.first_flags(), "--rpcbind", "off", "--drive", spec
    )
    plain = node.root / "plain.img"
    node.start("--drive", spec, "--drive", f"{plain},size=512M,sparse")
    assert (node.drive(path)["class"], node.pool("default")["copies"]) == ("protected", 1)
    assert "pool default keeps" in node.refuses("drive", "remove", plain)
    assert "cannot replace" in node.refuses("drive", "replace", plain, lun(node, "other")[1])
    assert "only one" in node.refuses("drive", "add", f"{spec},class=hdd")
    node.stop()
    assert "joined as an ordinary" in node.refuses("up", "--rpcbind", "off", "--drive", f"{plain},protected")
    assert "joined as a protected" in node.refuses("up", "--rpcbind", "off", "--drive", f"{path},class=hdd")
    os.truncate(path, 0)
    os.truncate(path, 512 * MIB)
    node.start()
    assert "only you can say" in node.problems()["stray_path"] and len(node.status()["drives"]) == 2
    assert "only you can say" in node.refuses("drive", "add", path)
    number = node.drive(plain)["id"]
    node.stop()
    away = plain.rename(node.root / "away.img")
    node.start("--drive", path, "--drive", f"{node.root / 'more.img'},size=512M,sparse")
    assert "only you can say" in node.problems()["stray_path"]
    node.run("drive", "add", f"{plain},size=512M,sparse,protected")
    node.run("drive", "add", away)
    assert (node.drive(away)["id"], node.drive(away)["state"]) == (number, "up")


def test_two_nodes_never_have_one_lun(make_cluster):
    first, second, third = make_cluster().nodes
    path, spec = lun(third)
    third.run("drive", "add", spec)
    # A copy stands for the second node's own path to the LUN, which no lock on the first's guards.
    other = lun(second, "same")[0]
    system("cp", "--sparse=always", path, other)
    assert "may still be writing" in second.refuses("drive", "add", other)
    third.stop()
    second.run("drive", "add", other)
    third.start("--drive", spec)
    assert "has now" in third.problems()["stray_path"]
    assert third.drive(other)["class"] == "protected"


@pytest.mark.soak
def test_one_lun_takes_the_place_of_another(make_node):
    node = make_node(drives=1)
    (first, spec), (second, other) = lun(node), lun(node, "second")
    node.run("drive", "add", spec)
    node.run(*ON_ARRAYS)
    data = fill(node, "v", pool="old")
    node.run("drive", "replace", first, other, "--wait")
    assert node.drive(second)["held_bytes"] >= len(data) and node.drive(node.drives[0])["held_bytes"] == 0
    check(node, "v", data)


@pytest.mark.soak
def test_another_node_takes_the_lun_of_one_that_has_died(make_cluster):
    first, second, third = make_cluster().nodes
    path, spec = lun(third)
    third.run("drive", "add", spec)
    first.run(*ON_ARRAYS)
    create = ["volume", "create", "early", "1M", "--pool", "old"]
    wait_for(lambda: first.run(*create, check=False).returncode == 0, "the other nodes to reach the LUN")
    data, ordinary = fill(first, "v", pool="old"), fill(first, "ordinary")
    third.kill()
    wait_for(
        lambda: {"pool_offline", "data_unreachable"} & first.problems().keys(), "the loss to be reported"
    )
    check(first, "ordinary", ordinary)
    wait_for(lambda: second.run("drive", "add", path, check=False).returncode == 0, "the lease to lapse")
    check(first, "v", data)
    assert first.drive(path)["class"] == "protected"
