"""Many agents: each row of a `Game` is a slot, and the slots of one game restart together."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError
from surefoot.core.records import IDLE, Step
from surefoot.core.tree import Tree
from surefoot.engines.runner import OnRunner, Result, Slots
from surefoot.envs.games import AGENTS
from surefoot.envs.host import HostEnv, Runner


class GroupEnv(HostEnv):
    """It takes over the runner of `games`, an env that has a game in each slot."""

    def __init__(self, games: HostEnv, size: int, name: str, own_spaces: tuple[Any, Any]) -> None:
        runner = cast(Runner, _GroupRunner(games._runner, size, own_spaces))
        super().__init__(runner, name, games.engine, games.device, None)
        self._seed, self._seed_given, self.group_size = games._seed, games._seed_given, size

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return [x for x in super().call(name, *args, **kwargs) for _ in range(self.group_size)]

    def _on_one(self, slot: int, fn: Callable[[Slots, int], Result], grace: float = 0) -> Result:
        return super()._on_one(slot - slot % self.group_size, fn, grace)

    def _pause(self, mask: np.ndarray) -> bool:
        return False


class _GroupRunner:
    def __init__(self, games: Runner, agents: int, own_spaces: tuple[Any, Any]) -> None:
        self._games, self._agents, self.size, self.dt = games, agents, games.size * agents, games.dt
        self.observation_space = spaces.as_delivered(own_spaces[0])
        self.action_space = own_spaces[1]
        self.save, self.close = games.save, games.close

    def reset(self, seeds: np.ndarray | None, mask: np.ndarray) -> None:
        if ((groups := mask.reshape(-1, self._agents)) != groups[:, :1]).any():
            raise ConfigError(
                f"The {self._agents} slots of a group restart together. Set all of them in the "
                "mask, or none."
            )
        self._games.reset(None if seeds is None else seeds[:: self._agents], groups[:, 0])

    def step(self, action: Tree) -> Step:
        step: Any = self._games.step(tree.map(self._by_game, action))
        done, info = step.done.repeat(self._agents), dict[str, Any]()
        for key, x in step.info.items():
            info[key] = x.repeat(self._agents) if x.ndim == 1 else self._by_slot(x)
        reward, info["episode_return"], *flags = info.pop(AGENTS).T
        info[IDLE], terminated, truncated = (x != 0 for x in flags)
        obs, final_obs = tree.map(self._by_slot, (step.obs, step.final_obs))
        truncated |= done & ~terminated
        return Step(obs, final_obs, reward.astype(np.float32), terminated, truncated, done, info)

    def observe(self) -> Tree:
        return tree.map(self._by_slot, self._games.observe())

    def load(self, state: Tree) -> np.ndarray:
        return self._games.load(state).repeat(self._agents)

    def apply(self, fn: OnRunner[Result], mask: np.ndarray, grace: float = 0) -> list[Result]:
        """The results are one a game."""
        return self._games.apply(fn, self._by_game(mask).any(1), grace)

    def _by_game(self, rows: np.ndarray) -> Any:
        return rows.reshape(self._games.size, self._agents, *rows.shape[1:])

    def _by_slot(self, games: np.ndarray) -> np.ndarray:
        return games.reshape(self.size, *games.shape[2:])
