"""A clock for the legs, and the open-loop stepping that a policy corrects."""

from typing import NamedTuple

import numpy as np

from surefoot import ConfigError
from surefoot.robots.scales import Scales
from surefoot.robots.servos import Servos
from surefoot.robots.stance import Stance

DEAD_BAND = 0.05
"""A command that is at most this long is one to stand."""
KNOBS = {"lift": 1.0, "sweep": 1.2, "lead": 1.0, "load": 0.5, "rest": 1.0, "ease": 0.2, "tilt": 0.15, "settle": 1.5}


class Gait(NamedTuple):
    """Tables with a row for each control step of a stride. A biped walks, and a quadruped trots."""

    easing: float
    """The share of the way to the command that the gait goes in a step. A gait that changed or
    stopped at once would throw a running robot over its feet."""
    settling: int
    """The steps for which the legs go on after the last reason to. They then end their half stride."""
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


def plan(
    stance: Stance, scales: Scales, servos: Servos, steps: int, step_height: float, dt: float
) -> Gait:
    model, learnt, swing = stance.model, stance.anatomy.learnt, scales.build.swing
    angles, dofs = model.jnt_qposadr[learnt], model.jnt_dofadr[learnt]
    phase = np.arange(steps) / steps
    heights, targets = np.zeros((steps, len(stance.soles))), np.zeros((steps, 4, len(learnt)))
    loads, support = np.zeros((steps, len(learnt))), stance.support()[:, dofs] / servos.kp
    for leg, late in enumerate(_late_legs(stance)):
        own = (np.arange(steps) + 1 + late * steps // 2) % steps / steps
        in_air = np.minimum(own / swing, 1)
        lift = np.sin(np.pi * in_air).round(12)
        heights[:, leg] = step_height * lift
        targets[:, 0] += KNOBS["lift"] * np.outer(lift, stance.lifted(leg, step_height)[angles])
        # The seconds of travel by which the foot is ahead of its place.
        ahead = np.where(own < swing, -np.cos(np.pi * in_air), 1 - 2 * (own - swing) / (1 - swing))
        ahead *= (1 - swing) * steps * dt / 2
        x, y, _ = stance.centre(leg)
        motions = np.array([[1, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0], [-y, x, 0, 0, 0, 1]])
        rates = np.array([stance.rates(leg, motion)[dofs] for motion in motions])
        targets[:, 1:] += KNOBS["sweep"] * ahead[:, None, None] * rates
        loads += np.outer(np.where(own < swing, -1, 1), support[leg])
    lag = (servos.kd + model.dof_damping[dofs]) / servos.kp
    targets += KNOBS["lead"] * lag * (np.roll(targets, -1, 0) - np.roll(targets, 1, 0)) / (2 * dt)
    targets[:, 0] += KNOBS["load"] * loads
    turn = 2 * np.pi * phase
    return Gait(
        min(1.0, 1 / (KNOBS["ease"] * steps)),
        round(KNOBS['settle'] * steps),
        KNOBS['tilt'],
        np.stack([np.sin(turn), np.cos(turn)], 1),
        KNOBS["rest"] * support.sum(0),
        heights,
        targets,
    )


def _late_legs(stance: Stance) -> np.ndarray:
    """A mask of the legs that swing in the second half of a stride: the right one of a biped, and
    the front right and hind left ones of a quadruped."""
    places = np.array([stance.centre(leg)[:2] for leg in range(len(stance.soles))])
    front, left = (places > places.mean(0)).T
    front |= len(places) == 2
    if len(set(zip(front, left, strict=True))) < len(places):
        raise ConfigError(
            "The feet do not stand left and right of each other, in one pair or two. Pass the "
            "direction that the robot faces as forward, or another pose."
        )
    return front != left
