"""What decides the physics of a compiled MuJoCo model, in groups that a message can name.

Names, looks and paths are left out. So is what the compiler derives, which a CPU or a version may
choose otherwise, such as the axes of a mesh.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from mujoco import MjModel

_GROUPS = {
    "the order of the actuators": ("actuator_", "trntype trnid"),
    "the actuators": (
        "actuator_",
        "dyntype gaintype biastype dynprm gainprm biasprm gear ctrllimited ctrlrange forcelimited "
        "forcerange actrange delay armature damping",
    ),
    "the bodies": ("body_", "parentid pos quat ipos mass gravcomp"),
    "the joints": (
        "jnt_",
        "type bodyid pos axis limited range stiffness solref solimp actfrcrange",
    ),
    "the joints|dofs": ("dof_", "armature damping frictionloss"),
    "the joints|rest": ("qpos", "0 _spring"),
    "the keyframes": ("key_", "qpos qvel ctrl"),
    "the contact pairs": ("pair_", "dim friction solref solimp margin"),
    "the contact pairs|excluded": ("exclude_", "signature"),
    "the tendons": ("tendon_", "num limited range stiffness damping frictionloss"),
    "the tendons|paths": ("wrap_", "type prm"),
    "the equality constraints": ("eq_", "type obj1id obj2id active0 data solref solimp"),
    "the sites": ("site_", "bodyid pos quat"),
    "the sensors": ("sensor_", "dim cutoff delay"),
    "the height field": ("hfield_", "size data"),
}
_OPTIONS = (
    "timestep gravity wind density viscosity integrator cone solver iterations impratio "
    "noslip_iterations disableflags enableflags disableactuator"
)
_SHAPES = "type bodyid contype conaffinity condim priority friction solref solimp margin gap rbound"


def contents(model: "MjModel") -> dict[str, np.ndarray]:
    """Arrays by the keys of their parts. A field that this MuJoCo lacks is left out."""
    import mujoco

    def fields(phrase: str, owner: object, prefix: str, names: str) -> dict[str, np.ndarray]:
        known = [name for name in names.split() if hasattr(owner, prefix + name)]
        return {f"{phrase}|{x}": np.asarray(getattr(owner, prefix + x)) for x in known}

    found: dict[str, np.ndarray] = {}
    for phrase, (prefix, names) in _GROUPS.items():
        found |= fields(phrase, model, prefix, names)
    found |= fields("the physics options", model.opt, "", _OPTIONS)
    found["the bodies|inertia"] = np.sort(model.body_inertia)

    collides = (model.geom_contype | model.geom_conaffinity) != 0
    collides[model.pair_geom1] = collides[model.pair_geom2] = True
    primitive = collides & (model.geom_type != mujoco.mjtGeom.mjGEOM_MESH.value)
    for names, rows in ((_SHAPES, collides), ("size pos quat", primitive)):
        found |= {
            k: x[rows] for k, x in fields("the colliding shapes", model, "geom_", names).items()
        }
    return found
