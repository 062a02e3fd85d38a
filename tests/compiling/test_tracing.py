"""The tracer writes down what PyTorch's own would, and refuses the same reads."""

import pytest
import torch
from scripted import both_ways
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from surefoot.compiling.tracing import ReadsValue, trace

aten = torch.ops.aten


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
        return [op for op in called if op not in (aten.detach.default, aten.alias.default)]

    traced = trace(function, inputs(0)).module
    assert operations(traced) == operations(make_fx(function)(*inputs(0)))
    with torch.no_grad():
        results = traced(*inputs(1))
    torch.testing.assert_close(results, function(*inputs(1)))


def test_a_constant_may_be_read_and_is_new_at_each_call():
    def function(x):
        total = torch.tensor([2.0])
        return [x * (total + 1).item(), total.add_(x)]

    traced = trace(function, [torch.ones(1)]).module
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
    with pytest.raises(ReadsValue):
        trace(lambda x: [x * read(value(x))], [torch.ones(1)])


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_network_under_torch_compile_is_traced_through(built, capsys):
    def setup(agent):
        agent.net = torch.compile(nn.BatchNorm1d(2, affine=False), backend="eager")
        agent.f = agent.compiled(lambda x: agent.net(x))

    both_ways(setup, lambda agent, _: (agent.f(torch.randn(4, 2)), agent.net.running_mean))
    assert built and "eagerly" not in capsys.readouterr().err
