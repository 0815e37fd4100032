"""A batch in parts gives what it gives whole: in accumulation, in evaluation, and when parts of it are empty."""

import numpy as np
import pytest

import anydiff as ad
from tests.training.losses_in_parts import DATA, MIXING, SEPARABLE, graph, part


@pytest.mark.parametrize("name", SEPARABLE)
@pytest.mark.parametrize("batch", ["batch", None])
def test_accumulated_calls_are_one_batch(name, batch, tmp_path):
    sd, whole = graph(name, batch=batch), graph(name)
    sd.train_step(sd.loss_variables, ad.Sgd(0.1, accumulate=3))
    for _ in range(2):
        whole["w"].value -= 0.1 * whole.calculate_gradients(DATA, "w")["w"]
        sd.steps["step"](part(0, 8)), sd.steps["step"](part(8, 10))
        sd.save(tmp_path / "graph")
        sd = ad.load(tmp_path / "graph", "numpy")
        sd.steps["step"](part(10, 11))
        np.testing.assert_allclose(sd["w"].value, whole["w"].value, rtol=1e-10)


@pytest.mark.parametrize("name", SEPARABLE)
def test_the_loss_of_a_data_set_does_not_depend_on_its_batches(name):
    sd = graph(name)
    expected = sd.loss_variables[0].eval(DATA).sum()
    for size in (1, 2, 11):
        scores = sd.evaluate(DATA, "y", "labels", batch_size=size, ignore_index=-100)
        assert scores.loss == pytest.approx(expected, rel=1e-10)


def test_batches_of_eight_and_one(sd):
    w, y = sd.var("w", 0.0), sd.placeholder("y", ("batch",))
    step = sd.train_step(((w - y) ** 2).mean() / 2, ad.Sgd(1, accumulate=2))
    step({"y": [0] * 8}), step({"y": [9]})
    assert w.value == pytest.approx(1)


ROWS = np.array([[0] * 9, [1] + [-100] * 8])


def tagger(sd, logits, batch="batch"):
    labels = sd.placeholder("labels", (batch, 9), "int64")
    scores = sd.broadcast_to(sd.var("w", logits), (*labels.shape, 2), name="scores")
    sd.set_loss_variables(sd.loss.sparse_softmax_cross_entropy(scores, labels, axis=-1))
    return sd


@pytest.mark.parametrize("batch", ["batch", 1])
def test_masked_rows_are_weighted_by_their_labels(sd, batch):
    tagger(sd, [0.0, 0], batch).fit({"labels": ROWS}, ad.Sgd(1, accumulate=2), batch_size=1)
    np.testing.assert_allclose(sd["w"].value, [0.4, -0.4], rtol=1e-6)
    sd["w"].value = [3, 0]
    history = sd.fit({"labels": ROWS}, ad.Sgd(0), batch_size=1, validation={"labels": ROWS})
    expected = np.log1p(np.exp(-3)) + 0.3
    assert [*history.loss, *history.validation_loss] == pytest.approx([expected] * 2)


@pytest.mark.parametrize(
    "name",
    ["ignored", "class weights", "masked", "at least one", "selected", "batch norm", "mean over a mean", "perplexity"],
)
def test_a_batch_without_labels_counts_for_nothing(name, executor_name):
    updater = ad.AdamW(0.1, weight_decay=0.5)
    sd, other = graph(name, executor_name), graph(name)
    history = sd.fit([part(0, 4), part(8, 10), part(4, 8)], updater)
    assert history.loss == pytest.approx(other.fit([part(0, 4), part(4, 8)], updater).loss)
    for variable in other.variables("variable") + other.variables("state"):
        if variable.name != "fit/count":
            np.testing.assert_allclose(sd[variable.name].value, variable.value, rtol=1e-9)
    assert sd.steps["fit"](part(8, 10)).loss == 0


def test_an_empty_mean_leaves_the_other_terms(executor_name):
    sd = graph("two means and a penalty", executor_name)
    w, x = sd["w"].value, part(8, 10)["x"]
    assert sd.fit(part(8, 10), ad.Sgd(1)).loss == pytest.approx([(x @ w).mean() / 2 + (w**2).sum()])
    np.testing.assert_allclose(sd["w"].value, w - 2 * w - x.mean((0, 1))[:, None] / 6)


def test_something_divided_by_nothing_is_still_an_error(sd):
    x = sd.placeholder("x", ("batch",))
    with pytest.raises(ad.NotFiniteError, match="divide"):
        sd.train_step((x + sd.var("w", 1.0)).sum() / x.sum(), ad.Sgd(1))({"x": [0, 0]})


