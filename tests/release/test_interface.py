"""A program written against a release keeps working."""

import copy
import json

import interface
import pytest
from stored_agents import RELEASES


@pytest.fixture(scope="module")
def now():
    return json.loads(json.dumps(interface.describe()))


@pytest.mark.parametrize(
    "path", sorted(RELEASES.glob("*/interface.json")), ids=lambda path: path.parent.name
)
def test_no_released_name_argument_default_or_flag_has_changed(path, now):
    assert interface.breaks(json.loads(path.read_text()), now) == []


@pytest.mark.parametrize(
    ("table", "entry", "change", "message"),
    [
        ("names", "surefoot.make", lambda x: x.pop("seed"), "seed is gone"),
        ("names", "surefoot.make", lambda x: x["num_envs"].update(place=2), "place of num_envs"),
        ("names", "surefoot.PPOConfig", lambda x: x["gamma"].update(default="1"), "default of"),
        ("names", "surefoot.Env.step", lambda x: x.update(t={"default": "required"}), "required"),
        ("commands", "train sac", lambda x: x.pop("--tau"), "--tau is gone"),
        ("commands", "plot", lambda x: x["--x"].update(choices=["steps"]), "choices of --x"),
    ],
)
def test_each_kind_of_break_is_found(now, table, entry, change, message):
    later = copy.deepcopy(now)
    change(later[table][entry])
    (found,) = interface.breaks(now, later)
    assert message in found
    del later[table][entry]
    assert "gone" in interface.breaks(now, later)[0]
