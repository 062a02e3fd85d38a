"""Recurrent PPO: what it remembers, what it forgets, and that all who act for it agree."""

import numpy as np
import onnxruntime
import pytest
import torch
from doubles import Faulty, Match, counters
from forgetful import Cue
from helpers import assert_same, weights
from jax_doubles import Pendulum
from legged import Dog
from puck import Puck
from small_agents import small
from twins import Twins

import surefoot as sf
from surefoot.deploy.viewer.player import Player

CELLS = pytest.mark.parametrize("cell", ["gru", "lstm"])


def recurrent(env, cell="gru", **settings):
    return small("PPO", env, recurrent=cell, recurrent_size=8, **settings)


def blank(rollout):
    """`[T, N]`: where the networks acted on a state of zeros. Actor and critic must agree."""
    actor, critic = ((x == 0).all(2) for x in rollout.extras["states"].values())
    assert_same(actor, critic)
    return actor


def rollouts_of(agent):
    seen, collect = [], agent.collect
    agent.collect = lambda *given: seen.append(collect(*given)) or seen[-1]
    return seen


@pytest.mark.filterwarnings("ignore:The simulation of")
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: sf.make(counters(3, 5, None), seed=0), {}),
        (lambda: sf.make(counters(3, None), max_episode_steps=5, seed=0), {}),
        (lambda: sf.transforms.TimeLimit(sf.make(counters(3, None), seed=0), 4), {}),
        (lambda: sf.make([lambda: Faulty(0, "nan"), lambda: Faulty(1)], seed=0), {}),
        (lambda: sf.make(counters(None, None, None, None), seed=0), {"stagger_steps": 32}),
    ],
    ids=["termination", "truncation", "transform", "divergence", "stagger"],
)
def test_state_is_cleared_for_exactly_the_slots_that_restart(make, settings):
    agent = recurrent(make(), **settings)
    seen = rollouts_of(agent)
    agent.learn(4 * 8 * agent.num_envs)
    first_steps = torch.cat([x.info["step_count"] == 1 for x in seen])
    assert first_steps[1:].any() and not first_steps[1:].all(1).all()
    assert_same(torch.cat([blank(x) for x in seen]), first_steps)


def test_a_reset_from_outside_clears_its_slots_even_across_a_checkpoint():
    agent = recurrent(sf.make("Pendulum-v1", 3, seed=0)).learn(24)
    agent.env.reset(mask=np.array([False, True, False]))
    agent.save("agent")
    for going_on in (agent, sf.load("agent")):
        seen = rollouts_of(going_on)
        going_on.learn(24)
        assert blank(seen[0]).nonzero().tolist() == [[0, 1]]


@CELLS
@pytest.mark.parametrize("robot", [False, True])
def test_the_first_minibatch_has_a_ratio_of_one(cell, robot):
    env = sf.make(Dog() if robot else Cue, 4, seed=0, max_episode_steps=3)
    more = {"symmetry": True, "use_sde": True, "actor_keys": ["state"]} if robot else {}
    agent = recurrent(env, cell, sequence_length=4, ortho_init=False, **more).learn(64)
    rollout = agent._collect()
    data = agent._training_batch(rollout)
    rows = agent._recurrence.minibatches(rollout.done, 32)[0]
    assert data.done[rows][:-1].any() and data.states["actor"][rows[0]].any()
    batch = sf.tree.map(lambda x: x[rows.ravel()], data)
    seen = agent._recurrence.recall_minibatch(batch.obs, batch.states, batch.done)
    torch.testing.assert_close(agent.critic(seen["critic"]), batch.value)
    log_prob = agent.policy.actor(seen["actor"]).log_prob(batch.action)
    torch.testing.assert_close(log_prob, batch.log_prob, atol=1e-4, rtol=0)
    terms = agent._minimize(data, rows, 0.2)
    assert terms["approx_kl"].abs() < 1e-7 and terms["clip_fraction"] == 0


def test_a_pass_takes_each_step_once_in_sequences_of_one_slot():
    memory = sf.nn.Recurrent(sf.nn.Encoder(Cue.observation_space), "gru", 5)
    recurrence = sf.nn.Recurrence({"actor": memory}, num_envs=3, n_steps=8, length=4)
    parts = recurrence.minibatches(torch.zeros(8, 3, dtype=torch.bool), 16)
    assert [tuple(x.shape) for x in parts] == [(4, 4), (4, 2)]
    rows = torch.cat(parts, 1)
    assert sorted(rows.ravel().tolist()) == list(range(24)) and (rows.diff(dim=0) == 3).all()


