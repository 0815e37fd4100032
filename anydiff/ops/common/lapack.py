"""What the ops that call LAPACK share: their declaration, their shape checks, and the handling of bad matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anydiff.ir import FLOATS, ArgumentError, Array, Shape, Size, dims, dtypes, kernel_op, shapes
from anydiff.ops.common.families import Declare, to_float
from anydiff.support.errors import Error
from anydiff.support.source import warn


def lapack_op(namespace: str, inputs: str, outputs: str, rule: Callable[..., Any], **options: Any) -> Declare:
    """A kernel whose inputs and outputs, named in two strings, are floats of one type."""
    return kernel_op(
        inputs=dict.fromkeys(inputs.split(), "T"),
        outputs=dict.fromkeys(outputs.split(), "T"),
        dtypes={"T": FLOATS},
        shapes=rule,
        namespace=namespace,
        promote=to_float,
        **options,
    )


def matrix_sizes(a: Shape) -> tuple[Shape, Size, Size, Size]:
    """The batch's shape, the rows, the columns, and the lesser of those two."""
    shapes.require_rank(a, "a", 2, or_more=True)
    return a[:-2], a[-2], a[-1], dims.minimum(a[-2], a[-1])


def square_shape(a: Shape) -> Shape:
    batch, rows, columns, _ = matrix_sizes(a)
    size = shapes.same_size(rows, columns, "a must be square, but its rows and columns")
    return (*batch, size, size)


def on_finite(xp: Any, routine: Callable[[Array], Sequence[Array]], a: Array) -> list[Array]:
    """The results of `routine`, run in float64. For a matrix with a NaN or an infinity they are NaN, or integer 0.

    LAPACK never sees such a matrix, on which it may loop for ever, or fail the rest of the batch.
    """
    finite = xp.isfinite(a).all((-2, -1))
    harmless = xp.where(finite[..., None, None], a, xp.eye(*a.shape[-2:]))
    try:
        results = list(map(xp.asarray, routine(harmless)))
    except np.linalg.LinAlgError as error:
        raise Error(f"LAPACK failed: {error}") from None

    def masked(result: Array) -> Array:
        kept = finite.reshape(finite.shape + (1,) * (result.ndim - finite.ndim))
        if dtypes.is_float(result.dtype):
            return xp.where(kept, result, np.nan).astype(a.dtype, copy=False)
        return xp.where(kept, result, xp.zeros_like(result))

    return list(map(masked, results))


def on_host(xp: Any, what: str, routine: Callable[..., Sequence[Array]], *arrays: Array) -> list[Array]:
    """For what CuPy has no function for."""
    if xp is np:
        return list(routine(*arrays))
    warn(f"CuPy has no function for {what}, so that runs on the CPU")
    return [xp.asarray(result) for result in routine(*(array.get() for array in arrays))]


def bad_matrix(place: Sequence[int], fault: str) -> ArgumentError:
    return ArgumentError(f"the matrix {f'at {shapes.show(place)} of the batch ' if len(place) else ''}is {fault}")


def blaming(routine: Callable[[Array], Array], fault: str, trial: Any = None) -> Callable[[Array], list[Array]]:
    """`routine`, for `on_finite`. If it fails, the error names the first matrix on which `trial`, or itself, does."""

    def run(a: Array) -> list[Array]:
        try:
            return [routine(a)]
        except np.linalg.LinAlgError:
            for place in np.ndindex(a.shape[:-2]):
                try:
                    (trial or routine)(a[place])
                except np.linalg.LinAlgError:
                    raise bad_matrix(place, fault) from None
            raise

    return run
