import io
import signal
import subprocess
import sys

import numpy as np
import pytest

import anydiff as ad

RNG = np.random.default_rng(0)
DATA = {"x": RNG.standard_normal((50, 4)).astype("float32")}
DATA["labels"] = DATA["x"][:, :3].argmax(1)


def classifier(sd):
    x, labels = sd.placeholder("x", ("batch", 4)), sd.placeholder("labels", ("batch",), "int64")
    first, second = (sd.var(n, shape=s, init=ad.init.Xavier()) for n, s in (("first", (4, 8)), ("second", (8, 3))))
    moments = sd.state("mean", shape=(8,)), sd.state("variance", np.ones(8, "float32"))
    hidden = sd.nn.dropout(sd.nn.relu(sd.nn.batch_norm(x @ first, *moments)), 0.2)
    logits = sd.matmul(hidden, second, name="logits")
    sd.set_loss_variables(sd.loss.sparse_softmax_cross_entropy(logits, labels, name="loss"))
    return sd


def line(executor="numpy", shape=("batch",)):
    """The loss is the mean of w * x, so the gradient is the batch's mean."""
    sd = ad.Graph(0, executor)
    sd.set_loss_variables((sd.var("w", np.float64(1)) * sd.placeholder("x", shape, "float64")).mean())
    return sd


def assert_same_bits(a, b):
    stored = [v for v in a.variables() if v.kind in ("variable", "state")]
    assert stored
    for variable in stored:
        np.testing.assert_array_equal(b[variable.name].value, variable.value, err_msg=variable.name, strict=True)


def test_batches_in_order_with_a_short_last_one():
    sd = line()
    history = sd.fit({"x": [1, 3, 5, 7, 10]}, ad.Sgd(0.1), batch_size=2, shuffle=False, validation={"x": [1, 2, 6]})
    assert sd["w"].value == pytest.approx(1 - 0.2 - 0.6 - 1)
    assert history.loss == pytest.approx([(2 * 2 + 2 * 0.8 * 6 + 0.2 * 10) / 5])
    assert history.validation_loss == pytest.approx([-0.8 * 3])


def test_each_epoch_sees_every_example_once_in_a_new_order():
    sd, seen = line(), []

    class Recorder(ad.Listener):
        def on_step(self, run):
            seen.append(run.loss)

    history = sd.fit({"x": np.arange(20)}, ad.Sgd(0), epochs=2, batch_size=1, listeners=[Recorder()])
    assert sorted(seen[:20]) == sorted(seen[20:]) == list(range(20)) != seen[:20] != seen[20:]
    assert history.loss == [9.5, 9.5] and sd.fit({"x": [1.0]}).epochs == [3]


def test_memory_maps_iterables_and_functions_give_the_same(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(5.0))
    batches = [{"x": [0, 1]}, {"x": [2, 3]}, {"x": [4]}]
    for data, size in [({"x": np.load(tmp_path / "x.npy", "r")}, 2), (batches, None), (lambda: iter(batches), None)]:
        sd = line()
        sd.fit(data, ad.Sgd(1), epochs=2, batch_size=size, shuffle=False)
        assert sd["w"].value == 1 - 2 * (0.5 + 2.5 + 4)


def test_the_batch_may_be_on_another_axis_and_settings_are_fed_whole():
    sd = ad.Graph(0)
    x, mask, scale = sd.placeholder("x", ("time", "batch")), sd.placeholder("mask", (3, 1)), sd.placeholder("s", ())
    sd.set_loss_variables((sd.var("w", 0.0) * x * mask * scale).sum())
    sd.fit({"x": np.ones((3, 7)), "mask": [[1], [0], [1]], "s": 2}, ad.Sgd(1), batch_size=2)
    assert (sd["w"].value, sd.steps["fit"].count) == (-28, 4)


@pytest.mark.parametrize("trips", [3, 5])
def test_the_batch_is_the_dim_that_all_placeholders_share(trips):
    sd, x = ad.Graph(0, "numpy"), np.arange(trips * 5.0).reshape(trips, 5)
    sd.set_loss_variables(sd.var("w", 0.0) * sd.placeholder("x", ("time", "n")) * sd.placeholder("y", ("n",)))
    sd.fit({"x": x, "y": np.arange(5)}, ad.Sgd(1), batch_size=2)
    assert (sd["w"].value, sd.steps["fit"].count) == (-(x * np.arange(5)).sum(), 3)


