"""Every op's export, with its first and second derivatives, on onnxruntime."""

import collections
import dataclasses
import functools
import gc
import itertools
import re
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnxruntime import OrtValue

import anydiff as ad
from anydiff.ir import core, dtypes
from anydiff.ir.record import spec
from anydiff.runtime.graph_core import key_base
from anydiff.runtime.running import program_for
from anydiff.schedules import Cosine, OneCycle, Polynomial, Step
from anydiff.serialization.onnx_common import NEWEST_OPSET
from anydiff.serialization.onnx_export import OLDEST_OPSET, Export
from tests.ops.test_registry import ROUNDING
from tests.sampling import dtype_cases, load_tables
from tests.serialization.models import assert_close, on_onnxruntime, session

TABLES = load_tables()
# Both sides round, each in its own order. These are shares of the largest value in an array.
TOLERANCES = {**ROUNDING, dtypes.float64: 1e-12}
# Only for these may export warn that onnxruntime lacks a kernel.
UNUSUAL = (dtypes.bfloat16, dtypes.float64, dtypes.uint64)
NEWEST_LOADED = 28  # of the opsets, by onnxruntime
# The primitives that ONNX cannot express, and the tables whose ops or derivatives need them.
INEXPRESSIBLE = "cofactors"
REFUSED = "cofactors det"
# These are loops in the file, and their derivatives hold many. `export_rules/test_matrices.py` is the quick test.
LOOPED = """cho_solve cholesky complete_qr eigh full_svd inv lstsq lu norm pinv pseudo_inverse qr reduced_qr reduced_svd
    singular_values slogdet solve sqrtm svd triangular_solve"""
NAMES = [pytest.param(name, marks=[pytest.mark.long] * (name in LOOPED.split())) for name in TABLES]


