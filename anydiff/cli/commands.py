"""One function for each command. Its docstring is its help."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anydiff.api.gradient_checking import check_gradients
from anydiff.api.graph import Graph, load
from anydiff.api.onnx_files import from_onnx
from anydiff.cli.arrays import input_files, read_inputs, write_results
from anydiff.cli.targets import check_target, is_ours, suffix
from anydiff.ir import Variable, dtypes
from anydiff.ir.printer import printable, table
from anydiff.ir.variable import type_of
from anydiff.support.errors import ArgumentError
from anydiff.support.files import replacing, writable_path

Names = Sequence[str] | None

_MODEL_SUFFIXES = (".onnx", ".anydiff")


def _open(path: str, executor: str = "auto") -> Graph:
    return load(path, executor) if is_ours(path) else from_onnx(path, executor)


def _outputs(sd: Graph, names: Names) -> list[Variable]:
    """Those named, or the graph's own, or else whatever nothing reads."""
    read = {variable for node in sd.ops() for variable in node.inputs}
    ends = [variable for variable in sd.variables("array") if variable not in read]
    return [sd[name] for name in names] if names else sd.outputs or sd.loss_variables or ends


def _floats(variables: Sequence[Variable]) -> list[Variable]:
    return [variable for variable in variables if dtypes.is_float(variable.dtype)]


def _loss_and_wrt(sd: Graph, loss: Names, wrt: Names) -> tuple[list[Variable], list[Variable]]:
    losses = [sd[name] for name in loss] if loss else sd.loss_variables or _floats(_outputs(sd, None))
    if not losses:
        raise ArgumentError("the model has no float output to differentiate; name a variable with --loss")
    weights, inputs = (sd.variables(kind, upstream_of=losses) for kind in ("variable", "placeholder"))
    chosen = [sd[name] for name in dict.fromkeys(wrt)] if wrt else weights or _floats(inputs)
    if not chosen:
        raise ArgumentError("the loss depends on no weight and no float input; name a variable with --wrt")
    return losses, chosen


def _write(sd: Graph, target: str, opset: int | None, training: bool) -> None:
    if suffix(target) == ".onnx":
        sd.to_onnx(target, opset=opset, training=training)
    elif opset is not None or training:
        raise ArgumentError("--opset and --training are for a target that ends in .onnx")
    else:
        sd.save(target)


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{printable(name)} {count}" for name, count in Counter(counts).most_common())


def _description(sd: Graph) -> str:
    groups = (("input", sd.inputs), ("output", sd.outputs), ("loss", sd.loss_variables))
    rows = [(role, printable(v.name), printable(str(type_of(v)))) for role, group in groups for v in group]
    lines = [table(rows)] if rows else []
    for kind, title in (("variable", "weights"), ("state", "states"), ("constant", "constants")):
        stored = sd.variables(kind)
        lines.append(f"{title}: {len(stored)}, of {sum(math.prod(map(int, v.shape)) for v in stored):,} numbers")
    lines.append(f"{len(sd.ops())} ops: {_counted(Counter(node.op.name for node in sd.ops()))}")
    return "\n".join(lines + [f"{printable(repr(step))}, taken {step.count} times" for step in sd.steps.values()])


def inspect(model: str, variables: bool, svg: str | None, dot: str | None, outputs: Names) -> int:
    """Summarise a model, list the ops that cannot be imported, or draw it."""
    for path, suffixes in ((svg, [".svg"]), (dot, [".dot", ".gv"])):
        if path is not None and path != "-":
            check_target(path, suffixes, model)
    if svg and dot and (svg == dot or ("-" not in (svg, dot) and writable_path(svg) == writable_path(dot))):
        raise ArgumentError(f"--svg and --dot would both write {svg}; choose two names")
    is_quiet = "-" in (svg, dot)
    if not is_ours(model) and not is_quiet:
        from anydiff.serialization.onnx_import import survey

        opset, counts, unsupported = survey(model)
        print(f"ONNX, opset {opset}, {sum(counts.values())} nodes: {_counted(counts)}")
        print(f"unsupported ops: {_counted(unsupported) or 'none'}")
        if unsupported:
            return 1
    sd = _open(model)
    if not is_quiet:
        print(sd.summary() if variables else _description(sd))
    elif hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8")  # as both formats are read, whatever the system's code page
    for path, draw in ((svg, sd.to_svg), (dot, sd.to_dot)):
        if path == "-":
            print(draw(outputs))
        elif path is not None:
            with replacing(path) as file:
                file.write(draw(outputs).encode())
    return 0


def convert(model: str, target: str, opset: int | None, outputs: Names, training: bool) -> int:
    """Convert between ONNX and anydiff's own format, or to another opset."""
    check_target(target, _MODEL_SUFFIXES, model)
    sd = _open(model)
    if outputs or suffix(target) == ".onnx":
        sd.outputs = _outputs(sd, outputs)
    _write(sd, target, opset, training)
    return 0


def _gradient_name(sd: Graph, name: str) -> str:
    """A model that `grad` wrote has the first choice already."""
    name += ".grad"
    while name in sd:
        name += ".grad"
    return name


def grad(model: str, target: str, opset: int | None, loss: Names, wrt: Names, training: bool) -> int:
    """Write the model with one more output, NAME.grad, for the gradient of each weight."""
    check_target(target, _MODEL_SUFFIXES, model)
    sd = _open(model)
    outputs, (losses, chosen) = _outputs(sd, None), _loss_and_wrt(sd, loss, wrt)
    ends: Any = losses
    gradients = [
        sd.identity(g, name=_gradient_name(sd, x.name)) for x, g in zip(chosen, sd.grad(ends, chosen), strict=True)
    ]
    sd.outputs = list(dict.fromkeys([*outputs, *losses, *gradients]))
    _write(sd, target, opset, training)
    print(f"wrote {target}, with {len(gradients)} gradients of the sum of {', '.join(y.name for y in losses)}")
    return 0


def run(model: str, inputs: Sequence[str], executor: str, outputs: Names, training: bool, output: str | None) -> int:
    """Compute a model's outputs, and print them or write them to a file."""
    sd = _open(model, executor)
    if output is not None:
        check_target(output, [".npz", ".npy"], model, (path for _, path in input_files(sd, inputs)))
    results = sd.output(read_inputs(sd, inputs), _outputs(sd, outputs), training=training)
    if output is not None:
        write_results(output, results)
    for name, array in results.items():
        values = "" if output else f"\n{np.array2string(array, threshold=100)}"
        print(f"{printable(name)}  {array.dtype.name}{list(array.shape)}{values}")
    return 0


def check(model: str, inputs: Sequence[str], loss: Names, wrt: Names, training: bool, order: int) -> int:
    """Check a model's derivatives against finite differences."""
    sd = _open(model)
    losses, chosen = _loss_and_wrt(sd, loss, wrt)
    check_gradients(losses, chosen, read_inputs(sd, inputs), order=order, training=training)
    print(f"the derivatives by {len(chosen)} variables agree with finite differences, to order {order}")
    return 0
