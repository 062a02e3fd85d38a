"""Envs as users bring them: under names that no recipe knows, and stepped by Gymnasium."""

import dataclasses

import gymnasium as gym
import numpy as np


class Catch(gym.Env):
    """A paddle moves beneath a ball that falls at a slant. It sees only a picture of the two."""

    SIDE, ZOOM = 10, 4
    observation_space = gym.spaces.Box(0, 255, (SIDE * ZOOM, SIDE * ZOOM, 1), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(
        self, *, seed: int | None = None, options: dict | None = None
    ) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.row, self.paddle, self.ball = 0, self.SIDE // 2, int(self.np_random.integers(10))
        return self._picture(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.paddle = min(max(self.paddle + int(action) - 1, 0), self.SIDE - 1)
        self.row, self.ball = self.row + 1, (self.ball + self.row % 2) % self.SIDE
        landed = self.row == self.SIDE - 1
        return self._picture(), float(landed and self.ball == self.paddle), landed, False, {}

    def _picture(self) -> np.ndarray:
        cells = np.zeros((self.SIDE, self.SIDE, 1), np.uint8)
        cells[-1, self.paddle], cells[self.row, self.ball] = 128, 255
        return cells.repeat(self.ZOOM, 0).repeat(self.ZOOM, 1)


def renamed(name: str) -> gym.Env:
    if name == "Catch":
        return Catch()
    if name.startswith("MiniGrid"):
        from minigrid.wrappers import ImgObsWrapper

        return gym.wrappers.FlattenObservation(ImgObsWrapper(gym.make(name)))
    return gym.make(dataclasses.replace(gym.spec(name), id=f"Own{name}"), disable_env_checker=True)
