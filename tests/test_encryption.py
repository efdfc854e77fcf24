"""Encryption at rest, and the operator's secret."""

import mmap
import os
import shutil

import nbd
import pytest
from data import check, fill, write_all
from harness import MIB, once_detached, wait_for
from nfs import Nfs3
from test_keys import refusal
from test_recover import recover, start_recovered

SECRET, OTHER = "0123456789abcdef" * 2 + "\n", "fedcba9876543210" * 2 + "\n"


def on_drives(node, words):
    """Those of the words that some drive holds. Holes are skipped."""
    found = set()
    for path in node.drives:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as drive:
            end = 0
            while True:
                try:
                    start = os.lseek(file.fileno(), end, os.SEEK_DATA)
                except OSError:
                    break
                end = os.lseek(file.fileno(), start, os.SEEK_HOLE)
                found |= {word for word in words if drive.find(word.encode(), start, end) >= 0}
    return found


def leave_words(node, tenant, *flags):
    """Stores a word in every place that a user can, and returns the words."""
    places = "volume block snapshot share file text link bucket object body label key email"
    word = {place: f"{tenant}-{place}" for place in places.split()}
    node.run("tenant", "create", tenant, "--email", f"{word['email']}@example.test", *flags)
    node.run("volume", "create", word["volume"], "1G", "--tenant", tenant)
    handle = node.connect(word["volume"])
    write_all(handle, (word["block"].encode() * MIB)[: 6 * MIB])
    handle.pwrite(word["block"].encode().ljust(512), 100 * MIB)
    handle.shutdown()
    node.run("snapshot", "create", f"{word['volume']}@{word['snapshot']}")
    node.run("share", "create", word["share"], "--tenant", tenant, "--mode", "777")
    with Nfs3(node.nfs_port) as nfs:
        top = nfs.mount(f"/{word['share']}")
        nfs.write(nfs.create(top, word["file"], mode=0o666), 0, word["text"].encode())
        nfs.symlink(top, "link", word["link"])
    s3 = node.s3(node.json("key", "create", word["key"], "--tenant", tenant))
    s3.create_bucket(Bucket=word["bucket"])
    for count in [1, 400_000]:
        body, name = word["body"] * count, f"{word['object']}{count}"
        s3.put_object(Bucket=word["bucket"], Key=name, Body=body, Metadata={"label": word["label"]})
    return set(word.values())


def test_no_text_or_name_of_an_encrypted_tenant_is_on_a_drive(make_node):
    node = make_node(drives=2)
    hidden, plain = leave_words(node, "hidden", "--encrypt"), leave_words(node, "plain")
    assert not on_drives(node, {"hidden"})
    node.restart().stop()
    assert on_drives(node, plain | hidden | {"hidden"}) == plain

    # The drives and the secret are all that it takes.
    secret = shutil.copy(node.dir / "secret.key", node.root / "backup.key")
    shutil.rmtree(node.dir)
    recover(node)
    start_recovered(node)
    assert "secret.key" in wait_for(lambda: node.problems().get("secret_missing"), "the complaint")
    node.restart("--secret-file", secret)
    wait_for(lambda: node.run("tenant", "show", "hidden", check=False).returncode == 0, "the tenant")
    node.wait_protected()
    assert node.json("tenant", "show", "hidden")["keys"] == ["hidden-key"]
    assert node.connect("hidden-volume@hidden-snapshot").pread(12, 0) == b"hidden-block"


