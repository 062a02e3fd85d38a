import pytest

from surefoot.runs import plots


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing the curve, and sweeping up after it, is most of a tiny run's time."""
    monkeypatch.setattr(plots, "overview", lambda run, out: None)
