"""Checking one op: its types, its derivatives, and that the executors agree on it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anydiff.api.gradient_checking import check_gradients
from anydiff.api.graph import Graph
from anydiff.executors.interpreter import NDArray
from anydiff.ir import ArgumentError, Op, Variable, dtypes, shapes, trees
from anydiff.ir.node import free_variables, positions, upstream
from anydiff.ir.operands import exact_cast, host_array, is_python_data
from anydiff.ir.registry import find_op
from anydiff.ir.verifier import verify
from anydiff.support.errors import Error

# How far a compiled result may be from NumPy's, as a share of the result's largest value.
_AGREEMENT = {dtypes.bfloat16: 2e-2, dtypes.float16: 3e-3, dtypes.float32: 2e-5, dtypes.float64: 1e-11}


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
        array, allowed = host_array(value), op._allowed(op.inputs[port])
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
    node = results[0]._node
    ports = sd._gradient_ports(op)
    wrt = [x for (port, _), x in positions(node._arguments) if port in ports and dtypes.is_float(x.dtype)]
    wrt = [x for x in wrt if not x._is_literal]
    sd.output(feeds, results)  # the NumPy executor checks every kernel's results against their types
    if order and floats and wrt:
        check_gradients(floats, wrt, feeds, order)
        seeds = [sd.random.normal(result.shape, dtype=result.dtype) for result in floats]
        results += sd.grad(floats, wrt, seeds)  # type: ignore[call-overload]
    nodes = upstream(results)
    verify(results, nodes, [leaf for leaf in free_variables(results, nodes) if leaf._node is None])
    check_executors_agree(sd, results, feeds)


def check_executors_agree(
    sd: Graph, results: Sequence[Variable], feeds: Any, *, training: bool = False, other: str = "auto"
) -> None:
    runs, executor = sd._runs, sd.executor
    values = []
    for sd.executor in ("numpy", other):
        sd._runs = runs  # the same draws for both
        values.append(sd.compile(results, training=training)(feeds))
    sd.executor = executor
    for result in results:
        expected, got = values[0][result], values[1][result]
        if not _agree(expected, got):
            reason = f"compiled code gives {got!r:.400}, but NumPy gives {expected!r:.400}"
            raise Error(reason) if result._node is None else result._node._blame(Error(reason))


def _agree(expected: NDArray, got: NDArray) -> bool:
    if (expected.shape, expected.dtype) != (got.shape, got.dtype):
        return False
    if not dtypes.is_float(expected.dtype):
        return bool(np.array_equal(expected, got))
    share = _AGREEMENT[expected.dtype]
    expected, got = expected.astype(np.float64), got.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    return bool(np.allclose(got, expected, rtol=0, atol=share * scale, equal_nan=True))
