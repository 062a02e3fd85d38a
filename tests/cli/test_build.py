"""Python, the command line and subclasses build the same run from the same words."""

import dataclasses
import functools
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import assert_same, weights

import surefoot as sf
from surefoot.cli.main import main
from surefoot.runs import folder
from surefoot.runs.metrics import Run

pytestmark = pytest.mark.usefixtures("undrawn")

TINY = {"num_envs": 2, "n_steps": 8, "n_epochs": 1}


def flags(**settings):
    return [f"--{name}={value}" for name, value in settings.items()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "task", "steps"),
    [("ppo", "HalfCheetah-v5", 6144), ("dqn", "CartPole-v1", 1280), ("sac", "Pendulum-v1", 1010)],
)
def test_python_trains_the_very_run_that_the_command_does(algorithm, task, steps, monkeypatch):
    monkeypatch.setenv("CXX", "none")
    assert main(["train", algorithm, task, "--quiet", *flags(steps=steps, seed=0, out="cli")]) == 0
    built = sf.build(algorithm, task, steps=steps, seed=0)
    untrained = weights(built)
    sf.train(built, out="built", progress=False)
    bare = type(built)(sf.make(task, built.num_envs, engine=built.env.engine, seed=0), seed=0)
    sf.train(bare, steps, "bare", progress=False)
    for agent, run in ((built, "built"), (bare, "bare")):
        assert_same(weights(agent), weights(sf.load("cli")))
        assert folder.read_settings(Path(run)) == folder.read_settings(Path("cli"))
    with pytest.raises(AssertionError):
        assert_same(weights(built), untrained)


def test_train_goes_by_what_build_was_told_unless_it_is_told_otherwise():
    watched = {"steps": "64", "eval_every": 32, "eval_episodes": 1, "max_episode_steps": 5}
    sf.train(sf.build("ppo", "Pendulum-v1", **TINY, **watched), out="a", progress=False)
    stored = folder.read_settings(Path("a"))
    assert [stored[name] for name in watched] == [64, 32, 1, 5]
    assert sf.load("a").steps == 64 and Run(Path("a")).last("eval_length") == 5

    agent = sf.build("ppo", "Pendulum-v1", **TINY, **watched, init=Path("a"))
    assert_same(dict(agent.policy.named_parameters()), dict(sf.load("a").policy.named_parameters()))
    sf.train(agent, 16, "b", eval_every=16, progress=False)
    stored = folder.read_settings(Path("b"))
    assert (agent.steps, stored["eval_every"], stored["init"]) == (16, 16, "a")


