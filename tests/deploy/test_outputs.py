"""Exports, videos and the doctor."""

import errno
import gc
import io
import runpy
import subprocess
import tracemalloc
import zipfile
from pathlib import Path
from unittest import mock

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import onnxruntime
import pytest
import torch
from doubles import Counter, Match
from sled import Sled
from small_agents import small

import surefoot as sf
from surefoot.cli import doctor
from surefoot.cli.main import main
from surefoot.engines import mujoco as rendering


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "actions", "observations", "options"),
    [
        ("PPO", "box", "dict", {"use_sde": True, "actor_keys": ["extra", "cue"]}),
        ("PPO", "multidiscrete", "image", {}),
        ("PPO", "discrete", "vector", {}),
        ("Sunrise", "box", "dict", {}),
    ],
)
def test_exports_match_predict_at_any_batch_size(name, actions, observations, options, capfd):
    env = sf.make(lambda: Match(actions, observations, offset=1000), 7, seed=0)
    agent = small(name, env, **options).learn(112)
    session = onnxruntime.InferenceSession(sf.export(agent, "the policy.onnx"))
    program = torch.export.load(sf.export(agent, "policy.pt2")).module()
    assert capfd.readouterr() == ("", "")
    for size in (1, 7):
        obs = sf.tree.map(lambda x, size=size: x[:size], env.observe())
        obs = {key: obs[key] for key in sorted(options["actor_keys"])} if options else obs
        inputs = {path or "obs": x.numpy() for path, x in sf.tree.paths(obs).items()}
        np.testing.assert_allclose(
            session.run(["action"], inputs)[0], agent.predict(obs), atol=1e-5
        )
        torch.testing.assert_close(program(obs), agent.predict(obs))


@pytest.mark.slow
def test_an_observation_named_action_exports():
    env = sf.make("Pendulum-v1")
    space = gym.spaces.Dict(action=env.observation_space)
    agent = small("PPO", sf.transforms.MapObservation(env, lambda obs: {"action": obs}, space))
    session, obs = onnxruntime.InferenceSession(sf.export(agent, "a.onnx")), env.observe()
    (action,) = session.run(["action"], {"obs.action": obs.numpy()})
    np.testing.assert_allclose(action, agent.predict({"action": obs}), atol=1e-5)
    with pytest.raises(sf.ConfigError, match="key 'action'"):
        sf.adapters.to_torchrl(agent.env)


OWN_NETWORK = """
import torch

class Network(torch.nn.Linear):
    "Written by alice."

    def forward(self, x):
        return torch.cond(self.bias.sum() > 0, torch.sin, torch.cos, (super().forward(x),))
"""


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["onnx", "PT2"])
def test_an_export_holds_nothing_of_the_machine_that_wrote_it(suffix, tmp_path):
    (home := tmp_path / "alice").mkdir()
    (home / "net.py").write_text(OWN_NETWORK)
    network = runpy.run_path(str(home / "net.py"), run_name="alice_net")["Network"](3, 4)
    env = sf.make("Pendulum-v1", 3)
    agent, obs = small("PPO", env, networks={"actor": network}), env.reset(0)
    path = sf.export(agent, home / f"alice.{suffix}")
    content = path.read_bytes()
    if suffix == "onnx":
        action = onnxruntime.InferenceSession(path).run(None, {"obs": obs.numpy()})[0]
    else:
        with zipfile.ZipFile(path) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
        action = torch.export.load(io.BytesIO(path.read_bytes())).module()(obs)
    np.testing.assert_allclose(action, agent.predict(obs), atol=1e-6)
    private = [
        "alice",
        '.py"',
        ".py:",
        "site-packages",
        str(tmp_path),
        str(Path(sf.__file__).parent),
    ]
    assert [x for x in private if x.encode() in content] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "inputs"), [(None, ["state"]), (["privileged", "state"], ["privileged", "state"])]
)
def test_an_export_takes_privileged_observations_only_if_the_actor_was_given_them(keys, inputs):
    env = sf.make("Pendulum-v1", 3)
    space = gym.spaces.Dict(state=env.observation_space, privileged=env.observation_space)
    env = sf.transforms.MapObservation(env, lambda x: {"privileged": -x, "state": x}, space)
    agent, obs = small("PPO", env, actor_keys=keys), env.reset(0)
    session = onnxruntime.InferenceSession(sf.export(agent, "a.onnx"))
    assert [x.name for x in session.get_inputs()] == inputs
    (action,) = session.run(None, {name: obs[name].numpy() for name in inputs})
    np.testing.assert_allclose(action, agent.predict(obs), atol=1e-6)


class Painter(Counter):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}

    def render(self):
        return np.full((200, 200, 3), 20 * self.t, np.uint8)


