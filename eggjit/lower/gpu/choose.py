"""Plans a kernel's launches, and ranks the tilings of each."""

import itertools
import operator
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from eggjit.ir import DTYPES
from eggjit.ir.types import KINDS
from eggjit.lower.gpu.estimate import Estimate, held_between_passes, profile
from eggjit.lower.gpu.graph import Graph, flatten, values_of
from eggjit.lower.gpu.launches import Launch, launches
from eggjit.lower.gpu.loops import Loop, Step, loops, walk
from eggjit.lower.gpu.shortcuts import EXTREMES
from eggjit.lower.gpu.tiling import THREADS, Tiling, ceil_div
from eggjit.lower.kernel import Axis, Kernel, Unsupported, Value
from eggjit.lower.masks import bands
from eggjit.targets import Target

TYPES = {"bool", "i32", "u32", "f16", "bf16", "f32"}
MAX_ELEMENTS = 64  # of one value, in one thread
FAR_BEHIND = 2  # times the best estimate


class Plan(NamedTuple):
    launch: Launch
    steps: list[Step]

    @property
    def has_dots(self) -> bool:
        return any(isinstance(step, Value) and step.op == "dot" for step in walk(self.steps))

    @property
    def can_split(self) -> bool:
        """Whether each result is a reduction that nothing else needs, so that blocks can take a part each."""
        stored = {result.value for result in self.launch.results}
        folds = {fold for step in self.steps if isinstance(step, Loop) for fold in step.folds}
        values = values_of(self.launch.results)
        is_used = any(
            (x.op == "peak" and x.attrs[0] in {f.attrs[1] for f in folds}) or folds & set(x.args) for x in values
        )
        is_used = is_used or any(fold.attrs[0] in EXTREMES for fold in folds)
        is_flat = all(step.folds for step in self.steps if isinstance(step, Loop))
        return folds == stored and is_flat and not is_used and not self.launch.crossings


@lru_cache(maxsize=256)
def plans(kernel: Kernel, exact: bool, apart: bool = False) -> list[Plan]:
    if strange := sorted({x.dtype for x in kernel.values} - TYPES):
        raise Unsupported(f"GPU kernels have no {strange[0]}")
    if any(x.op == "rem" and KINDS[x.dtype] == "f" for x in kernel.values):
        raise Unsupported("GPU kernels have no remainder of floats")
    graph = Graph()
    results = flatten(graph, kernel, {} if exact else bands(kernel))
    if any(x.op == "reduce" and x.attrs[0] == "mul" for x in values_of(results)):
        raise Unsupported("GPU kernels cannot reduce by multiplying")
    planned = lambda matrix: [
        Plan(own, loops(own)) for own in launches(graph, kernel.rows, results, exact, matrix, apart)
    ]
    try:
        return planned(True)
    except Unsupported:
        return planned(False)


def ranked(plan: Plan, target: Target) -> list[tuple[float, Tiling]]:
    """The tilings that fit, with their times, quickest first."""
    top, held = profile(plan.steps, plan.launch.whole), held_between_passes(plan.steps, plan.launch)
    candidates = dict.fromkeys(matrix_tilings(plan) if plan.has_dots else vector_tilings(plan))
    estimates = [
        Estimate(plan.launch, plan.steps, top, held, own, target)
        for tiling in candidates
        for own in shared_out(plan, tiling, target)
    ]
    if fitting := sorted((each.seconds(), each.tiling) for each in estimates if not each.refusal()):
        return fitting
    raise Unsupported(f"with any tiling it needs too much: {min(estimates, key=lambda e: e.code).refusal()}")


def varied(ranking: list[tuple[float, Tiling]], count: int) -> list[tuple[float, Tiling]]:
    """The best few, without near twins of better ones, which would run alike."""
    chosen: list[tuple[float, Tiling]] = []
    for seconds, tiling in ranking:
        if len(chosen) == count or seconds > FAR_BEHIND * ranking[0][0]:
            break
        if not any(is_twin(tiling, other) for _, other in chosen):
            chosen.append((seconds, tiling))
    return chosen