@pytest.mark.parametrize(
    "name", ["extremes", "covariance", "centred", "softmax over examples", "slope of a mean", *list(MIXING)[:5]]
)
def test_accumulation_refuses_what_it_cannot_put_together_and_says_what_to_write(name):
    sd, other = graph(name), graph(name)
    with pytest.raises(
        ad.ArgumentError, match=r"mixes the batch's examples.*sd.broadcast_to\(loss, x.shape\[:1\]\).mean"
    ):
        sd.fit(DATA, ad.Sgd(1, accumulate=2))
    step = sd.train_step(sd.broadcast_to(sd.loss_variables[0], sd["x"].shape[:1]).mean(), ad.Sgd(1, accumulate=2))
    step(part(0, 8)), step(part(8, 11))
    first, second = (other.calculate_gradients(feeds)["w"] for feeds in (part(0, 8), part(8, 11)))
    np.testing.assert_allclose(sd["w"].value, other["w"].value - (8 * first + 3 * second) / 11)


def test_means_over_the_same_examples_share_an_accumulator():
    sd = graph("mean")
    sd.train_step([*sd.loss_variables, sd["y"].mean(), (sd["w"] ** 2).sum()], ad.Sgd(1, accumulate=2))
    assert [name for name in sd if "accumulated" in name] == ["step/w/accumulated"]


@pytest.mark.parametrize("shape", [(2, None), (2, "N"), ("T", "B"), ("time", None)])
def test_the_batch_may_stand_after_a_time(shape):
    sd = ad.Graph(executor="numpy")
    w, y = sd.var("w", 0.0), sd.placeholder("y", shape)
    step = sd.train_step(((w - y) ** 2).sum(0).mean() / 4, ad.Sgd(1, accumulate=2))
    step({y: np.zeros((2, 8))}), step({y: np.full((2, 1), 9)})
    assert w.value == pytest.approx(1)


def test_a_length_that_a_mask_shares_is_no_batch():
    sd = ad.Graph(executor="numpy")
    w, y, mask = sd.var("w", 0.0), sd.placeholder("y", ("batch", "T")), sd.placeholder("mask", ("T", "T"))
    step = sd.train_step(((w - y @ mask) ** 2).mean() / 2, ad.Sgd(1, accumulate=2))
    step({y: np.zeros((8, 2)), mask: np.eye(2)}), step({y: np.full((1, 2), 9), mask: np.eye(2)})
    assert w.value == pytest.approx(1)


def test_a_root_is_taken_last_even_if_the_batch_has_a_fixed_size():
    sd = ad.Graph(executor="numpy")
    w, y = sd.var("w", 0.0), sd.placeholder("y", (2,))
    step = sd.train_step(sd.math.sqrt(((w - y) ** 2).mean()), ad.Sgd(1, accumulate=2))
    step({y: [1, 1]}), step({y: [7, 7]})
    assert w.value == pytest.approx(4 / 5)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_mean_for_each_task_is_evaluated_over_all_the_data(size):
    sd = ad.Graph(executor="numpy")
    y = sd.placeholder("y", ("batch", 2))
    sd.set_loss_variables(((y**2).sum(0) / sd.math.maximum((y > 0).sum(0), 1)).mean())
    data = {"y": [[1, 0], [1, 0], [1, 0], [5, 7]]}
    assert sd.evaluate(data, y * 2, y, batch_size=size).loss == pytest.approx((28 / 4 + 49) / 2)


@pytest.mark.parametrize(
    "loss",
    [
        lambda sd, z, m: sd.loss.sparse_softmax_cross_entropy(z, sd.where(m[:, 0] > 0, 0, -100), reduction="sum"),
        lambda sd, z, m: sd.loss.sigmoid_cross_entropy(z, 0 * z, weights=m),
        lambda sd, z, m: sd.loss.softmax_cross_entropy(z, m * [1, 0, 0]),
        lambda sd, z, m: sd.math.sqrt(sd.loss.mean_squared_error(z, 0 * z, weights=m)),
    ],
)
def test_momentum_does_not_move_weights_when_every_target_is_ignored(loss):
    sd = ad.Graph(executor="numpy")
    w, m = sd.var("w", [1, 2, 3]), sd.placeholder("m", ("batch", 1))
    step = sd.train_step(loss(sd, 0 * m + w, m), ad.Adam(0.1))
    step({m: [[1]]})
    before = w.value
    assert step({m: [[0]]}).loss == 0 and np.array_equal(w.value, before) and before[0] != 1


def test_steps_share_a_narrow_weights_master():
    sd = ad.Graph(executor="numpy")
    w = sd.var("w", 1, dtype="bfloat16")
    down, up = sd.train_step(w * 1, ad.Sgd(1e-3)), sd.train_step(-w, ad.Sgd(5e-4))
    for _ in range(400):
        down(), up()
    assert float(w.value) == pytest.approx(0.8, abs=0.004)
