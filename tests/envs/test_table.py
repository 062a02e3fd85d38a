"""The engine that `auto` takes, by the table of what each can do."""

import pytest
from sled import Sled

import surefoot as sf
from surefoot.envs import table


@pytest.mark.slow
def test_a_gpu_draws_a_task_to_jax_unless_workers_are_asked_for(monkeypatch):
    assert sf.make(Sled).engine == "native"
    monkeypatch.setattr(table, "jax_has_gpu", lambda: True)
    assert sf.make(Sled).engine == "jax"
    assert sf.make(Sled, workers=1).engine == sf.make("Hopper-v5").engine == "native"


@pytest.mark.parametrize(
    ("name", "family", "with_workers"),
    [
        ("serial", "serial", "parallel"),
        ("parallel", "serial", "parallel"),
        ("native", "native", "native"),
        ("jax", "jax", "jax"),
        ("a user's", "a user's", "a user's"),
    ],
)
def test_only_serial_and_parallel_stand_in_for_each_other(name, family, with_workers):
    assert (table.family(name), table.with_workers(name)) == (family, with_workers)
