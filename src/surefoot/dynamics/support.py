"""What a model may have that these stages lack. Such a model is refused, and nothing is ignored."""

from collections.abc import Collection, Iterator

import mujoco
import numpy as np

from surefoot.dynamics import collision, sensor
from surefoot.dynamics.data import BALL
from surefoot.dynamics.fields import FIELDS

_MOST_DOFS = 100
_FEWEST_ITERATIONS = {"PGS": 50, "CG": 50, "Newton": 5}
"""We solve to the end. A solver that is cut shorter than this gives another physics."""

_MUST_BE_ZERO = {
    "flexes": ["nflex"],
    "plugins": ["nplugin"],
    "delays": ["nhistory"],
    "plastic springs": ["nplastic"],
    "nonlinear springs": ["jnt_stiffnesspoly", "tendon_stiffnesspoly"],
    "nonlinear dampers": ["dof_dampingpoly", "tendon_dampingpoly", "actuator_dampingpoly"],
    "an actuator's own damping or armature": ["actuator_damping", "actuator_armature"],
    "a tendon's armature": ["tendon_armature"],
    "a tendon's actuatorfrcrange": ["tendon_actfrclimited"],
    "actuatorgravcomp": ["jnt_actgravcomp"],
    "adhesion": ["geom_adhesion", "pair_adhesion"],
    "surfacevel": ["geom_surfacevel"],
    "solreffriction": ["pair_solreffriction"],
    "the ellipsoid fluid model": ["geom_fluid"],
    "noslip_iterations": ["opt.noslip_iterations"],
    "actuatorgroupdisable": ["opt.disableactuator"],
    "another rule for mixing contact parameters": ["opt.fricmix", "opt.solmix"],
}
"""A field that only some versions of MuJoCo have counts as zero in the others."""
_KINDS = {
    "opt.integrator": (mujoco.mjtIntegrator, "euler implicitfast rk4"),
    "actuator_trntype": (mujoco.mjtTrn, "joint tendon site"),
    "actuator_dyntype": (mujoco.mjtDyn, "none integrator filter filterexact"),
    "actuator_gaintype": (mujoco.mjtGain, "fixed affine"),
    "actuator_biastype": (mujoco.mjtBias, "none affine"),
    "wrap_type": (mujoco.mjtWrap, "joint"),
    "eq_type": (mujoco.mjtEq, "joint tendon"),
    "geom_type": (mujoco.mjtGeom, "plane hfield sphere capsule ellipsoid cylinder box mesh"),
}
_FLAGS = {
    "disableflags": (
        mujoco.mjtDisableBit,
        "constraint equality frictionloss limit contact gravity clampctrl warmstart filterparent "
        "refsafe midphase eulerdamp autoreset island multiccd",
    ),
    "enableflags": (mujoco.mjtEnableBit, "energy fwdinv invdiscrete"),
}


def missing(model: mujoco.MjModel, fields: Collection[str]) -> str | None:
    """The first thing that we lack of a model, or of these derived fields."""
    unknown = (f"sim.{name}" for name in sorted(fields) if name not in FIELDS)
    sensors = _sensors(model) if "sensordata" in fields else ()
    return next(iter([*_features(model), *_combinations(model), *unknown, *sensors]), None)


def _features(model: mujoco.MjModel) -> Iterator[str]:
    def read(name: str) -> np.ndarray:
        owner = model.opt if name.startswith("opt.") else model
        return np.asarray(getattr(owner, name.removeprefix("opt."), 0))

    def word(member: object) -> str:
        return member.name.partition("_")[2].lower()  # type: ignore[attr-defined]

    yield from (x for x, names in _MUST_BE_ZERO.items() if any(read(y).any() for y in names))
    for name, (kinds, known) in _KINDS.items():
        found = [word(kinds(int(value))) for value in np.unique(read(name))]
        what = "tendons through a" if name == "wrap_type" else f"the {name.removeprefix('opt.')}"
        yield from (f"{what} {kind}" for kind in found if kind not in known.split())
    for name, (bits, known) in _FLAGS.items():
        found = [
            word(x)
            for key, x in bits.__members__.items()
            if "_" in key and x.value & read(f"opt.{name}")
        ]
        yield from (f"the {name[:-5]}d flag {flag}" for flag in found if flag not in known.split())


def _combinations(m: mujoco.MjModel) -> Iterator[str]:
    on_joint = m.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value
    on_site = m.actuator_trntype == mujoco.mjtTrn.mjTRN_SITE.value
    on_ball = on_joint & np.isin(m.actuator_trnid[:, 0], np.flatnonzero(m.jnt_type == BALL))
    is_implicit = m.opt.integrator == mujoco.mjtIntegrator.mjINT_IMPLICITFAST.value
    joints = m.jnt_limited & (m.jnt_type != BALL) & (np.ptp(m.jnt_range, 1) < 2 * m.jnt_margin)
    tendons = m.tendon_limited & (np.ptp(m.tendon_range, 1) < 2 * m.tendon_margin)
    solver, fewest = list(_FEWEST_ITERATIONS.items())[m.opt.solver]
    checks = {
        f"a model with no joint, or over {_MOST_DOFS} dofs": not 0 < m.nv <= _MOST_DOFS,
        f"the {solver} solver with under {fewest} iterations": m.opt.iterations < fewest,
        "a servo on a ball joint": m.actuator_biasprm[on_ball, 1].any(),
        "an actuator's refsite": (m.actuator_trnid[on_site, 1] >= 0).any(),
        "an actuator's actdim": (m.actuator_actnum > 1).any(),
        "a fluid under implicitfast": is_implicit and (m.opt.density or m.opt.viscosity),
        "a limit whose margins overlap": joints.any() or tendons.any(),
    }
    yield from (feature for feature, is_present in checks.items() if is_present)


def _sensors(m: mujoco.MjModel) -> Iterator[str]:
    zones = (collision.SPHERE, collision.ELLIPSOID, collision.BOX)
    for index, target in enumerate(m.sensor_objid):
        kind = sensor.kind_of(m, index)
        frames = {m.sensor_objtype[index], m.sensor_reftype[index] or m.sensor_objtype[index]}
        if kind not in sensor.OF_OBJECTS | sensor.OF_FRAMES:
            yield f"a {kind} sensor"
        elif kind in sensor.OF_FRAMES and not frames <= sensor.FRAMES.keys():
            yield f"a {kind} sensor on a camera"
        elif kind in ("force", "torque") and m.body_treeid[m.site_bodyid[target]] < 0:
            yield f"a {kind} sensor on a fixed body"
        elif kind == "touch" and m.site_type[target] not in zones:
            yield "a touch sensor whose site is no sphere, ellipsoid or box"
