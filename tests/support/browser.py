"""Headless Chromium, driven over its DevTools protocol."""

import base64
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from websockets.sync.client import connect

from tests.support.server import PATIENCE, wait_until

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_FLAGS = (
    "--headless",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # It refuses to start as root otherwise.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--hide-scrollbars",
    "--remote-debugging-port=0",
)
_KEYS = {"Enter": {"windowsVirtualKeyCode": 13, "text": "\r"}, "Tab": {"windowsVirtualKeyCode": 9}}


class _EmptyPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def site():
    """Gives an origin of its own, with an empty page."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _EmptyPage) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def browser(profile):
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(
        [CHROMIUM, *_FLAGS, f"--user-data-dir={profile}", "about:blank"], start_new_session=True, **quiet
    )
    try:
        announced = profile / "DevToolsActivePort"
        port = wait_until(lambda: announced.exists() and announced.read_text().split(), "Chromium")[0]

        def pages():
            targets = httpx.get(f"http://127.0.0.1:{port}/json", trust_env=False, timeout=PATIENCE).json()
            return [target["webSocketDebuggerUrl"] for target in targets if target["type"] == "page"]

        with connect(wait_until(pages, "a page")[0], max_size=None, proxy=None, ping_interval=None) as socket:
            yield Page(socket)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Page:
    def __init__(self, socket):
        self._socket = socket
        self._ids = itertools.count(1)
        self._events = []
        for domain in ("Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        number = next(self._ids)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(PATIENCE))).get("id") != number:
            self._events.append(message)
        assert "error" not in message, message
        return message["result"]

    def events(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    def open(self, url, width=1400, height=900):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=0, mobile=False)
        self.call("Page.navigate", url=url)

    def value(self, expression, **options):
        result = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True, **options)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def texts(self, selector):
        """Of the matching elements that are shown."""
        matches = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.value(f"{matches}.filter((node) => node.checkVisibility()).map((node) => node.textContent)")

    def wait_for(self, selector):
        return wait_until(lambda: self.texts(selector), selector)

    def focused(self):
        return self.value("document.activeElement.id || document.activeElement.value")

    def type(self, text):
        self.call("Input.insertText", text=text)

    def press(self, key):
        for kind in ("keyDown", "keyUp"):
            self.call("Input.dispatchKeyEvent", type=kind, key=key, **_KEYS[key])

    def click(self, selector):
        self.value(f"document.querySelector({json.dumps(selector)}).click()", userGesture=True)

    def double_click(self, selector):
        box = f"document.querySelector({json.dumps(selector)}).getBoundingClientRect().toJSON()"
        left, top = map(self.value(box).get, "xy")
        for count, kind in itertools.product((1, 2), ("mousePressed", "mouseReleased")):
            self.call("Input.dispatchMouseEvent", type=kind, x=left + 9, y=top + 9, button="left", clickCount=count)

    def paste(self, items):
        """Through the browser's own clipboard. `items` maps each type to its bytes."""
        self.call("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        blobs = (
            f"'{kind}': new Blob([new Uint8Array({list(data)})], {{type: '{kind}'}})" for kind, data in items.items()
        )
        self.value(f"navigator.clipboard.write([new ClipboardItem({{{', '.join(blobs)}}})])")
        self.call("Input.dispatchKeyEvent", type="keyDown", commands=["paste"])

    def drop(self, *paths):
        data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            self.call("Input.dispatchDragEvent", type=kind, x=100, y=100, data=data)

    def pick(self, button, *paths):
        """Answers the file dialog that the button opens."""
        self.call("Page.enable")
        self.call("Page.setInterceptFileChooserDialog", enabled=True)
        earlier = len(self.events("Page.fileChooserOpened"))
        self.click(button)

        def opened():
            self.value("0")  # Events are read only during a call.
            return self.events("Page.fileChooserOpened")[earlier:]

        [dialog] = wait_until(opened, "a file dialog")
        self.call("DOM.setFileInputFiles", files=list(map(str, paths)), backendNodeId=dialog["backendNodeId"])

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
