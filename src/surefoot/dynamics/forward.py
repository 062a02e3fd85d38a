"""Forward dynamics: MuJoCo's stages in their order, from a state to its accelerations."""

from surefoot.dynamics import actuation, collision, constraint, sensor, smooth
from surefoot.dynamics.data import Data, Model, State
from surefoot.dynamics.passive import passive
from surefoot.dynamics.solver import solve
from surefoot.lanes.program import Program


def forward(m: Model, program: Program, state: State) -> Data:
    d = Data(program, state)
    smooth.kinematics(m, d)
    smooth.com_pos(m, d)
    smooth.tendon(m, d)
    smooth.crb(m, d)
    collision.collision(m, d)
    constraint.make_constraint(m, d)
    actuation.transmission(m, d)
    smooth.com_vel(m, d)
    passive(m, d)
    smooth.rne(m, d)
    actuation.actuation(m, d)
    applied = smooth.joint_forces(m, d, dict(enumerate(sensor.applied_wrenches(d))))
    d.qfrc_smooth = d.qfrc_passive - d.qfrc_bias + d.qfrc_actuator + applied
    solve(m, d)
    return d
