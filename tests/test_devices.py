"""Block devices as drives, and a drive that hangs. These tests make loop devices, which takes root."""

import pytest
from data import check, fill
from devices import frozen, needs_loop_devices
from harness import MIB, wait_for
from load import Load

pytestmark = needs_loop_devices


def test_a_block_device_gets_discards(make_loop, make_node):
    device, backing = make_loop(512 * MIB)
    node = make_node(drives=0, flags=["--drive", device])
    kept = fill(node, "kept")
    fill(node, "v", 128 * MIB)
    allocated = backing.stat().st_blocks * 512
    assert allocated >= 128 * MIB

    handle = node.connect("v")
    handle.trim(128 * MIB, 0)
    # The loop driver turns a discard into a hole in its file.
    wait_for(lambda: backing.stat().st_blocks * 512 <= allocated - 64 * MIB, "discards")
    node.kill()
    check(node.start(), "kept", kept)


def test_a_mounted_device_is_refused_even_with_wipe(make_loop, make_node, tmp_path):
    device, _ = make_loop(128 * MIB, mount_on=tmp_path / "mounted")
    assert "in use" in make_node().refuses("drive", "add", f"{device},wipe")


@pytest.mark.soak
def test_io_goes_on_while_one_of_three_drives_hangs(make_loop, make_node, tmp_path):
    mount_point = tmp_path / "mounted"
    make_loop(1024 * MIB, mount_on=mount_point)
    slow = mount_point / "slow.img"
    node = make_node(drives=2, flags=["--drive", f"{slow},size=512M"])
    load = Load(node, "v")

    def hang():
        with frozen(mount_point):
            wait_for(lambda: node.drive(slow)["state"] == "stalled", "the stall to be noticed")
            goal = load.acknowledged + 2000
            wait_for(lambda: load.acknowledged >= goal, "I/O to go on")
            return node.run("status", check=False)

    status = load.during(hang)
    assert status.returncode == 1
    assert f"({slow}) has stopped answering" in status.stdout

    node.wait_protected()
    node.stop()
    for path in node.drives:
        path.unlink()
    node.start()
    load.verify()
