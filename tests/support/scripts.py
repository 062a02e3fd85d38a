"""Users' scripts, for tests that edit them."""

import sys
import types
from pathlib import Path

WALK = """
import argparse, dataclasses, os, random, socket, time
from pathlib import Path

import gymnasium as gym
import numpy as np

PAY = 1.0
BONUS = 5.0
STEPS = 100
SETTINGS = {"wind": 0.1, "steps": 100}
ARGS = argparse.Namespace(fee=3, out='a')
SEEN, RNG = [], np.random.default_rng(0)

@dataclasses.dataclass
class Options:
    tip: float = 0.5
    total: int = 100

def late_cost(x, scale=0.5):
    return 2 * x * scale

def charging(fee):
    return lambda: fee

toll = charging(7)

class Walk(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    LIMIT = 2000
    resets = 0

    def __init__(self):
        self.goal = 900
        self.table = np.array([0.0] * 999 + [1.0])
        self.title = 'Walk'
        self.options = Options()
        self.coins, self.seen = [3, 4], SEEN
        self.t = -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.x = 0.0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        self.x += 0.01 * float(action[0])
        paid = PAY
        if self.t > 500:
            paid += BONUS * (self.t == self.goal) - late_cost(self.x) + self.table[self.t % 1000]
            paid += self.coins.pop() if self.coins else 0
            self.seen.append(paid)
            paid += np.load("late.npy")[0] + SETTINGS["wind"] - ARGS.fee - toll() + self.options.tip
        return np.array([np.sin(self.x)], np.float32), paid, self.t > self.LIMIT, False, {}

    def render(self):
        return "a picture"
"""

CART = """
<mujoco>
  <worldbody>
    <geom type="box" size="1 1 1" pos="50 0 0"/>
    <body>
      <joint name="x" type="slide" axis="1 0 0" range="-99 99"/>
      <joint name="y" type="slide" axis="0 1 0"/>
      <geom size="0.1" mass="1"/>
    </body>
  </worldbody>
  <actuator><motor joint="x"/><motor joint="y"/></actuator>
</mujoco>
"""

CART_TASK = """
import gymnasium as gym
import mujoco
import surefoot as sf

class Cart(sf.Task):
    model = "cart.xml"
    max_episode_steps = 5
    action_space = gym.spaces.Box(-1, 1, (2,))
    gain = 1.0

    @property
    def deployment(self):
        model = mujoco.MjModel.from_xml_path("cart.xml")
        joints = [model.joint(x).name for x in model.actuator_trnid[:, 0]]
        return {"joints": joints, "gain": self.gain}

    def reset(self, sim):
        return sf.Start(sim.qpos + sim.random.uniform(-1, 1, (2,)))

    def reward(self, sim, memory, action):
        return sf.Outcome(self.gain * sim.qvel[:, 0])

    def observe(self, sim, memory):
        return sim.qpos

task = Cart()
"""


def write_script(text, *edits, name="script"):
    """`edits` are pairs of what to replace and what with."""
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    Path(f"{name}.py").write_text(text)
    sys.modules.pop(name, None)
    return text


def run_script(text, *edits):
    """The module of a script as a new process would have it."""
    module = types.ModuleType("script")
    module.__file__ = str(Path("script.py").absolute())
    exec(compile(write_script(text, *edits), module.__file__, "exec"), vars(module))
    return module
