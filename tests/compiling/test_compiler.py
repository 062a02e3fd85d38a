"""When functions get graphs, when they stop getting them, and what compiling leaves alone."""

import copy
import gc
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_same, weights
from scripted import both_ways
from torch import nn

import surefoot as sf
from surefoot.compiling import compiler, dynamo, toolchain

pytestmark = pytest.mark.usefixtures("built")

X = torch.tensor([1.0, 2.0])


class Learner(sf.Agent):
    """Makes one call of one compiled update at each step, with a mistake if asked."""

    mistake = None

    def build(self, networks):
        self.policy, self.data, self.scale = nn.Linear(3, 1), torch.randn(100, 3), 1.0
        self.adam = sf.nn.Adam(self.policy.parameters(), 0.1)
        self.update = self.compiled(self.minimize)

    def minimize(self):
        loss = self.policy(self.data[torch.randint(100, (4,))]).sub(self.scale).square().mean()
        if self.mistake == "assigns":
            self.scale += 1
        self.adam.minimize(loss * loss.item() if self.mistake == "reads" else loss)

    def iterate(self):
        self.collect(1)
        self.scale += self.mistake == "drifts"
        self.update()
        return {}


def learner(compile=True, **settings):
    config = sf.AgentConfig(compile=compile, **settings)
    return Learner(sf.make("Pendulum-v1", seed=0), config, seed=0)


@pytest.fixture
def rounding(built, monkeypatch):
    """A graph's weights differ from eager code's in their last places, as Inductor's would."""

    def build(traced, *_):
        @torch.no_grad()
        def kernel(*inputs):
            outputs = traced(*inputs)
            next(x for x in inputs if x.requires_grad).mul_(1 + 2**-22)
            return outputs

        built.append(traced)
        return kernel

    monkeypatch.setattr(toolchain, "build", build)


@pytest.fixture
def built_ahead(monkeypatch):
    graphs = []
    monkeypatch.setattr(toolchain, "build_ahead", lambda traced, *_: graphs.append(traced))
    return graphs


@pytest.mark.usefixtures("rounding")
def test_the_first_steps_are_eager_and_their_graph_is_the_one_that_comes_later(built, built_ahead):
    agent, eager = learner(compile_after=3).learn(3), learner(False).learn(3)
    assert_same(weights(agent), weights(eager))
    assert len(built_ahead) == 1 and not built
    assert not torch.equal(agent.learn(1).policy.weight, eager.learn(1).policy.weight)
    assert [graph.code for graph in built] == [graph.code for graph in built_ahead]


def set_auto(monkeypatch, ahead, warm_up):
    """The thresholds of `compile="auto"`, in a `Learner`'s steps."""
    monkeypatch.setattr(compiler, "AUTO_WORK", ahead * compiler._UPDATE_WORK)
    monkeypatch.setattr(compiler, "AUTO_WARM_UP", warm_up * compiler._UPDATE_WORK)


def first_compiled(agent, *calls):
    """The first step that was compiled, over calls of `learn` of these lengths."""
    steps = []

    def note(_):
        if agent._training_state.compiler.active:
            steps.append(agent.steps)

    for length in calls:
        agent.learn(length, note)
    return min(steps, default=None)


def test_nothing_is_built_for_a_run_that_is_eager_or_too_short(built, built_ahead, monkeypatch):
    set_auto(monkeypatch, ahead=20, warm_up=4)
    learner(False, compile_after=2).learn(30)
    assert first_compiled(learner("auto"), 21) is None
    assert not built_ahead and not built


def test_auto_compiles_early_in_a_run_that_is_planned_to_be_long(built_ahead, monkeypatch):
    set_auto(monkeypatch, ahead=20, warm_up=4)
    assert first_compiled(learner("auto"), 22) == 5
    assert len(built_ahead) == 1


@pytest.mark.usefixtures("built_ahead")
def test_auto_compiles_once_many_short_calls_of_learn_have_grown_long(monkeypatch):
    set_auto(monkeypatch, ahead=5, warm_up=4)
    assert first_compiled(learner("auto"), *[2] * 15) == 24


def test_auto_leaves_a_minute_of_ppo_eager_and_compiles_an_hour_of_it(built_ahead):
    for steps, builds in ((100_000, False), (10_000_000, True)):
        agent = sf.PPO(sf.make("MountainCar-v0", 16, seed=0), sf.PPOConfig(), seed=0)
        agent.learn(steps, lambda metrics: metrics["steps"] < 8192)
        assert bool(built_ahead) == builds


@pytest.mark.slow
@pytest.mark.usefixtures("rounding")
@pytest.mark.parametrize("settings", [{"compile": "auto"}, {"compile_after": 4}])
def test_the_switch_comes_at_a_fixed_step_so_a_resumed_run_is_exact(settings, monkeypatch):
    set_auto(monkeypatch, ahead=6, warm_up=4)
    unbroken, rows = learner(**settings), []
    unbroken.learn(8, lambda row: (rows.append(row), unbroken.save(f"at-{unbroken.steps}")))
    assert rows[4]["compile_seconds"] > rows[3]["compile_seconds"]
    for stop in (1, 2, 4, 6):
        assert_same(weights(sf.load(f"at-{stop}").learn(8 - stop)), weights(unbroken))


