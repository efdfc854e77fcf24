"""Adding, draining and replacing drives, and drives that must be refused."""

import os

import pytest
from data import check, fill, noise
from harness import MIB, wait_for
from load import Load


def paths(node):
    return {drive["path"] for drive in node.json("drive", "list")["drives"]}


def test_add_drain_and_replace_while_serving(node):
    resting = fill(node, "resting", copies=2)
    load = Load(node, "busy", copies=2)
    a, b, c = node.drives
    d, e = node.root / "d.img", node.root / "e.img"

    def reshape():
        node.run("drive", "add", f"{d},size=512M,sparse")
        assert "has left" in node.run("drive", "drain", a, "--wait").stdout
        a.unlink()
        node.run("drive", "replace", node.drive(b)["id"], f"{e},size=512M,sparse", "--wait")
        b.unlink()

    load.during(reshape)
    assert paths(node) == {str(c), str(d), str(e)}
    node.wait_protected()
    node.kill()
    node.start()
    # Data may still be spreading to the new drives, which is no fault, and ends.
    assert {problem["code"] for problem in node.json("status")["health"]["problems"]} <= {"data_moving"}
    wait_for(lambda: node.json("status")["health"]["problems"] == [], "the data to settle")
    check(node, "resting", resting)
    load.verify()


def test_a_drain_goes_on_after_a_kill(make_node):
    node = make_node(drives=4)
    contents = fill(node, "v")
    node.run("drive", "drain", node.drives[0])
    node.kill()
    node.start()
    wait_for(lambda: node.drive(node.drives[0]) is None, "the drive to leave")
    node.drives[0].unlink()
    check(node.restart(), "v", contents)


def test_a_missing_drive_can_be_removed(make_node):
    node = make_node(drives=4)
    contents = fill(node, "v")
    node.stop()
    node.drives[0].unlink()
    node.start()
    node.run("drive", "remove", node.drives[0])
    assert paths(node) == set(map(str, node.drives[1:]))
    node.wait_protected()
    check(node, "v", contents)


def test_a_drive_that_a_pool_needs_is_not_drained(node):
    contents = fill(node, "v", copies=3)
    assert "copies3" in node.refuses("drive", "remove", node.drives[0])
    assert node.drive(node.drives[0])["state"] == "up"
    check(node, "v", contents)


def test_the_default_pool_follows_the_number_of_drives(make_node):
    node = make_node(drives=1)
    contents = fill(node, "v")
    second = node.root / "second.img"
    node.run("drive", "add", f"{second},size=512M,sparse")
    assert node.pool("default")["copies"] == 2
    node.wait_protected()
    assert "keeps only 1 copy" in node.run("drive", "remove", node.drives[0]).stderr
    node.refuses("drive", "remove", second)
    check(node, "v", contents)


def test_a_drain_can_be_cancelled(make_node):
    node = make_node(drives=2)
    contents = fill(node, "v", copies=1)
    node.stop()
    aside = node.drives[0].rename(node.root / "aside")
    node.start()
    # Its only copies are out of reach, so the drain cannot end.
    assert node.json("drive", "drain", node.drives[0])["draining"]
    assert not node.json("drive", "drain", node.drives[0], "--cancel")["draining"]
    assert node.json("drive", "add", aside.rename(node.drives[0]))["state"] == "up"
    node.wait_protected()
    check(node, "v", contents)


@pytest.mark.soak
def test_waiting_for_a_drain_that_cannot_end_gives_up(make_node):
    node = make_node(drives=2)
    fill(node, "v", 128 * MIB, copies=1)
    lost = max(node.status()["drives"], key=lambda drive: drive["held_bytes"])
    node.stop()
    os.unlink(lost["path"])
    node.start()
    assert "cannot move now" in node.refuses("drive", "remove", lost["id"])
    assert node.drive(lost["path"])


def test_drives_are_named_by_id_path_or_link(node):
    new = node.json("drive", "add", "odd,, \x1b[31m名.img,size=64 MB,class=hdd", cwd=node.root)
    path = node.root / "odd, \x1b[31m名.img"
    assert (new["path"], new["class"], path.stat().st_size) == (str(path), "hdd", 64 * MIB)
    assert path.stat().st_blocks * 512 >= 64 * MIB, "a file stays allocated unless it is sparse"
    listing = node.run("drive", "list").stdout
    assert "名.img" in listing and "\x1b" not in listing + node.run("status").stdout + node.log()

    (node.root / "link").symlink_to(path)
    assert node.json("drive", "remove", "link", cwd=node.root) == {"id": new["id"], "draining": False}
    for name in [new["id"], path, "", "4294967296"]:
        assert "no drive" in node.refuses("drive", "drain", name)


def test_bad_drives_are_refused_and_leave_nothing_behind(node):
    new = node.root / "new.img"
    os.mkfifo(node.root / "fifo")
    before = sorted(node.root.iterdir())
    for spec in [
        f"{new},sise=1G",
        f"{new},size=1M",
        f"{new},size=15E",
        node.root,
        node.root / "fifo",
        new / "x",
    ]:
        node.refuses("drive", "add", spec)
    node.refuses("drive", "replace", 99, f"{new},size=64M")
    assert sorted(node.root.iterdir()) == before
    assert len(paths(node)) == 3


def test_wipe_spares_a_member(node):
    contents = fill(node, "v", copies=1)
    node.run("drive", "add", f"{node.drives[0]},wipe", check=False)
    node.restart(*(flag for path in node.drives for flag in ("--drive", f"{path},wipe")))
    assert len(paths(node)) == 3
    check(node, "v", contents)


@pytest.mark.parametrize("command", [("up", "--drive"), ("drive", "add")], ids=" ".join)
def test_foreign_content_is_refused_unless_wiped(node, command):
    foreign = node.root / "photos.img"
    contents = noise("photos", MIB) + bytes(63 * MIB)
    foreign.write_bytes(contents)
    if command[0] == "up":
        node.stop()
    message = node.refuses(*command, foreign)
    assert str(foreign) in message and "wipe" in message
    assert foreign.read_bytes().startswith(contents)

    if command[0] == "up":
        node.start("--drive", f"{foreign},wipe")
    else:
        node.run(*command, f"{foreign},wipe")
    assert node.drive(foreign)["state"] == "up"


def test_another_nodes_drive_is_refused(make_node):
    ours, theirs = make_node(), make_node(drives=1)
    contents = fill(theirs, "v")
    drive = theirs.drives[0]
    assert "in use" in ours.refuses("drive", "add", f"{drive},wipe")
    theirs.stop()
    assert "cluster" in ours.refuses("drive", "add", drive)
    check(theirs.start(), "v", contents)
