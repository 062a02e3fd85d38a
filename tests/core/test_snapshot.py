"""A snapshot gives back plain data with its types, and leaves the rest as it was built."""

import collections
import random

import numpy as np
import pytest
import torch
from carriers import Level, Stage

from surefoot.checkpoints import file
from surefoot.core.snapshot import restore, snapshot

Pair = collections.namedtuple("Pair", "left right")


def through_a_file(value, current=None):
    file.write("state", snapshot(value))
    return restore(current, file.read("state"))


@pytest.mark.parametrize(
    "value",
    [
        {1: (np.arange(3, dtype=np.uint32), None), "a": [True, 2**100, "text"]},
        np.float32(0.1),
        {(1, 2)},
        collections.deque([1.5], maxlen=2),
        collections.OrderedDict(b=1, a=np.arange(4.0)[::-2]),
        collections.Counter("aab"),
        list(range(100)),
        torch.tensor([0.1], dtype=torch.bfloat16),
        torch.tensor(0.1, dtype=torch.float64),
        Pair(Level(3), Stage.LATE),
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_data_comes_back_with_its_types(value):
    assert repr(through_a_file(value)) == repr(value)


def test_generators_go_on_where_they_were():
    def draws(generators):
        *others, last = generators
        return [x.random() for x in others], torch.rand((), generator=last)

    own = [np.random.default_rng(), np.random.RandomState(), random.Random()]
    own.append(torch.Generator().manual_seed(1))
    assert draws(through_a_file(own)) == draws(own)


def test_a_network_is_loaded_in_place_and_code_is_left_as_it_was_built():
    saved, built = ({"net": torch.nn.Linear(1, 1), "fn": fn} for fn in (min, max))
    assert through_a_file(saved, built) == built and built["net"].bias == saved["net"].bias


def test_a_list_of_another_librarys_objects_is_left_as_it_is():
    assert through_a_file({"bodies": [object()], "level": 3}, {"bodies": []}) == {
        "bodies": [],
        "level": 3,
    }


def test_a_snapshot_cannot_make_an_object_of_a_librarys_class():
    assert restore(None, snapshot(Level(3)) | {"name": "subprocess:Popen"}) is None
