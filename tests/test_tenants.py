"""What keeps tenants apart: credentials, roles, the audit log, quotas and rate limits."""

import errno
import itertools
import os
import time

import nbd
import nfs4 as v4
import pytest
from botocore.exceptions import ClientError
from data import noise
from gateway import Swift
from harness import GIB, KIB, MIB, varve, wait_for
from mounts import Mount, needs_fuse
from nfs import Nfs3, NfsError
from test_api import Api, documented_routes
from test_keys import refusal

numbers = itertools.count()


@pytest.fixture
def node(gateway):
    return gateway.node


def new_tenant(node, *flags):
    """It has a volume, a share and a bucket, named after it."""
    name = f"tenant{next(numbers)}"
    node.run("tenant", "create", name, *flags)
    node.run("volume", "create", f"{name}-v", "1G", "--tenant", name)
    node.run("share", "create", f"{name}-s", "--tenant", name, "--mode", "777")
    node.run("bucket", "create", f"{name}-b", "--tenant", name)
    return name


def as_role(node, role, *flags):
    api, name = Api(node), f"token{next(numbers)}"
    api.token = node.json("token", "create", name, "--role", role, *flags)["token"]
    return api, name


def test_a_tenants_token_reaches_nothing_else(node):
    ours, theirs = new_tenant(node), new_tenant(node)
    node.run("snapshot", "create", f"{theirs}-v@99")
    api, _ = as_role(node, "tenant-admin", "--tenant", ours)
    listings = ["/volumes", "/shares", "/buckets", "/keys", "/snapshots", "/audit", "/tenants", "/top"]
    subjects = {"volumes": "-v", "datasets": "-v", "shares": "-s", "buckets": "-b"}
    for method, route in documented_routes():
        if route not in [*listings, "/whoami", "/openapi.json"]:
            route = route.replace("99", theirs + subjects.get(route.split("/")[1], ""), 1)
            assert api.error(method, route, {}) in [(403, "forbidden"), (404, "not_found")], (method, route)
    assert api("GET", "/whoami")[1]["tenant"] == ours
    for route in listings:
        status, answer = api("GET", route)
        if route == "/audit":  # Its own attempts name the other tenant.
            answer["entries"] = [entry for entry in answer["entries"] if entry["tenant"] != ours]
        assert status == 200 and theirs not in str(answer), route
        assert api.error("GET", f"{route}?tenant={theirs}") == (403, "forbidden")
    new = {"name": f"{ours}-new", "size_bytes": GIB}
    assert api.error("POST", "/volumes", new | {"tenant": theirs}) == (403, "forbidden")
    assert api("POST", "/volumes", new)[1]["tenant"] == ours
    assert api.error("POST", f"/shares/{ours}-s/joins", {"path": "in", "share": f"{theirs}-s"})[0] == 404
    assert api.error("PATCH", f"/tenants/{ours}", {"quota_bytes": 0}) == (403, "forbidden")


def test_roles_hold_from_any_machine_and_changes_are_recorded(node):
    tenant = new_tenant(node)
    (reader, _), (admin, name) = as_role(node, "read-only"), as_role(node, "cluster-admin")
    assert reader("GET", "/status")[0] == 200
    for method, route in documented_routes():
        assert method == "GET" or reader.error(method, route, {}) == (403, "forbidden")
    remote = os.environ | {"VARVE_API": "http://{}:{}".format(*admin.address), "VARVE_TOKEN": admin.token}
    varve("volume", "grow", f"{tenant}-v", "2G", env=remote)
    varve("share", "user", "add", f"{tenant}-s", "ann", "--password-stdin", input="hunter2\n", env=remote)
    node.run("token", "revoke", name)
    assert admin.error("GET", "/status") == (401, "unauthorized")

    entries = node.json("audit", "--tenant", tenant)["entries"]
    grown = next(entry for entry in entries if entry["token"] == name)
    assert (grown["status"], grown["peer"]) == (200, "127.0.0.1")
    assert f"{tenant}-v" in grown["path"] and str(2 * GIB) in grown["request"]
    assert 403 in [entry["status"] for entry in node.json("audit")["entries"]]
    assert name in node.run("audit").stdout
    log = (node.dir / "audit.log").read_text()
    assert "hunter2" not in log and admin.token not in log


def test_nbd_and_nfs_go_by_the_allow_list(node):
    ours, theirs = new_tenant(node), new_tenant(node)
    with Nfs3(node.nfs_port) as nfs, v4.Nfs4(node.nfs_port) as nfs4:
        handle, handle4 = nfs.mount(f"/{theirs}-s"), nfs4.begin().find(f"{theirs}-s")
        for kind, name in [("volume", f"{theirs}-v"), ("share", f"{theirs}-s")]:
            node.run(kind, "allow", name, "127.0.0.2")
        assert nfs.mount(f"/{ours}-s") and node.connect(f"{ours}-v")
        with pytest.raises(nbd.Error):
            node.connect(f"{theirs}-v")
        for attempt in [
            lambda: nfs.mount(f"/{theirs}-s"),
            lambda: nfs.names(handle),
            lambda: nfs4.find(f"{theirs}-s"),
            lambda: nfs4.list(handle4),
        ]:
            with pytest.raises(NfsError):
                attempt()
    with Nfs3(node.nfs_port, source="127.0.0.2") as nfs:
        assert nfs.getattr(handle)


