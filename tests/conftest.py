import gc
import os
import signal
from importlib.metadata import version

import pytest
import torch
from hypothesis import settings

import surefoot as sf
from surefoot.checks import verdicts

sf.testing.simulated_accelerator()  # before any backward pass, which fixes the list of devices
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # tests compile much and run little
if version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it does not know
    sooner = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", sooner)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
torch.set_num_threads(1)  # two test processes share the machine
gc.set_threshold(50_000, 20, 100)  # tracing and compiling make millions of objects


def pytest_collection_finish():
    gc.freeze()  # what has been imported lasts, so no search for garbage need go through it


def _gpu(name, present):
    return pytest.param(
        name, marks=[pytest.mark.gpu, pytest.mark.skipif(not present, reason=f"no {name}")]
    )


@pytest.fixture(
    params=[
        "simulated",
        _gpu("cuda", torch.cuda.is_available()),
        _gpu("mps", torch.backends.mps.is_available()),
    ]
)
def device(request):
    """The simulated accelerator, and each real one."""
    return torch.device(request.param, 0)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module", autouse=True)
def _mjx_is_checked_only_in_marked_modules(request):
    """The check costs a JAX compilation for each model."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("checks_mjx"):
            patch.setattr(verdicts, "complaint", lambda subject, name: None)
        yield
