"""Machines that the tests do not run on, as far as a mock can stand for them."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from gymnasium.spaces import Box
from helpers import assert_same, weights
from small_agents import small

import surefoot as sf
from surefoot.agents.state import threads_for
from surefoot.bridge import host, jax_setup
from surefoot.compiling import toolchain
from surefoot.core import machine
from surefoot.engines import mujoco as rendering
from surefoot.runs import build

GIB = 2**30
CONTAINERS = {
    "cgroup 2": ("0::/", {"memory.max": GIB}),
    "a job within a limited group": (
        "0::/slurm/job",
        {"slurm/job/memory.max": "max", "slurm/memory.max": GIB},
    ),
    "cgroup 1": (
        "4:cpu,cpuacct:/docker/1f\n3:memory:/docker/1f",
        {"memory/memory.limit_in_bytes": GIB},
    ),
}


@pytest.fixture
def container(request, monkeypatch):
    """Two cores, on a host with 64."""
    membership, limits = CONTAINERS[getattr(request, "param", "cgroup 2")]
    for name, text in {"membership": membership, **limits}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUPS", Path())
    monkeypatch.setattr(machine, "_MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(machine, "visible_cores", lambda: 64)
    monkeypatch.setattr("loky.cpu_count", lambda: 2)
    for cached in ("_cores_among", "host_memory"):
        monkeypatch.setattr(machine, cached, getattr(machine, cached).__wrapped__)


@pytest.mark.parametrize("container", CONTAINERS, indirect=True)
def test_a_containers_limits_count_and_not_its_hosts(container):
    assert (machine.cores(), machine.host_memory()) == (2, GIB)


def test_threads_and_workers_keep_to_a_containers_cores(container, monkeypatch):
    with sf.make("CartPole-v1", 6, engine="parallel") as env:
        assert len(env._root._runner._workers) == 2
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", (counts := []).append)
    with threads_for(10**12), mock.patch.dict(os.environ):
        jax_setup._keep_to_our_share.__wrapped__(mock.MagicMock())
        assert os.environ["PJRT_NPROC"] == "2"
    assert counts == [2, 64]


def test_without_control_groups_all_memory_counts(container):
    Path("membership").unlink()
    assert machine.host_memory() > GIB


@pytest.mark.parametrize(
    ("gpus", "chosen", "visible"), [(4, "all", "2"), (1, "all", "all"), (4, "0", "0")]
)
def test_under_torchrun_jax_opens_only_the_ranks_own_gpu(gpus, chosen, visible, monkeypatch):
    jax, name = jax_setup.import_jax(), "jax_cuda_visible_devices"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    try:
        jax.config.update(name, chosen)
        jax_setup._keep_to_our_share.__wrapped__(jax)
        assert jax.config.values[name] == visible
    finally:
        jax.config.update(name, "all")


def test_auto_passes_over_a_gpu_whose_driver_is_too_old(monkeypatch, capsys):
    def zeros(*shape, device):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(host, "present_devices", lambda: [host.CPU, torch.device("cuda", 0)])
    monkeypatch.setattr(torch, "zeros", zeros)
    assert host.resolve_device("auto") == host.CPU
    (line,) = capsys.readouterr().err.splitlines()
    assert "using the CPU" in line and "driver on your system is too old" in line


@pytest.mark.parametrize(("device", "stored"), [("cuda:1", "cuda:1"), ("cuda:0", "cuda")])
def test_a_run_records_the_gpu_that_it_was_given(device, stored, monkeypatch):
    agent = small("PPO", sf.make("CartPole-v1", 2))
    monkeypatch.setattr(agent, "device", torch.device(device))
    assert build.describe(agent, 1)["device"] == stored


def test_replay_is_uniform_where_a_draw_has_few_bits(monkeypatch):
    def through_a_float32(high, size, device):
        return (torch.rand(size).double() * high).long().to(device)

    device, space = sf.testing.simulated_accelerator(), Box(0, 9, (1,))
    buffer = sf.ReplayBuffer(64, space, space).to(device)
    buffer._empty = False
    torch.manual_seed(0)
    monkeypatch.setattr(torch, "randint", through_a_float32)
    counts = buffer._random_below(torch.tensor(64).to(device), 64_000).cpu().bincount(minlength=64)
    assert counts.min() > 850 and counts.max() < 1150


NO_DISTRIBUTED = """
import torch, surefoot as sf
agent = sf.PPO(sf.make("CartPole-v1", 2), sf.PPOConfig(n_steps=8, n_epochs=1))
torch.distributed.is_available = lambda: False
del torch.distributed.is_initialized, torch.distributed.get_world_size
sf.train(agent, 32, "run", progress=False)
"""


@pytest.mark.slow
def test_a_torch_with_no_distributed_trains():
    subprocess.run([sys.executable, "-c", NO_DISTRIBUTED], check=True)
    assert sf.load("run").steps == 32


@pytest.fixture
def held(monkeypatch):
    """Names of files that, as on Windows while they are open, cannot be replaced."""
    names, replace = [], os.replace

    def guarded(new, path):
        if Path(path).name in names and Path(path).exists():
            raise PermissionError(13, "Access is denied")
        replace(new, path)

    monkeypatch.setattr(os, "replace", guarded)
    monkeypatch.setattr("surefoot.core.files.time", mock.Mock())
    return names


@pytest.mark.parametrize("closed", [False, True])
def test_a_checkpoint_that_is_held_open_ends_no_run_and_loses_nothing(closed, held):
    def close_it(metrics):
        if closed and metrics["steps"] == 64:
            held.clear()

    agent = small("PPO", sf.make("CartPole-v1", 2, seed=0))
    held.append("checkpoint.safetensors")
    with pytest.warns(sf.SurefootWarning, match="Close what has the old one open") as warnings:
        sf.train(agent, 80, "run", callback=close_it, save_every=0, progress=False)
    rescued = Path("run/checkpoint.rescued.safetensors")
    assert len(warnings) == 1 and rescued.exists() != closed
    assert_same(weights(sf.load("run" if closed else rescued)), weights(agent))


def test_a_file_that_is_held_for_a_moment_is_replaced(held, monkeypatch):
    agent = small("PPO", sf.make("CartPole-v1", 2, seed=0))
    agent.save("agent")
    held.append("agent")
    monkeypatch.setattr("surefoot.core.files.time", mock.Mock(sleep=lambda _: held.clear()))
    agent.learn(16).save("agent")
    assert sf.load("agent").steps == 16 and os.listdir() == ["agent"]


@pytest.mark.parametrize(
    ("platform", "compiler", "pictures"),
    [("win32", "Visual Studio", "graphics driver"), ("darwin", "xcode-select", "desktop")],
)
def test_advice_is_for_the_system_at_hand(platform, compiler, pictures, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(toolchain, "shutil", mock.Mock(which=lambda name: None))
    monkeypatch.setattr(rendering, "subprocess", mock.Mock())
    for module in (toolchain, rendering):
        monkeypatch.setattr(module, "sys", mock.Mock(platform=platform))
    assert compiler in toolchain.obstacle(host.CPU)
    with pytest.raises(sf.DependencyError, match=pictures) as error:
        rendering.gl_backend.__wrapped__()
    assert "apt-get" not in str(error.value)
