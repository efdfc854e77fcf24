"""`varve import DIRECTORY SHARE`."""

import itertools
import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from data import noise
from devices import needs_loop_devices, system
from harness import KIB, MIB, TIB, VARVE, wait_for
from mounts import Mount, needs_fuse
from trees import IS_ROOT, descend, make_every_kind, posix_acl, rsync_differences, survey, walk

pytestmark = needs_fuse
NUMBERS = itertools.count()
# Root then meets permissions as anyone does.
WITHOUT_PRIVILEGE = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"] if IS_ROOT else []


class Site:
    """A source, and the share that it is to fill."""

    def __init__(self, node, root):
        self.node, self.root, self.name = node, root, f"tree{next(NUMBERS)}"
        self.source = root / "source"
        self.source.mkdir()

    def run(self, *flags, status=0, **options):
        done = self.node.run("--json", "import", self.source, self.name, *flags, check=False, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return json.loads(done.stdout)

    def start(self, *flags):
        command = [VARVE, "--dir", self.node.dir, "--json", "import", self.source, self.name, *flags]
        return subprocess.Popen(command, stdout=subprocess.PIPE)

    @contextmanager
    def mounted(self):
        with Mount(self.node, self.name, self.root / "copy", "--no-cache") as mount:
            yield mount.path


@pytest.fixture
def site(gateway, tmp_path):
    return Site(gateway.node, tmp_path)


def troubles(report):
    return {finding["path"]: finding["trouble"] for finding in report["findings"]}


def test_every_kind_of_file_arrives_and_later_passes_bring_only_changes(site):
    source = site.source
    make_every_kind(source)
    stamps = [path.lstat().st_ctime_ns for path in walk(source)]
    first = site.run()
    assert first["examined"] == first["copied"] == len(stamps) and not first["verified"]
    assert [path.lstat().st_ctime_ns for path in walk(source)] == stamps
    with site.mounted() as copy:
        assert (copy / "large").stat().st_atime_ns == (source / "large").stat().st_atime_ns
        assert survey(copy) == survey(source)
        assert not shutil.which("rsync") or rsync_differences(source, copy) == []
        assert (copy / "holes").stat().st_blocks * 512 == 16 * KIB
        again = site.run()
        assert (again["copied"], again["removed"], again["written_bytes"]) == (0, 0, 0)

        with open(source / "large", "r+b") as file:
            os.pwrite(file.fileno(), b"new", MIB)
        os.truncate(source / "holes", 2 * MIB)
        os.truncate(source / "holes", 5 * MIB)
        shutil.rmtree(source / "a/b")
        (source / "a/b").write_bytes(b"was a directory")
        for name in ["pipe", "loop", "a/twin", "socket"]:
            (source / name).unlink()
        (source / "pipe/inner").mkdir(parents=True)
        (source / "loop").symlink_to("a")
        # It parts from its other name, and looks the same.
        shutil.copy2(source / "plain", source / "a/twin")
        os.link(source / "large", source / "a/large")
        os.removexattr(source / "a", "user.colour")
        os.chmod(source / "nothing", 0o604)
        later = site.run()
        assert later["written_bytes"] == 4 * KIB + len(b"was a directory") + len(b"pear")
        assert survey(copy) == survey(source)
    assert "Verified" in site.node.run("import", source, site.name, "--verify").stdout


def test_verifying_finds_what_sizes_and_times_hide(site):
    for name in ["ours", "theirs"]:
        (site.source / name).write_bytes(b"pear")
    site.run()

    def tamper(path):
        before = path.stat()
        path.write_bytes(b"plum")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    with site.mounted() as copy:
        # The source's time of change gives this one away.
        tamper(site.source / "theirs")
        assert site.run()["mended"] == 1
        tamper(copy / "ours")
        report = site.run("--verify")
        assert (report["mended"], report["verified"]) == (1, True)
        assert survey(copy) == survey(site.source)


def test_deep_wide_and_huge(site):
    here = descend(site.source, 150, make=True)
    os.symlink("bottom", "link", dir_fd=here)
    os.close(here)
    (site.source / "wide").mkdir()
    for number in range(1100):
        (site.source / f"wide/{number}").touch()
    with open(site.source / "huge", "wb") as file:
        os.pwrite(file.fileno(), b"end", TIB)
    assert site.run()["read_bytes"] == 3
    report = site.run("--verify")
    assert (report["examined"], report["copied"], report["verified"]) == (1253, 0, True)
    with site.mounted() as copy:
        here = descend(copy, 150)
        target = os.readlink("link", dir_fd=here)
        os.close(here)
        assert (target, (copy / "huge").stat().st_size) == ("bottom", TIB + 3)
        system("rm", "-r", site.source / ("d" * 60), site.source / "wide")
        assert site.run()["removed"] == 1252 and os.listdir(copy) == ["huge"]


@pytest.mark.skipif(not IS_ROOT, reason="only root can read an unfinished file")
def test_a_killed_pass_leaves_nothing_that_passes_for_whole(site):
    site.node.run("share", "create", site.name)
    with site.mounted() as copy:
        for seed in [1, 2]:
            # The second time it is killed while it changes a file that was whole.
            data = noise(seed, MIB)
            with open(site.source / "file", "wb") as file:
                file.writelines([data] + [bytes(MIB)] * 60)

            def has_begun(start=data[:100]):
                with suppress(FileNotFoundError), open(copy / "file", "rb") as file:
                    return file.read(100) == start

            with site.start("--rate", "2M") as process:
                wait_for(has_begun, "the first data")
                process.kill()
            assert (copy / "file").stat().st_mode & 0o777 == 0
            report = site.run()
            assert (report["copied"], report["mended"]) == (1, 0)
            assert survey(copy) == survey(site.source)


def test_a_changing_file_is_reported(site):
    (site.source / "log").write_bytes(noise(1, MIB))
    with site.start("--rate", "4M", "--verify") as process, open(site.source / "log", "ab", 0) as log:
        wait_for(lambda: log.write(b"more") and process.poll() is not None, "the pass to end")
        report = json.load(process.stdout)
    assert (process.returncode, troubles(report), report["verified"]) == (1, {"log": "changing"}, False)
    assert site.run("--verify")["copied"] == 1


def test_what_cannot_be_read_keeps_its_copy(site):
    (site.source / "closed").mkdir()
    for name in ["closed/file", "secret", "open"]:
        (site.source / name).write_bytes(b"old")
    site.run()
    for name in ["secret", "open"]:
        (site.source / name).write_bytes(b"newer")
    for name in ["closed", "secret"]:
        (site.source / name).chmod(0)
    report = site.run(status=1, prefix=WITHOUT_PRIVILEGE)
    assert (troubles(report), report["removed"]) == ({"closed": "failed", "secret": "failed"}, 0)
    with site.mounted() as copy:
        contents = [(copy / name).read_bytes() for name in ["closed/file", "secret", "open"]]
        assert contents == [b"old", b"old", b"newer"]


def test_what_a_share_cannot_hold_is_named(site):
    (site.source / ".snapshot/hourly").mkdir(parents=True)
    (site.source / "shared").touch()
    os.setxattr(site.source / "shared", "system.posix_acl_access", posix_acl(group=4, named_user=1234))
    assert troubles(site.run()) == {".snapshot": "left_out", "shared": "left_out"}
    assert not site.run("--verify", status=1)["verified"]
    assert site.run("--verify", "--exclude", ".snapshot", "--drop-acls")["verified"]
    with site.mounted() as copy:
        # The group gets its own rights, and not the mask's.
        assert [(top / "shared").stat().st_mode & 0o777 for top in (site.source, copy)] == [0o660, 0o640]


def test_the_wrong_source_removes_nothing(site, tmp_path):
    node, name, other = site.node, site.name, tmp_path / "other"
    (other / "lost+found").mkdir(parents=True)
    (site.source / "file").write_bytes(b"pear")
    node.run("share", "create", name)
    with site.mounted() as copy:
        (copy / "own").mkdir()
        (copy / "own/file").touch()
        assert "no import filled it" in node.refuses("import", site.source, name)
        assert "itself" in node.refuses("import", copy / "own", name, "--overwrite")
        assert [path.name for path in walk(copy)] == ["own", "file"]
        assert site.run("--overwrite")["removed"] == 2
        assert "is the source mounted" in node.refuses("import", other, name, "--overwrite")
        (other / "stray").touch()
        assert f"filled from {site.source}" in node.refuses("import", other, name)
        site.source.rename(tmp_path / "away")
        other.rename(site.source)
        assert "filled from" in node.refuses("import", site.source, name)
        assert survey(copy) == survey(tmp_path / "away")


def test_mounts_and_joins_within_the_tree(site, tmp_path):
    node, inner = site.node, f"{site.name}-inner"
    node.run("share", "create", inner)
    with Mount(node, inner, site.source / "inner") as mount:
        (mount / "file").write_bytes(b"pear")
        site.run()
        with Mount(node, site.name, site.source / "own"):
            assert troubles(site.run(status=1)) == {"own": "failed"}
    report = site.run(status=1)
    assert (troubles(report), report["removed"]) == ({"inner": "failed"}, 0)
    node.run("share", "join", inner, f"{site.name}:/joined")
    assert troubles(site.run("--overwrite", status=1)) == {"joined": "failed"}
    with site.mounted() as copy:
        assert (os.listdir(copy / "inner"), os.listdir(copy / "joined")) == ([], ["file"])


@contextmanager
def attached(what, where, options):
    where.mkdir(parents=True, exist_ok=True)
    system("mount", "-o", options, what, where)
    try:
        yield
    finally:
        system("umount", where)


@needs_loop_devices
def test_another_disk_in_the_same_place_removes_nothing(site, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / name).write_bytes(b"pear")
        system("mkfs.ext4", "-q", "-d", tmp_path / name, tmp_path / f"{name}.img", "4M")
    for copied in [2, 0]:
        with attached(tmp_path / "a.img", site.source, "loop"):
            assert site.run()["copied"] == copied
        with attached(tmp_path / "b.img", site.source, "loop"):
            assert "filled from" in site.node.refuses("import", site.source, site.name)


@needs_loop_devices
def test_the_copy_of_a_bind_mount_outlives_its_mount_point(site, tmp_path):
    point = site.source / "auto/disk"
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / name).touch()
    (site.source / "stays").touch()
    with attached(tmp_path / "a", point, "bind"):
        site.run()
    with attached(tmp_path / "b", point, "bind"):
        assert troubles(site.run(status=1)) == {"auto/disk": "failed"}
    shutil.rmtree(point.parent)
    report = site.run(status=1)
    assert (troubles(report), report["removed"]) == ({"auto": "failed"}, 0)
    assert site.run("--overwrite")["removed"] == 3


