import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from small_agents import small

import surefoot as sf
from surefoot.core.files import replacing

STALLED_WRITE = """
import sys
from pathlib import Path
from surefoot.core.files import replacing
with replacing(Path("first")) as temporary:
    temporary.with_name(".tmpAb12Cd").write_text("as safetensors makes")
    print(flush=True)
    sys.stdin.read()
"""


def write(name, text="x"):
    with replacing(Path(name)) as temporary:
        temporary.write_text(text)


def names():
    return sorted(path.name for path in Path().iterdir())


def test_a_killed_writers_files_are_cleared_and_a_live_ones_are_not():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", STALLED_WRITE], **pipes) as process:
        process.stdout.readline()
        write("second")
        assert len(list(Path().rglob(".tmpAb12Cd"))) == 1
        process.kill()
    write("second")
    assert names() == ["second"]


def test_threads_may_write_one_file_of_the_longest_name():
    name = "n" * 255
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda digit: write(name, str(digit % 10) * 1000), range(40)))
    assert names() == [name] and len(set(Path(name).read_text())) == 1


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    home = tmp_path / "home"
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    agent = small("PPO", sf.make("CartPole-v1", 2))
    agent.save("~/a")
    assert sf.load(Path("~/a")).seed == agent.seed
    assert sf.export(agent, "~/p.pt2") == home / "p.pt2"
    assert names() == ["home"]
