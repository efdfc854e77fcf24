"""S3's API, request by request. What is expected is what AWS does."""

import base64
import hashlib
import http.client
import json
import socket
import zlib
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote_plus, urlsplit
from xml.etree import ElementTree

import boto3
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import ClientError
from data import noise
from gateway import DOMAIN, Reply
from harness import MIB, PATIENCE_SECONDS
from urllib3 import encode_multipart_formdata

SMALLEST_PART = 5 * MIB


def b64(data):
    return base64.b64encode(data).decode()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def crc(data, polynomial, length):
    value = ones = (1 << 8 * length) - 1
    for byte in data:
        value ^= byte
        for _ in range(8):
            value = value >> 1 ^ (polynomial if value & 1 else 0)
    return (value ^ ones).to_bytes(length)


CHECKSUMS = {
    "crc32": lambda data: b64(zlib.crc32(data).to_bytes(4)),
    "crc32c": lambda data: b64(crc(data, 0x82F63B78, 4)),
    "crc64nvme": lambda data: b64(crc(data, 0x9A6C9329AC4BC9B5, 8)),
    "sha1": lambda data: b64(hashlib.sha1(data).digest()),
    "sha256": lambda data: b64(hashlib.sha256(data).digest()),
}


class Wire:
    """Sends requests as they are given, to the node whatever their `Host`."""

    def __init__(self, gateway):
        self.node, key = gateway.node, gateway.key
        self.signer = SigV4Auth(Credentials(key["access_key"], key["secret_key"]), "s3", key["s3_region"])

    def connect(self):
        address = self.node.listen, self.node.s3_port
        return closing(http.client.HTTPConnection(*address, timeout=PATIENCE_SECONDS))

    def sign(self, method, path, payload_hash, headers):
        host = f"{self.node.listen}:{self.node.s3_port}"
        headers = {"Host": host, "X-Amz-Content-SHA256": payload_hash} | headers
        request = AWSRequest(method, self.node.s3_url() + path, headers)
        self.signer.add_auth(request)
        return request

    def send(self, method, path, body=None, headers=None):
        """Adds no signature."""
        with self.connect() as connection:
            connection.request(method, path, body, dict(headers or {}))
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def __call__(self, method, path, body=b"", headers=None, unsigned=None):
        signed = self.sign(method, path, sha256(body), headers or {}).headers
        return self.send(method, path, body, dict(signed) | (unsigned or {}))

    def begin_put(self, connection, path, body):
        """Sends only the headers, and asks whether to continue."""
        headers = {"Content-Length": str(len(body)), "Expect": "100-continue"}
        connection.putrequest("PUT", path, skip_host=True)
        for name, value in self.sign("PUT", path, sha256(body), headers).headers.items():
            connection.putheader(name, value)
        connection.endheaders()

    def chunked(self, path, chunks, is_signed, encoding="aws-chunked"):
        """The body and headers of a streamed PUT with a CRC32 trailer."""
        data = b"".join(chunks)
        kind = "AWS4-HMAC-SHA256-PAYLOAD" if is_signed else "UNSIGNED-PAYLOAD"
        headers = {
            "Content-Encoding": encoding,
            "X-Amz-Decoded-Content-Length": str(len(data)),
            "X-Amz-Trailer": "x-amz-checksum-crc32",
        }
        request = self.sign("PUT", path, f"STREAMING-{kind}-TRAILER", headers)
        signature = request.headers["Authorization"].rpartition("=")[2]
        scope = [request.context["timestamp"], self.signer.credential_scope(request)]

        def chain(what, *hashes):
            nonlocal signature
            text = "\n".join([f"AWS4-HMAC-SHA256-{what}", *scope, signature, *hashes])
            signature = self.signer.signature(text, request)
            return signature

        body = b""
        for chunk in [*chunks, b""]:
            extension = f";chunk-signature={chain('PAYLOAD', sha256(b''), sha256(chunk))}"
            body += f"{len(chunk):x}{extension if is_signed else ''}\r\n".encode()
            body += chunk + b"\r\n" if chunk else b""
        trailer = f"x-amz-checksum-crc32:{CHECKSUMS['crc32'](data)}".encode()
        body += trailer + b"\r\n"
        if is_signed:
            signed = chain("TRAILER", sha256(trailer + b"\n"))
            body += f"x-amz-trailer-signature:{signed}\r\n".encode()
        return body + b"\r\n", request.headers


