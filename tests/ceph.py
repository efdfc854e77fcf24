"""A real Ceph cluster with its S3 gateway, from `tools/ceph-peer`.

Its ports are fixed, so it runs in a network namespace, or else one test at a time.
"""

import base64
import fcntl
import hmac
import http.client
import os
import re
import signal
import subprocess
from contextlib import ExitStack
from email.utils import formatdate

from harness import REPO, remove_tree, wait_for
from network import Namespaces, can_make_namespaces

S3_ADDRESS = "127.0.0.1:7480"
KEY, SECRET = "peer", "peersecret"


class Ceph(ExitStack):
    def __init__(self, root):
        super().__init__()
        self.root = root
        self.conf = root / "ceph.conf"
        self.credentials = root / "credentials"
        self.environment = os.environ | {"CEPH_CONF": str(self.conf), "OSDS": "2", "OSD_SIZE": "2G"}

    def __enter__(self):
        with ExitStack() as undo:
            undo.push(super().__enter__())
            if can_make_namespaces():
                self.enter_context(Namespaces())
            else:
                fcntl.flock(self.enter_context(open(REPO / "tools/ceph-peer")), fcntl.LOCK_EX)
            self.callback(remove_tree, self.root)
            self.callback(self._peer, "down")
            self._peer("up")
            undo.pop_all()
        return self

    def run(self, *command):
        return subprocess.check_output(list(map(str, command)), env=self.environment, text=True, timeout=300)

    def _peer(self, verb):
        self.run(REPO / "tools/ceph-peer", verb, self.root)

    def _pid(self, daemon):
        return int((self.root / f"run/{daemon}.pid").read_text())

    def signal_osds(self, number):
        for osd in range(2):
            os.kill(self._pid(f"osd.{osd}"), number)

    def objects(self, pool):
        return self.run("rados", "--pool", pool, "--all", "ls").splitlines()

    # The S3 gateway.

    def start_gateway(self):
        self._peer("s3")

    def kill_gateway(self):
        pid = self._pid("client.rgw")
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not os.path.exists(f"/proc/{pid}/fd/0"), "the gateway to end")

    def _request(self, method, bucket):
        date = formatdate(usegmt=True)
        signature = hmac.digest(SECRET.encode(), f"{method}\n\n\n{date}\n/{bucket}".encode(), "sha1")
        headers = {"Date": date, "Authorization": f"AWS {KEY}:{base64.b64encode(signature).decode()}"}
        connection = http.client.HTTPConnection(S3_ADDRESS, timeout=120)
        connection.request(method, f"/{bucket}", headers=headers)
        response = connection.getresponse()
        body = response.read().decode()
        assert response.status == 200, body
        return body

    def create_bucket(self, name):
        """Returns its URL."""
        self.credentials.write_text(
            f"[default]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
        )
        self._request("PUT", name)
        return f"http://{S3_ADDRESS}/{name}"

    def keys(self, bucket):
        return re.findall("<Key>(.*?)</Key>", self._request("GET", bucket))
