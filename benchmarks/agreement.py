"""Runs the check of MJX against C MuJoCo over many models, to see that it does not cry wolf.

`python -m benchmarks.agreement [--menagerie FOLDER] [PATTERN ...]` prints a row for each model as
it goes. Verdicts are kept, so a survey that is stopped goes on where it was. Without a copy of the
MuJoCo Menagerie, the models that need one are left out: nothing is downloaded.
"""

import argparse
import fnmatch
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import mujoco

from surefoot.bridge.jax_setup import import_jax, import_simulator
from surefoot.checks import verdicts
from surefoot.checks.comparison import EngineCheck
from surefoot.core.errors import brief
from surefoot.envs import catalog
from surefoot.tasks.prepared import PreparedTask
from surefoot.tasks.randomization import Randomizer

ROBOTS = (
    "unitree_go1/scene.xml",
    "boston_dynamics_spot/scene.xml",
    "google_barkour_vb/scene_mjx.xml",
    "google_barkour_vb/scene.xml",
    "franka_emika_panda/mjx_single_cube.xml",
    "franka_emika_panda/scene.xml",
    "unitree_g1/scene_mjx.xml",
    "unitree_g1/scene.xml",
    "unitree_h1/scene.xml",
    "booster_t1/scene.xml",
    "berkeley_humanoid/scene.xml",
)


def shipped(name: str) -> EngineCheck:
    from surefoot.engines.jax.task import task_check

    task = PreparedTask(catalog.shipped_task(name)())
    how = task.task.randomization
    return task_check(task, Randomizer(how, task.model, "jax", task=task) if how else None)


def named_env(name: str, **env_kwargs: str) -> EngineCheck | None:
    """As `make` checks it, with its own randomization if it has any."""
    from surefoot.engines.jax.brax_style import BraxStyleSource

    function = catalog.default_randomization(name)
    source = BraxStyleSource(
        catalog.build_jax_env(name, env_kwargs), callable(function) and function
    )
    random = import_jax().random
    return source.engine_check(source.draw_fixed(random.split(random.PRNGKey(0), 3)))


def robot(path: Path) -> EngineCheck:
    from surefoot.engines.jax.check import Mjx
    from surefoot.engines.jax.task import mjx_step

    model = mujoco.MjModel.from_xml_path(str(path))
    fields = frozenset({"xpos", "xmat", "cvel", "actuator_force", "sensordata"})
    return EngineCheck(model, Mjx(model, advance=mjx_step), fields)


def cases(menagerie: Path | None) -> Iterator[tuple[str, Callable[[], EngineCheck | None]]]:
    for name in catalog.tasks():
        if name.startswith("surefoot/"):
            yield name, functools.partial(shipped, name)
    for name in catalog.jax_names("brax"):
        yield f"brax/{name}", functools.partial(named_env, f"brax/{name}", backend="mjx")
    playground = import_simulator("mujoco_playground", "playground")
    names = playground.dm_control_suite.ALL_ENVS
    if menagerie:
        # Playground clones the Menagerie only if this folder is missing.
        import_simulator("mujoco_playground._src.mjx_env").MENAGERIE_PATH = menagerie
        names = playground.registry.ALL_ENVS
    for name in names:
        yield f"playground/{name}", functools.partial(named_env, f"playground/{name}")
    for scene in ROBOTS if menagerie else ():
        yield f"menagerie/{scene}", functools.partial(robot, menagerie / scene)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'playground/Go1*'")
    parser.add_argument("--menagerie", type=Path, help="a copy of the MuJoCo Menagerie")
    arguments = parser.parse_args()
    if arguments.menagerie and not arguments.menagerie.is_dir():
        parser.error(f"{arguments.menagerie} is not a folder")
    print("| Model | CPU seconds | What differs |\n|---|---|---|")
    for name, build in cases(arguments.menagerie):
        if not any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns):
            continue
        try:
            check = build()
        except Exception as error:
            print(f"| {name} | | Does not load: {brief(error)} |", flush=True)
            continue
        start = time.process_time()
        found = (verdicts.complaint(check, name) or "") if check else "Has no MJX model"
        print(f"| {name} | {time.process_time() - start:.0f} | {found} |", flush=True)
        import_jax().clear_caches()


if __name__ == "__main__":
    main()
