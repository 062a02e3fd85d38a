"""Comparing trees of tensors."""

from pathlib import Path

import torch

import surefoot as sf

SUPPORT = Path(__file__).parent
"""What a subprocess needs on its PYTHONPATH to import these helpers."""


def zeros(env):
    return torch.zeros(env.num_envs, *env.action_space.shape, device=env.device)


def assert_same(a, b):
    """Two trees of tensors and plain values are equal, bit for bit."""
    a, b = sf.tree.paths(a), sf.tree.paths(b)
    assert a.keys() == b.keys()
    for path, value in a.items():
        if torch.is_tensor(value):
            assert value.dtype == b[path].dtype, path
            assert torch.equal(value.cpu(), b[path].cpu()), path
        else:
            assert value == b[path], path


def weights(agent):
    """Every tensor of an agent's modules."""

    def copy(value):
        return torch.as_tensor(value, device=agent.device).clone()

    modules = {k: v for k, v in vars(agent).items() if isinstance(v, torch.nn.Module)}
    return {name: sf.tree.map(copy, dict(m.state_dict())) for name, m in modules.items()}
