"""Draws model fields from their nominal values, on any engine, and refuses what would not work."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType

import mujoco
import numpy as np

from surefoot.core import randomization
from surefoot.core.errors import ConfigError, SurefootError, brief, suggest, warn
from surefoot.core.randomization import Draw
from surefoot.tasks import elements, felt
from surefoot.tasks.compiled import CompiledTask
from surefoot.tasks.derived import Derivation
from surefoot.tasks.links import Links
from surefoot.tasks.streams import SlotRandom
from surefoot.tasks.task import Array, Random, Sim, Task, model_field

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
_SIGNED = (
    *(field for field in FIELDS if field.startswith("actuator_")),
    "body_ipos",
    "opt.gravity",
)
SAMPLES = 17
_LEAST_FRICTIONLOSS = 1e-12
"""MJX takes a frictionloss of 0, on a joint that was compiled with some, as a lock."""

Method = Callable[[Sim], Mapping[str, Array]]


class Randomizer:
    """Draws fields, after trying them once. It warns of a draw that the physics cannot feel.

    Args:
        how: A dict of draws, or a function that takes a `Sim` and returns the fields.
        backend: What messages call the engine.
        fixed_constraints: Whether a joint that has no frictionloss in the model can never get any.
        task: The task whose model this is. It knows the model's source, where episodes start
            and which fields are read.
    """

    def __init__(
        self,
        how: Mapping[str, object] | Method,
        model: mujoco.MjModel,
        backend: str,
        supported: Iterable[str] = FIELDS,
        *,
        fixed_constraints: bool = True,
        task: CompiledTask | None = None,
    ) -> None:
        self._model, self._backend, self._supported = model, backend, list(supported)
        self._fixed_constraints = fixed_constraints
        self._links = Links(Derivation(model), task and task.task.model)
        draws = randomization.parse(how) if isinstance(how, Mapping) else {}
        self._plan = {
            field: [(draw, self._select(field, draw)) for draw in draws[field]]
            for field in sorted(draws)
        }
        self._function: Method = self._follow_plan if isinstance(how, Mapping) else how
        self._check_order()
        asked = self._try()
        drawn = self._completed(np, asked)
        self.fields = sorted(drawn)
        self.linked = sorted(drawn.keys() - asked.keys())
        """The fields that only follow others. Older saved states lack them."""
        self.samples = [{field: x[row] for field, x in drawn.items()} for row in range(SAMPLES)]
        """Some draws, from a stream of their own."""
        known = (task.starts, task.fields) if task else ()
        felt.warn_of_unfelt(model, asked, list(self._parts(asked)), *known)

    def draw(
        self, xp: ModuleType, size: int, random: Random, task: Task | None = None
    ) -> dict[str, Array]:
        """New values of each field, `[size, ...]`. A task's method runs on `task`, if given."""
        return self._completed(xp, self._ask(xp, size, random, task))

    def _ask(
        self, xp: ModuleType, size: int, random: Random, task: Task | None = None
    ) -> dict[str, Array]:
        function = self._function
        if task is not None and isinstance(getattr(function, "__self__", None), Task):
            function = task.randomization

        def read(name: str) -> Array:
            raise ConfigError(f"Randomization cannot read sim.{name}: it comes before the state.")

        return dict(function(Sim(xp, size, random, self._model, 0.0, {}, read)))

    def _completed(self, xp: ModuleType, asked: Mapping[str, Array]) -> dict[str, Array]:
        drawn = self._links.follow(xp, asked)
        if "dof_frictionloss" in drawn and self._fixed_constraints:
            least = _LEAST_FRICTIONLOSS * (self._model.dof_frictionloss > 0)
            drawn["dof_frictionloss"] = xp.maximum(drawn["dof_frictionloss"], least)
        return drawn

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

    def _try(self) -> dict[str, np.ndarray]:
        """Draw some samples, and check them."""
        random = SlotRandom([np.random.default_rng(row) for row in range(SAMPLES)])
        try:
            asked = self._ask(np, SAMPLES, random)
        except SurefootError:
            raise
        except Exception as error:
            raise ConfigError(f"The task's randomization failed: {brief(error)}") from error
        for field, value in asked.items():
            self._check_supported(field)
            nominal = model_field(self._model, field)
            if np.shape(value) != (SAMPLES, *nominal.shape):
                raise ConfigError(
                    f"The task's randomization gave {field} of shape {np.shape(value)} for a batch "
                    f"of {SAMPLES}. It must have shape {(SAMPLES, *nominal.shape)}."
                )
            self._check_range(field, value)
            if (
                field == "dof_frictionloss"
                and self._fixed_constraints
                and value[:, nominal == 0].any()
            ):
                raise ConfigError(
                    "On MJX, only joints with some frictionloss in the model can have it "
                    "randomized. Give each a little, or draw for those alone."
                )
        return {field: np.asarray(value, float) for field, value in asked.items()}

    def _parts(self, samples: Mapping[str, np.ndarray]) -> Iterator[felt.Part]:
        """What should each be felt: a field, or else each of its draws and each name in those."""
        for field, values in samples.items():
            if field not in self._plan:
                yield from felt.of_field(self._model, field, values)
            for draw, chosen in self._plan.get(field, ()):
                label = field if draw.column is None else f"column {draw.column} of {field}"
                if draw.names is None:
                    yield felt.Part(field, chosen, label, chosen)
                for name in draw.names or ():
                    mask = elements.named(self._model, field, [name])
                    mask &= chosen.any(0) if mask.ndim == 2 else True  # the draw's columns
                    yield felt.Part(field, mask, f"{label} for {name!r}", chosen)

    def _select(self, field: str, draw: Draw) -> np.ndarray:
        """A mask of the elements that a draw changes."""
        self._check_supported(field)
        nominal, chosen = model_field(self._model, field), elements.chosen(self._model, field, draw)
        if isinstance(draw, randomization.Scale) and not nominal[chosen].any():
            raise ConfigError(
                f"{field} is 0 in the model, so Scale changes nothing. Use Offset or Uniform."
            )
        ends = [np.where(chosen, draw.apply(nominal, x), nominal) for x in (draw.low, draw.high)]
        self._check_range(field, np.array(ends))
        return chosen

    def _check_order(self) -> None:
        for field, steps in self._plan.items():
            replaced = np.zeros(model_field(self._model, field).shape, bool)
            for draw, chosen in reversed(steps):
                if replaced[chosen].all():
                    warn(f"{field}: {draw} has no effect, as a later Uniform replaces its values.")
                replaced |= chosen & isinstance(draw, randomization.Uniform)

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
        if not np.isfinite(values).all():
            raise ConfigError(f"{field} could be drawn as NaN or infinity. Keep its range finite.")
        if field == "actuator_forcerange" and (values[..., 0] > values[..., 1]).any():
            raise ConfigError(f"{field} could be drawn with its ends swapped. Use Scale.")
        if field == "body_ipos":
            moved = (values != self._model.body_ipos).any((0, 2)) & (self._model.body_simple != 0)
            if moved.any():
                name = self._model.body(moved.argmax()).name
                raise ConfigError(
                    f"MuJoCo cannot move the centre of mass of {name!r}, "
                    'as it takes a shortcut for that body. Give it simple="false".'
                )
        massless = (
            field.startswith("body_")
            and ((values <= 0) & (model_field(self._model, field) > 0)).any()
        )
        if field not in _SIGNED and (massless or (values < 0).any()):
            raise ConfigError(
                f"{field} could be drawn as {values.min():.3g} or less. Keep its range above 0."
            )
