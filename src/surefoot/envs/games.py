"""A PettingZoo parallel env as one Gymnasium env, whose arrays have a row for each agent.

So `serial` and `parallel` run, save and film it like any other, and `groups` makes slots of its
rows. Workers of `parallel` run this, so it imports no PyTorch.
"""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict
from gymnasium.vector.utils import batch_space

from surefoot.core import masks, spaces, tree
from surefoot.core.errors import ConfigError
from surefoot.core.masks import MASK
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.serial import GymSlot
from surefoot.envs.masking import Masks, as_entries

AGENTS = "agents"
"""The entry of a step's info that has these columns for each agent: its reward, its return, whether
it was idle, whether it has terminated and whether it has been truncated."""


def is_game(env: object) -> bool:
    library = sys.modules.get("pettingzoo")
    return library is not None and isinstance(env, library.ParallelEnv | library.AECEnv)


class Game(gym.Env):
    """It ends when no agent is left. An agent that is not playing keeps its last observation.

    Attributes:
        own_spaces: One agent's observations and actions.
        offers_mask: Whether the agents' observations or infos hold masks.
    """

    def __init__(self, env: Any, action_mask: bool) -> None:
        self.env, self.agents = env, list(env.possible_agents)
        self.metadata, name = dict(getattr(env, "metadata", {})), type(env.unwrapped).__name__
        self.name = self.metadata.get("name", name)
        observations, actions = self._shared_spaces()
        first_infos = env.reset(seed=0)[1]
        has_entry = masks.has_entry(observations, actions)
        self.offers_mask = has_entry or any(MASK in info for info in first_infos.values())
        self._masks = Masks(actions) if action_mask or has_entry else None
        more: dict[str, gym.Space] = {MASK: self._masks.space} if self._masks else {}
        with contextlib.suppress(NotImplementedError):
            if callable(env.unwrapped.state):  # some envs keep a variable of that name
                more["privileged"] = spaces.of_batch(tree.map(lambda x: np.array([x]), env.state()))
        if more:
            observations = Dict(list((as_entries(observations) | more).items()))
        self.own_spaces, self._more = (observations, actions), list(more)
        self.observation_space = batch_space(observations, len(self.agents))
        self.action_space = batch_space(actions, len(self.agents))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tree, dict[str, Any]]:
        super().reset(seed=seed)  # the game's seeds come from our generator, which is saved
        obs, info = self.env.reset(seed=int(self.np_random.integers(2**31)), options=options)
        blank = tree.map(_least_value, spaces.as_tree(self.own_spaces[0]))
        self._seen, self._table = [blank] * len(self.agents), np.zeros((len(self.agents), 5))
        return self._observe(obs, info), {}

    def step(self, action: Tree) -> Any:
        rows = {agent: self.agents.index(agent) for agent in self.env.agents}
        given = {agent: tree.map(lambda x, i=i: x[i], action) for agent, i in rows.items()}
        for agent, row in rows.items() if self._masks else ():
            self._masks.check(self._seen[row][MASK], given[agent])  # type: ignore[union-attr]
        obs, reward, terminated, truncated, info = self.env.step(given)
        table = self._table = self._table.copy()
        table[:, 0] = [reward.get(agent, 0) for agent in self.agents]
        table[:, 1] += table[:, 0]
        table[:, 2] = [agent not in rows for agent in self.agents]
        for agent, row in rows.items():
            table[row, 3:] = terminated[agent], truncated[agent]
        is_over = all(x in rows and table[rows[x], 3:].any() for x in self.env.agents)
        numbers = self._numbers(info) | {AGENTS: table}
        return self._observe(obs, info), table[:, 0].sum(), is_over, False, numbers

    def render(self) -> Any:
        inner = self.env.unwrapped
        mode, inner.render_mode = getattr(inner, "render_mode", None), self.render_mode
        try:
            return inner.render()
        finally:
            inner.render_mode = mode

    def close(self) -> None:
        self.env.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self.env.unwrapped, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.env.unwrapped, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        setattr(self.env.unwrapped, name, value)
        return True

    def _shared_spaces(self) -> tuple[gym.Space, gym.Space]:
        if hasattr(self.env, "agent_iter"):
            raise ConfigError(
                f"The agents of {self.name} take turns, and Surefoot steps all agents at once. "
                "Pass its parallel_env, if it has one."
            )
        first, *others = self.agents
        for kind, cure in (("observation", "pad_observations"), ("action", "pad_action_space")):
            space_of = getattr(self.env, f"{kind}_space")
            for agent in (x for x in others if not spaces.same(space_of(x), space_of(first))):
                raise ConfigError(
                    f"One policy serves all agents, but {agent} has the {kind} space "
                    f"{space_of(agent)}, and {first} has {space_of(first)}. Make them alike, as "
                    f"SuperSuit's {cure} does."
                )
        return self.env.observation_space(first), self.env.action_space(first)

    def _observe(self, obs: Mapping[Any, Tree], info: Mapping[Any, Any]) -> Tree:
        state = {"privileged": self.env.state()} if "privileged" in self._more else {}
        for row, agent in enumerate(self.agents):
            seen = self._seen[row]
            if agent in obs:
                seen = as_entries(obs[agent]) if self._more else obs[agent]
            if self._masks:
                is_idle = agent not in self.env.agents or any(self._table[row, 3:])
                mask = self._masks.read(seen.get(MASK, info.get(agent, {}).get(MASK)), is_idle)
                is_blank = is_idle and masks.stuck(mask[None], self._masks.choices)[0]
                seen = seen | {MASK: np.ones_like(mask) if is_blank else mask}
            self._seen[row] = seen | state if state else seen
        layout = spaces.as_tree(self.own_spaces[0])
        return tree.map(lambda _, *rows: np.array(rows), layout, *self._seen)

    def _numbers(self, info: Mapping[Any, Any]) -> dict[str, np.ndarray]:
        """The entries that are single numbers, with NaN for an agent that has none."""
        found: dict[str, np.ndarray] = {}
        for row, agent in enumerate(self.agents):
            for key, value in infos.flatten(info.get(agent, {})).items():
                if isinstance(value, int | float | np.number | np.bool_):
                    found.setdefault(key, np.full(len(self.agents), np.nan))[row] = value
        return found


def members_of(slot: GymSlot) -> tuple[int, str, tuple[Any, Any]] | None:
    """How many agents a game has, its name, and one agent's spaces. None for any other env."""
    env = slot.env
    return (len(env.agents), env.name, env.own_spaces) if isinstance(env, Game) else None


def offers_mask(slot: GymSlot) -> bool:
    """Whether an env says which of its actions are legal. It may take a reset to tell."""
    if isinstance(env := slot.env, Game):
        return env.offers_mask
    if not masks.choices_of(env.action_space):
        return False
    if MASK in as_entries(env.observation_space) or env.has_wrapper_attr("action_masks"):
        return True
    return MASK in (env.reset(seed=0)[1] or {})


def _least_value(leaf: spaces.Leaf) -> np.ndarray:
    zeros = np.zeros(leaf.shape or (), leaf.dtype)
    return zeros.clip(*spaces.integer_range(leaf)).astype(leaf.dtype)
