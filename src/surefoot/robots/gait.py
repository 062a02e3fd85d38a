"""A clock for the legs, and the open-loop stepping that a policy corrects."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from surefoot import Array, ConfigError, Memory
from surefoot.robots.rewards import squares
from surefoot.robots.scales import Scales
from surefoot.robots.servos import Servos
from surefoot.robots.stance import Stance

DEAD_BAND = 0.05
"""A command that is at most this long is one to stand."""
_SWEEP = 1.2
"""The feet are swept further than the command asks, since the servos fall short under load."""
_SETTLING = 1.5
"""The strides that the legs go on for, once there is no reason to step."""
_TILT = 0.15


class Gait(NamedTuple):
    """A biped walks, and a quadruped trots: each foot is in the air for half of a stride.

    The tables have a row for each control step of the stride.
    """

    easing: float
    """The share of the way to the command that the gait goes in a step. A gait that changed or
    stopped at once would throw a running robot over its feet."""
    settling: int
    """The steps that the legs go on for after the last reason to. They then end a half stride."""
    tilt: float
    """A robot that senses more of a lean than this, as a sine, steps to catch itself."""
    clock: np.ndarray
    """`[steps, 2]`: the sine and the cosine of the phase."""
    standing: np.ndarray
    """`[joints]`: offsets of the servos' targets that carry the weight, so that it does not sag."""
    heights: np.ndarray
    """`[steps, legs]`: how high each foot should be after the step."""
    targets: np.ndarray
    """`[steps, 4, joints]`: further offsets, for each of (1, *command)."""

    def initial_memory(self, xp: ModuleType, late: Array) -> Memory:
        """What the gait keeps in a task's memory. `late` robots start with their other legs."""
        return {
            "phase": late * (len(self.clock) // 2),
            "calm": xp.full(len(late), self.settling),
            "gait_command": xp.zeros((len(late), 3)),
            "moving": xp.zeros(len(late)),
        }

    def update(self, xp: ModuleType, memory: Memory, command: Array, lean: Array) -> Memory:
        """Ease towards the command, and decide whether the legs step."""
        must_step = (squares(command) > DEAD_BAND**2) | (squares(lean) > self.tilt**2)
        calm, eased = xp.where(must_step, 0, memory["calm"] + 1), memory["gait_command"]
        in_the_air = memory["phase"] % (len(self.clock) // 2) > 0
        return {
            "calm": calm,
            "gait_command": eased + self.easing * (command - eased),
            "moving": 1.0 * ((calm < self.settling) | in_the_air),
        }

    def next_phase(self, memory: Memory) -> Array:
        return (memory["phase"] + (memory["moving"] > 0)) % len(self.clock)

    def current_row(self, xp: ModuleType, table: np.ndarray, memory: Memory) -> Array:
        """Each robot's row of one of the tables, or zeros where it stands."""
        moving = memory["moving"].reshape(-1, *[1] * (table.ndim - 1))
        return xp.asarray(table)[memory["phase"]] * moving

    def offsets(self, xp: ModuleType, memory: Memory) -> Array:
        """What is added to the standing pose, for the servos' targets."""
        rows = self.current_row(xp, self.targets, memory)
        return self.standing + rows[:, 0] + (memory["gait_command"][:, None] @ rows[:, 1:])[:, 0]


def plan(
    stance: Stance, scales: Scales, servos: Servos, steps: int, step_height: float, dt: float
) -> Gait:
    """Work out the tables of a stride of `steps` control steps."""
    model, learnt, reference = stance.model, stance.anatomy.learnt, scales.reference
    angles, dofs = model.jnt_qposadr[learnt], model.jnt_dofadr[learnt]
    heights, targets = np.zeros((steps, len(stance.soles))), np.zeros((steps, 4, len(learnt)))
    loads, support = np.zeros((steps, len(learnt))), stance.support_torques()[:, dofs] / servos.kp
    for leg, late in enumerate(_second_half_legs(stance)):
        own = (np.arange(steps) + 1 + late * steps // 2) % steps / steps
        in_air = np.minimum(2 * own, 1)
        lift = np.sin(np.pi * in_air).round(12)
        heights[:, leg] = step_height * lift
        targets[:, 0] += np.outer(lift, stance.lifting_offsets(leg, step_height)[angles])
        # The seconds of travel by which the foot is ahead of its place.
        ahead = np.where(own < 0.5, -np.cos(np.pi * in_air), 3 - 4 * own) * steps * dt / 4
        x, y, _ = stance.sole_centre(leg)
        motions = np.array([[1, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0], [-y, x, 0, 0, 0, 1]])
        rates = np.array([stance.joint_speeds(leg, motion)[dofs] for motion in motions])
        targets[:, 1:] += _SWEEP * ahead[:, None, None] * rates
        loads += np.outer(np.where(own < 0.5, -1, 1), support[leg])
    # A damped servo lags its target, so the target leads by as much.
    lag = (servos.kd + model.dof_damping[dofs]) / servos.kp
    targets += lag * (np.roll(targets, -1, 0) - np.roll(targets, 1, 0)) / (2 * dt)
    targets[:, 0] += reference.weight_shift * loads
    turn = 2 * np.pi * np.arange(steps) / steps
    return Gait(
        easing=min(1.0, 1 / (reference.easing * steps)),
        settling=round(_SETTLING * steps),
        tilt=_TILT,
        clock=np.stack([np.sin(turn), np.cos(turn)], 1),
        standing=support.sum(0),
        heights=heights,
        targets=targets,
    )


def _second_half_legs(stance: Stance) -> np.ndarray:
    """A mask of the legs that swing in the second half of a stride.

    They are the right leg of a biped, and the front right and hind left legs of a quadruped.
    """
    places = np.array([stance.sole_centre(leg)[:2] for leg in range(len(stance.soles))])
    front, left = (places > places.mean(0)).T
    front |= len(places) == 2
    if len(set(zip(front, left, strict=True))) < len(places):
        raise ConfigError(
            "The feet do not stand left and right of each other, in one pair or two. Pass the "
            "direction that the robot faces as forward, or another pose."
        )
    return front != left
