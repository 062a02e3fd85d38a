# ruff: noqa  # MOVED
from surefoot.checks.randomization import check_randomizer  # MOVED
from surefoot.tasks import randomization
from surefoot.tasks.randomization import FIELDS, SAMPLES  # noqa: F401  # MOVED


class Randomizer(randomization.Randomizer):  # MOVED: and its builder calls check_randomizer
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.linked = sorted({*self.fields} - self.requested.keys())
        check_randomizer(self, kwargs.get("task"))
