"""Brax's and Playground's own envs: each backend once, on its smallest model."""

import copy
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import assert_same
from jax_doubles import Pendulum
from sled import MJCF
from small_agents import small

import surefoot as sf
from surefoot.bridge import jax_setup
from surefoot.envs import catalog
from surefoot.tasks.randomization import Randomizer


@pytest.fixture(scope="module")
def brax():
    return jax_setup.import_simulator("brax.envs")


def assert_gradients_match_finite_differences(env):
    def total(actions):
        env.reset(seed=0)
        return sum(env.step(x.expand(env.num_envs, 1)).final_obs[0].sum() for x in actions)

    actions = torch.tensor([[-0.1], [0.1]], requires_grad=True)
    (found,) = torch.autograd.grad(total(actions), actions)
    with torch.no_grad():
        nudges = 0.05 * torch.eye(2)[..., None]
        expected = torch.stack([total(actions + x) - total(actions - x) for x in nudges]) / 0.1
    assert expected.abs().min() > 1e-2 and env.check()["bad_gradients"] == 0
    torch.testing.assert_close(found[:, 0], expected, rtol=0.03, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["generalized", "spring", "positional"])
def test_gradients_match_finite_differences(backend):
    env = sf.make("brax/inverted_pendulum", requires_grad=True, env_kwargs={"backend": backend})
    assert_gradients_match_finite_differences(env)


@pytest.fixture(scope="module")
def reacher(brax):
    """In the wrappers that a user of Brax would have, and with its gears doubled."""
    with jax_setup.quietly():
        source = brax.create("reacher", episode_length=3, batch_size=8, backend="spring")
    return source, sf.make(source, 2, seed=0, randomize={"actuator_gear": sf.Scale(2, 2)})


@pytest.mark.slow
def test_reacher_starts_ten_episodes_from_ten_places_and_a_users_wrappers_come_off(brax, reacher):
    source, env = reacher
    env.reset(seed=0)
    starts = env.rollout(15).obs[::3].flatten(0, 1)
    assert len(starts.unique(dim=0)) == 10
    env.reset(seed=0)
    assert_same(env.rollout(15).obs[::3].flatten(0, 1), starts)
    assert env.render(1).std() > 5
    with pytest.raises(sf.ConfigError, match="EpisodeWrapper"):
        sf.make(brax.training.EpisodeWrapper(source.unwrapped, 10, action_repeat=2))


@pytest.mark.slow
def test_draws_start_from_the_values_that_the_env_steps_with_and_not_from_its_file(reacher):
    source, env = reacher
    assert source.sys.mj_model.actuator_gear[0, 0] == 200  # which the spring backend lowers to 25
    assert env.drawn()["actuator_gear"][0, :, 0].tolist() == [50, 50]


@pytest.mark.slow
def test_draws_that_a_closure_hides_from_the_step_are_refused(reacher):
    source = copy.copy(reacher[0].unwrapped)
    step = source.step
    source.step = lambda state, action: step(state, action)
    with pytest.raises(sf.ConfigError, match="actuator_gear has no effect"):
        sf.make(source, randomize={"actuator_gear": sf.Scale(2, 2)})


@pytest.mark.slow
def test_a_model_that_draws_would_overwrite_cannot_be_set(reacher):
    source, env = reacher
    with pytest.raises(sf.ConfigError, match="sys is fixed"):
        env.set_attr("sys", source.sys.replace(gravity=jnp.ones(3)))


@pytest.mark.slow
def test_ppo_runs_on_braxs_mjx_backend_where_a_fall_is_no_time_out():
    env, rows = sf.make("brax/inverted_pendulum", 4, seed=0, env_kwargs={"backend": "mjx"}), []
    small("PPO", env).learn(160, rows.append)
    assert 2 < rows[-1]["episode_length"] == rows[-1]["episode_return"] < 40
    falls = env.rollout(40)  # Brax flags each as a time-out, which would make it cost nothing
    assert falls.terminated.any() and not falls.truncated.any()


def test_a_users_registered_env_has_a_name(brax):
    brax.register_environment("mine", Pendulum)
    small("PPO", sf.make("brax/mine", 4)).learn(1).save("agent")
    assert sf.load("agent").learn(1).steps == 64
    del brax._envs["mine"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["generalized", "spring", "positional"])
