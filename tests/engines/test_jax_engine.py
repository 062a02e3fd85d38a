"""The `jax` engine, on small envs of our own."""

import dataclasses
import functools
import gc
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import SUPPORT, assert_same, weights, zeros
from jax_doubles import JaxCounter, Pendulum, Root, State
from ml_collections import ConfigDict
from rail import held, rail
from small_agents import small

import surefoot as sf

close = torch.testing.assert_close


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True])
def test_the_last_step_gives_both_the_final_and_the_fresh_observation(nested):
    env = sf.make(JaxCounter(nested=nested), 2, max_episode_steps=4, seed=0)
    rollout = env.rollout(5)
    final, obs = (x["state"] if nested else x for x in (rollout.final_obs, rollout.obs))
    assert final[:, 0, 2].tolist() == [1, 2, 3, 4, 1] and obs[:, 0, 2].tolist() == [0, 1, 2, 3, 0]
    assert rollout.truncated[:, 0].tolist() == [False, False, False, True, False]
    assert (
        rollout.info["step_count"][:, 1].tolist()
        == rollout.info["episode_return"][:, 1].tolist()
        == [1, 2, 3, 4, 1]
    )
    sf.testing.check_env(env, 12)


@pytest.mark.slow
def test_each_slot_restarts_alone_with_all_its_data_and_from_a_new_start():
    env = sf.make(JaxCounter((1, 2, 3, 5)), 4, seed=0)
    rollout = env.rollout(40, lambda obs: torch.full((4, 2), 0.5))
    assert_same(rollout.terminated, rollout.info["step_count"] == rollout.obs[..., 1])
    assert_same(rollout.info["total"], 0.5 * rollout.info["step_count"])
    tags = rollout.obs[rollout.info["step_count"] == 1][:, 0]
    assert len(tags.unique()) == len(tags) > 40
    alone = sf.make(JaxCounter((1, 2, 3, 5)), seed=0).rollout(40, lambda obs: torch.full((2,), 0.5))
    assert_same(sf.tree.map(lambda x: x[:, :1], rollout), alone)


@pytest.mark.parametrize("flag", ["truncation", "time_out"])
def test_an_envs_own_time_limit_is_a_truncation(flag):
    class Timed(JaxCounter):
        def reset(self, key):
            state = super().reset(key)
            state.info[flag] = 0.0
            return state

        def step(self, state, action):
            state = super().step(state, action)
            state.info[flag] = state.done
            return state

    rollout = sf.make(Timed(lengths=(2,))).rollout(4)
    assert rollout.truncated[:, 0].tolist() == [False, True, False, True]
    assert not rollout.terminated.any()


@pytest.mark.slow
def test_a_limit_cuts_an_action_repeat_short_and_so_does_a_termination():
    limited = sf.make(JaxCounter(), max_episode_steps=10, action_repeat=3).rollout(4)
    assert limited.reward.ravel().tolist() == [3, 3, 3, 1] and limited.truncated[3]
    ended = sf.make(JaxCounter((5,)), action_repeat=3).rollout(3)
    assert ended.reward.ravel().tolist() == [3, 2, 3] and ended.final_obs[:, 0, 2].tolist() == [
        3,
        5,
        3,
    ]
    assert ended.terminated.ravel().tolist() == [False, True, False]


@pytest.mark.slow
def test_any_action_works_and_the_step_is_traced_and_compiled_once():
    source = JaxCounter()
    env, candidates = sf.make(source, max_episode_steps=3), torch.rand(5, 2)
    env.rollout(1)
    traces, before = len(source.traces), dict(vars(source))
    with count_compilations() as compilations:
        for action in (
            *candidates,
            candidates[3:4].double(),
            candidates.numpy()[1],
            candidates.T[:, 2],
        ):
            close(env.step(action).info["action"][0], torch.as_tensor(action).float().ravel())
        env.reset(seed=4, mask=np.array([True]))
        env.load_state_dict(env.state_dict())
        env.rollout(2)
    assert not compilations and len(source.traces) == traces and vars(source) == before
    with pytest.raises(sf.ActionError, match="NaN"):
        env.step(torch.tensor([0, np.inf]))


