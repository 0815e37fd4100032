"""Exported layers: which ONNX ops they become, and that those give our values on onnxruntime."""

import numpy as np
import pytest

from anydiff.ir import core
from tests.serialization.export_rules.exporting import (
    INF,
    NAN,
    OPSETS,
    Exported,
    check,
    floats,
    spoiled,
    with_gradients,
)

IMAGES, CHANNELS, STEPS = floats(2, 4, 7, 6), floats(4), floats(5, 3, 2)
STATISTICS = CHANNELS, abs(CHANNELS)
LAYERS = [
    ("Conv", lambda sd, *a: sd.cnn.conv2d(*a, (2, 1), "same", (1, 2), 2), IMAGES, floats(4, 2, 2, 3), CHANNELS),
    ("ConvTranspose", lambda sd, *a: sd.cnn.deconv2d(*a, 2, 1, (1, 0), 2), IMAGES, floats(4, 2, 3, 2), CHANNELS),
    ("MaxPool", lambda sd, x: sd.cnn.max_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGES),
    ("MaxPool", lambda sd, x: sd.cnn.max_pool2d(x, 2, return_indices=True)[1], IMAGES),
    ("AveragePool", lambda sd, x: sd.cnn.avg_pool2d(x, 3, 2, 1), IMAGES),
    ("AveragePool", lambda sd, x: sd.cnn.avg_pool2d(x, 2, ceil_mode=True), IMAGES),
    ("GlobalAveragePool", lambda sd, x: sd.cnn.adaptive_avg_pool2d(x, 1), IMAGES),
    ("BatchNormalization", lambda sd, *a: sd.nn.batch_norm(*a), IMAGES, *STATISTICS),
    ("BatchNormalization", lambda sd, *a: sd.nn.batch_norm(*a), floats(3, 4), *STATISTICS, *STATISTICS),
    ("LayerNormalization", lambda sd, x: sd.nn.layer_norm(x, axis=(2, 3)), IMAGES),
    ("InstanceNormalization", lambda sd, *a: sd.nn.instance_norm(*a), IMAGES, CHANNELS),
    ("Softmax", lambda sd, x: sd.nn.softmax(x, 1), IMAGES),
    ("LogSoftmax", lambda sd, x: sd.nn.log_softmax(x), IMAGES),
    ("Softmax", lambda sd, x: sd.nn.dot_product_attention(x, x, x, is_causal=True), IMAGES),
    ("LSTM", lambda sd, *a: sd.rnn.lstm(*a), STEPS, floats(12, 2), floats(12, 3), floats(12)),
    ("GRU", lambda sd, *a: sd.rnn.gru(*a), STEPS, floats(9, 2), floats(9, 3), floats(9), -floats(9)),
    ("RNN", lambda sd, *a: sd.rnn.rnn(*a), STEPS, floats(3, 2), floats(3, 3)),
    ("Gemm", lambda sd, *a: sd.nn.linear(*a), floats(5, 3), floats(4, 3), CHANNELS),
    ("Gather", lambda sd, x: sd.take(x, [[-1, 0]], 2), IMAGES),
    ("Gather", lambda sd, x, i: sd.nn.embedding(i, x), floats(3, 2), np.int32([[2, 0]])),
    ("ReduceMean", lambda sd, x: x.mean((1, 3)), IMAGES),
    ("ArgMax", lambda sd, x: sd.argmax(x, 1), IMAGES),
    ("ArgMin", lambda sd, x: sd.argmin(x, keepdims=True), IMAGES),
    ("TopK", lambda sd, x: sd.top_k(x, 2, 1), IMAGES),
    ("Pad", lambda sd, x: sd.pad(x, 1, constant_values=3), IMAGES),
    ("Trilu", lambda sd, x: [sd.linalg.tril(x, -1), sd.linalg.triu(x, 2)], IMAGES),
    ("Resize", lambda sd, x: sd.image.resize(x, scale_factor=(3, 7)), IMAGES),
    ("Resize", lambda sd, x: sd.image.resize(x, (14, 24), mode="bilinear"), IMAGES),
    ("Resize", lambda sd, x: sd.image.resize(x, scale_factor=2, mode="linear"), floats(2, 2, 3, 1, 4)),
    ("DepthToSpace", lambda sd, x: [sd.cnn.depth_to_space(x, 2, mode) for mode in ("CRD", "DCR")], floats(2, 8, 2, 3)),
    ("SpaceToDepth", lambda sd, x: sd.cnn.space_to_depth(x, 2, "DCR"), floats(2, 3, 4, 6)),
    ("PRelu", lambda sd, *a: sd.nn.prelu(*a), IMAGES, CHANNELS),
    ("Dropout", lambda sd, x: sd.nn.dropout(x, 0.3), IMAGES),
]


