"""One node that tests of Swift and of object clients share, with a mock of Keystone beside it."""

import http.client
import itertools
import json
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

from harness import PATIENCE_SECONDS, Node

DOMAIN = "s3.example.test"


class MockKeystone(ThreadingHTTPServer):
    """Not a real Keystone: only the two calls that Varve makes, as the Identity API describes them."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockKeystoneCall)
        self.url = f"http://127.0.0.1:{self.server_port}/v3"
        self.service_token = "service"
        self.tokens = {}
        self.validations = 0
        self.is_down = False
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def issue(self, project, role="member", domain="default", expires="2999-01-01T00:00:00.000000Z"):
        token = f"gAAAA{len(self.tokens)}"
        self.tokens[token] = {
            "expires_at": expires,
            "user": {"id": "u1"},
            "project": {"id": f"id-of-{project}", "name": project, "domain": {"id": domain}},
            "roles": [{"name": role}],
        }
        return token


class MockKeystoneCall(BaseHTTPRequestHandler):
    server: MockKeystone

    def answer(self, status, token=None):
        body = json.dumps({"token": token}).encode()
        self.send_response(503 if self.server.is_down else status)
        self.send_header("X-Subject-Token", self.server.service_token)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        identity = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["auth"]["identity"]
        self.answer(201 if identity["password"]["user"]["password"] == "p w" else 401)

    def do_GET(self):
        if self.headers["X-Auth-Token"] != self.server.service_token:
            return self.answer(401)
        self.server.validations += 1
        token = self.server.tokens.get(self.headers["X-Subject-Token"])
        self.answer(200 if token else 404, token)

    def log_message(self, *_):
        pass


@dataclass
class Reply:
    status: int
    headers: Message
    body: bytes

    def json(self):
        return json.loads(self.body)


class Swift:
    """Sends Swift's requests as they are given. A header's name is spelled with underscores."""

    def __init__(self, node, account, token=None):
        self.node, self.account, self.token = node, account, token

    def at(self, account):
        return Swift(self.node, account, self.token)

    def __call__(self, method, path="", body=None, expect=None, **headers):
        """`path` is within the account, unless it starts with a slash."""
        path, mark, query = path.partition("?")
        path = path if path.startswith("/") else f"/v1/AUTH_{self.account}/{path}"
        headers = {name.replace("_", "-"): str(value).encode() for name, value in headers.items()}
        headers |= {"X-Auth-Token": self.token} if self.token else {}
        connection = http.client.HTTPConnection(self.node.listen, self.node.s3_port, timeout=PATIENCE_SECONDS)
        try:
            connection.request(method, quote(path) + mark + query, body, headers)
            response = connection.getresponse()
            reply = Reply(response.status, response.headers, response.read())
        finally:
            connection.close()
        assert reply.status == expect if expect else reply.status < 300, (reply.status, reply.body)
        return reply


class Gateway:
    def __init__(self, root, **options):
        self.keystone = MockKeystone()
        credentials = root / "openrc"
        credentials.write_text("export OS_USERNAME=varve\nOS_PASSWORD='p w'\nOS_PROJECT_NAME=service\n")
        flags = ["--keystone-url", self.keystone.url, "--keystone-credentials", credentials]
        self.node = Node(root / "gateway", flags=[*flags, "--s3-domain", DOMAIN], **options)
        self.numbers = itertools.count()

    def start(self):
        self.node.start()
        self.node.run("tenant", "create", "other")
        self.key = self.make_key()
        self.swift, self.s3 = self.log_in(self.key), self.node.s3(self.key)
        self.stranger = self.log_in(self.make_key("--tenant", "other")).at("default")
        self.anonymous = Swift(self.node, "default")
        return self

    def make_key(self, *flags):
        return self.node.json("key", "create", f"k{next(self.numbers)}", *flags)

    def log_in(self, key):
        anonymous = Swift(self.node, None)
        reply = anonymous("GET", "/auth/v1.0", X_Auth_User=key["swift_user"], X_Auth_Key=key["secret_key"])
        assert reply.headers["X-Storage-Url"] == f"{self.node.s3_url()}/v1/AUTH_{key['tenant']}"
        return Swift(self.node, key["tenant"], reply.headers["X-Auth-Token"])

    def container(self, **headers):
        name = f"box{next(self.numbers)}"
        self.swift("PUT", name, expect=201, **headers)
        return name
