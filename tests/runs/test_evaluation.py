"""Evaluation while training."""

import random

import numpy as np
import pytest
import torch
from doubles import Match
from helpers import assert_same, weights
from reporters import RUN, KilledError, Reporter, agent, column, kill_at, reporters, rows, train
from small_agents import small

import surefoot as sf
from surefoot.cli.main import main
from surefoot.runs import folder

pytestmark = pytest.mark.usefixtures("undrawn")


def best_steps(run=RUN):
    return sf.load(run / "best.safetensors").steps


def test_an_evaluation_has_the_info_successes_and_terminations_of_its_own_episodes():
    short = lambda: Reporter(lambda episode, t: {"x": 10 * episode, "success": True}, 2)  # noqa: E731
    long = lambda: Reporter(lambda episode, t: {"x": 4}, 99)  # noqa: E731
    env = sf.make([short, long], max_episode_steps=6)
    result = sf.evaluate(torch.zeros_like, env, 3)
    assert result.returns == result.lengths == [2, 2, 6]
    assert result.info == {"x": (20 + 24) / 10, "success": 1}
    assert result.success_rate == result.terminated == 2 / 3
    assert sf.evaluate(torch.zeros_like, reporters(lambda episode, t: {}), 1).success_rate is None


def test_the_best_policy_follows_the_evaluations():
    seen = []
    train(agent(learning_rate=0.01), 416, eval_every=100, eval_episodes=3, callback=seen.append)
    scores = column("eval_return")
    assert list(scores) == [128, 224, 320, 416] and len(set(scores.values())) > 1
    assert {m["steps"]: m["eval_return"] for m in seen if "eval_return" in m} == pytest.approx(
        scores
    )
    assert best_steps() == max(scores, key=scores.get)
    assert column("eval_length") == scores and set(column("eval_terminated").values()) == {1}
    assert folder.read_settings(RUN)["eval_every"] == 100


def test_a_run_that_a_callback_stops_is_evaluated_where_it_stopped():
    train(agent(), 999, eval_every=500, log_every=500, callback=lambda m: m["steps"] < 64)
    assert list(column("eval_return")) == [64] and best_steps() == 64


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_training_is_the_same_with_evaluation_also_across_a_kill(name):
    def learner():
        env = sf.make("Hopper-v5", 4, seed=0, randomize={"body_mass": sf.Scale(0.5, 2)})
        return small(name, env, use_sde=True)

    options = {"eval_every": 50, "eval_episodes": 2, "log_every": 1000}
    train(learner(), 192, "unbroken", **options)
    with pytest.raises(KilledError):
        train(learner(), 192, callback=kill_at(128), save_every=0, **options)
    train(learner(), 192, **options)
    assert_same(weights(sf.load(RUN)), weights(learner().learn(192)))
    assert rows() == rows("unbroken")
    assert (RUN / "best.safetensors").is_file()
    assert_same(*(weights(sf.load(f"{run}/best.safetensors")) for run in (RUN, "unbroken")))


def test_an_env_that_draws_from_global_generators_trains_the_same():
    class Careless(Match):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward + random.random() + np.random.rand() + torch.rand(()).item(), *rest

    def run(out, **options):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        learner = small("PPO", sf.make(Careless, 4, seed=0))
        train(learner, 96, out, **options)
        return weights(learner)

    assert_same(run("with", eval_every=1), run("without"))


def test_the_default_env_follows_set_attr_and_a_given_one_is_used_as_it_is():
    learner = small("PPO", reporters(lambda episode, t: {"success": True}))
    learner.env.set_attr("length", 6)
    train(learner, 8, "default", eval_every=1)
    assert column("eval_return", "default") == {8: 6}
    given = reporters(lambda episode, t: {"success": episode == 0, "x": t}, length=3)
    train(learner, 16, eval_every=1, eval_episodes=4, eval_env=given)
    found = [column(f"eval_{name}")[16] for name in ("return", "success_rate", "info/x")]
    assert found == [3, 0.25, 2] and given.reset().shape == (1, 1)


def test_an_env_that_cannot_serve_is_refused_before_training():
    plain, one = agent(), Match()
    wrapped = small("PPO", sf.transforms.FrameStack(sf.make("CartPole-v1", 4), 2))
    for learner, options, message in [
        (plain, {"eval_env": plain.env}, "the very env"),
        (plain, {"eval_env": sf.transforms.TimeLimit(plain.env, 3)}, "the very env"),
        (small("PPO", sf.make(lambda: one)), {"eval_episodes": 1}, "the very env"),
        (plain, {"eval_env": 3}, "cannot be made from"),
        (plain, {"eval_env": sf.make("Pendulum-v1")}, "takes actions in"),
        (wrapped, {"eval_env": sf.make("CartPole-v1")}, "does not fit the agent"),
        (wrapped, {}, "pass it as eval_env"),
        (plain, {"eval_every": 0}, "eval_every"),
        (plain, {"eval_every": None, "eval_episodes": 5}, "without eval_every"),
    ]:
        with pytest.raises(sf.ConfigError, match=message):
            train(learner, 32, **{"eval_every": 1, **options})
        assert learner.steps == 0


def test_the_command_line_goes_on_evaluating_when_it_resumes(capsys):
    flags = ["--num-envs=4", "--n-steps=8", "--n-epochs=1", "--no-compile", "--quiet", "--out=run"]
    flags += ["--lr-schedule=constant", "--steps=64", "--eval-every=64"]
    assert main(["train", "ppo", "CartPole-v1", *flags]) == 0
    assert main(["resume", "run", "--steps=160", "--quiet"]) == 0
    assert main(["resume", "run", "--steps=192", "--eval-every=none", "--quiet"]) == 0
    assert "best-" in capsys.readouterr().err
    assert list(column("eval_return", "run")) == [64, 128, 160]
