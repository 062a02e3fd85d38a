"""A worker process by itself."""

import subprocess
import sys
from pathlib import Path

import worker_calls

from surefoot.studies.worker import Worker


def messages_of(function):
    """All that a worker sends, when it calls this function and is then dismissed."""
    worker = Worker({}, [path for path in sys.path if path])
    worker.send(function)
    worker.dismiss()
    messages = [worker.receive()]
    while messages[-1][0] != "died":
        messages.append(worker.receive())
    worker.close(0)
    return messages


def test_what_it_prints_comes_in_whole_lines_and_never_on_standard_output(capfd):
    lines = [line for kind, line in messages_of(worker_calls.talk) if kind == "printed"]
    assert lines == ["in pieces, é", "and more", "warning: mind the gap"]
    assert capfd.readouterr() == ("", "from C\n")


def test_it_leaves_ctrl_c_to_its_parent_and_a_kill_is_reported():
    assert messages_of(worker_calls.be_interrupted_and_then_killed) == [
        ("alive", None),
        ("died", "its process was ended by signal 9, as when memory runs out."),
    ]


def test_a_simulator_may_start_processes_of_its_own():
    assert messages_of(worker_calls.start_processes)[0] == ("exit codes", [0, 0])


def test_a_users_file_does_not_hide_a_module_of_pythons():
    Path("argparse.py").write_text("raise SystemExit(7)")
    assert messages_of(id) == [("died", "its process ended with code 0.")]


def test_nor_does_it_hide_one_from_the_helper_processes_that_the_first_worker_starts():
    Path("random.py").write_text("raise SystemExit('hidden')")
    script = (
        "import os; from surefoot.studies.worker import Worker\n"
        "worker = Worker({}, []); worker.dismiss(); worker.close(60)\n"
        "assert 'PYTHONSAFEPATH' not in os.environ"
    )
    Path("bin").mkdir()
    Path("bin/start.py").write_text(script)
    done = subprocess.run([sys.executable, "bin/start.py"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
