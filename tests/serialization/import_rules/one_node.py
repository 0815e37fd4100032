"""Models of a single node, and the checks that the image, quantisation and signal tests put them through."""

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

import anydiff as ad
from tests.serialization.models import assert_close, make_model, on_onnxruntime


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def ints(*values):
    return np.array(values, "int64")


def on_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def one_node(op, *inputs, fed=1, named=(), opset=22, outputs=1, **attributes):
    """The model and its feeds. The first `fed` inputs are fed, and the first has dims on the axes in `named`."""
    names = ["" if array is None else f"x{place}" for place, array in enumerate(inputs)]
    arrays = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    feeds = {name: arrays.pop(name) for name in names[:fed] if name}
    shapes = {"x0": [f"n{a}" if a in named else size for a, size in enumerate(inputs[0].shape)]} if named else {}
    results = [f"y{place}" for place in range(outputs)]
    return make_model(
        [helper.make_node(op, names, results, **attributes)], feeds, results, arrays, opset, shapes
    ), feeds


def run(sd, feeds):
    results = sd.output(feeds, sd.outputs)
    return [results[output] for output in sd.outputs]


def imported(op, *inputs, **options):
    model, feeds = one_node(op, *inputs, **options)
    return run(ad.from_onnx(model, "numpy"), feeds)[0]


def check(op, *inputs, oracle=on_onnxruntime, tolerance=1e-5, executor="numpy", gradients=False, **options):
    """Compare with the oracle: as declared, with every input fed, and with two sizes for the `named` axes."""
    named = options.pop("named", ())
    model, feeds = one_node(op, *inputs, **options)
    expected, sd = oracle(model, feeds), ad.from_onnx(model, executor)
    assert_close(run(sd, feeds), expected, tolerance)
    if gradients:
        ad.check_gradients(sd.outputs[0], [x for x in sd.inputs if x.dtype.kind == "f"], feeds, order=2)
    if len(inputs) > len(feeds):
        all_fed, all_feeds = one_node(op, *inputs, **{**options, "fed": len(inputs)})
        assert_close(run(ad.from_onnx(all_fed, executor), all_feeds), expected, tolerance)
    if named:
        model, _ = one_node(op, *inputs, named=named, **options)
        sd, x = ad.from_onnx(model, executor), inputs[0]
        larger = {**feeds, "x0": np.resize(x, [size + 3 * (axis in named) for axis, size in enumerate(x.shape)])}
        assert_close(run(sd, feeds), expected, tolerance)
        assert_close(run(sd, larger), oracle(model, larger), tolerance)
    return sd
