"""`surefoot play`, in Chromium."""

import contextlib
import io
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import imageio.v3 as imageio
import pytest
from helpers import SUPPORT
from playwright.sync_api import expect, sync_playwright
from puck import ODD_TERM
from small_agents import small

import surefoot as sf
from surefoot.cli import commands
from surefoot.cli.main import main

pytestmark = pytest.mark.usefixtures("undrawn")

RUN = "<b>a&amp;b"
PATIENCE = 120_000
"""Milliseconds. Chromium draws without a GPU here, on cores that other tests use."""
FEW_FRAMES = """
window.requestAnimationFrame = draw => setTimeout(() => draw(performance.now()), 400);
window.cancelAnimationFrame = clearTimeout;
"""


def train(steps):
    flags = ["--num-envs=2", "--n-steps=8", "--no-compile", "--quiet", "--seed=0", "--out", RUN]
    assert main(["train", "ppo", "puck:Puck", "--steps", str(steps), *flags]) == 0


@contextlib.contextmanager
def viewer():
    command = [sys.executable, "-m", "surefoot", "play", RUN, "--port", "0"]
    # With MuJoCo's OpenGL switched off, nothing on the host could draw.
    environment = {**os.environ, "PYTHONPATH": str(SUPPORT), "MUJOCO_GL": "disable"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    assert program, "This test needs chromium on the PATH. `make setup` installs it on Debian."
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=program, args=["--enable-unsafe-swiftshader", "--disable-quic"]
        )
        page = browser.new_page(viewport={"width": 800, "height": 640})
        page.set_default_timeout(PATIENCE)
        page.add_init_script(FEW_FRAMES)
        yield page


def red_share(page):
    """Of the middle of the 3D view."""
    clip = {"x": 180, "y": 310, "width": 80, "height": 60}
    pixels = imageio.imread(io.BytesIO(page.screenshot(clip=clip))).astype(int)
    return (pixels[..., 0] > pixels[..., 1:3].max(-1) + 60).mean()


@pytest.mark.slow
def test_the_page_shows_the_robot_and_obeys_its_controls():
    train(16)
    with viewer() as process, chromium() as page:
        line = process.stdout.readline()
        url = re.search(r"http://127\.0\.0\.1:\d+", line)
        assert url, line + process.stdout.read()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("websocket", lambda socket: requests.append(socket.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{url[0]}?fixedDpr=0.25")  # a coarse picture is quicker to draw

        def reads(row, text):
            expect(page.locator("tr", has_text=re.compile(f"^{row}"))).to_contain_text(text)

        def click(name):
            page.get_by_role("button", name=name, exact=True).dispatch_event("click")

        reads("Velocity", "1.00, 0.00 m/s")  # half of the fastest command
        page.add_style_tag(content=".mantine-Notifications-root { display: none }")
        page.get_by_role("slider").first.press("End")
        reads("Velocity", "2.00, 0.00 m/s")
        reads("Episode", re.compile(r"Episode([3-9]|\d\d+)\."))  # by when it has gone metres
        click("Pause")
        reads("Pace", "paused")
        assert red_share(page) > 0.9
        click("Reset")
        reads("Episode", "0.00 s, return 0.0")
        click("Left")
        reads("Velocity", "0.00, 1.00 m/s")
        reads("Episode", "0.00 s, return 0.0")

        reads("Trained for", "16 steps")
        train(48)
        reads("Trained for", "48 steps")
        page.get_by_label("Camera follows").dispatch_event("click")
        click("Play")
        reads("Episode", re.compile(r"Episode([3-9]|\d\d+)\."))
        assert red_share(page) == 0

        expect(page.locator(".u-legend .u-label")).to_have_text(["total", "speed", ODD_TERM])
        expect(page.get_by_text(f"{RUN} (Puck)")).to_be_visible()
        assert not errors and not page.locator("img[src=x]").count()
        local = re.compile(rf"data:|blob:|(http|ws){re.escape(url[0][4:])}/?(\?|$)")
        assert requests and [x for x in requests if not local.match(x)] == []
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0] == "" and process.returncode == 0


@pytest.mark.slow
def test_it_plays_in_the_world_that_its_flags_ask_for(monkeypatch):
    def note(agent, env, **options):
        seen.append((env.mujoco()[0].body_mass[1], env.call("command")[0], options["host"]))

    seen = []
    monkeypatch.setattr(commands, "play", note)
    train(16)
    assert main(["play", RUN, "--best"]) == 0
    assert main(["play", RUN, "--randomize", "--env-kwargs", "command=[1,0,0]", "--host=::1"]) == 0
    assert seen == [(1, None, "127.0.0.1"), (3, [1, 0, 0], "::1")]


@pytest.mark.slow
def test_it_waits_for_a_first_save_and_keeps_its_weights_if_a_later_one_is_unfit(monkeypatch):
    train(16)
    file = Path(RUN, "checkpoint.safetensors")
    kept = file.rename("kept")
    monkeypatch.setattr(commands.time, "sleep", lambda _: shutil.copy(kept, file))
    assert commands.Follower(RUN, False).agent.steps == 16
    follower = commands.Follower(str(file), False)
    assert follower.newer() is None
    file.unlink()
    assert follower.newer() is None
    file.write_text("half a copy")
    with pytest.warns(sf.SurefootWarning, match="weights that it has.*damaged"):
        assert follower.newer() is None
    assert follower.newer() is None  # and it warns only once
    small("PPO", sf.make("Pendulum-v1", 4)).save(file)
    with pytest.warns(sf.SurefootWarning, match="another observation_space"):
        assert follower.newer() is None
    kept.replace(file)
    assert follower.newer().steps == 16


def test_a_folder_that_is_no_run_is_refused_and_not_waited_for(capsys):
    assert main(["play", "."]) == 1
    assert "is not a run folder" in capsys.readouterr().err
