"""Debian machines that boot their own systemd, for the tests of the package, the role and the manual.

Each is a container in a test's network namespace, on an overlay of one small Debian that is kept in `target`.
Invariant: nothing is installed on this machine, and a container's only drives are loop devices on its files.
"""

import functools
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from cluster import Member
from devices import system
from harness import GIB, PATIENCE_SECONDS, REPO, VARVE, remove_tree, wait_for
from network import Namespaces, can_make_namespaces

DEBIAN = REPO / "target/debian-root"
PACKAGES = (
    "systemd,systemd-sysv,dbus,python3,python3-apt,etcd-server,samba,samba-vfs-modules,libnss-wrapper,"
    "smbclient,fuse3,smartmontools,man-db,iproute2,curl,libnbd-bin"
)
UNWANTED = ["etcd", "smbd", "nmbd", "samba-ad-dc", "smartmontools", "console-getty", "e2scrub_reap"]
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root", "LANG": "C.UTF-8"}
FLOATING = "10.1.0.50"

needs_machines = pytest.mark.skipif(
    not (can_make_namespaces() and shutil.which("systemd-nspawn") and shutil.which("debootstrap")),
    reason="needs root, systemd-container and debootstrap",
)


@functools.cache
def debian():
    stamp = DEBIAN / ".packages"
    if not stamp.exists() or stamp.read_text() != PACKAGES:
        if DEBIAN.exists():
            system("rm", "-rf", "--one-file-system", DEBIAN)
        install = ["debootstrap", "--variant=minbase", f"--include={PACKAGES}", "bookworm", DEBIAN]
        # Its mounts go with it, however it ends.
        system("unshare", "--mount", *install)
        stamp.write_text(PACKAGES)
    return DEBIAN


@functools.cache
def package(directory, binary=VARVE):
    """Makes a package of the binary in `directory`, and returns its path."""
    build = [REPO / "packaging/build-deb", "--output", directory, "--binary"]
    if subprocess.run([binary, "manual"], capture_output=True, check=False).returncode == 0:
        return Path(system(*build, binary))

    # Release 0.1 has no manual page or completions, and does not tell systemd when it is ready.
    directory.mkdir(exist_ok=True)
    stand_in, tree = directory / "stand-in", directory / "tree"
    source = f'#include <stdio.h>\nint main() {{ puts("{system(binary, "--version")}"); }}'
    subprocess.run(["cc", "-xc", "-", "-o", stand_in], input=source, text=True, check=True)
    made = Path(system(*build, stand_in))
    system("dpkg-deb", "--raw-extract", made, tree)
    system("strip", "--strip-debug", binary, "-o", tree / "usr/bin/varve")
    unit = tree / "lib/systemd/system/varve.service"
    wait = "until varve node list >/dev/null 2>&1; do kill -0 $MAINPID || exit; sleep 0.3; done"
    unit.write_text(unit.read_text().replace("Type=notify", f"Type=exec\nExecStartPost=sh -c '{wait}'"))
    system("dpkg-deb", "-Znone", "--build", tree, made)
    return made


def remove_cgroup(path):
    def removed():
        for directory, _, _ in os.walk(path, topdown=False):
            with suppress(OSError):
                os.rmdir(directory)
        return not path.exists()

    wait_for(removed, f"{path} to go")