class Bucket:
    """boto3's calls, with `Bucket` filled in."""

    def __init__(self, gateway, **options):
        self.s3, self.name = gateway.s3, f"bucket{next(gateway.numbers)}"
        self.create_bucket(**options)

    def __getattr__(self, call):
        return lambda **options: getattr(self.s3, call)(Bucket=self.name, **options)

    def path(self, key=""):
        return f"/{self.name}/{key}"

    def put(self, key, body=b"pear", **options):
        return self.put_object(Key=key, Body=body, **options)

    def get(self, key, **options):
        return self.get_object(Key=key, **options)["Body"].read()

    def names(self):
        return [item["Key"] for item in self.list_objects_v2().get("Contents", [])]

    def begin(self, key, **options):
        return {"Key": key, "UploadId": self.create_multipart_upload(Key=key, **options)["UploadId"]}

    def part(self, upload, number, body, **options):
        return self.upload_part(**upload, PartNumber=number, Body=body, **options)["ETag"]

    def complete(self, upload, *etags, **options):
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
        return self.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts}, **options)


@pytest.fixture
def wire(gateway):
    return Wire(gateway)


@pytest.fixture
def bucket(gateway):
    return Bucket(gateway)


@pytest.fixture
def grantable(gateway):
    """A bucket that takes ACLs and public grants."""
    bucket = Bucket(gateway, ObjectOwnership="ObjectWriter")
    bucket.delete_public_access_block()
    return bucket


@contextmanager
def refused(status, code=None):
    with pytest.raises(ClientError) as caught:
        yield
    response = caught.value.response
    assert response["ResponseMetadata"]["HTTPStatusCode"] == status, response
    assert code in (None, response["Error"]["Code"]), response


def outcome(reply):
    """The status, and the error's code or else the body."""
    is_error = reply.status >= 400
    return reply.status, ElementTree.fromstring(reply.body).findtext("Code") if is_error else reply.body


def presigner(gateway, version):
    return boto3.client(
        "s3",
        endpoint_url=gateway.node.s3_url(),
        region_name=gateway.key["s3_region"],
        aws_access_key_id=gateway.key["access_key"],
        aws_secret_access_key=gateway.key["secret_key"],
        config=Config(signature_version=version),
    )


def public_policy(bucket):
    grant = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    grant["Resource"] = f"arn:aws:s3:::{bucket.name}/open/*"
    return json.dumps({"Version": "2012-10-17", "Statement": [grant]})


@pytest.mark.parametrize("is_signed", [True, False])
def test_a_chunked_body_with_a_trailer(wire, bucket, is_signed):
    path = bucket.path("a")
    body, headers = wire.chunked(path, [b"pear"], is_signed)
    expected = (403, "SignatureDoesNotMatch") if is_signed else (400, "BadDigest")
    assert outcome(wire.send("PUT", path, body.replace(b"\npear", b"\nplum"), headers)) == expected
    assert bucket.names() == []
    assert outcome(wire.send("PUT", path, body, headers)) == (200, b"")
    assert bucket.get("a") == b"pear"
    assert "ContentEncoding" not in bucket.head_object(Key="a")


def test_aws_chunked_is_dropped_from_the_encoding(wire, bucket):
    path, chunks = bucket.path("a"), [noise(1, 8192), b"pear"]
    assert wire.send("PUT", path, *wire.chunked(path, chunks, True, "aws-chunked,gzip")).status == 200
    assert bucket.head_object(Key="a")["ContentEncoding"] == "gzip"
    assert wire("GET", path).body == b"".join(chunks)


@pytest.mark.parametrize("kind", CHECKSUMS)
def test_checksums_are_verified_and_kept(wire, bucket, kind):
    path, header, checksum = bucket.path("a"), f"x-amz-checksum-{kind}", CHECKSUMS[kind]
    assert outcome(wire("PUT", path, b"pear", {header: checksum(b"plum")})) == (400, "BadDigest")
    assert bucket.names() == []
    assert wire("PUT", path, b"pear", {header: checksum(b"pear")}).headers[header] == checksum(b"pear")
    assert wire("GET", path, headers={"x-amz-checksum-mode": "ENABLED"}).headers[header] == checksum(b"pear")


