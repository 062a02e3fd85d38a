"""Finds the draws that the physics cannot feel, by asking C MuJoCo."""

import copy
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from surefoot.core.errors import warn
from surefoot.tasks import trials
from surefoot.tasks.task import model_field

_FRICTION = "geom_friction"
_FALL, _LANDING, _MOST_STEPS = 1.0, 0.05, 500
"""The seconds for which a first touch is awaited, those that it lasts, and a cap on the steps."""
_POSES = 3

Pair = tuple[int, int]


class Part(NamedTuple):
    """Some elements of a field, of which at least one should be felt."""

    field: str
    mask: np.ndarray
    label: str
    draw: np.ndarray
    """All the elements that are drawn with them."""


def of_field(model: mujoco.MjModel, field: str, samples: np.ndarray) -> list[Part]:
    """The elements that a function changes. It may change none, as at the start of a curriculum."""
    changed = (samples != model_field(model, field).astype(samples.dtype)).any(0)
    return [Part(field, changed, field, changed)] if changed.any() else []


def warn_of_unfelt(
    model: mujoco.MjModel,
    samples: Mapping[str, np.ndarray],
    parts: Sequence[Part],
    starts: Sequence[trials.Pose] = (),
    read: Collection[str] = (),
) -> None:
    """Warn of each part whose `samples`, `[n, ...]`, all give the same physics.

    That is the motion, the sensors, and the `MjData` fields that are `read`.
    """
    poses = trials.poses(model, starts)[:_POSES]
    rubbing = [part for part in parts if part.field == _FRICTION]
    others = [part for part in parts if part.field != _FRICTION]
    with trials.unlogged():
        found = list(_unfelt_friction(model, samples[_FRICTION], rubbing, poses)) if rubbing else []
        found += [
            f"Randomizing {part.label} has no effect: in trials of this model, its highest and "
            "lowest draws gave the same motion and the same sensor readings. Leave it out, or "
            "see what in the model switches it off."
            for part in (_unfelt_in_motion(model, samples, others, poses, read) if others else ())
        ]
    for message in found:
        warn(message)


def _unfelt_in_motion(
    nominal: mujoco.MjModel,
    samples: Mapping[str, np.ndarray],
    parts: Sequence[Part],
    poses: Sequence[trials.Pose],
    read: Collection[str],
) -> Sequence[Part]:
    """Step from the same situations with each part at its two extremes, until that shows."""
    model, usual = copy.copy(nominal), {field: x[0] for field, x in samples.items()}
    names = ("qvel", "act", "sensordata", *read)

    def changes_nothing(part: Part, trial: trials.Trial) -> bool:
        state, results = trial.save(), []
        low, high = samples[part.field].min(0), samples[part.field].max(0)
        if (low == high)[part.mask].all():
            low = model_field(nominal, part.field)
        for extreme in (low, high):
            trials.write(model, {part.field: np.where(part.mask, extreme, usual[part.field])})
            mujoco.mj_step(model, data := trial.data)
            mujoco.mj_rnePostConstraint(model, data)
            results.append(np.concatenate([np.ravel(getattr(data, name)) for name in names]))
            trial.restore(state)
        trials.write(model, usual)
        return np.allclose(results[0], results[1], rtol=1e-12, atol=1e-12)

    trials.write(model, usual)
    for seed, (vigour, pose) in enumerate(itertools.product((0.3, 1.0, 0.03), poses)):
        trial = trials.Trial(model, pose, vigour, seed)
        for _ in trial.situations():
            if not (parts := [part for part in parts if changes_nothing(part, trial)]):
                return []
    return parts


def _unfelt_friction(
    model: mujoco.MjModel, samples: np.ndarray, parts: Sequence[Part], poses: Sequence[trials.Pose]
) -> Iterator[str]:
    """A geom's friction is judged by the contacts that matter most of those that it has.

    Those are the ones that the model lands on; else those with other things; else the rest. So
    feet that could rub on each other, or a trunk that could hit the floor, do not hide a floor
    that decides how the feet slide.
    """
    if (frictions := _frictions(model, samples)) is None:
        return
    tree = model.body_treeid[model.geom_bodyid]
    for part in parts:
        constant = (samples == samples[0])[:, part.draw].all()
        other = model.geom_friction if constant else np.roll(samples, 1, axis=0)
        changed = _frictions(model, np.where(part.draw, other, samples)) or {}
        felt = {pair for pair, values in changed.items() if (values != frictions[pair]).any()}
        geoms = set(np.flatnonzero(part.mask.any(1)).tolist())
        pairs = {pair for pair in frictions if geoms.intersection(pair)}
        if pairs and pairs <= felt:
            continue
        outer = {(a, b) for a, b in pairs if tree[a] != tree[b]}
        pairs = _first_touches(model, poses, outer) or outer or pairs
        if not pairs:
            yield f"Randomizing {part.label} has no effect, as that never collides. Leave it out."
        elif not pairs & felt:
            a, b = (repr(model.geom(geom).name or geom) for geom in min(pairs))
            yield (
                f"Randomizing {part.label} has no effect where geoms {a} and {b} touch: every "
                "draw gives that contact the same friction. A contact takes the friction of its "
                "<pair>, else of the geom with the higher priority, else the larger of the two, "
                "and none if its condim is 1. Draw for the geom that decides, or for both."
            )


def _frictions(model: mujoco.MjModel, samples: np.ndarray) -> dict[Pair, np.ndarray] | None:
    """For each two geoms that can touch, the friction that their contact uses, `[n, 5]`.

    MuJoCo's own filters and mixing rules say so, once every geom is a ball that reaches all the
    others. Gives None if that is more contacts than it has room for.
    """
    model = copy.copy(model)
    model.geom_type, model.geom_dataid = mujoco.mjtGeom.mjGEOM_SPHERE.value, -1
    model.geom_size[:, 0] = model.geom_rbound = 1e3 * model.stat.extent
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_MIDPHASE.value
    data, used = mujoco.MjData(model), []
    mujoco.mj_kinematics(model, data)
    for sample in samples:
        model.geom_friction = sample
        mujoco.mj_collision(model, data)
        used.append(data.contact.friction * (np.arange(1, 6) < data.contact.dim[:, None]))
    if data.warning.number.any():
        return None
    return dict(zip(_pairs(data), np.swapaxes(used, 0, 1), strict=True))


def _first_touches(
    model: mujoco.MjModel, poses: Sequence[trials.Pose], pairs: set[Pair]
) -> set[Pair]:
    """Those of the pairs that meet first, when the model is left to itself."""
    found, timestep = set[Pair](), model.opt.timestep
    for pose in poses if pairs else ():
        data, until = trials.Trial(model, pose, 0.0, 0).data, _FALL
        for step in range(_MOST_STEPS):
            if step * timestep > until:
                break
            mujoco.mj_step(model, data)
            if touching := pairs.intersection(_pairs(data)):
                found, until = found | touching, min(until, step * timestep + _LANDING)
    return found


def _pairs(data: mujoco.MjData) -> list[Pair]:
    return [(a, b) for a, b in np.sort(data.contact.geom, axis=1).tolist()]
