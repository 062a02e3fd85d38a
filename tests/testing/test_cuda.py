"""What only a real CUDA device can show: streams, waits for the host, CUDA graphs and Triton."""

import contextlib
import gc
import os
import subprocess
import sys

import jax
import pytest
import torch
from doubles import Match
from goals import Bits, Trail
from helpers import assert_same, weights
from jax_doubles import Pendulum
from legged import PAWS, quadruped
from small_agents import small

import surefoot as sf
from surefoot.cli.main import main
from surefoot.compiling import cuda_graphs, toolchain

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda")]

CUDA = torch.device("cuda", 0)
SOURCES = {
    "box": lambda: lambda: Match("box", "dict"),
    "choice": lambda: lambda: Match("discrete", "dict"),
    "choices": lambda: lambda: Match("multidiscrete", "discrete"),
    "image": lambda: lambda: Match("discrete", "image"),
    "bits": lambda: Bits,
    "trail": lambda: Trail,
    "jax": Pendulum,
    "robot": lambda: sf.robots.Joystick(quadruped(), PAWS),
}


@contextlib.contextmanager
def no_sync():
    """PyTorch raises on any wait for the GPU, and JAX on any transfer to the host."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        with jax.transfer_guard_device_to_host("disallow_explicit"):
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_bridge_waits_for_a_late_write_and_is_safe_from_the_next():
    double = jax.jit(lambda x: 2 * x)
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            x, results = torch.zeros(2**22, device=CUDA), []
            for value in range(20):
                torch.cuda._sleep(2_000_000)  # the write below lands a millisecond late
                results.append(sf.bridge.to_torch(double(sf.bridge.to_jax(x.fill_(value)))))
                x.fill_(-1)
            assert [y.unique().tolist() for y in results] == [[2 * i] for i in range(20)]


@pytest.mark.parametrize("gradients", [False, True])
def test_a_jax_step_never_waits_for_the_host_and_defers_its_errors(gradients):
    env = sf.make(Pendulum(), 8, device=CUDA, seed=0, requires_grad=gradients, max_episode_steps=5)
    env = sf.transforms.TimeLimit(
        sf.transforms.FlattenObservation(sf.transforms.FrameStack(env, 2)), 3
    )
    policy = torch.nn.Linear(4, 1).to(CUDA)
    env.rollout(4, policy)
    obs = env.detach()
    with no_sync():
        for _ in range(10):
            obs = env.step(policy(obs)).obs
        env.step(policy(obs) * torch.nan)
    with no_sync(), pytest.raises(RuntimeError, match="synchroniz"):
        obs.sum().item()  # the guard itself works
    with pytest.raises(sf.ActionError, match="NaN"):
        env.check()


def test_gradients_through_a_simulator_are_those_on_the_cpu():
    gradients = []
    for device in ("cpu", CUDA):
        env = sf.make(Pendulum(), 8, device=device, seed=0, requires_grad=True, max_episode_steps=5)
        weight = torch.tensor([[0.3], [-0.2]], device=device, requires_grad=True)
        env.rollout(12, lambda obs, w=weight: (obs @ w).tanh()).reward.sum().backward()
        gradients.append(weight.grad.cpu())
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("name", "source", "settings", "triton"),
    [
        ("PPO", "jax", {}, True),
        ("PPO", "jax", {}, False),
        ("PPO", "box", {"use_sde": True, "lr_schedule": "adaptive", "target_kl": 0.02}, True),
        ("PPO", "box", {"recurrent": "lstm", "recurrent_size": 8, "sequence_length": 4}, True),
        ("PPO", "choices", {}, True),
        ("PPO", "image", {}, True),
        ("PPO", "robot", {"symmetry": True, "actor_keys": ["state"]}, True),
        ("Distill", "box", {}, True),
        ("SAC", "jax", {}, True),
        ("SAC", "trail", {"her": True, "n_steps": 1}, True),
        ("Sunrise", "jax", {}, True),
        ("XQC", "box", {}, True),
        ("XQC", "box", {}, False),
        ("DQN", "choice", {}, True),
        ("DQN", "image", {}, True),
        ("DQN", "bits", {"her": True, "n_steps": 1}, True),
        ("SHAC", "jax", {}, True),
    ],
)
def test_cuda_graphs_equal_eager_code_never_wait_and_resume_exactly(
    name, source, settings, triton, monkeypatch, capsys
):
    def env():
        options = {"workers": 1} if source == "robot" else {"requires_grad": name == "SHAC"}
        return sf.make(SOURCES[source](), 4, device=CUDA, seed=0, **options)

    def guarded(self, *tensors):
        with no_sync():
            replays.append(self)
            return replay(self, *tensors)

    replays, replay = [], cuda_graphs.Replay.__call__
    monkeypatch.setattr(cuda_graphs.Replay, "__call__", guarded)
    if not triton:
        monkeypatch.setattr(toolchain, "obstacle", lambda device: "Triton is not installed")
    agent = small(name, env(), compile=True, **settings).learn(64)
    agent.save("agent")
    replays.clear()
    after = weights(agent.learn(64))
    assert len(replays) >= 8
    assert capsys.readouterr().err.count("because") == (not triton)
    assert_same(weights(sf.load("agent", env()).learn(64)), after)
    eager = small(name, env(), **settings).learn(128)
    torch.testing.assert_close(after, weights(eager), rtol=1e-3, atol=1e-4)


def test_cuda_graphs_draw_new_noise_and_learn():
    env = sf.make(lambda: Match("box", "vector"), 16, device=CUDA, seed=0)
    settings = {"batch_size": 64, "n_epochs": 4, "learning_rate": 3e-3, "log_std_init": -1.5}
    agent = small("PPO", env, compile=True, **settings)
    assert sf.evaluate(agent.learn(8000), env, 32).mean > 0.9


def test_a_replay_gets_what_another_wrote():
    x = torch.zeros(2, device=CUDA)
    write = cuda_graphs.Replay(lambda: [x.add_(1)], [], CUDA)
    read = cuda_graphs.Replay(lambda given: [given * 10], [x.clone()], CUDA)
    seen = [(write(), read(x))[1][0] for _ in range(3)]
    assert torch.stack(seen)[:, 0].tolist() == [10, 20, 30]


def test_a_failed_capture_leaves_the_stream_and_the_generator_usable():
    stream = torch.cuda.current_stream()
    with pytest.raises(RuntimeError):
        cuda_graphs.CudaGraph(lambda: [torch.randn(2, device=CUDA).nonzero()], CUDA)
    assert torch.cuda.current_stream() == stream
    assert torch.randn(100, device=CUDA).std() > 0.5
    assert small("PPO", sf.make("Pendulum-v1", 4, device=CUDA), compile=True).learn(64).steps == 64


def test_the_cards_memory_stays_flat_over_steps_and_over_agents():
    def in_use():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    after_each = []
    for _ in range(4):
        agent = small("SAC", sf.make(Pendulum(), 4, device=CUDA), compile=True).learn(128)
        early = in_use()
        agent.learn(1024)
        assert in_use() <= early + 2**22
        del agent
        after_each.append(in_use())
    assert after_each[-1] <= after_each[0] + 2**22


def test_a_run_from_a_gpu_goes_on_there_and_on_a_machine_with_none():
    train = ["train", "sac", "Pendulum-v1", "--device=cuda", "--seed=0", "--quiet"]
    train += ["--learning-starts=40", "--no-compile"]
    assert main([*train, "--steps=160", "--out=unbroken"]) == 0
    assert main([*train, "--steps=80", "--out=run"]) == 0
    assert main(["resume", "run", "--steps=160", "--quiet"]) == 0
    assert_same(weights(sf.load("run")), weights(sf.load("unbroken")))
    script = "import surefoot as sf; assert sf.load('run').learn(8).device.type == 'cpu'"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script], env=hidden, check=True)
