"""A variable: one edge of the graph, which behaves like a NumPy array."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

import numpy as np

from anydiff.ir import dims
from anydiff.ir.dims import Shape, Size
from anydiff.ir.dtypes import DType, DTypeLike, bool_
from anydiff.ir.types import Axes, Operand, TensorType
from anydiff.support.errors import Error, ShapeError
from anydiff.support.source import Source

if TYPE_CHECKING:
    from anydiff.ir.builder import Builder
    from anydiff.ir.frame import Frame
    from anydiff.ir.node import Node
    from anydiff.ir.weak import Twins

Kind: TypeAlias = Literal["placeholder", "variable", "state", "constant", "array"]

# Variables and nodes share one count, so sorting by it gives a topological order.
serials = itertools.count()


def _operators(name: str, for_integers: str | None = None) -> tuple[Callable[..., Variable], ...]:
    def build(self: Variable, *operands: Operand) -> Variable:
        bitwise = for_integers is not None and self.dtype != bool_
        namespace, method = (self.graph.bitwise, for_integers) if bitwise else (self.graph.math, name)
        result: Variable = getattr(namespace, str(method))(*operands)
        return result

    return (lambda self, *other: build(self, self, *other), lambda self, other: build(self, other, self))


def _or_complex(name: str, *methods: Callable[..., Variable]) -> list[Callable[..., Variable]]:
    """An operator and its reflection, which give an `ad.Complex` if the other operand is complex."""

    def extended(method: Callable[..., Variable], reflected: bool) -> Callable[..., Any]:
        def apply(self: Variable, other: Any) -> Any:
            if type(other) in (Variable, float, int):
                return method(self, other)
            from anydiff.ir.complex import is_complex, with_real  # it is made of variables

            return with_real(name, self, other, reflected=reflected) if is_complex(other) else method(self, other)

        return apply

    return list(map(extended, methods, (False, True)))


def _reduction(name: str) -> Callable[..., Variable]:
    def method(
        self: Variable, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None, **more: Any
    ) -> Variable:
        sd, reduce = self.graph, getattr(self.graph, name)
        if dtype is None:
            result: Variable = reduce(self, axis=axis, keepdims=keepdims, **more)
            return result
        with sd._core.transaction():
            return sd.cast(reduce(sd.as_variable(self, dtype), axis=axis, keepdims=keepdims), dtype, **more)

    method.__doc__ = f"`sd.{name}` of this variable, computed in `dtype` if one is given."
    return method


def _delegate(name: str, namespace: str | None = None) -> Callable[..., Variable]:
    def method(self: Variable, *args: Any, **kwargs: Any) -> Variable:
        owner = getattr(self.graph, namespace) if namespace else self.graph
        result: Variable = getattr(owner, name)(self, *args, **kwargs)
        return result

    method.__doc__ = f"`sd.{namespace + '.' if namespace else ''}{name}` of this variable."
    return method


def _along_diagonal(name: str) -> Callable[..., Variable]:
    def method(self: Variable, offset: int = 0, axis1: int = 0, axis2: int = 1, **more: Any) -> Variable:
        result: Variable = getattr(self.graph.linalg, name)(self, offset, axis1, axis2, **more)
        return result

    method.__doc__ = f"`sd.linalg.{name}` of this variable, by default over the first two axes, as for an array."
    return method


class Variable:
    """A placeholder, a stored value or an op's output. Made by a `Graph`, never directly."""

    __slots__ = (
        "_array",
        "_frame",
        "_holds_state",
        "_kind",
        "_name",
        "_node",
        "_serial",
        "_source",
        "_twins",
        "_type",
        "graph",
    )
    __array_ufunc__ = None  # so that `array + variable` builds a node
    __pandas_priority__ = 5000  # and `series + variable`

    def __init__(
        self,
        graph: Builder,
        name: str,
        kind: Kind,
        type_: TensorType,
        frame: Frame | None,
        *,
        array: np.ndarray[Any, Any] | None = None,
        source: Source | None = None,
    ) -> None:
        self.graph = graph
        self._name = name
        self._kind = kind
        self._type = type_
        self._frame = frame  # None: usable in any body, as literals are
        self._serial = next(serials)
        self._node: Node | None = None
        self._source = source
        self._array = array
        self._twins: Twins | None = None  # if it is weak
        self._holds_state = kind == "state"  # also true of a body's parameter that stands for a state

    @property
    def name(self) -> str:
        """Its full name, with its scopes."""
        return self._name

    @property
    def kind(self) -> Kind:
        """One of "placeholder", "variable" (trainable), "state", "constant" or "array" (an op's output)."""
        return self._kind

    @property
    def shape(self) -> Shape:
        """A tuple of numbers, and of `ad.Dim`s for the sizes that are known only at run time."""
        return self._type.shape

    @property
    def dtype(self) -> DType:
        """A NumPy dtype."""
        return self._type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._type.shape)

    @property
    def size(self) -> Size:
        """The number of elements: an `ad.Dim` if that is known only at run time."""
        return dims.product(self.shape)

    @property
    def _is_literal(self) -> bool:
        return self._frame is None and self._array is not None

    @property
    def value(self) -> np.ndarray[Any, Any]:
        """A copy of the stored value. Assign to it to store another."""
        return self.graph._core.read(self)

    @value.setter
    def value(self, value: Any) -> None:
        self.graph._core.write(self, value)

    def rename(self, name: str) -> Variable:
        """Give it another full name, and return it."""
        self.graph._core.rename(self, name)
        return self

    def eval(self, feeds: Any = None, *, training: bool = False) -> np.ndarray[Any, Any]:
        """Run the graph for this one value."""
        return self.graph.output(feeds, self, training=training)[self.name]

    __add__, __radd__ = _or_complex("add", *_operators("add"))
    __sub__, __rsub__ = _or_complex("sub", *_operators("subtract"))
    __mul__, __rmul__ = _or_complex("mul", *_operators("multiply"))
    __truediv__, __rtruediv__ = _or_complex("truediv", *_operators("divide"))
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("mod")
    __pow__, __rpow__ = _or_complex("pow", *_operators("power"))
    __and__, __rand__ = _operators("logical_and", "bitwise_and")
    __or__, __ror__ = _operators("logical_or", "bitwise_or")
    __xor__, __rxor__ = _operators("logical_xor", "bitwise_xor")
    __invert__ = _operators("logical_not", "bitwise_not")[0]
    __lshift__ = _delegate("left_shift", "bitwise")
    __rshift__ = _delegate("right_shift", "bitwise")
    __lt__, __gt__ = _delegate("less", "math"), _delegate("greater", "math")
    __le__, __ge__ = _delegate("less_equal", "math"), _delegate("greater_equal", "math")
    __neg__, __abs__ = _delegate("negative", "math"), _delegate("abs", "math")
    __matmul__, __rmatmul__ = _or_complex("matmul", _delegate("matmul"), lambda b, a: b.graph.matmul(a, b))

    def dot(self, other: Operand, *, name: str | None = None) -> Variable:
        """NumPy's `dot`: a sum over this variable's last axis and the other's last but one."""
        rank = self.graph._core.own(other).ndim if isinstance(other, Variable | str) else np.ndim(other)  # type: ignore[arg-type]
        if not self.shape or not rank:
            return self.graph.math.multiply(self, other, name=name)
        return self.graph.tensordot(self, other, ((-1,), (-min(rank, 2),)), name=name)

    def __rlshift__(self, other: Operand) -> Variable:
        return self.graph.bitwise.left_shift(other, self)

    def __rrshift__(self, other: Operand) -> Variable:
        return self.graph.bitwise.right_shift(other, self)

    def __divmod__(self, other: Operand) -> tuple[Variable, Variable]:
        with self.graph._core.transaction():
            return self // other, self % other

    def __pos__(self) -> Variable:
        return self

    def __eq__(self, other: Any) -> Variable:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self.graph.math.equal(self, other)

    def __ne__(self, other: Any) -> Variable:  # type: ignore[override]
        if other is None or isinstance(other, str):
            return NotImplemented
        return self.graph.math.not_equal(self, other)

    __hash__ = object.__hash__

    def __deepcopy__(self, memo: dict[int, Any]) -> Variable:
        """Its twin in the graph's copy, so that an object which holds a graph and its variables can be copied."""
        twin: Any = deepcopy(self.graph, memo)
        if self._frame is None and self._array is not None:
            return twin._core.literal(self._array)  # type: ignore[no-any-return]
        return twin.training if self is self.graph.training else twin[self.name]  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            (getattr, (self.graph, "training"))
            if self is self.graph.training
            else (operator.getitem, (self.graph, self.name))
        )

    sum, mean, prod = _reduction("sum"), _reduction("mean"), _reduction("prod")
    min, max, all, any = _reduction("min"), _reduction("max"), _reduction("all"), _reduction("any")
    argmin, argmax = _reduction("argmin"), _reduction("argmax")
    std, var = _delegate("std"), _delegate("var", "math")
    cumsum, cumprod = _delegate("cumsum"), _delegate("cumprod")
    squeeze, flatten, ravel = _delegate("squeeze"), _delegate("flatten"), _delegate("flatten")
    expand_dims, broadcast_to = _delegate("expand_dims"), _delegate("broadcast_to")
    swapaxes, take, repeat = _delegate("swapaxes"), _delegate("take"), _delegate("repeat")
    argsort, clip, round = _delegate("argsort"), _delegate("clip", "math"), _delegate("round", "math")
    trace, diagonal = _along_diagonal("trace"), _along_diagonal("diagonal")

    def astype(self, dtype: DTypeLike, *, name: str | None = None) -> Variable:
        """Its values, cast to `dtype`."""
        return self.graph.cast(self, dtype, name=name)

    cast = astype

    def reshape(self, *shape: Any, name: str | None = None) -> Variable:
        """Its elements in another shape, given as a tuple or size by size. One size may be -1."""
        return self.graph.reshape(self, shape[0] if len(shape) == 1 else shape, name=name)

    def transpose(self, *axes: Any, name: str | None = None) -> Variable:
        """Its axes in the order given, or else reversed."""
        return self.graph.transpose(self, axes[0] if len(axes) == 1 else axes or None, name=name)

    @property
    def T(self) -> Variable:
        """Its axes reversed."""
        return self.graph.transpose(self)

    @property
    def mT(self) -> Variable:
        """Its last two axes swapped: each matrix in a batch, transposed."""
        return self.graph.swapaxes(self, -1, -2)

    def __getitem__(self, index: Any) -> Variable:
        """NumPy's indexing: numbers, slices, `None`, `...`, and integer or boolean arrays and variables."""
        return self.graph._core.ops.getitem(self, index)

    @property
    def at(self) -> _At:
        """`v.at[index].set(u)` and `.add(u)` give a changed copy."""
        return _At(self)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise Error(f'"{self.name}" cannot be changed in place; write v = v.at[index].set(value)')

    def __bool__(self) -> NoReturn:
        raise Error(
            f'"{self.name}" has no truth value until the graph runs; write sd.where(v, a, b) or '
            "sd.if_cond(v, then_fn, else_fn), combine conditions with & and |, and compare variables with `is`"
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Error(f'"{self.name}" is a variable, not an array; write v.eval(feeds), or v.value if it is stored')

    def _no_number(self) -> NoReturn:
        """An error: a variable has no number until the graph runs. Use `eval` or `value`."""
        raise Error(f'"{self.name}" is a variable, not a number; write v.eval(feeds), or v.value if it is stored')

    __float__ = __int__ = item = _no_number

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise ShapeError(f"{self._describe()} has no length that is known now; v.shape[0] may be a dim")
        return self.shape[0]

    def __iter__(self) -> Iterator[Variable]:
        if not self.shape or not isinstance(self.shape[0], int):
            raise ShapeError(f"cannot iterate over {self._describe()}; use sd.scan for a run-time length")
        return (self[position] for position in range(self.shape[0]))

    def _describe(self, sizes: dims.Sizes | None = None) -> str:
        label = str(self._array) if self._is_literal and not self.shape else f'"{self._name}"'
        try:
            return f"{label}  {self._type.substitute(sizes or {})}"
        except ShapeError:  # these sizes are the very fault that is being reported
            return f"{label}  {self._type}"

    def __repr__(self) -> str:
        return f'<{self._kind} "{self._name}" {self._type}>'


class _At:
    def __init__(self, variable: Variable, index: Any = None) -> None:
        self._variable = variable
        self._index = index

    def __getitem__(self, index: Any) -> _At:
        """NumPy's indexing: numbers, slices, `None`, `...`, and integer or boolean arrays and variables."""
        return _At(self._variable, index)

    def _update(self, updates: Operand, mode: str, name: str | None) -> Variable:
        return self._variable.graph._core.ops.update_at(self._variable, self._index, updates, mode, name=name)

    def set(self, updates: Operand, *, name: str | None = None) -> Variable:
        """Where an index repeats, the last update wins."""
        return self._update(updates, "set", name)

    def add(self, updates: Operand, *, name: str | None = None) -> Variable:
        """Where an index repeats, every update counts."""
        return self._update(updates, "add", name)

    def mul(self, updates: Operand, *, name: str | None = None) -> Variable:
        """Multiply the indexed elements. Where an index repeats, every update counts."""
        return self._update(updates, "mul", name)

    def min(self, updates: Operand, *, name: str | None = None) -> Variable:
        """The lesser of each indexed element and its updates."""
        return self._update(updates, "min", name)

    def max(self, updates: Operand, *, name: str | None = None) -> Variable:
        """The greater of each indexed element and its updates."""
        return self._update(updates, "max", name)


# What other parts may know of a variable. These are functions so that an editor offers users none of them.


def type_of(variable: Variable) -> TensorType:
    return variable._type


def producer(variable: Variable) -> Node | None:
    """The node that outputs it. A placeholder, a stored value, a literal and a body's parameter have none."""
    return variable._node


def frame_of(variable: Variable) -> Frame | None:
    """None if any body may read it."""
    return variable._frame


def source_of(variable: Variable) -> Source | None:
    return variable._source


def serial_of(variable: Variable) -> int:
    return variable._serial


def stored_array(variable: Variable) -> np.ndarray[Any, Any] | None:
    """The array itself, whose address compiled plans hold. A GPU may have newer values."""
    return variable._array


def has_value(variable: Variable) -> bool:
    """Whether it is a stored value or a literal."""
    return variable._array is not None


def is_literal(variable: Variable) -> bool:
    return variable._is_literal


def is_zero_literal(variable: Variable) -> bool:
    return variable._frame is None and variable._array is not None and not variable._array.any()


def is_fixed(variable: Variable) -> bool:
    return variable._array is not None and not variable._array.flags.writeable


def holds_state(variable: Variable) -> bool:
    """Whether it is a state, was one before it was frozen, or stands for one in a body."""
    return variable._holds_state


def twins_of(variable: Variable) -> Twins | None:
    """None unless it is weak: see `weak.py`."""
    return variable._twins


def describe(variable: Variable, sizes: dims.Sizes | None = None) -> str:
    """Its name and type, as errors show them."""
    return variable._describe(sizes)


# And what they may change.


def set_name(variable: Variable, name: str) -> None:
    """For one that is not among the graph's names."""
    variable._name = name


def set_kind(variable: Variable, kind: Kind) -> None:
    variable._kind = kind


def set_holds_state(variable: Variable, holds: bool) -> None:
    variable._holds_state = holds


def set_producer(variable: Variable, node: Node) -> None:
    variable._node, variable._source = node, node.source


def fix_value(variable: Variable) -> None:
    """Its value has gone into a shape or an attribute, where a change would not be seen."""
    assert variable._array is not None
    variable._array.flags.writeable = False
