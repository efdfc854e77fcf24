"""The manual's procedures, with the commands that it prints, on packaged machines that really fail."""

import re
import textwrap
from concurrent.futures import ThreadPoolExecutor

import nbd
import pytest
from client import Client
from data import check, fill, noise, write_all
from harness import MIB, REPO, wait_for
from machines import FLOATING, Floating, Machines, needs_machines, package, wait_healthy

pytestmark = [pytest.mark.soak, needs_machines]

MANUAL = (REPO / "docs/manual.md").read_text()
DRIVE, SPARE = "/dev/nvme1n1", "/dev/nvme2n1"
NETWORK = {"192.0.2.0/24": "10.1.0.0/24", "192.0.2.50": FLOATING, "eth0": "eth1"}


def section(title):
    return MANUAL.split(f"\n## {title}\n")[1].split("\n## ")[0]


def localised(commands, machine, changes=None):
    """Puts the test's names and addresses in place of the examples."""
    for example, real in (changes or {}).items():
        assert example in commands
        commands = commands.replace(example, real)
    for example, real in NETWORK.items():
        commands = commands.replace(example, real)
    return re.sub(r"192\.0\.2\.1\d", machine.listen, commands)


class Procedure:
    def __init__(self, title):
        self.steps = re.split(r"^\d+\. ", section(title), flags=re.MULTILINE)
        self.stdout = self.succeeded = None

    def do(self, number, machine, changes=None, check=True):
        """Runs the commands of a step, and returns all that they print."""
        [block] = re.findall(r"```sh\n(.*?) *```", self.steps[number], re.DOTALL)
        done = machine.sh(localised(textwrap.dedent(block), machine, changes), check, timeout=300)
        self.succeeded = done.returncode == 0
        if done.stdout != self.stdout or not done.stdout:
            print(f"--- step {number} on {machine.name} ---\n{done.stdout}{done.stderr}")
        self.stdout = done.stdout
        return done.stdout + done.stderr

    def repeat(self, number, machine, until="Healthy"):
        wait_for(lambda: until in self.do(number, machine, check=False) and self.succeeded, until)


class Site:
    """The manual's first cluster, with a volume `kept` that no procedure may change."""

    def __init__(self, machines, deb):
        self.machines, self.deb = machines, deb
        self.nodes = first, *others = [self.new_machine(DRIVE) for _ in range(3)]
        steps = Procedure("A first cluster")
        steps.do(1, first)
        steps.do(2, first)
        token = steps.stdout.strip()
        for node in others:
            steps.do(3, node, {"TOKEN": token})
        steps.repeat(4, first)
        for number in 5, 6, 7:
            steps.do(number, first)
        self.login = steps.stdout
        wait_healthy(self.nodes)
        self.kept = fill(first, "kept")

    def new_machine(self, *drives):
        machine = self.machines.add(*drives, size_bytes=512 * MIB)
        machine.install(self.deb)
        return machine

    def client(self, node):
        return Client(Floating(node), "busy", reconnects=True)

    def assert_whole(self, nodes):
        wait_healthy(nodes)
        for node in nodes:
            check(node, "kept", self.kept)
        wait_for(lambda: len(nodes[0].status()["nodes"]) == len(nodes), "the dead to leave")
        assert nodes[0].pool("default")["failures_survived"] == 2
        nodes[0].run("scrub", "--wait")


@pytest.fixture
def site(tmp_path, tmp_path_factory):
    with Machines(tmp_path) as machines:
        yield Site(machines, package(tmp_path_factory.getbasetemp() / "package"))


def reinstall(machine):
    """As after a new system disk: the drives are all that is left of the node."""
    machine.power_off()
    machine.wipe_directory()
    machine.boot()


def test_a_first_cluster_and_its_clients(site):
    node, client = site.nodes[0], site.new_machine()
    token = re.search(r"VARVE_TOKEN=(\S+)", site.login)[1]
    whoami = f"curl -fsSk -H 'Authorization: Bearer {token}' https://{FLOATING}:9400/api/v1/whoami"
    assert "cluster-admin" in client.sh(whoami).stdout

    def commands(protocol):
        [row] = [line for line in section("Clients").splitlines() if line.startswith(f"| [{protocol}]")]
        return [localised(command, node) for command in re.findall("`(.*?)`", row)]

    assert "10G" in client.sh(commands("NBD")[0]).stdout
    for protocol in "iSCSI", "NVMe/TCP":
        export, program = commands(protocol)
        assert program in node.sh(export).stdout
    create, export, _ = commands("NFS 4")
    node.sh(f"{create}; {export}")

    make_key, key_file, mount = commands("FUSE")
    key = max(node.sh(make_key).stdout.split(), key=len)
    client.sh(f"cd; echo {key} >{key_file}; setsid -f {mount} >log 2>&1")
    wait_for(lambda: client.sh("mountpoint /mnt", check=False).returncode == 0, "the mount")
    client.sh("echo hello >/mnt/greeting; umount /mnt")

    for member in site.nodes:
        member.sh("varve-setup --with-smb")
    wait_healthy(site.nodes)
    export, log_in, _ = commands("SMB")
    password = node.json(*export.split()[1:])["first_user"]["password"]
    fetch = f"PASSWD={password} {log_in} -c 'get greeting -'"
    wait_for(lambda: "hello" in client.sh(fetch, check=False).stdout, "SMB")

    variables = node.sh(commands("S3")[0]).stdout
    assert "AWS_ENDPOINT_URL" in variables and "ST_AUTH" in variables


