"""A compiled function gives what eager code gives: by a graph, or eagerly with one line."""

import array
import collections
import dataclasses
import functools
import itertools
import random
import re
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from scripted import Scripted, both_ways
from torch import nn

import surefoot as sf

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
    "a NumPy number": (lambda: [np.float64(2)], lambda o: o[0], lambda o: o.insert(0, np.int8(3))),
    "a NumPy function": (Box, lambda o: np.sqrt(o.scale), set_scale),
    "an array": (lambda: np.full(1, 2.0), lambda o: float(o[0]), lambda o: o.fill(3)),
    "an array as a tensor": (lambda: np.float32([2]), torch.tensor, lambda o: o.fill(3)),
    "a tensor outside": (
        lambda: with_scale(Box()),
        lambda o: o.scale,
        lambda o: setattr(o, "scale", X),
    ),
    "a tensor's values": (lambda: torch.tensor(2.0), lambda o: o, lambda o: o.add_(1)),
    "a list of a tensor's values": (X.clone, lambda o: torch.tensor([o[1], o[0]]), torch.neg_),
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
    "a class's method": (
        lambda: type("Kind", (), {"apply": Box.apply})(),
        lambda o: o.apply(1.0),
        lambda o: setattr(type(o), "apply", lambda _, x: 3 * x),
    ),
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
    eager = "array" in place or "NumPy" in place
    assert (bool(built), capsys.readouterr().err.count("eagerly")) == (not eager, eager)


def test_values_that_it_does_not_read_cost_no_graph(built):
    class Counting(Scripted):
        def scaled(self, x):
            return sf.tree.map(self.scaled_leaf, x)

        def scaled_leaf(self, x):
            return x * self.optimizer.steps * (self.steps if self.verbose else self.scale)

    def setup(agent):
        agent.optimizer, agent.verbose = types.SimpleNamespace(steps=2), False
        agent.f = agent.compiled(agent.scaled)

    def script(agent, index):
        agent.scale = float("1.5")  # an equal number, in another object
        sf.tree.leaves(type("NewLeaf", (), {})())
        return agent.f(X)

    agent = Counting(setup, script, True).learn(30)
    assert len(built) == 1 and agent.results[-1].tolist() == [3, 6]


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


@pytest.mark.parametrize("switches_modes", [False, True])
def test_a_function_may_call_another_and_is_eager_if_it_switches_modes(switches_modes, capsys):
    class Nesting(Scripted):
        def normalize(self, x):
            return self.norm(x) * self.scale

    def setup(agent):
        agent.norm = nn.BatchNorm1d(1, affine=False)
        agent.inner = agent.compiled(agent.normalize)

        def outer(x):
            with agent.inference() if switches_modes else torch.no_grad():
                target = agent.inner(x)
            return agent.norm(x) - target

        agent.f = agent.compiled(outer)

    def script(agent, index):
        agent.scale = 2 + index // 3
        return agent.f(torch.randn(8, 1))

    torch.testing.assert_close(*(Nesting(setup, script, x).learn(5).results for x in (True, False)))
    assert capsys.readouterr().err.count("eagerly") == switches_modes


def test_a_replaced_config_is_used():
    def script(agent, index):
        agent.config = dataclasses.replace(agent.config, gamma=0.5 if index < 3 else 0.9)
        return agent.f(X)

    both_ways(lambda a: setattr(a, "f", a.compiled(lambda x: x * a.config.gamma)), script)


@pytest.mark.parametrize("order", ["zero first", "zero between", "zero every third"])
def test_pytorchs_own_optimiser_is_right_and_eager(order, capsys):
    def setup(agent):
        agent.net = nn.Linear(2, 1)
        agent.sgd = torch.optim.SGD(agent.net.parameters(), 0.02, momentum=0.9, dampening=0.5)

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
    (line,) = capsys.readouterr().err.splitlines()
    assert "eagerly" in line and "at test_guards.py:" in line


def test_a_gradient_that_is_left_in_a_parameter_reaches_the_caller(capsys):
    def setup(agent):
        agent.net = nn.Linear(2, 1)
        agent.f = agent.compiled(lambda x: agent.net(x).sum().backward())

    both_ways(setup, lambda agent, _: (agent.f(X), agent.net.weight.grad))
    assert "it changes agent.net.weight.grad" in capsys.readouterr().err


def test_an_update_may_return_its_loss_and_count_in_a_tensor(built, capsys):
    def setup(agent):
        agent.net, agent.count = nn.Linear(2, 1), torch.zeros(())
        agent.adam = sf.nn.Adam(agent.net.parameters(), 0.1)

        def update(x):
            loss = agent.net(x).square().sum()
            agent.adam.minimize(loss)
            agent.count += 1
            agent.adam.lr *= 0.5
            return {"loss": loss}

        agent.f, agent.first_count = agent.compiled(update), [agent.count]

    agent = both_ways(setup, lambda agent, _: (agent.f(X), agent.count, agent.adam.lr))
    assert agent.count is agent.first_count[0]
    assert len(built) == 1 and "eagerly" not in capsys.readouterr().err


