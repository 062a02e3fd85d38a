"""Whatever an algorithm keeps in its attributes comes back from a checkpoint."""

import collections
import dataclasses
import enum
import logging
import random
import threading
from typing import NamedTuple

import numpy as np
import torch

import surefoot as sf


class Phase(enum.Enum):
    EARLY, LATE = range(2)


class Pair(NamedTuple):
    step: int
    value: torch.Tensor


@dataclasses.dataclass(slots=True)
class Best:
    step: int


class Noise:
    def __init__(self):
        self.level, self.generator, self.lock = 0.0, np.random.default_rng(0), threading.Lock()
        self.itself = self

    def __call__(self):
        with self.lock:
            self.level += self.generator.normal()
        return self.level


class Keeper(sf.Agent):
    def build(self, networks):
        self.policy = torch.nn.Linear(3, 1)
        self.recent, self.counts = collections.deque(maxlen=3), collections.defaultdict(int)
        self.seen, self.noise, self.phase = set(), Noise(), Phase.EARLY
        self.python, self.numpy = random.Random(0), np.random.RandomState(0)
        self.torch, self.logger = torch.Generator().manual_seed(0), logging.getLogger("keeper")

    def iterate(self):
        self.collect(1)
        before = {"late": self.phase is Phase.LATE, "best": getattr(self, "best", Best(0)).step}
        self.recent.append(Pair(self.steps, torch.rand((), generator=self.torch)))
        self.counts[self.steps % 3] += 1
        self.seen.add(self.steps)
        self.best, self.phase = Best(self.steps), Phase.LATE
        self.logger.debug("an iteration")
        return before | {
            "recent": sum(x.step * x.value for x in self.recent),
            "counts": self.counts[0] + self.counts[7] + len(self.seen),
            "random": self.noise() + self.python.random() + self.numpy.rand(),
        }


def test_containers_generators_and_objects_go_on_as_they_were():
    agent = Keeper(sf.make("Pendulum-v1", seed=0), seed=0).learn(5)
    agent.save("agent")
    expected, rows = [], []
    agent.learn(3, expected.append)
    sf.load("agent").learn(3, rows.append)
    for name in ("late", "best", "recent", "counts", "random"):
        assert [row[name] for row in rows] == [row[name] for row in expected]
