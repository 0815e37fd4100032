"""Which elements of a variable the differentiated function reads, for a rule that takes `used_<output>`.

A gradient that is 0 does not show that: it may be 0 at this point alone, and then its ratio to a gap of 0
is any number. So usage follows from the ops that read the variable. One that is not understood reads it all.
Unlike a guard, it is worked out only when a rule asks, and so costs other graphs nothing.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TypeAlias

from anydiff.ir import Builder, Op, Shape, Variable, core, dtypes, forms
from anydiff.ir.cloning import expand
from anydiff.ir.node import Node, Position, positions
from anydiff.ir.record import spec, with_lists
from anydiff.ir.variable import holds_state
from anydiff.transforms.rules import apply_rule

# An input of a node, a variable that stands for the same value, or None for a seed.
Reader: TypeAlias = "tuple[Node, Position] | Variable | None"
# Booleans that broadcast to the variable's shape, or one bool if that is known as the graph is built.
_Mask: TypeAlias = "Variable | bool"
# It yields the variables whose masks it needs. Recursion would overflow the stack on a long chain of ops.
_Search: TypeAlias = "Generator[Variable, None, _Mask]"


class Usage:
    def __init__(self, sd: Builder) -> None:
        self._sd = sd
        self._readers: dict[Variable, list[Reader]] = {}
        self._masks: dict[Variable, _Mask] = {}
        self._opened: set[Node] = set()

    def add(self, x: Variable, reader: Reader) -> None:
        self._readers.setdefault(x, []).append(reader)

    def of(self, x: Variable) -> Variable | None:
        """Where `x` is used, or None for everywhere. All its readers must have been added."""
        searches = [(x, self._search(x))]
        while x not in self._masks:
            try:
                needed = next(searches[-1][1])
            except StopIteration as end:
                self._masks[searches.pop()[0]] = end.value
            else:
                if needed not in self._masks:
                    searches.append((needed, self._search(needed)))
        mask = self._masks[x]
        return None if isinstance(mask, bool) else self._sd.broadcast_to(mask, x.shape)

    def _search(self, x: Variable) -> _Search:
        total: _Mask = False
        for reader in self._readers.get(x, ()):  # opening a node makes the list longer
            if reader is None:
                return True
            if isinstance(reader, Variable):
                yield reader
                total = _union(total, self._masks[reader])
            else:
                total = _union(total, (yield from self._read_by(x, *reader)))
            if total is True:
                break
        return total

    def _read_by(self, x: Variable, node: Node, at: Position) -> _Search:
        sd, guard, form = self._sd, node.spec.traits.guard, node.spec.traits.form
        rule = core(sd).derivative_of(node.op)
        if rule is None or not (spec(rule).derived or (spec(rule).builtin and rule is node.spec.default_derivative)):
            return True
        if guard is None and _can_open(node, rule):
            self._open(node)
            return False
        if guard is None and not node.elementwise and not _only_moves(node):
            return True
        after: _Mask = False
        for y in node.outputs:
            yield y
            after = _union(after, self._masks[y])
        if after is False:
            return False
        live = None if after is True else after
        if guard is not None:
            live = guard(sd, live, at[0], *with_lists(node.arguments).values(), **node.attributes)
        elif not node.elementwise:
            if node.body is not None:
                return True
            ((port, y),) = positions(node.results)
            if live is None and y.size == x.size and not isinstance(form, forms.Gather | forms.Reduce):
                return True
            # The rule only moves its gradient, so ones arrive at just the elements that were read.
            ones = sd.broadcast_to(sd.as_variable(after).astype(y.dtype), y.shape)
            return apply_rule(sd, node, rule, node.arguments, {port: ones}, frozenset([at]))[at] != 0
        return True if live is None else anywhere(sd, live, x.shape)

    def _open(self, node: Node) -> None:
        """Let a copy of the node's body read its inputs in its place."""
        if node in self._opened:
            return
        self._opened.add(node)
        assert node.body is not None
        copies, results = expand(self._sd, node.body, node.inputs)
        for y, result in zip(node.outputs, results, strict=True):
            if y in self._readers:
                self.add(result, y)
        for copy in reversed(copies):
            if any(y in self._readers for y in copy.outputs):
                ports = core(self._sd).gradient_ports(copy.op)
                for at, x in positions(copy.arguments):
                    if at[0] in ports and dtypes.is_float(x.dtype):
                        self.add(x, (copy, at))


def _union(a: _Mask, b: _Mask) -> _Mask:
    if a is True or b is True:
        return True
    return b if a is False else a if b is False else a | b


def _only_moves(node: Node) -> bool:
    """Whether the node's results are elements of its inputs, or sums of them."""
    if node.body is not None:
        return all(map(_only_moves, node.body.nodes))
    form = node.spec.traits.form
    if isinstance(form, forms.Reduce):
        return form.combiner in ("max", "min")
    if isinstance(form, forms.Scatter):
        return node.attributes["mode"] in ("set", "add")
    return isinstance(form, forms.View | forms.Reshape | forms.Place | forms.Gather)


def _can_open(node: Node, rule: Op) -> bool:
    """A rule of its own may read what the body does not. A copy would find its own sizes, or update a state again."""
    if node.body is None or node.new_symbols or any(holds_state(x) for x in node.inputs):
        return False
    return spec(rule).derived or _only_moves(node)


def anywhere(sd: Builder, live: Variable, shape: Shape) -> Variable:
    """`live`, for an operand of `shape` that was broadcast: live where any of its copies is."""
    padded = (1,) * (live.ndim - len(shape)) + shape[max(len(shape) - live.ndim, 0) :]
    if live.ndim <= len(shape) and all(ours in (1, theirs) for ours, theirs in zip(live.shape, padded, strict=True)):
        return live
    target = [1 if ours == 1 else theirs for ours, theirs in zip(live.shape, padded, strict=True)]
    target = target[max(live.ndim - len(shape), 0) :]
    # At run time either of two dims may be 1, so first bring them to their common size.
    counts = sd.ones(target, "float32") * live
    return sd.sum_to(counts, target) > 0
