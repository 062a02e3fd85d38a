from surefoot.core.machine import cores_for_rank as cores  # noqa: F401  # MOVED
from surefoot.core.machine import on_one_machine, rank, world_size  # noqa: F401  # MOVED
