"""`varve import` of a volume, which serves while it is copied."""

import json
import os
import subprocess
from contextlib import contextmanager, suppress

import nbd
import pytest
from data import assert_same, check, noise
from harness import KIB, MIB, free_port, wait_for
from load import Load


def make_image(path, length):
    """Noise, with a hole in its second quarter."""
    contents = bytearray(noise(path.name, length))
    contents[length // 4 : length // 2] = bytes(length // 2 - length // 4)
    with open(path, "wb") as file:
        file.write(contents[: length // 4])
        file.seek(length // 2)
        file.write(contents[length // 2 :])
    return bytes(contents)


def load_on(node, name, contents):
    load = Load(node, f"{name}-unused", size=4 * KIB)
    load.name, load.model.contents = name, bytearray(contents)
    return load


def progress(node):
    return node.json("import", "list")["imports"][0]


@contextmanager
def qemu_nbd(image, port, *flags):
    with subprocess.Popen(
        ["qemu-nbd", "--read-only", "--bind=127.0.0.1", f"--port={port}", *flags, image]
    ) as server:
        try:
            listening = ["ss", "-Hltn", f"sport = :{port}"]
            wait_for(lambda: subprocess.run(listening, capture_output=True, check=True).stdout, "qemu-nbd")
            yield f"nbd://127.0.0.1:{port}"
        finally:
            server.kill()


def test_an_import_under_random_writes_survives_a_kill_halfway(node, tmp_path):
    image = tmp_path / "old.img"
    source, before = make_image(image, 32 * MIB), image.stat()
    node.run("import", image, "disk", "--rate", "64K")
    load = load_on(node, "disk", source)
    load.connect()
    load.run(300)
    assert "import wait" in node.refuses("snapshot", "create", "disk@early")
    node.run("import", "set", "disk", "--rate", "6M")
    while progress(node)["done_bytes"] < 12 * MIB:
        load.run(30)
    node.run("import", "set", "disk", "--rate", "64K")
    load.run(100)
    node.kill()
    with suppress(nbd.Error):
        load.run(1000)
    load.connection_lost()

    node.start()
    assert 12 * MIB <= progress(node)["done_bytes"] < len(source)
    load.verify()
    node.run("import", "set", "disk", "--rate", "off")
    load.during(lambda: node.run("import", "wait", "disk"))
    assert_same(image.read_bytes(), source, "the source")
    assert image.stat().st_mtime_ns == before.st_mtime_ns
    image.unlink()
    node.restart()
    load.verify()
    assert node.json("import", "list")["imports"] == []
    node.run("snapshot", "create", "disk@whole")


def test_while_the_source_is_away_only_what_is_not_copied_fails(node, tmp_path):
    raw, image, port = tmp_path / "old.img", tmp_path / "old.qcow2", free_port()
    model = bytearray(make_image(raw, 16 * MIB))
    subprocess.run(["qemu-img", "convert", "-O", "qcow2", raw, image], check=True)
    # It takes one connection, and exits when that ends.
    with qemu_nbd(image, port, "--format=qcow2") as url:
        node.run("import", url, "disk", "--rate", "32K")
        handle = node.connect("disk")
        assert handle.pread(9000, 15 * MIB + 1) == model[15 * MIB + 1 :][:9000]
        wait_for(lambda: progress(node)["done_bytes"] > 0, "a first step")
    assert "cannot read" in wait_for(lambda: node.problems().get("import_stalled"), "the stall to show")

    model[12 * MIB : 12 * MIB + 8 * KIB] = written = noise("new", 8 * KIB)
    model[13 * MIB : 14 * MIB] = bytes(MIB)
    handle.pwrite(written, 12 * MIB)
    handle.trim(MIB, 13 * MIB)
    for offset, length in [(0, 4 * KIB), (12 * MIB, 8 * KIB), (13 * MIB, MIB)]:
        assert handle.pread(length, offset) == model[offset : offset + length]
    with pytest.raises(nbd.Error, match="Input/output"):
        handle.pread(12 * KIB, 12 * MIB)
    with qemu_nbd(raw, port, "--format=raw", "--offset=512", "--persistent"):
        wait_for(
            lambda: "has changed" in node.problems().get("import_stalled", ""), "another disk to be refused"
        )

    with qemu_nbd(image, port, "--format=qcow2"):
        node.run("import", "set", "disk", "--rate", "off")
        node.run("import", "wait", "disk")
    check(node, "disk", bytes(model))
    assert node.json("volume", "show", "disk")["stored_bytes"] <= 13 * MIB


def test_an_image_in_another_format_is_never_taken_for_raw(node, tmp_path):
    raw = tmp_path / "old.img"
    make_image(raw, 2 * MIB)
    forms = [
        "qcow2",
        "qcow",
        "qed",
        "vmdk",
        "vmdk -o subformat=monolithicFlat",
        "vmdk -o subformat=streamOptimized",
    ]
    for form in [*forms, "vdi", "vpc", "vpc -o subformat=fixed", "vhdx", "parallels"]:
        image = tmp_path / "disk.raw"
        subprocess.run(["qemu-img", "convert", "-O", *form.split(), raw, image], check=True)
        assert f"--format {form.split()[0]} " in node.refuses("import", image, "disk"), form
    with qemu_nbd(image, free_port(), "--format=raw") as url:
        assert "parallels" in node.refuses("import", url, "disk")
    subprocess.run(["gzip", "--keep", raw], check=True)
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")
    for source, why in [
        (tmp_path / "old.img.gz", "unpack"),
        (tmp_path / "empty", "empty"),
        (tmp_path / "pipe", "neither"),
        (tmp_path / "absent", "No such file"),
        (f"nbd://127.0.0.1:{node.nbd_port}/absent", "no export"),
        ("nbds://127.0.0.1", "TLS"),
    ]:
        assert why in node.refuses("import", source, "disk"), source
    assert node.json("volume", "list")["volumes"] == []

    # Its length is no whole number of sectors.
    packed = (tmp_path / "old.img.gz").read_bytes()
    size = node.json("import", "old.img.gz", "disk", "--raw", "--wait", cwd=tmp_path)["size_bytes"]
    check(node, "disk", packed.ljust(size, b"\0"))
    assert "already exists" in node.refuses("import", raw, "disk")


def test_a_source_that_changes_stops_the_import_until_it_is_vouched_for(make_loop, make_node):
    if os.geteuid() != 0:
        pytest.skip("needs root for a loop device")
    (device, image), node = make_loop(8 * MIB), make_node(drives=1)
    contents = make_image(image, 8 * MIB)
    node.run("import", image, "disk", "--rate", "16K")
    os.utime(image, (1, 1))
    assert "has changed" in wait_for(lambda: node.problems().get("import_stalled"), "the stall to show")
    assert "not the image" in node.refuses("import", "set", "disk", "--source", node.drives[0])
    node.run("import", "set", "disk", "--source", device, "--rate", "off")
    node.run("import", "wait", "disk")
    check(node, "disk", contents)


def test_a_client_that_overwrites_a_bad_sector_gets_the_import_past_it(make_node, tmp_path):
    node, image, port = make_node(drives=1), tmp_path / "old.img", free_port()
    model, bad = bytearray(make_image(image, 4 * MIB)), 3 * MIB + 64 * KIB
    rule = {"event": "none", "iotype": "read", "errno": 5, "sector": bad // 512}
    failing = {
        "driver": "blkdebug",
        "inject-error": [rule],
        "image": {"driver": "file", "filename": str(image)},
    }
    with qemu_nbd("json:" + json.dumps({"driver": "raw", "file": failing}), port, "--persistent") as url:
        node.run("import", url, "disk")
        assert "Input/output" in wait_for(lambda: node.problems().get("import_stalled"), "the stall to show")
        model[bad : bad + 4 * KIB] = noise("mended", 4 * KIB)
        node.connect("disk").pwrite(model[bad : bad + 4 * KIB], bad)
        check(node, "disk", bytes(model))
        node.run("import", "wait", "disk")
    check(node, "disk", bytes(model))


@pytest.mark.soak
def test_an_import_goes_on_at_whichever_node_owns_the_volume(make_cluster, tmp_path):
    cluster, image = make_cluster(), tmp_path / "old.img"
    reader, owner, gateway = cluster.nodes
    source = make_image(image, 32 * MIB)
    reader.run("import", image, "disk", "--rate", "256K")
    reader.run("volume", "allow", "disk", "--add", reader.clients)
    reader.run("volume", "move", "disk", "--node", owner.name)
    load = load_on(gateway, "disk", source)
    load.during(owner.kill)
    assert progress(gateway)["done_bytes"] < len(source)
    gateway.run("import", "set", "disk", "--rate", "off")
    load.during(lambda: gateway.run("import", "wait", "disk"))
    image.unlink()
    load.verify()
