"""Domain randomization, on `native` and on MJX."""

import jax
import pytest
import torch
from helpers import assert_same
from sled import Sled
from small_agents import small

import surefoot as sf
from surefoot.tasks.randomization import FIELDS

close = torch.testing.assert_close
ENGINES = ["native", "jax"]


def motion(env, steps=15):
    env.reset(seed=0)
    return env.rollout(steps, lambda obs: torch.full((env.num_envs, 2), 0.8)).final_obs["state"]


class DoublingOneField(Sled):
    which = -1

    def randomization(self, sim):
        return {
            name: sim.parameter(name) * (1 + (self.which == i)) for i, name in enumerate(FIELDS)
        }


@pytest.mark.slow
def test_every_accepted_field_changes_the_motion_alike_on_both_engines():
    nominal = motion(sf.make(Sled(), engine="native"))
    mjx = sf.make(DoublingOneField(), engine="jax", randomize=True)
    for index, field in enumerate(FIELDS):
        changed = motion(sf.make(Sled(), engine="native", randomize={field: sf.Scale(2, 2)}))
        assert (changed - nominal).abs().max() > 0.01, field
        mjx.set_attr("which", index)
        close(motion(mjx), changed, atol=3e-3, rtol=1e-3, msg=field)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_a_doubled_mass_moves_as_one_compiled_so_however_often_it_is_redrawn(engine):
    task = Sled()
    env = sf.make(
        task,
        engine=engine,
        randomize={"body_mass": sf.Scale(2, 2, names=["sled"])},
        max_episode_steps=15,
    )
    for _ in range(100):
        env.reset()
    tolerance = 0 if engine == "native" else 5e-4
    close(motion(env), motion(sf.make(Sled(mass=2), engine="native")), atol=tolerance, rtol=0)
    assert env.drawn()["body_mass"].tolist() == [[0, 2, 0.5]] and env.observe()[
        "mass"
    ].tolist() == [[2, 0.5]]
    assert task.model.body("sled").mass == 1


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_draws_are_fresh_for_each_slot_and_episode_and_resume_exactly(engine):
    def make(seed):
        how = {
            "body_mass": sf.Scale(0.5, 2, shared=True),
            "geom_friction": sf.Uniform(0.2, 0.4, names="runner", column=0),
        }
        return sf.make(
            Sled(spread=0.1), 3, engine=engine, randomize=how, seed=seed, max_episode_steps=4
        )

    env, other = make(0), make(1)
    with jax.checking_leaks():
        masses = env.rollout(14).obs["mass"]
    assert len(masses[..., 0].unique()) == 3 * 4 and (masses[0] == masses[3]).all()
    close(masses[..., 0], 2 * masses[..., 1])
    friction = env.drawn()["geom_friction"]
    assert (friction != friction[0]).any(0).nonzero().tolist() == [[1, 0]]
    other.load_state_dict(env.state_dict())
    assert_same(other.rollout(9), env.rollout(9))
    for name in ("PPO", "SAC"):  # then train, evaluate and wrap the same object again
        agent = small(name, env).learn(48)
        assert len(sf.evaluate(agent, sf.transforms.TimeLimit(env, 2), 3).returns) == 3
    before = motion(env, 3)
    env.set_attr("wind", 50.0)
    assert (motion(env, 3)[-1, :, 3] > before[-1, :, 3] + 0.1).all()


@pytest.mark.slow
def test_randomization_is_saved_with_a_named_env():
    env = sf.make("Hopper-v5", 4, seed=0, randomize={"body_mass": sf.Scale(0.5, 2, names=["foot"])})
    agent = small("PPO", env)
    sf.train(agent, 32, "run", progress=False)
    assert_same(sf.load("run").env.rollout(40), env.rollout(40))


@pytest.mark.parametrize(
    ("randomize", "message"),
    [
        ({"body_mas": sf.Scale(1, 2)}, "Did you mean 'body_mass'"),
        ({"geom_size": sf.Scale(1, 2)}, "would ignore it or get it wrong"),
        ({"body_mass": sf.Scale(1, 2, names=["slid"])}, "no body 'slid'. Did you mean 'sled'"),
        ({"body_mass": sf.Offset(-1, 1)}, "above 0"),
        ({"body_mass": sf.Scale(1, 2, column=0)}, "no columns"),
        ({"body_mass": (0.8, 1.2)}, r"sf\.Scale\(0\.8, 1\.2\)"),
        ({"geom_friction": sf.Scale(1, 2, column=2)}, "would change nothing"),
        ({"actuator_biasprm": sf.Offset(1, 2, names=["push"])}, "would change nothing"),
        ({"dof_damping": sf.Scale(1, 2, names=["x"])}, "Use Offset or Uniform"),
        (True, "no randomization of its own"),
    ],
)
def test_randomization_that_would_not_work_is_refused(randomize, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.make(Sled(), randomize=randomize)


@pytest.mark.parametrize(
    ("change", "engine", "randomize", "message"),
    [
        ("floor", "native", {"geom_friction": sf.Scale(1, 2, names=["runner"])}, "priority"),
        (None, "jax", {"dof_frictionloss": sf.Uniform(1, 2)}, "some frictionloss"),
    ],
)
def test_draws_that_the_physics_would_not_read_are_refused(change, engine, randomize, message):
    task = Sled()
    if change:
        task.model.geom(change).priority = 1
    with pytest.raises(sf.ConfigError, match=message):
        sf.make(task, engine=engine, randomize=randomize)