class count_compilations(list):
    def note(self, event, *args, **kwargs):
        if "backend_compile" in event or "jaxpr_to_mlir" in event:
            self.append(event)

    def __enter__(self):
        jax.monitoring.register_event_duration_secs_listener(self.note)
        return self

    def __exit__(self, *exception):
        jax.monitoring.unregister_event_duration_listener(self.note)


@pytest.mark.slow
def test_set_attr_takes_effect_and_a_number_compiles_only_once():
    source = JaxCounter()
    env = sf.make(source, 2, seed=0)
    env.rollout(2)
    with count_compilations() as first:
        env.set_attr("pay", 2.0)
        assert env.rollout(1).reward.tolist() == [[2, 2]]
    with count_compilations() as later:
        env.set_attr("pay", 3)
        assert env.rollout(1).info["episode_return"].tolist() == [[7, 7]]
    assert first and not later and source.pay == 1 and env.call("pay") == [3, 3]
    env.set_attr("lengths", (2,))
    assert env.reset()[:, 1].tolist() == [2, 2]
    other = sf.make(source, 2, seed=1)
    other.load_state_dict(env.state_dict())
    assert_same(other.rollout(5), env.rollout(5))


@pytest.mark.slow
def test_a_number_compiles_only_once_after_the_attribute_was_none():
    class Optional(JaxCounter):
        bonus = None

        def step(self, state, action):
            reward = 0.0 if self.bonus is None else self.bonus
            return dataclasses.replace(super().step(state, action), reward=reward)

    env = sf.make(Optional())
    for bonus in (None, 2.0):
        env.set_attr("bonus", bonus)
    env.rollout(1)
    with count_compilations() as later:
        env.set_attr("bonus", 3.0)
        assert env.rollout(1).reward.item() == 3
    assert not later


@pytest.mark.slow
def test_a_diverged_slot_is_contained_and_a_non_finite_reset_is_an_error():
    env = sf.make(JaxCounter((5,), nan_at=3), 4, seed=0)
    with pytest.warns(sf.SurefootWarning, match="diverged") as caught:
        rollout = env.rollout(20)
    diverged = rollout.info["diverged"]
    assert len(caught) == 1 and env.check()["diverged"] == diverged.sum() > 0
    assert_same(diverged, (rollout.obs[..., 0] < 0.4) & (rollout.info["step_count"] == 3))
    assert_same(rollout.truncated, diverged)
    assert_same(rollout.final_obs[diverged], rollout.obs[diverged])
    assert_same(rollout.reward, (~diverged).float())
    with pytest.raises(sf.SimulatorError, match="reset of slot 0"):
        sf.make(JaxCounter(nan_at=0)).reset()


def test_an_env_that_cannot_be_traced_fails_in_make():
    class Branching(JaxCounter):
        def step(self, state, action):
            return state if action[0] > 0 else None

    with pytest.raises(sf.SimulatorError, match="Branching cannot be traced"):
        sf.make(Branching())


@functools.partial(jax.jit, static_argnums=(2, 3))
@jax.jacrev
def jacobian_in_jax(weight, x, steps, repeat):
    """Of the rewards `[T, N]` of a linear policy on `Pendulum`, with no part of Surefoot."""

    def step(x, _):
        action, total = jnp.tanh(x @ weight), 0
        for _ in range(repeat):
            x, reward = jax.vmap(Pendulum().move)(x, action)
            total += reward
        return x, total

    return jax.lax.scan(step, x, length=steps)[1]


