"""Sensors, and the forces on each body that some of them read (`mj_rnePostConstraint`)."""

import functools
from collections.abc import Callable

import mujoco
import numpy as np

from surefoot.dynamics import algebra, smooth
from surefoot.dynamics.algebra import TINY, Array, cross, quat_product, unit, vector
from surefoot.dynamics.collision import BOX
from surefoot.dynamics.contacts import spatial_axes
from surefoot.dynamics.data import BALL, FREE, HINGE, Data, Model
from surefoot.lanes.functions import clip, equal, fabs, maximum, minimum, sincos, where
from surefoot.lanes.program import Scalar
from surefoot.lanes.tables import Table, Variable, zeros

_OBJECT = mujoco.mjtObj
FRAMES = {_OBJECT.mjOBJ_BODY.value: "body_i", _OBJECT.mjOBJ_XBODY.value: ""}
FRAMES |= {_OBJECT.mjOBJ_GEOM.value: "geom_", _OBJECT.mjOBJ_SITE.value: "site_"}
"""The objects that have a frame, and how the names of its fields begin."""


def applied_wrenches(d: Data) -> Array:
    each = zip(d.xipos, d.xfrc_applied, strict=True)
    return np.array([algebra.wrench(pos, push[:3], push[3:]) for pos, push in each], object)


def external_wrenches(m: Model, d: Data) -> Array:
    """What pushes and contacts do to each body."""
    sums, origins = Variable(d.program, zeros(6), m.nbody), Table(d.program, d.origin)
    for contacts in filter(None, (d.grounded, d.coupled)):
        records = contacts.records
        bodies = Table(d.program, [m.geom_bodyid[[*pair.geoms]] for pair in contacts.pairs])
        with records.each() as index:
            first, second = bodies[records.get(index, "pair")]
            frame, pos, force = (records.get(index, x) for x in ("frame", "pos", "force"))
            for body, sign in ((first, -1), (second, 1)):
                axes = spatial_axes(frame, pos + (origins[second] - origins[body]), contacts.dim)
                sums.add(sign * force @ axes, body)
    moved = applied_wrenches(d) + [sums.get(body) for body in range(m.nbody)]
    return np.vstack([zeros(6), moved[1:]])


def body_quats(m: Model, d: Data) -> Array:
    quats = [np.eye(4)[0]]
    for body, parent in enumerate(m.body_parentid[1:], 1):
        quat = quat_product(quats[parent], m.body_quat[body])
        if (mocap := m.body_mocapid[body]) >= 0:
            quat = unit(d.mocap_quat[mocap])
        for joint in m.joints(body):
            kind, first = m.jnt_type[joint], m.jnt_qposadr[joint]
            if kind == FREE:
                quat = unit(d.qpos[first + 3 :][:4])
            elif kind == BALL:
                quat = quat_product(quat, unit(d.qpos[first:][:4]))
            elif kind == HINGE:
                sin, cos = sincos((d.qpos[first] - m.qpos0[first]) / 2)
                quat = quat_product(quat, vector(cos, *m.jnt_axis[joint] * sin))
        quats.append(quat)
    return np.array(quats, object)


def subtree_means(m: Model, d: Data, values: Array, are_places: bool = False) -> Array:
    """Of each body and its descendants, by their masses. Places stay about each body's origin."""
    masses, sums = m.body_mass.astype(object), values * m.body_mass[:, None]
    for body, parent in reversed(list(enumerate(m.body_parentid))[1:]):
        sums[parent] += sums[body] + (d.origin[body] - d.origin[parent]) * masses[body] * are_places
        masses[parent] += masses[body]
    weighs = m.nominal.body_subtreemass[:, None] > mujoco.mjMINVAL
    return np.where(weighs, sums / np.where(weighs, masses[:, None], 1.0), values)


