"""Every op's export, with its first and second derivatives, on onnxruntime."""

import dataclasses
import itertools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnxruntime import OrtValue

import anydiff as ad
from anydiff._running import key_base
from anydiff.ir import dtypes
from anydiff.schedules import Cosine, OneCycle, Polynomial, Step
from anydiff.serialization.onnx_common import NEWEST_OPSET
from anydiff.serialization.onnx_export import DEFAULT_OPSET, OLDEST_OPSET, Export
from tests.ops.test_registry import ROUNDING, dtype_cases
from tests.sampling import load_tables
from tests.serialization.models import assert_close, on_onnxruntime, session

TABLES = load_tables()
# Both sides round in float32, each in its own order. This is a share of the largest value in a case's array.
TOLERANCE = 2e-5
# The primitives that ONNX cannot express, by the tables that need them.
REFUSED = {}
NEWEST_LOADED = 28  # by onnxruntime
# Only for these may export warn that onnxruntime lacks a kernel.
UNUSUAL = (dtypes.bfloat16, dtypes.float64, dtypes.uint64)


def in_float32(case):
    def narrowed(value):
        if isinstance(value, list):
            return [narrowed(item) for item in value]
        return value.astype("float32") if isinstance(value, np.ndarray) and value.dtype == "float64" else value

    with np.errstate(over="ignore"):
        return dataclasses.replace(
            case, args=tuple(map(narrowed, case.args)), kwargs={k: narrowed(v) for k, v in case.kwargs.items()}
        )


class Batch:
    """Many calls of an op in one graph, since a model and a session are slow to make."""

    def __init__(self, table):
        self.table, self.sd, self.feeds, self.outputs = table, ad.Graph(seed=0, executor="numpy"), {}, {}
        self.runs = self.sd.placeholder("runs", (), "int64")

    def add(self, label, case, unknown=None, order=0, tolerance=TOLERANCE):
        results, feeds = self.table.build(self.sd, case, unknown)
        self.feeds |= feeds
        for done in range(order + 1):
            results = self._gradients(results, feeds) if done else results
            for place, y in enumerate(results):
                readable = y.astype("float32") if y.dtype == dtypes.bfloat16 else y
                self.outputs[f"{label}, order {done}, output {place}"] = (
                    readable,
                    max(tolerance, ROUNDING.get(y.dtype, 0)),
                )

    def _gradients(self, results, feeds):
        outputs, wrt = ([x for x in group if dtypes.is_float(x.dtype)] for group in (results, feeds))
        if not outputs or not wrt:
            return []
        weights = [self.sd.math.cos(self.sd._core.iota(y.shape).astype("float32")).astype(y.dtype) for y in outputs]
        return self.sd.grad(outputs, wrt, weights)

    def export(self, opset=None):
        """With the random key of our own runs."""
        results = {label: y for label, (y, _) in self.outputs.items()}
        model = Export(self.sd, results, opset, False, key=(key_base(0, "runs"), self.runs)).finish(None, None)
        onnx.checker.check_model(model, full_check=True)
        return model

    def assert_agrees(self, model):
        ours = self.sd.output(self.feeds, [y for y, _ in self.outputs.values()])
        feeds = {x.name: array for x, array in self.feeds.items()} | {"runs": np.array(self.sd._runs)}
        theirs = session(model).run(None, {x.name: as_feed(feeds[x.name], x) for x in model.graph.input})
        for (label, (y, tolerance)), got in zip(self.outputs.items(), theirs, strict=True):
            expected = ours[y]
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape), label
            if dtypes.is_float(y.dtype):
                floor = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0)
                np.testing.assert_allclose(got, expected, rtol=tolerance, atol=floor, err_msg=label)
            else:
                np.testing.assert_array_equal(got, expected, err_msg=label)


def as_feed(array, declared):
    if array.dtype != dtypes.bfloat16:
        return array
    return OrtValue.ortvalue_from_numpy_with_onnx_type(array.view("uint16"), declared.type.tensor_type.elem_type)


def accepted_cases(table):
    """The first case in float32, with each input type in each dtype that it takes."""
    narrowed = dataclasses.replace(table, cases=[in_float32(table.cases[0])])
    return [(case, dtype) for case, dtype, accepted in (() if table.call else dtype_cases(narrowed)) if accepted]


