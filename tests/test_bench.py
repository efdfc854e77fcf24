"""`varve bench`, on tiny data for a moment. Nothing here asserts a speed."""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from data import check, fill
from devices import needs_loop_devices
from harness import MIB, PATIENCE_SECONDS, VARVE, varve, wait_for
from test_api import Api

BRIEFLY = ["--seconds", 0.05, "--clients", 1, "--depths", 2]
SMALL = ["--size", "4M", "--age", 0.1]
RUN = "bench-00000000000000ab"


def workloads(report):
    """Also checks that every step has ended some operation, and that none has failed."""
    assert report["stopped"] is None
    assert all(step["latency_us"]["max"] > 0 and step["failed"] == 0 for step in report["steps"])
    return [step["workload"] for step in report["steps"]]


def tenants(node):
    return [tenant["name"] for tenant in node.json("tenant", "list")["tenants"]]


def generators(node):
    """The ids of the node's children that generate load."""
    found = []
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if command.read_bytes().endswith(f"{node.dir}\0bench\0agent\0".encode()):
                found.append(int(command.parent.name))
        except OSError:
            continue
    return found


@contextmanager
def measuring(*args, prefix=()):
    """Gives a benchmark that has just begun its first step."""
    command = list(map(str, [*prefix, VARVE, "--json", *args]))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("Step 1 ") for line in process.stderr)
            yield process
        finally:
            process.kill()


def endless(node, *more):
    flags = [*SMALL, "--clients=1", "--rates=20", "--seconds=900", *more]
    return measuring("--dir", node.dir, "bench", "volume", *flags, prefix=node.prefix)


def test_volumes_and_their_reports(node, tmp_path):
    kept = fill(node, "kept", MIB)
    drive, saved, page = (tmp_path / name for name in ["drive.json", "volume.json", "volume.html"])
    varve("bench", "drive", tmp_path, *SMALL, *BRIEFLY, "--save", drive)
    # On a busy machine, so short a step may end nothing in time.
    raw = json.loads(drive.read_text())
    for step in raw["steps"]:
        step["reads"] = step["writes"] = {"per_second": 1000, "bytes_per_second": 1e9}
    drive.write_text(json.dumps(raw))

    flags = ["--raw", drive, "--price", 900, "--currency", "EUR", "--label", "<img src=x>"]
    table = node.run("bench", "volume", *SMALL, *BRIEFLY, *flags, "--save", saved, "--html", page).stdout
    report = json.loads(saved.read_text())
    assert workloads(report) == ["read", "write", "mixed", "database"]
    assert "p99.99" in table and "a usable TB costs" in table
    reads, writes = report["steps"][:2]
    assert reads["writes"]["latency_us"] is None and writes["reads"]["latency_us"] is None
    assert reads["drive_share"] == pytest.approx(reads["per_second"] / 1000 / 3)
    assert writes["drive_share"] == pytest.approx(writes["per_second"] / 1000)
    assert report["cost"]["per_usable_tb"] == pytest.approx(900e12 / node.pool("default")["nominal_bytes"])
    html = page.read_text()
    assert "<svg" in html and str(node.drives[0]) in html and "&#60;img src=x&#62;" in html
    assert not re.search(r"<(img|script|link)|href=|url\(|https?:", html)

    report["steps"][0]["latency_us"]["p99"] *= 2
    other = tmp_path / "other.json"
    other.write_text(json.dumps(report), encoding="utf-8-sig")
    compared = node.json("bench", "compare", saved, other, "--html", page)
    assert [step["p99_us"]["ratio"] for step in compared["steps"]] == pytest.approx([2, 1, 1, 1])
    assert "B/A" in page.read_text()
    assert "the other on a drive" in node.refuses("bench", "compare", saved, drive)
    assert "not a report" in node.refuses("bench", "compare", saved, page)
    assert tenants(node) == ["default"] and not generators(node)
    check(node, "kept", kept)


