"""Every op's export, with its first and second derivatives, on onnxruntime."""

import dataclasses

import numpy as np
import onnx
import pytest

import anydiff as ad
from anydiff.ir import dtypes
from tests.sampling import load_tables
from tests.serialization.models import assert_close, on_onnxruntime

TABLES = load_tables()


def in_float32(case):
    def narrowed(value):
        if isinstance(value, list):
            return [narrowed(item) for item in value]
        return value.astype("float32") if isinstance(value, np.ndarray) and value.dtype == "float64" else value

    return dataclasses.replace(
        case, args=tuple(map(narrowed, case.args)), kwargs={k: narrowed(v) for k, v in case.kwargs.items()}
    )


def gradients(sd, results, feeds):
    outputs, wrt = ([x for x in group if dtypes.is_float(x.dtype)] for group in (results, feeds))
    if not outputs or not wrt:
        return []
    weights = [sd.math.cos(sd.arange(y.size).astype(y.dtype)).reshape(y.shape) for y in outputs]
    return sd.grad(outputs, wrt, weights)


@pytest.mark.parametrize("name", TABLES)
def test_export_agrees_on_onnxruntime(name):
    table = TABLES[name]
    for case in map(in_float32, table.cases):
        sd = ad.Graph(seed=0, executor="numpy")
        results, feeds = table.build(sd, case, case.unknown)
        first = gradients(sd, results, feeds)
        outputs = list(dict.fromkeys(results + first + gradients(sd, first, feeds)))
        model = sd.to_onnx(outputs=outputs)
        onnx.checker.check_model(model, full_check=True)
        assert_close(on_onnxruntime(model, feeds), list(sd.output(feeds, outputs).values()), 2e-4)
