"""What a block device must get right, seen through NBD. Several of these broke other storage systems."""

import random
from concurrent.futures import ThreadPoolExecutor

import nbd
import pytest
from harness import GIB, KIB, MIB, TIB

BLOCK = 4 * KIB


def data_ranges(handle, offset, length):
    """The (start, end) of everything in a range that block status does not call a hole."""
    ranges = []
    position, end = offset, offset + length

    def note(_context, _offset, entries, _error):
        nonlocal position
        for size, state in zip(entries[::2], entries[1::2], strict=True):
            assert state in (0, nbd.STATE_HOLE | nbd.STATE_ZERO)
            if state == 0:
                start = ranges.pop()[0] if ranges and ranges[-1][1] == position else position
                ranges.append((start, position + size))
            position += size

    while position < end:
        handle.block_status(min(end - position, 2 * GIB), position, note)
    assert position == end
    return ranges


def finish(handle, cookies):
    """Waits for asynchronous requests, and raises if one failed."""
    while handle.aio_in_flight():
        handle.poll(-1)
    assert all(handle.aio_command_completed(cookie) for cookie in cookies)


def start_write(handle, data, offset):
    return handle.aio_pwrite(nbd.Buffer.from_bytearray(bytearray(data)), offset)


def errno_of(call, *arguments):
    with pytest.raises(nbd.Error) as refusal:
        call(*arguments)
    return refusal.value.errno


