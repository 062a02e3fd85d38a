"""Scores mean what they seem to: divergence never pays, and each is of one fixed world."""

import json
import math
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch
from ledge import Ledge, always
from legged import PAWS, Dog, quadruped
from puck import Puck
from reporters import RUN, column, train
from small_agents import small

import surefoot as sf
from surefoot.cli.main import main

pytestmark = [
    pytest.mark.usefixtures("undrawn"),
    pytest.mark.filterwarnings("ignore:The simulation of .* diverged"),
]
TINY = ["--num-envs=2", "--n-steps=8", "--n-epochs=1", "--no-compile", "--quiet", "--seed=0"]


def ledges(count=2, **options):
    return sf.make(Ledge, count, seed=0, env_kwargs=options)


def scripted(actions, env):
    """A PPO of 16 steps an iteration, which is scored on the next of these actions at each."""
    agent = small("PPO", env, learning_rate=1e-12, log_std_init=-9)

    def callback(metrics):
        always(agent, actions[min(agent.steps // 16, len(actions) - 1)])

    return always(agent, actions[0]), callback


def best_steps(name="best"):
    return sf.load(RUN / f"{name}.safetensors").steps


def printed(capsys, *words):
    assert main(["eval", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


@pytest.mark.parametrize("pay", [-1.0, 0.0, 1.0])
@pytest.mark.parametrize(("fault", "count"), [({}, 8), ({"at": 1}, 8), ({"where": 0.0}, 2)])
def test_diverging_scores_below_any_sound_policy(pay, fault, count):
    env = ledges(pay=pay, edge=0.5, **fault)
    sound, wild = (sf.evaluate(policy, env, 8) for policy in (torch.zeros_like, torch.ones_like))
    assert (sound.mean, sound.diverged, sound.success_rate, sound.terminated) == (10 * pay, 0, 1, 0)
    assert (wild.mean, wild.diverged) == (-math.inf, count)
    assert wild.returns.count(10 * pay) == 8 - count
    assert wild.terminated == 1 - wild.success_rate == count / 8


def test_a_diverged_training_episode_counts_as_the_worst_and_as_a_failure():
    agent, seen = scripted([0], ledges(slope=1, edge=0.5, at=10))[0], []
    for action, steps in [(-1, 48), (0, 32), (1, 48)]:  # two episodes span the first change
        always(agent, action).learn(steps, seen.append)
    assert seen[-1]["episode_return"] == pytest.approx((6 * -20 + 2 * -14 + 2 * -10) / 10, abs=0.01)
    assert seen[-1]["success_rate"] == 0
    assert agent.learn(80, seen.append) and seen[-1]["episode_return"] == -math.inf


def test_a_policy_that_diverges_is_never_the_best_and_its_json_is_valid(capsys):
    agent, callback = scripted([0, 1], ledges(edge=0.5))
    train(agent, 32, eval_every=1, callback=callback)
    assert column("eval_return") == {16: -10, 32: -math.inf} and best_steps() == 16
    assert column("eval_diverged") == {16: 0, 32: 10}

    assert main(["train", "ppo", "ledge:Ledge", "--steps=16", "--out=run", *TINY]) == 0
    result = printed(capsys, "run", "--env-kwargs", "edge=-2")
    assert result["mean"] < -1e308 and result["diverged"] == 10 and result["std"] is None
    assert main(["eval", "run", "--env-kwargs", "edge=-2"]) == 0
    assert "10 of 10 episodes diverged" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_an_env_that_always_diverges_is_refused(name):
    env = sf.make("Pendulum-v1", 2)
    agent = small(name, env)
    env.set_attr("g", math.nan)
    with pytest.raises(sf.SimulatorError, match=r"diverged in 32 of 32 steps"):
        sf.evaluate(agent, env)
    with pytest.raises(sf.SimulatorError, match=r"diverged in 16 of 16 steps"):
        agent.learn(16)


def test_the_command_line_fails_on_an_env_that_always_diverges(capsys):
    command, broken = ["train", "ppo", "ledge:Ledge", "--steps=16", *TINY], ["edge=-2", "at=1"]
    assert main([*command, "--out=sound"]) == 0
    assert main([*command, "--out=unsound", "--env-kwargs", *broken]) == 1
    assert main(["eval", "sound", "--env-kwargs", *broken]) == 1
    assert capsys.readouterr().err.count("nothing can be learnt or scored") == 2


def test_slots_that_all_diverge_at_one_step_are_not_refused():
    agent = small("SAC", ledges(32, edge=-2), train_freq=1, learning_starts=999)
    assert agent.learn(320).env.check()["diverged"] == 64


def test_without_evaluation_the_best_policy_is_the_latest(capsys):
    flags = ["--steps=96", "--out", str(RUN), "--env-kwargs", "climb=1"]
    assert main(["train", "ppo", "ledge:Ledge", *TINY, *flags]) == 0
    assert best_steps() == 96
    assert main(["eval", str(RUN), "--best"]) == 0
    assert "did not evaluate" in capsys.readouterr().err


@pytest.mark.parametrize("given", [False, True])
def test_a_curriculum_does_not_rise_with_the_evaluations(given):
    options = {"slope": 1, "climb": 1}
    agent, callback = scripted([0, 0.5, 0.25], ledges(**options))
    eval_env = ledges(10, **options) if given else None
    train(agent, 48, eval_every=1, eval_env=eval_env, callback=callback)
    assert column("eval_return") == pytest.approx({16: -10, 32: -5, 48: -7.5})
    assert best_steps() == 32


@pytest.mark.parametrize(
    ("change", "scores", "best"),
    [
        ({"pay": -100.0}, [-5, -1000, -992.5], 48),
        ({"pay": 100.0}, [-5, 1000, 1007.5], 48),
        ({"slope": -1.0}, [-5, -10, -17.5], 32),
        ({"slope": 0.1}, [-5, -10, -9.25], 48),
    ],
)
def test_the_best_policy_is_chosen_in_the_world_that_set_attr_has_made(change, scores, best):
    agent, act = scripted([0.5, 0, 0.75], ledges(slope=1))

    def callback(metrics):
        act(metrics)
        agent.env.set_attr(*next(iter(change.items())))

    train(agent, 48, eval_every=1, callback=callback)
    assert list(column("eval_return").values()) == pytest.approx(scores)
    assert best_steps() == best


@pytest.mark.parametrize(("pay", "later", "best"), [(100, 0, 16), (-100, 1, 32)])
def test_a_resume_that_evaluates_otherwise_scores_the_best_policy_again(pay, later, best):
    agent, callback = scripted([0.5, later], ledges(slope=1))
    train(agent, 16, eval_every=1, callback=callback)
    train(agent, 32, eval_every=1, eval_env=ledges(slope=1, pay=pay), callback=callback)
    assert best_steps() == best
    assert sf.load(RUN / "best.safetensors").predict(torch.zeros(1)) == max(0.5, later)


def test_a_resume_without_evaluation_sets_the_best_policy_aside():
    agent, _ = scripted([0], ledges())
    train(agent, 32, eval_every=1)
    train(agent, 32)
    assert best_steps() == 16
    train(agent, 64)
    assert (best_steps(), best_steps("best-16")) == (64, 16)


def test_eval_plays_in_the_world_of_set_attr_unless_a_flag_says_otherwise(capsys):
    env = sf.make("Pendulum-v1", 2, max_episode_steps=5)
    env.set_attr("g", 0.0)
    train(agent := small("PPO", env), 16)

    def score(g):
        world = sf.make("Pendulum-v1", 10, max_episode_steps=5, env_kwargs={"g": g})
        return sf.evaluate(agent, world).mean

    assert printed(capsys, RUN)["mean"] == score(0) != score(20)
    assert printed(capsys, RUN / "checkpoint.safetensors")["mean"] == score(0)
    assert printed(capsys, RUN, "--env-kwargs", "g=20")["mean"] == score(20)


def test_a_second_env_that_would_lack_its_normalisers_statistics_is_refused():
    agent = small("PPO", sf.make(lambda: gym.wrappers.NormalizeObservation(Ledge()), 2))
    with pytest.raises(sf.ConfigError, match="lack the statistics"):
        train(agent, 16, eval_every=1)


def test_a_checkpoint_that_is_not_the_configs_is_refused(capsys):
    train(small("PPO", sf.make("Pendulum-v1", 2)), 16)
    file = RUN / "config.toml"
    file.write_text(file.read_text("utf-8").replace("repeat = 1", "repeat = 2"), "utf-8")
    for command in ("eval", "export", "video", "play"):
        assert main([command, str(RUN)]) == 1
        assert "action_repeat is 1, not 2" in capsys.readouterr().err


class Tilted(Puck):
    scoring = {"command": [1, 0, 0]}


def test_a_task_says_how_it_is_scored():
    agent = small("PPO", sf.make(Tilted, 2, env_kwargs={"steps": 5}))
    train(agent, 16, eval_every=1)
    expected = sf.evaluate(agent, sf.make(Puck([1, 0, 0], steps=5)), 1).mean
    assert column("eval_return") == {16: pytest.approx(expected)} and expected > 6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Dog", "Plain", "assigned"])
def test_a_robot_is_scored_in_full_physics(name, capsys):
    Path("mine.py").write_text(
        "from legged import Dog\n"
        "class Plain(Dog):\n    def __init__(self):\n        super().__init__()\n"
        "assigned = Dog()\nassigned.noise = 0.0\n"
    )
    flags = ["--steps=16", "--eval-every=16", "--eval-episodes=2", "--max-episode-steps=10"]
    assert main(["train", "ppo", f"mine.py:{name}", "--out=run", *TINY, *flags]) == 0
    agent, noise = sf.load("run"), float(name != "assigned")
    full, fast = (
        sf.evaluate(agent, sf.make(Dog(physics=x, noise=noise), 2, max_episode_steps=10), 2).mean
        for x in ("full", "fast")
    )
    assert column("eval_return", "run") == {16: pytest.approx(full)} and abs(full - fast) > 1e-3
    assert printed(capsys, "run", "--episodes=2")["mean"] == full
    assert printed(capsys, "run", "--episodes=2", "--env-kwargs", "physics=fast")["mean"] == fast
    assert main(["eval", "run", "--episodes=2", "--env-kwargs", "kp=20"]) == 0
    assert "on the native engine, with {'physics': 'full', 'kp': 20" in capsys.readouterr().err


def test_a_robot_whose_model_was_edited_is_not_silently_built_anew():
    task = sf.robots.Joystick(quadruped(), PAWS)
    task.model.opt.integrator = mujoco.mjtIntegrator.mjINT_EULER
    with pytest.raises(sf.ConfigError, match="edit would be lost"):
        train(small("PPO", sf.make(task, 2)), 16, eval_every=1)
    assert sf.make(task, env_kwargs={"physics": "fast"}).mujoco()[0].opt.integrator == 0


class Levelled(Puck):
    """Each episode pays one more a step than the last."""

    def reset(self, sim):
        return sf.Start(sim.qpos, memory={"level": sim.previous["level"] + sim.xp.ones(sim.size)})

    def reward(self, sim, memory, action):
        return sf.Outcome(memory["level"])


def test_a_tasks_levels_do_not_carry_over_within_an_evaluation():
    result = sf.evaluate(lambda obs: obs[:, :1], sf.make(Levelled(steps=2), 2), 6)
    assert result.returns == [2] * 6


@pytest.mark.slow
def test_a_task_that_trains_on_jax_is_scored_on_native(capsys):
    flags = ["--steps=16", "--engine=jax", "--eval-every=16", "--max-episode-steps=5"]
    assert main(["train", "ppo", "ledge:Slider", "--out=run", *TINY, *flags]) == 0
    assert column("eval_info/on_numpy", "run") == {16: 1}
    assert printed(capsys, "run")["info"]["on_numpy"] == 1
    assert printed(capsys, "run", "--engine=jax")["info"]["on_numpy"] == 0


@pytest.mark.slow
def test_eval_refuses_another_terrain_unless_it_is_asked_for(capsys):
    waves, run = 0.03 * np.sin(np.arange(40) / 3) * np.ones((40, 1)), "run"
    np.save("ground.npy", waves)
    flags = ["--steps=16", "--max-episode-steps=10", "--env-kwargs", "terrain=ground.npy"]
    assert main(["train", "ppo", "legged:Dog", "--out=run", *TINY, *flags]) == 0
    own = printed(capsys, run, "--episodes=1")["mean"]
    np.save("other.npy", 2 * waves)
    other = printed(capsys, run, "--episodes=1", "--env-kwargs", "terrain=other.npy")["mean"]
    np.save("ground.npy", 2 * waves)
    assert main(["eval", run]) == 1 and "--current-world" in capsys.readouterr().err
    assert printed(capsys, run, "--episodes=1", "--current-world")["mean"] == other != own
