"""Checks for your own envs, and a device that shows device faults without a GPU."""

import enum
import functools
from collections.abc import Callable

import numpy as np
import torch
from gymnasium.spaces import Box

from surefoot.bridge import host
from surefoot.core import masks, spaces, tree
from surefoot.core.errors import ActionError, ConfigError
from surefoot.core.records import IDLE, Step
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.episodes import select
from surefoot.envs.env import Env
from surefoot.envs.make import is_built_batch, make
from surefoot.testing.accelerator import simulated_accelerator

__all__ = ["check_env", "simulated_accelerator"]


class _Rule(enum.Enum):
    """The rules of docs/envs.md, by their names there."""

    BATCHED = "Always batched"
    STEPS = "Steps"
    REAL = "Every step is a real transition"
    GOT = "What you get is yours"
    PASSED = "What you pass stays yours"
    ACTIONS = "Any tensor is a valid action"
    OBS = "Observations"
    DEVICES = "Devices"
    SEEDS = "One seed, one result"
    DIVERGED = "A diverged slot harms nothing"
    MASKS = "Masked resets"
    STATE = "State"

    def require(self, holds: object, fault: str) -> None:
        if not holds:
            raise AssertionError(f"The env breaks the rule '{self.value}': {fault}.")


@torch.no_grad()
def check_env(env: object, steps: int = 100) -> None:
    """Raise an `AssertionError` that names the first rule that the env breaks.

    `env` is an `Env`, which this resets, or anything that `make` takes. Rules about episode ends
    are checked only if one comes within `steps` random steps, so give the env a short limit.
    """
    if not isinstance(env, Env):
        own_size = isinstance(env, (list, tuple)) or is_built_batch(env)
        with make(env, 1 if own_size else 3, max_episode_steps=20) as made:
            return check_env(made, steps)
    env.reset(seed=0)
    if env._masked_choices:  # then which actions there are depends on those before
        actions = list(env.rollout(steps).action)
    else:
        actions = [host.move(env._random_action(None), env.device) for _ in range(steps)]
    played = _play(env, actions, tamper=False)
    if env._spec.takes_seeds:
        again = _play(env, actions, tamper=False)
        _Rule.SEEDS.require(_equal(played, again), "two runs from reset(seed=0) differ")
        _Rule.GOT.require(
            _equal(played, _play(env, actions, tamper=True)),
            "overwriting the tensors that were returned or passed changes what follows",
        )
    _check_masked_reset(env, actions[0])
    _check_refusals(env, actions[0])
    if env._spec.saves_episodes:
        _check_state(env, actions[:10])
    env.check()


def _play(env: Env, actions: list[Tree], tamper: bool) -> list[Tree]:
    """Step from `reset(seed=0)`, checking each step. Returns copies of all that came back."""
    obs = env.reset(seed=0)
    _check_observation(env, obs, "reset()")
    returned, copies = [obs], [_copy(obs)]
    count = torch.zeros(env.num_envs, dtype=torch.int64)
    for action in actions:
        given = tree.map(torch.clone, action)
        if tamper:
            tree.map(torch.zero_, [returned[-1], env.observe()])
        step = env.step(given)
        _Rule.PASSED.require(_equal(given, action), "step() changed its action")
        _check_step(env, step, count + 1)
        count = torch.where(step.done.cpu(), 0, count + 1)
        returned.append(step)
        copies.append(_copy(step))
        if tamper:
            tree.map(torch.zero_, given)
    _Rule.GOT.require(tamper or _equal(returned, copies), "a later call changed a returned tensor")
    return copies


def _check_step(env: Env, step: Step, count: torch.Tensor) -> None:
    _Rule.STEPS.require(isinstance(step, Step), "step() must return a Step")
    _check_observation(env, step.obs, "obs")
    _check_observation(env, step.final_obs, "final_obs")
    missing = set(infos.RESERVED) - {IDLE, *step.info}
    _Rule.STEPS.require(not missing, f"info lacks {sorted(missing)}")
    for name in ("reward", "terminated", "truncated", "done"):
        value, kind = getattr(step, name), torch.float32 if name == "reward" else torch.bool
        _check_tensor(env, value, name, ())
        _Rule.STEPS.require(value.dtype == kind, f"{name} is {value.dtype}, not {kind}")
    for name, value in step.info.items():
        _check_tensor(env, value, f"info[{name!r}]", np.shape(value)[1:])
    ended = (step.terminated | step.truncated).view(-1, env.group_size).all(1)
    ended = ended.repeat_interleave(env.group_size)
    _Rule.STEPS.require(_equal(step.done, ended), "done is not terminated | truncated")

    going_on = _equal(select(torch, step.done, step.obs, step.final_obs), step.obs)
    _Rule.REAL.require(going_on, "final_obs differs from obs where the episode goes on")
    _Rule.REAL.require(_equal(step.obs, env.observe()), "observe() differs from the last obs")
    counted, expected = step.info["step_count"].tolist(), count.tolist()
    _Rule.REAL.require(counted == expected, f"step_count is {counted}, not {expected}")

    contained = step.truncated & ~step.terminated & (step.reward == 0)
    _Rule.DIVERGED.require(
        (step.reward.isfinite() & (contained | ~step.info["diverged"])).all(),
        "a reward is not finite, or a diverged step is not a truncation with reward 0",
    )