def test_trimming_all_of_a_volume_that_was_never_written(node):
    node.create_volume("disk", "1G")
    disk = node.connect("disk")
    disk.trim(GIB, 0)
    disk.flush()
    disk.pwrite(b"x" * BLOCK, GIB // 2)
    assert disk.pread(3 * BLOCK, GIB // 2 - BLOCK) == bytes(BLOCK) + b"x" * BLOCK + bytes(BLOCK)


def test_growing_a_volume_leaves_its_snapshot_alone(node):
    node.create_volume("disk", "1G")
    node.connect("disk").pwrite(b"old", GIB - 3)
    node.run("snapshot", "create", "disk@small")
    node.run("volume", "grow", "disk", "2G")

    disk = node.connect("disk")
    assert disk.get_size() == 2 * GIB
    assert disk.pread(BLOCK, 3 * GIB // 2) == bytes(BLOCK)
    disk.pwrite(b"new", 3 * GIB // 2)
    disk.pwrite(b"across", GIB - 2)
    assert disk.pread(3, 3 * GIB // 2) == b"new"
    assert disk.pread(7, GIB - 3) == b"oacross"

    snapshot = node.connect("disk@small")
    assert snapshot.get_size() == GIB
    assert snapshot.pread(3, GIB - 3) == b"old"


def test_trimming_while_a_lost_copy_is_rebuilt(node):
    node.create_volume("disk", "96M", copies=2)
    model = bytearray(random.Random(1).randbytes(96 * MIB))
    disk = node.connect("disk")
    for offset in range(0, len(model), 4 * MIB):
        disk.pwrite(model[offset : offset + 4 * MIB], offset)
    lost = max(node.status()["drives"], key=lambda drive: drive["held_bytes"])
    node.stop()
    lost_path, other_path, _ = sorted(node.drives, key=lambda path: str(path) != lost["path"])
    lost_path.unlink()
    node.start()

    disk = node.connect("disk")
    generator = random.Random(2)
    with ThreadPoolExecutor() as background:
        rebuild = background.submit(node.run, "drive", "remove", lost["id"])
        while not rebuild.done():
            # The second half of each MiB is never trimmed, however long this goes on.
            base, length = generator.randrange(96) * MIB, generator.randrange(1, 16) * BLOCK
            offset = base + generator.randrange(112) * BLOCK
            disk.trim(length, offset)
            model[offset : offset + length] = bytes(length)
            assert disk.pread(MIB, base) == model[base : base + MIB]
        rebuild.result()
    node.wait_protected()

    # With one drive left, every read that needed a rebuilt copy gets it.
    node.stop()
    other_path.unlink()
    node.start()
    disk = node.connect("disk")
    assert all(disk.pread(MIB, at) == model[at : at + MIB] for at in range(0, len(model), MIB))


def test_any_offset_and_length_matches_a_model(node):
    size = 2 * MIB
    node.create_volume("disk", "2M")
    handles = [node.connect("disk") for _ in range(3)]
    model = bytearray(size)
    generator = random.Random(3)
    for _ in range(600):
        # Each change is seen at once through the other connections, with no flush between.
        writer, reader = generator.sample(handles, 2)
        length = generator.choice([1, 511, BLOCK - 1, BLOCK, BLOCK + 1, generator.randrange(1, 300 * KIB)])
        offset = generator.randrange(size - length + 1)
        offset -= generator.choice([0, offset % 512, offset % BLOCK])
        data = bytes(length)
        match generator.randrange(6):
            case 0:
                writer.trim(length, offset)
            case 1:
                writer.zero(
                    length, offset, generator.choice([0, nbd.CMD_FLAG_NO_HOLE, nbd.CMD_FLAG_FAST_ZERO])
                )
            case _:
                data = generator.randbytes(length)
                writer.pwrite(data, offset)
        model[offset : offset + length] = data
        start, end = max(offset - generator.randrange(5000), 0), min(offset + length + 5000, size)
        assert reader.pread(end - start, start) == model[start:end]

    node.kill()
    node.start()
    disk = node.connect("disk")
    assert disk.pread(size, 0) == model
    for start, end in data_ranges(disk, 0, size):
        model[start:end] = bytes(end - start)
    assert not any(model), "data was called a hole"


def test_concurrent_writes_inside_one_block_all_land(node):
    node.create_volume("disk", "1M")
    handles = [node.connect("disk") for _ in range(4)]
    generator = random.Random(4)
    for piece in (512, 100, 1000):
        expected = bytearray(generator.randbytes(128 * piece))
        offsets = generator.sample(range(0, len(expected), piece), 128)
        cookies = [[] for _ in handles]
        for turn, offset in enumerate(offsets):
            handle, started = handles[turn % 4], cookies[turn % 4]
            if turn % 7:
                started.append(start_write(handle, expected[offset : offset + piece], offset))
            else:
                expected[offset : offset + piece] = bytes(piece)
                started.append(handle.aio_zero(piece, offset))
        for handle, started in zip(handles, cookies, strict=True):
            finish(handle, started)
        assert handles[0].pread(len(expected), 0) == expected


def test_block_status_follows_writes_and_trims_at_once(node):
    node.create_volume("disk", "2G")
    disk = node.connect("disk")
    assert data_ranges(disk, 0, 2 * GIB) == []
    disk.pwrite(random.Random(5).randbytes(8 * MIB), GIB)
    disk.pwrite(b"x", 5000)
    assert data_ranges(disk, 0, 2 * GIB) == [(BLOCK, 2 * BLOCK), (GIB, GIB + 8 * MIB)]
    node.run("snapshot", "create", "disk@whole")

    disk.trim(MIB, GIB + MIB)
    disk.zero(MIB, GIB + 7 * MIB)
    assert data_ranges(disk, GIB + 1, GIB - 1) == [(GIB + 1, GIB + MIB), (GIB + 2 * MIB, GIB + 7 * MIB)]
    assert data_ranges(node.connect("disk@whole"), GIB, GIB) == [(GIB, GIB + 8 * MIB)]

    replies = []
    disk.block_status(8 * MIB, GIB, lambda *reply: replies.append(reply[2]), nbd.CMD_FLAG_REQ_ONE)
    assert replies == [[MIB, 0]]


def test_a_snapshot_is_read_only_and_its_clone_is_not(node):
    node.create_volume("disk", "1M")
    disk = node.connect("disk")
    disk.pwrite(b"monday", 0)
    node.run("snapshot", "create", "disk@monday")
    disk.pwrite(b"fri", 0)

    snapshot = node.connect("disk@monday")
    assert snapshot.is_read_only()
    # Or libnbd would refuse for itself.
    snapshot.set_strict_mode(0)
    assert errno_of(snapshot.pwrite, b"x", 0) == "EPERM"
    assert errno_of(snapshot.trim, BLOCK, 0) == "EPERM"
    assert errno_of(snapshot.zero, BLOCK, 0) == "EPERM"

    node.run("clone", "disk@monday", "copy")
    copy = node.connect("copy")
    copy.pwrite(b"sun", 0)
    assert [handle.pread(6, 0) for handle in (disk, snapshot, copy)] == [b"friday", b"monday", b"sunday"]


def test_a_petabyte_volume_keeps_its_offsets_apart(node):
    size = 1024 * TIB
    node.create_volume("vast", "1P")
    # Around the places where an offset, a sector number or a block number outgrows 32 bits.
    offsets = [0, 4 * GIB - 4, 2 * TIB - 4, 16 * TIB - 4, size // 2, size - 8]
    disk = node.connect("vast")
    assert disk.get_size() == size
    for offset in offsets:
        disk.pwrite((offset + 1).to_bytes(8, "big"), offset)
    disk.trim(4 * GIB - 2 * BLOCK, size - 4 * GIB)

    node.kill()
    node.start()
    disk = node.connect("vast")
    assert [int.from_bytes(disk.pread(8, offset), "big") - 1 for offset in offsets] == offsets
    assert data_ranges(disk, size - 8 * GIB, 8 * GIB) == [(size - BLOCK, size)]


def test_requests_past_the_end_or_too_large_fail_and_change_nothing(node):
    size = 64 * MIB
    node.create_volume("disk", "64M")
    disk = node.connect("disk")
    largest = random.Random(6).randbytes(32 * MIB)
    disk.pwrite(largest, size - 32 * MIB - 1)
    disk.set_strict_mode(0)
    assert errno_of(disk.pwrite, b"xyz", size - 2) == "ENOSPC"
    assert errno_of(disk.zero, BLOCK, size - 2) == "ENOSPC"
    assert errno_of(disk.trim, BLOCK, size - 2) == "EINVAL"
    assert errno_of(disk.pread, 2, (1 << 64) - 1) == "EINVAL"
    assert errno_of(disk.pread, 33 * MIB, 0) == "EOVERFLOW"
    assert errno_of(disk.pwrite, bytes(33 * MIB), 0) == "EINVAL"
    assert disk.pread(32 * MIB, size - 32 * MIB) == largest[1:] + b"\0"
