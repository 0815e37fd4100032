"""A loss as sums and means over examples, so that its value for a batch follows from its values for the parts.

A mean is a sum over a divisor, such as the number of targets that are not ignored. A value that goes from the batch
back to each example, as batch norm's statistics do, belongs to the part that it was computed for.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, NamedTuple

from anydiff.ir import Builder, Dim, Variable, core, dtypes, forms
from anydiff.ir.attributes import key_of
from anydiff.ir.cloning import expand
from anydiff.ir.dims import terms_of
from anydiff.ir.node import Node, free_variables, refill, upstream
from anydiff.ir.record import spec
from anydiff.ir.variable import frame_of, is_zero_literal, producer, serial_of
from anydiff.training.batch_dims import BatchDims


class Kind(NamedTuple):
    """How a term follows from the examples, before it is divided by `divisor`.

    It is "fixed" if it does not, a "sum" if it adds up over the parts, and otherwise a "function" of such sums.
    """

    base: Literal["fixed", "sum", "function"]
    divisor: int | None = None  # its number, since variables do not compare


FIXED, SUM, FUNCTION = Kind("fixed"), Kind("sum"), Kind("function")
Addends = dict[Kind, Variable]


class Mean(NamedTuple):
    term: Variable
    divisor: Variable
    counts: list[Variable]  # the sums that the divisor is made from, if they depend on more than sizes


@dataclasses.dataclass
class Terms:
    """The scalars that a loss is the sum of. Divisors and `function` depend on examples only through `sums`.

    `mixing` is the op, if any, that keeps the loss from being put together from parts. Then all of it is `fixed`.
    """

    means: list[Mean]
    summed: Variable | None
    function: Variable | None
    fixed: Variable | None
    sums: list[Variable]
    mixing: Node | None


def added(values: Iterable[Variable | None]) -> Variable | None:
    present = [value for value in values if value is not None]
    return functools.reduce(operator.add, present) if present else None


def is_empty(mean: Mean) -> Variable:
    """Whether it is a mean of nothing."""
    return functools.reduce(operator.and_, (count == 0 for count in mean.counts), ~(abs(mean.term) > 0))


class Analysis:
    """Adds unlisted nodes. `weights` are what derivatives will be taken by, which no divisor may depend on."""

    def __init__(self, sd: Builder, losses: Sequence[Variable], weights: Iterable[Variable]) -> None:
        nodes = upstream(losses)
        fed = [leaf for leaf in free_variables(losses, nodes) if leaf.kind == "placeholder" and frame_of(leaf)]
        self._sd, self._batch = sd, BatchDims.of(fed)
        self._is_static = not self._batch.symbols  # then any array that comes from a feed is per example
        self._addends: dict[Variable, Addends | Node] = {leaf: {SUM: leaf} for leaf in fed if self._is_rows(leaf)}
        self.trained = set(weights)
        self._numbers: dict[Hashable, int] = {}  # equal for values that are computed alike
        self._sums: dict[int, Variable] = {}
        self._divisors: dict[int, Variable] = {}
        self._sizes: dict[Dim, Variable] = {}
        self._visit(nodes)

    def terms(self, losses: Sequence[Variable]) -> Terms:
        every = [self._of(loss) for loss in losses]
        mixing = next((found for found in every if isinstance(found, Node)), None)
        by_kind: Addends = {}
        for loss, addends in zip(losses, every, strict=True):
            for kind, term in ({FIXED: loss} if isinstance(addends, Node) else addends).items():
                # No larger batch fits a fixed size, and `mean` looks like a sum there. So calls are averaged.
                is_averaged = mixing is not None or (self._is_static and kind in (SUM, FUNCTION))
                kind = FIXED if is_averaged else FUNCTION if kind.base == "fixed" and kind.divisor else kind
                term = self._sd.as_variable(term, dtypes.widened(term.dtype))
                term = term.sum() if term.shape else term
                by_kind[kind] = by_kind[kind] + term if kind in by_kind else term
        means = [self._mean(term, self._divisors[kind.divisor]) for kind, term in by_kind.items() if kind.divisor]
        function = by_kind.get(FUNCTION)
        sums = self._sums_in([mean.divisor for mean in means] + ([] if function is None else [function]))
        return Terms(means, by_kind.get(SUM), function, by_kind.get(FIXED), sums, None if self._is_static else mixing)

    def _sums_in(self, values: Sequence[Variable]) -> list[Variable]:
        known = set(self._sums.values())
        return [leaf for leaf in free_variables(values, upstream(values, stop_at=known)) if leaf in known]

    def _mean(self, term: Variable, divisor: Variable) -> Mean:
        sums = self._sums_in([divisor])
        declared = {count for size, count in self._sizes.items() if not any(s.from_data for s in size.symbols)}
        return Mean(term, divisor, [] if declared.issuperset(sums) else sums)

    def _is_rows(self, value: Variable) -> bool:
        return value.size != 1 if self._is_static else self._batch.are_in(value.shape)

    def _of(self, value: Variable) -> Addends | Node:
        return self._addends.get(value, {FIXED: value})

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers) + 1)

    def _visit(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._note(node)
            given = [self._of(value) for value in node.inputs]
            is_touched = any(value in self._addends for value in node.inputs)
            if is_touched:
                self._batch.symbols.update(node.new_symbols)
            elif not self._batch.are_in(tuple(node.attributes.values())):
                continue
            is_divided = any(kind.divisor for found in given if isinstance(found, dict) for kind in found)
            if all(map(self._is_rows, node.outputs)) and not is_divided and node.op.name != "divide":
                results: Sequence[Addends | Node | None] = [None] * len(node.outputs)
            elif node.body is not None:
                results = self._composite(node)
            elif isinstance(node.spec.traits.form, forms.Control):
                results = self._control(node)
            else:
                results = [self._primitive(node, given)] * len(node.outputs)
            for output, found in zip(node.outputs, results, strict=True):
                self._record(output, node if found is None else found)

    def _record(self, output: Variable, found: Addends | Node) -> None:
        if self._is_rows(output):
            is_linear = isinstance(found, dict) and all(kind == SUM or kind.divisor for kind in found)
            found = {Kind("sum", kind.divisor): term for kind, term in found.items()} if is_linear else {SUM: output}  # type: ignore[union-attr]
        if isinstance(found, dict) and len(found) == 1 and (kind := next(iter(found))).base == "sum":
            found = {kind: output}  # as the user built it, with its own derivative
        if isinstance(found, Node) or list(found) != [FIXED]:
            self._addends[output] = found

    def _note(self, node: Node) -> None:
        form = node.spec.traits.form
        blocks = isinstance(form, forms.Reshape) and form.blocks_gradient
        if not blocks and not self.trained.isdisjoint(node.inputs):
            self.trained.update(output for output in node.outputs if dtypes.is_float(output.dtype))
        key = node.op, key_of(tuple(node.attributes.values())), *map(self._number_of, node.inputs)
        for place, output in enumerate(node.outputs):
            self._numbers[serial_of(output)] = self._number((key, place))

    def _number_of(self, value: Variable) -> int:
        return self._number(serial_of(value))

    def _again(self, node: Node, inputs: Sequence[Variable]) -> Variable:
        new = core(self._sd).add_node(node.op, refill(node.arguments, inputs), node.attributes, like=node)
        self._note(new)
        return new.outputs[0]

    def _composite(self, node: Node) -> list[Addends | Node]:
        assert node.body is not None
        copies, results = expand(self._sd, node.body, node.inputs)
        self._visit(copies)
        rule = core(self._sd).derivative_of(node.op)
        is_replaced = rule is not None and not spec(rule).builtin and not spec(rule).derived

        def outside(found: Addends | Node) -> Addends | Node:
            is_taken_apart = isinstance(found, dict) and (len(found) > 1 or FUNCTION in found)
            return node if isinstance(found, Node) or (is_taken_apart and is_replaced) else found

        return [outside(self._of(result)) for result in results]

    def _control(self, node: Node) -> list[Addends | Node | None]:
        """A result of a scan or a branch keeps its kind if that is a sum, or a mean over sizes, on every path."""
        sd, slots, unknown = self._sd, node.arguments, [None] * len(node.outputs)
        if node.op.name == "if_cond" and slots["pred"] not in self._addends:
            paths = [self._kinds_of(body, slots["operands"]) for body in node.regions]
        elif node.op.name == "scan" and not self._batch.are_in(node.attributes["length"]):
            items = [self._stand_in(sd.zeros(x.shape[1:], x.dtype), self._kinds(x)) for x in slots["sequences"]]
            first = self._kinds_of(node.regions[0], [*slots["constants"], *slots["init"], *items])
            kept = (kinds - {FIXED} or kinds for kinds in first)
            carries = [self._stand_in(sd.identity(x), kinds) for x, kinds in zip(slots["init"], kept, strict=False)]
            later = self._kinds_of(node.regions[0], [*slots["constants"], *carries, *items])
            starts = [set() if is_zero_literal(x) else self._kinds(x) for x in slots["init"]]
            paths = [later + first[: len(starts)], starts + [set[Kind]()] * len(later)]
        else:
            return unknown  # type: ignore[return-value]
        allowed = {SUM, *(Kind("sum", self._number_of(count)) for count in self._sizes.values())}

        def result(output: Variable, *on_paths: set[Kind]) -> Addends | None:
            kinds = set[Kind]().union(*on_paths)
            kinds -= {FIXED} if any(kind.divisor for kind in kinds) else set()  # the mean of a constant is that
            return {next(iter(kinds)): output} if len(kinds) == 1 and kinds <= allowed | {FIXED} else None

        return list(map(result, node.outputs, *paths))

    def _kinds(self, value: Variable) -> set[Kind]:
        found = self._of(value)
        return {FUNCTION} if isinstance(found, Node) else set(found)

    def _kinds_of(self, body: object, inputs: Sequence[Variable]) -> list[set[Kind]]:
        copies, results = expand(self._sd, body, inputs)  # type: ignore[arg-type]
        self._visit(copies)
        return list(map(self._kinds, results))

    def _stand_in(self, value: Variable, kinds: set[Kind]) -> Variable:
        if kinds != {FIXED}:
            self._addends[value] = dict.fromkeys(kinds, value)
        return value

    def _primitive(self, node: Node, given: Sequence[Addends | Node]) -> Addends | Node | None:
        form, name, output = node.spec.traits.form, node.op.name, node.outputs[0]
        if isinstance(form, forms.Fill):
            return self._size(node)
        operands = [found for found in given if isinstance(found, dict)]
        if len(operands) < len(given):
            return next(found for found in given if isinstance(found, Node))
        if node.spec.builtin and self._is_linear(node):
            return {kind: self._again(node, [term]) for kind, term in operands[0].items()}
        if node.spec.builtin and (name in ("add", "subtract") or isinstance(form, forms.Place)):
            return self._linear(node, operands, range(len(operands)))
        if node.spec.builtin and name == "where" and list(operands[0]) in ([FIXED], [SUM] * self._is_rows(output)):
            return self._linear(node, operands, (1, 2))
        is_product = name in ("multiply", "divide") or isinstance(form, forms.MatMul | forms.Convolution)
        return (self._product(node, *operands) if node.spec.builtin and is_product else None) or self._function(node)

    def _is_linear(self, node: Node) -> bool:
        """In its one operand."""
        form, output = node.spec.traits.form, node.outputs[0]
        if isinstance(form, forms.Convert):
            return dtypes.is_float(output.dtype) or (
                output.dtype == dtypes.int64 and not dtypes.is_float(node.inputs[0].dtype)
            )
        if isinstance(form, forms.Reshape | forms.View):
            is_reciprocal = all(kind.base == "fixed" for kind in self._kinds(node.inputs[0]))
            return is_reciprocal or self._is_rows(node.inputs[0]) == self._is_rows(output)
        return form.combiner == "add" if isinstance(form, forms.Reduce) else node.op.name == "negative"

    def _linear(self, node: Node, operands: Sequence[Addends], places: Sequence[int]) -> Addends:
        def term(kind: Kind) -> Variable:
            inputs = list(node.inputs)
            for place in places:
                inputs[place] = operands[place].get(kind, self._sd.zeros(inputs[place].shape, inputs[place].dtype))
            return self._again(node, inputs)

        kinds = dict.fromkeys(
            k for place in places for k, value in operands[place].items() if not is_zero_literal(value)
        )
        if self._is_rows(node.outputs[0]) and any(
            kind.base == "fixed" or not self._is_rows(node.inputs[place])
            for place in places
            for kind, value in operands[place].items()
            if not is_zero_literal(value)
        ):
            return {SUM: node.outputs[0]}
        return {kind: term(kind) for kind in kinds or [FIXED]}

    def _product(self, node: Node, left: Addends, right: Addends) -> Addends | None:
        a, b = node.inputs
        if node.op.name == "divide" and b in self._addends and not self._is_rows(b):
            whole = None if b in self.trained or b.size != 1 else self._whole(b)
            if whole is None or any(kind.divisor or kind == FUNCTION for kind in left):
                return None
            # A constant factor cancels, and without it means over (batch,) and (batch, 10) are of one kind.
            count = self._plain_count(b)
            number = self._number_of(b if count is None else count)
            self._divisors.setdefault(number, whole.reshape(()) if count is None else count)
            return {kind._replace(divisor=number): self._again(node, [term, whole]) for kind, term in left.items()}
        result: Addends = {}
        for first, x in left.items():
            for second, y in right.items():
                bases, divisors = {first.base, second.base}, [k.divisor for k in (first, second) if k.divisor]
                are_rows = all(self._is_rows(v) for k, v in [(first, a), (second, b)] if k.base == "sum")
                is_inverted = node.op.name == "divide" and (second.divisor or len(right) > 1)
                kind = Kind("sum" if "sum" in bases else "fixed", *divisors[:1])
                is_square = first.base == second.base == "sum" and not are_rows
                if "function" in bases or len(divisors) > 1 or is_square or is_inverted or kind in result:
                    return None
                result[kind] = self._again(node, [x, y])
        return result

    def _plain_count(self, value: Variable) -> Variable | None:
        node = producer(value)
        while node is not None and isinstance(node.spec.traits.form, forms.Convert):
            node = producer(node.inputs[0])
        size = node.attributes["size"] if node is not None and isinstance(node.spec.traits.form, forms.Fill) else None
        return (
            self._count(size // math.gcd(*terms_of(size).values()))
            if isinstance(size, Dim) and self._batch.adds_up(size)
            else None
        )

    def _count(self, size: Dim) -> Variable:
        if size not in self._sizes:
            count = self._sizes[size] = self._sd.as_variable(size, dtypes.float64)
            self._sums[self._number_of(count)], self._addends[count] = count, {SUM: count}
        return self._sizes[size]

    def _size(self, node: Node) -> Addends | Node | None:
        size, output = node.attributes["size"], node.outputs[0]
        if isinstance(size, Dim) and self._batch.adds_up(size):
            return {SUM: output}
        value = self._batch.as_ops(self._sd, size, lambda part: self._sd.as_variable(part, dtypes.float64))
        if value is None:
            return None
        value = self._sd.as_variable(value, output.dtype)
        self._visit(upstream([value]))
        return self._of(value)

    def _function(self, node: Node) -> Addends | None:
        inputs = [self._whole(value) for value in node.inputs]
        if len(node.outputs) > 1 or node.new_symbols or any(value is None for value in inputs):
            return None
        return {FUNCTION: self._again(node, inputs)}  # type: ignore[arg-type]

    def _whole(self, value: Variable) -> Variable | None:
        """The value again, computed from scalar sums that stand for themselves, so that totals can replace them."""
        addends, sd, terms = self._of(value), self._sd, []
        if isinstance(addends, Node) or (value.size != 1 and any(kind.base == "sum" for kind in addends)):
            return None
        for kind, term in addends.items():
            if kind.base == "sum":
                divisor = self._divisors[kind.divisor] if kind.divisor else None
                total = self._sum(term, divisor)
                term = sd.as_variable(total if divisor is None else total / divisor, term.dtype).reshape(term.shape)
            terms.append(term)
        whole = added(terms)
        assert whole is not None
        self.trained.update([whole] if value in self.trained else [])
        return whole

    def _sum(self, term: Variable, divisor: Variable | None) -> Variable:
        number = self._number_of(term)
        if number not in self._sums:
            total = self._sd.as_variable(term, dtypes.float64).reshape(())
            self._sums[number] = total if divisor is None else self._sd.where(divisor == 0, 0, total * divisor)
            self.trained.update([self._sums[number]] if term in self.trained else [])
        return self._sums[number]