@pytest.mark.usefixtures("rounding")
@pytest.mark.parametrize(
    ("mode", "number", "ending"),
    [(True, signal.SIGTERM, SystemExit), ("auto", signal.SIGINT, KeyboardInterrupt)],
)
@pytest.mark.parametrize("stage", [(toolchain, "build"), (dynamo, "_python_changes")])
def test_a_signal_while_compiling_stops_at_once_and_the_resume_is_exact(
    stage, mode, number, ending, monkeypatch, capsys
):
    def interrupted(*_):
        signal.raise_signal(number)
        raise AssertionError("the compiler was waited for")

    set_auto(monkeypatch, ahead=3, warm_up=3)
    monkeypatch.setattr(compiler, "_MOST_BUILT_AHEAD", 0)
    with monkeypatch.context() as patch, pytest.raises(ending):
        patch.setattr(*stage, interrupted)
        sf.train(learner(mode), 6, "run", progress=False)
    assert sf.load("run").steps == (0 if mode is True else 3)
    sf.train(learner(mode), 6, "run", progress=False)
    assert_same(weights(sf.load("run")), weights(learner(mode).learn(6)))
    assert "eagerly" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mistake", "words"),
    [("assigns", "it changes self.scale"), ("reads", "value in Python at test_compiler.py:")],
)
def test_what_no_graph_can_hold_is_eager_and_is_named_when_its_time_comes(
    mistake, words, monkeypatch, capsys
):
    monkeypatch.setattr(Learner, "mistake", mistake)
    agent = learner(compile_after=2).learn(2)
    assert "eagerly" not in capsys.readouterr().err
    assert_same(weights(agent.learn(3)), weights(learner(False).learn(5)))
    (line,) = capsys.readouterr().err.splitlines()
    assert "running minimize eagerly" in line and words in line


@pytest.mark.slow
@pytest.mark.usefixtures("rounding")
def test_a_value_that_keeps_changing_is_named_and_turns_eager_at_one_step_resumed_or_not(
    monkeypatch, built, capsys
):
    monkeypatch.setattr(Learner, "mistake", "drifts")
    unbroken = learner()
    for stop in (2, 4, 6):
        unbroken.learn(2).save(f"at-{stop}")
    unbroken.learn(2)
    assert len(built) == 4
    assert capsys.readouterr().err.count("it reads self.scale, which keeps changing") == 1
    for stop in (2, 4, 6):
        assert_same(weights(sf.load(f"at-{stop}").learn(8 - stop)), weights(unbroken))
        assert capsys.readouterr().err.count("eagerly") == 1


@pytest.mark.parametrize("new", ["shape", "class", "function"])
def test_what_is_new_at_every_call_is_not_compiled_for_ever(new, built, monkeypatch, capsys):
    def script(agent, index):
        if new == "function":
            return agent.compiled(lambda x: x + 1)(X)
        cls = type("New", (), {"scale": 2}) if new == "class" else Fixed
        return agent.f(torch.ones(1 + index * (new == "shape")), cls())

    class Fixed:
        scale = 2

    monkeypatch.setattr(compiler, "_MOST_KINDS", 2)
    monkeypatch.setattr(compiler, "_MOST_REPEATS", 2)
    both_ways(lambda a: setattr(a, "f", a.compiled(lambda x, o: x * o.scale)), script, 6)
    assert len(built) <= 3 and capsys.readouterr().err.count("eagerly") == 1


def test_agents_do_not_share_a_limit_nor_heed_or_change_the_users_dynamo(built, capsys):
    config = torch._dynamo.config
    torch.distributions.Distribution.set_default_validate_args(True)
    with config.patch(recompile_limit=1, accumulated_recompile_limit=1, error_on_recompile=True):
        before = config.get_config_copy()
        agents = [learner().learn(2) for _ in range(3)]
        torch._dynamo.reset()
        agents[0].learn(1)
        assert config.get_config_copy() == before
    assert len(built) == 4 and "eagerly" not in capsys.readouterr().err
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


def test_agents_compile_and_train_in_threads(built, capsys):
    with ThreadPoolExecutor(2) as pool:
        agents = list(pool.map(lambda agent: agent.learn(5), [learner(), learner()]))
    for agent in agents:
        torch.testing.assert_close(weights(agent.learn(2)), weights(learner(False).learn(7)))
    assert len(built) == 2 and "eagerly" not in capsys.readouterr().err


@pytest.mark.parametrize("lack", ["backward passes", "Dynamo"])
def test_a_pytorch_that_cannot_capture_means_eager_code_and_one_line(lack, monkeypatch, capsys):
    if lack == "Dynamo":
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    else:
        monkeypatch.setattr(torch._dynamo, "config", object())
    assert_same(weights(learner().learn(3)), weights(learner(False).learn(3)))
    (line,) = capsys.readouterr().err.splitlines()
    assert "eagerly" in line and ("switched off" if lack == "Dynamo" else "upgrade it") in line


def test_a_copy_of_an_agent_trains_itself():
    agent = learner().learn(3)
    twin, before = copy.deepcopy(agent), weights(agent)
    twin.learn(3)
    assert_same(weights(agent), before)
    assert_same(weights(agent.learn(3)), weights(twin))


@pytest.mark.parametrize("compile", [False, True])
def test_a_dropped_agent_frees_its_tensors_at_once_and_then_its_graphs(compile, built):
    agent = learner(compile).learn(1)
    gc.collect()  # what compiling left
    gc.disable()
    try:
        memory = weakref.ref(agent.data.untyped_storage())
        agent.learn(30)
        del agent
        assert memory() is None
    finally:
        gc.enable()
    graphs = [weakref.ref(built.pop()) for _ in range(compile)]
    gc.collect()
    assert not any(graph() for graph in graphs)


@pytest.mark.slow
def test_an_eager_run_imports_no_compiler():
    program = (
        "import sys, surefoot as sf\n"
        "sf.PPO(sf.make('Pendulum-v1', 2), sf.PPOConfig(n_steps=8, net_arch=[8])).learn(16)\n"
        "print(sorted({'sympy', 'torch._dynamo', 'torch._inductor'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
