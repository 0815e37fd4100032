"""Adding `left @ right` to a matrix wherever it is used, without computing that product; and taking it out again."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from anydiff.ir import Builder, Variable, core, dtypes
from anydiff.ir.cloning import Cloner
from anydiff.ir.node import Node
from anydiff.ir.record import spec
from anydiff.training.lora.editing import Rewriter, shared_port

_WHOLE = (None, None, 1)
_LOOK_UPS = ("embedding", "take", "gather_at")
_LINEAR = ("matmul", "multiply", "cast", "identity", "transpose", "strided_slice", *_LOOK_UPS)  # in each float input
_KEEP_MATRICES = ("cast", "ensure_shape", "reshape", "broadcast_to")


class Update(NamedTuple):
    """What is still to be added to a value's last two axes."""

    matrix: Variable  # the one that the value was made from
    left: Variable
    right: Variable
    is_transposed: bool = False

    def transposed(self, flag: bool = True) -> Update:
        return Update(self.matrix, self.right.T, self.left.T, not self.is_transposed) if flag else self


class Adapting(Rewriter):
    """An update follows its matrix through views, and becomes two thin products where that is multiplied."""

    def __init__(self, sd: Builder, updates: Mapping[Variable, Update]) -> None:
        super().__init__(sd)
        self._updates = dict(updates)
        self._thin_uses = self._dense_uses = 0
        self.summed_axes: dict[Variable, int] = {}  # of each matrix, in the first product that reads it
        self.looked_up: set[Variable] = set()

    def visit(self, node: Node) -> Sequence[Variable] | None:
        if not any(variable in self._updates for variable in node.inputs):
            return None
        if node.spec.builtin and (moved := self._moved(node)) is not None:
            self._updates[node.outputs[0]] = moved
            return None
        if node.spec.builtin and (terms := self._terms(node)):
            self._thin_uses += 1
            (y,) = self._copy(node, {})
            for term in terms:
                y = y + self.sd.as_variable(term, y.dtype)
            return [y]
        if node.regions and node.body is None:
            return self._in_regions(node)
        if node.body is not None and self._may_open(node):
            thin, dense = self._thin_uses, self._dense_uses
            results = self.through(node.body, node.inputs)
            if self._thin_uses > thin or self._dense_uses == dense:
                pairs = zip(node.outputs, results, strict=True)
                self._updates.update({y: self._updates[result] for y, result in pairs if result in self._updates})
                return results if self._thin_uses > thin else None
        return self._copy(node, self._dense(node.inputs))

    def _copy(self, node: Node, inputs: Mapping[Variable, Variable]) -> Sequence[Variable]:
        return Cloner(self.sd, inputs).copy(node).outputs

    def _dense(self, variables: Iterable[Variable]) -> dict[Variable, Variable]:
        """For an op that is no product, such as a penalty on each element."""
        updates = {variable: self._updates[variable] for variable in variables if variable in self._updates}
        self._dense_uses += len(updates)
        return {v: v + self.sd.as_variable(update.left @ update.right, v.dtype) for v, update in updates.items()}

    def _may_open(self, node: Node) -> bool:
        """Not if a user's derivative would be lost."""
        rule = core(self.sd).derivative_of(node.op)
        return rule is None or spec(rule).derived or spec(rule).builtin

    def _moved(self, node: Node) -> Update | None:
        name, (x, *others), y = node.op.name, node.inputs, node.outputs[0]
        if name == "multiply" and not x.shape:
            x, others = others[0], [x]
        update = self._updates.get(x)
        if update is None or y.ndim < 2 or not dtypes.is_float(y.dtype):
            return None
        if name in _KEEP_MATRICES and y.shape[-2:] == x.shape[-2:]:
            return update
        if name == "transpose" and min(node.attributes["axes"][-2:]) == x.ndim - 2:
            return update.transposed(node.attributes["axes"][-1] == x.ndim - 2)
        if name in ("multiply", "divide") and not others[0].shape:
            return update._replace(left=getattr(self.sd.math, name)(update.left, others[0]))
        if name == "strided_slice":
            (*_, rows, columns), part = node.attributes["spans"], core(self.sd).ops.strided_slice
            return update._replace(left=part(update.left, [rows, _WHOLE]), right=part(update.right, [_WHOLE, columns]))
        return None

    def _terms(self, node: Node) -> list[Variable]:
        """What the updates add to a product or a look-up."""
        name, settings = node.op.name, node.attributes
        if name == "matmul":
            return self._product(node.inputs[0], node.inputs[1], settings["trans_a"], settings["trans_b"])
        if name == "linear" and node.arguments["bias"] not in self._updates:
            return self._product(node.inputs[0], node.inputs[1], False, True)
        table = node.inputs[name == "embedding"] if name in _LOOK_UPS else None
        if table is None or table.ndim != 2 or len(node.inputs) != 2 or settings.get("axis", 0) not in (0, -2):
            return []
        update = self._updates[table]
        self.looked_up.add(update.matrix)
        return [self._copy(node, {table: update.left})[0] @ update.right]

    def _product(self, a: Variable, b: Variable, trans_a: bool, trans_b: bool) -> list[Variable]:
        sd, terms = self.sd, []
        first = self._updates[a].transposed(trans_a) if a in self._updates else None
        second = self._updates[b].transposed(trans_b) if b in self._updates else None
        if second is not None:
            self.summed_axes.setdefault(second.matrix, int(second.is_transposed))
            terms.append(sd.matmul(a, second.left, trans_a) @ second.right)
        if first is not None:
            self.summed_axes.setdefault(first.matrix, int(not first.is_transposed))
            terms.append(first.left @ sd.matmul(first.right, b, False, trans_b))
        if first is not None and second is not None:
            terms.append(first.left @ (first.right @ second.left) @ second.right)
        return terms

    def _in_regions(self, node: Node) -> Sequence[Variable]:
        if changing := self._dense((*node.arguments.get("init", ()), *node.arguments.get("sequences", ()))):
            node = Cloner(self.sd, changing).copy(node)
        updates = [self._updates[v] for v in node.arguments[shared_port(node)] if v in self._updates]
        return self.through_regions(node, [factor for update in updates for factor in (update.left, update.right)])

    def enter(self, parameters: Mapping[Variable, Variable]) -> None:
        for outer, inner in parameters.items():
            if (update := self._updates.get(outer)) is not None:
                self._updates[inner] = update._replace(left=parameters[update.left], right=parameters[update.right])

    def leave(self, result: Variable) -> Variable:
        return self._dense([result]).get(result, result)


class DroppingZeros(Rewriter):
    """Takes out the terms that `Adapting` added, given a factor of each that is zero."""

    def __init__(self, sd: Builder, zeros: Iterable[Variable]) -> None:
        super().__init__(sd)
        self._zeros = set(zeros)

    def visit(self, node: Node) -> Sequence[Variable] | None:
        if self._zeros.isdisjoint(node.inputs) or not node.spec.builtin:
            return None
        name, y = node.op.name, node.outputs[0]
        if name == "add" and node.inputs[1] in self._zeros and node.inputs[0].shape == y.shape:
            self._zeros.update([y] if node.inputs[0] in self._zeros else ())
            return node.inputs[:1]
        if node.regions and node.body is None:
            return self.through_regions(node)
        is_linear = name in _LINEAR or (name == "divide" and node.inputs[0] in self._zeros)
        if is_linear and dtypes.is_float(y.dtype):
            self._zeros.add(y)
        return None

    def enter(self, parameters: Mapping[Variable, Variable]) -> None:
        self._zeros.update([inner for outer, inner in parameters.items() if outer in self._zeros])
