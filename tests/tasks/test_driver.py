"""`sim.previous`, and controls at every substep."""

import numpy as np
import pytest
import torch
from helpers import assert_same
from twins import Twins

import surefoot as sf


class Climber(Twins):
    """Its level rises by how far its last episode pushed, and a spring acts at every substep."""

    max_episode_steps, substeps, mirror = 3, 4, None

    def reset(self, sim):
        level = sim.previous["level"] + sim.previous["pushed"][:, 0]
        return sf.Start(sim.qpos + 1, memory={"level": level, "pushed": 0 * sim.qpos})

    def substep_control(self, sim, memory, ctrl):
        return -sim.qpos + 0 * sim.random.uniform(0, 1, (2,))

    def reward(self, sim, memory, action):
        return sf.Outcome(sim.time, memory=memory | {"pushed": memory["pushed"] + action})

    def observe(self, sim, memory):
        return {"level": memory["level"], "place": sim.qpos[:, 0]}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", pytest.param("jax", marks=pytest.mark.slow)])
def test_each_slot_recalls_its_last_episode_and_each_substep_has_its_control(engine):
    env, action = sf.make(Climber(), 2, engine=engine, seed=0), torch.tensor([[1.0, 0], [0.5, 0]])
    obs = env.rollout(7, lambda obs: action).obs
    assert obs["level"].T.tolist() == [[0, 0, 0, 3, 3, 3, 6], [0, 0, 0, 1.5, 1.5, 1.5, 3]]
    place, speed = 1.0, 0.0
    for _ in range(8):
        speed -= 0.05 * place
        place += 0.05 * speed
    np.testing.assert_allclose(obs["place"][2], place, rtol=1e-5)

    state = env.state_dict()
    assert env.reset(mask=np.array([True, False]))["level"].tolist() == [7, 3]
    assert env.reset(seed=1)["level"].tolist() == [0, 0]
    env.load_state_dict(state)
    assert_same(env.rollout(3, lambda obs: action).obs["level"][-1], torch.tensor([9, 4.5]))


def test_mistakes_with_them_show_in_make():
    class Misspelt(Climber):
        def reset(self, sim):
            return sf.Start(sim.qpos, memory={"level": sim.previous["levle"], "pushed": sim.qpos})

    class Narrow(Climber):
        def substep_control(self, sim, memory, ctrl):
            return ctrl[:, 0]

    with pytest.raises(sf.ConfigError, match="levle"):
        sf.make(Misspelt())
    with pytest.raises(sf.ConfigError, match="substep_control gave ctrl of shape"):
        sf.make(Narrow())
