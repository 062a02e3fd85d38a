"""What MuJoCo derives from the fields that can be drawn, for batches in any array library.

MJX has no `mj_setConst`, and a task that reads a derived field needs it on every engine. At
`qpos0` no Jacobian depends on an inertia and every transmission is linear in its gear, so MuJoCo
works those out once and the rest is algebra.
"""

import copy
import functools
import os
from collections.abc import Iterator, Mapping
from types import ModuleType
from xml.sax.saxutils import quoteattr

import mujoco
import numpy as np

from surefoot.tasks.model import by_output, is_sliding
from surefoot.tasks.task import Array, model_field

_MASS, _GEAR = frozenset({"body_mass"}), frozenset({"actuator_gear"})
_INERTIAL = _MASS | {"body_inertia", "body_ipos", "dof_armature"}
_WEIGHTS = ("body_invweight0", "dof_invweight0", "tendon_invweight0")
LENGTHS = ("bvh_aabb", "dof_length", "stat.center", "stat.extent", "stat.meansize")
"""The derived fields that depend on where the centres of mass are, and on no inertia."""
_SLIDER = 2
"""The `body_simple` of a lone body on slides, which MuJoCo weighs by its mass alone."""
_PLANE, _MIN_SIZE = mujoco.mjtGeom.mjGEOM_PLANE.value, 1e-5
_KP, _KV = 1, 2
"""The columns of a servo's `actuator_biasprm`."""


class _Geometry:
    """A model at `qpos0`."""

    def __init__(self, nominal: mujoco.MjModel) -> None:
        model, data = copy.copy(nominal), mujoco.MjData(nominal)
        mujoco.mj_fwdPosition(model, data)
        self.centres, self.axes = data.xipos.copy(), data.xmat.reshape(-1, 3, 3).copy()
        """Each body's centre of mass, and the axes in which that can be moved."""
        self.principal = self.axes.mT @ data.ximat.reshape(-1, 3, 3)
        """`[nbody, 3, 3]`: its principal axes, in those."""
        self.linear, angular = np.zeros((2, model.nbody, 3, model.nv))
        """`[nbody, 3, nv]`: the Jacobian of each centre of mass."""
        for body in range(model.nbody):
            mujoco.mj_jacBodyCom(model, data, self.linear[body], angular[body], body)
        self.angular = np.einsum("bji,bjv->biv", data.ximat.reshape(-1, 3, 3), angular)
        """`[nbody, 3, nv]`: that of each body's rotation, about its principal axes."""
        self.levers = np.cross(angular[:, None], self.axes.mT[..., None], axis=2)
        """`[nbody, 3, 3, nv]`: what moving a centre by a unit along each axis adds to `linear`."""
        self.in_subtree = np.eye(model.nbody)
        """`[nbody, nbody]`: whether the second body is in the subtree of the first."""
        for body in range(model.nbody - 1, 0, -1):
            self.in_subtree[model.body_parentid[body]] += self.in_subtree[body]

        self.tendon = np.zeros((model.ntendon, model.nv))
        sparse = (model.ten_J_rownnz, model.ten_J_rowadr, model.ten_J_colind)
        mujoco.mju_sparse2dense(self.tendon, data.ten_J, *sparse)
        moment, length = np.zeros((7, model.nout, model.nv)), np.zeros((7, model.nout))
        for unit, gear in enumerate(np.eye(7, 6)):
            model.actuator_gear[:] = gear
            mujoco.mj_transmission(model, data)
            sparse = (data.moment_rownnz, data.moment_rowadr, data.moment_colind)
            mujoco.mju_sparse2dense(moment[unit], data.actuator_moment, *sparse)
            length[unit] = data.actuator_length
        moment[:6] -= moment[6]
        length[:6] -= length[6]
        self.moment, self.length = moment.swapaxes(0, 1), length.T
        """`[nout, 7, ...]`: each transmission's for each unit of gear, and then for none."""

        solid = model.geom_rbound > 0
        joints, parents = model.jnt_bodyid, model.body_parentid[model.jnt_bodyid]
        self.points = np.concatenate([data.xanchor, data.xanchor, data.geom_xpos[solid]])
        self.radii = np.concatenate([np.zeros(2 * model.njnt), model.geom_rbound[solid]])
        self.owners = np.concatenate([joints, parents, model.geom_bodyid[solid]])
        """The joints and geoms from which a body's size is measured, and the body of each."""
        planes = np.where(model.geom_size[:, :2].any(1), model.geom_size[:, :2].max(1), 1) / 10
        reach = np.where(model.geom_type == _PLANE, planes, model.geom_rbound)
        places = [data.xpos[1:], data.xanchor, data.site_xpos]
        places += [data.geom_xpos + side * reach[:, None] for side in (-1, 1)]
        self.box = np.concatenate(places).min(0), np.concatenate(places).max(0)
        """The corners of all but the centres of mass."""


