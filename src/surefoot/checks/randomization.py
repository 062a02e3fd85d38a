"""Finds the draws that have no effect on the physics, by trying them in C MuJoCo."""

import copy
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from surefoot.checks.situations import Pose, Trial, mujoco_warnings_off, start_poses
from surefoot.core.errors import ConfigError
from surefoot.tasks.model import set_fields
from surefoot.tasks.prepared import PreparedTask
from surefoot.tasks.randomization import PAIR_FRICTION, Plan, Randomizer, named_elements
from surefoot.tasks.task import model_field

_FRICTION = "geom_friction"
_FALL, _LANDING, _MAX_STEPS = 1.0, 0.05, 500
"""The seconds for which a first touch is awaited, those that it lasts, and a cap on the steps."""
_POSES = 3
_NUDGE = 1e-4
"""A change of friction that shows which geom a contact takes its own from."""

Pair = tuple[int, int]


class _Group(NamedTuple):
    """Some elements of a field, of which at least one should have an effect."""

    field: str
    mask: np.ndarray
    label: str
    draw: np.ndarray
    """A mask of all the elements that are drawn with them."""


def check_randomizer(randomizer: Randomizer, task: PreparedTask | None = None) -> None:
    """Refuse a randomizer that has a draw with no effect, on its model and in its task."""
    starts, read = (task.starts, task.fields) if task else ((), ())
    refuse_no_effect(randomizer.model, randomizer.requested, read, starts, randomizer.plan)


def refuse_no_effect(
    model: mujoco.MjModel,
    samples: Mapping[str, np.ndarray],
    read: Collection[str] = (),
    starts: Sequence[Pose] = (),
    plan: Plan | None = None,
) -> None:
    """Refuse a field whose `samples`, `[n, ...]`, all give the same physics.

    That is the motion, the sensors, and the `MjData` fields that are `read`. Where a `plan` gave
    the samples, each of its draws and each name in those is judged by itself.
    """
    poses = start_poses(model, starts)[:_POSES]
    groups = list(_groups(model, samples, plan or {}))
    friction = [group for group in groups if group.field == _FRICTION]
    others = [group for group in groups if group.field != _FRICTION]
    messages: list[str] = []
    with mujoco_warnings_off():
        if friction:
            messages += _friction_faults(model, samples, friction, poses)
        if others:
            messages += [
                f"Randomizing {group.label} has no effect: in trials of this model, its highest "
                "and lowest draws gave the same motion and the same sensor readings. Leave it "
                "out, or see what in the model switches it off."
                for group in _without_effect(model, samples, others, poses, read)
            ]
    if messages:
        raise ConfigError(messages[0])


def _groups(
    model: mujoco.MjModel, samples: Mapping[str, np.ndarray], plan: Plan
) -> Iterator[_Group]:
    for field, values in samples.items():
        if field not in plan:
            changed = (values != model_field(model, field).astype(values.dtype)).any(0)
            if changed.any():  # a function may change nothing, as at the start of a curriculum
                yield _Group(field, changed, field, changed)
        for draw, chosen in plan.get(field, ()):
            label = field if draw.column is None else f"column {draw.column} of {field}"
            if draw.names is None:
                yield _Group(field, chosen, label, chosen)
            for name in draw.names or ():
                mask = named_elements(model, field, [name])
                mask &= chosen.any(0) if mask.ndim == 2 else True  # the draw's columns
                yield _Group(field, mask, f"{label} for {name!r}", chosen)


