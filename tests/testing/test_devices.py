"""The same checks on the simulated accelerator and, marked `gpu`, on each real one."""

import itertools
import pickle

import gymnasium as gym
import pytest
import torch
from doubles import Match, counters
from helpers import assert_same, weights
from jax_doubles import Pendulum
from legged import PAWS, quadruped
from simulators import Climb
from small_agents import ON_ANY_ENGINE, small

import surefoot as sf
from surefoot.testing import accelerator

SIMULATED = sf.testing.simulated_accelerator()


def test_the_simulated_device_refuses_what_real_ones_do():
    x = torch.ones(3).to(SIMULATED)
    assert (x * torch.tensor(2.0) + torch.arange(3, device=SIMULATED)).tolist() == [2, 3, 4]
    for fault, message in [
        (lambda: x + torch.ones(3), "same device"),
        (lambda: torch.ones(3).add_(x), "same device"),
        (lambda: torch.nn.Linear(3, 1)(x), "same device"),
        (lambda: x.double(), "float64"),
        (lambda: torch.ones(3, dtype=torch.float64).to(SIMULATED), "float64"),
        (lambda: x.share_memory_(), "shared memory"),
        (lambda: pickle.dumps(x), "shared memory"),
        (lambda: x.numpy(), r"\.cpu\(\)"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            fault()


def test_the_simulated_device_has_memory_of_its_own():
    source = torch.ones(3)
    x = source.to(SIMULATED)
    source.zero_()
    x.cpu().zero_()
    assert x.tolist() == [1, 1, 1]


def test_the_simulated_device_shows_a_result_read_early_and_a_source_reused():
    counts = torch.tensor([1, 2]).to(SIMULATED).to("cpu", non_blocking=True)
    assert counts.tolist() == [1065353217] * 2
    torch.simulated.synchronize()
    assert counts.tolist() == [1, 2]
    source = torch.ones(2)
    copy = source.to(SIMULATED, non_blocking=True)
    early = copy + 0
    source.fill_(7)
    assert copy.tolist() == [7, 7] and early.isnan().all()


def test_the_simulated_device_shows_noise_that_was_left_behind():
    class Noisy(torch.nn.Linear):
        noise = torch.zeros(2)

        def forward(self, x):
            return super().forward(x) + self.noise

    with pytest.raises(RuntimeError, match="same device"):
        Noisy(2, 2).to(SIMULATED)(torch.ones(1, 2, device=SIMULATED))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["serial", "parallel"])
def test_step_counts_and_truncations_are_exact(engine, device):
    def limited():
        return gym.wrappers.TimeLimit(gym.make("MountainCar-v0"), 10)

    with sf.make(limited, 4, engine=engine, device=device, seed=0) as env:
        rollouts = [env.rollout(13) for _ in range(10)]
    expected = (torch.arange(130) % 10 + 1)[:, None].expand(130, 4)
    assert_same(torch.cat([rollout.info["step_count"] for rollout in rollouts]), expected)
    assert_same(torch.cat([rollout.truncated for rollout in rollouts]), expected == 10)


def test_a_longer_time_limit_leaves_the_envs_own(device):
    env = sf.transforms.TimeLimit(sf.make("MountainCar-v0", 4, device=device), 210)
    assert env.rollout(211).truncated.cpu().nonzero()[:, 0].tolist() == [199] * 4


@pytest.mark.parametrize("engine", ["serial", "parallel", "native", "jax"])
def test_the_output_device_changes_no_trajectory(engine, device):
    source = {"native": "Hopper-v5", "jax": Pendulum()}.get(engine, counters(2, 3, 5, nested=True))
    rollouts = []
    for place in ("cpu", device):
        with sf.make(source, 3, engine=engine, device=place, seed=0, max_episode_steps=6) as env:
            rollouts.append(env.rollout(15))
    assert {leaf.device for leaf in sf.tree.leaves(rollouts[1])} == {device}
    assert_same(*rollouts)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_moved_gsde_policy_predicts_at_once_at_any_batch_size(name, device):
    env = sf.make(lambda: Match("box", "dict"), 5, seed=0)
    agent, obs = small(name, env, use_sde=True), env.reset()
    agent.policy.to(device)
    for size in (1, 5):
        rows = sf.tree.map(lambda x, size=size: x[:size].to(device), obs)
        action = agent.predict(rows, deterministic=False)
        assert (action.shape, action.device) == ((size, 2), device)
    assert agent.predict(obs).is_cpu
    with pytest.raises(sf.DeviceError, match="load it with device="):
        agent.learn(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "engine"),
    [
        *zip(ON_ANY_ENGINE, itertools.cycle(["serial", "parallel", "native", "jax"])),
        ("SHAC", "jax"),
    ],
)
def test_every_agent_trains_saves_and_resumes_on_a_device(name, engine, device):
    """An agent sees only tensors, so each one takes its turn on another engine."""
    source = {"native": "Hopper-v5", "jax": Pendulum()}.get(engine, lambda: Match("box", "dict"))
    gradients = name == "SHAC"
    place = "cpu" if engine == "parallel" else device  # an env and its agent may differ in device
    with sf.make(source, 4, engine=engine, device=place, seed=0, requires_grad=gradients) as env:
        agent = small(
            name, env, device=device, **({"use_sde": True} if name in ("PPO", "SAC") else {})
        )
        head = "actor.network.weights.1" if name == "XQC" else "actor.head.weight"
        before = weights(agent)["policy"][head]
        agent.learn(32).save("agent")
        after = weights(agent.learn(16))
        assert {x.device for x in sf.tree.leaves(after)} == {device}
        assert not torch.equal(after["policy"][head].cpu(), before.cpu())
        assert_same(weights(sf.load("agent", env, device=device).learn(16)), after)
        assert (
            sf.load("agent", env, device="cpu").learn(1).predict(env.observe()).device == env.device
        )


