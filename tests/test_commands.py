"""The commands for pools, volumes and snapshots, with good and bad input."""

import json
import os
import pty
import re
import socket
import subprocess
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import nbd
import pytest
from data import check, fill
from harness import GIB, MIB, TIB, VARVE, free_port, once_detached, varve

BAD_NAMES = [
    "",
    ".",
    "..",
    "../status",
    "a/b",
    "a b",
    "a?force=true",
    "a#b",
    "a%2Fb",
    "é",
    "\x1b[2J",
    "x" * 129,
]


def names(node, kind):
    return [item["name"] for item in node.json(kind, "list")[f"{kind}s"]]


def test_help_and_version_need_no_node():
    assert re.fullmatch(r"varve \d+\.\d+\.\d+\n", varve("--version").stdout)
    for command in [[], ["up"], ["volume"], ["drive", "replace"]]:
        assert "Examples:\n  varve " in varve(*command, "--help").stdout
    done = varve("volumes", check=False)
    assert done.returncode == 2 and "'volume'" in done.stderr


def test_status(node):
    fill(node, "v")
    assert node.run("status").stdout.startswith("Healthy")
    status = node.json("status")
    assert status["protected"] and status["raw_used_bytes"] >= 3 * 24 * MIB
    assert status["counters"]["client_written_bytes"] >= 24 * MIB
    assert status["scrub_every_seconds"] == 7 * 86400


def test_scrub(node):
    fill(node, "v")
    first = node.json("scrub")["run"]
    scrub = node.json("scrub", "--wait")
    assert scrub["run"] >= first and scrub["checked_bytes"] >= 24 * MIB
    assert "found 0 damaged copies" in node.run("scrub", "--wait").stdout


def test_pools(node):
    created = node.run(
        "pool", "create", "p", "--protect", "copies:2", "--min", 2, "--failure-domain", "drive"
    )
    assert "survives 1 drive failure" in created.stdout and "--pool p" in created.stdout
    assert sorted(names(node, "pool")) == ["default", "p"]
    assert (node.pool("p")["protect"], node.pool("p")["min"]) == ("copies:2", 2)
    assert "copies:2" in node.run("pool", "list").stdout
    assert "keeps 2 copies" in node.run("pool", "show", "p").stdout

    node.run("volume", "create", "v", "1G", "--pool", "p")
    node.refuses("pool", "delete", "p")
    node.run("volume", "delete", "v")
    assert node.json("pool", "delete", "p") == {"deleted": "p"}
    assert names(node, "pool") == ["default"]


def test_bad_pools(node):
    assert "6 shards need 6 drives" in node.refuses("pool", "create", "p", "--protect", "ec:4+2")
    for protect in ["ec:1+1", "ec:21+1", "ec:2+0", "ec:2+5", "ec:2", "ec:2++1", "ec:4294967295+1"]:
        assert "ec:K+M" in node.refuses("pool", "create", "p", "--protect", protect)
    for protect in ["copies:0", "copies:6", "copies:-1", "copies:two", "copies", "2", "raid:5", ""]:
        node.refuses("pool", "create", "p", "--protect", protect)
    for flags in [("--min", 0), ("--min", 3), ("--failure-domain", "room")]:
        node.refuses("pool", "create", "p", "--protect", "copies:2", *flags)
    for name in [*BAD_NAMES, "default"]:
        node.refuses("pool", "create", name, "--protect", "copies:2")
        node.refuses("pool", "delete", name)
    assert "no pool" in node.refuses("pool", "show", "p")
    assert names(node, "pool") == ["default"]


def test_a_volume_from_creation_to_deletion(node):
    assert node.uri("a") in node.run("volume", "create", "a", "1G").stdout
    assert node.uri("a") in node.run("volume", "list").stdout
    assert node.json("volume", "grow", "a", "2", "GB")["size_bytes"] == 2 * GIB
    node.refuses("volume", "grow", "a", "1G")
    node.run("volume", "create", "taken", "1G", "--tenant", "default")
    node.refuses("volume", "rename", "a", "taken")
    assert node.uri("b") in node.run("volume", "rename", "a", "b").stdout
    assert "2 GiB" in node.run("volume", "show", "b").stdout

    handle = node.connect("b")
    handle.pwrite(b"old", 0)
    assert "force" in node.refuses("volume", "delete", "b")
    assert node.json("volume", "delete", "b", "--force") == {"deleted": "b"}
    node.run("volume", "create", "b", "1G")
    with pytest.raises(nbd.Error):
        handle.pwrite(b"late", 0)
    check(node, "b", bytes(4096))


