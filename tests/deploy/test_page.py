"""The viewer's page, in Chromium. Most tests share one viewer and one tab."""

import contextlib
import functools
import http.server
import os
import re
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import viser
from browser import WINDOW, Tab, chromium, free_port, playing, until
from helpers import SUPPORT
from playwright.sync_api import expect
from puck import ODD_TERM, Puck, Rover

import surefoot as sf
from surefoot.cli.main import main

pytestmark = pytest.mark.slow

TITLE = "</title><img src=x onerror=alert(1)>a&amp;b Łukasz"
FORWARD = "Forward, m/s"


def idle(obs):
    return torch.zeros(1, 1)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def commands():
    """Each command that the policy has observed."""
    return []


@pytest.fixture(scope="module")
def url(commands):
    def policy(obs):
        commands.append(obs[0].tolist())
        return idle(obs)

    with playing(policy, sf.make(Rover()), title=TITLE) as url:
        yield url


@pytest.fixture(scope="module")
def shared_tab(browser, url):
    return Tab(browser).open(url)


@pytest.fixture
def tab(shared_tab):
    """With the robot at rest and in view."""
    shared_tab.tick("Camera follows", True)
    shared_tab.click("Stop")
    shared_tab.reads("Command", "0.00, 0.00 m/s, yaw 0.00")
    yield shared_tab
    assert not shared_tab.errors


@pytest.fixture
def new_tab(browser):
    tab = Tab(browser)
    yield tab
    tab.page.close()


def red(pixels):
    return pixels[..., 0] > pixels[..., 1:].max(-1) + 60


