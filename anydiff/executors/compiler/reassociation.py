"""Reassociating contractions whose results are only added together, as the parts of a weight's gradient are."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.algebra import is_sum
from anydiff.executors.compiler.expressions import combination
from anydiff.executors.compiler.extents import typical
from anydiff.executors.compiler.fused_loops import zeroing
from anydiff.executors.compiler.plan import (
    Buffer,
    Compute,
    ContractionLaunch,
    FusedLoop,
    Launch,
    Load,
    StridedView,
    dense,
)
from anydiff.executors.compiler.strides import typical_footprint
from anydiff.ir import dtypes

_MIN_RUNS, _MIN_PARTIAL = 16, 1024  # for the threads to share, and elements that are worth it
_MIN_REUSE = 8  # how often a contraction must use each element of an operand, for adding first to be cheaper


def factor_contractions(plan: p.Plan) -> None:
    """Makes `a @ b + a @ c` into `a @ (b + c)`."""
    plan.launches = _factored(_factored(plan.launches, 1), 0)


def _factored(launches: Sequence[Launch], side: int) -> list[Launch]:
    makers = {x.writes[0].buffer: x for x in launches if isinstance(x, ContractionLaunch)}
    order, dropped = {launch: n for n, launch in enumerate(launches)}, set[Launch]()
    before: dict[Launch, list[Launch]] = {}
    for sums, results in _alike_terms(launches, makers, functools.partial(_common_factor, makers, side)):
        *others, last = contractions = sorted((makers[result] for result in results), key=order.__getitem__)
        adding = _adding([contraction.reads[side].buffer for contraction in contractions], last)
        before[last] = [adding]
        last.reads[side] = last.reads[side]._replace(buffer=adding.writes[0].buffer)
        dropped.update(others)
        for fused in sums:
            _drop_terms(fused, {contraction.writes[0].buffer for contraction in others})
    return [x for launch in launches for x in (*before.get(launch, ()), launch) if x not in dropped]


def _common_factor(makers: dict[Buffer, ContractionLaunch], side: int, result: Buffer) -> Hashable:
    """Equal for contractions that differ only in the array on that side. None if that is not worth adding up."""
    contraction = makers[result]
    own, shared = contraction.reads[side], contraction.reads[1 - side]
    is_whole = (
        own.buffer.kind == "arena" and own.buffer.parent is None and typical_footprint(own) >= typical(own.buffer.size)
    )
    if (
        not is_whole
        or dtypes.is_narrow(own.dtype)
        or contraction.typical_extent((contraction.columns, contraction.rows)[side]) < _MIN_REUSE
    ):
        return None
    return shared, own[1:], own.buffer.size, contraction.writes[0][1:]


def _adding(addends: Sequence[Buffer], owner: Launch) -> FusedLoop:
    dtype, shape = addends[0].dtype, (addends[0].size,)
    values: list[Load | Compute] = [Load(n, (), dtype) for n in range(len(addends))]
    for n in range(1, len(addends)):
        values.append(Compute(combination("add", dtype), (len(values) - 1 if n > 1 else 0, n)))
    reads, writes = [dense(addend, shape) for addend in addends], [dense(Buffer("arena", dtype, *shape), shape)]
    return FusedLoop(owner.origins, reads, writes, shape, (False,), values, [p.Store(len(values) - 1)])


def accumulate_contractions(plan: p.Plan) -> None:
    """Has contractions whose results are only added together accumulate into one buffer, as GEMM does with beta = 1."""
    launches = plan.launches
    # Whether a launch with `is_in_one_part` is tiled depends on the threads, and the rounding must not.
    makers = {x.writes[0].buffer: x for x in launches if isinstance(x, ContractionLaunch) and not x.is_in_one_part}
    order = {buffer: n for n, buffer in enumerate(makers)}
    for sums, results in _alike_terms(launches, makers, lambda result: result.size):
        first, *others = sorted(results, key=order.__getitem__)
        for result in others:
            _add_onto(makers[result], first)
        for fused in sums:
            _drop_terms(fused, others)
    plan.launches = _in_runs(_sharing_partials(launches))


def accumulate_in_carries(plan: p.Plan) -> None:
    """The same for the totals that a logical tile carries from one block of rows to the next."""
    tiles = (launch for launch in p.all_launches(plan.launches) if isinstance(launch, p.Loop) and launch.is_parallel)
    for loop in {inner: None for each in tiles for inner in each.body if isinstance(inner, p.Loop)}:
        uses = p.count_uses(loop.body)
        makers = {x.writes[0].buffer: x for x in loop.body if isinstance(x, ContractionLaunch)}
        for fused in [x for x in loop.body if isinstance(x, FusedLoop) and len(x.writes) == 1]:
            (total,), terms = fused.writes, [view for _, view in _terms(fused)]
            carry = total.buffer.parent
            products = [view.buffer for view in terms if view.buffer is not carry]
            is_sum_alone = len(fused.values) == 2 * len(terms) - 1 == 2 * len(products) + 1
            is_alike = all(view[1:] == (0, (view.buffer.size,), (1,)) == total[1:] for view in terms)
            is_plain = not fused.stores[0].combiner and total.buffer.kind == "arena" and uses[total.buffer.storage] == 2
            if (
                is_sum_alone
                and is_alike
                and is_plain
                and all(x in makers and uses[x] == 2 and x.kind == "arena" for x in products)
            ):
                for product in products:
                    _add_onto(makers[product], total.buffer)
                loop.body.remove(fused)


def _add_onto(contraction: Launch, buffer: Buffer) -> None:
    assert isinstance(contraction, ContractionLaunch)
    contraction.writes, contraction.adds = [contraction.writes[0]._replace(buffer=buffer)], True


def _sharing_partials(launches: Sequence[Launch]) -> list[Launch]:
    """The same inside a tile loop, where the contractions then share one partial reduction."""
    partials = {
        inner.writes[0].buffer.storage: (tile_loop, n, inner)
        for tile_loop in launches
        if isinstance(tile_loop, p.TileLoop)
        for n, inner in enumerate(tile_loop.body)
        if isinstance(inner, ContractionLaunch)
    }
    combiners = (launch for launch in launches if isinstance(launch, FusedLoop) and launch.combines_tiles)
    combining = {fused.writes[0].buffer: fused for fused in combiners if fused.reads[0].buffer in partials}

    def layout(result: Buffer) -> Hashable:
        (parts,), (target,) = combining[result].reads, combining[result].writes
        return partials[parts.buffer][0], parts[1:], target[1:]

    dropped = set[Launch]()
    for sums, results in _alike_terms(launches, combining, layout):
        kept, *others = sorted(results, key=lambda result: partials[combining[result].reads[0].buffer][1])
        window = partials[combining[kept].reads[0].buffer][2].writes[0].buffer
        for result in others:
            tile_loop, position, contraction = partials[combining[result].reads[0].buffer]
            unused = contraction.writes[0].buffer
            for body in filter(None, tile_loop.blocks):
                _add_onto(body[position], window)
            tile_loop.axes[0].windows[:] = [each for each in tile_loop.windows if each.buffer is not unused]
            dropped.add(combining[result])
        for fused in sums:
            _drop_terms(fused, others)
    return [launch for launch in launches if launch not in dropped]


def _in_runs(launches: Sequence[Launch]) -> list[Launch]:
    """Has each run of consecutive tiles add into one partial reduction of a contraction, which stays in the cache."""
    combining = {x.reads[0].buffer: x for x in launches if isinstance(x, FusedLoop) and x.combines_tiles}
    result: list[Launch] = []
    for loop in launches:
        if isinstance(loop, p.TileLoop) and (run := typical(loop.count) // _MIN_RUNS) > 1:
            contractions = [x for body in loop.blocks for x in body if isinstance(x, ContractionLaunch)]
            for window in list(loop.axes[0].windows):
                partials = window.buffer.storage
                makers = [x for x in contractions if x.writes[0].buffer is window.buffer]
                if makers and partials in combining and typical(window.stride) >= _MIN_PARTIAL:
                    loop.run = run
                    loop.axes[0].windows.remove(window)
                    loop.run_windows.append(window)
                    for maker in makers:
                        maker.adds = True
                    partials.size = loop.runs * window.stride
                    _shorten(combining[partials], loop.runs)
                    result.append(zeroing(dense(partials, (partials.size,)), loop.origins))
        result.append(loop)
    return result


def _shorten(reduction: FusedLoop, count: int) -> None:
    reduction.shape = tuple(count if flag else n for n, flag in zip(reduction.shape, reduction.reduced, strict=True))
    for views in (reduction.reads, reduction.writes):
        views[:] = [view._replace(shape=reduction.shape) for view in views]


def _alike_terms(
    launches: Sequence[Launch], candidates: Container[Buffer], kind_of: Callable[[Buffer], Hashable]
) -> Iterator[tuple[list[FusedLoop], list[Buffer]]]:
    """Candidates of one kind that are only added together, element by element, with the fused loops that do so."""
    places: dict[Buffer, list[tuple[FusedLoop, int, object]]] = defaultdict(list)
    for fused in (x for x in launches if isinstance(x, FusedLoop) and not x.is_in_one_part):  # as above
        for sum_number, view in _terms(fused) if sum(view.buffer in candidates for view in fused.reads) > 1 else ():
            places[view.buffer].append((fused, sum_number, view[1:]))
    uses, groups = p.count_uses(launches if places else ()), defaultdict[Hashable, list[Buffer]](list)
    for buffer, own in places.items():
        is_own = buffer in candidates and buffer.kind == "arena" and buffer.parent is None
        if is_own and uses[buffer] == 1 + len(own) and (kind := kind_of(buffer)) is not None:
            groups[kind, *own].append(buffer)
    for group in (group for group in groups.values() if len(group) > 1):
        yield list(dict.fromkeys(fused for fused, _, _ in places[group[0]])), group


def _terms(fused: FusedLoop) -> Iterator[tuple[int, StridedView]]:
    """The reads that are only terms of a sum, each with that sum's number."""
    users: dict[int, list[int]] = defaultdict(list)
    for number, value in enumerate(fused.values):
        for operand in value.operands:
            users[operand].append(number)
    for store in fused.stores:
        users[store.value].append(-1)
    sums: dict[int, int] = {}
    for number, value in reversed(list(enumerate(fused.values))):
        outer = sums.get(users[number][0]) if len(users[number]) == 1 else None
        if isinstance(value, Compute) and is_sum(value.expression):
            sums[number] = number if outer is None else outer
        elif isinstance(value, Load) and outer is not None and not value.offsets:
            yield outer, fused.reads[value.read]


def _drop_terms(fused: FusedLoop, dropped: Container[Buffer]) -> None:
    reads, values, numbers = list[StridedView](), list[Load | Compute](), dict[int, int]()

    def renumbered(offsets: p.Offsets) -> p.Offsets:
        return tuple((numbers[index], stride) for index, stride in offsets)

    for number, value in enumerate(fused.values):
        if isinstance(value, Load):
            if fused.reads[value.read].buffer in dropped:
                continue
            reads.append(fused.reads[value.read])
            values.append(Load(len(reads) - 1, renumbered(value.offsets), value.dtype))
        else:
            operands = tuple(numbers[operand] for operand in value.operands if operand in numbers)
            if len(operands) < len(value.operands):  # a sum of one term, or of none
                numbers.update((number, operand) for operand in operands)
                continue
            values.append(value._replace(operands=operands))
        numbers[number] = len(values) - 1
    fused.reads, fused.values = reads, values
    fused.stores = [
        store._replace(value=numbers[store.value], offsets=renumbered(store.offsets)) for store in fused.stores
    ]
