"""A student learns from a teacher that saw more."""

import shutil

import pytest
import torch
from forgetful import Cue
from helpers import assert_same, weights
from legged import Dog
from small_agents import small

import surefoot as sf
from surefoot.cli.main import main


def student(env, teacher, **settings):
    settings = {"net_arch": (16,), "n_steps": 8, "batch_size": 32, "compile": False} | settings
    return sf.Distill(env, sf.DistillConfig(**settings), teacher=teacher, seed=0)


def pendulums(**options):
    return sf.make("Pendulum-v1", 4, seed=0, max_episode_steps=13, **options)


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
def test_a_blind_student_does_as_well_as_its_teacher_if_it_has_a_memory(continuous):
    env = sf.make(lambda: Cue(continuous), 32, seed=0)
    teacher = small("PPO", env, batch_size=128, learning_rate=1e-2).learn(4000)
    assert sf.evaluate(teacher, env, 96).mean == 1
    scores = []
    for cell in ("gru", None):
        agent = student(env, teacher, actor_keys=["seen"], recurrent=cell, learning_rate=5e-3)
        scores.append(sf.evaluate(agent.learn(4000), env, 320).mean)
    assert scores[0] == 1 and scores[1] < 0.6


@pytest.mark.parametrize(("name", "more"), [("PPO", {"recurrent": "lstm"}), ("Sunrise", {})])
def test_the_student_acts_and_the_labels_are_the_teachers_own_actions(name, more):
    teacher = small(name, pendulums(), **more).learn(64)
    agent, seen = student(pendulums(), teacher, n_steps=32), []
    collect = agent.collect
    agent.collect = lambda *given: seen.append(collect(*given)) or seen[-1]
    before = weights(teacher)
    agent.learn(128)
    (rollout,), session = seen, teacher.session(4)
    for obs, done, label in zip(rollout.obs, rollout.done, rollout.extras["label"], strict=True):
        assert_same(label, session(obs))
        session.reset(done)
    assert rollout.done.any() and (rollout.action != rollout.extras["label"]).all()
    assert_same(weights(teacher), before)


def test_it_resumes_exactly_when_its_teacher_has_gone():
    small("PPO", pendulums(), recurrent="gru", ortho_init=False).learn(32).save("teacher")
    agent = student(pendulums(), "teacher", recurrent="lstm").learn(64)
    agent.save("student")
    agent.save("policy", training_state=False)
    shutil.move("teacher", "elsewhere")
    assert_same(weights(sf.load("student").learn(64)), weights(agent.learn(64)))
    with pytest.raises(sf.CheckpointError, match="policy alone"):
        sf.load("policy").learn(1)


def test_a_teacher_may_have_networks_of_its_users_own():
    teacher = small("PPO", pendulums(), networks={"actor": torch.nn.Linear(3, 4)})
    student(pendulums(), teacher).learn(32).save("student")
    with pytest.raises(sf.ConfigError, match="cannot be loaded"):
        sf.load("student").learn(1)


@pytest.mark.slow
def test_a_teacher_that_does_not_fit_is_refused_with_what_differs():
    pendulum = small("PPO", pendulums())
    dog = small("PPO", sf.make(Dog(terrain="bumps")), actor_keys=["state", "heights"])
    for teacher, env, message in [
        (pendulum, sf.make("Hopper-v5"), r"observation in Box.*\(11,\).*acts in Box"),
        (pendulum, pendulums(action_repeat=2), "action_repeat=1, and the env has 2"),
        (dog, sf.make(Dog()), "sees the observation 'heights', and the env gives"),
        (dog, sf.make(Dog(terrain="blocks", stride=0.5)), "its task had another gait"),
        (None, pendulums(), "needs a teacher"),
    ]:
        with pytest.raises(sf.ConfigError, match=message):
            student(env, teacher)
    assert not sf.misfits(dog, sf.make(Dog(terrain="rough", physics="full", push=1)))


@pytest.mark.slow
def test_two_commands_make_a_blind_robot(capsys):
    task = ["legged:Dog", "--env-kwargs", "terrain=rough", "--randomize", "--num-envs=4"]
    task += ["--steps=96", "--n-steps=24", "--compile=false", "--quiet"]
    assert main(["train", "ppo", *task, "--out=teacher"]) == 0
    assert main(["train", "distill", *task, "--teacher", "teacher", "--out=student"]) == 0
    assert main(["resume", "student", "--steps=192", "--quiet"]) == 0
    teacher, blind = sf.load("teacher"), sf.load("student")
    assert "heights" in teacher.config.actor_keys
    assert (blind.config.actor_keys, blind.config.recurrent, blind.steps) == (
        ("state",),
        "gru",
        192,
    )
    capsys.readouterr()
    assert main(["train", "distill", *task, "--teacher", "nowhere", "--out=lost"]) != 0
    assert "nowhere" in capsys.readouterr().err


def test_a_resumed_student_keeps_its_teacher_and_refuses_another():
    teacher = small("PPO", pendulums()).learn(32)
    for steps in (32, 64):
        sf.train(student(pendulums(), teacher), steps, "run", progress=False)
    with pytest.raises(sf.CheckpointError, match="teacher"):
        sf.train(student(pendulums(), teacher.learn(32)), 96, "run", progress=False)
