"""Models of one node, checked in each of the ways that a file can give it its operands."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import anydiff as ad
from tests.serialization.models import assert_close, make_model, on_onnxruntime


def floats(*shape, dtype="float32"):
    return np.random.default_rng([len(shape), *shape]).normal(size=shape).astype(dtype)


def ints(*values, dtype="int64"):
    return np.array(values, dtype)


def on_reference(model, feeds):
    with np.errstate(all="ignore"):
        return [np.asarray(result) for result in ReferenceEvaluator(model).run(None, feeds)]


def one_node(op_type, *operands, opset=18, outputs=1, fed=None, named=False, **attributes):
    """The model and its feeds. The first `fed` operands are fed, and the rest stored. None is an absent one."""
    arrays = {f"in{place}": np.asarray(x) for place, x in enumerate(operands) if x is not None}
    feeds = dict(list(arrays.items())[:fed])
    inputs = ["" if x is None else f"in{place}" for place, x in enumerate(operands)]
    node = helper.make_node(op_type, inputs, [f"out{place}" for place in range(outputs)], **attributes)
    shapes = {"in0": [f"size{axis}" for axis in range(arrays["in0"].ndim)]} if named else None
    stored = {name: array for name, array in arrays.items() if name not in feeds}
    return make_model([node], feeds, node.output, stored, opset, shapes), feeds


def run(sd, feeds):
    results = sd.output(feeds, sd.outputs)
    return [results[output] for output in sd.outputs]


def result_of(op_type, *operands, executor="numpy", **options):
    model, feeds = one_node(op_type, *operands, **options)
    return run(ad.from_onnx(model, executor), feeds)[0]


def case(op_type, *operands, **options):
    return pytest.param(op_type, operands, options, id=op_type)


def check(op_type, operands, options):
    """`options` may hold an `oracle`, and `smooth=False` where finite differences say nothing."""
    options = dict(options)
    oracle, smooth = options.pop("oracle", on_onnxruntime), options.pop("smooth", True)
    expected = oracle(*one_node(op_type, *operands, **options))
    for form in ({"fed": 1}, {"fed": 1, "named": True}, {}):
        model, feeds = one_node(op_type, *operands, **options, **form)
        sd = ad.from_onnx(model, "numpy")
        assert_close(run(sd, feeds), expected, 2e-3 if expected[0].dtype == "float16" else 1e-5)
    ys, xs = ([v for v in group if v.dtype.kind == "f"] for group in (sd.outputs, sd.inputs))
    if smooth and xs and ys:
        ad.check_gradients(ys, xs, feeds, order=2)
