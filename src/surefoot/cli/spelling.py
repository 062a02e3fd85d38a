"""The flags of a shipped algorithm, read from its source, since importing PyTorch takes seconds."""

import ast
from collections.abc import Iterator
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def flags_of(algorithm: str) -> list[str] | None:
    """None if that is no shipped algorithm, or the package was installed without its source."""
    files = [_PACKAGE / "agents/config.py", *_PACKAGE.glob("algorithms/[a-z]*.py")]
    if algorithm not in [file.stem for file in files[1:]]:
        return None
    statements = [x for file in files for x in ast.parse(file.read_bytes()).body]
    classes = {x.name.lower(): x for x in statements if isinstance(x, ast.ClassDef)}

    def flags(config: str) -> Iterator[str]:
        for base in classes[config].bases:
            yield from flags(ast.unparse(base).lower())
        for field in classes[config].body:
            if isinstance(field, ast.AnnAssign):
                name = ast.unparse(field.target).replace("_", "-")
                yield f"--{name}"
                if "bool" in ast.unparse(field.annotation):
                    yield f"--no-{name}"

    return [*flags(f"{algorithm}config")]
