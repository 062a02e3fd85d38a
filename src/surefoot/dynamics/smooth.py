"""The dynamics of the trees without constraints: M(qpos) qacc + bias(qpos, qvel) = force."""

from collections.abc import Mapping

import numpy as np

from surefoot.dynamics import algebra
from surefoot.dynamics.algebra import Array, cross, quat_matrix, symmetric, unit, vector
from surefoot.dynamics.data import BALL, FREE, HINGE, SLIDE, Data, Model
from surefoot.lanes.tables import zeros


def kinematics(m: Model, d: Data) -> None:
    """Where each body and each joint is."""
    d.origin, d.xpos, d.xmat = zeros(m.nbody, 3), zeros(m.nbody, 3), zeros(m.nbody, 3, 3)
    d.xanchor, d.xaxis, d.xmat[0] = zeros(m.njnt, 3), zeros(m.njnt, 3), np.eye(3)
    for body, parent in enumerate(m.body_parentid[1:], 1):
        origin, pos = d.origin[parent], d.xpos[parent] + d.xmat[parent] @ m.body_pos[body]
        mat = d.xmat[parent] @ quat_matrix(m.body_quat[body])
        if (mocap := m.body_mocapid[body]) >= 0:
            pos, mat = d.mocap_pos[mocap], quat_matrix(unit(d.mocap_quat[mocap]))
        if is_root := not m.moves(parent):
            origin, pos = origin + pos, zeros(3)
        for joint in m.joints(body):
            kind, first = m.jnt_type[joint], m.jnt_qposadr[joint]
            q, axis = d.qpos[first:], m.jnt_axis[joint]
            if kind == FREE:
                origin, mat, d.xaxis[joint] = q[:3], quat_matrix(unit(q[3:7])), axis
                continue
            d.xanchor[joint], d.xaxis[joint] = pos + mat @ m.jnt_pos[joint], mat @ axis
            is_root &= kind == SLIDE
            if kind == SLIDE:
                shift = d.xaxis[joint] * (q[0] - m.qpos0[first])
                origin, pos = (origin + shift, pos) if is_root else (origin, pos + shift)
                if is_root:  # the anchors so far stay where they are
                    d.xanchor[m.body_jntadr[body] : joint + 1] -= shift
                continue
            if kind == BALL:
                mat = mat @ quat_matrix(unit(q[:4]))
            else:
                mat = mat @ algebra.hinge_matrix(axis, q[0] - m.qpos0[first])
            pos = d.xanchor[joint] - mat @ m.jnt_pos[joint]
        d.origin[body], d.xpos[body], d.xmat[body] = origin, pos, mat


def attached(d: Data, body: int, pos: Array, quat: Array) -> tuple[Array, Array]:
    """The place and the axes of a frame that is fixed to a body, such as a geom's."""
    return d.xpos[body] + d.xmat[body] @ pos, d.xmat[body] @ quat_matrix(quat)


def com_pos(m: Model, d: Data) -> None:
    """Each body's spatial inertia, and the motion that each dof gives."""
    d.xipos, d.ximat, d.cinert = zeros(m.nbody, 3), zeros(m.nbody, 3, 3), zeros(m.nbody, 6, 6)
    for body, mass in enumerate(m.body_mass):
        d.xipos[body], axes = attached(d, body, m.body_ipos[body], m.body_iquat[body])
        about_centre = (axes * m.body_inertia[body]) @ axes.T
        d.ximat[body] = axes
        d.cinert[body] = algebra.spatial_inertia(mass, d.xipos[body], about_centre)
    motions = list[Array]()
    for joint, kind in enumerate(m.jnt_type):
        own = [d.xaxis[joint]] if kind in (SLIDE, HINGE) else d.xmat[m.jnt_bodyid[joint]].T
        slides = np.eye(3) if kind == FREE else own if kind == SLIDE else ()
        motions += [vector(0.0, 0.0, 0.0, *axis) for axis in slides]
        motions += [vector(*x, *cross(d.xanchor[joint], x)) for x in own if kind != SLIDE]
    d.cdof = np.array(motions, object)