class Derivation:
    """The constants of one model, for any draw."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self.model = model

    def of(self, xp: ModuleType, drawn: Mapping[str, Array]) -> "Parameters":
        """The drawn fields, `[..., *shape]`, and all the fields that follow from them."""
        return Parameters(self, xp, drawn)

    @functools.cached_property
    def sources(self) -> dict[str, frozenset[str]]:
        """The drawn fields that each derived field depends on."""
        inertial = _INERTIAL | (_GEAR if self.model.actuator_armature.any() else set())
        return {
            **dict.fromkeys(
                (*_WEIGHTS, "body_subtreemass", "dof_M0", "stat.meaninertia"), inertial
            ),
            **dict.fromkeys(("cam_poscom0", "light_poscom0"), _MASS | {"body_ipos"}),
            **dict.fromkeys(LENGTHS, frozenset({"body_ipos"})),
            "stat.meanmass": _MASS,
            "actuator_acc0": inertial | _GEAR,
            "actuator_length0": _GEAR,
        }

    @functools.cached_property
    def nominal(self) -> "Parameters":
        return self.of(np, {})

    @functools.cached_property
    def weight_ratios(self) -> dict[str, np.ndarray]:
        """The model's own weights over the formulas': 1, unless someone has edited the model."""
        formulas = {name: self.nominal.formula(name) for name in _WEIGHTS}
        return {k: getattr(self.model, k) / np.where(x > 0, x, 1) for k, x in formulas.items()}

    @functools.cached_property
    def geometry(self) -> _Geometry:
        return _Geometry(self.model)


class Parameters(Mapping[str, Array]):
    """The fields that differ from the nominal model's. Each derived one is worked out when read."""

    def __init__(self, derivation: Derivation, xp: ModuleType, drawn: Mapping[str, Array]) -> None:
        self._derivation, self._model = derivation, derivation.model
        self._xp, self._drawn = xp, drawn
        self._einsum = functools.partial(
            xp.einsum, **({"optimize": True} if xp is np else {"precision": "highest"})
        )

    def __contains__(self, name: object) -> bool:
        sources = self._derivation.sources.get(str(name), frozenset())
        return name in self._drawn or not sources.isdisjoint(self._drawn)

    def __iter__(self) -> Iterator[str]:
        return (name for name in (*self._drawn, *self._derivation.sources) if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Array:
        if name in self._drawn:
            return self._drawn[name]
        if name not in self:
            raise KeyError(name)
        own = model_field(self._model, name)
        field, rows = next(iter(self._drawn.items()))
        batch = rows.shape[: rows.ndim - model_field(self._model, field).ndim]
        value = self.formula(name)
        if name in _WEIGHTS:
            value = value * self._derivation.weight_ratios[name]
        return self._xp.broadcast_to(value, (*batch, *np.shape(own)))

    def value(self, name: str) -> Array:
        """Any field, whether or not it differs."""
        return self[name] if name in self else model_field(self._model, name)

    def formula(self, name: str) -> Array:
        """A derived field, from the method below that bears its name."""
        own = model_field(self._model, name)
        if not np.size(own):
            return own
        method = getattr(Parameters, f"_{name.removeprefix('stat.')}")
        if name.startswith("stat.") and not np.allclose(method(self._derivation.nominal), own):
            return own  # which the model's file sets
        return method(self)

    def moved_inertia(self) -> Array:
        """`[..., nout]`: the inertia that each actuator feels."""
        moment = self._moment()
        mobility = self._einsum("...av,...vw,...aw->...a", moment, self._inverse_inertia(), moment)
        return 1 / self._xp.maximum(mobility, mujoco.mjMINVAL)

    @property
    def _geometry(self) -> _Geometry:
        return self._derivation.geometry

    def _ipos_shift(self) -> Array:
        """`[..., nbody, 3]`: how far each centre of mass has moved, in its body's axes."""
        return self.value("body_ipos") - self._model.body_ipos

    def _com_jacobian(self) -> Array:
        """`[..., nbody, 3, nv]`: the Jacobian of each centre of mass."""
        added = self._einsum("...bk,bkiv->...biv", self._ipos_shift(), self._geometry.levers)
        return self._geometry.linear + added

    def _moment(self) -> Array:
        """`[..., nout, nv]`: the force on each dof for a unit of each actuator's."""
        return self._geared(self._geometry.moment)

    def _geared(self, basis: np.ndarray) -> Array:
        gear = self.value("actuator_gear")
        return self._einsum("...ak,akv->...av", gear, basis[:, :6]) + basis[:, 6]

    def _armature(self, transmissions: tuple[mujoco.mjtTrn, ...]) -> np.ndarray:
        """`[nout]`: the armature of the actuators with those transmissions."""
        model = self._model
        counts = np.isin(model.actuator_trntype, [kind.value for kind in transmissions])
        return by_output(model, model.actuator_armature * counts)

    def _motor_inertia(self) -> Array:
        """`[..., nv]`: what actuators on joints add to the armature of each dof."""
        model, kind = self._model, mujoco.mjtTrn
        armature = self._armature((kind.mjTRN_JOINT, kind.mjTRN_JOINTINPARENT))
        joint = by_output(model, model.actuator_trnid[:, 0])
        on_dof = armature[:, None] * (joint[:, None] == model.dof_jntid)
        return self._einsum("...a,av->...v", self.value("actuator_gear")[..., 0] ** 2, on_dof)

    def _inverse_inertia(self) -> Array:
        return self._xp.linalg.inv(self._inertia())

    def _inertia(self) -> Array:
        """`[..., nv, nv]`"""
        geometry, einsum, model = self._geometry, self._einsum, self._model
        linear, angular, tendon = self._com_jacobian(), geometry.angular, geometry.tendon
        inertia = einsum("...b,...biv,...biw->...vw", self.value("body_mass"), linear, linear)
        inertia = inertia + self.value("dof_armature")[..., None] * np.eye(model.nv)
        inertia = inertia + einsum(
            "...bi,biv,biw->...vw", self.value("body_inertia"), angular, angular
        )
        if model.actuator_armature.any() or model.tendon_armature.any():
            moment, armature = self._moment(), self._armature((mujoco.mjtTrn.mjTRN_TENDON,))
            inertia = inertia + self._motor_inertia()[..., None] * np.eye(model.nv)
            inertia = inertia + einsum("a,...av,...aw->...vw", armature, moment, moment)
            inertia = inertia + np.einsum("t,tv,tw->vw", model.tendon_armature, tendon, tendon)
        return inertia

    def _body_subtreemass(self) -> Array:
        return self._einsum("ab,...b->...a", self._geometry.in_subtree, self.value("body_mass"))

    def _dof_M0(self) -> Array:
        mass, inertia = self.value("body_mass"), self.value("body_inertia")
        moving = self._einsum("...b,...biv->...v", mass, self._com_jacobian() ** 2)
        turning = self._einsum("...bi,biv->...v", inertia, self._geometry.angular**2)
        return moving + turning + self.value("dof_armature") + self._motor_inertia()

    def _body_invweight0(self) -> Array:
        geometry, inverse = self._geometry, self._inverse_inertia()
        weights = [
            self._einsum("...biv,...vw,...biw->...b", jacobian, inverse, jacobian) / 3
            for jacobian in (self._com_jacobian(), geometry.angular)
        ]
        slider = self._model.body_simple == _SLIDER
        weights[0] = self._xp.where(slider, self._inverse_mass(), weights[0])
        return self._xp.stack(weights, axis=-1)

    def _dof_invweight0(self) -> Array:
        """The three dofs of a ball share their mean, as do each three of a free joint."""
        model = self._model
        group = model.dof_jntid * 2 + (np.arange(model.nv) - model.jnt_dofadr[model.dof_jntid]) // 3
        together = group[:, None] == group
        mean = together / together.sum(1, keepdims=True)
        weights = self._einsum("vw,...w->...v", mean, self._diagonal(self._inverse_inertia()))
        slider = model.body_simple[model.dof_bodyid] == _SLIDER
        return self._xp.where(slider, self._inverse_mass()[..., model.dof_bodyid], weights)

    def _diagonal(self, matrices: Array) -> Array:
        return self._xp.diagonal(matrices, axis1=-2, axis2=-1)

    def _inverse_mass(self) -> Array:
        return 1 / self._xp.maximum(self.value("body_mass"), mujoco.mjMINVAL)

    def _tendon_invweight0(self) -> Array:
        tendon = self._geometry.tendon
        return self._einsum("tv,...vw,tw->...t", tendon, self._inverse_inertia(), tendon)

    def _actuator_acc0(self) -> Array:
        acceleration = self._einsum("...vw,...aw->...av", self._inverse_inertia(), self._moment())
        return self._xp.linalg.norm(acceleration, axis=-1)

    def _actuator_length0(self) -> Array:
        return self._geared(self._geometry.length[..., None])[..., 0]

    def _cam_poscom0(self) -> Array:
        return self._from_centre("cam")

    def _light_poscom0(self) -> Array:
        return self._from_centre("light")

    def _from_centre(self, kind: str) -> Array:
        """Where each camera or light is, from the centre of mass of the subtree that it follows."""
        own, target = (getattr(self._model, f"{kind}_{x}") for x in ("bodyid", "targetbodyid"))
        body = np.where(target >= 0, target, own)
        moved = self._subtree_centres(body) - self._derivation.nominal._subtree_centres(body)
        return getattr(self._model, f"{kind}_poscom0") - moved

    def _subtree_centres(self, bodies: np.ndarray) -> Array:
        masses = self._geometry.in_subtree[bodies] * self.value("body_mass")[..., None, :]
        total = self._xp.maximum(masses.sum(-1, keepdims=True), mujoco.mjMINVAL)
        return self._einsum("...ab,...bi->...ai", masses / total, self._body_centres())

    def _body_centres(self) -> Array:
        moved = self._einsum("bik,...bk->...bi", self._geometry.axes, self._ipos_shift())
        return self._geometry.centres + moved

    def _bvh_aabb(self) -> Array:
        """A body's bounding boxes stay where they are, and are given from its centre of mass."""
        model = self._model
        node = np.arange(model.nbvh)[:, None] - model.body_bvhadr
        owned = 1.0 * ((node >= 0) & (node < model.body_bvhnum))
        principal = self._geometry.principal
        moved = self._einsum("nb,bki,...bk->...ni", owned, principal, self._ipos_shift())
        return model.bvh_aabb - moved @ np.eye(3, 6)

    def _body_sizes(self) -> Array:
        """`[..., nbody]`: how far each body's joints and geoms reach from its centre of mass."""
        geometry = self._geometry
        arms = self._body_centres()[..., geometry.owners, :] - geometry.points
        reach = self._xp.linalg.norm(arms, axis=-1) + geometry.radii
        owned = geometry.owners == np.arange(self._model.nbody)[:, None]
        return (reach[..., None, :] * owned).max(-1, initial=_MIN_SIZE)

    def _corners(self) -> tuple[Array, Array]:
        (low, high), centres = self._geometry.box, self._body_centres()[..., 1:, :]
        return self._xp.minimum(low, centres.min(-2)), self._xp.maximum(high, centres.max(-2))

    def _dof_length(self) -> Array:
        sizes = self._body_sizes()[..., self._model.dof_bodyid]
        return self._xp.where(is_sliding(self._model), 1.0, sizes)

    def _center(self) -> Array:
        return sum(self._corners()) / 2

    def _extent(self) -> Array:
        low, high = self._corners()
        return self._xp.maximum((high - low).max(-1), 2 * self._meansize())

    def _meansize(self) -> Array:
        return self._body_sizes()[..., 1:].mean(-1)

    def _meaninertia(self) -> Array:
        return self._diagonal(self._inertia()).mean(-1)

    def _meanmass(self) -> Array:
        return self.value("body_mass")[..., 1:].mean(-1)


class Links:
    """The fields that MuJoCo's compiler works out from drawn ones, and `mj_setConst` does not.

    A servo's `dampratio` and a joint's `springdamper` follow the inertia that they move, and a
    muscle's length range follows its gear. Only the `source` that a model was compiled from shows
    which values came about so.
    """

    def __init__(self, derivation: Derivation, source: object) -> None:
        self._derivation, self._model = derivation, (model := derivation.model)
        self._servos, self._muscles = np.zeros((2, model.nactuator), bool)
        self._springs = np.zeros(model.njnt, bool)
        if isinstance(source, (str, os.PathLike)):
            source = _parsed(os.path.abspath(os.path.expanduser(source)))
        if not isinstance(source, mujoco.MjSpec):
            return
        # With `uselimit`, a length range is a copy of a limit, whatever the gear.
        limits = {*map(tuple, model.jnt_range), *map(tuple, model.tendon_range)}
        for index, actuator in enumerate(source.actuators):
            self._servos[index] = actuator.biasprm[_KV] > 0 > model.actuator_biasprm[index, _KV]
            given = actuator.lengthrange[0] < actuator.lengthrange[1]
            found = tuple(model.actuator_lengthrange[model.actuator_outadr[index]])
            self._muscles[index] = not given and found not in limits
        self._muscles &= model.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE
        self._springs[:] = [joint.springdamper.min() > 0 for joint in source.joints]

    def follow(self, xp: ModuleType, drawn: Mapping[str, Array]) -> dict[str, Array]:
        """The draw and the fields linked to it. An element that was drawn itself stays as drawn."""
        fields, result = self._derivation.of(xp, drawn), dict(drawn)
        model = self._model

        def scale(name: str, linked: np.ndarray, factor: Array) -> None:
            own, now = xp.asarray(getattr(model, name)), fields.value(name)
            result[name] = xp.where(linked & (now == own), own * factor, now)

        if self._servos.any() and ("actuator_acc0" in fields or "actuator_biasprm" in fields):
            factor = xp.sqrt(self._impedance(xp, fields) / self._nominal_impedance)
            linked = self._servos[:, None] & (np.arange(mujoco.mjNBIAS) == _KV)
            scale("actuator_biasprm", linked, factor[..., None])
        if self._springs.any() and "dof_invweight0" in fields:
            joint = model.dof_jntid == np.arange(model.njnt)[:, None]
            factor = (joint @ model.dof_invweight0) / (fields["dof_invweight0"] @ joint.T)
            scale("jnt_stiffness", self._springs, factor)
            scale("dof_damping", self._springs[model.dof_jntid], factor[..., model.dof_jntid])
        if self._muscles.any() and "actuator_gear" in fields:
            gear = model.actuator_gear[:, :1]
            factor = fields["actuator_gear"][..., :1] / np.where(gear == 0, 1, gear)
            linked = by_output(model, self._muscles)[:, None]
            scale("actuator_lengthrange", linked, factor)
            ends = result["actuator_lengthrange"]  # which a gear of the other sign swaps
            result["actuator_lengthrange"] = xp.where(linked, xp.sort(ends, axis=-1), ends)
        return result

    @functools.cached_property
    def _nominal_impedance(self) -> np.ndarray:
        return self._impedance(np, self._derivation.nominal)

    def _impedance(self, xp: ModuleType, fields: Parameters) -> Array:
        """`[..., nactuator]`: each servo's stiffness times the inertia that it moves, else 1."""
        inertia = fields.moved_inertia()[..., self._model.actuator_outadr]
        stiffness = xp.abs(fields.value("actuator_biasprm")[..., _KP])
        return xp.where(self._servos, stiffness * inertia, 1)


def _parsed(path: str) -> mujoco.MjSpec | None:
    """A model compiles from a file of any name, but `MjSpec` goes by the ending."""
    if path.endswith(".xml"):
        return mujoco.MjSpec.from_file(path)
    try:
        return mujoco.MjSpec.from_string(f"<mujoco><include file={quoteattr(path)}/></mujoco>")
    except ValueError:  # a URDF, which has no links
        return None
