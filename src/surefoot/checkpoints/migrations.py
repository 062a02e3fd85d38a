"""Brings the content of an older checkpoint up to the current format, one version at a time.

All that knows an older format is here, but for two things that need more than the file:
`fill_missing` in `tasks/` needs the model, and `runs/migrations.py` needs the run's folder.
"""

from surefoot.core.tree import Tree

FIRST_ALGORITHMS = ("PPO", "SAC", "Sunrise", "SHAC")
"""Those of the first release, which refused these names to users' classes."""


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
    content["env"].setdefault("deployment", None)
    for rank in content["training"] or ():
        if content["owner"] == "surefoot":
            rank["attributes"].pop("_noise_clock", None)  # it follows from the steps
        if env := _beneath_transforms(rank["env"]):
            _env_from_version_2(env)


def _env_from_version_2(env: dict[str, Tree]) -> None:
    env.setdefault("restarted", False)
    if (simulator := env["simulator"]) is None:
        return
    if env["engine"] == "serial":
        for episode in simulator["slots"]:
            episode.setdefault("wrappers", [])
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
