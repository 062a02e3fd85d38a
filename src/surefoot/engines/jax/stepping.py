"""The step of a `Task`'s model on MJX."""

import mujoco
from mujoco import mjx


def step(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """`mjx.step`, but an actuator at its force limit does not damp, as in C MuJoCo.

    MJX's implicit integrator keeps such a servo's derivative, which can halve what its torque does.
    """
    implicit = model.opt.integrator == mujoco.mjtIntegrator.mjINT_IMPLICITFAST.value
    if not implicit or not model.actuator_forcelimited.any():
        return mjx.step(model, data)
    data = mjx.forward(model, data)
    force, (low, high) = data.actuator_force, model.actuator_forcerange.T
    free = ((model.actuator_forcelimited == 0) | ((low < force) & (force < high)))[:, None]
    gain, bias = model.actuator_gainprm * free, model.actuator_biasprm * free
    return mjx.implicit(model.replace(actuator_gainprm=gain, actuator_biasprm=bias), data)
