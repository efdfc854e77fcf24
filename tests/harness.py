"""Real `varve` processes on scratch drives, for the end-to-end tests."""

import itertools
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import nbd

REPO = Path(__file__).resolve().parent.parent
VARVE = Path(
    os.environ.get("VARVE_BIN") or Path(os.environ.get("CARGO_TARGET_DIR", REPO / "target"), "debug/varve")
).resolve()

# No AWS client that a test starts may look for credentials beyond this machine.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

KIB, MIB, GIB, TIB = (1 << 10, 1 << 20, 1 << 30, 1 << 40)

# Only a hang should reach this: the tests share slow machines and assert nothing about speed.
PATIENCE_SECONDS = 120


def wait_for(condition, what, timeout=PATIENCE_SECONDS):
    """Polls until `condition` returns something true, and returns that."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"gave up after {timeout} s waiting for {what}"
        # Asking a cluster costs CPU that what is waited for may need.
        time.sleep(min(0.05 + waited / 10, 0.5))
    return result


def once_detached(node, *command):
    """The node learns of a closed connection a moment after its client does."""
    wait_for(lambda: node.run(*command, check=False).returncode == 0, f"{command} to be allowed")


def remove_tree(path):
    """Tries until it is gone: an etcd may write there for a moment after its node was killed."""
    wait_for(lambda: shutil.rmtree(path, ignore_errors=True) or not path.exists(), f"{path} to go")


def _unused_ports():
    # Below the kernel's ephemeral range, so that no outgoing connection takes a port while its node restarts.
    # Tests that run at once each have their own share.
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(12000 + worker, 32000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
    for port in random.SystemRandom().sample(ports, len(ports)):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        yield port


_ports = _unused_ports()


def free_port():
    return next(_ports)


def varve(*args, check=True, timeout=PATIENCE_SECONDS, prefix=(), **options):
    """Runs one command to its end. With `check`, it must exit 0."""
    done = subprocess.run(
        [*prefix, VARVE, *map(str, args)],
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )
    assert "panicked" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, f"{args} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


class Node:
    """One node: `root` holds its directory, its drive files and its output."""

    def __init__(self, root, drives=3, drive_size="512M", sparse=True, flags=(), listen="127.0.0.1"):
        root.mkdir(parents=True)
        self.root = root
        self.dir = root / "node"
        self.drives = [root / f"drive{number}.img" for number in range(drives)]
        self.drive_options = f",size={drive_size}" + (",sparse" if sparse else "")
        # Of the first drives.
        self.classes = []
        self.flags = list(flags)
        self.listen = listen
        self.nbd_port = free_port()
        self.admin_port = free_port()
        self.s3_port = free_port()
        self.nfs_port = free_port()
        self.mount_port = free_port()
        self.smb_port = free_port()
        self.iscsi_port = free_port()
        self.nvme_port = free_port()
        # Only a node in a mount namespace of its own, with its own rpcbind, may set this.
        self.rpcbind = False
        # Put before `varve up`, to run it in a network namespace.
        self.prefix = ()
        self.process = None
        self._configured = False

    # The process.

    def port_flags(self):
        names = ["s3", "nfs", "mount", "smb", "iscsi", "nvme"]
        return [word for name in names for word in (f"--{name}-port", getattr(self, f"{name}_port"))]

    def first_flags(self):
        """The flags of the first start. The node remembers them, so later starts pass none."""
        flags = ["--listen", self.listen, "--nbd-port", self.nbd_port, "--admin-port", self.admin_port]
        flags += self.port_flags()
        for path, kind in itertools.zip_longest(self.drives, self.classes):
            flags += ["--drive", f"{path}{self.drive_options}" + (f",class={kind}" if kind else "")]
        return flags + self.flags

    def spawn(self, *flags):
        """Runs `varve up`, and does not wait."""
        assert not self.running()
        remembered = [] if self._configured else self.first_flags()
        if self._configured and "--s3-port" not in flags and not (self.dir / "settings.json").exists():
            # It has forgotten its ports, and the defaults are those that other tests' nodes would take too.
            remembered = self.port_flags()
        command = [*self.prefix, VARVE, "up", "--dir", self.dir, *remembered, *flags]
        # At every start, since a recovery forgets it.
        command += [] if self.rpcbind else ["--rpcbind", "off"]
        with open(self.root / "stdout", "w") as stdout, open(self.root / "stderr", "a") as stderr:
            self.process = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
            )

    def start(self, *flags):
        """Runs `varve up` and waits for its `ready` line."""
        self.spawn(*flags)
        return self.wait_ready()

    def wait_ready(self):
        def ready():
            assert self.running(), f"varve up exited {self.process.returncode}:\n{self.log()}"
            return any(line.startswith("ready") for line in self.output().splitlines())

        wait_for(ready, "the ready line")
        self._configured = True
        return self

    def running(self):
        return self.process is not None and self.process.poll() is None

    def stop(self, how=signal.SIGTERM):
        """Stops the node cleanly."""
        self.process.send_signal(how)
        assert self.process.wait(PATIENCE_SECONDS) == 0, self.log()

    def kill(self):
        """kill -9, if the node still runs."""
        if self.running():
            self.process.kill()
            self.process.wait(PATIENCE_SECONDS)

    def restart(self, *flags):
        self.stop()
        return self.start(*flags)

    def output(self):
        """What the latest start wrote to stdout."""
        return (self.root / "stdout").read_text()

    def log(self):
        """What all starts wrote to stderr."""
        path = self.root / "stderr"
        return path.read_text(errors="replace") if path.exists() else ""

    # Commands.

    def run(self, *args, **options):
        return varve("--dir", self.dir, *args, **options)

    def json(self, *args, **options):
        return json.loads(self.run("--json", *args, **options).stdout)

    def refuses(self, *args, **options):
        """Runs a command that must fail with a message, and returns the message."""
        done = self.run(*args, check=False, **options)
        assert done.returncode in (1, 2), f"{args} exited {done.returncode}:\n{done.stdout}{done.stderr}"
        assert done.stderr.strip()
        return done.stderr

    def status(self):
        return self.json("status", check=False)

    def problems(self):
        """The sentences of `varve status`, by their code."""
        found = {}
        for problem in self.status()["health"]["problems"]:
            found[problem["code"]] = f"{found.get(problem['code'], '')}{problem['message']} "
        return found

    def pool(self, name):
        return self.json("pool", "show", name)

    def drive(self, path):
        """The report on the drive at `path`, or None."""
        return next((drive for drive in self.status()["drives"] if drive["path"] == str(path)), None)

    def wait_protected(self, timeout=PATIENCE_SECONDS):
        wait_for(lambda: self.run("status", check=False).returncode == 0, "full protection", timeout)

    # Buckets.

    def s3_url(self):
        return f"http://{self.listen}:{self.s3_port}"

    def s3(self, key, url=None, attempts=1):
        """A boto3 client for a key as `varve --json key create` prints it."""
        # Most tests need none, and the import takes a while.
        import boto3
        from botocore.config import Config

        return boto3.client(
            "s3",
            endpoint_url=url or self.s3_url(),
            region_name=key["s3_region"],
            aws_access_key_id=key["access_key"],
            aws_secret_access_key=key["secret_key"],
            config=Config(
                retries={"total_max_attempts": attempts}, read_timeout=PATIENCE_SECONDS, proxies={}
            ),
        )

    # Volumes.

    def create_volume(self, name, size, copies=None, pool="default"):
        """Creates a volume, in a pool `copiesN` if `copies` is given, and returns its URI."""
        pool = pool if copies is None else f"copies{copies}"
        if copies and pool not in [known["name"] for known in self.json("pool", "list")["pools"]]:
            self.run("pool", "create", pool, "--protect", f"copies:{copies}")
        self.run("volume", "create", name, size, "--pool", pool)
        return self.uri(name)

    def uri(self, export):
        return f"nbd://{self.listen}:{self.nbd_port}/{export}"

    def connect(self, export):
        """A libnbd handle on a volume or a VOLUME@SNAPSHOT."""
        handle = nbd.NBD()
        handle.add_meta_context("base:allocation")
        handle.set_export_name(export)
        handle.connect_tcp(self.listen, str(self.nbd_port))
        return handle
