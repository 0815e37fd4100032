"""Parts of a model that cannot be built until an operand's value is known, such as a sum over fed axes.

Such a part is one op, which holds its ONNX nodes. Each run builds them for the values at hand, or finds
them built already. Its derivative is the same op, with one more request for gradients.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto

from anydiff.executors.interpreter import Interpreter, NDArray
from anydiff.executors.program import Program
from anydiff.ir import Builder, Variable, core, derivative, dtypes, kernel_op
from anydiff.ir.node import Position
from anydiff.ir.types import TensorType
from anydiff.runtime.graph import BaseGraph
from anydiff.runtime.running import program_for
from anydiff.serialization.onnx_import.draft import Draft
from anydiff.serialization.onnx_import.importer import Importer
from anydiff.serialization.onnx_import.reading import check_structure, in_order, read_model, with_functions_inlined
from anydiff.serialization.onnx_import.tensors import Tensors
from anydiff.support.errors import FormatError, ShapeError

_MAX_VARIANTS = 16  # of one part, for one set of input types


def _types(key: Any, training: Any, operands: Any, types: Any) -> list[list[TensorType]]:
    return [[TensorType(dtypes.as_dtype(dtype), tuple(shape)) for dtype, shape in types]]


@kernel_op(
    inputs={"key": "uint64", "training": "bool", "operands": "any*"},
    outputs={"results": "any*"},
    shapes=_types,
    runs_programs=True,
)
def onnx_part(
    xp: Any, key: Any, training: Any, operands: Any, *, model: bytes, requests: Any, types: Any, run: Any = None
) -> list[NDArray]:
    """The outputs of `model`, or their gradients: each request is (outputs given a gradient, inputs wanted)."""
    given, (key, *operands) = [key, *operands], (np.asarray(x if xp is np else x.get()) for x in (key, *operands))
    variants = _variants(model, requests, bool(training), tuple((x.dtype, x.shape) for x in operands))
    built = next((variant for variant in variants if variant.fits(operands)), None)
    if built is None:
        built = _build(model, requests, bool(training), key, operands)
        variants[:] = [built, *variants[: _MAX_VARIANTS - 1]]
    results: list[NDArray] = run(built.program, [given[0 if at is None else at + 1] for at in built.inputs])
    for result, (_, shape) in zip(results, types, strict=True):
        if result.ndim != len(shape):
            raise ShapeError(f"with the values fed, a result has rank {result.ndim}, but the file says {len(shape)}")
    return results


@derivative(
    onnx_part,
    inputs={"key": "uint64", "training": "bool", "operands": "any*", "dresults": "any*"},
    outputs={"doperands": "any*"},
)
def onnx_part_bp(
    sd: Builder,
    key: Variable,
    training: Variable,
    operands: list[Variable],
    dresults: list[Variable | None],
    *,
    model: bytes,
    requests: Any,
    wanted: Collection[Position] | None = None,
) -> list[Variable | None]:
    seeds = {place: seed for place, seed in enumerate(dresults) if seed is not None}
    floats = [place for place, x in enumerate(operands) if dtypes.is_float(x.dtype)]
    asked = [place for place in floats if wanted is None or ("operands", place) in wanted]
    gradients = sd.apply(
        onnx_part,
        key,
        training,
        [*operands, *seeds.values()],
        model=model,
        requests=(*requests, (tuple(seeds), tuple(asked))),
        types=[(operands[place].dtype, operands[place].shape) for place in asked],
    )
    found = dict(zip(asked, gradients, strict=True))
    return [found.get(place) for place in range(len(operands))]


def _digest(array: NDArray) -> bytes:
    return hashlib.blake2b(array.tobytes(), digest_size=16).digest()


@dataclass
class _Variant:
    program: Program
    inputs: list[int | None]  # the operand for each of the program's inputs; None is the key
    built_for: dict[int, bytes] | None  # the operands whose values decided what was built; None if a draw did

    def fits(self, operands: Sequence[NDArray]) -> bool:
        return self.built_for is not None and all(_digest(operands[at]) == d for at, d in self.built_for.items())


@functools.lru_cache(maxsize=256)
def _variants(*key: Any) -> list[_Variant]:
    return []


def _build(data: bytes, requests: Any, training: bool, key: NDArray, operands: Sequence[NDArray]) -> _Variant:
    sd = BaseGraph(0, "numpy")
    fed = [sd.placeholder(f"operand {place}", x.shape, x.dtype) for place, x in enumerate(operands)]
    places: dict[Variable, int | None] = {core(sd).run_key: None, **{x: place for place, x in enumerate(fed)}}
    decisive: set[int | None] = set()

    def evaluate(variable: Variable) -> NDArray:
        program, leaves = program_for([variable], training)
        read = {value for instruction in program.instructions for value in instruction.inputs} | set(program.outputs)
        decisive.update(places[leaf] for leaf, value in zip(leaves, program.inputs, strict=True) if value in read)
        arrays = [key if (at := places[leaf]) is None else operands[at] for leaf in leaves]
        return np.array(Interpreter({}).run(program, arrays)[0])

    try:
        model = read_model(data)[0]
        check_structure(model)
        count, outputs = _import(sd, with_functions_inlined(model), fed, evaluate)
    except FormatError as error:  # the file was sound, as far as could be told without the values
        raise ShapeError(f"with the values fed, {error}") from None
    for seeded, asked in requests:
        seeds, count = fed[count : count + len(seeded)], count + len(seeded)
        ends: Any = [outputs[place] for place in seeded]
        outputs = sd.grad(ends, [fed[place] for place in asked], seeds)
    program, leaves = program_for(outputs, training)
    built_for = None if None in decisive else {at: _digest(operands[at]) for at in decisive if at is not None}
    return _Variant(program, [places[leaf] for leaf in leaves], built_for)


def _import(sd: BaseGraph, model: ModelProto, fed: list[Variable], evaluate: Any) -> tuple[int, list[Variable]]:
    importer = Importer(sd, Draft(model, Tensors(None)), evaluate)
    scope = importer.root
    scope.values.update(zip((value.name for value in model.graph.input), fed, strict=False))
    for node in in_order(model.graph.node, scope.values):
        importer.bind(node, scope, importer.build(node, scope))
    return len(model.graph.input), importer.results(scope, [value.name for value in model.graph.output])