@pytest.fixture(autouse=True, scope="module")
def fewer_collections():
    """These tests make millions of small objects, and the collector's passes over them would take much of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    yield
    gc.set_threshold(*thresholds)


def in_float32(case):
    def narrowed(value):
        if isinstance(value, list):
            return [narrowed(item) for item in value]
        return value.astype("float32") if isinstance(value, np.ndarray) and value.dtype == "float64" else value

    with np.errstate(over="ignore"):
        return dataclasses.replace(
            case, args=tuple(map(narrowed, case.args)), kwargs={k: narrowed(v) for k, v in case.kwargs.items()}
        )


def is_finite(case):
    arrays = (value for value in (*case.args, *case.kwargs.values()) if isinstance(value, np.ndarray))
    return all(np.isfinite(array).all() for array in arrays)


class Output(NamedTuple):
    variable: ad.Variable
    call: str
    tolerance: float


class Batch:
    """Many calls of ops in one graph, since a model and a session are slow to make."""

    def __init__(self, training=False):
        self.training = training
        self.sd, self.feeds, self.outputs = ad.Graph(seed=0, executor="numpy"), {}, {}
        self.runs = self.sd.placeholder("runs", (), "int64")

    def add(self, name, call, case, unknown=None, order=0):
        results, feeds = TABLES[name].build(self.sd, case, unknown)
        self.feeds |= feeds
        tolerance = max(TOLERANCES.get(x.dtype, 0) for x in (*results, *feeds))
        for done in range(order + 1):
            results = self._gradients(results, feeds) if done else results
            for place, y in enumerate(results):
                readable = y.astype("float32") if y.dtype == dtypes.bfloat16 else y
                self.outputs[f"{call}, order {done}, output {place}"] = Output(readable, call, tolerance)
            if name == "lstsq" and not case.smooth and not done:
                results = results[:-1]  # a singular value of 0 is at a kink, where any of its vectors will do

    def _gradients(self, results, feeds):
        outputs, wrt = ([x for x in group if dtypes.is_float(x.dtype)] for group in (results, feeds))
        if not outputs or not wrt:
            return []
        angles = [core(self.sd).ops.iota(y.shape).astype("float32") + place / 3 for place, y in enumerate(outputs)]
        weights = [self.sd.math.cos(angle).astype(y.dtype) for angle, y in zip(angles, outputs, strict=True)]
        return self.sd.grad(outputs, wrt, weights)

    def drop_the_refused(self):
        """Drop the outputs that need a primitive that ONNX cannot express, once export has named each of those."""
        programs = {label: program_for([output.variable], False)[0] for label, output in self.outputs.items()}
        needs = {
            label: {each.node.op.name for each in program.instructions}.intersection(INEXPRESSIBLE.split())
            for label, program in programs.items()
        }
        with pytest.raises(ad.UnsupportedOpError) as caught:
            self.export()
        assert set(re.findall(r"\n  (\w+)", str(caught.value))) == set().union(*needs.values())
        self.outputs = {label: output for label, output in self.outputs.items() if not needs[label]}

    def export(self, opset=None):
        """With the random key of our own runs."""
        results = {label: output.variable for label, output in self.outputs.items()}
        model = Export(self.sd, results, opset, self.training, key=(key_base(0, "runs"), self.runs)).finish(None, None)
        onnx.checker.check_model(model, full_check=True)
        return model

    def assert_agrees(self, model):
        variables = [output.variable for output in self.outputs.values()]
        results = self.sd.output(self.feeds, variables, training=self.training)
        ours = {y: results[y] for y in variables}
        feeds = {x.name: array for x, array in self.feeds.items()} | {"runs": np.array(core(self.sd).runs)}
        theirs = session(model).run(None, {x.name: as_feed(feeds[x.name], x) for x in model.graph.input})
        peaks = {y: np.abs(a[np.isfinite(a)]).max(initial=0) for y, a in ours.items() if dtypes.is_float(a.dtype)}
        for (label, (y, call, tolerance)), got in zip(self.outputs.items(), theirs, strict=True):
            assert (got.dtype, got.shape) == (ours[y].dtype, ours[y].shape), label
            if np.array_equal(got, ours[y]):
                continue
            assert y in peaks, f"{label}: {got} is not {ours[y]}"
            # A derivative that cancels to 0 is nothing but the rounding of the call's larger values.
            noise = tolerance * max(
                peaks.get(other.variable, 0) for other in self.outputs.values() if other.call == call
            )
            floor = noise if peaks[y] < noise else tolerance * peaks[y]
            np.testing.assert_allclose(got, ours[y], rtol=tolerance, atol=floor, err_msg=label)


def as_feed(array, declared):
    if array.dtype != dtypes.bfloat16:
        return array
    return OrtValue.ortvalue_from_numpy_with_onnx_type(array.view("uint16"), declared.type.tensor_type.elem_type)


def retyped_cases(table):
    """(label, case, the dtype that the op computes in): the first case, with each input type in each accepted dtype."""
    narrowed = dataclasses.replace(table, cases=[in_float32(table.cases[0])])
    for number, (case, dtype, accepted) in enumerate(() if table.call else dtype_cases(narrowed)):
        promote = spec(table.op).traits.promote
        if accepted and dtype != dtypes.float32:
            yield f"{dtype} ({number})", case, promote(dtype) if promote and dtype not in UNUSUAL else dtype


@pytest.mark.parametrize("name", NAMES)
def test_export_agrees_on_onnxruntime(name):
    batches = {True: Batch(), False: Batch(training=True)}  # only an export for training keeps NaN and infinities

    def add(label, case, *options):
        batches[name in REFUSED.split() or is_finite(case)].add(name, label, case, *options)

    for number, case in enumerate(map(in_float32, TABLES[name].cases)):
        add(f"case {number}", case, case.unknown, 2)
        if number == 0 and case.unknown:
            add("declared", case, None, 2)
    for label, case, dtype in retyped_cases(TABLES[name]):
        if dtype not in UNUSUAL:
            add(label, case)
    if name in REFUSED.split():
        batches[True].drop_the_refused()
    for batch in (batch for batch in batches.values() if batch.outputs):
        batch.assert_agrees(batch.export())


@pytest.mark.parametrize("name", [name for name in NAMES if name.values[0] not in INEXPRESSIBLE.split()])
def test_unusual_dtypes_agree_or_are_warned_of(name):
    batches = collections.defaultdict(Batch)
    for label, case, dtype in retyped_cases(TABLES[name]):
        if dtype in UNUSUAL:
            batches[dtype].add(name, label, case)
    if name == "non_max_suppression":
        with pytest.raises(ad.UnsupportedOpError, match="takes float32, not float64"):
            batches.pop(dtypes.float64).export()
    for batch in batches.values():
        with warnings.catch_warnings(record=True, action="always") as caught:
            model = batch.export()
        assert all("onnxruntime's CPU kernels lack" in str(warning.message) for warning in caught)
        if not caught:
            batch.assert_agrees(model)


# Tables whose ONNX ops have changed over the opsets, by the first opset at which they and their derivatives export.
SINCE = {
    13: "sum max argmax softmax pad cumprod conv2d layer_norm rnn tril while_loop gelu mish hard_swish mod",
    16: "take avg_pool2d",
    18: "segment_max dropout",
}


@functools.cache
def first_cases(*names):
    batch = Batch()
    for name in names:
        case = in_float32(TABLES[name].cases[0])
        batch.add(name, name, case, case.unknown, 1)
    return batch


@pytest.mark.parametrize("opset", range(OLDEST_OPSET, min(NEWEST_OPSET, NEWEST_LOADED) + 1))
def test_every_opset_agrees_or_names_the_one_that_is_needed(opset):
    for since, names in SINCE.items():
        batch = first_cases(*names.split())
        if opset >= since:
            batch.assert_agrees(batch.export(opset))
        else:
            with pytest.raises(ad.UnsupportedOpError, match=f"it needs opset {since}"):
                batch.export(opset)


def test_a_plain_export_draws_anew_and_its_gradient_sees_the_draw():
    sd = ad.Graph(seed=0)
    x = sd.placeholder("x", (None,))
    y, other = (sd.nn.dropout(x, 0.75, training=True) for _ in range(2))
    running = session(sd.to_onnx(outputs=[y, other, sd.grad(y.sum(), x)]))
    runs = [running.run(None, {"x": np.ones(40_000, "float32")}) for _ in range(2)]
    for dropped, _, gradient in runs:
        np.testing.assert_array_equal(gradient, dropped)
    for first, second in itertools.combinations([mask for drawn in runs for mask in drawn[:2]], 2):
        assert first.mean() == pytest.approx(1, abs=0.05) == (first * second).mean()


@pytest.mark.parametrize("schedule", [Cosine(0.5, 9), Polynomial(0.5, 9, power=0.5), Step(0.8, 2), OneCycle(0.9, 8)])
def test_the_float64_scalars_of_an_update_load_and_agree(schedule):
    sd = ad.Graph(executor="numpy")
    w, done = sd.placeholder("w", (3,)), sd.placeholder("done", (), "float64")
    rate = schedule._rate(sd, sd.as_variable(schedule._base, "float64"), done)
    change, _ = ad.Adam().change(sd, w, w, dict.fromkeys(ad.Adam().moments, w * w) | {"count": done + 1}, rate)
    model = sd.to_onnx(outputs=[rate, change])
    for count in range(10):
        feeds = {w: np.float32([1, -2, 3]), done: np.float64(count)}
        assert_close(on_onnxruntime(model, feeds), list(sd.output(feeds, [rate, change]).values()), 1e-6)
