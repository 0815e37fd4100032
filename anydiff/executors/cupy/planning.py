"""From a request to a plan of combo kernels, cuBLAS calls and what the host does between them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.passes import Pass
from anydiff.executors.compiler.planning import make_plan
from anydiff.executors.compiler.target import Target
from anydiff.executors.cupy.contractions import contraction_launches
from anydiff.executors.cupy.cumulative import cumulative_subkernels
from anydiff.executors.cupy.fused_loops import copy_subkernels, fused_loop_subkernels
from anydiff.executors.cupy.horizontal_fusion import fuse_horizontally
from anydiff.executors.cupy.scatters import scatter_subkernels
from anydiff.executors.cupy.subkernels import STATUS, VECTOR_LANES, GpuTarget, Subkernel, SubkernelWriter
from anydiff.executors.program import Bindings
from anydiff.executors.requests import CompileRequest
from anydiff.ir import dtypes

# To the shared passes, a warp is a vector. The "caches" make a tile large enough to fill the GPU: 64 MB an array.
_PLANNED_FOR = Target(128, registers=0, threads=1, first_cache=0, second_cache=1 << 28, has_narrow_contractions=True)
_MAX_HOST_COPY_BYTES = 4096


class DevicePlan(NamedTuple):
    """Kernels copy small arrays straight into the host's memory, which is quicker than a download of each.

    `host_copies` has the "host" buffer for each of those, by the kind and index of its source.
    """

    plan: p.Plan
    checks: list[p.Check]  # by their numbers in the status, from 1
    host_copies: dict[tuple[str, int], p.Buffer]


def counter_indices(request: CompileRequest) -> list[int]:
    """The stored values that the host needs after each run: a training step's counter gives its next random key."""
    return [
        index
        for index in request.updated
        if not request.stored[index].shape and request.stored[index].dtype == dtypes.int64
    ]


def plan_for(request: CompileRequest, sizes: Bindings, target: GpuTarget) -> DevicePlan:
    checks, host_copies = list[p.Check](), dict[tuple[str, int], p.Buffer]()
    counters = {len(request.program.inputs) - len(request.stored) + index for index in counter_indices(request)}

    def rewrite(plan: p.Plan) -> None:
        loops = [launch for launch in p.all_launches(plan.launches) if isinstance(launch, p.Loop)]
        unaligned = (w.buffer for loop in loops for w in loop.windows if math.gcd(w.offset, w.stride) % VECTOR_LANES)
        launches = _lowered(plan.launches, target._replace(unaligned=frozenset(unaligned)), checks)
        for loop in loops:  # the flag must outlast the rest of the test
            loop.reads += [loop.flag] if loop.flag else []
        for source in dict.fromkeys(view.buffer.storage for x in p.all_launches(launches) for view in x.writes):
            is_small_result = source.kind == "output" and source.nbytes <= _MAX_HOST_COPY_BYTES
            if is_small_result or source is STATUS.buffer or (source.kind == "input" and source.index in counters):
                copy = host_copies[source.kind, source.index] = p.Buffer("host", source.dtype, source.size)
                launches += copy_subkernels(None, p.dense(source, [source.size]), p.dense(copy, [source.size]), target)
        plan.launches = fuse_horizontally(launches, target)

    return DevicePlan(make_plan(request, sizes, _PLANNED_FOR, [Pass("cuda", rewrite)]), checks, host_copies)


def _lowered(launches: Sequence[p.Launch], target: GpuTarget, checks: list[p.Check]) -> list[p.Launch]:
    result: list[p.Launch] = []
    for launch in launches:
        if isinstance(launch, p.FusedLoop):
            result += (scatter_subkernels if launch.scatters else fused_loop_subkernels)(launch, target)
        elif isinstance(launch, p.ContractionLaunch):
            result += contraction_launches(launch, target)
        elif isinstance(launch, p.CumulativeLaunch):
            result += cumulative_subkernels(launch, target)
        elif isinstance(launch, p.Check):
            checks.append(launch)
            result.append(_check_subkernel(launch, len(checks)))
        else:
            for block in launch.blocks:
                block[:] = _lowered(block, target, checks)
            result.append(launch)
    return result


def _check_subkernel(launch: p.Check, number: int) -> Subkernel:
    writer = SubkernelWriter(launch)
    least, greatest = (f"*{writer.reading(view)}" for view in launch.reads)
    low, limit, status = writer.word(-launch.limit * launch.wrap), writer.word(launch.limit), writer.writing(STATUS)
    writer.lines += [
        f"if (threadIdx.x || ({least} >= {low} & {greatest} >= {low} & {greatest} < {limit})) return;",
        f"if (*{writer.reading(STATUS)}) return;",
        f"{status}[0] = {writer.word(number)}, {status}[1] = {least}, {status}[2] = {greatest};",
    ]
    return writer.subkernel(1)
