"""More steps always learn."""

import dataclasses

import pytest
from helpers import assert_same, weights
from small_agents import small

import surefoot as sf
from surefoot.cli.main import main

LINEAR = {"lr_schedule": "linear", "learning_rate": 0.008}


def pendulums():
    return sf.make("Pendulum-v1", 4, seed=0)


def thousandths(agent, *calls):
    """The rate of each iteration, over some calls of `learn`."""
    optimizer, rates = getattr(agent, "optimizer", None) or agent.actor_optimizer, []
    for steps in calls:
        agent.learn(steps, lambda _: rates.append(round(1000 * float(optimizer.lr), 3)))
    return rates


@pytest.mark.parametrize(
    ("settings", "calls", "rates"),
    [
        ({}, [128], [8, 6, 4, 2]),
        ({"schedule_steps": 128}, [32, 96], [8, 6, 4, 2]),
        ({}, [64, 64], [8, 4, 4, 2]),
        ({}, [32, 32, 32, 32], [8, 4, 4, 4]),
        ({"schedule_steps": 32}, [128], [8, 6, 4, 2]),
        ({"schedule_steps": 64}, [128, 32], [8, 4, 4, 2, 4]),
    ],
)
def test_a_linear_schedule_falls_again_beyond_its_end(settings, calls, rates):
    assert thousandths(small("PPO", pendulums(), **LINEAR, **settings), *calls) == rates


def test_an_off_policy_agent_learns_in_each_of_many_short_calls():
    agent = small("SAC", pendulums(), **LINEAR, learning_starts=0)
    assert thousandths(agent, 16, 16, 16) == [8, 4, 4]


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_the_steps_of_the_run_are_those_of_the_schedule(name):
    told = small(name, pendulums(), **LINEAR, schedule_steps=128).learn(128)
    learnt, trained = (small(name, pendulums(), **LINEAR) for _ in range(2))
    sf.train(trained, 128, "run", progress=False)
    assert_same([weights(learnt.learn(128)), weights(trained)], [weights(told)] * 2)


def test_the_clip_range_and_a_schedule_that_is_switched_on_late_fall_too():
    agent, rows = small("PPO", pendulums(), clip_schedule="linear"), []
    agent.learn(64, rows.append).learn(64, rows.append)
    assert [row["clip_range"] for row in rows] == pytest.approx([0.2, 0.1, 0.1, 0.05])
    agent = small("PPO", pendulums()).learn(320)
    agent.config = dataclasses.replace(agent.config, **LINEAR)
    assert thousandths(agent, 64) == [4, 2]


@pytest.mark.parametrize("stop", [32, 64, 96])
def test_a_run_that_is_stopped_in_either_fall_resumes_exactly(stop):
    def train(out, *plans):
        for steps, until in plans:
            agent = small("PPO", pendulums(), **LINEAR)
            sf.train(agent, steps, out, progress=False, callback=lambda m, n=until: m["steps"] < n)
        return weights(agent)

    first = [(64, stop)] * (stop < 64)
    broken = train("broken", *first, (64, 64), (160, stop), (160, 160))
    assert_same(broken, train("whole", (64, 64), (160, 160)))


@pytest.mark.slow
def test_the_command_line_learns_on():
    train = ["train", "ppo", "CartPole-v1", "--num-envs=4", "--n-steps=8", "--out=run", "--quiet"]
    assert main([*train, "--steps=64"]) == 0
    for command in (["resume", "run", "--steps=128", "--quiet"], [*train, "--steps=192"]):
        assert main(command) == 0
        agent = sf.load("run")
        assert float(agent.optimizer.lr) == pytest.approx(agent.config.learning_rate / 4)
