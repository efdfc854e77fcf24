"""Swift's API, request by request. Keystone is a mock here."""

import base64
import hashlib
import http.client
import json
import time
from email import message_from_bytes
from xml.etree import ElementTree

import pytest
from botocore.exceptions import ClientError
from data import noise
from gateway import DOMAIN, Swift
from harness import MIB, wait_for
from swiftclient.utils import generate_temp_url


@pytest.fixture
def swift(gateway):
    return gateway.swift


@pytest.fixture
def box(gateway):
    return gateway.container()


def md5(data):
    return hashlib.md5(data).hexdigest()


def put_manifest(swift, path, *segments, **options):
    items = [{"path": segment} if isinstance(segment, str) else segment for segment in segments]
    return swift("PUT", f"{path}?multipart-manifest=put", json.dumps(items), **options)


def test_a_token_ends_with_its_secret(gateway):
    key = gateway.make_key()
    gateway.anonymous("GET", "/auth/v1.0", X_Auth_User=key["swift_user"], X_Auth_Key="wrong", expect=401)
    first = gateway.log_in(key)
    second = gateway.log_in(gateway.node.json("key", "rotate", key["name"], "--grace", "1h"))
    first("HEAD")
    second("HEAD")
    third = gateway.log_in(gateway.node.json("key", "rotate", key["name"]))
    first("HEAD", expect=401)
    second("HEAD", expect=401)
    third("HEAD")
    gateway.node.run("key", "revoke", key["name"])
    third("HEAD", expect=401)


def test_tokens_of_a_mock_keystone(gateway, box):
    keystone = gateway.keystone

    def holder(project, **details):
        return Swift(gateway.node, f"id-of-{project}", keystone.issue(project, **details))

    member, before = holder("default"), keystone.validations
    member("PUT", f"{box}/a", b"1")
    assert member.at("default")("GET", f"{box}/a").body == b"1"
    assert keystone.validations == before + 1
    holder("default", role="reader")("HEAD", expect=403)
    holder("default", domain="elsewhere")("HEAD", expect=403)
    holder("no-such-tenant")("HEAD", expect=403)
    holder("default", expires="2001-01-01T00:00:00Z")("HEAD", expect=401)
    Swift(gateway.node, "default", "made-up")("HEAD", expect=401)

    keystone.service_token = "renewed"
    guest = holder("other").at("default")
    guest("GET", box, expect=403)
    member("POST", box, X_Container_Read="id-of-other:u1")
    guest("GET", box)

    keystone.is_down = True
    late = holder("default")
    late("HEAD", expect=503)
    keystone.is_down = False
    late("HEAD")


def test_accounts_and_containers(gateway, swift):
    own = gateway.stranger.at("other")
    for name in ["A_1", "b-1", "b-2", "c"]:
        own("PUT", name, X_Container_Meta_Color="red", X_Container_Meta_Size="é", expect=201)
    own("PUT", "c", X_Remove_Container_Meta_Color="x", X_Container_Meta_Shape="round", expect=202)
    own("PUT", "c/a", b"pear")
    own("POST", X_Account_Meta_Team="blue", expect=204)
    found = own("HEAD", "c", expect=204).headers
    assert (found["X-Container-Meta-Color"], found["X-Container-Meta-Shape"]) == (None, "round")
    assert found["X-Container-Meta-Size"].encode("latin-1").decode() == "é"
    assert (found["X-Container-Object-Count"], found["X-Container-Bytes-Used"]) == ("1", "4")
    account = own("GET", "?delimiter=-")
    assert (account.body, account.headers["X-Account-Meta-Team"]) == (b"A_1\nb-\nc\n", "blue")
    assert (account.headers["X-Account-Container-Count"], account.headers["X-Account-Bytes-Used"]) == (
        "4",
        "4",
    )
    assert own("GET", "?marker=A_1&end_marker=c&limit=1&format=json").json()[0]["name"] == "b-1"

    swift("PUT", "c", expect=409)
    swift("GET", "c", expect=404)
    swift.at("other")("GET", expect=403)
    own("PUT", "no spaces", expect=400)
    own("POST", "c", X_Container_Meta_Long="x" * 257, expect=400)
    own("DELETE", "c", expect=409)
    own("DELETE", "b-1", expect=204)
    own("HEAD", "b-1", expect=404)


