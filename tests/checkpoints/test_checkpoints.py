import collections
import dataclasses
import errno
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from doubles import Match
from helpers import assert_same, weights
from own_envs import Menu
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from small_agents import ON_ANY_ENGINE, small

import surefoot as sf
from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints import migrations

PATH = Path("agent é.safetensors")


@pytest.fixture
def saved():
    agent = small("PPO", sf.make("Pendulum-v1", 2, seed=0)).learn(32)
    agent.save(PATH)
    return agent


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_ANY_ENGINE)
@pytest.mark.parametrize(("task", "engine"), [("Pendulum-v1", "serial"), ("Hopper-v5", "native")])
def test_training_on_equals_never_having_stopped(name, task, engine):
    def agent():
        env = sf.make(task, 4, engine=engine, seed=0, max_episode_steps=13)
        return small(name, env, lr_schedule="linear", schedule_steps=1000)

    first = agent().learn(96)
    first.save(PATH)
    first.env.close()
    sf.load(PATH).save(PATH)  # an agent that has no env yet loses nothing either
    resumed, unbroken = sf.load(PATH).learn(96), agent().learn(192)
    assert_same(weights(resumed), weights(unbroken))
    assert resumed.steps == 192


@pytest.mark.slow
def test_another_process_gives_the_same_actions_for_observations_near_1000():
    env = sf.make(lambda: Match("box", "dict", offset=1000), 4, seed=0)
    agent = small("PPO", env, gamma=np.float32(0.5), n_epochs=np.int64(2)).learn(256)
    agent.save(PATH)
    obs = {key: value.tolist() for key, value in reversed(env.observe().items())}
    script = f"import surefoot as sf; print(sf.load({str(PATH)!r}).predict({obs}).tolist())"
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert json.loads(output.stdout) == agent.predict(obs).tolist()
    assert output.stderr == ""


def test_an_env_from_a_factory_must_be_passed_to_train_on():
    def env(count=2):
        return sf.make(lambda: gym.make("Pendulum-v1"), count, seed=0)

    agent = small("PPO", env(), use_sde=True).learn(32)
    agent.save(PATH)
    with pytest.raises(sf.ConfigError, match="env="):
        sf.load(PATH).learn(1)
    assert_same(weights(sf.load(PATH, env()).learn(32)), weights(agent.learn(32)))
    with pytest.warns(sf.SurefootWarning, match="new episodes"):
        assert sf.load(PATH, env(3)).learn(1).steps == 32 + 24
    with pytest.raises(sf.CheckpointError, match="observation_space"):
        sf.load(PATH, sf.make("CartPole-v1"))


def test_a_policy_alone_predicts_the_same(saved):
    saved.save("policy.safetensors", training_state=False)
    assert all(key.startswith("policy/") for key in load_file("policy.safetensors"))
    obs = saved.env.observe()
    assert_same(sf.load("policy.safetensors").predict(obs), saved.predict(obs))


def rewrite(change):
    content = checkpoint.read(PATH)
    change(content)
    checkpoint.write(PATH, content)


def test_nothing_that_a_checkpoint_names_is_imported(saved):
    rewrite(lambda content: content["env"]["arguments"].update(source="this:Pendulum-v1"))
    with pytest.raises(sf.ConfigError, match="env="):
        sf.load(PATH).learn(1)
    rewrite(lambda content: content.update(agent="this:Agent", owner="user", module="this"))
    with pytest.raises(sf.CheckpointError, match="Import the module"):
        sf.load(PATH)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content["config"].update(net_arch=[20_000, 20_000]),
        lambda content: content["config"].update(net_arch=[10**9, 10**9]),
        lambda content: content["config"].update(net_arch=[1] * 10**5),
        lambda content: content["env"].update(num_envs=10**13),
        lambda content: content["observation_space"].update(shape=[10**6, 10**6]),
        lambda content: content.pop("policy"),
    ],
)
def test_absurd_metadata_is_refused_before_anything_is_allocated(saved, change):
    rewrite(change)
    with torch.profiler.profile(profile_memory=True) as profile, pytest.raises(sf.CheckpointError):
        sf.load(PATH)
    assert max(event.cpu_memory_usage for event in profile.events()) < 2**20


def test_a_damaged_foreign_or_newer_file_gets_a_clear_error(saved):
    whole = PATH.read_bytes()
    flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
    for data in (
        b"",
        whole[:100],
        whole[:-1],
        flipped,
        whole.replace(b"0.99", b"0.98"),
        b"PK" * 99,
    ):
        Path("bad").write_bytes(data)
        with pytest.raises(sf.CheckpointError, match="damaged"):
            sf.load("bad")
    save_file({"x": torch.zeros(1)}, "foreign")
    with pytest.raises(sf.CheckpointError, match="not a Surefoot checkpoint"):
        sf.load("foreign")
    with safe_open(PATH, "pt") as file:
        save_file(load_file(PATH), "newer", {**file.metadata(), "version": "99"})
    with pytest.raises(sf.CheckpointError, match="Upgrade Surefoot"):
        sf.load("newer")
    with pytest.raises(sf.CheckpointError, match="no checkpoint file"):
        sf.load("missing")


