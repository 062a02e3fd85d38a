import gc
import sys

import pytest

from surefoot.core import imports


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "large_package.py"
    sys.modules.pop("large_package", None)
    gc.unfreeze()
    gc.enable()


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_rests_during_an_import_and_is_left_as_found(module, enabled):
    module.write_text("import gc; collecting = gc.isenabled()")
    gc.unfreeze()
    if not enabled:
        gc.disable()
    assert not imports.load(module.stem).collecting
    assert (gc.isenabled(), gc.get_freeze_count()) == (enabled, 0)


def test_the_collector_runs_again_after_a_failed_import(module):
    module.write_text("raise ImportError")
    with pytest.raises(ImportError):
        imports.load(module.stem)
    assert gc.isenabled()


def test_objects_that_the_user_froze_stay_frozen(module):
    module.write_text("")
    gc.freeze()
    imports.load(module.stem)
    assert gc.get_freeze_count() > 0