def test_listings(swift, box):
    swift("GET", box, expect=204)
    assert swift("GET", box, Accept="application/json").json() == []
    names = ['<a&"é>', "d/", "d/e/", "d/e/f", "d/g/h", "d/i", "z"]
    for name in names:
        swift("PUT", f"{box}/{name}", b"pear", Content_Type="text/<x>")
    for query, expected in {
        "": names,
        "marker=d/&end_marker=d/i&limit=2": ["d/e/", "d/e/f"],
        "delimiter=/": [names[0], "d/", "z"],
        "delimiter=/&marker=d/": ["z"],
        "delimiter=/&prefix=d/": ["d/", "d/e/", "d/g/", "d/i"],
        "path=d&limit=2": ["d/e/", "d/i"],
    }.items():
        assert swift("GET", f"{box}?{query}").body.decode().splitlines() == expected, query
    first, second, _ = swift("GET", f"{box}?delimiter=/&format=json").json()
    assert (first["name"], first["hash"], first["bytes"]) == (names[0], md5(b"pear"), 4)
    assert second == {"subdir": "d/"}
    first, second, _ = ElementTree.fromstring(swift("GET", f"{box}?delimiter=/&format=xml").body)
    assert (first.findtext("name"), first.findtext("content_type")) == (names[0], "text/<x>")
    assert second.get("name") == "d/"
    swift("GET", f"{box}?limit=10001", expect=412)


def test_objects_ranges_and_conditions(swift, box):
    path, data = f"{box}/a.txt", noise("a", 2 * MIB + 5)
    swift("PUT", path, data, ETag=md5(b"other"), expect=422)
    swift("GET", path, expect=404)
    assert swift("PUT", path, iter([data[:7], data[7:]]), If_None_Match="*").headers["ETag"] == md5(data)
    swift("PUT", path, b"", If_None_Match="*", expect=412)
    swift("PUT", path, Content_Length=6 << 30, expect=413)
    whole = swift("GET", path)
    assert whole.body == data and whole.headers["Content-Type"] == "text/plain"
    assert swift("HEAD", path).headers["Content-Length"] == str(len(data))
    assert swift("GET", path, Range="bytes=-9", expect=206).body == data[-9:]
    swift("GET", path, Range=f"bytes={len(data)}-", expect=416)
    swift("GET", path, Range="bytes=0-1", If_Range="stale", expect=200)
    several = swift("GET", path, Range="bytes=5-9,0-1", expect=206)
    parts = message_from_bytes(f"Content-Type: {several.headers['Content-Type']}\n\n".encode() + several.body)
    assert [part.get_payload(decode=True) for part in parts.get_payload()] == [data[5:10], data[:2]]
    swift("GET", path, If_None_Match=md5(data), expect=304)
    swift("GET", path, If_Modified_Since=whole.headers["Last-Modified"], expect=304)
    swift("GET", path, If_Match="other", expect=412)
    swift("DELETE", path, expect=204)
    swift("DELETE", path, expect=404)


def test_metadata_is_shared_with_s3_replaced_by_post_and_kept_by_copy(gateway, swift, box):
    gateway.s3.put_object(Bucket=box, Key="a", Body=b"pear", Metadata={"one": "1"}, CacheControl="no-cache")
    swift("COPY", f"{box}/a", Destination=f"{box}/b%20c", X_Object_Meta_Two="2", expect=201)
    copied = gateway.s3.head_object(Bucket=box, Key="b c")
    assert (copied["Metadata"], copied["CacheControl"]) == ({"one": "1", "two": "2"}, "no-cache")
    swift("PUT", f"{box}/d", X_Copy_From=f"/{box}/a", X_Fresh_Metadata="true", Range="bytes=1-")
    fresh = swift("GET", f"{box}/d")
    assert (fresh.body, fresh.headers["X-Object-Meta-One"]) == (b"ear", None)
    most = {f"x_object_meta_{number}": "v" for number in range(90)}
    swift("POST", f"{box}/a", X_Object_Meta_More="v", expect=400, **most)
    swift("POST", f"{box}/a", Content_Type="a/b", expect=202, **most)
    found = swift("HEAD", f"{box}/a").headers
    assert (found["X-Object-Meta-One"], found["X-Object-Meta-89"], found["Content-Type"]) == (
        None,
        "v",
        "a/b",
    )