class _Readings:
    """What sensors share."""

    def __init__(self, m: Model, d: Data) -> None:
        self.m, self.d, self.quats = m, d, body_quats(m, d)
        self.cacc = d.cacc_bias + smooth.body_motions(m, d, d.qacc)

    @functools.cached_property
    def cfrc_int(self) -> dict[int, Array]:
        own = smooth.inertial_forces(self.d, self.cacc) - external_wrenches(self.m, self.d)
        return smooth.subtree_sums(self.m, dict(enumerate(own)))


class _Frame:
    """A frame on a body. Its vectors are along the world's axes."""

    def __init__(self, shared: _Readings, kind: int, index: int) -> None:
        m, d, prefix = shared.m, shared.d, FRAMES[kind]
        self.body = body = getattr(m, f"{prefix}bodyid")[index] if prefix[-1:] == "_" else index
        pos = getattr(m, f"{prefix}pos")[index] if prefix else np.zeros(3)
        quat = getattr(m, f"{prefix}quat")[index] if prefix else np.eye(4)[0]
        self.pos, self.mat = smooth.attached(d, body, pos, quat)
        self.origin, self.quat = d.origin[body], quat_product(shared.quats[body], quat)
        self.spin, self.velocity = np.split(algebra.motion_at(d.cvel[body], self.pos), 2)
        spatial = algebra.motion_at(shared.cacc[body], self.pos) * m.moves(body)
        self.spin_up, self.acceleration = spatial[:3], spatial[3:] + cross(self.spin, self.velocity)

    def offset(self, base: "_Frame") -> Array:
        return self.pos - base.pos + (self.origin - base.origin)


def _touch(shared: _Readings, site: int) -> Scalar:
    """The normal forces of the body's contacts whose outward rays meet the site."""
    m, d, zone = shared.m, shared.d, _Frame(shared, _OBJECT.mjOBJ_SITE.value, site)
    is_box, size = m.site_type[site] == BOX, m.site_size[site]
    size = size[[0, 0, 0]] if m.site_type[site] == mujoco.mjtGeom.mjGEOM_SPHERE.value else size
    total = Variable(d.program, 0.0)
    for contacts in filter(None, (d.grounded, d.coupled)):
        bodies, records = (
            m.geom_bodyid[np.array([x.geoms for x in contacts.pairs])],
            contacts.records,
        )
        signs = (bodies == zone.body) @ [1.0, -1.0]
        table = Table(d.program, np.column_stack([signs, d.origin[bodies[:, 1]]]))
        with records.each() as index:
            (sign,), home = np.split(table[records.get(index, "pair")], [1])
            start = (records.get(index, "pos") + (home - zone.origin) - zone.pos) @ zone.mat / size
            way = records.get(index, "frame")[0] * sign @ zone.mat / size
            if is_box:
                way = np.array([where(fabs(x) < TINY, TINY, x) for x in way])
                faces = (-1 - start) / way, (1 - start) / way
                entry = functools.reduce(maximum, minimum(*faces), 0.0)
                meets = entry <= functools.reduce(minimum, maximum(*faces))
            else:
                nearest = start + way * maximum(-start @ way / maximum(way @ way, TINY), 0.0)
                meets = nearest @ nearest <= 1
            total.add(where(meets, where(equal(sign, 0), 0.0, records.get(index, "force")[0]), 0.0))
    return total.get()


def _load(shared: _Readings, frame: _Frame) -> Array:
    """The torque and the force that a body's parent puts on it, in a frame on it."""
    total = shared.cfrc_int[frame.body]
    return algebra.wrench(-frame.pos, total[3:], total[:3]).reshape(2, 3) @ frame.mat


def _subtree_velocity(shared: _Readings, body: int) -> Array:
    each = zip(shared.d.cvel, shared.d.xipos, strict=True)
    velocities = np.array([algebra.motion_at(*x)[3:] for x in each], object)
    return subtree_means(shared.m, shared.d, velocities)[body]