def test_sizes_are_taken_as_typed(node):
    sizes = {"10G": 10 * GIB, "10GiB": 10 * GIB, "10 gb": 10 * GIB, "1.5T": 3 * TIB // 2, "1P": 1024 * TIB}
    for number, (typed, size) in enumerate(sizes.items()):
        assert node.json("volume", "create", f"one{number}", typed)["size_bytes"] == size
        assert node.json("volume", "create", f"two{number}", *typed.split())["size_bytes"] == size
    handle = node.connect("one4")
    handle.pwrite(b"end", 1024 * TIB - 3)
    assert handle.pread(5, 1024 * TIB - 5) == b"\0\0end"


def test_bad_volumes(node):
    node.run("volume", "create", "a", "1G")
    for size in ["", "0", "-1G", "ten", "1,5G", "10 20", "15E", "16E", "9" * 40]:
        node.refuses("volume", "create", "v", *size.split())
        node.refuses("volume", "grow", "a", *size.split())
    for flags in [("--pool", "none"), ("--tenant", "none")]:
        assert "none" in node.refuses("volume", "create", "v", "1G", *flags)
    node.refuses("volume", "create", "a", "1G")
    for name in [*BAD_NAMES, "a@s"]:
        commands = [("create", name, "1G"), ("show", name), ("delete", name), ("rename", "a", name)]
        for command in commands:
            assert "\x1b" not in node.refuses("volume", *command)
    assert "\x1b" not in node.refuses("volume", "\x1b[2J")
    assert [(v["name"], v["size_bytes"]) for v in node.json("volume", "list")["volumes"]] == [("a", GIB)]


def test_a_bad_size_is_a_usage_error_with_or_without_a_node():
    for command in [("volume", "create", "db"), ("volume", "grow", "db"), ("up", "--memory")]:
        done = varve(*command, "10Z", check=False)
        assert done.returncode == 2 and "is not a size" in done.stderr


def test_the_allow_list(node):
    node.run("volume", "create", "v", "1G")
    assert node.json("volume", "allow", "v")["allow"] == ["127.0.0.0/8", "::1/128"]
    assert node.json("volume", "allow", "v", "127.9.0.0/16")["allow"] == ["127.9.0.0/16"]
    with pytest.raises(nbd.Error):
        node.connect("v")
    for network in ["", "everyone", "127.0.0.1/33", "127.0.0"]:
        node.refuses("volume", "allow", "v", network)
    assert "127.9.0.0/16" in node.run("volume", "allow", "v", "--add", "127.0.0.1").stdout
    node.connect("v")
    assert node.json("volume", "allow", "v", "--none")["allow"] == []
    with pytest.raises(nbd.Error):
        node.connect("v")


def test_parallel_edits_of_the_allow_list_all_count(node):
    node.run("volume", "create", "v", "1G")
    old, new = ([f"192.0.2.{last}/32" for last in range(start, start + 12)] for start in (1, 101))
    node.run("volume", "allow", "v", *old)
    edits = [("--add", network) for network in new] + [("--remove", network) for network in old]
    with ThreadPoolExecutor(len(edits)) as pool:
        list(pool.map(lambda edit: node.run("volume", "allow", "v", *edit), edits))
    assert sorted(node.json("volume", "allow", "v")["allow"]) == new
    assert "Unix socket" in varve("volume", "allow", "--help").stdout


def test_a_single_machine_is_a_list_of_one_node(node):
    [only] = node.json("node", "list")["nodes"]
    assert only["up"] and only["name"] in node.run("node", "list").stdout
    assert "varve up --cluster" in node.refuses("node", "token")
    node.run("volume", "create", "v", "1G")
    for verb in ["drain", "remove", "maintenance"]:
        for name in [only["name"], "none", "99", *BAD_NAMES]:
            assert "\x1b" not in node.refuses("node", verb, name)
    for flags in [(), ("--node", "none"), ("--pool", "none"), ("--node", only["name"], "--pool", "default")]:
        node.refuses("volume", "move", "v", *flags)
    assert node.json("node", "list")["nodes"][0]["draining"] is False


def test_the_grace_time_is_kept(node):
    assert node.json("node", "grace") == {"grace_seconds": 60}
    assert "10 minutes" in node.run("node", "grace", "10m").stdout
    for time in ["0s", "10", "soon"]:
        node.refuses("node", "grace", time)
    assert node.restart().json("node", "grace") == {"grace_seconds": 600}


def test_snapshots_rollback_and_clones(node):
    monday = fill(node, "v")
    assert node.uri("v@monday") in node.run("snapshot", "create", "v@monday").stdout
    handle = node.connect("v")
    handle.pwrite(b"tuesday", 0)
    tuesday = b"tuesday" + monday[7:]
    assert node.json("snapshot", "create", "v@tuesday")["dataset"] == "v"
    cloned = node.run("clone", "v@tuesday", "c").stdout
    assert node.uri("c") in cloned and "varve volume allow c --add" in cloned
    assert node.json("volume", "show", "c")["origin"] == "v@tuesday"
    assert "v@monday" in node.run("snapshot", "list", "v").stdout

    assert "force" in node.refuses("snapshot", "rollback", "v@monday")
    node.run("snapshot", "rollback", "v@monday", "--force")
    with pytest.raises(nbd.Error):
        handle.pwrite(b"late", 0)
    del handle
    assert names(node, "snapshot") == ["monday", "tuesday"]
    for export, contents in [("v", monday), ("v@monday", monday), ("v@tuesday", tuesday)]:
        check(node, export, contents)

    once_detached(node, "snapshot", "delete", "v@tuesday")
    assert "snapshot" in node.refuses("volume", "delete", "v", "--force")
    once_detached(node, "volume", "delete", "v", "--with-snapshots")
    check(node.restart(), "c", tuesday)


def test_a_rollback_restores_the_size(node):
    node.run("volume", "create", "v", "1G")
    node.run("snapshot", "create", "v@small")
    node.run("volume", "grow", "v", "2G")
    assert "size of 1 GiB" in node.run("snapshot", "rollback", "v@small").stdout
    assert node.connect("v").get_size() == GIB


def test_bad_snapshots(node):
    node.run("volume", "create", "v", "1G")
    node.run("snapshot", "create", "v@s")
    node.refuses("snapshot", "create", "v@s")
    node.refuses("clone", "v@s", "v")
    node.refuses("snapshot", "list", "none")
    for name in ["v", "@s", "none@s", "v@s@t", *(f"v@{bad}" for bad in BAD_NAMES)]:
        for verb in ["create", "delete", "rollback"]:
            node.refuses("snapshot", verb, name)
        node.refuses("clone", name, "c")
    assert (names(node, "volume"), names(node, "snapshot")) == (["v"], ["s"])


def test_errors_are_json_too(node):
    for command, status, code in [(["show", "none"], 1, "not_found"), (["show"], 2, "invalid")]:
        done = node.run("volume", *command, "--json", check=False)
        assert (done.returncode, json.loads(done.stdout)["error"]["code"]) == (status, code)


def test_proxies_in_the_environment_are_ignored(node):
    with socket.create_server(("127.0.0.1", free_port())) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        variables = ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"]
        node.run("status", env={**dict.fromkeys(variables, url), "no_proxy": ""})
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_a_closed_pipe_is_no_error(node):
    reader, writer = os.pipe()
    os.close(reader)
    subprocess.run([VARVE, "status", "--dir", node.dir], stdout=writer, check=True)
    os.close(writer)


def test_long_work_shows_a_bar_only_on_a_terminal(node):
    assert node.run("drive", "add", f"{node.root}/piped.img,size=64M").stderr == ""
    fill(node, "v", 64 * MIB)
    fullest = max(node.status()["drives"], key=lambda drive: drive["held_bytes"])

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [VARVE, "drive", "replace", str(fullest["id"]), f"{node.root}/new.img,size=512M", "--wait"]
    environment = {"VARVE_DIR": str(node.dir), "TERM": "xterm"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while text := os.read(screen, 4096):
                shown += text
    os.close(screen)
    assert process.returncode == 0
    assert re.search(rb"Draining \[[=> ]+\]", shown), shown
