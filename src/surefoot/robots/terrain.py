"""The ground that `terrain` names, and the curriculum over its rows."""

import os
import warnings
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from surefoot import Array, ConfigError, Memory, Sim, SurefootWarning, read_setting
from surefoot.robots import patches
from surefoot.robots.ground import Ground, HeightField
from surefoot.robots.rewards import Reading, squares
from surefoot.robots.stance import Stance

Terrain: TypeAlias = str | os.PathLike[str] | np.ndarray | Sequence[Sequence[float]]

_TOP, _COLUMNS = 6, 6
"""The hardest row, where row 0 is flat, and the columns that robots start in."""
_SCATTER = 0.15
_CLIMBABLE, _CLIFF = 0.25, 100
"""Steps, in metres for a Go1."""


class Rough(HeightField):
    """Patches in rows of rising difficulty, or else all at one `level`.

    No robot starts in the outermost patches, except in the flat row. So few walk off the field.
    """

    def __init__(
        self, kinds: Sequence[str], level: float | None, seed: int, stance: Stance, scale: float
    ) -> None:
        columns = [kinds[column % len(kinds)] for column in range(-1, _COLUMNS + 1)]
        rows = [min(row / _TOP, 1) if level is None else level for row in range(_TOP + 2)]
        heights = scale * patches.field(columns, rows, seed)
        super().__init__(heights, scale * patches.CELL, stance, scale)
        self.level, self.patch, self._scatter = level, scale * patches.PATCH, scale * _SCATTER
        hardest = 1 if level is None else level
        self.summary = (
            f"{', '.join(kinds)}, {'rising to' if level is None else 'with'} steps of "
            f"{100 * scale * patches.STEP * hardest:.3g} cm and slopes of "
            f"{np.degrees(patches.SLOPE) * hardest:.3g} degrees"
        )

    def start(self, sim: Sim) -> tuple[Array, Memory]:
        """A slot's first row is drawn, so that a short run sees the hard ground too."""
        xp, draws, zeros = sim.xp, sim.random.uniform(0, 1, (4,)), sim.xp.zeros(sim.size)
        column, row = 1 + xp.floor(draws[:, :2] * np.array([_COLUMNS, _TOP])).T
        if self.level is None:
            row = xp.where(sim.previous["placed"] > 0, sim.previous["next_row"], row)
        middle = (xp.stack([column, row], 1) + 0.5) * self.patch - self.half
        place = self.standing_at(xp, middle + (2 * draws[:, 2:] - 1) * self._scatter)
        progress = dict.fromkeys(("reached", "asked", "covered"), zeros)
        return place, progress | {
            "placed": zeros + 1,
            "row": row,
            "next_row": row,
            "middle": middle,
        }

    def judge(self, memory: Memory, robot: Reading, fell: Array) -> tuple[Memory, dict[str, Array]]:
        """The next episode is a row up if this one leaves its patch and does not fall. It is a row
        down if this one falls within its patch, or covers under half of the commanded distance."""
        xp, row, command = robot.xp, memory["row"], robot.command[:, :2]
        if self.level is not None:
            return {}, {"terrain_level": 0 * row + self.level}
        away = xp.abs(robot.task.trunk.position(robot.sim)[:, :2] - memory["middle"]).max(1)
        speed = xp.sqrt(squares(command) + 1e-12)
        along = (robot.velocity[:, :2] * command).sum(1) / speed
        reached = xp.maximum(memory["reached"], away)
        asked, covered = memory["asked"] + speed, memory["covered"] + along
        left, slow = reached > self.patch / 2, covered < asked / 2 - 1e-2
        move = xp.where(slow | (fell & ~left), -1, left & ~fell)
        progress = {"reached": reached, "asked": asked, "covered": covered}
        return progress | {"next_row": xp.clip(row + move, 0, _TOP)}, {"terrain_level": row / _TOP}


def ground_of(
    terrain: Terrain,
    level: float | None,
    seed: int | None,
    cell: float | None,
    stance: Stance,
    scale: float,
) -> Ground:
    """The ground for `Joystick`'s arguments of those names. Any that would go unused is refused."""
    level = read_setting("terrain_level", level, float | None, at_least=0, at_most=1)
    seed = read_setting("terrain_seed", seed, int | None, at_least=0)
    cell = read_setting("terrain_cell", cell, float | None, above=0)
    name = terrain if isinstance(terrain, str) and not terrain.endswith(".npy") else None
    if name not in (None, "flat", "rough", *patches.KINDS):
        raise ConfigError(
            f"There is no terrain {name!r}. Choose flat, rough, {', '.join(patches.KINDS)}, or "
            "give your own heights as an array or a .npy file."
        )
    unused = {
        "terrain_level": level if name == "flat" else None,
        "terrain_seed": seed if name in ("flat", None) else None,
        "terrain_cell": cell if name else None,
    }
    for argument, value in unused.items():
        if value is not None:
            on = f"terrain={name!r}" if name else "your own heights"
            raise ConfigError(f"{argument} has no effect on {on}. Leave it out, or change terrain.")
    if name == "flat":
        return Ground()
    if name is None:
        heights = _own_heights(terrain) * (1 if level is None else level)
        _require_metres(heights, cell or patches.CELL, scale)
        return HeightField(heights, cell or patches.CELL, stance, scale)
    return Rough([*patches.KINDS] if name == "rough" else [name], level, seed or 0, stance, scale)


def _require_metres(heights: np.ndarray, cell: float, scale: float) -> None:
    """Ground may have walls, but it is not a wall at every few steps."""
    steps = np.abs(np.concatenate([np.diff(heights, axis=axis).ravel() for axis in (0, 1)]))
    cure = "Give heights in metres, with no marks for missing data, and their terrain_cell."
    if steps.max() > _CLIFF * max(scale, cell):
        raise ConfigError(f"terrain has a step of {steps.max():.4g} m between neighbours. {cure}")
    if np.mean(steps > max(cell, _CLIMBABLE * scale)) > 0.25:
        warnings.warn(
            f"Much of terrain is too steep to stand on, with heights that span "
            f"{np.ptp(heights):.3g} m. {cure}",
            SurefootWarning,
            stacklevel=2,
        )


def _own_heights(given: Terrain) -> np.ndarray:
    try:
        stored = isinstance(given, str | os.PathLike)
        heights = np.array(np.load(os.path.expanduser(given)) if stored else given, float)  # type: ignore[arg-type]
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise ConfigError(
            f"terrain cannot be read as heights ({error}). Give a 2-D array of metres, or a file "
            "that numpy.save wrote."
        ) from error
    if heights.ndim != 2 or min(heights.shape) < 2 or not np.isfinite(heights).all():
        raise ConfigError(
            "terrain's heights must be finite metres, in at least 2 rows and 2 columns. These have "
            f"the shape {heights.shape}, and {np.sum(~np.isfinite(heights))} are not finite."
        )
    return heights
