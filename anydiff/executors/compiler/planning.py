"""From a flat program and the fed sizes to a plan: fused kernels over buffers in one arena.

Nothing here knows the language that the kernels will be written in. `lowering` turns each primitive's form into
tensors, and `layout` turns those into launches. Every other pass changes tensors or launches in place.
"""

from __future__ import annotations

from collections.abc import Sequence

from anydiff.executors.compiler.algebra import Algebra
from anydiff.executors.compiler.copy_elision import elide_copies
from anydiff.executors.compiler.dead_results import drop_dead_results
from anydiff.executors.compiler.layout import lay_out
from anydiff.executors.compiler.logical_tiling import tile_logical_axes
from anydiff.executors.compiler.lowering import lower
from anydiff.executors.compiler.memory import allocate
from anydiff.executors.compiler.partial_sorts import find_partial_sorts
from anydiff.executors.compiler.passes import Pass, Pipeline
from anydiff.executors.compiler.plan import Plan
from anydiff.executors.compiler.pruned_transforms import prune_transforms
from anydiff.executors.compiler.ranges import require_fresh
from anydiff.executors.compiler.reassociation import factor_contractions
from anydiff.executors.compiler.report import report, tensors_report
from anydiff.executors.compiler.sparse_rows import compact_sparse_rows
from anydiff.executors.compiler.target import Target
from anydiff.executors.compiler.verifier import verify_plan, verify_tensors
from anydiff.executors.program import Bindings
from anydiff.executors.requests import CompileRequest


def make_plan(request: CompileRequest, sizes: Bindings, target: Target, own_passes: Sequence[Pass]) -> Plan:
    """`own_passes` are the back end's, which may add buffers."""
    pipeline, algebra = Pipeline(), Algebra()
    inputs, block = lower(request.program, sizes, algebra, target, pipeline.skipped)
    require_fresh(sizes)
    on_tensors = [
        Pass("lowering"),
        Pass("dead_results", drop_dead_results),
        Pass("pruned_transforms", lambda block: prune_transforms(block, algebra)),
        Pass("partial_sorts", find_partial_sorts),
        Pass("sparse_rows", lambda block: compact_sparse_rows(block, algebra, target)),
        Pass(
            "logical_tiling", lambda block: tile_logical_axes(block, algebra, target, "causal" not in pipeline.skipped)
        ),
    ]
    pipeline.run(on_tensors, block, tensors_report, verify_tensors)
    plan = lay_out(inputs, block, request, target, fuses="fusion" not in pipeline.skipped)
    on_launches = [Pass("layout"), Pass("factoring", factor_contractions), Pass("copy_elision", elide_copies)]
    pipeline.run([*on_launches, *own_passes, Pass("allocation", allocate)], plan, report, verify_plan)
    return plan
