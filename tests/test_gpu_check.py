"""The script behind `make gpu-check`. That command's own steps are the rest of this suite's."""

import runpy
import sys
import time
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks/gpu_check.py"


@pytest.fixture
def script():
    return runpy.run_path(str(SCRIPT))["main"].__globals__


def test_it_goes_on_past_a_failure_and_a_hang_and_reports_all(script, monkeypatch, capsys):
    script["CARD"] = "print('a card')"
    script["checks"] = lambda device: {"Bad": ["-c", "1 / 0"], "Good": ["-c", "print('é')"]}
    script["benchmarks"] = lambda device: {"Rate": ["-c", "print(12345)"]}
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--device=cpu"])
    assert script["main"]() == 1
    report = Path("gpu-check.md").read_text("utf-8")
    for part in ("| Bad | FAILED", "ZeroDivision", "| Good | passed", "é", "12345", "a card"):
        assert part in report
    assert "torch 2." in report and "proves nothing about a GPU" in report
    assert "proves nothing about a GPU" in capsys.readouterr().out
    hang = ["-c", "import time; time.sleep(99)"]
    assert script["run"]("Hang", hang, "cpu", time.monotonic() + 0.2).verdict == "TIMED OUT"


@pytest.mark.slow
def test_with_no_gpu_it_fails_and_does_not_pass_on_the_cpu(script, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "argv", ["gpu_check.py"])
    assert script["main"]() == 1
    assert "| The card | FAILED" in Path("gpu-check.md").read_text("utf-8")


def test_its_steps_name_files_and_workloads_that_exist(script, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parents[1])
    from benchmarks.speed import workloads

    assert {step[-1] for step in script["benchmarks"]("cuda").values()} <= workloads("cuda").keys()
    for name, (path, *flags) in script["checks"]("cuda").items():
        if name.startswith("examples/"):
            assert all(flag.partition("=")[0] in Path(path).read_text() for flag in flags)