@needs_loop_devices
def test_a_mount_of_a_part_of_the_share_is_no_source(site):
    site.node.run("share", "create", site.name)
    with site.mounted() as copy:
        (copy / "a b/c").mkdir(parents=True)
        (copy / "a b/c/file").touch()
        before = survey(copy)
        with attached(copy / "a b", site.source, "bind"):
            for source in [site.source, site.source / "c"]:
                assert "itself" in site.node.refuses("import", source, site.name, "--overwrite")
        assert survey(copy) == before


def test_a_share_that_is_joined_beneath_its_source_is_not_entered(site):
    node, outer = site.node, f"{site.name}-outer"
    for name in [outer, site.name]:
        node.run("share", "create", name)
    node.run("share", "join", site.name, f"{outer}:/own")
    with Mount(node, outer, site.source) as mount:
        (mount / "file").touch()
        assert troubles(site.run(status=1)) == {"own": "failed"}
        assert os.listdir(mount / "own") == ["file"]


def test_an_excluded_name_outlives_its_directory(site):
    (site.source / "a/b").mkdir(parents=True)
    for name in ["a/b/own", "a/b/other", "stays"]:
        (site.source / name).touch()
    site.run()
    shutil.rmtree(site.source / "a")
    report = site.run("--exclude", "own", status=1)
    assert (troubles(report), report["removed"]) == ({"a": "failed"}, 1)
    assert site.run()["removed"] == 3