@pytest.mark.slow
@pytest.mark.parametrize(("num_envs", "repeat"), [(1, 1), (3, 1), (3, 2)])
def test_gradients_equal_jaxs_own_and_finite_differences(num_envs, repeat):
    env = sf.make(Pendulum(), num_envs, seed=0, requires_grad=True, action_repeat=repeat)
    weight = torch.tensor([[0.3], [-0.4]], requires_grad=True)

    def rewards(weight):
        env.reset(seed=0)
        return env.rollout(6, lambda obs: (obs @ weight).tanh()).reward

    start = env.reset(seed=0).detach().numpy()
    jacobian = torch.tensor(np.array(jacobian_in_jax(weight.detach().numpy(), start, 6, repeat)))
    for reduce in (lambda r: r.sum(), lambda r: r.mean(), lambda r: r[4, -1]):
        (gradient,) = torch.autograd.grad(reduce(rewards(weight)), weight)
        expected = torch.stack([reduce(x) for x in jacobian[..., 0].unbind(-1)])
        close(gradient.ravel(), expected, atol=1e-5, rtol=1e-4)
        with torch.no_grad():
            nudges = 3e-3 * torch.eye(2)[:, :, None]
            slopes = [
                (reduce(rewards(weight + h)) - reduce(rewards(weight - h))) / 6e-3 for h in nudges
            ]
        close(gradient.ravel(), torch.stack(slopes), atol=2e-3, rtol=1e-2)
    assert env.check()["bad_gradients"] == 0


@functools.cache
def two_pendulums(limit):
    """Shared between tests, which reset it."""
    return sf.make(Pendulum(), 2, seed=0, requires_grad=True, max_episode_steps=limit)


@pytest.mark.parametrize("cut", ["limit", "TimeLimit", "mask", "detach", "no_grad"])
def test_no_gradient_crosses_a_cut(cut):
    env = two_pendulums(2 if cut == "limit" else 7)
    env = sf.transforms.FrameStack(
        sf.transforms.TimeLimit(env, 2) if cut == "TimeLimit" else env, 3
    )
    actions = torch.full((4, 2, 1), 0.1, requires_grad=True)
    env.reset()
    env.step(actions[0])
    with torch.set_grad_enabled(cut != "no_grad"):
        second = env.step(actions[1])
    if cut == "mask":
        env.reset(mask=torch.tensor([True, False]))
    if cut == "detach":
        assert_same(env.detach(), second.obs.detach())
    third = env.step(actions[2])
    (reached,) = torch.autograd.grad(
        third.reward.sum() + third.obs.sum(), actions, retain_graph=True
    )
    assert (reached[..., 0] != 0).T.tolist() == [
        [False, False, True, False],
        [cut == "mask"] * 2 + [True, False],
    ]
    if cut != "no_grad":
        assert torch.autograd.grad(second.final_obs[:, -1].sum(), actions)[0][0].all()


def test_reusing_a_freed_graph_names_detach():
    env, policy = two_pendulums(7), torch.nn.Linear(2, 1)
    env.reset()
    env.rollout(3, policy).reward.sum().backward()
    with pytest.raises(RuntimeError, match=r"env\.detach\(\)"):
        env.rollout(3, policy).reward.sum().backward()
    env.detach()
    env.rollout(3, policy).reward.sum().backward()