def test_objects_expire(swift, box):
    swift("PUT", f"{box}/a", b"", X_Delete_At=1, expect=400)
    swift("PUT", f"{box}/kept", b"", X_Delete_At=4_000_000_000)
    assert swift("HEAD", f"{box}/kept").headers["X-Delete-At"] == "4000000000"
    swift("POST", f"{box}/kept")
    assert "X-Delete-At" not in swift("HEAD", f"{box}/kept").headers
    swift("PUT", f"{box}/a", b"", X_Delete_After=1)
    wait_for(lambda: swift("GET", box).body == b"kept\n", "the object to expire")
    swift("GET", f"{box}/a", expect=404)


def test_static_large_objects(gateway, swift, box):
    parts, big = gateway.container(), noise("big", MIB + 1)
    swift("PUT", f"{parts}/1", big)
    swift("PUT", f"{parts}/2", b"pears")
    for wrong in [{"etag": "0"}, {"size_bytes": 4}, {"range": "5-"}, {"path": f"{parts}/3"}, {"more": 1}]:
        put_manifest(swift, f"{box}/inner", {"path": f"{parts}/2"} | wrong, expect=400)
    dash, end = {"data": base64.b64encode(b"-").decode()}, {"path": f"{parts}/2", "range": "1-3"}
    etag = put_manifest(swift, f"{box}/inner", f"{parts}/1", dash, end).headers["ETag"]
    assert etag == '"' + md5(f"{md5(big)}{md5(b'-')}{md5(b'pears')}:1-3;".encode()) + '"'
    put_manifest(swift, f"{box}/outer", f"{parts}/2", {"path": f"{box}/inner", "range": "1-"})
    whole = b"pears" + big[1:] + b"-ear"
    assert swift("GET", f"{box}/outer").body == whole
    assert swift("GET", f"{box}/outer", Range="bytes=-6").body == whole[-6:]
    assert swift("HEAD", f"{box}/outer").headers["Content-Length"] == str(len(whole))
    assert swift("GET", f"{box}/outer?multipart-manifest=get").json()[1]["sub_slo"]

    assert gateway.s3.get_object(Bucket=box, Key="outer")["Body"].read() == whole
    assert gateway.s3.head_object(Bucket=box, Key="outer")["ContentLength"] == len(whole)
    assert gateway.s3.list_objects_v2(Bucket=box, Prefix="outer")["Contents"][0]["Size"] == len(whole)
    gateway.s3.copy_object(Bucket=box, Key="by-s3", CopySource=f"{box}/outer")
    swift("COPY", f"{box}/outer", Destination=f"{box}/flat")
    swift("COPY", f"{box}/inner?multipart-manifest=get", Destination=f"{box}/twin")

    swift("PUT", f"{parts}/2", b"plums")
    swift("GET", f"{box}/outer", expect=409)
    with pytest.raises(http.client.IncompleteRead):
        swift("GET", f"{box}/twin")
    report = swift("DELETE", f"{box}/outer?multipart-manifest=delete", Accept="application/json").json()
    assert (report["Number Deleted"], report["Errors"]) == (4, [])
    assert swift("GET", f"{box}/flat").body == swift("GET", f"{box}/by-s3").body == whole


def test_dynamic_large_objects(gateway, swift, box):
    swift("PUT", f"{box}/all", b"", X_Object_Manifest=f"{box}/%C3%A9/")
    assert swift("GET", f"{box}/all").body == b""
    for name, data in {"2": b"", "3": b"plum", "1": b"pear"}.items():
        swift("PUT", f"{box}/é/{name}", data)
    found = swift("HEAD", f"{box}/all").headers
    assert (found["Content-Length"], found["X-Object-Manifest"]) == ("8", f"{box}/%C3%A9/")
    assert found["ETag"] == '"' + md5((md5(b"pear") + md5(b"") + md5(b"plum")).encode()) + '"'
    assert swift("GET", f"{box}/all", Range="bytes=3-4").body == b"rp"
    assert swift("GET", f"{box}/all?multipart-manifest=get").body == b""
    assert gateway.s3.get_object(Bucket=box, Key="all")["Body"].read() == b"pearplum"