def _check_observation(env: Env, obs: Tree, what: str) -> None:
    expected, found = tree.paths(spaces.as_tree(env.observation_space)), tree.paths(obs)
    same_paths = found.keys() == expected.keys()
    _Rule.OBS.require(same_paths, f"{what} has {list(found)}, and its space {list(expected)}")
    for path, space in expected.items():
        name = f"{what}[{path!r}]" if path else what
        _check_tensor(env, found[path], name, space.shape)
        values, (low, high) = host.to_host(found[path]), spaces.integer_range(space)
        dtype = spaces.tensor_dtype(space.dtype)
        _Rule.OBS.require(values.dtype == dtype, f"{name} is {values.dtype}, not {dtype}")
        _Rule.DIVERGED.require(np.isfinite(values).all(), f"{name} is not finite")
        _Rule.OBS.require(((low <= values) & (values <= high)).all(), f"{name} is outside {space}")


def _check_tensor(env: Env, value: torch.Tensor, name: str, row: tuple[int, ...]) -> None:
    """`row` is the shape for one slot."""
    kind = type(value).__name__
    _Rule.BATCHED.require(torch.is_tensor(value), f"{name} is a {kind}, not a tensor")
    shape, expected = tuple(value.shape), (env.num_envs, *row)
    _Rule.BATCHED.require(shape == expected, f"{name} has shape {shape}, not {expected}")
    place = value.device
    _Rule.DEVICES.require(place == env.device, f"{name} is on {place}, not {env.device}")


def _check_masked_reset(env: Env, action: Tree) -> None:
    env.reset(seed=0)
    step, mask = env.step(action), torch.arange(env.num_envs, device=env.device) < env.group_size
    try:
        obs = env.reset(mask=mask)
    except ConfigError as error:
        _Rule.MASKS.require(False, str(error).removesuffix("."))
    others_stayed = _equal(obs, select(torch, mask, obs, step.obs))
    _Rule.MASKS.require(others_stayed, "a slot outside the mask changed")
    counted, expected = _step(env, action).info["step_count"], torch.where(mask | step.done, 1, 2)
    _Rule.MASKS.require((counted == expected).all(), "the wrong slots restarted")


def _check_refusals(env: Env, action: Tree) -> None:
    def refuses(wrong: Callable[[spaces.Leaf, torch.Tensor], torch.Tensor]) -> bool:
        try:
            env.step(tree.map(wrong, spaces.as_tree(env.action_space), action))
            env.check()
        except ActionError:
            return True
        return False

    def invalid(space: spaces.Leaf, x: torch.Tensor) -> torch.Tensor:
        if isinstance(space, Box) and x.is_floating_point():
            return x * np.nan
        return torch.full_like(x.long(), int(spaces.integer_range(space)[1].max()) + 1)

    refuses_double = refuses(lambda _, x: torch.cat([x, x]))
    _Rule.BATCHED.require(refuses_double, "an action for twice the slots was taken")
    _Rule.ACTIONS.require(refuses(invalid), "a non-finite or out-of-range action was taken")


def _check_state(env: Env, actions: list[Tree]) -> None:
    env.reset(seed=0)
    env.step(actions[0])
    state = env.state_dict()
    expected = [_step(env, action) for action in actions]
    env.load_state_dict(state)
    found = [_step(env, action) for action in actions]
    _Rule.STATE.require(_equal(found, expected), "a loaded state goes on differently")


def _step(env: Env, action: Tree) -> Step:
    """Where there is a mask, a legal action that follows from it takes the place of this one."""
    if env._masked_choices:
        mask = host.to_host(env.observe()[masks.MASK])
        action = masks.random_legal(mask, env.action_space, np.random.default_rng(0))
    return env.step(action)


_copy = functools.partial(tree.map, lambda x: x.cpu().clone())


def _equal(a: Tree, b: Tree) -> bool:
    a, b = tree.paths(a), tree.paths(b)
    same = (
        np.array_equal(host.to_host(a[path]), host.to_host(b[path]), equal_nan=True)
        for path in a
        if not path.endswith("info/episode/t")  # a monitor's wall-clock time
    )
    return a.keys() == b.keys() and all(same)
