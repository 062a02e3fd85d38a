"""Between flat actions and an env's."""

import numpy as np
import torch
from any_space import ACTIONS
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings

import surefoot as sf


def test_actions_are_scaled_to_their_bounds_where_there_are_any():
    space = spaces.Box(np.float32([0, -np.inf, 1]), np.float32([4, np.inf, np.inf]))
    actions = sf.nn.ActionMap(space)(torch.tensor([[0.5, 7, -3], [9, -7, 3]]))
    assert actions.tolist() == [[3, 7, 1], [4, -7, 3]]


@settings(max_examples=50, suppress_health_check=list(HealthCheck))
@given(ACTIONS)
def test_an_action_comes_back_from_its_flat_form(space):
    to_env, random = sf.nn.ActionMap(space), torch.Generator().manual_seed(0)
    flat = torch.rand(5, to_env.size, generator=random) * 2 - 1
    flat[:, to_env.reals :] = (flat[:, to_env.reals :] > 0) * (
        torch.tensor([*to_env.choices, *[2] * to_env.bits]) - 1.0
    )
    action = to_env(flat)
    for there, back in zip(
        *map(sf.tree.leaves, (action, to_env(to_env.inverse(action)))), strict=True
    ):
        slack = (
            1e-6 * there.double().abs().max() if there.numel() and there.is_floating_point() else 0
        )
        assert ((back - there).abs() <= slack + 1e-6).all()
