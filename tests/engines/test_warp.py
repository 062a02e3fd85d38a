"""MuJoCo Warp. It builds kernels for each model, so without a GPU only the sled is stepped."""

import re

import jax.numpy as jnp
import mujoco
import pytest
import torch
import warp
from helpers import assert_same, weights, zeros
from jax_doubles import State
from legged import PAWS, quadruped
from mujoco import mjx
from sled import Sled
from small_agents import small

import surefoot as sf
from surefoot.checks import comparison
from surefoot.engines.episodes import SimStep
from surefoot.engines.jax.warp import GraphMode, Overflow, WarpBuffers, WarpTaskSource
from surefoot.tasks.prepared import PreparedTask
from surefoot.tasks.randomization import FIELDS, Randomizer

pytestmark = pytest.mark.slow
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda")
close = torch.testing.assert_close
warp.config.optimization_level = 0  # the kernels are built far longer than they run

RANDOM = len(FIELDS)


def motion(env, steps=15):
    env.reset(seed=0)
    return env.rollout(steps, lambda obs: zeros(env) + 0.8).final_obs


class Doubling(Sled):
    """Doubles the field whose index is `which`, or draws a mass at `RANDOM`. It feels the floor."""

    which = -1

    def randomization(self, sim):
        fields = {x: sim.parameter(x) * (1 + (self.which == i)) for i, x in enumerate(FIELDS)}
        factor = sim.xp.where(self.which == RANDOM, sim.random.uniform(0.5, 2, (1,)), 1)
        return fields | {"body_mass": factor * fields["body_mass"]}

    def observe(self, sim, memory):
        return super().observe(sim, memory) | {"force": sim.cfrc_ext[:, 1, 3:] / 100}


@pytest.fixture(scope="module")
def sled():
    return sf.make(Doubling, 3, engine="warp", randomize=True, seed=0, max_episode_steps=15)


def test_a_task_moves_as_in_c_mujoco_whichever_field_is_drawn(sled):
    native = sf.make(Doubling, 3, engine="native", randomize=True)
    assert sled.engine == "warp"
    for index, field in enumerate(["nothing", *FIELDS], -1):
        sled.set_attr("which", index)
        native.set_attr("which", index)
        close(motion(sled), motion(native), atol=3e-3, rtol=1e-3, msg=lambda x, f=field: f + x)


def test_it_keeps_the_env_rules_and_a_run_resumes_exactly(sled):
    sled.set_attr("which", RANDOM)
    sf.testing.check_env(sled, steps=18)
    assert len(sled.rollout(32).obs["mass"][..., 0].unique()) >= 9
    assert sled.mujoco(2)[0].body_mass[1] == pytest.approx(sled.drawn()["body_mass"][2, 1].item())
    agent = small("PPO", sled).learn(48)
    agent.save("agent.safetensors")
    unbroken = weights(agent.learn(48))
    assert_same(weights(sf.load("agent.safetensors", sled).learn(48)), unbroken)


def test_the_check_passes_warp_and_would_catch_it_out():
    task = PreparedTask(Doubling())
    randomizer = Randomizer({"body_mass": sf.Scale(0.5, 2)}, task.model, "warp")
    check = WarpTaskSource(task, randomizer, 1).engine_check(())
    assert check.engine.name == "MuJoCo Warp" and comparison.difference(check) is None
    check.model.dof_damping *= 3  # in C MuJoCo alone, as Warp has its copy already
    assert "joint 'swing'" in comparison.difference(check)


@pytest.mark.parametrize(
    ("size", "said"), [("nconmax", "NARROWPHASE.*nconmax"), ("njmax", "NEFC.*njmax")]
)
def test_a_step_that_overflows_counts_as_diverged_and_the_cause_is_given_once(size, said):
    task = Sled()
    task.model.body("sled").add_geom(size=[0.1, 0, 0], pos=[0.3, 0, 0], conaffinity=0)
    setattr(task.model, size, 1)
    env = sf.make(task, 2, engine="warp")
    env.reset()
    with pytest.warns(sf.SurefootWarning) as caught:
        steps = env.rollout(2)
    assert sum(bool(re.search(said, str(x.message))) for x in caught) == 1
    assert steps.info["diverged"].all() and steps.truncated.all() and not steps.reward.any()


