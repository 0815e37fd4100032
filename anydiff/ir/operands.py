"""The friendly side of the builder: names, numbers and arrays become variables, and casts are inserted."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from anydiff.ir import dtypes, weak
from anydiff.ir.dims import Dim, Symbolic
from anydiff.ir.dtypes import DType, as_dtype, common_dtype, is_float, kind_of
from anydiff.ir.node import Position, Slots, map_slots, positions
from anydiff.ir.record import ANY, Op, allowed_dtypes
from anydiff.ir.variable import Variable
from anydiff.support.errors import ArgumentError, DTypeError, ShapeError

if TYPE_CHECKING:
    from anydiff.ir.builder import Builder

_MAX_RANK = 64  # NumPy's


def host_array(value: Any) -> np.ndarray[Any, Any]:
    """Any array-like as a NumPy array of one of our dtypes, without a copy where possible."""
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        value = _from_dlpack(value)
    if _has_masked_elements(value):
        raise DTypeError("the array has masked elements; fill them first")
    try:
        array = np.asarray(value)
        if array.dtype == object and all(isinstance(item, Real | np.bool_) for item in array.flat):
            array = np.asarray(array.tolist()).reshape(array.shape)  # as from a data frame of several dtypes
        if isinstance(value, list | tuple) and array.dtype == np.float64 and (array >= 2.0**63).any():
            items = np.asarray(value, object)  # NumPy rounds a mix of small integers and those past int64
            array = items.astype(np.uint64) if all(type(n) is int and n >= 0 for n in items.flat) else array
    except ValueError:
        raise ShapeError("the lists are ragged: their items differ in length") from None
    except (TypeError, RuntimeError) as error:
        raise DTypeError(f"this {type(value).__name__} cannot be read as an array: {error}") from None
    if array.dtype.kind in "OSUcmM":
        raise DTypeError(f"expected real numbers of at most 64 bits, but got {array.dtype} data ({value!r:.60})")
    return array.astype(as_dtype(array.dtype), copy=False)


def _has_masked_elements(value: Any) -> bool:
    """Also inside lists, whose masks NumPy would drop without a word."""
    level = [value]
    for _ in range(_MAX_RANK + 1):
        kinds = set(map(type, level))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds) and any(map(np.ma.is_masked, level)):
            return True
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            break
        lists = {id(item): item for item in level if isinstance(item, list | tuple)}  # one may hold itself
        level = list(itertools.chain.from_iterable(lists.values()))
    return False


def ready_for_dlpack(value: Any) -> Any:
    value = value.detach() if hasattr(value, "detach") else value
    return value.resolve_neg() if hasattr(value, "resolve_neg") else value  # DLPack drops PyTorch's lazy minus sign


def _from_dlpack(value: Any) -> Any:
    value = ready_for_dlpack(value)
    try:
        return np.from_dlpack(value, device="cpu")
    except (TypeError, BufferError, RuntimeError):  # an older protocol, or a dtype that NumPy cannot take
        if str(getattr(value, "dtype", "")) == "torch.bfloat16":
            return np.asarray(value.float().cpu()).astype(dtypes.bfloat16)
        return value.get() if hasattr(value, "get") else value


def exact_cast(array: np.ndarray[Any, Any], dtype: DType, source: Any = None) -> np.ndarray[Any, Any]:
    """Cast, refusing to change an integer's value or to drop a fraction. `source` is what `array` was read from."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if is_float(dtype) and is_float(array.dtype):
            is_lost = dtype != dtypes.float64 and np.isinf(result).any() and np.isinf(result) & np.isfinite(array)
            if np.any(is_lost):
                raise DTypeError(f"the value {array[is_lost][0]} does not fit {dtype.name}")
            return result
        changed = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0)) | ~np.isfinite(result)
        if is_float(array.dtype) and kind_of(dtype) != "bool":
            changed |= array.astype(np.float64) >= float(np.iinfo(dtype).max + 1)  # casts may saturate
    if changed.any():
        raise DTypeError(f"the value {array[changed][0]} does not fit {dtype.name}")
    if array.dtype == np.float64 and (abs(array) >= 2.0**53).any():
        return _unrounded(source, result)
    return result


