"""Envs that carry a level from one episode to the next, each in another place."""

import collections
import ctypes
import dataclasses
import enum
import random
import types

import gymnasium as gym
import numpy as np

EPISODES = 0


class Curriculum(gym.Env):
    """Observes its level and its place. An episode has three steps, and `rise` gives its level."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    shared = 0

    def __init__(self, rise, **attributes):
        self.rise, self.count = rise, 0
        vars(self).update(attributes)

    def rise_by(self, amount):
        self.rise = lambda env: amount * counted(env)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.t, self.x = self.rise(self), 0, self.np_random.uniform()
        return np.float32([self.level, self.x]), {}

    def step(self, action):
        self.t, self.x = self.t + 1, self.x + action[0]
        return np.float32([self.level, self.x]), self.level * self.x, self.t == 3, False, {}


@dataclasses.dataclass(frozen=True, slots=True)
class Level:
    number: int


class Stage(enum.Enum):
    EARLY, LATE = 0, 10


class Counting(gym.Wrapper):
    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        self.unwrapped.count = self.episodes
        return super().reset(**options)


def forget():
    """What a new process would find."""
    global EPISODES
    EPISODES = Curriculum.shared = 0


def counted(env):
    env.count += 1
    return env.count


def nested(env):
    env.teacher.record["seen"][0] += 1
    return env.teacher.record["seen"][0]


def replaced(env):
    env.now = Level(env.now.number + 1)
    return env.now.number


def recent(env):
    env.recent.append(env.recent[-1] + 1)
    return sum(env.recent)


def drawn(env):
    if not hasattr(env, "later"):
        env.later = [np.random.default_rng(1), np.random.RandomState(2), random.Random(3)]
    return 7 + env.own.random() + sum(each.random() for each in env.later)


def in_class(env):
    Curriculum.shared += 1
    return Curriculum.shared


def in_module(env):
    global EPISODES
    EPISODES += 1
    return EPISODES


def staged(env):
    env.visits[env.stage.name, 0] += 1
    env.stage = Stage.LATE if env.visits["EARLY", 0] > 3 else Stage.EARLY
    return env.stage.value


WAYS = {
    "attribute": lambda: Curriculum(counted),
    "wrapper": lambda: Counting(Curriculum(lambda env: env.count)),
    "nested": lambda: Curriculum(nested, teacher=types.SimpleNamespace(record={"seen": [0]})),
    "replaced": lambda: Curriculum(replaced, now=Level(0)),
    "deque": lambda: Curriculum(recent, recent=collections.deque([0], 2)),
    "generator": lambda: Curriculum(drawn, own=np.random.default_rng(0)),
    "class": lambda: Curriculum(in_class),
    "enum": lambda: Curriculum(staged, stage=Stage.EARLY, visits=collections.defaultdict(int)),
}


class Remote(Curriculum):
    """It has a handle, as one whose simulator is in a C library."""

    def __init__(self):
        super().__init__(counted, handle=ctypes.c_void_p())
