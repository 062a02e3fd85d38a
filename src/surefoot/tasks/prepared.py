"""A task with its model compiled and its methods tried once, so that mistakes show in `make`."""

import copy
import json
import os
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np
from gymnasium.spaces import Box
from mujoco.batch import MODEL_FIELDS

from surefoot.core import objects
from surefoot.core.errors import ConfigError, brief, warn
from surefoot.core.fingerprints import fingerprint
from surefoot.core.settings import whole_number
from surefoot.tasks import mirror
from surefoot.tasks.derived import Derivation
from surefoot.tasks.driver import START_FIELDS, Driver
from surefoot.tasks.dry_run import dry_run
from surefoot.tasks.gymnasium_v5 import V5Task
from surefoot.tasks.model import servos_pulling_away
from surefoot.tasks.task import Task, model_field

FORCES = {"cfrc_ext", "cfrc_int", "cacc"}
"""Fields that `mj_step` leaves alone. They take one more pass after it."""
_FIXED = ("model", "substeps", "max_episode_steps", "action_space", "randomization")


class PreparedTask:
    """A private copy of a task, its `MjModel` and spaces, and the `MjData` fields that it reads."""

    def __init__(self, task: Task) -> None:
        (self.task,) = objects.copies([task])
        self.name = type(task).__name__
        self.model = _compile_model(self.name, getattr(task, "model", None))
        self.derivation = Derivation(self.model)
        self.substeps = whole_number(f"{self.name}.substeps", task.substeps, 1)
        self.dt = float(self.model.opt.timestep * self.substeps)
        self.action_space = task.action_space or _control_space(self.model)
        if not isinstance(self.action_space, Box):
            raise ConfigError(f"{self.name}.action_space must be a Box, not {self.action_space}.")
        data = mujoco.MjData(self.model)
        defaults = {field: getattr(data, field).copy() for field in START_FIELDS.values()}
        self.driver = Driver(self.task, self.name, self.substeps, defaults)
        mujoco.mj_forward(self.model, data)
        before = _fingerprints(self.model, self.task.model)
        found = dry_run(self.driver, data, self.dt, self.action_space)
        self.observation_space, self.fields = found.observation_space, found.fields
        self.memory = found.memory
        self.recalled = found.recalled
        """The entries of `sim.previous` that the task reads."""
        self.mirror = self._mirror()
        given = {field: found.returned.get(f"start/{name}") for name, field in START_FIELDS.items()}
        self.starts = [{k: x[row] for k, x in given.items() if x is not None} for row in range(2)]
        """Samples of where episodes start."""
        self.forces_at_start = not isinstance(task, V5Task)
        """Whether a reset computes `FORCES`. In Gymnasium's envs they are 0 until a step."""
        if _fingerprints(self.model, self.task.model) != before:
            warn(
                f"{self.name}'s methods write to its model, which the simulations never see. To "
                "vary a field, use randomize. To move a body, make it a mocap body."
            )
        if "start/act" not in found.returned and (
            pulling := servos_pulling_away(self.model, found.returned["start/qpos"])
        ):
            warn(
                f"{self.name}'s episodes start with act at 0, so the servo {pulling[0]} pulls its "
                "joint away from where it starts. Give Start the act that holds the pose."
            )

    def deployment(self) -> dict[str, Any] | None:
        """The task's `deployment` in plain JSON values, if it has one."""
        if not isinstance(given := self.task.deployment, Mapping):
            return None
        try:
            return json.loads(json.dumps(dict(given), default=lambda array: array.tolist()))
        except (TypeError, AttributeError, ValueError) as error:
            warn(f"{self.name}.deployment is not exported, as it is no JSON ({brief(error)}).")
            return None

    def _mirror(self) -> mirror.Reflections | str:
        if isinstance(given := self.task.mirror, mirror.Mirror):
            return mirror.tabulate(self.name, given, self.observation_space, self.action_space)
        return given if isinstance(given, str) else "it declares no mirror (see surefoot.Mirror)"

    def fixed(self) -> dict[str, object]:
        """A snapshot of the attributes that cannot be set, to compare with a later one."""
        values = {name: getattr(self.task, name) for name in _FIXED if name != "randomization"}
        return values | {"model": _fingerprints(self.task.model)}

    def check_settable(self, name: str) -> None:
        if name in _FIXED:
            raise ConfigError(f"A task's {name} is fixed once its env is made. Make a new env.")


def _fingerprints(*models: object) -> list[bytes | int]:
    """A fingerprint of each `MjModel`, without its meshes and textures."""
    return [
        fingerprint([np.asarray(model_field(x, name)) for name in (*MODEL_FIELDS, "hfield_data")])
        for x in models
        if isinstance(x, mujoco.MjModel)
    ]


def _compile_model(name: str, source: object) -> mujoco.MjModel:
    if isinstance(source, mujoco.MjModel):
        return copy.copy(source)
    if not isinstance(source, (mujoco.MjSpec, str, os.PathLike)):
        raise ConfigError(f"Set {name}.model to the path of an MJCF file, an MjSpec or an MjModel.")
    try:
        if isinstance(source, mujoco.MjSpec):
            return source.copy().compile()
        return mujoco.MjModel.from_xml_path(os.path.expanduser(source))
    except ValueError as error:
        where = "its MjSpec" if isinstance(source, mujoco.MjSpec) else str(source)[:200]
        raise ConfigError(f"MuJoCo cannot load {name}'s model ({where}): {brief(error)}") from error


def _control_space(model: mujoco.MjModel) -> Box:
    limited = model.actuator_ctrllimited.astype(bool)[:, None]
    low, high = np.where(limited, model.actuator_ctrlrange, [-np.inf, np.inf]).astype(np.float32).T
    return Box(low, high)
