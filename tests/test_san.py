"""iSCSI and NVMe/TCP on one node."""

import itertools
import json
import random
import re
import struct
import subprocess
import uuid

import nbd
import pytest
from data import noise
from harness import GIB, KIB, MIB, PATIENCE_SECONDS, wait_for
from iscsi import CHECK, GOOD, NO_TAG, Iscsi, Refused, Stream
from nvme import DISCOVERY, Nvme, Queue

A, B = "iqn.2026-01.test:a", "iqn.2026-01.test:b"
_numbers = itertools.count()


@pytest.fixture
def node(gateway):
    return gateway.node


class Exported:
    """A new volume, exported over both protocols."""

    def __init__(self, node, size="64M", *flags, tenant="default"):
        self.name = f"San_{next(_numbers)}"
        node.run("volume", "create", self.name, size, "--tenant", tenant)
        made = node.json("volume", "export", self.name, "--iscsi", *flags)
        self.url, self.iqn = made["url"], made["target"]
        self.nqn = node.json("volume", "export", self.name, "--nvme")["target"]


def tool(*command):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "timeout": 4 * PATIENCE_SECONDS}
    return subprocess.run(list(map(str, command)), text=True, check=False, **options)


def refusal(attempt):
    with pytest.raises(Refused) as caught:
        attempt()
    return caught.value.args[0]


def login_status(node, *args, source=None, **options):
    with Iscsi(node, source) as disk:
        try:
            return 0 if disk.log_in(*args, **options) else None
        except Refused as refused:
            return refused.args[0]


def run_suite(url, tests, unfit=0):
    said = tool("iscsi-test-cu", "--dataloss", f"--test={tests}", url).stdout
    ran, passed = map(int, re.search(r"tests +\d+ +(\d+) +(\d+) ", said).groups())
    assert passed == ran - unfit > 0, said
    assert len(re.findall(r"Test: Access\w+ \.\.\. +\[FAILED\] WRITE10 .*0x0e03", said)) == unfit
    return said


def test_the_quick_part_of_libiscsis_suite_passes(node):
    suites = "Inquiry Mode* Report* Pr[io]* *Copy* iSCSIResiduals iSCSITMF *.ZeroBlocks"
    run_suite(Exported(node, "1G").url, ",".join(f"ALL.{suite}" for suite in suites.split()))


@pytest.mark.soak
@pytest.mark.parametrize(("sector", "unfit"), [(512, 0), (4096, 6)])
def test_libiscsis_suite_passes(node, sector, unfit):
    """Six of its tests of reservations write 512 bytes whatever the size of a sector."""
    said = run_suite(Exported(node, "1G", "--sector-size", sector).url, "ALL", unfit)
    tests = re.split(r"\n +Test: ", said.partition("Run Summary")[0])[1:]
    unskipped = sum("[SKIPPED]" not in test for test in tests)
    print(f"{len(tests)} tests ran, and {unskipped} passed without a skip")
    assert unskipped > 160


@pytest.mark.parametrize(("sector", "digests"), [(512, False), (4096, True)])
def test_what_one_protocol_writes_the_other_two_read(node, sector, digests):
    volume = Exported(node, "64M", "--sector-size", sector)
    plain = node.connect(volume.name)
    with Iscsi(node) as disk, Nvme(node, volume.nqn, queues=3, digests=digests) as host:
        disk.log_in(volume.iqn, digests=digests, MaxBurstLength=20480).sector = host.sector = sector
        for length in [sector, 21 * sector]:
            writers = [disk.write, host.write, lambda offset, data: plain.pwrite(data, offset)]
            for number, write in enumerate(writers):
                data = noise(f"{number} {length}", length)
                write(3 * sector, data)
                assert disk.read(3 * sector, length) == host.read(3 * sector, length) == data
                assert plain.pread(length, 3 * sector) == data
        host.io.good(8, host.span(4 * sector, sector))
        host.io.good(9, struct.pack("<II", 0, 4), struct.pack("<IIQ", 0, 2, 6))
        zeroed = [not any(disk.read(at * sector, sector)) for at in range(3, 9)]
        assert zeroed == [False, True, False, True, True, False]
        assert host.write(64 * MIB - sector, bytes(2 * sector)) == 0x80
        assert host.size() == 64 * MIB