@pytest.mark.parametrize(
    "agent", [lambda env: sf.PPO(env), lambda env: sf.PPO(env, sf.PPOConfig())]
)
def test_with_no_steps_an_agent_trains_for_its_recipes(agent):
    sf.train(agent(sf.make("CartPole-v1", 2)), out="run", callback=lambda _: False, progress=False)
    assert folder.read_settings(Path("run"))["steps"] == 99_840


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"gama": 0.9}, "'gamma'"), ({"out": "run"}, "no setting 'out'"), ({"steps": 0}, "at least")],
)
def test_a_wrong_setting_is_refused(settings, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.build("ppo", "CartPole-v1", **settings)


@pytest.mark.parametrize(
    ("task", "num_envs"),
    [
        (lambda: gym.make("Pendulum-v1"), 8),
        (functools.partial(gym.make, "Pendulum-v1", g=3), 8),
        ("gymnasium.envs:Pendulum-v1", 8),
        ([lambda: gym.make("Pendulum-v1")] * 2, 2),
    ],
)
def test_a_known_task_has_its_recipe_however_it_is_given(task, num_envs):
    named, agent = sf.build("ppo", "Pendulum-v1", num_envs=num_envs), sf.build(sf.PPO, task)
    assert (agent.num_envs, agent.config.gamma, agent.config) == (num_envs, 0.95, named.config)
    assert sf.PPO(sf.transforms.FrameStack(agent.env, 2)).config == named.config


def test_a_batch_that_is_built_keeps_its_size():
    assert sf.build("ppo", gym.make_vec("CartPole-v1", 3, "sync")).num_envs == 3


@pytest.mark.parametrize(
    ("algorithm", "task", "num_envs", "expected"),
    [
        ("PPO", "CartPole-v1", 1, {"n_steps": 256}),
        ("PPO", "CartPole-v1", 9, {"n_steps": 32}),
        ("PPO", "CartPole-v1", 64, {"n_steps": 16}),
        ("PPO", "MountainCarContinuous-v0", 1, {"n_steps": 512}),
        ("DQN", "Acrobot-v1", 1, {"train_freq": 16, "gradient_steps": 4}),
        ("DQN", "CartPole-v1", 16, {"train_freq": 64, "gradient_steps": 256}),
        ("SAC", "Pendulum-v1", 8, {"train_freq": 1, "gradient_steps": 8}),
    ],
)
def test_a_recipe_keeps_its_steps_an_update_with_other_envs(algorithm, task, num_envs, expected):
    config = getattr(sf, algorithm)(sf.make(task, num_envs)).config
    assert {name: getattr(config, name) for name in expected} == expected
    assert sf.build(algorithm, task, num_envs=num_envs).config == config


@dataclasses.dataclass(frozen=True, kw_only=True)
class CuriousConfig(sf.PPOConfig):
    bonus: float = 0.1
    learning_rate: float = 0.07


class Curious(sf.PPO):
    Config = CuriousConfig

    def iterate(self):
        return {**super().iterate(), "bonus": self.config.bonus}


class Grandchild(Curious):
    pass


def test_a_subclass_inherits_recipes_but_keeps_the_defaults_that_it_changes():
    parent, agent = sf.build("ppo", "Pendulum-v1"), sf.build(Grandchild, "Pendulum-v1", bonus=2)
    assert vars(agent.config) == vars(parent.config) | {"bonus": 2, "learning_rate": 0.07}
    assert agent.num_envs == 8
    assert Grandchild(agent.env).config == dataclasses.replace(agent.config, bonus=0.1)
    assert sf.build("sunrise", "Pendulum-v1").config.tau == 0.01


def test_a_subclass_in_a_file_has_the_recipe_and_its_run_opens_on_the_command_line():
    Path("heir.py").write_text("import surefoot\nclass Heir(surefoot.PPO): pass")
    agent = sf.build("heir.py:Heir", "CartPole-v1", steps=256, n_epochs=1)
    assert (agent.num_envs, agent.config.n_steps) == (8, 32)
    sf.train(agent, out="run", progress=False)
    assert main(["resume", "run", "--steps=512", "--quiet"]) == 0
    assert sf.load("run").steps == 512


class Roomy(sf.PPO):
    def iterate(self):
        return {**super().iterate(), "bonus": self.config.bonus}


def test_a_run_with_a_larger_config_than_its_class_declares_loads_and_resumes():
    config = CuriousConfig(bonus=3, n_steps=8, n_epochs=1)
    sf.train(Roomy(sf.make("CartPole-v1", 2), config), 16, "run", progress=False)
    assert main(["resume", "run", "--steps=32", "--quiet"]) == 0
    assert main(["eval", "run", "--episodes=1"]) == 0
    assert (sf.load("run").steps, sf.load("run").config.bonus) == (32, 3)


def test_a_recipes_setting_that_another_makes_idle_is_no_mistake():
    assert sf.build("ppo", "Pendulum-v1", use_sde=False, **TINY).learn(16).steps == 16


@pytest.mark.slow
def test_a_robot_gets_its_recipe_less_what_its_env_cannot_take():
    from surefoot.robots.shipped import Go1

    env = sf.make("surefoot/Go1", 2)
    config = sf.PPO(env).config
    assert config == sf.build("ppo", "surefoot/Go1", num_envs=2).config
    assert (config.actor_keys, config.symmetry, config.gamma) == (("state",), True, 0.97)
    flat = sf.PPO(sf.transforms.FlattenObservation(env)).config
    assert (flat.actor_keys, flat.symmetry, flat.gamma) == (None, False, 0.97)
    lopsided = sf.build("ppo", Go1(mirror=False), **TINY).learn(16).config
    assert (lopsided.actor_keys, lopsided.symmetry) == (("state",), False)
    rough = sf.build("ppo", "surefoot/Go1", num_envs=2, env_kwargs={"terrain": "stairs_up"})
    assert rough.config.gamma == 0.985
    assert sf.Sunrise(env).config.gamma == sf.XQC(env).config.gamma == 0.96


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("BarkourVB", 550_000), ("Barkour", 14_000_000)])
def test_a_named_robot_has_its_own_recipe(name, steps):
    agent = sf.PPO(sf.make(f"surefoot/{name}", 2), sf.PPOConfig(n_steps=2, n_epochs=1))
    sf.train(agent, out="run", callback=lambda _: False, progress=False)
    assert folder.read_settings(Path("run"))["steps"] == steps


def test_a_misspelt_setting_in_a_copy_of_a_runs_config_is_refused(capsys):
    sf.train(sf.build("ppo", "CartPole-v1", **TINY), 16, "run", progress=False)
    Path("copy.toml").write_text("gama = 0.5\n" + Path("run/config.toml").read_text())
    assert main(["train", "--config=copy.toml"]) == 2 and "gama" in capsys.readouterr().err
