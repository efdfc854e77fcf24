"""Founding and joining a cluster, its etcd, changes of address, and recovery, on loopback addresses."""

import json
import os
import shutil
import signal
import socket
import ssl
import stat
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from cluster import Cluster
from conftest import discard
from data import check, fill, noise
from harness import MIB, remove_tree, wait_for
from network import Loopback


@pytest.fixture
def cluster(tmp_path):
    """A cluster of no nodes yet."""
    with Loopback() as network:
        made = Cluster(tmp_path, network)
        yield made
        discard(made.ever_made)


def grow(cluster, size):
    while len(cluster.nodes) < size:
        cluster.add()
    cluster.wait_healthy()
    return list(cluster.nodes)


def voters(node):
    """The node ids of the voters that are up."""
    return sorted(voter["node"] for voter in node.status()["quorum"]["voters"] if voter["up"])


def token(node, *flags):
    return node.json("node", "token", *flags)["token"]


def refuses_to_start(node, *flags, **options):
    return node.refuses("up", *node.first_flags(), *flags, **options)


def wait_reason(node, words):
    """Waits until `varve status` against a node that is not ready says `words`."""
    wait_for(lambda: words in node.run("status", check=False).stderr, f"{node.name} to say {words!r}")


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def seat(node):
    """The directory of the node's etcd member, or None."""
    member = json.loads((node.dir / "cluster.json").read_text())["seat"]
    return member and next((node.dir / "etcd").glob(f"*.{member:x}"), None)


def test_a_single_machine_becomes_a_cluster_with_its_data(cluster, monkeypatch):
    first = cluster.new_node()
    first.start()
    contents = fill(first, "v", 4 * MIB)
    assert "--cluster" in first.refuses("node", "token")
    first.restart("--cluster", "--node-name", first.name)
    check(first, "v", contents)
    assert not (first.dir / "state.redb").exists() and (first.dir / "state.redb.old-1").exists()

    invitation = token(first)
    with monkeypatch.context() as patch:
        patch.setenv("VARVE_JOIN", invitation)
        second = cluster.new_node().start("--node-name", "n2")
    assert voters(second) == [1] and second.etcd_pid() is None
    third = cluster.new_node().start("--join", invitation, "--node-name", "n3", "--rack", "east")
    cluster.wait_healthy()
    assert voters(third) == [1, 2, 3] and first.sees(third)["rack"] == "east"
    for path in [third.dir / "cluster.json", third.dir / "tls/node.key"]:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600

    # The same lines serve for every start, in any order.
    pids = [node.etcd_pid() for node in cluster.nodes]
    cluster.kill(cluster.nodes)
    wait_for(lambda: all(map(has_ended, pids)), "etcd to end with its node")
    third.spawn("--join", invitation)
    wait_reason(third, f"node 1 does not answer at {first.listen}:9401")
    assert "Waiting for etcd's quorum" in third.log()
    first.start("--cluster")
    third.wait_ready()
    second.start()
    cluster.wait_healthy()
    assert len(second.status()["nodes"]) == 3 and first.sees(third)["rack"] == "east"
    check(third, "v", contents)


def test_what_cannot_work_is_refused_before_anything_changes(cluster, tmp_path):
    first, stranger = cluster.add(), cluster.new_node().start("--cluster")
    good, brief = token(first), token(first, "--valid-for", "1s")
    expired = time.monotonic() + 2
    node = cluster.new_node()
    no_etcd = {"env": {**os.environ, "PATH": str(tmp_path)}}

    assert "apt install etcd-server" in refuses_to_start(node, "--cluster", **no_etcd)
    assert "apt install etcd-server" in refuses_to_start(node, "--join", good, **no_etcd)
    assert "starts with varve1-" in refuses_to_start(node, "--join", "nonsense")
    message = refuses_to_start(node, "--join", good[:-3])
    assert "cut short" in message and good[20:60] not in message
    time.sleep(max(expired - time.monotonic(), 0))
    assert "expired" in refuses_to_start(node, "--join", brief)
    assert "leave them out" in refuses_to_start(node, "--join", good, "--no-wire-encryption")
    assert "add --cluster" in refuses_to_start(node, "--rack", "east")
    assert "--cluster-listen" in refuses_to_start(node, "--cluster", "--cluster-listen", "0.0.0.0")
    assert "not a valid rack name" in refuses_to_start(node, "--join", good, "--rack", "a b")
    assert "not a valid volume name" in refuses_to_start(node, "--cluster", "--volume", "a b:1G")
    assert "not an etcd URL" in refuses_to_start(node, "--etcd", node.listen)
    with socket.create_server((node.listen, 9402)):
        assert "--etcd-peer-port" in refuses_to_start(node, "--join", good)
    stranger.stop()
    assert "another cluster" in refuses_to_start(node, "--join", good, "--drive", stranger.drives[0])
    assert not (node.dir / "cluster.json").exists() and not node.drives[0].exists()

    assert "another cluster" in stranger.refuses("up", "--join", good)
    assert "cannot be turned off" in stranger.refuses("up", "--no-wire-encryption")
    assert "its own etcd" in stranger.refuses("up", "--etcd", f"http://{stranger.listen}:2379")

    contents = fill(node.start(), "mine", MIB)
    node.stop()
    assert "volumes of its own" in node.refuses("up", "--join", good)
    check(node.start(), "mine", contents)
    assert len(first.status()["nodes"]) == 1


