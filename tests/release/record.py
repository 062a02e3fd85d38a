"""Pins the installed code as a release: `python tests/release/record.py COMMIT`.

It writes what is missing from the folder of that name, and changes no file that is there.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import interface
from stored_agents import CASES, RELEASES, RUNS, command_of, own_env

import surefoot as sf
from surefoot.cli.main import main


def record(folder):
    files = folder / "files"
    files.mkdir(parents=True, exist_ok=True)
    if not (folder / "examples").exists():
        shutil.copytree(RELEASES.parents[1] / "examples", folder / "examples")
    for case, build in CASES.items():
        if not (files / f"{case}.safetensors").exists():
            build().learn(32).save(files / f"{case}.safetensors")
    for name in RUNS:
        if not (files / name).exists():
            assert main(command_of(name, files / name)) == 0
            for pattern in ("events*", "curve.png", ".lock"):
                next((files / name).glob(pattern)).unlink()
    results = {"interface.json": interface.describe, "behaviour.json": lambda: behaviour(files)}
    for name, result in results.items():
        if not (folder / name).exists():
            (folder / name).write_text(one_entry_a_line(result()))


def behaviour(files):
    """What each stored agent predicts, as it is and after 32 more steps."""
    found = {"agents": {}, "runs": {}}
    for case in CASES:
        CASES[case]()  # which defines its class
        agent = sf.load(files / f"{case}.safetensors", own_env(case))
        found["agents"][case] = predictions(agent)
    for name in RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            found["runs"][name] = predictions(
                sf.load(shutil.copytree(files / name, f"{scratch}/r"))
            )
    return found


def predictions(agent):
    obs = agent.env.observe()
    now = {"obs": obs, "action": agent.predict(obs)}
    later = {"later_action": agent.learn(32).predict(obs), "later_obs": agent.env.observe()}
    return sf.tree.map(lambda x: x.tolist(), now | later)


def one_entry_a_line(tables):
    def lines(table):
        return ",\n".join(f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in table.items())

    parts = [f" {json.dumps(name)}: {{\n{lines(table)}\n }}" for name, table in tables.items()]
    return "{\n" + ",\n".join(parts) + "\n}\n"


if __name__ == "__main__":
    record(RELEASES / sys.argv[1])