@pytest.mark.slow
def test_a_square_root_at_zero_spoils_one_slot_and_no_weight():
    env, weight = sf.make(Root(), 3, seed=0, requires_grad=True), torch.ones(1, requires_grad=True)
    reward = env.rollout(1, lambda obs: torch.tensor([[1.0], [0.0], [4.0]]) * weight).reward
    with pytest.warns(sf.SurefootWarning, match="not finite in slot 1"):
        reward.sum().backward()
        assert env.check()["bad_gradients"] == 1
    assert weight.grad.item() == pytest.approx(0.5 + 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The gradient through")
def test_a_gradient_that_is_never_finite_is_refused_and_the_agent_can_still_be_saved():
    class Spoilt(Pendulum):
        def move(self, x, action):
            x, reward = super().move(x, action)
            return x, reward + jnp.linalg.norm(0 * action)

    agent = small("SHAC", sf.make(Spoilt(), 3, seed=0, requires_grad=True))
    with pytest.raises(sf.SimulatorError, match="not finite in 24 of 24 steps"):
        agent.learn(10_000)
    agent.save("agent")


@pytest.mark.slow
@pytest.mark.parametrize("backward", [False, True])
def test_live_arrays_and_compilations_level_off(backward):
    env, policy = two_pendulums(7), torch.nn.Linear(2, 1)
    env.reset()

    def live_after(rollouts):
        for _ in range(rollouts):
            reward = env.rollout(2, policy).reward
            if backward:
                reward.sum().backward()
            env.detach()
        del reward
        return len(jax.live_arrays())

    gc.collect()
    gc.disable()  # nothing may wait for the cycle collector
    try:
        early = live_after(10)
        with count_compilations() as compilations:
            assert live_after(110) <= early
    finally:
        gc.enable()
    assert not compilations


@pytest.mark.slow
def test_a_graph_holds_one_state_a_step_until_backward():
    env, policy = sf.make(Pendulum(), 64, requires_grad=True), torch.nn.Linear(2, 1)
    env.rollout(1, policy).reward.sum().backward()
    env.detach()
    gc.collect()
    before = sum(x.nbytes for x in jax.live_arrays())
    loss = env.rollout(50, policy).reward.sum()
    numbers = 2 + 2 + 3 + 1  # the state, the observation, the episode's counts, the action
    assert sum(x.nbytes for x in jax.live_arrays()) - before <= 50 * 64 * 4 * numbers
    loss.backward()
    assert sum(x.nbytes for x in jax.live_arrays()) <= before


@pytest.mark.slow
def test_a_second_process_finds_the_programs_on_disk(capsys):
    sf.make(Pendulum()).rollout(1)
    assert "compiling the step" in capsys.readouterr().err
    cache = Path(jax.config.jax_compilation_cache_dir)
    assert cache.parts[-2:] == ("surefoot", "jax")
    script = (
        "import jax, surefoot as sf; from jax_doubles import Pendulum\n"
        "jax.monitoring.register_event_listener(lambda event, **_: print(event))\n"
        "sf.make(Pendulum()).rollout(1)"
    )
    paths = os.pathsep.join([str(SUPPORT), str(Path(sf.__file__).parents[1])])
    environment = {**os.environ, "XDG_CACHE_HOME": str(cache.parents[1]), "PYTHONPATH": paths}
    events = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "cache_hits" in events and "cache_misses" not in events


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PPO", "SAC", "Sunrise", "SHAC"])
def test_every_agent_resumes_exactly_and_survives_nan(name):
    def env(source):
        return sf.make(source, 4, seed=0, requires_grad=name == "SHAC", max_episode_steps=5)

    agent = small(name, env(Pendulum())).learn(96)
    agent.save("agent")
    assert_same(weights(sf.load("agent", env(Pendulum())).learn(96)), weights(agent.learn(96)))
    agent, rows = small(name, env(JaxCounter(nested=True, nan_at=3))), []
    with pytest.warns(sf.SurefootWarning, match="diverged"):
        agent.learn(160, rows.append)
    assert all(x.float().isfinite().all() for x in sf.tree.leaves(weights(agent)))
    assert rows[-1]["skipped_updates"] == 0 and rows[-1]["diverged"] > 0
    assert zeros(agent.env).shape == agent.predict(agent.env.observe()).shape


class Wage(JaxCounter):
    """Reaches its pay through a stored method, and its bonus through a container."""

    def __init__(self, container):
        super().__init__()
        self.config, self.spare, self._reward = container({"bonus": 0.0}), 0.0, self.wage

    def wage(self):
        return self.pay + self.config["bonus"]

    def raise_both(self, pay, bonus):
        self.pay, self.config["bonus"] = pay, bonus

    def step(self, state, action):
        return dataclasses.replace(super().step(state, action), reward=self._reward())


class Wrapper:
    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)