def test_a_machine_joins_with_its_default_drive_file(cluster):
    first, node = cluster.add(), cluster.new_node(drives=0)
    own = node.dir / "drive0.img"
    drive = ["--drive", f"{own},size=512M,sparse"]
    node.start(*drive).stop()
    node.start("--join", token(first), "--node-name", node.name, *drive[:1], f"{drive[1]},wipe")
    assert (node.dir / "drive0.img.old-1").exists()
    contents = fill(first, "v", 4 * MIB, copies=2)

    # Now the file holds the cluster's data, and must stay where it is.
    node.stop()
    (node.dir / "cluster.json").unlink()
    node.refuses("up", *drive)
    node.start("--join", token(first), *drive)
    cluster.wait_healthy()
    assert node.status()["node"] == 2 and not (node.dir / "drive0.img.old-2").exists()
    check(node, "v", contents)


def test_etcd_admits_only_nodes_and_ignores_the_environment(cluster, monkeypatch):
    monkeypatch.setenv("ETCD_NAME", "another")
    node = cluster.add("--no-wire-encryption")
    assert "varve/" in node.etcdctl("get", "--prefix", "", "--keys-only").stdout

    anonymous = ssl.create_default_context(cafile=node.dir / "tls/ca.pem")
    for port in 9402, 9403:
        with (
            pytest.raises(OSError),
            socket.create_connection((node.listen, port)) as plain,
            anonymous.wrap_socket(plain, server_hostname=node.listen) as secured,
        ):
            secured.sendall(b"GET /version HTTP/1.0\r\n\r\n")
            secured.recv(1)

    contents = fill(node, "v", 4 * MIB)
    check(cluster.add(), "v", contents)
    pid = node.etcd_pid()
    node.stop()
    assert has_ended(pid)


def test_a_member_comes_back_after_a_crash_and_after_losing_its_data(cluster):
    first, second, third = grow(cluster, 3)
    contents = fill(first, "v", 4 * MIB)

    pid = second.etcd_pid()
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: second.etcd_pid() not in (None, pid), "a new etcd")
    cluster.wait_healthy()

    def damage(directory):
        next(directory.glob("member/wal/*.wal")).write_bytes(noise("wal", MIB))

    for node, harm in (first, shutil.rmtree), (third, damage):
        old = seat(node)
        node.kill()
        harm(old)
        node.start()
        wait_for(lambda node=node, old=old: seat(node) not in (None, old), "a new member")
        cluster.wait_healthy()
    assert old.exists() and voters(second) == [1, 2, 3]
    check(third, "v", contents)


def test_voters_follow_the_number_of_nodes(cluster):
    first, second, *rest = grow(cluster, 5)
    assert voters(first) == [1, 2, 3, 4, 5]
    contents = fill(first, "v", 4 * MIB, copies=2)

    for leaving, left in (first, 3), (second, 3), (rest[0], 1):
        rest[-1].run("node", "remove", leaving.name)
        assert leaving.process.wait(120) == 0
        cluster.nodes.remove(leaving)
        cluster.wait_healthy()
        assert len(rest[-1].status()["quorum"]["voters"]) == left
    check(rest[-1], "v", contents)

    assert "has been removed" in first.refuses("up")
    assert "PRIVATE KEY" not in (first.dir / "cluster.json").read_text() and not (first.dir / "tls").exists()


def test_new_voters_catch_up_from_a_snapshot(cluster):
    first = cluster.add()
    contents = fill(first, "v", 4 * MIB)

    def has_snapshot(node):
        return any(seat(node).glob("member/snap/*.snap"))

    def write_a_while():
        with suppress(subprocess.TimeoutExpired):
            first.etcdctl("check", "perf", "--load=m", f"--prefix={time.time()}/", timeout=3)

    wait_for(lambda: write_a_while() or has_snapshot(first), "etcd to take a snapshot")
    # After a restart etcd has only the log that follows its snapshot.
    first.restart()
    _, second, third = grow(cluster, 3)
    assert has_snapshot(second) and has_snapshot(third)
    first.kill()
    check(third, "v", contents)