def _without_effect(
    nominal: mujoco.MjModel,
    samples: Mapping[str, np.ndarray],
    groups: Sequence[_Group],
    poses: Sequence[Pose],
    read: Collection[str],
) -> Sequence[_Group]:
    """The groups whose lowest and highest draws give the same step in every situation."""
    model, usual = copy.copy(nominal), {field: x[0] for field, x in samples.items()}
    names = ("qvel", "act", "sensordata", *read)

    def changes_nothing(group: _Group, trial: Trial) -> bool:
        state, results = trial.save(), []
        low, high = samples[group.field].min(0), samples[group.field].max(0)
        if (low == high)[group.mask].all():
            low = model_field(nominal, group.field)
        for extreme in (low, high):
            set_fields(model, {group.field: np.where(group.mask, extreme, usual[group.field])})
            mujoco.mj_step(model, data := trial.data)
            mujoco.mj_rnePostConstraint(model, data)
            results.append(np.concatenate([np.ravel(getattr(data, name)) for name in names]))
            trial.restore(state)
        set_fields(model, usual)
        return np.allclose(results[0], results[1], rtol=1e-12, atol=1e-12)

    set_fields(model, usual)
    for seed, (intensity, pose) in enumerate(itertools.product((0.3, 1.0, 0.03), poses)):
        trial = Trial(model, pose, intensity, seed)
        for _ in trial.situations():
            if not (groups := [group for group in groups if changes_nothing(group, trial)]):
                return []
    return groups


def _friction_faults(
    model: mujoco.MjModel,
    fields: Mapping[str, np.ndarray],
    groups: Sequence[_Group],
    poses: Sequence[Pose],
) -> Iterator[str]:
    """A geom's friction is judged by the contacts that matter most of those that it has.

    Those are the ones that the model lands on; else those with other things; else the rest. So
    feet that could rub on each other, or a trunk that could hit the floor, do not hide a floor
    that decides how the feet slide.
    """
    samples = fields[_FRICTION]
    if (frictions := _frictions(model, samples)) is None:
        return
    tree = model.body_treeid[model.geom_bodyid]

    def follows(drawn: np.ndarray) -> dict[Pair, np.ndarray]:
        """For each pair, the samples in which its friction is that of one of these elements."""
        nudged = _frictions(model, samples + _NUDGE * drawn) or frictions
        return {pair: (values != frictions[pair]).any(1) for pair, values in nudged.items()}

    any_draw = follows(np.any([group.draw for group in groups], axis=0))
    explicit = np.sort([model.pair_geom1, model.pair_geom2], axis=0).T.tolist()
    drawn_apart = {(a, b) for a, b in explicit if PAIR_FRICTION in fields}
    for group in groups:
        this_draw = follows(group.draw)
        felt = {pair for pair in frictions if this_draw[pair].any() and any_draw[pair].all()}
        felt |= drawn_apart
        geoms = set(np.flatnonzero(group.mask.any(1)).tolist())
        pairs = {pair for pair in frictions if geoms.intersection(pair)}
        if pairs and pairs <= felt:
            continue
        outer = {(a, b) for a, b in pairs if tree[a] != tree[b]}
        pairs = _first_touches(model, poses, outer) or outer or pairs
        if not pairs:
            yield f"Randomizing {group.label} has no effect, as that never collides. Leave it out."
        elif not pairs & felt:
            a, b = (repr(model.geom(geom).name or geom) for geom in min(pairs))
            extent = " over part of its range" if this_draw[min(pairs)].any() else ""
            yield (
                f"Randomizing {group.label} has no effect{extent} where geoms {a} and {b} touch. "
                "A contact takes the friction of its <pair>, else of the geom with the higher "
                "priority, else the larger of the two, and none if its condim is 1. Draw for the "
                "geom that decides, for both, or for pair_friction."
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
        try:
            mujoco.mj_collision(model, data)
        except mujoco.FatalError:
            return None
        used.append(data.contact.friction * (np.arange(1, 6) < data.contact.dim[:, None]))
    if data.warning.number.any():
        return None
    return dict(zip(_pairs(data), np.swapaxes(used, 0, 1), strict=True))


def _first_touches(model: mujoco.MjModel, poses: Sequence[Pose], pairs: set[Pair]) -> set[Pair]:
    """Those of the pairs that meet first, when the model is left to itself."""
    found, timestep = set[Pair](), model.opt.timestep
    for pose in poses if pairs else ():
        data, until = Trial(model, pose, 0.0, 0).data, _FALL
        for step in range(_MAX_STEPS):
            if step * timestep > until:
                break
            mujoco.mj_step(model, data)
            if touching := pairs.intersection(_pairs(data)):
                found, until = found | touching, min(until, step * timestep + _LANDING)
    return found


def _pairs(data: mujoco.MjData) -> list[Pair]:
    return [(a, b) for a, b in np.sort(data.contact.geom, axis=1).tolist()]
