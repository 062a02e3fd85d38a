"""`Menu` fails on any illegal action, so each test that steps it shows that none is taken."""

import functools

import numpy as np
import onnxruntime
import pytest
import torch
from own_envs import Menu

import surefoot as sf

FEW = {"num_envs": 8, "seed": 0, "stagger_steps": 5}


def first_legal(obs):
    return obs["action_mask"].argmax(1) + 2


@pytest.mark.parametrize("how", ["info", "method", "entry"])
@pytest.mark.parametrize("sizes", [None, [4, 6]])
def test_every_way_to_give_a_mask_gives_the_same_entry(how, sizes):
    with (
        sf.make(functools.partial(Menu, how, sizes), 3, seed=0, action_mask=True) as env,
        sf.make(functools.partial(Menu, "info", sizes), 3, seed=0, action_mask=True) as other,
    ):
        steps = env.rollout(40)
        assert torch.equal(steps.obs["action_mask"], other.rollout(40).obs["action_mask"])
        assert len(steps.action.unique()) == 6
        sf.testing.check_env(env)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {}),
        ("ppo", {"recurrent": "gru"}),
        ("ppo", {"env_kwargs": {"sizes": [4, 6], "how": "method"}}),
        ("dqn", {"noise_repeat": 4, "exploration_steps": 3000}),
    ],
)
@pytest.mark.slow
def test_it_learns_among_the_legal_actions(algorithm, settings):
    agent = sf.build(algorithm, Menu, **FEW, **settings).learn(6000)
    assert sf.evaluate(agent, agent.env, 40).mean > 4.5  # random legal actions get about 2
    sf.evaluate(agent, agent.env, 40, deterministic=False)


@pytest.mark.parametrize("algorithm", [sf.PPO, sf.DQN])
def test_an_envs_own_entry_is_a_mask_unasked_even_beneath_a_stack_or_out_of_sight(algorithm):
    env = sf.transforms.FrameStack(sf.make(functools.partial(Menu, "entry"), 4), 2)
    config = algorithm.Config(actor_keys=["observation"])
    agent = algorithm(env, config, seed=0).learn(1100)
    assert len(sf.evaluate(agent, env, 8).returns) == 8


@pytest.mark.parametrize("recurrent", [None, "lstm"])
def test_a_student_keeps_to_the_mask_and_a_teacher_must(recurrent):
    agent = sf.build("distill", Menu, teacher=first_legal, recurrent=recurrent, **FEW).learn(8000)
    obs = agent.env.observe()
    assert torch.equal(agent.session(8)(obs), first_legal(obs))
    with pytest.raises(sf.ConfigError, match=r"teacher.*forbids"):
        sf.build("distill", Menu, teacher=lambda obs: torch.full((8,), 2), **FEW).learn(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"), [("ppo", {}), ("ppo", {"recurrent": "gru"}), ("dqn", {})]
)
def test_an_export_takes_the_mask(algorithm, settings):
    agent = sf.build(algorithm, Menu, actor_keys=["observation"], **FEW, **settings)
    only = np.arange(6)
    obs = {"observation": np.zeros((6, 2), np.float32), "action_mask": np.eye(6, dtype=np.int8)}
    memory = {"memory": np.zeros((6, 64), np.float32)} if settings else {}
    session = onnxruntime.InferenceSession(sf.export(agent, "policy.onnx"))
    assert (session.run(None, obs | memory)[0] == only + 2).all()


def test_a_dead_end_names_its_slot_unless_the_episode_is_over():
    with sf.make([Menu, functools.partial(Menu, empty_at=5)], action_mask=True) as env:
        assert env.rollout(12).done.sum() == 4
    for step in (0, 2):
        env = sf.make([Menu, functools.partial(Menu, empty_at=step)], action_mask=True)
        with pytest.raises(sf.SimulatorError, match="slot 1 allows no action"):
            env.rollout(3)
    agent = sf.build("ppo", Menu)
    with pytest.raises(sf.SimulatorError, match="allows no action"):
        agent.predict({"observation": np.zeros(2), "action_mask": np.zeros(6)})


def test_an_illegal_action_never_reaches_the_env():
    with sf.make(Menu, action_mask=True) as env, pytest.raises(sf.ActionError, match="illegal,"):
        env.step(env.reset()["action_mask"].argmin(1) + 2)


def test_an_env_with_no_mask_or_a_wrong_one_is_refused():
    with pytest.raises(sf.SimulatorError, match="gave no mask"):
        sf.make("CartPole-v1", action_mask=True).reset()
    for name in ("Pendulum-v1", "Hopper-v5"):
        with pytest.raises(sf.ConfigError, match=r"(?i)discrete"):
            sf.make(name, action_mask=True)
    env = Menu("entry")
    env.action_space = type(env.action_space)(7)
    with pytest.raises(sf.ConfigError, match="7 flags"):
        sf.PPO(sf.make(env))


@pytest.mark.slow
def test_a_run_chooses_masks_by_itself_and_resumes_with_them():
    settings = {"seed": 0, "num_envs": 4, "n_steps": 16, "schedule_steps": 256}
    sf.train(sf.build("ppo", "Taxi-v4", **settings), 128, "run")
    resumed, whole = sf.load("run").learn(128), sf.build("ppo", "Taxi-v4", **settings).learn(256)
    assert "action_mask" in resumed.observation_space.spaces
    assert all(map(torch.equal, resumed.policy.parameters(), whole.policy.parameters()))
    with pytest.raises(sf.ConfigError, match="action_mask=True"):
        sf.evaluate(whole, sf.make("Taxi-v4"))
    assert sf.build("ppo", "Taxi-v4", action_mask=False).observation_space.n == 500


def test_an_illegal_option_has_no_chance_and_no_gradient():
    logits = torch.tensor([[50.0, -3, -3], [1, 2, 3]], requires_grad=True)
    choice = sf.nn.Categorical(logits, [3], torch.tensor([[False, True, True], [False] * 3]))
    assert choice.entropy()[0].item() == pytest.approx(np.log(2))
    (choice.log_prob(torch.tensor([[1], [0]])) + choice.entropy()).sum().backward()
    assert logits.grad.tolist() == [[0, pytest.approx(0.5), pytest.approx(-0.5)], [0, 0, 0]]
