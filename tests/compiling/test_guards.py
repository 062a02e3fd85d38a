"""A graph is used only while all that it built in still holds."""

import array
import collections
import copy
import dataclasses
import functools
import gc
import itertools
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from helpers import assert_same, weights
from scripted import Scripted, both_ways
from small_agents import small
from torch import nn

import surefoot as sf
from surefoot.agents.agent import state_of
from surefoot.compiling import compiler, fitness

pytestmark = pytest.mark.usefixtures("built")

X = torch.tensor([1.0, 2.0])
SCALE = 2.0


class Box:
    scale = 2.0

    @property
    def doubled(self):
        return 2 * self.scale

    def apply(self, x):
        return x * 2


class Slotted:
    __slots__ = ["scale"]


@dataclasses.dataclass
class Options:
    scale: float = 2.0


def with_scale(owner):
    owner.scale = 2.0
    return owner


def closure():
    scale = 2.0

    def change(value):
        nonlocal scale
        scale = value

    return types.SimpleNamespace(read=lambda: scale, change=change)


def set_scale(owner):
    owner.scale = 3.0


def weakly_held():
    box = Box()
    return types.SimpleNamespace(box=box, ref=weakref.ref(box))


def parameter():
    return nn.Parameter(X.clone())


PLACES = {
    "an attribute": (lambda: with_scale(Box()), lambda o: o.scale, set_scale),
    "a class's, then the object's": (Box, lambda o: o.scale, set_scale),
    "a class": (lambda: type("Kind", (), {"scale": 2.0}), lambda o: o.scale, set_scale),
    "an object's class": (
        lambda: type("Kind", (Box,), {})(),
        lambda o: o.scale,
        lambda o: set_scale(type(o)),
    ),
    "a property": (Box, lambda o: o.doubled, set_scale),
    "a slot": (lambda: with_scale(Slotted()), lambda o: o.scale, set_scale),
    "a module's plain attribute": (lambda: with_scale(nn.ReLU()), lambda o: o.scale, set_scale),
    "a Python module": (lambda: with_scale(types.ModuleType("mine")), lambda o: o.scale, set_scale),
    "a namespace": (lambda: types.SimpleNamespace(scale=2.0), lambda o: o.scale, set_scale),
    "a global": (
        lambda: globals().update(SCALE=2.0),
        lambda _: SCALE,
        lambda _: globals().update(SCALE=3.0),
    ),
    "a closure": (closure, lambda o: o.read(), lambda o: o.change(3.0)),
    "a dict": (lambda: {"a": {"b": 2.0}}, lambda o: o["a"]["b"], lambda o: o["a"].update(b=3.0)),
    "a missing key": (dict, lambda o: o.get("b", 2.0), lambda o: o.update(b=3.0)),
    "a list's length": (lambda: [0, 0], len, lambda o: o.append(0)),
    "a set": (set, lambda o: 2 + ("on" in o), lambda o: o.add("on")),
    "an item": (lambda: [Box()], lambda o: o[-1].scale, lambda o: set_scale(o[0])),
    "a loop": (
        lambda: [Box(), Box()],
        lambda o: sum(x.scale for x in o),
        lambda o: set_scale(o[1]),
    ),
    "a call's result": (Box, lambda o: (lambda: o)().scale, set_scale),
    "either of two": (Box, lambda o: (o if o else Box).scale, set_scale),
    "getattr": (Box, lambda o: getattr(o, "sca" + "LE".lower()), set_scale),
    "getattr's default": (Slotted, lambda o: getattr(o, "scale", 2.0), set_scale),
    "hasattr": (nn.ReLU, lambda o: 2 + hasattr(o, "scale"), set_scale),
    "vars": (lambda: with_scale(Box()), lambda o: vars(o)["scale"], set_scale),
    "asdict": (Options, lambda o: dataclasses.asdict(o)["scale"], set_scale),
    "an array": (lambda: np.full(1, 2.0), lambda o: float(o[0]), lambda o: o.fill(3)),
    "an array as a tensor": (lambda: np.float32([2]), torch.tensor, lambda o: o.fill(3)),
    "a tensor outside": (
        lambda: with_scale(Box()),
        lambda o: o.scale,
        lambda o: setattr(o, "scale", X),
    ),
    "a tensor's values": (lambda: torch.tensor(2.0), lambda o: o, lambda o: o.add_(1)),
    "a tensor's memory": (
        lambda: torch.ones(1),
        lambda o: o.sum(),
        lambda o: setattr(o, "data", X),
    ),
    "a tensor's shape": (lambda: torch.ones(2, 3), len, lambda o: o.t_()),
    "a tensor's part": (lambda: torch.ones(4), torch.sum, lambda o: setattr(o, "data", o[:2])),
    "a tensor's attribute": (lambda: with_scale(X.clone()), lambda o: o.scale, set_scale),
    "requires_grad": (parameter, lambda o: 1 + o.requires_grad, lambda o: o.requires_grad_(False)),
    "no gradient": (parameter, lambda o: 1 + (o.grad is None), lambda o: setattr(o, "grad", X)),
    "a UserDict": (lambda: collections.UserDict(a=1), lambda o: o["a"], lambda o: o.update(a=2)),
    "an Event": (threading.Event, lambda o: 1 + o.is_set(), threading.Event.set),
    "Python's array": (lambda: array.array("f", [1, 2]), lambda o: o[0], lambda o: o.reverse()),
    "a weak reference": (weakly_held, lambda o: o.ref().scale, lambda o: set_scale(o.box)),
    "a partial": (
        lambda: functools.partial(lambda o: o.scale, Box()),
        lambda o: o(),
        lambda o: set_scale(o.args[0]),
    ),
    "a method": (Box, lambda o: o.apply(1.0), lambda o: setattr(o, "apply", abs)),
    "a layer's setting": (nn.LeakyReLU, lambda o: o(-X), lambda o: setattr(o, "negative_slope", 1)),
    "a hook": (nn.ReLU, lambda o: o(X), lambda o: o.register_forward_hook(lambda *_: -X)),
    "a layer": (lambda: nn.Sequential(nn.ReLU()), lambda o: o(X), lambda o: o.append(nn.Tanh())),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_change_to_a_value_is_followed_wherever_it_lives(place, built, capsys):
    make, read, change = PLACES[place]

    def setup(agent):
        owner = make()
        agent.change, agent.f = lambda: change(owner), agent.compiled(lambda x: x * read(owner))

    def script(agent, index):
        if index == 3:  # a call that is not audited
            agent.change()
        return agent.f(X)

    results = both_ways(setup, script, 5).results
    assert not torch.equal(results[2], results[3])
    assert built and "eagerly" not in capsys.readouterr().err


def test_values_that_it_does_not_read_cost_no_graph(built):
    class Counting(Scripted):
        def scaled(self, x):
            return x * self.optimizer.steps * (self.steps if self.verbose else self.scale)

    def setup(agent):
        agent.optimizer, agent.verbose = types.SimpleNamespace(steps=2), False
        agent.f = agent.compiled(agent.scaled)

    def script(agent, index):
        agent.scale = float("1.5")  # an equal number, in another object
        return agent.f(X)

    agent = Counting(setup, script, True).learn(30)
    assert len(built) == 1 and agent.results[-1].tolist() == [3, 6]
    assert state_of(agent).compiler.histories["scaled#1"].retraces == 0


@pytest.mark.parametrize(
    "calls",
    [
        [{"a": 5 * X, "b": X}, {"b": X, "a": 5 * X}],
        [{"a": X, "b": 1}, {"a": X, "b": 2}, {"a": 1, "b": X}],
        [{"a": X.long(), "b": 1}, {"a": X.long(), "b": 1.0}],
        [{"a": X, "b": X}, {"a": X, "b": 2 * X}, {"a": X.double(), "b": X}],
    ],
)
def test_each_structure_of_arguments_gets_its_own_result(calls):
    def setup(agent):
        agent.f = agent.compiled(lambda d, *, sign: sign * (d["a"] - d["b"]))

    both_ways(setup, lambda agent, _: [agent.f(each, sign=1) for each in calls])


def test_the_modes_of_modules_are_followed(built):
    def setup(agent):
        agent.norm = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout())
        agent.f = agent.compiled(agent.norm)

    def script(agent, index):
        x = torch.randn(8, 1) + index
        with torch.no_grad():
            training = agent.f(x)
        with agent.inference():
            return training, agent.f(x), agent.norm[0].running_mean

    both_ways(setup, script, 6)
    assert len(built) == 2


