"""Pins the installed code as a release: `python tests/release/record.py COMMIT`.

It writes a new folder of that name, with small checkpoints, runs and studies and how they behave.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from stored_agents import CASES, RELEASES, RUNS, command_of, own_env, seeds_command, tune_command

import surefoot as sf
from surefoot.cli.main import main


def write_files():
    """Into `files`, by relative paths, so that none of them names a folder of this machine."""
    for case, build in CASES.items():
        build().learn(32).save(f"files/{case}.safetensors")
    for name in RUNS:
        assert main(command_of(name, f"files/{name}")) == 0
    assert main(seeds_command("0-1", "files/seeds")) == 0
    assert main(tune_command(2, "files/study")) == 0
    for pattern in ("events*", "*.png", "*.lock"):
        for path in Path("files").rglob(pattern):
            path.unlink()


def behaviour():
    """What each stored agent predicts, as it is and after 32 more steps."""
    agents = {case: sf.load(f"files/{case}.safetensors", own_env(case)) for case in CASES}
    ended = {"recipe"}  # its schedule is over, so it cannot train on
    runs = {name: sf.load(f"files/{name}") for name in RUNS if name not in ended}
    return {
        "agents": {case: predictions(agent) for case, agent in agents.items()},
        "runs": {name: predictions(agent) for name, agent in runs.items()},
    }


def predictions(agent):
    obs = agent.env.observe()
    now = {"obs": obs, "action": agent.session(2)(obs)}
    later = {"later_action": agent.learn(32).session(2)(obs), "later_obs": agent.env.observe()}
    return sf.tree.map(lambda x: x.tolist(), now | later)


def one_entry_a_line(tables):
    def lines(table):
        return ",\n".join(f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in table.items())

    parts = [f" {json.dumps(name)}: {{\n{lines(table)}\n }}" for name, table in tables.items()]
    return "{\n" + ",\n".join(parts) + "\n}\n"


if __name__ == "__main__":
    folder = RELEASES.resolve() / sys.argv[1]
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_files()
        shutil.copytree("files", folder / "files")
        (folder / "behaviour.json").write_text(one_entry_a_line(behaviour()))
