"""MOVED."""

import contextlib

from surefoot.agents.agent import check_settings as check_settings

as_stored = contextlib.nullcontext