def test_a_range_comes_without_the_whole_checksum(wire, bucket):
    data = noise(1, 100)
    bucket.put("a", data, ChecksumAlgorithm="CRC32")
    reply = wire("GET", bucket.path("a"), headers={"Range": "bytes=10-19", "x-amz-checksum-mode": "ENABLED"})
    assert outcome(reply) == (206, data[10:20])
    assert "x-amz-checksum-crc32" not in reply.headers


def test_a_copy_source_is_url_encoded(bucket):
    key = "q3 plan!+50%é.txt"
    bucket.put(key)
    bucket.copy_object(Key="out", CopySource={"Bucket": bucket.name, "Key": key})
    assert bucket.get("out") == b"pear"


def test_a_url_encoded_listing(wire, bucket):
    bucket.put("x+y z")
    listing = ElementTree.fromstring(wire("GET", f"/{bucket.name}?encoding-type=url&list-type=2").body)
    key = listing.findtext("{*}Contents/{*}Key", "")
    assert listing.findtext("{*}EncodingType") == "url"
    assert "%2B" in key and unquote_plus(key) == "x+y z"


def test_a_copy_onto_itself_must_change_something(bucket):
    bucket.put("a", Metadata={"old": "1"})
    itself = {"Key": "a", "CopySource": f"{bucket.name}/a"}
    bucket.copy_object(**itself, MetadataDirective="REPLACE", Metadata={"new": "2"})
    assert (bucket.head_object(Key="a")["Metadata"], bucket.get("a")) == ({"new": "2"}, b"pear")
    with refused(400, "InvalidRequest"):
        bucket.copy_object(**itself)


def test_expect_continue_twice_on_one_connection(wire, bucket):
    with wire.connect() as connection:
        connection.connect()
        first = connection.sock
        for body in [b"", b"pears"]:
            wire.begin_put(connection, bucket.path("a"), body)
            if body:
                assert first.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL) == b"HTTP/1.1 100"
                connection.send(body)
            response = connection.getresponse()
            assert (response.status, response.read()) == (200, b"")
            assert connection.sock is first
    assert bucket.get("a") == b"pears"


def test_a_part_uploaded_anew_replaces_the_old(bucket):
    upload, new = bucket.begin("a"), noise(2, SMALLEST_PART)
    old = bucket.part(upload, 1, noise(1, SMALLEST_PART))
    second = bucket.part(upload, 2, b"tail")
    first = bucket.part(upload, 1, new)
    with refused(400, "InvalidPart"):
        bucket.complete(upload, old, second)
    bucket.complete(upload, first, second)
    assert sha256(bucket.get("a")) == sha256(new + b"tail")


def test_a_signature_holds_behind_a_proxy(wire, bucket):
    bucket.put("a")
    added = {"X-Forwarded-Port": "443", "X-Forwarded-Proto": "https"}
    assert outcome(wire("GET", bucket.path("a"), headers={"Host": DOMAIN}, unsigned=added)) == (200, b"pear")


@pytest.mark.parametrize("call", ["list_objects", "list_objects_v2"])
def test_listings_are_in_byte_order(bucket, call):
    for key in ["é", "k0", "k/b", "k.txt", "Z"]:
        bucket.put(key)
    pages = bucket.s3.get_paginator(call).paginate(Bucket=bucket.name, PaginationConfig={"PageSize": 2})
    found = [[item["Key"] for item in page["Contents"]] for page in pages]
    assert found == [["Z", "k.txt"], ["k/b", "k0"], ["é"]]


@pytest.mark.parametrize("version", ["s3", "s3v4"])
def test_presigned_urls(gateway, wire, bucket, version):
    client = presigner(gateway, version)

    def link(call, seconds=600):
        url = urlsplit(client.generate_presigned_url(call, {"Bucket": bucket.name, "Key": "a b"}, seconds))
        return f"{url.path}?{url.query}"

    assert outcome(wire.send("PUT", link("put_object"), b"pear")) == (200, b"")
    assert outcome(wire.send("GET", link("get_object"))) == (200, b"pear")
    assert outcome(wire.send("DELETE", link("get_object"))) == (403, "SignatureDoesNotMatch")
    if version == "s3":
        assert outcome(wire.send("GET", link("get_object", -60))) == (403, "AccessDenied")
    else:
        too_long = link("get_object", 8 * 86400)
        assert wire.send("GET", too_long).status in (400, 403)


