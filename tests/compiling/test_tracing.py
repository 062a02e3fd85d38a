"""The tracer writes down what PyTorch's own would, and refuses the same reads."""

import subprocess
import sys

import pytest
import torch
from small_agents import small
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import surefoot as sf
from surefoot.compiling import leaks
from surefoot.compiling.tracing import trace


def descend(x, weight):
    hidden = nn.functional.layer_norm(nn.functional.linear(x, weight).relu(), [4])
    loss = (hidden.max(1).values * torch.tensor([1.0, 2.0])).sum()
    with torch.no_grad():
        torch._foreach_sub_([weight], torch.autograd.grad(loss, weight))
    return [loss.detach(), weight.detach().clone()]


def infer(x, weight):
    with torch.inference_mode():
        return [nn.functional.linear(x, weight).softmax(1)]


def inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(rows, 3, generator=generator).requires_grad_(rows == 4) for rows in (2, 4)]


@pytest.mark.parametrize("function", [descend, infer])
def test_it_has_the_operations_of_make_fx_and_serves_other_inputs(function):
    def operations(traced):
        called = [x.target for x in traced.graph.nodes if x.op == "call_function"]
        return [op for op in called if op is not torch.ops.aten.detach.default]

    traced = trace(function, inputs(0))
    assert operations(traced) == operations(make_fx(function)(*inputs(0)))
    with torch.no_grad():
        results = traced(*inputs(1))
    torch.testing.assert_close(results, function(*inputs(1)))


def test_a_constant_may_be_read_and_is_new_at_each_call():
    def function(x):
        total = torch.tensor([2.0])
        return [x * (total + 1).item(), total.add_(x)]

    traced = trace(function, [torch.ones(1)])
    for _ in range(2):
        assert [x.item() for x in traced(torch.tensor([5.0]))] == [15, 7]


def written_through_a_view(x):
    constant = torch.zeros(2)
    constant[:1].copy_(x)
    return constant.sum()


def written_among_many(x):
    torch._foreach_add_([constant := torch.zeros(1)], [x])
    return constant


@pytest.mark.parametrize(
    "value", [lambda x: x + 1, lambda _: torch.rand(1), written_through_a_view, written_among_many]
)
@pytest.mark.parametrize("read", [torch.Tensor.item, bool, lambda x: torch.equal(x, x)])
def test_a_value_that_can_change_may_not(value, read):
    with pytest.raises(leaks.ValueRead):
        trace(lambda x: [x * read(value(x))], [torch.ones(1)])


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Dynamo")
def test_a_network_under_torch_compile_is_traced_through(built, capsys):
    networks = {"actor": torch.compile(nn.Linear(3, 8), backend="eager")}
    small("PPO", sf.make("Pendulum-v1", 4, seed=0), networks=networks, compile=True).learn(96)
    assert built and "eagerly" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_whose_code_is_cached_imports_no_compiler():
    program = (
        "import sys, surefoot as sf\n"
        "config = sf.PPOConfig(n_steps=8, n_epochs=1, net_arch=[8], compile=True)\n"
        "sf.PPO(sf.make('Pendulum-v1', 2), config).learn(16)\n"
        "print(sorted({'sympy', 'torch._dynamo', 'torch._inductor'} & sys.modules.keys()))"
    )
    for _ in range(2):
        imported = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert imported.strip() == "[]"
