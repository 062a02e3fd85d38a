"""A setting, a network or a metric that an agent accepts has an effect, or is refused."""

import copy
import dataclasses

import pytest
import torch
from helpers import assert_same, weights
from small_agents import small
from torch import nn

import surefoot as sf


def pendulums():
    return sf.make("Pendulum-v1", 4, seed=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(sf.AgentConfig):
    bonus: float = 0.0
    late: float = 0.0
    in_init: float = 0.0
    left_alone: tuple[int, ...] = dataclasses.field(default_factory=tuple)


class Plain(sf.Agent[Settings]):
    def __init__(self, env, config):
        super().__init__(env, config)
        self.offset = config.in_init

    def build(self, networks):
        self.policy = sf.nn.mlp(3, self.config.net_arch, 1)

    def iterate(self):
        self.collect(1)
        return {"late": self.config.late if self.steps > 40 else 0}


def change(agent, **settings):
    agent.config = dataclasses.replace(agent.config, **settings)


def test_a_users_algorithm_is_told_once_of_what_it_has_not_read():
    agent = Plain(pendulums(), Settings(net_arch=(4,), late=1, in_init=1, bonus=1))
    with pytest.warns(sf.SurefootWarning, match="not read bonus") as caught:
        agent.learn(80).learn(8)
    assert len(caught) == 1
    small("SAC", pendulums(), tau=0.1).learn(16)

    class Copying(Plain):
        def build(self, networks):
            super().build(networks)
            self.options = dict(vars(self.config))

    agent = Copying(pendulums(), Settings(bonus=1, reward_scale=2)).learn(8)
    with pytest.raises(sf.ConfigError, match="bonus cannot change"):
        change(agent, bonus=2)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("PPO", {"desired_kl": 0.1}),
        ("PPO", {"schedule_steps": 1000}),
        ("PPO", {"sequence_length": 4}),
        ("PPO", {"stagger_steps": 9}),
        ("SAC", {"log_std_init": -1}),
        ("SAC", {"ent_coef": 0.1, "ent_coef_init": 0.5}),
        ("SAC", {"her_goals": 2}),
        ("XQC", {"activation": "elu"}),
        ("DQN", {"critic_net_arch": (8,)}),
        ("Distill", {"gamma": 0.5}),
    ],
)
def test_a_setting_that_needs_another_is_refused_before_any_step(name, setting):
    agent = small(name, sf.make("CartPole-v1" if name == "DQN" else "Pendulum-v1"), **setting)
    with pytest.raises(sf.ConfigError, match=f"{list(setting)[-1]}=.*no effect"):
        agent.learn(64)
    assert agent.steps == 0


def test_a_recipes_value_is_never_refused_nor_one_that_a_subclass_uses():
    class Steered(sf.PPO):
        def iterate(self):
            return super().iterate() | {"wanted": self.config.desired_kl}

    assert Steered(pendulums(), sf.PPOConfig(n_steps=4, desired_kl=0.1)).learn(1).steps == 16
    tuned = sf.PPO(pendulums()).config
    assert tuned.sde_sample_freq == 4
    assert sf.PPO(pendulums(), dataclasses.replace(tuned, use_sde=False, n_steps=4)).learn(1).steps


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("PPO", {"net_arch": (8,)}),
        ("PPO", {"activation": "relu"}),
        ("PPO", {"normalize_observations": False}),
        ("PPO", {"log_std_init": -1}),
        ("PPO", {"ortho_init": False}),
        ("PPO", {"optimizer": "soap"}),
        ("PPO", {"desired_kl": 0.1}),
        ("SAC", {"buffer_size": 200}),
        ("SAC", {"n_steps": 3}),
        ("SAC", {"normalize_rewards": True}),
        ("SAC", {"n_critics": 3}),
        ("Sunrise", {"n_members": 2}),
        ("XQC", {"largest_value": 9}),
        ("Distill", {"teacher": "elsewhere"}),
    ],
)
def test_a_change_that_cannot_take_effect_is_refused_at_once(name, setting):
    agent = small(name, pendulums())
    for steps in (0, 32):
        before = agent.learn(steps).config
        with pytest.raises(sf.ConfigError, match=next(iter(setting))):
            change(agent, **setting)
        assert agent.config is before


@pytest.mark.parametrize(
    ("name", "start", "setting"),
    [
        ("PPO", {}, {"gamma": 0.5, "max_grad_norm": None, "clip_range": 0.01, "n_steps": 4}),
        ("PPO", {"lr_schedule": "adaptive"}, {"learning_rate": 0.01}),
        ("SAC", {}, {"gamma": 0.5, "max_grad_norm": 0.01, "batch_size": 8, "learning_rate": 0.01}),
        ("XQC", {}, {"gamma": 0.5}),
    ],
)
def test_an_accepted_change_has_its_whole_effect(name, start, setting):
    agent, born = small(name, pendulums(), **start), small(name, pendulums(), **start, **setting)
    old = agent.config
    change(agent, **setting)
    assert_same(weights(agent.learn(48)), weights(born.learn(48)))
    agent.config = old
    agent.save("agent")
    assert_same(weights(sf.load("agent").learn(32)), weights(agent.learn(32)))
    assert not torch.equal(agent.predict(torch.ones(3)), born.learn(32).predict(torch.ones(3)))


