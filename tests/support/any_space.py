"""Every kind of space, for Hypothesis, and an env that has any of them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

FLOATS = [np.float16, np.float32, np.float64]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
SHAPES = [(), (1,), (3,), (2, 1), (1, 2, 2)]
FLOAT_BOUNDS = [
    (-1, 1),
    (-0.1, 0.3),  # float32 rounds both outward
    (0.7, 0.9),
    (0.1, 0.1),  # and holds no value between these
    (2, 2),
    (-60_000, 3),
    (0, np.inf),
    (-np.inf, -0.7),
    (-np.inf, np.inf),
]


def _largest(dtype):
    return min(np.iinfo(dtype).max, np.iinfo(np.int64).max)


def integer_bounds(dtype):
    least, most = np.iinfo(dtype).min, _largest(dtype)
    return [(0, 1), (3, 3), (max(least, -2), 5), (most - 4, most), (least, most)]


def box(dtype, shape, bounds):
    """Its entries take the pairs of `bounds` in turn."""
    low, high = (np.resize(np.array(ends, dtype), shape) for ends in zip(*bounds, strict=True))
    return spaces.Box(low, high, shape, dtype)


@st.composite
def boxes(draw, dtypes):
    dtype = draw(st.sampled_from(dtypes))
    if dtype is bool:
        known = [(0, 1), (0, 0), (1, 1)]
    else:
        known = FLOAT_BOUNDS if dtype in FLOATS else integer_bounds(dtype)
    bounds = draw(st.lists(st.sampled_from(known), min_size=1, max_size=3))
    return box(dtype, draw(st.sampled_from(SHAPES)), bounds)


@st.composite
def choices(draw):
    dtype, count = draw(st.sampled_from(INTEGERS)), draw(st.integers(1, 4))
    start = draw(st.sampled_from([0, 7, np.iinfo(dtype).min, _largest(dtype) - 4]))
    if shape := draw(st.sampled_from(SHAPES)):
        counts = np.resize([count, 2], shape)
        return spaces.MultiDiscrete(counts, dtype, start=np.full(shape, start, dtype))
    return spaces.Discrete(count, start=start, dtype=dtype)


def nested(leaves):
    def level(parts):
        keys = st.sampled_from(["b", "a", "left arm", "x.y"])
        entries = st.dictionaries(keys, parts, min_size=1, max_size=3)
        return entries.map(lambda x: spaces.Dict(list(x.items()))) | st.lists(
            parts, min_size=1, max_size=2
        ).map(spaces.Tuple)

    return leaves | st.recursive(leaves, level, max_leaves=4)


NUMBERS = boxes(FLOATS) | boxes(INTEGERS)
BITS = boxes([bool]) | st.sampled_from([1, 3, [2, 2]]).map(spaces.MultiBinary)
IMAGES = st.sampled_from([(8, 9), (8, 8, 1), (2, 9, 8), (2, 8, 8, 3)]).map(
    lambda shape: spaces.Box(0, 255, shape, np.uint8)
)
ACTIONS = nested(NUMBERS | choices() | BITS)
OBSERVATIONS = nested(NUMBERS | choices() | BITS | IMAGES)


class AnySpaces(gym.Env):
    """Observes, pays and ends at random, and checks that every action lies in its space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._draw(self.observation_space), {}

    def step(self, action):
        assert lies_in(self.action_space, action), action
        obs = self._draw(self.observation_space)
        return obs, self.np_random.normal(), self.np_random.random() < 0.2, False, {}

    def _draw(self, space):
        """One bound or the other. Gymnasium's own sampler overflows on wide integers."""
        if isinstance(space, spaces.Dict):
            return {key: self._draw(child) for key, child in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(map(self._draw, space))
        if isinstance(space, spaces.Box):
            ends = [np.nan_to_num(x, posinf=9, neginf=-9) for x in (space.low, space.high)]
        elif isinstance(space, spaces.MultiBinary):
            ends = [0, 1]
        else:
            count = space.n if isinstance(space, spaces.Discrete) else space.nvec
            ends = [space.start, space.start + (count - 1)]
        return np.where(self.np_random.random(space.shape) < 0.5, *ends).astype(space.dtype)


def lies_in(space, action):
    """`contains`, which takes the values of a Box with no axes as arrays only."""
    if isinstance(space, spaces.Dict):
        return action.keys() == space.keys() and all(lies_in(space[k], action[k]) for k in action)
    if isinstance(space, spaces.Tuple):
        return all(lies_in(*pair) for pair in zip(space, action, strict=True))
    return space.contains(np.asarray(action))
