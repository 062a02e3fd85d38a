from surefoot.checks.comparison import Contacts, EngineCheck, Fields, Step  # noqa: F401  # MOVED
