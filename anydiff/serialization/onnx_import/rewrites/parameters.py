"""Putting a PyTorch module's parameters back, where an exporter stored them in other layouts and under other names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import NodeProto, helper

from anydiff.executors.interpreter import NDArray
from anydiff.ir.variable import Kind
from anydiff.serialization.onnx_common import MICROSOFT, all_nodes
from anydiff.serialization.onnx_import.draft import Draft, Stored, input_at

# For each of PyTorch's gates, its place among ONNX's.
GATES = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 2, 3, 1)}


def are_equal(a: NDArray, b: NDArray) -> bool:
    return a.shape == b.shape and np.array_equal(a[:1], b[:1], equal_nan=True) and np.array_equal(a, b, equal_nan=True)


def is_distinctive(array: NDArray) -> bool:
    """Whether another tensor is unlikely to be equal by chance, as zeros and identity matrices are."""
    return len(np.unique(array.reshape(-1)[-4096:])) > 2 or len(np.unique(array)) > 2


class Parameters:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self.inputs = {value.name for value in draft.graph.input}  # which may be fed, and so keep their layouts
        self._own = set(draft.stored)
        self._names: dict[str, str] = {}

    def reads(self) -> list[tuple[NodeProto, int]]:
        """Each node and place where a stored float is read."""
        stored = self._draft.stored
        return [
            (node, place)
            for node in all_nodes(self._draft.graph.node)
            for place, name in enumerate(node.input)
            if name in stored and stored[name].is_float
        ]

    def define(self, name: str, stored: Stored, kind: Kind | None) -> str:
        """Store the parameter, unless it is there already. Returns its name, which differs only if a node has it."""
        if name not in self._names:
            self._names[name] = name if name in self._own else self._draft.store(name, replace(stored, kind=kind))
        return self._names[name]

    def rename(self, node: NodeProto, place: int, name: str, kind: Kind | None) -> None:
        node.input[place] = self.define(name, self._draft.stored[node.input[place]], kind)

    def transpose(self, node: NodeProto, name: str, kind: Kind | None) -> None:
        """For a `MatMul` whose second operand is the parameter, transposed."""
        held = self._draft.stored[node.input[1]]
        node.input[1] = self.define(name, held.changed(np.transpose, shape=held.shape[::-1]), kind)
        node.op_type, node.domain = "FusedMatMul", MICROSOFT
        node.attribute.append(helper.make_attribute("transB", 1))

    def flatten(self, node: NodeProto, place: int, name: str, kind: Kind | None) -> None:
        """For a parameter of one value a channel, which was given more axes to broadcast."""
        held = self._draft.stored[node.input[place]]
        vector = self.define(name, held.changed(np.ravel, shape=(int(np.prod(held.shape)),)), kind)
        node.input[place] = vector if len(held.shape) == 1 else self._reshaped(vector, held.shape)

    def _reshaped(self, name: str, shape: Sequence[int]) -> str:
        sizes = self._draft.literal(f"{name}/shape", np.array(shape, np.int64))
        return self._draft.prepend("Reshape", [name, sizes], f"{name}/reshaped")

    def unexpanded(self, held: str, name: str) -> str:
        """What to read in place of a tensor that repeats the parameter for each sample."""
        stored = self._draft.stored[held]
        row = self.define(name, stored.changed(lambda array: array[:1], shape=(1, *stored.shape[1:])), "variable")
        sizes = self._draft.literal(f"{row}/shape", np.array(stored.shape, np.int64))
        return self._draft.prepend("Expand", [row, sizes], f"{row}/expanded")

    def unpack_gates(self, node: NodeProto, directions: Sequence[Sequence[str]]) -> None:
        """For a recurrent layer. Each direction has the names of two weights, and of two biases if it has any."""
        draft, order = self._draft, GATES[node.op_type]
        for place, taken in ((1, slice(0, 1)), (2, slice(1, 2)), (3, slice(2, 4))):
            held, names = input_at(node, place), [name for own in directions for name in own[taken]]
            if held not in draft.stored or held in self.inputs or not names:
                continue
            packed = draft.stored[held].load()
            rows = packed.reshape(len(names), len(order), -1, *packed.shape[2:])
            pieces = [own[list(order)].reshape(-1, *packed.shape[2:]) for own in rows]
            names = [self.define(n, Stored.of(p, None), "variable") for n, p in zip(names, pieces, strict=True)]
            places = np.arange(np.prod(rows.shape[:3])).reshape(rows.shape[:3])[:, np.argsort(order)]
            joined = draft.prepend("Concat", names, f"{held}/joined", axis=0)
            indices = draft.literal(f"{held}/rows", places.reshape(packed.shape[:2]))
            node.input[place] = draft.prepend("Gather", [joined, indices], f"{held}/packed")

    def alias(self, name: str, stored_as: str) -> None:
        """A tied parameter's other name."""
        if not self._draft.is_taken(name):
            self._draft.graph.node.append(helper.make_node("Identity", [stored_as], [self._draft.fresh(name)]))

    def rename_folded(self, node: NodeProto, module: str) -> None:
        """A layer that a batch norm was folded into no longer has the weights that a checkpoint has."""
        for place, what in ((1, "weight"), (2, "bias")):
            if input_at(node, place) in self._draft.stored and node.input[place] not in self.inputs:
                self.rename(node, place, member(module, f"folded_{what}"), "variable")


def member(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name