def test_bulk_delete(gateway, swift, box):
    full = gateway.container()
    for path in [f"{box}/a b", f"{box}/c", f"{full}/kept"]:
        swift("PUT", path, b"")
    refused = gateway.stranger("POST", "?bulk-delete", f"{box}/c").body.decode()
    assert "Number Deleted: 0" in refused and f"{box}/c, 403 Forbidden" in refused
    paths = f"{box}\n/{box}/a%20b\r\n{box}/c\n{box}/gone\n{full}\n"
    report = swift("POST", "?bulk-delete", paths, Accept="application/json").json()
    assert (report["Number Deleted"], report["Number Not Found"]) == (3, 1)
    assert (report["Errors"], report["Response Status"]) == ([[full, "409 Conflict"]], "400 Bad Request")
    swift("POST", "?bulk-delete", "a/b\n" * 10_001, expect=413)


def test_temporary_urls(gateway, swift, box):
    anonymous, private = gateway.anonymous, gateway.container()
    swift("POST", X_Account_Meta_Temp_URL_Key_2="account")
    swift("POST", box, X_Container_Meta_Temp_URL_Key="container")

    def url(name, method="GET", key="container", seconds=600, **options):
        return generate_temp_url(f"/v1/AUTH_default/{box}/{name}", seconds, key, method, **options)

    anonymous("PUT", url("d/é", "PUT"), b"pear", X_Object_Meta_Private="1")
    for options in [{"digest": "sha1"}, {"digest": "sha512"}, {"iso8601": True}, {"ip_range": "127.0.0.0/8"}]:
        assert anonymous("GET", url("d/é", **options)).body == b"pear"
    found = anonymous("HEAD", url("d/", prefix=True).replace("d/?", "d/é?") + "&filename=a%22%0Ab").headers
    assert found["Content-Disposition"].startswith('attachment; filename="a%22%0Ab"')
    assert "X-Object-Meta-Private" not in found
    for wrong in [
        url("d/é", key="wrong"),
        url("d/é", "PUT"),
        url("d/é", seconds=int(time.time()) - 1, absolute=True),
        url("d/é", ip_range="192.0.2.1"),
        url("e/", prefix=True).replace("e/?", "d/é?"),
    ]:
        anonymous("GET", wrong, expect=401)

    swift("PUT", f"{private}/secret", b"plum")
    anonymous("PUT", url("a", "PUT", "account"), b"", X_Object_Manifest=f"{private}/", expect=400)
    anonymous("PUT", url("a", "PUT", "account"), b"", X_Copy_From=f"{private}/secret", expect=400)
    put_manifest(swift, f"{box}/large", f"{private}/secret")
    anonymous("GET", url("large"), expect=401)
    assert anonymous("GET", url("large", key="account")).body == b"plum"


def test_acls(gateway, swift, box):
    anonymous, stranger, private = gateway.anonymous, gateway.stranger, gateway.container()
    swift("PUT", f"{box}/a", b"pear")
    swift("PUT", f"{private}/secret", b"plum")
    swift("PUT", f"{box}/large", b"", X_Object_Manifest=f"{private}/")
    anonymous("GET", f"{box}/a", expect=401)
    stranger("GET", f"{box}/a", expect=403)
    stranger("GET", "no-such-container", expect=403)

    swift("POST", box, X_Container_Read=".referrer:*, .r:-*.bad.test", X_Container_Write="other")
    assert swift("HEAD", box).headers["X-Container-Read"] == ".r:*,.r:-.bad.test"
    anonymous("GET", f"{box}/a")
    anonymous("GET", f"{box}/a", Referer="http://www.bad.test/", expect=401)
    anonymous("GET", box, expect=401)
    anonymous("GET", f"{box}/large", expect=401)
    anonymous("PUT", f"{box}/b", b"", expect=401)
    stranger("PUT", f"{box}/b", b"")
    stranger("PUT", f"{box}/b", X_Copy_From=f"{private}/secret", expect=403)
    put_manifest(stranger, f"{box}/b", f"{private}/secret", expect=400)
    stranger("POST", box, X_Container_Read="other", expect=403)
    swift("POST", box, X_Container_Write=".r:*", expect=400)

    swift("POST", box, X_Container_Read=".r:*,.rlistings", X_Container_Meta_Temp_URL_Key="secret")
    assert not {"x-container-read", "x-container-meta-temp-url-key"} & set(anonymous("GET", box).headers)
    gateway.s3.put_public_access_block(Bucket=box, PublicAccessBlockConfiguration={"IgnorePublicAcls": True})
    anonymous("GET", f"{box}/a", expect=401)


