"""Functions for a bare `Worker` to call. They need no PyTorch, so it starts at once."""

import multiprocessing
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path


def talk(parent):
    print("in", "pieces", end="", flush=True)
    print(", é\nand more", file=sys.stderr)
    warnings.warn("mind the gap", stacklevel=1)
    os.write(1, b"from C\n")


def be_interrupted_and_then_killed(parent):
    os.kill(os.getpid(), signal.SIGINT)
    parent.send("alive")
    os.kill(os.getpid(), signal.SIGKILL)


def start_processes(parent):
    child = multiprocessing.get_context("spawn").Process(target=int)
    child.start()
    child.join()
    Path("sibling.py").touch()
    Path("script.py").write_text("import sibling")
    parent.send("exit codes", [child.exitcode, subprocess.call([sys.executable, "script.py"])])
