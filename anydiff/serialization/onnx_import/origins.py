"""What PyTorch's exporters leave behind about where a file's tensors came from.

Both merge tensors that happen to be equal, such as the weights of all fresh norms, which training would then
tie together. The older one leaves an Identity in place of each. The newer one leaves, in each node's metadata,
the call that the node came from.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from onnx import GraphProto, ModelProto, NodeProto

from anydiff.ir.variable import Kind
from anydiff.serialization.onnx_common import all_nodes, metadata_of

GENERATED_NAME = re.compile(r"onnx::|val_\d+$|scalar_tensor|_?const(?![a-z])|/|\d+$|.*Constant", re.IGNORECASE)

_SIGNATURE_KEY = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND_KEY = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_KEY = "pkg.onnxscript.optimizer.folded_from"
_CALL_KEY = "pkg.torch.onnx.fx_node"
_LITERAL = "literal"  # stands for any number that the model's code holds
_LAYERED = ("RNN", "GRU", "LSTM")  # one call makes a node for each layer

# The ops whose inputs are in the order of the arguments of a call whose name holds the word.
_IN_ORDER = {
    **{op: (op.lower(),) for op in ("Add", "Sub", "Mul", "Div", "Pow", "MatMul", "PRelu", "Expand", "Slice")},
    **dict.fromkeys(["Conv", "ConvTranspose", "BatchNormalization"], ("conv", "batch_norm")),
    "InstanceNormalization": ("instance_norm",),
    "Gather": ("embedding",),
    "Gemm": ("linear",),
}
# Otherwise, for an op and a call, the argument that each stored input is.
_ARGUMENTS = {
    ("MatMul", "linear"): (0, 1),
    ("Add", "linear"): (2, 2),
    ("Mul", "group_norm"): (2, 2),
    ("Add", "group_norm"): (3, 3),
    ("InstanceNormalization", "group_norm"): (0, 1, 1),
    ("LayerNormalization", "layer_norm"): (0, 2, 3),
    ("RMSNormalization", "rms_norm"): (0, 2),
}

Read = tuple[str, int]  # a node's first output, and the place of one of its inputs


def read_at(node: NodeProto, place: int) -> Read:
    return next(filter(None, node.output), ""), place


class Origins:
    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self.is_torch = model.producer_name == "pytorch"
        self.is_traced = self.is_torch and not any(_CALL_KEY in metadata_of(node) for node in graph.node)
        self.kinds: dict[str, Kind] = {}  # of the tensors that the file says something about
        self.merged: dict[Read, str] = {}  # the tensor that was read there, before it was merged with another
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._targets: dict[str, str] = {}  # each parameter's and buffer's name, by its name in the calls
        self._sources: dict[str, set[str]] = {}  # the parameters and buffers that a tensor was made from
        self._layers: Counter[tuple[str, int]] = Counter()
        if self.is_traced:
            self._follow_identities(graph)
        elif self.is_torch:
            self._read_signature(graph)
            self._follow_calls(graph)

    def _follow_identities(self, graph: GraphProto) -> None:
        """A folded weight has lost its name. It is the same as another only if the same module reads both."""
        readers = {name: node for node in all_nodes(graph.node) if node.op_type != "Identity" for name in node.input}
        scopes = {str(node.name).rpartition("/")[0] for node in readers.values()}
        outputs = {value.name for value in graph.output}

        def module_of(name: str) -> str:
            reader = readers.get(name, NodeProto())
            scope, _, own = str(reader.name).rpartition("/")
            first_call = re.sub(r"_\d+$", "", scope)
            return (first_call if first_call in scopes else scope) + own * (reader.op_type in _LAYERED)

        firsts: dict[tuple[str, str], str] = {}
        for node in graph.node:
            if node.op_type != "Identity" or len(node.input) != 1 or len(node.output) != 1:
                continue
            source, name = node.input[0], node.output[0]
            if source in self._stored and name not in outputs:
                if GENERATED_NAME.match(name):
                    firsts.setdefault((source, module_of(source)), source)
                    name = firsts.setdefault((source, module_of(name)), name)
                if name != source:
                    self.merged[read_at(node, 0)] = name

    def _read_signature(self, graph: GraphProto) -> None:
        signature = metadata_of(graph).get(_SIGNATURE_KEY, "")
        for name, kind, target in re.findall(r"^\s?(\w+): ([A-Z_]+) target='([^'\n]*)'", signature, re.MULTILINE):
            self._targets[f"%{name}"] = target
            self.kinds[target] = "variable" if kind == "PARAMETER" else "constant"
        targets = set(self.kinds)
        for value in (*graph.value_info, *graph.input):
            notes = metadata_of(value)
            if _FOLDED_KEY in notes and targets:
                sources = targets.intersection(re.findall(r"'([^']*)'", notes[_FOLDED_KEY]))
                self._sources[value.name] = sources or {_LITERAL}
                is_learned = any(self.kinds[source] == "variable" for source in sources)
                self.kinds[value.name] = "variable" if is_learned else "constant"
            elif _KIND_KEY in notes:
                self._sources[value.name] = {value.name}
                self.kinds[value.name] = "variable" if notes[_KIND_KEY] == "PARAMETER" else "constant"

    def _follow_calls(self, graph: GraphProto) -> None:
        reads: dict[str, dict[Read, str | None]] = defaultdict(dict)
        for node in all_nodes(graph.node):
            for place, name in enumerate(node.input):
                if name in self._stored:
                    reads[name][read_at(node, place)] = self._meant(node, place)
        for name, meant in reads.items():
            kept: set[str | None] = {None, *self._sources.get(name, [_LITERAL])}
            if kept.isdisjoint(meant.values()):
                kept.add(next(iter(meant.values())))
            for read, origin in meant.items():
                if origin is not None and origin not in kept:
                    self.merged[read] = f"{name}/{_LITERAL}" if origin == _LITERAL else origin
            self.kinds[f"{name}/{_LITERAL}"] = "constant"

    def _meant(self, node: NodeProto, place: int) -> str | None:
        """The parameter, buffer or literal that the call read there, if that can be told."""
        call = metadata_of(node).get(_CALL_KEY, "")
        function, _, listed = call.partition("target=")[2].partition("](args = (")
        mentioned = [self._targets[name] for name in re.findall(r"%\w+", listed) if name in self._targets]
        if node.op_type in _LAYERED and place in (1, 2, 3) and mentioned:
            self._layers[call, place] += 1
            return f"{mentioned[0]}/{'WRB'[place - 1]}{self._layers[call, place] - 1}"
        if node.op_type != "BatchNormalization" and self._sources.get(node.input[place], set()) & set(mentioned):
            return None
        arguments = re.sub(r"\[[^][]*\]", "[]", listed.partition(")")[0]).split(", ")
        places = next((at for (op, word), at in _ARGUMENTS.items() if op == node.op_type and word in function), None)
        if places is None and not any(word in function for word in _IN_ORDER.get(node.op_type, ())):
            return None
        at = place if places is None else places[min(place, len(places) - 1)]
        argument = arguments[at] if at < len(arguments) else "None"
        is_computed = argument.startswith("%") and not argument.startswith("%scalar_tensor")
        return self._targets.get(argument) if is_computed else _LITERAL
