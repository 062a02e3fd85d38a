"""Behind the guards, a graph is compared with eager code."""

import contextlib
import os

import pytest
import torch
from helpers import assert_same, weights
from scripted import Scripted, both_ways, multiplying_in
from small_agents import small
from torch import nn

import surefoot as sf
from surefoot.compiling import audit, compiler, toolchain

pytestmark = pytest.mark.usefixtures("built")


@torch.compiler.assume_constant_result
def amount():
    return float(os.environ["AMOUNT"])


def unseen(agent):
    """Uses a value that no guard can see."""
    agent.total = torch.zeros(3)
    agent.f = agent.compiled(lambda: agent.total.add_(amount()).sum() * 0)


@pytest.fixture
def changing(monkeypatch):
    def script(agent, index):
        monkeypatch.setenv("AMOUNT", "1" if index < 21 else "1.01")
        agent.f()
        return agent.total

    return script


def test_a_mismatch_is_an_error_that_names_the_tensor(changing):
    agent = Scripted(unseen, changing, True)
    with pytest.raises(sf.ConfigError, match=r"disagree on agent\.total"):
        agent.learn(100)
    assert agent.total.tolist() == [21] * 3


def test_under_auto_it_is_one_line_and_the_run_goes_on_eagerly(changing, monkeypatch, capsys):
    monkeypatch.setattr(compiler, "AUTO_WARM_UP", 0)
    both_ways(unseen, changing, 30, "auto")
    compiling, line = capsys.readouterr().err.splitlines()
    assert "compiling" in compiling and "eagerly" in line and "agent.total" in line


def test_a_graph_that_raises_an_error_gives_way_to_eager_code(monkeypatch, capsys):
    monkeypatch.setattr(toolchain, "build", lambda *_: lambda x: 1 / 0)
    both_ways(lambda a: setattr(a, "f", a.compiled(torch.exp)), lambda a, _: a.f(torch.randn(2)))
    assert "its audit failed (ZeroDivisionError" in capsys.readouterr().err


def test_a_graph_must_leave_the_generator_where_eager_code_does(monkeypatch):
    monkeypatch.setattr(toolchain, "build", lambda *_: lambda x: [x + 1 + 0 * torch.rand(())])

    def setup(agent):
        agent.f = agent.compiled(lambda x: x + 1)

    with pytest.raises(sf.ConfigError, match="disagree on the state of the random generator"):
        Scripted(setup, lambda agent, _: agent.f(torch.ones(1)), True).learn(1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fault"), [("SAC", "scales a product"), ("PPO", "drops a write")])
def test_a_compiler_that_is_wrong_is_caught_at_first_use(name, fault, monkeypatch):
    def build(traced, *_):
        aten = torch.ops.aten
        if fault == "drops a write":
            for node in traced.graph.find_nodes(op="call_function", target=aten.sub_.Tensor)[-1:]:
                node.target = aten.sub.Tensor
        else:
            for node in traced.graph.find_nodes(op="call_function", target=aten.exp.default):
                node.target = aten.exp2.default
        traced.recompile()
        return torch.no_grad()(traced)

    monkeypatch.setattr(toolchain, "build", build)
    agent = small(name, sf.make("Pendulum-v1", 4, seed=0), compile=True)
    with pytest.raises(sf.ConfigError, match=r"disagree on (self\.|its result)"):
        agent.learn(64)


def test_it_comes_at_growing_intervals_and_changes_nothing(monkeypatch):
    def setup(agent):
        agent.net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout())
        agent.adam = sf.nn.Adam(agent.net.parameters(), 0.01)
        agent.f = agent.compiled(lambda: agent.adam.minimize(agent.net(torch.randn(4, 2)).std()))

    def run():
        return weights(Scripted(setup, lambda agent, _: agent.f(), True).learn(90))

    def counting(call, captures, graph, inputs):
        earlier_calls.append(graph.calls)
        return real(call, captures, graph, inputs)

    real, earlier_calls = audit.audit, []
    monkeypatch.setattr(audit, "audit", counting)
    audited = run()
    assert earlier_calls == [0, 1, 5, 21, 85]
    monkeypatch.setattr(audit, "audit", lambda *_: None)
    assert_same(run(), audited)


