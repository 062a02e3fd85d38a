"""The command line: its flags, its config files and its errors."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_same, weights
from small_agents import small

import surefoot as sf
from surefoot.agents import recipe
from surefoot.algorithms import SHIPPED
from surefoot.cli.main import main
from surefoot.core import settings
from surefoot.runs import build, config, folder

pytestmark = pytest.mark.usefixtures("undrawn")

TRAIN = ["train", "ppo", "CartPole-v1", "--quiet", "--steps=256", "--seed=0"]


def python(script):
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )


@pytest.mark.slow
def test_help_needs_no_torch_and_the_package_loads_no_extra():
    show = "import sys, atexit; atexit.register(lambda: print(sorted({%s} & set(sys.modules))))\n"
    helped = python(
        show % "'torch', 'numpy', 'optuna', 'scipy'"
        + "from surefoot.cli.main import main; main(['--help'])"
    )
    assert "train" in helped.stdout and helped.stdout.endswith("[]\n")
    extras = (
        "'jax', 'brax', 'tensorboard', 'onnx', 'torchrl', 'stable_baselines3', 'gymnasium_robotics'"
    )
    extras += ", 'optuna', 'scipy', 'wandb'"
    imports = "import surefoot.cli.commands; from surefoot import *; "
    used = python(show % extras + imports + "PPO(make('Hopper-v5'), PPOConfig()).learn(1)")
    assert (used.stdout, used.stderr) == ("[]\n", "")
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_train_then_eval_resume_and_plot(capsys):
    assert main([*TRAIN, "--out", "a run", "--lr-schedule", "constant"]) == 0
    assert main(["resume", "a run", "--steps", "0.5k", "--quiet"]) == 0
    assert sf.load("a run").steps == 512
    assert main(["eval", "a run", "--episodes", "3", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    expected = sf.evaluate(sf.load("a run"), sf.make("CartPole-v1", 3), 3)
    assert result == {"mean": expected.mean, "std": expected.std, **vars(expected)}
    assert (
        main(["eval", "a run/best.safetensors"]) == main(["plot", "a run", "--x", "seconds"]) == 0
    )
    assert "over 10 episodes" in capsys.readouterr().out and Path("plot.png").exists()


@pytest.mark.slow
def test_eval_scores_in_another_world_and_plot_takes_its_runs_last(capsys):
    drawn, options = {"body_mass": sf.Scale(0.5, 2)}, {"max_episode_steps": 5, "seed": 0}
    agent = small("PPO", sf.make("HalfCheetah-v5", 2, randomize=drawn, **options))
    sf.train(agent, 16, "run", progress=False)
    worlds = {
        "": {"randomize": drawn},
        "--no-randomize": {},
        "--no-randomize --engine=serial --env-kwargs ctrl_cost_weight=9": {
            "engine": "serial",
            "env_kwargs": {"ctrl_cost_weight": 9},
        },
    }
    means = set()
    for flags, world in worlds.items():
        assert main(["eval", "run", "--episodes=2", "--json", *flags.split()]) == 0
        result = json.loads(capsys.readouterr().out)
        expected = sf.evaluate(agent, sf.make("HalfCheetah-v5", 2, **options, **world), 2)
        assert (result["returns"], result["info"]) == (expected.returns, expected.info)
        means.add(result["mean"])
    assert len(means) == 3 and main(["plot", "--y", "entropy", "reward_ctrl", "run"]) == 0


@pytest.mark.slow
def test_settings_come_from_the_recipe_then_the_file_then_the_flags():
    Path("c.toml").write_text(
        "gamma = 0.5\nclip_range = 0.3\n[env_kwargs]\nsutton_barto_reward = true"
    )
    flags = ["--gamma", "0.6", "--net_arch", "8", "4", "--no-ortho-init", "--max-grad-norm", "none"]
    assert main([*TRAIN, "--config", "c.toml", *flags, "--out", "first"]) == 0
    used = sf.load("first").config
    assert (used.gamma, used.clip_range, used.net_arch) == (0.6, 0.3, (8, 4))
    assert (used.ortho_init, used.max_grad_norm, used.schedule_steps) == (False, None, 256)
    assert used.n_steps == 32 != sf.PPOConfig().n_steps
    assert main(["train", "--config", "first/config.toml", "--out", "again", "--quiet"]) == 0
    assert_same(weights(sf.load("again")), weights(sf.load("first")))
    assert sf.load("again").env.call("_sutton_barto_reward")[0] is True


@pytest.mark.slow
def test_a_users_module_names_the_task(capsys):
    Path("my_envs.py").write_text(
        "import gymnasium\ndef build(g): return gymnasium.make('Pendulum-v1', g=g)"
    )
    flags = ["--steps=64", "--n-steps=4", "--quiet", "--out=run", "--env-kwargs", "g=3.5"]
    assert main(["train", "ppo", "my_envs:build", *flags]) == 0
    assert (
        main(["resume", "run", "--steps=128", "--quiet"])
        == main(["eval", "run", "--episodes=1"])
        == 0
    )
    assert folder.read_settings(Path("run"))["env_kwargs"] == {"g": 3.5}
    assert sf.load("run").steps == 128 and "warning" not in capsys.readouterr().err
    assert main(["train", "ppo", "my_envs:build", *flags, "--action-repeat=4"]) == 1


@pytest.mark.parametrize(
    "text", ["1e6", "1_000_000", "1M", "1m", "1000k", '"1M"', "1.0E6  # a million", "1M # ok"]
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_config_file_reads_as_people_write_it(text, encoding, newline):
    Path("é.toml").write_text(f"steps = {text}\nn-steps = 4\n", encoding, newline=newline)
    run = build.resolve({"algorithm": "PPO", "task": "Ant-v5"}, config.read(Path("é.toml")))
    assert (run["steps"], run["n_steps"]) == (1_000_000, 4)


@pytest.mark.parametrize("text", ["1,000", "1.5", "", "M", "inf", "1e400", "ten"])
def test_an_ambiguous_count_is_refused(text):
    with pytest.raises(sf.ConfigError, match="steps must be a whole number"):
        settings.whole_number("steps", text, 0)


@pytest.mark.slow
def test_every_recipe_is_valid_and_listed(capsys):
    assert main(["list"]) == 0
    listed = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    for algorithm, cls in SHIPPED.items():
        for task in recipe.tasks_of(cls).keys() - {"default"}:
            run = recipe.for_task(cls, task, None) | {"algorithm": algorithm, "task": task}
            build.build_config(run)
            assert task.startswith(("any ", "simple_spread")) or algorithm in listed[task]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["train", "ppo", "CartPol-v1"], "Did you mean 'CartPole-v1'"),
        (["train", "pop", "CartPole-v1"], "no algorithm 'pop'"),
        (["train", "ppo"], "Name an algorithm and a task"),
        (["train", "ppo", "nowhere:env"], "cannot be imported"),
        (["train", "ppo", "./envs:make"], "is no module"),
        (["train", "ppo", "doubles:Counter", "--env-kwargs", "bogus=1"], "bogus"),
        (["train", "sac", "Pendulum-v1", "--batch-size=1e13"], "Lower batch_size"),
        (["trian"], "invalid choice"),
        ([*TRAIN, "--gama", "0.9"], "Did you mean '--gamma'"),
        ([*TRAIN, "--lr", "0.1"], "Did you mean '--learning-rate'"),
        (["train", "--gama", "0.9", *TRAIN[1:]], "Did you mean '--gamma'"),
        (["train", "ppo", "--env", "Ant-v5"], "The task takes no flag"),
        (["train", "--seed", "0", "pop", "CartPole-v1"], "no algorithm 'pop'"),
        ([*TRAIN, "--steps", "100.000"], "ambiguous"),
        ([*TRAIN, "--net-arch", "1,024", "64"], "without commas"),
        (["train", "ppo", "Pendulum-v1", "--env-kwargs", "g=9,81"], "without commas"),
        (["train", "ppo", "elsewhere/doubles.py:Counter"], "there is no file at"),
        (["train", "ppo", "json.py:make"], "Rename the file"),
        (["train", "ppo", "Pendulum-v1", "--env-kwargs", "g=nan"], "must be a number"),
        ([*TRAIN, "--gamma", "2"], "gamma must be at most 1"),
        ([*TRAIN, "--device", "cuda:99"], "not available"),
        ([*TRAIN, "--num-envs", "1e11"], "GiB"),
        ([*TRAIN, "--config", "misspelt.toml"], "Did you mean 'gamma'"),
        ([*TRAIN, "--config", "broken.toml"], "not valid TOML"),
        ([*TRAIN, "--config", "wide.toml"], "Save it as UTF-8"),
        ([*TRAIN, "--eval-episodes=3"], "without eval_every"),
        ([*TRAIN, "--config", "missing.toml"], "cannot be read"),
        ([*TRAIN, "--env-kwargs", "oops"], "key=value"),
        ([*TRAIN, "--out", "broken.toml"], "cannot be used as a run folder"),
        (["eval", "broken.toml"], "damaged"),
        (["eval", "missing"], "no checkpoint"),
        (["resume", "."], "not a run folder"),
    ],
)
def test_bad_input_is_one_line_and_a_failure(argv, message, capsys):
    Path("misspelt.toml").write_text("gama = 0.9")
    Path("json.py").touch()
    Path("wide.toml").write_text("gamma = 0.9", "utf-16")
    Path("broken.toml").write_text("gamma: 0.9")
    assert main(argv) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("surefoot: error: ") and message in line
    assert not Path("runs").exists()


def test_no_recipe_leaks_into_a_stored_run():
    named = {"algorithm": "sac", "task": "brax/hopper"}
    assert build.resolve(named)["env_kwargs"] == {"backend": "spring"}
    assert build.resolve({**named, "env_seed": 0, "env_kwargs": {}})["env_kwargs"] == {}


@pytest.mark.slow
def test_a_serial_run_resumes_in_workers_and_flags_may_come_anywhere():
    flags = ["--steps=256", "--lr-schedule=constant", "--quiet"]
    assert main(["train", "ppo", "--out", "run", "CartPole-v1", *flags]) == 0
    assert main(["resume", "run", "--steps=512", "--workers=2", "--quiet"]) == 0
    assert folder.read_settings(Path("run"))["engine"] == "parallel"


@pytest.mark.parametrize(
    "line",
    [
        "train --gamma 0.5 ppo Pendulum-v1 --use-sde --net-arch 8 4 --env-kwargs g=.5",
        "train --activation tanh --use-sde ppo --net-arch 8 4 Pendulum-v1 --gamma=.5 "
        "--env_kwargs g=.5",
        "--gamma 0.5 train --use-sde yes --net-arch 8 4 ppo --env-kwargs g=.5 Pendulum-v1",
    ],
)
def test_flags_may_come_before_the_algorithm_and_the_task(line):
    small = ["--steps=8", "--num-envs=2", "--n-steps=4", "--out=run", "--quiet"]
    assert main([*line.split(), "--log-std-init", "-1e-1", *small]) == 0
    agent = sf.load("run")
    assert (agent.config.gamma, agent.config.use_sde, agent.config.net_arch) == (0.5, True, (8, 4))
    assert agent.config.log_std_init == -0.1 and agent.env.call("g")[0] == 0.5


def test_off_is_false_unless_the_option_takes_text():
    Path("switches.py").write_text(
        "import gymnasium\nseen = []\ndef build(mode='on', loud=True):\n"
        "    seen.append((mode, loud))\n    return gymnasium.make('CartPole-v1')"
    )
    small = ["--steps=8", "--num-envs=2", "--n-steps=4", "--out=run", "--quiet"]
    words = ["--env-kwargs", "mode=off", "loud=off"]
    assert main(["train", "ppo", "switches.py:build", *small, *words]) == 0
    assert folder.read_settings(Path("run"))["env_kwargs"] == {"mode": "off", "loud": False}
    assert main(["eval", "run", "--episodes=1", "--env-kwargs", "mode=yes", "loud=yes"]) == 0
    assert sys.modules["switches"].seen[-1] == ("yes", True)


def test_simulator_options_read_as_numbers_truths_lists_tables_or_text():
    Path("modes.py").write_text(
        "import gymnasium\nseen = {}\ndef build(**options):\n"
        "    seen.update(options)\n    return gymnasium.make('CartPole-v1')"
    )
    words = ["loud=no", "mode='off'", "name=a b", "--env-kwargs", "xy=[1,2]", '{"g": 1e-3}']
    small = ["--steps=8", "--num-envs=2", "--n-steps=4", "--out=run", "--quiet"]
    assert main(["train", "ppo", "modes.py:build", *small, "--env-kwargs", *words]) == 0
    expected = {"loud": False, "mode": "off", "name": "a b", "xy": [1, 2], "g": 0.001}
    assert folder.read_settings(Path("run"))["env_kwargs"] == expected


@pytest.mark.parametrize("name", ["init", "eval_every", "timeout", "jobs"])
def test_an_algorithms_setting_may_not_have_the_name_of_a_runs(name, capsys):
    Path(f"has_{name}.py").write_text(OWN_CODE.replace("repeats", name))
    assert main(["train", f"has_{name}.py:Own", "CartPole-v1"]) == 2
    assert f"OwnConfig has a setting named {name}" in capsys.readouterr().err
    if name != "jobs":  # which is only a flag
        agent = sys.modules[f"has_{name}"].Own(sf.make("CartPole-v1", 2))
        with pytest.raises(sf.ConfigError, match=f"named {name}.*Rename"):
            sf.train(agent, 8)


def test_a_run_keeps_the_recipe_that_it_began_with_and_is_told_from_other_runs(monkeypatch, capsys):
    command = [*TRAIN, "--out=run", "--lr-schedule=constant"]
    assert main([*command, "--learning-rate=0.01"]) == 0
    assert main(command) == 1 and "learning_rate is 0.01, not" in capsys.readouterr().err
    tasks = recipe.tasks_of(sf.PPO)
    monkeypatch.setitem(tasks, "CartPole-v1", tasks["CartPole-v1"] | {"n_steps": 8, "gamma": 0.5})
    assert main([*command, "--learning-rate=0.01", "--steps=512"]) == 0
    agent = sf.load("run")
    assert (agent.steps, agent.config.n_steps, agent.config.gamma) == (512, 32, 0.99)
    assert main(["train", "dqn", *TRAIN[2:], "--out=run"]) == 1
    assert "holds a different run" in capsys.readouterr().err

    Path("run", folder.RECIPE).unlink()  # as in a folder of an earlier release
    assert main([*command, "--learning-rate=0.01", "--steps=768"]) == 0
    assert "n_steps is 32, not 8" in capsys.readouterr().err and sf.load("run").steps == 768


OWN_CODE = """
import dataclasses, typing, gymnasium, surefoot as sf

