"""Complex arrays, as pairs of real variables. So they need no dtype, kernel or derivative of their own."""

from __future__ import annotations

import functools
import operator
import string
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from anydiff.ir import dtypes, operands
from anydiff.ir.dims import Shape, Size
from anydiff.ir.shapes import broadcast_shapes
from anydiff.ir.types import Operand
from anydiff.ir.variable import Variable, twins_of
from anydiff.support.errors import ArgumentError, DTypeError

if TYPE_CHECKING:
    from anydiff.ir.builder import Builder

ComplexLike: TypeAlias = "Complex | Operand"
# Element [a][b][c] is the share of one factor's part a, times the other's part b, in their product's part c.
_MULTIPLICATION = [[[1, 0], [0, 1]], [[0, 1], [-1, 0]]]


def is_complex(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(is_complex, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind == "c"
    return isinstance(value, Complex | complex)


def parts_of(value: Any) -> tuple[Any, Any]:
    """Its real part, and its imaginary part or None. Numbers stay numbers, to take the dtype of what they meet."""
    if not is_complex(value):
        return value, None
    if isinstance(value, list | tuple):
        pairs = list(map(parts_of, value))
        return [real for real, _ in pairs], [_zeros_like(real) if imag is None else imag for real, imag in pairs]
    return value.real, value.imag


def _zeros_like(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_zeros_like, value))
    if isinstance(value, Variable):
        return value.graph.zeros_like(value)
    return np.zeros_like(value) if isinstance(value, np.ndarray) else 0.0


def as_complex(sd: Builder, value: ComplexLike) -> Complex:
    if isinstance(value, Complex):
        return value
    real, imag = parts_of(value)
    return Complex(sd.as_variable(real)) if imag is None else Complex(*operands.unify(sd, [real, imag]))


def _bilinear(product: Callable[[Any, Any], Any], left: Any, right: Any) -> Complex:
    (a, b), (c, d) = parts_of(left), parts_of(right)
    if b is None:
        return Complex(product(a, c), product(a, d))
    if d is None:
        return Complex(product(a, c), product(b, c))
    return Complex(product(a, c) - product(b, d), product(a, d) + product(b, c))


def _are_alike(a: Variable, b: Variable) -> bool:
    is_pair = a.graph is b.graph and (twins_of(a) is None) == (twins_of(b) is None)
    return is_pair and dtypes.is_float(a.dtype) and (a.dtype, a.shape) == (b.dtype, b.shape)


def _on_parts(name: str) -> Callable[..., Complex]:
    def method(self: Complex, *args: Any, name: str | None = None, **kwargs: Any) -> Complex:
        return self.graph._core.named(self.map(operator.methodcaller(called, *args, **kwargs)), name)  # type: ignore[no-any-return]

    called, method.__doc__ = name, f"`Variable.{name}` of both parts."
    return method


class Complex:
    """A complex array: the float variables `real` and `imag`, of one shape and dtype. `imag` is 0 by default.

    It has NumPy's arithmetic and indexing, with variables, arrays and numbers, real or complex.
    """

    __slots__ = ("_imag", "_real")
    __array_ufunc__ = None  # so that `array * z` builds nodes

    def __init__(self, real: Operand, imag: Operand | None = None) -> None:
        sd = next((part.graph for part in (real, imag) if isinstance(part, Variable)), None)
        if sd is None:
            raise ArgumentError("Complex: real or imag must be a variable, so that the graph is known")
        if isinstance(real, Variable) and isinstance(imag, Variable) and _are_alike(real, imag):
            self._real, self._imag = real, imag  # this adds no node, so their body need not be open yet
            return
        with sd._core.transaction():
            parts = operands.unify(sd, [real, 0 if imag is None else imag])
            parts = parts if dtypes.is_float(parts[0].dtype) else operands.unify(sd, [*parts, 0.0])[:2]
            shape = broadcast_shapes(*(part.shape for part in parts))
            self._real, self._imag = (part if part.shape == shape else sd.broadcast_to(part, shape) for part in parts)

    @property
    def real(self) -> Variable:
        """The real part."""
        return self._real

    @property
    def imag(self) -> Variable:
        """The imaginary part."""
        return self._imag

    @property
    def graph(self) -> Builder:
        """The graph that its parts are in."""
        return self.real.graph

    @property
    def shape(self) -> Shape:
        """That of each part."""
        return self.real.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.real.ndim

    @property
    def size(self) -> Size:
        """The number of elements."""
        return self.real.size

    def eval(self, feeds: Any = None, *, training: bool = False) -> np.ndarray[Any, Any]:
        """Run the graph for this one value: complex128 if the parts are float64, and else complex64."""
        values = self.graph.output(feeds, self.real, self.imag, training=training)
        array = np.empty(values[self.real].shape, np.complex128 if self.real.dtype == dtypes.float64 else np.complex64)
        array.real, array.imag = values[self.real], values[self.imag]
        return array

    def map(self, function: Callable[[Variable], Variable]) -> Complex:
        """`function` of each part. That is its complex form if it is linear, as padding with zeros is."""
        with self.graph._core.transaction():
            return Complex(function(self.real), function(self.imag))

    def conj(self) -> Complex:
        """The complex conjugate."""
        return Complex(self.real, -self.imag)

    def abs(self) -> Variable:
        """The magnitude."""
        return self.graph.math.hypot(self.real, self.imag)

    def angle(self) -> Variable:
        """The phase, from -pi to pi."""
        return self.graph.math.atan2(self.imag, self.real)

    def exp(self) -> Complex:
        """The exponential."""
        math = self.graph.math
        return Complex(math.cos(self.imag), math.sin(self.imag)) * math.exp(self.real)

    def log(self) -> Complex:
        """The principal logarithm."""
        return Complex(self.graph.math.log(self.abs()), self.angle())

    conjugate, __abs__ = conj, abs
    sum, mean, cumsum, astype = _on_parts("sum"), _on_parts("mean"), _on_parts("cumsum"), _on_parts("astype")
    reshape, transpose, swapaxes = _on_parts("reshape"), _on_parts("transpose"), _on_parts("swapaxes")
    squeeze, flatten, expand_dims = _on_parts("squeeze"), _on_parts("flatten"), _on_parts("expand_dims")
    broadcast_to, __getitem__, __neg__ = _on_parts("broadcast_to"), _on_parts("__getitem__"), _on_parts("__neg__")

    @property
    def T(self) -> Complex:
        """Its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Complex:
        """Its last two axes swapped, without conjugation."""
        return self.swapaxes(-1, -2)

    @property
    def at(self) -> _At:
        """`z.at[index].set(u)` and `.add(u)` give a changed copy."""
        return _At(self)

    def __pos__(self) -> Complex:
        return self

    def __add__(self, other: ComplexLike) -> Complex:
        real, imag = parts_of(other)
        return Complex(self.real + real, self.imag if imag is None else self.imag + imag)

    def __sub__(self, other: ComplexLike) -> Complex:
        real, imag = parts_of(other)
        return Complex(self.real - real, self.imag if imag is None else self.imag - imag)

    def __rsub__(self, other: ComplexLike) -> Complex:
        return -self + other

    def __mul__(self, other: ComplexLike) -> Complex:
        return _bilinear(operator.mul, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __matmul__(self, other: ComplexLike) -> Complex:
        return _bilinear(self.graph.matmul, self, other)

    def __rmatmul__(self, other: ComplexLike) -> Complex:
        return _bilinear(self.graph.matmul, other, self)

    def _alike(self, other: ComplexLike) -> Complex:
        """`other`, in the dtype that it takes beside this array."""
        real, imag = parts_of(other)
        return Complex(*operands.unify(self.graph, [self.real, real, 0 if imag is None else imag])[1:])

    def __truediv__(self, other: ComplexLike) -> Complex:
        if not is_complex(other):
            return self.map(lambda part: part / other)
        sd, divisor = self.graph, self._alike(other)
        # Any constant would cancel, and this one keeps the squares from overflowing or underflowing.
        scale = sd.stop_gradient(sd.math.maximum(sd.math.abs(divisor.real), sd.math.abs(divisor.imag)))
        unit = divisor / scale
        return self * (unit.conj() / (unit.real * unit.real + unit.imag * unit.imag)) / scale

    def __rtruediv__(self, other: ComplexLike) -> Complex:
        return self._alike(other) / self

    def __pow__(self, power: ComplexLike) -> Complex:
        sd = self.graph
        if isinstance(power, float) and power.is_integer():
            power = int(power)
        if isinstance(power, Integral):  # by products, which are smooth at 0
            return 1 / self._to_the(-int(power)) if power < 0 else self._to_the(int(power))
        if not is_complex(power):
            turn = self.angle() * power
            return Complex(sd.math.cos(turn), sd.math.sin(turn)) * self.abs() ** power
        exponent = self._alike(power)
        is_zero, general = self == 0, (self.log() * exponent).exp()
        vanishes, is_one = is_zero & (exponent.real > 0), is_zero & (exponent == 0)
        return general.map(lambda part: sd.where(vanishes | is_one, 0, part)) + is_one

    def _to_the(self, count: int) -> Complex:
        if count < 2:
            return self if count else Complex(self.graph.ones_like(self.real))
        half = self._to_the(count // 2)
        return half * half * self if count % 2 else half * half

    def __rpow__(self, base: ComplexLike) -> Complex:
        return self._alike(base) ** self

    def __eq__(self, other: Any) -> Variable:  # type: ignore[override]
        if other is None or isinstance(other, str):
            return NotImplemented
        real, imag = parts_of(other)
        return (self.real == real) & (self.imag == (0 if imag is None else imag))  # type: ignore[no-any-return]

    def __ne__(self, other: Any) -> Variable:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else ~(self == other)

    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        self.real.__bool__()

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DTypeError("a real array is needed, but this is an ad.Complex; take .real, .imag or abs, or use .map")

    def __len__(self) -> int:
        return len(self.real)

    def __iter__(self) -> Iterator[Complex]:
        return map(Complex, self.real, self.imag)

    def __repr__(self) -> str:
        return f'<complex "{self.real.name}", "{self.imag.name}" {self.real._type}>'


class _At:
    def __init__(self, array: Complex, index: Any = None) -> None:
        self._array, self._index = array, index

    def __getitem__(self, index: Any) -> _At:
        return _At(self._array, index)

    def _update(self, updates: ComplexLike, mode: str) -> Complex:
        (real, imag), array = parts_of(updates), self._array
        pairs = (array.real, real), (array.imag, 0 if imag is None else imag)
        return Complex(*(getattr(part.at[self._index], mode)(new) for part, new in pairs))

    def set(self, updates: ComplexLike) -> Complex:
        """Where an index repeats, the last update wins."""
        return self._update(updates, "set")

    def add(self, updates: ComplexLike) -> Complex:
        """Where an index repeats, every update counts."""
        return self._update(updates, "add")


def with_real(name: str, variable: Variable, other: Any, *, reflected: bool = False) -> Any:
    """The operator `name` of a variable and something complex."""
    if name in ("mul", "matmul"):
        product = variable.graph.matmul if name == "matmul" else operator.mul
        return _bilinear(product, *((other, variable) if reflected else (variable, other)))
    pair = Complex(variable), other
    return getattr(pair[0], f"__{'r' * reflected}{name}__")(pair[1])


def einsum(sd: Builder, subscripts: str, factors: Sequence[ComplexLike]) -> Complex:
    """One real sum, in which each complex factor has an axis for its parts, so that the cheapest order is found."""
    pairs = list(map(parts_of, factors))
    with sd._core.unlisted():
        sd.einsum(subscripts, *(real for real, _ in pairs))  # so that an error speaks of what the user wrote
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    spare = [letter for letter in string.ascii_letters if letter not in given]
    if len(spare) < 2 * sum(imag is not None for _, imag in pairs) - 1:
        raise ArgumentError("subscripts must leave two letters unused for each complex operand")
    flat = iter(operands.unify(sd, [0.0, *(part for pair in pairs for part in pair if part is not None)])[1:])
    terms, arrays, labels = given.split(","), list[Any](), []
    for place, (_, imag) in enumerate(pairs):
        arrays.append(next(flat) if imag is None else sd.stack([next(flat), next(flat)]))
        if imag is not None:
            labels.append(spare.pop())
            terms[place] = labels[-1] + terms[place]

    def multiplied(a: str, b: str) -> str:
        terms.append(a + b + spare.pop())
        arrays.append(_MULTIPLICATION)
        return terms[-1][-1]

    last = functools.reduce(multiplied, labels)
    return Complex(*sd.einsum(f"{','.join(terms)}->{last}{result}", *arrays))
