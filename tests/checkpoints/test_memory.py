"""A replay buffer is never in memory twice, and a policy loads where training would not fit."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_same
from small_agents import small

import surefoot as sf
from surefoot.bridge import host
from surefoot.checkpoints import file as checkpoint
from surefoot.core import machine

PEAKS = """
import json, re, sys, zlib
from pathlib import Path
import gymnasium as gym, numpy as np, surefoot as sf

class Wide(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (128,)), gym.spaces.Box(-1, 1, (1,))
    def reset(self, *, seed=None, options=None): return np.zeros(128, np.float32), {}
    def step(self, action): return np.zeros(128, np.float32), 0.0, False, False, {}

def new(rows):
    config = sf.SACConfig(buffer_size=rows, net_arch=(8,), compile=False)
    return sf.SAC(sf.make(Wide, seed=0), config, seed=0)

def fill(agent, rows):
    rollout = sf.tree.map(lambda x: x.expand(1000, *x.shape[1:]).clone(), agent.collect(1))
    for _ in range(rows // 1000):
        rollout.obs.uniform_()
        agent.replay.add(rollout)

def digest(agent):
    columns = agent.replay.get_extra_state()["columns"].values()
    return [zlib.crc32(column.numpy().data) for column in columns]

def resident(kind):
    return 1024 * int(re.search(kind + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

def growth(work):
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    result = work()
    return (resident("VmHWM") - before) / size, result

def train(agent, out):
    sf.train(agent, 1, out, progress=False)
    return agent

rows, peaks = int(sys.argv[1]), {}
sf.load(train(new(1000), "warm") and "warm")  # so that nothing is imported while we measure
agent = new(rows)
fill(agent, int(0.99 * rows))
size, expected = 0.99 * agent.replay.nbytes, digest(train(agent, "run"))
peaks["save"], _ = growth(lambda: agent.save("a"))
peaks["load"], loaded = growth(lambda: sf.load("a"))
peaks["resume"], resumed = growth(lambda: train(new(rows), "run"))
held = Path("/proc/self/maps").read_text().split()
held += [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
assert str(Path("a").resolve()) not in held
Path("a").write_bytes(b"")
assert digest(loaded) == digest(resumed) == expected
print(json.dumps(peaks))
"""


@pytest.mark.slow
def test_saving_loading_and_resuming_take_at_most_a_tenth_more_memory():
    command = [sys.executable, "-c", PEAKS, "100000"]
    peaks = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert peaks["save"] < 0.1 and 0.9 < peaks["load"] < 1.1 and 0.9 < peaks["resume"] < 1.1


def test_a_tensor_left_in_its_file_is_checked_and_reads_like_any_other(device):
    column = torch.arange(700_001 * 3, dtype=torch.int32).view(-1, 3)
    checkpoint.write("a", {"_extra_state": {"columns": {"x": column}}})
    stored = checkpoint.read("a")["_extra_state"]["columns"]["x"]
    checkpoint.write("a", {"_extra_state": {"columns": {"x": stored}}})
    target = torch.zeros_like(column, device=device)
    assert_same(target.copy_(stored).cpu(), column)
    assert_same(torch.cat([stored, stored])[len(column) :], column)
    assert_same(pickle.loads(pickle.dumps(stored)), column)
    Path("a").write_bytes(Path("a").read_bytes()[:-1] + b"!")
    with pytest.raises(sf.CheckpointError, match="checksum"):
        checkpoint.read("a")


def shrink_the_machine(monkeypatch):
    for module in (machine, host):
        monkeypatch.setattr(module, "host_memory", lambda: 2**27)


@pytest.mark.parametrize(
    "make",
    [
        lambda env: small("PPO", env, n_steps=100_000),
        lambda env: small("PPO", env, net_arch=(2500, 2500), critic_net_arch=(8,)),
        lambda env: small("Sunrise", env, batch_size=100_000),
        lambda env: small("SAC", env, buffer_size=10**7).learn(32),
    ],
)
def test_a_policy_alone_predicts_where_training_would_not_fit(make, monkeypatch):
    agent, obs = make(sf.make("Pendulum-v1", 4)), torch.ones(3)
    agent.save("a", training_state=False)
    shrink_the_machine(monkeypatch)
    loaded = sf.load("a")
    assert_same(loaded.predict(obs), agent.predict(obs))
    assert loaded.config == agent.config
    with pytest.raises(sf.TooLargeError, match="can predict here, but not train"):
        loaded.learn(1)
    loaded.save("b")
    assert_same(sf.load("b").predict(obs), agent.predict(obs))


class Hoarding(sf.PPO):
    def build(self, networks):
        super().build(networks)
        self.hoard = torch.empty(2**28)


def test_what_loading_must_allocate_and_cannot_is_refused(monkeypatch):
    env = sf.make("Pendulum-v1", 4)
    Hoarding(env).save("own tensor", training_state=False)
    small("SAC", env, buffer_size=10**7).save("whole")
    shrink_the_machine(monkeypatch)
    for path in ("own tensor", "whole"):
        with pytest.raises(sf.CheckpointError, match="too large to load here"):
            sf.load(path)
