"""`env.mujoco`, on every engine that has MuJoCo underneath."""

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch
from helpers import assert_same, zeros
from jax_doubles import Pendulum
from simulators import Walk
from sled import Sled

import surefoot as sf
from surefoot.transforms import FrameStack, TimeLimit


def close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(found, np.asarray(expected), atol=tolerance, rtol=tolerance)


def kick(env, slot, change):
    env._root._on_mujoco(slot, lambda simulation: simulation.kick(np.array(change)))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", pytest.param("jax", marks=pytest.mark.slow)])
def test_the_copies_of_a_randomized_slot_step_on_as_it_does(engine):
    masses = {"body_mass": sf.Scale(1, 3)}
    env = sf.make(Sled(spread=0.3), 2, engine=engine, randomize=masses, seed=0)
    action = torch.tensor([[0.1, 0.2], [0.8, -0.5]])
    env.rollout(4, lambda obs: action)
    model, data = env.mujoco(1)
    close(model.body_mass, env.drawn()["body_mass"][1])
    close(model.body_subtreemass[0], model.body_mass.sum())
    assert model.body_mass[1] != env.mujoco()[0].body_mass[1]
    close(np.concatenate([data.qpos, data.qvel]), env.observe()["state"][1, :6])
    close([data.time, *data.ctrl, data.xfrc_applied[1, 0]], [4 * env.dt, 0.8, -0.5, 1])
    close(data.body("sled").xpos[0], data.qpos[0])

    kick(env, 1, [0.5, 0, 0])
    data.qvel[0] += 0.5
    mujoco.mj_step(model, data, 3)
    expected = np.concatenate([data.qpos, data.qvel])
    model.body_mass[:], data.qpos[:] = 100, 7  # they are copies
    close(env.step(action).obs["state"][1, :6], expected, 1e-3)

    if engine == "jax":  # the first release saved nothing that a step does not read
        saved = env.state_dict()
        expected = env.step(action).obs
        for name in ("ctrl", "xfrc_applied"):
            del saved["simulator"]["state"][f"inner/data/{name}"]
        env.load_state_dict(saved)
        assert_same(env.step(action).obs, expected)


@pytest.mark.parametrize("engine", ["native", "serial", "parallel"])
def test_a_gymnasium_task_gives_its_own_state_through_transforms(engine):
    options = {} if engine == "serial" else {"workers": 2}
    root = sf.make("InvertedPendulum-v5", 3, engine=engine, seed=0, **options)
    with FrameStack(TimeLimit(root, 50), 2) as env:
        env.mujoco()  # which resets
        kick(env, 2, [1, 0])
        obs = env.step(zeros(env)).obs[:, -1]
        assert obs[2, 2] > 0.8 > 0.1 > obs[:2, 2].abs().max()
        for slot in range(3):
            model, data = env.mujoco(slot)
            close(np.concatenate([data.qpos, data.qvel]), obs[slot])
            assert data.model is model and data.time == pytest.approx(0.04)
        model.opt.gravity[2], data.qpos[:] = 0, 1
        model, data = env.mujoco(2)
        assert model.opt.gravity[2] == -9.81 and data.qpos[0] < 0.1
        for slot in (3, -1, 0.5):
            with pytest.raises(sf.ConfigError, match="Choose 0 to 2"):
                env.mujoco(slot)
    with pytest.raises(sf.SimulatorError, match="closed"):
        env.mujoco()


def test_each_slot_gives_the_model_that_its_factory_built():
    def heavy():
        env = gym.make("InvertedPendulum-v5")
        env.unwrapped.model.body_mass[1] = 99
        return env

    env = sf.make([lambda: gym.make("InvertedPendulum-v5"), heavy])
    assert env.mujoco(1)[0].body_mass[1] == 99 != env.mujoco(0)[0].body_mass[1]


@pytest.mark.slow
def test_a_brax_backend_gives_the_values_that_it_steps_with():
    gears = {"actuator_gear": sf.Scale(2, 2)}
    env = sf.make("brax/inverted_pendulum", 2, env_kwargs={"backend": "spring"}, randomize=gears)
    env.reset(seed=0)
    kick(env, 1, [1, 0])
    obs = env.step(zeros(env)).obs
    assert obs[1, 2] > 0.8 > 0.1 > obs[0, 2].abs()
    model, data = env.mujoco(1)
    close([*data.qpos, *data.qvel, data.time], [*obs[1], env.dt])
    close(model.actuator_gear, env.drawn()["actuator_gear"][1])


def test_other_envs_say_that_they_have_none():
    own = type("Own", (sf.Env,), dict.fromkeys(sf.Env.__abstractmethods__ - {"mujoco"}))()
    own.name = "Own"
    for env in (sf.make("CartPole-v1"), sf.make(Walk), sf.make(Pendulum()), own):
        with pytest.raises(sf.ConfigError, match=f"{env.name} has no MuJoCo model"):
            env.mujoco()
