"""Compression and deduplication, and the accounts of what they save."""

import os
from pathlib import Path

import pytest
from data import assert_same, check, fill, noise, write_all
from harness import KIB, MIB, once_detached, wait_for
from nfs import Nfs3
from pools import tier, use_every_feature

EVERY_FEATURE = ["--compress", "zstd", "--dedupe", "--encrypt"]


def binaries(length):
    """The machine's own programs and libraries, end to end."""
    found = bytearray()
    for top in ["/usr/bin", "/usr/sbin", "/usr/lib"]:
        for directory, _, names in sorted(os.walk(top)):
            for path in sorted(Path(directory, name) for name in names):
                if not path.is_symlink() and path.is_file() and os.access(path, os.R_OK):
                    with open(path, "rb") as file:
                        found += b"\x7fELF" + file.read(length) if file.read(4) == b"\x7fELF" else b""
                if len(found) >= length:
                    return bytes(found[:length])
    raise AssertionError("this machine has too few programs")


def prose(seed, length):
    """It compresses to about half, and no block repeats."""
    return noise(seed, length // 2).hex().encode()


def put(node, name, data, tenant="acme"):
    node.run("volume", "create", name, len(data), "--tenant", tenant)
    handle = node.connect(name)
    write_all(handle, data)
    handle.shutdown()


def settle(node, condition, what, tenant="acme"):
    """The tenant's usage, once it meets the condition."""
    return wait_for(lambda: condition(usage := node.json("usage", "--tenant", tenant)) and usage, what)


def raw_bytes(node):
    return node.status()["raw_used_bytes"]


@pytest.mark.parametrize("length", [16 * MIB, pytest.param(256 * MIB, marks=pytest.mark.soak)])
def test_five_copies_take_less_than_one_and_give_it_all_back(make_node, length):
    node = make_node(drives=1, drive_size="4G")
    data, empty = binaries(length), raw_bytes(node)
    node.run("tenant", "create", "acme", *EVERY_FEATURE)
    for copy in range(5):
        put(node, f"copy{copy}", data)
        if copy % 2:
            # It forgets the fingerprints, which leaves the next copy to the background.
            node.restart()
    usage = settle(node, lambda usage: 0 < usage["physical_bytes"] <= 0.9 * length, "the copies to shrink")
    assert usage["saved"]["dedupe_bytes"] > 3 * length and usage["saved"]["compression_bytes"] > 0
    slack = 48 * MIB if length < 64 * MIB else 0
    wait_for(lambda: raw_bytes(node) - empty <= 0.9 * length + slack, "the drive to get the space back")
    print(f"five copies take {(raw_bytes(node) - empty) / length:.2f} of one: {usage}")
    node.kill()
    node.start()
    for copy in range(5):
        check(node, f"copy{copy}", data)
        once_detached(node, "volume", "delete", f"copy{copy}")
    wait_for(lambda: node.pool("default")["stored_bytes"] == 0, "all blocks to go")
    node.run("tenant", "delete", "acme")
    wait_for(lambda: raw_bytes(node) <= empty, "all space to return")


def test_blocks_are_shared_between_kinds_of_dataset_but_never_between_tenants(make_node):
    node, data = make_node(drives=1), noise("shared", 2 * MIB)
    for tenant in ["acme", "rival"]:
        node.run("tenant", "create", tenant, "--dedupe")
        put(node, f"{tenant}-disk", data + bytes(4 * MIB), tenant)
    node.run("share", "create", "files", "--tenant", "acme", "--mode", "777")
    with Nfs3(node.nfs_port) as nfs:
        file = nfs.create(nfs.mount("/files"), "copy", mode=0o666)
        for at in range(0, len(data), MIB):
            nfs.write(file, at, data[at : at + MIB])
        s3 = node.s3(node.json("key", "create", "k", "--tenant", "acme"))
        s3.create_bucket(Bucket="objects")
        s3.put_object(Bucket="objects", Key="copy", Body=data)
        for tenant in ["acme", "rival"]:
            settle(node, lambda usage: 2 * MIB <= usage["physical_bytes"] < 2.1 * MIB, "one copy", tenant)
        wait_for(lambda: 4 * MIB <= node.pool("default")["stored_bytes"] < 4.2 * MIB, "one for each tenant")
        once_detached(node, "volume", "delete", "acme-disk")
        assert_same(nfs.read(file, MIB)[0], data[MIB:], "the file")
    assert_same(s3.get_object(Bucket="objects", Key="copy")["Body"].read(), data, "the object")


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_old_data_is_brought_into_line(make_node, codec):
    node = make_node(drives=1)
    text = b"".join(b"%12d,an ordinary line in a log of the usual dull sort\n" % n for n in range(1 << 16))
    data = 2 * (text[: 3 * MIB] + noise("random", MIB))
    node.run("tenant", "create", "acme")
    put(node, "v", data)
    settle(node, lambda usage: usage["physical_bytes"] == 8 * MIB, "the plain data to be counted")
    node.run("tenant", "set", "acme", "--compress", codec, "--dedupe")
    usage = settle(node, lambda usage: MIB < usage["physical_bytes"] < 2 * MIB, "the data to shrink")
    assert usage["logical_bytes"] == 8 * MIB == usage["physical_bytes"] + sum(usage["saved"].values())
    handle = node.connect("v")
    handle.pwrite(b"x" * 512, 5 * KIB)
    assert handle.pread(8 * KIB, 0) == data[: 5 * KIB] + b"x" * 512 + data[5 * KIB + 512 : 8 * KIB]
    handle.pwrite(data[: 8 * KIB], 0)
    node.run("tenant", "set", "acme", "--compress", "off", "--no-dedupe")
    check(node.restart(), "v", data)


def test_usage_says_what_saved_what_and_what_a_snapshot_holds(make_node):
    node = make_node()
    fill(node, "v", 8 * MIB)
    node.run("volume", "grow", "v", "32M")
    node.run("snapshot", "create", "v@s")
    handle = node.connect("v")
    handle.pwrite(noise("new", 2 * MIB), 0)
    handle.shutdown()
    held = wait_for(lambda: (usage := node.json("usage", "v@s"))["logical_bytes"] and usage, "the count")
    assert (held["physical_bytes"], held["raw_bytes"]) == (2 * MIB, 6 * MIB)
    node.run("clone", "v@s", "twin")
    twin = node.json("usage", "twin")
    assert twin["physical_bytes"] == 0
    assert (twin["saved"]["clones_bytes"], twin["saved"]["thin_bytes"]) == (8 * MIB, 24 * MIB)
    assert node.json("usage", "--tenant", "default")["physical_bytes"] == 10 * MIB
    assert "twin" in node.run("usage", "--tenant", "default").stdout
    assert "none" in node.refuses("usage", "none")


def test_every_feature_works_on_an_erasure_code(make_node):
    node = make_node()
    node.run("tenant", "set", "default", *EVERY_FEATURE)
    node.run("pool", "create", "coded", "--protect", "ec:2+1")
    node.create_volume("text", "16M", pool="coded")
    write_all(node.connect("text"), prose("text", 16 * MIB))
    expected = use_every_feature(node, "coded") | {"text": prose("text", 16 * MIB)}
    wait_for(lambda: tier(node, "coded", "log")["stored_bytes"] < MIB, "the data to reach its stripes")
    node.stop()
    node.drives[0].unlink()
    node.start()
    for export, contents in expected.items():
        check(node, export, contents)
