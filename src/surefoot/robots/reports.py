"""What a `Joystick` has worked out: in words, and as data for the robot's own program."""

from typing import TYPE_CHECKING, Any

import numpy as np

from surefoot.robots import gait, senses
from surefoot.robots.servos import Servos

if TYPE_CHECKING:
    from surefoot.robots.joystick import Joystick

_OF_THE_GAIT = ("easing", "settling", "tilt", "clock", "standing", "targets")


def summary(task: "Joystick") -> str:
    (low, high), option = task.command_range, task.model.opt
    commands = zip(("forward", "sideways", "yaw"), low, high, ("m/s", "m/s", "rad/s"), strict=True)
    weights = (f"{name} {weight:g}" for name, (weight, _) in task.rewards.items())
    facts = {
        "Robot": f"{task.robot}, {task.mass:.3g} kg, on {', '.join(task.feet)}",
        "Trunk": f"{task.trunk.name}, {task.height:.3f} m high",
        "Physics": f"{task.physics}, {task.substeps} substeps of {1000 * option.timestep:.3g} ms",
        "Ground": task.ground.summary,
        "Gait": f"a stride of {len(task.gait.clock) * task.control_period:.2f} s, with the feet "
        f"lifted {task.step_height:.3f} m",
        "Commands": ", ".join(f"{name} {a:.2g} to {b:.2g} {unit}" for name, a, b, unit in commands),
        "Pushes": f"up to {task.push:.3g} N, if randomized",
        "Mirror": f"none: {task.mirror}" if isinstance(task.mirror, str) else "left and right",
        "Rewards": ", ".join(weights),
        "Held": ", ".join(task.held.joints) or "nothing",
    }
    width = max(map(len, ["Learnt", *task.servos.joints]))
    lines = [f"{name + ':':10}{fact}" for name, fact in facts.items()]
    lines.append(f"{'Learnt':{width}}" + "".join(f"{name:>11}" for name in Servos._fields[1:]))
    for joint, *values in zip(*task.servos, strict=True):
        lines.append(f"{joint:{width}}" + "".join(f"{value:11.2f}" for value in values))
    return "\n".join(lines)


def deployment(task: "Joystick") -> dict[str, Any]:
    """docs/deploying.md describes each entry."""
    sizes = senses.sizes(len(task.servos.joints))
    layout = [
        {"name": name, "size": sizes[name], "meaning": part.meaning}
        for name, part in senses.STATE.items()
    ]
    return {
        "robot": task.robot,
        "control_period": task.control_period,
        "trunk": task.trunk.name,
        "trunk_frame": task.trunk.frame.tolist(),
        "height": task.height,
        **_table(task.servos),
        "held": _table(task.held),
        "action_scale": task.action_scale,
        "command_range": task.command_range.tolist(),
        "dead_band": gait.DEAD_BAND,
        "gait": {name: np.asarray(getattr(task.gait, name)).tolist() for name in _OF_THE_GAIT},
        "observation": layout,
    }


def _table(servos: Servos) -> dict[str, list[Any]]:
    columns = {name: np.asarray(column).tolist() for name, column in servos._asdict().items()}
    return {"default_pose" if name == "pose" else name: x for name, x in columns.items()}
