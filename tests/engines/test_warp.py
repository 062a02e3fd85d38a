"""MuJoCo Warp, on the CPU. Its kernels take minutes to build, so the models are few and small."""

import re

import pytest
import torch
from helpers import assert_same, weights, zeros
from legged import PAWS, quadruped
from sled import Sled
from small_agents import small

import surefoot as sf
from surefoot.checks import verdicts
from surefoot.core.errors import SurefootWarning
from surefoot.engines.jax.warp import WarpTaskSource
from surefoot.envs import request
from surefoot.tasks.prepared import PreparedTask
from surefoot.tasks.randomization import FIELDS, Randomizer

pytestmark = pytest.mark.slow
close = torch.testing.assert_close


def motion(env, steps=15):
    env.reset(seed=0)
    return env.rollout(steps, lambda obs: zeros(env) + 0.8).final_obs


class Doubling(Sled):
    """Doubles one field, and feels the floor."""

    which = -1

    def randomization(self, sim):
        return {x: sim.parameter(x) * (1 + (self.which == i)) for i, x in enumerate(FIELDS)}

    def observe(self, sim, memory):
        return super().observe(sim, memory) | {"force": sim.cfrc_ext[:, 1, 3:] / 100}


def test_a_task_moves_as_in_c_mujoco_whichever_field_is_drawn():
    warp, native = (sf.make(Doubling, 2, engine=x, randomize=True) for x in ("warp", "native"))
    assert warp.engine == "warp"
    for index, field in enumerate(["nothing", *FIELDS], -1):
        warp.set_attr("which", index)
        native.set_attr("which", index)
        close(motion(warp), motion(native), atol=3e-3, rtol=1e-3, msg=lambda x, f=field: f + x)


def test_it_keeps_the_env_rules_and_a_run_resumes_exactly():
    how = {"body_mass": sf.Scale(0.5, 2)}
    env = sf.make(Sled(spread=0.01), 3, engine="warp", randomize=how, seed=0, max_episode_steps=4)
    sf.testing.check_env(env, steps=12)
    assert len(env.rollout(12).obs["mass"][..., 0].unique()) >= 9
    assert env.mujoco(2)[0].body_mass[1] == pytest.approx(env.drawn()["body_mass"][2, 1].item())
    agent = small("PPO", env).learn(48)
    agent.save("agent.safetensors")
    unbroken = weights(agent.learn(48))
    assert_same(weights(sf.load("agent.safetensors", env).learn(48)), unbroken)


def test_a_joystick_stands_as_in_c_mujoco_and_walks_off_with_its_draws():
    task = sf.robots.Joystick(quadruped(), PAWS, command=(0, 0, 0))
    heights = []
    for engine in ("warp", "native"):
        env = sf.make(task, 2, engine=engine, seed=0, randomize=True)
        assert not env.rollout(25, lambda obs, env=env: zeros(env)).done.any()
        heights.append(env.mujoco()[1].qpos[2])
    assert heights[0] == pytest.approx(heights[1], abs=0.02)


def test_the_check_passes_warp_and_would_catch_it_out(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiled = PreparedTask(Doubling())
    randomizer = Randomizer({"body_mass": sf.Scale(0.5, 2)}, compiled.model, "warp")
    source = WarpTaskSource(compiled, randomizer, 1)
    assert verdicts.difference(source.engine_check(()), "Sled") is None
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    source._mjx_model = source._mjx_model.replace(dof_damping=3 * source._mjx_model.dof_damping)
    assert "joint 'swing'" in verdicts.difference(source.engine_check(()), "Sled")


@pytest.mark.parametrize(
    ("size", "said"), [("nconmax", "contacts.*nconmax"), ("njmax", "constraints.*njmax")]
)
def test_what_overflows_is_warned_of_and_never_learnt_from(size, said):
    task = Sled()
    task.model.body("sled").add_geom(size=[0.1, 0, 0], pos=[0.3, 0, 0], conaffinity=0)
    setattr(task.model, size, 1)
    env = sf.make(task, 2, engine="warp")
    env.reset()
    with pytest.warns(SurefootWarning) as caught:
        step = env.step(zeros(env))
    assert any(re.search(said, str(x.message)) for x in caught)
    assert step.info["diverged"].all() and step.truncated.all() and not step.reward.any()


def test_auto_never_takes_it_and_it_has_no_gradients(monkeypatch):
    monkeypatch.setattr(request, "jax_has_gpu", lambda: True)
    assert sf.make(Sled).engine == "jax"
    with pytest.raises(sf.ConfigError, match="needs the 'jax' engine"):
        sf.make(Sled, engine="warp", requires_grad=True)


def test_playground_steps_on_warp_as_it_does_on_mjx():
    made = [
        sf.make("playground/CartpoleSwingup", 3, seed=0, max_episode_steps=5, env_kwargs=options)
        for options in ({"impl": "warp"}, {"impl": "jax"})
    ]
    close(*map(motion, made), atol=1e-4, rtol=1e-4)
    sf.testing.check_env(made[0], steps=8)
