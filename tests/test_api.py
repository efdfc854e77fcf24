"""The admin API as another program sees it."""

import http.client
import json
import re
import socket

import pytest
from harness import GIB, MIB, REPO, wait_for


class Api:
    def __init__(self, node):
        self.address = (node.listen, node.admin_port)
        self.token = (node.dir / "admin.token").read_text().strip()

    def __call__(self, method, route, body=None, authorization=None):
        """Returns the status and the JSON answer."""
        if authorization is None:
            authorization = f"Bearer {self.token}"
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": authorization} if authorization else {}
        )
        connection = http.client.HTTPConnection(*self.address, timeout=120)
        connection.request(
            method, f"/api/v1{route}", json.dumps(body) if isinstance(body, dict) else body, headers
        )
        response = connection.getresponse()
        assert response.getheader("Content-Type") == "application/json"
        return response.status, json.load(response)

    def error(self, *request, **options):
        status, answer = self(*request, **options)
        assert answer["error"]["message"]
        return status, answer["error"]["code"]


@pytest.fixture
def api(node):
    return Api(node)


def documented_routes():
    routes = re.findall(r"^\| `([A-Z]+) (/\S+)`", (REPO / "docs/api.md").read_text(), re.MULTILINE)
    assert len(routes) > 20
    return [(method, re.sub(r"\{\w+\}", "99", route)) for method, route in routes]


def test_every_documented_route_exists_and_needs_the_token(api):
    for method, route in documented_routes():
        assert api.error(method, route, authorization="") == (401, "unauthorized")
        status, answer = api(method, route)
        assert status != 405 and "no such route" not in str(answer), route


def test_only_the_right_token_works(api):
    new = {"name": "v", "size_bytes": GIB}
    for offered in ["Bearer", "Bearer ", f"Bearer {api.token[:-1]}", f"Bearer {api.token}0", api.token]:
        assert api.error("POST", "/volumes", new, authorization=offered) == (401, "unauthorized")
    assert api.error("GET", "/none", authorization="") == (401, "unauthorized")
    assert api("GET", "/volumes") == (200, {"volumes": []})


def test_a_wrong_token_loses_its_connection(api):
    with socket.create_connection(api.address, timeout=120) as peer:
        peer.sendall(2 * b"GET /api/v1/status HTTP/1.1\r\nHost: varve\r\n\r\n")
        assert peer.makefile("rb").read().count(b"HTTP/1.1 401") == 1


def test_a_volume_has_the_documented_fields(api, node):
    status, volume = api("POST", "/volumes", {"name": "v", "size_bytes": GIB})
    assert status == 201 and volume.pop("created_unix") > 0
    expected = {
        "name": "v",
        "pool": "default",
        "tenant": "default",
        "size_bytes": GIB,
        "stored_bytes": 0,
        "origin": None,
        "allow": ["127.0.0.0/8", "::1/128"],
        "snapshots": [],
        "online": True,
        "uris": [node.uri("v")],
    }
    assert {field: volume[field] for field in expected} == expected
    assert api.error("POST", "/volumes", {"name": "v", "size_bytes": GIB}) == (409, "conflict")
    assert api("DELETE", "/volumes/v") == (200, {"deleted": "v"})


def test_bad_requests_get_json_errors(api):
    bodies = [
        "",
        "{",
        "[" * 10_000,
        b"\xff\xfe",
        {"name": "v"},
        {"name": "v", "size_bytes": -1},
        {"name": "v", "size_bytes": "1G"},
        {"name": "v", "size_bytes": 1 << 64},
        {"name": "v", "size_bytes": GIB, "poool": "p"},
        {"name": "a\0b", "size_bytes": GIB},
    ]
    for body in bodies:
        assert api.error("POST", "/volumes", body) == (400, "invalid")
    assert api.error("POST", "/volumes", " " * 65_537) == (413, "too_large")
    assert api.error("POST", "/drives", {"path": "relative.img"}) == (400, "invalid")
    assert api.error("GET", "/drives/first") == (400, "invalid")
    assert api.error("GET", "/volumes/%ff") == (400, "invalid")
    assert api.error("DELETE", "/volumes/v?forse=true") == (400, "invalid")
    assert api.error("GET", "/none") == (404, "not_found")
    assert api.error("PATCH", "/status") == (405, "invalid")
    assert api("GET", "/volumes") == (200, {"volumes": []})


def test_silent_and_garbled_clients_hold_nobody_up(api):
    idlers = [socket.create_connection(api.address) for _ in range(20)]
    idlers[0].sendall(b"GET /api/v1/sta")
    idlers[1].sendall(b"\0\xffnot http\r\n\r\n")
    assert idlers[1].recv(100).startswith(b"HTTP/1.1 400")
    assert api("GET", "/status")[0] == 200
    for idler in idlers:
        idler.close()


def test_work_goes_on_when_its_client_disconnects(api, node):
    path = node.root / "new.img"
    connection = http.client.HTTPConnection(*api.address)
    headers = {"Authorization": f"Bearer {api.token}", "Content-Type": "application/json"}
    connection.request(
        "POST", "/api/v1/drives", json.dumps({"path": str(path), "size_bytes": 512 * MIB}), headers
    )
    wait_for(lambda: api("GET", "/drives")[1]["preparing"] or node.drive(path), "the work to start")
    connection.close()
    wait_for(lambda: node.drive(path), "the drive to join")
    wait_for(lambda: not api("GET", "/drives")[1]["preparing"], "the work to be struck off")
