import itertools

import numpy as np
import pytest

import anydiff as ad
from tests.serialization.import_rules.varying_sizes import check, imported
from tests.serialization.one_node import floats, on_reference

X = floats(2, 4, 6, 5)


@pytest.mark.parametrize("opset", [7, 22])
@pytest.mark.parametrize(
    "attributes",
    [
        {"pads": [1, 2, 1, 2], "dilations": [2, 1]},
        {"pads": [0, 2, 3, 1], "strides": [2, 1], "kernel_shape": [3, 2]},
        {"auto_pad": "SAME_UPPER", "strides": [2, 3]},
        {"auto_pad": "SAME_LOWER", "strides": [2, 1]},
        {"auto_pad": "VALID"},
    ],
    ids=str,
)
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_geometry(op, attributes, opset):
    check(
        op,
        X,
        floats(4, 2, 3, 3 if "auto_pad" in attributes else 2),
        floats(4),
        group=2,
        opset=opset,
        named=(0, 2, 3),
        **attributes,
    )


@pytest.mark.parametrize(
    "attributes",
    [
        {"output_padding": [1, 2], "pads": [1, 0, 1, 0]},
        {"output_padding": [1, 2], "pads": [2, 0, 0, 1]},
        {"output_shape": [12, 13]},
        {"output_shape": [12, 13], "auto_pad": "SAME_UPPER"},
        {"output_shape": [14, 16]},
        {"output_shape": [13, 14], "output_padding": [1, 1]},
        {"auto_pad": "SAME_LOWER", "output_padding": [1, 0]},
    ],
    ids=str,
)
def test_transposed_sizes(attributes):
    check("ConvTranspose", X, floats(4, 3, 3, 3), strides=[2, 3], named=(0,), **attributes)


def test_same_with_a_stride_longer_than_the_kernel_gives_size_times_stride():
    y = imported("ConvTranspose", np.float32([[[1, 2]]]), np.float32([[[1, 10]]]), strides=[3], auto_pad="SAME_UPPER")
    assert y.tolist() == [[[1, 10, 0, 2, 20, 0]]]


@pytest.mark.parametrize(("op", "rank"), list(itertools.product(["Conv", "ConvTranspose"], [1, 3, 4])))
def test_ranks_and_gradients(op, rank):
    pads = [1] * rank + [rank % 3] + [1] * (rank - 1)
    check(
        op,
        floats(1, 2, *[3] * rank),
        floats(2, 2, *[2] * rank),
        floats(2),
        pads=pads,
        strides=[2] * rank,
        fed=3,
        gradients=True,
    )


def test_same_with_dilation():
    check("Conv", X, floats(3, 4, 2, 2), auto_pad="SAME_LOWER", dilations=[3, 2], oracle=on_reference)


def test_an_empty_batch():
    assert imported("Conv", X[:0], floats(3, 4, 2, 2), pads=[1, 0, 0, 0]).shape == (0, 3, 6, 4)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"pads": [1, 1]}, "pads must hold 4"),
        ({"strides": [0, 1]}, "strides must hold 2 integers of at least 1"),
        ({"kernel_shape": [3, 3]}, "kernel_shape"),
        ({"group": 0}, "group"),
        ({"auto_pad": "SAME"}, "auto_pad"),
    ],
)
def test_bad_attributes(attributes, message):
    with pytest.raises(ad.Error, match=message):
        imported("Conv", X, floats(3, 4, 2, 2), **attributes)
