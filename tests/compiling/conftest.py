import pytest
import torch

from surefoot.compiling import toolchain
from surefoot.compiling.cpu import matmul


@pytest.fixture
def built(monkeypatch):
    """Runs traced graphs as they are, which holds every constant that Inductor would, at no wait.
    The list gains each graph."""
    graphs = []

    def build(traced, *_):
        graphs.append(traced)
        return torch.no_grad()(traced)

    monkeypatch.setattr(toolchain, "build", build)
    monkeypatch.setattr(toolchain, "build_ahead", lambda *_: None)
    monkeypatch.setattr(matmul, "_applies", lambda: False)
    monkeypatch.setattr(matmul, "failure", lambda: None)
    return graphs
