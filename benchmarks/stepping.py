"""Contestants that step 16 envs with the same random actions."""

from typing import Any

import numpy as np

from benchmarks.harness import Work

NUM_ENVS = 16


def random_actions(space: Any, steps: int, num_envs: int = NUM_ENVS) -> np.ndarray:
    random = np.random.default_rng(0)
    if hasattr(space, "n"):
        return random.integers(space.n, size=(steps, num_envs))
    return random.uniform(space.low, space.high, (steps, num_envs, *space.shape)).astype(np.float32)


def surefoot(task: Any, steps: int, device: str, num_envs: int = NUM_ENVS, **options: Any) -> Work:
    """Tensors in and tensors out."""
    import torch

    import surefoot as sf

    env = sf.make(task, num_envs, device=device, seed=0, **options)
    actions = (
        torch.from_numpy(random_actions(env.action_space, steps, num_envs)).to(device).unbind()
    )
    env.reset()

    def work() -> float:
        for action in actions:
            env.step(action)
        env.check()
        return steps * num_envs

    return work


def gymnasium(task: str, steps: int, mode: str) -> Work:
    """Arrays in and arrays out, with same-step restarts so that every step is a transition."""
    import gymnasium as gym

    options = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    env = gym.make_vec(task, NUM_ENVS, vectorization_mode=mode, vector_kwargs=options)
    actions = random_actions(env.single_action_space, steps)
    env.reset(seed=0)

    def work() -> float:
        for action in actions:
            env.step(action)
        return steps * NUM_ENVS

    return work


def bare_barkour(steps: int, num_envs: int) -> Work:
    """The physics alone, on `mujoco.batch`. A robot is stood up again once it has fallen, since
    one that has sunk through the floor has no contacts to solve."""
    from gymnasium.spaces import Box
    from mujoco.batch import Batch

    from surefoot.engines.mujoco import Untimed
    from surefoot.robots.barkour_v0 import Barkour

    model = Barkour().model
    batch = Batch(model, num_envs)
    controls = model.key("standing").ctrl + 0.3 * random_actions(Box(-1, 1, (12,)), steps, num_envs)
    batch.reset(keyframe=0)

    def work() -> float:
        for control in controls:
            batch.ctrl[:] = control
            with Untimed():
                batch.step(nstep=Barkour.substeps)
            if (fallen := batch.qpos[:, 2] < 0.12).any():
                batch.reset(fallen, keyframe=0)
        return steps * num_envs

    return work


def go1s(device: str, **ground: Any) -> Work:
    return surefoot("surefoot/Go1", 100, device, 128, randomize=True, env_kwargs=ground)


def pool_of(task: str, num_envs: int, pinned: bool) -> Any:
    import envpool

    from surefoot.core.machine import cores

    threads = {"num_threads": min(cores(), num_envs), "thread_affinity_offset": 0 if pinned else -1}
    return envpool.make_gymnasium(task, num_envs=num_envs, seed=0, **threads)


def through_us(task: str, steps: int, device: str, num_envs: int) -> Work:
    return surefoot(pool_of(task, num_envs, pinned=True), steps, device, num_envs)


def envpool(task: str, steps: int, num_envs: int, pinned: bool) -> Work:
    """Arrays in and arrays out, one thread a core.

    EnvPool spends the step after an episode's end on the reset and simulates nothing in it, so
    that step is not counted.
    """
    env = pool_of(task, num_envs, pinned)
    actions = random_actions(env.action_space, steps, num_envs).astype(env.action_space.dtype)
    env.reset()

    def work() -> float:
        elapsed = [env.step(action)[4]["elapsed_step"] for action in actions]
        return np.count_nonzero(elapsed)

    return work
