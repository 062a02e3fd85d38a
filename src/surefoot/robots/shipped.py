"""The `Joystick`s that have names. Each takes `Joystick`'s arguments."""

from typing import Any

from surefoot.robots.joystick import Joystick
from surefoot.robots.sources import menagerie

_QUADRUPED: dict[str, Any] = {"command_range": ((-0.6, -0.8, -0.7), (1.5, 0.8, 0.7)), "push": 60}
_BIPED: dict[str, Any] = {"command_range": ((-0.5, -0.4, -0.7), (1.0, 0.4, 0.7)), "push": 100}
_WIDE = {f"{leg}_hip_joint": 0.15 if leg[1] == "L" else -0.15 for leg in ("FL", "FR", "RL", "RR")}
_ROUGH: dict[str, Any] = {"terrain": "rough", "pose": _WIDE, "stride": 0.32, "step_height": 0.11}


class Go1(Joystick):
    """Unitree's Go1 quadruped."""

    def __init__(self, **options: Any) -> None:
        options = _QUADRUPED | {"feet": ["FL", "FR", "RL", "RR"]} | options
        super().__init__(options.pop("model", None) or menagerie("unitree_go1"), **options)


class Go1Rough(Go1):
    """The Go1 on rough ground, with a wider stance and a slower and higher gait."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**_ROUGH | options)


class BarkourVB(Joystick):
    """Google's Barkour vB quadruped."""

    def __init__(self, **options: Any) -> None:
        feet = [f"foot_{end}_{side}" for end in ("front", "hind") for side in ("left", "right")]
        options = _QUADRUPED | {"feet": feet} | options
        super().__init__(options.pop("model", None) or menagerie("google_barkour_vb"), **options)


class G1(Joystick):
    """Unitree's G1 humanoid. Its waist and arms are held."""

    def __init__(self, **options: Any) -> None:
        options = _BIPED | {"feet": ["left_foot", "right_foot"]} | options
        super().__init__(options.pop("model", None) or menagerie("unitree_g1"), **options)
