"""Other libraries' vector envs as `Simulator`s: EnvPool's, Gymnasium's and Stable-Baselines3's."""

import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import Space
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from surefoot.bridge import host
from surefoot.core import spaces, tree
from surefoot.core.errors import CheckpointError, ConfigError, SimulatorError
from surefoot.core.tree import Tree
from surefoot.core.users_code import is_users
from surefoot.engines import attributes, infos
from surefoot.engines.episodes import NUMPY, SimStep, select
from surefoot.engines.mujoco import MUJOCO_ALARMS
from surefoot.engines.runner import spread
from surefoot.engines.serial import mujoco_data
from surefoot.engines.simulator import Simulator, SimulatorSlots
from surefoot.tasks.task import Array

Results = tuple[Tree, Array, Array, Array, Mapping[str, Tree]]
"""What `Simulator.step` returns."""

_ENDS_TO_BE_SURE = 20
_SB3_MODULE = "stable_baselines3.common.vec_env"


class Vector(Simulator):
    """A vector env. It applies its own limit."""

    own_limit: int | None = None
    """That limit, where the source tells it."""
    takes_seeds = True
    can_pause = False

    def __init__(self, source: Any, observation_space: Space, action_space: Space) -> None:
        self.source, self.name, self.num_envs = source, type(source).__name__, int(source.num_envs)
        self.observation_space, self.action_space = observation_space, action_space

    def envs_in_workers(self) -> list[str]:
        """What `str` gives for each env that runs in another process."""
        return []

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        value = attributes.attribute(self.source, name)
        return [value(*args, **kwargs) if callable(value) else value] * self.num_envs

    def set_attr(self, name: str, value: object) -> None:
        attributes.attribute(self.source, name)
        setattr(self.source, name, value)

    def render(self, slot: int) -> np.ndarray:
        if self.source.render_mode != "rgb_array":
            raise ConfigError(f"To draw this {self.name}, build it with render_mode='rgb_array'.")
        return np.array(self._picture(slot), np.uint8)

    def close(self) -> None:
        self.source.close()

    @abstractmethod
    def _picture(self, slot: int) -> object: ...


class VectorSlots(SimulatorSlots):
    """The slots of a `Vector`, which knows itself how to reach the envs within its source."""

    _simulator: Vector

    def __init__(self, vector: Vector, asked: int) -> None:
        super().__init__(vector, asked, vector.source)
        self.can_pause = vector.can_pause
        envs = vars(getattr(vector.source, "unwrapped", vector.source)).get("envs", ())
        datas = [mujoco_data(env) for env in envs if isinstance(env, gym.Env)]
        self._alarms = [data.warning.number[MUJOCO_ALARMS] for data in datas if data is not None]

    def step(self, ids: np.ndarray | None, action: Tree) -> SimStep:
        result = super().step(ids, action)
        if len(self._alarms) == self.size and any(b"".join([x.tobytes() for x in self._alarms])):
            result.diverged[:] = np.any(self._alarms, axis=1)
            for alarms in self._alarms:
                alarms[:] = 0
        return result

    def load(self, state: Tree, obs: Tree) -> np.ndarray:
        envs = str(self._simulator.envs_in_workers())
        classes: list[type] = [gym.Env]
        for cls in classes:
            classes += cls.__subclasses__()
            if is_users(cls) and f"<{cls.__name__}" in envs and "attributes" in state:
                raise CheckpointError(
                    f"This {self.name} runs {cls.__name__} in other processes, where its state "
                    f"cannot be saved. Pass make the factories and workers. {attributes.START_ANEW}"
                )
        return super().load(state, obs)

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        return self._simulator.call(name, args, kwargs)

    def set_attr(self, name: str, value: object) -> None:
        self._simulator.set_attr(name, value)


