"""The log of metrics, and `metrics.csv` in the hands of editors and spreadsheets."""

import builtins
import csv
import io
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reporters import RUN, agent, column, rows, train

import surefoot as sf
from surefoot.runs.metrics import MetricsLog, read_metrics

pytestmark = pytest.mark.usefixtures("undrawn")

HERE, FILE, LOG = Path(), Path("metrics.csv"), Path(".metrics.jsonl")
ASIDE = Path("metrics.edited-1.csv")
TEXT = "steps,seconds,episode_return,loss\n10,0.5,nan,1.234567e-07\n20,1.25,-3,2\n"


def in_place(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())


def by_replacing(path, text):
    in_place(Path("saved"), text)
    os.replace("saved", path)


def opened(steps=20):
    in_place(FILE, TEXT)
    return MetricsLog(HERE, steps)


def append(log, *all_steps):
    for steps in all_steps:
        log.append({"steps": steps, "seconds": 2, "episode_return": 1, "loss": 0.1})


def lines(*all_steps):
    return "".join(f"{steps},2,1,0.1\n" for steps in all_steps)


def table():
    return list(csv.DictReader(io.StringIO(FILE.read_text("utf-8"))))


SAVED_AGAIN = {
    "as it was": TEXT,
    "no last newline": TEXT.rstrip(),
    "Windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "old Mac": TEXT.replace("\n", "\r"),
    "empty rows and columns": TEXT.replace("\n", ",,\n") + ",,,,,\n\n  \n",
    "quoted": "".join('"' + '","'.join(line.split(",")) + '"\n' for line in TEXT.split()),
    "spaces": TEXT.replace(",", ", "),
    "aligned": TEXT.replace(",", "  ,").replace("\n", " \n"),
    "tabs": TEXT.replace(",", "\t"),
    "semicolons": TEXT.replace(",", ";"),
    "sorted": "".join(TEXT.splitlines(True)[i] for i in (0, 2, 1)),
    "blank for NaN": TEXT.replace("nan", ""),
}
UNREADABLE = [
    ("first line has no column 'steps'", "My best run\n" + TEXT),
    ("a column has no name", TEXT.replace("1.25", "1,25")),
    ("a column has no name", TEXT.replace("seconds", "")),
    ("or shares one", TEXT.replace("seconds", "loss")),
    ("not UTF-8", TEXT.encode("utf-16")),
]
SPOILT_NUMBERS = [
    ("'1,250'", TEXT.replace("1.25", '"1,250"')),
    ("'1,250'", TEXT.replace(",", ";").replace("1.25", "1,250")),
    ("'50%'", TEXT.replace("0.5", "50%").replace("1.25", "125%")),
    ("'oops'", TEXT.replace("1.25", "oops")),
    ("'Mean'", TEXT + "Mean,1,1,1\n"),
    ("step 10 ends too soon", TEXT.replace("0.5,", "")),
    ("two rows for step 20", TEXT + "20,1,1,1\n"),
]
NOTE_ON_NO_ROW = ("no row for step '15'", TEXT.replace("loss", "loss,note") + "15,1,1,1,fell\n")


@pytest.mark.parametrize("save", [in_place, by_replacing, lambda path, text: path.unlink()])
def test_an_old_copy_that_is_saved_during_a_run_loses_no_row_and_no_digit(save):
    rounded = TEXT.replace("1.234567e-07", "1.23E-07")
    for text in [*SAVED_AGAIN.values(), *dict(SPOILT_NUMBERS).values(), "", TEXT[:44], rounded]:
        log = opened()
        append(log, 30)
        save(FILE, text)
        append(log, 40, 50)
        save(FILE, text)
        log.sync()
        assert FILE.read_text() == TEXT + lines(30, 40, 50), text