def test_every_field_that_a_brax_backend_accepts_changes_the_motion(brax, backend, monkeypatch):
    from brax.envs.base import PipelineEnv, State
    from brax.io import mjcf

    class Sled(PipelineEnv):
        def reset(self, key):
            return State(self.pipeline_init(self.sys.init_q, jnp.zeros(3)), jnp.zeros(6), 0.0, 0.0)

        def step(self, state, action):
            moved = self.pipeline_step(state.pipeline_state, action)
            return state.replace(pipeline_state=moved, obs=jnp.concatenate([moved.q, moved.qd]))

    with jax_setup.quietly():
        source = Sled(mjcf.loads(MJCF.format(mass=1, iterations=8)), backend, n_frames=2)

    with pytest.raises(sf.ConfigError, match=f"{backend} would ignore it") as refusal:
        sf.make(source, randomize={"actuator_gainprm": sf.Scale(1, 2)})
    fields = str(refusal.value).partition("Choose from: ")[2].removesuffix(".").split(", ")

    def double_one_field_or_none(self, sim):
        which = (sim.random.uniform()[0] * (len(fields) + 1)).astype(int)
        return {name: sim.parameter(name) * (1 + (which == i)) for i, name in enumerate(fields)}

    monkeypatch.setattr(Randomizer, "_follow_plan", double_one_field_or_none)
    # Its few samples would miss some fields.
    monkeypatch.setattr("surefoot.engines.jax.brax_style.check_randomizer", lambda _: None)
    env = sf.make(source, 64, seed=0, randomize={field: sf.Scale(1, 2) for field in fields})
    sizes = torch.stack([env.drawn()[field].flatten(1).abs().sum(1) for field in fields])
    doubled = sizes > sizes.amin(1, keepdim=True)
    moved = env.rollout(12, lambda obs: torch.full((64, 2), 0.8)).final_obs
    effect = (moved - moved[:, ~doubled.any(0)][:, :1]).abs().amax((0, 2))
    ignored = [
        field for field, slots in zip(fields, doubled, strict=True) if effect[slots].min() < 1e-3
    ]
    assert not ignored and {"body_mass", "geom_friction"} <= set(fields)


@pytest.mark.slow
def test_playground_has_gradients_takes_both_kinds_of_randomization_and_is_left_as_it_was():
    source = catalog.build_jax_env("playground/CartpoleSwingup", {})
    nominal, before = np.array(source.mjx_model.body_mass), dict(vars(source))

    def heavier(model, keys):
        masses = model.body_mass * jnp.arange(1, len(keys) + 1)[:, None]
        axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
        return model.tree_replace({"body_mass": masses}), axes

    def speeds(env):
        env.reset(seed=0)
        return env.rollout(4, lambda obs: torch.ones(2, 1)).final_obs[1::2, :, 3]

    with jax.checking_leaks():
        sf.make(source, 2, randomize=heavier)
        env = sf.make(source, 2, randomize={"body_mass": sf.Scale(2, 2)}, max_episode_steps=2)
    fixed = sf.make(source, 2, randomize=heavier, max_episode_steps=2, requires_grad=True)
    assert_gradients_match_finite_differences(fixed)
    once, each = speeds(fixed), speeds(env)
    assert (once[:, 0] > 1.5 * once[:, 1]).all()
    torch.testing.assert_close(once[:, 1], each[:, 1], atol=1e-4, rtol=0)
    assert env.render().std() > 5
    for doubled in (fixed, env):
        model, data = doubled.mujoco(1)
        assert model.body_mass == pytest.approx(2 * nominal)
        assert data.qvel == pytest.approx(doubled.observe()[1, 3:].numpy())
    assert (
        all(vars(source)[key] is value for key, value in before.items())
        and (source.mjx_model.body_mass == nominal).all()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("brax/hoper", {}, "Did you mean 'brax/hopper'"),
        ("brax/hopper", {"env_kwargs": {"backend": "sprung"}}, "Did you mean 'spring'"),
        ("brax/hopper", {"engine": "native"}, "engine='jax'"),
        ("playground/CartpoleSwingup", {"env_kwargs": {"episode_lenght": 1}}, "episode_lenght"),
        (
            "playground/CartpoleSwingup",
            {"env_kwargs": {"impl": "warp"}, "requires_grad": True},
            'Warp.*"impl": "jax"',
        ),
        (
            "brax/inverted_pendulum",
            {"env_kwargs": {"backend": "mjx"}, "requires_grad": True},
            r"opt\.iterations=100",
        ),
    ],
)
def test_make_explains_bad_input(task, options, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.make(task, **options)


def test_assets_that_cannot_be_fetched_fail_in_make(monkeypatch, tmp_path):
    def offline(*args):
        raise subprocess.CalledProcessError(128, ["git", "clone"])

    assets = jax_setup.import_simulator("mujoco_playground._src.mjx_env")
    monkeypatch.setattr(assets, "_clone_with_progress", offline)
    monkeypatch.setattr(assets, "EXTERNAL_DEPS_PATH", tmp_path)
    monkeypatch.setattr(assets, "MENAGERIE_PATH", tmp_path / "menagerie")
    with pytest.raises(sf.DependencyError, match=r"could not be fetched.*copy that repository"):
        sf.make("playground/Go1JoystickFlatTerrain")
