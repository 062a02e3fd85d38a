"""Two real processes under torchrun, on loopback."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import SUPPORT, assert_same, weights
from stored_agents import RELEASES

import surefoot as sf
from surefoot.runs.metrics import read_rows

KEEPS_ITS_RECIPE = """
import os, pathlib
from surefoot.runs.launch import resolve_for

rank = os.environ["RANK"]
flags = dict(steps=32, n_steps=8, batch_size=16, net_arch=[4], compile=False)
run = resolve_for(f"seen-by-{rank}", dict(algorithm="ppo", task="HalfCheetah-v5", **flags))
pathlib.Path(f"gamma-{rank}").write_text(str(run["gamma"]))
"""

EVERY_AGENT = """
import os, torch, surefoot as sf
from small_agents import small
from helpers import SUPPORT, weights
from jax_doubles import Pendulum
rank, results = os.environ["RANK"], {}
for name in ["PPO", "SAC", "Sunrise", "SHAC"]:
    source = Pendulum() if name == "SHAC" else "Pendulum-v1"
    env = sf.make(source, 2, seed=0, requires_grad=name == "SHAC")
    options = {"compile": True, "target_kl": 0.001, "lr_schedule": "adaptive"}
    agent = small(name, env, seed=None, **(options if name == "PPO" else {}))
    agent.learn(10**6, lambda metrics: rank == "0" or metrics["steps"] < 96)  # one rank stops all
    results[name] = {"weights": weights(agent), "obs": env.observe(), "steps": agent.steps}
agent = small("PPO", sf.make("Pendulum-v1", 2, seed=0), optimizer="soap", n_epochs=20).learn(96)
results["SOAP"] = {"weights": weights(agent), "obs": agent.env.observe(), "steps": agent.steps}
network = torch.nn.Sequential(torch.nn.Linear(3, 3))
network.register_buffer("constant", torch.rand(3))
sf.PPO(sf.make("Pendulum-v1"), networks={"actor": network}).learn(0)
torch.save(network.constant, f"constant{rank}.pt")
torch.save(results, f"rank{rank}.pt")
"""

KILLED = """
import os, signal, sys, surefoot as sf
from small_agents import small
def maybe_die(metrics):
    first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if sys.argv[1] == "killed" and first and os.environ["RANK"] == "1" and metrics["steps"] == 160:
        os.kill(os.getpid(), signal.SIGKILL)
    if not first:
        open("resumed", "a").write(f"{metrics['steps']} ")
agent = small("SAC", sf.make("Hopper-v5", 4, seed=0))
sf.train(agent, 256, sys.argv[1], callback=maybe_die, save_every=0, log_every=1, progress=False)
"""


def torchrun(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--max-restarts=1",
    ]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        **os.environ,
        "PYTHONPATH": str(SUPPORT),
        "GLOO_SOCKET_IFNAME": loopback,
    }
    result = subprocess.run(
        [*launcher, *arguments], env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_ranks_see_different_steps_and_keep_identical_weights():
    Path("script.py").write_text(EVERY_AGENT)
    torchrun("script.py")
    first, second = torch.load("rank0.pt"), torch.load("rank1.pt")
    assert_same(torch.load("constant0.pt"), torch.load("constant1.pt"))
    for name, result in first.items():
        assert result["steps"] == second[name]["steps"] == 96
        assert not torch.equal(result["obs"], second[name]["obs"])
        for own in (result["weights"], second[name]["weights"]):  # what each rank keeps to itself
            own.pop("replay", None)
            own.get("reward_normalizer", {}).pop("running_return", None)
        assert_same(result["weights"], second[name]["weights"])
        assert result["weights"]["policy"]["normalizer.moments.0.count"] == 96


@pytest.mark.slow
def test_a_killed_rank_restarts_from_the_checkpoint_and_ends_the_same():
    Path("script.py").write_text(KILLED)
    torchrun("script.py", "unbroken")
    torchrun("script.py", "killed")
    assert min(map(int, Path("resumed").read_text().split())) == 160
    assert_same(weights(sf.load("killed")), weights(sf.load("unbroken")))
    assert [row["steps"] for row in read_rows(Path("killed/metrics.csv"))] == list(
        range(32, 257, 32)
    )


@pytest.mark.slow
def test_a_rank_that_cannot_see_the_folder_keeps_its_recipe_too():
    shutil.copytree(RELEASES / "f70b393/files/recipe", "seen-by-0")
    Path("script.py").write_text(KEEPS_ITS_RECIPE)
    torchrun("script.py")
    assert Path("gamma-0").read_text() == Path("gamma-1").read_text() == "0.98"


@pytest.mark.slow
def test_the_command_line_runs_as_it_is():
    torchrun("-m", "surefoot", "train", "ppo", "CartPole-v1", "--steps=1024", "--quiet")
    (run,) = Path("runs").iterdir()
    assert sf.load(run).steps == 1024
