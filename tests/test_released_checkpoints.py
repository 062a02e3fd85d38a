"""Every release must load these files whole. Never change one: add a folder for a new format.

`python tests/test_released_checkpoints.py` writes the folder of the current format, if it is new.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from agents import small
from jax_doubles import Pendulum
from safetensors.torch import load_file

import surefoot as sf
from surefoot.agents.checkpoint import FORMAT_VERSION
from surefoot.cli.main import main

FIXTURES = Path(__file__).parent / "checkpoints"
TASKS = {"PPO": "CartPole-v1", "SAC": "Hopper-v5", "Sunrise": "Pendulum-v1", "SHAC": None}


def own_env(name):
    return None if TASKS[name] else sf.make(Pendulum(), 2, seed=0, requires_grad=True)


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_checkpoint_predicts_the_same_keeps_everything_and_trains_on(version, name):
    path = FIXTURES / f"v{version}" / f"{name}.safetensors"
    expected = json.loads(path.with_name("expected.json").read_text())[name]
    agent = sf.load(path, own_env(name))
    torch.testing.assert_close(
        agent.predict(torch.tensor(expected["obs"])), torch.tensor(expected["action"])
    )
    agent.save("again")
    torch.testing.assert_close(load_file("again"), load_file(path), atol=0, rtol=0)
    assert agent.learn(16).steps == 48


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_run_folder_resumes(version):
    shutil.copytree(FIXTURES / f"v{version}" / "run", "run")
    assert main(["resume", "run", "--steps=64", "--quiet"]) == main(["eval", "run", "--best"]) == 0
    assert sf.load("run").steps == 64


if __name__ == "__main__":
    folder, expected = FIXTURES / f"v{FORMAT_VERSION}", {}
    folder.mkdir(parents=True)
    for name, task in TASKS.items():
        agent = small(name, own_env(name) or sf.make(task, 2, seed=0), net_arch=(4,)).learn(32)
        agent.save(folder / f"{name}.safetensors")
        obs = agent.env.observe()
        expected[name] = {"obs": obs.tolist(), "action": agent.predict(obs).tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    sf.train(small("PPO", sf.make("Hopper-v5", 2, seed=0), net_arch=(4,)), 32, folder / "run")
    for extra in [*folder.glob("run/events*"), folder / "run/curve.png", folder / "run/.lock"]:
        extra.unlink()
