"""Every task that `surefoot list` shows starts."""

import contextlib
import io

import gymnasium as gym
import pytest

import surefoot as sf
from surefoot.bridge import jax_setup
from surefoot.cli.main import main
from surefoot.envs import catalog


def listed(pattern=""):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["list", pattern]) == 0
    return [line.split()[0] for line in printed.getvalue().splitlines()[3:]]


@pytest.mark.slow
def test_each_class_of_gymnasium_env_that_is_listed_steps():
    by_class = {gym.spec(name).entry_point: name for name in listed() if "/" not in name}
    assert {"Taxi-v4", "FetchReachDense-v4", "FrankaKitchen-v1"} <= {*by_class.values()}
    for name in by_class.values():
        with sf.make(name, seed=0) as env:
            assert env.rollout(2).reward.isfinite().all(), name


@pytest.mark.slow
def test_fetch_runs_in_workers_too():
    with sf.make("FetchReach-v4", 2, seed=0, workers=1) as env:
        rollout = env.rollout(50)
    assert rollout.truncated[-1].all() and "is_success" in rollout.info


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("brax/swimmer", 8), ("playground/ReacherHard", 6)])
def test_tasks_that_their_own_library_fails_on_are_traced(name, size):
    assert sf.make(name).observation_space.shape == (size,)


@pytest.mark.slow
def test_a_task_is_not_listed_while_it_lacks_a_package_or_models(monkeypatch, tmp_path, capsys):
    spec = gym.envs.registration.EnvSpec("Go1Absent-v0", "an_absent_package:Env")
    monkeypatch.setitem(gym.registry, spec.id, spec)
    monkeypatch.setattr(catalog, "_menagerie", lambda: tmp_path / "models")
    assert not any("Absent" in name or "playground" in name for name in listed("Go1"))
    notes = capsys.readouterr().err
    assert "an_absent_package" in notes and "Menagerie" in notes
    assert "playground/CartpoleSwingup" in listed("Cartpole")
    (tmp_path / "models").mkdir()
    assert "playground/Go1Getup" in listed("Go1")


@pytest.mark.slow
def test_each_playground_task_is_given_only_settings_that_it_has(monkeypatch):
    from mujoco_playground import registry

    monkeypatch.setattr(registry, "load", lambda name, config, overrides: {**config, **overrides})
    for name in registry.ALL_ENVS:  # AeroCubeRotateZAxis has no impl
        given = catalog.build_jax_env(f"playground/{name}", {})
        assert given.keys() == set(registry.get_default_config(name))
        assert given.get("impl", "jax") == "jax"


@pytest.mark.slow
def test_fetch_runs_from_a_factory_that_imports_it():
    with sf.make(lambda: gym.make("gymnasium_robotics:FetchReach-v4"), workers=1) as env:
        assert env.rollout(1).reward.isfinite().all()


@pytest.mark.slow
def test_only_engines_that_are_installed_are_listed(monkeypatch):
    assert catalog.tasks()["surefoot/Go1"] == ("simd", "native", "jax", "warp")
    installed = jax_setup.installed
    monkeypatch.setattr(jax_setup, "installed", lambda x: x != "warp-lang" and installed(x))
    assert catalog.tasks()["surefoot/Go1"] == ("simd", "native", "jax")
