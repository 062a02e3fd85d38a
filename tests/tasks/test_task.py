"""`Task`, on `native` and on MJX."""

import pytest
import torch
from rail import rail
from sled import Sled

import surefoot as sf

close = torch.testing.assert_close
ENGINES = ["native", "jax", "simd"]


@pytest.mark.slow
def test_auto_chooses_jax_for_gradients_and_they_match_finite_differences_on_native():
    task = Sled(iterations=1)  # in the air and free of dry friction, where the motion is smooth
    task.model.body("sled").pos[2], task.model.joint("swing").frictionloss = 1, 0
    env, native = sf.make(task, requires_grad=True), sf.make(task, engine="native")
    assert env.engine == "jax"

    def swing(env, action):
        env.reset()
        return env.rollout(4, lambda obs: action).final_obs["state"][-1, 0, 5]

    action = torch.tensor([0.9, -0.6], requires_grad=True)  # short of the servo's force limit
    nudge = torch.tensor([0, 1e-2])
    (gradient,) = torch.autograd.grad(swing(env, action), action)
    close(
        gradient[1],
        (swing(native, action + nudge) - swing(native, action - nudge)) / 2e-2,
        atol=0,
        rtol=0.01,
    )


@pytest.mark.slow
def test_more_solver_iterations_than_mjx_can_differentiate_fail_in_make():
    task = Sled(iterations=4)
    task.model.geom("runner").contype = 0  # contacts take long to trace
    with pytest.raises(sf.ConfigError, match=r"opt\.iterations=4"):
        sf.make(task, requires_grad=True)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"reward": lambda self, sim, memory, action: sf.Outcome(sim.qvel[:, :1])},
            r"Bad\.reward gave reward of shape \(2, 1\)",
        ),
        ({"reward": lambda self, sim, memory, action: sim.qvel[:, 0]}, r"Bad\.reward must return"),
        ({"observe": lambda self, sim, memory: sim.qpos[0]}, r"Bad\.observe gave the observation"),
        ({"observe": lambda self, sim, memory: sim.qposs}, "Did you mean 'qpos'"),
        (
            {"observe": lambda self, sim, memory: sim.xpos[:, sim.model.body("leg").id]},
            r"Bad\.observe failed.*'leg'",
        ),
        (
            {"control": lambda self, sim, memory, action: sf.Control(action[:, :1])},
            r"Bad\.control gave ctrl",
        ),
        (
            {"reward": lambda self, sim, memory, action: sf.Outcome(sim.time - action.sum())},
            "reward depends on the other slots",
        ),
        ({"reset": lambda self, sim: sf.Start(sim.xpos)}, "only qpos, qvel"),
        (
            {"reward": lambda self, sim, memory, action: sf.Outcome(sim.time, memory={})},
            "memory changes",
        ),
        (
            {"__init__": lambda self: None, "model": "broken.xml"},
            r"cannot load Bad's model \(broken\.xml\).*[Ll]ine",
        ),
    ],
)
def test_a_broken_task_fails_in_make_and_names_the_culprit(engine, change, message, tmp_path):
    (tmp_path / "broken.xml").write_text("<mujoco><worldbody><geom sise='1'/></worldbody></mujoco>")
    with pytest.raises(sf.ConfigError, match=message):
        sf.make(type("Bad", (Sled,), change), engine=engine)


def test_a_float_survives_any_chain_of_memory_that_starts_as_integers():
    class Delay(Sled):
        def reset(self, sim):
            return sf.Start(sim.qpos, memory=dict.fromkeys("ab", sim.xp.zeros(sim.size, int)))

        def reward(self, sim, memory, action):
            return sf.Outcome(memory["b"], memory={"a": action[:, 0], "b": memory["a"]})

    rollout = sf.make(Delay(), engine="native").rollout(3, lambda obs: torch.full((1, 2), 0.75))
    assert rollout.reward.ravel().tolist() == [0, 0, 0.75]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", pytest.param("jax", marks=pytest.mark.slow)])
def test_an_action_repeat_keeps_what_a_task_reported_under_a_mask(engine):
    def reward(self, sim, memory, action):
        step = sim.xp.round(sim.time / sim.dt)
        return sf.Outcome(step, info={"_hit": step == 2, "hit": step * (step == 2), "step": step})

    info = sf.make(rail(reward=reward), engine=engine, action_repeat=4).rollout(2).info
    assert [info[x][:, 0].tolist() for x in ("hit", "_hit", "step")] == [[2, 0], [1, 0], [4, 8]]


def test_a_model_with_no_actuators_is_warned_of_and_still_steps():
    with pytest.warns(sf.SurefootWarning, match="size 0.*add actuators"):
        env = sf.make(rail(actuators=""), engine="native")
    assert env.rollout(2).obs.tolist() == [[[1, 0]]] * 2