@pytest.mark.slow
def test_rounding_that_adam_magnifies_is_no_alarm(monkeypatch):
    """The gradient of a bias before BatchNorm is all rounding, and Adam makes a step of it."""

    def build(traced, *_):
        def run(*inputs):
            with torch.no_grad(), audit._Disturbed(99, 1):
                return traced(*inputs)

        return run

    def setup(agent):
        agent.net = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 1))
        agent.adam = sf.nn.Adam(agent.net.parameters(), 0.01)
        agent.f = agent.compiled(lambda x: agent.adam.minimize((agent.net(x) - x).square().sum()))

    def run():
        return Scripted(setup, lambda agent, _: agent.f(torch.randn(32, 4)), True).learn(25)

    monkeypatch.setattr(toolchain, "build", build)
    assert run().adam.steps == 25
    monkeypatch.setattr(audit, "_MARGIN", 0)
    with pytest.raises(sf.ConfigError, match="disagree"):
        run()


@pytest.mark.parametrize("write", ["slice", "index", "scatter"])
def test_a_large_buffer_is_never_copied_even_if_it_is_written_to(write):
    def setup(agent):
        agent.buffer = torch.zeros(2**20)

        def update():
            rows, values = torch.randint(2**20, (8,)), torch.rand(8)
            if write == "slice":
                agent.buffer[:8] += values
            elif write == "index":
                agent.buffer[rows] = values
            else:
                agent.buffer.scatter_add_(0, rows, values)
            return agent.buffer[rows]

        agent.f = agent.compiled(update)

    eager, agent = (Scripted(setup, lambda agent, _: agent.f(), x) for x in (False, True))
    with torch.profiler.profile(profile_memory=True) as profile:
        agent.learn(2)
    assert max(event.cpu_memory_usage for event in profile.events()) < 2**20
    assert_same(agent.buffer, eager.learn(2).buffer)


@pytest.mark.parametrize(("last_places", "alarm"), [(14, False), (100, True)])
def test_a_tip_that_few_disturbances_repeat_is_no_alarm(last_places, alarm, monkeypatch):
    """The first dozen disturbances move a product by under 13 places, and a later one by 15."""
    edge = 1.1 * (1 + last_places * torch.finfo().eps)
    monkeypatch.setattr(toolchain, "build", lambda *_: lambda x: [torch.tensor([True])])

    def setup(agent):
        agent.f = agent.compiled(lambda x: x * 1.1 > edge)

    agent = Scripted(setup, lambda agent, _: agent.f(torch.ones(1)), True)
    with pytest.raises(sf.ConfigError, match="disagree") if alarm else contextlib.nullcontext():
        assert agent.learn(1).results[0].item()


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_products_may_round_as_coarsely_as_pytorch_is_told_to(precision, monkeypatch):
    """cuDNN convolves in TF32 by default, and its algorithms then differ in the third digit."""

    def build(module, *_):
        return lambda *inputs: [x * 1.003 for x in module(*inputs)]

    monkeypatch.setattr(toolchain, "build", build)
    images, kernels = torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3)
    agent = Scripted(
        lambda a: setattr(a, "f", a.compiled(lambda x, w: nn.functional.conv2d(x, w))),
        lambda a, _: a.f(images, kernels),
        True,
    )
    refused = pytest.raises(sf.ConfigError, match="disagree")
    with (
        multiplying_in(precision, torch.backends.mkldnn.conv),
        refused if precision == "ieee" else contextlib.nullcontext(),
    ):
        assert agent.learn(2).steps == 2
