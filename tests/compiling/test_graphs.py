"""Graphs that Inductor and the C++ compiler really build."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_same, weights
from hypothesis import given
from hypothesis import strategies as st
from scripted import both_ways
from small_agents import small

import surefoot as sf
from surefoot.compiling import inductor, matmul

RESUME = """
import sys, torch, surefoot as sf
torch.set_num_threads(1)
sf.load("at-96").learn(32).save("resumed")
print("torch._inductor.compile_fx" in sys.modules)
"""


@pytest.mark.slow
def test_ppo_is_built_ahead_agrees_with_eager_code_and_resumes_from_the_cache(monkeypatch, capsys):
    def ppo(**settings):
        return small("PPO", sf.make("Pendulum-v1", 4, seed=0), **settings)

    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
    monkeypatch.setattr(inductor, "compile_graph", lambda *_: pytest.fail("it was built again"))
    unbroken = ppo(compile=True, compile_after=64)
    unbroken.learn(64).save("at-64")
    unbroken.learn(32).save("at-96")
    unbroken.learn(32)
    (line,) = capsys.readouterr().err.splitlines()
    assert "compiling" in line and len(list(Path("cache").rglob("*.so"))) >= 3
    torch.testing.assert_close(weights(unbroken), weights(ppo().learn(128)), atol=1e-4, rtol=1e-4)
    assert_same(weights(sf.load("at-64").learn(64)), weights(unbroken))

    assert subprocess.check_output([sys.executable, "-c", RESUME], text=True).strip() == "False"
    resumed = sf.load("resumed")
    assert_same(weights(resumed), weights(unbroken))
    histories = [x._training_state.compiler.histories for x in (resumed, unbroken)]
    assert histories[0] == histories[1]


@pytest.mark.slow
def test_every_kind_of_draw_is_eagers(capsys):
    def draw(x):
        torch.rand(2)  # unused, but it moves the generator on
        free = [torch.randn_like(x), torch.randperm(5), torch.nn.functional.dropout(x)]
        bound = [torch.bernoulli(x.sigmoid()), torch.normal(x, 1.0), torch.multinomial(x.exp(), 2)]
        torch.rand(2)
        return free, bound, torch.rand(3)

    def setup(agent):
        agent.f = agent.compiled(draw)

    both_ways(setup, lambda agent, _: (agent.f(torch.randn(4, 6)), torch.rand(1)))
    assert "eagerly" not in capsys.readouterr().err


@pytest.mark.slow
def test_weights_can_be_written_to_again_after_adam(capsys):
    def setup(agent):
        agent.net = sf.nn.mlp(3, (8, 8), 1, members=2)
        agent.target = copy.deepcopy(agent.net).requires_grad_(False)
        agent.adam = sf.nn.Adam(agent.net.parameters(), 0.01)

        def update(x):
            agent.adam.minimize((agent.net(x) - agent.target(x) - 1).square().mean())
            with torch.no_grad():
                for layer in agent.net[::2]:
                    layer.weight.div_(layer.weight.norm(dim=-1, keepdim=True))
            sf.nn.soft_update(agent.target, agent.net, 0.1)

        agent.f = agent.compiled(update)

    both_ways(setup, lambda a, _: (a.f(torch.randn(16, 3)), list(a.target.parameters())))
    assert "eagerly" not in capsys.readouterr().err


def laid_out(layout, *shape):
    batch, rows, columns = shape
    return {
        "plain": lambda: torch.randn(shape),
        "transposed": lambda: torch.randn(batch, columns, rows).mT,
        "stepped": lambda: torch.randn(batch, 2 * rows, 3 * columns)[:, 1::2, 2::3],
        "expanded": lambda: torch.randn(1, 1, columns).expand(shape),
    }[layout]()


SIZES = st.sampled_from([1, 2, 6, 7, 16, 17, 63, 64, 65, 130, 300])
LAYOUTS = st.sampled_from(["plain", "transposed", "stepped", "expanded"])


@pytest.mark.slow
@given(st.integers(1, 3), SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS)
def test_the_product_that_graphs_use_is_right_for_any_layout(batch, m, k, n, left, right):
    product = matmul.replacements().get(torch.ops.aten.bmm.default, torch.bmm)
    a, b = laid_out(left, batch, m, k), laid_out(right, batch, k, n)
    for threads in (2, 1):
        torch.set_num_threads(threads)
        torch.testing.assert_close(
            product(a, b), (a.double() @ b.double()).float(), atol=3e-4, rtol=1e-5
        )
