"""What `mj_setConst` derives from the fields that can be drawn, for batches in any array library.

MJX has no such function, and a task that reads a derived field needs it on every engine. At
`qpos0` no Jacobian depends on an inertia and every transmission is linear in its gear, so MuJoCo
works those out once and the rest is algebra.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import NamedTuple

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


class _Geometry(NamedTuple):
    """A model at `qpos0`."""

    linear: np.ndarray
    """`[nbody, 3, nv]`: the Jacobian of each centre of mass."""
    angular: np.ndarray
    """`[nbody, 3, nv]`: that of each body's rotation, about its principal axes."""
    tendon: np.ndarray
    """`[ntendon, nv]`"""
    moment: np.ndarray
    """`[nout, 7, nv]`: each transmission's moment for each unit of gear, and then for none."""
    length: np.ndarray
    """`[nout, 7]`: its length, likewise."""
    centres: np.ndarray
    """`[nbody, 3]`"""
    axes: np.ndarray
    """`[nbody, 3, 3]`: each body's, in which its centre of mass can be moved."""
    principal: np.ndarray
    """`[nbody, 3, 3]`: its principal axes, in those."""
    levers: np.ndarray
    """`[nbody, 3, 3, nv]`: what a unit of that move along each axis adds to `linear`."""
    in_subtree: np.ndarray
    """`[nbody, nbody]`: whether the second body is in the subtree of the first."""
    mean: np.ndarray
    """`[nv, nv]`: averages over the three dofs of a ball, and over each three of a free joint."""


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
    def sizes(self) -> "_Sizes":
        return _Sizes(self.model)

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
        model, data = copy.copy(self.model), mujoco.MjData(self.model)
        mujoco.mj_fwdPosition(model, data)
        linear, angular = np.zeros((2, model.nbody, 3, model.nv))
        for body in range(model.nbody):
            mujoco.mj_jacBodyCom(model, data, linear[body], angular[body], body)
        axes = data.xmat.reshape(-1, 3, 3).copy()
        levers = np.cross(angular[:, None], axes.mT[..., None], axis=2)
        angular = np.einsum("bji,bjv->biv", data.ximat.reshape(-1, 3, 3), angular)
        tendon = np.zeros((model.ntendon, model.nv))
        sparse = (model.ten_J_rownnz, model.ten_J_rowadr, model.ten_J_colind)
        mujoco.mju_sparse2dense(tendon, data.ten_J, *sparse)
        moment, length = np.zeros((7, model.nout, model.nv)), np.zeros((7, model.nout))
        for unit, gear in enumerate(np.eye(7, 6)):
            model.actuator_gear[:] = gear
            mujoco.mj_transmission(model, data)
            sparse = (data.moment_rownnz, data.moment_rowadr, data.moment_colind)
            mujoco.mju_sparse2dense(moment[unit], data.actuator_moment, *sparse)
            length[unit] = data.actuator_length
        moment[:6] -= moment[6]
        length[:6] -= length[6]
        in_subtree = np.eye(model.nbody)
        for body in range(model.nbody - 1, 0, -1):
            in_subtree[model.body_parentid[body]] += in_subtree[body]
        group = model.dof_jntid * 2 + (np.arange(model.nv) - model.jnt_dofadr[model.dof_jntid]) // 3
        together = group[:, None] == group
        mean = together / together.sum(1, keepdims=True)
        centres = data.xipos.copy()
        return _Geometry(
            linear,
            angular,
            tendon,
            moment.swapaxes(0, 1),
            length.T,
            centres,
            axes,
            axes.mT @ data.ximat.reshape(-1, 3, 3),
            levers,
            in_subtree,
            mean,
        )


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
        return getattr(self, f"_{name.removeprefix('stat.')}")() if np.size(own) else own

    def moved_inertia(self) -> Array:
        """`[..., nout]`: the inertia that each actuator feels."""
        moment = self._moment()
        mobility = self._einsum("...av,...vw,...aw->...a", moment, self._inverse_inertia(), moment)
        return 1 / self._xp.maximum(mobility, mujoco.mjMINVAL)

    def _ipos_shift(self) -> Array:
        """`[..., nbody, 3]`: how far each centre of mass has moved, in its body's axes."""
        return self.value("body_ipos") - self._model.body_ipos

    def _com_jacobian(self) -> Array:
        """`[..., nbody, 3, nv]`: the Jacobian of each centre of mass."""
        geometry = self._derivation.geometry
        return geometry.linear + self._einsum(
            "...bk,bkiv->...biv", self._ipos_shift(), geometry.levers
        )

    def _moment(self) -> Array:
        """`[..., nout, nv]`: the force on each dof for a unit of each actuator's."""
        return self._geared(self._derivation.geometry.moment)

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
        geometry, einsum, model = self._derivation.geometry, self._einsum, self._model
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
        in_subtree = self._derivation.geometry.in_subtree
        return self._einsum("ab,...b->...a", in_subtree, self.value("body_mass"))

    def _dof_M0(self) -> Array:
        geometry, einsum = self._derivation.geometry, self._einsum
        inertia = einsum("...b,...biv->...v", self.value("body_mass"), self._com_jacobian() ** 2)
        inertia = inertia + einsum(
            "...bi,biv->...v", self.value("body_inertia"), geometry.angular**2
        )
        return inertia + self.value("dof_armature") + self._motor_inertia()

    def _body_invweight0(self) -> Array:
        geometry, inverse = self._derivation.geometry, self._inverse_inertia()
        weights = [
            self._einsum("...biv,...vw,...biw->...b", jacobian, inverse, jacobian) / 3
            for jacobian in (self._com_jacobian(), geometry.angular)
        ]
        slider = self._model.body_simple == _SLIDER
        weights[0] = self._xp.where(slider, self._inverse_mass(), weights[0])
        return self._xp.stack(weights, axis=-1)

    def _dof_invweight0(self) -> Array:
        diagonal = self._diagonal(self._inverse_inertia())
        weights = self._einsum("vw,...w->...v", self._derivation.geometry.mean, diagonal)
        body = self._model.dof_bodyid
        slider = self._model.body_simple[body] == _SLIDER
        return self._xp.where(slider, self._inverse_mass()[..., body], weights)

    def _diagonal(self, matrices: Array) -> Array:
        return self._xp.diagonal(matrices, axis1=-2, axis2=-1)

    def _inverse_mass(self) -> Array:
        return 1 / self._xp.maximum(self.value("body_mass"), mujoco.mjMINVAL)

    def _tendon_invweight0(self) -> Array:
        tendon = self._derivation.geometry.tendon
        return self._einsum("tv,...vw,tw->...t", tendon, self._inverse_inertia(), tendon)

    def _actuator_acc0(self) -> Array:
        acceleration = self._einsum("...vw,...aw->...av", self._inverse_inertia(), self._moment())
        return self._xp.linalg.norm(acceleration, axis=-1)

    def _actuator_length0(self) -> Array:
        return self._geared(self._derivation.geometry.length[..., None])[..., 0]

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
        geometry = self._derivation.geometry
        masses = geometry.in_subtree[bodies] * self.value("body_mass")[..., None, :]
        total = self._xp.maximum(masses.sum(-1, keepdims=True), mujoco.mjMINVAL)
        return self._einsum("...ab,...bi->...ai", masses / total, self._body_centres())

    def _body_centres(self) -> Array:
        geometry = self._derivation.geometry
        return geometry.centres + self._einsum(
            "bik,...bk->...bi", geometry.axes, self._ipos_shift()
        )

    def _bvh_aabb(self) -> Array:
        """A body's bounding boxes stay where they are, and are given from its centre of mass."""
        model = self._model
        node = np.arange(model.nbvh)[:, None] - model.body_bvhadr
        owned = 1.0 * ((node >= 0) & (node < model.body_bvhnum))
        principal = self._derivation.geometry.principal
        moved = self._einsum("nb,bki,...bk->...ni", owned, principal, self._ipos_shift())
        return model.bvh_aabb - moved @ np.eye(3, 6)

    def _dof_length(self) -> Array:
        return self._derivation.sizes.of_dofs(self._xp, self._body_centres())

    def _center(self) -> Array:
        return self._length("center", self._derivation.sizes.middle)

    def _extent(self) -> Array:
        return self._length("extent", self._derivation.sizes.extent)

    def _meansize(self) -> Array:
        return self._length("meansize", self._derivation.sizes.mean)

    def _length(self, name: str, measure: Callable[[ModuleType, Array], Array]) -> Array:
        return self._statistic(name, lambda x: measure(x._xp, x._body_centres()))

    def _meaninertia(self) -> Array:
        return self._statistic("meaninertia", lambda x: x._diagonal(x._inertia()).mean(-1))

    def _meanmass(self) -> Array:
        return self._statistic("meanmass", lambda x: x.value("body_mass")[..., 1:].mean(-1))

    def _statistic(self, name: str, formula: Callable[["Parameters"], Array]) -> Array:
        """A statistic follows its formula, unless the model's file sets it."""
        own = getattr(self._model.stat, name)
        return formula(self) if np.allclose(formula(self._derivation.nominal), own) else own


