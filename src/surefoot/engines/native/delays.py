"""Fills the delay lines of actuators and sensors, which MuJoCo starts at zero."""

import copy

import mujoco
import numpy as np
from mujoco.batch import Batch

from surefoot.tasks import servos


class DelayLines:
    def __init__(self, batch: Batch) -> None:
        self._batch, self._history = batch, batch.bind("history")
        self._model, self._data = copy.copy(batch.model), mujoco.MjData(batch.model)

    def fill(self, slot: int, with_ctrl: bool) -> None:
        """As if the slot had long stood in its start state.

        Its past control is its `ctrl`, or else the one that holds its pose. The first action
        cannot be it, for that would then act at once.
        """
        model, data = (
            self._batch.get_model(slot, self._model),
            self._batch.get_data(slot, self._data),
        )
        model.sensor_delay[:] = model.sensor_interval[:] = 0  # so that they read the present
        mujoco.mj_fwdPosition(model, data)
        ctrl = data.ctrl if with_ctrl else servos.holding_control(model, data)
        for index in np.flatnonzero(model.actuator_historyadr >= 0):
            own = ctrl[model.actuator_ctrladr[index] :][: model.actuator_ctrlnum[index]]
            samples = np.tile(own, (model.actuator_history[index, 0], 1))
            mujoco.mj_initCtrlHistory(model, data, index, None, samples)
        mujoco.mj_forward(model, data)
        for index in np.flatnonzero(model.sensor_historyadr >= 0):
            samples = np.tile(data.sensor(index).data, (model.sensor_history[index, 0], 1))
            phase = data.history[model.sensor_historyadr[index]]
            mujoco.mj_initSensorHistory(model, data, index, None, samples, phase)
        self._history[slot] = data.history
