"""Tenants, keys and the commands for buckets, as an S3 client sees them."""

import itertools
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import nbd
import pytest
from botocore.exceptions import ClientError
from harness import KIB, MIB, wait_for


def refusal(call, **arguments):
    """The code of the error that an S3 call must end in."""
    with pytest.raises(ClientError) as caught:
        call(**arguments)
    return caught.value.response["Error"]["Code"]


def put(s3, bucket, objects):
    for name, data in objects.items():
        s3.put_object(Bucket=bucket, Key=name, Body=data)
    return objects


def contents(s3, bucket):
    names = [entry["Key"] for entry in s3.list_objects_v2(Bucket=bucket).get("Contents", [])]
    return {name: s3.get_object(Bucket=bucket, Key=name)["Body"].read() for name in names}


def test_a_tenant_has_its_own_datasets_and_takes_its_keys_along(node):
    node.run("tenant", "create", "acme", "--email", "ops@acme.example")
    assert "acme" in node.refuses("tenant", "create", "other", "--email", "OPS@acme.example")
    ours, theirs = (
        node.s3(node.json("key", "create", "k", "--tenant", name)) for name in ["default", "acme"]
    )
    assert f"{node.s3_url()}/ours" in node.run("bucket", "create", "ours").stdout
    theirs.create_bucket(Bucket="theirs")
    node.run("volume", "create", "disk", "1G", "--tenant", "acme")
    assert [bucket["Name"] for bucket in theirs.list_buckets()["Buckets"]] == ["theirs"]
    assert refusal(ours.list_objects_v2, Bucket="theirs") == "AccessDenied"
    acme = node.json("tenant", "show", "acme")
    assert (acme["keys"], acme["volumes"], acme["buckets"]) == (["k"], ["disk"], ["theirs"])

    assert "is a bucket" in node.refuses("volume", "delete", "theirs")
    assert "is a volume" in node.refuses("bucket", "delete", "disk", "--force")
    with pytest.raises(nbd.Error):
        node.connect("theirs")

    assert "still has" in node.refuses("tenant", "delete", "acme")
    node.run("volume", "delete", "disk")
    node.run("bucket", "delete", "theirs")
    stores = node.status()["nodes"][0]["stores"]
    node.run("tenant", "delete", "acme")
    assert node.status()["nodes"][0]["stores"] == 1 < stores
    assert refusal(theirs.list_buckets) == "InvalidAccessKeyId"


def test_a_key_is_narrowed_rotated_and_revoked(node):
    for bucket in ["one", "two"]:
        node.run("bucket", "create", bucket)
    key = node.json("key", "create", "k", "--bucket", "one", "--read-only")
    first = node.s3(key)
    assert contents(first, "one") == {}
    assert refusal(first.put_object, Bucket="one", Key="a") == "AccessDenied"
    assert refusal(first.list_objects_v2, Bucket="two") == "AccessDenied"
    node.run("key", "set", "k", "--all-buckets", "--read-write")
    objects = put(first, "two", {"a": b"1"})

    second = node.s3(node.json("key", "rotate", "k", "--grace", "1h"))
    assert contents(first, "two") == contents(second, "two") == objects
    shown = node.run("--json", "key", "show", "k").stdout + node.run("--json", "key", "list").stdout
    assert key["access_key"] in shown and key["secret_key"] not in shown and "secret_key" not in shown
    third = node.s3(node.json("key", "rotate", "k"))
    assert refusal(first.list_buckets) == refusal(second.list_buckets) == "SignatureDoesNotMatch"
    assert contents(third, "two") == objects
    node.run("key", "revoke", "k")
    assert refusal(third.list_buckets) == "InvalidAccessKeyId"


def test_snapshots_clones_and_keys_survive_a_recovery(node):
    node.run("tenant", "create", "acme")
    s3 = node.s3(node.json("key", "create", "k", "--tenant", "acme"))
    node.run("bucket", "create", "docs", "--tenant", "acme")
    before = put(s3, "docs", {"kept": b"1", "changed": b"2"})
    assert node.json("snapshot", "create", "docs@s")["count"] == {"items": 2, "bytes": 2}
    put(s3, "docs", {"changed": b"3", "new": b"4"})
    assert "lower-case" in node.refuses("clone", "docs@s", "Copy")
    node.run("clone", "docs@s", "copy")
    cloned = before | put(s3, "copy", {"own": b"5"})
    node.run("snapshot", "rollback", "docs@s")
    assert contents(s3, "docs") == before

    node.kill()
    shutil.rmtree(node.dir)
    node.run("recover", "--drive", *node.drives)
    node.start("--nbd-port", node.nbd_port, "--admin-port", node.admin_port)
    assert (contents(s3, "docs"), contents(s3, "copy")) == (before, cloned)

    assert "--with-snapshots" in node.refuses("bucket", "delete", "docs", "--force")
    assert "not empty" in node.refuses("bucket", "delete", "docs", "--with-snapshots")
    assert len(node.json("snapshot", "list", "docs")["snapshots"]) == 1
    node.run("bucket", "delete", "docs", "--with-snapshots", "--force")
    assert refusal(s3.list_objects_v2, Bucket="docs") == "NoSuchBucket"
    assert contents(s3, "copy") == cloned


def test_a_bucket_leaves_a_shared_store_while_it_is_written(node):
    s3, dice = node.s3(node.json("key", "create", "k")), random.Random(1)
    node.run("pool", "create", "pairs", "--protect", "copies:2")
    s3.create_bucket(Bucket="busy")
    before = put(s3, "busy", {"large": dice.randbytes(5 * MIB + 1), "gone": b"1", "empty": b""})
    node.run("snapshot", "create", "busy@s")
    node.run("clone", "busy@s", "stays")
    s3.delete_object(Bucket="busy", Key="gone")
    upload = {"Bucket": "busy", "Key": "parts"}
    upload["UploadId"] = s3.create_multipart_upload(**upload)["UploadId"]
    etag = s3.upload_part(**upload, PartNumber=1, Body=b"part")["ETag"]
    expected, moved = {"large": before["large"], "empty": b""}, Event()

    def write():
        for number in itertools.takewhile(lambda _: not moved.is_set(), itertools.count()):
            expected.update(put(s3, "busy", {f"n{number % 8}": dice.randbytes(dice.randrange(600 * KIB))}))

    with ThreadPoolExecutor() as threads:
        writer = threads.submit(write)
        try:
            wait_for(lambda: "n0" in expected or writer.done(), "the first write")
            assert node.json("bucket", "move", "busy", "--pool", "pairs")["pool"] == "pairs"
        finally:
            moved.set()
        writer.result()
    s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": [{"PartNumber": 1, "ETag": etag}]})
    expected["parts"] = b"part"
    assert contents(s3, "busy") == expected
    count = {"items": len(expected), "bytes": sum(map(len, expected.values()))}
    assert node.json("bucket", "show", "busy")["count"] == count
    assert "buckets first" in node.refuses("pool", "delete", "pairs")
    node.run("snapshot", "rollback", "busy@s")
    assert contents(s3, "busy") == contents(s3, "stays") == before
