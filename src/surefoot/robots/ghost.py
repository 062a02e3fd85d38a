"""A see-through copy of a robot, made of mocap bodies, which touches nothing."""

from collections.abc import Sequence

import mujoco
import numpy as np

from surefoot.robots.posture import Posture

_LOOK = {"rgba": [0.0, 0.62, 0.45, 0.45], "group": 0, "contype": 0, "conaffinity": 0, "mass": 0}
_DRAWN_GROUPS = 3


def visible_geoms(posture: Posture) -> list[int]:
    """Those of the robot that are drawn. Ask before its spec is given any more."""
    model, geoms = posture.model, posture.anatomy.spec.geoms
    own = np.flatnonzero(model.body_rootid[model.geom_bodyid] == posture.anatomy.root).tolist()
    return [index for index in own if geoms[index].group < _DRAWN_GROUPS] or own


def add_ghost(posture: Posture, parts: Sequence[int], geoms: Sequence[int]) -> None:
    """Add a mocap body for each of these rigid parts, after any that the file has."""
    spec, model, data = posture.anatomy.spec, posture.model, posture.data
    bodies = {part: spec.worldbody.add_body(mocap=True) for part in parts}
    for geom in geoms:
        part, kind = model.body_weldid[model.geom_bodyid[geom]], model.geom_type[geom]
        shape = {"type": mujoco.mjtGeom(kind), "size": model.geom_size[geom], "material": ""}
        place, axes = data.geom_xpos[geom], data.geom_xmat[geom].reshape(3, 3)
        if kind == int(mujoco.mjtGeom.mjGEOM_MESH):  # which the compiler centres once more
            mesh = model.geom_dataid[geom]
            mujoco.mju_quat2Mat(centred := np.zeros(9), model.mesh_quat[mesh])
            axes = axes @ centred.reshape(3, 3).T
            place, shape["meshname"] = place - axes @ model.mesh_pos[mesh], model.mesh(mesh).name
        mujoco.mju_mat2Quat(quat := np.zeros(4), (data.xmat[part].reshape(3, 3).T @ axes).ravel())
        pose = {"pos": posture.in_body(part, place), "quat": quat, "fromto": [np.nan] * 6}
        bodies[part].add_geom(**shape, **pose, **_LOOK)