def test_a_function_may_switch_modes_itself_and_call_another(capsys):
    def setup(agent):
        agent.norm = nn.BatchNorm1d(1, affine=False)
        agent.inner = agent.compiled(lambda x: agent.norm(x) * agent.scale)

        def outer(x):
            with agent.inference():
                target = agent.inner(x)
            return agent.norm(x) - target

        agent.f = agent.compiled(outer)

    def script(agent, index):
        agent.scale = 1 + index // 3
        return agent.f(torch.randn(8, 1))

    both_ways(setup, script, 5)
    assert "eagerly" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_replaced_config_is_used():
    agents = [small("PPO", sf.make("Pendulum-v1", 4, seed=0), compile=x) for x in (False, True)]
    for agent in agents:
        agent.learn(64).config = dataclasses.replace(agent.config, vf_coef=50.0, ent_coef=1.0)
    assert_same(*(weights(agent.learn(64)) for agent in agents))


@pytest.mark.slow
@pytest.mark.parametrize("order", ["zero first", "zero between", "zero every third"])
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"momentum": 0.9, "dampening": 0.5}])
def test_pytorchs_own_optimiser_is_right(options, order, built, capsys):
    def setup(agent):
        agent.net = nn.Linear(2, 1)
        agent.sgd = torch.optim.SGD(agent.net.parameters(), 0.02, **options)

        def update(x):
            if order == "zero first":
                agent.sgd.zero_grad()
            loss = (agent.net(x) - 3).square().mean()
            if order == "zero between":
                agent.sgd.zero_grad()
            loss.backward()
            agent.sgd.step()
            return loss

        agent.f = agent.compiled(update)

    def script(agent, index):
        if order == "zero every third" and index % 3 == 0:
            agent.sgd.zero_grad()
        agent.sgd.param_groups[0]["lr"] = 0.02 if index < 7 else 0.01
        return agent.f(X), agent.net.weight.grad

    both_ways(setup, script, 10)
    assert built and "eagerly" not in capsys.readouterr().err


