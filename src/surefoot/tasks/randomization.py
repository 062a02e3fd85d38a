"""Draws model fields from their nominal values, on any engine, and refuses what would not work."""

from collections.abc import Callable, Iterable, Mapping
from types import ModuleType

import mujoco
import numpy as np

from surefoot.core.errors import ConfigError, SurefootError, brief, suggest
from surefoot.tasks import draws
from surefoot.tasks.derived import Derivation, Links
from surefoot.tasks.model import by_output, can_collide
from surefoot.tasks.prepared import PreparedTask
from surefoot.tasks.task import Array, Random, Sim, SlotRandom, Task, model_field

FIELDS = (
    "actuator_biasprm",
    "actuator_forcerange",
    "actuator_gainprm",
    "actuator_gear",
    "body_inertia",
    "body_ipos",
    "body_mass",
    "dof_armature",
    "dof_damping",
    "dof_frictionloss",
    "geom_friction",
    "jnt_stiffness",
    "opt.gravity",
)
_SIGNED = ("actuator_", "body_ipos", "opt.gravity")
"""How the names of the fields that may be negative begin."""
PAIR_FRICTION = "pair_friction"
"""A field that only a `Task` can draw."""
SAMPLES = 17
_MIN_FRICTIONLOSS = 1e-12
"""MJX takes a frictionloss of 0, on a joint that was compiled with some, as a lock."""
_OWNERS = {"body": "body", "geom": "geom", "jnt": "joint", "dof": "joint", "actuator": "actuator"}
"""By a field's prefix, what its rows belong to."""

Method = Callable[[Sim], Mapping[str, Array]]
Plan = Mapping[str, list[tuple[draws.Draw, np.ndarray]]]
"""Each field's draws in their order, each with a mask of the elements that it changes."""


