"""`vmap` of every op and of its gradient, and the gradient of its `vmap`, against a loop over the examples."""

import numpy as np
import pytest

import anydiff as ad
from anydiff.ir import dtypes
from anydiff.ir.node import upstream
from tests.sampling import counted, differentiable, load_tables

TABLES = load_tables()


def other_example(array):
    """Other values, which most ops accept if they accept these."""
    return np.asarray(array * 0.9, array.dtype) if dtypes.is_float(array.dtype) else np.flip(array)


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.astype("float64"), expected.astype("float64")
    share = 1e-9 if expected.dtype == "float64" and (expected.astype("float32") != expected).any() else 1e-5
    np.testing.assert_allclose(
        actual, expected, share, share * np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    )


def compare(sd, results, feeds, mapped):
    outputs, wrt = differentiable(results, feeds)
    weights = [counted(sd, y) for y in outputs]
    wanted = results + (sd.grad(outputs, wrt, weights, allow_unused=True) if outputs and wrt else [])
    examples = [feeds, feeds | {x: other_example(feeds[x]) for x in mapped}]
    try:
        looped = [sd.output(example, wanted) for example in examples]
    except ad.Error:  # the other values are not valid
        examples[1] = feeds
        looped = [sd.output(feeds, wanted)] * 2
    stacks = {x: sd.placeholder(f"stack{len(sd.variables())}", ("examples", *x.shape), x.dtype) for x in mapped}
    try:
        batched = sd.vmap(lambda *each: sd.substitute(wanted, dict(zip(mapped, each, strict=True))))(*stacks.values())
    except ad.ShapeError as error:
        assert "depends on data" in str(error) or "depends on each example's data" in str(error)
        assert any(node.new_symbols for node in upstream(results))
        return
    expected = [np.stack([values[y] for values in looped]) for y in wanted]
    if len(wanted) > len(results):  # the same gradients, from outside
        ends = [y for y in batched[: len(results)] if dtypes.is_float(y.dtype)]
        batched += sd.grad(ends, [stacks.get(x, x) for x in wrt], weights, allow_unused=True)
        expected += [g if x in stacks else g.sum(0) for x, g in zip(wrt, expected[len(results) :], strict=True)]
    stacked = {stack: np.stack([example[x] for example in examples]) for x, stack in stacks.items()}
    values = sd.output(feeds | stacked, batched)
    for y, array in zip(batched, expected, strict=True):
        assert_same(values[y], array)


@pytest.mark.parametrize("name", TABLES)
def test_vmap_agrees_with_a_loop(name, is_long):
    """With all operands mapped, and with each alone: in turn from case to case, or with `--long` in every case."""
    for number, case in enumerate(TABLES[name].cases):
        sd = ad.Graph(seed=0, executor="numpy")
        results, feeds = TABLES[name].build(sd, case)
        if keys := {node.key: np.uint64(node.serial) for node in upstream(results) if node.key is not None}:
            results = sd.substitute(results, keys)  # so that every run draws the same
        choices = [list(feeds), *([x] for x in feeds if len(feeds) > 1)] if feeds and case.smooth else []
        for mapped in choices if is_long or not number else [choices[number % len(choices)]] if choices else []:
            compare(sd, results, feeds, mapped)
