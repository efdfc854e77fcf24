"""`varve size`: plans from a file, and a running cluster's working set."""

import json

from data import fill, noise
from harness import MIB, REPO, varve
from nfs import Nfs3, auth_sys

EXAMPLES = REPO / "crates/sizing/examples"
BLOCK = 4096


def plan(*args, **options):
    return json.loads(varve("size", "--json", *args, **options).stdout)


def test_the_example_is_sized_with_no_node(tmp_path):
    example = varve("size", "--example").stdout
    file = tmp_path / "plan.toml"
    file.write_text(example.replace('"', "").replace("_000", ",000"), encoding="utf-16", newline="\r\n")
    found = plan(file)
    assert found == plan("-", input=example) == plan(file, "--nodes", found["nodes"])
    assert found["fits"] and found["spares_lost"]["nodes"] == found["nodes"] - 1
    printed = varve("size", file).stdout
    assert f"{found['nodes']}, with room to lose 1" in printed and f"{found['cost']:,.0f}" in printed

    small = varve("size", file, "--nodes", 7, check=False)
    assert small.returncode == 1 and "It does not fit: capacity" in small.stdout


def test_a_mistake_names_the_file_and_its_line(tmp_path):
    file = tmp_path / "plan.toml"
    file.write_text('[[workload]]\n"capacit\\u001b" = "1 TB"\n')
    done = varve("size", file, check=False)
    assert done.returncode == 1 and f"{file}: line 2:" in done.stderr and "`capacity`?" in done.stderr
    assert "\x1b" not in done.stderr
    for path, reason in (
        (tmp_path, "cannot read"),
        (tmp_path / "none", "cannot read"),
        ("/dev/zero", "64 KiB"),
    ):
        assert reason in plan(path, check=False)["error"]["message"]
    for words in [], [file, "--cluster"], [file, "--nodes", 0], ["--example", "--each"]:
        assert varve("size", *words, check=False).returncode == 2


def test_the_manual_has_the_models_figures():
    manual = (REPO / "docs/sizing.md").read_text()
    for name in "micron.toml", "gigabyte.toml":
        for flags in [], ["--varve"]:
            for found in plan(EXAMPLES / name, "--each", *flags)["plans"]:
                [run] = found["all_up"]["workloads"]
                is_small = run["bytes_per_second"] == run["iops"] * BLOCK
                figure = (
                    f"{run['most_iops'] / 1e3:,.0f} k"
                    if is_small
                    else f"{run['most_bytes_per_second'] / 1e9:.1f} GB/s"
                )
                assert f"| {figure} |" in manual, (name, flags, run["name"])
    for found in plan(EXAMPLES / "terabyte.toml", "--each")["plans"]:
        assert f"| {found['nodes']:,} | {found['ssds']['count']:,} | {found['racks']} |" in manual


def read_over(handle, length, times):
    for offset in [*range(0, length, 16 * BLOCK)] * times:
        handle.pread(16 * BLOCK, offset)


def misses(found):
    return {point["cache_bytes"] // MIB: round(point["miss_ratio"], 1) for point in found["curve"]}


def test_a_cluster_estimates_its_working_set(make_cluster):
    first, second = make_cluster(size=2).nodes
    assert "Too little has been read" in first.run("size", "--cluster").stdout
    # Each node's clients read 6 MiB five times, so a cache of 12 MiB would miss only the first time.
    for node, name in (first, "a"), (second, "b"):
        fill(node, name, 8 * MIB)
        handle = node.connect(name)
        read_over(handle, 6 * MIB, 5)
        handle.pread(MIB, 7 * MIB)
    for node in first, second:
        found = node.json("size", "--cluster")
        assert (found["nodes_heard"], found["touched_bytes"], found["read_bytes"]) == (2, 12 * MIB, 60 * MIB)
        assert 11 * MIB <= found["working_set_bytes"] <= 12 * MIB
        assert misses(found) == {1: 1, 2: 1, 4: 1, 8: 1, 16: 0.2}
    assert "Working set" in first.run("size", "--cluster").stdout


def test_objects_and_files_count_too(node):
    node.run("bucket", "create", "pictures")
    s3 = node.s3(node.json("key", "create", "reader"))
    s3.put_object(Bucket="pictures", Key="one", Body=noise(1, 16 * BLOCK))
    for _ in range(8):
        s3.get_object(Bucket="pictures", Key="one")["Body"].read()
    assert node.json("size", "--cluster")["read_bytes"] == 8 * 16 * BLOCK

    node.run("share", "create", "home", "--owner", "0:0")
    with Nfs3(node.nfs_port, auth=auth_sys()) as nfs:
        file = nfs.create(nfs.mount("/home"), "one")
        for _ in range(2):
            nfs.write(file, 0, noise(2, 32 * BLOCK))
            nfs.read(file)
    assert node.json("size", "--cluster")["read_bytes"] == (8 * 16 + 2 * 32) * BLOCK
