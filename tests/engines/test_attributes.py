"""What a method run by `env.call` changes is saved."""

import numpy as np
import pytest
from doubles import Bonus, Levels
from rail import rail

import surefoot as sf
from surefoot.checkpoints import file

ENGINES = ["native", "serial", pytest.param("parallel", marks=pytest.mark.slow)]


def levels_task():
    """`Levels` as a task, whose containers belong to its class."""

    def reward(self, sim, memory, action):
        pay = self.pay + self.weights[1] + self.table["bonus"][-1] + self.helper.bonus
        return sf.Outcome(sim.xp.full(sim.size, pay))

    methods = {name: x for name, x in vars(Levels).items() if name[0] != "_" and name != "step"}
    state = {name: getattr(Levels(), name) for name in ("pay", "weights", "table", "helper")}
    return rail(reward=reward, **methods, **state)


def make(engine):
    source = levels_task() if engine == "native" else lambda: Bonus(Levels())
    return sf.make(source, engine=engine)


def through_a_file(state):
    file.write("state", state)
    return file.read("state")


@pytest.mark.parametrize("engine", ENGINES)
def test_numbers_arrays_and_containers_are_saved(engine):
    with make(engine) as env, make(engine) as other:
        methods = ["set_level", "set_weight", "append", "read", "set_bonus"]
        for power, method in enumerate(methods[:4] if engine == "native" else methods):
            env.call(method, 10.0**power * 2)
        env.reset()
        other.load_state_dict(through_a_file(env.state_dict()))
        assert other.rollout(1).reward.item() == (222 if engine == "native" else 20222)
        assert type(other.call("table")[0]["bonus"][1]) is np.float32


@pytest.mark.parametrize("engine", ENGINES)
def test_a_load_gives_what_calls_had_changed_by_then_even_before_a_reset(engine):
    with make(engine) as env, make(engine) as other:
        env.call("set_weight", 2.0)
        early = through_a_file(env.state_dict())
        env.reset()
        env.call("append", 10.0)
        env.call("set_on_helper", 100.0)
        other.load_state_dict(through_a_file(env.state_dict()))
        assert other.rollout(1).reward.item() == 113
        with make(engine) as third:
            third.load_state_dict(early)
            assert third.rollout(1).reward.item() == 3
        with pytest.raises(sf.CheckpointError, match="Load into a new env"):
            other.load_state_dict(early)


def test_a_call_reaches_neither_the_users_task_nor_another_env_of_it():
    task = levels_task()
    env, other = (sf.make(task, engine="native") for _ in range(2))
    env.call("set_weight", 5.0)
    env.call("table")[0]["bonus"].append(7.0)
    assert [x.rollout(1).reward.item() for x in (env, other)] == [6, 1]
    assert not task.weights.any() and task.table == {"bonus": [0]}


def test_a_write_to_a_container_that_serial_returned_is_saved():
    env, other = make("serial"), make("serial")
    env.call("table")[0]["bonus"].append(7.0)
    env.reset()
    other.load_state_dict(env.state_dict())
    assert [x.rollout(1).reward.item() for x in (env, other)] == [8, 8]


def test_a_call_that_edits_a_tasks_model_is_refused():
    task = rail(lighten=lambda self: self.model.body_mass.fill(0.5))
    task.model = task.model.compile()
    with pytest.raises(sf.ConfigError, match=r"changed the task's model.*randomize"):
        sf.make(task, engine="native").call("lighten")