@pytest.mark.slow
def test_changes_reach_stored_methods_containers_and_wrapped_envs_but_not_the_users_object():
    source = Wage(dict)
    source.step = jax.jit(source.step)
    env = sf.make(Wrapper(source))
    env.set_attr("pay", 2.0)
    assert env.rollout(1).reward.item() == 2
    env.call("raise_both", 5.0, 0.5)
    assert env.rollout(1).reward.item() == 5.5 and source.wage() == 1


def test_a_setting_that_cannot_take_effect_is_refused_and_changes_nothing():
    env = sf.make(Wage(dict))
    for name, value, why in [
        ("spare", 1.0, "Neither the reset nor the step of Wage reads spare"),
        ("pay", 2**40, "does not fit"),
    ]:
        with pytest.raises(sf.ConfigError, match=why):
            env.set_attr(name, value)
        assert env.call(name) != [value]
    assert env.rollout(1).reward.item() == 1


def test_a_methods_change_to_a_config_like_playgrounds_takes_effect():
    source = Wage(ConfigDict)
    env = sf.make(source)
    env.call("raise_both", 1.0, 0.5)
    assert env.rollout(1).reward.item() == 1.5 and source.wage() == 1
    with pytest.raises(sf.CheckpointError, match="does not hold config"):
        sf.make(source).load_state_dict(env.state_dict())


def test_a_counter_that_only_a_method_reads_is_kept_and_saved():
    class Promoted(Wage):
        def promote(self):
            self.spare += 1
            self.pay = 1 + self.spare

    env, loaded = (sf.make(Promoted(dict)) for _ in range(2))
    env.call("promote")
    loaded.load_state_dict(env.state_dict())
    loaded.call("promote")
    assert loaded.rollout(1).reward.item() == 3


def test_a_task_diverges_at_the_speed_where_c_mujoco_gives_up():
    for engine in ("native", "jax"):
        env = sf.make(rail('<motor joint="x" gear="1e14"/>'), 2, engine=engine)
        with pytest.warns(sf.SurefootWarning, match="diverged"):
            step = env.rollout(1, lambda obs: torch.tensor([[1.0], [1e-14]]))
        assert step.info["diverged"].tolist() == [[True, False]]
        assert step.reward[0].tolist() == pytest.approx([0, 0.01])


@pytest.mark.slow
def test_a_state_without_derived_fields_or_unread_motion_loads_with_the_models_own():
    task = rail()
    task.model.joint("x").frictionloss = 0.1  # a constraint, whose stiffness follows the mass
    env = sf.make(task, 2, engine="jax", seed=0, randomize={"body_mass": sf.Scale(2, 3)})
    held(env, 1, 2)
    state = env.state_dict()
    arrays = state["simulator"]["state"]
    for path in [x for x in arrays if x.startswith("derived/") or x.endswith("/ctrl")]:
        del arrays[path]
    env.load_state_dict(state)
    loaded = env.state_dict()["simulator"]["state"]
    assert loaded["derived/dof_invweight0"].tolist() == [[1], [1]]
    assert not loaded["inner/data/ctrl"].any() and (loaded["drawn/body_mass"][:, 1] >= 2).all()
    del arrays["inner/data/qpos"]
    with pytest.raises(sf.CheckpointError, match="does not fit"):
        env.load_state_dict(state)


def test_a_float_survives_any_chain_of_entries_that_start_as_integers():
    class Delay(Pendulum):
        def reset(self, key):
            return State({"last": 0, "before": 0}, jnp.zeros(1), 0, 0, {}, {})

        def step(self, state, action):
            old = state.pipeline_state
            new = {"last": action[0], "before": old["last"]}
            return State(new, jnp.zeros(1), old["before"], 0, {}, {})

    rollout = sf.make(Delay()).rollout(3, lambda obs: torch.tensor([0.75]))
    assert rollout.reward.ravel().tolist() == [0, 0, 0.75]