@pytest.mark.parametrize("layer", LAYERS, ids=[layer[0] for layer in LAYERS])
def test_layers_become_the_matching_op(layer):
    op_type, build, x, *others = layer
    exported = Exported(build, x, *others, named=[1] + [0] * len(others)).check()
    assert op_type in exported.op_types
    guarded = Exported(build, x, *others, named=[1] + [0] * len(others), training=op_type != "Dropout")
    few_spoiled = np.where(floats(*x.shape) > 1, spoiled(x), x)
    empty = [(each, x[:0]) for each in (exported, guarded) if op_type != "ArgMin" and x.ndim > 2]
    for each, fed in [(guarded, spoiled(x)), (guarded, few_spoiled), *empty]:
        each.feeds[each.sd["x0"]] = fed
        each.check()
    Exported(build, x, *others, opset=OPSETS[0]).check()
    Exported(build, x, *others, named=9, opset=OPSETS[-1]).check()


@pytest.mark.parametrize(
    ("stride", "padding", "dilation", "groups"),
    [(1, 0, 1, 1), (2, 1, 1, 2), (3, "same", (1, 2), 4), ((2, 3), (4, 0), 2, 1)],
)
@pytest.mark.parametrize("batch", [0, 2])
def test_convolutions_and_their_adjoints(stride, padding, dilation, groups, batch):
    def conv(sd, x, weight):
        return sd.cnn.conv2d(x, weight, None, stride, padding, dilation, groups)

    def deconv(sd, x, weight):
        return sd.cnn.deconv2d(x, weight, None, stride, padding, 0, groups, dilation)

    for build in (conv, deconv):
        check(with_gradients(build), IMAGES[:batch], floats(4, 4 // groups, 3, 2))


def test_transposed_convolution_with_output_padding():
    def build(sd, x, weight):
        y = sd.cnn.deconv1d(x, weight, None, 2, 1, 1)
        return [y, *sd.grad(y.sum(), [x, weight])]

    expected = [np.float32([[values]]) for values in ([10, 102, 20, 200], [110, 111], [2, 3, 3])]
    check(build, np.float32([[[1, 2]]]), np.float32([[[1, 10, 100]]]), expected=expected, opsets=OPSETS)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation", "ceil_mode"),
    [(2, None, 0, 1, False), (3, 2, 1, 1, True), (2, 3, "same", 1, False), (2, 1, 0, 2, True), (2, 2, 1, (1, 7), True)],
)
def test_pools_and_their_gradients(kernel, stride, padding, dilation, ceil_mode):
    def largest(sd, x):
        return sd.cnn.max_pool2d(x, kernel, stride, padding, dilation, ceil_mode)

    def mean(sd, x):
        return sum(sd.cnn.avg_pool2d(x, kernel, stride, padding, ceil_mode, counted) for counted in (False, True))

    x = spoiled(IMAGES)
    x[0, 0], x[0, 1] = -INF, np.finfo("float32").min
    check(with_gradients(largest), x)
    check(with_gradients(mean), IMAGES)


@pytest.mark.parametrize("width", [1, 3])
def test_padding_before_a_pool_is_not_taken_for_the_pools_own(width):
    def padded(sd, x):
        return sd.pad(x, [(0, 0), (0, 0), (width, width), (width, 0)])

    for pool in (
        lambda sd, x: sd.cnn.max_pool2d(padded(sd, x), 2),
        lambda sd, x: sd.cnn.avg_pool2d(padded(sd, x), 2),
        lambda sd, x: sd.cnn.avg_pool2d(padded(sd, x), 3, padding=1, count_include_pad=False),
    ):
        check(pool, -abs(IMAGES))


def test_average_pool_does_not_count_what_ceil_mode_adds():
    x, expected = np.float32([[[1, 2, 3, 4]]]), np.float32([[[1, 3, 2]]])
    check(lambda sd, x: sd.cnn.avg_pool1d(x, 3, 2, 1, True), x, expected=expected, opsets=OPSETS)


@pytest.mark.parametrize(
    "build",
    [
        lambda sd, x: sd.nn.layer_norm(x),
        lambda sd, x: sd.nn.layer_norm(x + sd.math.abs(x) * 0, np.ones(4, "float32"), np.zeros(4, "float32")),
        lambda sd, x: sd.nn.instance_norm(x),
        lambda sd, x: sd.nn.group_norm(x, 1),
        lambda sd, x: sd.nn.batch_norm(x, None, None, training=True),
    ],
)
def test_normalising_far_from_zero(build):
    expected = np.float32([[[-1.3416354, -0.4472118, 0.4472118, 1.3416354]]])
    check(build, 40000 + np.float32([[[0, 1, 2, 3]]]), expected=expected, opsets=OPSETS)


def test_rows_of_minus_infinity():
    x = np.float32([[-INF, -INF], [-INF, 0], [-INF, NAN]])
    expected = [
        np.float32([[first] * 2, second, [NAN] * 2]) for first, second in [(NAN, [0, 1]), (NAN, [-INF, 0]), (0, [0, 1])]
    ]
    check(
        lambda sd, x: [sd.nn.softmax(x), sd.nn.log_softmax(x), core(sd).ops.attention_weights(x)], x, expected=expected
    )


def test_lstm_gates_are_reordered():
    weights = np.float32([[0.1], [0.3], [0.4], [0.2]]), np.zeros((4, 1), "float32")  # ONNX's [0.1, 0.2, 0.3, 0.4]
    expected = np.float32([[[0.1082411]], [[0.2737818]]])
    check(lambda sd, x: sd.rnn.lstm(x, *weights)[0], np.float32([[[1]], [[2]]]), expected=expected, opsets=OPSETS)


@pytest.mark.parametrize(("kind", "gates"), [("lstm", 4), ("gru", 3), ("rnn", 1)])
@pytest.mark.parametrize(("time", "batch"), [(5, 3), (0, 3), (5, 0)])
def test_recurrent_layers(kind, gates, time, batch):
    weights = floats(4 * gates, 2), floats(4 * gates, 4), *[None] * (kind == "gru"), floats(4 * gates)
    for reverse, has_lengths, has_start in [
        (False, True, True),
        (True, True, False),
        (True, False, True),
        (False,) * 3,
    ]:
        x, lengths = floats(time, batch, 2), np.minimum([0, 5, 2][:batch], time).astype("int64")
        x[3:4, 1:2, 0] = NAN
        if has_lengths:
            x[np.arange(time)[:, None] >= lengths] = NAN

        def build(sd, x, h0, lengths, reverse=reverse, has_lengths=has_lengths, has_start=has_start):
            options = {"h0": h0 if has_start else None, "lengths": lengths if has_lengths else None}
            return getattr(sd.rnn, kind)(x, *weights, reverse=reverse, **options)

        for named in (0, (2, 1, 1)):
            exported = Exported(build, x, floats(batch, 4), lengths, named=named, training=True).check()
            assert kind.upper() in exported.op_types or not (named or x.size)
        Exported(build, np.nan_to_num(x), floats(batch, 4), lengths, named=(2, 1, 1)).check()


@pytest.mark.parametrize(("kind", "gates"), [("lstm", 4), ("gru", 3), ("rnn", 1)])
@pytest.mark.parametrize("place", range(3))
def test_a_recurrent_layer_whose_weights_are_nan_gives_nan(kind, gates, place):
    weights = [floats(4 * gates, 2), floats(4 * gates, 4), floats(4 * gates)]
    weights[place] *= NAN
    expected = np.full((3, 4), NAN, "float32")
    check(lambda sd, *inputs: getattr(sd.rnn, kind)(*inputs)[0][-1], STEPS, *weights, expected=expected)


def test_a_residual_block_has_only_the_ops_that_it_was_built_from():
    def build(sd, x):
        statistics = sd.state("mean", CHANNELS), sd.state("variance", abs(CHANNELS))
        y = sd.cnn.conv2d(x, sd.var("w", floats(4, 4, 3, 3)), padding=1)
        y = sd.nn.relu(sd.nn.batch_norm(y, *statistics, sd.var("gamma", CHANNELS), sd.var("beta", CHANNELS)) + x)
        y = sd.nn.dropout(sd.cnn.adaptive_avg_pool2d(y, 1).flatten(1))
        return sd.nn.softmax(sd.nn.linear(y, sd.var("head", floats(4, 4)), sd.var("bias", CHANNELS)))

    expected = "Conv BatchNormalization Add Relu GlobalAveragePool Reshape Dropout Gemm Softmax"
    assert Exported(build, IMAGES, named=1).check().op_types == expected.split()