def _unrounded(source: Any, rounded: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Integers that share a list or a data frame with floats are read as floats, which lose their last digits."""
    if hasattr(source, "astype") and str(getattr(source, "dtype", "object")) == "object":  # a frame has no one dtype
        source = source.astype(object)
    elif not isinstance(source, list | tuple):
        return rounded
    items = np.asarray(source, object)
    try:
        return np.array(list(map(int, items.flat)), rounded.dtype).reshape(rounded.shape)
    except OverflowError:
        raise DTypeError(f"a value does not fit {rounded.dtype.name}") from None


def is_python_data(value: Any) -> bool:
    """Python numbers and lists have no dtype of their own, so they take that of what they meet."""
    return not isinstance(value, np.generic) and isinstance(value, bool | int | float | list | tuple | range)


def _holds_graph_values(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_graph_values, value))
    return isinstance(value, Variable | Symbolic)


class _Pending:
    """An operand whose dtype is not settled yet."""

    def __init__(self, sd: Builder, value: Any) -> None:
        if isinstance(value, Variable | str):
            value = sd._core.resolve(value)
        elif isinstance(value, list | tuple) and _holds_graph_values(value):
            value = sd.stack(list(value))
        self.is_variable = isinstance(value, Variable)
        self.is_weak = is_python_data(value) or isinstance(value, Symbolic)
        self.value: Any = value
        if isinstance(value, Symbolic):
            self.dtype = dtypes.int64 if isinstance(value, Dim) else dtypes.float32
        elif isinstance(value, Variable):
            self.dtype = value.dtype
        else:
            self.value = array = host_array(value)
            goes_with_anything = self.is_weak and not array.size
            default = dtypes.float32 if self.is_weak and is_float(array.dtype) else array.dtype
            self.dtype = dtypes.bool_ if goes_with_anything else default

    @property
    def is_typed_float(self) -> bool:
        return is_float(self.dtype) and not self.is_weak and not (self.is_variable and self.value._twins)

    def settle(self, sd: Builder, dtype: DType, *, is_default: bool = False) -> Variable:
        """`is_default` says that no typed operand chose the dtype. Then a float32 is weak."""
        if (
            is_default
            and dtype == dtypes.float32
            and sd._core.frame.keeps_precision
            and not (self.is_variable and is_float(self.dtype))
        ):
            if not isinstance(self.value, np.ndarray):
                return weak.marked(self.settle(sd, dtype))
            with np.errstate(over="ignore"):
                own = sd._core.literal(self.value.astype(dtype), is_shared=False)
            return weak.marked(own, sd._core.literal(self.value.astype(dtypes.float64)))
        if isinstance(self.value, Variable):
            if self.dtype == dtype:
                return self.value
            converted = sd.cast(self.value, dtype)
            converted._holds_state = self.value._holds_state
            return converted
        if isinstance(self.value, Symbolic):
            return sd._core.ops.size_value(self.value, dtype)
        if is_float(dtype):
            with np.errstate(over="ignore"):
                return sd._core.literal(self.value.astype(dtype))
        return sd._core.literal(exact_cast(self.value, dtype))


def _shared_dtype(group: list[_Pending], allowed: tuple[DType, ...], *, elementwise: bool) -> DType:
    floats = [item.dtype for item in group if item.is_variable and is_float(item.dtype)]
    if floats:
        return common_dtype(floats)
    strong = [item.dtype for item in group if not item.is_weak]
    plain = [item.dtype for item in group if item.is_weak]
    dtype = common_dtype(strong or plain)
    if strong and plain and not is_float(dtype):
        loose = common_dtype(plain)
        # As in NumPy, `mask + 1` is an integer, but a mask padded or filled with 1 is still a mask.
        dtype = loose if is_float(loose) or (dtype == dtypes.bool_ and elementwise) else dtype
    if dtype not in allowed and not is_float(dtype) and not any(item.is_variable for item in group):
        if dtypes.float32 in allowed:  # sd.math.exp(1)
            return dtypes.float32
        if not strong and dtypes.int64 in allowed and not any(np.size(item.value) for item in group):
            return dtypes.int64
    return dtype


def unify(sd: Builder, values: Iterable[Any], allowed: tuple[DType, ...] = dtypes.ALL_DTYPES) -> list[Variable]:
    """Variables of one dtype, as the inputs that share a type variable become."""
    group = [_Pending(sd, value) for value in values]
    dtype = _shared_dtype(group, allowed, elementwise=False)
    is_default = not any(item.is_typed_float for item in group)
    return [item.settle(sd, dtype, is_default=is_default) for item in group]


def as_variable(sd: Builder, value: Any, dtype: DType | None) -> Variable:
    item = _Pending(sd, value)
    if dtype is None and isinstance(value, list | tuple) and not item.is_variable and not item.value.size:
        dtype = dtypes.float32
    return item.settle(sd, dtype or item.dtype, is_default=dtype is None and not item.is_typed_float)


def gather_slots(op: Op, values: dict[str, Any]) -> Slots:
    """Call arguments as slots, in which only a list port holds a tuple."""
    slots: Slots = {}
    for name, port in op.inputs.items():
        value = values[name]
        if port.variadic:
            if not isinstance(value, list | tuple):
                raise ArgumentError(f"{name} must be a list of variables, not {value!r}")
            value = tuple(value)
        elif type(value) is tuple:
            value = list(value)
        if value is None and not port.optional:
            raise ArgumentError(f"the input {name} is required, but is None")
        if port.variadic and op._spec.forward is None and any(item is None for item in value):
            raise ArgumentError(f"{name} must be a list of variables, but holds None")
        slots[name] = value
    return slots


def coerce(sd: Builder, op: Op, slots: Slots, asked: Any = None) -> Slots:
    """Each operand as a variable, with one dtype for each of the op's type variables.

    `asked` is the op's `dtype` argument. Python numbers go straight to it, and so keep their precision.
    """
    groups: dict[object, dict[Position, _Pending]] = {}
    for at, value in positions(slots):
        base = op.inputs[at[0]].base
        shared = base != ANY and not dtypes.is_dtype_name(base)
        groups.setdefault(base if shared else at, {})[at] = _Pending(sd, value)
    settled: dict[Position, Variable] = {}
    for group in groups.values():
        port = op.inputs[next(iter(group))[0]]
        allowed = allowed_dtypes(op, port)
        dtype = _shared_dtype(list(group.values()), allowed, elementwise=op._spec.traits.elementwise)
        is_default = not any(item.is_typed_float for item in group.values())
        if (
            all(item.is_weak for item in group.values())
            and asked is not None
            and is_float(as_dtype(asked))
            and dtypes.float64 in allowed
        ):
            dtype = dtypes.widened(as_dtype(asked))
        elif len(allowed) == 1 and _converts_quietly(dtype, allowed[0], group.values()):
            dtype = allowed[0]
        elif op._spec.traits.promote is not None:
            dtype = op._spec.traits.promote(dtype)
        for at, item in group.items():
            settled[at] = item.settle(sd, dtype if dtype in allowed else item.dtype, is_default=is_default)
    return map_slots(slots, lambda at, _: settled[at])


def _converts_quietly(dtype: DType, target: DType, group: Iterable[_Pending]) -> bool:
    """Whether a port of one fixed dtype takes `dtype` too: narrower integers, and plain numbers."""
    if not any(item.is_variable for item in group) and (is_float(target) or not is_float(dtype)):
        return target != dtypes.bool_
    return dtype in dtypes.INTEGERS and target in dtypes.INTEGERS and bool(np.can_cast(dtype, target))
