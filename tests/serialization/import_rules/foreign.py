"""Models of one node from another domain, held to onnxruntime."""

import numpy as np
import pytest
from onnx import helper

import anydiff as ad
from tests.serialization.models import assert_close, on_onnxruntime
from tests.serialization.one_node import one_node, run


def numbers(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def foreign_node(domain, op_type, *operands, **options):
    model, feeds = one_node(op_type, *operands, **options)
    model.graph.node[0].domain = domain
    model.opset_import.extend([helper.make_opsetid(domain, 1)] if domain else [])
    return model, feeds


def case(op_type, *operands, **options):
    return pytest.param(op_type, operands, options, id=op_type)


def check(domain, op_type, operands, options):
    """`used` lists the outputs to keep, and `smooth=False` is for where finite differences say nothing."""
    options = dict(options)
    used, smooth = options.pop("used", None), options.pop("smooth", True)
    for form in ({"fed": 1}, {}):
        model, feeds = foreign_node(domain, op_type, *operands, **options, **form)
        for place in reversed(range(len(model.graph.output))):
            if used and place not in used:
                model.graph.node[0].output[place] = ""
                del model.graph.output[place]
        sd = ad.from_onnx(model, "numpy")
        assert_close(run(sd, feeds), on_onnxruntime(model, feeds))
    ys, xs = ([v for v in group if v.dtype.kind == "f"] for group in (sd.outputs, sd.inputs))
    if smooth and xs and ys:
        ad.check_gradients(ys, xs, feeds, order=1)
