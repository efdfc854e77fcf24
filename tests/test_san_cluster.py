"""iSCSI and NVMe/TCP through several nodes, and addresses that float between them."""

import socket
import struct
import subprocess
import time
from functools import partial

import pytest
from cluster import needs_namespaces
from data import noise
from harness import GIB, KIB, PATIENCE_SECONDS, wait_for
from iscsi import CONFLICT, GOOD, Iscsi, Refused
from network import ip
from nfs import Nfs3
from nvme import Nvme
from test_san import A, B, tool

REGISTER, RESERVE, PREEMPT = 0, 1, 4
WRITE_EXCLUSIVE = 1


def export(node, name, size):
    node.create_volume(name, size)
    return [node.json("volume", "export", name, flag)["target"] for flag in ("--iscsi", "--nvme")]


def preferred(disk):
    """The ids of the port groups that are optimised."""
    page = disk.good(struct.pack(">BB4xI", 0xA3, 0x0A, 1024), room=1024)
    return [page[at + 3] for at in range(4, len(page), 12) if page[at] & 0x0F == 0]


def test_a_volume_is_one_disk_through_every_node(make_cluster):
    cluster = make_cluster()
    one, two, three = cluster.nodes
    (iqn, nqn), (other_iqn, _) = export(one, "a", "10G"), export(one, "b", "10G")
    one.run("volume", "move", "a", "--node", one.name)
    with Iscsi(one) as near, Iscsi(two) as far, Nvme(two, nqn) as host:
        with Iscsi(one) as other, Iscsi(two) as other_far, Iscsi(two) as discovery:
            names = [near.log_in(iqn, A).name(), far.log_in(iqn, B).name()]
            assert (
                names[0] == names[1] != other.log_in(other_iqn).name() == other_far.log_in(other_iqn).name()
            )
            portals = [f"{node.listen}:3260,{node.name[1:]}" for node in (two, one, three)]
            assert discovery.log_in(None).discover() == [iqn, *portals, other_iqn, *portals]
        urls = [f"iscsi://{node.listen}/{other_iqn}/0" for node in (two, three)]
        said = tool("iscsi-test-cu", "--dataloss", "--fail", "--test=ALL.MultipathIO", *urls)
        assert said.returncode == 0 and "SKIPPED" not in said.stdout.partition("Suite:")[2], said.stdout

        host.ask_for_event()
        one.run("volume", "grow", "a", "11G")
        assert wait_for(host.events, "the notice of a resize") == [0x04]
        assert host.admin.log(0x04, 4096)[0] == 1 and host.size() == 11 * GIB
        assert far.command(b"\0").sense == (6, 0x2A09)

        assert preferred(far) == [1] and host.admin.log(0x0C, 52)[32] == 2
        host.ask_for_event()
        one.run("volume", "move", "a", "--node", two.name)
        wait_for(lambda: host.events() == [0x04, 0x0C], "the notice of a better path")
        assert preferred(near) == preferred(far) == [2] and host.admin.log(0x0C, 52)[32] == 1

        assert [near.reserve(REGISTER, 0, 1).status, far.reserve(REGISTER, 0, 2).status] == [GOOD] * 2
        assert (
            near.reserve(RESERVE, 1, mode=WRITE_EXCLUSIVE).status == near.write(0, b"1" * 512).status == GOOD
        )
        assert far.write(0, bytes(512)).status == CONFLICT and host.write(0, bytes(512)) == 0x83
        assert far.reserve(PREEMPT, 2, 1, WRITE_EXCLUSIVE).status == far.write(0, b"2" * 512).status == GOOD
        assert near.write(0, bytes(512)).status != GOOD

        cluster.kill([two])
        assert near.read(0, 512) == b"2" * 512
        assert wait_for(lambda: near.write(0, bytes(512)).status == CONFLICT, "the attentions to be over")
    with Iscsi(three) as moved:
        assert moved.log_in(iqn, B).write(0, b"3" * 512).status == GOOD


def holder(node, address):
    found = next(found for found in node.json("address", "list")["addresses"] if found["address"] == address)
    return found["held"] and found["node"]


def has(node, address):
    said = subprocess.run([*node.prefix, "ip", "address"], capture_output=True, text=True, check=True).stdout
    return f" {address}/" in said


def resolve(server, name):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    query = struct.pack(">6H", 1, 0, 1, 0, 0, 0) + labels + b"\0\0\1\0\1"
    with socket.socket(type=socket.SOCK_DGRAM) as asker:
        asker.settimeout(1)
        asker.connect((server, 53))
        try:
            asker.send(query)
            answers = asker.recv(512)[len(query) :]
        except OSError:
            return []
    return [socket.inet_ntoa(answers[at + 12 : at + 16]) for at in range(0, len(answers), 16)]


