"""Domain randomization, on `native` and on MJX."""

import pytest
import torch
from helpers import assert_same
from rail import rail
from sled import Sled
from small_agents import small

import surefoot as sf
from surefoot.tasks.randomization import FIELDS

close = torch.testing.assert_close
ENGINES = ["native", "jax", "simd"]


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
def test_the_engines_agree_and_every_accepted_field_changes_the_motion_alike_on_both():
    native = sf.make(Sled(), 2, engine="native", seed=0)
    mjx = sf.make(DoublingOneField(), 2, engine="jax", randomize=True, seed=0)
    expected = native.rollout(30)
    assert expected.done.sum() == 2 and expected.obs["state"].std() > 0.1
    close(vars(mjx.rollout(30)), vars(expected), atol=2e-3, rtol=1e-3)
    nominal = motion(native)
    for index, field in enumerate(FIELDS):
        changed = motion(sf.make(Sled(), 2, engine="native", randomize={field: sf.Scale(2, 2)}))
        assert (changed - nominal).abs().max() > 0.01, field
        mjx.set_attr("which", index)
        close(motion(mjx), changed, atol=3e-3, rtol=1e-3, msg=field)


def test_a_task_with_every_field_drawn_keeps_the_contract_of_an_env():
    everything = {field: sf.Scale(0.8, 1.2) for field in FIELDS}
    sf.testing.check_env(sf.make(Sled(spread=0.1), 3, randomize=everything), 25)


def test_a_doubled_mass_moves_as_one_compiled_so_however_often_it_is_redrawn():
    task = Sled()
    how = {"body_mass": sf.Scale(2, 2, names=["sled"])}
    env = sf.make(task, engine="native", randomize=how, max_episode_steps=15)
    for _ in range(100):
        env.reset()
    assert_same(motion(env), motion(sf.make(Sled(mass=2), engine="native")))
    assert env.drawn()["body_mass"].tolist() == [[0, 2, 0.5]]
    assert env.observe()["mass"].tolist() == [[2, 0.5]]
    assert task.model.body("sled").mass == 1


def carts():
    """Two bodies that touch nothing, which MJX compiles quickly. A wind adds to their motors."""
    return rail(
        '<motor joint="x" ctrlrange="-1 1"/> <motor joint="y" ctrlrange="-1 1"/>',
        bodies="""<body><joint name="y" type="slide" axis="0 1 0"/>
            <geom size="0.1" mass="0.5" contype="0" conaffinity="0"/></body>""",
        wind=0.0,
        control=lambda self, sim, memory, action: sf.Control(action + self.wind),
        observe=lambda self, sim, memory: {
            "state": sim.qvel,
            "mass": sim.parameter("body_mass")[:, 1:],
        },
    )


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_draws_are_fresh_for_each_slot_and_episode_and_resume_exactly(engine):
    def make(seed):
        how = {
            "body_mass": sf.Scale(0.5, 2, shared=True),
            "actuator_gear": sf.Uniform(2, 4, names="second", column=0),
        }
        return sf.make(task, 3, engine=engine, randomize=how, seed=seed, max_episode_steps=4)

    task = carts()
    task.model.actuators[1].name = "second"
    env, other = make(0), make(1)
    import jax

    with jax.checking_leaks():
        masses = env.rollout(14).obs["mass"]
    assert len(masses[..., 0].unique()) == 3 * 4 and (masses[0] == masses[3]).all()
    close(masses[..., 0], 2 * masses[..., 1])
    gear = env.drawn()["actuator_gear"]
    assert (gear != gear[0]).any(0).nonzero().tolist() == [[1, 0]]
    other.load_state_dict(env.state_dict())
    assert_same(other.rollout(9), env.rollout(9))

    masses = torch.stack([env.reset()["mass"][:, 0] for _ in range(100)])
    assert 0.5 <= masses.min() < 0.6 and 1.9 < masses.max() <= 2  # each is drawn from the nominal
    assert task.model.geoms[0].mass == 1
    for name in ("PPO", "SAC"):  # then train, evaluate and wrap the same object again
        agent = small(name, env).learn(48)
        assert len(sf.evaluate(agent, sf.transforms.TimeLimit(env, 2), 3).returns) == 3
    before = motion(env, 3)
    close(before[-1, :, 0], 0.8 * 0.03 / env.drawn()["body_mass"][:, 1])
    env.set_attr("wind", -0.4)
    close(motion(env, 3), before / 2)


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
