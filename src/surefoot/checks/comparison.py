"""Steps an engine beside C MuJoCo in many situations, and says what differs.

Every step starts from a state that both share, so no error has time to grow, and a step can be
held to a bound that no dropped feature fits under.
"""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import mujoco
import numpy as np

from surefoot.checks import reference
from surefoot.checks.engine import CARRIED, SHARED, EngineCheck, Fields, Step
from surefoot.checks.situations import Trial, contact_poses, mujoco_warnings_off, start_poses
from surefoot.core.errors import brief
from surefoot.tasks.model import set_fields

_INTENSITIES = (1.0, 0.3, 0.05, 0.3, 1.0, 0.05)
"""There is one trial at each of these."""
_CONTACT_STEPS, _CONTACT_INTENSITY = 12, 0.3
"""The single steps that are taken against each kind of fixed geom."""
_STEPS, _MAX_STEPS = 2, 200
"""The steps that are taken in each situation, and the most that a model's delays raise that to."""
_STATE = ("qvel", "qpos", "act")
_FORCES = ("actuator_force", "qfrc_actuator", "qfrc_passive", "qfrc_bias", "qfrc_constraint")
"""The forces behind a step. If the motion differs, the first of these that does is named."""

_SPREADS = 10
"""The multiple of `reference.Result.spread` by which an element may differ."""
_ELEMENT_SHARE, _QUANTITY_SHARE, _FLOOR = 1e-2, 1e-3, 1e-6
"""The shares of an element's own size, and of its quantity's, that are allowed as well."""
_IMPLICIT_STEP_SHARE = 0.25
"""Implicit integrators choose which derivatives to keep. So the accelerations are held to the
bound, and the step that is made of them only to this share."""
_EXPLICIT = (mujoco.mjtIntegrator.mjINT_EULER.value, mujoco.mjtIntegrator.mjINT_RK4.value)
_MIN_SITUATIONS = 3
"""The situations in which a quantity must differ. Fewer may be a contact that one just missed."""


class CannotCheck(Exception):
    """There is nothing to hold the engine to."""


class _Sample(NamedTuple):
    situation: int
    before: Fields
    theirs: Fields
    """What the engine under test gave."""
    ours: reference.Result
    """What C MuJoCo gave."""


class _Quantity(NamedTuple):
    """A field, or one sensor's part of `sensordata`."""

    field: str
    part: slice = slice(None)
    share: float = _QUANTITY_SHARE
    """The share of its largest element by which any element may differ."""


def difference(check: EngineCheck) -> str | None:
    """What the engine gets wrong, as a clause, or None if it agrees with C MuJoCo."""
    try:
        with mujoco_warnings_off():
            samples = list(_samples(check))
    except NotImplementedError as error:
        return f"it cannot run this model ({' '.join(str(error).split())[:200]})"
    except mujoco.FatalError as error:
        raise CannotCheck(f"C MuJoCo cannot step this model ({brief(error)})") from error
    if len({sample.situation for sample in samples}) < _MIN_SITUATIONS:
        raise CannotCheck("the model diverges in C MuJoCo under random controls")
    model, first = check.model, samples[0]
    for name in sorted(check.fields):
        if name not in first.theirs or first.theirs[name].size != first.ours.fields[name].size:
            return f"it does not have {name}"

    def findings(*quantities: _Quantity) -> Iterator[str]:
        return filter(None, (_finding(check, samples, quantity) for quantity in quantities))

    if motion := next(findings(*_motion(model)), None):
        cause = next(findings(*map(_Quantity, _FORCES)), None)
        return f"{motion}, as {cause}" if cause else motion
    sensors = [
        _Quantity("sensordata", slice(start, start + size))
        for start, size in zip(model.sensor_adr, model.sensor_dim, strict=True)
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
    carried = {name: getattr(trial.data, name).copy() for name in CARRIED}
    for count in range(steps):
        trial.draw_inputs()
        if count == steps - 1:
            trial.kick()
        reference.warm_start(trial)
        if not trial.stable():
            return
        before = {name: np.array(getattr(trial.data, name)) for name in SHARED}
        theirs, contacts = step(before | carried)
        carried = {name: theirs[name] for name in CARRIED}
        if ours := reference.step(trial, contacts, names, check):
            yield _Sample(situation, before, {k: theirs[k] for k in names & theirs.keys()}, ours)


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
    wrong, right, verb = sample.theirs[name].flat[index], sample.ours.fields[name][index], "is"
    if name in _STATE:
        start = sample.before[name][index]
        wrong, right, verb = wrong - start, right - start, "changes in one step by"
    return f"{_label(check.model, name, index)} {verb} {wrong:.3g} and not {right:.3g}"


def _excess(samples: list[_Sample], quantity: _Quantity) -> np.ndarray:
    """`[samples, elements]`: each difference, as a multiple of what is allowed."""
    name, part, share = quantity
    ours = np.array([sample.ours.fields[name][part] for sample in samples])
    theirs = np.array([sample.theirs[name].ravel()[part] for sample in samples], float)
    spread = np.array([sample.ours.spread[name][part] for sample in samples])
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
