"""Whether an engine agrees with C MuJoCo, kept on disk under a digest of all that decides it."""

import contextlib
import hashlib
import inspect
import json
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from surefoot.checks import comparison, situations
from surefoot.checks.comparison import EngineCheck
from surefoot.core import machine
from surefoot.core.errors import brief, notify
from surefoot.core.files import cache_folder, replacing
from surefoot.tasks import derived
from surefoot.tasks.model import set_fields


def complaint(check: EngineCheck, name: str) -> str | None:
    """A sentence, less its full stop, on why the engine cannot be trusted with the model, if so."""
    engine = check.engine.name
    try:
        found = difference(check, name)
    except Exception as error:  # an engine that is not proven is not trusted, whatever the reason
        return f"{engine} cannot be checked against C MuJoCo on {name} ({brief(error)})"
    return found and f"{engine} does not simulate {name} as C MuJoCo does: {found}"


def difference(check: EngineCheck, name: str) -> str | None:
    """As `comparison.difference`, but paid for once. A cache that fails only costs time."""
    digest = _digest(check)
    path = cache_folder() / "verdicts" / f"{digest}.json"
    with contextlib.suppress(OSError, ValueError):
        match json.loads(path.read_bytes()):
            case {"digest": kept, "difference": str() | None as found} if kept == digest:
                return found
    if machine.rank() == 0:
        notify(f"checking {check.engine.name} against C MuJoCo on {name} (once for each model)")
    found = comparison.difference(check)
    with contextlib.suppress(OSError), replacing(path) as temporary:
        temporary.write_text(json.dumps({"digest": digest, "difference": found}))
    return found


def _digest(check: EngineCheck) -> str:
    model = np.empty(mujoco.mj_sizeModel(check.model), np.uint8)
    mujoco.mj_saveModel(check.model, None, model)
    digest = hashlib.sha256(model.data)
    # The check's own code counts as its version.
    code: list[Any] = [comparison, situations, set_fields, derived]
    for part in (*code, *type(check.engine).__mro__[:-1]):
        digest.update(Path(inspect.getfile(part)).read_bytes())
    samples = [{k: x.tolist() for k, x in each.items()} for each in (*check.draws, *check.starts)]
    versions = [mujoco.__version__, check.engine.version()]
    asked = [sorted(check.fields), check.forces]
    digest.update(json.dumps([versions, asked, samples, _callbacks()], sort_keys=True).encode())
    return digest.hexdigest()


def _callbacks() -> list[str]:
    """The `mjcb_*` functions that are installed, which only C MuJoCo calls."""
    getters = [name for name in dir(mujoco) if name.startswith("get_mjcb_") and "time" not in name]
    found = {name: getattr(mujoco, name)() for name in getters}
    return [f"{name} {getattr(x, '__qualname__', '')}" for name, x in found.items() if x]
