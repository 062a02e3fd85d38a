"""Finds the contacts. Pairs of the same kinds share a loop, so the code stays small."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np

from surefoot.dynamics import box, height_field, mesh, primitives, scenery, smooth
from surefoot.dynamics.algebra import Array, cross, unit
from surefoot.dynamics.data import Contacts, Data, Model, Pair
from surefoot.dynamics.primitives import Meeting, Shape
from surefoot.lanes.functions import fabs, maximum, where
from surefoot.lanes.program import Scalar
from surefoot.lanes.tables import Records, Table, Variable
from surefoot.tasks.model import can_collide

PLANE, HFIELD, SPHERE, CAPSULE, ELLIPSOID, CYLINDER, BOX, MESH = range(8)
"""MuJoCo's `mjtGeom`."""

Collider = Callable[[Meeting], None]
COLLIDERS: dict[tuple[int, int], tuple[Collider, int]] = {
    (PLANE, SPHERE): (primitives.plane_capsule, 1),
    (PLANE, CAPSULE): (primitives.plane_capsule, 2),
    (PLANE, ELLIPSOID): (primitives.plane_ellipsoid, 1),
    (PLANE, CYLINDER): (primitives.plane_cylinder, 4),
    (PLANE, BOX): (primitives.plane_box, 8),
    (PLANE, MESH): (mesh.plane_mesh, 4),
    (HFIELD, SPHERE): (height_field.height_field_capsule, 0),
    (HFIELD, CAPSULE): (height_field.height_field_capsule, 0),
    (BOX, SPHERE): (box.box_capsule, 1),
    (BOX, CAPSULE): (box.box_capsule, 2),
    (SPHERE, BOX): (box.capsule_box, 1),
    (CAPSULE, BOX): (box.capsule_box, 2),
    **{
        (a, b): (primitives.capsule_capsule, 1)
        for a in (SPHERE, CAPSULE)
        for b in (SPHERE, CAPSULE)
    },
}
"""For the kinds of two geoms, their collider and the most contacts that it can report."""
_MIN_FRICTION = 1e-5
_SLIDE_SPIN_ROLL = [0, 0, 1, 2, 2]


def collision(m: Model, d: Data) -> None:
    """Ground is any geom that no joint moves. Its contacts leave the mass matrix's sparsity."""
    grounded, coupled, alike = list[Pair](), list[Pair](), scenery.alike_boxes(m)
    for pair in _pairs(m, [geom for boxes in alike.values() for geom in boxes[1:]]):
        (coupled if m.moves(m.geom_bodyid[pair.geoms[0]]) else grounded).append(pair)
    d.grounded, d.coupled = _collide(m, d, grounded, alike), _collide(m, d, coupled, {})


def _pairs(m: Model, skipped: list[int]) -> list[Pair]:
    """Those that the model lists, and those that pass its filters, less those of some geoms."""
    if not (m.enabled("constraint") and m.enabled("contact")):
        return []
    geoms = np.delete(np.arange(m.ngeom), skipped)
    body, meets = m.geom_bodyid[geoms], np.triu(can_collide(m.nominal, geoms)[geoms])
    weld = m.body_weldid[body]
    parent = m.body_weldid[m.body_parentid[weld]]
    if m.enabled("filterparent"):
        is_child = (parent[:, None] == weld) & (weld != 0)
        meets &= ~(is_child | is_child.T)
    meets &= ~np.isin((body[:, None] << 16) + body, m.exclude_signature)
    first, second = np.searchsorted(geoms, [m.pair_geom1, m.pair_geom2])
    meets[first, second] = meets[second, first] = False
    own = (m.pair_dim, m.pair_margin, m.pair_solref, m.pair_solimp, m.pair_friction)
    found = [*map(Pair, zip(m.pair_geom1, m.pair_geom2, strict=True), *own)]
    found += [_mixed(m, a, b) for a, b in geoms[np.argwhere(meets)]]
    moves = m.body_treeid[m.geom_bodyid] >= 0
    for pair in found:
        a, b = sorted(pair.geoms, key=lambda geom: (moves[geom], m.geom_type[geom]))
        pair.geoms, pair.friction = (a, b), maximum(pair.friction, _MIN_FRICTION)
    return [pair for pair in found if moves[pair.geoms[1]]]


def _mixed(m: Model, a: int, b: int) -> Pair:
    """The geom of higher priority decides. Equals take the larger friction, and a mean softness."""
    margin = m.geom_margin[a] + m.geom_margin[b]
    both = [x for x in (a, b) if m.geom_priority[x] == m.geom_priority[[a, b]].max()]
    weights = getattr(m.nominal, "geom_solmix", np.ones(m.ngeom))[both] + mujoco.mjMINVAL
    solref, solimp = (np.average(x[both], 0, weights) for x in (m.geom_solref, m.geom_solimp))
    if (m.geom_solref[both, 0] <= 0).any():
        solref = m.geom_solref[both].min(0)
    friction = maximum(m.geom_friction[both[0]], m.geom_friction[both[-1]])[_SLIDE_SPIN_ROLL]
    return Pair((a, b), m.geom_condim[both].max(), margin, solref, solimp, friction)


