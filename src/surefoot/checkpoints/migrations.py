"""Brings the content of an older checkpoint up to the current format, one version at a time."""

from surefoot.core.tree import Tree

FIRST_ALGORITHMS = ("PPO", "SAC", "Sunrise", "SHAC")
"""Those of the first release, which refused these names to users' classes."""


def _from_version_1(content: dict[str, Tree]) -> None:
    content["owner"] = "surefoot" if content["agent"] in FIRST_ALGORITHMS else "user"
    content["module"] = None
    for rank in content["training"] or ():
        rank["compiler"] = {"calls": rank.pop("calls"), "functions": {}}
        rank["settings_read"] = None
        rank["statistics"] = {key: rank.pop(key) for key in ("seconds", "episodes", "recent")}
        rank["statistics"] |= {key: [] for key in ("scores", "iteration", "row", "succeeding")}
        rank["statistics"]["reports_success"] = False
    if "episode_return" in content:
        content["best"] = {"score": content.pop("episode_return"), "by": "episode_return"}


_STEPS = [_from_version_1]
FORMAT_VERSION = len(_STEPS) + 1


def migrate(content: dict[str, Tree], version: int) -> None:
    """Change, in place, the content of a file of this version."""
    for step in _STEPS[version - 1 :]:
        step(content)