def test_keys_for_objects_and_mounts_reach_only_their_tenant(gateway, node, tmp_path):
    ours, theirs = new_tenant(node), new_tenant(node)
    key = gateway.make_key("--tenant", ours)
    assert refusal(node.s3(key).list_objects_v2, Bucket=f"{theirs}-b") == "AccessDenied"
    gateway.log_in(key).at(theirs)("GET", f"{theirs}-b", expect=403)
    assert gateway.log_in(key)("GET", f"{ours}-b").status < 300
    token = node.json("share", "key", "create", f"{ours}-s", "k")["token"]
    done = varve("mount", f"{theirs}-s", tmp_path, env=os.environ | {"VARVE_SHARE_KEY": token}, check=False)
    assert done.returncode == 1 and f"{ours}-s" in done.stderr


def overflow(write):
    """Writes 256 KiB at a time. Returns how much went in, and the error."""
    for at in range(0, 64 * MIB, 256 * KIB):
        try:
            write(at, noise(at, 256 * KIB))
        except (nbd.Error, NfsError, ClientError, OSError) as error:
            return at, error
    raise AssertionError("the quota does not hold")


@needs_fuse
def test_each_protocol_reports_a_full_quota_in_its_own_words(gateway, node, tmp_path):
    tenant = new_tenant(node, "--quota", "16M")
    handle, key = node.connect(f"{tenant}-v"), gateway.make_key("--tenant", tenant)
    written, error = overflow(lambda at, data: handle.pwrite(data, at))
    assert error.errno == "ENOSPC" and 15 * MIB <= written <= 17 * MIB
    wait_for(lambda: tenant in node.problems().get("tenant_near_quota", ""), "the notice")

    s3, swift = node.s3(key), Swift(node, tenant, gateway.log_in(key).token)
    _, error = overflow(lambda at, data: s3.put_object(Bucket=f"{tenant}-b", Key=str(at), Body=data))
    assert error.response["Error"]["Code"] == "QuotaExceeded"
    swift("PUT", f"{tenant}-b/o", noise("swift", 512 * KIB), expect=413)
    with Nfs3(node.nfs_port) as nfs, v4.Nfs4(node.nfs_port) as nfs4:
        top, top4 = nfs.mount(f"/{tenant}-s"), nfs4.begin().find(f"{tenant}-s")
        _, error = overflow(lambda at, data: nfs.write(nfs.create(top, f"three{at}", mode=0o666), 0, data))
        assert str(error) == "DQUOT"
        new = v4.guarded(mode=0o666)
        _, error = overflow(
            lambda at, data: nfs4.on(
                nfs4.open(top4, f"four{at}", new).handle, v4.write(v4.ANONYMOUS, 0, data)
            )
        )
        assert str(error) == "DQUOT"
    with Mount(node, f"{tenant}-s", tmp_path / "mount") as mount:
        assert overflow(lambda at, data: (mount / f"fuse{at}").write_bytes(data))[1].errno == errno.EDQUOT

    assert handle.pread(256 * KIB, 0) == noise(0, 256 * KIB)
    handle.trim(8 * MIB, 0)
    wait_for(lambda: node.json("tenant", "show", tenant)["used_bytes"] < 10 * MIB, "the trim to count")
    s3.put_object(Bucket=f"{tenant}-b", Key="fits", Body=noise("fits", MIB))
    node.run("tenant", "set", tenant, "--quota", "off")
    handle.pwrite(noise("free", 20 * MIB), 0)


def test_a_reservation_is_kept_from_others_and_empty_promises_are_named(make_node):
    node = make_node(drives=1, drive_size="512M")
    assert "reserv" in node.refuses("tenant", "create", "acme", "--reserve", "1G")
    node.run("tenant", "create", "acme", "--reserve", "100M")
    node.run("volume", "create", "kept", "100M", "--tenant", "acme")
    node.create_volume("greedy", "10G")
    greedy, kept, chunk = node.connect("greedy"), node.connect("kept"), noise("chunk", 4 * MIB)
    with pytest.raises(nbd.Error) as caught:
        for at in range(0, 512 * MIB, 4 * MIB):
            greedy.pwrite(chunk, at)
    assert caught.value.errno == "ENOSPC"
    assert "can grow by" in wait_for(lambda: node.problems().get("pool_overcommitted"), "the warning")
    for at in range(0, 92 * MIB, 4 * MIB):
        kept.pwrite(chunk, at)


def test_a_limit_is_never_exceeded_and_can_be_lifted(node):
    """A slow machine only makes this easier. That limits are reached is for the benchmark to show."""
    tenant = new_tenant(node, "--iops", "50")
    handle = node.connect(f"{tenant}-v")

    def seconds_for(count, length):
        began = time.monotonic()
        for _ in range(count):
            handle.pread(length, 0)
        return time.monotonic() - began

    assert seconds_for(100, 4 * KIB) > 1.5
    assert not node.json("tenant", "set", tenant, "--iops", "off")["rate"].get("iops")
    assert node.json("limit", f"{tenant}-v", "--bandwidth", "1M")["rate"]["bytes_per_second"] == MIB
    wait_for(lambda: seconds_for(32, 64 * KIB) > 1.5, "the open connection to learn of its limit")


def test_bad_settings_are_refused_and_change_nothing(node):
    tenant = new_tenant(node)
    before = node.json("tenant", "show", tenant)
    for flags in [
        "--quota 1",
        "--compress gzip",
        "--iops -1",
        "--bandwidth 1",
        "--burst 1d",
        "--quota 2M --reserve 3M",
    ]:
        node.refuses("tenant", "set", tenant, "--dedupe", *flags.split())
    assert node.json("tenant", "show", tenant) | {"used_bytes": 0} == before | {"used_bytes": 0}
    assert "--tenant" in node.refuses("token", "create", "t", "--role", "tenant-admin")