def test_freezing_a_parameter_is_followed():
    def setup(agent):
        agent.net = nn.Linear(2, 1)
        agent.adam = sf.nn.Adam(agent.net.parameters(), 0.1)
        agent.f = agent.compiled(lambda x: agent.adam.minimize(agent.net(x).sum()))

    def script(agent, index):
        agent.net.bias.requires_grad_(index != 3)
        return agent.f(X), agent.net.bias

    both_ways(setup, script, 5)


@pytest.mark.parametrize("hook", ["on a weight", "on all modules"])
def test_a_hook_that_comes_later_is_followed(hook):
    def setup(agent):
        agent.net = nn.Linear(2, 1)
        agent.adam = sf.nn.Adam(agent.net.parameters(), 0.1)
        agent.f = agent.compiled(lambda x: agent.adam.minimize(agent.net(x).sum()))

    def script(agent, index):
        if index < 3:
            return agent.f(X)
        if hook == "on a weight":
            handle = agent.net.weight.register_hook(torch.zeros_like)
        else:
            handle = nn.modules.module.register_module_forward_hook(lambda *given: 2 * given[-1])
        with handle:
            return agent.f(X)

    both_ways(setup, script)


def test_a_function_that_freezes_a_weight_trains_it_once():
    def setup(agent):
        agent.net = nn.Linear(2, 1)
        agent.adam = sf.nn.Adam(agent.net.parameters(), 0.1)

        def update(x):
            agent.adam.minimize(agent.net(x).sum())
            agent.net.bias.requires_grad_(False)

        agent.f = agent.compiled(update)

    both_ways(setup, lambda agent, _: (agent.f(X), agent.net.bias))


