"""Erasure-coded pools on real drive files."""

import itertools
from contextlib import contextmanager

import nbd
import pytest
from client import Client
from data import assert_same, check, fill, scribble
from harness import MIB, wait_for
from pools import check_all, conform, tier, use_every_feature, wait_converted


@contextmanager
def started_without(node, drives):
    node.kill()
    for path in drives:
        path.rename(path.with_suffix(".away"))
    yield node.start()
    node.kill()
    for path in drives:
        path.with_suffix(".away").rename(path)


def assert_errors_and_no_wrong_bytes(node, export, expected):
    try:
        handle = node.connect(export)
    except nbd.Error:
        return
    errors = 0
    for offset in range(0, len(expected), MIB):
        try:
            assert_same(handle.pread(MIB, offset), expected[offset : offset + MIB], export)
        except nbd.Error:
            errors += 1
            break
    assert errors


@pytest.mark.parametrize("words", [["copies:2"], ["ec:4+2"], ["ec:2+1", "hybrid"]], ids=" ".join)
def test_pools_on_drives_conform(tmp_path, words):
    conform(tmp_path / "conform", *words)


def test_a_coded_pool_saves_space_and_survives_its_parity(make_node):
    node = make_node(drives=6)
    assert "survives 2 drive failures" in node.run("pool", "create", "p", "--protect", "ec:4+2").stdout
    expected = use_every_feature(node, "p")
    wait_converted(node, "p")
    capacity = tier(node, "p", "capacity")
    assert capacity["protect"] == "ec:4+2"
    assert 1.5 <= capacity["raw_used_bytes"] / capacity["stored_bytes"] < 2.5
    assert "ec:4+2" in node.run("pool", "show", "p").stdout

    with started_without(node, node.drives[1:3]):
        check_all(node, expected)
        assert node.pool("p")["failures_survived"] == 0
    node.start().wait_protected()

    node.stop()
    scribble(node.drives[0], start=4 * MIB)
    check_all(node.start(), expected)
    node.run("scrub", "--wait")
    node.wait_protected()
    with started_without(node, node.drives[4:]):
        check_all(node, expected)


@pytest.mark.soak
@pytest.mark.parametrize(("data", "parity"), [(2, 1), (4, 2), (8, 3)])
def test_every_choice_of_lost_drives(make_node, data, parity):
    node = make_node(drives=data + parity)
    node.run("pool", "create", "p", "--protect", f"ec:{data}+{parity}")
    contents = fill(node, "v", pool="p")
    wait_converted(node, "p")
    for lost in itertools.combinations(node.drives, parity):
        with started_without(node, lost):
            check(node, "v", contents)
        node.start().wait_protected()
    with started_without(node, node.drives[: parity + 1]):
        assert_errors_and_no_wrong_bytes(node, "v", contents)
    check(node.start(), "v", contents)


def test_protection_changes_while_a_client_writes(make_node):
    node = make_node(drives=4)
    contents = fill(node, "still")
    with Client(node, "busy") as client:
        assert "need 6 drives" in node.refuses("pool", "set", "default", "--protect", "ec:4+2")
        for protect, least, most in [("ec:3+1", 1.3, 1.9), ("copies:2", 2, 4)]:
            assert node.json("pool", "set", "default", "--protect", protect)["protect"] == protect
            client.advance()

            def has_the_form(least=least, most=most):
                capacity = tier(node, "default", "capacity")
                stored_bytes = capacity["stored_bytes"]
                return (
                    stored_bytes >= len(contents)
                    and least <= capacity["raw_used_bytes"] / stored_bytes < most
                )

            wait_for(has_the_form, protect)
            check(node, "still", contents)
