"""Two real processes under torchrun, on loopback.

Starting them is slow, so one job does the work of every test. This file is also its script.
"""

import csv
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import SUPPORT, assert_same, weights
from small_agents import small

import surefoot as sf

pytestmark = pytest.mark.slow

RANK = os.environ.get("RANK")
OLD_RUN = SUPPORT.parent / "release/f70b393/files/recipe"
ITS_COMMAND = (
    "train ppo HalfCheetah-v5 --num-envs=2 --steps=32 --n-steps=8 --batch-size=16 --net-arch=4 "
    "--no-compile --quiet --seed=0"
)


def command_line(command):
    """What `torchrun -m surefoot` does in each process."""
    with mock.patch("sys.argv", ["surefoot", *command.split()]), pytest.raises(SystemExit) as end:
        runpy.run_module("surefoot", run_name="__main__")
    assert not end.value.code


def repeat_the_old_runs_command():
    with mock.patch.object(sf.PPO, "build", autospec=True, side_effect=sf.PPO.build) as build:
        command_line(f"{ITS_COMMAND} --out=seen-by-{RANK}")
    Path(f"gamma-{RANK}").write_text(str(build.call_args.args[0].config.gamma))


def train_every_agent():
    from jax_doubles import Pendulum

    results = {}
    for label, name, options in [
        ("PPO", "PPO", {"compile": True, "target_kl": 0.001, "lr_schedule": "adaptive"}),
        ("SOAP", "PPO", {"optimizer": "soap", "n_epochs": 20}),
        *((name, name, {}) for name in ("SAC", "Sunrise", "SHAC")),
    ]:
        source = Pendulum() if name == "SHAC" else "Pendulum-v1"
        env = sf.make(source, 2, seed=0, requires_grad=name == "SHAC")
        agent = small(name, env, seed=None, **options)
        agent.learn(10**6, lambda metrics: RANK == "0" or metrics["steps"] < 96)  # one stops all
        results[label] = {"weights": weights(agent), "obs": env.observe(), "steps": agent.steps}
    torch.save(results, f"rank{RANK}.pt")


def begin_with_a_random_constant():
    network = torch.nn.Sequential(torch.nn.Linear(3, 3))
    network.register_buffer("constant", torch.rand(3))
    sf.PPO(sf.make("Pendulum-v1"), networks={"actor": network}).learn(0)
    torch.save(network.constant, f"constant{RANK}.pt")


def train_hopper(out, callback=None, save_every=0):
    agent = small("SAC", sf.make("Hopper-v5", 4, seed=0))
    sf.train(agent, 96, out, callback=callback, save_every=save_every, log_every=1, progress=False)


def kill_rank_1(metrics):
    if RANK == "1" and metrics["steps"] == 64:
        os.kill(os.getpid(), signal.SIGKILL)


def note_steps(metrics):
    with open("resumed", "a") as file:
        file.write(f"{metrics['steps']} ")


def work():
    if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        train_hopper("killed", note_steps, save_every=60)
        return
    repeat_the_old_runs_command()  # first, since the command line must start the group itself
    command_line("train ppo CartPole-v1 --steps=1024 --quiet")
    train_every_agent()
    begin_with_a_random_constant()
    train_hopper("unbroken", save_every=60)
    Path(f"reached-the-kill-{RANK}").touch()
    train_hopper("killed", kill_rank_1)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The folder in which `work` has run."""
    folder = tmp_path_factory.mktemp("torchrun")
    shutil.copytree(OLD_RUN, folder / "seen-by-0")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={port}", __file__]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "PYTHONPATH": str(SUPPORT), "GLOO_SOCKET_IFNAME": loopback}
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stderr
    assert len(list(folder.glob("reached-the-kill-*"))) == 2, result.stderr  # no earlier restart
    return folder


def test_ranks_see_different_steps_and_keep_identical_weights(job):
    first, second = torch.load(job / "rank0.pt"), torch.load(job / "rank1.pt")
    assert_same(torch.load(job / "constant0.pt"), torch.load(job / "constant1.pt"))
    for name, result in first.items():
        assert result["steps"] == second[name]["steps"] == 96
        assert not torch.equal(result["obs"], second[name]["obs"])
        for own in (result["weights"], second[name]["weights"]):  # what each rank keeps to itself
            own.pop("replay", None)
            own.get("reward_normalizer", {}).pop("running_return", None)
        assert_same(result["weights"], second[name]["weights"])
        assert result["weights"]["policy"]["normalizer.moments.0.count"] == 96


def test_a_killed_rank_restarts_from_the_checkpoint_and_ends_the_same(job):
    assert min(map(int, (job / "resumed").read_text().split())) == 64
    assert_same(weights(sf.load(job / "killed")), weights(sf.load(job / "unbroken")))
    rows = csv.DictReader((job / "killed/metrics.csv").read_text().splitlines())
    assert [float(row["steps"]) for row in rows] == [32, 64, 96]


def test_a_rank_that_cannot_see_the_folder_keeps_its_recipe_too(job):
    assert (job / "gamma-0").read_text() == (job / "gamma-1").read_text() == "0.98"


def test_the_command_line_runs_as_it_is(job):
    (run,) = (job / "runs").iterdir()
    assert sf.load(run).steps == 1024


if __name__ == "__main__":
    work()
