import numpy as np
import pytest

import anydiff as ad
from tests.serialization.import_rules.varying_sizes import check, imported, with_dims
from tests.serialization.one_node import floats, ints, on_reference

X = floats(2, 2, 7, 6)
POOLS = [
    ("MaxPool", {"outputs": 2}),
    ("MaxPool", {"outputs": 2, "storage_order": 1}),
    ("AveragePool", {}),
    ("AveragePool", {"count_include_pad": 1}),
    ("LpPool", {"p": 3}),
]


@pytest.mark.parametrize(
    "attributes",
    [
        {"pads": [1, 1, 1, 1], "ceil_mode": 1},
        {"pads": [0, 2, 1, 0]},
        {"pads": [2, 0, 2, 2], "ceil_mode": 1},
        {"pads": [1, 0, 0, 1], "ceil_mode": 1, "dilations": [2, 1]},
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER", "ceil_mode": 1},
        {"auto_pad": "VALID", "ceil_mode": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize(("op", "options"), POOLS, ids=str)
def test_geometry(op, options, attributes):
    check(op, X, kernel_shape=[3, 3], strides=[3, 2], named=(0, 2, 3), **options, **attributes)


@pytest.mark.parametrize("shape", [(1, 2, 5), (1, 2, 3, 4, 3)])
@pytest.mark.parametrize(("op", "options"), POOLS, ids=str)
def test_old_opsets_ranks_and_gradients(op, options, shape):
    rank = len(shape) - 2
    check(op, floats(*shape), kernel_shape=[2] * rank, pads=[1] * rank + [0] * rank, opset=8, gradients=True, **options)


@pytest.mark.parametrize(("op", "reduce"), [("MaxPool", np.max), ("AveragePool", np.mean)])
def test_four_spatial_axes(op, reduce):
    x = floats(1, 2, 2, 3, 2, 2)
    expected = reduce(np.lib.stride_tricks.sliding_window_view(x, (2,) * 4, (2, 3, 4, 5)), (-1, -2, -3, -4))
    check(op, x, kernel_shape=[2] * 4, oracle=lambda *_: [expected], gradients=True)


def test_an_average_never_counts_what_ceil_mode_adds():
    attributes = {"kernel_shape": [3], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    x = np.float32([[[1, 2, 3, 4]]])
    assert imported("AveragePool", x, pads=[1, 1], **attributes).tolist() == [[[1, 3, 2]]]
    assert imported("AveragePool", x, **attributes).tolist() == [[[2, 3.5]]]


@pytest.mark.parametrize("rank", [1, 2, 4])
@pytest.mark.parametrize("op", ["MaxPool", "GlobalMaxPool"])
def test_the_first_of_tied_values_gets_the_gradient(op, rank):
    attributes = {"kernel_shape": [3] * rank, "pads": [1] * rank + [0] * rank} if op == "MaxPool" else {}
    model, feeds = with_dims(op, np.ones((1, 1, *[2] * rank), "float32"), **attributes)
    sd = ad.from_onnx(model, "numpy")
    assert sd.grad(sd.outputs[0].sum(), sd.inputs[0]).eval(feeds).ravel().tolist() == [1] + [0] * (2**rank - 1)


def test_padding_never_beats_a_negative_integer():
    check("MaxPool", -np.arange(100, 129, dtype="int8").reshape(1, 1, -1), kernel_shape=[2], pads=[1, 0], outputs=2)


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(op):
    check(op, X, opset=13, named=(0, 2, 3), gradients=True)
    assert np.isnan(imported(op, np.float32([[[1, np.nan, 2]]])))


def test_unpooling():
    x, places = floats(1, 2, 2, 2), ints(0, 3, 9, 15, 16, 18, 29, 30).reshape(1, 2, 2, 2)
    check("MaxUnpool", x, places, kernel_shape=[2, 2], strides=[2, 2], opset=9, gradients=True)
    check("MaxUnpool", x, places, kernel_shape=[3, 3], strides=[3, 3], pads=[1, 0, 1, 1])
    check("MaxUnpool", x, places, ints(1, 2, 5, 4), kernel_shape=[2, 2], strides=[2, 2])
    with pytest.raises(ad.Error, match="out of range for the indices"):
        imported("MaxUnpool", x, places, kernel_shape=[2, 2])


@pytest.mark.parametrize(
    ("op", "options"), [("DepthToSpace", {"opset": 7}), ("DepthToSpace", {"mode": "CRD"}), ("SpaceToDepth", {})]
)
def test_blocks(op, options):
    check(op, floats(2, 18, 3, 6), blocksize=3, named=(0, 2, 3), **options)


def test_columns_to_an_image():
    geometry = {"pads": [1, 0, 0, 2], "strides": [2, 1], "dilations": [1, 2]}
    check("Col2Im", floats(2, 8, 8), ints(4, 4), ints(2, 2), named=(0,), gradients=True, **geometry)
    check("Col2Im", floats(1, 4, 8), ints(3, 2, 3), ints(2, 1, 2), oracle=on_reference)
    with pytest.raises(ad.Error, match="for this image_shape"):
        imported("Col2Im", floats(2, 8, 8), ints(4, 4), ints(2, 2))
