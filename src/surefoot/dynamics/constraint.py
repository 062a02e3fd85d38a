"""Makes the constraints. Each is a spring and a damper, which asks for an acceleration `aref`.

What a constraint misses of that is multiplied by its weight, to give a force.
"""

from collections.abc import Iterator

import mujoco
import numpy as np

from surefoot.dynamics import algebra
from surefoot.dynamics.algebra import Array, vector
from surefoot.dynamics.data import BALL, Contacts, Data, Model, Row
from surefoot.lanes.functions import fabs, maximum, minimum, power, where
from surefoot.lanes.program import Scalar, is_zero
from surefoot.lanes.tables import Table, zeros


def make_constraint(m: Model, d: Data) -> None:
    kinds = {"equality": _equalities, "frictionloss": _frictions, "limit": _limits}
    wanted = [rows for flag, rows in kinds.items() if m.enabled(flag) and m.enabled("constraint")]
    d.rows = [row for rows in wanted for row in rows(m, d)]
    for contacts in filter(None, (d.grounded, d.coupled)):
        _soften(m, contacts)


def softness(m: Model, solref: Array, solimp: Array) -> Array:
    """Stiffness, damping, and then `solimp` within the bounds that MuJoCo holds it to."""
    least, most, middle = np.clip(solimp[[0, 1, 3]], mujoco.mjMINIMP, mujoco.mjMAXIMP)
    if solref[0] > 0:
        time = max(solref[0], 2 * m.timestep * m.enabled("refsafe"))
        stiffness, damping = 1 / (most * time * solref[1]) ** 2, 2 / (most * time)
    else:
        stiffness, damping = -solref[0] / most**2, -solref[1] / most
    if solimp[2] <= mujoco.mjMINVAL:
        least = most = (least + most) / 2
    slack = [1 - most, most - least]  # since float32 is coarse near 1
    return np.array(
        [stiffness, damping, *slack, 1 / max(solimp[2], 1e-15), middle, max(solimp[4], 1)]
    )


def spring(soft: Array, depth: Scalar, inverse_weight: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """The part of `aref` that the position asks for, the damping, and the weight."""
    stiffness, damping, least_slack, span, inverse_width, middle, exponent = soft
    x = minimum(fabs(depth) * inverse_width, 1.0)
    rising = power(x, exponent) / power(middle, exponent - 1)
    falling = power(1 - x, exponent) / power(1 - middle, exponent - 1)
    slack = least_slack + span * where(x < middle, 1 - rising, falling)
    weight = (1 - slack) / maximum(slack * inverse_weight, mujoco.mjMINVAL)
    return -stiffness * (1 - slack) * depth, damping, weight


def _row(d: Data, jacobian: Array, soft: Array, depth: Scalar, inverse_weight: Scalar) -> Row:
    pull, damping, weight = spring(soft, depth, inverse_weight)
    return Row(jacobian, pull - damping * (jacobian @ d.qvel), weight)


def _equalities(m: Model, d: Data) -> Iterator[Row]:
    """One joint or tendon follows a polynomial of another."""

    def measure(equality: int, index: int) -> tuple[Scalar, Array, Scalar]:
        if index < 0:
            return 0.0, np.zeros(m.nv), 0.0
        if m.eq_type[equality] == mujoco.mjtEq.mjEQ_TENDON.value:
            length = d.ten_length[index] - m.tendon_length0[index]
            return length, d.ten_J[index], m.tendon_invweight0[index]
        at, dof = m.jnt_qposadr[index], m.jnt_dofadr[index]
        return d.qpos[at] - m.qpos0[at], np.eye(m.nv)[dof], m.dof_invweight0[dof]

    for index in np.flatnonzero(m.eq_active0).tolist():
        y, of_y, y_weight = measure(index, m.eq_obj1id[index])
        x, of_x, x_weight = measure(index, m.eq_obj2id[index])
        curve = np.polynomial.Polynomial(m.eq_data[index, :5])
        value, slope = (
            sum(c * power(x, k) for k, c in enumerate(f.coef)) for f in (curve, curve.deriv())
        )
        soft = softness(m, m.eq_solref[index], m.eq_solimp[index])
        yield _row(d, of_y - of_x * slope, soft, y - value, y_weight + x_weight)


def _frictions(m: Model, d: Data) -> Iterator[Row]:
    dofs = (np.eye(m.nv), m.dof_frictionloss, m.dof_solref, m.dof_solimp, m.dof_invweight0)
    tendons = (m.tendon_frictionloss, m.tendon_solref_fri, m.tendon_solimp_fri, m.tendon_invweight0)
    for group in (dofs, (d.ten_J, *tendons)):
        for jacobian, loss, solref, solimp, inverse_weight in zip(*group, strict=True):
            if not is_zero(loss):
                row = _row(d, jacobian, softness(m, solref, solimp), 0.0, inverse_weight)
                yield Row(jacobian, row.aref, row.weight, -loss, loss)


def _limits(m: Model, d: Data) -> Iterator[Row]:
    def limit(jacobian: Array, depth: Scalar, soft: Array, inverse_weight: Scalar) -> Row:
        row = _row(d, jacobian, soft, depth, inverse_weight)
        return Row(jacobian, row.aref, where(depth < 0, row.weight, 0.0), high=0.0)

    def nearer_end(jacobian: Array, x: Scalar, ends: Array, margin: float) -> tuple[Array, Scalar]:
        below, above = x - ends[0], ends[1] - x
        return jacobian * where(below < above, 1.0, -1.0), minimum(below, above) - margin

    for joint in np.flatnonzero(m.jnt_limited):
        q, dof = d.qpos[m.jnt_qposadr[joint] :], m.jnt_dofadr[joint]
        ends, margin = m.jnt_range[joint], m.jnt_margin[joint]
        if m.jnt_type[joint] == BALL:
            turn, jacobian = algebra.quat_log(algebra.unit(q[:4])), zeros(m.nv)
            jacobian[dof : dof + 3] = -algebra.unit(turn)
            depth = ends.max() - algebra.norm(turn) - margin
        else:
            jacobian, depth = nearer_end(np.eye(m.nv)[dof], q[0], ends, margin)
        soft = softness(m, m.jnt_solref[joint], m.jnt_solimp[joint])
        yield limit(jacobian, depth, soft, m.dof_invweight0[dof])
    for index in np.flatnonzero(m.tendon_limited):
        ends, margin = m.tendon_range[index], m.tendon_margin[index]
        soft = softness(m, m.tendon_solref_lim[index], m.tendon_solimp_lim[index])
        end = nearer_end(d.ten_J[index], d.ten_length[index], ends, margin)
        yield limit(*end, soft, m.tendon_invweight0[index])


def _soften(m: Model, contacts: Contacts) -> None:
    """Give each contact its spring, its weight and its frictions, of which the unused are 0."""
    records, rows = contacts.records, []
    for pair in contacts.pairs:
        used = np.arange(1, contacts.dim) < pair.condim
        inverse_weight = m.body_invweight0[m.geom_bodyid[[*pair.geoms]], 0].sum()
        soft = softness(m, pair.solref, pair.solimp)
        rows.append(vector(*soft, inverse_weight, *pair.friction[: contacts.dim - 1] * used))
    table = Table(records.program, rows)
    with records.each() as index:
        soft, (inverse_weight,), friction = np.split(table[records.get(index, "pair")], [7, 8])
        pull, damping, weight = spring(soft, records.get(index, "depth"), inverse_weight)
        weight = where(records.get(index, "active"), weight, 0.0)
        records.set(index, pull=pull, damping=damping, weight=weight, friction=friction)
