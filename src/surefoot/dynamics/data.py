"""`Model` and `Data`: what the stages read and write, under the names that MuJoCo has for them."""

import dataclasses
from collections.abc import Callable, Container
from typing import Any

import mujoco
import numpy as np

from surefoot.dynamics.algebra import Array, Factors, rounded
from surefoot.lanes.program import Program, Scalar
from surefoot.lanes.tables import Records
from surefoot.tasks.task import model_field

FREE, BALL, SLIDE, HINGE = range(4)
"""MuJoCo's `mjtJoint`."""
SINCE_4 = mujoco.mj_version() >= 4_000_000
"""MuJoCo 4 changed a few details of a step. We follow the version that is installed."""


class Model:
    """An `MjModel` whose `varied` fields are those of each lane, as `load` gives them."""

    def __init__(
        self, nominal: mujoco.MjModel, varied: Container[str], load: Callable[[str], Array]
    ) -> None:
        self.nominal, self._varied, self._load = nominal, varied, load
        self.gravity = self._field("opt.gravity") * self.enabled("gravity")
        self.timestep = float(nominal.opt.timestep)

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = value = self._field(name)
        return value

    def enabled(self, flag: str) -> bool:
        bit = getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag.upper()}").value
        return not self.opt.disableflags & bit

    def joints(self, body: int) -> range:
        return range(self.body_jntadr[body], self.body_jntadr[body] + self.body_jntnum[body])

    def dofs(self, body: int) -> range:
        return range(self.body_dofadr[body], self.body_dofadr[body] + self.body_dofnum[body])

    def chain(self, body: int) -> list[int]:
        """The dofs that move a body, from its root outwards."""
        return [*self.chain(self.body_parentid[body]), *self.dofs(body)] if body else []

    def moves(self, body: int) -> bool:
        return self.body_treeid[body] >= 0

    def _field(self, name: str) -> Any:
        if name in self._varied:
            return self._load(name)
        value = model_field(self.nominal, name)
        return rounded(value) if name.endswith(("pos", "quat", "axis")) else value


@dataclasses.dataclass
class State:
    """What a step takes."""

    ticks: Scalar
    """The time, in steps."""
    qpos_rest: Array
    """What float32 has rounded off `qpos`. Without it, slow motion far away would be lost."""
    qpos: Array
    qvel: Array
    act: Array
    qacc_warmstart: Array
    ctrl: Array
    xfrc_applied: Array
    mocap_pos: Array
    mocap_quat: Array


@dataclasses.dataclass
class Row:
    """A scalar constraint. Its force is `-clip(weight * (jacobian @ qacc - aref), low, high)`."""

    jacobian: Array
    aref: Scalar
    weight: Scalar
    """MuJoCo's `efc_D`."""
    low: Scalar = -np.inf
    high: Scalar = np.inf


@dataclasses.dataclass
class Contacts:
    """The contacts that any lane has, of some pairs of geoms. Where a lane lacks one, it is idle.

    The second geom of a pair always moves, and a contact's point is about that geom's origin.
    """

    pairs: list["Pair"]
    records: Records
    dim: int
    """The largest `condim` among the pairs."""


@dataclasses.dataclass
class Pair:
    """Two geoms that may touch, with the contact's parameters."""

    geoms: tuple[int, int]
    condim: int
    margin: float
    solref: Array
    solimp: Array
    friction: Array


class Data(State):
    """A state, and what the stages have made of it.

    Places are given from the `origin` of their body, which is one for a whole tree and moves with
    it. So the forces stay precise in float32, however far a robot walks. Where MuJoCo takes spatial
    quantities about a tree's centre of mass, we take them about that origin too.
    """

    origin: Array
    xpos: Array
    xmat: Array
    xipos: Array
    ximat: Array
    xanchor: Array
    xaxis: Array
    cdof: Array
    cinert: Array
    cvel: Array
    cacc_bias: Array
    """Each body's acceleration if `qacc` were 0, less gravity's."""
    M: Array
    M_factors: Factors
    ten_J: Array
    ten_length: Array
    ten_velocity: Array
    actuator_moment: Array
    actuator_length: Array
    actuator_velocity: Array
    actuator_force: Array
    actuator_drag: Array
    """The derivative of each actuator's force by its velocity, negated."""
    act_dot: Array
    qfrc_bias: Array
    qfrc_passive: Array
    qfrc_actuator: Array
    qfrc_smooth: Array
    rows: list[Row]
    grounded: Contacts | None
    """Those with a geom that no joint moves."""
    coupled: Contacts | None
    """Those between two moving bodies."""
    qfrc_constraint: Array
    qfrc_implied: Array
    """`M @ qacc - qfrc_smooth`. It is the same force, without a stiff contact's rounding errors."""
    qacc: Array

    def __init__(self, program: Program, state: State) -> None:
        super().__init__(**vars(state))
        self.program = program
        self.gave_up: Scalar = False
        """The lanes whose step is for C MuJoCo to take."""
