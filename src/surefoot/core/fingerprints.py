from surefoot.core.objects import CONTAINERS, Snapshot, fingerprint, stored  # noqa: F401  # MOVED