@pytest.mark.parametrize(("cause", "text"), [*UNREADABLE, NOTE_ON_NO_ROW])
def test_a_file_that_cannot_be_taken_in_is_kept_aside(cause, text):
    log = opened()
    in_place(FILE, text)
    theirs = FILE.read_bytes()
    assert [row["loss"] for row in read_metrics(HERE)] == [1.234567e-07, 2]
    with pytest.warns(sf.SurefootWarning, match=f"{cause}.*kept as {ASIDE}") as caught:
        append(log, 30, 40)
        log.sync()
    assert len(caught) == 1 and FILE.read_text() == TEXT + lines(30, 40)
    in_place(FILE, text)
    with pytest.warns(sf.SurefootWarning, match=f"{cause}.*kept as metrics.edited-2.csv"):
        MetricsLog(HERE, 30)
    assert FILE.read_text() == TEXT + lines(30)
    assert ASIDE.read_bytes() == Path("metrics.edited-2.csv").read_bytes() == theirs


def test_a_file_that_a_spreadsheet_has_locked_catches_up(monkeypatch):
    def locked(real):
        def call(*arguments, **options):
            if FILE in arguments:
                raise PermissionError(13, "Permission denied")
            return real(*arguments, **options)

        return call

    log = opened()
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "open", locked(open))
        patch.setattr(os, "replace", locked(os.replace))
        with pytest.warns(sf.SurefootWarning, match="has it open") as caught:
            append(log, 30, 40)
            log.sync()
    assert len(caught) == 1 and FILE.read_text() == TEXT and len(read_metrics(HERE)) == 4
    log.sync()
    assert FILE.read_text() == TEXT + lines(30, 40)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace("; twice", ", twice"),
    ],
    ids=["plain", "Windows", "semicolons"],
)
def test_a_users_own_columns_are_kept(saved):
    log = opened()
    header, first, second = TEXT.split()
    text = f'{header},note,mine\n{first},"fell, twice",3.14159265358\n{second},,\n'
    in_place(FILE, saved(text))
    append(log, 30)
    append(MetricsLog(HERE, 30), 40)
    assert [row["note"] for row in table()] == ["fell, twice", "", "", ""]
    assert table()[0]["mine"] == "3.14159265358" and "note" not in read_metrics(HERE)[0]


def test_a_note_on_a_row_that_is_repeated_comes_back_with_it():
    append(opened(), 30)
    in_place(FILE, FILE.read_text().replace("loss", "loss,note").replace("0.1\n", "0.1,fell\n"))
    append(MetricsLog(HERE, 20), 30)
    assert [row["note"] for row in table()] == ["", "", "fell"]


def test_a_users_column_is_not_overwritten_by_a_new_metric_of_its_name():
    log = opened()
    theirs = TEXT.replace("loss", "loss,speed").replace("-3,2", "-3,2,fast")
    in_place(FILE, theirs)
    with pytest.warns(sf.SurefootWarning, match="as your 'speed'"):
        log.append({"steps": 30, "speed": 4})
    assert ASIDE.read_text() == theirs and [row["speed"] for row in table()] == ["nan", "nan", "4"]


def test_a_metric_that_came_after_the_checkpoint_is_not_taken_for_a_users():
    opened().append({"steps": 30, "late": 1})
    MetricsLog(HERE, 20)
    assert FILE.read_text() == TEXT


def test_a_line_of_the_log_that_was_cut_short_is_dropped():
    append(opened(), 30)
    whole = LOG.read_bytes()
    for size in range(2, len(whole.splitlines()[-1]), 7):
        in_place(LOG, whole[:-size])
        in_place(FILE, TEXT)
        assert [row["steps"] for row in read_metrics(HERE)] == [10, 20]
        append(MetricsLog(HERE, 20), 30)
        assert LOG.read_bytes() == whole and FILE.read_text() == TEXT + lines(30)


def test_a_row_is_appended_without_reading_or_replacing_a_file(monkeypatch):
    log = opened()
    with monkeypatch.context() as patch:
        for owner, name in ((os, "replace"), (Path, "read_bytes"), (Path, "read_text")):
            patch.delattr(owner, name)
        append(log, 30, 40)
        log.sync()
    assert FILE.read_text() == TEXT + lines(30, 40)