def test_a_network_may_be_an_argument(built, capsys):
    def setup(agent):
        agent.nets = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])
        agent.adam = sf.nn.Adam(agent.nets.parameters(), 0.1)
        agent.f = agent.compiled(lambda net: agent.adam.minimize(net(X).square().sum()))

    both_ways(setup, lambda agent, index: agent.f(agent.nets[index % 2]), 6)
    assert built and "eagerly" not in capsys.readouterr().err


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -SCALE * gradient


NETWORKS = {
    "a backward pass of one's own": lambda net, x: Reversed.apply(net(x)[0]),
    "PyTorch's GRU": lambda net, x: net(x)[0],
    "PyTorch's distributions": lambda net, x: torch.distributions.Normal(
        net(x)[0], 1.0, validate_args=False
    ).rsample(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_the_usual_parts_of_a_network_compile(name, built, capsys, monkeypatch):
    def setup(agent):
        agent.net = nn.GRU(2, 2)
        agent.adam = sf.nn.Adam(agent.net.parameters(), 0.1)
        agent.f = agent.compiled(lambda x: agent.adam.minimize(NETWORKS[name](agent.net, x).sum()))

    def script(agent, index):
        monkeypatch.setitem(globals(), "SCALE", 2.0 if index < 3 else 3.0)
        return agent.f(X[None])

    both_ways(setup, script)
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
    "item": lambda t: t[0].item(),
    "an if": lambda t: 2 if t[0] > 1 else 3,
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
    (line,) = capsys.readouterr().err.splitlines()
    assert "eagerly" in line and ("at test_guards.py:" in line or "shape depends on values" in line)


def test_a_generator_of_ones_own_gives_eagers_numbers(capsys):
    def setup(agent):
        own = torch.Generator().manual_seed(1)
        agent.f = agent.compiled(lambda: [torch.rand(2, generator=own) for _ in range(2)])

    both_ways(setup, lambda agent, _: agent.f())
    assert capsys.readouterr().err.count("eagerly") == 1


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
    assert "it changes args[0]" in capsys.readouterr().err


def count(state):
    state.n += 1
    return state.n


def rebind(state):
    state.weight.data = state.weight.data + 1
    return state.weight * 1


def add_to_array(state):
    state.array += 1
    return torch.from_numpy(state.array).clone()


EFFECTS = {
    "a number": (count, "it changes state.n"),
    "a list": (lambda state: state.seen.append(0) or len(state.seen), "it changes state.seen"),
    "an array": (add_to_array, "it changes state.array"),
    "a tensor's memory": (rebind, "it changes state.weight.data"),
    "a generator": (lambda state: state.numpy.random(), "at test_guards.py:"),
    "NumPy's generator": (lambda state: np.random.rand(), "at test_guards.py:"),
    "random.random": (lambda state: random.random(), "at test_guards.py:|draws from `random`"),
    "random.randint": (lambda state: random.randint(0, 99), "it draws from `random`"),
    "an iterator": (lambda state: next(state.clock), "it changes state.clock"),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_an_effect_on_python_happens_once_a_call_and_is_named(effect, capsys):
    cause, words = EFFECTS[effect]

    def setup(agent):
        random.seed(0)
        np.random.seed(0)
        state = Box()
        state.n, state.seen, state.array, state.clock = 0, [], np.zeros(1), itertools.count()
        state.weight, state.numpy = torch.zeros(1), np.random.default_rng(0)
        agent.f = agent.compiled(lambda x: x * cause(state))

    both_ways(setup, lambda agent, _: agent.f(X), 6)
    (line,) = capsys.readouterr().err.splitlines()
    assert "eagerly" in line and re.search(words, line)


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
    assert said.count("eagerly") == 2


def test_a_cache_that_the_first_call_fills_makes_only_that_call_eager(built, capsys):
    def setup(agent):
        cache = {}
        agent.f = agent.compiled(lambda x: x * cache.setdefault("table", torch.arange(2.0)))

    both_ways(setup, lambda agent, _: agent.f(X), 3)
    assert len(built) == 1 and "for one call, because it changes cache" in capsys.readouterr().err


def test_a_tensor_that_is_replaced_at_every_call_needs_one_graph(built, capsys):
    def script(agent, index):
        agent.batch = X * index
        return agent.f()

    both_ways(lambda a: setattr(a, "f", a.compiled(lambda: a.batch + 1)), script)
    assert len(built) == 1 and "eagerly" not in capsys.readouterr().err


def test_gradients_through_a_function_are_eagers(capsys):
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
    both_ways(setup, lambda agent, _: gradient(agent.g(X)[1], agent))
    assert "carries a gradient" in capsys.readouterr().err
    both_ways(setup, lambda agent, _: gradient(agent.f(agent.net(X)), agent))
    assert "args[0] carries a gradient" in capsys.readouterr().err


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
