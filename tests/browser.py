"""Headless Chromium, which finds the dashboard's parts by their words, as a user does."""

import os
import shutil

from harness import wait_for
from selenium import webdriver
from selenium.common.exceptions import ElementClickInterceptedException, StaleElementReferenceException
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.support.select import Select

DESKTOP, PHONE = (1360, 900), (360, 740)

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--lang=en-US",
    "--hide-scrollbars",
    # It talks to loopback and nothing else.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]

# An open dialog makes the rest of the page inert.
SCOPE = "(document.querySelector('dialog[open]') ?? document.body)"

FIND_CONTROL = f"""
    return [...{SCOPE}.querySelectorAll('a, button')].find(control => control.checkVisibility()
        && (control.ariaLabel ?? control.textContent) === arguments[0]);
"""
FIND_FIELD = f"""
    return [...{SCOPE}.querySelectorAll('label')].find(label => label.textContent === arguments[0])?.control;
"""


class Browser:
    def __init__(self, profile):
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        options.accept_insecure_certs = True
        options.ignore_local_proxy_environment_variables()
        options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
        # Chromium has no sandbox for root.
        for flag in [*FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]:
            options.add_argument(flag)
        self.driver = webdriver.Chrome(service=Service(shutil.which("chromedriver")), options=options)
        self.resize(DESKTOP)
        # Words of the errors that a test provokes. A poll may cause one even after the test's last step.
        self.excused = []

    def script(self, source, *args):
        return self.driver.execute_script(source, *args)

    def resize(self, size):
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def complaints(self):
        """The console's errors since the last call: of scripts, the content security policy, and requests."""
        lines = [entry["message"] for entry in self.driver.get_log("browser")]
        return [line for line in lines if not any(words in line for words in self.excused)]

    # Reading.

    def text(self, selector="body"):
        found = self.script(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.innerText)", selector
        )
        return "\n".join(found).replace("\N{NO-BREAK SPACE}", " ")

    def wait(self, condition, what):
        try:
            return wait_for(condition, what)
        except AssertionError as error:
            raise AssertionError(f"{error}; the page says:\n{self.text()}") from None

    def see(self, words, selector="body"):
        self.wait(lambda: words in self.text(selector), repr(words))

    def see_no(self, words, selector="main"):
        self.wait(lambda: words not in self.text(selector), f"{words!r} to go")

    def focused(self):
        """The name of what has the focus."""
        return self.script(
            "const e = document.activeElement; return e.ariaLabel ?? (e.labels?.[0] ?? e).textContent"
        )

    # Acting.

    def open(self, node, scheme="http"):
        self.driver.get(f"{scheme}://{node.listen}:{node.admin_port}/")

    def log_in(self, token):
        self.fill({"Token": token})
        self.click("Log in")
        self.wait(lambda: self.text("aside"), "the dashboard")

    def visit(self, page):
        """Follows a link to `page`, and waits until nothing on it is loading."""
        self.driver.execute_async_script(
            """const [hash, done] = arguments;
            if (location.hash === hash) return done();
            addEventListener('hashchange', () => done(), {once: true});
            location.hash = hash;""",
            f"#/{page}",
        )
        self.wait(lambda: not self.text(".loading"), f"{page} to load")

    def click(self, name):
        def clicked():
            try:
                control = self.script(FIND_CONTROL, name)
                return control and not control.click()
            except (ElementClickInterceptedException, StaleElementReferenceException):
                # An answer has changed the page meanwhile.
                return False

        self.wait(clicked, f"the control {name!r}")

    def field(self, label):
        return self.wait(lambda: self.script(FIND_FIELD, label), f"the field {label!r}")

    def fill(self, values):
        for label, value in values.items():
            field = self.field(label)
            if isinstance(value, bool):
                if field.is_selected() != value:
                    field.click()
            elif field.tag_name == "select":
                Select(field).select_by_visible_text(value)
            else:
                # As if pasted: typing key by key takes long.
                self.script("arguments[0].focus(); arguments[0].select()", field)
                self.driver.execute_cdp_cmd("Input.insertText", {"text": str(value)})

    def submit(self, opener, values=None):
        """Opens a dialog, fills it in, and waits until the node has accepted it."""
        self.click(opener)
        self.fill(values or {})
        self.script("document.querySelector('dialog[open] [type=submit]').click()")
        self.wait(lambda: not self.text("dialog[open] form") or self.text(".refusal"), "the form to close")
        assert not self.text(".refusal")

    def press(self, *keys):
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()
