"""A node's directory is lost, or put back from a backup."""

import shutil

from data import check, fill


def recover(node, *more):
    return node.json("recover", "--drive", *node.drives, *more)


def start_recovered(node):
    """The drives give back everything but the settings."""
    return node.start("--nbd-port", node.nbd_port, "--admin-port", node.admin_port)


def test_recover_rebuilds_a_lost_directory(node):
    contents = fill(node, "v", copies=2)
    node.run("snapshot", "create", "v@s")
    node.run("clone", "v@s", "c")
    node.run("volume", "rename", "c", "renamed")
    before = node.status()
    node.kill()
    shutil.rmtree(node.dir)

    message = node.refuses("up", *node.first_flags())
    assert "recover" in message
    recovered = recover(node)
    assert (recovered["cluster_id"], recovered["drives_found"]) == (before["cluster_id"], 3)
    assert recovered["generation"] > before["generation"]

    start_recovered(node).wait_protected()
    assert node.pool("copies2")["copies"] == 2
    for export in ["v", "v@s", "renamed"]:
        check(node, export, contents)
    more = fill(node, "new")
    check(node.restart(), "new", more)


def test_recover_bears_a_lost_drive_too(node):
    contents = fill(node, "v")
    node.kill()
    shutil.rmtree(node.dir)
    lost = node.drives.pop()
    lost.unlink()
    assert recover(node)["drives_missing"] == [str(lost)]
    check(start_recovered(node), "v", contents)


def test_an_old_copy_of_the_directory_is_refused(node):
    early = fill(node, "early")
    node.stop()
    backup = shutil.copytree(node.dir, node.root / "backup")
    late = fill(node.start(), "late")
    node.stop()
    shutil.rmtree(node.dir)
    shutil.copytree(backup, node.dir)

    # Twice: being refused must not make the old state look current.
    for _ in range(2):
        assert "varve recover" in node.refuses("up")
    recover(node)
    node.start()
    check(node, "early", early)
    check(node, "late", late)


def test_recover_refuses_what_it_should_not_touch(node):
    contents = fill(node, "v")
    assert "in use" in node.refuses("recover", "--drive", *node.drives)
    node.stop()
    blank, absent = node.root / "blank.img", node.root / "absent.img"
    with open(blank, "wb") as file:
        file.truncate(64 << 20)
    for drive in [blank, absent, f"{node.drives[0]},wipe"]:
        node.refuses("recover", "--drive", drive)
    assert "--drive" in node.refuses("recover")
    assert not absent.exists()
    check(node.start(), "v", contents)
