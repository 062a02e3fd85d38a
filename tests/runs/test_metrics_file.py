"""`metrics.csv` in the hands of editors and spreadsheets."""

import builtins
import csv
import io
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reporters import RUN, agent, column, rows, train

import surefoot as sf
from surefoot.runs import sheet
from surefoot.runs.metrics import MetricsLog, read_rows

pytestmark = pytest.mark.usefixtures("undrawn")

FILE, RESCUED = Path("metrics.csv"), Path("metrics.rescued.csv")
TEXT = "steps,seconds,episode_return,loss\n10,0.5,nan,1.234567e-07\n20,1.25,-3,2\n"


def in_place(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())


def by_replacing(path, text):
    in_place(Path("saved"), text)
    os.replace("saved", path)


def opened(steps=20):
    in_place(FILE, TEXT)
    return MetricsLog(FILE, steps)


def append(log, *all_steps):
    for steps in all_steps:
        log.append({"steps": steps, "seconds": 2, "episode_return": 1, "loss": 0.1})


def lines(*all_steps):
    return "".join(f"{steps},2,1,0.1\n" for steps in all_steps)


SAVED_AGAIN = {
    "as it was": TEXT,
    "no last newline": TEXT.rstrip(),
    "Windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "old Mac": TEXT.replace("\n", "\r"),
    "empty rows and columns": TEXT.replace("\n", ",,\n") + ",,,,,\n\n",
    "quoted": "".join('"' + '","'.join(line.split(",")) + '"\n' for line in TEXT.split()),
    "spaces": TEXT.replace(",", ", "),
    "aligned": TEXT.replace(",", "  ,").replace("\n", " \n"),
    "tabs": TEXT.replace(",", "\t"),
    "decimal commas": TEXT.replace(",", ";").replace(".", ","),
    "sorted": "".join(TEXT.splitlines(True)[i] for i in (0, 2, 1)),
    "blank for NaN": TEXT.replace("nan", ""),
}
AMBIGUOUS = {
    "first line must name the columns": "My best run\n" + TEXT,
    "line 3 has '1,250' for 'seconds'": TEXT.replace("1.25", '"1,250"'),
    "line 2 has '0,5' for 'seconds'": TEXT.replace(",", ";").replace("0.5", "0,5"),
    "line 3 has '2.00E.01' for steps": TEXT.replace("20,", "2.00E+01,"),
    "line 3 has a value in a column with no name": TEXT.replace("1.25", "1,25"),
    "line 2 ends before 'loss'": TEXT.replace("0.5,", ""),
    "line 4 has 'Mean' for steps": TEXT + "Mean,1,1,1\n",
    "line 4 is a second, different row": TEXT + "20,1,1,1\n",
    "line 3 has 'oops' among the numbers": TEXT.replace("1.25", "oops"),
    "names 'loss' twice": TEXT.replace("seconds", "loss"),
    "not UTF-8": TEXT.encode("utf-16"),
}


@pytest.mark.parametrize("form", SAVED_AGAIN)
def test_a_file_that_was_saved_again_resumes_with_every_row(form):
    in_place(FILE, SAVED_AGAIN[form])
    append(MetricsLog(FILE, 20), 30)
    assert FILE.read_text() == TEXT + lines(30)


@pytest.mark.parametrize("save", [in_place, by_replacing, lambda path, text: path.unlink()])
@pytest.mark.parametrize(
    "text", [*SAVED_AGAIN.values(), "", TEXT[:44], TEXT.replace("1.234567e-07", "1.23E-07")]
)
def test_an_old_copy_that_is_saved_during_a_run_loses_no_row_and_no_digit(save, text):
    log = opened()
    append(log, 30)
    save(FILE, text)
    append(log, 40, 50)
    save(FILE, text)
    log.sync()
    assert FILE.read_text() == TEXT + lines(30, 40, 50)


