"""`sf.train`: the folder that it makes, and going on after a stop or a kill."""

import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import assert_same, weights
from reporters import RUN, agent, rows, train
from small_agents import small
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import surefoot as sf
from surefoot.cli.main import main
from surefoot.runs import folder
from surefoot.runs.metrics import read_metrics


def contents(run):
    return {file.name: file.read_bytes() for file in run.iterdir()}


@pytest.mark.slow
def test_a_run_folder_holds_what_it_should():
    trained = agent()
    assert train(trained, 320) == RUN
    table = read_metrics(RUN)
    assert [row["steps"] for row in table] == list(range(32, 321, 32))
    assert (RUN / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert_same(weights(sf.load(RUN)), weights(trained))
    assert sf.load(RUN / "best.safetensors").steps == 320  # since nothing was evaluated
    events = EventAccumulator(str(RUN)).Reload().Scalars("entropy")
    assert [event.value for event in events] == pytest.approx([row["entropy"] for row in table])


@pytest.mark.usefixtures("undrawn")
def test_training_again_resumes_up_to_the_total():
    unbroken = agent()
    train(unbroken, 320, "unbroken")
    train(agent(), 96)
    after_a_kill = {"metrics.csv": "128,1,2\n16", folder.METRICS_LOG: '{"steps":"128"}\n{"st'}
    for name, text in after_a_kill.items():
        with open(RUN / name, "a") as file:
            file.write(text)
    resumed = agent()
    train(resumed, 200)
    train(resumed, 320)
    train(agent(), 100)
    assert_same(weights(resumed), weights(unbroken))
    assert_same(weights(sf.load(RUN)), weights(unbroken))
    assert rows(RUN) == rows(Path("unbroken"))


@pytest.mark.usefixtures("undrawn")
def test_an_unseeded_script_resumes_its_own_run():
    first, second = agent(None), agent(None)
    train(first, 64)
    train(second, 128)
    assert_same(weights(second), weights(first.learn(64)))
    assert folder.read_settings(RUN)["seed"] == first.seed


@pytest.mark.usefixtures("undrawn")
def test_a_different_run_never_overwrites_a_folder():
    train(agent(), 32)
    before = contents(RUN)
    for other, difference in [
        (agent(gamma=0.5), "gamma is 0.99, not 0.5"),
        (agent(seed=1), "seed is 0, not 1"),
        (agent(task="Acrobot-v1"), "task is 'CartPole-v1'"),
        (agent(None).learn(64), "seed"),
    ]:
        with pytest.raises(sf.CheckpointError, match=f"different run.*{difference}"):
            train(other, 96)
    assert contents(RUN) == before


@pytest.mark.parametrize("name", ["thesis.tex", "config.toml"])
def test_a_folder_of_other_files_is_left_alone(name):
    RUN.mkdir(parents=True)
    (RUN / name).write_text("gamma = 0.9")
    with pytest.raises(sf.CheckpointError, match="other files"):
        train(agent(), 32)
    assert contents(RUN) == {name: b"gamma = 0.9"}


@pytest.mark.usefixtures("undrawn")
def test_each_run_without_a_name_gets_a_new_folder():
    assert [train(agent(), 32, None).name for _ in range(2)] == [
        "ppo-CartPole-v1-1",
        "ppo-CartPole-v1-2",
    ]


@pytest.mark.usefixtures("undrawn")
@pytest.mark.parametrize(
    ("number", "exception"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_then_ends_the_program(number, exception):
    usual = signal.getsignal(number)
    with pytest.raises(exception):
        train(
            agent(),
            10**6,
            callback=lambda m: os.kill(os.getpid(), number) if m["steps"] == 96 else None,
        )
    assert sf.load(RUN).steps == 96
    assert signal.getsignal(number) == usual


@pytest.mark.usefixtures("undrawn")
def test_a_refusal_within_a_callback_costs_no_work():
    learner = agent()

    def misconfigure(metrics):
        if metrics["steps"] == 96:
            learner.env.set_attr("no_such_attribute", 1)

    with pytest.raises(sf.ConfigError, match="no_such_attribute"):
        train(learner, 320, callback=misconfigure)
    assert sf.load(RUN).steps == 96
    assert [row["steps"] for row in read_metrics(RUN)] == [32, 64, 96]


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_a_killed_run_resumes_to_the_same_weights_and_rows():
    settings = [
        "ppo",
        "Hopper-v5",
        "--seed=0",
        "--steps=16k",
        "--engine=simd",
        "--num-envs=4",
        "--n-steps=256",
        "--n-epochs=1",
        "--net-arch=8",
        "--batch-size=1024",
        "--no-compile",
        "--quiet",
    ]
    assert main(["train", *settings, "--out=unbroken"]) == 0
    start = [
        sys.executable,
        "-m",
        "surefoot",
        "train",
        *settings,
        f"--out={RUN}",
        "--save-every=0",
    ]
    for moment in (".checkpoint*partial", ".curve*partial"):
        with subprocess.Popen(start) as process:
            marker = RUN / "metrics.csv"
            size = marker.stat().st_size if marker.exists() else 0
            while not (marker.exists() and marker.stat().st_size > size + 200):
                assert process.poll() is None
                time.sleep(0.05)
            while not any(RUN.glob(moment)):
                assert process.poll() is None
                time.sleep(0.0005)
            with pytest.raises(sf.CheckpointError, match="Another process"), folder.locked(RUN):
                pass
            process.kill()
    assert main(["resume", str(RUN), "--quiet"]) == 0
    assert_same(weights(sf.load(RUN)), weights(sf.load("unbroken")))
    assert rows(RUN) == rows(Path("unbroken"))
    assert not list(RUN.glob(".*partial"))


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_seeds_are_plotted_as_one_median_in_a_band():
    runs = [train(agent(seed), 320, f"seed {seed}") for seed in range(3)]
    runs.append(train(agent(gamma=0.5), 320, "other"))
    (axes,) = sf.plot(runs, "all.svg", metric="entropy").axes
    labels = [line.get_label() for line in axes.lines]
    assert labels == ["PPO on CartPole-v1, gamma=0.99 (3 seeds)", "PPO on CartPole-v1, gamma=0.5"]
    finals = sorted(read_metrics(run)[-1]["entropy"] for run in runs[:3])
    assert axes.lines[0].get_ydata()[-1] == finals[1] and len(axes.collections) == 1
    assert list(axes.lines[0].get_xdata()) == list(axes.lines[1].get_xdata())  # the rows' own
    assert Path("all.svg").stat().st_size > 1000
    assert sf.plot(runs[0], x="seconds").axes[0].lines[0].get_xdata().max() < 100
    with pytest.raises(sf.ConfigError, match="Did you mean 'entropy'"):
        sf.plot(runs, metric="entropi")


@pytest.mark.usefixtures("undrawn")
def test_envs_built_in_python_are_told_apart_by_their_arguments():
    def learner(limit=10, **options):
        return small(
            "PPO", sf.transforms.TimeLimit(sf.make("Pendulum-v1", 4, seed=0, **options), limit)
        )

    train(learner(), 32)
    for other in (learner(20), learner(env_kwargs={"g": 2.0}), learner(action_repeat=2)):
        with pytest.raises(sf.CheckpointError, match="different run"):
            train(other, 64)
    train(learner(), 64)


@pytest.mark.usefixtures("undrawn")
def test_a_seed_given_to_the_first_reset_is_recorded():
    env = sf.make("CartPole-v1", 4)
    env.reset(seed=5)
    train(small("PPO", env), 32)
    assert folder.read_settings(RUN)["env_seed"] == 5


@pytest.mark.slow
def test_saves_leave_no_figures_in_memory():
    def figures():
        return sum(type(x).__name__ == "Figure" for x in gc.get_objects())

    gc.collect()
    before, agent = figures(), small("PPO", sf.make("CartPole-v1", 4, seed=0))
    sf.train(agent, 64, "run", save_every=0, progress=False)
    assert figures() == before
