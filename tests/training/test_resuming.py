"""A run that is cut short and carried on is the straight run, and a run on other data is a new one."""

import csv
import signal
import weakref
from pathlib import Path

import numpy as np
import pytest

import anydiff as ad
from tests.training.test_fit import assert_same_bits


def centre():
    sd = ad.Graph(0, "numpy", dtype="float64")
    sd.set_loss_variables(((sd.var("w", 0) - sd.placeholder("x", ("batch",))) ** 2).mean())
    return sd


def batches(values):
    return [{"x": np.float64([value, value + 0.5])} for value in values]


class StopAfter(ad.Listener):
    def __init__(self, steps):
        self._steps = steps

    def on_step(self, run):
        if run.step.count == self._steps:
            run.stop()


@pytest.mark.parametrize("kind", [list, lambda data: lambda: iter(data)], ids=["list", "function"])
@pytest.mark.parametrize(
    ("values", "steps"),
    [(range(60), 10), (range(100, 120), 20), (range(100, 160), 60), (range(20), 20), ([0, *range(2, 61)], 60)],
)
def test_only_the_same_batches_resume_within_an_epoch(kind, values, steps, tmp_path):
    sd = centre()
    sd.fit(
        kind(batches(range(60))), ad.Sgd(0), listeners=[ad.Checkpoint(tmp_path / "a", every_steps=50), StopAfter(50)]
    )
    sd = ad.load(tmp_path / "a")
    history = sd.fit(kind(batches(values)))
    assert sd.steps["fit"].count == 50 + steps
    assert history.loss == pytest.approx([np.mean([batch["x"] ** 2 for batch in batches(values)])])


def test_other_arrays_of_the_same_length_and_the_rest_of_an_iterator_are_all_used():
    sd = centre()
    sd.fit({"x": np.arange(10.0)}, ad.Sgd(0), batch_size=1, listeners=[StopAfter(4)])
    assert sd.fit({"x": np.full(10, 2.0)}, batch_size=1).loss == [4] and sd.steps["fit"].count == 14
    stream = iter(batches(range(10)))
    sd.fit(stream, listeners=[StopAfter(18)]), sd.fit(stream)
    assert sd.steps["fit"].count == 24


def test_an_iterator_that_turns_out_to_differ_is_an_error():
    sd = centre()
    sd.fit(iter(batches(range(10))), ad.Sgd(0), listeners=[StopAfter(4)])
    with pytest.raises(ad.FeedError, match="2 batches were skipped"):
        sd.fit(iter(batches(range(2))))


def shuffled(values, noise=0):
    """Like a loader that shuffles, and perhaps augments."""
    generator = np.random.default_rng(len(values))
    return lambda: ({"x": part + noise * generator.random()} for part in np.split(generator.permutation(values), 2))


@pytest.mark.parametrize("kind", [lambda values: {"x": values}, shuffled], ids=["arrays", "a loader"])
@pytest.mark.parametrize("is_reloaded", [False, True])
def test_the_best_file_is_that_of_the_data_in_use(kind, is_reloaded, tmp_path):
    path, values = tmp_path / "best", np.float64([1, 2, 4, 5])
    sd, checkpoint = centre(), ad.Checkpoint(path, monitor="loss")
    sd.fit(kind(values), ad.Sgd(0.1), epochs=3, listeners=[checkpoint])
    best, sd = ad.load(path)["w"].value, ad.load(path) if is_reloaded else sd
    sd["w"].value = 50
    sd.fit(kind(values), listeners=[checkpoint])
    assert ad.load(path)["w"].value == best
    sd.fit(kind(values * 100), epochs=2, listeners=[checkpoint])
    assert ad.load(path)["w"].value == sd["w"].value


def test_data_that_changes_with_each_epoch_is_still_the_same(tmp_path):
    sd, data = centre(), shuffled(np.float64([1, 2, 4, 5]), 0.01)
    sd.fit(data, ad.Sgd(0.1), epochs=3, listeners=[ad.Checkpoint(tmp_path / "best", monitor="loss")])
    best, sd["w"].value = sd["w"].value, 50
    sd.fit(data, listeners=[ad.Checkpoint(tmp_path / "best", monitor="loss")])
    assert ad.load(tmp_path / "best")["w"].value == best