def test_qemu_copies_an_image_in_and_out(node, tmp_path):
    volume, image = Exported(node, "24M"), tmp_path / "image"
    image.write_bytes(noise("a", 9 * MIB) + bytes(6 * MIB) + noise("b", 9 * MIB))
    assert (
        tool("qemu-img", "convert", "-n", "-W", "-f", "raw", "-O", "raw", image, volume.url).returncode == 0
    )
    assert "identical" in tool("qemu-img", "compare", "-f", "raw", "-F", "raw", image, volume.url).stdout
    ranges = json.loads(tool("qemu-img", "map", "--output=json", "-f", "raw", volume.url).stdout)
    assert [(found["start"], found["length"]) for found in ranges if found["zero"]] == [(9 * MIB, 6 * MIB)]


def test_a_disk_of_three_tebibytes_gives_its_size(node):
    with Iscsi(node) as disk:
        disk.log_in(Exported(node, "3T").iqn)
        assert disk.good(b"\x25", room=8) == struct.pack(">II", 0xFFFFFFFF, 512)
        assert disk.good(struct.pack(">BB8xI", 0x9E, 0x10, 32), room=32)[:8] == (6442450943).to_bytes(8)
        assert disk.write(3072 * GIB - 512, b"z" * 512).status == GOOD
        assert disk.read(3072 * GIB - 512, 512) == b"z" * 512


def test_a_copy_takes_no_space_and_reaches_only_what_the_initiator_may(node):
    source, target, data = Exported(node), Exported(node), noise("copy", 2 * MIB)
    node.connect(source.name).pwrite(data, 0)
    with Iscsi(node) as one, Iscsi(node) as other:
        name = one.log_in(source.iqn).name()
        assert other.log_in(target.iqn).copy(name, 0, MIB, 2 * MIB).status == GOOD
        assert other.read(MIB, 2 * MIB) == data
        assert one.copy(name, 0, 4 * MIB, 2 * MIB).status == one.copy(name, 0, 512, MIB).status == GOOD
        assert one.read(512, MIB) == data[:MIB] and one.read(4 * MIB, 2 * MIB) == data
        node.run("volume", "export", source.name, "--iscsi", "--initiator", B)
        assert other.copy(name, 0, 8 * MIB, MIB).sense == (0xA, 0x0D02)
        assert not any(other.read(8 * MIB, MIB))
    usage = node.json("usage", source.name)
    assert usage["logical_bytes"] == 4 * MIB and usage["physical_bytes"] < 3.1 * MIB


def test_only_listed_networks_and_names_find_or_reach_a_volume(node):
    volume, open_to_all = Exported(node), Exported(node)
    host = "nqn.2026-01.test:b"

    def found(name):
        with Iscsi(node) as session:
            return session.log_in(None, name, MaxRecvDataSegmentLength=512).discover()

    with Iscsi(node) as disk, Nvme(node, volume.nqn) as attached:
        disk.log_in(volume.iqn)
        node.run("volume", "export", volume.name, "--iscsi", "--initiator", B.upper())
        node.run("volume", "export", volume.name, "--nvme", "--host", host)
        assert disk.is_closed() and attached.io.is_closed()
    assert (login_status(node, volume.iqn, A), login_status(node, volume.iqn, B)) == (0x0202, 0)
    assert volume.iqn in found(B) and volume.iqn not in found(A) and open_to_all.iqn in found(A)
    assert f"Target:{open_to_all.iqn} " in tool("iscsi-ls", f"iscsi://127.0.0.1:{node.iscsi_port}").stdout
    assert refusal(lambda: Nvme(node, volume.nqn)) == 0x184
    for name in [host, "nqn.2026-01.test:a"]:
        with Nvme(node, DISCOVERY, name, queues=0) as discovery:
            assert (f"{volume.nqn}\0".encode() in discovery.admin.log(0x70, 256 * KIB)) == (name == host)
    with Nvme(node, volume.nqn, host) as owner, Queue(node) as thief:
        assert refusal(lambda: thief.connect(volume.nqn, "nqn.2026-01.test:a", 2, owner.id)) == 0x184

    node.run("volume", "allow", volume.name, "127.0.0.2")
    assert [login_status(node, volume.iqn, B, source=f"127.0.0.{last}") for last in (1, 2)] == [0x0202, 0]
    assert refusal(lambda: Nvme(node, volume.nqn, host)) == 0x184
    node.run("volume", "export", volume.name, "--iscsi", "--remove-initiator", B)
    assert login_status(node, volume.iqn, B, source="127.0.0.2") == 0x0202
    node.run("volume", "unexport", open_to_all.name, "--iscsi")
    assert login_status(node, open_to_all.iqn) == login_status(node, "iqn.2026-01.test:none") == 0x0203


