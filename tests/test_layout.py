"""Imports point down the layout of docs/architecture.md, and what we ship uses public names."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import surefoot as sf

SOURCE = Path(sf.__file__).parent
LAYERS = [
    ["__main__"],
    ["cli"],
    ["studies"],
    ["runs"],
    ["deploy"],
    ["algorithms", "adapters", "testing"],
    ["agents"],
    ["checkpoints", "compiling"],
    ["nn"],
    ["robots"],
    ["transforms"],
    ["envs"],
    ["engines"],
    ["checks", "dynamics"],
    ["tasks", "lanes"],
    ["bridge"],
    ["tree"],
    ["core"],
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
MODULES = sorted(SOURCE.rglob("*.py"))
MODULES.remove(SOURCE / "__init__.py")
HOMES = {
    alias.name: node.module or alias.name
    for node in ast.parse((SOURCE / "__init__.pyi").read_text()).body
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
}
"""The module that defines each public name."""
AS_A_USER = [
    path
    for path in MODULES
    if path.parent.name in ("algorithms", "robots") and path.stem != "__init__"
]


def package_of(path):
    return path.relative_to(SOURCE).parts[0].removesuffix(".py")


def imported(path):
    """Every dotted name that a file imports, within functions and for type checkers too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def ours(path):
    """Those within Surefoot, as the parts after `surefoot`."""
    parts = (name.split(".") for name in imported(path))
    inner = [name[1:] for name in parts if name[0] == "surefoot"]
    return [name for name in inner if name not in ([], ["__version__"])]


def test_imports_point_down():
    upward = []
    for path in MODULES:
        own = package_of(path)
        for first, *_ in ours(path):
            target = HOMES.get(first, first).partition(".")[0]
            if target != own and DEPTH[target] <= DEPTH[own]:
                upward.append((own, target, path.name))
    assert upward == []


def files_loaded_for(parts):
    """The files that an import of this name runs: the one that defines it, and its packages."""
    parts = [*HOMES[parts[0]].split("."), *parts[1:]] if parts[0] in HOMES else parts
    for length in range(1, len(parts) + 1):
        stem = SOURCE.joinpath(*parts[:length])
        yield from (x for x in (stem / "__init__.py", stem.with_suffix(".py")) if x in MODULES)


def test_no_files_import_each_other_in_a_circle():
    graph = {path: set() for path in MODULES}
    for path in MODULES:
        for parts in ours(path):
            *packages, home = files_loaded_for(parts)
            graph[path] |= {home, *(x for x in packages if x.parent not in path.parents)}
    graphlib.TopologicalSorter(graph).prepare()  # which raises a CycleError that names the files


@pytest.mark.slow
def test_the_lowest_layers_load_no_pytorch():
    low = [path for path in MODULES if package_of(path) in ("core", "tasks", "checks")]
    names = [".".join(path.relative_to(SOURCE.parent).with_suffix("").parts) for path in low]
    program = f"import sys, {', '.join(names)}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("path", AS_A_USER, ids=lambda path: path.name)
def test_algorithms_and_robots_use_public_names_alone(path):
    for parts in ours(path):
        if parts[0] == package_of(path) == "robots":  # a user's package has several files too
            continue
        owner = sf
        for part in parts:
            assert part in owner.__all__, f"surefoot.{'.'.join(parts)} is private"
            owner = getattr(owner, part)
    nodes = list(ast.walk(ast.parse(path.read_text())))
    used = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    defined |= {node.attr for node in used if isinstance(node.ctx, ast.Store)}
    private = {node.attr for node in used if node.attr[0] == "_" and node.attr[-2:] != "__"}
    assert private <= defined | {"_asdict", "_fields", "_replace"}  # a NamedTuple's, and public


def test_editors_see_the_names_that_programs_do():
    listed = ast.parse((SOURCE / "__init__.pyi").read_text()).body[-1].value
    assert sorted(ast.literal_eval(listed)) == sf.__all__
    assert all(hasattr(sf, name) for name in sf.__all__)


def test_tests_mirror_the_layout():
    folders = {path.parent.name for path in Path(__file__).parent.glob("*/test_*.py")}
    assert folders - {"release"} <= {path.name for path in SOURCE.iterdir() if path.is_dir()}
