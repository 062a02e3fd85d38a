"""The gait: when a robot's legs step, and when they stand."""

import numpy as np
import pytest
from legged import Dog, walker

STILL, UPRIGHT = np.zeros((1, 3)), np.zeros((1, 2))


def run(gait, memory, steps, command=STILL, lean=UPRIGHT):
    """Whether the legs moved in each step."""
    moved = []
    for _ in range(steps):
        memory |= gait.update(np, memory, command, lean)
        moved.append(bool(memory["moving"][0]))
        memory["phase"] = gait.next_phase(memory)
    return moved


@pytest.mark.parametrize("robot", [Dog, walker])
@pytest.mark.parametrize("walked", [1, 9, 30])
def test_the_legs_step_to_a_halt_with_all_feet_down(robot, walked):
    gait = robot().gait
    memory, stride = gait.initial_memory(np, np.array([False])), len(gait.clock)
    assert not any(run(gait, memory, 5))
    assert all(run(gait, memory, walked, command=np.array([[0.5, 0, 0]])))
    moved = run(gait, memory, 3 * stride)
    assert stride < moved.index(False) == sum(moved) <= 2 * stride
    assert not gait.heights[memory["phase"] - 1].any()
    assert not gait.offsets(np, memory).any()


def test_a_standing_robot_that_leans_steps_to_catch_itself():
    gait = walker().gait
    memory = gait.initial_memory(np, np.array([True]))
    assert not any(run(gait, memory, 5, lean=np.array([[0.05, 0.05]])))
    assert all(run(gait, memory, 1, lean=np.array([[0, -0.2]])) + run(gait, memory, 20))