def test_a_wrong_or_missing_secret_is_refused_and_harms_nothing(make_node, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text(SECRET)
    node = make_node(drives=1, flags=["--secret-file", secret])
    node.run("tenant", "set", "default", "--encrypt")
    contents = fill(node, "v", 4 * MIB)
    node.run("tenant", "create", "plain")
    node.run("volume", "create", "open", "1G", "--tenant", "plain")
    for spoil, why in [(lambda: secret.write_text(OTHER), "holds another secret"), (secret.unlink, "secret")]:
        node.kill()
        spoil()
        node.start()
        complaint = wait_for(lambda: node.problems().get("secret_missing"), "the complaint")
        assert str(secret) in complaint and why in complaint
        with pytest.raises(nbd.Error):
            node.connect("v")
        assert "secret" in node.refuses("volume", "create", "new", "1G")
        assert "secret" in node.refuses("secret", "rotate")
        node.connect("open").pwrite(b"x" * 512, 0)
    secret.write_text(SECRET)
    node.wait_protected()
    check(node, "v", contents)


def test_a_command_can_give_the_secret_and_rotation_rewrites_nothing(make_node, tmp_path):
    secret = tmp_path / "kms answer"
    secret.write_text(SECRET)
    node = make_node(drives=1, flags=["--secret-command", f"cat '{secret}'"])
    node.run("tenant", "set", "default", "--encrypt")
    contents, [old] = fill(node, "v", 4 * MIB), node.json("secret", "show")["needed"]
    assert "in use already" in node.refuses("secret", "rotate")
    secret.write_text(OTHER + SECRET)
    [new] = node.json("secret", "rotate")["needed"]
    assert new != old
    secret.write_text(OTHER)
    version = node.json("tenant", "show", "default")["key_version"]
    tenant = node.json("tenant", "rotate-key", "default")
    assert (tenant["key_version"], tenant["converting_bytes"]) == (version + 1, 0)
    more = fill(node, "w", 4 * MIB)
    node.kill()
    check(node.start(), "v", contents)
    check(node, "w", more)
    assert not (node.dir / "secret.key").exists()


def test_deleting_a_tenant_destroys_its_key(make_node):
    node = make_node(drives=1)
    said = node.run("tenant", "create", "acme", "--encrypt")
    secret = node.dir / "secret.key"
    assert str(secret) in said.stdout + said.stderr and secret.stat().st_mode & 0o077 == 0
    first = secret.read_text().split()[-1]
    node.run("volume", "create", "v", "1G", "--tenant", "acme")
    once_detached(node, "volume", "delete", "v")
    node.run("tenant", "delete", "acme")
    assert node.json("secret", "show")["needed"] == []
    node.run("secret", "rotate", "--destroy-old")
    assert first not in secret.read_text()
    node.restart().wait_protected()


def test_s3_is_told_the_truth_about_encryption(make_node):
    node = make_node(drives=1)
    s3 = node.s3(node.json("key", "create", "k"))
    s3.create_bucket(Bucket="box")
    where = {"Bucket": "box", "Key": "k"}
    assert refusal(s3.put_object, **where, ServerSideEncryption="AES256") == "InvalidRequest"
    assert "ServerSideEncryption" not in s3.put_object(**where)
    assert "NotFound" in refusal(s3.get_bucket_encryption, Bucket="box")
    node.run("tenant", "set", "default", "--encrypt")
    assert (
        s3.put_object(**where, Body=b"x", ServerSideEncryption="AES256")["ServerSideEncryption"] == "AES256"
    )
    assert s3.head_object(**where)["ServerSideEncryption"] == "AES256"
    assert refusal(s3.put_object, **where, ServerSideEncryption="aws:kms") == "NotImplemented"
    configuration = s3.get_bucket_encryption(Bucket="box")["ServerSideEncryptionConfiguration"]
    assert configuration["Rules"][0]["ApplyServerSideEncryptionByDefault"] == {"SSEAlgorithm": "AES256"}
    s3.put_bucket_encryption(Bucket="box", ServerSideEncryptionConfiguration=configuration)


def test_a_cluster_shares_its_secret_and_outlives_the_node_that_made_it(make_cluster):
    cluster = make_cluster(2)
    first, second = cluster.nodes
    first.run("tenant", "set", "default", "--encrypt", "--compress", "lz4", "--dedupe")
    late = cluster.add()
    cluster.wait_healthy()
    contents = fill(late, "v", 4 * MIB)
    second.run("token", "create", "ops", "--role", "read-only")
    first.run("volume", "move", "v", "--node", first.name)
    needed = first.json("secret", "show")["needed"]
    assert [node.json("secret", "show")["present"] for node in cluster.nodes] == [needed] * 3
    assert {entry["node"] for entry in late.json("audit")["entries"]} == {"n1", "n2", "n3"}
    first.kill()
    wait_for(lambda: late.run("volume", "show", "v", check=False).returncode == 0, "an answer")
    wait_for(lambda: late.owner("v") not in (first.name, None), "a new owner")
    check(late, "v", contents)
    assert late.json("audit", check=False)["missing_nodes"] == [first.name]
