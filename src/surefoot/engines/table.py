from types import SimpleNamespace as _Row  # MOVED

from surefoot.envs import table as _table  # MOVED
from surefoot.envs.table import with_workers  # noqa: F401  # MOVED


def named(name: str) -> _Row:  # MOVED
    return _Row(family=_table.family(name))  # MOVED
