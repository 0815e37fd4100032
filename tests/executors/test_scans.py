"""What the compiler saves, shares and leaves out when it lowers scans."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anydiff as ad
from anydiff.api.op_checking import check_executors_agree
from anydiff.executors.native import toolchain
from tests.executors.test_passes import kinds, tile_everything, weight
from tests.test_random_graphs import assert_close, for_random_seeds


def random_scans(sd, seed):
    """Two scans over the same items, whose carries and stacks overlap in every way, and two orders of gradients."""
    choose = random.Random(seed).choice
    trips, side = choose((1, 2, 5)), choose((1, 3, 17))
    items, w, a, b = (weight(sd, *rows, side, side, dtype="float64") for rows in ((trips,), (), (), ()))

    def trip(carry, item):
        h, c = carry
        gate, wave = sd.nn.sigmoid(h @ w + item), sd.math.sin(item)
        new = sd.math.tanh(gate * c + wave)
        values = [h, c, item, w, gate, wave, new, new, new.T, h.T, sd.flip(new, 0), c + item @ gate, new[:1] + 0 * w]
        return (choose(values), choose(values)), (choose(values), choose(values), choose(values)[0])

    first, ys = sd.scan(trip, (a, b), items, reverse=choose((False, True)))
    second, zs = sd.scan(trip, first, choose((items, ys[0])), reverse=choose((False, True)))
    outputs = [*second, *ys, *zs]
    loss = sum(sd.math.sin(x).sum() for x in (*outputs, items, w, a, b))
    slopes = sd.grad(loss, [items, w, a, b])
    return outputs + slopes + sd.grad(sum((slope**2).sum() for slope in slopes), [w, a])


@for_random_seeds(5)
def test_random_scans(seed):
    def run(executor):
        sd = ad.Graph(seed, executor)
        return sd.output({}, random_scans(sd, seed))

    assert_close(run("native"), run("numpy"), "float64")


def random_sequence_model(sd, seed):
    """Layers over (time, batch, width), of which a few mix the batch."""
    choose = random.Random(seed).choice
    time, batch, width = choose((2, 4, 7)), choose((4, 13, 26, 48)), choose((3, 4, 18))

    def new(*shape):
        return weight(sd, *shape)

    def scan(x):
        mix, w = choose((lambda h: h, lambda h: h, lambda h: sd.flip(h, 0), lambda h: sd.flip(h, 1))), new(width, width)
        items, reverse = (x, new(time)), choose((False, True))
        return sd.scan(lambda h, s: (y := sd.math.tanh(mix(h) @ w + s[0] * s[1]), y), x[0], items, reverse=reverse)[1]

    layers = [
        scan,
        lambda x: sd.rnn.lstm(x, new(4 * width, width), new(4 * width, width), lengths=np.arange(batch) % time)[0],
        lambda x: sd.nn.linear(x, new(width, width), new(width)),
        lambda x: (x.reshape(-1, width) @ new(width, width)).reshape(x.shape),
        lambda x: x * sd.nn.softmax(x.sum(2), 0)[..., None],
        lambda x: x + x.sum((0, 2), keepdims=True) / width,
        lambda x: sd.math.sin(x.transpose((1, 0, 2)).reshape(-1)).reshape(batch, time, width).transpose((1, 0, 2)),
        lambda x: sd.concat([x[1:], x[:1] * 2]),
        lambda x: sd.flip(x, 0),
    ]
    mixers = [
        lambda x: x - x.mean(1, keepdims=True),
        lambda x: sd.roll(x, 1, 1),
        lambda x: sd.roll(x.reshape(-1), width, 0).reshape(x.shape),
        lambda x: x.reshape(batch, time, width).transpose((1, 0, 2)),
    ]
    x = new(time, batch, width)
    for choices in (layers + mixers, layers[:2], layers + mixers, layers + mixers):
        x = choose(choices)(x)
    return [x, *sd.grad(sd.math.sin(x), sd.variables("variable"))]


@for_random_seeds(4)
def test_random_sequence_models_in_tiles_on_any_threads(seed):
    def run(executor, threads=1):
        patch.setattr(toolchain, "thread_count", lambda: threads)
        sd = ad.Graph(seed, executor)
        return sd.output({}, random_sequence_model(sd, seed))

    with pytest.MonkeyPatch.context() as patch:
        tile_everything(patch)
        alone, shared = run("native"), run("native", (3, 12)[seed % 2])
        assert_close(alone, run("numpy"), "float32")
    assert [x.tobytes() for x in alone.values()] == [x.tobytes() for x in shared.values()]


def test_a_recurrent_model_and_its_gradients_share_one_pass_over_the_batch():
    sd = ad.Graph(0, "native")
    weights = weight(sd, 44, 9), weight(sd, 44, 11), weight(sd, 44), weight(sd, 11, 9)
    y = sd.rnn.lstm(weight(sd, 40, 103, 9), *weights[:3])[0]
    gradients = sd.grad(sd.math.tanh(y @ weights[3]), weights)
    found = kinds(sd.compile(gradients))
    assert found.count("tiles") == 1 and found.count("  scan") == 2 and "contraction" not in found
    check_executors_agree(sd, gradients, None)


def test_values_too_large_to_save_are_computed_again():
    def contractions_in_loops(width):
        sd = ad.Graph(0, "native")
        up, down, start = weight(sd, 4, width), weight(sd, width, 4), weight(sd, 3, 4)
        last, _ = sd.scan(lambda h, _: (sd.math.tanh(h @ up) @ down, None), start, length=6)
        return kinds(sd.compile(sd.grad(last, start))).count("  contraction")

    assert (contractions_in_loops(8), contractions_in_loops(200)) == (4, 5)


def test_a_bad_index_fails_a_scan_that_has_nothing_else_to_do(sd):
    table, index = sd.var("table", np.float32([3, 4])), sd.placeholder("index", (), "int64")
    _, picked = sd.scan(lambda carry, _: (carry, table[index]), None, length=3)
    assert_allclose(picked.eval({index: 1}), [4, 4, 4])
    with pytest.raises(ad.Error, match="out of range"):
        picked.eval({index: 2})


def test_a_branch_reads_the_last_value_of_a_scan_whose_history_is_dropped(sd):
    x = sd.placeholder("x", (5,), "float64")
    last = sd.scan(lambda carry, _: (2 * carry,) * 2, x, length=3)[1][-1]
    y = sd.if_cond(x[0] > 0, lambda: last + 1, lambda: -last)
    assert_allclose(y.eval({x: np.ones(5)}), np.full(5, 9))
