"""Real NBD clients against a real node: QEMU, libnbd's tools and fio, over TCP, TLS and a Unix socket."""

import json
import os
import random
import socket
import stat
import subprocess

import nbd
import pytest
from harness import MIB, PATIENCE_SECONDS, wait_for


def tool(*command, check=True, **options):
    """Runs a client program to its end. With `check`, it must exit 0."""
    environment = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    options |= {"capture_output": True, "text": True, "timeout": PATIENCE_SECONDS, "env": environment}
    done = subprocess.run(list(map(str, command)), check=False, **options)
    assert not check or done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done


@pytest.fixture
def image(tmp_path):
    """32 MiB with random data, written zeros and holes, none of it aligned."""
    path = tmp_path / "image"
    generator = random.Random(1)
    with path.open("wb") as file:
        file.write(generator.randbytes(9 * MIB + 123) + bytes(2 * MIB))
        file.seek(20 * MIB - 7)
        file.write(generator.randbytes(3 * MIB))
        file.truncate(32 * MIB)
    return path


def assert_copies_back(uri, image, *options):
    back = image.with_name("back")
    tool("nbdcopy", *options, uri, back)
    tool("cmp", image, back)


def test_an_ext4_image_goes_through_qemu_img_and_a_kill(node, tmp_path):
    raw, qcow2, back = (tmp_path / name for name in ("ext4.raw", "ext4.qcow2", "back.raw"))
    tool("mkfs.ext4", "-q", "-d", "/usr/include/linux", raw, "96M")
    tool("qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, qcow2)
    uri = node.create_volume("disk", "96M", copies=2)
    # The conversion has to erase this wherever the image has holes.
    tool("qemu-io", "-f", "raw", "-c", "write -P 0xee 60M 30M", uri)

    tool("qemu-img", "convert", "-n", "-f", "qcow2", "-O", "raw", qcow2, uri)
    tool("qemu-img", "compare", "-f", "raw", "-F", "raw", raw, uri)
    node.kill()
    node.start()
    tool("qemu-img", "convert", "-f", "raw", "-O", "raw", uri, back)
    tool("cmp", raw, back)
    tool("e2fsck", "-fn", back)


def test_nbdcopy_round_trips_on_four_connections(node, image):
    uri = node.create_volume("disk", "32M", copies=2)
    options = ["--connections=4", "--threads=4"]
    tool("nbdcopy", *options, "--flush", image, uri)
    assert_copies_back(uri, image, *options)
    assert_copies_back(uri, image, "--no-extents", f"--request-size={32 * MIB}")


def test_fio_verifies_small_unaligned_and_large_writes(node, tmp_path):
    uri = node.create_volume("disk", "64M", copies=2)
    jobs = [
        "--name=small --rw=randwrite --bs=4k --iodepth=32 --offset=0 --size=16m",
        "--name=sectors --rw=randwrite --bsrange=512-64k --iodepth=16 --offset=16m --size=16m",
        "--name=large --rw=write --bs=4m --iodepth=4 --offset=32m --size=32m",
    ]
    common = ["--thread", "--ioengine=nbd", f"--uri={uri}", "--verify=crc32c", "--verify_fatal=1"]
    tool("fio", *common, *" ".join(jobs).split(), cwd=tmp_path)
    node.kill()
    node.start()
    tool("fio", *common, "--verify_only", *" ".join(jobs).split(), cwd=tmp_path)


def test_nbdinfo_lists_volumes_and_snapshots_with_their_abilities(node):
    node.create_volume("disk", "3T")
    node.run("snapshot", "create", "disk@monday")
    listed = json.loads(tool("nbdinfo", "--json", "--list", node.uri("")).stdout)["exports"]
    assert [export["export-name"] for export in listed] == ["disk", "disk@monday"]
    for export, writable in zip(listed, (True, False), strict=True):
        assert export["export-size"] == 3 << 40
        assert export["contexts"] == ["base:allocation"]
        assert export["is_read_only"] != writable
        assert all(export[f"can_{what}"] for what in ("df", "flush", "fua", "multi_conn"))
        assert all(export[f"can_{what}"] == writable for what in ("trim", "zero", "fast_zero"))
        sizes = [export[f"block_size_{which}"] for which in ("minimum", "preferred", "maximum")]
        assert sizes == [1, 4096, 32 * MIB]

    for name in ("absent", "disk@absent", "disk@", "@", "a%20b"):
        refusal = tool("qemu-img", "info", node.uri(name), check=False)
        assert refusal.returncode != 0 and "server reported" in refusal.stderr


def test_an_old_client_gets_by_with_export_name_and_simple_replies(node):
    uri = node.create_volume("disk", "1M")
    handle = nbd.NBD()
    handle.set_handshake_flags(0)
    handle.connect_uri(uri)
    assert handle.get_protocol() == "newstyle" and not handle.get_structured_replies_negotiated()
    handle.pwrite(b"varve", 4094, nbd.CMD_FLAG_FUA)
    assert handle.pread(7, 4093) == b"\0varve\0"


def make_certificates(directory):
    """An authority, a server and a client, under the names that libnbd and QEMU look for."""
    directory.mkdir()
    new = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    tool(*new, "-subj", "/CN=authority", "-keyout", "ca-key.pem", "-out", "ca-cert.pem", cwd=directory)
    for role in ("server", "client"):
        signed = ["-CA", "ca-cert.pem", "-CAkey", "ca-key.pem", "-subj", f"/CN={role}"]
        for extension in ("basicConstraints=CA:FALSE", "subjectAltName=IP:127.0.0.1"):
            signed += ["-addext", extension]
        tool(*new, *signed, "-keyout", f"{role}-key.pem", "-out", f"{role}-cert.pem", cwd=directory)
    return directory


def test_tls_admits_only_clients_with_a_certificate(make_node, image, tmp_path):
    keys = make_certificates(tmp_path / "keys")
    flags = ["--nbd-tls-cert", keys / "server-cert.pem", "--nbd-tls-key", keys / "server-key.pem"]
    node = make_node(flags=[*flags, "--nbd-tls-client-ca", keys / "ca-cert.pem"])
    plain = node.create_volume("disk", "32M")
    secure = plain.replace("nbd:", "nbds:") + f"?tls-certificates={keys}"

    tool("nbdcopy", image, secure)
    assert_copies_back(secure, image)
    tool(
        *["qemu-img", "compare", "--object", f"tls-creds-x509,id=tls,endpoint=client,dir={keys}"],
        *["--image-opts", f"driver=file,filename={image}"],
        f"driver=nbd,host=127.0.0.1,port={node.nbd_port},export=disk,tls-creds=tls",
    )

    assert "requires TLS" in tool("qemu-img", "info", plain, check=False).stderr
    (keys / "client-cert.pem").unlink()
    (keys / "client-key.pem").unlink()
    assert tool("nbdinfo", secure, check=False).returncode != 0


def test_the_unix_socket_is_private_and_comes_back_after_a_kill(make_node, image, tmp_path):
    path = tmp_path / "s"
    node = make_node(flags=["--nbd-socket", path])
    node.create_volume("disk", "32M")
    uri = f"nbd+unix:///disk?socket={path}"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    tool("nbdcopy", image, uri)
    node.kill()
    node.start()
    assert_copies_back(uri, image)
    node.stop()
    assert not path.exists()


def handle_from(source, node, export, old_style=False):
    """Connects from another loopback address. Unless `old_style`, it stops short of choosing the export."""
    handle = nbd.NBD()
    handle.set_export_name(export)
    if old_style:
        handle.set_handshake_flags(0)
    else:
        handle.set_opt_mode(True)
    connection = socket.create_connection((node.listen, node.nbd_port), source_address=(source, 0))
    handle.connect_socket(connection.detach())
    return handle


def listed_to(source, node):
    names = []
    handle_from(source, node, "").opt_list(lambda name, _description: names.append(name))
    return names


def test_the_allow_list_governs_every_way_to_a_volume_and_its_snapshots(node):
    node.create_volume("open", "1M")
    node.create_volume("private", "1M")
    node.run("snapshot", "create", "private@then")
    node.run("volume", "allow", "private", "127.0.0.64/26")
    friend, stranger = "127.0.0.77", "127.0.0.2"

    assert listed_to(friend, node) == ["open", "private", "private@then"]
    assert listed_to(stranger, node) == ["open"]
    for export in ("private", "private@then"):
        assert handle_from(friend, node, export, old_style=True).pread(1, 0) == b"\0"
        with pytest.raises(nbd.Error):
            handle_from(stranger, node, export, old_style=True)
        handle = handle_from(stranger, node, export)
        for option in (nbd.NBD.opt_info, nbd.NBD.opt_go):
            with pytest.raises(nbd.Error):
                option(handle)
        with pytest.raises(nbd.Error):
            handle.opt_list_meta_context(lambda _name: 0)
    assert "varve volume allow" in tool("qemu-img", "info", node.uri("private"), check=False).stderr

    node.restart()
    assert listed_to(stranger, node) == ["open"]


def test_a_killed_client_lets_go_of_its_volume(node):
    uri = node.create_volume("disk", "64M")
    load = ["--rw=randwrite", "--bs=4k", "--iodepth=32", "--size=64m", "--time_based", "--runtime=600"]
    with subprocess.Popen(["fio", "--name=load", "--thread", "--ioengine=nbd", f"--uri={uri}", *load]) as fio:
        try:
            wait_for(lambda: node.status()["counters"]["client_written_bytes"] > MIB, "fio to write")
            node.refuses("volume", "delete", "disk")
        finally:
            fio.kill()
    wait_for(lambda: node.run("volume", "delete", "disk", check=False).returncode == 0, "the session to end")
