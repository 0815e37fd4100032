"""Checking one op: its types, its derivatives, and that the executors agree on it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from anydiff.api.gradient_checking import check_gradients
from anydiff.api.graph import Graph
from anydiff.executors.interpreter import Interpreter, NDArray
from anydiff.executors.program import Instruction
from anydiff.ir import ArgumentError, Op, Variable, core, dtypes, forms, shapes, trees
from anydiff.ir.node import free_variables, positions, upstream
from anydiff.ir.operands import exact_cast, host_array, is_python_data
from anydiff.ir.record import allowed_dtypes
from anydiff.ir.registry import find_op
from anydiff.ir.variable import has_value, is_literal, producer
from anydiff.ir.verifier import verify
from anydiff.runtime.feeds import bind_sizes, read_feeds
from anydiff.runtime.running import program_for, sizes_needed
from anydiff.support.errors import Error

# How far a compiled result may be from NumPy's, as a share of the result's largest value.
_AGREEMENT = {dtypes.bfloat16: 2e-2, dtypes.float16: 3e-3, dtypes.float32: 2e-5, dtypes.float64: 1e-11}
_DISTURBED_RUNS = 3


def check_op(op: Op | str, *arrays: Any, order: int = 3, **attributes: Any) -> None:
    """Check one op on these inputs, as the library's tests check its own.

    Its results must have the types that it declares, its derivatives up to `order` must match
    finite differences, and compiled code must agree with NumPy. Give `None` for an absent input,
    and a list for a list. Raises an `ad.Error` that says what is wrong.
    """
    op = find_op(op)
    (order,) = shapes.as_ints(order, 1, "order", least=0)
    if len(arrays) > len(op.inputs):
        raise ArgumentError(f"{op.name} has the inputs ({', '.join(op.inputs)}), but {len(arrays)} were given")
    given = dict(zip(op.inputs, arrays, strict=False)) | {k: attributes.pop(k) for k in op.inputs if k in attributes}
    sd = Graph(seed=0, executor="numpy")
    feeds: dict[Variable, NDArray] = {}

    def placeholder(port: str, value: Any) -> Variable | None:
        if value is None:
            return None
        array, allowed = host_array(value), allowed_dtypes(op, op.inputs[port])
        if is_python_data(value) and array.dtype not in allowed:  # it has no dtype of its own
            array = exact_cast(array, max(allowed, key=lambda dtype: dtype.itemsize))
        variable = sd.placeholder(f"{port}[{len(feeds)}]" if port in sd else port, array.shape, array.dtype)
        feeds[variable] = array
        return variable

    for port, value in given.items():
        if op.inputs[port].variadic and not isinstance(value, list | tuple):
            raise ArgumentError(f"{op.name}: {port} must be a list of arrays, not {value!r:.60}")
    inputs: dict[str, Any] = {
        port: [placeholder(port, item) for item in value] if op.inputs[port].variadic else placeholder(port, value)
        for port, value in given.items()
    }
    absent: dict[str, Any] = {port: None for port, declared in op.inputs.items() if declared.optional}
    results = trees.leaves(sd.apply(op, **(absent | inputs), **attributes))
    floats = [result for result in results if dtypes.is_float(result.dtype)]
    node = producer(results[0])
    assert node is not None
    ports = core(sd).gradient_ports(op)
    wrt = [x for (port, _), x in positions(node.arguments) if port in ports and dtypes.is_float(x.dtype)]
    wrt = [x for x in wrt if not is_literal(x)]
    sd.output(feeds, results)  # the NumPy executor checks every kernel's results against their types
    if order and floats and wrt:
        check_gradients(floats, wrt, feeds, order)
        seeds = [sd.random.normal(result.shape, dtype=result.dtype) for result in floats]
        results += sd.grad(floats, wrt, seeds)  # type: ignore[call-overload]
    nodes = upstream(results)
    verify(results, nodes, [leaf for leaf in free_variables(results, nodes) if producer(leaf) is None])
    check_executors_agree(sd, results, feeds)


def check_executors_agree(
    sd: Graph, results: Sequence[Variable], feeds: Any, *, training: bool = False, other: str = "auto"
) -> None:
    runs, executor = core(sd).runs, sd.executor
    values = []
    for sd.executor in ("numpy", other):
        core(sd).runs = runs  # the same draws for both
        values.append(sd.compile(results, training=training)(feeds))
    sd.executor = executor
    noise: dict[Variable, float] = {}
    for result in results:
        expected, got = values[0][result], values[1][result]
        if not _agree(expected, got, 0) and not noise:
            core(sd).runs = runs
            noise = _rounding_noise(sd, results, feeds, training)
        if not _agree(expected, got, noise.get(result, 0)):
            reason = f"compiled code gives {got!r:.400}, but NumPy gives {expected!r:.400}"
            node = producer(result)
            raise Error(reason) if node is None else node.blame(Error(reason))


def _agree(expected: NDArray, got: NDArray, noise: float) -> bool:
    if (expected.shape, expected.dtype) != (got.shape, got.dtype):
        return False
    if not dtypes.is_float(expected.dtype):
        return bool(np.array_equal(expected, got))
    share = _AGREEMENT[expected.dtype]
    expected, got = expected.astype(np.float64), got.astype(np.float64)
    allowed = max(share * _largest(expected), min(noise, share))
    return bool(np.allclose(got, expected, rtol=0, atol=allowed, equal_nan=True))


def _largest(array: NDArray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _rounding_noise(sd: Graph, results: Sequence[Variable], feeds: Any, training: bool) -> dict[Variable, float]:
    """How far each result moves when every op is a little off. One whose terms cancel is no more exact than that."""
    program, leaves = program_for(results, training)
    fed = read_feeds(sd, feeds)
    sizes = bind_sizes(sd, {leaf: array.shape for leaf, array in fed.items()}, sizes_needed(program))
    fed[core(sd).run_key] = np.array(core(sd).next_key() % 2**64, np.uint64)
    inputs, generator = [leaf.value if has_value(leaf) else fed[leaf] for leaf in leaves], np.random.default_rng(0)

    def disturbed(instruction: Instruction, arrays: list[NDArray]) -> list[NDArray]:
        picks = isinstance(instruction.form, forms.Reduce) and instruction.form.combiner in ("max", "min")
        if picks or isinstance(instruction.form, forms.View | forms.Reshape | forms.Place | forms.Gather):
            return arrays
        return [
            np.asarray(x * (1 + _AGREEMENT[x.dtype] * generator.uniform(-1, 1, x.shape))).astype(x.dtype)
            if dtypes.is_float(x.dtype)
            else x
            for x in arrays
        ]

    plain, noise = Interpreter(sizes).run(program, inputs), dict.fromkeys(results, 0.0)
    for _ in range(_DISTURBED_RUNS):
        with suppress(Error), np.errstate(all="ignore"):  # an index may have moved out of range
            moved = Interpreter(sizes, watch=disturbed).run(program, inputs)
            for result, a, b in zip(results, plain, moved, strict=True):
                if a.shape == b.shape:
                    noise[result] = max(noise[result], _largest(np.asarray(a.astype(float) - b.astype(float))))
    return noise
