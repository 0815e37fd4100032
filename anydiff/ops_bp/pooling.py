"""Derivatives of `ops.pooling`."""

from __future__ import annotations

from anydiff.ir import Builder, Ints, Op, Variable, derived_from_body, no_derivative
from anydiff.ops import pooling as ops
from anydiff.ops_bp.common.families import float_derivative

no_derivative(ops.max_pool_indices)
derived_from_body(ops.avg_pool1d, ops.avg_pool2d, ops.avg_pool3d)
derived_from_body(ops.adaptive_avg_pool1d, ops.adaptive_avg_pool2d, ops.adaptive_avg_pool3d)
derived_from_body(ops.dilation2d, ops.local_response_norm)


def _declare_max_pool_bp(forward: Op, rank: int) -> None:
    # The body's `max` would share the gradient among ties.
    def rule(
        sd: Builder,
        x: Variable,
        y: Variable,
        dy: Variable,
        *,
        kernel_size: Ints,
        stride: Ints | None,
        padding: Ints | str,
        dilation: Ints,
        ceil_mode: bool,
    ) -> Variable:
        windows = ops.pooling_windows(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
        places = ops.window_places(sd, windows)
        first = ops.first_place_of(sd, y, ops.candidates(sd, x, windows), places, windows)
        return windows.add_back(sd, sd.where(places == first, dy.expand_dims(windows.taps), 0))

    rule.__name__ = f"{forward.name}_bp"
    float_derivative(forward, "dx")(rule)


for _rank, _forward in enumerate((ops.max_pool1d, ops.max_pool2d, ops.max_pool3d), 1):
    _declare_max_pool_bp(_forward, _rank)
