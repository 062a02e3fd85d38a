import gc
import os
import re
import signal
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

import surefoot as sf
from surefoot.checks import verdicts
from surefoot.envs import table

sf.testing.simulated_accelerator()  # before any backward pass, which fixes the list of devices
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # tests compile much and run little
if find_spec("jaxlib") and version("jaxlib").startswith("0.10."):  # XLA aborts on unknown flags
    sooner = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", sooner)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
torch.set_num_threads(1)  # two test processes share the machine
gc.set_threshold(50_000, 20, 100)  # tracing and compiling make millions of objects


NO_JAX = r"No module named '(jax|brax|mujoco_playground|mujoco.mjx)|DependencyError.*\[jax\]"


def pytest_addoption(parser):
    parser.addoption("--without-jax", action="store_true", help="leave out the tests that need JAX")
    parser.addoption("--simd", action="store_true", help="let every module's tasks take simd")


def _leave_out_if_it_needs_jax(node, report):
    """Only on request. Otherwise a test whose dependency is missing fails."""
    asked = report.failed and node.config.getoption("without_jax")
    if asked and re.search(NO_JAX, report.longreprtext):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, "it needs JAX")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _leave_out_if_it_needs_jax(collector, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _leave_out_if_it_needs_jax(item, (yield))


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


@pytest.fixture(scope="session", autouse=True)
def _with_no_code_trusted(tmp_path_factory):
    """The list of the code that this user has trained is kept in the user's data folder."""
    for name in ("XDG_DATA_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        os.environ[name] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module", autouse=True)
def _dear_steps_only_in_marked_modules(request):
    """MJX's check, and `simd`, each cost a compilation for each model."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("checks_mjx"):
            real = verdicts.complaint
            patch.setattr(
                verdicts, "complaint", lambda x, name: x.engine.name == "simd" and real(x, name)
            )
        if not (request.node.get_closest_marker("takes_simd") or request.config.getoption("simd")):
            patch.setitem(vars(table.ENGINES["simd"]), "automatic", False)
        yield
