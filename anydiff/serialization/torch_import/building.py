"""What surrounds a module's calls: its stored values, its inputs and its outputs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from anydiff.executors.interpreter import NDArray
from anydiff.ir import Dim, Size, Variable, core, dtypes
from anydiff.ir.complex import Complex
from anydiff.ir.operands import host_array
from anydiff.ops.gathering import zeros_if_all
from anydiff.runtime.graph import BaseGraph
from anydiff.serialization.torch_import.capturing import Capture
from anydiff.serialization.torch_import.examples import Examples
from anydiff.serialization.torch_import.sizes import Sizes
from anydiff.serialization.torch_import.table import dtype_of
from anydiff.serialization.torch_import.walking import Walk, can_choose, chosen, require_rules, walk_together
from anydiff.support.errors import ArgumentError, UnsupportedOpError


def build_graph(sd: BaseGraph, module: torch.nn.Module, examples: Examples, *captures: Capture) -> None:
    """`captures` are those in training and in inference."""
    require_rules([capture.program.graph_module for capture in captures])
    walks = [Walk(sd, capture.program.graph_module, Sizes(sd)) for capture in captures]
    stored = _add_stored(sd, module, _changed_buffers(captures[0]))
    inputs = _add_inputs(sd, examples, captures, walks)
    literals: dict[Any, Any] = {}
    for capture, walk in zip(captures, walks, strict=True):
        walk.values.update(zip(_fed(capture), inputs, strict=True))
        for spec, node in _placeholders(capture):
            if spec.target in stored:
                walk.values[node] = stored[spec.target]
            elif spec.kind != InputKind.USER_INPUT:
                tensor = capture.program.constants[spec.target]
                # Equal ones must be one, for calls to be shared.
                key = tensor.dtype, tuple(tensor.shape), *(part.tobytes() for part in _parts(tensor))
                walk.values[node] = literals.setdefault(key, _literal(sd, tensor))
    walk_together(*walks)
    _add_outputs(sd, stored, captures, walks)


def _array(tensor: Any) -> NDArray:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        raise UnsupportedOpError(f"the module holds something other than a dense tensor with values: {tensor!r:.60}")
    dtype_of(tensor.dtype)
    return host_array(tensor.detach().cpu())


def _parts(tensor: torch.Tensor) -> list[NDArray]:
    return list(map(_array, (tensor.real, tensor.imag.resolve_neg()) if tensor.is_complex() else [tensor]))


def _literal(sd: BaseGraph, tensor: torch.Tensor) -> Any:
    parts = list(map(core(sd).literal, _parts(tensor)))
    return Complex(*parts) if tensor.is_complex() else parts[0]


def _free(sd: BaseGraph, name: str) -> str:
    return next(n for n in itertools.chain([name], (f"{name}:{k}" for k in itertools.count(1))) if n not in sd)


def _changed_buffers(capture: Capture) -> set[str | None]:
    specs = capture.program.graph_signature.output_specs
    for spec in (spec for spec in specs if spec.kind == OutputKind.PARAMETER_MUTATION):
        raise UnsupportedOpError(f'the module changes its parameter "{spec.target}" as it runs, which is not supported')
    return {spec.target for spec in specs if spec.kind == OutputKind.BUFFER_MUTATION}


def _add_stored(sd: BaseGraph, module: torch.nn.Module, changed: set[str | None]) -> dict[str | None, Variable]:
    """By each name in the module. A tied tensor is stored under its first name, and its others are identities."""
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    saved, states = module.state_dict(keep_vars=True), {id(tensor) for name, tensor in tensors if name in changed}
    made: dict[int, Variable] = {}
    for name, tensor in tensors:
        if id(tensor) in made:
            sd.identity(made[id(tensor)], name=name)
        elif isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point():
            weight = sd.var(name, _array(tensor))
            made[id(tensor)] = weight if tensor.requires_grad else sd.convert_to_constant(weight)
        elif id(tensor) in states:
            made[id(tensor)] = sd.state(name, _array(tensor))
        else:
            made[id(tensor)] = sd.constant(name, _array(tensor)) if name in saved else _literal(sd, tensor)
    return {name: made[id(tensor)] for name, tensor in tensors}


def _placeholders(capture: Capture) -> list[tuple[Any, torch.fx.Node]]:
    nodes = capture.program.graph.find_nodes(op="placeholder")
    return list(zip(capture.program.graph_signature.input_specs, nodes, strict=True))


def _fed(capture: Capture) -> list[torch.fx.Node]:
    """An input that is not a tensor is built in."""
    nodes = [node for spec, node in _placeholders(capture) if spec.kind == InputKind.USER_INPUT]
    return [node for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]


def _add_inputs(
    sd: BaseGraph, examples: Examples, captures: Sequence[Capture], walks: Sequence[Walk]
) -> list[Variable]:
    """The placeholders, behind a check of what the captures assumed of their sizes."""
    nodes, sizes = _fed(captures[0]), walks[0].sizes
    if len(nodes) != len(examples.dim_names):
        raise ArgumentError("example_inputs must be tensors, or tuples, lists and dicts of them")
    for is_named in (True, False):  # a size that has a name somewhere takes it everywhere
        for node, names in zip(nodes, examples.dim_names, strict=True):
            for axis, size in enumerate(node.meta["val"].shape):
                if bool(names.get(axis)) == is_named:
                    sizes.bind([size], [Dim(names.get(axis) or f"{node.name}_{axis}")])
    inputs = []
    for node in nodes:
        if not all(map(sizes.is_known, node.meta["val"].shape)):
            raise ArgumentError(f'a size of "{node.name}" is derived from one that no input has')
        shape: list[Size] = list(map(sizes.value, node.meta["val"].shape))
        inputs.append(sd.placeholder(_free(sd, node.name), shape, dtype_of(node.meta["val"].dtype)))
    for node, x in zip(_fed(captures[1]), inputs, strict=True):
        walks[1].sizes.bind(node.meta["val"].shape, x.shape)
    assumed = dict(pair for walk in walks for pair in walk.sizes.assumptions())
    for node, x in zip(_fed(captures[1]), inputs, strict=True):
        pairs = zip(x.shape, map(walks[1].sizes.value, node.meta["val"].shape), strict=True)
        assumed |= {f"{a} == {b}": sd.math.equal(sd.as_variable(a), b) for a, b in pairs if a != b}
    if not assumed:
        return inputs
    zero = sum(
        zeros_if_all(sd, holds, f"the module was captured for sizes with {text}".replace("{", "(").replace("}", ")"))
        for text, holds in assumed.items()
    )
    checked = [sd.as_variable(zero, x.dtype) for x in inputs]
    return [x | z if x.dtype == dtypes.bool_ else x - z for x, z in zip(inputs, checked, strict=True)]


def _add_outputs(
    sd: BaseGraph, stored: dict[str | None, Variable], captures: Sequence[Capture], walks: Sequence[Walk]
) -> None:
    training, inference = (
        list(zip(capture.program.graph_signature.output_specs, walk.results(), strict=True))
        for capture, walk in zip(captures, walks, strict=True)
    )
    changes = [(stored[spec.target], new) for spec, new in training if spec.kind == OutputKind.BUFFER_MUTATION]
    first, second = (
        dict(zip(capture.output_names, (y for spec, y in own if spec.kind == OutputKind.USER_OUTPUT), strict=True))
        for capture, own in zip(captures, (training, inference), strict=True)
    )
    if list(second) == ["output"] and first and "output" not in first:  # training adds others, such as a second head's
        first = dict(zip(["output", *list(first)[1:]], first.values(), strict=True))
    if not first | second:
        raise ArgumentError("the module returns no tensors, nor any tuple, list or dict of them")
    outputs = []
    for name, y in (first | second).items():
        if isinstance(y, Complex):
            raise UnsupportedOpError(f'the output "{name}" is complex; return torch.view_as_real of it')
        if name in first and name in second:
            if not can_choose(first[name], y):
                raise UnsupportedOpError(
                    f'the output "{name}" has another shape or dtype in training than in inference'
                )
            y = chosen(first[name], y)
        for state, new in changes:
            if new is not state:  # batch norm keeps its own statistics up
                y = core(sd).ops.with_update(y, state, sd.stop_gradient(new))
        outputs.append(sd.identity(y, name=_free(sd, name)))
    sd.outputs = outputs