def test_chap_proves_each_side(node, tmp_path):
    ours, theirs = uuid.uuid4().hex, uuid.uuid4().hex
    (tmp_path / "ours").write_bytes(f"\ufeff{ours} \r\n \r\n".encode())
    (tmp_path / "theirs").write_text(theirs)
    volume = Exported(node, "64M", "--chap-user", "web", "--chap-secret-file", tmp_path / "ours")
    export = ["volume", "export", volume.name, "--iscsi"]

    def logs_in(secret, target_secret=None):
        mutual = f"?target_user=san&target_password={target_secret}" if target_secret else ""
        return tool("iscsi-inq", volume.url.replace("//", f"//web%{secret}@") + mutual).returncode == 0

    assert logs_in(ours) and not logs_in(theirs) and not logs_in(ours, theirs)
    assert [login_status(node, volume.iqn, chap=chap) for chap in [None, ("web", ours)]] == [0x0201, 0]
    with Iscsi(node) as disk:
        assert refusal(lambda: disk.step(0x87, InitiatorName=A, TargetName=volume.iqn)) == 0x0201
    mutual = ["--mutual-chap-user", "san", "--mutual-chap-secret-file"]
    assert "differ" in node.refuses(*export, *mutual, tmp_path / "ours")
    said = node.run(*export, *mutual, tmp_path / "theirs").stdout
    assert logs_in(ours, theirs) and not logs_in(ours, ours)
    said += node.run("audit", "--json").stdout + node.run(*export, "--json").stdout
    assert "username_in" in said and ours not in said and theirs not in said
    node.run(*export, "--no-chap")
    assert login_status(node, volume.iqn) == 0


def test_bad_exports_are_refused(node):
    name = Exported(node).name
    assert "iqn." in node.refuses("volume", "export", name, "--iscsi", "--initiator", "web1")
    assert "end its exports" in node.refuses("volume", "export", name, "--nvme", "--sector-size", "4096")
    assert "none" in node.refuses("volume", "export", "none", "--iscsi")
    for flags in ["--iscsi --nvme", "--sector-size 512", "--nvme --sector-size 1000"]:
        node.refuses("volume", "export", name, *flags.split())
    assert [export["any_initiator"] for export in node.json("volume", "export", name)["exports"]] == [
        True
    ] * 2


def test_a_new_login_ends_the_session_that_it_replaces(node):
    volume = Exported(node)
    with Iscsi(node) as old, Iscsi(node) as new:
        old.log_in(volume.iqn)
        assert new.log_in(volume.iqn).write(0, b"n" * 512).status == GOOD
        with pytest.raises(ConnectionError):
            old.write(0, b"o" * 512)
        assert new.read(0, 512) == b"n" * 512
    with Nvme(node, volume.nqn, patience_ms=1000) as silent:
        assert silent.admin.is_closed() and silent.io.is_closed()


def test_a_reservation_binds_every_protocol_until_it_is_cleared(node):
    volume = Exported(node)
    plain = node.connect(volume.name)
    with Nvme(node, volume.nqn) as host, Iscsi(node) as disk:
        assert (host.reserve(0x0D, 0, 0, 7), host.reserve(0x11, 0, 7, 0, kind=1)) == (0, 0)
        report = host.io.good(0x0E, struct.pack("<II", 31, 1), room=128)
        assert (report[4], report[5], report[66], report[72]) == (1, 1, 1, 7)
        assert host.write(0, b"h" * 512) == 0 and disk.log_in(volume.iqn).write(0, bytes(512)).status == 0x18
        with pytest.raises(nbd.Error):
            plain.pwrite(bytes(512), 0)
        assert plain.pread(512, 0) == disk.read(0, 512) == b"h" * 512
        assert node.json("volume", "reservations", volume.name)["mode"] == "write-exclusive"
        assert node.json("volume", "reservations", volume.name, "--clear")["registrants"] == []
        assert disk.write(0, bytes(512)).status == GOOD


def test_a_quota_gets_each_protocols_own_error(node):
    node.run("tenant", "create", "san", "--quota", "1M")
    volume = Exported(node, tenant="san")
    with Iscsi(node) as disk, Nvme(node, volume.nqn) as host:
        offsets, data = itertools.count(0, 256 * KIB), noise("quota", 256 * KIB)
        disk.log_in(volume.iqn)
        assert wait_for(lambda: disk.write(next(offsets), data).sense, "the quota") == (7, 0x2707)
        assert host.write(next(offsets), data) == 0x81


