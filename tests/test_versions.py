"""What breaks only among the libraries of a plain install. `make newest` runs these there."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.versions]

RENDER_THEN_EXPORT = """
import sys
import surefoot as sf

env = sf.make("Hopper-v5", 2, seed=0)
assert env.render(0).std() > 0
assert "triton" in sys.modules
sf.export(sf.PPO(env, sf.PPOConfig()), "policy.pt2")
"""


def test_a_policy_exports_after_a_picture_was_drawn():
    """Triton's LLVM crashes if Mesa's is loaded first. Where PyTorch brings none, one stands in."""
    script = RENDER_THEN_EXPORT
    if not find_spec("triton"):
        Path("triton.py").touch()
        script = script.replace("sf.export(", "sys.modules['triton'] = None\nsf.export(")
    subprocess.run([sys.executable, "-c", script], check=True)
    assert Path("policy.pt2").stat().st_size