def test_a_log_that_is_removed_during_a_run_is_written_again():
    log = opened()
    LOG.unlink()
    append(log, 30)
    FILE.unlink()
    assert [row["steps"] for row in read_metrics(HERE)] == [10, 20, 30]


@settings(max_examples=40)
@given(st.lists(st.text("=+-@'\",; \t\r\na1é", min_size=1, max_size=4), unique=True, max_size=4))
def test_any_names_come_back_and_none_is_a_formula(names):
    names = ["steps", "seconds", "episode_return", *names]
    with tempfile.TemporaryDirectory() as run:
        MetricsLog(Path(run), 0).append(dict.fromkeys(names, 1))
        Path(run, LOG).unlink()
        assert read_metrics(Path(run)) == [dict.fromkeys(names, 1)]
        text = Path(run, FILE).read_bytes().decode()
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


# Folders of earlier releases, in which metrics.csv is the only record.


@pytest.mark.parametrize("form", SAVED_AGAIN)
def test_an_old_file_that_was_saved_again_resumes_with_every_row(form):
    in_place(FILE, SAVED_AGAIN[form])
    assert [row["seconds"] for row in read_metrics(HERE)] == [0.5, 1.25] and not LOG.exists()
    append(MetricsLog(HERE, 20), 30)
    assert FILE.read_text() == TEXT + lines(30)


@pytest.mark.parametrize(("cause", "text"), UNREADABLE + SPOILT_NUMBERS)
def test_an_ambiguous_old_file_is_refused_with_the_cause(cause, text):
    in_place(FILE, text)
    for read in (lambda: MetricsLog(HERE, 20), lambda: read_metrics(HERE)):
        with pytest.raises(sf.CheckpointError, match=f"{cause}.*Save it as CSV"):
            read()
    assert list(HERE.iterdir()) == [FILE]


def test_an_old_file_with_decimal_commas_gives_the_same_rows():
    in_place(FILE, TEXT.replace(",", ";").replace(".", ","))
    append(MetricsLog(HERE, 20), 30)
    assert FILE.read_text() == TEXT + lines(30)


def test_an_old_file_keeps_a_users_words():
    in_place(FILE, TEXT.replace("loss", "loss,note").replace("-07", "-07,fell").rstrip())
    append(MetricsLog(HERE, 20), 30)
    assert [row["note"] for row in table()] == ["fell", "", ""]


def test_an_old_column_of_words_may_have_nan_in_its_gaps():
    in_place(FILE, "steps,note\n10,fell\n20,nan\n")
    assert read_metrics(HERE) == [{"steps": 10}, {"steps": 20}]


def test_the_rows_that_an_old_run_rescued_are_its_record():
    in_place(FILE, "My best run\n" + TEXT)
    in_place(Path("metrics.rescued.csv"), TEXT + lines(30))
    with pytest.warns(sf.SurefootWarning, match="kept as"):
        MetricsLog(HERE, 30)
    assert FILE.read_text() == TEXT + lines(30)


@pytest.mark.parametrize("size", range(1, 14))
def test_an_old_line_that_a_kill_cut_short_is_dropped(size):
    in_place(FILE, TEXT + "300,2,1,-1e-07"[:size])
    assert [row["steps"] for row in read_metrics(HERE)][:2] == [10, 20]
    MetricsLog(HERE, 20)
    assert FILE.read_text() == TEXT


def test_a_refused_resume_changes_nothing():
    train(agent(), 32)
    (RUN / LOG).unlink()
    in_place(RUN / FILE, "My best run\n" + (RUN / FILE).read_text())
    before = {file: file.read_bytes() for file in RUN.iterdir()}
    with pytest.raises(sf.CheckpointError, match="no column 'steps'"):
        train(agent(), 64)
    assert {file: file.read_bytes() for file in RUN.iterdir()} == before