def test_pools_shares_buckets_and_a_fixed_rate(node):
    pool = node.json("bench", "pool", *SMALL, *BRIEFLY)
    assert workloads(pool) == ["sequential-write", "sequential-read", "read"]
    assert pool["steps"][0]["item_bytes"] == 4 * MIB
    assert workloads(node.json("bench", "share", "--files", 50, *BRIEFLY)) == ["file-server"]
    bucket = node.json("bench", "bucket", "--size", "512K", "--object-sizes", "64K,512K", *BRIEFLY)
    assert workloads(bucket) == ["write", "read"] * 2

    paced = node.json("bench", "volume", *SMALL, *BRIEFLY, "--workloads=write", "--rates=100,100000000")
    slow, flooded = paced["steps"]
    assert slow["operations"] + slow["unsent"] <= 7 and flooded["unsent"] > 4_900_000
    # Half were due in the first half of the step, and so have waited for at least the rest of it.
    assert flooded["latency_us"]["p50"] > 24_000
    assert tenants(node) == ["default"]


def test_a_run_is_alone_and_tidies_up_however_it_ends(node):
    node.run("tenant", "create", "lean", "--compress", "zstd", "--dedupe")
    node.run("tenant", "create", RUN)
    node.run("volume", "create", f"{RUN}-0", "1G", "--tenant", RUN)
    own = tenants(node)

    with endless(node, "--like-tenant=lean") as process:
        assert "another benchmark" in node.refuses("bench", "pool")
        [scratch] = set(tenants(node)) - set(own)
        tenant = node.json("tenant", "show", scratch)
        assert (tenant["compression"], tenant["dedupe"]) == ("zstd", True)
        wait_for(lambda: node.json("usage", f"{scratch}-0")["physical_bytes"] >= 4 * MIB, "no byte saved")
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_SECONDS) == 1
    assert tenants(node) == own and not generators(node)

    with endless(node):
        [scratch] = set(tenants(node)) - set(own)
    node.run("volume", "create", "mine", "1G", "--tenant", scratch)
    assert "mine is not the benchmark's" in node.refuses("bench", "clean")
    assert [volume["name"] for volume in node.json("volume", "list")["volumes"]] == [f"{RUN}-0", "mine"]
    node.run("volume", "delete", "mine")
    assert node.json("bench", "clean") == {"removed": [scratch]}

    with endless(node):
        assert generators(node)
        node.kill()
    wait_for(lambda: not generators(node), "the generator to end with its node")
    assert "Removed the scratch data" in node.start().run("bench", "share", "--files=1", *BRIEFLY).stderr
    assert tenants(node) == own

    api = Api(node)
    job = {
        "subject": {"kind": "volume"},
        "workload": "write",
        "length": {"operations": 1},
        "item_bytes": 4096,
    }
    step = {"step": 1, "nodes": [1], "job": job | dict.fromkeys(["datasets", "items", "clients", "depth"], 1)}
    assert api("POST", "/bench", {"run": RUN})[0] == 201
    assert api.error("POST", f"/bench/{RUN}/steps", step) == (409, "conflict")
    check(node, f"{RUN}-0", bytes(4096))


@pytest.mark.soak
def test_the_load_of_a_killed_run_stops_by_itself(node):
    with endless(node):
        assert generators(node)
    wait_for(lambda: not generators(node), "the run to lapse")
    assert "Removed the scratch data" in node.run("bench", "share", "--files=1", *BRIEFLY).stderr


@pytest.mark.soak
def test_a_node_that_dies_ends_the_run(make_cluster):
    cluster = make_cluster(3)
    first, _, last = cluster.nodes
    with endless(first) as process:
        last.kill()
        assert process.wait(PATIENCE_SECONDS) == 1 and last.name in process.stderr.read()
    last.start()
    cluster.wait_healthy()
    first.run("bench", "clean")
    assert tenants(first) == ["default"]


def test_failures_are_counted(node):
    depths = ",".join(map(str, range(1, 1000)))
    flags = [*SMALL, "--workloads=read", "--clients=1", f"--depths={depths}", "--seconds=0.1"]
    with measuring("--dir", node.dir, "bench", "volume", *flags) as process:
        [volume] = node.json("volume", "list")["volumes"]
        node.connect(volume["name"]).trim(4 * MIB, 0)
        # The node counts the fill and the aging too, so the step before this one begins after the trim.
        lines = iter(process.stderr)
        begun = Api(node)("GET", f"/bench/{volume['tenant']}")[1]["nodes"][0]["step"]
        assert any(line.startswith(f"Step {begun + 1} ") for line in lines)
        process.send_signal(signal.SIGTERM)
        report = json.load(process.stdout)
        assert process.wait(PATIENCE_SECONDS) == 1 and "operations failed" in "".join(lines)
    assert report["steps"][-1]["failed"] > 0 and "did not write" in report["steps"][-1]["first_failure"]
    assert "interrupted" in report["stopped"]


