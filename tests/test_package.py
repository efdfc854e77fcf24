"""The Debian package, installed on machines that boot systemd."""

import os
import re
import subprocess

import pytest
from data import check, fill
from harness import REPO, VARVE, wait_for
from machines import Machines, needs_machines, package

pytestmark = [pytest.mark.soak, needs_machines]

DRIVE = "/dev/nvme1n1"


@pytest.fixture
def deb(tmp_path_factory):
    return package(tmp_path_factory.getbasetemp() / "package")


@pytest.fixture
def machine(tmp_path, deb):
    with Machines(tmp_path) as machines:
        machine = machines.add(DRIVE)
        machine.install(deb)
        yield machine


def assert_serves(machine, user):
    """The volume `demo`, and the login page with all that it loads."""
    copy = "head -c 8M /dev/urandom >~/in; nbdcopy ~/in $uri; nbdcopy $uri - | cmp - ~/in"
    machine.sh(f"uri=nbd://127.0.0.1/demo; {copy}", user=user)
    page = machine.sh("curl -fsS http://127.0.0.1:9400/", user=user).stdout
    assets = re.findall(r'(?:src|href)="(/assets/[^"]+)"', page)
    assert "Varve" in page and assets
    loaded = [machine.sh(f"curl -fsS http://127.0.0.1:9400{path}", user=user).stdout for path in assets]
    assert re.search("(log|sign) in", page + "".join(loaded), re.IGNORECASE)


def test_the_service_serves_and_its_data_outlives_a_purge(machine, deb):
    machine.power_off()
    machine.boot().sh("systemctl start varve; test ! -e /var/lib/varve/drive0.img")
    assert machine.service("ActiveState") == "inactive"

    machine.sh(f"varve-setup --drive {DRIVE} --volume demo:8M")
    pid = machine.service("MainPID")
    assert machine.sh(f"stat -c %U /proc/{pid}/task").stdout == "varve\n"
    assert machine.status()["io_engine"] == "io_uring"
    assert_serves(machine, "root")
    assert "demo" in machine.sh("varve volume list").stdout
    digest = machine.sh("nbdcopy nbd://127.0.0.1/demo - | sha256sum").stdout

    machine.sh("dpkg --install /var/tmp/varve.deb")
    assert machine.service("MainPID") == pid
    machine.sh(f"kill -9 {pid}")
    wait_for(lambda: machine.run("status", check=False).returncode == 0, "systemd to restart the node")

    machine.sh("apt-get purge -y varve; test ! -e /usr/bin/varve; test -e /var/lib/varve/admin.token")
    assert machine.service("ActiveState") == "inactive"
    machine.install(deb)
    machine.power_off()
    machine.boot()
    wait_for(lambda: machine.service("ActiveState") == "active", "the node to start at boot")
    assert machine.sh("nbdcopy nbd://127.0.0.1/demo - | sha256sum").stdout == digest


def test_a_user_who_is_not_root_runs_a_node(machine):
    machine.sh("useradd --create-home user")
    assert "as root" in machine.sh("/usr/sbin/varve-setup", user="user", check=False).stderr
    machine.sh("cd; setsid -f varve up --drive a.img,size=256M --volume demo:8M >log 2>&1", user="user")
    wait_for(lambda: "\nready" in (machine.files / "home/user/log").read_text(), "the ready line")
    assert_serves(machine, "user")
    machine.sh("varve snapshot create demo@first; test ! -e /var/lib/varve", user="user")


def test_a_user_who_is_not_root_uses_the_service(machine):
    machine.sh(f"useradd --create-home user; varve-setup --drive {DRIVE}")
    refusal = machine.sh("varve volume list", user="user", check=False)
    assert refusal.returncode == 1
    assert "--dir" in machine.sh(f"varve recover --drive {DRIVE}", check=False).stderr
    token = machine.json("token", "create", "user", "--role", "cluster-admin")["token"]
    machine.sh(
        f"VARVE_API=http://127.0.0.1:9400 VARVE_TOKEN={token} varve volume create demo 8M", user="user"
    )
    assert_serves(machine, "user")


def test_the_unit_is_sound_and_hardened(machine):
    for drop_in, most in [("--without-smb", 35), ("--with-smb", 50)]:
        machine.sh(f"varve-setup {drop_in} --drive {DRIVE}")
        verified = machine.sh("systemd-analyze verify varve.service")
        assert verified.stdout + verified.stderr == ""
        print(
            machine.sh(f"systemd-analyze security --threshold {most} varve.service").stdout.splitlines()[-1]
        )


def test_the_unit_allows_etcd_floating_addresses_and_smb(machine):
    machine.sh(f"varve-setup --cluster --listen {machine.listen} --drive {DRIVE}")
    contents = fill(machine, "v")
    machine.sh("varve address add 10.1.0.50/24 --interface eth1; varve address name storage.example.com")
    wait_for(lambda: "10.1.0.50:53 " in machine.sh("ss -uln").stdout, "DNS")
    machine.listen = "10.1.0.50"
    check(machine, "v", contents)
    findings = machine.run("doctor", check=False).stdout
    print(findings)
    assert findings and not re.search("not permitted|denied", findings)

    machine.run("share", "create", "home")
    assert "root" in machine.refuses("share", "export", "home", "--smb")
    machine.sh(
        "varve-setup --with-smb; echo password | varve share user add home user --password-stdin --uid 1000"
    )
    machine.sh(
        "varve share create open --mode 777; varve share user add open user; varve share export open --smb"
    )
    transfer = "mkdir d; put /etc/passwd d/copy; get d/copy /root/copy"
    machine.sh(f"smbclient //10.1.0.50/open -U user%password -c '{transfer}'; cmp /etc/passwd /root/copy")

    machine.sh("varve share export open --no-smb; varve-setup --without-smb")
    machine.listen = machine.host.address
    check(machine, "v", contents)


def test_setup_passes_odd_flags_on_and_explains_a_failure(machine):
    for flags, words in [
        ("--drive /dev/null", "/dev/null"),
        ("--memry 1G", "--memry"),
        ("--join nonsense", "token"),
        ("--join", "token"),
        ("--join ''", "token"),
        ("--dir /srv", "--dir"),
    ]:
        refusal = machine.sh(f"varve-setup {flags}", check=False)
        assert refusal.returncode != 0 and words in refusal.stderr, refusal.stderr
        assert machine.service("ActiveState") in ("inactive", "failed")
    machine.sh("test ! -e /run/varve-setup.env; test ! -e /var/lib/varve/drive0.img")

    odd = '/var/lib/varve/a "b" $HOME \\ 100% é.img'
    machine.sh(f"varve-setup --drive '{odd},size=128M'")
    assert [drive["path"] for drive in machine.status()["drives"]] == [odd]


def test_completions_and_the_manual_page_are_installed(machine):
    assert "snapshot" in machine.sh("man varve").stdout
    assert "varve" in machine.sh(". /usr/share/bash-completion/completions/varve; complete -p varve").stdout
    assert machine.sh("dpkg --verify varve").stdout == ""


@pytest.mark.parametrize(
    "words", [["--binary"], ["--binary", os.devnull], ["--binary", "/bin/true"], ["--binary", VARVE, "-x"]]
)
def test_the_build_refuses_bad_arguments(words):
    done = subprocess.run([REPO / "packaging/build-deb", *words], capture_output=True, text=True, check=False)
    assert done.returncode != 0 and done.stderr.startswith("build-deb: ")
