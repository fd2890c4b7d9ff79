"""A real browser, whose keys are really pressed."""

import json
import os
import select
import subprocess

import pytest

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --force-prefers-reduced-motion "
    "--remote-debugging-pipe"
)
KEYS = {" ": 32, "PageUp": 33, "PageDown": 34, "End": 35, "Home": 36, "p": 80, "z": 90}
KEYS |= {"ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40}


class Browser:
    """Chromium, which reads commands from file 3 and answers on file 4."""

    def __init__(self, program, folder):
        flags = [
            *FLAGS.split(),
            f"--user-data-dir={folder}",
            *["--no-sandbox"] * (not os.geteuid()),
        ]
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", program, *flags]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process = subprocess.Popen(command, **pipes)
        self.unread, self.events, self.session = b"", [], {}
        tab = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in ("Page", "Runtime", "Network"):
            self.call(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], 120)[0], "Chromium is silent"
            self.unread += self.process.stdout.read(1 << 16) or pytest.fail("Chromium has ended")
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while "id" not in (answer := self.receive()):
            self.events.append(answer)
        return answer["result"]

    def seen(self, event):
        return [each["params"] for each in self.events if each["method"] == event]

    def open(self, address, width=1280, height=720):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        self.call("Emulation.setDeviceMetricsOverride", **screen)
        for url in ("about:blank", address):  # or a new fragment alone would load nothing
            self.load("Page.navigate", url=url)

    def load(self, method, **params):
        self.events.clear()
        self.call(method, **params)
        while not self.seen("Page.loadEventFired"):
            self.events.append(self.receive())

    def read(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer and not self.seen("Runtime.exceptionThrown")
        return answer["result"].get("value")

    def each(self, selector, script="x.innerText"):
        return self.read(f"[...document.querySelectorAll({selector!r})].map(x => {script})")

    def box(self, selector):
        return self.each(selector, "x.getBoundingClientRect().toJSON()")[0]

    def press(self, *keys):
        for key in keys:
            for kind in ("keyDown", "keyUp"):
                self.call(
                    "Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=KEYS[key]
                )

    def click(self, selector, across=0.5):
        box = self.box(selector)
        at = {"x": box["x"] + across * box["width"], "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **at)
