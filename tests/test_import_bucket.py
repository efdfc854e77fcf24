"""`varve import s3://BUCKET NAME`, from a second node, a faulty mock, and Ceph's gateway."""

import hashlib
import itertools
import json
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from ceph import KEY, S3_ADDRESS, SECRET, Ceph
from conftest import discard
from data import noise
from harness import MIB, VARVE, Node, wait_for

NUMBERS = itertools.count()
ODD_KEYS = [
    "a b+c%20d",
    "é名/?&=#",
    "dir/",
    "/lead//double",
    "up/../dot/./x",
    "<&>\"'",
    "tab\tline\n",
    "k" * 1000,
]
DESCRIBED = {
    "ContentType": "text/x-pear; charset=utf-8",
    "CacheControl": "max-age=60",
    "ContentDisposition": 'attachment; filename="a  b"',
    "ContentEncoding": "gzip",
    "ContentLanguage": "de",
    "Expires": "2031-01-02T03:04:05Z",
    "Metadata": {"colour": "green", "mtime": "1.5"},
}
TAGS = "kind=fruit%20salad&empty=&sum=1%2B1"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The node of another cluster, and a key of it."""
    node = Node(tmp_path_factory.mktemp("old") / "node", drives=1, drive_size="2G")
    try:
        yield node.start(), node.json("key", "create", "old")
    finally:
        discard([node])


class Site:
    """A bucket elsewhere, and one of the same name that it is to fill."""

    def __init__(self, node, ours, url, key):
        self.node, self.ours, self.url, self.theirs = node, ours, url, node.s3(key, url)
        self.name = f"import{next(NUMBERS)}"
        self.theirs.create_bucket(Bucket=self.name)
        self.bare = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        keys = {"AWS_ACCESS_KEY_ID": key["access_key"], "AWS_SECRET_ACCESS_KEY": key["secret_key"]}
        self.environment = self.bare | keys

    def command(self, *flags):
        return ["--json", "import", f"s3://{self.name}", self.name, "--endpoint", self.url, *flags]

    def run(self, *flags):
        return json.loads(self.node.run(*self.command(*flags), env=self.environment).stdout)

    def refuses(self, source, *flags):
        return self.node.refuses("import", source, self.name, *flags, env=self.environment)

    def put(self, key, body=b"pear", **more):
        self.theirs.put_object(Bucket=self.name, Key=key, Body=body, **more)

    def put_parts(self, key, parts, **more):
        upload = {"Bucket": self.name, "Key": key}
        upload["UploadId"] = self.theirs.create_multipart_upload(**upload, **more)["UploadId"]
        done = [
            {"PartNumber": n, "ETag": self.theirs.upload_part(**upload, PartNumber=n, Body=part)["ETag"]}
            for n, part in enumerate(parts, 1)
        ]
        self.theirs.complete_multipart_upload(**upload, MultipartUpload={"Parts": done})

    def etags(self, s3):
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return {found["Key"]: found["ETag"] for page in pages for found in page.get("Contents", [])}

    def survey(self, s3):
        def about(key):
            got = s3.get_object(Bucket=self.name, Key=key)
            tags = s3.get_object_tagging(Bucket=self.name, Key=key).get("TagSet", [])
            headers = [got.get(field) for field in DESCRIBED]
            return hashlib.sha256(got["Body"].read()).digest(), headers, {t["Key"]: t["Value"] for t in tags}

        return {key: about(key) for key in self.etags(s3)}

    def import_keys(self):
        return [key for key in self.node.json("key", "list")["keys"] if key["name"].endswith(f".{self.name}")]


@pytest.fixture
def site(gateway, old):
    return Site(gateway.node, gateway.s3, old[0].s3_url(), old[1])


def go_through_passes(site):
    for key in ODD_KEYS:
        site.put(key, key.encode(), ContentType="text/plain")
    site.put("empty", b"", ContentType="text/plain")
    site.put("described", Tagging=TAGS, **DESCRIBED)
    site.put("large", noise(1, 9 * MIB + 1), ContentType="text/plain")
    site.put_parts("even", [noise(2, 5 * MIB), b"end"], Tagging=TAGS, **DESCRIBED)
    site.put_parts("uneven", [noise(3, 5 * MIB), noise(4, 6 * MIB)], ContentType="text/plain")
    assert site.run()["copied"] == len(ODD_KEYS) + 5
    assert site.survey(site.ours) == site.survey(site.theirs)
    ours, theirs = site.etags(site.ours), site.etags(site.theirs)
    assert [key for key in theirs if ours[key] != theirs[key]] in (["uneven"], ["even", "uneven"])
    again = site.run()
    assert (again["copied"], again["read_bytes"]) == (0, 0)

    site.put("described", b"plum", **DESCRIBED)
    site.put("empty", b"", ContentType="text/html")
    site.put("new", ContentType="text/plain")
    tagging = {"TagSet": [{"Key": "ripe", "Value": "yes"}]}
    site.theirs.put_object_tagging(Bucket=site.name, Key="large", Tagging=tagging)
    for key in ODD_KEYS[:5]:
        site.theirs.delete_object(Bucket=site.name, Key=key)
    later = site.run()
    assert (later["copied"], later["removed"], later["written_bytes"]) == (4, 5, 8)
    last = site.run("--verify")
    assert (last["verified"], last["copied"]) == (True, 0) and last["read_bytes"] > 25 * MIB
    assert site.survey(site.ours) == site.survey(site.theirs)
    assert site.import_keys() == []


def test_objects_arrive_and_later_passes_bring_only_changes(site):
    go_through_passes(site)
    assert site.etags(site.ours)["even"] == site.etags(site.theirs)["even"]


@pytest.fixture
def ceph(tmp_path):
    with Ceph(tmp_path / "ceph") as cluster:
        cluster.start_gateway()
        yield cluster


@pytest.mark.soak
def test_from_cephs_gateway(ceph, make_node):
    node, key = make_node(), {"access_key": KEY, "secret_key": SECRET, "s3_region": "us-east-1"}
    site = Site(node, node.s3(node.json("key", "create", "k")), f"http://{S3_ADDRESS}", key)
    go_through_passes(site)
    go_through_pages(site)


def go_through_pages(site):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(site.put, [f"page/{number} +" for number in range(1010)]))
    assert site.run()["copied"] == 1010
    site.theirs.delete_object(Bucket=site.name, Key="page/999 +")
    later = site.run()
    assert (later["copied"], later["removed"]) == (0, 1)
    assert site.etags(site.ours).keys() == site.etags(site.theirs).keys()


@pytest.mark.soak
def test_more_than_a_page_on_both_sides(site):
    go_through_pages(site)


@pytest.mark.soak
def test_a_large_object_takes_little_memory(site):
    site.put("large", noise(1, MIB) * 600)
    command = [VARVE, "--dir", site.node.dir, *site.command("--verify")]
    with subprocess.Popen(command, env=site.environment, stdout=subprocess.PIPE) as process:
        peak_kib = 0
        while process.poll() is None:
            with open(f"/proc/{process.pid}/status") as status:
                peak_kib = max([peak_kib, *(int(line.split()[1]) for line in status if "VmHWM" in line)])
            time.sleep(0.05)
        assert json.load(process.stdout)["verified"]
    print(f"peak: {peak_kib} KiB")
    assert 0 < peak_kib < 250 << 10
    for s3 in (site.ours, site.theirs):
        s3.delete_object(Bucket=site.name, Key="large")


def test_verifying_compares_bytes(site):
    site.put("fruit")
    site.run()
    etag = site.etags(site.theirs)["fruit"].strip('"')

    def pose(request, **_):
        request.headers["x-varve-source-etag"] = etag

    site.ours.meta.events.register("before-sign.s3.PutObject", pose)
    site.ours.put_object(Bucket=site.name, Key="fruit", Body=b"plum")
    site.ours.meta.events.unregister("before-sign.s3.PutObject", pose)
    assert site.run()["copied"] == 0
    assert site.run("--verify")["mended"] == 1
    assert site.survey(site.ours) == site.survey(site.theirs)


def test_the_next_pass_clears_up_after_one_that_was_killed(site):
    site.put_parts("large", [noise(1, 5 * MIB), b"end"])
    site.node.run("bucket", "create", site.name)

    def uploads():
        return site.ours.list_multipart_uploads(Bucket=site.name).get("Uploads")

    command = [VARVE, "--dir", site.node.dir, *site.command("--rate", "10K")]
    with subprocess.Popen(command, env=site.environment) as process:
        try:
            wait_for(uploads, "the upload to begin")
        finally:
            process.kill()
    assert site.etags(site.ours) == {} and len(site.import_keys()) == 1
    assert site.run("--verify")["copied"] == 1
    assert not uploads() and site.import_keys() == []


def test_the_wrong_source_removes_nothing(site, gateway, tmp_path):
    node, name, url = site.node, site.name, f"{site.url}/{site.name}"
    assert "NoSuchBucket" in site.refuses(url + "-absent")
    assert "--endpoint" in site.refuses(f"s3://{name}")
    assert "AWS_ACCESS_KEY_ID" in node.refuses("import", url, name, env=site.bare)
    assert "hush" not in site.refuses(url.replace("//", "//key:hush@"))
    keys = tmp_path / "keys"
    keys.write_text(
        f"aws_access_key_id={site.environment['AWS_ACCESS_KEY_ID']}\naws_secret_access_key=hush\n"
    )
    assert "SignatureDoesNotMatch" in site.refuses(url, "--credentials", keys)
    node.refuses("bucket", "show", name)

    for key in ["in/", "in/a", "inner"]:
        site.put(key)
    site.ours.create_bucket(Bucket=name)
    site.ours.put_object(Bucket=name, Key="own/a")
    assert "no import filled it" in site.refuses(url)
    assert "is empty" in site.refuses(url + "/absent", "--overwrite")
    keys.write_text(
        "aws_access_key_id={access_key}\naws_secret_access_key={secret_key}".format(**gateway.key)
    )
    assert "itself" in site.refuses(f"{node.s3_url()}/{name}/own", "--credentials", keys, "--overwrite")
    assert list(site.etags(site.ours)) == ["own/a"]
    node.run("import", url + "/in", name, "--overwrite", env=site.environment)
    assert f"filled from {url}/in/" in site.refuses(url)
    assert list(site.etags(site.ours)) == ["a"] and site.import_keys() == []


class Faulty(BaseHTTPRequestHandler):
    """Not a real S3 server. It lists `server.pages`, has every key, and fails as the key's name says."""

    def do_GET(self):
        path, _, query = self.path.partition("?")
        key, status, body, etag = path.removeprefix("/old").lstrip("/"), 200, "pear", "1"
        if not key:
            number = int(query.partition("continuation-token=")[2][:1] or 0)
            listed = self.server.pages[number]
            body = "".join(f"<Contents><Key>{key}</Key><Size>4</Size></Contents>" for key in listed or [])
            if number + 1 < len(self.server.pages):
                body += "<IsTruncated>true</IsTruncated>"
                body += f"<NextContinuationToken>{number + 1}</NextContinuationToken>"
            body = f"<ListBucketResult>{body}" + ("" if listed is None else "</ListBucketResult>")
        elif query:
            status = 501
        elif self.command == "GET":
            status = 403 if key == "archived" else self.server.hiccups.pop(key, 200)
            etag = "2" if key == "changing" else etag
        self.send_response(status)
        self.send_header("ETag", etag)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body.encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_faulty_source_is_reported_and_removes_nothing(site):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Faulty)
    server.hiccups = {"b": 503}
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()

    def run(*pages, prefix="", flags=()):
        server.pages, source = pages, f"http://127.0.0.1:{server.server_port}/old{prefix}"
        done = site.node.run("import", source, site.name, *flags, env=site.environment, check=False)
        assert list(site.etags(site.ours)) == ["a", "b", "c"], done.stderr
        return done.returncode, done.stderr

    try:
        status, said = run(["a", "archived"], [], ["b", "c", "changing"])
        assert status == 1 and "failed: archived" in said and "changing: changing" in said
        assert "changing: b" in run(["a", "c"])[1]
        assert "in order" in run(["a"], ["c", "b"])[1]
        assert "is no ListBucketResult" in run(["a"], None)[1]
        status, said = run(["in/", "in/a", "in/b", "in/c"], prefix="/in", flags=["--overwrite"])
        assert status == 0 and "left out: in/: its key is the prefix" in said
    finally:
        server.shutdown()
        server.server_close()
