"""The Linux kernel's own NFS and SMB clients, in a virtual machine that `tools/guest` boots."""

import os
import re
import shutil
import subprocess

import nfs4 as v4
import pytest
from harness import REPO, wait_for
from nfs import NfsError

pytestmark = [pytest.mark.soak, pytest.mark.timeout(7300)]

PROGRAMS = [
    "qemu-system-x86_64",
    "busybox",
    "cpio",
    "depmod",
    "mount.nfs",
    "mount.cifs",
    "git",
    "rsync",
    "sqlite3",
]
PACKAGES = "qemu-system-x86 busybox-static cpio kmod nfs-common cifs-utils git rsync sqlite3"
PASSWORD = "only for this test"
NFS_VERSIONS = ["nfs3", "nfs41", "nfs42"]
MOUNTS = {
    "nfs3": "mount -t nfs -o vers=3,proto=tcp,port={nfs},mountport={nfs},nolock $SERVER:/work /mnt",
    "nfs41": "mount -t nfs -o vers=4.1,port={nfs} $SERVER:/work /mnt",
    # It names no version, so the client has to find one.
    "nfs42": "mount -t nfs -o port={nfs} $SERVER:/work /mnt",
    # SQLite turns a shared lock into an exclusive one, which SMB's locks do not allow.
    "smb": f"PASSWD='{PASSWORD}' mount -t cifs -o port={{smb}},user=guest-test,nobrl //$SERVER/work /mnt",
}

FRAME = """
set -euo pipefail
trap 'echo "failed: $BASH_COMMAND"; dmesg | tail' ERR
attach() {{ {mount}; }}
attach
grep /mnt /proc/mounts
{script}
umount /mnt
"""

WORK = """
export GIT_{AUTHOR,COMMITTER}_NAME=test GIT_{AUTHOR,COMMITTER}_EMAIL=test@example.org
git config --global safe.directory '*'
tar -xf tree.tar -C /run
tar -xf tree.tar -C /mnt
git -C /mnt/tree init -q
git -C /mnt/tree add .
git -C /mnt/tree commit -qm first
rsync -rt --exclude .git /mnt/tree/ /mnt/copy/
{
  echo 'create table t(n integer primary key, b);'
  for _ in {1..20}; do echo 'insert into t(b) select randomblob(900) from generate_series(1, 50);'; done
  echo 'delete from t where n % 2; vacuum;'
} | sqlite3 -bail /mnt/test.db
echo "guest: worked"
"""

# The node dies under a copy and a run of transactions, with a locked file and an unlinked one open.
KILL = """
exec 3>/mnt/locked 4<>/mnt/unlinked
flock 3
echo before | tee /dev/fd/4 >&3
rm /mnt/unlinked
(for round in 1 2; do cp -r /run/tree /mnt/churn$round; done) & copier=$!
seq -f 'insert into t(b) values (%g);' 100 | sqlite3 -bail /mnt/test.db & writer=$!
echo "guest: kill the node"
wait $copier
wait $writer
until [ -e /mnt/restarted ]; do touch /mnt; sleep 1; done
echo after >&3
sync /mnt/locked
echo "guest: check the lock"
until [ -e /mnt/checked ]; do touch /mnt; sleep 1; done
echo 3 >/proc/sys/vm/drop_caches
[ "$(cat <&4)" = before ]
exec 3>&- 4>&-
umount /mnt
attach
[ "$(echo $(</mnt/locked))" = "before after" ]
for round in 1 2; do diff -r /run/tree /mnt/churn$round; done
[ "$(sqlite3 /mnt/test.db "select count(*), sum(b) from t where typeof(b) = 'integer'")" = "100|5050" ]
"""

CHECK = """
umount /mnt
attach
diff -r -x .git /run/tree /mnt/tree
diff -r /run/tree /mnt/copy
git -C /mnt/tree fsck --strict
[ -z "$(git -C /mnt/tree status --porcelain)" ]
[ "$(sqlite3 /mnt/test.db 'pragma integrity_check')" = ok ]
[ "$(sqlite3 /mnt/test.db "select count(*) from t where typeof(b) = 'blob'")" = 500 ]
rm -r /mnt/copy
"""

CASES = """
python3 - <<'PYTHON'
import os

os.chdir("/mnt")
with open("dated", "w") as file:
    print("text", file=file, flush=True)
    os.utime(file.fileno(), (1299196800, 1299196800))

with open("sparse", "w+b", buffering=0) as file:
    os.pwrite(file.fileno(), b"x" * (8 << 20), 1 << 30)
    assert file.seek(0, os.SEEK_DATA) <= 1 << 30
    assert file.seek(1 << 30, os.SEEK_HOLE) == (1 << 30) + (8 << 20)

os.mkdir("many")
for number in range(1000):
    os.link("sparse", f"many/{number:0200}")
for entry in os.scandir("many"):
    os.unlink(entry.path)
os.rmdir("many")

os.chmod(".", 0o777)
os.setuid(1000)
descriptor = os.open("read-only", os.O_CREAT | os.O_WRONLY, 0o444)
os.write(descriptor, b"text")
os.fsync(descriptor)
PYTHON
umount /mnt
attach
[ "$(stat -c %Y /mnt/dated) $(stat -c '%a %s' /mnt/read-only)" = "1299196800 444 4" ]
[ "$(ls /mnt/.snapshot; ls /mnt/.snapshot/empty)" = empty ]
"""