class EnvPool(Vector):
    """It can step and reset any of its envs."""

    takes_seeds, can_pause = False, True

    def __init__(self, pool: Any) -> None:
        config = pool.config
        if pool.is_async or config["max_num_players"] > 1 or not hasattr(pool, "num_envs"):
            raise ConfigError(
                "An EnvPool must step all its envs together, with one player each, by Gymnasium's "
                "interface. Build it with envpool.make_gymnasium, and leave batch_size out."
            )
        super().__init__(pool, pool.observation_space, pool.action_space)
        self.own_limit = config["max_episode_steps"]
        self._ended = np.zeros(self.num_envs, bool)

    def reset(self, mask: np.ndarray, seeds: np.ndarray | None) -> Tree:
        """An env that has ended restarts by its next step, which keeps a game's other lives."""
        by_step, self._ended = mask & self._ended & (seeds is None), self._ended & ~mask
        if NUMPY.maybe(forced := mask & ~by_step):
            obs = spread(self.source.reset(_ids(forced))[0], forced)
            if not NUMPY.maybe(by_step):
                return obs
        ignored = spaces.zeros(self.action_space, int(by_step.sum()))
        restarted = spread(self.source.step(ignored, _ids(by_step))[0], by_step)
        return select(np, forced, obs, restarted) if NUMPY.maybe(forced) else restarted

    def step(self, action: Tree, mask: np.ndarray) -> Results:
        if NUMPY.surely(mask):
            results = self.source.step(action)
        else:
            some = tree.map(lambda x: x[mask], action)
            results = spread(self.source.step(some, _ids(mask)), mask)
        self._ended |= results[2] | results[3]
        for bookkeeping in ("env_id", "players", "elapsed_step"):
            results[-1].pop(bookkeeping, None)
        return results

    def set_attr(self, name: str, value: object) -> None:
        raise ConfigError("An EnvPool's envs are fixed once it is built. Build another.")

    def _picture(self, slot: int) -> object:
        return self.source.render([slot])[0]


class AutoresetVector(Vector):
    """A vector env that may restart slots by itself, and may be unable to reset only some.

    A slot that it has restarted is not reset again: its first observation waits here until the
    episode rules call for it.
    """

    cure: str
    """What to do about a source that cannot reset one slot."""

    def __init__(self, source: Any, observation_space: Space, action_space: Space) -> None:
        super().__init__(source, observation_space, action_space)
        self._spaces = spaces.as_tree(spaces.as_delivered(observation_space))
        self._obs: Tree = None
        """Where the source's slots stand."""
        self._fresh = np.zeros(self.num_envs, bool)
        """The slots that the source has restarted, and the episode rules have not."""
        self._overwritten: int | None = 0
        """The ends so far whose final observation was the next first. None once one was not."""

    @abstractmethod
    def _reset_all(self, seeds: np.ndarray | None) -> Tree: ...

    @abstractmethod
    def _reset_some(self, mask: np.ndarray, seeds: np.ndarray | None) -> Tree | None:
        """The observations of the slots of `mask`. None if it cannot leave the others alone, and
        then it may have restarted any."""

    def reset(self, mask: np.ndarray, seeds: np.ndarray | None) -> Tree:
        due = mask if seeds is not None else mask & ~self._fresh
        if NUMPY.surely(due):
            self._obs = self._copied(self._reset_all(seeds))
        elif NUMPY.maybe(due):
            if (rows := self._reset_some(due, seeds)) is not None:
                self._obs = self._with_rows(due, rows)
            elif NUMPY.surely(mask):
                self._obs = self._copied(self._reset_all(seeds))
            else:
                raise ConfigError(
                    f"{self.name} cannot reset some slots and leave the others, which is needed "
                    f"when it does not restart an episode in the step that ends it. {self.cure}"
                )
        self._fresh = self._fresh & ~mask
        return self._obs

    def _final_obs(self, done: np.ndarray, finals: list[Tree | None], before: Tree) -> Tree:
        """What a step led to, within which the source has restarted the slots of `done`.

        `finals` are the last observations of those, and `before` is where the step began.
        """
        self._fresh = done
        if any(final is None for final in finals):
            raise SimulatorError(
                f"{self.name} restarted an episode and gave no final observation, which learning "
                "needs. Have it give that in its info, or pass make the envs' factories."
            )
        final = self._with_rows(done, self._stacked(finals))
        if self._overwritten is not None:
            self._watch_for_overwriting(done, before, final)
        return final

    def _watch_for_overwriting(self, done: np.ndarray, before: Tree, final: Tree) -> None:
        """These sources keep the very array that an env's last step gave, and then reset it."""
        if not _same_rows(done, final, self._obs):
            self._overwritten = None
        elif not _same_rows(done, final, before):
            self._overwritten = (self._overwritten or 0) + 1
        if self._overwritten == _ENDS_TO_BE_SURE:
            raise SimulatorError(
                f"Every final observation of {self.name} equals the next episode's first, as when "
                "its envs reuse one array, which their reset overwrites. Have them return a copy, "
                "or pass make their factories."
            )

    def _with_rows(self, mask: np.ndarray, rows: Tree) -> Tree:
        obs = tree.map(np.copy, self._obs)
        tree.map(lambda x, new: x.__setitem__(mask, new), obs, self._copied(rows))
        return obs

    def _stacked(self, observations: list[Tree]) -> Tree:
        def stack(_: Space, *rows: Any) -> np.ndarray:
            return np.stack([host.to_host(x) for x in rows])

        return tree.map(stack, self._spaces, *observations)

    def _copied(self, obs: Tree) -> Tree:
        """Observations that stay as they are, though the source reuses its buffers."""

        def convert(space: spaces.Leaf, value: Array) -> np.ndarray:
            return (value if type(value) is np.ndarray else host.to_host(value)).astype(space.dtype)

        with np.errstate(over="ignore"):
            return tree.map(convert, self._spaces, obs)

    def _no_attribute(self, name: str) -> ConfigError:
        return ConfigError(f"The envs of {self.name} have no attribute {name!r}. Check the name.")


