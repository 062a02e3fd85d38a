"""MOVED."""

from surefoot.agents.attributes import restore as restore
