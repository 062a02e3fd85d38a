"""`check_env`: runs an env and holds it to the rules of docs/envs.md."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from gymnasium.spaces import Box

from surefoot.bridge import host
from surefoot.core import spaces, tree
from surefoot.core.errors import ActionError, ConfigError
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines.episodes import select
from surefoot.envs.env import Env
from surefoot.envs.make import is_built_batch, make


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
    actions = [host.move(env._random_action(), env.device) for _ in range(steps)]
    played = _play(env, actions, tamper=False)
    if env._spec.takes_seeds:
        _require(
            _equal(played, _play(env, actions, tamper=False)),
            "One seed, one result",
            "two runs from reset(seed=0) differ",
        )
        _require(
            _equal(played, _play(env, actions, tamper=True)),
            "What you get is yours",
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
        _require(_equal(given, action), "What you pass stays yours", "step() changed its action")
        _check_step(env, step, count + 1)
        count = torch.where(step.done.cpu(), 0, count + 1)
        returned.append(step)
        copies.append(_copy(step))
        if tamper:
            tree.map(torch.zero_, given)
    _require(
        tamper or _equal(returned, copies),
        "What you get is yours",
        "a later call changed a returned tensor",
    )
    return copies


def _check_step(env: Env, step: Step, count: torch.Tensor) -> None:
    _require(isinstance(step, Step), "Steps", "step() must return a Step")
    _check_observation(env, step.obs, "obs")
    _check_observation(env, step.final_obs, "final_obs")
    missing = {"step_count", "episode_return", "diverged"} - step.info.keys()
    _require(not missing, "Steps", f"info lacks {sorted(missing)}")
    for name, kind in [
        ("reward", torch.float32),
        *((flag, torch.bool) for flag in ("terminated", "truncated", "done")),
    ]:
        value = getattr(step, name)
        _check_tensor(env, value, name, (env.num_envs,))
        _require(value.dtype == kind, "Steps", f"{name} is {value.dtype}, not {kind}")
    for name, value in step.info.items():
        _check_tensor(env, value, f"info[{name!r}]", (env.num_envs, *np.shape(value)[1:]))
    _require(
        _equal(step.done, step.terminated | step.truncated),
        "Steps",
        "done is not terminated | truncated",
    )
    ended_only = select(torch, step.done, step.obs, step.final_obs)
    _require(
        _equal(ended_only, step.obs),
        "Every step is a real transition",
        "final_obs differs from obs where the episode goes on",
    )
    _require(
        _equal(step.obs, env.observe()),
        "Every step is a real transition",
        "observe() differs from the last obs",
    )
    _require(
        bool((step.info["step_count"].cpu() == count).all()),
        "Every step is a real transition",
        f"step_count is {step.info['step_count'].tolist()}, not {count.tolist()}",
    )
    diverged = step.info["diverged"]
    harmless = step.reward.isfinite() & (
        ~diverged | (step.truncated & ~step.terminated & (step.reward == 0))
    )
    _require(
        bool(harmless.all()),
        "A diverged slot harms nothing",
        "a reward is not finite, or a diverged step is not a truncation with reward 0",
    )


def _check_observation(env: Env, obs: Tree, what: str) -> None:
    expected, found = tree.paths(spaces.as_tree(env.observation_space)), tree.paths(obs)
    _require(
        found.keys() == expected.keys(),
        "Observations",
        f"{what} has {list(found)}, and its space {list(expected)}",
    )
    for path, space in expected.items():
        name = f"{what}[{path!r}]" if path else what
        _check_tensor(env, found[path], name, (env.num_envs, *space.shape))
        values, (low, high) = host.to_host(found[path]), spaces.integer_range(space)
        dtype = spaces.tensor_dtype(space.dtype)
        _require(values.dtype == dtype, "Observations", f"{name} is {values.dtype}, not {dtype}")
        _require(
            np.isfinite(values).all(), "A diverged slot harms nothing", f"{name} is not finite"
        )
        _require(
            ((low <= values) & (values <= high)).all(), "Observations", f"{name} is outside {space}"
        )


def _check_tensor(env: Env, value: torch.Tensor, name: str, shape: tuple[int, ...]) -> None:
    _require(
        torch.is_tensor(value),
        "Always batched",
        f"{name} is a {type(value).__name__}, not a tensor",
    )
    _require(
        value.shape == shape,
        "Always batched",
        f"{name} has shape {tuple(value.shape)}, not {shape}",
    )
    _require(
        value.device == env.device, "Devices", f"{name} is on {value.device}, not {env.device}"
    )


def _check_masked_reset(env: Env, action: Tree) -> None:
    env.reset(seed=0)
    step, mask = env.step(action), torch.arange(env.num_envs, device=env.device) == 0
    try:
        obs = env.reset(mask=mask)
    except ConfigError as error:
        raise AssertionError(f"The env breaks the rule 'Masked resets': {error}") from error
    _require(
        _equal(obs, select(torch, mask, obs, step.obs)),
        "Masked resets",
        "a slot outside the mask changed",
    )
    expected = torch.where(mask | step.done, 1, 2)
    _require(
        bool((env.step(action).info["step_count"] == expected).all()),
        "Masked resets",
        "the wrong slots restarted",
    )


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

    _require(
        refuses(lambda _, x: torch.cat([x, x])),
        "Always batched",
        "an action for twice the slots was taken",
    )
    _require(
        refuses(invalid),
        "Any tensor is a valid action",
        "a non-finite or out-of-range action was taken",
    )


def _check_state(env: Env, actions: list[Tree]) -> None:
    env.reset(seed=0)
    env.step(actions[0])
    state = env.state_dict()
    expected = [env.step(action) for action in actions]
    env.load_state_dict(state)
    _require(
        _equal([env.step(action) for action in actions], expected),
        "State",
        "a loaded state goes on differently",
    )


_copy = functools.partial(tree.map, lambda x: x.cpu().clone())


def _equal(a: Tree, b: Tree) -> bool:
    a, b = tree.paths(a), tree.paths(b)
    same = (
        np.array_equal(host.to_host(a[path]), host.to_host(b[path]), equal_nan=True)
        for path in a
        if not path.endswith("info/episode/t")  # a monitor's wall-clock time
    )
    return a.keys() == b.keys() and all(same)


def _require(holds: object, rule: str, fault: str) -> None:
    if not holds:
        raise AssertionError(f"The env breaks the rule '{rule}': {fault}.")