def test_a_narrowed_key_stays_narrow(gateway, swift, box):
    private = gateway.container()
    swift("POST", X_Account_Meta_Temp_URL_Key="secret")
    swift("POST", box, X_Container_Meta_Temp_URL_Key="secret", X_Container_Read="other")
    swift("PUT", f"{private}/secret", b"plum")
    put_manifest(swift, f"{box}/large", f"{private}/secret")
    key = gateway.make_key("--bucket", box)
    narrow, reader = gateway.log_in(key), gateway.log_in(gateway.make_key("--read-only"))
    assert narrow("GET").body.decode().split() == [box]
    narrow("PUT", f"{box}/a", b"", expect=201)
    narrow("PUT", "another", expect=403)
    narrow("GET", f"{private}/secret", expect=403)
    narrow("GET", f"{box}/large", expect=403)
    narrow("PUT", f"{box}/b", b"", X_Object_Manifest=f"{private}/", expect=403)
    with pytest.raises(ClientError, match="AccessDenied"):
        gateway.node.s3(key).get_object(Bucket=box, Key="large")
    reader("DELETE", f"{box}/a", expect=403)
    for caller in [narrow, reader]:
        caller("DELETE", box, expect=403)
        shown = str(caller("HEAD").headers) + str(caller("HEAD", box).headers)
        assert "secret" not in shown and "other" not in shown
        caller("POST", X_Account_Meta_Temp_URL_Key="mine", expect=403)
        caller("POST", box, X_Container_Meta_Temp_URL_Key="mine", expect=403)
        caller("PUT", box, X_Container_Read=".r:*", expect=403)


def test_what_s3_protects_stays_protected(gateway, swift, box):
    s3, elsewhere = gateway.s3, gateway.container()
    s3.put_object(
        Bucket=box, Key="sealed", Body=b"pear", SSECustomerAlgorithm="AES256", SSECustomerKey="k" * 32
    )
    swift("GET", f"{box}/sealed", expect=400)
    swift("COPY", f"{box}/sealed", Destination=f"{box}/b", expect=400)
    swift("PUT", f"{elsewhere}/large", b"", X_Object_Manifest=f"{box}/")
    swift("GET", f"{elsewhere}/large", expect=409)

    deny = {"Effect": "Deny", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{box}/*"}
    s3.put_bucket_policy(Bucket=box, Policy=json.dumps({"Version": "2012-10-17", "Statement": [deny]}))
    swift("GET", box, expect=403)
    swift("GET", f"{elsewhere}/large", expect=403)
    with pytest.raises(ClientError, match="AccessDenied"):
        s3.get_object(Bucket=elsewhere, Key="large")

    s3.create_bucket(Bucket="locked", ObjectLockEnabledForBucket=True)
    s3.put_object(Bucket="locked", Key="a", Body=b"pear", ObjectLockLegalHoldStatus="ON")
    swift("POST", "locked/a", X_Object_Manifest=f"{elsewhere}/", expect=403)
    swift("DELETE", "locked/a", expect=204)
    swift("DELETE", "locked/a", expect=404)
    assert len(s3.list_object_versions(Bucket="locked")["Versions"]) == 1


def test_what_is_not_supported_says_so(swift, box):
    swift("POST", box, X_Versions_Location="old", expect=501)
    swift("POST", box, X_Container_Meta_Quota_Bytes=1, expect=501)
    swift("PUT", f"{box}/a", b"", X_Symlink_Target=f"{box}/b", expect=501)
    swift("PUT", f"{box}?extract-archive=tar", b"", expect=501)
    swift("GET", f"{box}?reverse=true", expect=501)
    swift("DELETE", f"{box}/a", If_Match="x", expect=501)


def test_s3_keeps_the_names_that_look_like_swifts(gateway, box):
    s3, anonymous = gateway.s3, gateway.anonymous
    assert {"swift", "slo", "tempurl", "bulk_delete"} <= set(anonymous("GET", "/info").json())
    for bucket in ["auth", "info"]:
        s3.create_bucket(Bucket=bucket)
        s3.put_object(Bucket=bucket, Key="v1.0", Body=b"pear", ACL="public-read")
        assert s3.list_objects(Bucket=bucket)["Contents"][0]["Key"] == "v1.0"
        assert anonymous("GET", f"/{bucket}/v1.0").body == b"pear"
    for name in ["info", "v1/AUTH_default/a"]:
        s3.put_object(Bucket=box, Key=name, Body=b"plum", ACL="public-read")
        assert anonymous("GET", f"/{name}", Host=f"{box}.{DOMAIN}").body == b"plum"
