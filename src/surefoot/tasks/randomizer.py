"""Draws model fields from their nominal values, on any engine, and refuses what would not work."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import mujoco
import numpy as np

from surefoot.core import randomization
from surefoot.core.errors import ConfigError, SurefootError, brief, suggest
from surefoot.core.randomization import Draw
from surefoot.tasks.streams import SlotRandom
from surefoot.tasks.task import Array, Sim, Task, model_field

FIELDS = (
    "actuator_biasprm",
    "actuator_gainprm",
    "actuator_gear",
    "body_inertia",
    "body_mass",
    "dof_armature",
    "dof_damping",
    "dof_frictionloss",
    "geom_friction",
    "jnt_stiffness",
    "opt.gravity",
)
INERTIAL = {"body_inertia", "body_mass", "dof_armature"}
"""The fields that MuJoCo derives constants from."""
_SIGNED = ("actuator_biasprm", "actuator_gainprm", "actuator_gear", "opt.gravity")


class Randomizer:
    """Built from a dict of draws, or from a function that takes a `Sim` and returns the fields."""

    def __init__(
        self,
        how: Mapping[str, Any] | Callable[[Sim], Mapping[str, Array]],
        model: Any,
        backend: str,
        supported: Iterable[str] = FIELDS,
    ) -> None:
        self._model, self._backend, self._supported = model, backend, list(supported)
        if isinstance(how, Mapping):
            draws = randomization.parse(how)
            self._plan = {
                field: [(draw, self._select(field, draw)) for draw in draws[field]]
                for field in sorted(draws)
            }
            self._function: Callable[[Sim], Mapping[str, Array]] = self._follow_plan
        else:
            self._function = how
        self.fields = self._try()

    def draw(self, xp: Any, size: int, random: Any, task: Any = None) -> dict[str, Array]:
        """New values of each field, `[size, ...]`. A task's method runs on `task`, if given."""
        function: Any = self._function
        if task is not None and isinstance(getattr(function, "__self__", None), Task):
            function = task.randomization

        def read(name: str) -> Array:
            raise ConfigError(f"Randomization cannot read sim.{name}: it comes before the state.")

        return dict(function(Sim(xp, size, random, self._model, 0.0, {}, read)))

    def _follow_plan(self, sim: Sim) -> dict[str, Array]:
        drawn = {}
        for field, steps in self._plan.items():
            value = sim.parameter(field)
            for draw, chosen in steps:
                shape = (1,) * chosen.ndim if draw.shared else chosen.shape
                sample = sim.random.uniform(draw.low, draw.high, shape)
                value = sim.xp.where(chosen, draw.apply(value, sample), value)
            drawn[field] = value
        return drawn

    def _try(self) -> list[str]:
        """Draw a sample, check it, and return its fields."""
        size = 17
        try:
            drawn = self.draw(np, size, SlotRandom([np.random.default_rng(i) for i in range(size)]))
        except SurefootError:
            raise
        except Exception as error:
            raise ConfigError(f"The task's randomization failed: {brief(error)}") from error
        for field, value in drawn.items():
            self._check_supported(field)
            nominal = model_field(self._model, field)
            if np.shape(value) != (size, *nominal.shape):
                raise ConfigError(
                    f"The task's randomization gave {field} of shape {np.shape(value)} for a batch "
                    f"of {size}. It must have shape {(size, *nominal.shape)}."
                )
            self._check_range(field, value)
            if (
                field == "dof_frictionloss"
                and self._backend != "native"
                and value[:, nominal == 0].any()
            ):
                raise ConfigError(
                    "On MJX, only joints with some frictionloss in the model can have it "
                    "randomized. Give each a little, or draw for those alone."
                )
        return sorted(drawn)

    def _select(self, field: str, draw: Draw) -> np.ndarray:
        """A mask of the elements that a draw changes and that the physics reads."""
        self._check_supported(field)
        nominal = model_field(self._model, field)
        chosen = np.ones(nominal.shape, bool)
        if draw.names is not None:
            chosen[~_rows(self._model, field, draw.names)] = False
        if draw.column is not None:
            columns = nominal.shape[-1] if nominal.ndim == 2 or field == "opt.gravity" else 0
            if not 0 <= draw.column < columns:
                raise ConfigError(
                    f"{field} has {columns or 'no'} columns, so no column {draw.column}."
                )
            chosen &= np.arange(columns) == draw.column
        used, condition = _used(self._model, field)
        chosen &= used
        if not chosen.any():
            raise ConfigError(
                f"{field}: {draw} would change nothing, since only {condition} count."
            )
        ends = np.array(
            [np.where(chosen, draw.apply(nominal, end), nominal) for end in (draw.low, draw.high)]
        )
        if isinstance(draw, randomization.Scale) and not nominal[chosen].any():
            raise ConfigError(
                f"{field} is 0 in the model, so Scale changes nothing. Use Offset or Uniform."
            )
        self._check_range(field, ends)
        return chosen

    def _check_supported(self, field: str) -> None:
        if field not in self._supported:
            real = field in FIELDS or hasattr(self._model, field)
            cause = (
                f"{self._backend} would ignore it or get it wrong"
                if real
                else "there is no such field"
            )
            choices = f"Choose from: {', '.join(self._supported)}."
            raise ConfigError(
                f"{field!r} cannot be randomized: {cause}. "
                + (choices if real else suggest(field, self._supported, choices))
            )

    def _check_range(self, field: str, values: np.ndarray) -> None:
        massless = (
            field.startswith("body_")
            and ((values <= 0) & (model_field(self._model, field) > 0)).any()
        )
        if field not in _SIGNED and (massless or (values < 0).any()):
            raise ConfigError(
                f"{field} could be drawn as {values.min():.3g} or less. Keep its range above 0."
            )