OF_OBJECTS: dict[str, Callable[[_Readings, int], Array | Scalar]] = {
    "touch": _touch,
    "jointpos": lambda s, i: s.d.qpos[s.m.jnt_qposadr[i]],
    "jointvel": lambda s, i: s.d.qvel[s.m.jnt_dofadr[i]],
    "jointactfrc": lambda s, i: s.d.qfrc_actuator[s.m.jnt_dofadr[i]],
    "ballquat": lambda s, i: unit(s.d.qpos[s.m.jnt_qposadr[i] :][:4]),
    "ballangvel": lambda s, i: s.d.qvel[s.m.jnt_dofadr[i] :][:3],
    "tendonpos": lambda s, i: s.d.ten_length[i],
    "tendonvel": lambda s, i: s.d.ten_velocity[i],
    "actuatorpos": lambda s, i: s.d.actuator_length[i],
    "actuatorvel": lambda s, i: s.d.actuator_velocity[i],
    "actuatorfrc": lambda s, i: s.d.actuator_force[i],
    "subtreecom": lambda s, i: s.d.origin[i] + subtree_means(s.m, s.d, s.d.xipos, True)[i],
    "subtreelinvel": _subtree_velocity,
    "clock": lambda s, i: s.d.ticks * s.m.timestep,
}
OF_FRAMES: dict[str, Callable[[_Readings, _Frame, _Frame], Array]] = {
    "accelerometer": lambda s, x, base: x.acceleration @ x.mat,
    "velocimeter": lambda s, x, base: x.velocity @ x.mat,
    "gyro": lambda s, x, base: x.spin @ x.mat,
    "magnetometer": lambda s, x, base: s.m.opt.magnetic @ x.mat,
    "torque": lambda s, x, base: _load(s, x)[0],
    "force": lambda s, x, base: _load(s, x)[1],
    "framepos": lambda s, x, base: x.offset(base) @ base.mat,
    "framequat": lambda s, x, base: quat_product(algebra.conjugate(base.quat), x.quat),
    "framexaxis": lambda s, x, base: x.mat[:, 0] @ base.mat,
    "frameyaxis": lambda s, x, base: x.mat[:, 1] @ base.mat,
    "framezaxis": lambda s, x, base: x.mat[:, 2] @ base.mat,
    "frameangvel": lambda s, x, base: (x.spin - base.spin) @ base.mat,
    "framelinvel": lambda s, x, base: (
        (x.velocity - base.velocity - cross(base.spin, x.offset(base))) @ base.mat
    ),
    "framelinacc": lambda s, x, base: x.acceleration,
    "frameangacc": lambda s, x, base: x.spin_up,
}
"""Each takes the sensor's frame, and the frame that it is measured from."""


def kind_of(model: mujoco.MjModel, sensor: int) -> str:
    return mujoco.mjtSensor(model.sensor_type[sensor]).name.removeprefix("mjSENS_").lower()


def sensors(m: Model, d: Data) -> Array:
    shared, data = _Readings(m, d), zeros(m.nsensordata)
    for index, (first, size) in enumerate(zip(m.sensor_adr, m.sensor_dim, strict=True)):
        kind, target = kind_of(m.nominal, index), m.sensor_objid[index]
        if kind in OF_OBJECTS:
            reading = OF_OBJECTS[kind](shared, target)
        else:
            base = (m.sensor_reftype[index], m.sensor_refid[index])
            base = base if base[1] >= 0 else (_OBJECT.mjOBJ_XBODY.value, 0)
            frames = _Frame(shared, m.sensor_objtype[index], target), _Frame(shared, *base)
            reading = OF_FRAMES[kind](shared, *frames)
        cutoff = m.sensor_cutoff[index]
        is_cut = (
            cutoff > 0 and m.sensor_datatype[index] <= mujoco.mjtDataType.mjDATATYPE_POSITIVE.value
        )
        data[first : first + size] = clip(reading, -cutoff, cutoff) if is_cut else reading
    return data