@pytest.mark.parametrize("cause", AMBIGUOUS)
def test_an_ambiguous_file_is_left_alone_and_the_rows_wait_beside_it(cause):
    log = opened()
    in_place(FILE, AMBIGUOUS[cause])
    theirs = FILE.read_bytes()
    with pytest.warns(sf.SurefootWarning, match=f"{cause}.*rescued") as caught:
        append(log, 30, 40)
        log.sync()
        append(log, 50)
    with pytest.raises(sf.CheckpointError, match=f"{cause}.*has all the rows"):
        MetricsLog(FILE, 40)
    assert len(caught) == 1 and FILE.read_bytes() == theirs
    assert RESCUED.read_text() == TEXT + lines(30, 40, 50)
    FILE.unlink()
    MetricsLog(FILE, 40)
    assert FILE.read_text() == TEXT + lines(30, 40) and not RESCUED.exists()


def test_another_runs_rows_are_left_alone_until_the_file_is_mended():
    log = opened()
    in_place(FILE, TEXT + lines(25))
    with pytest.warns(sf.SurefootWarning, match="step 25, which this run did not write"):
        append(log, 30)
    in_place(FILE, TEXT)
    append(log, 40)
    assert FILE.read_text() == TEXT + lines(30, 40) and not RESCUED.exists()


def test_a_file_that_a_spreadsheet_has_locked_catches_up(monkeypatch):
    def locked(real):
        def call(*arguments, **options):
            if FILE in arguments:
                raise PermissionError(13, "Permission denied")
            return real(*arguments, **options)

        return call

    log = opened()
    with monkeypatch.context() as patch, pytest.warns(sf.SurefootWarning, match="has it open"):
        patch.setattr(builtins, "open", locked(open))
        patch.setattr(os, "replace", locked(os.replace))
        append(log, 30, 40)
        log.sync()
    assert RESCUED.read_text() == TEXT + lines(30, 40)
    log.sync()
    assert FILE.read_text() == TEXT + lines(30, 40) and not RESCUED.exists()


def test_a_users_own_columns_are_kept():
    log = opened()
    header, first, second = TEXT.split()
    in_place(FILE, f'{header},note,mine\n{first},"fell, twice",3.14159265358\n{second},,\n')
    append(log, 30)
    append(MetricsLog(FILE, 30), 40)
    table = list(csv.DictReader(io.StringIO(FILE.read_text())))
    assert [row["note"] for row in table] == ["fell, twice", "", "", ""]
    assert table[0]["mine"] == "3.14159265358" and "note" not in next(read_rows(FILE))


@pytest.mark.parametrize("size", range(1, 14))
def test_a_line_that_a_kill_cut_short_is_dropped(size):
    in_place(FILE, TEXT + "300,2,1,-1e-07"[:size])
    assert [row["steps"] for row in read_rows(FILE)][:2] == [10, 20]
    MetricsLog(FILE, 20)
    assert FILE.read_text() == TEXT


@given(st.lists(st.text("=+-@'\",; \t\r\na1é", min_size=1, max_size=4), unique=True, max_size=4))
def test_any_names_come_back_and_none_is_a_formula(names):
    names = ["steps", *names]
    text = "".join(sheet.Sheet(names, {1: dict.fromkeys(names, "1")}).lines())
    assert sheet.parse(text, FILE).columns == names
    header, values = csv.reader(io.StringIO(text, newline=""))
    assert len(header) == len(values) and not any(x[0] in "=+-@\t\r" for x in header)


def test_a_run_is_whole_after_an_editor_has_saved_over_it():
    path, name, copies = RUN / FILE, '=SUM(A1), "x"\ny', []

    def editor(metrics):
        metrics[name] = metrics["steps"]
        copies.append(path.read_text())
        if metrics["steps"] in (96, 160):
            by_replacing(path, copies[-2].rstrip())

    train(agent(), 224, "unbroken", callback=lambda m: m.update({name: m["steps"]}))
    train(agent(), 160, callback=editor)
    in_place(path, path.read_text().rstrip())
    train(agent(), 224, callback=editor)
    assert rows() == rows("unbroken") and column(name)[224] == 224


def test_a_refused_resume_changes_nothing():
    train(agent(), 32)
    in_place(RUN / FILE, "My best run\n" + (RUN / FILE).read_text())
    before = {file: file.read_bytes() for file in RUN.iterdir()}
    with pytest.raises(sf.CheckpointError, match="Remove any lines above"):
        train(agent(), 64)
    assert {file: file.read_bytes() for file in RUN.iterdir()} == before
