"""`varve backup`, to a directory and to a bucket."""

import os

import pytest
from data import write_all
from datasets import Volume, one_of_each
from harness import MIB, remove_tree, varve


class Backup:
    def __init__(self, node, target, root, **environment):
        self.target, self.secret = target, root / "secret"
        self.options = {"env": os.environ | environment | {"VARVE_BACKUP_SECRET_FILE": str(self.secret)}}
        self(node, "init")

    def __call__(self, node, command, *args, check=True):
        return node.json("backup", command, self.target, *args, check=check, **self.options)

    def refuses(self, node, command, *args):
        return node.refuses("backup", command, self.target, *args, **self.options)


@pytest.mark.parametrize("place", ["directory", "bucket"])
def test_a_destroyed_cluster_is_restored_from_its_backup_alone(make_node, tmp_path, place):
    old, target, keys = make_node(drives=1), tmp_path / "safe", {}
    if place == "bucket":
        store = make_node(drives=1)
        store.run("bucket", "create", "safe")
        key, target = store.json("key", "create", "backup"), f"{store.s3_url()}/safe/site-a"
        keys = {"AWS_ACCESS_KEY_ID": key["access_key"], "AWS_SECRET_ACCESS_KEY": key["secret_key"]}
    old.run("tenant", "create", "acme", "--encrypt")
    datasets, backup = one_of_each(old, "acme"), Backup(old, target, tmp_path, **keys)
    assert [point["full"] for point in backup(old, "run", "--together")["points"]] == [True] * 3
    for dataset in datasets:
        dataset.change("second")
    earlier = datasets[0].contents()
    points = {point["dataset"]: point for point in backup(old, "run")["points"]}
    assert not any(point["full"] for point in points.values())
    datasets[0].change("third")
    backup(old, "run", "volume")
    assert [len(dataset.snapshots()) for dataset in datasets] == [1, 1, 1]
    expected = [dataset.contents() for dataset in datasets]
    old.kill()
    for path in old.drives:
        path.unlink()
    remove_tree(old.dir)

    assert len(backup(old, "verify")["points"]) == 7
    new = make_node(drives=1)
    assert len(backup(new, "restore")["points"]) == 3
    assert [dataset.at(new).contents() for dataset in datasets] == expected
    assert new.json("tenant", "show", "acme")["encrypt"]
    backup(new, "restore", f"volume@{points['volume']['point']}", "--as", "earlier")
    assert Volume(new, "earlier").contents() == earlier
    assert "exists" in backup.refuses(new, "restore", "volume")
    # The new cluster goes on where the old one stopped.
    assert not backup(new, "run", "volume")["points"][0]["full"]


def test_a_backup_shows_nothing_and_hides_no_damage(make_node, tmp_path):
    node, safe = make_node(drives=1), tmp_path / "safe"
    volume, backup = Volume(node, "payroll").create(), Backup(node, safe, tmp_path)
    write_all(node.connect("payroll"), b"salaries" * MIB)
    volume.change(1)
    first = backup(node, "run")["points"][0]["point"]
    volume.change(2)
    second = backup(node, "run")["points"][0]["point"]
    files = [path for path in safe.rglob("*") if path.is_file()]
    assert not any(
        word in str(path).encode() + path.read_bytes() for path in files for word in (b"salaries", b"payroll")
    )
    assert backup.secret.stat().st_mode & 0o777 == 0o600
    (tmp_path / "other").write_text("x" * 64)
    assert "not the backup's secret" in backup.refuses(node, "list", "--secret-file", tmp_path / "other")
    assert "already" in backup.refuses(node, "init")
    assert "backup init" in node.refuses("backup", "run", tmp_path / "unmounted", **backup.options)

    pack, later = safe / "packs" / f"{first}-00000000", safe / "packs" / f"{second}-00000000"
    good = pack.read_bytes()
    for wrong in [good[:-1], good[:99] + bytes([good[99] ^ 1]) + good[100:], later.read_bytes()]:
        pack.write_bytes(wrong)
        assert len(backup(node, "verify", check=False)["failures"]) == 2
    pack.write_bytes(good)
    later.unlink()
    assert "Nothing has been changed" in backup.refuses(node, "restore", "payroll", "--as", "copy")
    assert [found["name"] for found in node.json("volume", "list")["volumes"]] == ["payroll"]

    # It builds on nothing that is broken, and then lets that go.
    (safe / "config" / "varve-backup").unlink()
    (safe / "packs" / f"{'0' * 16}-00000000").write_bytes(b"of a run that was killed")
    (safe / "packs" / "notes.txt").write_text("not the backup's")
    ran = backup(node, "run", "--last", "1")
    assert (ran["points"][0]["full"], ran["removed_points"]) == (True, 2)
    assert {path.name[:16] for path in (safe / "packs").iterdir()} == {ran["points"][0]["point"], "notes.txt"}
    assert backup(node, "run", "--last", "1")["removed_points"] == 0, "the increment needs its base"
    backup(node, "restore", "payroll", "--as", "copy")
    assert Volume(node, "copy").contents() == volume.contents()

    # Another dataset that takes the name does not push the old one's points out.
    node.run("volume", "delete", "payroll", "--with-snapshots", "--force")
    volume.create()
    assert backup(node, "run", "payroll", "--last", "1")["removed_points"] == 0
    assert len(backup(node, "verify")["points"]) == 3
    assert backup(node, "forget", "payroll")["removed_points"] == 3
    assert backup(node, "list")["points"] == []


def test_two_writers_of_one_backup_keep_apart(tmp_path):
    safe, secret = tmp_path / "safe", ["--secret-file", tmp_path / "secret"]
    varve("backup", "init", safe, *secret)
    lock = safe / "locks" / f"{int(safe.stat().st_mtime)}-1-1-1"
    lock.touch()
    assert "another command" in varve("backup", "forget", safe, "db", *secret, check=False).stderr
    lock.rename(lock.with_name("1000-1-1-1"))
    assert "no point" in varve("backup", "forget", safe, "db", *secret, check=False).stderr
    assert not list(lock.parent.iterdir())
