"""Damaged, lost and swapped drives."""

import nbd
import pytest
from data import CHUNK, check, fill, scribble
from harness import MIB, wait_for


@pytest.fixture
def node(make_node):
    """Small drives, which are quick to overwrite."""
    return make_node(drive_size="256M")


def fullest(node):
    """The path of the drive with the most data."""
    drive = max(node.status()["drives"], key=lambda drive: drive["held_bytes"])
    return next(path for path in node.drives if str(path) == drive["path"])


def problem_codes(node):
    return {problem["code"] for problem in node.status()["health"]["problems"]}


def test_garbage_over_a_running_drive_changes_no_read(node):
    contents = fill(node, "v", copies=2)
    # After a restart nothing is cached, and every byte written is on record.
    node.restart()
    victim = fullest(node)
    scribble(victim)
    check(node, "v", contents)
    node.run("scrub", "--wait")
    assert node.json("scrub", "--wait")["damaged"] == 0
    node.kill()
    check(node.start(), "v", contents)


def test_scrub_finds_and_repairs_damage_that_nobody_read(node):
    contents = fill(node, "v", copies=2)
    node.restart()
    first = fullest(node)
    scribble(first, start=MIB)
    scrub = node.json("scrub", "--wait")
    assert scrub["damaged"] > 0
    assert (scrub["unrepaired"], scrub["lost_blocks"]) == (0, 0)

    # The repair is real if the data now outlives another drive.
    scribble(next(path for path in node.drives if path != first), start=MIB)
    check(node, "v", contents)


@pytest.mark.parametrize("start", [0, MIB], ids=["with its label", "after its label"])
def test_garbage_over_a_stopped_drive_changes_no_read(node, start):
    contents = fill(node, "v", copies=2)
    victim = fullest(node)
    node.kill()
    scribble(victim, start)
    node.start()
    if start == 0:
        assert {"drive_missing", "stray_path"} <= problem_codes(node)
    check(node, "v", contents)
    node.run("scrub", "--wait")
    wait_for(lambda: node.pool("copies2")["degraded_bytes"] == 0, "the repair")

    node.stop()
    next(path for path in node.drives if path != victim).unlink()
    check(node.start(), "v", contents)


def test_damage_to_every_copy_is_an_error_and_never_wrong_bytes(make_node):
    node = make_node(drives=1, drive_size="256M")
    contents = fill(node, "v")
    node.restart()
    target = contents[5 * MIB : 5 * MIB + 64]
    with open(node.drives[0], "r+b") as drive:
        image = drive.read()
        at = image.index(target)
        while at >= 0:
            drive.seek(at)
            drive.write(bytes(64))
            at = image.find(target, at + 1)

    handle = node.connect("v")
    with pytest.raises(nbd.Error) as failure:
        handle.pread(4096, 5 * MIB)
    assert failure.value.errno == "EIO"
    assert handle.pread(CHUNK, 8 * MIB) == contents[8 * MIB : 8 * MIB + CHUNK]
    scrub = node.run("scrub", "--wait", check=False)
    assert scrub.returncode == 1 and "damaged on every copy" in scrub.stdout
    assert node.run("status", check=False).returncode == 1
    assert "data_lost" in problem_codes(node)


def test_drives_are_known_by_their_contents_when_paths_swap(node):
    contents = fill(node, "v", copies=2)
    a, b, _ = node.drives
    ids = node.drive(a)["id"], node.drive(b)["id"]
    node.stop()
    aside = a.rename(node.root / "aside")
    b.rename(a)
    aside.rename(b)
    node.start()

    assert (node.drive(b)["id"], node.drive(a)["id"]) == ids
    check(node, "v", contents)
    status = node.json("status")
    assert not status["strays"] and status["counters"]["rebuilt_bytes"] == 0


def test_a_missing_drive_degrades_the_pool_until_it_returns(node):
    contents = fill(node, "v")
    path = node.drives[1]
    number = node.drive(path)["id"]
    node.stop()
    aside = path.rename(node.root / "aside")
    node.start()

    assert f"Drive {number} ({path}) is missing" in node.output()
    status = node.run("status", check=False)
    assert status.returncode == 1
    assert f"Drive {number} ({path}) is missing" in status.stdout
    assert f"varve drive replace {number}" in status.stdout
    assert not path.exists()
    check(node, "v", contents)
    written_meanwhile = fill(node, "w")

    assert node.json("drive", "add", aside.rename(path))["id"] == number
    node.wait_protected()
    node.stop()
    node.drives[0].unlink()
    node.drives[2].unlink()
    node.start()
    check(node, "v", contents)
    check(node, "w", written_meanwhile)


def test_after_a_swap_for_a_blank_drive_the_pool_survives_all_that_it_should(node):
    contents = fill(node, "v")
    blank, *others = node.drives
    old = node.drive(blank)["id"]
    node.stop()
    with open(blank, "wb") as file:
        file.truncate(256 * MIB)
    node.start()
    node.wait_protected()
    assert any(drive["id"] != old and drive["path"] == str(blank) for drive in node.status()["drives"])
    node.kill()
    for path in others:
        path.unlink()
    check(node.start(), "v", contents)


def test_a_volume_without_any_drive_is_offline_until_they_return(node):
    contents = fill(node, "v", copies=2)
    node.stop()
    aside = [path.rename(path.with_suffix(".aside")) for path in node.drives]
    node.start()
    assert "offline" in node.run("volume", "list").stdout
    assert node.run("status", check=False).returncode == 1
    assert "pool_offline" in problem_codes(node)

    for moved, path in zip(aside, node.drives, strict=True):
        node.run("drive", "add", moved.rename(path))
    node.wait_protected()
    check(node, "v", contents)
