"""The parameters of a module, from a file of PyTorch's older, tracing exporter.

It merges tensors that happen to be equal, and leaves an Identity in place of each. What it folds, such as a linear
layer's transposed weight, loses its name. But a node's name holds the modules that were being called.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace

from onnx import NodeProto

from anydiff.serialization.onnx_common import all_nodes
from anydiff.serialization.onnx_import.draft import Draft, Links, attributes_of, replace_nodes
from anydiff.serialization.onnx_import.kinds import GENERATED_NAME
from anydiff.serialization.onnx_import.rewrites.parameters import GATES, Parameters, are_equal, is_distinctive, member

# What a quantiser or an optimiser may have put beside a linear layer's product.
_IN_A_LINEAR_LAYER = {"MatMul", "Add", "Cast", "Identity", "QuantizeLinear", "DequantizeLinear"}


def restore_parameters(draft: Draft) -> None:
    if draft.producer == "pytorch" or any(name.startswith("onnx::") for name in draft.stored):
        _Restorer(draft).run()


def _scope(node: NodeProto) -> str:
    """As in "/blocks.0/fc". A module's second call ends in "_1"."""
    return str(node.name).rpartition("/")[0]


class _Restorer:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._parameters = draft, Parameters(draft)
        self._roots: dict[str, str] = {}  # for a tensor that was merged with an equal one, that one
        self._separate_merged()
        self._links = Links(draft.graph)
        self._scopes: dict[str, list[NodeProto]] = defaultdict(list)
        for node in all_nodes(draft.graph.node):
            self._scopes[_scope(node)].append(node)
        self._namesakes: dict[str, set[str]] = defaultdict(set)
        for scope in self._scopes:
            self._namesakes[re.sub(r"_\d+$", "", scope)].add(scope)
        self._modules = self._known_modules()
        self._named = [name for name, s in draft.stored.items() if s.is_float and not GENERATED_NAME.match(name)]
        self._held = {id(node): list(map(self._root, node.input)) for nodes in self._scopes.values() for node in nodes}

    def _separate_merged(self) -> None:
        stored, outputs = self._draft.stored, {value.name for value in self._draft.graph.output}

        def replacement(node: NodeProto) -> list[NodeProto] | None:
            if node.op_type != "Identity" or len(node.input) != 1 or len(node.output) != 1:
                return None
            source, name = node.input[0], node.output[0]
            if source not in stored or not stored[source].is_float or stored[source].kind or name in outputs:
                return None
            stored[name], self._roots[name] = stored[source], self._root(source)
            return []

        replace_nodes(self._draft.graph, replacement)

    def _root(self, name: str) -> str:
        return self._roots.get(name, name)

    def _known_modules(self) -> dict[str, str]:
        """The module that each scope is, where a parameter that kept its name shows it.

        A scope alone may not: it leaves out a module that is passed over, as in `self.model.decoder(x)`.
        """
        modules: dict[str, str] = {}
        for node, place in self._parameters.reads():
            scope, module = _scope(node), node.input[place].rpartition(".")[0]
            while scope and f".{module}".endswith("." + (own := _own_name(scope))):
                modules.setdefault(scope, module)
                scope, module = scope.rpartition("/")[0], module.removesuffix(own).rstrip(".")
        return modules

    def _first_call(self, node: NodeProto) -> str:
        """The scope of the first call of the node's module. That of "fc_1" is "fc" only if both read one tensor."""
        scope, stored = _scope(node), self._draft.stored
        first, held = re.sub(r"_\d+$", "", scope), {name for name in self._held[id(node)] if name in stored}
        is_again = scope not in self._modules and any(
            not held.isdisjoint(self._held[id(other)]) for other in self._scopes.get(first, ())
        )
        return first if is_again else scope

    def _is_ambiguous(self, node: NodeProto) -> bool:
        """A scope leaves out a `ModuleDict`, so "fc" and "fc_1" may be two modules that are both called "fc"."""
        stem = re.sub(r"_\d+$", "", _scope(node))
        namesakes = [other for scope in self._namesakes[stem] for other in self._scopes[scope]]
        matrices = {self._held[id(other)][1] for other in namesakes if other.op_type.endswith("MatMul")}
        return stem in self._namesakes[stem] and len(matrices) > 1

    def _module(self, scope: str) -> str:
        if scope in self._modules or not scope:
            return self._modules.get(scope, "")
        return member(self._module(scope.rpartition("/")[0]), _own_name(scope))

    def run(self) -> None:
        stored, parameters = self._draft.stored, self._parameters
        for name in (name for name in self._named if name.endswith("weight") and stored[name].kind is None):
            stored[name] = replace(stored[name], kind="variable")
        firsts: dict[tuple[str, str], str] = {}
        for node, place in parameters.reads():
            name = node.input[place]
            is_folded = name in stored and GENERATED_NAME.match(name) and name not in parameters.inputs
            if is_folded and not self._restore(node, place):
                # Equal tensors without names are one only if the same module reads them.
                reader = self._first_call(node) + str(node.name).rpartition("/")[2] * (node.op_type in GATES)
                node.input[place] = firsts.setdefault((self._root(name), reader), name)

    def _restore(self, node: NodeProto, place: int) -> bool:
        """Whether the folded tensor that is read there has been given a name."""
        held, parameters = node.input[place], self._parameters
        siblings, module = self._scopes[_scope(node)], self._module(self._first_call(node))
        if (node.op_type, place, len(self._draft.stored[held].shape)) == ("MatMul", 1, 2):
            return self._restore_matrix(node, module)
        if not str(node.name).startswith("/"):
            return False
        alike = [other for other in siblings if other.op_type == node.op_type]
        if node.op_type in GATES and place == 1:
            maker = self._links.maker(node.input[0], "Unsqueeze")
            if maker is None or _scope(maker) != _scope(node):  # a cell's parameters have other names
                layer = next(at for at, other in enumerate(alike) if other is node)
                is_both = attributes_of(node).get("direction") == b"bidirectional"
                suffixes = [f"_l{layer}", f"_l{layer}_reverse"][: 1 + is_both]
                names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
                parameters.unpack_gates(node, [[member(module, name + end) for name in names] for end in suffixes])
        elif len(alike) > 1:
            return False
        elif node.op_type in ("Conv", "ConvTranspose") and place == 1:
            if self._fits(member(module, "folded_weight"), held):
                parameters.rename_folded(node, module)
        elif place == 1 and (node.op_type == "PRelu" or _follows_group_norm(node, siblings)):
            name = member(module, "bias" if node.op_type == "Add" else "weight")
            if self._fits(name, held):
                parameters.flatten(node, place, name, "variable")
        return node.input[place] != held

    def _fits(self, name: str, held: str) -> bool:
        """Whether the name is free, or was given to this same tensor for another call."""
        if not self._draft.is_taken(name):
            self._roots[name] = self._root(held)
        return self._roots.get(name) == self._root(held) and name not in self._named

    def _restore_matrix(self, node: NodeProto, module: str) -> bool:
        held, stored, links = node.input[1], self._draft.stored, self._links
        add, siblings = links.only_reader(node.output[0], "Add"), self._scopes[_scope(node)]
        is_beside = add is not None and _scope(add) == _scope(node)
        biases = [name for name in add.input if name in stored and name.endswith("bias")] if add and is_beside else []
        products = [other for other in siblings if other.op_type.endswith("MatMul")]
        is_layer = str(node.name).startswith("/") and len(products) == 1 and not self._is_ambiguous(node)
        name = None
        if biases and stored[biases[0]].shape == stored[held].shape[1:]:
            name = biases[0].removesuffix("bias") + "weight"
        elif is_layer and {other.op_type for other in siblings if other is not node} <= _IN_A_LINEAR_LAYER:
            name = member(module, "weight")
        tied = self._original(held, name)
        if tied is not None:
            self._parameters.transpose(node, tied, "variable")
            self._parameters.alias(name or tied, tied)
        elif name is not None and self._fits(name, held):
            self._parameters.transpose(node, name, "variable")
        elif name is None and self._root(held) in self._named and is_distinctive(stored[held].load()):
            node.input[1] = self._root(held)  # it was transposed twice, as in a tied decoder
        return node.input[1] != held

    def _original(self, held: str, own: str | None) -> str | None:
        """The parameter that has kept its name, and that `held` is the transpose of. `own` is the name of its layer's.

        Layers may be fresh copies of each other, so a layer's weight is taken to be tied only to an embedding.
        """
        stored = self._draft.stored
        for name in (name for name in self._named if stored[name].shape == stored[held].shape[::-1]):
            if own in (None, name) or any(reader.op_type == "Gather" for reader in self._links.readers[name]):
                array = stored[name].load()
                if are_equal(array, stored[held].load().T) and (name == own or is_distinctive(array)):
                    return name
        return None


def _own_name(scope: str) -> str:
    """The innermost module's name in the one around it. The items of a sequence repeat its name: "/net/net.0"."""
    *_, outer, own = ["", *scope.split("/")]
    return own.removeprefix(f"{outer}.") if outer else own


def _follows_group_norm(node: NodeProto, siblings: list[NodeProto]) -> bool:
    return node.op_type in ("Mul", "Add") and any(other.op_type == "InstanceNormalization" for other in siblings)
