import logging

import pytest
import torch

from surefoot.compiling import matmul, toolchain


@pytest.fixture(autouse=True)
def _no_trace_log(monkeypatch):
    """PyTorch writes out every graph and guard for any handler of this log, and pytest adds one."""
    monkeypatch.setattr(torch._logging._internal, "trace_log", logging.Logger("unheard"))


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
