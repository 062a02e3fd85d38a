"""Steps an engine beside C MuJoCo in many situations, and says what differs.

Every step starts from a state that both share, so no error has time to grow, and a step can be
held to a bound that no dropped feature fits under. Correct engines differ in four ways, and each
is taken out in its own way:

- A solver that is cut short stops elsewhere. Both start from the converged answer, which neither
  then leaves unless it is solving another problem.
- Collision routines put the points of a contact elsewhere. MuJoCo borrows the engine's points
  for the geoms that both find touching, and keeps its own contact parameters. It keeps the
  contacts that the engine misses too, unless the model has asked for a cap on their number.
- Equalities may or may not anticipate the curving of their paths. MuJoCo tries both.
- float32 rounds. MuJoCo repeats the step from states that differ by as much.
"""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import mujoco
import numpy as np

from surefoot.checks.situations import Pose, Trial, contact_poses, mujoco_warnings_off, start_poses
from surefoot.core.errors import SimulatorError
from surefoot.tasks.model import set_fields

Fields = Mapping[str, np.ndarray]
"""Fields of one `MjData` or one `MjModel`, by name."""

_SHARED = (
    *("time", "qpos", "qvel", "act", "qacc_warmstart", "eq_active"),
    *("ctrl", "xfrc_applied", "mocap_pos", "mocap_quat"),
)
"""The state and the inputs that both engines are given before every step."""
_CARRIED = ("history", "plugin_state")
"""The state that each engine must keep up by itself from step to step, such as delay lines."""

_INTENSITIES = (1.0, 0.3, 0.05, 0.3, 1.0, 0.05)
"""There is one trial at each of these."""
_CONTACT_STEPS, _CONTACT_INTENSITY = 12, 0.3
"""The single steps that are taken against each kind of fixed geom."""
_STEPS, _MAX_STEPS = 2, 200
"""The steps that are taken in each situation, and the most that a model's delays raise that to."""
_STATE = ("qvel", "qpos", "act")
_FORCES = ("actuator_force", "qfrc_actuator", "qfrc_passive", "qfrc_bias", "qfrc_constraint")
"""The forces behind a step. If the motion differs, the first of these that does is named."""

_ROUNDING = 4 * float(np.finfo(np.float32).eps)
_REPEATS = 3
_CONVERGED = {"iterations": 100, "ls_iterations": 50, "solver": mujoco.mjtSolver.mjSOL_NEWTON}
_SPREADS = 10
"""The multiple of `_Sample.spread` by which an element may differ."""
_ELEMENT_SHARE, _QUANTITY_SHARE, _FLOOR = 1e-2, 1e-3, 1e-6
"""The shares of an element's own size, and of its quantity's, that are allowed as well."""
_IMPLICIT_STEP_SHARE = 0.25
"""Implicit integrators choose which derivatives to keep. So the accelerations are held to the
bound, and the step that is made of them only to this share."""
_EXPLICIT = (mujoco.mjtIntegrator.mjINT_EULER.value, mujoco.mjtIntegrator.mjINT_RK4.value)
_MIN_SITUATIONS = 3
"""The situations in which a quantity must differ. Fewer may be a contact that one just missed."""


class Contacts(NamedTuple):
    """The active contacts, with a row of each of these `mjContact` fields for each."""

    geom: np.ndarray
    dist: np.ndarray
    pos: np.ndarray
    frame: np.ndarray


Step = Callable[[Fields], tuple[Fields, Contacts]]
"""One physics step from a state and inputs. Gives all the `MjData` fields that it has."""


class Engine(Protocol):
    """The engine under test."""

    name: str
    caps_contacts: bool
    """Whether the model asks this engine to leave some contacts out."""

    def version(self) -> str:
        """Everything that its results depend on, other than the model."""

    def stepper(self, drawn: Fields, forces: bool) -> Step:
        """Its step with some model fields redrawn, then `mj_rnePostConstraint` if `forces`."""


