"""Metrics, events, webhooks, drives' health, the doctor, HTTPS and the API's description."""

import contextlib
import http.client
import http.server
import json
import re
import socket
import ssl
import subprocess
import threading
import time

import jsonschema
import pytest
from cluster import needs_namespaces
from harness import KIB, PATIENCE_SECONDS, REPO, varve, wait_for
from network import ip
from test_api import Api, documented_routes

PROMETHEUS = REPO / "integrations/prometheus"


@pytest.fixture
def hook():
    """A webhook that fails once, and then keeps what it is sent in `posts`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204 if len(server.posts) > 1 else 503)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.url = [], f"http://127.0.0.1:{server.server_port}/hook-secret"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def fetch(node, path, secure=False, token=True):
    address = node.listen, node.admin_port
    context = ssl.create_default_context(cafile=node.dir / "admin.pem")
    connection = (
        http.client.HTTPSConnection(*address, context=context)
        if secure
        else http.client.HTTPConnection(*address)
    )
    connection.request("GET", path, headers={"Authorization": f"Bearer {Api(node).token}"} if token else {})
    with contextlib.closing(connection), connection.getresponse() as response:
        return response.status, response.read().decode(), response.headers


def promtool(*words, text=None):
    done = subprocess.run(
        [REPO / "target/venv/bin/promtool", *words], input=text, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_traffic_shows_in_top_history_and_metrics_that_promtool_accepts(gateway, tmp_path):
    node, api = gateway.node, Api(gateway.node)
    node.run("tenant", "create", "watched")
    node.run("volume", "create", "watched", "8M", "--tenant", "watched")
    disk, writes = node.connect("watched"), []

    def is_busy():
        writes.append(disk.pwrite(b"w" * 4 * KIB, 0))
        return node.json("top")["datasets"] and api("GET", "/top?tenant=watched")[1]["total"]["write_iops"]

    wait_for(is_busy, "the volume to be busy")
    assert api("GET", "/history?span=year")[1]["samples"][-1]["raw_total_bytes"] > 0
    labels = 'dataset="watched",kind="volume",tenant="watched",access="write"'
    line = f"varve_dataset_transferred_bytes_total{{{labels}}} {len(writes) * 4 * KIB}\n"
    wait_for(lambda: line in fetch(node, "/metrics")[1], "the last writes to be counted")
    metrics = fetch(node, "/metrics", secure=True)[1]
    promtool("check", "metrics", text=metrics)
    assert fetch(node, "/metrics", token=False)[0] == 401

    panels = json.loads((PROMETHEUS / "grafana.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]
    ]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "queries.yml").write_text(json.dumps({"groups": [{"name": "grafana", "rules": rules}]}))
    promtool("check", "rules", PROMETHEUS / "varve-rules.yml", tmp_path / "queries.yml")
    for name in re.findall(r"varve_\w+", " ".join(queries) + (PROMETHEUS / "varve-rules.yml").read_text()):
        assert f"# TYPE {name.removesuffix('_bucket')} " in metrics


def test_openapi_has_every_route_and_describes_the_answers(gateway):
    api = Api(gateway.node)
    gateway.node.create_volume("described", "1M")
    gateway.node.run("volume", "export", "described", "--iscsi")
    document = api("GET", "/openapi.json")[1]
    operations = [
        (method, path, found) for path, item in document["paths"].items() for method, found in item.items()
    ]
    routes = {(method.upper(), re.sub(r"\{\w+\}", "99", path)) for method, path, _ in operations}
    assert routes == set(documented_routes()) - {("GET", "/openapi.json")}
    assert len({found["operationId"] for *_, found in operations}) == len(operations)
    for method, path, found in operations:
        if method == "get":
            status, answer = api(
                "GET", re.sub(r"\{\w+\}", "default" if "tenants" in path else "described", path)
            )
            schema = found["responses"]["2XX" if status == 200 else "default"]["content"]["application/json"][
                "schema"
            ]
            jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(answer)


def test_a_failing_drive_raises_an_alert_and_is_drained(make_node, tmp_path, hook):
    """Its SMART data is simulated."""
    log = {"critical_warning": "BAD", "percentage_used": 40, "data_units_written": 9}
    said = json.dumps({"smart_status": {"passed": True}, "nvme_smart_health_information_log": log})
    smartctl = tmp_path / "smartctl"
    smartctl.write_text(f"[[ $3 == *drive1.img ]] && bad=4; echo '{said}' | sed s/.BAD./${{bad-0}}/")
    node = make_node(drives=4, flags=["--smartctl", f"bash {smartctl}"])
    assert "http" in node.refuses("alert", "webhook", "add", "file:///etc/passwd")
    node.run("alert", "webhook", "add", hook.url)

    def told():
        return [(post["event"]["code"], post["event"]["state"]) for post in hook.posts]

    failing = node.drive(node.drives[1])["id"]
    assert f"Drive {failing} " in wait_for(lambda: node.problems().get("drive_failing"), "the warning")
    assert [found["used"] for found in node.json("forecast")["forecasts"] if found["subject"] == "wear"] == [
        0.4
    ] * 4
    node.run("alert", "auto-drain", "on")
    wait_for(
        lambda: told().count(("drive_failing", "cleared")) and len(told()) > 1,
        "the drive to leave, and a retry",
    )
    assert failing not in [drive["id"] for drive in node.status()["drives"]]
    node.run("alert", "test")
    assert told()[-1] == ("test", "raised")

    secrets = [Api(node).token, "hook-secret", node.json("key", "create", "k")["secret_key"]]
    node.run("doctor", "--bundle", tmp_path / "bundle", check=False)
    shown = (tmp_path / "bundle").read_text() + node.run("audit", "--json").stdout
    assert "drive_failing" in shown and not any(secret in shown for secret in secrets)

    node.stop()
    (node.dir / "history.json").write_text("{")
    start = len(node.log())
    node.start("--log-format", "json")
    events = [event["state"] for event in node.json("events")["events"] if event["code"] == "drive_failing"]
    assert events == ["cleared", "raised"]
    assert any("history.json" in json.loads(line)["message"] for line in node.log()[start:].splitlines())


def test_a_pool_that_has_been_filling_for_a_week_is_warned_of(node):
    """Its history is simulated."""
    wait_for(lambda: node.json("forecast")["forecasts"], "the first sample")
    node.stop()
    saved, now = json.loads((node.dir / "history.json").read_text()), int(time.time()) // 3600 * 3600
    saved["content"]["levels"]["pool/default"] = [
        [now - 3600 * age, 0.8 - age / 24 * 0.04] for age in range(167, -1, -1)
    ]
    (node.dir / "history.json").write_text(json.dumps(saved))
    node.start()
    assert "about 5 days" in wait_for(lambda: node.problems().get("pool_filling"), "the warning")


@needs_namespaces
def test_the_doctor_compares_nodes_and_other_machines_must_use_https(make_cluster):
    cluster = make_cluster(2)
    one, two = cluster.nodes
    three = cluster.add(drive_size="2G")
    cluster.wait_healthy()
    ip("-n", two.host.name, "link", "set", "eth1", "mtu", "1400")

    def failed():
        findings = json.loads(one.run("doctor", "--json", check=False).stdout)["findings"]
        assert {"clock", "etcd", "write-cache"} <= {found["check"] for found in findings}
        return {(found["node"], found["check"]): found["fix"] for found in findings if not found["passed"]}

    fixes = failed()
    assert "mtu 1400" in fixes["n1", "mtu"] and "node n3" in fixes[None, "failure-domains"]
    assert not {check for _, check in fixes} & {"clock", "reachability"} and ("n2", "mtu") not in fixes
    wait_for(lambda: all(node["version"] for node in one.json("upgrade", "status")["nodes"]), "the releases")

    one.create_volume("v", "8M")
    disk = three.connect("v")
    for node in (one, two):
        wait_for(lambda node=node: disk.pread(512, 0) and node.json("top")["datasets"], "another node's load")

    assert fetch(one, "/api/v1/status")[0] == 403 and fetch(one, "/api/v1/status", secure=True)[0] == 200
    assert fetch(one, "/")[2]["Location"] == f"https://{one.listen}:9400/"
    status, page, headers = fetch(one, "/", secure=True, token=False)
    assert status == 200 and "<html" in page and "default-src 'none'" in headers["Content-Security-Policy"]

    cluster.kill([three])
    wait_for(lambda: not one.sees(three)["up"], "the death to be noticed")
    assert "does not reach n3" in one.run("doctor", check=False).stdout
    wait_for(lambda: one.run("upgrade", "finish", check=False).returncode, "its lease to end")


def test_a_machine_without_a_node_is_checked_and_systemd_is_told(node, tmp_path, monkeypatch):
    said = varve("--dir", tmp_path / "none", "doctor", "--all", check=False)
    assert said.returncode == 1 and "open-files" in said.stdout and "varve up" in said.stdout
    assert "varve volume export" in varve("manual").stdout and "doctor" in varve("completions", "zsh").stdout
    subprocess.run(["bash", "-n"], input=varve("completions", "bash").stdout, text=True, check=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")
        systemd.settimeout(PATIENCE_SECONDS)
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + systemd.getsockname()[1:].decode())
        node.restart()
        assert systemd.recv(64) == b"READY=1"