@pytest.mark.soak
def test_a_voter_that_stays_dead_is_replaced(cluster):
    first, second, _, _ = grow(cluster, 4)
    second.kill()
    wait_for(
        lambda: voters(first) == [1, 3, 4] and len(first.status()["quorum"]["voters"]) == 3, "a new voter"
    )
    second.start()
    cluster.wait_healthy()
    wait_for(lambda: second.etcd_pid() is None and seat(second) is None, "the old member to be given up")


def test_nodes_find_each_other_at_new_addresses(cluster):
    first, second = grow(cluster, 2)
    contents = fill(first, "v", 4 * MIB)

    # The only voter, and then two of three at once, on other ports too.
    first.restart(*first.move_to(cluster.network.add_host()))
    third = grow(cluster, 3)[2]
    cluster.kill([first, second])
    first.spawn(*first.move_to(cluster.network.add_host()), "--cluster-port", 9501)
    second.spawn(*second.move_to(cluster.network.add_host()), "--etcd-peer-port", 9502)
    first.wait_ready()
    second.wait_ready()
    cluster.wait_healthy()

    # All of them, two of which take each other's place.
    cluster.kill(cluster.nodes)
    hosts = cluster.network.add_host(), third.host, second.host
    first.spawn(*first.move_to(hosts[0]))
    for node, host in zip([second, third], hosts[1:], strict=True):
        node.spawn(*node.move_to(host), "--peer", f"{first.listen}:9501")
    for node in cluster.nodes:
        node.wait_ready()
    cluster.wait_healthy()
    check(third, "v", contents)