def test_mistakes_are_refused_before_any_load(node, tmp_path):
    cases = {
        "from 1 to 1024": ["volume", "--depths=0"],
        "commas only between": ["volume", "--rates=10,000"],
        "seconds from": ["share", "--seconds=nan"],
        "multiple of 4K": ["bucket", "--object-sizes=1000"],
        "plain amount": ["pool", "--price=25.000"],
        "in flight": ["pool", "--depths=1024"],
        "from 4096 KiB": ["volume", "--size=1M"],
        "left in pool default": ["volume", "--size=1T"],
        "no pool named": ["volume", "--pool=none"],
        "no node named": ["volume", "--nodes=none"],
        "two nodes": ["network"],
        "cannot write": ["volume", "--html", tmp_path / "none/page.html"],
        "not a plain file": ["volume", "--save", tmp_path],
        "for nodes": ["agent"],
    }
    for words, args in cases.items():
        assert words in node.refuses("bench", *args, input="")
    assert tenants(node) == ["default"]


def refused_drive(path, *flags):
    done = varve("bench", "drive", path, *BRIEFLY, *flags, check=False)
    assert done.returncode == 1
    return done.stderr


def test_a_drive_must_be_blank_and_is_left_blank(make_node, tmp_path):
    path, blank = tmp_path / "disk.img", bytes(10 * MIB)
    for offset in [1080, 5 * MIB + 17, 10 * MIB - 1]:
        contents = blank[:offset] + b"x" + blank[offset + 1 :]
        path.write_bytes(contents)
        assert "holds data" in refused_drive(path) and path.read_bytes() == contents
    assert "no such file" in refused_drive(tmp_path / "none.img")
    too_much = shutil.disk_usage(tmp_path).total + 64 * MIB
    path.write_bytes(blank)
    os.truncate(path, too_much)
    for place in [path, tmp_path]:
        assert "too little room" in refused_drive(place, f"--size={too_much // MIB}M")

    path.write_bytes(blank)
    for lock in [fcntl.flock, lambda file, how: fcntl.lockf(file, how, 1, 100)]:
        with open(path, "rb") as file:
            lock(file, fcntl.LOCK_SH)
            assert "in use" in refused_drive(path)
            assert "in use" in refused_drive(tmp_path, "--save", path)
    with measuring("bench", "drive", path, "--age=0", "--rates=20", "--seconds=900") as process:
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_SECONDS) == 1 and path.read_bytes() == blank
    with measuring("bench", "drive", path, "--age=0", "--rates=20", "--seconds=900"):
        assert path.read_bytes() != blank
    done = varve("--json", "bench", "drive", path, "--age=0.1", *BRIEFLY)
    assert workloads(json.loads(done.stdout)) == ["read", "write", "sequential-read", "sequential-write"]
    assert "was killed" in done.stderr and path.read_bytes() == blank

    node = make_node(drives=1)
    assert "in use" in refused_drive(node.drives[0])
    node.stop()
    assert "too large" in refused_drive(path, "--html", node.drives[0])
    assert "is a Varve drive" in refused_drive(node.drives[0])


@pytest.mark.soak
@needs_loop_devices
def test_a_mounted_device_is_refused(make_loop, tmp_path):
    device, _ = make_loop(64 * MIB, mount_on=tmp_path / "mounted")
    assert "in use" in refused_drive(device)


def test_several_nodes_drive_load_at_once(make_cluster):
    first, second = make_cluster(2).nodes
    network = second.json("bench", "network", *BRIEFLY)
    volume = first.json("bench", "volume", *SMALL, *BRIEFLY, "--workloads=mixed", "--remote")
    assert workloads(network) == ["write"] * 2 and workloads(volume) == ["mixed"]
    for step in network["steps"] + volume["steps"]:
        assert [part["name"] for part in step["by_node"] if part["p99_us"]] == [first.name, second.name]
    assert tenants(second) == ["default"] and not generators(first) + generators(second)