@dataclass(frozen=True)
class EngineCheck:
    """A model, and an engine that claims to simulate it."""

    model: mujoco.MjModel
    engine: Engine
    fields: frozenset[str] = frozenset()
    """The `MjData` fields to compare, besides the state."""
    forces: bool = False
    """Whether `mj_rnePostConstraint` follows each step."""
    draws: Sequence[Fields] = ()
    """Samples of the randomized model fields."""
    starts: Sequence[Pose] = ()
    """Samples of where episodes start."""


class _Sample(NamedTuple):
    situation: int
    before: Fields
    theirs: Fields
    """What the engine under test gave."""
    ours: Fields
    """What C MuJoCo gave."""
    spread: Fields
    """How far rounding, a converged solver or plain equalities move each element of that."""


class _Quantity(NamedTuple):
    """A field, or one sensor's part of `sensordata`."""

    field: str
    part: slice = slice(None)
    share: float = _QUANTITY_SHARE
    """The share of its largest element by which any element may differ."""


def difference(check: EngineCheck) -> str | None:
    """What the engine gets wrong, as a clause, or None if it agrees with C MuJoCo."""
    with mujoco_warnings_off():
        samples = list(_samples(check))
    if len({sample.situation for sample in samples}) < _MIN_SITUATIONS:
        raise SimulatorError("the model diverges in C MuJoCo under random controls")
    model = check.model

    def findings(*quantities: _Quantity) -> Iterator[str]:
        return filter(None, (_finding(check, samples, quantity) for quantity in quantities))

    if motion := next(findings(*_motion(model)), None):
        cause = next(findings(*map(_Quantity, _FORCES)), None)
        return f"{motion}, as {cause}" if cause else motion
    sensors = [
        _Quantity("sensordata", slice(start, start + size))
        for start, size in zip(model.sensor_adr, model.sensor_dim, strict=True)
        if "sensordata" in check.fields
    ]
    others = map(_Quantity, sorted(check.fields - {"sensordata", *_STATE}))
    found = list(findings(*sensors, *others))
    more = f"; and {len(found) - 2} more differ" if len(found) > 2 else ""
    return "; ".join(found[:2]) + more or None


def _motion(model: mujoco.MjModel) -> list[_Quantity]:
    if int(model.opt.integrator) in _EXPLICIT:
        return [*map(_Quantity, _STATE)]
    loose = [_Quantity(name, share=_IMPLICIT_STEP_SHARE) for name in ("qvel", "qpos")]
    return [_Quantity("qacc"), _Quantity("act"), *loose]


def _samples(check: EngineCheck) -> Iterator[_Sample]:
    model = copy.copy(check.model)
    poses, draws = start_poses(model, check.starts), check.draws or [{}]
    delays = [*model.actuator_delay, *model.sensor_delay + model.sensor_interval[:, 0]]
    long = min(_STEPS + math.ceil(max(delays, default=0) / model.opt.timestep), _MAX_STEPS)
    situations = itertools.count()
    for index, intensity in enumerate(_INTENSITIES):
        drawn = draws[index % len(draws)]
        set_fields(model, drawn)
        step = check.engine.stepper(drawn, check.forces)
        trial = Trial(model, poses[index % len(poses)], intensity, seed=index)
        for count, _ in enumerate(trial.situations()):
            steps = _STEPS if count else long  # once, for long enough that every delay runs out
            yield from _side_by_side(check, trial, step, steps, next(situations))
    for pose, seed in itertools.product(contact_poses(model, poses[0]), range(_CONTACT_STEPS)):
        trial = Trial(model, pose, _CONTACT_INTENSITY, seed)
        yield from _side_by_side(check, trial, step, 1, next(situations))


def _side_by_side(
    check: EngineCheck, trial: Trial, step: Step, steps: int, situation: int
) -> Iterator[_Sample]:
    names = {*_STATE, *_FORCES, "qacc", "sensordata", *check.fields}
    carried = {name: getattr(trial.data, name).copy() for name in _CARRIED}
    for count in range(steps):
        trial.draw_inputs()
        if count == steps - 1:
            trial.kick()
        with _converging(trial.model):
            mujoco.mj_forward(trial.model, trial.data)
        trial.data.qacc_warmstart = trial.data.qacc
        if not trial.stable():
            return
        before = {name: np.array(getattr(trial.data, name)) for name in _SHARED}
        theirs, contacts = step(before | carried)
        if not _has_same_points(trial.data, contacts, capped := check.engine.caps_contacts):
            answer = _converged_with(contacts, trial, capped)
            trial.data.qacc_warmstart = before["qacc_warmstart"] = answer
            theirs, contacts = step(before | carried)
        carried = {name: theirs[name] for name in _CARRIED}
        if reference := _reference_step(trial, contacts, names, check):
            compared = {name: theirs[name] for name in names & theirs.keys()}
            yield _Sample(situation, before, compared, *reference)