def test_a_dead_drive(site):
    first, victim, _ = site.nodes
    steps = Procedure("A dead drive")
    with site.client(first):
        victim.ruin(DRIVE)

        def dead_drive():
            rows = [line.split() for line in steps.do(1, first).splitlines()]
            return next(
                (row[0] for row in rows if victim.name in row and {"failed", "missing"} & {*row}), None
            )

        number = wait_for(dead_drive, "the drive to fail")
        victim.plug(SPARE, 512 * MIB)
        steps.do(2, victim, {"replace 2": f"replace {number}"})
        steps.repeat(3, victim)
        victim.power_off()
        victim.boot()
    site.assert_whole(site.nodes)


@pytest.mark.parametrize("fate", ["mended", "replaced", "reinstalled"])
def test_a_dead_node(site, fate):
    first, second, victim = site.nodes
    steps = Procedure("A dead node")
    first.run("address", "move", FLOATING, "--node", victim.name)
    with site.client(first):
        victim.power_off()
        wait_for(lambda: re.search(r"node3 +down", steps.do(1, first)), "the node to be missed")
        # Or it would return to the victim, perhaps in the middle of the client's last check.
        wait_for(
            lambda: first.run("address", "move", FLOATING, "--auto", check=False).returncode == 0, "etcd"
        )
        if fate == "mended":
            victim.boot()
            wait_for(lambda: "ready" in steps.do(2, victim), "the log to show a start")
        else:
            if fate == "replaced":
                victim = site.new_machine(DRIVE)
            else:
                reinstall(victim)
            steps.do(3, first)
            steps.do(4, victim, {"TOKEN": steps.stdout.strip()})
            if fate == "replaced":
                steps.do(5, first)
        steps.repeat(6, first)
    site.assert_whole([first, second, victim])


def test_a_full_pool(site):
    first = site.nodes[0]
    steps = Procedure("A full pool")
    handle, data = first.connect("db"), noise("db", 16 * MIB)

    def written(offset):
        try:
            write_all(handle, data, offset)
        except nbd.Error as error:
            assert error.errno == "ENOSPC"
            return False
        return True

    def fill_up(offset):
        # What a refused write leaves may be enough for the status to say only "nearly full".
        while written(offset):
            offset += len(data)
        assert {"pool_full", "pool_nearly_full"} & set(first.problems())
        return offset

    def resume(offset):
        wait_for(lambda: "default is full" not in steps.do(4, first, check=False), "room")
        wait_for(lambda: written(offset), "writes to resume")

    for offset in range(0, 128 * MIB, len(data)):
        assert written(offset)
    first.run("snapshot", "create", "db@monday")
    end = fill_up(0)
    assert "db@monday" in steps.do(1, first)
    steps.do(2, first)
    resume(end)

    end = fill_up(end)
    for node in site.nodes:
        node.plug(SPARE, 512 * MIB)
        steps.do(3, node)
    resume(end)
    for offset in range(0, end + 1, len(data)):
        assert handle.pread(len(data), offset) == data, offset
    site.assert_whole(site.nodes)


@pytest.mark.parametrize("fate", ["mended", "reinstalled", "replaced"])
def test_a_lost_quorum(site, fate):
    survivor, *lost = site.nodes
    steps = Procedure("A lost quorum")
    with site.client(survivor):
        for node in lost:
            node.power_off()
        wait_for(lambda: "quorum_lost" in survivor.problems(), "the quorum to be missed")
        said = steps.do(1, survivor, check=False)
        assert not steps.succeeded and all(node.name in said for node in lost)

        if fate == "mended":
            for node in lost:
                steps.do(2, node.boot())
        else:
            said = steps.do(3, survivor, check=False)
            if fate == "replaced":
                said = steps.do(4, survivor)
            assert steps.succeeded
            token = re.search(r"--join (\S+)", said)[1]
            steps.do(5, survivor)
            if fate == "reinstalled":
                for node in lost:
                    reinstall(node)
                with ThreadPoolExecutor() as pool:
                    list(pool.map(lambda node: steps.do(6, node, {"TOKEN": token}), lost))
            steps.repeat(7, survivor, until="node1")
            if fate == "replaced":
                gone, lost = lost, [site.new_machine(DRIVE) for _ in lost]
                dead_node = Procedure("A dead node")
                for new in lost:
                    dead_node.do(3, survivor)
                    dead_node.do(4, new, {"TOKEN": dead_node.stdout.strip()})
                for old in gone:
                    said = dead_node.do(5, survivor, {"node3": old.name}, check=False)
                    assert dead_node.succeeded or "cannot move now" in said
        steps.repeat(8, survivor)
    site.assert_whole([survivor, *lost])


def test_a_power_cut(site):
    first, second, third = site.nodes
    steps = Procedure("A power cut")
    with site.client(first) as client:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda node: node.power_off(), site.nodes))
        third.boot()
        wait_for(lambda: "node 1 does not answer" in steps.do(2, third, check=False), "it to say why")
        first.boot()
        second.boot()
        steps.repeat(2, third)
        steps.do(3, third)
    assert client.connections_lost
    site.assert_whole(site.nodes)