LEAKS = {
    "tolist": lambda t: t.tolist()[0],
    "numpy": lambda t: float(np.asarray(t)[0]),
    "a list of tensors": lambda t: torch.tensor([t[0], t[1]]),
    "the old constructor": lambda t: torch.Tensor([t[0], t[1]]),
    "a mask's count": lambda t: len(t[t > 1]),
    "nonzero": lambda t: len((t - 1).nonzero()),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_tensors_values_are_never_built_in(leak, capsys):
    def setup(agent):
        agent.t = X.clone()
        agent.f = agent.compiled(lambda x: x * LEAKS[leak](agent.t))

    def script(agent, index):
        agent.t += index == 3
        return agent.f(X)

    both_ways(setup, script)
    said = capsys.readouterr().err
    assert "in Python at test_guards.py:" in said or "shape depends on values" in said


def test_a_generator_of_ones_own_gives_eagers_numbers(built):
    def setup(agent):
        own = torch.Generator().manual_seed(1)
        agent.f = agent.compiled(lambda: [torch.rand(2, generator=own) for _ in range(2)])

    both_ways(setup, lambda agent, _: agent.f())
    assert built


def test_a_result_that_is_part_of_the_state_is_no_copy(built):
    def setup(agent):
        agent.total = torch.zeros(3)
        agent.f = agent.compiled(lambda: agent.total.add_(1)[:2])

    both_ways(setup, lambda agent, _: (agent.f().mul_(2), agent.total))
    assert built


def test_a_change_to_a_container_among_the_arguments_reaches_the_caller(capsys):
    def script(agent, index):
        metrics = {"loss": X}
        agent.f(metrics)
        return metrics

    both_ways(lambda a: setattr(a, "f", a.compiled(lambda d: d.update(loss=2 * X))), script)
    assert "writes to an argument" in capsys.readouterr().err


@pytest.mark.parametrize("new", ["argument", "function"])
def test_what_is_new_at_every_call_is_not_compiled_for_ever(new, monkeypatch, capsys):
    def script(agent, index):
        if new == "function":
            return agent.compiled(lambda x: x + 1)(X)
        return agent.f(lambda x: x + 1)

    monkeypatch.setattr(fitness, "_MOST_SIGNATURES", 2)
    monkeypatch.setattr(compiler, "_MOST_NAMESAKES", 2)
    both_ways(lambda a: setattr(a, "f", a.compiled(lambda g: g(X))), script)
    assert capsys.readouterr().err.count("eagerly") == 1


def count(state):
    state.n += 1
    return state.n


def rebind(state):
    state.weight.data = state.weight.data + 1
    return state.weight * 1


EFFECTS = {
    "changes state.n": count,
    "changes state.seen": lambda state: state.seen.append(0) or len(state.seen),
    "changes state.array": lambda state: float(np.add(state.array, 1, out=state.array)[0]),
    "changes state.weight.data": rebind,
    "changes state.numpy": lambda state: state.numpy.random(),
    "changes NumPy's generator": lambda state: np.random.rand(),
    "changes the generator of `random`": lambda state: random.random(),
    "takes from the iterator state.clock": lambda state: next(state.clock),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_an_effect_on_python_happens_once_a_call_and_is_named(effect, capsys):
    def setup(agent):
        random.seed(0)
        np.random.seed(0)
        state = types.SimpleNamespace(n=0, seen=[], array=np.zeros(1), clock=itertools.count())
        state.weight, state.numpy = torch.zeros(1), np.random.default_rng(0)
        agent.f = agent.compiled(lambda x: x * EFFECTS[effect](state))

    both_ways(setup, lambda agent, _: agent.f(X), 6)
    (line,) = capsys.readouterr().err.splitlines()
    assert "eagerly" in line and effect in line


def test_logging_and_stepping_happen_once_a_call(capsys):
    def setup(agent):
        agent.f = agent.compiled(lambda x: agent.log("x", x))
        agent.g = agent.compiled(lambda: agent.env.step(torch.zeros(1, 1)).obs)

    def script(agent, index):
        agent.f(X * index)
        return agent.g()

    rows = []
    both_ways(setup, script).learn(2, rows.append)
    assert [row["x"] for row in rows] == [6, 7.5]
    said = capsys.readouterr().err
    assert "it logs a value" in said and "it uses an env" in said


def test_a_cache_that_the_first_call_fills_does_not_make_that_call_eager(built):
    def setup(agent):
        cache = {}
        agent.f = agent.compiled(lambda x: x * cache.setdefault("table", torch.arange(2.0)))

    both_ways(setup, lambda agent, _: agent.f(X), 1)
    assert len(built) == 1


class Tally(sf.Agent):
    """Adds to a tensor in a compiled function, with a mistake if asked."""

    mistake = None

    def build(self, networks):
        self.policy, self.total, self.amount = nn.Identity(), torch.zeros(()), 1.0
        self.add = self.compiled(self._add)

    def _add(self):
        self.total.add_(self.total.item() if self.mistake == "reads" else self.amount)
        if self.mistake == "assigns":
            self.amount += 1

    def iterate(self):
        self.collect(1)
        if self.mistake == "drifts":
            self.amount += 1
        self.add()
        return {}


def tally(compile=True):
    return Tally(sf.make("Pendulum-v1", seed=0), sf.AgentConfig(compile=compile))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [("assigns", r"assigns to self\.amount"), ("reads", r"at test_guards\.py:\d+.*compile=False")],
)
def test_what_no_graph_can_hold_is_an_error_or_under_auto_one_line(
    mistake, message, monkeypatch, capsys
):
    monkeypatch.setattr(Tally, "mistake", mistake)
    agent = tally()
    with pytest.raises(sf.ConfigError, match=message):
        agent.learn(1)
    assert (agent.total, agent.amount) == (0, 1)
    monkeypatch.setattr(compiler, "AUTO_CALLS", 1)
    assert tally("auto").learn(3).total == tally(False).learn(3).total
    assert capsys.readouterr().err.count("eagerly") == 1


@pytest.mark.parametrize("stop", [2, 4, 6])
def test_a_value_that_keeps_changing_is_named_and_turns_eager_at_one_step_resumed_or_not(
    stop, monkeypatch, built, capsys
):
    monkeypatch.setattr(Tally, "mistake", "drifts")
    tally().learn(stop).save("agent")
    assert sf.load("agent").learn(8 - stop).total == sum(range(2, 10))
    assert len(built) == 4 and "eagerly" in capsys.readouterr().err
    tally().learn(8)
    assert "it reads self.amount, which keeps changing" in capsys.readouterr().err


def test_a_tensor_that_is_replaced_at_every_call_turns_eager(built, capsys):
    def script(agent, index):
        agent.batch = X * index
        return agent.f()

    both_ways(lambda a: setattr(a, "f", a.compiled(lambda: a.batch + 1)), script, 25)
    assert len(built) == 1 and "it reads a.batch, which keeps" in capsys.readouterr().err


def test_gradients_through_a_function_are_eagers_or_refused(capsys):
    def setup(agent):
        agent.net, agent.other = nn.Linear(2, 2), nn.Linear(2, 1)
        agent.adam = sf.nn.Adam(agent.other.parameters(), 0.1)
        agent.f = agent.compiled(lambda x: agent.net(x))
        agent.g = agent.compiled(
            lambda x: (agent.adam.minimize(agent.other(x).sum()), agent.net(x))
        )

    def gradient(output, agent):
        return torch.autograd.grad(output.sum() + agent.net.bias.sum(), agent.net.bias)

    both_ways(setup, lambda agent, _: gradient(agent.f(X), agent))
    assert "carries a gradient" in capsys.readouterr().err
    with pytest.raises(sf.ConfigError, match="cannot go back"):
        both_ways(setup, lambda agent, _: gradient(agent.g(X)[1], agent))


def test_an_argument_may_be_written_to_or_share_memory_with_what_is():
    def setup(agent):
        agent.total = torch.ones(2)
        agent.f = agent.compiled(lambda x: agent.total.add_(1) * x)
        agent.g = agent.compiled(lambda x: x.mul_(2).sum())

    def script(agent, index):
        x = torch.ones(2, 2).T
        return agent.f(agent.total[:] if index % 2 else X), agent.g(x), x

    both_ways(setup, script)


def test_an_error_in_the_function_is_raised_as_it_is_and_leaves_it_compiled(built, capsys):
    def script(agent, index):
        agent.divisor = index
        if not index:
            with pytest.raises(ZeroDivisionError):
                agent.f(X)
        return agent.f(X) if index else X

    both_ways(lambda a: setattr(a, "f", a.compiled(lambda x: x * (1 / a.divisor))), script, 2)
    assert len(built) == 1 and "eagerly" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_copy_of_an_agent_trains_itself():
    agent = small("SAC", sf.make("Pendulum-v1", 4, seed=0), compile=True).learn(48)
    twin, before = copy.deepcopy(agent), weights(agent)
    twin.learn(32)
    assert_same(weights(agent), before)
    assert_same(weights(agent.learn(32)), weights(twin))


@pytest.mark.slow
@pytest.mark.parametrize("compile", [False, True])
def test_a_dropped_agent_frees_its_buffer_at_once(compile):
    agent = small("SAC", sf.make("Pendulum-v1", 4, seed=0), compile=compile).learn(48)
    gc.collect()  # what compiling left
    gc.disable()
    try:
        memory = weakref.ref(agent.replay.reward.untyped_storage())
        agent.learn(160)
        del agent
        assert memory() is None
    finally:
        gc.enable()
