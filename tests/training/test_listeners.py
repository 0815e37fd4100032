import csv

import pytest

import anydiff as ad
from tests.training.test_fit import line

ONE = {"x": [1.0]}


def scripted(values):
    """A listener that gives each epoch the figure "score"."""
    return lambda run: run.figures.update(score=values[run.epoch - 1])


def test_early_stopping_waits_and_restores():
    sd, stopping = line(), ad.EarlyStopping(2, monitor="score", min_delta=0.1, restore_best=True)
    history = sd.fit(ONE, ad.Sgd(1), epochs=9, listeners=[scripted([5, 6, 3, 2.95, 4, 0]), stopping])
    assert (history["score"], stopping.best_epoch, sd["w"].value) == ([5, 6, 3, 2.95, 4], 3, -2)


def test_an_unknown_figure_lists_the_known_ones():
    with pytest.raises(ad.UnknownNameError, match="figures are: loss"):
        line().fit(ONE, ad.Sgd(1), listeners=[ad.EarlyStopping(monitor="validation_accuracy")])


def test_checkpoints_by_epoch_and_by_figure(tmp_path):
    best = ad.Checkpoint(tmp_path / "best", monitor="score", mode="max")
    listeners = [scripted([1, 3, 2]), ad.Checkpoint(tmp_path / "all" / "{epoch}"), best]
    line().fit(ONE, ad.Sgd(1), epochs=3, listeners=listeners)
    assert [ad.load(tmp_path / name)["w"].value for name in ("all/1", "all/2", "all/3", "best")] == [0, -1, -2, -1]


def test_a_stop_within_an_epoch_is_carried_on_from():
    class Stopper(ad.Listener):
        def on_step(self, run):
            run.stop()

    sd, data = line(), {"x": [1, 10, 100]}
    assert sd.fit(data, ad.Sgd(1), epochs=5, batch_size=1, shuffle=False, listeners=Stopper()).loss == []
    sd.fit(data, batch_size=1, shuffle=False)
    assert (sd["w"].value, sd.steps["fit"].epoch) == (-110, 1)


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8", ","), ("utf-8-sig", ";"), ("utf-16", "\t")])
def test_the_log_keeps_old_rows_and_text_stays_text(tmp_path, encoding, delimiter):
    path = tmp_path / "log.csv"
    path.write_text("epoch,loss,note\r\n7,0.5,é".replace(",", delimiter), encoding)
    line().fit(ONE, ad.Sgd(1), epochs=2, listeners=[lambda run: run.figures.update({"=1+1,\n2": 4}), ad.CsvLog(path)])
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter=delimiter))
    assert [(row["epoch"], row["loss"], row["note"], row["'=1+1,\n2"]) for row in rows] == [
        ("7", "0.5", "é", ""),
        ("1", "1.0", "", "4"),
        ("2", "0.0", "", "4"),
    ]


@pytest.mark.parametrize(
    ("old", "new"),
    [("7;0,5;1,5E-05", "1;1,125;0,5"), ("7;1.234,5;0,5", "1;1,125;0,5"), ("7;1,234;0.5", "1;1.125;0.5")],
)
def test_the_log_keeps_its_decimal_mark(tmp_path, old, new):
    path = tmp_path / "log.csv"
    path.write_text(f"epoch;loss;learning_rate\n{old}\n")
    line().fit({"x": [1.125]}, ad.Sgd(0.5), listeners=[ad.CsvLog(path)])
    assert [row.rpartition(";")[0] for row in path.read_text().splitlines()[1:]] == [old, new]


def test_another_file_is_not_written_over(tmp_path):
    (tmp_path / "log.csv").write_text("name,age\n")
    sd = line()
    with pytest.raises(ad.FormatError, match="not a log"):
        sd.fit(ONE, ad.Sgd(1), listeners=[ad.CsvLog(tmp_path / "log.csv")])
    assert (tmp_path / "log.csv").read_text() == "name,age\n" and sd["w"].value == 1


def test_a_log_whose_columns_were_moved_and_retitled_is_carried_on(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("  \nLOSS,Learning Rate,Epoch\n7,8,9\n")
    line().fit({"x": [3.0]}, ad.Sgd(0.5), listeners=[ad.CsvLog(path)])
    rows = [row.rpartition(",")[0] for row in path.read_text().splitlines()]
    assert rows == ["LOSS,Learning Rate,Epoch", "7,8,9", "3.0,0.5,1"]


@pytest.mark.parametrize("name", ["best [1]", "{epoch}/best"])
@pytest.mark.parametrize("updater", [None, ad.Sgd(1, clip_value=9)], ids=["the same step", "a new step"])
def test_a_resumed_run_must_beat_the_saved_best(tmp_path, name, updater):
    def fit(sd, updater, *scores):
        remaining, best = iter(scores), ad.Checkpoint(tmp_path / "best" / name, monitor="score", mode="max")
        listeners = [ad.Checkpoint(tmp_path / "last"), lambda run: run.figures.update(score=next(remaining)), best]
        sd.fit(ONE, updater, epochs=len(scores), listeners=listeners)
        return sorted(float(ad.load(path)["w"].value) for path in (tmp_path / "best").rglob("best*"))

    before = fit(line(), ad.Sgd(1), 5)
    assert fit(ad.load(tmp_path / "last"), updater, 3, 4) == before == [0]
    assert fit(ad.load(tmp_path / "last"), updater, 6, 2)[0] == -3
    assert fit(line(), ad.Sgd(10), 1)[0] == -9  # a run from the start owes nothing to the file
