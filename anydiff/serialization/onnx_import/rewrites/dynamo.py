"""The parameters of a module, from a file of PyTorch's newer exporter.

It folds whatever is computed from parameters alone, drops biases of zeros, and merges tensors that happen to be equal.
But each node's metadata holds the call that it came from, and the graph's holds the module's signature.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from anydiff.ir.variable import Kind
from anydiff.serialization.onnx_common import OWN_DOMAIN, PADDING_KEY, all_nodes, dtype_of, metadata_of
from anydiff.serialization.onnx_import.draft import Draft, Links, Stored, attributes_of, input_at
from anydiff.serialization.onnx_import.rewrites.parameters import GATES, Parameters, are_equal, is_distinctive, member

_SIGNATURE_KEY = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND_KEY = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_KEY = "pkg.onnxscript.optimizer.folded_from"
_RULES_KEY = "pkg.onnxscript.rewriter.rule_name"
_CALL_KEY = "pkg.torch.onnx.fx_node"
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_CLASSES_KEY = "pkg.torch.onnx.class_hierarchy"

_LAYERS = ("Conv", "ConvTranspose", "Gemm")
# For an op, and a word in the name of a call, the argument that each input is.
_IN_ORDER = (0, 1, 2, 3, 4)
_ARGUMENTS = {
    **{(op, op.lower()): _IN_ORDER for op in ("Add", "Sub", "Mul", "Div", "Pow", "MatMul", "PRelu", "Expand", "Slice")},
    **{(op, "conv"): _IN_ORDER for op in ("Conv", "ConvTranspose")},
    ("BatchNormalization", "batch_norm"): _IN_ORDER,
    ("InstanceNormalization", "instance_norm"): _IN_ORDER,
    ("Gather", "embedding"): _IN_ORDER,
    ("GatherND", "index.Tensor"): (0,),
    ("Dropout", "dropout"): _IN_ORDER,
    ("Gemm", "linear"): _IN_ORDER,
    ("Gemm", "addmm"): (1, 2, 0),
    ("MatMul", "linear"): (0, 1),
    ("Add", "linear"): (2, 2),
    ("Mul", "group_norm"): (2, 2),
    ("Add", "group_norm"): (3, 3),
    ("InstanceNormalization", "group_norm"): (0, 1, 1),
    ("LayerNormalization", "layer_norm"): (0, 2, 3),
    ("RMSNormalization", "rms_norm"): (0, 2),
}
_NOISE = re.compile(r"(Dropout\dd|DropPath|StochasticDepth)$")  # modules that multiply by a draw while training


class _Call(NamedTuple):
    text: str
    function: str
    arguments: list[str]  # a list among them is "[]"
    variables: list[str]  # all that it reads, in lists too

    @classmethod
    def of(cls, node: NodeProto) -> _Call:
        text = metadata_of(node).get(_CALL_KEY, "")
        function, _, listed = text.partition("target=")[2].partition("](args = (")
        arguments = re.sub(r"\[[^][]*\]", "[]", listed.partition(")")[0]).rstrip(",").split(", ")
        return cls(text, function, arguments, re.findall(r"%\w+", listed))

    def argument(self, place: int) -> str:
        return self.arguments[place] if place < len(self.arguments) else "None"


def has_calls(draft: Draft) -> bool:
    return any(_CALL_KEY in metadata_of(node) for node in draft.graph.node)


def restore_parameters(draft: Draft) -> None:
    _Restorer(draft).run()


def _innermost(node: NodeProto, key: str) -> str:
    """The name or the class of the module that made the node. The lists end with the node's own."""
    return ["", "", *re.findall(r"'([^']*)'", metadata_of(node).get(key, ""))][-2]


