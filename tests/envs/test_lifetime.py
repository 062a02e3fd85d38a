"""A closed env holds no threads, and a dropped one is freed without the cycle collector."""

import gc
import os
import weakref

import pytest
import torch
from doubles import Counter
from jax_doubles import Pendulum, Root
from simulators import Walk
from sled import Sled

import surefoot as sf

RANDOM = {"body_mass": sf.Scale(1, 2)}


@pytest.fixture(autouse=True)
def _no_collector():
    gc.disable()
    yield
    gc.enable()


def threads():
    return set(os.listdir("/proc/self/task"))


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("source", [Sled, "Ant-v5"])
def test_the_threads_of_a_task_end_when_it_is_closed_or_dropped(source, closed):
    before = threads()
    env = sf.make(source, 4, engine="native", workers=4, randomize=RANDOM, max_episode_steps=2)
    own = threads() - before
    kept = env.rollout(3), env.state_dict(), env.drawn()
    assert len(own) == 3 and kept
    if closed:
        env.close()
    else:
        del env
    assert not own & threads()


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (Sled, {"engine": "native", "randomize": RANDOM}),
        (Counter, {}),
        (Counter, {"engine": "parallel"}),
        (Walk, {}),
        (Pendulum, {"requires_grad": True}),
    ],
)
def test_a_dropped_env_is_freed_at_once(source, options):
    env = sf.transforms.FrameStack(sf.make(source, 2, **options), 2)
    action = torch.zeros(2, *env.action_space.shape, requires_grad=True)
    env.rollout(2, lambda obs: action)
    root = env._root
    runner = getattr(root, "_runner", None)
    parts = [env, root, *([runner, getattr(runner, "slots", runner)] if runner else [])]
    alive = [weakref.ref(part) for part in parts]
    del env, root, runner, parts
    assert [part() for part in alive] == [None] * len(alive)


@pytest.mark.slow
def test_a_gradient_outlives_its_env():
    action = torch.tensor([[0.25], [0.0]], requires_grad=True)
    reward = sf.make(Root, 2, requires_grad=True).rollout(1, lambda obs: action).reward
    with pytest.warns(sf.SurefootWarning, match="not finite in slot 1"):
        reward.sum().backward()
    assert action.grad.tolist() == [[1], [0]]
