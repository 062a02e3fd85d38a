"""A setting, a network or a metric that an agent accepts has an effect, or is warned of."""

import copy
import dataclasses

import pytest
import torch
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


def test_a_users_algorithm_is_warned_once_of_what_it_never_reads():
    changes = {"reward_scale": 100, "activation": "relu", "bonus": 1}
    agent = Plain(pendulums(), Settings(net_arch=(4,), late=1, in_init=1, **changes))
    with pytest.warns(sf.SurefootWarning) as caught:
        agent.learn(80).learn(8)
    assert len(caught) == 3
    assert all(any(f"{name}=" in str(x.message) for x in caught) for name in changes)


def test_code_that_copies_the_whole_config_has_read_every_setting():
    class Copying(Plain):
        def build(self, networks):
            super().build(networks)
            self.options = dict(vars(self.config))

    agent = Copying(pendulums(), Settings(bonus=1, reward_scale=2)).learn(8)
    agent.config = dataclasses.replace(agent.config, bonus=2)
    with pytest.warns(sf.SurefootWarning, match="bonus=2.0 since") as caught:
        agent.learn(8)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("PPO", {"desired_kl": 0.1}),
        ("PPO", {"schedule_steps": 1000}),
        ("SAC", {"log_std_init": -1}),
        ("SAC", {"ent_coef": 0.1, "ent_coef_init": 0.5}),
    ],
)
def test_a_setting_that_needs_another_is_warned_of(name, setting):
    with pytest.warns(sf.SurefootWarning, match=f"{list(setting)[-1]}=.*no effect"):
        small(name, pendulums(), **setting).learn(64)


def test_a_setting_is_not_missed_before_learning_starts_or_after_a_resume():
    small("SAC", pendulums(), tau=0.1).learn(16)
    agent = Plain(pendulums(), Settings(late=1)).learn(80)
    agent.save("agent")
    loaded = sf.load("agent")
    loaded.steps = 0
    assert loaded.learn(4).steps == 4


def test_a_replaced_config_is_warned_of_where_it_was_read_only_once():
    agent = small("PPO", pendulums()).learn(32)
    agent.config = dataclasses.replace(agent.config, max_grad_norm=0.1, clip_range=0.1)
    with pytest.warns(sf.SurefootWarning, match="max_grad_norm=0.1 since") as caught:
        agent.learn(32)
    assert len(caught) == 1


def test_saving_a_config_that_the_agent_was_not_built_with_is_warned_of():
    agent = small("PPO", pendulums()).learn(32)
    agent.config = dataclasses.replace(agent.config, activation="relu", learning_rate=0.1)
    with pytest.warns(sf.SurefootWarning, match="built with activation='tanh'") as caught:
        agent.save("agent")
    assert len(caught) == 1


def test_a_setting_that_is_put_on_the_agent_itself_is_warned_of():
    agent = small("PPO", pendulums()).learn(32)
    agent.gamma, agent.note = 0.5, "mine"
    with pytest.warns(sf.SurefootWarning, match=r"agent\.gamma is no setting") as caught:
        agent.learn(32)
    assert len(caught) == 1


def test_a_default_that_dataclass_does_not_see_is_warned_of():
    class Undecorated(sf.PPOConfig):
        gamma: float = 0.5

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Unannotated(sf.PPOConfig):
        gamma = 0.5

    for cls in (Undecorated, Unannotated):
        with pytest.warns(sf.SurefootWarning, match=f"gamma in the body of {cls.__name__}"):
            sf.PPO(pendulums(), cls())


def test_one_slot_cannot_be_staggered():
    with pytest.warns(sf.SurefootWarning, match="stagger_steps=9.*no effect"):
        small("PPO", sf.make("Pendulum-v1"), stagger_steps=9).learn(8)


class Quiet(sf.Agent):
    """Learns from a copy of the actor's network, and returns `metrics`."""

    metrics = property(lambda self: {})

    def build(self, networks):
        self.policy = copy.deepcopy(networks.get("actor", nn.Linear(3, 1)))
        self.optimizer = sf.nn.Adam(self.policy.parameters(), 0.1)

    def iterate(self):
        self.optimizer.minimize(self.policy(self.collect(1).obs).sum())
        return self.metrics


def test_an_algorithm_that_returns_no_metrics_is_warned_too():
    with pytest.warns(sf.SurefootWarning, match="learning_rate=0.5.*no effect"):
        Quiet(pendulums(), sf.AgentConfig(learning_rate=0.5)).learn(8)


def test_a_network_that_is_left_unused_is_warned_of():
    with pytest.warns(sf.SurefootWarning, match="'critic' has no effect") as caught:
        Quiet(pendulums(), networks={"actor": nn.Linear(3, 1), "critic": nn.Linear(3, 1)})
    assert len(caught) == 1


def test_an_evaluation_mode_that_build_sets_is_warned_of():
    class WithTarget(Quiet):
        def build(self, networks):
            super().build(networks)
            self.target, self.plain = nn.BatchNorm1d(3).eval(), nn.Linear(3, 1).eval()

    with pytest.warns(sf.SurefootWarning, match=r"eval\(\) on self\.target") as caught:
        WithTarget(pendulums())
    assert len(caught) == 1


def test_a_metric_that_would_be_lost_is_named(monkeypatch):
    monkeypatch.setattr(Quiet, "metrics", {"diverged": 1.0})
    with pytest.warns(sf.SurefootWarning, match="returns 'diverged'"):
        Quiet(pendulums()).learn(4)
    for metrics, message in [({"loss": {"a": 1}}, "'loss' must be a number"), (None, "a dict")]:
        monkeypatch.setattr(Quiet, "metrics", metrics)
        with pytest.raises(sf.ConfigError, match=message):
            Quiet(pendulums()).learn(4)


@pytest.mark.slow
def test_torch_compile_captures_and_guards_the_settings_that_a_function_reads():
    class Captured(Plain):
        def scaled(self, x):
            return x * self.config.bonus

        def iterate(self):
            self.collect(1)
            scaled = torch.compile(self.scaled, backend="eager", fullgraph=True, dynamic=False)
            return {"scaled": scaled(torch.ones(()))}

    agent, seen = Captured(pendulums(), Settings(bonus=2, late=1)), []
    with pytest.warns(sf.SurefootWarning, match="late=1") as caught:
        agent.learn(8, seen.append)
    assert len(caught) == 1
    agent.config = dataclasses.replace(agent.config, bonus=3)
    agent.learn(8, seen.append)
    assert [metrics["scaled"] for metrics in seen] == [2, 2, 3, 3]