class Randomizer:
    """Draws fields, after trying them once. `checks.randomization` finds those with no effect.

    Args:
        how: A dict of draws, or a function that takes a `Sim` and returns the fields.
        backend: What messages call the engine.
        fixed_constraints: Whether a joint that has no frictionloss in the model can never get any.
        task: The task whose model this is. It knows what the model was compiled from.
    """

    def __init__(
        self,
        how: Mapping[str, object] | Method,
        model: mujoco.MjModel,
        backend: str,
        supported: Iterable[str] = FIELDS,
        *,
        fixed_constraints: bool = True,
        task: PreparedTask | None = None,
    ) -> None:
        self.model, self._backend, self._supported = model, backend, list(supported)
        self._supported += [PAIR_FRICTION] if task else []
        self._fixed_constraints = fixed_constraints
        self._read_only_model = task.read_only_model if task else model
        derivation = Derivation(model)
        self._links = Links(derivation, task and task.task.model)
        parsed = draws.parse(how) if isinstance(how, Mapping) else {}
        self.plan: Plan = {
            field: [(draw, self._select(field, draw)) for draw in parsed[field]]
            for field in sorted(parsed)
        }
        self._function: Method = self._follow_plan if isinstance(how, Mapping) else how
        self._refuse_replaced_draws()
        self.requested = self._trial_draws()
        """`[SAMPLES, ...]` of each field that `how` names, from a stream of their own."""
        drawn = self._with_linked(np, self.requested)
        self.fields = sorted(drawn)
        """The requested fields, and those that are linked to them."""
        self.samples = [{field: x[row] for field, x in drawn.items()} for row in range(SAMPLES)]
        self._followers = {*drawn, *derivation.sources} - self.requested.keys() | {PAIR_FRICTION}

    def draw(
        self, xp: ModuleType, size: int, random: Random, task: Task | None = None
    ) -> dict[str, Array]:
        """New values of each field, `[size, ...]`. A task's method runs on `task`, if given."""
        return self._with_linked(xp, self._draw_requested(xp, size, random, task))

    def fill_missing(
        self, saved: Mapping[str, np.ndarray], wanted: Mapping[str, Array]
    ) -> dict[str, np.ndarray]:
        """A saved state, with the model's own value for each linked or derived field that it lacks.

        The first release did not save those, and stepped with the model's own. `wanted` has the
        arrays that the state should hold, by a field's name or by a path that ends in one.
        """
        missing = {
            path: np.broadcast_to(model_field(self.model, field), array.shape)
            for path, array in wanted.items()
            if (field := path.rpartition("/")[2]) in self._followers
        }
        return missing | dict(saved)

    def _draw_requested(
        self, xp: ModuleType, size: int, random: Random, task: Task | None = None
    ) -> dict[str, Array]:
        function = self._function
        if task is not None and isinstance(getattr(function, "__self__", None), Task):
            function = task.randomization

        def read(name: str) -> Array:
            raise ConfigError(f"Randomization cannot read sim.{name}: it comes before the state.")

        return dict(function(Sim(xp, size, random, self._read_only_model, 0.0, {}, read)))

    def _with_linked(self, xp: ModuleType, requested: Mapping[str, Array]) -> dict[str, Array]:
        drawn = self._links.follow(xp, requested)
        if "dof_frictionloss" in drawn and self._fixed_constraints:
            least = _MIN_FRICTIONLOSS * (self.model.dof_frictionloss > 0)
            drawn["dof_frictionloss"] = xp.maximum(drawn["dof_frictionloss"], least)
        return drawn

    def _follow_plan(self, sim: Sim) -> dict[str, Array]:
        drawn = {}
        for field, steps in self.plan.items():
            value = sim.parameter(field)
            for draw, chosen in steps:
                shape = (1,) * chosen.ndim if draw.shared else chosen.shape
                sample = sim.random.uniform(draw.low, draw.high, shape)
                value = sim.xp.where(chosen, draw.apply(value, sample), value)
            drawn[field] = value
        return drawn

    def _trial_draws(self) -> dict[str, np.ndarray]:
        """Draw some samples, and check them."""
        random = SlotRandom([np.random.default_rng(row) for row in range(SAMPLES)])
        try:
            requested = self._draw_requested(np, SAMPLES, random)
        except SurefootError:
            raise
        except Exception as error:
            raise ConfigError(f"The task's randomization failed: {brief(error)}") from error
        for field, value in requested.items():
            self._check_supported(field)
            nominal = model_field(self.model, field)
            if np.shape(value) != (SAMPLES, *nominal.shape):
                raise ConfigError(
                    f"The task's randomization gave {field} of shape {np.shape(value)} for a batch "
                    f"of {SAMPLES}. It must have shape {(SAMPLES, *nominal.shape)}."
                )
            self._check_range(field, value)
            fixed = field == "dof_frictionloss" and self._fixed_constraints
            if fixed and value[:, nominal == 0].any():
                raise ConfigError(
                    "On MJX, only joints with some frictionloss in the model can have it "
                    "randomized. Give each a little, or draw for those alone."
                )
        return {field: np.asarray(value, float) for field, value in requested.items()}

    def _select(self, field: str, draw: draws.Draw) -> np.ndarray:
        """A mask of the elements that a draw changes."""
        self._check_supported(field)
        nominal, chosen = model_field(self.model, field), _chosen_elements(self.model, field, draw)
        if isinstance(draw, draws.Scale) and not nominal[chosen].any():
            raise ConfigError(
                f"{field} is 0 in the model, so Scale changes nothing. Use Offset or Uniform."
            )
        ends = [np.where(chosen, draw.apply(nominal, x), nominal) for x in (draw.low, draw.high)]
        self._check_range(field, np.array(ends))
        return chosen

    def _refuse_replaced_draws(self) -> None:
        for field, steps in self.plan.items():
            replaced = np.zeros(model_field(self.model, field).shape, bool)
            for draw, chosen in reversed(steps):
                if replaced[chosen].all():
                    raise ConfigError(
                        f"{field}: {draw} has no effect, as a later Uniform replaces its values. "
                        "Put the Uniform first."
                    )
                replaced |= chosen & isinstance(draw, draws.Uniform)

    def _check_supported(self, field: str) -> None:
        if field in self._supported:
            return
        choices = f"Choose from: {', '.join(self._supported)}."
        if field in FIELDS or hasattr(self.model, field):
            reason = f"{self._backend} would ignore it or get it wrong. {choices}"
        else:
            reason = f"there is no such field. {suggest(field, self._supported, choices)}"
        raise ConfigError(f"{field!r} cannot be randomized: {reason}")

    def _check_range(self, field: str, values: np.ndarray) -> None:
        if not np.isfinite(values).all():
            raise ConfigError(f"{field} could be drawn as NaN or infinity. Keep its range finite.")
        if field == "actuator_forcerange" and (values[..., 0] > values[..., 1]).any():
            raise ConfigError(f"{field} could be drawn with its ends swapped. Use Scale.")
        if field == "body_ipos":
            moved = (values != self.model.body_ipos).any((0, 2)) & (self.model.body_simple != 0)
            if moved.any():
                name = self.model.body(moved.argmax()).name
                raise ConfigError(
                    f"MuJoCo cannot move the centre of mass of {name!r}, "
                    'as it takes a shortcut for that body. Give it simple="false".'
                )
        nominal = model_field(self.model, field)
        massless = field.startswith("body_") and ((values <= 0) & (nominal > 0)).any()
        if not field.startswith(_SIGNED) and (massless or (values < 0).any()):
            raise ConfigError(
                f"{field} could be drawn as {values.min():.3g} or less. Keep its range above 0."
            )


