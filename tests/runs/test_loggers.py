"""A user's loggers, TensorBoard, and the real W&B client in its offline mode."""

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import assert_same, weights
from reporters import RUN, KilledError, agent, column, kill_at, reporters, train
from small_agents import small
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import surefoot as sf
from surefoot.cli.main import main

pytestmark = pytest.mark.usefixtures("undrawn")


class Diary(sf.Logger):
    def __init__(self):
        self.calls, self.rows = [], []

    def start(self, folder, settings, steps):
        self.calls.append(("start", folder, settings["gamma"], steps))

    def log(self, row):
        self.rows.append(row)

    def video(self, path, steps):
        self.calls.append(("video", path.name, steps))

    def cut_short(self, error):
        self.calls.append(type(error))

    def close(self):
        self.calls.append("close")


def test_a_logger_gets_the_settings_the_rows_and_the_newest_video():
    def callback(metrics):
        if metrics["steps"] == 96:
            metrics["seldom"] = 1
            for age, name in enumerate(["b.gif", "a.mp4", "c.mp4"]):
                (RUN / name).touch()
                os.utime(RUN / name, (100 - age, 100 - age))

    diary = Diary()
    with pytest.raises(KilledError):
        train(agent(), 128, callback=kill_at(64), save_every=0, loggers=[diary])
    train(agent(), 128, callback=callback, loggers=[diary])
    starts = [("start", RUN, 0.99, steps) for steps in (0, 32)]
    assert diary.calls == [
        starts[0],
        KilledError,
        "close",
        starts[1],
        ("video", "b.gif", 128),
        "close",
    ]
    assert {row["steps"]: row["entropy"] for row in diary.rows} == pytest.approx(column("entropy"))
    assert ["seldom" in row for row in diary.rows] == [False, False, True, False]


@pytest.mark.parametrize("method", ["start", "log", "flush", "close"])
def test_a_logger_that_fails_is_one_warning(method):
    def fail(self, *arguments):
        for argument in arguments:
            getattr(argument, "clear", int)()
        raise ConnectionError("no route")

    broken, diary = type("Broken", (), {"log": lambda self, row: None, method: fail})(), Diary()
    with pytest.warns(sf.SurefootWarning, match=f"Broken.{method} failed.*no route") as caught:
        train(agent(), 96, save_every=0, loggers=[broken, diary])
    assert len(caught) == 1 and [row["steps"] for row in diary.rows] == [32, 64, 96]
    assert_same(weights(sf.load(RUN)), weights(agent().learn(96)))


@pytest.mark.parametrize("loggers", ["wandb", Diary(), [Diary], [print]])
def test_what_is_no_list_of_loggers_is_refused(loggers):
    with pytest.raises(sf.ConfigError, match="logger"):
        train(agent(), 32, loggers=loggers)


def test_an_env_that_cannot_be_filmed_is_a_warning():
    learner = small("PPO", reporters(lambda episode, t: {}))
    with pytest.warns(sf.SurefootWarning, match="could not be filmed"):
        train(learner, 8, loggers=[sf.TensorBoardLogger(video=True)])
    assert sf.load(RUN).steps == 8


@pytest.mark.slow
def test_tensorboard_gets_the_settings_each_row_once_and_the_video():
    with pytest.raises(KilledError):
        train(agent(), 128, callback=kill_at(96))
    train(agent(), 128, loggers=[sf.TensorBoardLogger(video=True)], eval_every=128)
    events = EventAccumulator(str(RUN)).Reload()
    assert [event.step for event in events.Scalars("reward_per_step")] == [32, 64, 96, 128]
    assert events.Scalars("eval_return")[0].value == pytest.approx(column("eval_return")[128])
    assert b"gamma = 0.99" in events.Tensors("settings")[-1].tensor_proto.string_val[0]
    assert events.Images("video")[0].encoded_image_string.startswith(b"GIF")


def test_a_missing_client_is_an_error_before_training(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert main(["train", "ppo", "CartPole-v1", "--wandb=robots", "--out=run"]) == 1
    assert "surefoot[wandb]" in capsys.readouterr().err and not Path("run").exists()


@pytest.mark.parametrize(
    ("callback", "error", "code"),
    [
        (lambda metrics: False, (), 0),
        (lambda metrics: 1 / 0, ZeroDivisionError, 1),
        (lambda metrics: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, 255),
        (lambda metrics: signal.raise_signal(signal.SIGTERM), SystemExit, 255),
    ],
)
def test_wandb_hears_how_a_run_ended(callback, error, code, monkeypatch):
    client = mock.Mock(**{"init.return_value.step": 0})
    monkeypatch.setitem(sys.modules, "wandb", client)
    with contextlib.suppress(error):
        train(agent(), 96, callback=callback, loggers=[sf.WandbLogger("robots", video=False)])
    client.init().finish.assert_called_once_with(exit_code=code)


def wandb_records(folder):
    """What an offline run would upload. Its file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("*.wandb")
    data, at, pending, block = path.read_bytes(), 7, b"", 32768
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % block if -at % block < 7 else 0
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pending)
            pending = b""


@pytest.mark.slow
def test_a_resumed_run_continues_its_offline_wandb_run(monkeypatch, tmp_path):
    """Every address that the client knows is this test's own socket, which must stay unused."""
    with socket.create_server(("127.0.0.1", 0)) as trap:
        address = f"http://127.0.0.1:{trap.getsockname()[1]}"
        addresses = ["WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"]
        environment = {
            **os.environ,
            **dict.fromkeys([*addresses, "HTTP_PROXY", "HTTPS_PROXY"], address),
            **{f"WANDB_X_DISABLE_{x}": "true" for x in ("STATS", "META", "MACHINE_INFO")},
            **{f"WANDB_{x}_DIR": str(tmp_path / "home") for x in ("CONFIG", "DATA", "CACHE")},
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
        }
        flags = "--num-envs=4 --n-steps=8 --n-epochs=1 --no-compile --lr-schedule=constant"
        script = (
            "from surefoot.cli.main import main\n"
            f"assert not main('train ppo CartPole-v1 {flags} --steps=64 --out=run "
            "--wandb=team/robots'.split())\n"
            "assert not main('resume run --steps=128'.split())\n"
        )
        done = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()
    assert done.returncode == 0 and "surefoot: warning" not in done.stderr, done.stderr
    records = [
        x for part in sorted(Path("run/wandb").glob("offline-*")) for x in wandb_records(part)
    ]
    first, second = (x.run for x in records if x.HasField("run"))
    assert (first.run_id, first.entity, first.project) == (second.run_id, "team", "robots")
    settings = {item.key: item.value_json for x in records for item in x.config.update}
    assert (settings["task"], settings["steps"]) == ('"CartPole-v1"', "128")
    history = [
        {item.key or item.nested_key[-1]: json.loads(item.value_json) for item in x.history.item}
        for x in records
    ]
    logged = {row["_step"]: row["entropy"] for row in history if "entropy" in row}
    assert logged == pytest.approx(column("entropy", "run")) and list(logged) == [64, 128]
    assert len(list(Path("run/wandb").glob("offline-*/files/media/videos/*.mp4"))) == 2
