"""The dashboard of real nodes, in a real browser. Any error in the console fails a test."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from browser import DESKTOP, PHONE, Browser
from cluster import Cluster, stopped
from conftest import discard
from data import check, fill
from harness import GIB, MIB, wait_for
from load import Load
from network import Loopback
from selenium.webdriver import Keys

TENANT_PAGES = ["overview", "volumes", "shares", "buckets", "snapshots", "keys", "audit"]
CLUSTER_PAGES = ["events", "forecasts", "doctor", "hardware", "pools", "settings", "tenants", "tokens"]


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    chromium = Browser(tmp_path_factory.mktemp("profile"))
    yield chromium
    chromium.driver.quit()


@pytest.fixture
def browser(make_node, chromium):
    """It names `make_node` so that it leaves the page before the nodes end."""
    chromium.complaints()
    chromium.excused = []
    yield chromium
    chromium.script("if (location.host) sessionStorage.clear()")
    chromium.driver.get("about:blank")
    chromium.resize(DESKTOP)
    assert chromium.complaints() == []


def own_token(node):
    return (node.dir / "admin.token").read_text().strip()


def new_token(node, role, *flags):
    return node.json("token", "create", role, "--role", role, *flags)["token"]


def enter(browser, node, token=None, scheme="http"):
    browser.open(node, scheme)
    browser.log_in(token or own_token(node))


def poll_faster(browser):
    browser.script("import('/assets/store.js').then(store => setInterval(store.refresh, 300))")


def names(node, kind):
    return [found["name"] for found in node.json(kind, "list")[f"{kind}s"]]


def fail_drive(node, path):
    """Cuts the file from under the running node, whose reads of it then fail."""
    number = node.drive(path)["id"]
    os.truncate(path, 0)
    return number


def test_log_in_and_create_a_volume_by_keyboard(node, browser):
    browser.open(node)
    browser.see("varve token create")
    browser.press("wrong", Keys.ENTER)
    browser.see("does not know that token")
    browser.excused += ["status of 401"]
    browser.fill({"Token": f" {own_token(node)} "})
    browser.press(Keys.ENTER)
    browser.see("all data is fully protected")
    assert browser.script("return [localStorage.length, document.cookie]") == [0, ""]

    browser.visit("volumes")
    browser.press(Keys.TAB)
    assert browser.focused() == "Create volume"
    browser.press(Keys.ENTER, "db", Keys.TAB, "10", Keys.ENTER)
    browser.see("Write a size with its unit")
    # The page is drawn anew behind the form, which keeps its text and the focus.
    node.create_volume("other", "1G")
    browser.see("other", "main")
    browser.press(Keys.END, "G", Keys.ENTER)
    browser.see(node.uri("db"))
    assert node.json("volume", "show", "db")["size_bytes"] == 10 * GIB

    browser.click("Delete")
    browser.fill({"Type db to confirm": "other"})
    browser.press(Keys.ENTER)
    browser.see("That is not db")
    browser.press(Keys.ESCAPE)
    assert browser.focused() == "Delete"
    assert names(node, "volume") == ["db", "other"]

    browser.click("Log out")
    browser.see("Log in to Varve")
    assert browser.script("return sessionStorage.length") == 0


def test_a_drive_fails_and_is_replaced(node, browser):
    contents = fill(node, "v", 4 * MIB)
    enter(browser, node)
    browser.see("Healthy", ".health")
    poll_faster(browser)
    number = fail_drive(node, node.drives[0])
    browser.see(f"Drive {number} ({node.drives[0]}) has failed", ".health")
    browser.see(f"varve drive replace {number}", ".health code")
    browser.see("Degraded", ".health")

    browser.click("Open hardware")
    browser.see("Failed", ".drive")
    new = node.root / "<img src=x onerror=alert(1)>.img"
    browser.submit(f"Replace drive {number}", {"Path": new, "Size": "512M", "Sparse file": True})
    browser.see(new.name, ".drive")
    assert browser.script("return document.querySelectorAll('main img').length") == 0
    browser.see("Healthy", "aside")
    browser.see_no("Failed")

    node.kill()
    browser.see("The node has stopped answering")
    for path in node.drives:
        path.unlink()
    check(node.start(), "v", contents)
    browser.excused += ["net::ERR_"]


def test_roles_see_only_what_they_may_and_pages_fit_a_phone(node, browser):
    long = "w" * 128
    node.run("tenant", "create", "lab")
    node.run("volume", "create", long, "1G", "--tenant", "lab")
    node.run("snapshot", "create", f"{long}@s")
    node.create_volume("foreign", "1G")
    browser.resize(PHONE)

    enter(browser, node, new_token(node, "read-only"))
    for page in [*TENANT_PAGES, *CLUSTER_PAGES, f"volumes/{long}", "tenants/lab"]:
        browser.visit(page)
        assert browser.script("const e = document.documentElement; return e.scrollWidth <= e.clientWidth"), (
            page
        )
        assert set(browser.text("main .actions button").splitlines()) <= {"Check again"}, page
    browser.click("Menu")
    browser.click("Log out")

    browser.resize(DESKTOP)
    browser.script("location.hash = ''")
    browser.log_in(new_token(node, "tenant-admin", "--tenant", "lab"))
    links = browser.script("return [...document.querySelectorAll('nav a')].map(a => a.hash.slice(2))")
    assert links == TENANT_PAGES
    for page in [*TENANT_PAGES, f"volumes/{long}", "hardware"]:
        browser.visit(page)
        assert "foreign" not in browser.text()
    browser.see("No such page")
    browser.visit("buckets")
    browser.submit("Create bucket", {"Name": "results"})
    assert node.json("bucket", "show", "results")["tenant"] == "lab"

    assert browser.complaints() == []
    node.run("token", "revoke", "tenant-admin")
    browser.see("Your token no longer works")
    browser.excused += ["status of 401"]


@pytest.mark.soak
def test_repair_is_shown_from_failure_to_health(make_node, browser):
    node = make_node(drives=4, drive_size="1G")
    volumes = {name: fill(node, name, 200 * MIB) for name in "ab"}
    enter(browser, node, scheme="https")
    browser.see("Healthy", ".health")
    # A fast machine could repair it all between two polls.
    poll_faster(browser)
    fail_drive(node, node.drives[0])
    browser.see("Degraded", ".health")
    browser.see("Repairing", ".health")
    browser.see("No data depends on it", ".health")
    browser.see("all data is fully protected", ".health")
    browser.visit("events")
    browser.see("has failed")
    for name, contents in volumes.items():
        check(node, name, contents)


@pytest.mark.soak
def test_a_node_that_hangs_is_reported_until_it_answers(node, browser):
    enter(browser, node)
    browser.see("Healthy", ".health")
    with stopped(node.process.pid):
        browser.see("The node has stopped answering")
        browser.see("No answer", "aside")
    browser.see_no("The node has stopped answering")
    browser.see("Healthy", "aside")
    browser.driver.refresh()
    browser.see("Healthy", ".health")


@pytest.mark.soak
def test_load_is_charted(node, browser):
    load = Load(node, "busy")
    enter(browser, node)

    def watch():
        browser.see("busy", "table")
        browser.wait(lambda: browser.text(".legend strong").split()[1] not in "0–", "writes to be charted")

    load.during(watch)
    browser.script("document.querySelector('.plot').focus()")
    browser.press(Keys.ARROW_LEFT)
    assert browser.script("return document.querySelectorAll('.cursor').length") == 4
    for span in ["Day", "Month", "Year", "Live"]:
        browser.click(span)
        browser.see(span, "[aria-pressed=true]")


@pytest.mark.soak
def test_a_volume_from_creation_to_deletion(node, browser):
    enter(browser, node)
    browser.visit("pools")
    browser.submit("Create pool", {"Name": "pair", "Protection": "ec:2+1"})
    browser.submit("Change pool pair", {"Protection": "copies:2"})
    assert node.pool("pair")["protect"] == "copies:2"
    browser.visit("volumes")
    browser.submit("Create volume", {"Name": "v", "Size": "1.5 GiB"})
    browser.submit("Move", {"Pool": "pair"})
    browser.submit("Take snapshot", {"Name": "small"})
    browser.submit("Grow", {"New size": "2G"})
    browser.submit("Limit rate", {"Most IOPS": 500})
    browser.submit("Change allow-list", {"Networks": "127.0.0.1\n192.0.2.0/24"})
    volume = node.json("volume", "show", "v")
    assert (volume["pool"], volume["size_bytes"], volume["rate"]["iops"]) == ("pair", 2 * GIB, 500)
    assert volume["allow"] == ["127.0.0.1/32", "192.0.2.0/24"]

    initiator = "iqn.<b>host</b>"
    browser.submit("Export iSCSI", {"Initiators": initiator, "CHAP user": "u", "CHAP secret": "s" * 12})
    browser.see(initiator)
    browser.submit("Change iSCSI")
    browser.submit("Export NVMe/TCP")
    browser.see("nvme connect")
    browser.submit("Stop NVMe/TCP")
    [export] = node.json("volume", "export", "v")["exports"]
    assert (export["initiators"], export["any_initiator"], export["chap_user"]) == ([initiator], False, "u")

    browser.submit("Roll back v@small", {"Type v to confirm": "v"})
    assert node.json("volume", "show", "v")["size_bytes"] == 3 * GIB // 2
    browser.submit("Clone v@small", {"Name": "copy"})
    browser.see("Cloned from")
    browser.submit("Rename", {"Name": "twin"})
    browser.see("twin", "h1")
    browser.submit("Delete", {"Type twin to confirm": "twin"})
    browser.visit("snapshots")
    browser.submit("Delete v@small")
    browser.see("no snapshots")
    browser.visit("volumes/v")
    browser.submit("Delete", {"Type v to confirm": "v"})
    browser.visit("pools")
    browser.submit("Delete pool pair")
    assert (names(node, "volume"), names(node, "pool")) == ([], ["default"])
    # A poll may cross a deletion.
    browser.excused += ["status of 404"]


@pytest.mark.soak
def test_tenants_shares_keys_and_tokens(node, browser):
    enter(browser, node)
    browser.visit("tenants")
    browser.submit("Create tenant", {"Name": "lab", "Quota": "100M", "Compression": "LZ4"})
    browser.submit("Change tenant lab", {"Deduplicate": True})
    tenant = node.json("tenant", "show", "lab")
    assert (tenant["quota_bytes"], tenant["compression"], tenant["dedupe"]) == (100 * MIB, "lz4", True)

    browser.visit("shares")
    browser.submit("Create share", {"Name": "home", "Tenant": "lab"})
    browser.submit("Limit size", {"Size limit": "50M"})
    browser.submit("Options of NFS", {"Squash root": True})
    for opener, values in [("Add user", {"Name": "backup"}), ("Password of backup", {})]:
        browser.submit(opener, values)
        browser.see("Copy the password")
        browser.click("Done")
    browser.submit("Export SMB", {"Read-only": True})
    browser.submit("Create key", {"Name": "build"})
    browser.click("Done")
    share = node.json("share", "show", "home")
    assert (share["limit_bytes"], share["nfs"]["root_squash"], share["smb"]["read_only"]) == (
        50 * MIB,
        True,
        True,
    )
    for opener in ["Revoke build", "Stop SMB", "Remove backup"]:
        browser.submit(opener)
    share = node.json("share", "show", "home")
    assert (share["smb"], share["users"]) == (None, [])

    browser.visit("keys")
    for opener, values in [("Create key", {"Name": "app", "Tenant": "lab"}), ("Rotate key app", {})]:
        browser.submit(opener, values)
        access, secret, _, region, _ = browser.text("dialog code").splitlines()
        assert node.s3({"access_key": access, "secret_key": secret, "s3_region": region}).list_buckets()
        browser.click("Done")
    browser.submit("Change key app", {"Read-only": True})
    browser.see("Read-only", "table")
    browser.submit("Revoke key app")
    assert names(node, "key") == []

    browser.visit("tokens")
    browser.submit("Create token", {"Name": "wall", "Reach": "lab"})
    token = browser.text("dialog code")
    browser.click("Done")
    browser.click("Log out")
    browser.log_in(token)
    browser.see("Read-only · lab")


@pytest.mark.soak
def test_refusals_and_addresses_stay_text(node, browser):
    hostile = "<img src=x onerror=alert(1)>"
    enter(browser, node)
    browser.visit("buckets")
    browser.click("Create bucket")
    browser.fill({"Name": hostile})
    browser.press(Keys.ENTER)
    browser.wait(lambda: browser.text(".refusal"), "the refusal")
    assert browser.field("Name").get_property("value") == hostile
    browser.click("Cancel")
    browser.visit("audit")
    browser.see(hostile)
    browser.script("location.hash = arguments[0]", f"#/volumes/{hostile}")
    browser.see(hostile, "h1")
    browser.wait(lambda: browser.text(".trouble"), "word that there is no such volume")
    assert browser.script("return document.querySelectorAll('main img').length") == 0
    browser.excused += ["status of 400", "status of 404"]


@pytest.mark.soak
def test_a_webhook_is_set_and_tried(node, browser):
    posts = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        enter(browser, node)
        browser.visit("settings")
        url = f"http://127.0.0.1:{server.server_port}/hook"
        browser.submit("Change alerts", {"Webhooks": url, "Drain failing drives automatically": True})
        browser.click("Send a test")
        browser.see("The test reached 1 webhook")
        server.shutdown()
    assert posts
    assert node.json("alert", "show") == {"webhooks": [url], "auto_drain": True}


@pytest.mark.soak
def test_wiping_asks_twice_and_a_drive_is_drained(node, browser):
    foreign = node.root / "foreign.img"
    foreign.write_bytes(b"x" * 64 * MIB)
    enter(browser, node)
    browser.visit("hardware")
    browser.click(f"Add drive to {node.status()['nodes'][0]['name']}")
    browser.fill({"Path": foreign, "Wipe it": True})
    browser.click("Add drive")
    browser.fill({"Type wipe to confirm": "wipe"})
    assert node.drive(foreign) is None
    browser.click("Wipe and use it")
    browser.see(foreign.name, ".drive")
    browser.submit(f"Drain drive {node.drive(foreign)['id']}")
    browser.see_no(foreign.name)
    browser.click("Scrub now")
    wait_for(lambda: node.status()["scrub"]["run"], "the scrub")


@pytest.mark.soak
def test_racks_maintenance_and_a_lost_quorum(tmp_path, browser):
    # The browser is in this network namespace, so the nodes are too.
    cluster = Cluster(tmp_path, Loopback())
    try:
        first, second, third = (cluster.add("--rack", rack) for rack in "aab")
        cluster.wait_healthy()
        enter(browser, first)
        browser.visit("hardware")
        assert browser.text(".rack > h2").splitlines() == ["Rack a", "Rack b"]
        browser.submit("Add node")
        browser.see("VARVE_JOIN=")
        browser.click("Done")
        browser.click(f"Add drive to {second.name}")
        browser.see(f"Do this on {second.name}")
        browser.click("Done")
        browser.submit(f"Maintenance node {third.name}")
        assert first.sees(third)["maintenance"]
        browser.click(f"End maintenance node {third.name}")
        wait_for(lambda: not first.sees(third)["maintenance"], "maintenance to end")

        cluster.kill([second, third])
        browser.see("Down", ".node")
        browser.script("location.hash = '#/overview'")
        browser.see("no quorum", ".health")
    finally:
        browser.click("Log out")
        discard(cluster.ever_made)
    browser.excused += ["status of 503", "net::ERR_"]