def _converged_with(theirs: Contacts, trial: Trial, capped: bool) -> np.ndarray:
    """The accelerations that the engine's points of contact lead to."""
    model, data, state = trial.model, trial.data, trial.save()
    with _converging(model):
        mujoco.mj_step1(model, data)
        _borrow(theirs, model, data, capped)
        mujoco.mj_step2(model, data)
    answer = data.qacc.copy()
    trial.restore(state)
    return answer


def _reference_step(
    trial: Trial, theirs: Contacts, names: Collection[str], check: EngineCheck
) -> tuple[Fields, Fields] | None:
    """C MuJoCo's step and its spread, or None if that cannot be compared with the engine's."""
    model, data, state = trial.model, trial.data, trial.save()
    capped = check.engine.caps_contacts

    def attempt(borrowed: Contacts | None, rounding: float = 0.0, plain: bool = False) -> Fields:
        def perturbed(x: np.ndarray) -> np.ndarray:
            return x + rounding * (1 + np.abs(x)) * trial.random.standard_normal(x.shape)

        trial.restore(state)
        data.qpos, data.qvel, data.act = map(perturbed, (data.qpos, data.qvel, data.act))
        if borrowed is None and not plain:
            mujoco.mj_step(model, data)
        else:
            mujoco.mj_step1(model, data)
            if borrowed is not None:
                _borrow(borrowed._replace(dist=perturbed(borrowed.dist)), model, data, capped)
            if plain:
                _make_equalities_plain(data)
            mujoco.mj_step2(model, data)
        if check.forces:
            mujoco.mj_rnePostConstraint(model, data)
        return {name: np.array(getattr(data, name), float).ravel() for name in names}

    attempt(None)
    borrowed = None if _has_same_points(data, theirs, capped) else theirs
    if borrowed is not None and model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4:
        return None  # its inner stages find contacts of their own
    others = [attempt(borrowed, _ROUNDING) for _ in range(_REPEATS)]
    with _converging(model):
        others.append(attempt(borrowed))
        if data.ne:
            others.append(attempt(borrowed, plain=True))
    fields = attempt(borrowed)
    spread = {name: np.abs([x[name] - fields[name] for x in others]).max(0) for name in names}
    return (fields, spread) if trial.stable() else None


def _has_same_points(data: mujoco.MjData, theirs: Contacts, capped: bool) -> bool:
    """Whether the geoms that both engines find touching do so at the same points."""
    active = data.contact.exclude == 0
    ours = Contacts(*(getattr(data.contact, name)[active] for name in Contacts._fields))
    if capped and not set(_pairs(ours)) <= set(_pairs(theirs)):
        return False
    a, b = (
        np.column_stack(x)[[pair in _pairs(other) for pair in _pairs(x)]]
        for x, other in ((ours, theirs), (theirs, ours))
    )
    close = np.abs(a[:, None] - b).max(2) < 1e-5
    return len(a) == len(b) and bool(close.any(0).all() and close.any(1).all())


def _borrow(theirs: Contacts, model: mujoco.MjModel, data: mujoco.MjData, capped: bool) -> None:
    """After `mj_step1`, take the engine's points for the geoms that both find touching."""
    own = [copy.copy(contact) for contact in data.contact]
    templates = {frozenset(c.geom.tolist()): c for c in own if not c.exclude}
    pairs = _pairs(theirs)
    data.ncon = 0
    for contact in own:
        if contact.exclude or not (capped or frozenset(contact.geom.tolist()) in pairs):
            mujoco.mj_addContact(model, data, contact)
    for pair, *point in zip(pairs, *theirs, strict=True):
        if (contact := templates.get(pair)) is not None:
            contact.geom, contact.dist, contact.pos, contact.frame = point
            contact.geom1, contact.geom2 = contact.geom
            mujoco.mj_addContact(model, data, contact)
    mujoco.mj_makeConstraint(model, data)
    mujoco.mj_island(model, data)
    mujoco.mj_projectConstraint(model, data)
    mujoco.mj_transmission(model, data)
    mujoco.mj_sensorPos(model, data)
    mujoco.mj_fwdVelocity(model, data)