def _archive(*names):
    with zipfile.ZipFile("other", "w") as archive:
        for name in names:
            archive.writestr(name, "")


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (lambda: _archive("data", "policy.pth", "_stable_baselines3_version"), "Stable-Baselines3"),
        (lambda: _archive("run/config.toml"), "a zip archive"),
        (lambda: torch.save({"x": torch.ones(1)}, "other"), "torch.save"),
        (lambda: Path("other").write_bytes(pickle.dumps({"x": 1})), "a pickle"),
        (lambda: Path("other").write_bytes(b"\x08\x0a\x12\x07pytorch"), "an ONNX model"),
    ],
)
def test_another_librarys_file_is_named(write, kind):
    write()
    with pytest.raises(sf.CheckpointError, match=kind) as raised:
        sf.load("other")
    assert "damaged" not in str(raised.value)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_an_agent_that_was_loaded_in_inference_mode_learns_on(name):
    agent = small(name, sf.make("Pendulum-v1", 2, seed=0)).learn(32)
    agent.save(PATH)
    with torch.inference_mode():
        loaded = sf.load(PATH), sf.load(PATH, sf.make("Pendulum-v1", 2))
    agent.learn(32)
    for each in loaded:
        assert_same(weights(each.learn(32)), weights(agent))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoreConfig(sf.PPOConfig):
    bonus: float = 0.0


class More(sf.PPO):
    pass


def test_a_subclass_that_was_given_a_larger_config_loads_with_it():
    More(sf.make("CartPole-v1"), MoreConfig(bonus=2.0)).save(PATH)
    assert sf.load(PATH).config == MoreConfig(bonus=2.0)


def test_a_full_disk_leaves_the_last_file_whole(saved, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = PATH.read_bytes()
    monkeypatch.setattr(checkpoint, "save_file", fill_the_disk)
    with pytest.raises(sf.CheckpointError, match="No space left"):
        saved.learn(1).save(PATH)
    assert PATH.read_bytes() == before and list(Path().iterdir()) == [PATH]


def test_any_plain_tree_comes_back():
    shared = torch.arange(6).view(2, 3).T
    content = {
        "a/b": shared,
        "a": {"b": torch.zeros(0), "c": shared},
        "keys": {1: (2**100, None), "$x": [-np.inf]},
    }
    checkpoint.write(PATH, content)
    read = checkpoint.read(PATH)
    assert_same(read["a/b"], shared)
    assert_same(read["a"], content["a"])
    assert read["keys"] == content["keys"]


class Decaying(sf.PPO):
    epsilon = 1.0


def test_a_subclasss_own_attributes_come_back():
    agent = Decaying(sf.make("CartPole-v1", 2))
    agent.epsilon, agent.sums, agent.last = 0.5, [torch.ones(2)], collections.deque([1, 2], 3)
    agent.save(PATH)
    loaded = sf.load(PATH)
    assert loaded.epsilon == 0.5 and loaded.last == agent.last and loaded.last.maxlen == 3
    assert any(x is loaded.sums[0] for x in loaded._training_state.inventory.tensors)


def test_env_kwargs_come_back_exactly_or_the_env_is_asked_for():
    gym.register("Table-v0", entry_point=lambda table: Match())
    table = {1: (2, 3.0)}
    small("PPO", sf.make("Table-v0", env_kwargs={"table": table})).save(PATH)
    assert sf.load(PATH).env.call("spec")[0].kwargs == {"table": table}
    small("PPO", sf.make("Table-v0", env_kwargs={"table": np.ones(1)})).save(PATH)
    with pytest.raises(sf.ConfigError, match="env="):
        sf.load(PATH).learn(1)
    del gym.registry["Table-v0"]


def test_a_policy_alone_loads_where_its_replay_buffer_would_not_fit():
    agent, obs = small("SAC", sf.make("Pendulum-v1")), torch.ones(3)
    agent.save(PATH, training_state=False)
    rewrite(lambda content: content["config"].update(buffer_size=10**12))
    assert_same(sf.load(PATH).predict(obs), agent.predict(obs))


def test_a_policy_of_version_2_goes_on_ignoring_an_entry_called_action_mask():
    agent = sf.PPO(sf.make(lambda: Menu("entry")), sf.PPOConfig(mask_actions=False))
    agent.save("agent")
    content = checkpoint.read("agent")
    del content["config"]["mask_actions"]
    assert migrations.settings_meant(content) == {"mask_actions": False}
    assert sf.load("agent").predict({"observation": [0, 0], "action_mask": [0] * 6}) in range(2, 8)