def test_shac_refuses_an_env_without_gradients():
    with pytest.raises(sf.ConfigError, match="requires_grad"):
        small("SHAC", sf.make(lambda: Match("box", "dict"), 4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("actions", "observations"), [("multidiscrete", "image"), ("multibinary", "discrete")]
)
def test_discrete_actions_and_images_work_on_a_device(actions, observations, device):
    env = sf.make(lambda: Match(actions, observations), 4, device=device, seed=0)
    agent = small("PPO", env, lr_schedule="adaptive", target_kl=0.1)
    sf.train(agent, 64, "run", progress=False)
    assert sf.evaluate(agent, env, 4).returns == sf.evaluate(sf.load("run"), env, 4).returns


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "source", "settings"),
    [
        ("DQN", lambda: Match("discrete", "image"), {}),
        ("DQN", Climb, {}),
        ("Distill", lambda: Match("box", "dict"), {}),
        ("PPO", lambda: Match("box", "dict"), {"recurrent": "lstm"}),
        ("PPO", lambda: Match("box", "dict"), {"recompute_advantages": True, "bound_coef": 0.1}),
        ("PPO", "flat", {"symmetry": True, "normalizer_steps": 16, "stagger_steps": 3}),
        ("PPO", "rough", {"symmetry": True, "recurrent": "gru"}),
        ("Distill", "rough", {"symmetry": True, "actor_keys": ["state"]}),
        ("SAC", "flat", {"symmetry": True, "actor_keys": ["state"]}),
        ("XQC", "flat", {"symmetry": True, "actor_keys": ["state"]}),
    ],
)
def test_memories_students_and_robots_train_and_resume_on_a_device(name, source, settings, device):
    if isinstance(source, str):
        source = sf.robots.Joystick(quadruped(), PAWS, terrain=source)
    elif source is Climb:
        source = Climb(4, device)
    with sf.make(source, 4, device=device, seed=0) as env:
        agent = small(name, env, **settings).learn(32)
        agent.save("agent")
        after = weights(agent.learn(16))
        assert {x.device for x in sf.tree.leaves(after)} == {device}
        assert_same(weights(sf.load("agent", env, device=device).learn(16)), after)


def test_a_simulator_in_tensors_never_waits_for_the_host_and_defers_its_errors(monkeypatch):
    class Resident(Climb):
        def reset(self, mask, seeds):
            self.height = self.height * ~mask
            return self.observe()

    env = sf.make(Resident(4, SIMULATED), device=SIMULATED, action_repeat=2, max_episode_steps=3)
    env = sf.transforms.TimeLimit(sf.transforms.FlattenObservation(env), 5)
    action, waits = torch.ones(4, dtype=torch.int64, device=SIMULATED), []
    env.reset(seed=0)
    env.step(action)
    monkeypatch.setattr(accelerator, "synchronize", lambda: waits.append("wait"))
    steps = [env.step(action) for _ in range(9)] + [env.step(9 * action)]
    assert not waits
    assert sum(step.done.sum().item() for step in steps) == 20 and waits
    with pytest.raises(sf.ActionError, match="slot 0 since the last check"):
        env.check()