def test_an_old_file_that_takes_the_place_of_its_like_is_read(site, tmp_path):
    current, following = site.source / "current", tmp_path / "next"
    for directory, data in [(current, b"pear"), (following, b"plum")]:
        directory.mkdir()
        (directory / "file").write_bytes(data)
        os.utime(directory / "file", (1000, 1000))
    # A pass trusts no time of change that is more recent.
    time.sleep(3)
    assert [site.run()["read_bytes"] for _ in range(2)] == [4, 0]
    current.rename(tmp_path / "old")
    following.rename(current)
    assert site.run()["mended"] == 1


def test_bad_input_creates_nothing(site):
    node, name = site.node, site.name
    assert "cannot read" in node.refuses("import", site.source / "absent", name)
    for flags in [("--rate", "0"), ("--exclude", "a/b"), ("--region", "x"), ("--pool", "absent")]:
        node.refuses("import", site.source, name, *flags)
    node.refuses("share", "show", name)
    (site.source / "file").write_bytes(noise(1, 2 * MIB))
    node.run("share", "create", name, "--limit", "1M")
    assert "its tenant is default" in node.refuses("import", site.source, name, "--tenant", "other")
    assert "the share is full" in node.refuses("import", site.source, name)
    node.run("bucket", "create", f"{name}-b")
    node.refuses("import", site.source, f"{name}-b")


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.skipif(not IS_ROOT or not shutil.which("rsync"), reason="needs root and rsync")
def test_usr_arrives_without_a_difference(make_node, tmp_path):
    source = Path(os.environ.get("VARVE_IMPORT_TREE", "/usr"))
    size_bytes = int(system("du", "-s", "--block-size=1", source).split()[0])
    node = make_node(drives=1, drive_size=f"{2 * size_bytes // MIB + 1024}M")
    first = node.json("import", source, "usr", timeout=3000)
    print(first)
    assert first["copied"] == first["examined"] > 1000 and not first["findings"]
    with Mount(node, "usr", tmp_path / "copy") as mount:
        assert rsync_differences(source, mount.path) == []
    assert node.json("import", source, "usr", timeout=3000)["written_bytes"] == 0
