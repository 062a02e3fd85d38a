import pytest
import torch
from helpers import assert_same, weights
from hypothesis import given
from hypothesis import strategies as st
from small_agents import small

import surefoot as sf
from surefoot.agents.agent import state_of
from surefoot.compiling import compiler
from surefoot.compiling.cpu import matmul


def pendulums():
    return sf.make("Pendulum-v1", 4, seed=0)


def test_the_compiled_update_is_one_graph_and_agrees_with_the_eager_one(capsys):
    eager, compiled = (small("PPO", pendulums(), compile=mode) for mode in (False, True))
    with eager.inference():
        data = eager._training_batch(eager._collect())
    state_of(compiled).compiler.prepare(state_of(compiled).inventory)
    for start in (0, 16, 8):
        rows = torch.arange(start, start + 16)
        torch.testing.assert_close(
            compiled._update(data, rows), eager._update(data, rows), atol=1e-5, rtol=1e-4
        )
    for part in ("policy", "critic", "optimizer"):
        torch.testing.assert_close(
            weights(compiled)[part], weights(eager)[part], atol=1e-5, rtol=1e-4
        )
    assert len(state_of(compiled).compiler._graphs) == 1
    assert capsys.readouterr().err.count("compiling") == 1


def test_auto_switches_by_call_count_so_a_resumed_run_is_exact(monkeypatch):
    monkeypatch.setattr(compiler, "AUTO_CALLS", 20)
    unbroken, rows = small("PPO", pendulums(), compile="auto"), []
    for stop in ("before", "after"):
        unbroken.learn(32 if stop == "before" else 64, rows.append).save(stop)
    unbroken.learn(64)
    assert [row["compile_seconds"] > 0 for row in rows] == [False, False, True]
    for stop in ("before", "after"):
        resumed = sf.load(stop)
        assert_same(weights(resumed.learn(160 - resumed.steps)), weights(unbroken))


def test_without_a_compiler_it_runs_eagerly_and_says_so_in_one_line(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    agent = small("PPO", pendulums(), compile=True).learn(96)
    (line,) = capsys.readouterr().err.splitlines()
    assert "eagerly" in line and "no C++ compiler" in line
    assert_same(weights(agent), weights(small("PPO", pendulums()).learn(96)))


class Tally(sf.Agent):
    """Adds to a tensor in a compiled function, with a mistake if asked."""

    mistake = None

    def build(self, networks):
        self.policy, self.total, self.amount = torch.nn.Identity(), torch.zeros(()), 1.0
        self.add = self.compiled(self._add)

    def _add(self):
        self.total.add_(self.total.item() if self.mistake == "reads" else self.amount)
        if self.mistake == "assigns":
            self.amount += 1

    def iterate(self):
        self.collect(1)
        self.add()
        return {}


def test_what_a_graph_cannot_hold_is_an_error_and_never_a_stale_constant(monkeypatch):
    agent = Tally(pendulums(), sf.AgentConfig(compile=True)).learn(8)
    agent.total = torch.tensor(10.0)  # a replaced tensor is noticed
    assert agent.learn(4).total == 11
    agent.amount = 5.0
    with pytest.raises(sf.ConfigError, match=r"reads self\.amount"):
        agent.learn(1)
    for mistake, message in [("assigns", r"assigns to self\.amount"), ("reads", "compile=False")]:
        monkeypatch.setattr(Tally, "mistake", mistake)
        with pytest.raises(sf.ConfigError, match=message):
            Tally(pendulums(), sf.AgentConfig(compile=True)).learn(1)


def test_auto_falls_back_where_a_function_cannot_be_compiled(monkeypatch, capsys):
    monkeypatch.setattr(compiler, "AUTO_CALLS", 1)
    monkeypatch.setattr(Tally, "mistake", "assigns")
    assert Tally(pendulums()).learn(12).total == 1 + 2 + 3
    assert "running eagerly" in capsys.readouterr().err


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


@given(st.integers(1, 3), SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS)
def test_the_product_that_graphs_use_is_right_for_any_layout(batch, m, k, n, left, right):
    product = matmul.replacements().get(torch.ops.aten.bmm.default, torch.bmm)
    a, b = laid_out(left, batch, m, k), laid_out(right, batch, k, n)
    for threads in (2, 1):
        torch.set_num_threads(threads)
        torch.testing.assert_close(
            product(a, b), (a.double() @ b.double()).float(), atol=3e-4, rtol=1e-5
        )
