"""All that stands between a compiled function and a CUDA graph, on a stand-in and on mocks."""

import contextlib
from unittest import mock

import pytest
import torch
from captures import StrictCapture
from doubles import Match
from goals import Trail
from helpers import assert_same, weights
from jax_doubles import Pendulum
from legged import PAWS, quadruped
from scripted import both_ways
from small_agents import SMALL, small

import surefoot as sf
from surefoot.agents import distributed
from surefoot.compiling import cuda_graphs, matmul, toolchain

CPU = torch.device("cpu")


@pytest.fixture
def captured(monkeypatch):
    """The CPU has CUDA graphs, and like a Windows machine, no Triton."""
    monkeypatch.setitem(cuda_graphs.RECORDERS, "cpu", StrictCapture)
    monkeypatch.setattr(StrictCapture, "replays", 0)
    monkeypatch.setattr(toolchain, "obstacle", lambda device: "Triton is not installed")
    monkeypatch.setattr(matmul, "_applies", lambda: False)


def test_the_stand_in_runs_nothing_when_it_captures_and_no_python_when_it_replays():
    total, calls = torch.zeros(2), []

    def run():
        calls.append(None)
        return [total.add_(len(calls)) * 2]

    capture = StrictCapture(run, CPU)
    assert total.tolist() == [0, 0] and capture.outputs[0].isnan().all()
    version = total._version
    for _ in range(3):
        capture.replay()
    assert (len(calls), total.tolist(), capture.outputs[0].tolist()) == (1, [3, 3], [6, 6])
    assert total._version == version
    total.data = torch.zeros(2)  # other memory, of which the graph knows nothing
    capture.replay()
    assert (total.tolist(), capture.outputs[0].tolist()) == ([0, 0], [8, 8])


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        torch.nonzero,
        torch.Tensor.tolist,
        torch.unique,
    ],
)
def test_the_stand_in_refuses_a_read_by_the_host(read):
    x = torch.ones(3)
    with pytest.raises(RuntimeError, match="makes the host wait"):
        StrictCapture(lambda: [read(x)], CPU)


def test_a_replay_gets_values_that_were_written_unseen_and_outlives_a_release(captured):
    """As another graph's replay writes them: with no move of the tensor's version."""
    replay, x = cuda_graphs.Replay(lambda x: [x + 1], [torch.zeros(2)], CPU), torch.ones(2)
    (first,) = replay(x)
    x.numpy().fill(2)
    (second,) = replay(x)
    cuda_graphs.release()
    assert [y.tolist() for y in (first, second, *replay(x * 2))] == [[2, 2], [3, 3], [5, 5]]


def env_for(name, settings):
    if name == "SHAC":
        return sf.make(Pendulum(), 4, seed=0, requires_grad=True)
    if settings.get("symmetry"):
        return sf.make(sf.robots.Joystick(quadruped(), PAWS), 4, seed=0, workers=1)
    if settings.get("her"):
        return sf.make(Trail, 4, seed=0)
    return sf.make(lambda: Match("discrete" if name == "DQN" else "box", "dict"), 4, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[(name, {}) for name in SMALL if name not in ("PPO", "SAC")],
        ("PPO", {"recurrent": "lstm", "recurrent_size": 8, "sequence_length": 2}),
        ("PPO", {"use_sde": True, "lr_schedule": "adaptive", "target_kl": 0.02}),
        ("PPO", {"symmetry": True, "optimizer": "soap"}),
        ("SAC", {"her": True, "n_steps": 1}),
    ],
)
def test_every_algorithm_replays_as_it_runs_eagerly_and_resumes(name, settings, captured, capsys):
    eager = small(name, env_for(name, settings), **settings).learn(128)
    agent = small(name, env_for(name, settings), compile=True, **settings).learn(64)
    agent.save("agent")
    before = StrictCapture.replays
    torch.testing.assert_close(weights(agent.learn(64)), weights(eager), rtol=1e-4, atol=1e-5)
    assert StrictCapture.replays - before >= 8
    said = capsys.readouterr().err
    assert said.count("because Triton is not installed") == 1 == said.count("because")
    resumed = sf.load("agent", env_for(name, settings)).learn(64)
    assert_same(weights(resumed), weights(agent))


