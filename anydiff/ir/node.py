"""Nodes, the functions that they form, and walks over them."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from anydiff.ir.dims import Sizes, Symbol, Symbolic
from anydiff.ir.variable import Variable, serials
from anydiff.support.errors import Error, located
from anydiff.support.forking import cached_property
from anydiff.support.source import Source

if TYPE_CHECKING:
    from anydiff.ir.record import Op, Spec

# What each port of an op holds: a value, None if it is absent, or a tuple if the port is a list.
Slots: TypeAlias = dict[str, Any]
Position: TypeAlias = tuple[str, int]


def positions(slots: Slots) -> Iterator[tuple[Position, Any]]:
    """Each value that is present, with its port and its place in the port's list."""
    for port, slot in slots.items():
        for place, value in enumerate(slot if type(slot) is tuple else (slot,)):
            if value is not None:
                yield (port, place), value


def present(slots: Slots) -> tuple[Any, ...]:
    return tuple(value for _, value in positions(slots))


def map_slots(slots: Slots, function: Callable[[Position, Any], Any]) -> Slots:
    """The same ports, with `function` applied to each value that is present."""

    def mapped(port: str, place: int, value: Any) -> Any:
        return None if value is None else function((port, place), value)

    return {
        port: tuple(mapped(port, *item) for item in enumerate(slot)) if type(slot) is tuple else mapped(port, 0, slot)
        for port, slot in slots.items()
    }


def refill(slots: Slots, values: Iterable[Any]) -> Slots:
    """The same ports, holding `values` in order."""
    remaining = iter(values)
    return map_slots(slots, lambda *_: next(remaining))


class Request(NamedTuple):
    """What the gradient driver asks of a `_bp` node."""

    wanted: frozenset[Position]  # among the forward op's inputs
    elementwise: bool
    of_forward: Request | None  # what was asked of the forward node, if that is a `_bp` node too


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One use of an op."""

    op: Op
    attributes: dict[str, Any]
    inputs: tuple[Variable, ...]  # the arguments that are present, then the random key if there is one
    arguments: Slots
    key: Variable | None
    request: Request | None
    source: Source | None
    body: Function | None = None
    elementwise: bool = False
    results: Slots = field(default_factory=dict)
    outputs: tuple[Variable, ...] = ()
    new_symbols: tuple[Symbol, ...] = ()  # sizes that this node finds in its data
    sized_by: tuple[Variable, ...] = ()  # outputs of the nodes that find the sizes in the attributes
    serves: Node | Variable | None = None  # the node that it differentiates, or the weight that it updates
    serial: int = field(default_factory=serials.__next__)

    @property
    def name(self) -> str:
        return self.outputs[0].name if self.outputs else self.op.name

    @property
    def spec(self) -> Spec:
        return self.op._spec

    @property
    def is_named(self) -> bool:
        return any(output.graph._core.names.holds(output) for output in self.outputs[:1])

    @property
    def label(self) -> str:
        """Its name or, if it has none that the user could know, what it is for."""
        node: Node | Variable = self
        primes = 0
        while isinstance(node, Node) and node.serves is not None and not node.is_named:
            node, primes = node.serves, primes + 1
        if isinstance(node, Variable):
            return f"update of {node.name}"
        return "gradient of " * primes + node.name

    @property
    def regions(self) -> list[Function]:
        return [value for value in self.attributes.values() if isinstance(value, Function)]

    @property
    def prints(self) -> bool:
        return self.spec.traits.prints or any(body.prints for body in (self.body, *self.regions) if body)

    def blame(self, error: Error, sizes: Sizes | None = None) -> Error:
        return located(error, f'{self.op.name} "{self.label}"', describe_slots(self.arguments, sizes), self.source)

    def __repr__(self) -> str:
        return f'<{self.op.name} "{self.name}">'


@dataclass(eq=False, repr=False)
class Function:
    """A composite's body, or a loop's or branch's. It reads only its parameters and literals."""

    parameters: tuple[Variable, ...]
    nodes: tuple[Node, ...]
    results: tuple[Variable, ...]

    @cached_property
    def new_symbols(self) -> tuple[Symbol, ...]:
        return tuple(symbol for node in self.nodes for symbol in node.new_symbols)

    @cached_property
    def prints(self) -> bool:
        return any(node.prints for node in self.nodes)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The sizes that it takes from outside."""
        used = [parameter._type.symbols for parameter in self.parameters]
        used += [symbols_in(tuple(node.attributes.values())) for node in self.nodes]
        return frozenset().union(*used).difference(self.new_symbols)

    def __repr__(self) -> str:
        return f"<{len(self.nodes)} ops>"


def symbols_in(attribute: object) -> frozenset[Symbol]:
    if isinstance(attribute, Symbolic | Function):
        return attribute.symbols
    return frozenset().union(*map(symbols_in, attribute)) if isinstance(attribute, tuple) else frozenset()


def upstream(
    variables: Iterable[Variable],
    *,
    stop_at: Container[Variable] = (),
    within: Callable[[Node], bool] | None = None,
) -> list[Node]:
    """The nodes that `variables` are computed by, in topological order."""
    found: dict[Node, None] = {}
    pending = list(variables)
    while pending:
        variable = pending.pop()
        node = variable._node
        if node is None or node in found or variable in stop_at or (within and not within(node)):
            continue
        found[node] = None
        pending += node.inputs
        pending += node.sized_by
    return sorted(found, key=lambda node: node.serial)


def free_variables(results: Iterable[Variable], nodes: Iterable[Node]) -> list[Variable]:
    """What `nodes` and `results` read but do not make, in order of creation."""
    used, made = set(results), set[Variable]()
    for node in nodes:
        used.update(node.inputs, node.sized_by)
        made.update(node.outputs)
    return sorted(used - made, key=lambda variable: variable._serial)


def describe_slots(slots: Mapping[str, Any], sizes: Sizes | None = None) -> list[str]:
    """One line for each variable among an op's arguments, as errors show them."""
    lines = []
    for port, slot in slots.items():
        many = isinstance(slot, tuple | list)
        for place, value in enumerate(slot if many else (slot,)):
            if isinstance(value, Variable):
                lines.append(f"{port}{f'[{place}]' if many else ''}: {value._describe(sizes)}")
    return lines


@dataclass(frozen=True, repr=False)
class OpUse:
    """A node, as `sd.ops()` shows it."""

    _node: Node

    @property
    def op(self) -> Op:
        return self._node.op

    @property
    def name(self) -> str:
        return self._node.name

    @property
    def inputs(self) -> tuple[Variable, ...]:
        return self._node.inputs

    @property
    def outputs(self) -> tuple[Variable, ...]:
        return self._node.outputs

    @property
    def attributes(self) -> dict[str, Any]:
        return self._node.attributes

    def __repr__(self) -> str:
        return repr(self._node)
