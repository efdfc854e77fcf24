"""`varve send` and `varve receive`."""

import random
import re
import subprocess

import nbd
import pytest
from data import check, fill, noise, write_all
from datasets import KINDS, Volume
from harness import KIB, MIB, VARVE, once_detached, wait_for


def send(node, path, snapshot, *flags):
    path.unlink(missing_ok=True)
    assert node.json("send", snapshot, "--output", path, *flags)["sent_bytes"] == path.stat().st_size
    return path


def frames(data):
    """Where each frame starts."""
    at = 0
    while at < len(data):
        yield at
        at += int.from_bytes(data[at + 8 : at + 12], "little")


@pytest.mark.parametrize("kind", KINDS)
def test_streams_make_the_same_dataset_in_another_cluster(make_node, tmp_path, kind):
    near, far, stream = make_node(drives=1), make_node(drives=1), tmp_path / "stream"
    original = kind(near, "original").create()
    copy, states = original.at(far, "copy"), {}
    for name in ["one", "two", "three"]:
        original.change(name)
        states[name] = original.snapshot(name)
    # What comes next is no descendant of what it is sent against.
    once_detached(near, "snapshot", "rollback", "original@one")
    original.change("four")
    states["four"] = original.snapshot("four")

    with subprocess.Popen(
        [VARVE, "--dir", near.dir, "send", "original@one"], stdout=subprocess.PIPE
    ) as sender:
        assert far.json("receive", "copy", stdin=sender.stdout)["kind"] == kind.kind
    assert sender.returncode == 0
    assert copy.contents() == states["one"]
    for base, name in [("one", "three"), ("three", "four")]:
        once_detached(
            far, "receive", "copy", "--input", send(near, stream, f"original@{name}", "--from", base)
        )
        assert copy.contents() == states[name]
    assert copy.snapshots() == ["one", "three", "four"]
    assert "has that snapshot already" in far.refuses("receive", "copy", "--input", stream)
    assert "full one first" in far.refuses("receive", "other", "--input", stream)

    # The copy takes writes, and its changes can go back.
    copy.change("five")
    states["five"] = copy.snapshot("five")
    far.kill()
    far.start()
    once_detached(near, "receive", "original", "--input", send(far, stream, "copy@five", "--from", "four"))
    assert original.contents() == states["five"]
    assert copy.contents_at("three") == states["three"]

    near.run("clone", "original@two", "clone")
    original.at(near, "clone").change("six")
    cloned = original.at(near, "clone").snapshot("six")
    far.run("receive", "flat", "--input", send(near, stream, "clone@six"))
    assert original.at(far, "flat").contents() == cloned


def test_a_stream_that_is_damaged_or_cut_short_changes_nothing(node, tmp_path):
    original, stream, bad = Volume(node, "original").create(), tmp_path / "stream", tmp_path / "bad"
    original.change(1)
    first = original.snapshot("one")
    original.change(2)
    second = original.snapshot("two")
    full = send(node, stream, "original@one").read_bytes()
    node.run("receive", "copy", "--input", stream)
    copy, increment = (
        original.at(node, "copy"),
        send(node, stream, "original@two", "--from", "one").read_bytes(),
    )

    def spoilt(data, other):
        starts, foreign = list(frames(data)), list(frames(other))
        yield data[:-1]
        yield data[: starts[-1]]
        yield data[: starts[2]] + bytes([data[starts[2]] ^ 1]) + data[starts[2] + 1 :]
        yield data[: starts[3] - 99] + bytes([data[starts[3] - 99] ^ 1]) + data[starts[3] - 98 :]
        yield data[: starts[2]] + data[starts[3] :]
        yield data[: starts[2]] + other[foreign[2] :]
        yield data + b"and more"

    for name, data, other in [("new", full, increment), ("copy", increment, full)]:
        for wrong in spoilt(data, other):
            bad.write_bytes(wrong)
            assert "Nothing has been changed" in node.refuses("receive", name, "--input", bad, "--force")
    for wrong, why in [
        (b"", "empty"),
        (noise(1, 999), "no stream"),
        (full[:7] + b"\x09" + full[8:], "format 9"),
    ]:
        bad.write_bytes(wrong)
        assert why in node.refuses("receive", "new", "--input", bad)
    assert [found["name"] for found in node.json("volume", "list")["volumes"]] == ["copy", "original"]
    assert (copy.contents(), copy.snapshots()) == (first, ["one"])

    copy.change(3)
    changed = copy.contents()
    wait_for(
        lambda: "has been changed" in node.refuses("receive", "copy", "--input", stream), "the client to go"
    )
    bad.write_bytes(increment[:-1])
    node.refuses("receive", "copy", "--input", bad, "--force")
    assert (copy.contents(), copy.snapshots()) == (changed, ["one"])
    node.run("receive", "copy", "--input", stream, "--force")
    assert copy.contents() == second
    assert (
        copy.contents_at(next(name for name in copy.snapshots() if name.startswith("diverged-"))) == changed
    )
    assert "exists" in node.refuses(
        "receive", "copy", "--input", send(node, tmp_path / "whole", "original@one")
    )
    node.run("share", "create", "files")
    assert "not of one" in node.refuses("receive", "files", "--input", stream)


