"""Contestants on Brax."""

import subprocess
import sys
import tempfile
from os import environ
from typing import Any

import numpy as np

from benchmarks.harness import Work
from benchmarks.stepping import random_actions

G1_ENVS = G1_STEPS = 10


def _brax(name: str, **options: Any) -> Any:
    from surefoot.envs import catalog

    return catalog.build_jax_env(f"brax/{name}", options)


def bare_hoppers(steps: int, num_envs: int) -> Work:
    """A jitted, vmapped step that never resets, with its actions already on the device."""
    import jax
    from gymnasium.spaces import Box

    env = _brax("hopper", backend="spring")
    actions = [jax.numpy.asarray(x) for x in random_actions(Box(-1, 1, (3,)), steps, num_envs)]
    start = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.PRNGKey(0), num_envs))
    step = jax.jit(jax.vmap(env.step))

    def work() -> float:
        state = start
        for action in actions:
            state = step(state, action)
        jax.block_until_ready(state)
        return steps * num_envs

    return work


def _weight() -> np.ndarray:
    return np.random.default_rng(0).normal(0, 0.1, (17, 6)).astype(np.float32)


def g1_surefoot(repeats: int, device: str) -> Work:
    """Reset, then ten steps of ten halfcheetahs under a linear policy, forward and backward."""
    import torch

    import surefoot as sf

    env = sf.make("brax/halfcheetah", G1_ENVS, requires_grad=True, device=device, seed=0)
    weight = torch.tensor(_weight(), device=device, requires_grad=True)

    def work() -> float:
        for _ in range(repeats):
            env.reset()
            env.rollout(G1_STEPS, lambda obs: (obs @ weight).tanh()).reward.mean().backward()
        weight.grad.sum().item()
        return repeats * G1_ENVS * G1_STEPS

    return work


def g1_jax(repeats: int) -> Work:
    import jax

    env = _brax("halfcheetah")

    def mean_reward(weight: jax.Array, key: jax.Array) -> jax.Array:
        def step(state: Any, _: None) -> tuple[Any, jax.Array]:
            state = jax.vmap(env.step)(state, jax.numpy.tanh(state.obs @ weight))
            return state, state.reward

        start = jax.vmap(env.reset)(jax.random.split(key, G1_ENVS))
        return jax.lax.scan(step, start, length=G1_STEPS)[1].mean()

    gradient, weight = jax.jit(jax.grad(mean_reward)), jax.numpy.asarray(_weight())

    def work() -> float:
        for repeat in range(repeats):
            gradient(weight, jax.random.PRNGKey(repeat)).block_until_ready()
        return repeats * G1_ENVS * G1_STEPS

    return work


def g1_torchrl(repeats: int, device: str) -> Work:
    import torch
    from tensordict.nn import TensorDictModule
    from torchrl.envs import BraxWrapper

    options = {"requires_grad": True, "cache_clear_frequency": False, "device": device}
    env = BraxWrapper(_brax("halfcheetah"), batch_size=[G1_ENVS], **options)
    env.set_seed(0)
    policy = TensorDictModule(lambda obs: (obs @ weight).tanh(), ["observation"], ["action"])
    weight = torch.tensor(_weight(), device=device, requires_grad=True)

    def work() -> float:
        for _ in range(repeats):
            rollout = env.rollout(G1_STEPS, policy)
            rollout["next", "reward"].mean().backward()
        weight.grad.sum().item()
        return repeats * G1_ENVS * G1_STEPS

    return work


def first_step(cached: bool, device: str) -> Work:
    """A whole process, from its start to the first step of 256 Brax hoppers (spring)."""
    kept = tempfile.TemporaryDirectory()
    script = (
        "import os, surefoot as sf; options = {'env_kwargs': {'backend': 'spring'}}\n"
        f"sf.make('brax/hopper', 256, device={device!r}, **options).rollout(1); os._exit(0)"
    )

    def work() -> float:
        with tempfile.TemporaryDirectory() as empty:
            environment = {**environ, "XDG_CACHE_HOME": kept.name if cached else empty}
            subprocess.run(
                [sys.executable, "-c", script], env=environment, check=True, capture_output=True
            )
        return 1

    return work