class GymnasiumVector(AutoresetVector):
    """In any autoreset mode. In next-step mode, a slot that ends is reset before its dummy step."""

    cure = 'Pass the id to sf.make, or use gym.make_vec(..., vectorization_mode="sync").'

    def __init__(self, source: VectorEnv) -> None:
        super().__init__(source, source.single_observation_space, source.single_action_space)
        self._inner: Any = source.unwrapped
        self._has_envs = isinstance(self._inner, SyncVectorEnv | AsyncVectorEnv)
        # Their metadata is the dict of the envs' class, to which other vector envs write too.
        mode = getattr(self._inner, "autoreset_mode", None) or source.metadata.get("autoreset_mode")
        if mode is None:
            raise ConfigError(
                f"{self.name} does not say when it restarts an episode. Set its "
                'metadata["autoreset_mode"] to one of gymnasium.vector.AutoresetMode.'
            )
        self._same_step = AutoresetMode(mode) is AutoresetMode.SAME_STEP

    def step(self, action: Tree, mask: np.ndarray) -> Results:
        obs, reward, terminated, truncated, info = self.source.step(action)
        before, self._obs = self._obs, self._copied(obs)
        if self._same_step:
            done = np.logical_or(host.to_host(terminated), host.to_host(truncated))
            if NUMPY.maybe(done):
                final = self._final_obs(done, self._finals(info.get("final_obs"), done), before)
                return final, reward, terminated, truncated, self._last_info(info, done)
        return self._obs, reward, terminated, truncated, self._numbers(info)

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        if not self._has_envs:
            return super().call(name, args, kwargs)
        self._require(name)
        return list(self._inner.call(name, *args, **kwargs))

    def set_attr(self, name: str, value: object) -> None:
        if not self._has_envs:
            return super().set_attr(name, value)
        self._require(name)
        self._inner.set_attr(name, [value] * self.num_envs)

    def envs_in_workers(self) -> list[str]:
        return list(self._inner.call("__str__")) if isinstance(self._inner, AsyncVectorEnv) else []

    def _picture(self, slot: int) -> object:
        return self.source.render()[slot]

    def _reset_all(self, seeds: np.ndarray | None) -> Tree:
        return self.source.reset(seed=self._seed(seeds))[0]

    def _reset_some(self, mask: np.ndarray, seeds: np.ndarray | None) -> Tree | None:
        """Many a vector env ignores the mask, which shows in the other slots' observations."""
        if type(self.source) is CartPoleVectorEnv:
            return _reset_cart_poles(self.source, mask, self._seed(seeds))
        try:
            obs, _ = self.source.reset(seed=self._seed(seeds), options={"reset_mask": mask.copy()})
        except (AssertionError, ValueError, NotImplementedError):  # as some wrappers refuse
            if self._inner is self.source and self._has_envs:
                raise  # an env's own error
            return None
        pairs = zip(tree.leaves(obs := self._copied(obs)), tree.leaves(self._obs), strict=True)
        others_stayed = all(a[~mask].tobytes() == b[~mask].tobytes() for a, b in pairs)
        return tree.map(lambda x: x[mask], obs) if others_stayed else None

    def _seed(self, seeds: np.ndarray | None) -> Any:
        if seeds is None:
            return None
        return seeds.tolist() if self._has_envs else int(seeds[0])

    def _require(self, name: str) -> None:
        """Asked first, since an error within an `AsyncVectorEnv` would end its workers."""
        if not all(self._inner.call("has_wrapper_attr", name)):
            raise self._no_attribute(name)

    def _finals(self, given: Tree | None, done: np.ndarray) -> list[Tree | None]:
        """The last observation of each slot that ended, from an array of objects or a batch."""
        if getattr(given, "dtype", None) == np.dtype(object):
            return list(given[done])  # type: ignore[index]
        return [tree.map(lambda x, i=i: x[i], given) for i in done.nonzero()[0]]

    def _last_info(self, info: Mapping[str, Any], done: np.ndarray) -> dict[str, np.ndarray]:
        """For the slots that ended, `info` is their reset's, and their step's is within it."""
        own = {k: x for k, x in info.items() if k.lstrip("_") not in ("final_obs", "final_info")}
        if not isinstance(final := info.get("final_info"), Mapping):
            return self._numbers(own)
        parts = [
            {key: x[rows] for key, x in self._numbers(part).items()}
            for part, rows in [(own, ~done), (final, done)]
        ]
        order = np.argsort(np.argsort(done, kind="stable"))
        joined = infos.concatenate(parts, [int((~done).sum()), int(done.sum())])
        return _masked_where_needed({key: x[order] for key, x in joined.items()})

    def _numbers(self, info: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Gymnasium puts the mask of `a/b` at `a/_b`, and we at `_a/b`."""
        flat, found = infos.flatten(info), {}
        for key, value in flat.items():
            group, slash, leaf = key.rpartition("/")
            is_array = isinstance(value, np.ndarray | torch.Tensor)
            if is_array and not leaf.startswith("_") and value.shape[:1] == (self.num_envs,):
                found[key] = host.to_host(value)
                plain = key.removeprefix("sim/") if leaf in infos.RESERVED else key
                if (mask := flat.get(f"{group}{slash}_{leaf}", flat.get(f"_{plain}"))) is not None:
                    found[f"_{key}"] = host.to_host(mask)
        return _masked_where_needed(found)


class Sb3Vector(AutoresetVector):
    """It restarts a slot within the step that ends it."""

    cure = "Pass a DummyVecEnv or a SubprocVecEnv with no VecEnvWrapper around it."
    _FINAL, _TRUNCATED = "terminal_observation", "TimeLimit.truncated"

    def __init__(self, source: Any) -> None:
        super().__init__(source, source.observation_space, source.action_space)
        sb3 = sys.modules[_SB3_MODULE]
        self._bare = isinstance(source, sb3.DummyVecEnv | sb3.SubprocVecEnv)
        """Its envs can be reset one by one, with no wrapper left out."""

    def step(self, action: Tree, mask: np.ndarray) -> Results:
        obs, reward, done, each = self.source.step(action)
        before, self._obs = self._obs, self._copied(obs)
        done, theirs = done.astype(bool), (self._FINAL, self._TRUNCATED)
        truncated = done & [bool(info.get(self._TRUNCATED)) for info in each]
        own = infos.gather([{k: x for k, x in info.items() if k not in theirs} for info in each])
        finals = [each[index].get(self._FINAL) for index in done.nonzero()[0]]
        final = self._final_obs(done, finals, before) if finals else self._obs
        return final, reward, done & ~truncated, truncated, own

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        if not self.source.has_attr(name):
            raise self._no_attribute(name)
        values = self.source.get_attr(name)
        return self.source.env_method(name, *args, **kwargs) if callable(values[0]) else values

    def set_attr(self, name: str, value: object) -> None:
        """Its own `set_attr` would reach only each env's outermost wrapper."""
        if not self.source.has_attr(name):
            raise self._no_attribute(name)
        if self.source.has_attr("set_wrapper_attr"):
            self.source.env_method("set_wrapper_attr", name, value)
        else:
            self.source.set_attr(name, value)

    def envs_in_workers(self) -> list[str]:
        in_workers = isinstance(self.source.unwrapped, sys.modules[_SB3_MODULE].SubprocVecEnv)
        return self.source.env_method("__str__") if in_workers else []

    def _picture(self, slot: int) -> object:
        return self.source.get_images()[slot]

    def _reset_all(self, seeds: np.ndarray | None) -> Tree:
        if seeds is not None:
            if self._bare:
                return self._reset_some(np.ones(self.num_envs, bool), seeds)
            self.source.seed(int(seeds[0]))
        return self.source.reset()

    def _reset_some(self, mask: np.ndarray, seeds: np.ndarray | None) -> Tree | None:
        if not self._bare:
            return None
        starts = [
            self.source.env_method(
                "reset", seed=None if seeds is None else int(seeds[i]), indices=i
            )
            for i in mask.nonzero()[0].tolist()
        ]
        return self._stacked([obs for ((obs, _),) in starts])


def kind_of(source: object) -> type[EnvPool | GymnasiumVector | Sb3Vector] | None:
    """The class that wraps a vector env, or None for any other source. It imports no library."""
    if any(base.__name__ == "EnvPoolMixin" for base in type(source).__mro__):
        return EnvPool
    if isinstance(source, VectorEnv):
        return GymnasiumVector
    sb3 = sys.modules.get(_SB3_MODULE)
    return Sb3Vector if sb3 and isinstance(source, sb3.VecEnv) else None


def _ids(mask: np.ndarray) -> np.ndarray:
    return mask.nonzero()[0].astype(np.int32)


def _reset_cart_poles(source: Any, mask: np.ndarray, seed: int | None) -> np.ndarray:
    """What `gym.make_vec("CartPole-v1")` gives takes no mask, so the others are put back."""
    kept = {name: getattr(source, name) for name in ("state", "steps", "prev_done")}
    obs, _ = source.reset(seed=seed)
    for name, old in kept.items():
        setattr(source, name, np.where(mask, getattr(source, name), old))
    return obs[mask]


def _masked_where_needed(info: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Without text, entries that no slot reports, and the masks of those that all do."""
    kept = {}
    for key, value in info.items():
        mask = info.get(f"_{key}")
        if not key.startswith("_") and value.dtype.kind in "biuf" and (mask is None or mask.any()):
            kept[key] = value
            if mask is not None and not mask.all():
                kept[f"_{key}"] = mask
    return kept


def _same_rows(mask: np.ndarray, a: Tree, b: Tree) -> bool:
    return all(tree.leaves(tree.map(lambda x, y: np.array_equal(x[mask], y[mask]), a, b)))
