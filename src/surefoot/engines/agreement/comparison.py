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

from surefoot.core.errors import brief
from surefoot.engines.agreement import reference, visits
from surefoot.engines.agreement.subject import CARRIED, SHARED, Fields, Step, Subject
from surefoot.tasks import trials

_VIGOURS = (1.0, 0.3, 0.05, 0.3, 1.0, 0.05)
"""One trial each."""
_VISITS, _VIGOUR_OF_VISIT = 12, 0.3
"""The single steps that are taken against each kind of fixed geom."""
_STEPS, _MOST_STEPS = 2, 200
_STATE = ("qvel", "qpos", "act")
_CLUES = ("actuator_force", "qfrc_actuator", "qfrc_passive", "qfrc_bias", "qfrc_constraint")
"""The forces behind a step. If the motion differs, the first of these that does is named."""

_DOUBTS = 10
"""The multiple of C MuJoCo's own doubt that is allowed."""
_OF_ELEMENT, _OF_QUANTITY, _FLOOR = 1e-2, 1e-3, 1e-6
"""The shares of an element's own size, and of its quantity's, that are allowed as well."""
_OF_IMPLICIT_STEP = 0.25
"""Implicit integrators choose which derivatives to keep. So the accelerations are held to the
bound, and the step that is made of them only to this share."""
_EXPLICIT = (mujoco.mjtIntegrator.mjINT_EULER.value, mujoco.mjtIntegrator.mjINT_RK4.value)
_WITNESSES = 3
"""The situations in which a quantity must differ. Fewer may be a contact that one just missed."""


class Unchecked(Exception):
    """There is nothing to hold the engine to."""


class _Sample(NamedTuple):
    situation: int
    before: Fields
    theirs: Fields
    ours: reference.Answer


class _Quantity(NamedTuple):
    """A field, or one sensor's part of `sensordata`."""

    field: str
    part: slice = slice(None)
    slack: float = _OF_QUANTITY
    """The share of its largest element by which any element may differ."""


def difference(subject: Subject) -> str | None:
    """What the engine gets wrong, as a clause, or None if it agrees with C MuJoCo."""
    try:
        with trials.unlogged():
            samples = list(_samples(subject))
    except NotImplementedError as error:
        return f"it cannot run this model ({' '.join(str(error).split())[:200]})"
    except mujoco.FatalError as error:
        raise Unchecked(f"C MuJoCo cannot step this model ({brief(error)})") from error
    if len({sample.situation for sample in samples}) < _WITNESSES:
        raise Unchecked("the model diverges in C MuJoCo under random controls")
    model, first = subject.model, samples[0]
    for name in sorted(subject.fields):
        if name not in first.theirs or first.theirs[name].size != first.ours.fields[name].size:
            return f"it does not have {name}"

    def findings(*quantities: _Quantity) -> Iterator[str]:
        return filter(None, (_finding(subject, samples, quantity) for quantity in quantities))

    if motion := next(findings(*_motion(model)), None):
        clue = next(findings(*map(_Quantity, _CLUES)), None)
        return f"{motion}, as {clue}" if clue else motion
    sensors = [
        _Quantity("sensordata", slice(start, start + size))
        for start, size in zip(model.sensor_adr, model.sensor_dim, strict=True)
    ]
    others = map(_Quantity, sorted(subject.fields - {"sensordata", *_STATE}))
    found = list(findings(*sensors, *others))
    more = f"; and {len(found) - 2} more differ" if len(found) > 2 else ""
    return "; ".join(found[:2]) + more or None


def _motion(model: mujoco.MjModel) -> list[_Quantity]:
    if int(model.opt.integrator) in _EXPLICIT:
        return [*map(_Quantity, _STATE)]
    loose = [_Quantity(name, slack=_OF_IMPLICIT_STEP) for name in ("qvel", "qpos")]
    return [_Quantity("qacc"), _Quantity("act"), *loose]


def _samples(subject: Subject) -> Iterator[_Sample]:
    model = copy.copy(subject.model)
    poses, draws = trials.poses(model, subject.starts), subject.draws or [{}]
    delays = [*model.actuator_delay, *model.sensor_delay + model.sensor_interval[:, 0]]
    long = min(_STEPS + math.ceil(max(delays, default=0) / model.opt.timestep), _MOST_STEPS)
    situations = itertools.count()
    for index, vigour in enumerate(_VIGOURS):
        drawn = draws[index % len(draws)]
        trials.write(model, drawn)
        step = subject.engine.stepper(drawn, subject.forces)
        trial = trials.Trial(model, poses[index % len(poses)], vigour, seed=index)
        for count, _ in enumerate(trial.situations()):
            steps = _STEPS if count else long  # once, for long enough that every delay runs out
            yield from _side_by_side(subject, trial, step, steps, next(situations))
    for pose, seed in itertools.product(visits.poses(model, poses[0]), range(_VISITS)):
        trial = trials.Trial(model, pose, _VIGOUR_OF_VISIT, seed)
        yield from _side_by_side(subject, trial, step, 1, next(situations))


def _side_by_side(
    subject: Subject, trial: trials.Trial, step: Step, steps: int, situation: int
) -> Iterator[_Sample]:
    names = {*_STATE, *_CLUES, "qacc", "sensordata", *subject.fields}
    carried = {name: getattr(trial.data, name).copy() for name in CARRIED}
    for count in range(steps):
        trial.excite()
        if count == steps - 1:
            trial.kick()
        reference.warm_start(trial)
        if not trial.sound():
            return
        before = {name: np.array(getattr(trial.data, name)) for name in SHARED}
        theirs, contacts = step(before | carried)
        carried = {name: theirs[name] for name in CARRIED}
        if ours := reference.answer(trial, contacts, names, subject):
            yield _Sample(situation, before, {k: theirs[k] for k in names & theirs.keys()}, ours)


def _finding(subject: Subject, samples: list[_Sample], quantity: _Quantity) -> str | None:
    """The plainest case of the quantity differing, if it does in enough situations."""
    name, part, _ = quantity
    if name not in samples[0].theirs or not samples[0].theirs[name].size:
        return None
    excess = _excess(samples, quantity)
    off = [sample for sample, row in zip(samples, excess, strict=True) if row.max() > 1]
    if len({sample.situation for sample in off}) < _WITNESSES:
        return None
    row, column = np.unravel_index(excess.argmax(), excess.shape)
    sample, index = samples[row], (part.start or 0) + int(column)
    wrong, right, verb = sample.theirs[name].flat[index], sample.ours.fields[name][index], "is"
    if name in _STATE:
        start = sample.before[name][index]
        wrong, right, verb = wrong - start, right - start, "changes in one step by"
    return f"{_label(subject.model, name, index)} {verb} {wrong:.3g} and not {right:.3g}"


def _excess(samples: list[_Sample], quantity: _Quantity) -> np.ndarray:
    """`[samples, elements]`: each difference, as a multiple of what is allowed."""
    name, part, slack = quantity
    ours = np.array([sample.ours.fields[name][part] for sample in samples])
    theirs = np.array([sample.theirs[name].ravel()[part] for sample in samples], float)
    doubt = np.array([sample.ours.doubt[name][part] for sample in samples])
    # A state is judged by how it changes, since the rest is what both were given.
    size = np.abs(ours - [sample.before[name] for sample in samples] if name in _STATE else ours)
    largest = size.max(1, keepdims=True)
    allowed = _DOUBTS * doubt + _OF_ELEMENT * size + _FLOOR * (1 + np.abs(ours))
    allowed += slack * np.maximum(largest, np.median(largest))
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