def frames(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    width, height = next(reader)["size"]
    return [np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "engine", "name", "count"),
    [
        ("CartPole-v1", "serial", "a.gif", 3),
        ("Hopper-v5", "parallel", "b.mp4", 2),
        (Sled(), "native", "c.mp4", 2),
    ],
)
def test_videos_play_and_show_something_that_moves(source, engine, name, count, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    with sf.make(source, 2, engine=engine, max_episode_steps=6) as env:
        film = frames(sf.record_video(None, env, f"my films/{name}", slot=1, width=160))
    assert len(film) == count and film[0].shape[1] == 160
    assert film[0].std() > 5 and (film[0] != film[-1]).any()


@pytest.mark.slow
def test_fifty_episodes_take_no_more_memory_than_a_few():
    env = sf.make(lambda: Painter(length=10))
    gc.collect()
    tracemalloc.start()
    sf.record_video(None, env, "long.gif", episodes=50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(frames("long.gif")) == 500 and peak < 20 * 200 * 200 * 3


def test_huge_numbers_for_a_video_are_harmless_or_refused():
    env = sf.make(lambda: Painter(length=4))
    assert len(frames(sf.record_video(None, env, "a.mp4", fps=10**12, max_steps=10**15))) == 4
    assert len(frames(sf.record_video(None, env, "a.mp4", episodes=10**15, max_steps=2))) == 3
    with pytest.raises(sf.ConfigError, match="width must be at most 4096"):
        sf.record_video(None, env, "b.mp4", width=10**6)


@pytest.mark.parametrize("shape", [lambda t: (8, 8, 4), lambda t: (8, 8), lambda t: (8 + t, 8, 3)])
def test_pictures_that_would_garble_a_video_are_refused(shape):
    class Odd(Painter):
        def render(self):
            return np.zeros(shape(self.t), np.uint8)

    with pytest.raises(sf.ConfigError, match=r"\[height, width, 3\], at one size"):
        sf.record_video(None, sf.make(lambda: Odd(length=4)), "a.mp4")
    assert not Path("a.mp4").exists()


@pytest.mark.parametrize("number", [errno.EPIPE, errno.EINVAL])
def test_when_ffmpeg_fails_its_reason_is_given_whatever_the_pipe_says(number, monkeypatch):
    class Failing(subprocess.Popen):
        def __init__(self, command, **options):
            super().__init__([command[0], "-loglevel", "error", "-no_such_option"], **options)
            self.stdin.close()
            self.stdin = mock.Mock()
            self.stdin.write.side_effect = self.stdin.close.side_effect = OSError(number, "broken")

    imageio_ffmpeg.get_ffmpeg_exe()
    monkeypatch.setattr(subprocess, "Popen", Failing)
    with pytest.raises(sf.SurefootError, match=r"could not write the video: .*no_such_option"):
        sf.record_video(None, sf.make(lambda: Painter(length=4)), "a.mp4")


def test_a_broken_pipe_of_the_policys_own_is_not_taken_for_the_end_of_the_film():
    def policy(obs):
        raise BrokenPipeError("the policy's server")

    with pytest.raises(BrokenPipeError, match="the policy's server"):
        sf.record_video(policy, sf.make(lambda: Painter(length=4)), "a.mp4")
    assert not Path("a.mp4").exists()


def test_filming_in_the_training_env_does_not_touch_training_and_a_misfit_is_refused():
    def weights(filmed):
        env = sf.make(lambda: Painter(length=5), 2, seed=0)
        agent = small("PPO", env).learn(16)
        if filmed:
            assert len(frames(sf.record_video(agent, env, "a.mp4", slot=1))) == 5
            with pytest.raises(sf.ConfigError, match="action_repeat"):
                sf.record_video(agent, sf.make(lambda: Painter(length=5), action_repeat=2), "b.mp4")
        return agent.learn(32).policy.state_dict()

    torch.testing.assert_close(weights(True), weights(False), rtol=0, atol=0)


@pytest.mark.slow
def test_without_a_gl_library_training_works_and_video_names_the_package(monkeypatch, capsys):
    monkeypatch.setattr(rendering, "_PROBE", "raise SystemExit(1)")
    monkeypatch.setattr(rendering, "gl_backend", rendering.gl_backend.__wrapped__)
    assert (
        main(["train", "ppo", "Reacher-v5", "--steps=64", "--n-steps=4", "--out=run", "--quiet"])
        == 0
    )
    assert main(["video", "run"]) == 1
    assert (
        "apt-get install libosmesa6" in capsys.readouterr().err
        and not Path("run/video.mp4").exists()
    )


@pytest.mark.slow
def test_the_commands_write_into_the_run():
    sf.train(small("PPO", sf.make("Reacher-v5", 4)), 32, "run", progress=False)
    assert main(["video", "run", "--max-steps=3"]) == main(["export", "run", "--best"]) == 0
    assert len(frames("run/video.mp4")) == 2 and onnxruntime.InferenceSession("run/policy.onnx")
    assert main(["video", "run", "--out=a.avi"]) == main(["export", "run", "--out=a.bin"]) == 2


@pytest.mark.slow
def test_the_doctor_passes_here_and_finds_planted_faults(monkeypatch, capsys):
    assert main(["doctor"]) == 0
    assert "gradients cross to JAX" in capsys.readouterr().out
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(doctor.bridge, "torch_function", lambda fn: lambda x: x * 2)
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "FAIL  bridge cpu" in report and "no C++ compiler" in report
