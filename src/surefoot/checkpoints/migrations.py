"""Brings the content of an older checkpoint up to the current format, one version at a time.

All that knows an older format is here, but for two things that need more than the file:
`fill_missing` in `tasks/` needs the model, and `runs/migrations.py` needs the run's folder.
"""

import itertools
import tomllib

import tomli_w
import torch
from gymnasium.spaces import Dict

from surefoot.core import spaces, tree
from surefoot.core.tree import Tree

FIRST_ALGORITHMS = ("PPO", "SAC", "Sunrise", "SHAC")
"""Those of the first release, which refused these names to users' classes."""
_UNCHANGED_ROBOTS = ("surefoot/Go1", "surefoot/BarkourVB", "surefoot/G1")


def _from_version_1(content: dict[str, Tree]) -> None:
    content["owner"] = "surefoot" if content["agent"] in FIRST_ALGORITHMS else "user"
    content["module"] = None
    for rank in content["training"] or ():
        rank["compiler"] = {"calls": rank.pop("calls"), "functions": {}}
        rank["settings_read"] = sorted(content["config"])
        rank["statistics"] = {key: rank.pop(key) for key in ("seconds", "episodes", "recent")}
        rank["statistics"] |= {key: [] for key in ("scores", "iteration", "row", "succeeding")}
        rank["statistics"]["reports_success"] = False
    if "episode_return" in content:
        content["best"] = {"score": content.pop("episode_return"), "by": "episode_return"}


def _from_version_2(content: dict[str, Tree]) -> None:
    """Some entries are missing only where version 2 passed on what it had read from version 1."""
    content.setdefault("run", None)
    described = content["env"]
    described.setdefault("deployment", None)
    described |= {"world": {}, "attributes": {}, "unsaved": []}
    described["arguments"].setdefault("action_mask", False)
    described["uncompared"] = ["kd", "held"]  # which left out the joints' own damping
    meant = settings_meant(content)
    for name, value in meant.items():
        (described["arguments"] if name == "env_kwargs" else content["config"])[name] = value
    if meant and content["run"]:
        content["run"] = tomli_w.dumps(tomllib.loads(content["run"]) | meant)
    for rank in content["training"] or ():
        if content["owner"] == "surefoot":
            rank["attributes"].pop("_noise_clock", None)  # it follows from the steps
        if env := _beneath_transforms(rank["env"]):
            _env_from_version_2(env)
            plain = tree.map(lambda x: x.numpy() if torch.is_tensor(x) else x, env["attributes"])
            described["attributes"] = described["attributes"] or plain


def settings_meant(content: dict[str, Tree]) -> dict[str, Tree]:
    """What the defaults of versions 1 and 2 stood for, where today's stand for something else."""
    config, space = content["config"], spaces.from_json(content["observation_space"])
    meant: dict[str, Tree] = {}
    keys = list(space.keys()) if isinstance(space, Dict) else []
    if config.get("actor_keys") is None and {"privileged", "privileged_state"}.intersection(keys):
        meant["actor_keys"] = keys
    if "action_mask" in keys:
        meant["mask_actions"] = False
    shapes = [x.shape or () for x in spaces.by_path(space).values() if x.dtype == "uint8"]
    for first, second, last in (shape[-3:] for shape in shapes if len(shape) >= 3):
        is_plain = first < max(8, min(second, last)) or second == last != first
        if config.get("image_channels", "auto") == "auto" and last >= 8 and not is_plain:
            meant["image_channels"] = "first"
    if options := _robot_meant(content):
        meant["env_kwargs"] = options
    return meant


def _robot_meant(content: dict[str, Tree]) -> dict[str, Tree]:
    """The options with which a `Joystick` gets the servos and the gait that it got in version 2."""
    described, run = content["env"], tomllib.loads(content.get("run") or "")
    robot, given = described.get("deployment") or {}, described["arguments"].get("env_kwargs", {})
    is_named = not run.get("made_in_python") if run else described["rebuildable"]
    if "dead_band" not in robot or not is_named or described["name"] in _UNCHANGED_ROBOTS:
        return {}
    entries = {"pose": "default_pose", "kp": "kp", "kd": "kd", "max_torque": "max_torque"}
    options = {name: robot[name] for name in ("action_scale", "height", "command_range", "gait")}
    for name, entry in entries.items():
        pairs = (zip(x["joints"], x[entry], strict=True) for x in (robot, robot["held"]))
        options[name] = dict(itertools.chain(*pairs))
    return given | options | {"motors": robot["joints"]}


def _env_from_version_2(env: dict[str, Tree]) -> None:
    env.setdefault("restarted", False)
    if (simulator := env["simulator"]) is None:
        return
    if env["engine"] == "serial":
        for episode in simulator["slots"]:
            episode.setdefault("wrappers", [])
    if env["engine"] == "native" and "next_row" in simulator["slots"]["memory"]:
        simulator["slots"]["lost"] = True  # they were on a height field, where there are now boxes
    if env["engine"] == "batched" and simulator["slots"] is None:  # another library's vector env
        simulator["slots"] = {"own": None, "changed": {}, "seed": env["seed"], "steps": 0}


def _beneath_transforms(state: Tree) -> dict[str, Tree] | None:
    """The engine's own part of an env's saved state, wherever transforms have nested it."""
    if isinstance(state, dict) and state.keys() >= {"engine", "num_envs", "simulator"}:
        return state
    children = state.values() if isinstance(state, dict) else ()
    return next(filter(None, map(_beneath_transforms, children)), None)


_STEPS = [_from_version_1, _from_version_2]
FORMAT_VERSION = len(_STEPS) + 1


def migrate(content: dict[str, Tree], version: int) -> None:
    """Change, in place, the content of a file of this version."""
    for step in _STEPS[version - 1 :]:
        step(content)
