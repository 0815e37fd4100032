"""Quantised weights, as float ones that train.

Activations that are quantised on the fly become floats too. Those with stored scales stay quantised, since their
ranges may stand for activation functions that the quantiser removed.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import numpy as np
from onnx import GraphProto, NodeProto, helper

from anydiff.executors.interpreter import NDArray
from anydiff.serialization.onnx_common import MICROSOFT, OWN_DOMAIN
from anydiff.serialization.onnx_import.draft import Draft, Links, Stored, attributes_of, replace_nodes
from anydiff.serialization.onnx_import.importer import evaluated
from anydiff.serialization.onnx_import.rewrites.expanding import PRODUCTS, Steps, expand

_SUFFIX = re.compile(r"_(quantized|Q\d|DQ_Q\d)$")  # what onnxruntime's quantisers add to a weight's name
_MOVES = ("Gather", "Transpose", "Reshape", "Identity")


def dequantize(draft: Draft) -> None:
    expand(draft, PRODUCTS | {f"{MICROSOFT}.MatMulNBits": _bits_product})
    weights = _Weights(draft)
    for graph in draft.graphs():
        replace_nodes(graph, functools.partial(_float_product, draft, Links(graph)))
        weights.fold(graph)
    draft.prune()  # which frees those names
    draft.rename_stored({name: original for name, original in weights.names.items() if name in draft.stored})


def _bits_product(steps: Steps) -> None:
    rows = steps.add("DequantizeBits", *steps.node.input[1:5], domain=OWN_DOMAIN, **steps.attributes)
    y = steps.add("MatMul", steps[0], rows)
    if steps[5]:
        steps.add("Add", y, steps[5])


def _float_product(draft: Draft, links: Links, node: NodeProto) -> list[NodeProto] | None:
    """For `Cast(product of integers) * (scale * scale)`, as onnxruntime's dynamic quantiser writes it."""
    for sums, factor in (node.input, node.input[::-1]) if node.op_type == "Mul" and len(node.input) == 2 else ():
        cast, scales = links.maker(sums, "Cast"), links.maker(factor, "Mul")
        product = cast and links.maker(cast.input[0], "MatMulInteger", "ConvInteger")
        if product is None or scales is None:
            continue
        steps, is_conv = Steps(draft, product), product.op_type == "ConvInteger"
        dynamic = [links.maker(steps[place], "DynamicQuantizeLinear") for place in (0, 1)]
        left, right = scales.input[::-1] if dynamic[0] and scales.input[1] == dynamic[0].output[1] else scales.input
        if dynamic[0] is None or dynamic[0].output[1] != left or (dynamic[1] and dynamic[1].output[1] != right):
            continue
        b = dynamic[1].input[0] if dynamic[1] else steps.dequantized(steps[1], right, steps[3], 0 if is_conv else -1)
        steps.add("Conv" if is_conv else "MatMul", dynamic[0].input[0], b, **steps.attributes)
        steps.nodes[-1].output[:] = node.output
        return steps.nodes
    return None


class _Weights:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self.names: dict[str, str] = {}  # those that the weights had before they were quantised
        self._made: dict[tuple[object, ...], str] = {}  # so that a tensor with several readers stays one weight

    def fold(self, graph: GraphProto) -> None:
        """Replace each node that dequantises stored values."""
        draft, links, renamed = self._draft, Links(graph), {}

        def replacement(node: NodeProto) -> list[NodeProto] | None:
            if node.op_type == "DequantizeLinear" and (dynamic := links.maker(node.input[0], "DynamicQuantizeLinear")):
                is_undone = list(node.input) == list(dynamic.output)
                return [helper.make_node("Identity", dynamic.input, node.output)] if is_undone else None
            if node.op_type not in ("DequantizeLinear", "DequantizeBits", "DequantizePacked"):
                return None
            settings = [self._setting(links, name) if name else None for name in node.input[1:]]
            if any(name and array is None for name, array in zip(node.input[1:], settings, strict=True)):
                return None
            source, moves = node.input[0], list[NodeProto]()
            # One scale for the whole tensor may be applied before its elements are moved.
            is_uniform = bool(settings) and settings[0] is not None and settings[0].size == 1
            while is_uniform and (move := links.maker(source, *_MOVES)):
                source, moves = move.input[0], [move, *moves]
            if source not in draft.stored:
                return None
            nodes, result = [], self._weight(node, source, settings)
            for move in moves:
                nodes.append(draft.node(move.op_type, [result, *move.input[1:]], source, **attributes_of(move)))
                nodes[-1].name, result = move.name, nodes[-1].output[0]
            renamed[node.output[0]] = result
            return [*nodes, helper.make_node("Identity", [result], node.output)]

        replace_nodes(graph, replacement)
        for node in graph.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
        draft.may_prune(renamed)

    def _setting(self, links: Links, name: str) -> NDArray | None:
        """A scale or a zero point, if it is stored. That of a bias is a product of two."""
        stored, product = self._draft.stored, links.maker(name, "Mul")
        if product is not None and all(factor in stored for factor in product.input):
            return np.asarray(stored[product.input[0]].load() * stored[product.input[1]].load())
        return stored[name].load() if name in stored else None

    def _weight(self, node: NodeProto, source: str, settings: Sequence[NDArray | None]) -> str:
        key = source, *(array.tobytes() for array in settings if array is not None)
        if key not in self._made:
            array = evaluated(node, self._draft.opset, [self._draft.stored[source].load(), *settings])
            self._made[key] = self._draft.store(source, Stored.of(array, "variable" if array.ndim > 1 else None))
            self.names[self._made[key]] = _SUFFIX.sub("", source)
        return self._made[key]
