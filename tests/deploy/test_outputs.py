"""Exports, videos and the doctor."""

import gc
import tracemalloc
from pathlib import Path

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
    class Painter(Counter):
        metadata = {"render_modes": ["rgb_array"], "render_fps": 30}

        def render(self):
            return np.full((200, 200, 3), 20 * self.t, np.uint8)

    env = sf.make(lambda: Painter(length=10))
    gc.collect()
    tracemalloc.start()
    sf.record_video(None, env, "long.gif", episodes=50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(frames("long.gif")) == 500 and peak < 20 * 200 * 200 * 3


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
