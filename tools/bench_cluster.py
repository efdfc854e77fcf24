"""Clusters for `tools/bench`: nodes on loopback addresses, with one drive file each and real etcd.

Invariant: whatever is started here is ended, by its process id, when its `with` block ends.
"""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bench_rig as rig
from bench_rig import MIB, Node

POLL_SECONDS = 0.5
WAIT_LIMIT_SECONDS = 900
ENDURANCE_PARTS = 6


@dataclass(frozen=True)
class Shape:
    drive_bytes: int
    nodes: int = 3
    copies: int = rig.COPIES
    encrypted: bool = False

    @property
    def raw_bytes(self) -> int:
        return self.nodes * self.drive_bytes


def wait_until(node: Node, condition: Callable[[Any], bool], what: str) -> None:
    """Polls the node's status."""
    deadline = time.monotonic() + WAIT_LIMIT_SECONDS
    while not condition(status := node.status()):
        if time.monotonic() > deadline:
            raise SystemExit(f"bench: waited {WAIT_LIMIT_SECONDS} s for {what}: {status['health']}")
        time.sleep(POLL_SECONDS)


@contextmanager
def own_cluster(
    varve: Path, root: Path, shape: Shape, volume_bytes: int, number: int = 0
) -> Iterator[list[Node]]:
    """Gives the nodes. The first owns the volume. Clusters that run at once need different numbers."""
    nodes: list[Node] = []
    try:
        for index in range(1, shape.nodes + 1):
            home = root / f"cluster{number}-node{index}"
            home.mkdir()
            if nodes:
                how = ["--join", nodes[0].ask("node", "token")["token"]]
            else:
                how = ["--cluster"] if shape.encrypted else ["--cluster", "--no-wire-encryption"]
            nodes.append(Node(varve, home))
            drive = f"--drive={home}/drive.img,size={shape.drive_bytes // MIB}M"
            nodes[-1].start(*how, f"--listen=127.0.0.{100 + 20 * number + index}", drive)
        owner = nodes[0]
        wait_until(owner, lambda status: status["sound"], "the cluster to form")
        owner.ask("pool", "create", rig.POOL, f"--protect=copies:{shape.copies}", "--failure-domain=host")
        owner.create_volume(volume_bytes)
        name = owner.ask("volume", "move", "vol", "--node", owner.status()["node"])["node"]
        for node in nodes:
            node.uri = node.ask("volume", "show", "vol")["uris"][0]
        yield nodes
        if owner.ask("volume", "show", "vol")["node"] != name:
            raise SystemExit("bench: the volume changed its owner during the run, so the figures are void")
    except SystemExit as failure:
        logs = "".join(f"\n{node.log} ends:\n{node.log.read_text()[-2000:]}" for node in nodes)
        raise SystemExit(f"{failure}{logs}") from None
    finally:
        for node in nodes:
            node.stop(kill=True)


