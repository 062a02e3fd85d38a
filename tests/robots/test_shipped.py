import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import mujoco
import numpy as np
import pytest

import surefoot as sf
from surefoot.cli.main import main
from surefoot.robots import menagerie, shipped


def checkout(*files):
    for file in files:
        Path("checkout", file).parent.mkdir(parents=True, exist_ok=True)
        Path("checkout", file).write_text("<mujoco/>")
    return Path("checkout").absolute()


def test_any_robot_of_the_installed_copies_is_found():
    assert menagerie("boston_dynamics_spot").parts[-2:] == ("boston_dynamics_spot", "scene.xml")
    assert menagerie("unitree_g1/scene_mjx.xml").is_file()
    assert menagerie("leap_hand").name == "scene_left.xml"
    with pytest.raises(sf.ConfigError, match=r"no 'unitree_go' here.*unitree_go1.*MENAGERIE_ROOT"):
        menagerie("unitree_go")
    with pytest.raises(sf.ConfigError, match=r"no file 'x.xml'.*go1.xml"):
        menagerie("unitree_go1/x.xml")


def test_a_checkout_is_the_only_source_once_it_is_named(monkeypatch):
    monkeypatch.setenv("MENAGERIE_ROOT", str(root := checkout("rover/scene.xml", "rover/a.xml")))
    assert menagerie("rover") == root / "rover/scene.xml"
    with pytest.raises(sf.ConfigError, match="It has rover"):
        menagerie("unitree_go1")
    monkeypatch.setenv("MENAGERIE_ROOT", "nowhere")
    with pytest.raises(sf.ConfigError, match="nowhere, which holds no robots"):
        menagerie("rover")


def test_deepminds_package_gives_the_rest(monkeypatch):
    package, root = types.ModuleType("mujoco_menagerie"), checkout("rover/flat.xml")
    package.__spec__, package.MenagerieError = ModuleSpec(package.__name__, None), OSError
    package.names = lambda: ["rover", "remote"]
    package.get = lambda name: types.SimpleNamespace(
        path=lambda: (root / name).resolve(strict=True),
        entry=lambda: types.SimpleNamespace(file="flat.xml"),
    )
    monkeypatch.setitem(sys.modules, package.__name__, package)
    assert menagerie("rover") == root / "rover/flat.xml"
    with pytest.raises(sf.DependencyError, match=r"could not fetch remote.*MENAGERIE_ROOT"):
        menagerie("remote")


@pytest.mark.slow
def test_with_no_source_the_error_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setattr(shipped, "_PACKAGES", ())
    monkeypatch.setitem(sys.modules, "mujoco_menagerie", None)
    with pytest.raises(sf.DependencyError, match=r'pip install "surefoot\[robots\]"'):
        sf.make("surefoot/Go1")
    assert main(["list", "surefoot/Go1"]) == 0 and "surefoot[robots]" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Go1", "BarkourVB", "G1"])
def test_fast_physics_has_the_files_own_contact_with_the_floor(name):
    def contact(physics):
        model = getattr(sf.robots, name)(physics=physics).model
        data = mujoco.MjData(model)
        data.qpos = model.key("standing").qpos - 0.01 * np.eye(model.nq)[2]
        mujoco.mj_forward(model, data)
        found = min((x for x in data.contact if x.pos[2] < 0.01), key=lambda x: x.dist)
        own = [found.dim, found.includemargin, *found.friction, *found.solref, *found.solimp]
        return [model.opt.cone, model.opt.impratio, *own]

    assert contact("fast") == pytest.approx(contact("full"))