def _rows(model: Any, field: str, names: Iterable[str]) -> np.ndarray:
    prefix = field.partition("_")[0]
    kinds = {"body": "nbody", "geom": "ngeom", "jnt": "njnt", "dof": "njnt", "actuator": "nu"}
    if prefix not in kinds:
        raise ConfigError(f"{field} has no named rows. Leave names out.")
    kind = "joint" if kinds[prefix] == "njnt" else prefix
    known = [getattr(model, kind)(index).name for index in range(getattr(model, kinds[prefix]))]
    for name in names:
        if not name or name not in known:
            raise ConfigError(
                f"The model has no {kind} {name!r}. {suggest(name, filter(None, known))}"
            )
    named = np.isin(known, list(names))
    return named[model.dof_jntid] if prefix == "dof" else named


def _used(model: Any, field: str) -> tuple[Any, str]:
    """A mask of the elements of a field that the physics reads, and that in words."""
    if field == "geom_friction":
        meets = (model.geom_contype[:, None] & model.geom_conaffinity) != 0
        body = model.body_weldid[model.geom_bodyid]
        meets = (meets | meets.T) & (body[:, None] != body)
        meets[model.pair_geom1, model.pair_geom2] = meets[model.pair_geom2, model.pair_geom1] = 0
        collides = (meets & (model.geom_priority[:, None] >= model.geom_priority)).any(1)
        columns = np.array([3, 4, 6]) <= model.geom_condim[collides].max(initial=0)
        return collides[:, None] & columns, (
            "geoms that collide, outside a <pair> and with no geom of higher priority, in the "
            "columns that condim uses,"
        )
    if field.startswith("body_"):
        moving = model.body_weldid != 0
        return moving if field == "body_mass" else moving[:, None], "bodies that move"
    if field in ("actuator_gainprm", "actuator_biasprm"):
        gain = field == "actuator_gainprm"
        types = model.actuator_gaintype if gain else model.actuator_biastype
        counts = np.select([types == 0, types == 1], [int(gain), 3], mujoco.mjNGAIN)
        columns = np.arange(mujoco.mjNGAIN) < counts[:, None]
        return columns, "the columns that an actuator's type reads"
    if field == "actuator_gear":
        joint = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
        scalar = joint & np.isin(model.actuator_trnid[:, 0], np.flatnonzero(model.jnt_type >= 2))
        return ~scalar[:, None] | (np.arange(6) == 0), "column 0 of a hinge's or a slide's motor"
    return True, "elements that exist"
