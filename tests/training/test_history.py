import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import anydiff as ad
from anydiff.training.history import History

RECORDS = [
    {"learning_rate": 0.1, "loss": np.float32(2), "seconds": 1},
    {"learning_rate": 0.1, "loss": 0.5, "seconds": 1, "validation_loss": 0.75, "validation_accuracy": 0.9},
    {"learning_rate": 0.05, "loss": 0.01, "seconds": 1},
]


def test_columns():
    history = History(RECORDS)
    assert history.loss == [2, 0.5, 0.01] and type(history.loss[0]) is float
    assert_array_equal(history.validation_loss, [np.nan, 0.75, np.nan])
    assert history.keys() == ["learning_rate", "loss", "seconds", "validation_loss", "validation_accuracy"]
    assert (len(history), history.epochs, dict(history)["seconds"]) == (3, [1, 2, 3], [1, 1, 1])
    with pytest.raises(ad.UnknownNameError, match="no 'accuracy'; it has: learning_rate, loss"):
        history["accuracy"]


def test_it_keeps_its_own_copy():
    records = [{"loss": 1.0}]
    history = History(records)
    records[0]["loss"] = history.loss[0] = 5.0
    assert history.loss == [1] and history.validation_loss == []


def test_repr():
    assert repr(History(RECORDS[:2])) == "<history of 2 epochs, loss 0.5, validation_loss 0.75>"
    assert repr(History(RECORDS[:1])) == "<history of 1 epoch, loss 2>"


def test_no_epochs():
    history = History([])
    assert (history.loss, history.keys(), history.epochs, repr(history)) == ([], [], [], "<history of 0 epochs>")
    with pytest.raises(ad.ArgumentError, match="nothing to plot"):
        history.plot()


def test_plotting_to_a_file_needs_no_pyplot(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    monkeypatch.delattr("matplotlib.pyplot", raising=False)
    panels = History(RECORDS).plot(tmp_path / "history.png").axes
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")
    assert [axes.get_title() for axes in panels] == ["loss", "accuracy", "learning rate"]
    assert [axes.get_yscale() for axes in panels] == ["log", "linear", "linear"]
    lines = {line.get_label(): line.get_xydata().tolist() for line in panels[0].lines}
    assert lines == {"training": [[1, 2], [2, 0.5], [3, 0.01]], "validation": [[2, 0.75]]}


def test_plotting_without_a_path_shows_the_figure(monkeypatch):
    from matplotlib import pyplot

    shown = []
    pyplot.switch_backend("agg")
    monkeypatch.setattr(pyplot, "show", lambda: shown.append(pyplot.gcf()))
    figure = History(RECORDS).plot()
    pyplot.close(figure)
    assert shown == [figure]


def test_odd_keys_and_values_are_drawn(tmp_path):
    figure = History([{"loss": np.inf, "validation_auroc": np.nan, r"$\cost{$": -1}]).plot(tmp_path / "history.svg")
    assert [axes.get_title() for axes in figure.axes] == ["loss", r"$\cost{$"]


def test_a_missing_matplotlib_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ad.Error, match=r"anydiff\[plots\]"):
        History(RECORDS).plot(tmp_path / "history.png")