def is_twin(a: Tiling, b: Tiling) -> bool:
    return (a.columns, a.groups) == (b.columns, b.groups) if a.stages else sum(map(operator.ne, a, b)) <= 1


def matrix_tilings(plan: Plan) -> Iterator[Tiling]:
    for groups, columns, stages in itertools.product((1, 2, 3), (32, 64, 128), (2, 3, 4)):
        if (groups - 1) * 64 < plan.launch.row.size:
            yield Tiling(64, columns, groups=groups, stages=stages)


def vector_tilings(plan: Plan) -> Iterator[Tiling]:
    """Vectors lie along whichever of rows and columns most of the data is contiguous in."""
    launch = plan.launch
    columns = {step.axis for step in walk(plan.steps) if isinstance(step, Loop) and step.is_tiled} | launch.whole
    longest = max((axis.size for axis in columns), default=1)
    accesses = [x.attrs for x in values_of(launch.stores) if x.op == "load"] + [r[:2] for r in launch.stores]
    buffer, index = max(accesses, key=lambda access: access[0].type.bytes)
    last = next((p for p in reversed(index) if isinstance(p, Axis) and p.size > 1), None)
    is_down = not columns or (last is launch.row and not columns.isdisjoint(index))
    length = 8 if DTYPES[buffer.type.dtype].itemsize <= 2 and not (is_down and columns) else 4
    while length > 1 and (launch.row.size if is_down else last.size if last in columns else longest) % length:
        length //= 2
    if is_down:
        lane_counts, widths = ((1, 4, 16), (4, 8)) if columns else ((1,), (1,))
        for lanes, tall, wide in itertools.product(lane_counts, (1, 2), widths):
            yield Tiling(THREADS // lanes * length * tall, lanes * wide, lanes, length, 1)
        return
    for lanes, vector in itertools.product((1, 4, 16, 32, 64, 128), sorted({1, length})):
        unit = lanes * vector
        if lanes > 1 and unit >= 4 * longest:
            continue
        whole_row = ceil_div(longest, unit) * vector  # a thread's share of it
        for tall, wide in itertools.product((1, 2, 4), (vector, 4 * vector, whole_row)):
            wide = whole_row if columns == launch.whole else wide
            if tall * wide <= MAX_ELEMENTS and (tall == 1 or lanes <= 64):
                yield Tiling(THREADS // lanes * tall, lanes * min(wide, whole_row), lanes, vector)


def shared_out(plan: Plan, tiling: Tiling, target: Target) -> Iterator[Tiling]:
    """With few blocks, reductions are split. With many, each takes several tiles and leaves one partial result."""
    blocks, wanted = tiling.blocks(plan.launch), int(8 * target.cores)
    if plan.launch.whole and not tiling.stages and any(plan.launch.row in c.over for c in plan.launch.crossings):
        yield from {
            tiling._replace(repeat=min(ceil_div(blocks, count), tiling.row_blocks(plan.launch)))
            for count in (wanted // 2, wanted)
        }
        return
    yield tiling
    if blocks < wanted // 2 and plan.can_split:
        trips = max(
            ceil_div(s.axis.size, tiling.columns if s.is_tiled else 1) for s in plan.steps if isinstance(s, Loop)
        )
        if (split := min(wanted // blocks, trips // 2)) > 1:
            yield tiling._replace(split=split)


def is_valid(plan: Plan, tiling: Tiling) -> bool:
    """Settings come from a program's text, which anyone may have edited."""
    if min(tiling._replace(down=1, stages=1)) < 1 or (tiling.split > 1 and not plan.can_split):
        return False
    if plan.has_dots:
        return tiling._replace(split=1) in matrix_tilings(plan)
    threads_down = THREADS // tiling.lanes * (tiling.vector if tiling.down else 1)
    is_regular = THREADS % tiling.lanes == 0 and 8 % tiling.vector == 0 and (tiling.groups, tiling.stages) == (1, 0)
    is_regular = is_regular and tiling.rows % threads_down == 0 and tiling.columns % tiling.unit == 0
    is_regular = is_regular and not (tiling.down and tiling.lanes > 1 and tiling.vector > 4)
    return is_regular and tiling.rows * tiling.columns <= 2 * MAX_ELEMENTS * THREADS