@pytest.mark.parametrize("name", TABLES)
def test_export_agrees_on_onnxruntime(name):
    batch = Batch(TABLES[name])
    for number, case in enumerate(map(in_float32, batch.table.cases)):
        batch.add(f"case {number}", case, case.unknown, 2)
        if number == 0 and case.unknown:
            batch.add("declared", case, None, 2)
    for number, (case, dtype) in enumerate(accepted_cases(batch.table)):
        if dtype not in (*UNUSUAL, dtypes.float32):
            batch.add(f"{dtype} ({number})", case, tolerance=ROUNDING.get(dtype, TOLERANCE))
    batch.assert_agrees(batch.export())


@pytest.mark.parametrize("name", TABLES)
def test_unusual_dtypes_agree_or_are_warned_of(name):
    for case, dtype in accepted_cases(TABLES[name]):
        if dtype in UNUSUAL:
            batch = Batch(TABLES[name])
            batch.add(dtype.name, case, tolerance=ROUNDING.get(dtype, 0))
            with warnings.catch_warnings(record=True, action="always") as caught:
                model = batch.export()
            assert all("onnxruntime's CPU kernels lack" in str(warning.message) for warning in caught)
            if not caught:
                batch.assert_agrees(model)


# Between them, these use every ONNX op whose operands or attributes changed since the oldest opset.
ACROSS_OPSETS = """sum max prod mean argmax softmax pad split cumsum top_k take scatter_at conv2d max_pool2d avg_pool2d
    batch_norm layer_norm lstm resize scan while_loop if_cond gelu mish hard_swish erfc mod right_shift dropout"""


@pytest.mark.parametrize("opset", range(OLDEST_OPSET, min(NEWEST_OPSET, NEWEST_LOADED) + 1))
def test_every_opset_agrees_or_names_the_one_that_is_needed(opset):
    for name in ACROSS_OPSETS.split():
        batch = Batch(TABLES[name])
        batch.add(name, in_float32(batch.table.cases[0]), batch.table.cases[0].unknown, 1)
        try:
            model = batch.export(opset)
        except ad.UnsupportedOpError as error:
            needed = [int(number) for number in re.findall(r"it needs opset (\d+)", str(error))]
            assert len(needed) == str(error).count("\n") and opset < min(needed) <= max(needed) <= DEFAULT_OPSET
        else:
            batch.assert_agrees(model)


def test_a_plain_export_draws_anew_and_its_gradient_sees_the_draw():
    sd = ad.Graph(seed=0)
    x = sd.placeholder("x", (None,))
    y, other = (sd.nn.dropout(x, 0.75, training=True) for _ in range(2))
    running = session(sd.to_onnx(outputs=[y, other, sd.grad(y.sum(), x)]))
    runs = [running.run(None, {"x": np.ones(40_000, "float32")}) for _ in range(2)]
    for dropped, _, gradient in runs:
        np.testing.assert_array_equal(gradient, dropped)
    for first, second in itertools.combinations([mask for run in runs for mask in run[:2]], 2):
        assert first.mean() == pytest.approx(1, abs=0.05) == (first * second).mean()


@pytest.mark.parametrize("schedule", [Cosine(0.5, 9), Polynomial(0.5, 9, power=0.5), Step(0.8, 2), OneCycle(0.9, 8)])
def test_the_float64_scalars_of_an_update_load_and_agree(schedule):
    sd = ad.Graph(executor="numpy")
    w, done = sd.placeholder("w", (3,)), sd.placeholder("done", (), "float64")
    rate = schedule._rate(sd, sd.as_variable(schedule._base, "float64"), done)
    change, _ = ad.Adam()._change(sd, w, dict.fromkeys(ad.Adam()._moments, w * w), rate, done + 1)
    model = sd.to_onnx(outputs=[rate, change])
    for count in range(10):
        feeds = {w: np.float32([1, -2, 3]), done: np.float64(count)}
        assert_close(on_onnxruntime(model, feeds), list(sd.output(feeds, [rate, change]).values()), 1e-6)
