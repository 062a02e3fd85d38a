"""Chromium, and a viewer in this process for it to open."""

import contextlib
import io
import re
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import imageio.v3 as imageio
from playwright.sync_api import expect, sync_playwright

import surefoot as sf

PATIENCE = 120
"""Seconds. Chromium draws without a GPU here, on cores that other tests use."""
FEW_FRAMES = """
window.requestAnimationFrame = draw => setTimeout(() => draw(performance.now()), 200);
window.cancelAnimationFrame = clearTimeout;
"""
WINDOW = {"width": 800, "height": 640}


@contextlib.contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    assert program, "This test needs chromium on the PATH. `make setup` installs it on Debian."
    expect.set_options(timeout=1000 * PATIENCE)
    flags = ["--enable-unsafe-swiftshader", "--disable-quic"]
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=flags)


class Tab:
    """A tab that notes its requests and its errors."""

    def __init__(self, browser):
        self.page = page = browser.new_page(viewport=WINDOW)
        self.requests, self.errors = [], []
        page.set_default_timeout(1000 * PATIENCE)
        page.add_init_script(FEW_FRAMES)
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("websocket", lambda socket: self.requests.append(socket.url))
        page.on("pageerror", lambda error: self.errors.append(error))

    def open(self, url):
        self.page.goto(f"{url}?fixedDpr=0.25")  # a coarse picture is quicker to draw
        self.reads("Pace", "")
        return self

    def reads(self, row, text):
        rows = self.page.locator(".readings tr", has_text=re.compile(f"^{row}"))
        expect(rows.locator("td").last).to_contain_text(text)

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).dispatch_event("click")

    def tick(self, label, on):
        if (box := self.page.get_by_label(label)).is_checked() != on:
            box.dispatch_event("click")

    def box(self, label):
        """The number beside a slider."""
        return self.page.locator(f"xpath=//label[.='{label}']/../../..//input[@type='text']")

    def type(self, label, text):
        self.box(label).focus()
        self.box(label).press("ControlOrMeta+a")
        self.box(label).press_sequentially(text)

    def scene(self):
        """The pixels where the scene is, with whatever covers it."""
        clip = self.page.locator("canvas").first.bounding_box()
        return imageio.imread(io.BytesIO(self.page.screenshot(clip=clip)))[..., :3].astype(int)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "It never came true."
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def playing(policy, env, port=None, **options):
    """Runs `sf.play` on a thread, and gives its address."""
    started, ending, port = threading.Event(), threading.Event(), port or free_port()

    def newer():
        started.set()
        if ending.is_set():
            raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(sf.play, policy, env, port=port, newer=newer, **options)
        try:
            until(lambda: started.is_set() or job.done())
            assert started.is_set(), job.exception()
            yield f"http://127.0.0.1:{port}"
        finally:
            ending.set()
            job.result()