def test_an_unsigned_amz_header_is_refused(wire, bucket):
    reply = wire("PUT", bucket.path("a"), b"pear", unsigned={"x-amz-meta-added": "1"})
    assert outcome(reply) == (403, "AccessDenied")
    assert bucket.names() == []


def test_virtual_host_style(wire, bucket):
    host = {"Host": f"{bucket.name}.{DOMAIN}:{wire.node.s3_port}"}
    assert outcome(wire("PUT", "/dir/a", b"pear", host)) == (200, b"")
    assert bucket.get("dir/a") == b"pear"
    assert b"<Key>dir/a</Key>" in wire("GET", "/", headers=host).body


@pytest.mark.parametrize("version", ["s3", "s3v4"])
def test_a_post_form(gateway, wire, bucket, version):
    form = presigner(gateway, version).generate_presigned_post(
        bucket.name, "in/${filename}", Conditions=[["content-length-range", 1, 4]]
    )

    def post(data, **changes):
        body, kind = encode_multipart_formdata(form["fields"] | changes | {"file": ("a.txt", data)})
        return outcome(wire.send("POST", f"/{bucket.name}", body, {"Content-Type": kind}))

    assert post(b"pears") == (400, "EntityTooLarge")
    assert post(b"pear", key="elsewhere") == (403, "AccessDenied")
    assert bucket.names() == []
    assert post(b"pear") == (204, b"")
    assert bucket.get("in/a.txt") == b"pear"


def test_nothing_is_anonymous_until_granted(wire, grantable):
    def readable():
        statuses = {key: wire.send("GET", grantable.path(key)).status for key in ["", "a", "open/b"]}
        assert set(statuses.values()) <= {200, 403}
        return [key for key, status in statuses.items() if status == 200]

    grantable.put("a")
    grantable.put("open/b")
    assert readable() == []
    grantable.put_object_acl(Key="a", ACL="public-read")
    assert readable() == ["a"]
    grantable.put_bucket_policy(Policy=public_policy(grantable))
    assert readable() == ["a", "open/b"]
    assert outcome(wire.send("PUT", grantable.path("open/b"), b"plum")) == (403, "AccessDenied")
    grantable.delete_bucket_policy()
    assert readable() == ["a"]


def test_the_public_access_block(wire, grantable):
    grantable.put("open/a", ACL="public-read")
    grantable.put_bucket_policy(Policy=public_policy(grantable))
    switches = ["BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets"]
    block = dict.fromkeys(switches, True)
    grantable.put_public_access_block(PublicAccessBlockConfiguration=block)
    assert grantable.get_public_access_block()["PublicAccessBlockConfiguration"] == block
    assert outcome(wire.send("GET", grantable.path("open/a"))) == (403, "AccessDenied")
    with refused(403, "AccessDenied"):
        grantable.put("b", ACL="public-read")
    with refused(403, "AccessDenied"):
        grantable.put_bucket_policy(Policy=public_policy(grantable))
    grantable.delete_public_access_block()
    assert outcome(wire.send("GET", grantable.path("open/a"))) == (200, b"pear")


def test_versioning(bucket):
    bucket.put("a", b"0")
    bucket.put_bucket_versioning(VersioningConfiguration={"Status": "Enabled"})
    first, second = (bucket.put("a", body)["VersionId"] for body in [b"1", b"2"])
    marker = bucket.delete_object(Key="a")["VersionId"]
    with refused(404, "NoSuchKey"):
        bucket.get("a")
    listing = bucket.list_object_versions()
    assert [item["VersionId"] for item in listing["Versions"]] == [second, first, "null"]
    assert [(item["VersionId"], item["IsLatest"]) for item in listing["DeleteMarkers"]] == [(marker, True)]
    assert bucket.get("a", VersionId=first) == b"1"
    bucket.delete_object(Key="a", VersionId=marker)
    assert bucket.get("a") == b"2"


