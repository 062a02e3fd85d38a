"""Brings the content of an older checkpoint up to the current format, one version at a time.

All that knows an older format is here, but for two things that need more than the file:
`fill_missing` in `tasks/` needs the model, and `runs/migrations.py` needs the run's folder.
"""

from surefoot.core.tree import Tree


def _from_version_1(content: dict[str, Tree]) -> None:
    shipped = content["agent"] in ("PPO", "SAC", "Sunrise", "SHAC")  # no user could take these
    content["owner"], content["module"] = "surefoot" if shipped else "user", None
    for rank in content["training"] or ():
        rank["compiler"] = {"calls": rank.pop("calls"), "functions": {}}
        rank["settings_read"] = None
        rank["statistics"] = {key: rank.pop(key) for key in ("seconds", "episodes", "recent")}
        rank["statistics"] |= {key: [] for key in ("scores", "iteration", "row", "succeeding")}
        rank["statistics"]["reports_success"] = False
    if "episode_return" in content:
        content["best"] = {"score": content.pop("episode_return"), "by": "episode_return"}


def _from_version_2(content: dict[str, Tree]) -> None:
    """Version 2 lacks these entries where it passed on what it had read from version 1."""
    content.setdefault("run", None)
    content["env"].setdefault("deployment", None)
    for rank in content["training"] or ():
        if (env := _beneath_transforms(rank["env"])) is None:
            continue
        env.setdefault("restarted", False)
        if env["simulator"] is not None and env["engine"] == "serial":
            for episode in env["simulator"]["slots"]:
                episode.setdefault("wrappers", [])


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


FIRST_ALGORITHMS = ("PPO", "SAC", "Sunrise", "SHAC")  # MOVED