@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnConfig(sf.PPOConfig):
    cell: typing.Literal["GRU", "LSTM"] = "GRU"
    repeats: int = 1

class Own(sf.PPO):
    Config = OwnConfig

    def iterate(self):
        return super().iterate() | {self.config.cell: self.config.repeats}

def build():
    return gymnasium.make("CartPole-v1")
"""


@pytest.mark.slow
@pytest.mark.parametrize("module", ["code/roving.py", "wandering"])
def test_a_run_of_a_users_code_resumes_from_anywhere(module, monkeypatch, tmp_path):
    file = Path("project", module).with_suffix(".py")
    file.parent.mkdir(parents=True)
    file.write_text(OWN_CODE)
    monkeypatch.chdir("project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    flags = ["--steps=32", "--n-steps=4", "--num-envs=2", "--cell=LSTM", "--repeats=3", "--quiet"]
    flags.append("--lr-schedule=constant")
    assert main(["train", f"{module}:Own", f"{module}:build", "--out=runs/a", *flags]) == 0
    monkeypatch.chdir(tmp_path)
    Path("project").rename("moved")
    del sys.modules[file.stem]
    assert main(["resume", "moved/runs/a", "--steps=64", "--quiet"]) == 0
    assert main(["train", "--config=moved/runs/a/config.toml", "--out=b", "--quiet"]) == 0
    agent = sf.load("moved/runs/a")
    assert (agent.steps, agent.config.cell, agent.config.repeats) == (64, "LSTM", 3)
    assert_same(weights(sf.load("b")), weights(agent))


@pytest.mark.slow
def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    assert main([*TRAIN, "--out=~/r"]) == main(["resume", "~/r", "--quiet"]) == 0
    assert main(["train", "--config=~/r/config.toml", "--out=~/s", "--quiet"]) == 0
    assert main(["eval", "~/r", "--episodes=1"]) == main(["plot", "~/s", "--out=~/p.png"]) == 0
    assert [path.name for path in Path().iterdir()] == ["home"] and Path("home/p.png").exists()


def test_a_code_page_that_lacks_a_paths_letters_stops_no_command(monkeypatch):
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["train", "ppo", "CartPole-v1", "--steps=64", "--out=Łukasz"]) == 0
    assert main(["plot", "Łukasz", "--out=Ł.png"]) == 0 and main(["eval", "Łucja"]) == 1
    assert rb"Saved \u0141ukasz" in sys.stdout.buffer.getvalue()
    assert rb"\u0141ucja" in sys.stderr.buffer.getvalue()
