"""Buckets for `tools/bench`: Varve's, and those of the servers that it is measured beside.

Invariant: whatever is started here is ended, by its process id, when its `with` block ends.
"""

import http.client
import json
import os
import random
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import SplitResult, quote

import bench_rig as rig
import s3_load
from bench_rig import TOOLS, Node

BUCKET = "duel"
PEER_KEY, PEER_SECRET = "peer", "peersecret"
FOLDERS = 2000
PAGES = 200


def peer_url(port: int) -> str:
    return f"http://{PEER_KEY}:{PEER_SECRET}@127.0.0.1:{port}/{BUCKET}"


def own_bucket(node: Node) -> str:
    """Makes the bucket and a key, and gives both as a target for `s3-duel`."""
    url = node.ask("bucket", "create", BUCKET, "--pool", rig.POOL)["uris"][0]
    key = node.ask("key", "create", "bench")
    return str(url).replace("//", f"//{key['access_key']}:{quote(key['secret_key'], safe='')}@")


@contextmanager
def server(root: Path, port: int, command: list[str], **environment: str) -> Iterator[None]:
    root.mkdir(exist_ok=True)
    with (root / "log").open("a") as log:
        process = subprocess.Popen(command, cwd=root, env=os.environ | environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"bench: {command[0]} did not start:\n{(root / 'log').read_text()[-2000:]}")
            time.sleep(0.2)
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def ceph(root: Path, drive_bytes: int) -> Iterator[str]:
    print(rig.run("ceph", "--version").strip(), flush=True)
    # Its gateway frees overwritten objects late.
    with rig.own_ceph(root, 2 * drive_bytes, 4 * rig.MIB):
        rig.run(TOOLS / "ceph-peer", "s3", root)
        yield peer_url(7480)


@contextmanager
def minio(root: Path, _: int) -> Iterator[str]:
    """Three directories, with one parity shard."""
    print(rig.run("minio", "--version").splitlines()[0], flush=True)
    command = [
        "minio",
        "server",
        "--address=127.0.0.1:7490",
        f"--certs-dir={root}/certs",
        f"{root}/{{1...3}}",
    ]
    settings = {"ROOT_USER": PEER_KEY, "ROOT_PASSWORD": PEER_SECRET, "STORAGE_CLASS_STANDARD": "EC:1"}
    # CI_CD lets it use directories of the root file system.
    settings |= {"UPDATE": "off", "BROWSER": "off", "CALLHOME_ENABLE": "off", "CI_CD": "on"}
    with server(root, 7490, command, **{f"MINIO_{name}": value for name, value in settings.items()}):
        yield peer_url(7490)


@contextmanager
def seaweedfs(root: Path, _: int) -> Iterator[str]:
    """Two copies, on two volume servers. It does not flush what it acknowledges."""
    print("SeaweedFS", rig.run("weed", "version").splitlines()[0], flush=True)
    root.mkdir()
    identity = {"name": "peer", "credentials": [{"accessKey": PEER_KEY, "secretKey": PEER_SECRET}]}
    (root / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
    here = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=."]
    first = ["weed", "server", *here, "-master.telemetry=false", "-master.defaultReplication=001"]
    first += ["-volume.max=32", "-s3", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-s3.config=s3.json"]
    second = ["weed", "volume", *here, "-port=8081", "-max=32", "-mserver=127.0.0.1:9333"]
    with server(root, 8333, first), server(root / "second", 8081, second):
        # The master hears of the second server within two heartbeats.
        time.sleep(10)
        yield peer_url(8333)


PEERS = {"ceph": ceph, "minio": minio, "seaweedfs": seaweedfs}


def object_name(number: int) -> str:
    """Names arrive in no order, and are spread over the folders."""
    scrambled = number * 0x9E3779B97F4A7C15 % 2**64
    return f"{scrambled % FOLDERS:04}/{scrambled:016x}"


def put_objects(url: SplitResult, numbers: range, size: int) -> float:
    """Gives the rate."""
    began = time.monotonic()
    heads = (s3_load.signed_head(url, "PUT", object_name(number), size) for number in numbers)
    return len(s3_load.drive(url, heads, "PUT", size, 64)) / (time.monotonic() - began)


def page_ms(url: SplitResult, folders: bool) -> float:
    """The median time for a page of 1,000 objects or folders, from a random place."""
    connection, times = http.client.HTTPConnection(url.netloc.rpartition("@")[2]), []
    for _ in range(PAGES):
        query = "delimiter=%2F&" * folders + f"list-type=2&start-after={random.randrange(FOLDERS // 2):04}"
        headers = s3_load.sign(url, "GET", url.path, query)
        began = time.perf_counter()
        connection.request("GET", f"{url.path}?{query}", headers=headers)
        page = connection.getresponse().read()
        times.append(time.perf_counter() - began)
        if b"<KeyCount>1000</KeyCount>" not in page:
            raise SystemExit(f"bench: a listing is not full: {page[:600]!r}")
    return statistics.median(times) * 1e3
