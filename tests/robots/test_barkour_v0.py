import dataclasses

import numpy as np
import pytest
import torch
from helpers import assert_same
from small_agents import small

import surefoot as sf
from surefoot.robots import barkour_v0


def stand(obs):
    return torch.zeros(len(obs["state"]), 12)


def make(num_envs=4, engine="native", randomize=None, **options):
    return sf.make(
        "surefoot/Barkour", num_envs, engine=engine, seed=0, randomize=randomize, env_kwargs=options
    )


@pytest.mark.slow
def test_it_stands_and_its_velocity_error_is_then_the_commands_speed():
    env = make(8, randomize=True)
    rollout = env.rollout(100, stand)
    assert not rollout.done.any()
    command = rollout.obs["state"][-1, :, :3]
    torch.testing.assert_close(
        rollout.info["velocity_error"][-1], command[:, :2].norm(dim=1), atol=0.02, rtol=0
    )
    drawn = env.drawn()
    assert_same(drawn["actuator_gainprm"][..., 0], -drawn["actuator_biasprm"][..., 1])
    assert len(drawn["actuator_gainprm"][:, 0, 0].unique()) == 8
    assert (drawn["geom_friction"][..., 0] - 1).abs().max() <= 0.4
    sf.testing.check_env(
        sf.make("surefoot/Barkour", 2, engine="native", randomize=True, max_episode_steps=8), 20
    )


@pytest.mark.slow
def test_the_state_is_a_noisy_history_of_sensors_and_holds_no_base_velocity():
    class Gliding(barkour_v0.Barkour):
        def reset(self, sim):
            return dataclasses.replace(super().reset(sim), qvel=sim.qvel + np.eye(18)[0])

    quiet, noisy, moving = make(noise=0), make(), sf.make(Gliding(noise=0), 4, seed=0)
    still, gliding = quiet.reset(), moving.reset()
    assert_same(still["state"], gliding["state"])
    assert not torch.equal(still["privileged"], gliding["privileged"])
    assert_same(noisy.reset()["privileged"], still["privileged"])
    assert not torch.equal(noisy.observe()["state"], still["state"])
    history = noisy.rollout(4).obs["state"][..., 3:].unflatten(-1, (3, 42))
    assert_same(history[3, :, 0], history[1, :, 2])


def test_each_reading_belongs_to_the_motor_of_its_index():
    env = make(12, noise=0, push=0)
    angles = env.rollout(15, lambda obs: torch.eye(12)).final_obs["state"][-1, :, -36:-24]
    rest = make(12, noise=0, push=0).rollout(15, stand).final_obs["state"][-1, :, -36:-24]
    assert (angles - rest).argmax(1).tolist() == list(range(12))


def test_the_curriculum_changes_during_a_run_and_goal_mode_steers_home():
    env = make(32, curriculum_level=0)
    assert not env.reset()["state"][:, :3].any()
    env.set_attr("curriculum_level", 1.0)
    assert env.reset()["state"][:, 0].max() > 1
    step = make(32, mode="goal").rollout(1, stand)
    distance, (ahead, left, turn) = step.info["goal_distance"], step.obs["state"][0, :, :3].T
    assert 1 <= distance.min() < 2 < 3 < distance.max() <= 4
    assert (left.sign() == turn.sign()).all() and ((turn.abs() < 0.4) <= (ahead > 0)).all()


def test_a_fall_ends_the_episode():
    class OneOnItsBack(barkour_v0.Barkour):
        def reset(self, sim):
            start = super().reset(sim)
            start.qpos[1:2, 2:7] = 0.5, 0, 1, 0, 0
            return start

    env = sf.make(OneOnItsBack(), 4, seed=0)
    env.reset()
    step = env.step(torch.zeros(4, 12))
    assert step.terminated.tolist() == step.info["fell"].tolist() == [False, True, False, False]


class Steady(barkour_v0.Barkour):
    """The same start and command whatever the random numbers, which differ between engines."""

    def __init__(self):
        super().__init__(curriculum_level=0, noise=0)
        # The model's one solver iteration stops the two engines at different points.
        self.model.opt.iterations = self.model.opt.ls_iterations = 20

    def reset(self, sim):
        return sf.Start(
            sim.xp.tile(sim.xp.asarray(self._standing), (sim.size, 1)),
            memory=super().reset(sim).memory,
        )

    def randomization(self, sim):
        return {
            name: 1.1 * sim.parameter(name)
            for name in ("geom_friction", "actuator_gainprm", "actuator_biasprm")
        }


@pytest.mark.slow
def test_the_engines_agree_and_both_train_under_randomization():
    native, mjx = (
        sf.make(Steady(), 2, engine=engine, randomize=True, seed=0) for engine in ("native", "jax")
    )
    expected, found = native.rollout(5), mjx.rollout(5)
    torch.testing.assert_close(found.final_obs, expected.final_obs, atol=0.05, rtol=0.02)
    torch.testing.assert_close(found.reward, expected.reward, atol=5e-4, rtol=0)
    for env in (native, mjx):
        for name in ("PPO", "SAC"):
            rows = []
            small(name, env, actor_keys=["state"], critic_keys=["privileged"]).learn(
                48, rows.append
            )
            assert rows[-1]["skipped_updates"] == rows[-1]["diverged"] == 0


def test_the_model_comes_from_a_path_or_its_absence_is_explained(monkeypatch):
    assert make(model_path=str(barkour_v0._packaged_model())).action_space.shape == (12,)
    with pytest.raises(sf.ConfigError, match=r"missing\.xml is not Barkour"):
        make(model_path="missing.xml")
    monkeypatch.setattr(barkour_v0.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(sf.DependencyError, match="mujoco-mjx"):
        make()
