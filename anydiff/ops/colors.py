"""Colour spaces and adjustments. `axis` is the channel axis: -3 suits (channels, height, width), batched or not."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anydiff.ir import Builder, ShapeError, Variable, shapes
from anydiff.ops.common.families import composite
from anydiff.ops.conversion import with_shape

# BT.601's luma, and the scaled differences of blue and red from it. I and Q are V and U turned by 33 degrees.
_LUMA = np.array([0.299, 0.587, 0.114])
_TO_YUV = np.array([_LUMA, 0.492111 * (np.eye(3)[2] - _LUMA), 0.877283 * (np.eye(3)[0] - _LUMA)])
_SIN, _COS = math.sin(math.radians(33)), math.cos(math.radians(33))
_TO_YIQ = np.array([[1, 0, 0], [0, -_SIN, _COS], [0, _COS, _SIN]]) @ _TO_YUV


def _channels(sd: Builder, x: Variable, axis: int) -> list[Variable]:
    """The three channels, each still with its axis."""
    shape = shapes.with_size(x.shape, shapes.as_axis(axis, x.ndim), 3)
    return sd.split(with_shape(sd, x, shape, f"with its channels on axis {axis}, x"), 3, axis)


def _mixed(sd: Builder, x: Variable, matrix: Any, axis: int) -> Variable:
    first, second, third = _channels(sd, x, axis)
    return sd.concat([first * a + second * b + third * c for a, b, c in matrix.tolist()], axis)


@composite("image")
def rgb_to_yuv(sd: Builder, x: Variable, axis: int = -3) -> Variable:
    """RGB along `axis` as YUV, with BT.601's luma."""
    return _mixed(sd, x, _TO_YUV, axis)


@composite("image")
def yuv_to_rgb(sd: Builder, x: Variable, axis: int = -3) -> Variable:
    """The inverse of `rgb_to_yuv`. The result is not clipped."""
    return _mixed(sd, x, np.linalg.inv(_TO_YUV), axis)


@composite("image")
def rgb_to_yiq(sd: Builder, x: Variable, axis: int = -3) -> Variable:
    """RGB along `axis` as NTSC's YIQ."""
    return _mixed(sd, x, _TO_YIQ, axis)


@composite("image")
def yiq_to_rgb(sd: Builder, x: Variable, axis: int = -3) -> Variable:
    """The inverse of `rgb_to_yiq`. The result is not clipped."""
    return _mixed(sd, x, np.linalg.inv(_TO_YIQ), axis)


def _hexagon(sd: Builder, x: Variable, axis: int) -> tuple[Variable, Variable, Variable]:
    """The hue in sixths of a turn, from -1 to 5, and the largest and the smallest channel.

    Ties go as they would for a slightly higher hue, as in `_from_hexagon`. All slopes are then
    from one side, and a round trip has the identity for its derivative.
    """
    r, g, b = _channels(sd, x, axis)
    red_leads, green_leads = ((r > g) & (r >= b)) | (r != r), ((g >= r) & (g > b)) | (g != g)
    high = sd.where(red_leads, r, sd.where(green_leads, g, b))
    low = sd.where((r > b) & (g >= b), b, sd.where((b >= r) & (g > r), r, g))
    grey = high == low
    turn = sd.where(red_leads, g - b, sd.where(green_leads, b - r, r - g)) / sd.where(grey, 1, high - low)
    return sd.where(grey, 0, sd.where(red_leads, turn, sd.where(green_leads, turn + 2, turn + 4))), high, low


def _from_hexagon(sd: Builder, sixths: Variable, high: Variable, low: Variable, axis: int) -> Variable:
    channels = []
    for start in (5, 3, 1):
        phase = (sixths + start) % 6
        fall = sd.where(phase >= 4, 0, sd.where(phase >= 3, 4 - phase, sd.where(phase >= 1, 1, phase)))
        channels.append(high * (1 - fall) + low * fall)
    return sd.concat(channels, axis)


@composite("image")
def rgb_to_hsv(sd: Builder, x: Variable, axis: int = -3) -> Variable:
    """RGB along `axis` as hue (in turns, from 0 to 1), saturation and value.

    Where two channels tie, the slopes are those on the side of higher hue. Grey has hue 0 and
    black has saturation 0, each with slope 0.
    """
    sixths, high, low = _hexagon(sd, x, axis)
    saturation = sd.where(high == 0, 0, (high - low) / sd.where(high == 0, 1, high))
    return sd.concat([sixths % 6 / 6, saturation, high], axis)


@composite("image")
def hsv_to_rgb(sd: Builder, x: Variable, axis: int = -3) -> Variable:
    """The inverse of `rgb_to_hsv`. The hue wraps around, and at each sixth of a turn its slope is that from above."""
    hue, saturation, value = _channels(sd, x, axis)
    return _from_hexagon(sd, 6 * hue, value, value * (1 - saturation), axis)


@composite("image")
def adjust_hue(sd: Builder, x: Variable, delta: Variable, axis: int = -3) -> Variable:
    """RGB along `axis`, with `delta` turns added to each hue. `delta` broadcasts to one channel of `x`.

    A grey pixel passes through, and so does its gradient. Other ties are as in `rgb_to_hsv`.
    """
    sixths, high, low = _hexagon(sd, x, axis)
    turned = _from_hexagon(sd, sixths + 6 * sd.broadcast_to(delta, high.shape), high, low, axis)
    return sd.where(high == low, x, turned)


@composite("image")
def adjust_saturation(sd: Builder, x: Variable, factor: Variable, axis: int = -3) -> Variable:
    """RGB along `axis`, with each HSV saturation multiplied by `factor` and kept from 0 to 1.

    `factor` broadcasts to one channel of `x`. Ties are as in `rgb_to_hsv`, and exactly at a bound
    the slopes are those of the unclipped formula.
    """
    _, high, low = _hexagon(sd, x, axis)
    factor = sd.math.clip(sd.broadcast_to(factor, high.shape), 0)
    # Each channel moves away from the largest. A trip through HSV would lose the slopes at grey.
    saturates = (factor * (high - low) > high) & (high > low)
    full = high * ((x - low) / sd.where(saturates, high - low, 1))
    return sd.where(saturates, full, high - (high - x) * factor)


@composite("image")
def adjust_contrast(sd: Builder, x: Variable, factor: Variable, axis: int = -3) -> Variable:
    """`mean + factor * (x - mean)`, with one mean for each channel of each image. The result is not clipped.

    An image is the last three axes of `x`, of which `axis` holds the channels. `factor` broadcasts to `x`.
    """
    shapes.require_rank(x.shape, "x", 3, or_more=True)
    channels = shapes.as_axis(axis, x.ndim)
    if channels < x.ndim - 3:
        raise ShapeError(f"axis {axis} must be one of the last three")
    mean = x.mean(tuple(other for other in range(x.ndim - 3, x.ndim) if other != channels), keepdims=True)
    return mean + sd.broadcast_to(factor, x.shape) * (x - mean)