class _Sizes:
    """The lengths that MuJoCo measures from the centres of mass at `qpos0`, `[..., nbody, 3]`."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self._model, data = model, mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        solid = model.geom_rbound > 0
        joints, parents = model.jnt_bodyid, model.body_parentid[model.jnt_bodyid]
        self._owners = np.concatenate([joints, parents, model.geom_bodyid[solid]])
        self._points = np.concatenate([data.xanchor, data.xanchor, data.geom_xpos[solid]])
        self._radii = np.concatenate([np.zeros(2 * model.njnt), model.geom_rbound[solid]])

        planes = np.where(model.geom_size[:, :2].any(1), model.geom_size[:, :2].max(1), 1) / 10
        reach = np.where(model.geom_type == _PLANE, planes, model.geom_rbound)
        places = [data.xpos[1:], data.xanchor, data.site_xpos]
        places += [data.geom_xpos + side * reach[:, None] for side in (-1, 1)]
        self._box = np.concatenate(places).min(0), np.concatenate(places).max(0)

    def of_bodies(self, xp: ModuleType, centres: Array) -> Array:
        """`[..., nbody]`: how far each body's joints and geoms reach from its centre."""
        reach = xp.linalg.norm(centres[..., self._owners, :] - self._points, axis=-1) + self._radii
        owned = self._owners == np.arange(self._model.nbody)[:, None]
        return (reach[..., None, :] * owned).max(-1, initial=_MIN_SIZE)

    def of_dofs(self, xp: ModuleType, centres: Array) -> Array:
        bodies = self.of_bodies(xp, centres)[..., self._model.dof_bodyid]
        return xp.where(is_sliding(self._model), 1.0, bodies)

    def mean(self, xp: ModuleType, centres: Array) -> Array:
        return self.of_bodies(xp, centres)[..., 1:].mean(-1)

    def extent(self, xp: ModuleType, centres: Array) -> Array:
        low, high = self._corners(xp, centres)
        return xp.maximum((high - low).max(-1), 2 * self.mean(xp, centres))

    def middle(self, xp: ModuleType, centres: Array) -> Array:
        return sum(self._corners(xp, centres)) / 2

    def _corners(self, xp: ModuleType, centres: Array) -> tuple[Array, Array]:
        (low, high), centres = self._box, centres[..., 1:, :]
        return xp.minimum(low, centres.min(-2)), xp.maximum(high, centres.max(-2))
