"""CUDA for a plan's launches. Sizes and strides are arguments, so that plans share kernels.

Every argument has 8 bytes: first the pointers, then the numbers. Nothing uses atomics, so a call gives the
same bits each time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from anydiff.executors.expressions import register_type, render, stored_type, total_type, unit_literal
from anydiff.executors.planner.algebra import COMBINE
from anydiff.executors.planner.plan import Accumulation, Check, Load, Offsets, Strided, Sweep

NAME = "AD_THIS_KERNEL"  # stands for a kernel's name in its source, which the name is a hash of
THREADS = 256  # in a block; the prelude says so too
STATUS, WORKSPACE = "status", "workspace"

_MOST_BLOCKS = 2**16
_ENOUGH_BLOCKS = 256  # to keep a large GPU busy
_LEAST_RUN = 16  # of a thread in a reduction, before the reduction is cut into parts
_OWNERS = (1021, 251, 61, 13, 3, 1)  # primes, so that strided targets spread evenly
_MOST_SCATTERING_THREADS = 2**16


class Call(NamedTuple):
    source: str
    pointers: list[Strided | str]
    numbers: list[int]
    blocks: int
    threads: int = THREADS
    workspace_bytes: int = 0


def _blocks_for(count: int) -> int:
    return min(-(-count // THREADS), _MOST_BLOCKS)


def _power_of_two(at_least: int, at_most: int) -> int:
    return min(1 << max(at_least - 1, 0).bit_length(), at_most)


class _Kernel:
    """Collects a kernel's parameters and lines."""

    def __init__(self, writes: Sequence[Strided]) -> None:
        self.lines: list[str] = []
        self._pointers: dict[str, Strided | str] = {}
        self._numbers: list[int] = []
        if any(place.buffer.storage.kind == "input" for place in writes):  # a run that has failed stores nothing
            self.lines.append(f"if ({self.pointer('int64_t', STATUS)}[0]) return;")

    def pointer(self, type_: str, place: Strided | str) -> str:
        name = f"p{len(self._pointers)}"
        self._pointers[f"{type_} *{name}"] = place
        return name

    def number(self, value: int) -> str:
        self._numbers.append(value)
        return f"n{len(self._numbers) - 1}"

    def each(self, name: str, count: int, type_: str = "int64_t") -> None:
        """Opens a loop in which the grid's threads share out 0 to `count`."""
        first, step = f"({type_})blockIdx.x * {THREADS} + threadIdx.x", f"({type_})gridDim.x * {THREADS}"
        self.lines.append(f"for ({type_} {name} = {first}; {name} < {self.number(count)}; {name} += {step}) {{")

    def call(self, blocks: int, threads: int = THREADS, workspace_bytes: int = 0) -> Call:
        parameters = ", ".join([*self._pointers, *(f"int64_t n{n}" for n in range(len(self._numbers)))])
        source = "\n".join([f"AD_KERNEL {NAME}({parameters}) {{", *self.lines, "}", ""])
        return Call(source, list(self._pointers.values()), self._numbers, blocks, threads, workspace_bytes)


class _SweepKernel(_Kernel):
    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep.writes)
        self.sweep, self._places = sweep, sweep.reads + sweep.writes
        self._arrays: dict[int, str] = {}
        self._starts: dict[tuple[int, ...], str] = {}
        self._located: list[int] = []
        # Dividing takes several times longer in 64 bits.
        self.counter = "uint32_t" if math.prod(sweep.shape) < 2**31 else "uint64_t"

    def count(self, dims: Sequence[int]) -> int:
        return math.prod(self.sweep.shape[dim] for dim in dims)

    def locate(self, flat: str, dims: Sequence[int]) -> None:
        """Declare the position along each of `dims`, from the row-major position `flat`."""
        self._located, self._starts = [*self._located, *dims], {}
        self.lines += [f"{self.counter} {flat}_rest = {flat};"] * bool(dims)
        for dim in reversed(dims[1:]):
            size = f"({self.counter}){self.number(self.sweep.shape[dim])}"
            self.lines.append(f"const int64_t i{dim} = {flat}_rest % {size}; {flat}_rest /= {size};")
        self.lines += [f"const int64_t i{dim} = {flat}_rest;" for dim in dims[:1]]

    def forget(self, dims: Sequence[int]) -> None:
        """The block in which they were located has ended."""
        self._located, self._starts = [dim for dim in self._located if dim not in dims], {}

    def moved(self, offsets: Offsets) -> list[str]:
        return [f"v{value} * {self.number(step)}" for value, step in offsets]

    def element(self, access: int, more: Sequence[str] = ()) -> str:
        place = self._places[access]
        if place.strides not in self._starts:
            steps = [(dim, place.strides[dim]) for dim in self._located if place.strides[dim]]
            terms = (f"i{dim}" if step == 1 else f"i{dim} * {self.number(step)}" for dim, step in steps)
            self._starts[place.strides] = " + ".join(terms) or "0"
        index = " + ".join([self._starts[place.strides], *more])
        if place.buffer.kind == "counter":
            return f"{self.number(place.offset)} + {index}"
        if access not in self._arrays:
            self._arrays[access] = self.pointer(stored_type(place.dtype), place)
        return f"{self._arrays[access]}[{index}]"

    def result(self, store: int, more: Sequence[str] = ()) -> str:
        return self.element(len(self.sweep.reads) + store, more)

    def compute(self) -> None:
        values = self.sweep.values
        for number, value in enumerate(values):
            if isinstance(value, Load):
                text = self.element(value.read, self.moved(value.offsets))
            else:
                operands = [f"v{operand}" for operand in value.operands]
                text = render(value.expression, operands, [values[n].dtype for n in value.operands], value.dtype)
            self.lines.append(f"const {register_type(value.dtype)} v{number} = {text};")


