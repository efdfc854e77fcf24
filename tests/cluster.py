"""Clusters of real `varve` processes with real etcd, each node on a host of its own."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from harness import PATIENCE_SECONDS, Node, wait_for
from network import can_make_namespaces

needs_namespaces = pytest.mark.skipif(not can_make_namespaces(), reason="needs network namespaces")


class Member(Node):
    """A node of a cluster, on the default ports of its host."""

    def __init__(self, root, host, clients, drives=1, **options):
        super().__init__(root, drives=drives, listen=host.address, **options)
        self.name = root.name
        self.nbd_port, self.admin_port, self.s3_port = 10809, 9400, 9000
        self.nfs_port, self.mount_port, self.smb_port = 2049, 9404, 445
        self.iscsi_port, self.nvme_port = 3260, 4420
        self.flags += self.move_to(host)
        self.clients = clients

    def move_to(self, host):
        """Takes effect at the next start, which needs the flags that this returns."""
        self.host, self.listen, self.prefix = host, host.address, host.prefix
        separate = host.cluster_address != host.address
        return ["--listen", host.address, *(["--cluster-listen", host.cluster_address] if separate else [])]

    def first_flags(self):
        drives = [f"--drive={path}{self.drive_options}" for path in self.drives]
        return drives + self.flags

    def run(self, *args, **options):
        return super().run(*args, **{"prefix": self.prefix} | options)

    def create_volume(self, name, size, copies=None, pool="default"):
        uri = super().create_volume(name, size, copies, pool)
        self.run("volume", "allow", name, "--add", self.clients)
        return uri

    def etcd_pid(self):
        """The process id of the etcd that this node runs, or None."""
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                name, _, rest = stat.read_text().partition("(")[2].rpartition(")")
                state, parent = rest.split()[:2]
                if (name, int(parent)) == ("etcd", self.process.pid) and state != "Z":
                    return int(stat.parent.name)
        return None

    def etcdctl(self, *args, check=True, **options):
        tls = self.dir / "tls"
        papers = [f"--cacert={tls}/ca.pem", f"--cert={tls}/node.pem", f"--key={tls}/node.key"]
        command = [*self.prefix, "etcdctl", f"--endpoints=https://{self.host.cluster_address}:9403", *papers]
        environment = {"PATH": os.environ["PATH"], "ETCDCTL_API": "3"}
        return subprocess.run(
            [*command, *args], capture_output=True, text=True, env=environment, check=check, **options
        )

    def sees(self, other):
        """This node's report on another, or None."""
        return next((node for node in self.json("node", "list")["nodes"] if node["name"] == other.name), None)

    def wait_problem(self, code):
        return wait_for(lambda: self.problems().get(code), f"{self.name} to report {code}")

    def owner(self, volume):
        return self.json("volume", "show", volume)["node"]


class Cluster:
    """`nodes` are those that belong to it, running or not."""

    def __init__(self, root, network):
        self.root = root
        self.network = network
        self.nodes = []
        self.ever_made = []

    def new_node(self, **options):
        """A node on a new host, not yet started. It takes the arguments of `Node`, and has one drive."""
        root = self.root / f"n{len(self.ever_made) + 1}"
        node = Member(root, self.network.add_host(), self.network.clients, **options)
        self.ever_made.append(node)
        self.nodes.append(node)
        return node

    def add(self, *flags, **options):
        """Starts the cluster's first node, or joins one more."""
        running = [node for node in self.nodes if node.running()]
        how = ["--join", running[0].json("node", "token")["token"]] if running else ["--cluster"]
        node = self.new_node(**options)
        return node.start(*how, "--node-name", node.name, *flags)

    def others(self, *nodes):
        return [node for node in self.nodes if node not in nodes]

    def start(self, nodes):
        """Starts them together, since none is ready until most of the voters run."""
        for node in nodes:
            node.spawn()
        for node in nodes:
            node.wait_ready()

    def kill(self, nodes):
        """kill -9 for all of them before any is waited for."""
        for node in nodes:
            if node.running():
                node.process.kill()
        for node in nodes:
            if node.process:
                node.process.wait(PATIENCE_SECONDS)

    def wait_healthy(self):
        """Waits until each node sees all the others, and its `varve status` exits 0."""

        def healthy(node):
            assert node.running(), f"{node.name} exited {node.process.returncode}"
            status = node.status()
            seen = sorted(other["name"] for other in status.get("nodes", []) if other["up"])
            return seen == sorted(other.name for other in self.nodes) and status["sound"]

        wait_for(lambda: all(map(healthy, self.nodes)), "a healthy cluster")

    @contextmanager
    def cut_off(self, node, one_way=False):
        """Loses what the other nodes send to `node` and, unless `one_way`, what it sends to them."""
        try:
            for other in self.others(node):
                self.network.drop(other.host, node.host)
                if not one_way:
                    self.network.drop(node.host, other.host)
            yield
        finally:
            for member in self.nodes:
                self.network.mend(member.host)


@contextmanager
def stopped(*pids):
    """SIGSTOP, and SIGCONT afterwards."""
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
