"""The Linux kernel's own NBD client, in a virtual machine that `tools/guest` boots."""

import shutil
import subprocess

import pytest
from harness import MIB, REPO, wait_for

pytestmark = pytest.mark.soak

SCRIPT = """
set -euo pipefail
attach() { nbd-client $SERVER {port} /dev/nbd0 -N disk -connections 2; }

modprobe nbd
attach
mkfs.ext4 -q /dev/nbd0
mount /dev/nbd0 /mnt
cp -a tree /mnt/kept
sync -f /mnt

# Go on writing until the node dies under the file system.
for ((round = 0; ; round++)); do
  cp -a tree /mnt/churn$round 2>/dev/null || break
  sync -f /mnt 2>/dev/null || break
  ((round > 0)) || echo "guest: kill the node"
  ((round < 2)) || rm -rf /mnt/churn$((round - 1)) 2>/dev/null || break
done
umount /mnt
nbd-client -d /dev/nbd0 || true
until attach; do sleep 1; done

# Mounting replays the journal. After that, nothing may be left to fix.
mount /dev/nbd0 /mnt
diff -r --no-dereference tree /mnt/kept
diff -r --no-dereference tree /mnt/churn0
rm -rf /mnt/churn*
sync -f /mnt
fstrim /mnt
umount /mnt
e2fsck -fn /dev/nbd0

mount -o ro /dev/nbd0 /mnt
diff -r --no-dereference tree /mnt/kept
umount /mnt
nbd-client -d /dev/nbd0
echo "guest: all clean"
"""

PROGRAMS = ["qemu-system-x86_64", "busybox", "cpio", "depmod", "nbd-client"]


def wait_for_more_writes(node):
    def written():
        return node.status()["counters"]["client_written_bytes"]

    before = written()
    wait_for(lambda: written() > before + MIB, "the guest to write more", timeout=600)


def test_ext4_keeps_a_source_tree_through_a_kill(node, tmp_path):
    if not all(shutil.which(program) or shutil.which(program, path="/sbin") for program in PROGRAMS):
        pytest.skip("needs: apt-get install qemu-system-x86 busybox-static cpio kmod nbd-client")
    tree = tmp_path / "tree"
    shutil.copytree(REPO / "crates", tree / "crates")
    shutil.copytree("/usr/include/linux", tree / "linux", symlinks=True)
    script = tmp_path / "script"
    script.write_text(SCRIPT.replace("{port}", str(node.nbd_port)))
    node.create_volume("disk", "1G", copies=2)

    command = [REPO / "tools/guest", "--port", str(node.nbd_port), "--timeout", "1200", script]
    lines = []
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as guest:
        try:
            for line in guest.stdout:
                print(line, end="")
                lines.append(line.strip())
                if lines[-1] == "guest: kill the node":
                    # Flushed data alone would prove little: let the next copy get under way.
                    wait_for_more_writes(node)
                    node.kill()
                    node.start()
        except BaseException:
            guest.terminate()
            raise
    assert guest.returncode == 0
    assert "guest: kill the node" in lines and "guest: all clean" in lines
    node.run("scrub", "--wait")