@pytest.mark.parametrize("kind", ["NONE", "HFIELD", "CONTACT_MATCH", "ITERATIONS"])
def test_so_does_any_other_overflow_but_a_solver_that_stops_early(kind):
    buffers = WarpBuffers(Sled().model.compile())
    data = buffers.make_data(8, None, 32, None)
    data = data.tree_replace({"_impl.overflow": jnp.int32(Overflow[kind].value)})
    _, step = buffers.after_step({"inner": data}, SimStep(None, 0, False, False, False, {}))
    assert step.diverged == (kind in ("HFIELD", "CONTACT_MATCH"))


def test_the_graph_mode_that_mjx_takes_on_cuda_becomes_the_staged_one():
    for given, used in [("WARP", "WARP_STAGED"), ("JAX", "JAX"), ("NONE", "NONE")]:
        model = mjx.put_model(Sled().model.compile(), impl="warp", graph_mode=GraphMode[given])
        assert WarpBuffers.with_our_options(model).opt._impl.graph_mode == GraphMode[used]


def test_it_has_no_gradients():
    with pytest.raises(sf.ConfigError, match="needs the 'jax' engine"):
        sf.make(Sled, engine="warp", requires_grad=True)


class SledEnv:
    """In Playground's style: it steps `Sled`'s model on Warp by itself."""

    action_size = 2

    def __init__(self):
        self.mj_model = Sled().model.compile()
        self._mjx_model = mjx.put_model(self.mj_model, impl="warp")

    def reset(self, key):
        data = mjx.make_data(self.mj_model, impl="warp", naconmax=96, njmax=198)
        return State(data, jnp.zeros(6), 0.0, 0.0, {}, {})

    def step(self, state, action):
        data = mjx.step(self._mjx_model, state.pipeline_state.replace(ctrl=action))
        return State(data, jnp.concatenate([data.qpos, data.qvel]), 0.0, 0.0, {}, {})


def test_an_env_that_steps_warp_itself_moves_as_in_c_mujoco_and_restarts():
    source = SledEnv()
    env, data = sf.make(source, 2, max_episode_steps=5), mujoco.MjData(source.mj_model)
    data.ctrl = 0.8
    mujoco.mj_step(source.mj_model, data, 5)
    expected = torch.tensor([*data.qpos, *data.qvel]).float()
    close(motion(env)[4::5], expected.expand(3, 2, 6), atol=1e-4, rtol=1e-4)
    sf.testing.check_env(env, steps=8)


@pytest.mark.gpu
@needs_cuda
def test_a_joystick_stands_as_in_c_mujoco_and_walks_off_with_its_draws():
    task = sf.robots.Joystick(quadruped(), PAWS, command=(0, 0, 0))
    heights = []
    for engine in ("warp", "native"):
        env = sf.make(task, 2, engine=engine, seed=0, randomize=True)
        assert not env.rollout(25, lambda obs, env=env: zeros(env)).done.any()
        heights.append(env.mujoco()[1].qpos[2])
    assert heights[0] == pytest.approx(heights[1], abs=0.02)


@pytest.mark.gpu
@needs_cuda
def test_playground_steps_on_warp_as_it_does_on_mjx():
    made = [
        sf.make("playground/CartpoleSwingup", 3, seed=0, max_episode_steps=5, env_kwargs=options)
        for options in ({"impl": "warp"}, {"impl": "jax"})
    ]
    close(*map(motion, made), atol=1e-4, rtol=1e-4)
    sf.testing.check_env(made[0], steps=8)
