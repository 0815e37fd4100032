"""Checks of one node whose first operand may have dims on chosen axes, and is then run at two sizes."""

import numpy as np

import anydiff as ad
from tests.serialization.models import assert_close, on_onnxruntime
from tests.serialization.one_node import one_node, run


def with_dims(op, *operands, named=(), fed=1, opset=22, **options):
    """`one_node`, with a dim on each of the first operand's `named` axes."""
    model, feeds = one_node(op, *operands, fed=fed, opset=opset, **options)
    for axis in named:
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"n{axis}"
    return model, feeds


def imported(op, *operands, seed=0, **options):
    model, feeds = with_dims(op, *operands, **options)
    return run(ad.from_onnx(model, "numpy", seed=seed), feeds)[0]


def check(op, *operands, oracle=on_onnxruntime, tolerance=1e-5, executor="numpy", **options):
    """Compare with the oracle: as declared, with every operand fed if `also_fed`, and with `named` axes."""
    named, also_fed, gradients = (
        options.pop("named", ()),
        options.pop("also_fed", True),
        options.pop("gradients", False),
    )
    model, feeds = with_dims(op, *operands, **options)
    expected, sd = oracle(model, feeds), ad.from_onnx(model, executor)
    assert_close(run(sd, feeds), expected, tolerance)
    if gradients:
        ad.check_gradients(sd.outputs[0], [x for x in sd.inputs if x.dtype.kind == "f"], feeds, order=2)
    if also_fed and len(operands) > len(feeds):
        model, all_feeds = with_dims(op, *operands, **{**options, "fed": None})
        assert_close(run(ad.from_onnx(model, executor), all_feeds), expected, tolerance)
    if named:
        model, _ = with_dims(op, *operands, named=named, **options)
        sd, x = ad.from_onnx(model, executor), operands[0]
        larger = {**feeds, "in0": np.resize(x, [size + 3 * (axis in named) for axis, size in enumerate(x.shape)])}
        assert_close(run(sd, feeds), expected, tolerance)
        assert_close(run(sd, larger), oracle(model, larger), tolerance)
