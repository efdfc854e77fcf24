"""The measurements of `tools/bench` that are about tenants."""

import statistics
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import bench_rig as rig
from bench_rig import MIB, POOL, Node, lasting

TENANTS = {
    "plain": [],
    "zstd+aes": ["--compress=zstd", "--encrypt"],
    "+dedupe": ["--compress=zstd", "--encrypt", "--dedupe"],
}


def own_volume(node: Node, tenant: str, size_bytes: int, *flags: str) -> None:
    """Makes a tenant and a volume of one name."""
    node.ask("tenant", "create", tenant, *flags)
    node.ask("volume", "create", tenant, f"{size_bytes // MIB}M", "--pool", POOL, "--tenant", tenant)


def job(node: Node, volume: str, pattern: str, block: str, depth: int, size: int, seconds: int) -> list[str]:
    command = node.fio_command(pattern, block, depth, size, *lasting(seconds))
    uri = node.ask("volume", "show", volume)["uris"][0]
    return [f"--uri={uri}" if word.startswith("--uri=") else word for word in command]


def figures(output: str, pattern: str) -> Any:
    return rig.first_job(output)[pattern.removeprefix("rand")]


@contextmanager
def beside(command: list[str]) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as load:
        try:
            yield load
        finally:
            load.kill()


def limits(nodes: list[Node], size: int, seconds: int) -> dict[str, float]:
    """One client of one tenant on each node, all wanting more than the limit."""
    own_volume(nodes[0], "limited", size)
    found = {}
    for flag, wanted, block, field, unit in [
        ("iops", 500, "4k", "iops", 1),
        ("iops", 5000, "4k", "iops", 1),
        ("bandwidth", 20 * MIB, "128k", "bw_bytes", MIB),
    ]:
        other = "bandwidth" if flag == "iops" else "iops"
        nodes[0].ask("tenant", "set", "limited", f"--{flag}={wanted}", f"--{other}=off")
        commands = [job(node, "limited", "randwrite", block, 8, size, seconds) for node in nodes]
        loads = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
        total = sum(figures(load.communicate()[0], "randwrite")[field] for load in loads)
        found[f"reached of {flag} {wanted // unit}, %"] = 100 * total / wanted
    return found


def fairness(nodes: list[Node], size: int, seconds: int, rounds: int) -> dict[str, float]:
    """A tenant at depth 1, alone and beside one that writes at depth 64 through the last node."""
    for tenant in ["light", "heavy"]:
        own_volume(nodes[0], tenant, size)
        rig.run(*job(nodes[0], tenant, "write", "4m", 4, size, 2))
    found: dict[str, list[float]] = {}

    def note(name: str, value: float) -> float:
        found.setdefault(name, []).append(value)
        return value

    def tail(pattern: str) -> float:
        output = rig.run(*job(nodes[0], "light", pattern, "4k", 1, size, seconds))
        return float(figures(output, pattern)["lat_ns"]["percentile"]["99.000000"]) / 1e3

    for _ in range(rounds):
        heavy = job(nodes[-1], "heavy", "randwrite", "4k", 64, size, seconds + 1)
        note("heavy alone, IOPS", figures(rig.run(*heavy), "randwrite")["iops"])
        for pattern in ["randwrite", "randread"]:
            idle = note(f"light {pattern} p99 alone, us", tail(pattern))
            with beside(heavy) as load:
                note(f"light {pattern} p99 beside heavy, times", tail(pattern) / idle)
                note(f"heavy beside {pattern}, IOPS", figures(load.communicate()[0], "randwrite")["iops"])
    return {name: statistics.median(values) for name, values in found.items()}
