"""The NumPy executor: one primitive at a time. It is kept plain because it is the oracle for the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from anydiff.executors.program import Bindings, Instruction, Program, Value
from anydiff.ir import dtypes, forms
from anydiff.ir.dims import Dim
from anydiff.ir.dtypes import DType
from anydiff.ir.node import present, refill
from anydiff.ir.record import kernel_of, spec, with_lists
from anydiff.ir.shapes import same_size
from anydiff.ir.types import TensorType
from anydiff.support.errors import Error, SignatureError

NDArray: TypeAlias = np.ndarray[Any, Any]


class Interpreter:
    """Runs programs for one set of sizes, to which it adds those that it finds in the data.

    With `wide`, every float is computed in float64. `watch` sees each primitive's results, and
    returns the ones to go on with. `run_inner` compiles and runs the programs that kernels build and,
    with `compiles_bodies`, the bodies of loops and branches. `xp` is the library of the arrays.
    """

    def __init__(
        self,
        sizes: Bindings,
        *,
        wide: bool = False,
        watch: Callable[[Instruction, list[NDArray]], list[NDArray]] | None = None,
        xp: Any = np,
        run_inner: Callable[[Program, Sequence[NDArray], Bindings], list[NDArray]] | None = None,
        compiles_bodies: bool = False,
    ) -> None:
        self._xp = xp
        self._run_inner = run_inner or (lambda program, arrays, _: Interpreter({}, wide=wide).run(program, arrays))
        self._compiles_bodies = compiles_bodies
        self.sizes = dict(sizes)
        self._wide = wide
        self._watch = watch

    @np.errstate(all="ignore")  # NaN and infinity are results like any other
    def run(self, program: Program, inputs: Sequence[NDArray]) -> list[NDArray]:
        return self._run(program, list(map(self._widened, inputs)))

    @np.errstate(all="ignore")
    def run_instruction(self, instruction: Instruction, inputs: list[NDArray]) -> list[NDArray]:
        return self._run_instruction(instruction, inputs)

    def _widened(self, array: NDArray) -> NDArray:
        return array.astype(self._dtype(array.dtype), copy=False) if self._wide else array

    def _run(self, program: Program, inputs: Sequence[NDArray]) -> list[NDArray]:
        arrays = dict(zip(program.inputs, inputs, strict=True))

        def array_of(value: Value) -> NDArray:
            return arrays[value] if value.constant is None else self._widened(value.constant)

        for instruction, finished in zip(program.instructions, program.last_uses, strict=True):
            arrays.update(
                zip(
                    instruction.outputs,
                    self._run_instruction(instruction, list(map(array_of, instruction.inputs))),
                    strict=True,
                )
            )
            for value in finished:
                del arrays[value]
        return list(map(array_of, program.outputs))

    def _run_body(self, body: Program, inputs: Sequence[NDArray]) -> list[NDArray]:
        return self._run_inner(body, inputs, dict(self.sizes)) if self._compiles_bodies else self._run(body, inputs)

    def _run_instruction(self, instruction: Instruction, inputs: list[NDArray]) -> list[NDArray]:
        try:
            types = instruction.output_types([array.shape for array in inputs], self.sizes)
            if not instruction.bodies:
                results = self._kernel(instruction, inputs, types)
                return self._watch(instruction, results) if self._watch else results
            assert isinstance(instruction.form, forms.Control)
            if instruction.form.kind == "branch":
                return self._run_body(instruction.bodies[0 if inputs[0] else 1], inputs[1:])
            return (
                self._scan(instruction, inputs, types)
                if instruction.form.kind == "scan"
                else self._while(instruction, inputs)
            )
        except Error as error:
            raise instruction.blame(error, self.sizes) from None
        except Exception as error:
            error.add_note(str(instruction.blame(Error("it failed while running"), self.sizes)))
            raise

    def _dtype(self, dtype: DType) -> DType:
        return dtypes.float64 if self._wide and dtypes.is_float(dtype) else dtype

    def _kernel(self, instruction: Instruction, inputs: list[NDArray], types: Sequence[TensorType]) -> list[NDArray]:
        op, attributes = instruction.node.op, instruction.attributes(self.sizes)
        if self._wide and isinstance(attributes.get("dtype"), np.dtype):
            attributes = {**attributes, "dtype": self._dtype(attributes["dtype"])}
        if spec(op).traits.runs_programs:
            attributes = {**attributes, "run": lambda program, arrays: self._run_inner(program, arrays, {})}
        inputs = [
            array.astype(dtypes.float32) if array.itemsize == 2 and _is_widened(instruction, array) else array
            for array in inputs
        ]
        inputs = inputs if spec(op).builtin else list(map(_read_only, inputs))
        if spec(op).is_plain:
            returned = kernel_of(op)(self._xp, **dict(zip(op.inputs, inputs, strict=True)), **attributes)
            return [self._conform(instruction, self._xp.asarray(returned), types[0], instruction.outputs[0])]
        returned = kernel_of(op)(self._xp, **with_lists(refill(instruction.node.arguments, inputs)), **attributes)
        return list(
            map(
                self._conform,
                [instruction] * len(types),
                _output_arrays(self._xp, instruction, returned),
                types,
                instruction.outputs,
            )
        )

    def _conform(self, instruction: Instruction, array: NDArray, expected: TensorType, output: Value) -> NDArray:
        dtype = self._dtype(expected.dtype) if self._wide else expected.dtype
        if array.dtype == dtype and array.shape == expected.shape:
            return array
        if dtypes.is_float(array.dtype) and (dtypes.is_narrow(dtype) or (self._wide and dtypes.is_float(dtype))):
            array = array.astype(dtype, copy=False)
        sizes = zip(array.shape, expected.shape, strict=False)
        if array.dtype != dtype or array.ndim != len(expected.shape) or any(b not in (a, None) for a, b in sizes):
            got = TensorType(array.dtype, array.shape)
            raise SignatureError(f"the kernel of {instruction.node.op.name} returned {got}, but declares {expected}")
        for size, known, declared in zip(array.shape, expected.shape, output.type.shape, strict=True):
            if known is None and isinstance(declared, Dim) and declared.symbol is not None:
                self.sizes[declared.symbol] = size
        return array

    def _scan(self, instruction: Instruction, inputs: list[NDArray], types: Sequence[TensorType]) -> list[NDArray]:
        constants, carry, sequences = split_loop_inputs(instruction, inputs)
        stacked = [self._xp.empty(t.shape, self._dtype(t.dtype)) for t in types[instruction.carries :]]
        length, reverse = scan_trips(instruction, [sequence.shape for sequence in sequences], self.sizes)
        for trip in reversed(range(length)) if reverse else range(length):
            results = self._run_body(
                instruction.bodies[0], [*constants, *carry, *(items[trip, ...] for items in sequences)]
            )
            carry = results[: instruction.carries]
            for stack, result in zip(stacked, results[instruction.carries :], strict=True):
                stack[trip] = result
        return [*carry, *stacked]

    def _while(self, instruction: Instruction, inputs: list[NDArray]) -> list[NDArray]:
        (constants, carry, _), trips = split_loop_inputs(instruction, inputs), 0
        while self._run_body(instruction.bodies[0], constants + carry)[0]:
            carry, trips = self._run_body(instruction.bodies[1], constants + carry), trips + 1
        return [*carry, self._xp.asarray(trips, dtypes.int64)]


def split_loop_inputs(instruction: Instruction, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    end = instruction.constants + instruction.carries
    return list(inputs[: instruction.constants]), list(inputs[instruction.constants : end]), list(inputs[end:])


def scan_trips(instruction: Instruction, sequences: Sequence[tuple[int, ...]], sizes: Bindings) -> tuple[int, bool]:
    attributes = instruction.attributes(sizes)
    for shape in sequences:
        same_size(attributes["length"], shape[0], "the lengths of the sequences")
    return attributes["length"], attributes["reverse"]


def _is_widened(instruction: Instruction, array: NDArray) -> bool:
    return dtypes.is_narrow(array.dtype) and not instruction.node.spec.traits.runs_programs


def _read_only(array: NDArray) -> NDArray:
    if not isinstance(array, np.ndarray):  # CuPy has no such flag
        return array.copy()
    view = array.view()
    view.flags.writeable = False
    return view


def _output_arrays(xp: Any, instruction: Instruction, returned: Any) -> list[NDArray]:
    ports = instruction.node.op.outputs
    values = returned if len(ports) > 1 and isinstance(returned, tuple | list) else [returned]
    slots = {name: tuple(v) if port.variadic else v for (name, port), v in zip(ports.items(), values, strict=False)}
    arrays = [xp.asarray(value) for value in present(slots)]
    if len(values) != len(ports) or len(arrays) != len(instruction.outputs):
        name, count = instruction.node.op.name, len(instruction.outputs)
        raise SignatureError(f"the kernel of {name} must return {count} arrays ({', '.join(ports)})")
    return arrays
