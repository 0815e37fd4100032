"""The table of values: attributes, sizes and updaters."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from anydiff import schedules
from anydiff.executors.interpreter import NDArray
from anydiff.ir import ALL_DTYPES, Dim, dims, dtypes
from anydiff.ir.attributes import key_of
from anydiff.ir.dims import Formula, Symbol, Symbolic, terms_of
from anydiff.serialization.saving.records import as_record, from_record
from anydiff.serialization.saving.schema import decoded, encoded
from anydiff.support.errors import FormatError, UnsupportedOpError
from anydiff.training.updater import Updater

_SIZE_FUNCTIONS: dict[str, Any] = {
    function.__name__: function
    for function in (dims.floordiv, dims.scaled, dims.maximum, dims.minimum, dims.broadcast, dims.slice_length)
}
_FORMULAS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow")}

# A value may use an earlier one many times, so a small table could stand for an enormous value.
_MAX_DEPTH = 100
_MAX_ITEMS = 2**22


class Opaque:
    """Stands for an attribute that was some other Python object."""

    def __init__(self, shown: str) -> None:
        self._shown = shown

    def __repr__(self) -> str:
        return self._shown


class ValueWriter:
    def __init__(self, graph: Any, add_tensor: Callable[[NDArray], int]) -> None:
        self._graph, self._add_tensor = graph, add_tensor
        self._places: dict[Hashable, int] = {}
        self._symbols: dict[Symbol, int] = {}

    def symbol(self, symbol: Symbol) -> int:
        if symbol not in self._symbols:
            self._symbols[symbol] = len(self._graph.symbols)
            self._graph.symbols.add(name=symbol.name and encoded(symbol.name), from_data=symbol.from_data)
        return self._symbols[symbol]

    def finish(self) -> None:
        for order, symbol in enumerate(sorted(self._symbols, key=lambda symbol: symbol.key)):
            self._graph.symbols[self._symbols[symbol]].order = order

    def add(self, value: Any) -> int:
        key: Any = (type(value), value.key) if isinstance(value, dims.Keyed) else key_of(value)
        if key not in self._places:
            fields = self._fields(value)
            self._places[key] = len(self._graph.values)
            self._graph.values.add(**fields)
        return self._places[key]

    def _all(self, values: Any) -> list[int]:
        return list(map(self.add, values))

    def _fields(self, value: Any) -> dict[str, Any]:
        if value is None:
            return {}
        if type(value) is int:
            return {"integer": value} if -(2**63) <= value < 2**63 else {"long_integer": hex(value)}
        if type(value) in (bool, float, bytes):
            return {{bool: "flag", float: "real", bytes: "raw"}[type(value)]: value}
        if type(value) is str:
            return {"text": encoded(value)}
        if isinstance(value, np.dtype) and value in ALL_DTYPES:
            return {"dtype": value.name}
        if isinstance(value, np.ndarray) and value.dtype in ALL_DTYPES:
            return {"tensor": self._add_tensor(value)}
        if isinstance(value, tuple):
            return {"tuple": {"items": self._all(value)}}
        if isinstance(value, dict):
            return {"mapping": {"items": self._all(part for item in value.items() for part in item)}}
        if isinstance(value, Symbol):
            return {"symbol": self.symbol(value)}
        if isinstance(value, Dim):
            terms = [{"coefficient": self.add(c), "factors": self._all(fs)} for fs, c in terms_of(value).items()]
            return {"dim": {"terms": terms}}
        if isinstance(value, dims.SizeCall | Formula):
            plain = [
                part if part is None or isinstance(part, Symbolic) else np.asarray(part).item()
                for part in value.arguments
            ]
            call = {"function": value.function.__name__, "arguments": self._all(plain)}
            return {"formula" if isinstance(value, Formula) else "size_function": call}
        if isinstance(value, Updater | schedules.Schedule):
            return {"record": self._record(value)}
        return {"opaque": encoded(f"{value!r:.200}")}

    def _record(self, value: Any) -> dict[str, Any]:
        name, settings = as_record(value)
        for key, setting in settings.items():
            if not is_plain(setting, schedules.Schedule):
                reason = "cannot be saved; use numbers, text, schedules and tuples"
                raise UnsupportedOpError(f"the {key} of {type(value).__name__}, {setting!r:.60}, {reason}")
        return {"type": name, "fields": [{"name": encoded(n), "value": self.add(v)} for n, v in settings.items()]}


def is_plain(value: Any, *records: type) -> bool:
    """Whether the table gives the value back as it was."""
    if isinstance(value, tuple | dict):
        return all(is_plain(item, *records) for item in (value.items() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray | np.dtype):
        return getattr(value, "dtype", value) in ALL_DTYPES
    return value is None or type(value) in (bool, int, float, str, bytes) or isinstance(value, (Symbolic, *records))


def read_symbols(messages: Sequence[Any]) -> list[Symbol]:
    made = {
        place: Symbol(decoded(message.name) if message.HasField("name") else None, from_data=message.from_data)
        for place, message in sorted(enumerate(messages), key=lambda item: item[1].order)
    }
    return [made[place] for place in range(len(made))]


def read_values(messages: Sequence[Any], symbols: Sequence[Symbol], tensors: Sequence[NDArray]) -> list[Any]:
    values: list[Any] = []
    extents: list[tuple[int, int]] = []  # each one's depth, and its size when written out
    for message in messages:
        kind = message.WhichOneof("kind")
        body: Any = None if kind is None else getattr(message, kind)
        parts = [extents[place] for place in _parts(kind, body)]
        own = len(symbols[body].key) if kind == "symbol" else len(body) if kind == "long_integer" else 1
        extents.append((1 + max((depth for depth, _ in parts), default=0), own + sum(size for _, size in parts)))
        if extents[-1][0] > _MAX_DEPTH or extents[-1][1] > _MAX_ITEMS:
            raise FormatError("an attribute or a size is nested too deeply, or is too large")
        values.append(_value(kind, body, values, symbols, tensors))
    return values


def _parts(kind: str | None, body: Any) -> Sequence[int]:
    if kind == "dim":
        return [place for term in body.terms for place in (term.coefficient, *term.factors)]
    if kind == "record":
        return [field.value for field in body.fields]
    return (
        body.items if kind in ("tuple", "mapping") else body.arguments if kind in ("size_function", "formula") else ()
    )


def _typed(values: Sequence[Any], places: Sequence[int], kinds: Any) -> tuple[Any, ...]:
    found = tuple(values[place] for place in places)
    if not all(isinstance(value, kinds) for value in found):
        raise FormatError("it is corrupt: a size is made of what is not a size")
    return found


def _value(kind: str | None, body: Any, values: list[Any], symbols: Sequence[Symbol], tensors: Any) -> Any:
    match kind:
        case "long_integer":
            return int(body, 16)
        case "text":
            return decoded(body)
        case "opaque":
            return Opaque(decoded(body))
        case "dtype":
            return dtypes.as_dtype(body)
        case "tensor":
            array = tensors[body].copy()
            array.flags.writeable = False
            return array
        case "tuple":
            return tuple(values[place] for place in body.items)
        case "mapping":
            items = [values[place] for place in body.items]
            return dict(zip(items[::2], items[1::2], strict=True))
        case "symbol":
            return symbols[body]
        case "size_function":
            arguments = _typed(values, body.arguments, int | Dim | None)
            return dims.SizeCall(_SIZE_FUNCTIONS[body.function], *arguments)
        case "formula":
            left, right = _typed(values, body.arguments, int | float | Symbolic)
            return Formula(_FORMULAS[body.function], left, right)
        case "dim":
            factors = (_typed(values, term.factors, Symbol | dims.SizeCall) for term in body.terms)
            coefficients = _typed(values, [term.coefficient for term in body.terms], int)
            return dims.polynomial(dict(zip(factors, coefficients, strict=True)))
        case "record":
            return from_record(body.type, {decoded(field.name): values[field.value] for field in body.fields})
    return body