PJDFSTEST = """
cat >/run/pjdfstest.toml <<'CONFIG'
[features]
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.05
allow_remount = true
[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"]]
CONFIG
# These come first: the client refuses to remount once other tests have left it unlinked files.
NO_COLOR=1 ./program -c /run/pjdfstest.toml -p /mnt erofs || true
sed -i -e '1a posix_fallocate = {}' -e '/allow_remount/s/true/false/' /run/pjdfstest.toml
NO_COLOR=1 ./program -c /run/pjdfstest.toml -p /mnt -s /run || true
"""

# What the protocols force. docs/nfs4.md says why.
FORCED_FAILURES: dict[str, set[str]] = {
    "nfs3": {"utimensat::y2038", "unlink::open_file_not_freed"},
    "nfs41": set(),
    "nfs42": set(),
}

FSX = """
cat >/run/fsx.toml <<'CONFIG'
[weights]
close_open = 1
invalidate = 1
fsync = 1
{more}
CONFIG
./program -f /run/fsx.toml -N 100000 -S 1 -P /run /mnt/file
"""


@pytest.fixture
def guest(make_node, tmp_path):
    """Runs a script with the share `work` at /mnt, and returns its lines. `guest.node` serves it."""
    if not all(shutil.which(program) or shutil.which(program, path="/sbin") for program in PROGRAMS):
        pytest.skip(f"needs: apt-get install {PACKAGES}")
    node = make_node(drives=2, drive_size="2G")
    node.run("share", "create", "work", "--owner", "0:0", "--mode", "755")

    def run(protocol, script, reactions=None):
        mount = MOUNTS[protocol].format(nfs=node.nfs_port, smb=node.smb_port)
        (tmp_path / "script").write_text(FRAME.format(mount=mount, script=script))
        port = node.smb_port if protocol == "smb" else node.nfs_port
        command = [REPO / "tools/guest", "--port", str(port), "--timeout", "7200", "script"]
        lines = []
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
            try:
                for line in process.stdout:
                    print(line, end="", flush=True)
                    lines.append(line.strip())
                    (reactions or {}).pop(lines[-1], lambda: None)()
            except BaseException:
                process.terminate()
                raise
        assert process.returncode == 0 and not reactions
        return lines

    run.node = node
    return run


def pack_tree(tmp_path, *directories):
    command = ["tar", "-cf", tmp_path / "tree.tar", "--transform", "s,^,tree/,", *directories]
    subprocess.run(command, cwd=REPO, check=True)


def copy_suite(variable, tmp_path):
    if variable not in os.environ:
        pytest.skip(f"{variable} does not name the program")
    shutil.copy(os.environ[variable], tmp_path / "program")


@pytest.mark.parametrize("protocol", NFS_VERSIONS)
def test_real_work_over_nfs_goes_on_through_a_kill(guest, protocol, tmp_path):
    node = guest.node

    def has_begun(client):
        return "churn1" in client.list(client.find("work")) and client.list(client.find("work", "churn1"))

    def kill():
        with v4.Nfs4(node.nfs_port) as client:
            client.begin()
            wait_for(lambda: has_begun(client), "the copy to get under way")
        node.kill()
        node.start()
        with v4.Nfs4(node.nfs_port) as client:
            client.begin().on(client.find("work"), v4.mkdir("restarted"))

    def check_lock():
        with v4.Nfs4(node.nfs_port) as client:
            client.begin()
            # A mount of version 3 keeps its locks to itself.
            if protocol != "nfs3":
                with pytest.raises(NfsError, match="DENIED"):
                    client.on(client.find("work", "locked"), v4.probe_lock(0, 1))
            client.on(client.find("work"), v4.mkdir("checked"))

    pack_tree(tmp_path, "crates/nfs", "crates/share", "docs")
    node.run("snapshot", "create", "work@empty")
    guest(
        protocol,
        WORK + KILL + CHECK + CASES,
        {"guest: kill the node": kill, "guest: check the lock": check_lock},
    )
    node.run("scrub", "--wait")


def test_real_work_over_smb(guest, tmp_path):
    if os.geteuid() != 0 or not shutil.which("smbd", path="/usr/sbin"):
        pytest.skip("needs root, and: apt-get install samba samba-vfs-modules libnss-wrapper")
    pack_tree(tmp_path, "crates/nbd")
    guest.node.run("share", "export", "work", "--smb")
    guest.node.run("share", "user", "add", "work", "guest-test", "--password-stdin", input=PASSWORD)
    guest("smb", WORK + CHECK)


@pytest.mark.parametrize("protocol", NFS_VERSIONS)
def test_pjdfstest_fails_only_where_the_protocol_forces_it(guest, protocol, tmp_path):
    copy_suite("VARVE_PJDFSTEST", tmp_path)
    lines = guest(protocol, PJDFSTEST)
    assert sum(map(int, re.findall(r"(\d+) passed", "\n".join(lines)))) > 300
    assert {line.split()[0] for line in lines if line.endswith(" FAILED")} <= FORCED_FAILURES[protocol]


@pytest.mark.parametrize("protocol", NFS_VERSIONS)
def test_fsx_finds_nothing(guest, protocol, tmp_path):
    copy_suite("VARVE_FSX", tmp_path)
    more = "punch_hole = 1\nposix_fallocate = 1\ncopy_file_range = 1" if protocol == "nfs42" else ""
    assert any("A-OK" in line for line in guest(protocol, FSX.format(more=more)))