def test_object_lock(gateway):
    bucket, until = Bucket(gateway, ObjectLockEnabledForBucket=True), datetime.now(UTC) + timedelta(days=1)

    def locked(mode):
        reply = bucket.put("a", ObjectLockMode=mode, ObjectLockRetainUntilDate=until)
        return {"Key": "a", "VersionId": reply["VersionId"]}

    with refused(403, "AccessDenied"):
        bucket.delete_object(**locked("COMPLIANCE"), BypassGovernanceRetention=True)
    governed = locked("GOVERNANCE")
    with refused(403, "AccessDenied"):
        bucket.delete_object(**governed)
    bucket.put_object_legal_hold(**governed, LegalHold={"Status": "ON"})
    with refused(403, "AccessDenied"):
        bucket.delete_object(**governed, BypassGovernanceRetention=True)
    bucket.put_object_legal_hold(**governed, LegalHold={"Status": "OFF"})
    bucket.delete_object(**governed, BypassGovernanceRetention=True)
    assert len(bucket.list_object_versions()["Versions"]) == 1


def test_tags(bucket):
    tags = [{"Key": "kind", "Value": "ripe pear"}]
    bucket.put("a", Tagging="kind=ripe%20pear")
    assert bucket.get_object_tagging(Key="a")["TagSet"] == tags
    bucket.delete_object_tagging(Key="a")
    assert bucket.get_object_tagging(Key="a")["TagSet"] == []
    with refused(404, "NoSuchTagSet"):
        bucket.get_bucket_tagging()
    bucket.put_bucket_tagging(Tagging={"TagSet": tags})
    assert bucket.get_bucket_tagging()["TagSet"] == tags


