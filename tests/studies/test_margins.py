"""`surefoot margins` scores a robot's policy with one factor at a time held fixed."""

from pathlib import Path

import legged
import pytest

import surefoot as sf
from surefoot.cli.main import main
from surefoot.runs.scoring import StoredRun
from surefoot.studies.margins import Margins, Point

RANGES = {"latency": 0.01, "friction": (0.6, 1), "payload": (0, 0.1), "strength": (0.5, 1.1)}


def train(steps, **settings):
    """A policy that has hardly learnt, with which the robot plays its gait and no more."""
    small = {"num_envs": 2, "n_steps": 8, "n_epochs": 1, "compile": False, "seed": 0}
    agent = sf.build("ppo", legged.urdf("pup.urdf"), max_episode_steps=steps, **small | settings)
    sf.train(agent, 16, "run", progress=False)
    return agent


@pytest.mark.slow
def test_each_point_is_the_score_with_that_factor_fixed():
    options = RANGES | {"push": 100, "command": (0, 0, 0)}
    agent = train(110, randomize=True, env_kwargs=options)
    margins = Margins(StoredRun.open("run"), episodes=4, seed=3, current_world=False)
    assert [(list(x.points), x.trained) for x in margins.sweeps] == [
        ([0, 10, 15, 20, 30], [0, 10]),
        ([1.2, 0.6, 0.42, 0.24, 0.12], [0.6, 1]),
        ([0, 10, 20, 40, 60], [0, 10]),
        ([60, 50, 40, 30, 20], [50, 110]),
        ([0, 100, 200, 400, 600], [0, 100]),
    ]
    for sweep in margins.sweeps:
        assert len(set(sweep.points.values())) == 5, f"{sweep.title} has no effect"
    options |= {"physics": "full", "payload": (0.4, 0.4)}
    made = {"engine": "native", "randomize": True, "max_episode_steps": 110, "env_kwargs": options}
    result = sf.evaluate(agent, sf.make("pup.urdf", 4, **made), 4, seed=3)
    assert margins.sweeps[2].points[40] == (result.info["velocity_error"], result.terminated)
    pushes = margins.sweeps[4].points
    assert pushes[600].falls > pushes[0].falls and pushes[600].error > pushes[0].error
    rows = [line.split() for line in str(margins).splitlines()]
    assert rows[-5][-3:] == [f"{pushes[0].error:.3f}", f"{pushes[0].falls:.0%}", "yes"]


@pytest.mark.slow
def test_a_run_that_was_not_randomized_was_trained_on_no_range(capsys):
    train(2)
    assert main(["margins", "run", "--episodes=1"]) == 0
    header, *rows = capsys.readouterr().out.splitlines()
    start = header.index("Trained on")
    assert len(rows) == 27 and not any(row[start : start + 10].strip() for row in rows)
    assert Path("run/margins.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("point", "gives_way"),
    [((0.29, 0.2), False), ((0.31, 0), True), ((0.1, 0.3), True), ((float("nan"), 0), False)],
)
def test_a_policy_gives_way_by_its_error_or_by_its_falls(point, gives_way):
    assert Point(*point).gives_way(Point(error=0.2, falls=0.05)) == gives_way


def test_a_run_of_no_robot_is_refused(capsys):
    agent = sf.build("ppo", "CartPole-v1", num_envs=2, n_steps=8, n_epochs=1, compile=False)
    sf.train(agent, 16, "run", progress=False)
    assert main(["margins", "run"]) == 2
    assert "a legged robot, and CartPole-v1 is none" in capsys.readouterr().err