def listens(address):
    try:
        socket.create_connection((address, 4420), 0.05).close()
    except OSError:
        return False
    return True


@needs_namespaces
@pytest.mark.parametrize("_", ["untimed", pytest.param("timed", marks=pytest.mark.soak)])
def test_an_address_follows_moves_stops_and_deaths(make_cluster, pauses, _):
    cluster = make_cluster()
    one, two, three = cluster.nodes
    first, second, six = "10.1.0.101", "10.1.0.102", "fd00:1::101"
    ip("address", "add", "fd00:1::254/64", "dev", "net1", "nodad")
    assert "no interface eth9" in one.refuses("address", "add", f"{first}/24", "--interface", "eth9")
    assert "n2" in one.refuses("address", "add", f"{two.listen}/24", "--interface", "eth1")
    assert "prefix" in one.refuses("address", "add", first, "--interface", "eth1")
    networks = [f"{first}/24", f"{second}/24", f"{six}/64"]
    added = [one.json("address", "add", network, "--interface", "eth1") for network in networks]
    wait_for(lambda: {holder(one, found["address"]) for found in added} == {"n1", "n2", "n3"}, "a spread")
    one.run("address", "name", "nas.test")
    wait_for(lambda: len(resolve(first, "NAS.test")) == 2, "DNS")
    assert {resolve(first, "nas.test")[0] for _ in range(2)} == {first, second}

    _, nqn = export(one, "v", "1G")
    one.run("volume", "allow", "v", "--add", "fd00:1::/64")
    one.run("share", "create", "s", "--mode", "777")
    one.run("share", "allow", "s", "--add", one.clients)
    one.run("bucket", "create", "bucket")
    s3, data = one.s3(one.json("key", "create", "k"), f"http://{first}:9000", 3), noise("floating", 64 * KIB)
    s3.put_object(Bucket="bucket", Key="k", Body=data)
    with Nfs3(2049, first) as nfs:
        handle = nfs.create(nfs.mount("/s"), "f", mode=0o644)
        nfs.write(handle, 0, data)

    def answers(node, address):
        """NVMe's controller ids tell the nodes apart."""
        if not listens(address):
            return False
        try:
            with Nvme(node, nqn, host=address, queues=0) as host:
                return host.id // 64 == cluster.ever_made.index(node) + 1
        except (OSError, Refused):
            return False

    def clients_carry_on():
        assert s3.get_object(Bucket="bucket", Key="k")["Body"].read() == data
        with Nfs3(2049, first) as nfs:
            assert nfs.read(handle, 0, len(data))[0] == data

    def fails_over(what, event, nodes, limit_seconds):
        began = time.monotonic()
        event()
        wait_for(
            lambda: any(has(node, first) for node in nodes) and listens(first), f"the address after {what}"
        )
        pauses.note_seconds(f"an address moves after {what}", time.monotonic() - began, limit_seconds)
        wait_for(lambda: any(answers(node, first) for node in nodes), "the new node to serve")
        clients_carry_on()

    for address in (first, six):
        one.run("address", "move", address, "--node", "n1")
        wait_for(partial(answers, one, address), "the first node")
    with socket.create_connection((first, 9000), PATIENCE_SECONDS) as waiting:
        fails_over("a move", partial(one.run, "address", "move", first, "--node", "n2"), [two], 1)
        with pytest.raises(ConnectionResetError):
            waiting.recv(1)
    one.run("address", "move", six, "--node", "n2")
    wait_for(lambda: answers(two, six) and not has(one, six), "IPv6 to follow")

    with cluster.cut_off(two):
        wait_for(lambda: holder(one, first) in ("n1", "n3"), "another node to take over")
        assert not has(two, first)
    wait_for(lambda: holder(one, first) == "n2", "the address to go home")
    cluster.wait_healthy()
    fails_over("a kill", partial(cluster.kill, [two]), [one, three], 10)
    assert not has(two, first)

    two.start()
    wait_for(lambda: holder(one, first) == "n2", "the address to go home")
    fails_over("a stop", two.process.terminate, [one, three], 1)
    one.run("address", "remove", first)
    wait_for(lambda: not has(one, first) and not has(three, first), "the address to go")
    wait_for(lambda: resolve(second, "nas.test") == [second], "DNS to follow")
