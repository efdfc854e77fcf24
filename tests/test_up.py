"""`varve up`: settings, the node's directory, and starts that must fail."""

import json
import os
import signal
import socket
import stat
import time
from pathlib import Path

import nbd
import pytest
from data import check, fill
from harness import GIB, free_port, varve, wait_for


@pytest.fixture
def stopped(node):
    node.stop()
    return node


def own_files(node):
    names = ["settings.json", "endpoints.json", "admin.token"]
    return {name: (node.dir / name).read_bytes() for name in names if (node.dir / name).exists()}


def test_one_command_gives_a_volume_that_is_ready_to_use(make_node):
    node = make_node(drives=0, flags=["--volume", "demo:10G"])
    lines = node.output().splitlines()
    assert "Pool default keeps 1 copy and survives no drive failure." in lines
    assert f"Volume demo (10 GiB) is at {node.uri('demo')}" in lines
    assert lines[-1].startswith("ready")
    assert Path(node.status()["drives"][0]["path"]).parent == node.dir
    handle = node.connect("demo")
    handle.pwrite(b"kept", 0)

    node.stop(signal.SIGINT)
    handle = node.start("--volume", "demo:20G").connect("demo")
    assert (handle.get_size(), handle.pread(4, 0)) == (10 * GIB, b"kept")
    assert "stays at 10 GiB" in node.log()


def test_settings_and_drives_are_remembered(make_node):
    node = make_node(
        flags=["--memory", "256", "MB", "--cores", 1, "--index-cache", "8M", "--scrub-every", "off"]
    )
    assert "keeps 3 copies and survives 2 drive failures" in node.output()
    status = node.restart().json("status")
    assert (status["cores"], status["scrub_every_seconds"], len(status["drives"])) == (1, None, 3)
    assert node.restart("--scrub-every", "12h").json("status")["scrub_every_seconds"] == 12 * 3600
    assert "every 12 hours" in node.run("status").stdout


def test_scrubs_run_on_schedule(make_node):
    node = make_node(flags=["--scrub-every", "1s"])
    wait_for(lambda: node.status()["scrub"]["run"] >= 2, "two scheduled scrubs")


def test_several_nodes_share_ports_on_different_addresses(make_node):
    first = make_node(listen="127.0.0.11", drives=1)
    second = make_node(listen="127.0.0.12", drives=1, start=False)
    second.nbd_port, second.admin_port = first.nbd_port, first.admin_port
    second.start()
    ours, theirs = fill(first, "one"), fill(second, "two")
    check(first, "one", ours)
    check(second, "two", theirs)
    assert [volume["uris"] for volume in second.json("volume", "list")["volumes"]] == [[second.uri("two")]]


def test_ports_can_be_any_or_off(stopped):
    node = stopped
    node.start("--admin-port", 0, "--nbd-port", 0)
    for uri in node.json("volume", "create", "v", "1G")["uris"]:
        nbd.NBD().connect_uri(uri)

    node.restart("--nbd-port", "off", "--nbd-socket", node.root / "a b.sock")
    [uri] = node.json("volume", "show", "v")["uris"]
    assert uri.startswith("nbd+unix:///v?socket=")
    nbd.NBD().connect_uri(uri)

    node.restart("--admin-port", "off")
    assert "admin API off" in node.refuses("status")


def test_with_json_stdout_is_one_object(stopped):
    node = stopped
    node.spawn("--json", "--volume", "v:1G")
    ready = json.loads(wait_for(node.output, "the ready object"))
    assert (ready["ready"], ready["failures_survived"]) == (True, 2)
    assert ready["nbd"] == f"127.0.0.1:{node.nbd_port}"
    assert ready["volumes"][0]["uris"] == [node.uri("v")]
    assert "\nready" in node.log()