class _Restorer:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._parameters = draft, Parameters(draft)
        self._kinds: dict[str, Kind] = {}  # of the module's parameters and buffers, in its order
        self._targets: dict[str, str] = {}  # their names, by their names in the calls
        self._sources: dict[str, set[str]] = {}  # those that each folded tensor was computed from
        self._folded: dict[tuple[str, str], str] = {}  # by the parameter, and the tensor that it was folded into
        self._layers: Counter[str] = Counter()
        signature = metadata_of(draft.graph).get(_SIGNATURE_KEY, "")
        for name, kind, target in re.findall(r"^\s?(\w+): ([A-Z_]+) target='([^'\n]*)'", signature, re.MULTILINE):
            self._targets[f"%{name}"] = target
            self._kinds[target] = "variable" if kind == "PARAMETER" else "constant"

    def run(self) -> None:
        self._set_kinds()
        nodes, reads = list(all_nodes(self._draft.graph.node)), self._parameters.reads()
        for node, place in reads:
            if not self._is_folded_layer(node) and node.op_type not in GATES:
                self._restore(node, place)
        for node in nodes:
            call = _Call.of(node)
            if node.op_type in GATES:
                self._unpack_gates(node, call)
            elif node.op_type in _LAYERS:
                self._restore_layer(node, call)
            elif node.op_type == "Gather" and "embedding" in call.function and call.argument(2).isdigit():
                node.metadata_props.add(key=PADDING_KEY, value=call.argument(2))
        self._name_ties(nodes)
        self._switch_noise()

    def _set_kinds(self) -> None:
        stored, kinds = self._draft.stored, dict(self._kinds)
        for value in (*self._draft.graph.value_info, *self._draft.graph.input):
            notes = metadata_of(value)
            if _FOLDED_KEY in notes and self._kinds:
                sources = self._sources[value.name] = self._kinds.keys() & re.findall(r"'([^']*)'", notes[_FOLDED_KEY])
                kinds[value.name] = "variable" if "variable" in map(self._kinds.get, sources) else "constant"
            elif _KIND_KEY in notes:
                kinds[value.name] = "variable" if notes[_KIND_KEY] == "PARAMETER" else "constant"
        for name in kinds.keys() & stored.keys():
            if stored[name].is_float:
                stored[name] = replace(stored[name], kind=kinds[name])

    def _is_folded_layer(self, node: NodeProto) -> bool:
        marks = _Call.of(node).function + metadata_of(node).get(_RULES_KEY, "")
        return node.op_type in _LAYERS and ("batch_norm" in marks or "FuseBatchNorm" in marks)

    def _restore(self, node: NodeProto, place: int) -> None:
        """Have the node read what its call read."""
        call, held, parameters = _Call.of(node), node.input[place], self._parameters
        sources, shape = self._sources.get(held, {held} & self._kinds.keys()), self._draft.stored[held].shape
        mentioned = [self._targets[name] for name in call.variables if name in self._targets]
        places = next((at for (op, word), at in _ARGUMENTS.items() if op == node.op_type and word in call.function), ())
        if place < len(places):
            argument = call.argument(places[place])
        elif len(call.variables) == len(node.input) and sources.isdisjoint(mentioned):
            argument = call.variables[place]
        else:
            return
        name = self._targets.get(argument)
        is_literal = not argument.startswith("%") or argument.startswith("%scalar_tensor")
        if is_literal and sources and sources.isdisjoint(mentioned):
            parameters.rename(node, place, f"{held}/literal", "constant")
        elif name is None:
            self._tie_transposed(node, place, sources)
            if node.input[place] == held and held in self._sources and held not in self._kinds and len(sources) == 1:
                self._name_folded(node, place, min(sources), is_merged=argument != f"%{held}")
        elif held in parameters.inputs or name == held:
            return
        elif (node.op_type, place, len(shape)) == ("MatMul", 1, 2) and "linear" in call.function:
            parameters.transpose(node, name, self._kinds[name])
        elif node.op_type == "PRelu" or "group_norm" in call.function:
            parameters.flatten(node, place, name, self._kinds[name])
        elif node.op_type == "GatherND" and "None" not in call.text.partition("](args")[2].partition("]")[0]:
            parameters.rename(node, place, name, self._kinds[name])  # for `table[rows]`, whose axes stay in order
        elif name not in sources:  # or else it was folded in some way that cannot be undone
            parameters.rename(node, place, name, self._kinds[name])

    def _tie_transposed(self, node: NodeProto, place: int, sources: set[str]) -> None:
        """For `x @ weight.T`, where the weight is also read as it is."""
        stored, held = self._draft.stored, node.input[place]
        if (node.op_type, place, len(stored[held].shape)) != ("MatMul", 1, 2) or held in self._kinds:
            return
        for name in (sources & stored.keys()) if len(sources) == 1 and held not in self._parameters.inputs else ():
            if are_equal(array := stored[name].load(), stored[held].load().T) and is_distinctive(array):
                self._parameters.transpose(node, name, self._kinds[name])

    def _name_folded(self, node: NodeProto, place: int, source: str, is_merged: bool) -> None:
        """For what was computed from one parameter, as `1 + weight` and `token.expand(batch, -1, -1)` are."""
        draft, held = self._draft, node.input[place]
        if self._kinds[source] != "variable" or held in self._parameters.inputs:
            return
        own = member(_innermost(node, _SCOPES_KEY), source.rpartition(".")[2])
        own = own if is_merged and self._kinds.get(own) == "variable" else source
        stored, (module, _, leaf) = draft.stored[held], own.rpartition(".")
        if (own, held) not in self._folded:
            is_repeated = re.fullmatch(r"expand(_\d+)?", held) and stored.shape and not draft.is_taken(own)
            if is_repeated and (stored.load() == stored.load()[:1]).all():
                self._folded[own, held] = self._parameters.unexpanded(held, own)
            else:
                self._folded[own, held] = draft.store(member(module, f"folded_{leaf}"), stored)
        node.input[place] = self._folded[own, held]

    def _unpack_gates(self, node: NodeProto, call: _Call) -> None:
        """One call makes a node for each layer."""
        names = [self._targets[name] for name in call.variables if name in self._targets]
        layer, self._layers[call.text] = self._layers[call.text], self._layers[call.text] + 1
        suffixes = [f"_l{layer}", f"_l{layer}_reverse"][
            : 1 + (attributes_of(node).get("direction") == b"bidirectional")
        ]
        directions = [[name for name in names if name.endswith(suffix)] for suffix in suffixes]
        if all([name.rpartition(".")[2][:9] for name in own[:2]] == ["weight_ih", "weight_hh"] for own in directions):
            self._parameters.unpack_gates(node, directions)

    def _restore_layer(self, node: NodeProto, call: _Call) -> None:
        """Put back a bias of zeros, and rename what a batch norm was folded into."""
        weight, settings = self._draft.stored.get(input_at(node, 1)), attributes_of(node)
        if weight is None:
            return
        bias = self._targets.get(call.argument(0 if "addmm" in call.function else 2))
        is_folded, module = self._is_folded_layer(node), node.input[1].rpartition(".")[0]
        if is_folded and self._draft.is_taken(member(module, "folded_weight")):  # it was merged with an equal one
            module = _innermost(node, _SCOPES_KEY)
        if bias is not None and not input_at(node, 2) and "RemoveOptionalBias" in metadata_of(node).get(_RULES_KEY, ""):
            by_rows = node.op_type == "Conv" or settings.get("transB")
            size = weight.shape[0] if by_rows else weight.shape[1] * settings.get("group", 1)
            zeros = Stored.of(np.zeros(size, dtype_of(weight.element_type)), None)
            name = member(module, "folded_bias") if is_folded else bias
            node.input[2:] = [self._parameters.define(name, zeros, self._kinds[bias])]
        if is_folded:
            self._parameters.rename_folded(node, module)

    def _name_ties(self, nodes: list[NodeProto]) -> None:
        """A tied parameter is stored under its last name, but `named_parameters` and checkpoints have its first."""
        calls, stored = [_Call.of(node) for node in nodes], self._draft.stored
        used = {self._targets.get(name) for call in calls for name in call.variables}.union(*self._sources.values())
        ties: dict[str, set[str]] = {}
        for node in nodes:
            for name in (name for name in node.input if name in self._kinds and name not in self._parameters.inputs):
                own = member(_innermost(node, _SCOPES_KEY), name.rpartition(".")[2])
                if name in stored and own in self._kinds and own not in used and not self._draft.is_taken(own):
                    ties.setdefault(name, {name}).add(own)
        for name, group in ties.items():
            first, *others = (other for other in self._kinds if other in group)
            if first != name:
                self._draft.rename_stored({name: first})
            for other in others:
                self._parameters.alias(other, first)

    def _switch_noise(self) -> None:
        """These modules export as plain arithmetic, which would go on dropping in inference."""
        links, graph = Links(self._draft.graph), self._draft.graph
        for draw in [node for node in graph.node if node.op_type.startswith(("Bernoulli", "RandomUniform"))]:
            found = _noisy_product(links, draw) if _NOISE.search(_innermost(draw, _CLASSES_KEY)) else None
            if found is not None:
                product, x = found
                result, product.output[0] = product.output[0], self._draft.fresh(f"{product.output[0]}/training")
                graph.node.append(helper.make_node("IfTraining", [product.output[0], x], [result], domain=OWN_DOMAIN))


def _noisy_product(links: Links, draw: NodeProto) -> tuple[NodeProto, str] | None:
    """The `Mul` with which the module that makes a draw ends, and that module's input."""

    def is_inside(node: NodeProto) -> bool:
        return _innermost(node, _SCOPES_KEY) == _innermost(draw, _SCOPES_KEY)

    last, noise = draw, ""
    # A node that the optimiser made has no metadata.
    while len(readers := links.readers[last.output[0]]) == 1 and (
        is_inside(readers[0]) or not _Call.of(readers[0]).text
    ):
        last, noise = readers[0], last.output[0]
    if last.op_type != "Mul" or last.input[1] != noise:
        return None
    x = last.input[0]
    while (maker := links.maker(x, "Div", "Mul")) is not None and is_inside(maker):
        x = maker.input[0]
    return last, x
