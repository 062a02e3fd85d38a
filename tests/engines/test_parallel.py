"""Worker processes. The rules that they share with `serial` are in test_env_rules.py."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from doubles import Counter, faulty
from helpers import assert_same

import surefoot as sf


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(autouse=True)
def _temporary_files_go_to_a_folder_with_a_long_name(tmp_path, monkeypatch):
    (folder := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))


def holdings():
    """This process's workers, their folders, and its open files in those."""
    us = psutil.Process()
    workers = [x for x in us.children() if alive(x.pid) and "engines.parallel" in str(x.cmdline())]
    folders = list(Path(tempfile.gettempdir()).glob("surefoot-worker-*"))
    return workers, folders, [x for x in us.open_files() if "surefoot-worker-" in x.path]


NOTHING = ([], [], [])


@pytest.mark.slow
@pytest.mark.parametrize(("task", "workers"), [("Hopper-v5", 3), ("FrozenLake-v1", 1)])
def test_any_number_of_workers_gives_serials_trajectory_and_state(task, workers):
    serial = sf.make(task, 5, engine="serial", seed=0)
    with sf.make(task, 5, engine="parallel", workers=workers, seed=0) as env:
        assert len(holdings()[0]) == workers and holdings()[2]
        assert_same(env.rollout(60), serial.rollout(60))
        serial.rollout(7)
        env.load_state_dict(serial.state_dict())
        assert_same(env.rollout(20), serial.rollout(20))
    env.close()
    assert holdings() == NOTHING


@pytest.mark.slow
def test_lambdas_and_envs_registered_at_run_time_work_after_jax_has_run():
    class Local(Counter):
        def threads(self):
            return os.environ["OMP_NUM_THREADS"], "torch" in sys.modules

    import jax.numpy as jnp

    assert jnp.ones(3).sum() == 3
    gym.register("Local-v0", entry_point=Local, max_episode_steps=2, kwargs={"slot": 7})
    for source in ("Local-v0", lambda: gym.wrappers.TimeLimit(Local(7), 2)):
        with sf.make(source, 2, workers=2) as env:
            assert env.engine == "parallel" and env.call("threads") == [("1", False)] * 2
            assert env.rollout(3).obs[:, 1].tolist() == [[7, 0, 0], [7, 0, 1], [7, 1, 0]]
    del gym.registry["Local-v0"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "when"),
    [
        ("raise", "constructor"),
        ("raise", "reset"),
        ("raise", 2),
        ("exit", "constructor"),
        ("exit", 2),
        ("stall", "constructor"),
        ("stall", 2),
    ],
)
def test_a_failing_worker_names_its_slot_and_leaves_nothing(fault, when):
    message = {
        "raise": r"slot 3 raised.*fell off(?s:.*)in misbehave",
        "exit": "exited with code 3 in slot 3",
        "stall": r"slot 3 did not answer in 1 seconds(?s:.*)in misbehave",
    }[fault]
    with (
        pytest.raises(sf.SimulatorError, match=message),
        sf.make(
            faulty(fault, when, slot=3), workers=2, timeout=1 if fault == "stall" else 60
        ) as env,
    ):
        env.rollout(3)
    assert holdings()[:2] == NOTHING[:2]


@pytest.mark.slow
def test_an_env_that_is_dropped_takes_its_workers_along():
    sf.make("CartPole-v1", 2, workers=2).rollout(2)
    assert holdings()[:2] == NOTHING[:2]


@pytest.mark.slow
def test_a_state_can_still_be_saved_after_a_worker_has_died():
    with sf.make(faulty("exit", slot=1), workers=1) as env:
        with pytest.raises(sf.SimulatorError, match="exited"):
            env.rollout(5)
        assert env.state_dict()["simulator"] is None


def test_a_factory_that_cannot_travel_is_explained():
    lock = threading.Lock()
    with pytest.raises(sf.ConfigError, match="inside the factory"):
        sf.make(lambda: (lock, Counter())[1], workers=1)


UNGUARDED = """
import os, signal, sys, time, gymnasium as gym, surefoot as sf
class Stalling(gym.Wrapper):
    def pid(self): return os.getpid()
    def step(self, action):
        print("stalling", flush=True)
        time.sleep(600)
env = sf.make(lambda: Stalling(gym.make("CartPole-v1")), 2, workers=2)
print(*env.call("pid"), flush=True)
1 / (sys.argv[1] != "raise")
env.rollout(1)
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["raise", "SIGINT", "SIGKILL"])
def test_a_script_needs_no_guard_and_its_workers_end_with_it(ending):
    Path("script.py").write_text(UNGUARDED)
    command = [sys.executable, "script.py", ending]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as parent:
        pids = parent.stdout.readline().split()
        if ending != "raise":
            assert "stalling" in parent.stdout.readline()
            parent.send_signal(getattr(signal, ending))
        assert parent.wait(60) != 0
    deadline = time.monotonic() + 30
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(pids) == 2 and not any(map(alive, pids)) and holdings() == NOTHING


def test_info_keeps_its_keys_after_a_step_that_failed_in_another_worker():
    class Shifting(Counter):
        calls = 0

        def step(self, action):
            self.calls += 1
            if self.calls == 2 and self.slot == 1:
                raise ValueError("once")
            info = {"speed": 1.0} if self.calls == 1 else {"bonus": 7.0, "speed": 1.0}
            return *super().step(action)[:4], info

    with sf.make([lambda: Shifting(0), lambda: Shifting(1)], workers=2) as env:
        with pytest.raises(sf.SimulatorError, match="once"):
            env.rollout(2)
        info = env.rollout(1).info
    assert (info["bonus"].tolist(), info["speed"].tolist()) == ([[7, 7]], [[1, 1]])


@pytest.mark.slow
def test_an_env_may_close_slowly_and_end_a_process_of_its_own():
    class Launcher(Counter):
        def close(self):
            child = subprocess.Popen(["sleep", "600"])
            time.sleep(2.5)
            child.terminate()
            Path("closed").write_text(str(child.wait(5)))

    sf.make(Launcher, workers=1).close()
    assert Path("closed").read_text() == "-15"


@pytest.mark.slow
def test_an_id_whose_entry_point_is_in_the_main_script_works_in_workers(monkeypatch):
    class Mine(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(9)

        def reset(self, *, seed=None, options=None):
            return 7, {}

    monkeypatch.setattr(sys.modules["__main__"], "Mine", Mine, raising=False)
    spec = gym.envs.registration.EnvSpec("Mine-v0", entry_point="__main__:Mine")
    monkeypatch.setitem(gym.registry, spec.id, spec)
    for source in ("Mine-v0", lambda: gym.make("Mine-v0")):
        with sf.make(source, 2, workers=1) as env:
            assert env.reset().tolist() == [7, 7]