@CELLS
def test_a_truncated_episode_is_bootstrapped_with_the_state_that_it_had(cell):
    env = sf.make(counters(None, 3), max_episode_steps=3, seed=0)
    env.set_attr("pay", 0.0)
    plain = {"normalize_observations": False, "normalize_rewards": False}
    agent = recurrent(env, cell, gamma=0.9, **plain)
    with agent.inference():
        rollout = agent._collect()
        target = agent._training_batch(rollout).target.view(8, 2)
        memory, state = agent.critic[0], torch.zeros(2, 8 if cell == "gru" else 16)
        forgotten = agent.critic(memory.recall(rollout.final_obs[5], state)[0])
        for obs in [*rollout.obs[3:6], rollout.final_obs[5]]:
            recalled, state = memory.recall(obs, state)
        value = agent.critic(recalled)
    assert target[5].tolist() == pytest.approx([0.9 * value[0].item(), 0], abs=1e-6)
    assert abs(value[0] - forgotten[0]) > 1e-3


@CELLS
def test_the_cells_are_pytorchs(cell):
    ours = sf.nn.Recurrent(sf.nn.Encoder(Cue.observation_space["seen"]), cell, 5)
    theirs = {"gru": torch.nn.GRU, "lstm": torch.nn.LSTM}[cell](2, 5)
    for short, layer in [("ih", ours.from_input), ("hh", ours.from_state)]:
        for name, value in layer.named_parameters():
            theirs.get_parameter(f"{name}_{short}_l0").data.copy_(value)
    obs, never = torch.randn(6, 3, 2), torch.zeros(6, 3, dtype=torch.bool)
    features = ours(ours.recall(obs.flatten(0, 1), ours.initial_state(3), never)[0])
    torch.testing.assert_close(features.view(6, 3, 7), torch.cat([obs, theirs(obs)[0]], 2))


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "continuous"), [("gru", False), ("lstm", True), (None, False)])
def test_a_task_that_needs_memory_is_learnt_only_with_one(cell, continuous):
    env = sf.make(lambda: Cue(continuous), 32, seed=0)
    settings = {"n_steps": 16, "batch_size": 128, "n_epochs": 4, "learning_rate": 5e-3}
    sees = {"actor_keys": ["seen"], "critic_keys": ["seen", "secret"]}
    agent = small("PPO", env, recurrent=cell, **settings, **sees).learn(10_000)
    score = sf.evaluate(agent, env, 320).mean
    assert score > 0.95 if cell else score < 0.6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("actions", "observations"),
    [("discrete", "image"), ("multidiscrete", "dict"), ("multibinary", "dict"), ("box", "image")],
)
def test_it_trains_in_every_kind_of_space_on_a_device(actions, observations):
    device = sf.testing.simulated_accelerator()
    agent = recurrent(sf.make(lambda: Match(actions, observations), 4, seed=0), device=device)
    before = agent.policy.actor.encoder.from_input.weight.clone()
    agent.learn(64)
    assert not torch.equal(before.cpu(), agent.policy.actor.encoder.from_input.weight.cpu())
    assert len(sf.evaluate(agent, agent.env, 4).returns) == 4


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["serial", "parallel", "native", "jax"])
def test_resuming_is_exact(engine):
    def make():
        source = Pendulum() if engine == "jax" else "Hopper-v5"
        return sf.make(source, 4, engine=engine, seed=0, max_episode_steps=13)

    with make() as env, make() as other:
        agent = recurrent(env, "lstm").learn(96)
        agent.save("agent")
        assert_same(weights(sf.load("agent", other).learn(96)), weights(agent.learn(96)))


@pytest.mark.slow
def test_compiled_with_symmetry_and_soap_it_learns_what_it_does_eagerly_and_resumes(capsys):
    def twins():
        return sf.make(Twins(), 4, seed=0, max_episode_steps=3)

    settings = {"n_steps": 4, "n_epochs": 3, "symmetry": True, "optimizer": "soap"}
    settings |= {"net_arch": (), "sequence_length": 2}  # less for the C++ compiler to build
    eager = recurrent(twins(), **settings).learn(16)
    compiled = recurrent(twins(), compile=True, **settings).learn(16)
    torch.testing.assert_close(weights(compiled), weights(eager), atol=1e-4, rtol=1e-4)
    compiled.learn(176).save("agent")
    assert_same(weights(sf.load("agent", twins()).learn(176)), weights(compiled.learn(176)))
    assert compiled.optimizer.aligned_at == 66
    assert "eagerly" not in capsys.readouterr().err