def test_a_ready_batch_may_hold_arrays_of_other_lengths():
    sd = ad.Graph(0, "numpy")
    edges, x = sd.placeholder("edges", ("edges",), "int64"), sd.placeholder("x", ("batch",))
    sd.set_loss_variables((sd.var("w", 1.0) * x[edges]).sum())
    batches = [{"edges": [0, 1, 1], "x": [1, 2]}, {"edges": [2], "x": [3, 4, 6]}]
    assert sd.fit(batches, ad.Sgd(0)).loss == [(2 * 5 + 3 * 6) / 5]
    with pytest.raises(ad.FeedError, match="differ in length"):
        sd.fit(batches[0], batch_size=1)


class OnlyOnce:
    def __init__(self):
        self.batches = iter([{"x": [1.0]}])

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"x": [1, 2], "y": [1]}, {}, 'differ in length: "x" has 2, "y" has 1'),
        ({"x": [], "y": []}, {}, "is empty"),
        ({}, {}, "is empty"),
        ([], {}, "is empty"),
        (iter([{"x": [1.0]}]), {"epochs": 2}, "used up after one epoch"),
        (OnlyOnce(), {"epochs": 2}, "used up after one epoch"),
        ({"x": [1]}, {"validation": iter([]), "epochs": 2}, "validation data is a generator"),
        ({"z": [1]}, {}, "no placeholder has that name"),
        ([([1], [2])], {}, "must be a dict"),
        (np.ones(3), {}, "dict of arrays or an iterable"),
        ([{"x": [1]}], {"batch_size": 2}, "already in batches"),
        ({"x": [1]}, {"batch_size": 0}, "at least 1"),
        ({"x": [1]}, {"listeners": [3]}, "ad.Listener"),
    ],
)
def test_bad_data_is_refused_with_its_cause(data, options, message):
    sd = line()
    sd.placeholder("y", ("batch",))
    with pytest.raises(ad.Error, match=message):
        sd.fit(data, ad.Sgd(0.1), **options)


def test_a_declared_batch_size_is_used_and_a_short_batch_is_refused_up_front():
    sd = line(shape=(2,))
    with pytest.raises(ad.FeedError, match="exactly 2"):
        sd.fit({"x": [1, 2, 3]}, ad.Sgd(1))
    sd.fit({"x": [1, 2, 3, 4]}, ad.Sgd(1))
    assert sd["w"].value == -4


def test_which_step_a_later_call_uses():
    sd = classifier(ad.Graph(0, "numpy"))
    with pytest.raises(ad.ArgumentError, match="needs an updater"):
        sd.fit(DATA)
    for updater, wrt in [
        (ad.Adam(0.1), None),
        (ad.Sgd(0.1), "second"),
        (None, None),
        (ad.Adam(0.1), None),
        (None, None),
    ]:
        sd.fit(DATA, updater, wrt=wrt)
    assert {name: step.epoch for name, step in sd.steps.items()} == {"fit": 3, "fit_1": 2}
    own = sd.train_step("loss", ad.Sgd(0.1))
    sd.fit(DATA, own)
    sd.fit(DATA)
    assert own.epoch == 2


def test_two_epochs_and_two_more_after_loading_are_four(sd, tmp_path):
    straight, options = classifier(sd).copy(), {"batch_size": 16, "epochs": 2}
    updater = ad.AdamW(ad.schedules.WarmUp(ad.schedules.Cosine(0.05, 20), 3), clip_norm=1, accumulate=3)
    whole = straight.fit(DATA, updater, batch_size=16, epochs=4)
    first = sd.fit(DATA, updater, **options, validation=DATA)
    sd.save(tmp_path / "graph")
    loaded = ad.load(tmp_path / "graph", sd.executor)
    assert first.loss + loaded.fit(DATA, **options).loss == whole.loss
    assert_same_bits(straight, loaded)


def test_a_gan_with_a_moving_average_carries_on_after_loading(sd, tmp_path):
    real = sd.placeholder("real", ("batch", 4))
    maker, critic = (sd.var(name, shape=(4, 4), init=ad.init.Xavier()) for name in ("maker", "critic"))
    average, fake = sd.state("average", maker.value), sd.random.normal(real.shape) @ maker
    scores = [sd.math.tanh(sd.nn.dropout(x) @ critic).mean() for x in (real, fake)]
    sd.train_step(scores[1] - scores[0], ad.RmsProp(0.01), critic, name="critic step")
    sd.train_step(-scores[1], ad.Adam(0.01), maker, updates={average: 0.9 * average + 0.1 * maker}, name="maker step")

    def train(graph, rounds):
        for _ in range(rounds):
            for step in graph.steps.values():
                step({"real": DATA["x"]})

    train(sd, 2)
    sd.save(tmp_path / "graph")
    loaded = ad.load(tmp_path / "graph", sd.executor)
    train(sd, 2)
    train(loaded, 2)
    assert_same_bits(sd, loaded)


