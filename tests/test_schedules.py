"""Snapshots of several datasets at one instant, and on a schedule."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from datasets import KINDS, Volume
from harness import wait_for


@pytest.mark.parametrize("is_spread", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_snapshots_taken_together_keep_the_order_of_writes(make_node, make_cluster, is_spread):
    nodes = make_cluster().nodes if is_spread else [make_node()]
    node = nodes[0]
    volume, share, bucket = datasets = [kind(node, kind.kind).create() for kind in KINDS]
    for dataset, owner in zip(datasets, nodes if is_spread else [], strict=False):
        node.run(dataset.kind, "move", dataset.name, "--node", owner.name)
    handle, nfs, s3, counts = node.connect("volume"), share.client(), bucket.client(), []
    file = nfs.create(nfs.mount("/share"), "count")

    def count_until(taking):
        """Each count goes to the volume, then to the share, then to the bucket."""
        for count in itertools.count(len(counts)):
            handle.pwrite(b"%08d" % count, 0)
            nfs.write(file, 0, b"%08d" % count)
            s3.put_object(Bucket="bucket", Key="count", Body=b"%08d" % count)
            counts.append(count)
            if not taking or taking.done():
                return

    def take_all():
        for number in range(6):
            assert (
                len(
                    node.json("snapshot", "create", *(f"{one.name}@s{number}" for one in datasets))[
                        "snapshots"
                    ]
                )
                == 3
            )

    count_until(None)
    with ThreadPoolExecutor(1) as pool:
        count_until(taking := pool.submit(take_all))
    taking.result()
    for number in range(6):
        node.run("clone", f"bucket@s{number}", f"bucket{number}")
        first = int(node.connect(f"volume@s{number}").pread(8, 0))
        second = int(nfs.read(nfs.lookup(nfs.mount("/share"), ".snapshot", f"s{number}", "count"))[0])
        third = int(s3.get_object(Bucket=f"bucket{number}", Key="count")["Body"].read())
        assert first >= second >= third >= first - 1

    node.run("snapshot", "create", "share@taken")
    assert "already exists" in node.refuses("snapshot", "create", "volume@taken", "share@taken")
    assert "absent" in node.refuses("snapshot", "create", "volume@some", "absent@some")
    assert "one name" in node.refuses("snapshot", "create", "volume@a", "share@b")
    assert "each once" in node.refuses("snapshot", "create", "volume@a", "volume@a")
    assert (len(volume.snapshots()), len(share.snapshots())) == (6, 7)


def test_a_schedule_takes_and_prunes_only_its_own_snapshots(make_node):
    node = make_node(drives=1)
    db, logs = Volume(node, "db").create(), Volume(node, "logs").create()
    node.run("snapshot", "create", "db@auto-shop-by-hand")
    assert (
        node.json("schedule", "set", "slow", "db", "--daily", "7", "--weekly", "4")["every_seconds"] == 86_400
    )
    assert "--every" in node.refuses("schedule", "set", "shop", "db", "--last", "2")
    assert "--hourly" in node.refuses("schedule", "set", "shop", "db")
    assert "absent" in node.refuses("schedule", "set", "shop", "absent", "--hourly", "1")
    node.run("schedule", "set", "shop", "db", "logs", "--every", "1s", "--last", "2")
    first = wait_for(logs.snapshots, "a first snapshot")[0]
    node.restart()
    wait_for(lambda: first not in logs.snapshots() + db.snapshots(), "the first to be pruned")
    node.run("schedule", "delete", "shop")

    def settled():
        own = [name for name in db.snapshots() if name.startswith("auto-shop-2")]
        return len(own) == 2 and own == logs.snapshots()

    wait_for(settled, "the last run to end")
    assert "auto-shop-by-hand" in db.snapshots()
    # The restart has taken no second one, unless midnight has come between.
    daily = [name for name in db.snapshots() if name.startswith("auto-slow-")]
    assert daily and all(name.endswith("-000000") for name in daily)
    assert [found["name"] for found in node.json("schedule", "list")["schedules"]] == ["slow"]


def test_a_dataset_that_has_taken_a_schedules_name_does_not_stop_the_others(make_node):
    node = make_node(drives=1)
    first, second = Volume(node, "first").create(), Volume(node, "second").create()
    node.run("schedule", "set", "all", "first", "--weekly", "2")
    [taken] = wait_for(first.snapshots, "a first snapshot")
    node.run("schedule", "set", "all", "first", "second", "--weekly", "2")
    # Unless a week has just begun.
    assert wait_for(second.snapshots, "one of the other") in ([f"{taken}-alone"], first.snapshots()[1:])
