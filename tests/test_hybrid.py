"""Flash in front of disks. The classes are declared: all drives are files on one device."""

import random

from data import assert_same, check, fill, noise, write_all
from harness import MIB, once_detached, wait_for
from pools import check_all, tier, use_every_feature, wait_converted


def hybrid_node(make_node):
    node = make_node(start=False, drives=4)
    node.classes = ["ssd", "ssd", "hdd", "hdd"]
    node.start().run("pool", "create", "p", "--protect", "copies:2")
    return node


def hit_rate(node, export, offsets, contents):
    before, handle = node.pool("p")["cache"], node.connect(export)
    for offset in offsets:
        assert_same(handle.pread(4096, offset), contents[offset : offset + 4096], export)
    handle.shutdown()
    misses = node.pool("p")["cache"]["misses"] - before["misses"]
    return 1 - misses / len(offsets)


def test_hot_blocks_are_cached_once_and_outlive_a_restart(make_node):
    node = hybrid_node(make_node)
    expected = use_every_feature(node, "p")
    assert (tier(node, "p", "log")["class"], tier(node, "p", "capacity")["class"]) == ("ssd", "hdd")
    wait_converted(node, "p")

    hot = random.Random(1).sample(range(10 * MIB, 24 * MIB, 4096), 500)
    assert hit_rate(node, "v", hot, expected["v"]) < 0.5
    wait_for(lambda: hit_rate(node, "v", hot, expected["v"]) == 1, "the hot blocks to be cached")
    wait_for(lambda: node.pool("p")["cache"]["flash_blocks"] >= len(hot), "them to reach the flash")
    assert node.pool("p")["cache"]["flash_used_bytes"] >= 4096 * len(hot)
    assert hit_rate(node, "twin", hot, expected["twin"]) == 1
    assert "Cache hits" in node.run("pool", "show", "p").stdout

    node.kill()
    node.start()
    wait_for(lambda: node.pool("p")["cache"]["flash_blocks"] >= len(hot), "the cache to be found")
    assert hit_rate(node, "v", hot, expected["v"]) == 1

    node.kill()
    node.drives[0].unlink()
    node.start()
    hit_rate(node, "v", hot, expected["v"])
    check_all(node, expected)


def test_a_stream_spares_the_flash_and_a_volume_can_be_pinned_to_it(make_node):
    node = hybrid_node(make_node)
    node.run("volume", "create", "stream", "1G", "--pool", "p")
    before, contents = node.pool("p")["flash_written_bytes"], noise("stream", 128 * MIB)
    handle = node.connect("stream")
    write_all(handle, contents)
    handle.shutdown()
    wait_converted(node, "p")
    assert node.pool("p")["flash_written_bytes"] - before < 0.05 * len(contents)
    check(node, "stream", contents)
    once_detached(node, "volume", "delete", "stream", "--force")

    contents = fill(node, "v", pool="p")
    for flash, home in [("always", "log"), ("never", "capacity")]:
        assert node.json("volume", "set", "v", "--flash", flash)["flash"] == flash
        wait_converted(node, "p", home)
        check(node, "v", contents)