def _collide(m: Model, d: Data, pairs: list[Pair], alike: dict[int, list[int]]) -> Contacts | None:
    """The first of some boxes that are alike stands for them all."""
    groups: dict[tuple[Any, ...], list[tuple[int, Pair]]] = defaultdict(list)
    solved, counts = list[Pair](), list[int]()
    for pair in pairs:
        kinds, assets = m.geom_type[[*pair.geoms]], m.geom_dataid[[*pair.geoms]]
        boxes = tuple(alike.get(pair.geoms[0], ()))
        if (key := (kinds[0], kinds[1])) not in COLLIDERS:
            groups[primitives.bounding_boxes, boxes, -1, -1].append((-1, pair))
            continue
        collider, most = COLLIDERS[key]
        assets[~np.isin(kinds, (HFIELD, MESH))] = -1
        groups[collider, boxes, *assets, *key].append((len(solved), pair))
        most = most or height_field.most_contacts(m.nominal, assets[0], _reach(m, pair))
        counts.append(most * (scenery.MOST_AT_ONCE if boxes else 1))
        solved.append(pair)
    records, gave_up = Records(d.program, sum(counts)), Variable(d.program, False)
    for (collider, boxes, *assets), group in groups.items():
        numbers = Table(d.program, [(index, x.margin, _reach(m, x)) for index, x in group])
        sides = [_Side(m, d, [x.geoms[k] for _, x in group], assets[k]) for k in range(2)]
        with d.program.count(len(group)) as index, contextlib.ExitStack() as loops:
            pair, margin, reach = numbers[index]
            (away, first), (home, second) = (side.at(index) for side in sides)
            first.pos = first.pos + (away - home)
            if boxes:
                grid = scenery.Grid(m.nominal, [*boxes], max(_reach(m, x) for _, x in group))
                is_round = collider is box.box_capsule
                bound = (
                    (second.ends, second.size[0] + margin) if is_round else ([second.pos], reach)
                )
                first, found = loops.enter_context(grid.each_near(d.program, home, *bound, gave_up))
                margin = where(found, margin, -np.inf)
            report = functools.partial(_report, records, pair, margin)
            most = max(counts, default=0)
            collider(Meeting(m, d.program, first, second, margin, most, report, gave_up.add))
    d.gave_up |= gave_up.get()
    return Contacts(solved, records, max(x.condim for x in solved)) if solved else None


def _reach(m: Model, pair: Pair) -> float:
    """How far from its centre the second geom can make a contact."""
    return m.geom_rbound[pair.geoms[1]] + pair.margin


class _Side:
    """The first geoms of some pairs, or the second."""

    def __init__(self, m: Model, d: Data, geoms: list[int], asset: int) -> None:
        distinct, places = np.unique(geoms, return_inverse=True)
        rows = []
        for geom, body in zip(distinct, m.geom_bodyid[distinct], strict=True):
            pos, mat = smooth.attached(d, body, m.geom_pos[geom], m.geom_quat[geom])
            size = [*m.geom_size[geom] * [1, m.geom_type[geom] != SPHERE, 1], 0.0]
            if m.geom_type[geom] == HFIELD:
                size = m.hfield_size[m.geom_dataid[geom]]
            rows.append([*d.origin[body], *pos, *mat.flat, *size, *m.geom_aabb[geom]])
        self._places, self._rows = Table(d.program, places), Table(d.program, rows)
        self._asset = asset

    def at(self, index: Scalar) -> tuple[Array, Shape]:
        """The geom's origin, and its shape about that."""
        origin, pos, mat, size, aabb = np.split(self._rows[self._places[index]], [3, 6, 15, 19])
        size = size if self._asset >= 0 else size[:3]
        return origin, Shape(pos, mat.reshape(3, 3), size, aabb, self._asset)


def _report(
    records: Records,
    pair: Scalar,
    margin: Scalar,
    dist: Scalar,
    pos: Array,
    normal: Array,
    tangent: Array | None = None,
    only: Scalar = True,
) -> None:
    usual = where(fabs(normal[1]) < 0.5, np.array([0.0, 1, 0]), np.array([0.0, 0, 1]))
    usual = unit(usual - normal * (usual @ normal))
    if tangent is not None:
        usual = unit(cross(normal, cross(tangent, normal)), otherwise=cross(usual, normal))
    with records.program.when(active := only & (dist < margin)):
        frame = np.array([normal, usual, cross(normal, usual)], object)
        depth, pos = where(active, dist - margin, 0.0), where(active, pos, 0.0)  # never NaN
        records.append(pair=pair, active=active, depth=depth, pos=pos, frame=frame)