def test_a_full_etcd_is_shrunk_and_takes_writes_again(cluster):
    node = cluster.add("--etcd-quota", "16M")
    junk = noise("junk", MIB // 2).hex()
    answers = (node.etcdctl("put", "junk", input=junk, check=False) for _ in range(200))
    assert any("space exceeded" in done.stderr for done in answers)
    wait_for(lambda: "etcd was full, and takes writes again" in node.log(), "the alarm to be cleared")
    cluster.wait_healthy()
    assert node.status()["quorum"]["size_bytes"] < 8 * MIB
    check(node, "v", fill(node, "v", MIB))


@pytest.mark.soak
def test_history_is_dropped_and_its_space_given_back(cluster):
    node = cluster.add("--etcd-quota", "32M")
    for _ in range(16):
        node.etcdctl("put", "junk", input=noise("junk", MIB // 2).hex())
    wait_for(lambda: node.status()["quorum"]["size_bytes"] > 12 * MIB, "etcd to grow")

    def has_shrunk():
        # etcd counts compacted pages as free only after later writes.
        node.etcdctl("put", "tick", "tock")
        return node.status()["quorum"]["size_bytes"] < 4 * MIB

    wait_for(has_shrunk, "etcd to shrink", timeout=300)
    assert "full" not in node.log()


def test_running_nodes_follow_a_recovery_and_a_lost_directory_joins_again(cluster):
    first, second, third = grow(cluster, 3)
    contents = fill(first, "v", 4 * MIB, copies=2)

    second.stop()
    assert "needs no recovery" in second.refuses("recover", "--drive", *second.drives)
    first.kill()
    assert "directory of node 2" in second.refuses("recover", "--drive", *first.drives)

    # Two of three voters lose their data, while the third node runs on.
    remove_tree(first.dir)
    remove_tree(second.dir / "etcd")
    second.spawn()
    wait_reason(second, "etcd data is gone")
    second.kill()
    third.wait_problem("quorum_lost")
    kept = seat(third)

    begun = second.json("recover", "--drive", *second.drives)
    assert begun["kept_authority"] and begun["node"] == 2
    second.spawn()
    first.spawn(*first.first_flags(), "--join", begun["token"])
    first.wait_ready()
    second.wait_ready()
    wait_for(lambda: third.output().count("\nready") == 2, "the running node to start again")
    cluster.wait_healthy()
    assert kept.exists() and seat(third) != kept and first.status()["node"] == 1
    for node in cluster.nodes:
        check(node, "v", contents)


def test_a_cluster_is_recovered_from_its_drives_alone(cluster):
    first, second = grow(cluster, 2)
    contents = fill(first, "v", 4 * MIB)
    second.kill()
    remove_tree(second.dir)
    assert "a node is running" in second.refuses("recover", "--force", "--drive", *second.drives)
    first.kill()
    remove_tree(first.dir)
    assert "varve recover" in refuses_to_start(first, "--cluster")

    begun = second.json("recover", "--drive", *second.drives)
    assert not begun["kept_authority"]
    second.spawn()
    wait_reason(second, "The recovery waits")
    first.start(*first.first_flags(), "--join", token(second))
    second.wait_ready()
    cluster.wait_healthy()
    check(first, "v", contents)


def test_an_old_backup_of_etcd_is_never_acted_on(cluster, tmp_path):
    node = cluster.add()
    node.stop()
    shutil.copytree(node.dir / "etcd", tmp_path / "backup")
    contents = fill(node.start(), "v", 4 * MIB)
    node.stop()
    remove_tree(node.dir / "etcd")
    shutil.move(tmp_path / "backup", node.dir / "etcd")

    assert "varve recover" in node.refuses("up")
    node.run("recover", "--drive", *node.drives)
    check(node.start(), "v", contents)


@contextmanager
def their_etcd(root, address):
    """An empty etcd that wants client certificates. Yields the flags of `varve up` that reach it."""
    root.mkdir(exist_ok=True)
    ca, cert, key = root / "ca.pem", root / "cert.pem", root / "cert.key"
    if not ca.exists():
        new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        leaf = ["-addext", f"subjectAltName=IP:{address}", "-addext", "basicConstraints=CA:FALSE"]
        for more in (
            ["-subj", "/CN=ca", "-out", ca, "-keyout", root / "ca.key"],
            ["-subj", "/CN=etcd", "-out", cert, "-keyout", key, "-CA", ca, "-CAkey", root / "ca.key", *leaf],
        ):
            subprocess.run([*new, *more], check=True, capture_output=True)
    url, peer = f"https://{address}:9403", f"http://{address}:9402"
    flags = [f"--listen-client-urls={url}", f"--advertise-client-urls={url}", "--client-cert-auth"]
    flags += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
    flags += [f"--initial-cluster=default={peer}", f"--data-dir={root}/data"]
    flags += [f"--trusted-ca-file={ca}", f"--cert-file={cert}", f"--key-file={key}"]
    with subprocess.Popen(["etcd", *flags], stderr=subprocess.DEVNULL) as etcd:
        try:
            health = ["etcdctl", f"--endpoints={url}", f"--cacert={ca}", f"--cert={cert}", f"--key={key}"]
            health += ["endpoint", "health"]
            wait_for(lambda: subprocess.run(health, capture_output=True, check=False).returncode == 0, "etcd")
            yield ["--etcd", url, "--etcd-ca", ca, "--etcd-cert", cert, "--etcd-key", key]
        finally:
            etcd.kill()
    shutil.rmtree(root / "data")


def test_an_existing_etcd_is_used_and_recovered_into(cluster, tmp_path):
    address = cluster.network.add_host().address
    with their_etcd(tmp_path / "theirs", address) as flags:
        first = cluster.new_node()
        assert "--etcd-ca" in refuses_to_start(first, *flags[:2])
        assert "cannot be reached" in refuses_to_start(first, *flags[:4])
        first.start(*flags, "--node-name", first.name)
        contents = fill(first, "v", 4 * MIB)

        second = cluster.new_node()
        assert "varve node token" in refuses_to_start(second, *flags)
        second.start("--join", token(first), "--node-name", second.name)
        cluster.wait_healthy()
        assert second.status()["quorum"]["external"] and first.etcd_pid() is None
        check(second, "v", contents)

        second.stop()
        assert "cannot be reached" in second.refuses("up", "--etcd", f"https://{address}:9404")
        second.start()

        neighbour = cluster.new_node().start(*flags, "--etcd-prefix", "other")
        assert neighbour.json("volume", "list")["volumes"] == []
        cluster.kill(cluster.nodes)
        cluster.nodes.remove(neighbour)

    with their_etcd(tmp_path / "theirs", address):
        first.spawn(*flags)
        wait_reason(first, "no longer holds")
        second.run("recover", "--drive", *second.drives)
        second.start()
        first.wait_ready()
        cluster.wait_healthy()
        check(first, "v", contents)


def test_the_limit_on_open_files_is_raised(make_node):
    node = make_node(start=False)
    node.prefix = ["prlimit", "--nofile=256:4000"]
    limits = Path(f"/proc/{node.start().process.pid}/limits").read_text()
    assert ["Max", "open", "files", "4000", "4000", "files"] in [line.split() for line in limits.splitlines()]
