"""Keeps each verdict on disk, under a digest of all that it depends on."""

import contextlib
import hashlib
import inspect
import json
from pathlib import Path

import mujoco
import numpy as np

from surefoot.core import ranks
from surefoot.core.errors import notify
from surefoot.core.files import cache_folder, replacing
from surefoot.engines.agreement import comparison, reference, visits
from surefoot.engines.agreement.subject import Subject
from surefoot.tasks import derived, trials


def complaint(subject: Subject, name: str) -> str | None:
    """A sentence, less its full stop, on how the engine gets the model wrong, if it does."""
    found = difference(subject, name)
    return found and f"{subject.engine.name} does not simulate {name} as C MuJoCo does: {found}"


def difference(subject: Subject, name: str) -> str | None:
    """As `comparison.difference`, but paid for once. A cache that fails only costs time."""
    digest = _digest(subject)
    path = cache_folder() / "verdicts" / f"{digest}.json"
    with contextlib.suppress(OSError, ValueError):
        match json.loads(path.read_bytes()):
            case {"digest": kept, "difference": str() | None as found} if kept == digest:
                return found
    if ranks.rank() == 0:
        notify(f"checking {subject.engine.name} against C MuJoCo on {name} (once for each model)")
    try:
        found = comparison.difference(subject)
    except comparison.Unchecked as reason:
        notify(f"{name} is not checked, since {reason}")
        return None
    with contextlib.suppress(OSError), replacing(path) as temporary:
        temporary.write_text(json.dumps({"digest": digest, "difference": found}))
    return found


def _digest(subject: Subject) -> str:
    model = np.empty(mujoco.mj_sizeModel(subject.model), np.uint8)
    mujoco.mj_saveModel(subject.model, None, model)
    digest = hashlib.sha256(model.data)
    # The check's own code counts as its version.
    for part in (comparison, reference, visits, trials, derived, type(subject.engine)):
        digest.update(Path(inspect.getfile(part)).read_bytes())
    draws = subject.draws if subject.drawn_by is None else ()
    samples = [{name: x.tolist() for name, x in each.items()} for each in (*draws, *subject.starts)]
    versions = [mujoco.__version__, subject.engine.version()]
    asked = [sorted(subject.fields), subject.forces, subject.drawn_by]
    digest.update(json.dumps([versions, asked, samples, _callbacks()], sort_keys=True).encode())
    return digest.hexdigest()


def _callbacks() -> list[str]:
    """The `mjcb_*` functions that are installed, which only C MuJoCo calls."""
    getters = [name for name in dir(mujoco) if name.startswith("get_mjcb_") and "time" not in name]
    found = {name: getattr(mujoco, name)() for name in getters}
    return [f"{name} {getattr(x, '__qualname__', '')}" for name, x in found.items() if x]