class Machine(Member):
    """Takes a `Node`'s commands, which go to the packaged `varve` as root."""

    def __init__(self, root, host, clients, undo):
        super().__init__(root, host, clients, drives=0)
        self.undo = undo
        self.files = root / "files"
        self.loops = {}
        undo.callback(remove_tree, root)
        for name in "files", "upper", "work":
            (root / name).mkdir()
        layers = f"lowerdir={debian()},upperdir={root}/upper,workdir={root}/work"
        system("mount", "-t", "overlay", "-o", layers, "overlay", self.files)
        undo.callback(system, "umount", "--lazy", self.files)
        for unit in [*(f"{name}.service" for name in UNWANTED), "timers.target"]:
            (self.files / "etc/systemd/system" / unit).symlink_to("/dev/null")
        (self.files / "etc/hostname").write_text(self.name)
        (self.files / "etc/hosts").write_text(f"127.0.0.1 localhost {self.name}\n")
        (self.files / "etc/resolv.conf").write_text("")
        (self.files / "etc/machine-id").write_text(os.urandom(16).hex() + "\n")

        # Only the hierarchies in which systemd keeps track of processes.
        top = Path("/sys/fs/cgroup")
        hierarchies = [
            path for path in (top, top / "unified", top / "systemd") if (path / "cgroup.procs").exists()
        ]
        self.cgroups = [path / host.name for path in hierarchies]
        undo.callback(self.power_off)

    def boot(self):
        for cgroup in self.cgroups:
            cgroup.mkdir()
        enter = "".join(f"echo $$ >{cgroup}/cgroup.procs; " for cgroup in self.cgroups)
        command = [
            *("unshare", "--mount", "sh", "-ec", enter + 'exec "$@"', "sh", "systemd-nspawn", "--boot"),
            *("--register=no", "--keep-unit", "--link-journal=no", "--resolv-conf=off", "--timezone=off"),
            *("--console=pipe", "--capability=CAP_NET_ADMIN,CAP_SYS_RAWIO", "--bind=/dev/fuse"),
            f"--network-namespace-path=/run/netns/{self.host.name}",
            f"--machine={self.host.name}",
            f"--directory={self.files}",
        ]
        environment = os.environ | {"SYSTEMD_NSPAWN_LOCK": "0"}
        with open(self.root / "stderr", "a") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
            )
        self.init = wait_for(self._find_init, f"{self.name} to boot")
        self.prefix = ("nsenter", "--all", "--root", "--wd", f"--target={self.init}")
        wait_for(
            lambda: self.sh("systemctl is-active dbus basic.target", check=False).stdout == "active\n" * 2,
            "systemd",
        )
        return self

    def _find_init(self):
        assert self.running(), super().log()
        children = system("ps", "-A", "-o", "ppid=,pid=,comm=").splitlines()
        rows = [line.split(maxsplit=2) for line in children]
        return next(
            (int(pid) for parent, pid, name in rows if (int(parent), name) == (self.process.pid, "systemd")),
            None,
        )

    def power_off(self):
        """Kills every process at once."""
        if self.running():
            init = self._find_init()
            os.kill(init or self.process.pid, signal.SIGKILL)
            self.process.wait(PATIENCE_SECONDS)
        for cgroup in self.cgroups:
            remove_cgroup(cgroup)

    def plug(self, path, size_bytes=GIB):
        """Gives the machine a blank drive at `path`."""
        backing = self.root / f"drive{len(self.loops)}.img"
        with open(backing, "xb") as file:
            file.truncate(size_bytes)
        device = system("losetup", "--find", "--show", backing)
        self.undo.callback(system, "losetup", "--detach", device)
        self.loops[path] = device, backing
        number = os.stat(device).st_rdev
        with open(self.files / "etc/tmpfiles.d/drives.conf", "a") as rules:
            rules.write(f"b {path} 0660 root disk - {os.major(number)}:{os.minor(number)}\n")
        if self.running():
            self.sh("systemd-tmpfiles --create drives.conf")

    def ruin(self, path):
        """The drive loses all that it holds, and fails every request."""
        device, backing = self.loops[path]
        os.truncate(backing, 0)
        system("losetup", "--set-capacity", device)

    def wipe_directory(self):
        shutil.rmtree(self.files / "var/lib/varve")

    def sh(self, script, check=True, user="root", timeout=PATIENCE_SECONDS):
        login = [] if user == "root" else ["runuser", "-u", user, "--"]
        return self._call([*login, "bash", "-euo", "pipefail", "-c", script], check, timeout)

    def run(self, *args, check=True):
        return self._call(["varve", "--dir", "/var/lib/varve", *map(str, args)], check, PATIENCE_SECONDS)

    def _call(self, command, check, timeout):
        done = subprocess.run(
            [*self.prefix, *command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=ENVIRONMENT,
            timeout=timeout,
            check=False,
        )
        assert not check or done.returncode == 0, f"{self.name}: {command}:\n{done.stdout}{done.stderr}"
        return done

    def install(self, deb):
        shutil.copy(deb, self.files / "var/tmp/varve.deb")
        self.sh("apt-get install -y --allow-downgrades /var/tmp/varve.deb")

    def service(self, name):
        """A property of varve.service."""
        return self.sh(f"systemctl show --value --property {name} varve").stdout.strip()

    def log(self):
        journal = [
            "journalctl",
            "--directory",
            self.files / "var/log/journal",
            "--unit=varve",
            "--output=cat",
        ]
        return subprocess.run(journal, capture_output=True, text=True, check=False).stdout


class Floating:
    """Stands for a node, but its clients connect to the floating address."""

    def __init__(self, node):
        self.create_volume, self.run = node.create_volume, node.run
        self.listen, self.nbd_port = FLOATING, node.nbd_port

    def connect(self, export):
        return Member.connect(self, export)


class Machines(ExitStack):
    """Makes machines on one network, and ends them."""

    def __init__(self, root):
        super().__init__()
        self.root = root
        self.made = []

    def __enter__(self):
        debian()
        self.network = self.enter_context(Namespaces())
        return self

    def add(self, *drives, **options):
        root = self.root / f"node{len(self.made) + 1}"
        machine = Machine(root, self.network.add_host(), self.network.clients, self)
        self.made.append(machine)
        self.callback(self._show_log, machine)
        for path in drives:
            machine.plug(path, **options)
        return machine.boot()

    @staticmethod
    def _show_log(machine):
        log = machine.log()
        print(f"--- log of {machine.name} ---\n{log[-4000:]}")
        assert "panicked" not in log


def wait_healthy(nodes):
    """Waits until each sees just these nodes, and its `varve status` exits 0."""

    def healthy(node):
        status = node.status()
        seen = sorted(other["name"] for other in status.get("nodes", []) if other["up"])
        return seen == sorted(other.name for other in nodes) and status["sound"]

    wait_for(lambda: all(map(healthy, nodes)), "a healthy cluster")
