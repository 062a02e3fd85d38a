"""Tries Surefoot on the GPU at hand, in under ten minutes: `python benchmarks/gpu_check.py`.

It runs the device tests, the five jobs' examples and short benchmarks, goes on past a failure, and
writes one report. It uses the checkout that it lies in and the packages of the Python that runs it,
and installs nothing. So it imports only the standard library.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CHECKS_END, BENCHMARKS_END = 420, 570
"""The seconds from the start at which what is still running is stopped."""
PACKAGES = ("torch", "triton", "jax", "jaxlib", "mujoco", "mujoco-mjx", "warp-lang", "brax")
CARD = """import sys, torch
device = torch.empty(1, device=sys.argv[1]).device
print(torch.cuda.get_device_name(device) if device.type == "cuda" else device)
print("PyTorch was built for CUDA", torch.version.cuda)"""


@dataclass
class Result:
    name: str
    verdict: str
    seconds: float
    output: str


def gpu_tests() -> list[Path]:
    """The files that have any. Others import packages that need not be installed."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return [x for x in files if re.search(r"\bdevice\s*\):\n|mark\.gpu", x.read_text("utf-8"))]


def checks(device: str) -> dict[str, list[str]]:
    """Each step's arguments to Python. These may run side by side."""
    tests = ["-m", "not slow", ROOT / "tests/testing"]
    if device != "cpu":
        tests = ["-m", "gpu", f"--numprocesses={max(1, (os.cpu_count() or 1) // 2)}", *gpu_tests()]
    examples = {
        "barkour": ["--steps=8192", "--film-steps=0"],
        "sunrise_brax": ["--steps=320"],
        "gradients_through_physics": ["--updates=2"],
        "ppo_gsde_maze": ["--steps=2048", f"--device={device}"],
        "cpu_envs_gpu_policy": [f"--device={device}"],
    }
    return {
        "The device tests": ["-m", "pytest", "-q", "-p", "no:cacheprovider", *map(str, tests)],
        "surefoot doctor": ["-m", "surefoot", "doctor"],
    } | {f"examples/{x}.py": [f"{ROOT}/examples/{x}.py", *more] for x, more in examples.items()}


def benchmarks(device: str) -> dict[str, list[str]]:
    """Each runs alone, with no peer, since none need be installed."""
    command = ["-m", "benchmarks.speed", f"--device={device}", "--rounds=3", "--alone"]
    names = ("ppo-cheetah", "sac-cheetah", "step-brax")
    return {f"Benchmark {name}": [*command, name] for name in names}


def run(name: str, arguments: list[str], device: str, deadline: float) -> Result:
    paths = os.pathsep.join([str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH", "")])
    hidden = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"} if device == "cpu" else {}
    env = os.environ | hidden | {"PYTHONPATH": paths, "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"}
    start, command = time.monotonic(), [sys.executable, *arguments]
    if start >= deadline:
        return Result(name, "NOT RUN", 0, "The steps before it took all the time.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        log = Path(folder, "output")
        with log.open("wb") as file:  # a pipe would wait for any process that the step left
            options = {"env": env, "cwd": folder, "stdout": file, "stderr": file}
            try:
                failed = subprocess.run(command, timeout=deadline - start, **options).returncode
                verdict = "FAILED" if failed else "passed"
            except subprocess.TimeoutExpired:
                verdict = "TIMED OUT"
        output = log.read_text("utf-8", "replace").strip()
    print(f"{verdict}: {name}", flush=True)
    return Result(name, verdict, time.monotonic() - start, output)


def version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def report(device: str, results: list[Result]) -> str:
    lines = [f"# Surefoot on {device}", ""]
    if device == "cpu":
        lines += ["This ran on the CPU. It proves nothing about a GPU.", ""]
    lines += [f"{platform.platform()}, Python {platform.python_version()}.", ""]
    lines += [
        ", ".join(map(version, PACKAGES)),
        "",
        "| Step | Verdict | Seconds |",
        "|---|---|---|",
    ]
    lines += [f"| {x.name} | {x.verdict} | {x.seconds:.0f} |" for x in results]
    for result in results:
        lines += ["", f"## {result.name}", "", "```", *result.output.splitlines()[-60:], "```"]
    return "\n".join([*lines, ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "mps", "cpu"])
    parser.add_argument("--out", type=Path, default="gpu-check.md")
    args = parser.parse_args()
    device, start = args.device, time.monotonic()
    results = [run("The card", ["-c", CARD, device], device, start + 60)]
    if results[0].verdict == "passed":  # else the tests would skip, and the examples take the CPU
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            steps = checks(device).items()
            results += pool.map(lambda step: run(*step, device, start + CHECKS_END), steps)
        results += [run(*x, device, start + BENCHMARKS_END) for x in benchmarks(device).items()]
    args.out.write_text(report(device, results), "utf-8")
    caveat = " It ran on the CPU, and proves nothing about a GPU." if device == "cpu" else ""
    print(f"The report is {args.out}.{caveat}")
    return int(any(result.verdict != "passed" for result in results))


if __name__ == "__main__":
    sys.exit(main())