def named_elements(model: mujoco.MjModel, field: str, names: Iterable[str]) -> np.ndarray:
    """A mask of the elements that belong to some bodies, geoms, joints or actuators."""
    prefix = field.partition("_")[0]
    if prefix not in _OWNERS:
        raise ConfigError(f"{field} has no named rows. Leave names out.")
    kind = _OWNERS[prefix]
    count = model.njnt if kind == "joint" else getattr(model, f"n{kind}")
    known = [getattr(model, kind)(index).name for index in range(count)]
    for name in names:
        if not name or name not in known:
            raise ConfigError(
                f"The model has no {kind} {name!r}. {suggest(name, filter(None, known))}"
            )
    rows = np.isin(known, list(names))
    if prefix == "dof":
        rows = rows[model.dof_jntid]
    elif field == "actuator_gear":
        rows = by_output(model, rows)
    mask = np.zeros(model_field(model, field).shape, bool)
    mask[rows] = True
    return mask


def _chosen_elements(model: mujoco.MjModel, field: str, draw: draws.Draw) -> np.ndarray:
    """A mask of the elements that a draw names and that the physics reads. It is never empty."""
    nominal = model_field(model, field)
    mask = np.ones(nominal.shape, bool)
    if draw.names is not None:
        mask = named_elements(model, field, draw.names)
    if draw.column is not None:
        columns = nominal.shape[-1] if nominal.ndim == 2 or field == "opt.gravity" else 0
        if not 0 <= draw.column < columns:
            raise ConfigError(f"{field} has {columns or 'no'} columns, so no column {draw.column}.")
        mask &= np.arange(columns) == draw.column
    used, condition = _used_elements(model, field)
    mask &= used
    if not mask.any():
        raise ConfigError(f"{field}: {draw} would change nothing, since only {condition} count.")
    return mask


def _used_elements(model: mujoco.MjModel, field: str) -> tuple[np.ndarray, str]:
    """A mask of the elements of a field that the physics could read, and that in words."""
    if field == "geom_friction":
        pairs = can_collide(model)
        pairs[model.pair_geom1, model.pair_geom2] = pairs[model.pair_geom2, model.pair_geom1] = 0
        collides = (pairs & (model.geom_priority[:, None] >= model.geom_priority)).any(1)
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
    if field == "actuator_forcerange":
        return model.actuator_forcelimited[:, None] != 0, "actuators that have a forcerange"
    if field == "actuator_gear":
        joint = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
        scalar = joint & np.isin(model.actuator_trnid[:, 0], np.flatnonzero(model.jnt_type >= 2))
        used = by_output(model, ~scalar)[:, None] | (np.arange(6) == 0)
        return used, "column 0 of a hinge's or a slide's motor"
    return np.array(True), "elements that exist"
