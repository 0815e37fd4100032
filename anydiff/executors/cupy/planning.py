"""From a job to a plan of waves, cuBLAS calls and what the host does between them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.planning import make_plan
from anydiff.executors.cupy.cumulative import cumulative_tasks
from anydiff.executors.cupy.products import product_launches
from anydiff.executors.cupy.scatters import scatter_tasks
from anydiff.executors.cupy.sweeps import copy_tasks, sweep_tasks
from anydiff.executors.cupy.tasks import PACK, STATUS, Target, Task, Writer
from anydiff.executors.cupy.waves import in_waves
from anydiff.executors.jobs import Job
from anydiff.executors.program import Bindings
from anydiff.ir import dtypes

_WARP_BYTES = 128
_MAX_POSTED_BYTES = 4096


class DevicePlan(NamedTuple):
    """Kernels copy small arrays straight into the host's memory, which is quicker than a download of each.

    `posted` has the "host" buffer for each of those, by the kind and index of its source.
    """

    plan: p.Plan
    checks: list[p.Check]  # by their numbers in the status, from 1
    posted: dict[tuple[str, int], p.Buffer]


def counter_places(job: Job) -> list[int]:
    """The stored values that the host needs after each run: it makes a step's next random key from its counter."""
    return [place for place in job.updated if not job.stored[place].shape and job.stored[place].dtype == dtypes.int64]


def plan_for(job: Job, sizes: Bindings, target: Target) -> DevicePlan:
    checks, posted = list[p.Check](), dict[tuple[str, int], p.Buffer]()
    counters = {len(job.program.inputs) - len(job.stored) + place for place in counter_places(job)}

    def rewrite(plan: p.Plan) -> None:
        loops = [launch for launch in p.all_launches(plan.launches) if isinstance(launch, p.Loop)]
        unaligned = (w.buffer for loop in loops for w in loop.windows if math.gcd(w.offset, w.stride) % PACK)
        launches = _lowered(plan.launches, target._replace(unaligned=frozenset(unaligned)), checks)
        for loop in loops:  # the flag must outlast the rest of the test
            loop.reads += [loop.flag] if loop.flag else []
        for source in dict.fromkeys(place.buffer.storage for x in p.all_launches(launches) for place in x.writes):
            is_small_result = source.kind == "output" and source.nbytes <= _MAX_POSTED_BYTES
            if is_small_result or source is STATUS.buffer or (source.kind == "input" and source.index in counters):
                copy = posted[source.kind, source.index] = p.Buffer("host", source.dtype, source.size)
                launches += copy_tasks(None, p.dense(source, [source.size]), p.dense(copy, [source.size]), target)
        plan.launches = in_waves(launches, target)

    return DevicePlan(make_plan(job, sizes, _WARP_BYTES, rewrite, narrow_products=True), checks, posted)


def _lowered(launches: Sequence[p.Launch], target: Target, checks: list[p.Check]) -> list[p.Launch]:
    result: list[p.Launch] = []
    for launch in launches:
        if isinstance(launch, p.Sweep):
            result += (scatter_tasks if launch.scatters else sweep_tasks)(launch, target)
        elif isinstance(launch, p.Contraction):
            result += product_launches(launch, target)
        elif isinstance(launch, p.Accumulation):
            result += cumulative_tasks(launch, target)
        elif isinstance(launch, p.Check):
            checks.append(launch)
            result.append(_check_task(launch, len(checks)))
        else:
            for block in launch.blocks:
                block[:] = _lowered(block, target, checks)
            result.append(launch)
    return result


def _check_task(launch: p.Check, number: int) -> Task:
    writer = Writer(launch)
    least, greatest = (f"*{writer.reading(place)}" for place in launch.reads)
    low, limit, status = writer.word(-launch.limit * launch.wrap), writer.word(launch.limit), writer.writing(STATUS)
    writer.lines += [
        f"if (threadIdx.x || ({least} >= {low} & {greatest} >= {low} & {greatest} < {limit})) return;",
        f"if (*{writer.reading(STATUS)}) return;",
        f"{status}[0] = {writer.word(number)}, {status}[1] = {least}, {status}[2] = {greatest};",
    ]
    return writer.task(1)
