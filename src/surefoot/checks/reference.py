"""C MuJoCo's answer to one step, and how far a correct engine may stray from it.

Correct engines differ in four ways, and each is taken out in its own way, so that what is left
can be held to a tight bound:

- A solver that is cut short stops elsewhere. Both start from the converged answer, which neither
  then leaves unless it is solving another problem.
- Collision routines put the points of a contact elsewhere. MuJoCo borrows the engine's points
  for the geoms that both find touching, and keeps its own contact parameters. It keeps the
  contacts that the engine misses too, unless the model has asked for a cap on their number.
- Equalities may or may not anticipate the curving of their paths. MuJoCo tries both.
- float32 rounds. MuJoCo repeats the step from states that differ by as much.
"""

import contextlib
import copy
from collections.abc import Collection, Iterator
from typing import NamedTuple

import mujoco
import numpy as np

from surefoot.checks.engine import Contacts, EngineCheck, Fields
from surefoot.checks.situations import Trial

_ROUNDING = 4 * float(np.finfo(np.float32).eps)
_REPEATS = 3
_CONVERGED = {"iterations": 100, "ls_iterations": 50, "solver": mujoco.mjtSolver.mjSOL_NEWTON}


class Result(NamedTuple):
    fields: Fields
    spread: Fields
    """How far rounding, a converged solver or plain equalities move each element."""


def warm_start(trial: Trial) -> None:
    """Have the next step's solver start from its converged answer."""
    with _converging(trial.model):
        mujoco.mj_forward(trial.model, trial.data)
    trial.data.qacc_warmstart = trial.data.qacc


def step(
    trial: Trial, theirs: Contacts, names: Collection[str], check: EngineCheck
) -> Result | None:
    """Take one step. Gives None if it cannot be compared with the engine's."""
    model, data, state = trial.model, trial.data, trial.save()
    capped = check.engine.caps_contacts

    def attempt(borrowed: Contacts | None, rounding: float = 0.0, plain: bool = False) -> Fields:
        def perturbed(x: np.ndarray) -> np.ndarray:
            return x + rounding * (1 + np.abs(x)) * trial.random.standard_normal(x.shape)

        trial.restore(state)
        data.qpos, data.qvel, data.act = map(perturbed, (data.qpos, data.qvel, data.act))
        if borrowed is None and not plain:
            mujoco.mj_step(model, data)
        else:
            mujoco.mj_step1(model, data)
            if borrowed is not None:
                _borrow(borrowed._replace(dist=perturbed(borrowed.dist)), model, data, capped)
            if plain:
                _make_equalities_plain(data)
            mujoco.mj_step2(model, data)
        if check.forces:
            mujoco.mj_rnePostConstraint(model, data)
        return {name: np.array(getattr(data, name), float).ravel() for name in names}

    attempt(None)
    borrowed = None if _has_same_points(data, theirs, capped) else theirs
    if borrowed is not None and model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4:
        return None  # its inner stages find contacts of their own
    others = [attempt(borrowed, _ROUNDING) for _ in range(_REPEATS)]
    with _converging(model):
        others.append(attempt(borrowed))
        if data.ne:
            others.append(attempt(borrowed, plain=True))
    fields = attempt(borrowed)
    spread = {name: np.abs([x[name] - fields[name] for x in others]).max(0) for name in names}
    return Result(fields, spread) if trial.stable() else None


def _has_same_points(data: mujoco.MjData, theirs: Contacts, capped: bool) -> bool:
    """Whether the geoms that both engines find touching do so at the same points."""
    active = data.contact.exclude == 0
    ours = Contacts(*(getattr(data.contact, name)[active] for name in Contacts._fields))
    if capped and not set(_pairs(ours)) <= set(_pairs(theirs)):
        return False
    a, b = (
        np.column_stack(x)[[pair in _pairs(other) for pair in _pairs(x)]]
        for x, other in ((ours, theirs), (theirs, ours))
    )
    close = np.abs(a[:, None] - b).max(2) < 1e-5
    return len(a) == len(b) and bool(close.any(0).all() and close.any(1).all())


def _borrow(theirs: Contacts, model: mujoco.MjModel, data: mujoco.MjData, capped: bool) -> None:
    """After `mj_step1`, take the engine's points for the geoms that both find touching."""
    own = [copy.copy(contact) for contact in data.contact]
    templates = {frozenset(c.geom.tolist()): c for c in own if not c.exclude}
    pairs = _pairs(theirs)
    data.ncon = 0
    for contact in own:
        if contact.exclude or not (capped or frozenset(contact.geom.tolist()) in pairs):
            mujoco.mj_addContact(model, data, contact)
    for pair, *point in zip(pairs, *theirs, strict=True):
        if (contact := templates.get(pair)) is not None:
            contact.geom, contact.dist, contact.pos, contact.frame = point
            contact.geom1, contact.geom2 = contact.geom
            mujoco.mj_addContact(model, data, contact)
    mujoco.mj_makeConstraint(model, data)
    mujoco.mj_island(model, data)
    mujoco.mj_projectConstraint(model, data)
    mujoco.mj_transmission(model, data)
    mujoco.mj_sensorPos(model, data)
    mujoco.mj_fwdVelocity(model, data)


def _make_equalities_plain(data: mujoco.MjData) -> None:
    """After `mj_step1`, leave each equality only its spring and its damper."""
    rows = slice(data.ne)
    stiffness, damping, impedance, _ = data.efc_KBIP[rows].T
    data.efc_aref[rows] = -damping * data.efc_vel[rows] - stiffness * impedance * data.efc_pos[rows]


def _pairs(contacts: Contacts) -> list[frozenset[int]]:
    return [frozenset(pair) for pair in contacts.geom.tolist()]


@contextlib.contextmanager
def _converging(model: mujoco.MjModel) -> Iterator[None]:
    own = {name: getattr(model.opt, name) for name in _CONVERGED}
    try:
        for name, value in _CONVERGED.items():
            setattr(model.opt, name, value)
        yield
    finally:
        for name, value in own.items():
            setattr(model.opt, name, value)
