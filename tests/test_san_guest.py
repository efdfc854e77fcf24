"""The Linux kernel's initiators, and its target LIO, in a virtual machine that `tools/guest` boots."""

import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress

import pytest
from cluster import Cluster
from conftest import discard
from harness import REPO, free_port
from network import Loopback

pytestmark = pytest.mark.soak

PACKAGES = "qemu-system-x86 busybox-static cpio kmod open-iscsi nvme-cli dmsetup sg3-utils targetcli-fb"
PROGRAMS = ["qemu-system-x86_64", "iscsiadm", "nvme", "dmsetup", "sg_rtpg", "targetctl"]

ISCSI = """
modprobe -a iscsi_tcp sd_mod dm-multipath dm-round-robin scsi_dh_alua
echo InitiatorName=iqn.2026-01.test:guest >/etc/iscsi/initiatorname.iscsi
iscsid
for port in $PORTS; do
  node=(iscsiadm -m node -T $TARGET -p $SERVER:$port)
  "${node[@]}" -o new
  "${node[@]}" -o update -n node.session.timeo.replacement_timeout -v 3
  "${node[@]}" -o update -n 'node.conn[0].iscsi.HeaderDigest' -v CRC32C
  "${node[@]}" --login
done
until [[ -b /dev/sda && -b /dev/sdb ]]; do sleep 1; done
[[ $(cat /sys/block/sd[ab]/device/wwid | uniq) == naa.$WWN ]]
paths() { cat /sys/block/sd[ab]/device/access_state | sort | xargs; }
until [[ $(paths) == "active/non-optimized active/optimized" ]]; do sleep 1; done
table="0 $(blockdev --getsz /dev/sda) multipath 0 0 1 1 round-robin 0 2 1 /dev/sda 1 /dev/sdb 1"
dmsetup create --noudevsync both --table "$table"
disk=/dev/dm-0
afterwards() {
  dmsetup status both | grep ' F '
  for disk in /dev/sd[ab]; do
    sg_persist -n --out --register --param-sark=7 $disk && break
  done
  sg_persist -n --in --read-full-status $disk | grep iqn.2026-01.test:guest
}
"""

NVME = """
modprobe nvme-tcp
host=(-q nqn.2026-01.test:guest -I 11111111-2222-3333-4444-555555555555)
for port in $PORTS; do
  nvme discover -t tcp -a $SERVER -s $port "${host[@]}" | grep -c $TARGET
  nvme connect -t tcp -a $SERVER -s $port -n $TARGET "${host[@]}" -g -G -i 2
done
until [[ -b /dev/nvme0n1 ]]; do sleep 1; done
paths() { cat /sys/class/nvme/*/nvme*n1/ana_state | sort | xargs; }
until [[ $(paths) == "non-optimized optimized" ]]; do sleep 1; done
disk=/dev/nvme0n1
afterwards() {
  nvme resv-register $disk --nrkey=7 --rrega=0
  nvme resv-acquire $disk --crkey=7 --rtype=1 --racqa=0
  nvme resv-report $disk --eds | grep 'rkey *: 7'
  echo "guest: grow the volume"
  until (($(blockdev --getsize64 $disk) == 2 << 30)); do sleep 1; done
}
"""

WORK = """
mkfs.ext4 -q $disk
mount -o errors=panic $disk /mnt
cp -a tree /mnt/kept
sync -f /mnt
job=(fio --name=verified --directory=/mnt --size=24M --bsrange=4k-256k --rw=randwrite --direct=1)
job+=(--ioengine=libaio --iodepth=16 --verify=crc32c --verify_fatal=1 --verify_state_save=0 --minimal)
"${job[@]}" --rate=1M >/dev/null &
sleep 6
echo "guest: kill the node"
cp -a tree /mnt/during
sync -f /mnt
wait $!
fstrim /mnt
umount /mnt
e2fsck -fn $disk
mount -o ro $disk /mnt
diff -r tree /mnt/kept
diff -r tree /mnt/during
umount /mnt
[[ -z $(dmesg | grep -E 'I/O error, dev (dm-|nvme0n1)|Buffer I/O error|EXT4-fs (error|warning)') ]]
afterwards
"""

