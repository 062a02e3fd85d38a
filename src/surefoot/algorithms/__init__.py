"""The algorithms that come with Surefoot: one file each, written with public names alone."""

from surefoot.agents.agent import AnyAgent
from surefoot.algorithms.bc import BC
from surefoot.algorithms.distill import Distill
from surefoot.algorithms.dqn import DQN
from surefoot.algorithms.ppo import PPO
from surefoot.algorithms.sac import SAC
from surefoot.algorithms.shac import SHAC
from surefoot.algorithms.sunrise import Sunrise
from surefoot.algorithms.xqc import XQC

SHIPPED: dict[str, type[AnyAgent]] = {
    "ppo": PPO,
    "sac": SAC,
    "sunrise": Sunrise,
    "shac": SHAC,
    "xqc": XQC,
    "dqn": DQN,
    "distill": Distill,
    "bc": BC,
}