def in_view(tab):
    """Whether the puck is in the middle of the scene, of a good size, and whole."""
    puck = red(tab.scene())
    height, width = puck.shape
    if not puck[height // 2, width // 2]:
        return False
    across, down = np.flatnonzero(puck.any(0)), np.flatnonzero(puck.any(1))
    filled = puck[down[0] : down[-1], across[0] : across[-1]].mean()
    centred = abs(across[0] + across[-1] - width) < 0.06 * min(height, width)
    return centred and filled > 0.7 and 0.3 < len(across) / min(height, width) < 0.7


def test_the_plot_is_drawn_in_every_tab_and_gives_each_term_a_row_with_values(tab, new_tab, url):
    tab.type(FORWARD, "1.5")
    for each in (tab, new_tab.open(url)):
        rows = each.page.locator(".plot tr:has(svg)")
        expect(rows.locator(".name")).to_have_text(["total", "speed", ODD_TERM])
        expect(rows.locator(".value")).to_have_text(["2.5", "1.5", "1"])
        each.page.wait_for_function(
            "() => document.querySelector('polyline').getBoundingClientRect().width > 10"
        )
    expect(rows.last.locator(".range span")).to_have_text(["1", "0"])
    expect(new_tab.page.locator(".plot th")).to_contain_text(["Reward a step", "last 10 s"])


@pytest.mark.parametrize("text", ["-0.5", "-0.05", "-.25", "1.05", "-0,3"])
def test_a_number_that_is_typed_over_another_is_the_one_that_is_used(text, tab, commands):
    value = float(text.replace(",", "."))
    tab.type(FORWARD, "0.7")
    tab.reads("Command", re.compile(r"^0\.70,"))
    tab.type(FORWARD, text)
    tab.reads("Command", re.compile(f"^{value:.2f},"))
    until(lambda: commands[-1][0] == pytest.approx(value))


def test_a_number_can_be_corrected_and_one_that_ends_in_zero_is_entered(tab):
    tab.type(FORWARD, "1.05")
    tab.box(FORWARD).press("Backspace")
    tab.box(FORWARD).press("7")
    tab.reads("Command", re.compile(r"^1\.07,"))
    tab.box(FORWARD).press("Backspace")
    tab.box(FORWARD).press("Enter")
    tab.reads("Command", re.compile(r"^1\.00,"))


def test_a_number_outside_a_sliders_range_never_reaches_the_simulation(tab, commands):
    for label, text, shown in [
        (FORWARD, "99", "2.00, 0.00 m/s, yaw 0.25"),
        ("Sideways, m/s", "-7", "2.00, -0.50 m/s"),
        ("Yaw, rad/s", "0.75", "yaw 0.75"),  # whose first digit is below the range
    ]:
        tab.type(label, text)
        tab.reads("Command", shown)
    until(lambda: commands[-1] == [2, -0.5, 0.75])
    assert np.abs(commands).max(0).tolist()[:2] == [2, 0.5]
    tab.type("Speed, m/s", "500")
    tab.click("Left")
    tab.reads("Last push", "5.00 m/s")
    tab.box("Speed, m/s").press("Enter")
    expect(tab.box("Speed, m/s")).to_have_value("5")
    expect(tab.box(FORWARD)).to_have_value("2")


def test_a_random_command_is_shown_and_stop_stops_the_robot(tab, commands):
    tab.tick("Random", True)
    drawn = [0, 0, 0]
    for _ in range(2):  # each episode has its own
        until(lambda drawn=drawn: commands[-1] != drawn and commands[-1][2] > 0.25)
        drawn = commands[-1]
        tab.reads("Command", "{:z.2f}, {:z.2f} m/s, yaw {:.2f} rad/s".format(*drawn))
        expect(tab.page.get_by_label("Random")).to_be_checked()
        tab.click("Reset")
    tab.click("Stop")
    tab.reads("Velocity", re.compile(r"^0\.00, 0\.00 m/s"))
    expect(tab.page.get_by_label("Random")).not_to_be_checked()
    assert commands[-1] == [0, 0, 0]


def test_the_tasks_own_push_is_shown(tab):
    tab.reads("Episode", re.compile(r"^[1-9]"))
    tab.click("Left")
    tab.reads("Last push", "m/s")
    tab.click("Reset")
    tab.reads("Last push", "5 N, by the task")


def test_a_reset_brings_the_robot_into_view_of_a_camera_that_does_not_follow(tab):
    tab.tick("Camera follows", False)
    tab.type(FORWARD, "2")
    until(lambda: not red(tab.scene()).any())
    tab.tick("Camera follows", True)
    until(lambda: in_view(tab))
    tab.tick("Camera follows", False)  # far from where episodes begin
    tab.click("Stop")
    tab.page.mouse.move(100, 100)
    tab.page.mouse.down(button="right")  # which pans
    tab.page.mouse.move(300, 100)
    tab.page.mouse.up(button="right")
    until(lambda: not in_view(tab))
    tab.click("Reset")
    until(lambda: in_view(tab))


def test_a_black_foot_stands_out_from_its_shadow_on_terrain(tab):
    tab.click("Pause")
    tab.reads("Pace", "paused")
    tab.click("Reset")  # as it may have left the terrain
    tab.reads("Episode", re.compile(r"^0\.00 s"))
    tab.click("Play")
    until(lambda: in_view(tab))
    pixels = tab.scene()
    below = pixels[np.flatnonzero(red(pixels).any(1))[-1] + 8 :].mean(-1)
    foot, ground = below.min(), np.median(below)
    shadow = np.median(below[(below > foot + 60) & (below < ground - 10)])
    assert foot < 80 and 0.6 * ground < shadow < 0.9 * ground
    assert (below < foot + 60).mean() < 0.03  # nothing but the foot is that dark


def test_the_robot_is_whole_and_uncovered_in_a_window_of_any_shape(tab):
    """It follows the tests that click, since the panel is made anew for a narrow window."""
    for width, height in [(1100, 680), (640, 360), (600, 900), (390, 700), WINDOW.values()]:
        tab.page.set_viewport_size({"width": width, "height": height})
        until(lambda: in_view(tab))


def test_the_users_text_stays_text_in_the_tab_and_the_page(tab):
    expect(tab.page).to_have_title(TITLE)
    expect(tab.page.get_by_text(TITLE).first).to_be_visible()
    expect(tab.page.get_by_text(ODD_TERM, exact=True)).to_have_attribute("title", ODD_TERM)
    assert not tab.page.locator("img[src=x]").count()


def test_the_page_reaches_no_other_server_even_if_its_address_names_one(tab, new_tab, url):
    other = f"127.0.0.1:{free_port()}"
    with new_tab.page.expect_websocket(lambda socket: "alive" not in socket.url):
        new_tab.page.goto(f"{url}?websocket=ws://{other}&playbackPath=http://{other}/a.viser")
    own = re.compile(rf"data:|blob:|(http|ws){re.escape(url[4:])}/?(\?|$)")
    assert [x for x in tab.requests + new_tab.requests if not own.match(x)] == []
    assert new_tab.requests and not tab.page.locator(".tabler-icon-share").count()


def test_a_page_of_another_origin_gets_neither_the_scene_nor_a_frame(tab, new_tab, url, tmp_path):
    listen = """([url, version]) => new Promise(resolve => {
        const socket = new WebSocket(url.replace("http", "ws"), [`viser-v${version}`]);
        socket.onmessage = () => { resolve("the scene"); socket.close() };
        socket.onclose = () => resolve("nothing");
    })"""
    arguments = [url, viser.__version__]
    assert tab.page.evaluate(listen, arguments) == "the scene"
    (tmp_path / "index.html").write_text(f'<iframe src="{url}"></iframe>')
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as site:
        threading.Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        for address in (
            tmp_path.joinpath("index.html").as_uri(),
            f"http://127.0.0.1:{site.server_port}",
        ):
            new_tab.page.goto(address)
            assert new_tab.page.evaluate(listen, arguments) == "nothing"
            assert not new_tab.page.frames[1].locator("#root").count()
        site.shutdown()


def test_surefoot_play_follows_its_run_and_the_page_says_when_it_has_stopped(new_tab):
    tab, run, port = new_tab, "<b>a&amp;b", free_port()

    def train(steps):
        flags = ["--num-envs=2", "--n-steps=8", "--no-compile", "--quiet", "--seed=0", "--out", run]
        assert main(["train", "ppo", "puck:Puck", "--steps", str(steps), *flags]) == 0

    train(16)
    with viewer(run, port) as process:
        url = f"http://127.0.0.1:{port}"
        assert url in process.stdout.readline()
        tab.open(url).reads("Velocity", "1.00, 0.00 m/s")  # half of the fastest command
        expect(tab.page).to_have_title(f"{run} (Puck)")
        tab.page.get_by_role("slider").first.press("End")
        tab.reads("Velocity", "2.00, 0.00 m/s")
        tab.click("Pause")
        tab.reads("Pace", "paused")
        tab.click("Reset")
        tab.click("Left")
        tab.reads("Velocity", "0.00, 1.00 m/s")
        tab.reads("Episode", "0.00 s, return 0.0")
        tab.reads("Trained for", "16 steps")
        train(48)
        tab.reads("Trained for", "48 steps")
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0] == "" and process.returncode == 0
    expect(tab.page.get_by_role("alert").filter(has_text="has stopped")).to_be_in_viewport()
    expect(tab.page).to_have_title(f"(stopped) {run} (Puck)")
    with playing(idle, sf.make(Puck()), port, title="another\udcff"):  # a name that is not UTF-8
        expect(tab.page).to_have_title("another?")
        expect(tab.page.locator(".plot svg").first).to_be_visible()
        assert not tab.page.get_by_text("has stopped").count() and not tab.errors


@contextlib.contextmanager
def viewer(run, port):
    command = [sys.executable, "-m", "surefoot", "play", run, "--port", str(port)]
    # With MuJoCo's OpenGL switched off, nothing on the host could draw.
    environment = {**os.environ, "PYTHONPATH": str(SUPPORT), "MUJOCO_GL": "disable"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()
