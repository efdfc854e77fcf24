"""The Cinder driver, under the real `cinder` package."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import GIB, REPO
from iscsi import Iscsi, Refused
from nvme import Nvme

pytestmark = pytest.mark.soak

CINDER = "cinder==29.0.0"
CONFIG = """
[DEFAULT]
transport_url = fake:/
state_path = {root}
[database]
connection = sqlite:///{root}/cinder.db
[oslo_concurrency]
lock_path = {root}
[varve]
volume_driver = varve_cinder.driver.VarveDriver
varve_url = https://127.0.0.1:{port}
driver_ssl_cert_path = {authority}
varve_token = {token}
varve_protocol = {protocol}
use_chap_auth = true
"""


@pytest.fixture(scope="module")
def python():
    """An interpreter with Cinder and the driver. VARVE_CINDER_VENV names an environment to use for that."""
    venv = Path(os.environ.get("VARVE_CINDER_VENV") or REPO / "target/cinder")
    if not venv.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--quiet", CINDER, REPO / "integrations/cinder"], check=True)
    return venv / "bin/python"


def connector(host):
    return {"ip": "127.0.0.1", "initiator": f"iqn.2026-01.test:{host}", "nqn": f"nqn.2026-01.test:{host}"}


@contextmanager
def logged_in(node, info, host):
    if info["driver_volume_type"] == "nvmeof":
        assert info["portals"] == [["127.0.0.1", str(node.nvme_port), "tcp"]]
        with Nvme(node, info["target_nqn"], connector(host)["nqn"]) as disk:
            yield disk
    else:
        assert info["target_portal"] == f"127.0.0.1:{node.iscsi_port}"
        with Iscsi(node) as disk:
            chap = info["auth_username"], info["auth_password"]
            yield disk.log_in(info["target_iqn"], connector(host)["initiator"], chap)


@pytest.mark.parametrize("protocol", ["iscsi", "nvme"])
def test_a_volumes_whole_life(python, node, tmp_path, protocol):
    token = node.json("token", "create", "cinder", "--role", "cluster-admin")["token"]
    config = tmp_path / "cinder.conf"
    config.write_text(
        CONFIG.format(
            root=tmp_path,
            port=node.admin_port,
            authority=node.dir / "admin.pem",
            token=token,
            protocol=protocol,
        )
    )
    command = [python, "-P", REPO / "tests/cinder_steps.py", config]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def cinder(step, *args, **options):
            print(json.dumps([step, args, options]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        def exchange(volume, data):
            """Returns what was there, and the size."""
            attachment, info = cinder("attach", volume, connector("a"))
            with logged_in(node, info, "a") as disk:
                old = disk.read(0, 512)
                disk.write(0, data * 512)
            with pytest.raises(Refused), logged_in(node, info, "b"):
                pass
            cinder("detach", volume, attachment)
            with pytest.raises(Refused), logged_in(node, info, "a"):
                pass
            return old[:1], node.json("volume", "show", f"volume-{volume}")["size_bytes"] // GIB

        volume = cinder("create", 1)
        assert exchange(volume, b"1") == (b"\0", 1)
        snapshot = cinder("snapshot", volume)
        cinder("extend", volume, 2)
        assert exchange(volume, b"2") == (b"1", 2)
        made = [cinder("create", 3, snapshot_id=snapshot), cinder("create", 2, source_volid=volume)]
        cinder("revert", volume, snapshot)
        assert exchange(volume, b"3") == (b"1", 2)
        stats = cinder("stats")
        assert (
            stats["provisioned_capacity_gb"] == 7
            and 0 < stats["free_capacity_gb"] <= stats["total_capacity_gb"]
        )
        cinder("delete", volume)
        assert [exchange(clone, b"4") for clone in made] == [(b"1", 3), (b"2", 2)]

        attachments = [cinder("attach", made[0], connector(host)) for host in "aab"]
        for attachment, _ in attachments[1:]:
            cinder("detach", made[0], attachment)
        with logged_in(node, attachments[0][1], "a") as disk:
            assert disk.read(0, 512) == b"4" * 512
        cinder("detach", made[0], attachments[0][0])
        for clone in made:
            cinder("delete", clone)
    assert process.returncode == 0 and node.json("volume", "list")["volumes"] == []