def _combined(combiner: Any, left: str, right: str) -> str:
    return COMBINE[combiner].format(left, right)


def sweep_calls(sweep: Sweep) -> list[Call]:
    if sweep.scatters:
        return [_scatter(sweep)]
    return _reduction(sweep) if any(store.combiner for store in sweep.stores) else [_map(sweep)]


def _map(sweep: Sweep) -> Call:
    kernel, dims = _SweepKernel(sweep), range(len(sweep.shape))
    kernel.each("at", kernel.count(dims), kernel.counter)
    kernel.locate("at", dims)
    kernel.compute()
    kernel.lines += [f"{kernel.result(n)} = v{store.value};" for n, store in enumerate(sweep.stores)] + ["}"]
    return kernel.call(_blocks_for(kernel.count(dims)))


def _scatter(sweep: Sweep) -> Call:
    """Updates that collide must be applied in order. So each target has one owner, which goes through them all."""
    kernel, (store,), strides = _SweepKernel(sweep), sweep.stores, sweep.writes[0].strides
    along, picked = ([dim for dim, stride in enumerate(strides) if bool(stride) == moves] for moves in (True, False))
    width, picks = kernel.count(along), kernel.count(picked)
    owners = next(n for n in _OWNERS if n == 1 or (n <= picks and n * width <= _MOST_SCATTERING_THREADS))
    kernel.each("thread", owners * width)
    row = kernel.number(width)
    kernel.lines.append(f"const int64_t column = thread % {row}, owner = thread / {row};")
    kernel.locate("column", along)
    kernel.lines.append(f"for (int64_t pick = 0; pick < {kernel.number(picks)}; pick++) {{")
    kernel.locate("pick", picked)
    kernel.compute()
    kernel.lines.append(f"const int64_t moved = {' + '.join(kernel.moved(store.offsets)) or 0};")
    target, value = kernel.result(0, ["moved"]), f"v{store.value}"
    kernel.lines.append(f"if ((uint32_t)moved % (uint32_t){kernel.number(owners)} != owner) continue;")
    kernel.lines += [f"{target} = {_combined(store.combiner, target, value) if store.combiner else value};", "}", "}"]
    return kernel.call(_blocks_for(owners * width))


