"""Fixed boxes by the thousand. A grid lists those near each place, so the code stays small."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator

import mujoco
import numpy as np

from surefoot.dynamics.algebra import Array, vector
from surefoot.dynamics.box import stretch_within
from surefoot.dynamics.data import Model
from surefoot.dynamics.primitives import Shape
from surefoot.lanes.functions import clip, floor, maximum, minimum, negation
from surefoot.lanes.program import Program, Scalar, cast
from surefoot.lanes.tables import Variable
from surefoot.tasks.model import can_collide

MOST_AT_ONCE = 8
"""A lane gives up if one of its geoms is at more boxes than this."""
_ENTRIES_A_BOX, _MOST_ENTRIES = 256, 2**19
_CONTACT = "bodyid contype conaffinity priority condim margin solmix solref solimp friction"


def alike_boxes(m: Model) -> dict[int, list[int]]:
    """Sets of fixed boxes that differ only in place and size, each under the first of them."""
    model, body = m.nominal, m.geom_bodyid
    moves, is_mocap = m.body_treeid[body] >= 0, m.body_mocapid[m.body_rootid[body]] >= 0
    alike = (m.geom_type == mujoco.mjtGeom.mjGEOM_BOX.value) & ~moves & ~is_mocap
    alike[m.pair_geom1] = alike[m.pair_geom2] = False
    if m.geom_friction.dtype == object:  # each has its own, which counts unless it is outranked
        counts = m.geom_priority[:, None] >= m.geom_priority[moves]
        alike &= ~(counts & can_collide(model, others=moves)).any(1)
    rows = np.column_stack([getattr(model, f"geom_{x}", 0 * body) for x in _CONTACT.split()])
    sets = defaultdict(list)
    for geom in np.flatnonzero(alike).tolist():
        sets[rows[geom].tobytes()].append(geom)
    return {boxes[0]: boxes for boxes in sets.values() if len(boxes) > 1}


class Grid:
    """For each upright column of space, the boxes within `reach` of it, from the highest down."""

    def __init__(self, model: mujoco.MjModel, boxes: list[int], reach: float) -> None:
        mujoco.mj_kinematics(model, data := mujoco.MjData(model))
        pos, size = data.geom_xpos[boxes], model.geom_size[boxes]
        mat = data.geom_xmat[boxes].reshape(-1, 3, 3)
        self._boxes = np.column_stack([pos, mat.reshape(-1, 9), size]).T.copy()
        reach += 1e-6 * np.abs(pos).max() + 1e-4  # for rounding
        spread = np.einsum("bij,bj->bi", np.abs(mat[:, :2]), size) + reach
        low, high = pos[:, :2] - spread, pos[:, :2] + spread
        area = (high.max(0) - low.min(0)).prod() + (high - low).prod(1).sum()
        self._corner = low.min(0)
        self._cell = float(np.sqrt(area / min(_ENTRIES_A_BOX * len(boxes), _MOST_ENTRIES)))
        first, last = (((x - self._corner) / self._cell).astype(int) for x in (low, high))
        self._shape, spans = last.max(0) + 1, last - first + 1

        box = np.repeat(np.arange(len(boxes)), spans.prod(1))
        within = np.arange(len(box)) - np.searchsorted(box, box)
        at = first[box] + np.column_stack(np.divmod(within, spans[box, 1]))
        foot = np.column_stack([self._corner + (at + 0.5) * self._cell, 0 * box]) - pos[box]
        grown = size + reach + np.abs(mat[:, :2]).sum(1) * self._cell / 2
        rate = 1 / np.where(np.abs(mat[:, 2]) < 1e-12, 1e-12, mat[:, 2])
        level, slack = -np.einsum("bi,bij->bj", foot, mat[box]) * rate[box], grown * np.abs(rate)
        top = (level + slack[box]).min(1)  # where the column's axis leaves the grown box
        meets = top >= (level - slack[box]).max(1)

        cells = np.arange(self._shape.prod())  # each list ends with an entry that nothing is below
        cell = np.concatenate([at[meets] @ [self._shape[1], 1], cells])
        top = np.concatenate([top[meets], np.full(len(cells), -np.inf)])
        order = np.lexsort((-top, cell))
        self._entries, self._tops = np.concatenate([box[meets], 0 * cells])[order], top[order]
        self._starts = np.searchsorted(cell[order], cells)

    @contextlib.contextmanager
    def each_near(
        self,
        program: Program,
        home: Array,
        ends: list[Array],
        radius: Scalar,
        gave_up: Variable,
    ) -> Iterator[tuple[Shape, Scalar]]:
        """Loops over the boxes that a capsule may touch, with a mask of the lanes that have one.

        Each lane skips ahead to its own next box, so that their contacts share few records.
        Places are given from `home`.
        """
        middle, half = (ends[0] + ends[-1]) / 2, (ends[0] - ends[-1]) / 2
        x, y = (cast(x, int) for x in floor(((home + middle)[:2] - self._corner) / self._cell))
        columns, rows = self._shape.tolist()
        cell = clip(x, 0, columns - 1) * rows + clip(y, 0, rows - 1)
        cursor, count = Variable(program, program.look_up(self._starts, cell)), Variable(program, 0)

        def has_more() -> Scalar:
            return (home + middle)[2] < program.look_up(self._tops, cursor.get())

        with program.when(has_more()), program.loop() as again_if:
            with program.loop() as skip_if:
                index = program.look_up(self._entries, cursor.get())
                row = vector(*[program.look_up(column, index) for column in self._boxes])
                pos, mat, size = row[:3] - home, row[3:12].reshape(3, 3), row[12:]
                enters, leaves = stretch_within((middle - pos) @ mat, half @ mat, size + radius)
                enter = functools.reduce(maximum, enters, -1.0)
                meets, is_listed = enter <= functools.reduce(minimum, leaves, 1.0), has_more()
                cursor.add(misses := is_listed & negation(meets))
                skip_if(misses)
            with program.when(found := is_listed & meets):
                yield Shape(pos, mat, size, vector(0.0, 0.0, 0.0, *size), -1), found
            cursor.add(found)
            count.add(1)
            goes_on, has_room = has_more(), count.get() < MOST_AT_ONCE
            gave_up.add(goes_on & negation(has_room))
            again_if(goes_on & has_room)
