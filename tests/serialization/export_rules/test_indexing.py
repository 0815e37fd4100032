"""Exported slices, gathers and scatters on onnxruntime, against NumPy."""

import itertools

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import anydiff as ad
from anydiff.ir import core
from tests.serialization.export_rules.exporting import OPSETS, Exported, check, floats, spoiled, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
BOUNDS = [None, -(2**62), -9, -2, 3, 2**31 - 1]
UFUNCS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def placed(x, part):
    y = np.zeros_like(x)
    y[part] = x[part]
    return y


@pytest.mark.parametrize("size", [0, 5])
@pytest.mark.parametrize("step", [1, 2, -1, -3, 2**61])
def test_slices_and_their_adjoints(size, step):
    x, spans = floats(size), list(itertools.product(BOUNDS, BOUNDS, [step]))

    def results(sd, x):
        parts = [core(sd).ops.strided_slice(x, [span]) for span in spans]
        return parts + [core(sd).ops.unslice(part, x.shape, [span]) for part, span in zip(parts, spans, strict=True)]

    check(results, x, expected=[x[slice(*span)] for span in spans] + [placed(x, slice(*span)) for span in spans])


@pytest.mark.parametrize("n", [1, 2, 4, 9])
def test_slices_by_dims(n):
    def results(sd, x, other):
        n = other.shape[0]
        return x[n:, :-n].sum() + x[n:, -n - 1 :: -1].sum() + x[:: n - 3, n::n].sum() + x[n : 0 : n - 3].sum()

    check(with_gradients(results), floats(6, 5), np.zeros(n, "int64"))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("widths", [((1, 2), (0, 1)), ((0, 0), (7, 3))])
def test_pad(mode, widths):
    for x in (floats(3, 4), floats(3, 4) > 0):
        check(lambda sd, x: sd.pad(x, widths, mode), x, expected=np.pad(x, widths, mode), opsets=OPSETS[::3])


READS = {
    "index": lambda sd, x, i: x[i],
    "second_index": lambda sd, x, i: x[[0], i],
    "take": lambda sd, x, i: sd.take(x, i, 1),
    "take_along_axis": lambda sd, x, i: sd.take_along_axis(x, sd.broadcast_to(i, (x.shape[0], 1)), 1),
    "set": lambda sd, x, i: x.at[i].set(1),
    "add": lambda sd, x, i: x.at[[0], i].add(1),
    "embedding": lambda sd, x, i: sd.nn.embedding(i, x),
    "one_hot": lambda sd, x, i: sd.one_hot(i, 3),
}


@pytest.mark.parametrize("name", READS)
def test_an_index_out_of_range_fails(name):
    wrong = [np.int64([3]), np.int8([-4]), np.int64([2**32]), np.int64([-(2**63)]), np.uint64([2**64 - 1])]
    for index in wrong + [np.int32([-1])] * (name in ("embedding", "one_hot")):
        for named in (0, 9):
            with pytest.raises((Fail, InvalidArgument), match=r"out of (data bounds|range)|Out of range"):
                Exported(READS[name], floats(3, 3), index, named=named).run()


def test_a_range_of_indices_is_not_clamped_like_a_slice():
    exported = Exported(lambda sd, x, other: x[sd.arange(other.shape[0])], floats(3), floats(5), named=1)
    with pytest.raises((Fail, InvalidArgument), match="out of data bounds"):
        exported.run()


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float32"])
@pytest.mark.parametrize("count", [0, 9])
def test_scatters(dtype, count):
    x, updates = (floats(*shape).round(1) * 5 for shape in ((4, 2, 3), (count, 3)))
    x, updates = (spoiled(a).astype(dtype) if "float" in dtype else abs(a).astype(dtype) for a in (x, updates))
    index = np.arange(count) % 5 - 2, np.arange(count, dtype="uint8") // 7
    expected = [x.copy() for _ in range(5)]
    expected[0][index] = updates
    for ufunc, y in zip(UFUNCS.values(), expected[1:], strict=True):
        ufunc.at(y, index, updates)

    def results(sd, x, i, j, updates):
        return [*(core(sd).ops.scatter_at(x, [i, j], updates, mode) for mode in ("set", *UFUNCS)), x[i, j]]

    check(results, x, *index, updates, expected=[*expected, x[index]], tolerance=2e-3 if dtype == "float16" else 1e-6)


def test_twenty_thousand_rows_into_one():
    rows = np.arange(20_000 * 8, dtype="float32").reshape(-1, 8) % 7
    expected = [np.stack([np.zeros(8, "float32"), row]) for row in (rows.sum(0), rows[-1])]
    arrays = np.zeros((2, 8), "float32"), np.ones(20_000, "int64"), rows
    check(lambda sd, x, i, rows: [x.at[i].add(rows), x.at[i].set(rows)], *arrays, expected=expected)


@pytest.mark.parametrize(("mode", "opset"), [("add", 16), ("mul", 16), ("max", 18), ("set", 18)])
def test_scatters_say_which_opset_they_need(mode, opset):
    def build(sd, x, i):
        return core(sd).ops.scatter_at(x, [i], 2, mode)

    check(build, floats(3), [0, 0], opsets=[opset])
    with pytest.raises(ad.UnsupportedOpError, match=f"needs opset {opset}"):
        Exported(build, floats(3), [0, 0], opset=13)


def test_distinct_constant_indices_are_set_at_any_opset():
    Exported(lambda sd, x: x.at[[2, 0]].set([5, 6]), [1, 2, 3], opset=13).check(np.array([6, 2, 5]))


@pytest.mark.parametrize("mask", [True, False, np.zeros((0, 2), "bool"), floats(3, 4) > 0])
def test_true_positions(mask):
    check(lambda sd, mask: core(sd).ops.true_positions(mask), mask, expected=np.argwhere(mask).T, opsets=OPSETS[::3])
