"""What the off-policy algorithms share."""

import pytest
from doubles import Match
from goals import Trail
from small_agents import small

import surefoot as sf


@pytest.mark.parametrize(
    ("her", "frames", "kind"),
    [
        (False, None, sf.ReplayBuffer),
        (False, False, sf.FrameBuffer),
        (True, "auto", sf.HindsightBuffer),
    ],
)
def test_the_buffer_is_the_one_that_the_config_describes(her, frames, kind):
    env, config = sf.make(Trail, 2), sf.OffPolicyConfig(buffer_size=50, gamma=0.5, her=her)
    policy = sf.nn.policy_for(config, env.observation_space, env.action_space, {})
    replay = sf.replay_for(config, policy, 2, env.device, stacked_frames=frames)
    assert (type(replay), replay.capacity, replay.gamma) == (kind, 50, 0.5)


@pytest.mark.parametrize(("name", "actions"), [("SAC", "box"), ("XQC", "box"), ("DQN", "discrete")])
def test_a_buffer_that_cannot_hold_one_step_is_refused_at_once(name, actions):
    with pytest.raises(sf.ConfigError, match="buffer_size cannot hold one step of 4 envs"):
        small(name, sf.make(lambda: Match(actions), 4), buffer_size=3)
