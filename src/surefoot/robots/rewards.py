"""A robot's reward. Each term is a function from a `Reading` to `[size]` values."""

from collections.abc import Mapping

from surefoot import Array, ConfigError, read_setting
from surefoot.robots.reading import Reading, Term, squares

Rewards = Mapping[str, float | Term | tuple[float, Term]]


def alive(robot: Reading) -> Array:
    return robot.xp.ones(robot.sim.size)


def tracking(robot: Reading) -> Array:
    """Near 1 at the commanded velocity."""
    return robot.xp.exp(-4 * velocity_error(robot) ** 2)


def velocity_error(robot: Reading) -> Array:
    """Unlike `tracking`, this has a slope both far from the command and near it."""
    return robot.velocity_error / robot.task.pace


def turning(robot: Reading) -> Array:
    return robot.xp.exp(-4 * yaw_error(robot) ** 2)


def yaw_error(robot: Reading) -> Array:
    return robot.yaw_error * robot.task.pace


def gait(robot: Reading) -> Array:
    """Near 1 while each foot is as high as the clock says."""
    heights = robot.xp.maximum(robot.foot_heights, 0)  # a soft foot sinks in
    miss = (heights - robot.wanted_foot_heights) / robot.task.step_height
    return robot.xp.exp(-8 * miss * miss).mean(-1)


def height(robot: Reading) -> Array:
    return (robot.height / robot.task.height - 1) ** 2


def tilt(robot: Reading) -> Array:
    """A quadruped pitches with the ground. It does not roll with it, which would tip it over."""
    pitch = (robot.down if len(robot.task.feet) == 2 else robot.ground_normal)[:, 0]
    return pitch**2 + robot.down[:, 1] ** 2


def bounce(robot: Reading) -> Array:
    return (robot.velocity[:, 2] / robot.task.pace) ** 2


def wobble(robot: Reading) -> Array:
    return squares(robot.spin[:, :2]) * robot.task.pace**2


def slip(robot: Reading) -> Array:
    grounded = robot.foot_heights < 0.1 * robot.task.step_height
    return (squares(robot.foot_velocities[..., :2]) * grounded).mean(-1) / robot.task.pace**2


def splay(robot: Reading) -> Array:
    """How far the joints have moved that do not swing a leg forward."""
    return squares(robot.angles * robot.task.sideways)


def crowding(robot: Reading) -> Array:
    """How far left and right feet have closed in. Fast physics would let the legs cross."""
    sides = robot.task.foot_sides
    width = robot.foot_places[..., 1] @ sides / (sides @ sides)  # 1 in the standing pose
    return robot.xp.maximum(0.8 - width, 0)


def action_rate(robot: Reading) -> Array:
    return squares(robot.action - robot.last_action)


def torque(robot: Reading) -> Array:
    return squares(robot.torques / robot.task.servos.max_torque)


def fidget(robot: Reading) -> Array:
    """The speed of the feet, while the command is to stand."""
    speeds = robot.xp.sqrt(squares(robot.foot_velocities) + 1e-9)
    return speeds.mean(-1) * (1 - robot.moving) / robot.task.pace


WALKING: dict[Term, tuple[float, float]] = {
    # term: (for two legs, for more)
    alive: (5.0, 10.0),
    tracking: (1.5, 1.5),
    velocity_error: (-2.0, -6.0),
    turning: (1.0, 0.8),
    yaw_error: (-0.5, -0.5),
    gait: (1.0, 0.5),
    height: (-20.0, -10.0),
    tilt: (-5.0, -5.0),
    bounce: (-1.0, -1.0),
    wobble: (-0.05, -0.02),
    slip: (-0.5, -0.2),
    splay: (-0.5, -0.2),
    crowding: (-4.0, 0.0),
    action_rate: (-0.1, -0.05),
    torque: (-0.05, -0.05),
    fidget: (-1.0, -1.0),
}
ON_TERRAIN: dict[Term, float] = {tilt: -10.0, wobble: -0.05, splay: -0.05}
"""Weights for a quadruped, which falls on stairs by rolling over unless it puts a leg out."""
FALL = -5.0
"""Paid once. The other terms' sum is never below 0, so that a fall is no way to escape them.

At 0 no term has a slope, so `alive` must outweigh the miss after a sharp change of command.
Otherwise nothing tells the robot there that it is about to roll over.
"""


def select_terms(
    weights: Mapping[Term, float], given: Rewards | None
) -> dict[str, tuple[float, Term]]:
    """A task's terms and the user's, by name, without those of weight 0."""
    terms = {term.__name__: (weight, term) for term, weight in weights.items()}
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"rewards must be a dict of weights and terms by name, not {given!r}.")
    for name, entry in (given or {}).items():
        if callable(entry):
            weight, term = 1.0, entry
        elif isinstance(entry, (tuple, list)) and len(entry) == 2 and callable(entry[1]):
            weight, term = entry
        elif name in terms:
            weight, term = entry, terms[name][1]
        else:
            raise ConfigError(
                f"There is no reward term {name!r}. Choose from: {', '.join(terms)}. For one of "
                "your own, give a function, or a weight and a function."
            )
        terms[name] = (read_setting(f"rewards[{name!r}]", weight, float), term)
    return {name: entry for name, entry in terms.items() if entry[0]}


def weighted_terms(terms: Mapping[str, tuple[float, Term]], robot: Reading) -> dict[str, Array]:
    """Each term times its weight, under its name in `info`."""
    values = {}
    for name, (weight, term) in terms.items():
        if (shape := getattr(value := term(robot), "shape", ())) != (robot.sim.size,):
            raise ConfigError(
                f"The reward term {name!r} gave the shape {shape} for {robot.sim.size} robots. It "
                "must give one number for each: sum over axis 1."
            )
        values[f"reward/{name}"] = weight * value
    return values
