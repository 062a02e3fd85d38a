"""Kernels of any width give one result, and a damaged cache only costs time."""

import llvmlite.binding as llvm
import numpy as np
import pytest
from mechanisms import mechanism, side_by_side, situations
from tracing import as_numpy

from surefoot.engines.simd.physics import CompiledPhysics
from surefoot.lanes import kernel


def sine():
    kernel._code.cache_clear()
    return as_numpy(lambda xp, x: [xp.sin(x)], np.arange(3.0))[0][0]


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:200] + bytes(len(x) - 200)]
)
def test_a_damaged_cache_is_compiled_again(damage, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "cache_folder", lambda: tmp_path)
    sine()
    whole = {path: path.read_bytes() for path in (tmp_path / "kernels").glob("[0-9a-f]*")}
    for path, content in whole.items():
        path.write_bytes(damage(content))
    np.testing.assert_allclose(sine(), np.sin(np.arange(3)), atol=1e-6)
    assert len(whole) == 2 and whole == {path: path.read_bytes() for path in whole}


def test_one_kernels_file_is_not_taken_for_anothers_and_no_cache_is_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "cache_folder", lambda: tmp_path)
    expected = sine()
    first, second = (tmp_path / "kernels").glob("[0-9a-f]*")
    first.write_bytes(second.read_bytes())
    assert (sine() == expected).all()
    monkeypatch.setattr(kernel, "cache_folder", lambda: first)  # a file, so nothing can be kept
    assert (sine() == expected).all()


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [8, 4])
def test_narrower_vectors_step_as_mujoco_does(lanes, monkeypatch):
    """On x86 with the instructions of AVX2 alone, and of SSE4.1, whose width is NEON's."""
    own = kernel.host()
    if llvm.get_process_triple().startswith("x86") and own.lanes >= lanes:
        own = kernel.Target("haswell" if lanes == 8 else "nehalem", "", lanes)
    monkeypatch.setattr(kernel, "host", lambda: own._replace(lanes=lanes))
    model = mechanism(1)
    result = side_by_side(model, situations(model, 37), ["qacc"])
    assert not len(result.gave_up) and result.errors("qacc").max() < 1e-3


@pytest.mark.slow
def test_the_same_source_compiles_for_neon_and_calls_nothing_outside(monkeypatch):
    texts = []
    monkeypatch.setattr(kernel, "host", lambda: kernel.Target("", "", 4))
    monkeypatch.setattr(kernel, "_code", lambda text, target: texts.append(text))
    CompiledPhysics(mechanism(1), ["sensordata"], ())
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine(opt=1)
    for text in (*texts, kernel._DRIVER.replace("LANES", "4")):
        lines = [x.split() for x in machine.emit_assembly(llvm.parse_assembly(text)).splitlines()]
        assert any(".4s" in word for words in lines for word in words)
        assert all(x[1].startswith(("segment", "move")) for x in lines if x[:1] == ["bl"])