def test_a_killed_run_resumes_from_its_last_checkpoint(tmp_path):
    program = """
import os, sys, anydiff as ad
from tests.training.test_fit import DATA, classifier
class Killer(ad.Listener):
    def on_step(self, run):
        if run.step.count == 11:
            os.kill(os.getpid(), 9)
listeners = [ad.Checkpoint(sys.argv[1], every_steps=5), Killer()]
classifier(ad.Graph(0, "numpy")).fit(DATA, ad.Adam(0.01), epochs=3, batch_size=8, listeners=listeners)
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "last"], check=False).returncode == -9
    resumed, straight = ad.load(tmp_path / "last", "numpy"), classifier(ad.Graph(0, "numpy"))
    assert (resumed.steps["fit"].count, resumed.steps["fit"].epoch) == (10, 1)
    history = resumed.fit(DATA, epochs=2, batch_size=8)
    assert history.loss == straight.fit(DATA, ad.Adam(0.01), epochs=3, batch_size=8).loss[1:]
    assert_same_bits(straight, resumed)


def test_ctrl_c_leaves_the_last_whole_step(sd):
    straight = classifier(sd).copy()
    sd.fit(DATA, ad.Adam(0.01), batch_size=8)
    before = signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    ignoring = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        for delay in np.linspace(0.002, 0.02, 12):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                sd.fit(DATA, epochs=10**4, batch_size=8)
    finally:
        signal.signal(signal.SIGINT, ignoring)
        signal.signal(signal.SIGALRM, before)
    sd.fit(DATA, batch_size=8)
    straight.fit(DATA, ad.Adam(0.01), epochs=sd.steps["fit"].epoch, batch_size=8)
    assert_same_bits(straight, sd)


def test_ctrl_c_just_after_a_step_keeps_its_loss(sd, monkeypatch):
    sd.set_loss_variables((sd.var("w", 1.0) * sd.placeholder("x", ("batch",))).mean())
    data, call = {"x": [1, 10, 100]}, ad.TrainStep.__call__

    def interrupted(step, feeds):
        call(step, feeds)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ad.TrainStep, "__call__", interrupted)
        sd.fit(data, ad.Sgd(1), batch_size=1, shuffle=False)
    assert sd.fit(data, batch_size=1, shuffle=False).loss == [(1 * 1 + 0 * 10 - 10 * 100) / 3]


def test_it_learns_and_evaluate_scores_it(sd):
    history = classifier(sd).fit(
        DATA, ad.Adam(0.05), epochs=30, batch_size=25, validation=DATA, metrics=("logits", "labels")
    )
    scores, logits = sd.evaluate(DATA, "logits", batch_size=7), sd["logits"].eval(DATA)
    assert scores.accuracy == (logits.argmax(1) == DATA["labels"]).mean() == history["validation_accuracy"][-1] > 0.9
    assert scores.loss == pytest.approx(sd["loss"].eval(DATA), rel=1e-5) == history.validation_loss[-1]
    errors = sd.evaluate({"x": DATA["x"], "target": logits + 2}, "logits", "target")
    assert (errors.mae, errors.loss) == (pytest.approx(2), None)


@pytest.mark.parametrize("batch_size", [None, 1, 2])
def test_the_kind_of_score_does_not_depend_on_the_batches(batch_size):
    sd = ad.Graph(0, "numpy")
    sd.outputs = [sd.placeholder("x", ("batch",)) * 1]
    assert sd.evaluate({"x": [1, 1, 1, 1], "y": [0, 1, 3, 1]}, batch_size=batch_size).mse == 5 / 4
    assert sd.evaluate({"x": [1, 1, 1, 1], "y": [0, 1, 1, 1]}, batch_size=batch_size).accuracy == 3 / 4


def test_a_running_variance_that_overflows_is_not_stored(sd):
    """The loss stays finite, but inference would give one answer for every input from then on."""
    with pytest.raises(ad.NotFiniteError, match='infinity that reached the next value of "variance"'):
        classifier(sd).fit(DATA | {"x": DATA["x"] * 1e25}, ad.Sgd(0.1))
    assert (sd["variance"].value == 1).all()


def test_the_bar_is_quiet_in_logs(capsys, monkeypatch):
    sd = line()
    sd.fit({"x": [1.0]}, ad.Sgd(0))
    assert capsys.readouterr() == ("", "")
    sd.fit({"x": [1.0]}, progress=True)
    assert capsys.readouterr().err.startswith("epoch 2/2  loss 1 ")
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    sd.fit({"x": [1.0]})
    assert "\repoch 3/3:" in terminal.getvalue()
