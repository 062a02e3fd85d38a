"""A run goes on only in the world that it began in, by every route."""

import dataclasses
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from helpers import assert_same, weights
from scripts import CART, CART_TASK, WALK, run_script, write_script
from small_agents import small

import surefoot as sf
from surefoot.checkpoints import file as checkpoint
from surefoot.cli.main import main
from surefoot.envs import description

pytestmark = pytest.mark.usefixtures("undrawn")
RUN = Path("run")
TINY = ["--seed=0", "--num-envs=2", "--n-steps=8", "--batch-size=16", "--n-epochs=1", "--quiet"]
TINY += ["--net-arch=8", "--no-compile"]
READS_ITS_GOAL = ("__init__(self)", "__init__(self, file)", "= 900", "= np.load(file)")
SWAPPED = CART.replace('joint="x"/><motor joint="y"', 'joint="y"/><motor joint="x"')


@pytest.fixture(autouse=True)
def _scripts_are_read_anew(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("script", None)


def contents():
    return {file.name: file.read_bytes() for file in RUN.iterdir()}


def train(env, steps=32, out=RUN, callback=None):
    agent = small("PPO", env, seed=0)
    sf.train(agent, steps, out, progress=False, callback=callback and (lambda _: callback(agent)))
    return agent


def pendulum(**attributes):
    env = sf.make("Pendulum-v1", 4, seed=0, max_episode_steps=4)
    for name, value in attributes.items():
        env.set_attr(name, value)
    return env


def test_a_command_is_repeated_after_a_comment_and_refused_after_a_new_reward(capsys):
    command = ["train", "ppo", "script.py:Walk", f"--out={RUN}", *TINY]
    write_script(WALK)
    assert main([*command, "--steps=16"]) == 0
    write_script(WALK, "PAY = 1.0", "# What a step earns.\nPAY = 1.0")
    assert main([*command, "--steps=32"]) == 0 and sf.load(RUN).steps == 32
    write_script(WALK, "PAY = 1.0", "PAY = -100.0")
    before = contents()
    for again in (command, ["resume", str(RUN)]):
        assert main([*again, "--steps=48"]) != 0
        error = capsys.readouterr().err
        assert "the value of PAY" in error and f"--init {RUN}" in error
    assert contents() == before


def test_reordered_motors_are_refused_and_the_run_still_describes_its_own(capsys):
    Path("cart.xml").write_text(CART)
    write_script(CART_TASK)
    assert main(["train", "ppo", "script.py:task", f"--out={RUN}", "--steps=16", *TINY]) == 0
    Path("cart.xml").write_text(SWAPPED)
    assert main(["resume", str(RUN)]) != 0
    assert "the order of the actuators" in capsys.readouterr().err
    assert sf.load(RUN)._training_state.describe_env()["deployment"]["joints"] == ["x", "y"]


def test_a_file_that_is_edited_under_a_run_is_not_taken_for_its_world():
    Path("cart.xml").write_text(CART)
    task = run_script(CART_TASK).task
    train(sf.make(task, 4, seed=0), callback=lambda _: Path("cart.xml").write_text(SWAPPED))
    with pytest.raises(sf.CheckpointError, match="the order of the actuators"):
        train(sf.make(task, 4, seed=0), 64)


def test_another_world_can_be_asked_for_but_not_in_the_old_folder():
    def env(pay):
        return sf.make(run_script(WALK, "PAY = 1.0", f"PAY = {pay}").Walk, 4, seed=0)

    train(env(1.0))
    with pytest.warns(sf.SurefootWarning, match="the value of PAY"):
        agent = sf.load(RUN, env(2.0))
    with pytest.raises(sf.CheckpointError, match="the value of PAY"):
        sf.train(agent, 64, RUN, progress=False)
    sf.train(agent, 64, "new", progress=False)
    assert sf.load("new").steps == 64 and agent.env.rollout(1).reward.mean() == 2
    worlds = (checkpoint.read_env(Path(x, checkpoint.LATEST)) for x in (RUN, "new"))
    assert "the value of PAY" in description.differences(*worlds)


def test_another_file_of_the_same_name_is_refused(monkeypatch, tmp_path, capsys):
    script = run_script(WALK, *READS_ITS_GOAL)
    monkeypatch.setitem(gym.registry, "Walk-v0", EnvSpec("Walk-v0", script.Walk))
    np.save("goal.npy", 900)
    words = ["--env-kwargs", "file=goal.npy", f"--out={RUN}", "--steps=16"]
    assert main(["train", "ppo", "Walk-v0", *words, *TINY]) == 0
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    np.save("goal.npy", 800)
    for command in ("resume", "eval"):
        assert main([command, f"../{RUN}"]) != 0
        assert "the value of Walk.goal" in capsys.readouterr().err
    with pytest.raises(sf.CheckpointError, match="goal"):
        sf.load(tmp_path / RUN).learn(1)


def test_a_file_that_an_option_names_may_move():
    def env(file):
        script = run_script(WALK, *READS_ITS_GOAL)
        return sf.make(script.Walk, 4, seed=0, env_kwargs={"file": str(Path(file).absolute())})

    for name, goal in (("a", 900), ("b", 900), ("c", 800)):
        Path(name).mkdir()
        np.save(f"{name}/goal.npy", goal)
    train(env("a/goal.npy"))
    assert train(env("b/goal.npy"), 64).steps == 64
    with pytest.raises(sf.CheckpointError, match=r"the value of Walk.goal"):
        train(env("c/goal.npy"), 96)


def test_what_set_attr_changed_is_part_of_the_world():
    train(pendulum(g=0.0), callback=lambda agent: agent.env.set_attr("g", agent.steps / 32))
    assert sf.load(RUN / "best.safetensors").env.call("g") == [1.0] * 4
    for other in (pendulum(g=5.0), pendulum(g=0.0, m=2.0)):
        with pytest.raises(sf.CheckpointError, match=r"what set_attr has made of [gm]"):
            train(other, 64)
    assert train(pendulum(g=0.0), 64).env.call("g") == [1.0] * 4
    assert main(["resume", str(RUN), "--steps=96", "--quiet"]) == 0
    assert train(pendulum(g=0.0), 128).env.call("g") == [1.0] * 4


def test_a_script_may_change_its_world_between_stages():
    agent = train(pendulum(g=1.0))
    agent.env.set_attr("g", 2.0)
    sf.train(agent, 64, RUN, progress=False)
    assert sf.load(RUN).env.call("g") == [2.0] * 4


def test_an_attribute_that_is_an_object_must_be_set_again():
    def env(pay=None):
        made = sf.make(
            run_script(
                WALK, "paid = PAY", "paid = self.pay()", "LIMIT = 2000", "LIMIT = 9; pay = None"
            ).Walk
        )
        if pay:
            made.set_attr("pay", pay)
        return made

    train(env(lambda: 2.0), 8)
    saved = checkpoint.read(RUN / "best.safetensors")["env"]
    with pytest.raises(sf.CheckpointError, match="pay set to an object"):
        description.enter(env(), saved, "")
    with pytest.raises(sf.CheckpointError, match="what set_attr has made of pay"):
        train(env(lambda: 3.0), 16)
    assert train(env(lambda: 2.0), 16).env.rollout(1).reward.item() == 2


def test_the_deployment_follows_set_attr():
    Path("cart.xml").write_text(CART)
    env = sf.make(run_script(CART_TASK).task, 4)
    env.set_attr("gain", 3.0)
    train(env)
    assert sf.load(RUN)._training_state.describe_env()["deployment"]["gain"] == 3


@pytest.mark.parametrize("route", ["script", "command", "load"])
def test_a_config_that_a_callback_replaced_comes_back(route):
    def lower(agent):
        if agent.steps == 32:
            agent.config = dataclasses.replace(agent.config, learning_rate=1e-5)

    unbroken = train(pendulum(), 128, "unbroken", lower)
    train(pendulum(), 64, callback=lower)
    for steps in (96, 128):
        if route == "script":
            train(pendulum(), steps, callback=lower)
        elif route == "command":
            assert main(["resume", str(RUN), f"--steps={steps}", "--quiet"]) == 0
        else:
            sf.train(sf.load(RUN), steps, RUN, progress=False)
    assert sf.load(RUN).config.learning_rate == 1e-5
    assert_same(weights(sf.load(RUN)), weights(unbroken))


def test_a_policy_alone_and_fewer_processes_are_not_resumed():
    train(pendulum())
    with pytest.raises(sf.CheckpointError, match="warm_start"):
        sf.load(RUN / "best.safetensors").learn(1)
    content = checkpoint.read(RUN / checkpoint.LATEST)
    for ranks, cause in ((None, "a policy alone"), (content["training"] * 2, "by 2 processes")):
        checkpoint.write(RUN / checkpoint.LATEST, content | {"training": ranks})
        with pytest.raises(sf.CheckpointError, match=f"{cause}.*--init"):
            train(pendulum(), 64)
    sf.train(sf.load(RUN), 64, "new", progress=False)
    assert sf.load("new").steps == 64