def rates_around_a_repair(
    nodes: list[Node], pattern: str, volume_bytes: int, seconds: int
) -> dict[str, float]:
    """One client of the owner runs throughout, and its rate is read from the owner's counters."""
    owner, victim = nodes[0], nodes[-1]
    victim_id = victim.status()["node"]

    def victim_drive(status: Any) -> Any:
        return next(drive for drive in status["drives"] if drive["node"] == victim_id)

    def iops_until(over: Callable[[Any, float], bool], what: str) -> float:
        before, began = owner.counters(), time.monotonic()
        wait_until(owner, lambda status: over(status, time.monotonic() - began), what)
        counted = owner.counters_since(before)
        if client.poll() is not None:
            raise SystemExit(f"bench: fio ended while waiting for {what}")
        client_bytes = counted["client_written_bytes"] + counted["client_read_bytes"]
        return client_bytes / 4096 / (time.monotonic() - began)

    def steady_iops() -> float:
        return iops_until(lambda _, elapsed: elapsed >= seconds, "a measurement")

    owner.ask("node", "grace", "1h")
    command = owner.fio_command(pattern, "4k", 32, volume_bytes, "--rwmixread=70", *rig.lasting(86_400))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as client:
        try:
            time.sleep(1)
            healthy = steady_iops()
            victim.stop(kill=True)
            wait_until(owner, lambda status: victim_drive(status)["state"] != "up", "the death to be noticed")
            owner.ask("node", "grace", "1s")
            wait_until(owner, lambda status: victim_drive(status)["given_up"], "the repair to start")
            lost_bytes = victim_drive(owner.status())["held_bytes"]
            before, began = owner.counters(), time.monotonic()
            repairing = iops_until(lambda status, _: status["protected"], "the repair")
            took, rebuilt_bytes = time.monotonic() - began, owner.counters_since(before)["rebuilt_bytes"]
            repaired = steady_iops()
        finally:
            client.kill()
    return {
        "IOPS before the node dies": healthy,
        "IOPS during the repair": repairing,
        "IOPS after it": repaired,
        "during, % of before": 100 * repairing / healthy,
        "during, % of after": 100 * repairing / repaired,
        "on the dead node, MiB": lost_bytes / MIB,
        "rebuilt, MiB": rebuilt_bytes / MIB,
        "repair time, s": took,
    }


def watch(nodes: list[Node], until: float) -> dict[str, float]:
    """The owner's rate and the nodes' memory, without their etcd's, until a time of the monotonic clock."""
    owner, began = nodes[0], time.monotonic()
    for node in nodes:
        node.forget_peak()
    before, samples = owner.counters(), [owner.rss_mib()]
    while time.monotonic() < until:
        time.sleep(POLL_SECONDS)
        samples.append(owner.rss_mib())
    counted = owner.counters_since(before)
    if not (written_bytes := counted["client_written_bytes"]):
        raise SystemExit(f"bench: nothing was written in {time.monotonic() - began:.0f} s")
    return {
        "IOPS": written_bytes / 4096 / (time.monotonic() - began),
        "bytes cleaned for each written": counted["cleaned_bytes"] / written_bytes,
        "owner's mean RSS, MiB": statistics.mean(samples),
        "owner's peak RSS, MiB": owner.peak_rss_mib(),
        "another node's peak RSS, MiB": max(node.peak_rss_mib() for node in nodes[1:]),
    }


def endure(nodes: list[Node], volume_bytes: int, seconds: int) -> dict[str, dict[str, float]]:
    """Random writes through the owner, without a pause. Gives figures for each part of the time."""
    part_seconds, log = seconds / ENDURANCE_PARTS, nodes[0].log.with_name("longest")
    logging = [f"--write_lat_log={log}", "--log_avg_msec=1000", "--log_max_value=1"]
    command = nodes[0].fio_command("randwrite", "4k", 32, volume_bytes, *rig.lasting(seconds), *logging)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
        try:
            began = time.monotonic()
            parts = [watch(nodes, began + (part + 1) * part_seconds) for part in range(ENDURANCE_PARTS)]
            job = rig.first_job(client.communicate(timeout=WAIT_LIMIT_SECONDS)[0])
        except subprocess.TimeoutExpired:
            raise SystemExit(f"bench: a write has had no answer for {WAIT_LIMIT_SECONDS} s") from None
        finally:
            client.kill()
    if client.returncode or job["error"]:
        raise SystemExit(f"bench: a write failed, with error {job['error']}")
    longest_ms = [0.0] * ENDURANCE_PARTS
    for line in log.with_name(f"{log.name}_lat.1.log").read_text().splitlines():
        at_ms, longest_ns = map(int, line.split(",")[:2])
        part = min(int(at_ms / 1000 / part_seconds), ENDURANCE_PARTS - 1)
        longest_ms[part] = max(longest_ms[part], longest_ns / 1e6)
    print(f"The longest write of all took {job['write']['lat_ns']['max'] / 1e6:.0f} ms.")
    return {
        f"to {(part + 1) * part_seconds:.0f} s": figures | {"longest write, ms": longest_ms[part]}
        for part, figures in enumerate(parts)
    }