def _make_equalities_plain(data: mujoco.MjData) -> None:
    """After `mj_step1`, leave each equality only its spring and its damper."""
    rows = slice(data.ne)
    stiffness, damping, impedance, _ = data.efc_KBIP[rows].T
    data.efc_aref[rows] = -damping * data.efc_vel[rows] - stiffness * impedance * data.efc_pos[rows]


def _pairs(contacts: Contacts) -> list[frozenset[int]]:
    return [frozenset(pair) for pair in contacts.geom.tolist()]


@contextlib.contextmanager
def _converging(model: mujoco.MjModel) -> Iterator[None]:
    own = {name: getattr(model.opt, name) for name in _CONVERGED}
    try:
        for name, value in _CONVERGED.items():
            setattr(model.opt, name, value)
        yield
    finally:
        for name, value in own.items():
            setattr(model.opt, name, value)


def _finding(check: EngineCheck, samples: list[_Sample], quantity: _Quantity) -> str | None:
    """The plainest case of the quantity differing, if it does in enough situations."""
    name, part, _ = quantity
    if name not in samples[0].theirs or not samples[0].theirs[name].size:
        return None
    excess = _excess(samples, quantity)
    off = [sample for sample, row in zip(samples, excess, strict=True) if row.max() > 1]
    if len({sample.situation for sample in off}) < _MIN_SITUATIONS:
        return None
    row, column = np.unravel_index(excess.argmax(), excess.shape)
    sample, index = samples[row], (part.start or 0) + int(column)
    wrong, right, verb = sample.theirs[name].flat[index], sample.ours[name][index], "is"
    if name in _STATE:
        start = sample.before[name][index]
        wrong, right, verb = wrong - start, right - start, "changes in one step by"
    return f"{_label(check.model, name, index)} {verb} {wrong:.3g} and not {right:.3g}"


def _excess(samples: list[_Sample], quantity: _Quantity) -> np.ndarray:
    """`[samples, elements]`: each difference, as a multiple of what is allowed."""
    name, part, share = quantity
    ours = np.array([sample.ours[name][part] for sample in samples])
    theirs = np.array([sample.theirs[name].ravel()[part] for sample in samples], float)
    spread = np.array([sample.spread[name][part] for sample in samples])
    # A state is judged by how it changes, since the rest is what both were given.
    size = np.abs(ours - [sample.before[name] for sample in samples] if name in _STATE else ours)
    largest = size.max(1, keepdims=True)
    allowed = _SPREADS * spread + _ELEMENT_SHARE * size + _FLOOR * (1 + np.abs(ours))
    allowed += share * np.maximum(largest, np.median(largest))
    return np.nan_to_num(np.abs(theirs - ours) / allowed, nan=np.inf)


def _label(model: mujoco.MjModel, field: str, index: int) -> str:
    """An element of a flattened field, by the name of what it belongs to."""
    if field == "sensordata":
        sensor = int(np.searchsorted(model.sensor_adr, index, "right")) - 1
        kind = mujoco.mjtSensor(model.sensor_type[sensor]).name.removeprefix("mjSENS_").lower()
        name = model.sensor(sensor).name or sensor
        return f"element {index - model.sensor_adr[sensor]} of the {kind} sensor {name!r}"
    if field in ("qvel", "qacc") or field.startswith("qfrc_"):
        owner, name = "joint", model.joint(model.dof_jntid[index]).name
    elif field == "actuator_force" and model.nactuator == model.nout:
        owner, name = "actuator", model.actuator(index).name
    else:
        owner = name = ""
    return f"{field} of {owner} {name!r}" if name else f"element {index} of {field}"
