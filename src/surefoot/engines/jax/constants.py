"""What `mj_setConst` derives from masses and inertias, in JAX, since MJX has no such function."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import mujoco
import numpy as np

from surefoot.tasks.randomizer import INERTIAL

DERIVED = ("body_subtreemass", "body_invweight0", "dof_invweight0", "tendon_invweight0")


class Constants:
    """At `qpos0` no Jacobian depends on an inertial field, so MuJoCo works those out once."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def derive(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        """The derived fields of a model in which some fields are replaced."""
        if not INERTIAL & drawn.keys():
            return {}
        model = self._model
        fields = {name: getattr(model, name) for name in INERTIAL}
        old = self._formulas(np, **fields)
        new = self._formulas(
            jnp, **{name: drawn.get(name, value) for name, value in fields.items()}
        )
        # As ratios to MuJoCo's own values, which keeps its special cases.
        return {
            name: getattr(model, name) / np.where(x > 0, x, 1) * new[name]
            for name, x in old.items()
        }

    @functools.cached_property
    def _geometry(self) -> tuple[np.ndarray, ...]:
        model, data = self._model, mujoco.MjData(self._model)
        mujoco.mj_forward(model, data)
        linear, angular = np.zeros((2, model.nbody, 3, model.nv))
        for body in range(model.nbody):
            mujoco.mj_jacBodyCom(model, data, linear[body], angular[body], body)
        principal = np.einsum("bji,bjv->biv", data.ximat.reshape(-1, 3, 3), angular)
        tendon = np.zeros((model.ntendon, model.nv))
        for dof in range(model.nv if model.ntendon else 0):
            data.qvel[:] = np.arange(model.nv) == dof
            mujoco.mj_fwdVelocity(model, data)
            tendon[:, dof] = data.ten_velocity
        within = np.eye(model.nbody)  # within[a, b]: b is in a's subtree
        for body in range(model.nbody - 1, 0, -1):
            within[model.body_parentid[body]] += within[body]
        # The three dofs of a ball, and each three of a free joint, share their mean.
        group = model.dof_jntid * 2 + (np.arange(model.nv) - model.jnt_dofadr[model.dof_jntid]) // 3
        together = group[:, None] == group
        return linear, principal, tendon, within, together / together.sum(1, keepdims=True)

    def _formulas(
        self, xp: Any, body_mass: Any, body_inertia: Any, dof_armature: Any
    ) -> dict[str, Any]:
        linear, angular, tendon, within, together = self._geometry
        einsum = functools.partial(xp.einsum, **({} if xp is np else {"precision": "highest"}))
        inertia = einsum("b,biv,biw->vw", body_mass, linear, linear) + xp.diag(dof_armature)
        inertia += einsum("bi,biv,biw->vw", body_inertia, angular, angular)
        inverse = xp.linalg.inv(inertia)
        weights = [einsum("biv,vw,biw->b", j, inverse, j) for j in (linear, angular)]
        return {
            "body_subtreemass": einsum("ab,b->a", within, body_mass),
            "body_invweight0": xp.stack(weights, axis=1),
            "dof_invweight0": einsum("vw,w->v", together, xp.diag(inverse)),
            "tendon_invweight0": einsum("tv,vw,tw->t", tendon, inverse, tendon),
        }
