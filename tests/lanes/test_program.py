"""What is traced folds, loops and branches as Python would, in each lane by itself."""

import numpy as np
import pytest
from tracing import compiled

from surefoot.lanes import codegen
from surefoot.lanes.functions import where
from surefoot.lanes.program import Cell, Program
from surefoot.lanes.tables import Records, Table, Variable


def test_constants_fold_and_equal_expressions_are_one():
    program = Program()
    x, y = (program.load(Cell(float)) for _ in range(2))
    assert x * 0 == 0 and x - x == 0
    assert x * 1 is x and x + 0 is x and -(x * -1) is x
    assert x * y is y * x and -x * -y is x * y and x + -y is x - y
    with pytest.raises(TypeError, match="branches on the value"):
        bool(x < y)


def test_work_leaves_the_loops_that_do_not_change_it_and_enters_the_branch_that_needs_it():
    program, out = Program(), Cell(float, space="state", row=1)
    x = program.load(out)
    dear, unused = x / 7, x * 11
    with program.count(3) as index:
        program.store(out, index + (steady := x * 5))
    with program.when(x > 0):
        program.store(out, dear)
    placed = codegen._schedule(program)
    assert (placed[steady].loops, placed[dear].branches, unused in placed) == (0, 1, False)


def test_a_loop_runs_until_its_last_lane_is_done():
    def collatz(program, start):
        number, steps = Variable(program, start[()]), Variable(program, 0)
        with program.loop() as again_if:
            x = number.get()
            number.set(where(x > 1, where(x & 1, 3 * x + 1, x >> 1), x))
            steps.add(x > 1)
            again_if(x > 1)
        return [(steps.get(), int)]

    (steps,), _ = compiled(collatz, np.array([1, 2, 3, 6, 7, 27] * 7))
    assert steps.tolist() == [0, 1, 7, 8, 16, 111] * 7


def test_records_hold_what_any_lane_asked_for():
    def sum_of_positives(program, row):
        records, total = Records(program, 5), Variable(program, 0.0)
        table, weights = Table(program, row), Table(program, [1.0, 2, 3, 4, 5])
        with program.count(5) as index, program.when(table[index] > 0):
            records.append(value=where(table[index] > 0, table[index], 0.0), weight=weights[index])
        with records.each() as index:
            total.add(records.get(index, "value") * records.get(index, "weight"))
        return [(total.get(), float)]

    rows = np.random.default_rng(0).normal(-1, 1, (50, 5))
    (totals,), _ = compiled(sum_of_positives, rows)
    np.testing.assert_allclose(totals, rows.clip(0) @ [1, 2, 3, 4, 5], rtol=1e-6)


def test_a_lane_that_gives_up_is_left_as_it_was():
    def double(program, x):
        program.gave_up = x[()] < 0
        return [(2 * x, float)]

    (doubled,), gave_up = compiled(double, np.array([1.0, -1, 2]))
    assert (doubled.tolist(), gave_up.tolist()) == ([2, 0, 4], [1])