def test_lifecycle_rules_come_back(bucket):
    rule = {"ID": "logs", "Status": "Enabled", "Filter": {"Prefix": "logs/"}, "Expiration": {"Days": 30}}
    rules = [rule | {"AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 7}}]
    bucket.put_bucket_lifecycle_configuration(LifecycleConfiguration={"Rules": rules})
    assert bucket.get_bucket_lifecycle_configuration()["Rules"] == rules
    bucket.delete_bucket_lifecycle()
    with refused(404, "NoSuchLifecycleConfiguration"):
        bucket.get_bucket_lifecycle_configuration()


def test_cors(wire, bucket):
    def preflight(origin, method):
        headers = {"Origin": origin, "Access-Control-Request-Method": method}
        reply = wire.send("OPTIONS", bucket.path("a"), headers=headers)
        return reply.status, reply.headers["Access-Control-Allow-Origin"]

    origin = "https://app.example.test"
    assert preflight(origin, "PUT") == (403, None)
    rules = [{"AllowedOrigins": ["https://*.example.test"], "AllowedMethods": ["PUT"]}]
    bucket.put_bucket_cors(CORSConfiguration={"CORSRules": rules})
    assert bucket.get_bucket_cors()["CORSRules"] == rules
    assert preflight(origin, "PUT") == (200, origin)
    assert preflight(origin, "DELETE") == preflight("https://other.test", "PUT") == (403, None)
    reply = wire("PUT", bucket.path("a"), b"pear", unsigned={"Origin": origin})
    assert reply.headers["Access-Control-Allow-Origin"] == origin


@pytest.mark.parametrize("is_multipart", [False, True])
def test_a_customers_key(bucket, is_multipart):
    right, wrong = ({"SSECustomerAlgorithm": "AES256", "SSECustomerKey": letter * 32} for letter in "rw")
    edge = SMALLEST_PART + 3 if is_multipart else 65536
    data = noise(1, edge + 1000)
    if is_multipart:
        upload = bucket.begin("a", **right)
        etags = bucket.part(upload, 1, data[:edge], **right), bucket.part(upload, 2, data[edge:], **right)
        bucket.complete(upload, *etags, **right)
    else:
        bucket.put("a", data, **right)
    assert bucket.head_object(Key="a", **right)["ContentLength"] == len(data)
    assert sha256(bucket.get("a", **right)) == sha256(data)
    for start in [1, edge - 10, len(data) - 5]:
        assert bucket.get("a", Range=f"bytes={start}-{start + 19}", **right) == data[start : start + 20]
    with refused(400, "InvalidRequest"):
        bucket.get("a")
    # AWS answers 403, and Ceph's s3-tests require 400.
    with pytest.raises(ClientError) as caught:
        bucket.get("a", **wrong)
    assert caught.value.response["ResponseMetadata"]["HTTPStatusCode"] in (400, 403)


def test_part_copy(bucket):
    data, upload = noise(1, SMALLEST_PART + 100), bucket.begin("out")
    bucket.put("a", data)
    source = upload | {"CopySource": f"{bucket.name}/a"}
    first = bucket.upload_part_copy(**source, PartNumber=1)
    second = bucket.upload_part_copy(**source, PartNumber=2, CopySourceRange="bytes=10-19")
    bucket.complete(upload, first["CopyPartResult"]["ETag"], second["CopyPartResult"]["ETag"])
    bucket.delete_object(Key="a")
    assert sha256(bucket.get("out")) == sha256(data + data[10:20])


def test_batch_delete(bucket):
    for key in "abc":
        bucket.put(key)
    reply = bucket.delete_objects(Delete={"Objects": [{"Key": key} for key in ["a", "b", "missing"]]})
    assert sorted(item["Key"] for item in reply["Deleted"]) == ["a", "b", "missing"]
    with refused(400):
        bucket.delete_objects(Delete={"Objects": [{"Key": "c"}] * 1001})
    assert bucket.names() == ["c"]


def test_what_is_not_supported_says_so(bucket):
    with refused(501, "NotImplemented"):
        bucket.put("a", ServerSideEncryption="aws:kms")
    with refused(501, "NotImplemented"):
        bucket.put_bucket_website(WebsiteConfiguration={"IndexDocument": {"Suffix": "index.html"}})
    assert bucket.names() == []


def test_a_key_has_at_most_1024_bytes(bucket):
    bucket.put("é" * 512)
    with refused(400, "KeyTooLongError"):
        bucket.put("é" * 512 + "a")
    assert bucket.names() == ["é" * 512]


@pytest.mark.parametrize(
    "body",
    [
        b'<!DOCTYPE Delete [<!ENTITY k "a">]><Delete><Object><Key>&k;</Key></Object></Delete>',
        b"<!DOCTYPE Delete><Delete><Object><Key>a</Key></Object></Delete>",
        b"<Delete>" + b"<Object>" * 2000 + b"</Object>" * 2000 + b"</Delete>",
        b"<Delete><Object><Key>a</Key></Object>",
    ],
    ids=["entity", "doctype", "deep", "cut"],
)
def test_bad_xml_is_refused(wire, bucket, body):
    bucket.put("a")
    reply = wire("POST", f"/{bucket.name}?delete", body, {"Content-MD5": b64(hashlib.md5(body).digest())})
    assert outcome(reply) == (400, "MalformedXML")
    assert bucket.names() == ["a"]


def test_hostile_names_stay_text(wire, bucket):
    names = sorted(["</Key><Key>x", "&amp;", "]]><!--", "\"'", "a\r\nX-Added: 1", "%2F", " a ", "a//b"])
    for name in names:
        bucket.put(name)
    assert bucket.names() == names
    for query in ["", "?list-type=2", "?versions"]:
        listing = ElementTree.fromstring(wire("GET", f"/{bucket.name}{query}").body)
        assert [key.text for key in listing.findall(".//{*}Key")] == names


def test_an_interrupted_upload_leaves_nothing(wire, bucket):
    bucket.put("old")
    data = noise(1, 4 * MIB)
    for key in ["new", "old"]:
        with wire.connect() as connection:
            wire.begin_put(connection, bucket.path(key), data)
            connection.send(data[:-1])
            connection.sock.shutdown(socket.SHUT_WR)
            # The node has given up on the request once it closes its side.
            with connection.sock.makefile("rb") as answer:
                assert b"HTTP/1.1 200" not in answer.read()
    assert (bucket.names(), bucket.get("old")) == (["old"], b"pear")
    assert "Uploads" not in bucket.list_multipart_uploads()


def test_a_body_must_match_its_hash_and_length(wire, bucket):
    path = bucket.path("a")
    headers = wire.sign("PUT", path, sha256(b"pear"), {}).headers
    assert outcome(wire.send("PUT", path, b"plum", headers)) == (400, "XAmzContentSHA256Mismatch")
    md5 = {"Content-MD5": b64(hashlib.md5(b"pear").digest())}
    assert outcome(wire("PUT", path, b"plum", md5)) == (400, "BadDigest")
    body, headers = wire.chunked(path, [b"pe", b"ar"], is_signed=False)
    for broken, code in [
        (body.replace(b"2\r\nar\r\n", b""), "IncompleteBody"),
        (body.replace(b"2\r\nar", b"3\r\nars"), "IncompleteBody"),
        (body.partition(b"x-amz")[0] + b"\r\n", "MalformedTrailerError"),
    ]:
        assert outcome(wire.send("PUT", path, broken, headers)) == (400, code)
    assert bucket.names() == []


def test_a_version_2_signature_in_a_header(gateway, bucket):
    old = presigner(gateway, "s3")
    old.put_object(Bucket=bucket.name, Key="a b", Body=b"pear", Metadata={"kind": "ripe"})
    assert old.list_objects(Bucket=bucket.name)["Contents"][0]["Key"] == "a b"
    assert old.get_object_acl(Bucket=bucket.name, Key="a b")["Owner"]["ID"] == "default"


def test_an_unknown_request_changes_nothing(wire, bucket):
    bucket.put("a")
    for query, headers in [("?renameObject=", {}), ("?novel=", {}), ("", {"x-amz-write-offset-bytes": "4"})]:
        assert outcome(wire("PUT", bucket.path("a") + query, b"plum", headers)) == (501, "NotImplemented")
    assert outcome(wire("GET", bucket.path("a?cache=1"))) == (200, b"pear")


def test_conditions(bucket):
    etag = bucket.put("a", IfNoneMatch="*")["ETag"]
    for attempt in [
        lambda: bucket.put("a", b"plum", IfNoneMatch="*"),
        lambda: bucket.put("a", b"plum", IfMatch="other"),
        lambda: bucket.get("a", IfMatch="other"),
        lambda: bucket.delete_object(Key="a", IfMatch="other"),
        lambda: bucket.copy_object(Key="b", CopySource=f"{bucket.name}/a", CopySourceIfNoneMatch=etag),
    ]:
        with refused(412, "PreconditionFailed"):
            attempt()
    with refused(304):
        bucket.get("a", IfNoneMatch=etag)
    bucket.delete_object(Key="a", IfMatch=etag)
    assert bucket.names() == []


@pytest.mark.parametrize("kind", ["FULL_OBJECT", "COMPOSITE"])
def test_parts_and_their_checksums(bucket, kind):
    parts, crc32 = [noise(1, SMALLEST_PART), b"tail"], CHECKSUMS["crc32"]
    upload = bucket.begin("a", ChecksumAlgorithm="CRC32", ChecksumType=kind)
    etags = [bucket.part(upload, number, part) for number, part in enumerate(parts, 1)]
    assert bucket.list_parts(**upload, PartNumberMarker=1)["Parts"][0]["ChecksumCRC32"] == crc32(b"tail")
    assert bucket.list_multipart_uploads()["Uploads"][0]["UploadId"] == upload["UploadId"]
    digests = b"".join(base64.b64decode(crc32(part)) for part in parts)
    whole = crc32(digests) + "-2" if kind == "COMPOSITE" else crc32(b"".join(parts))
    with refused(400, "BadDigest"):
        bucket.complete(upload, *etags, ChecksumCRC32=crc32(b"plum"))
    for _ in range(2):
        assert bucket.complete(upload, *etags, ChecksumCRC32=whole)["ChecksumCRC32"] == whole
    assert bucket.get("a", PartNumber=2) == b"tail"
    with refused(416, "InvalidPartNumber"):
        bucket.get("a", PartNumber=3)
    found = bucket.get_object_attributes(Key="a", ObjectAttributes=["Checksum", "ObjectParts"])
    assert (found["Checksum"]["ChecksumType"], found["ObjectParts"]["TotalPartsCount"]) == (kind, 2)


def test_a_narrowed_key_stays_within_its_bucket(gateway, bucket):
    beyond, s3 = Bucket(gateway), gateway.node.s3(gateway.make_key("--bucket", bucket.name))
    beyond.put("secret")
    here = {"Bucket": bucket.name, "Key": "a"}
    s3.put_object(**here, Body=b"pear", ACL="private")
    for attempt in [
        lambda: s3.copy_object(**here, CopySource=f"{beyond.name}/secret"),
        lambda: s3.put_object(**here, ACL="public-read"),
        lambda: s3.put_object_acl(**here, ACL="public-read"),
        lambda: s3.put_bucket_policy(Bucket=bucket.name, Policy=public_policy(bucket)),
        lambda: s3.delete_bucket_lifecycle(Bucket=bucket.name),
    ]:
        with refused(403, "AccessDenied"):
            attempt()
    assert [item["Name"] for item in s3.list_buckets()["Buckets"]] == [bucket.name]


def test_another_tenant_under_a_policy(gateway, bucket):
    other = gateway.node.s3(gateway.make_key("--tenant", "other"))
    grant = {
        "Effect": "Allow",
        "Principal": {"AWS": "arn:aws:iam::other:root"},
        "Action": "s3:PutObject",
        "Resource": f"arn:aws:s3:::{bucket.name}/*",
        "Condition": {"StringEquals": {"s3:RequestObjectTag/kind": "ripe"}},
    }
    with refused(400, "MalformedPolicy"):
        bucket.put_bucket_policy(Policy=json.dumps({"Statement": grant | {"Conditions": {}}}))
    bucket.put_bucket_policy(Policy=json.dumps({"Statement": grant}))
    assert not bucket.get_bucket_policy_status()["PolicyStatus"]["IsPublic"]
    with refused(403, "AccessDenied"):
        other.put_object(Bucket=bucket.name, Key="a", Tagging="kind=green")
    other.put_object(Bucket=bucket.name, Key="a", Body=b"pear", Tagging="kind=ripe")
    with refused(403, "AccessDenied"):
        bucket.get("a")
    bucket.put_bucket_ownership_controls(
        OwnershipControls={"Rules": [{"ObjectOwnership": "BucketOwnerEnforced"}]}
    )
    assert bucket.get("a") == b"pear"
    for key in ["a", "missing"]:
        with refused(403, "AccessDenied"):
            other.get_object(Bucket=bucket.name, Key=key)


def test_a_snapshot_is_a_read_only_bucket(gateway, wire, bucket):
    bucket.put("a")
    gateway.node.run("snapshot", "create", f"{bucket.name}@s")
    bucket.put("a", b"plum")
    path = f"/{bucket.name}@s/a"
    assert outcome(wire("GET", path)) == (200, b"pear")
    assert outcome(wire("PUT", path, b"fig")) == outcome(wire("DELETE", path)) == (403, "AccessDenied")
    assert wire("PUT", bucket.path("a"), headers={"x-amz-copy-source": path}).status == 200
    assert bucket.get("a") == b"pear"


def test_a_snapshot_gives_strangers_nothing_that_has_been_withdrawn(gateway, wire, bucket):
    assert wire("PUT", bucket.path("a"), b"pear", headers={"x-amz-acl": "public-read"}).status == 200
    assert outcome(wire.send("GET", bucket.path("a"))) == (200, b"pear")
    gateway.node.run("snapshot", "create", f"{bucket.name}@s")
    assert outcome(wire.send("GET", f"/{bucket.name}@s/a")) == (403, "AccessDenied")


def test_a_content_type_has_a_limit(wire, bucket):
    assert wire("PUT", bucket.path("a"), b"", headers={"Content-Type": "a" * 1024}).status == 200
    assert outcome(wire("PUT", bucket.path("a"), b"", headers={"Content-Type": "a" * 1025})) == (
        400,
        "InvalidRequest",
    )


def test_an_object_made_of_segments_cannot_be_locked(gateway):
    s3, where = gateway.s3, {"Bucket": "locked-segments", "Key": "all"}
    s3.create_bucket(Bucket=where["Bucket"], ObjectLockEnabledForBucket=True)
    gateway.swift("PUT", "locked-segments/all", b"", X_Object_Manifest="locked-segments/part")
    with pytest.raises(ClientError, match="InvalidRequest"):
        s3.put_object_legal_hold(**where, LegalHold={"Status": "ON"})