@pytest.mark.parametrize("cut_after", [2, 4, 7, 8])
@pytest.mark.parametrize("kind", [lambda values: {"x": values}, lambda values: [{"x": values}]], ids=["arrays", "list"])
def test_early_stopping_carries_on_from_a_checkpoint(cut_after, kind, tmp_path):
    """The weight passes the validation data's 5 in epoch 3, on its way to 10."""

    def fit(sd, epochs, validation=5.0):
        listeners = [ad.Checkpoint(tmp_path / "last"), stopping := ad.EarlyStopping(5, restore_best=True)]
        sd.fit(kind(np.float64([10])), ad.Sgd(0.1), epochs=epochs, validation=kind([validation]), listeners=listeners)
        return sd, (stopping.best_epoch, sd.steps["fit"].epoch)

    straight, epochs = fit(centre(), 50)
    assert epochs == (3, 8) and straight["w"].value == pytest.approx(10 - 10 * 0.8**3)
    fit(centre(), cut_after)
    for_other_data = ad.load(tmp_path / "last")
    resumed, epochs = fit(ad.load(tmp_path / "last"), 50)
    assert epochs == (3, 8)
    assert_same_bits(straight, resumed)
    assert fit(for_other_data, 9, 10.0)[1] == (cut_after + 9,) * 2


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield lambda *_: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("is_signal", [False, True])
def test_ctrl_c_drops_no_row_of_the_log(is_signal, ctrl_c, tmp_path):
    def interrupt(run):
        if run.epoch == 2 and not is_signal:
            raise KeyboardInterrupt
        if run.epoch == 2:
            ctrl_c()

    sd, listeners = centre(), [interrupt, ad.CsvLog(tmp_path / "log.csv")]
    with pytest.raises(KeyboardInterrupt):
        sd.fit({"x": [1.0]}, ad.Sgd(0.1), epochs=5, listeners=listeners)
    sd.fit({"x": [1.0]}, listeners=listeners)
    assert [row[0] for row in csv.reader((tmp_path / "log.csv").read_text().splitlines())] == ["epoch", "1", "2", "3"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_a_weak_references_callback_still_stops_fit(ctrl_c):
    def data():
        for batch in batches(range(5)):
            dying = set()
            reference = weakref.ref(dying, ctrl_c)
            del dying
            assert reference() is None
            yield batch

    sd = centre()
    with pytest.raises(KeyboardInterrupt):
        sd.fit(data, ad.Sgd(0.1))
    assert sd.steps["fit"].count == 1


def test_a_run_in_format_1_trains_on_as_it_did(tmp_path):
    """`centre` took three batches of this data in its second epoch, and so is between two accumulated calls.

    Its best figure is 0. The expected values are those of the release that saved it.
    """
    path = tmp_path / "best"
    path.write_bytes((Path(__file__).parents[1] / "serialization/saved/version_1_in_training.anydiff").read_bytes())
    sd, before = ad.load(path), path.read_bytes()
    history = sd.fit({"x": np.arange(7.0)}, epochs=2, batch_size=2, listeners=[ad.Checkpoint(path, monitor="loss")])
    np.testing.assert_allclose(
        [sd["w"].value, *history.loss], [0.5805376336046845, 11.675320030319913, 10.678363977288972], rtol=1e-12
    )
    assert path.read_bytes() == before


def dropping_last(centre):
    generator, values = np.random.default_rng(0), centre + np.linspace(-1, 1, 50)
    return lambda: ({"x": part} for part in generator.permutation(values)[:48].reshape(6, 8))


def generated(centre):
    generator = np.random.default_rng(centre)
    return lambda: ({"x": generator.normal(centre, 1, 8)} for _ in range(6))


@pytest.mark.parametrize("loader", [dropping_last, generated])
def test_a_loader_that_never_repeats_is_told_from_other_data(loader, tmp_path):
    sd, best, same = centre(), [ad.Checkpoint(tmp_path / "best", monitor="loss")], loader(1)
    sd.fit(same, ad.Sgd(0.1), listeners=best)
    sd["w"].value = 1000
    sd.fit(same, listeners=best)
    assert ad.load(tmp_path / "best").steps["fit"].epoch == 1
    sd.fit(loader(50), listeners=best)
    assert ad.load(tmp_path / "best").steps["fit"].epoch == 3


def test_the_order_of_many_rows_does_not_make_other_data(tmp_path):
    sd, best, x = centre(), [ad.Checkpoint(tmp_path / "best", monitor="loss")], np.linspace(0, 1, 5000)
    sd.fit({"x": x}, ad.Sgd(0.1), listeners=best)
    sd["w"].value = 1000
    sd.fit({"x": np.roll(x, 1)}, listeners=best)
    assert ad.load(tmp_path / "best").steps["fit"].epoch == 1


def test_a_best_validation_loss_in_format_1_is_found_again(tmp_path):
    """Such a file has no digest, and its figure for a sum was a mean over batches: here 8, for 32."""
    sd, data, path = ad.Graph(0, "numpy"), {"x": np.full(8, 2.0)}, tmp_path / "best"
    sd.set_loss_variables(((sd.var("w", 0) - sd.placeholder("x", ("batch",))) ** 2).sum())
    sd.fit(data, ad.Sgd(0))
    sd.state("<best figure>/validation_loss", 8, dtype="float64")
    sd.save(path)
    best = [ad.Checkpoint(path, monitor="validation_loss")]
    sd.fit(data, ad.Sgd(0.01), batch_size=2, validation=data, listeners=best)
    assert ad.load(path)["w"].value == pytest.approx(2 - 2 * 0.96**4)
