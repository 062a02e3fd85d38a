"""A user's `Simulator` gets the env rules."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Text
from helpers import assert_same, weights, zeros
from simulators import Climb, SavedWalk, Walk
from small_agents import ON_ANY_ENGINE, small

import surefoot as sf


def walk(size=2, **members):
    return type("Odd", (Walk,), members)(size)


@pytest.mark.parametrize("source", [Walk, SavedWalk, Climb])
def test_it_keeps_the_rules_as_a_class_or_an_object_and_with_action_repeat(source):
    sf.testing.check_env(source, 30)
    sf.testing.check_env(source(5), 30)
    sf.testing.check_env(sf.make(source, 4, action_repeat=3), 30)


@pytest.mark.slow
def test_tensors_on_a_device_give_what_they_give_on_the_cpu(device):
    there = sf.make(Climb(3, device), seed=0, device=device)
    assert_same(there.rollout(9), sf.make(Climb(3), seed=0).rollout(9))
    there.set_attr("pay", torch.tensor([1, 2, 3]))
    assert there.rollout(1).reward.tolist() == [[1, 2, 3]]
    assert there.call("pay")[0].device == device
    sf.testing.check_env(there, 10)


def test_limits_repeats_and_restarts_are_the_envs():
    env = sf.make(Walk, 2, env_kwargs={"noise": 0}, max_episode_steps=5, action_repeat=2)
    rollout = env.rollout(3, lambda obs: [[0.25], [0.75]])
    assert (env.engine, env.name, env.dt, env.drawn()) == ("batched", "Walk", None, {})
    assert rollout.final_obs[..., 0].T.tolist() == [[0.5, 1, 1.25], [1.5, 2.25, 1.5]]
    assert rollout.obs[..., 0].T.tolist() == [[0, 0.5, 1], [0, 1.5, 0]]
    assert rollout.reward.T.tolist() == [[-0.75, -1.75, -1.25], [-2.25, -2.25, -2.25]]
    assert rollout.terminated.nonzero().tolist() == [[1, 1]]
    assert rollout.truncated.nonzero().tolist() == [[2, 0]]
    assert_same(rollout.info["far/off"], rollout.final_obs[..., 0])
    assert "name" not in rollout.info
    climb = sf.make(Climb, 4, action_repeat=4, seed=0)
    assert climb.dt == 2 and climb.rollout(5).info["live"].all()


def test_a_nan_is_a_divergence_of_its_slot_alone():
    env = sf.make(simulator := Walk(2), seed=0)
    before = env.reset()
    simulator.x[1] = np.nan
    with pytest.warns(sf.SurefootWarning, match="diverged"):
        step = env.step(zeros(env))
    assert step.info["diverged"].tolist() == step.truncated.tolist() == [False, True]
    assert step.final_obs[1] == before[1] and step.obs.isfinite().all()


@pytest.mark.parametrize("name", ON_ANY_ENGINE)
def test_an_agent_resumes_exactly(name):
    source = Climb if name == "PPO" else SavedWalk
    agent = small(name, sf.make(source, 4, seed=0)).learn(64)
    agent.save("agent")
    resumed = sf.load("agent", sf.make(source, 4, seed=1))
    assert_same(weights(resumed.learn(64)), weights(agent.learn(64)))


def test_with_no_state_dict_a_resume_starts_new_episodes():
    env = sf.make(Walk, 3, seed=0)
    first = env.reset()
    small("PPO", env).learn(48).save("agent")
    starts = []
    for seed in (1, 2):
        resumed = sf.load("agent", sf.make(Walk, 3, seed=seed))
        starts.append(resumed.env.observe())
    assert torch.equal(*starts) and not torch.equal(starts[0], first)
    assert resumed.env.rollout(1).info["step_count"].tolist() == [[1] * 3]


def test_a_state_that_is_not_plain_data_loses_no_checkpoint_and_is_refused_at_a_load():
    members = {"state_dict": lambda self: object(), "load_state_dict": lambda self, state: None}
    env = sf.make(type("Odd", (Walk,), members), 2)
    env.reset()
    state = env.state_dict()
    with pytest.raises(sf.CheckpointError, match=r"cannot hold.*--init"):
        env.load_state_dict(state)


def test_attributes_pictures_and_closing_reach_the_simulator():
    class Full(SavedWalk):
        closed = 0

        def calm(self):
            self.noise = 0.0

        def render(self, slot):
            return torch.full((4, 6, 3), slot, dtype=torch.uint8)

        def close(self):
            self.closed += 1

    with sf.make(simulator := Full(2)) as env, sf.make(Full(2)) as other:
        env.call("calm")
        assert env.render(1).mean() == 1
        other.load_state_dict(env.state_dict())
        assert other.call("noise") == [0, 0]
        with pytest.raises(sf.ConfigError, match="num_envs is fixed"):
            env.set_attr("num_envs", 3)
        with pytest.raises(sf.ConfigError, match="already belongs to an env"):
            sf.make(simulator)
    env.close()
    assert simulator.closed == 1
    with pytest.raises(sf.ConfigError, match="Give it a render"):
        sf.make(Walk).render()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Walk(2), {"num_envs": 3}, "has 2 slots, not 3"),
        (Walk(2), {"engine": "serial"}, "Use engine='batched'"),
        (Walk(2), {"requires_grad": True}, "needs the 'jax' engine"),
        (Walk(2), {"randomize": True}, "randomize needs"),
        (Walk(2), {"workers": 2}, "no workers"),
        (Walk(2), {"env_kwargs": {"noise": 0}}, "already built"),
        (Walk, {"env_kwargs": {"nois": 0}}, "num_envs and the env_kwargs.*nois"),
        (Walk(0), {}, "num_envs must be at least 1"),
        (walk(__init__=lambda self, size: None), {}, r"Set Odd\.num_envs"),
        (walk(action_space=(1,)), {}, r"Set Odd\.action_space"),
        (walk(observation_space=Text(3)), {}, "no fixed shape"),
        (walk(max_episode_steps=0), {}, "max_episode_steps must be at least 1"),
        (walk(state_dict=lambda self: {}), {}, "both state_dict and load_state_dict"),
        ("CartPole-v1", {"engine": "batched"}, "Use engine='serial' or 'parallel'"),
    ],
)
def test_make_explains_a_simulator_that_cannot_work(source, options, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.make(source, **options)


def replacing(index, value):
    def step(self, action, mask):
        result = Walk.step(self, action, mask)
        return (*result[:index], value, *result[index + 1 :])

    return {"step": step}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"reset": lambda self, mask, seeds: (self.x, {"a": 1})}, "observation alone"),
        ({"reset": lambda self, mask, seeds: (self.x, {})}, "observation alone"),
        ({"reset": lambda self, mask, seeds: None}, "gave None as the observation"),
        ({"reset": lambda self, mask, seeds: self.x[:1]}, r"shape \(1, 1\) as obs.*\(2, 1\)"),
        ({"reset": lambda self, mask, seeds: self.x + np.nan}, "reset of slot 0"),
        ({"observation_space": Box(0, 9, (1,), int)}, "do not fit in int64"),
        ({"observation_space": Discrete(3)}, r"shape \(2, 1\) as obs.*\(2,\)"),
        ({"step": lambda self, action, mask: (self.x,) * 4}, "must return.*not a tuple of 4"),
        (replacing(1, np.zeros((2, 1))), r"shape \(2, 1\) as reward.*\(2,\)"),
        (replacing(1, np.zeros(2, complex)), "complex128.*real numbers"),
        (replacing(2, False), "one bool as terminated"),
        (replacing(3, torch.tensor([0.5, 0])), "truncated with values other than 0 and 1"),
        (replacing(4, [{}, {}]), "a list of 2 as info"),
        (replacing(4, {"mean": 0.5}), r"shape \(\) as info\['mean'\].*a row for every slot"),
    ],
)
def test_a_wrong_shape_or_type_names_the_method_and_what_is_needed(members, message):
    with pytest.raises(sf.SimulatorError, match=message):
        sf.make(walk(**members), seed=0).rollout(2)
