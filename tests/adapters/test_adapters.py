"""The adapters, with the real libraries."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from doubles import Match, counters
from gymnasium.wrappers import vector
from helpers import assert_same
from jax_doubles import Pendulum
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize
from tensordict.nn import TensorDictModule
from torchrl.envs import StepCounter, TransformedEnv, check_env_specs

import surefoot as sf


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_gymnasiums_wrappers_see_what_they_see_on_its_own_vector_env(mode):
    def run(env):
        env = vector.TransformReward(
            vector.RecordEpisodeStatistics(vector.ClipAction(env)), lambda r: 2 * r
        )
        env = vector.NormalizeObservation(env) if mode == "next_step" else env
        results = [env.reset(seed=0)[0]]
        for _ in range(12):
            obs, reward, terminated, truncated, info = env.step(np.full((3, 2), 5, np.float32))
            obs[:, 1] = 0  # the episode's number, which a late restart advances twice
            final = [x[2] for x in info.get("final_obs", ()) if x is not None]
            results += [
                obs,
                reward,
                terminated,
                truncated,
                np.array(final),
                info.get("episode", {}).get("r", 0),
            ]
        return results

    # Gymnasium does not copy a final observation, and these envs reuse their buffer.
    copying = [
        lambda f=f: gym.wrappers.TransformObservation(f(), np.copy, None) for f in counters(2, 3, 5)
    ]
    theirs = gym.vector.SyncVectorEnv(
        copying, autoreset_mode=gym.vector.AutoresetMode[mode.upper()]
    )
    ours = sf.adapters.to_gymnasium(sf.make(counters(2, 3, 5)), autoreset_mode=mode)
    assert ours.action_space == theirs.action_space
    for found, expected in zip(run(ours), run(theirs), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_sb3_gets_final_observations_truncations_and_statistics():
    env = sf.adapters.to_sb3(sf.make(counters(2, None, nested=True), max_episode_steps=2))
    env.reset()
    env.step(np.zeros((2, 2)))
    obs, _, done, infos = env.step(np.zeros((2, 2)))
    assert done.all() and obs["state"].flags.writeable and obs["state"][:, 2].tolist() == [0, 0]
    assert [info["TimeLimit.truncated"] for info in infos] == [False, True]
    assert infos[1]["terminal_observation"]["state"].tolist() == [1, 0, 2]
    assert (infos[0]["episode"]["r"], infos[0]["episode"]["l"]) == (2, 2)
    assert env.get_attr("slot", [1]) == [1] and not env.has_attr("absent")


@pytest.mark.slow
def test_sb3s_ppo_learns():
    env = VecNormalize(
        sf.adapters.to_sb3(sf.make("InvertedPendulum-v5", 32, max_episode_steps=200))
    )
    model = sb3.PPO(
        "MlpPolicy", env, n_steps=32, batch_size=256, learning_rate=2e-3, seed=0, device="cpu"
    )
    before = evaluate_policy(model, env, 32)[0]
    assert evaluate_policy(model.learn(24_000), env, 32)[0] > max(100, 2 * before)


@pytest.mark.slow
def test_sb3s_ppo_learns_on_the_jax_engine():
    env = sf.adapters.to_sb3(sf.make(Pendulum(), 32, max_episode_steps=16))
    model = sb3.PPO(
        "MlpPolicy", env, n_steps=16, batch_size=256, learning_rate=3e-3, seed=0, device="cpu"
    )
    cost = -evaluate_policy(model, env, 32)[0]
    assert -evaluate_policy(model.learn(4096), env, 32)[0] < cost / 2


@pytest.mark.parametrize(
    "source",
    [
        "CartPole-v1",
        "Hopper-v5",
        lambda: Match("multibinary", "image"),
        lambda: Match("box", "dict"),
        counters(2, 3, nested=True),
    ],
)
def test_torchrls_specs_hold(source):
    check_env_specs(sf.adapters.to_torchrl(sf.make(source, 2)), break_when_any_done="both")


def test_a_torchrl_rollout_equals_ours_and_its_own_limits_reset_slots():
    theirs = sf.adapters.to_torchrl(sf.make(counters(2, 3, 5))).rollout(
        11, break_when_any_done=False
    )
    ours = sf.make(counters(2, 3, 5)).rollout(11)
    assert_same(theirs["observation"].transpose(0, 1), ours.obs)
    assert_same(theirs["next", "observation"].transpose(0, 1), ours.final_obs)
    limited = TransformedEnv(sf.adapters.to_torchrl(sf.make(counters(2, 9))), StepCounter(3))
    steps = limited.rollout(7, break_when_any_done=False)["observation"][1, :, 2]
    assert steps.tolist() == [0, 1, 2, 0, 1, 2, 0]


@pytest.mark.slow
def test_a_torchrl_rollout_backpropagates_at_batch_size_1():
    env = sf.make(Pendulum(), requires_grad=True, seed=0)
    policy = torch.nn.Linear(2, 1)
    torch.nn.init.zeros_(policy.bias)
    (expected,) = torch.autograd.grad(env.rollout(3, policy).final_obs.sum(), policy.weight)
    adapted = sf.adapters.to_torchrl(env)
    adapted.set_seed(0)
    rollout = adapted.rollout(3, TensorDictModule(policy, ["observation"], ["action"]))
    rollout["next", "observation"].sum().backward()
    assert expected.any()
    torch.testing.assert_close(policy.weight.grad, expected)


def test_sb3s_hindsight_replay_trains_on_a_maze():
    env = sf.adapters.to_sb3(sf.make("PointMaze_UMaze-v3", 2, max_episode_steps=5))
    options = {"replay_buffer_class": sb3.HerReplayBuffer, "buffer_size": 100, "batch_size": 8}
    model = sb3.SAC("MultiInputPolicy", env, learning_starts=12, **options).learn(20)
    assert model.replay_buffer.sample(64).rewards.max() == 1