def lively(env, cell="lstm", **settings):
    """An agent whose actions are large, and depend on its memory."""
    return recurrent(env, cell, ortho_init=False, **settings).learn(8 * env.num_envs)


class Watched(sf.transforms.Transform):
    def __init__(self, env):
        super().__init__(env)
        self.actions = []

    def action(self, action):
        self.actions.append(action)
        return action

    def render(self, slot=0):
        return np.zeros((16, 16, 3), np.uint8)


@pytest.mark.slow
@CELLS
def test_all_that_acts_for_an_agent_acts_as_its_session_does(cell):
    def watched():
        return Watched(sf.make(Puck(steps=3), seed=0))

    agent, env = lively(sf.make(Puck(steps=3), 2, seed=0), cell), watched()
    onnx = onnxruntime.InferenceSession(sf.export(agent, "policy.onnx"))
    program = torch.export.load(sf.export(agent, "policy.pt2")).module()
    session, obs = agent.session(1), env.reset(0)
    state = agent.policy.initial_state(1)
    for _ in range(6):
        action = session(obs)
        exported = onnx.run(
            ["action", "next_memory"], {"obs": obs.numpy(), "memory": state.numpy()}
        )
        for given in (program(obs, state), tuple(map(torch.tensor, exported))):
            torch.testing.assert_close(given, (action, session.state))
        step = env.step(action)
        session.reset(step.done)
        obs, state = step.obs, session.state
    expected = torch.stack(env.actions)
    forgetful = agent.policy(env.observe(), state)[0]
    assert not state.any() and not torch.equal(expected[1], forgetful)

    def play(env):
        player = Player(agent, env, 0)
        for _ in range(6):
            player.step()

    def roll(env):
        policy = agent.session(1)
        policy(env.reset(0))  # which the rollout must clear
        env.rollout(2, policy), env.rollout(4, policy)

    for use in (
        lambda env: sf.evaluate(agent, env, 2),
        lambda env: sf.evaluate(session, env, 2),
        lambda env: sf.record_video(agent, env, "film.mp4", episodes=2),
        play,
        roll,
    ):
        use(env := watched())
        assert_same(torch.stack(env.actions), expected)


def test_a_session_answers_in_kind_and_predict_names_it():
    env = sf.make("Pendulum-v1", 2, seed=0)
    agent, obs = lively(env), env.observe()
    for misuse in (agent.predict, agent.policy, agent.policy.actor):
        with pytest.raises(sf.ConfigError, match="session"):
            misuse(obs)
    one, both = agent.session(), agent.session(2)
    for _ in range(2):
        action = one(obs[1].numpy())
        np.testing.assert_allclose(action, both(obs)[1], atol=1e-6)
    assert isinstance(action, np.ndarray) and action.shape == (1,)
    both.reset(np.array([True, False]))
    assert (both.state == 0).all(1).tolist() == [True, False]
    with pytest.raises(sf.ConfigError, match=r"agent.session\(2\)"):
        one(obs)
    with pytest.raises(sf.ConfigError, match="mask must be bool"):
        both.reset([0, 1])
    plain = small("SAC", env)
    assert_same(plain.session(2)(obs), plain.predict(obs))


@pytest.mark.parametrize("takes", ["", "seed=None", "a, b"])
def test_a_reset_that_takes_no_mask_is_left_alone(takes):
    def policy(obs):
        return torch.zeros(1, 1)

    policy.reset = eval(f"lambda {takes}: 1 / 0")
    env = sf.make("Pendulum-v1", max_episode_steps=2)
    assert env.rollout(3, policy).done.any() and sf.evaluate(policy, env, 1).lengths == [2]


@pytest.mark.slow
def test_with_symmetry_a_mirrored_history_gets_mirrored_actions():
    task = Dog()
    agent = lively(sf.make(task, 2, seed=0), symmetry=True, actor_keys=["state"])
    own, image = agent.session(2), agent.session(2)
    for obs in agent.env.rollout(5).obs["state"].numpy():
        action = own({"state": obs})
        mirrored = image({"state": np.float32(task.mirror.observation["state"](obs))})
        np.testing.assert_allclose(task.mirror.action(action), mirrored, atol=1e-5)
    assert np.abs(action - mirrored).max() > 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"sequence_length": 3}, "does not divide"), ({"n_steps": 37}, "too short")],
)
def test_sequences_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(sf.ConfigError, match=message):
        recurrent(sf.make("Pendulum-v1", 2), **settings)
