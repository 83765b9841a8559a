"""Debian's Chromium, headless, through selenium."""

import base64
import os
from contextlib import suppress
from pathlib import Path

from tests.support.cluster import until
from tests.support.needs import missing, program

_HOW = "run scripts/install-chromium"
_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server --hide-scrollbars"
)


class Browser:
    def __init__(self, folder):
        try:
            from selenium import webdriver
        except ImportError:
            missing("selenium", "pip install -e '.[test]'")
        self.downloads = Path(folder, "downloads")
        options = webdriver.ChromeOptions()
        options.binary_location = program("chromium", _HOW)
        for flag in (*_FLAGS.split(), f"--user-data-dir={folder}/profile"):
            options.add_argument(flag)
        if os.geteuid() == 0:
            options.add_argument("--no-sandbox")
        options.add_experimental_option("prefs", {"download.default_directory": str(self.downloads)})
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        # Given the driver's path, selenium never looks for one to download.
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver", _HOW)))
        self.url = ""
        self.look()

    def close(self):
        self.driver.quit()

    def look(self, width=1280, height=800, dark=False, scripts=True):
        command = self.driver.execute_cdp_cmd
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        command("Emulation.setDeviceMetricsOverride", metrics)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        command("Emulation.setEmulatedMedia", {"features": [scheme]})
        command("Emulation.setScriptExecutionDisabled", {"value": not scripts})

    def sign_in(self, link):
        """With a link from `createPortalLink`."""
        self.url = link.partition("/sign-in")[0]
        self.driver.get(link)
        self.press("Sign in")

    def open(self, path):
        """The sign-in page is hidden while it leads on to the session."""
        self.driver.get(self.url + path)
        self._await_page("!document.body.hidden")

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def find(self, selector):
        return until(lambda: self.all(selector), selector)[0]

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def text(self, selector="main"):
        return self.run("return document.querySelector(arguments[0])?.innerText ?? ''", selector)

    def await_text(self, text, selector="main"):
        until(
            lambda: " ".join(text.split()) in " ".join(self.text(selector).split()), f"{text!r} on the page"
        )

    def control(self, label, within="body"):
        """The first button or link with this text."""
        path = f'//{within}//*[self::button or self::a or self::summary][normalize-space()="{label}"]'
        return until(lambda: self.driver.find_elements("xpath", path), f"the control {label!r}")[0]

    def press(self, label, within="body"):
        """Clicks it, and waits for the page that follows."""
        self.run("window.isOld = true")
        self.control(label, within).click()
        self._await_page("!window.isOld && !document.body.hidden")

    def _await_page(self, condition):
        from selenium.common import WebDriverException

        def has_loaded():
            with suppress(WebDriverException):
                return self.run(f"return document.readyState === 'complete' && {condition}")

        until(has_loaded, "the next page")

    def tab_to(self, name):
        """Presses Tab until the control with this accessible name has the focus, and returns it."""
        from selenium.webdriver import ActionChains

        for _ in range(100):
            ActionChains(self.driver, duration=0).send_keys("\t").perform()
            if (focused := self.driver.switch_to.active_element).accessible_name == name:
                return focused
        raise AssertionError(f"the keyboard doesn't reach {name!r}")

    def complaints(self):
        """The console's errors since the last call, among them what the content security policy refused."""
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"]

    def overflows(self):
        return self.run("return document.documentElement.scrollWidth > innerWidth")

    def screenshot(self, path):
        """Of the whole page."""
        width, height = self.run("return [innerWidth, document.documentElement.scrollHeight]")
        clip = {"x": 0, "y": 0, "width": width, "height": height, "scale": 1}
        shot = self.driver.execute_cdp_cmd(
            "Page.captureScreenshot", {"clip": clip, "captureBeyondViewport": True}
        )
        Path(path).write_bytes(base64.b64decode(shot["data"]))
