"""The engine that `auto` takes, by the table of what each can do."""

import types

import pytest
import torch
from sled import Sled

import surefoot as sf
from surefoot.bridge import jax_setup
from surefoot.envs import table


def chosen(kind=table.Kind.TASK, device="cuda", num_envs=4096, **more):
    """Without building anything, so that no GPU is needed."""
    options = {"engine": "auto", "requires_grad": False, "workers": None, "randomize": None}
    request = types.SimpleNamespace(name="Sled", device=torch.device(device), num_envs=num_envs)
    vars(request).update(options | more)
    return table.choose(kind, request).name


def test_auto_takes_jax_only_for_gradients_or_a_large_batch_on_cuda(monkeypatch):
    monkeypatch.setattr(table, "jax_has_gpu", lambda: True)
    assert chosen() == chosen(device="cpu", num_envs=1, requires_grad=True) == "jax"
    for other in ({"device": "cpu"}, {"device": "mps"}, {"num_envs": 64}, {"workers": 2}):
        assert chosen(**other) == "native"
    assert chosen(table.Kind.V5) == "native"


def test_a_gpu_that_fails_to_start_stops_nothing_and_a_cpu_env_never_tries_it(monkeypatch, capsys):
    def import_jax():
        raise RuntimeError("Unable to initialize backend 'cuda'")

    monkeypatch.setattr(jax_setup.metadata, "entry_points", lambda **group: ["a CUDA plugin"])
    monkeypatch.setattr(jax_setup, "installed", lambda package: True)
    monkeypatch.setattr(jax_setup, "import_jax", import_jax)
    assert sf.make(Sled).engine == "native" and not capsys.readouterr().err
    assert chosen() == "native" and "Unable to initialize" in capsys.readouterr().err


def test_an_engine_is_installed_if_all_its_packages_are(monkeypatch):
    monkeypatch.setattr(jax_setup, "installed", lambda package: package != "warp-lang")
    assert [x.name for x in table.running(table.Kind.TASK) if x.installed] == [
        "simd",
        "native",
        "jax",
    ]


@pytest.mark.parametrize(
    ("name", "family", "with_workers"),
    [
        ("serial", "serial", "parallel"),
        ("parallel", "serial", "parallel"),
        ("native", "native", "native"),
        ("simd", "native", "simd"),
        ("jax", "jax", "jax"),
        ("a user's", "a user's", "a user's"),
    ],
)
def test_the_engines_that_stand_in_for_each_other(name, family, with_workers):
    assert (table.family(name), table.with_workers(name)) == (family, with_workers)
