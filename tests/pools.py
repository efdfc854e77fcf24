"""What the tests of erasure codes, tiers and Ceph share."""

import subprocess

from data import CHUNK, check, fill, noise
from harness import MIB, VARVE, once_detached, wait_for


def tier(node, pool, name):
    return next(found for found in node.pool(pool)["tiers"] if found["tier"] == name)


def wait_converted(node, pool, name="capacity"):
    """Waits until all data of the pool is in this tier, and has its form."""

    def converted():
        report = node.pool(pool)
        held = next(found for found in report["tiers"] if found["tier"] == name)["stored_bytes"]
        return report["converting_bytes"] == 0 and held >= 0.98 * report["stored_bytes"] > 0

    wait_for(converted, f"the data of {pool} to reach its {name} tier")


def conform(directory, *words):
    """Runs the suite that every pool engine must pass."""
    directory.mkdir()
    command = [VARVE.with_name("varve-conform"), directory, *words]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)
    finally:
        for drive in directory.iterdir():
            drive.unlink()
    assert done.returncode == 0, done.stdout + done.stderr


def use_every_feature(node, pool):
    """Snapshots, clones, trim, rollback, growth and a crash. Returns each export with its contents."""
    first = fill(node, "v", pool=pool)
    node.run("snapshot", "create", "v@first")
    node.run("clone", "v@first", "twin")
    patch = noise("patch", CHUNK + 4096)
    handle = node.connect("twin")
    handle.pwrite(patch, 512)
    handle.trim(MIB, 8 * MIB)
    twin = bytearray(first)
    twin[512 : 512 + len(patch)] = patch
    twin[8 * MIB : 9 * MIB] = bytes(MIB)
    handle.shutdown()

    handle = node.connect("v")
    handle.pwrite(patch, 0)
    handle.shutdown()
    once_detached(node, "snapshot", "rollback", "v@first", "--force")
    node.run("volume", "grow", "v", "1G")
    node.kill()
    node.start()
    expected = {"v": first, "v@first": first, "twin": bytes(twin)}
    check_all(node, expected)
    return expected


def check_all(node, expected):
    for export, contents in expected.items():
        check(node, export, contents)