LIO = """
modprobe -a nvme-tcp sd_mod target_core_mod target_core_iblock tcm_loop
mount -t configfs none /sys/kernel/config || true
nvme connect -t tcp -a $SERVER -s $PORTS -n $TARGET -q nqn.2026-01.test:guest
until [[ -b /dev/nvme0n1 ]]; do sleep 1; done
# As udev would.
mkdir -p /dev/disk/by-id /etc/target/pr
ln -s /dev/nvme0n1 /dev/disk/by-id/nvme-$(cat /sys/block/nvme0n1/wwid)
said=$(targetctl restore lio.json 2>&1)
[[ -z $said ]] || { echo "$said"; exit 1; }
until [[ -b /dev/sda ]]; do sleep 1; done
[[ $(cat /sys/block/sda/queue/write_cache) == "write through" ]]
echo -n "through LIO" | dd of=/dev/sda bs=4096 seek=1 conv=sync oflag=direct
"""


@pytest.fixture(autouse=True)
def _programs():
    if not all(shutil.which(program) or shutil.which(program, path="/sbin") for program in PROGRAMS):
        pytest.skip(f"needs: apt-get install {PACKAGES}")


def relay(listener, address):
    """The guest reaches only 127.0.0.1."""

    def pour(source, sink):
        with source, sink, suppress(OSError):
            try:
                while data := source.recv(1 << 16):
                    sink.sendall(data)
            finally:
                sink.shutdown(socket.SHUT_RDWR)

    with suppress(OSError):
        while client := listener.accept()[0]:
            with client, suppress(OSError), socket.create_connection(address) as server:
                for ends in [(client, server), (server, client)]:
                    threading.Thread(target=pour, args=[end.dup() for end in ends], daemon=True).start()


def in_guest(root, script, ports, export, cues):
    values = f"PORTS='{' '.join(map(str, ports))}' TARGET={export['target']} WWN={export['wwn']}"
    (root / "script").write_text(f"set -euo pipefail\n{values}\n{script}")
    forwards = [word for port in ports for word in ("--port", str(port))]
    command = [REPO / "tools/guest", *forwards, "--timeout", "400", root / "script"]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as guest:
        try:
            for line in guest.stdout:
                print(line, end="")
                cues.pop(line.strip(), list)()
        except BaseException:
            guest.terminate()
            raise
    assert guest.returncode == 0 and not cues


@pytest.mark.parametrize(
    ("protocol", "port", "attach"), [("iscsi", 3260, ISCSI), ("nvme", 4420, NVME)], ids=["iscsi", "nvme"]
)
def test_a_file_system_on_two_paths_outlives_the_owner(tmp_path, protocol, port, attach):
    shutil.copytree(REPO / "crates/store", tmp_path / "tree")
    with ExitStack() as undo:
        cluster, ports = Cluster(tmp_path, Loopback()), [free_port(), free_port()]
        undo.callback(discard, cluster.ever_made)
        one, two, _ = [cluster.add(drive_size="1G") for _ in range(3)]
        cluster.wait_healthy()
        one.create_volume("disk", "1G")
        one.run("volume", "move", "disk", "--node", two.name)
        for node, near in zip([one, two], ports, strict=True):
            listener = undo.enter_context(socket.create_server(("127.0.0.1", near)))
            threading.Thread(target=relay, args=(listener, (node.listen, port)), daemon=True).start()
        cues = {"guest: kill the node": two.kill}
        if protocol == "nvme":
            cues["guest: grow the volume"] = lambda: one.run("volume", "grow", "disk", "2G")
        in_guest(tmp_path, attach + WORK, ports, one.json("volume", "export", "disk", f"--{protocol}"), cues)
        assert len(one.json("volume", "reservations", "disk")["registrants"]) == 1


def test_lio_takes_its_configuration(node, tmp_path):
    node.create_volume("disk", "64M")
    export = node.json("volume", "export", "disk", "--nvme", "--sector-size", "4096")
    names = ["--wwpn", "50:01:40:50:00:00:00:01", "--initiator", "50:01:40:50:00:00:00:02"]
    (tmp_path / "lio.json").write_text(
        node.run("volume", "lio", "disk", *names, "--fabric", "loopback").stdout
    )
    in_guest(tmp_path, LIO, [node.nvme_port], export, {})
    assert node.connect("disk").pread(12, 4096) == b"through LIO\0"