def test_the_directory_is_found_by_flag_then_environment_then_default(node, tmp_path):
    elsewhere = {**os.environ, "VARVE_DIR": str(tmp_path / "elsewhere")}
    varve("--dir", node.dir, "volume", "list", env=elsewhere)
    varve("volume", "--dir", node.dir, "list", env=elsewhere)
    varve("volume", "list", "--dir", "node", env=elsewhere, cwd=node.root)
    varve("volume", "list", env={**os.environ, "VARVE_DIR": str(node.dir)})
    done = varve("status", check=False)
    assert done.returncode == 1 and f"no node is running in {tmp_path}/data/varve" in done.stderr


def test_a_second_process_is_refused_and_disturbs_nothing(node, make_node):
    contents = fill(node, "v")
    before = own_files(node)
    assert "in use" in node.refuses("up", "--nbd-port", 0, "--admin-port", 0, "--memory", "2G")
    other = make_node(drives=0, start=False)
    for options in ["", ",wipe"]:
        assert "in use" in other.refuses("up", *other.first_flags(), "--drive", f"{node.drives[0]}{options}")
    assert own_files(node) == before
    node.run("status")
    check(node, "v", contents)


def test_a_failed_start_is_not_remembered(stopped):
    node = stopped
    before = own_files(node)
    unborn = node.root / "unborn.img"
    with socket.create_server(("127.0.0.1", free_port())) as taken:
        port = taken.getsockname()[1]
        cases = [
            (["--nbd-port", port, "--drive", unborn], str(port)),
            (["--admin-port", port, "--drive", unborn], str(port)),
            (["--nbd-port", 65536], "port"),
            (["--listen", "localhost"], "--listen"),
            (["--memory", "1M"], "memory"),
            (["--memory", "lots"], "not a size"),
            (["--cores", 0], "above 0"),
            (["--scrub-every", 7], "interval"),
            (["--volume", "demo"], "NAME:SIZE"),
            (["--memory", "2G", "--volume", "no/good:1G"], "name"),
            (["--nbd-tls-cert", unborn], "--nbd-tls-key"),
            (["--nbd-tls-cert", unborn, "--nbd-tls-key", unborn], str(unborn)),
        ]
        for flags, words in cases:
            assert words in node.refuses("up", *flags)
    assert own_files(node) == before and not unborn.exists()
    node.start().run("status")


def test_newer_or_broken_settings_are_refused_and_kept(stopped):
    node = stopped
    path = node.dir / "settings.json"
    good = path.read_text()
    cases = [
        ('{"version": 2, "listen": {"new": "shape"}}', "newer Varve"),
        (good[:40], "not valid"),
        (good.replace('"cores"', '"core"'), "unknown field `core`"),
        (good.replace('"cores": null', '"cores": "2"'), "at line 5"),
        ("{}", "no `version`"),
    ]
    for text, words in cases:
        path.write_text(text)
        message = node.refuses("up")
        assert str(path) in message and words in message
        assert path.read_text() == text
    path.write_text("\ufeff" + good, newline="\r\n")
    node.start()


def test_the_token_is_private_and_can_be_renewed(stopped):
    node = stopped
    path = node.dir / "admin.token"
    first = path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.write_text("")
    assert "admin.token" in node.refuses("up")
    path.unlink()
    node.start().run("status")
    assert path.read_text() != first
    assert path.read_text().strip() not in node.log() + node.output()


def test_a_dead_nodes_port_is_not_sent_the_token(node):
    node.kill()
    with socket.create_server(("127.0.0.1", node.admin_port)) as successor:
        assert "no node is running" in node.refuses("status")
        successor.setblocking(False)
        with pytest.raises(BlockingIOError):
            successor.accept()


def test_an_idle_node_uses_under_one_percent_of_a_core(node):
    fill(node, "v")

    def cpu_seconds():
        fields = Path(f"/proc/{node.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def quiet_for_three_seconds():
        before = cpu_seconds()
        time.sleep(3)
        return cpu_seconds() - before < 0.025

    wait_for(quiet_for_three_seconds, "the node to fall idle")