def _reduction(sweep: Sweep) -> list[Call]:
    """A block takes `slots` of the kept positions, and has `lanes` threads for each.

    Neighbouring threads go along the innermost dim. If that leaves too few blocks, the reduced positions are cut
    into parts, and a second kernel combines those.
    """
    kernel = _SweepKernel(sweep)
    kept, reduced = ([dim for dim, flag in enumerate(sweep.reduced) if flag == wanted] for wanted in (False, True))
    count, length, along = kernel.count(kept), kernel.count(reduced), sweep.reduced[-1]
    lanes = _power_of_two(length, THREADS) if along else THREADS // _power_of_two(count, 32)
    slots = THREADS // lanes
    groups = -(-count // slots)
    parts = max(min(_ENOUGH_BLOCKS // groups, length // (lanes * _LEAST_RUN)), 1)
    folds = {n: store for n, store in enumerate(sweep.stores) if store.combiner}
    types = {n: total_type(sweep.writes[n].dtype) for n in folds}

    def partial(writer: _Kernel, space: str, n: int, part: str) -> str:
        position = f"{writer.number(list(folds).index(n) * parts * count)} + {part} * {writer.number(count)} + kept"
        return f"*({types[n]} *)({space} + {position})"

    lines, (n_lanes, n_slots, n_parts) = kernel.lines, (f"(int32_t){kernel.number(n)}" for n in (lanes, slots, parts))
    lines.append(f"const int32_t lanes = {n_lanes}, slots = {n_slots}, parts = {n_parts}, me = threadIdx.x;")
    lane, slot, gap = ("me % lanes", "me / lanes", "1") if along else ("me / slots", "me % slots", "slots")
    lines.append(f"const int32_t lane = {lane}, part = blockIdx.x % parts;")
    lines.append(f"const int64_t kept = (int64_t)(blockIdx.x / parts) * slots + {slot};")
    lines.append(f"const bool is_inside = kept < {kernel.number(count)};")
    lines.append(f"__shared__ int64_t shared[{THREADS}];")
    lines += [
        f"{types[n]} total{n} = {unit_literal(s.combiner or 'add', sweep.writes[n].dtype)};" for n, s in folds.items()
    ]
    kernel.locate("kept", kept)
    loop = f"{kernel.counter} run = part * lanes + lane; run < {kernel.number(length)}; run += parts * lanes"
    lines.append(f"if (is_inside) for ({loop}) {{")
    kernel.locate("run", reduced)
    kernel.compute()
    for n, store in enumerate(sweep.stores):
        value = f"v{store.value}"
        lines.append(
            f"total{n} = {_combined(store.combiner, f'total{n}', value)};"
            if n in folds
            else f"{kernel.result(n)} = {value};"
        )
    lines.append("}")
    kernel.forget(reduced)
    space = kernel.pointer("int64_t", WORKSPACE) if parts > 1 else ""
    for n, store in folds.items():
        target = partial(kernel, space, n, "part") if parts > 1 else kernel.result(n)
        lines += [
            f"{{ {types[n]} *const tree = ({types[n]} *)shared;",
            f"tree[me] = total{n};",
            "for (int32_t half = lanes / 2; half > 0; half /= 2) {",
            "__syncthreads();",
            f"if (lane < half) tree[me] = {_combined(store.combiner, 'tree[me]', f'tree[me + half * {gap}]')};",
            "}",
            f"if (lane == 0 && is_inside) {target} = tree[me];",
            "__syncthreads(); }",
        ]
    calls = [kernel.call(groups * parts, workspace_bytes=8 * len(folds) * parts * count * (parts > 1))]
    if parts > 1:
        last = _SweepKernel(sweep)
        space = last.pointer("int64_t", WORKSPACE)
        last.each("kept", count)
        last.locate("kept", kept)
        for n, store in folds.items():
            last.lines += [
                f"{types[n]} total{n} = {partial(last, space, n, '0')};",
                f"for (int64_t part = 1; part < {last.number(parts)}; part++) {{",
                f"const {types[n]} next = {partial(last, space, n, 'part')};",
                f"total{n} = {_combined(store.combiner, f'total{n}', 'next')}; }}",
                f"{last.result(n)} = total{n};",
            ]
        last.lines.append("}")
        calls.append(last.call(_blocks_for(count)))
    return calls


def accumulation_call(launch: Accumulation) -> Call:
    (source,), (target,), kernel = launch.reads, launch.writes, _Kernel(launch.writes)
    x, y = (kernel.pointer(stored_type(place.dtype), place) for place in (source, target))
    (outer, length, inner), steps = source.shape, list(map(kernel.number, source.strides))
    kernel.each("line", outer * inner)
    trips, width = kernel.number(length), kernel.number(inner)
    kernel.lines += [
        f"const int64_t i = line / {width}, k = line % {width};",
        f"{total_type(source.dtype)} total = {unit_literal(launch.combiner, source.dtype)};",
        f"for (int64_t j = 0; j < {trips}; j++) {{",
        f"const {stored_type(source.dtype)} next = {x}[i * {steps[0]} + j * {steps[1]} + k * {steps[2]}];",
        f"{y}[(i * {trips} + j) * {width} + k] = total = {_combined(launch.combiner, 'total', 'next')};",
        "}",
        "}",
    ]
    return kernel.call(_blocks_for(outer * inner))


def check_call(launch: Check, number: int) -> Call:
    """The first check to fail leaves its `number`, which is not 0, and its least and greatest index in the status."""
    kernel = _Kernel(())
    status = kernel.pointer("int64_t", STATUS)
    least, greatest = (kernel.pointer("int64_t", place) for place in launch.reads)
    low, limit = kernel.number(-launch.limit * launch.wrap), kernel.number(launch.limit)
    kernel.lines += [
        f"if ({status}[0] || (*{least} >= {low} && *{greatest} >= {low} && *{greatest} < {limit})) return;",
        f"{status}[0] = {kernel.number(number)}, {status}[1] = *{least}, {status}[2] = *{greatest};",
    ]
    return kernel.call(1, threads=1)
