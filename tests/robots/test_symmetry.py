"""A Joystick's mirror is that of its physics, and an uneven robot has none."""

import numpy as np
import pytest
import torch
from legged import Dog, quadruped, walker

import surefoot as sf


def image(task, obs):
    return {key: torch.tensor(task.mirror.observation[key](x.numpy())) for key, x in obs.items()}


@pytest.mark.parametrize("build", [Dog, walker])
def test_mirrored_commands_and_actions_give_the_mirrored_episode(build):
    def episode(side):
        task = build(noise=0, command=(0.4, 0.2 * side, 0.3 * side))
        reset = task.reset

        def standing(sim):
            start = reset(sim)
            start.qpos = np.tile(sim.model.key("standing").qpos, (sim.size, 1))
            start.qpos[:, 2] -= 1e-3  # so that rounding does not decide which feet touch
            start.memory["phase"] = np.full(sim.size, len(task.gait.clock) // 2 * (side < 0))
            return start

        task.reset = standing
        actions = 0.1 * np.random.default_rng(0).normal(size=(15, 1, len(task.servos.joints)))
        actions = iter(actions if side > 0 else task.mirror.action(actions))
        return task, sf.make(task, seed=0).rollout(15, lambda obs: next(actions))

    (task, left), (_, right) = episode(1), episode(-1)
    assert (left.obs["state"] - right.obs["state"]).abs().max() > 1
    torch.testing.assert_close(
        image(task, left.obs), right.obs, atol=0.02, rtol=0, check_dtype=False
    )
    torch.testing.assert_close(left.reward, right.reward, atol=0.01, rtol=0)


def uneven(change):
    spec = quadruped()
    change(spec)
    return spec


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            lambda spec: spec.body("trunk").add_geom(size=[0.05, 0, 0], pos=[0, 0.15, 0], mass=2),
            "the trunk",
        ),
        (lambda spec: setattr(spec.geom("FL"), "mass", 0.8), "forces that differ at"),
        (lambda spec: setattr(spec.body("HL_thigh"), "pos", [-0.18, 0.14, 0]), "'H[LR]' moves"),
        (lambda spec: setattr(spec.joint("FR_roll"), "range", [-0.2, 0.8]), "differ in range"),
        (lambda spec: setattr(spec.actuators[1], "ctrlrange", [-1, 1]), "'FL_hip' and 'FR_hip'"),
        (lambda spec: spec.delete(spec.actuators[0]), "'F[LR]' moves"),
    ],
)
def test_an_uneven_robot_is_refused_symmetry_and_told_why(change, reason):
    task = Dog(model=uneven(change))
    assert "Mirror:   none: it is not symmetric" in str(task)
    with pytest.raises(sf.ConfigError, match=f"symmetry has no effect.*{reason}"):
        sf.PPO(sf.make(task, 2), sf.PPOConfig(symmetry=True, n_steps=4, n_epochs=1)).learn(8)