def test_a_setting_that_is_put_on_the_agent_itself_is_refused():
    agent = small("PPO", pendulums())
    agent.note = "mine"
    with pytest.raises(sf.ConfigError, match=r"agent\.gamma is no setting"):
        agent.gamma = 0.5
    with pytest.raises(sf.ConfigError, match="must be a PPOConfig"):
        agent.config = sf.SACConfig()


def test_a_default_that_dataclass_does_not_see_is_refused():
    class Undecorated(sf.PPOConfig):
        gamma: float = 0.5

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Unannotated(sf.PPOConfig):
        gamma = 0.5

    for cls in (Undecorated, Unannotated):
        with pytest.raises(sf.ConfigError, match=f"gamma in the body of {cls.__name__}"):
            sf.PPO(pendulums(), cls())


def test_a_subclass_of_the_config_is_saved_and_loaded():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Bonus(sf.PPOConfig):
        bonus: tuple[float, ...] = (0.0,)

    class Mine(sf.PPO):
        def iterate(self):
            return super().iterate() | {"bonus": self.config.bonus[0]}

    agent = Mine(pendulums(), Bonus(n_steps=4, bonus=(2.5,))).learn(16)
    agent.save("agent")
    loaded = sf.load("agent")
    assert loaded.config == agent.config

    assert_same(weights(loaded.learn(16)), weights(agent.learn(16)))


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("DQN", "noise_repeat"),
        ("XQC", "noise_repeat"),
        ("XQC", "n_atoms"),
        ("Sunrise", "n_candidates"),
        ("Sunrise", "n_members"),
        ("PPO", "stagger_steps"),
    ],
)
def test_an_absurd_size_is_refused(name, setting):
    with pytest.raises((sf.ConfigError, sf.TooLargeError)):
        small(name, sf.make("CartPole-v1") if name == "DQN" else pendulums(), **{setting: 10**12})


class Quiet(sf.Agent):
    """Learns from a copy of the actor's network, and returns `metrics`."""

    metrics = property(lambda self: {})

    def build(self, networks):
        self.policy = copy.deepcopy(networks.get("actor", nn.Linear(3, 1)))
        self.optimizer = sf.nn.Adam(self.policy.parameters(), 0.1)

    def iterate(self):
        self.optimizer.minimize(self.policy(self.collect(1).obs).sum())
        return self.metrics


def test_a_rate_that_only_build_reads_reaches_its_optimiser():
    class Rated(Quiet):
        def build(self, networks):
            self.policy = nn.Linear(3, 1)
            self.optimizer = sf.nn.Adam(self.policy.parameters(), self.config.learning_rate)

    agent = Rated(pendulums()).learn(4)
    change(agent, learning_rate=0.25)
    assert agent.optimizer.lr == 0.25


def test_a_network_that_is_left_unused_is_refused():
    with pytest.raises(sf.ConfigError, match="'critic' has no effect"):
        Quiet(pendulums(), networks={"actor": nn.Linear(3, 1), "critic": nn.Linear(3, 1)})


def test_an_algorithms_own_modules_train_in_iterate_unless_build_says_otherwise():
    class WithTarget(Quiet):
        metrics = property(lambda self: {"own": self.own.training, "kept": self.kept.training})

        def build(self, networks):
            super().build(networks)
            self.own, self.kept = nn.BatchNorm1d(3), nn.BatchNorm1d(3).eval()

    WithTarget(pendulums()).learn(4, (rows := []).append)
    assert (rows[0]["own"], rows[0]["kept"]) == (1, 0)


def test_a_metric_that_would_be_lost_is_refused(monkeypatch):
    for metrics, message in [
        ({"diverged": 1.0}, "returns 'diverged'"),
        ({"loss": {"a": 1}}, "'loss' must be a number"),
        (None, "a dict"),
    ]:
        monkeypatch.setattr(Quiet, "metrics", metrics)
        with pytest.raises(sf.ConfigError, match=message):
            Quiet(pendulums()).learn(4)


@pytest.mark.filterwarnings("ignore:An update was left out")
def test_learning_stops_when_every_update_is_left_out():
    agent = Quiet(pendulums()).learn(8)
    agent.policy.register_forward_hook(lambda module, inputs, output: output * torch.nan)
    with pytest.raises(sf.ConfigError, match=r"in a row.*not finite"):
        agent.learn(4000)
    assert agent.steps == 8 + 4 * 51


@pytest.mark.slow
def test_torch_compile_captures_and_guards_the_settings_that_a_function_reads():
    class Captured(Plain):
        def scaled(self, x):
            return x * self.config.bonus

        def iterate(self):
            self.collect(1)
            scaled = torch.compile(self.scaled, backend="eager", fullgraph=True, dynamic=False)
            return {"scaled": scaled(torch.ones(()))}

    agent, seen = Captured(pendulums(), Settings(bonus=2)), []
    agent.learn(8, seen.append)
    agent.config = dataclasses.replace(agent.config, bonus=3)
    agent.learn(8, seen.append)
    assert [metrics["scaled"] for metrics in seen] == [2, 2, 3, 3]
