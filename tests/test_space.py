"""A full pool, and getting space back."""

import nbd
from data import CHUNK, assert_same, fill, noise
from harness import GIB, MIB, wait_for

NOISE = noise("space", 2 * CHUNK)


def chunk_at(offset):
    """Different for each offset, without the cost of fresh noise."""
    shift = offset // CHUNK
    return NOISE[shift : shift + CHUNK]


def try_write(handle, offset):
    try:
        handle.pwrite(chunk_at(offset), offset)
    except nbd.Error as error:
        assert error.errno == "ENOSPC"
        return False
    return True


def write_until_full(handle, offset=0):
    while try_write(handle, offset):
        offset += CHUNK
    return offset


def write_once_there_is_room(handle, offsets):
    for offset in offsets:
        wait_for(lambda offset=offset: try_write(handle, offset), "writes to resume")


def assert_written(handle, offsets):
    for offset in offsets:
        assert_same(handle.pread(CHUNK, offset), chunk_at(offset), f"the chunk at {offset}")


def test_a_full_pool_says_so_and_recovers(make_node):
    node = make_node(drive_size="1G", sparse=False)
    ballast = fill(node, "ballast", 128 * MIB, copies=2)
    node.create_volume("v", "4G", copies=2)
    handle = node.connect("v")

    end = write_until_full(handle)
    assert len(ballast) + end >= 0.8 * (3 * GIB / 2)
    status_when_full = node.run("status", check=False).stdout
    assert_written(handle, range(0, end, CHUNK))

    # A takeover must not need the space that writes have run out of.
    node.kill()
    handle = node.start().connect("v")
    handle.trim(128 * MIB, 0)
    after_trim = range(2 * GIB, 2 * GIB + 64 * MIB, CHUNK)
    write_once_there_is_room(handle, after_trim)

    second_end = write_until_full(handle, after_trim.stop)
    node.run("volume", "delete", "ballast")
    after_delete = range(3 * GIB, 3 * GIB + 64 * MIB, CHUNK)
    write_once_there_is_room(handle, after_delete)

    assert handle.pread(CHUNK, 0) == bytes(CHUNK)
    for offsets in [range(128 * MIB, end, CHUNK), range(2 * GIB, second_end, CHUNK), after_delete]:
        assert_written(handle, offsets)
    assert "Pool copies2 is full" in status_when_full


def test_a_sparse_drive_file_shrinks_when_a_volume_is_deleted(make_node):
    node = make_node(drives=1)
    fill(node, "v", 128 * MIB)

    def allocated():
        return node.drives[0].stat().st_blocks * 512

    assert allocated() >= 128 * MIB
    used = node.status()["raw_used_bytes"]
    node.run("volume", "delete", "v")
    wait_for(lambda: node.status()["raw_used_bytes"] <= used - 64 * MIB, "the space to be freed")
    wait_for(lambda: allocated() < 96 * MIB, "holes in the file")
