"""What a robot's own program must know to run a policy, as its task is seen to behave."""

from typing import Any

import numpy as np

from surefoot.robots.gait import DEAD_BAND, Gait
from surefoot.robots.observations import PARTS
from surefoot.robots.probe import Probe

_ADDED = "what the task's own observe() puts here"


def describe_loop(task: Any) -> dict[str, Any]:
    """The parts of `state`, and how an action becomes targets. docs/deploying.md has each entry."""
    probe, parts = Probe(task), PARTS | task.observations
    key = next((x for x in ("state", "") if np.ndim(probe.obs.get(x, 0)) == 2), None)
    observation = [
        {"name": name or "own", "size": size, "meaning": parts[name].meaning if name else _ADDED}
        for name, size in ([] if key is None else probe.layout(key))
    ]
    return _control(probe, getattr(task, "gait", None)) | {"observation": observation}


def _control(probe: Probe, gait: Gait | None) -> dict[str, Any]:
    """Nothing, if the targets are no sum of a pose, a gait's row and a multiple of the action."""
    memory, pose = probe.memory, probe.task.servos.pose
    if memory["action"].shape[1] != len(pose):
        return {}
    still = ({"moving": 0} if gait else {}) | ({"measured": pose} if probe.task.relative else {})
    rest = probe.targets(0, **still)[0]
    scale = (probe.targets(1, **still)[0] - rest).round(12)
    standing = (rest - pose).round(12)
    found: dict[str, Any] = {"action_scale": scale[0] if np.ptp(scale) < 1e-9 else scale}
    expected = rest + scale * (action := np.roll(memory["action"], 1, 0))
    if probe.task.relative:
        found["relative"], expected = True, expected + memory["measured"] - pose
    if gait:
        commands, rows = np.eye(4)[:, 1:], range(len(gait.clock))
        table = np.array(
            [[probe.targets(0, phase=x, gait_command=y)[0] for y in commands] for x in rows]
        )
        table[:, 1:] -= table[:, :1]
        table[:, 0] -= rest
        factors = np.insert(memory["gait_command"], 0, 1, axis=1)
        expected += (factors[:, None] @ table[memory["phase"]])[:, 0]
        rules = {name: getattr(gait, name) for name in ("easing", "settling", "tilt", "clock")}
        found["dead_band"] = DEAD_BAND
        found["gait"] = rules | {"standing": standing, "targets": table.round(12)}
    else:
        found["standing"] = standing
    return found if np.allclose(probe.targets(action), expected) else {}