def crb(m: Model, d: Data) -> None:
    """The mass matrix, by composite rigid bodies."""
    d.M = joint_matrix(m, d, dict(enumerate(d.cinert))) + np.diag(m.dof_armature)
    d.M_factors = algebra.Factors(d.M)


def com_vel(m: Model, d: Data) -> None:
    """Each body's velocity, and what the turning of its joints' axes adds to its acceleration."""
    d.cvel, d.cacc_bias = zeros(m.nbody, 6), zeros(m.nbody, 6)
    d.cacc_bias[0, 3:] = -m.gravity
    for body, parent in enumerate(m.body_parentid[1:], 1):
        velocity, acceleration, dofs = d.cvel[parent], d.cacc_bias[parent], np.array(m.dofs(body))
        for joint in m.joints(body):
            own = dofs[m.dof_jntid[dofs] == joint]
            for together in np.split(own, 2 if m.jnt_type[joint] == FREE else 1):
                added = d.qvel[together] @ d.cdof[together]
                acceleration = acceleration + algebra.cross_motion(velocity, added)
                velocity = velocity + added
        d.cvel[body], d.cacc_bias[body] = velocity, acceleration


def rne(m: Model, d: Data) -> None:
    """Gravity and the Coriolis and centrifugal forces, by recursive Newton-Euler."""
    d.qfrc_bias = joint_forces(m, d, dict(enumerate(inertial_forces(d, d.cacc_bias))))


def inertial_forces(d: Data, cacc: Array) -> Array:
    """The spatial force that each body needs for these accelerations."""
    each = zip(d.cinert, d.cvel, cacc, strict=True)
    return np.array([i @ a + algebra.cross_force(v, i @ v) for i, v, a in each], object)


def tendon(m: Model, d: Data) -> None:
    """A fixed tendon's length is a weighted sum of joints' positions."""
    d.ten_J, d.ten_length = np.zeros((m.ntendon, m.nv)), zeros(m.ntendon)
    for index, (first, count) in enumerate(zip(m.tendon_adr, m.tendon_num, strict=True)):
        joints, weights = (x[first : first + count] for x in (m.wrap_objid, m.wrap_prm))
        np.add.at(d.ten_J[index], m.jnt_dofadr[joints], weights)
        d.ten_length[index] = d.qpos[m.jnt_qposadr[joints]] @ weights
    d.ten_velocity = d.ten_J @ d.qvel


def body_motions(m: Model, d: Data, rates: Array) -> Array:
    """J x: each body's spatial vector, for these rates of the dofs."""
    motions = zeros(m.nbody, 6)
    for body, parent in enumerate(m.body_parentid[1:], 1):
        motions[body] = sum((d.cdof[i] * rates[i] for i in m.dofs(body)), motions[parent])
    return motions


def joint_forces(m: Model, d: Data, wrenches: Mapping[int, Array]) -> Array:
    """J' f: the forces on the dofs, for spatial forces on some bodies."""
    forces = zeros(m.nv)
    for body, total in subtree_sums(m, wrenches).items():
        forces[m.dofs(body)] = d.cdof[m.dofs(body)] @ total
    return forces


def joint_matrix(m: Model, d: Data, inertias: Mapping[int, Array]) -> Array:
    """J' I J, for a symmetric 6 x 6 matrix on each of some bodies."""
    matrix = zeros(m.nv, m.nv)
    for body, total in subtree_sums(m, inertias).items():
        for dof in m.dofs(body):
            above = [i for i in m.chain(body) if i <= dof]
            matrix[dof, above] = d.cdof[above] @ (total @ d.cdof[dof])
    return symmetric(matrix)


def subtree_sums(m: Model, values: Mapping[int, Array]) -> dict[int, Array]:
    """For each moving body that carries any of these, the sum of its own and its descendants'."""
    sums = {body: value for body, value in values.items() if m.moves(body)}
    for body in reversed(range(m.nbody)):
        if body in sums and m.moves(parent := int(m.body_parentid[body])):
            sums[parent] = sums.get(parent, 0.0) + sums[body]
    return sums
