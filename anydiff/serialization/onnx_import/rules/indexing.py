"""Reading and writing at indices, and finding them."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, core, dtypes, shapes
from anydiff.ops.common.families import to_wide_integer
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.ops.gathering import in_range, indices_along
from anydiff.serialization.onnx_common import PADDING_KEY, metadata_of
from anydiff.serialization.onnx_import.rules.arithmetic import as_scalar
from anydiff.serialization.onnx_import.table import OnnxNode, rule
from anydiff.support.errors import FormatError


@rule("Gather")
def gather(sd: Builder, node: OnnxNode, x: Variable, indices: Variable) -> Variable:
    padding = metadata_of(node.proto).get(PADDING_KEY)
    return sd.take(x, indices, node["axis"]) if padding is None else sd.nn.embedding(indices, x, int(padding))


def _element_places(sd: Builder, node: OnnxNode, x: Variable, indices: Variable) -> list[Variable]:
    """Unlike NumPy's, these indices do not broadcast, and may be shorter than `x` on any axis."""
    shapes.require_rank(indices.shape, "indices", x.ndim)
    axis = shapes.as_axis(node["axis"], x.ndim)
    return indices_along(sd, shapes.with_size(indices.shape, axis, x.shape[axis]), indices, axis)


@rule("GatherElements")
def gather_elements(sd: Builder, node: OnnxNode, x: Variable, indices: Variable) -> Variable:
    return core(sd).ops.gather_at(x, _element_places(sd, node, x, indices))


def _scattered_mean(sd: Builder, x: Variable, places: list[Variable], updates: Variable) -> Variable:
    """Each element of `x` counts once, with all the updates that reach it."""
    exact = dtypes.float64 if dtypes.is_float(x.dtype) else to_wide_integer(x.dtype)
    x, updates = sd.as_variable(x, exact), sd.as_variable(updates, exact)
    counts = core(sd).ops.scatter_at(sd.ones_like(x), places, sd.as_variable(1, exact), "add")
    if dtypes.is_float(exact):
        return core(sd).ops.scatter_at(x, places, updates, "add") / counts
    # Quotients and remainders are added apart, so that no sum overflows.
    divisors = core(sd).ops.gather_at(counts, places)
    wholes = core(sd).ops.scatter_at(x // counts, places, updates // divisors, "add")
    return wholes + core(sd).ops.scatter_at(x % counts, places, updates % divisors, "add") // counts


def _scattered(sd: Builder, node: OnnxNode, x: Variable, places: list[Variable], updates: Variable) -> Variable:
    mode = node.choice("reduction", "none", "add", "mul", "min", "max", "mean")
    if mode == "mean":
        return sd.as_variable(_scattered_mean(sd, x, places, updates), x.dtype)
    return core(sd).ops.scatter_at(x, places, updates, "set" if mode == "none" else mode)


@rule("Scatter", "ScatterElements")
def scatter_elements(sd: Builder, node: OnnxNode, x: Variable, indices: Variable, updates: Variable) -> Variable:
    updates = with_shape(sd, updates, indices.shape, "updates")
    return _scattered(sd, node, x, _element_places(sd, node, x, indices), updates)


def _with_depth(sd: Builder, indices: Variable, depth: int) -> Variable:
    return with_shape(sd, indices, (*indices.shape[:-1], depth), "indices")


@rule("GatherND")
def gather_nd(sd: Builder, node: OnnxNode, x: Variable, indices: Variable) -> Variable:
    (depth,) = node.ints(sd.size(indices, -1))  # it decides the rank
    return sd.gather_nd(x, _with_depth(sd, indices, depth), node.get("batch_dims", 0))


@rule("ScatterND")
def scatter_nd(sd: Builder, node: OnnxNode, x: Variable, indices: Variable, updates: Variable) -> Variable:
    depth = x.ndim + indices.ndim - 1 - updates.ndim
    indices = _with_depth(sd, indices, depth)
    updates = with_shape(sd, updates, indices.shape[:-1] + x.shape[depth:], "updates")
    if depth == 0:  # each update is for the whole of `x`
        return _scattered(sd, node, x.expand_dims(0), [sd.zeros(indices.shape[:-1], "int64")], updates)[0]
    return _scattered(sd, node, x, sd.unstack(indices, -1), updates)


@rule("TensorScatter")
def write_to_cache(sd: Builder, node: OnnxNode, cache: Variable, update: Variable, starts: Variable | None) -> Variable:
    axis = shapes.as_axis(node["axis"], cache.ndim)
    if axis == 0:
        raise FormatError("its axis must not be that of the batch")
    shapes.require_rank(update.shape, "update", cache.ndim)
    batch, capacity, length = cache.shape[0], cache.shape[axis], update.shape[axis]
    update = with_shape(sd, update, shapes.with_size(cache.shape, axis, length), "update")
    steps = positions_along(sd, length, 1, 2)
    if starts is not None:
        steps = steps + with_shape(sd, starts, (batch,), "write_indices").expand_dims(1)
    if node.choice("mode", "linear", "circular") == "circular":
        steps = steps % capacity
    places = [positions_along(sd, batch, 0, 2), in_range(sd, steps, capacity, "a place in the cache")]
    written = core(sd).ops.scatter_at(sd.moveaxis(cache, axis, 1), places, sd.moveaxis(update, axis, 1), "set")
    return sd.moveaxis(written, 1, axis)


@rule("ReverseSequence")
def reverse_sequence(sd: Builder, node: OnnxNode, x: Variable, lengths: Variable) -> Variable:
    return sd.reverse_sequence(x, lengths, node["time_axis"], node["batch_axis"])


@rule("NonZero")
def nonzero(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    return core(sd).ops.true_positions(sd.as_variable(x, "bool"))


@rule("Compress")
def compress(sd: Builder, node: OnnxNode, x: Variable, condition: Variable) -> Variable:
    shapes.require_rank(condition.shape, "condition", 1)
    return sd.take(x, sd.nonzero(condition)[0], node["axis"])


@rule("TopK")
def top_k(sd: Builder, node: OnnxNode, x: Variable, k: Variable | None) -> tuple[Variable, ...]:
    count = node["k"] if k is None else node.sizes(as_scalar(k))[0]
    return tuple(sd.top_k(x, count, node["axis"], bool(node.get("largest", 1))))


@rule("Unique")
def unique(sd: Builder, node: OnnxNode, x: Variable) -> tuple[Variable, ...]:
    values, first, inverse, counts = sd.unique(x, True, True, True, node["axis"])
    if node["sorted"]:
        return values, first, inverse.flatten(), counts
    order = sd.argsort(first)
    return sd.take(values, order, node["axis"]), first[order], sd.argsort(order)[inverse.flatten()], counts[order]