def test_damaged_data_is_never_written(node):
    volume = Exported(node)

    def damaged(pdu):
        return pdu[:-9] + b"?" + pdu[-8:]

    with Iscsi(node) as disk, Nvme(node, volume.nqn, digests=True) as host:
        disk.log_in(volume.iqn, digests=True)
        disk.socket.sendall(damaged(disk.pdu(1, 0xA1, 9, 512, disk.span(0x8A, 0, 512), b"x" * 512)))
        assert disk.receive()[0][:3] == b"\x3f\x80\x02"
        answer = disk.finish(9)
        assert (answer.status, answer.sense) == (CHECK, (0xB, 0x4705))
        number, capsule = host.io.capsule(1, host.span(0, 512), b"x" * 512)
        host.io.socket.sendall(damaged(capsule))
        assert host.io.finish(number)[0] == 0x22
        assert disk.read(0, 512) == host.read(0, 512) == bytes(512)
        disk.socket.sendall(damaged(disk.pdu(0, 0x80, 10, NO_TAG)))
        host.io.socket.sendall(damaged(host.io.capsule(0)[1]))
        header, _ = host.io.receive()
        assert (header[0], header[8]) == (3, 3) and disk.is_closed()


def test_an_aborted_write_does_not_land_and_an_ordered_read_waits(node):
    with Iscsi(node) as disk:
        disk.log_in(Exported(node).iqn)
        disk.send(1, 0xA1, 1, 512, disk.span(0x8A, 0, 512))
        transfer = int.from_bytes(disk.receive()[0][20:24])
        disk.send(1, 0xC2, 2, 512, disk.span(0x88, 0, 512))
        disk.send(0, 0x80, 3, NO_TAG, data=b"ping")
        assert disk.receive()[1] == b"ping"
        disk.send(0x42, 0x81, 4, 1)
        answers = {header[0]: (header[2], data) for header, data in (disk.receive(), disk.receive())}
        assert answers == {0x22: (0, b""), 0x25: (0, bytes(512))}
        disk.send(5, 0x80, 1, transfer, data=b"x" * 512)
        assert disk.read(0, 512) == bytes(512)


def test_malformed_and_oversized_pdus_get_the_protocols_rejection(node):
    volume = Exported(node)
    with Iscsi(node) as disk:
        disk.log_in(volume.iqn).send(0x5C, 0x80, 1)
        assert disk.receive()[0][:3] == b"\x3f\x80\x05"
        assert disk.command(disk.span(0x88, 0, 16 * MIB), room=16 * MIB).sense == (5, 0x2400)
        disk.socket.sendall(b"\x41\xa1\0\0\0\xff\xff\xff" + bytes(40))
        assert disk.receive()[0][:3] == b"\x3f\x80\x04" and disk.is_closed()
    for first, status in [(b"\x43\x81\0\0\0\xff\xff\xff", b"\2\0"), (b"GET / HT", b"\2\x0b")]:
        with Iscsi(node) as disk:
            disk.socket.sendall(first + bytes(40))
            assert disk.receive()[0][36:38] == status and disk.is_closed()
    for header, status in [((4, 0, 72, 72, GIB), 5), ((4, 0, 9, 0, 72), 1), ((6, 0, 24, 24, 25), 1)]:
        with Nvme(node, volume.nqn) as host:
            assert host.io.command(2, host.span(0, 16 * MIB), room=16 * MIB)[0] == 2
            host.io.socket.sendall(struct.pack("<BBBBI64x", *header))
            answer, _ = host.io.receive()
            assert (answer[0], answer[8]) == (3, status) and host.io.is_closed()
    with Stream(node.listen, node.nvme_port) as stranger:
        stranger.socket.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert stranger.take(24)[0] == 3


def test_random_commands_all_get_an_answer(node):
    volume, dice = Exported(node), random.Random(1)

    def sparse(length):
        return bytes(dice.choice([0] * 8 + [1, 2, 3, 8, 24, 255, dice.randrange(256)]) for _ in range(length))

    with Iscsi(node) as disk, Nvme(node, Exported(node).nqn) as host:
        disk.log_in(volume.iqn)
        statuses = set()
        for opcode in list(range(256)) * 6:
            data = sparse(dice.choice([0, 0, 8, 16, 24, 108, 512]))
            room = 0 if data else dice.choice([0, 4, 64, 4096])
            statuses.add(disk.command(bytes([opcode]) + sparse(14), data, room).status)
        for opcode in [*range(0x0C), *range(0x0D, 0x1A)] * 40:
            data = sparse(dice.choice([0, 8, 16, 512])) * (opcode & 1)
            room = 0 if opcode & 1 else dice.choice([0, 4, 512, 4096])
            words = b"\1" + sparse(23) if opcode == 9 else sparse(24)
            statuses.add(dice.choice([host.io, host.admin]).command(opcode, words, data, room=room)[0])
    assert {GOOD, CHECK, 0x80} <= statuses