def test_a_function_that_cannot_be_recorded_still_runs_and_says_so(captured, monkeypatch, capsys):
    def failing(run, device):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setitem(cuda_graphs.RECORDERS, "cpu", failing)
    both_ways(lambda a: setattr(a, "f", a.compiled(torch.exp)), lambda a, _: a.f(torch.randn(2)))
    assert "with no CUDA graph, because recording it failed" in capsys.readouterr().err


def test_a_tensor_that_moves_is_followed_and_replays_go_on(captured):
    def setup(agent):
        agent.total = torch.zeros(2)
        agent.f = agent.compiled(lambda x, y: agent.total.add_(x + y) * 2)

    def script(agent, index):
        if index == 3:
            agent.total, agent.old = agent.total + 10, [agent.total]
        replays.append(StrictCapture.replays)
        return agent.f(torch.randn(4)[::2], wide.expand(2)), agent.total

    replays, wide = [], torch.ones(1)
    both_ways(setup, script, 6)
    assert replays[-2] + 1 == replays[-1] and replays[-3] == replays[-2]


class FakeCuda:
    """Enough of `torch.cuda` to see which device and stream are current."""

    def __init__(self):
        self.now, self.begun = {"device": 0, "stream": "the user's"}, []
        self.synchronize = mock.Mock()
        self.Stream = lambda device: f"new on {device}"
        self.device = lambda device: mock.patch.dict(self.now, device=device.index)
        self.stream = lambda stream: mock.patch.dict(self.now, stream=stream)

    def CUDAGraph(self):
        graph = mock.Mock()
        graph.capture_begin = lambda **_: self.begun.append(dict(self.now))
        graph.capture_end = self.end
        return graph

    def end(self):
        """As after a capture that went well."""


@pytest.mark.parametrize("fails", [False, True])
def test_a_capture_is_on_the_gpu_asked_for_and_leaves_the_users_stream(fails, monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := FakeCuda())
    monkeypatch.setattr(torch, "ones", mock.Mock())
    cuda.end = mock.Mock(side_effect=[RuntimeError("invalidated")] * fails + [None])
    with pytest.raises(RuntimeError, match="invalidated") if fails else contextlib.nullcontext():
        cuda_graphs.CudaGraph(list, torch.device("cuda", 1))
    assert cuda.begun == [{"device": 1, "stream": "new on cuda:1"}] * (1 + fails)
    assert cuda.now == {"device": 0, "stream": "the user's"}


def test_graphs_are_gone_before_a_process_group_ends(captured, monkeypatch):
    replay, held = cuda_graphs.Replay(lambda x: [x + 1], [torch.zeros(2)], CPU), []
    group = mock.Mock(destroy_process_group=lambda: held.append(replay._recording))
    monkeypatch.setattr(distributed, "dist", group)
    distributed._leave()
    with distributed.learning():
        replay(torch.ones(2))
        assert replay._recording
    group.destroy_process_group()  # by the user's script
    assert held == [None, None]


def test_a_large_argument_such_as_a_rollout_is_not_copied_at_each_call(captured, monkeypatch):
    def script(agent, index):
        rollout.numpy().fill(index)
        return agent.f(rollout, torch.arange(2) + index)

    rollout, copy = torch.zeros(2**20), mock.Mock(wraps=torch._foreach_copy_)
    monkeypatch.setattr(torch, "_foreach_copy_", copy)
    both_ways(lambda a: setattr(a, "f", a.compiled(lambda x, rows: x[rows] + 1)), script, 6)
    assert StrictCapture.replays >= 6
    assert {x.numel() for call in copy.call_args_list for x in call.args[0]} == {2}
