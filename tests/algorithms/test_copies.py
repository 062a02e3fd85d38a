"""What we ship, a user could have written: each file works when it is copied out unchanged."""

import importlib
import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_same, weights
from jax_doubles import Pendulum
from small_agents import SMALL, needs, small

import surefoot as sf
from surefoot.agents import registry
from surefoot.algorithms import SHIPPED
from surefoot.cli.main import main


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_DEFINED", dict(registry._DEFINED))
    modules = []

    def copy(cls, module=None):
        modules.append(module or f"my_{cls.__name__.lower()}")
        shutil.copy(inspect.getfile(cls), tmp_path / f"{modules[-1]}.py")
        importlib.invalidate_caches()
        return getattr(importlib.import_module(modules[-1]), cls.__name__)

    yield copy
    for module in modules:
        del sys.modules[module]


def tiny(cls, env, **settings):
    config = cls.Config(net_arch=(16,), **SMALL[cls.__name__], **settings)
    return cls(env, config, seed=0, **needs(cls.__name__, env))


def pendulums():
    return sf.make("Pendulum-v1", 4, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("ours", SHIPPED.values(), ids=SHIPPED)
def test_a_copy_trains_compiles_saves_loads_and_resumes(ours, copy_of, capsys):
    def env():
        if ours is sf.SHAC:
            return sf.make(Pendulum(), 4, seed=0, requires_grad=True)
        return sf.make("CartPole-v1", 4, seed=0) if ours is sf.DQN else pendulums()

    cls, rows = copy_of(ours), []
    eager = tiny(cls, env(), compile=False).learn(64)
    assert_same(weights(eager), weights(small(ours.__name__, env()).learn(64)))
    agent = tiny(cls, env(), compile=True).learn(64, rows.append)
    assert rows[-1]["compile_seconds"] > 0 and "eagerly" not in capsys.readouterr().err
    agent.save("agent")
    loaded = sf.load("agent", env())
    assert type(loaded) is cls
    assert_same(weights(loaded.learn(64)), weights(agent.learn(64)))


def test_files_of_a_copy_load_as_the_copy_and_ours_as_ours(copy_of):
    classes = [sf.PPO, copy_of(sf.PPO), copy_of(sf.PPO, "another_ppo")]
    for index, cls in enumerate(classes):
        tiny(cls, pendulums()).save(str(index))
    assert [type(sf.load(str(index))) for index in range(3)] == classes


def test_a_class_is_found_after_its_module_is_renamed_and_a_tie_is_warned_of(copy_of):
    tiny(copy_of(sf.PPO), pendulums()).save("agent")
    del registry._DEFINED["my_ppo", "PPO"]
    with pytest.raises(sf.CheckpointError, match="your own 'PPO', from my_ppo"):
        sf.load("agent")
    renamed = copy_of(sf.PPO, "renamed")
    assert type(sf.load("agent")) is renamed
    last = copy_of(sf.PPO, "last")
    with pytest.warns(sf.SurefootWarning, match="renamed and last each define PPO"):
        assert type(sf.load("agent")) is last


@pytest.mark.slow
def test_a_run_folder_keeps_to_its_own_class(copy_of, capsys):
    mine = copy_of(sf.PPO)
    for name, cls in [("ours", sf.PPO), ("mine", mine)]:
        sf.train(tiny(cls, pendulums()), 32, name, progress=False)
        assert main(["resume", name, "--steps=64", "--quiet"]) == 0
        assert type(sf.load(name)) is cls and sf.load(name).steps == 64
    with pytest.raises(sf.CheckpointError, match="different run"):
        sf.train(tiny(sf.PPO, pendulums()), 96, "mine", progress=False)
    del registry._DEFINED["my_ppo", "PPO"]
    for command in ("eval", "resume"):
        assert main([command, "mine"]) == 2 and "--import" in capsys.readouterr().err
    Path("again.py").write_text(inspect.getsource(sys.modules[sf.PPO.__module__]))
    assert main(["resume", "mine", "--import=again.py", "--steps=96", "--quiet"]) == 0


def test_a_name_that_we_ship_later_stays_the_users_in_released_files(monkeypatch):
    from stored_agents import FIRST, users_algorithm

    from surefoot.runs import experiment

    monkeypatch.setattr(registry, "_DEFINED", dict(registry._DEFINED))
    theirs = users_algorithm()
    ours = type("TD3", (sf.SAC,), {"__module__": "surefoot.algorithms.td3"})
    monkeypatch.setitem(SHIPPED, "td3", ours)
    for key in [key for key, cls in registry._DEFINED.items() if key[1] == "TD3"]:
        if registry._DEFINED[key] not in (ours, theirs):
            del registry._DEFINED[key]
    assert type(sf.load(FIRST / "files/TD3.safetensors")) is theirs
    assert experiment.find_algorithm("td3") is theirs
    assert experiment.find_algorithm("td3", "surefoot") is ours


def test_a_subclass_may_use_any_attribute_name():
    class Crowded(sf.PPO):
        def build(self, networks):
            super().build(networks)
            self.state = self._state = self._stream = self._env = self.require_memory = 1

    agent = Crowded(pendulums(), sf.PPOConfig(n_steps=4, n_epochs=1)).learn(16)
    agent._state = agent.require_memory = 2
    agent.save("agent")
    loaded = sf.load("agent").learn(16)
    assert (loaded._state, loaded.require_memory) == (2, 2)


@pytest.mark.slow
def test_an_editor_knows_the_types_of_config_and_policy(tmp_path):
    Path("mine.py").write_text(
        "import surefoot as sf\n"
        "class Mine(sf.Agent[sf.SACConfig]):\n"
        "    def f(self) -> None:\n"
        "        reveal_type(self.config.tau)\n"
        "        reveal_type(self.policy.normalizer)\n"
    )
    cache = Path(sf.__file__).parents[2] / ".mypy_cache"
    command = ["-m", "mypy", "mine.py", "--config-file", cache.with_name("pyproject.toml")]
    result = subprocess.run(
        [sys.executable, *command, "--cache-dir", cache], capture_output=True, text=True
    )
    assert 'float"' in result.stdout and 'normalizer.Normalizer"' in result.stdout
    assert result.returncode == 0, result.stdout