def test_a_stream_resumes_after_a_crash_and_readers_see_the_old_state_meanwhile(node, tmp_path):
    old, stream = fill(node, "original", 8 * MIB), tmp_path / "stream"
    node.run("snapshot", "create", "original@one")
    node.run("receive", "copy", "--input", send(node, stream, "original@one"))
    handle, new = node.connect("original"), noise("new", 8 * MIB)
    write_all(handle, new)
    node.run("snapshot", "create", "original@two")
    whole = send(node, stream, "original@two", "--from", "one").read_bytes()
    stream.write_bytes(whole[: 5 * MIB])
    advice = node.refuses("receive", "copy", "--input", stream, "--resumable")
    node.kill()
    node.start()

    check(node, "copy", old)
    with pytest.raises(nbd.Error):
        node.connect("copy").pwrite(b"x", 0)
    assert "--abort" in node.refuses("snapshot", "create", "copy@half")
    assert "cannot be deleted" in node.refuses("snapshot", "delete", "copy@one")
    assert "copy" in node.problems()["receiving"]
    too_late = send(node, stream, "original@two", "--from", "one", "--resume", "0.2000")
    assert "lacks a part" in node.refuses("receive", "copy", "--input", too_late)
    position = re.search(r"--resume (\S+)`", advice)[1]
    assert send(node, stream, "original@two", "--from", "one", "--resume", position).stat().st_size < 5 * MIB
    node.run("receive", "copy", "--input", stream)
    check(node, "copy", new)
    assert "receiving" not in node.problems()


def test_an_increment_is_as_large_as_the_change_whatever_the_size(node, tmp_path):
    sizes = []
    for name, length in [("small", 4 * MIB), ("large", 40 * MIB)]:
        fill(node, name, length)
        node.run("snapshot", "create", f"{name}@one")
        handle = node.connect(name)
        for offset in random.Random(1).sample(range(0, length, 8 * KIB), 100):
            handle.pwrite(noise(offset, 4 * KIB), offset)
        node.run("snapshot", "create", f"{name}@two")
        sizes.append(send(node, tmp_path / "stream", f"{name}@two", "--from", "one").stat().st_size)
    assert all(400 * KIB < size < 408 * KIB for size in sizes), sizes


def test_only_an_administrator_of_the_cluster_may_send(node, tmp_path):
    fill(node, "secret", MIB)
    node.run("snapshot", "create", "secret@one")
    reader = node.json("token", "create", "reader", "--role", "read-only")["token"]
    refusal = node.refuses("send", "secret@one", "--output", tmp_path / "stream", env={"VARVE_TOKEN": reader})
    assert "read-only" in refusal
    assert not (tmp_path / "stream").exists()
    send(node, tmp_path / "stream", "secret@one")
    sent = [entry for entry in node.json("audit")["entries"] if "/streams/secret/frames" in entry["path"]]
    assert sorted(entry["status"] for entry in sent) == [200, 200, 403]


def test_commands_reach_a_node_over_https_if_they_trust_it(make_node):
    node, other = make_node(drives=1), make_node(drives=1)
    token = node.json("token", "create", "afar", "--role", "cluster-admin")["token"]
    remote = {"VARVE_API": f"https://127.0.0.1:{node.admin_port}", "VARVE_TOKEN": token}
    other.run("volume", "create", "remote", "1M", env=remote | {"VARVE_CA": node.dir / "admin.pem"})
    assert node.json("volume", "show", "remote")["size_bytes"] == MIB
    for untrusting in [
        remote,
        remote | {"VARVE_CA": other.dir / "admin.pem"},
        remote | {"VARVE_CA": node.dir},
    ]:
        assert "VARVE_CA" in other.refuses("status", env=untrusting)


def test_a_command_that_fails_leaves_alone_a_stream_that_another_has_taken_over(node, tmp_path):
    contents, stream = fill(node, "original", 4 * MIB), tmp_path / "stream"
    node.run("snapshot", "create", "original@one")
    whole = send(node, stream, "original@one").read_bytes()
    command = [VARVE, "--dir", node.dir, "receive", "copy"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as stuck:
        stuck.stdin.write(whole[: list(frames(whole))[1]])
        stuck.stdin.flush()
        wait_for(lambda: "receiving" in node.problems(), "the stream to begin")
        stream.write_bytes(whole[: 3 * MIB])
        node.refuses("receive", "copy", "--input", stream, "--resumable")
        assert b"another command" in stuck.communicate()[1]
    node.run("receive", "copy", "--input", send(node, stream, "original@one", "--resume", "0.512"))
    check(node, "copy", contents)
