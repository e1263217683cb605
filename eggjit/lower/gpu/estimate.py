"""How long a launch takes with a given tiling: the slowest of the units that it keeps busy, or else its latency."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from eggjit.ir import DTYPES
from eggjit.lower.gpu import feeds
from eggjit.lower.gpu.graph import Result, is_partial_dot, values_of
from eggjit.lower.gpu.launches import Launch
from eggjit.lower.gpu.loops import Loop, Step, band_of
from eggjit.lower.gpu.shortcuts import EXTREMES
from eggjit.lower.gpu.tiling import THREADS, WARP, Tiling, ceil_div
from eggjit.lower.kernel import Axis, Buffer, Index, Value, axes_of, points
from eggjit.targets import Target

# Instructions for one element. Those of the special function unit count for 4, since it is that much narrower.
WORK = {
    **dict.fromkeys(["constant", "load", "neg", "abs", "product", "dot"], 0),
    **dict(exp=5, exp2=4, rsqrt=4, div=4, sqrt=10, logistic=16, log=22, tanh=18, erf=22, expm1=24, log1p=28),
    **dict(erfc=45, sin=35, cos=35, pow=70, rem=60, sign=4, peak=1.5, floor=4, ceil=4, round_even=4, round_away=8),
    **dict(tan=45, asin=25, acos=25, atan=25, atan2=45, sinh=25, cosh=18, asinh=45, acosh=45, atanh=35),
}
REGISTERS = 65536  # in a multiprocessor
MAX_REGISTERS = 236  # for a thread, with a margin for what the count misses
MAX_CODE = 12_000  # instructions written out
MAX_TERMS = 1 << 16  # that one accumulator may take, one after another
LINE = 128  # bytes that the first-level cache serves in a cycle
MEMORY_LATENCY, CACHE_LATENCY = 900, 150  # cycles
PIPELINE_TRIP = 120  # instructions for barriers, copies and descriptors
MATRIX_SHARE = 0.85  # of a library's rate


ByAxes = defaultdict[frozenset[Axis], float]


class Access(NamedTuple):
    """Loads or stores that differ only in their fixed positions."""

    buffer: Buffer
    pattern: tuple[object, ...]
    axes: frozenset[Axis]
    is_store: bool


class Profile(NamedTuple):
    """What one trip of a loop does, by the axes of the values. It does not depend on the tiling."""

    loop: Loop | None
    work: ByAxes
    live: ByAxes  # registers for each element: values that a later or inner loop uses, and loads
    accesses: Counter[Access]
    dots: list[Value]
    inner: "list[Profile]"


def profile(steps: Sequence[Step], whole: frozenset[Axis], loop: Loop | None = None) -> Profile:
    inner = [profile(step.steps, whole, step) for step in steps if isinstance(step, Loop)]
    own = Profile(loop, ByAxes(float), ByAxes(float), Counter(), [], inner)
    used_inside = {arg for step in steps if isinstance(step, Loop) for arg in operands(step)}

    def access(buffer: Buffer, index: Index, is_store: bool) -> None:
        pattern = tuple(None if isinstance(p, int) else p for p in index)
        own.accesses[Access(buffer, pattern, axes_of(index), is_store)] += 1

    for step in steps:
        if isinstance(step, Result):
            access(step.buffer, step.index, True)
        elif isinstance(step, Value):
            size, work = DTYPES[step.dtype].itemsize, WORK.get(step.op, 1)
            own.work[step.axes] += work if size != 2 else work / 2 if work <= 1 else work + 1.5
            is_held = step in used_inside and (step.op == "operand" or whole.isdisjoint(step.axes))
            if (is_held and step.op != "load") or (step.op == "dot" and not is_partial_dot(step)):
                is_staged = step.op == "operand" and size == 4
                own.live[step.axes] += 0 if is_staged or not step.axes else size / 4
            if step.op == "load":
                access(step.attrs[0], step.attrs[1], False)
            if step.op == "dot":
                own.dots.append(step)
    for fold in loop.folds if loop else ():
        axes = fold.axes if is_partial_dot(fold.args[0]) else fold.axes | {fold.attrs[1]}
        own.work[axes] += 5 if fold.attrs[0] in EXTREMES else 1
    return own


def held_between_passes(steps: Sequence[Step], launch: Launch) -> list[ByAxes]:
    """If whole rows stay in registers: after each pass, the registers for each element that later passes need."""
    first: dict[Value, int] = {}
    last: dict[Value, int] = {}
    passes = 0
    for outer in steps:
        for step in [*outer.steps, *outer.folds] if isinstance(outer, Loop) else [outer]:
            if isinstance(step, Result) or (isinstance(step, Value) and first.setdefault(step, passes) == passes):
                last |= dict.fromkeys(step.args if isinstance(step, Value) else [step.value], passes)
        passes += isinstance(outer, Loop)
    last |= {crossing.result.value: passes for crossing in launch.crossings}
    held = [ByAxes(float) for _ in range(passes)]
    for x in (x for x in first if x.axes and x.dtype != "bool"):
        is_hoisted = x.op == "load" and launch.crossings and launch.row not in x.axes  # out of the loop over tiles
        for k in range(passes) if is_hoisted else range(first[x], last.get(x, 0)):
            held[k][x.axes] += DTYPES[x.dtype].itemsize / 4
    return held


def operands(loop: Loop) -> set[Value]:
    found = {arg for fold in loop.folds for arg in fold.args}
    for step in loop.steps:
        found.update(
            operands(step) if isinstance(step, Loop) else step.args if isinstance(step, Value) else [step.value]
        )
    return found


class Estimate:
    """The counts are for one warp, or one block, over its whole life."""

    def __init__(
        self, launch: Launch, steps: list[Step], top: Profile, held: Sequence[ByAxes], tiling: Tiling, target: Target
    ):
        self.launch, self.tiling, self.target = launch, tiling, target
        self.instructions = self.lines = self.stalls = self.flops = self.code = self.fed = self.terms = 0.0
        self.moved = defaultdict[Buffer, float](float)  # bytes
        self.resident: set[object] = set()
        self.kept = 0.0
        columns = {axis: tiling.width(axis, launch) for axis in launch.whole}
        totals = sum(self.elements(c.result.value.axes | {launch.row}, columns) for c in launch.crossings)
        self.registers = 24 + totals + self.visit(top, columns, tiling.repeat) + self.kept
        passes = {
            step.axis: tiling.width(step.axis, launch) for step in steps if isinstance(step, Loop) and step.is_tiled
        }
        if held and not tiling.stages and all(width >= axis.size for axis, width in passes.items()):
            kept = max(sum(n * self.elements(axes, columns | passes) for axes, n in own.items()) for own in held)
            self.registers = max(self.registers if not launch.crossings else 0, 40 + totals + kept)
        self.shared = sum(slot.bytes for slot in feeds.slots(steps, launch, tiling)) if tiling.stages else 0
        self.shared += 4096
        self.partial_bytes = 4 * THREADS * totals * tiling.blocks(launch)
        if tiling.split > 1:
            self.partial_bytes += 4 * tiling.split * sum(b.type.size for b in {r.buffer for r in launch.results})
        self.copied = (
            [feed for feed in feeds.feeds_in(values_of(launch.stores)) if self.is_copied(feed)] if tiling.stages else []
        )

    def is_copied(self, feed: feeds.Feed) -> bool:
        is_ragged = any(axis.size % self.tiling.width(axis, self.launch) for axis in feed.axes[-2:])
        return is_ragged or feed.is_rounded or feed.value.op != "load" or feed.value.attrs[1] != feed.axes

    def elements(self, axes: frozenset[Axis], columns: dict[Axis, int]) -> float:
        """How many of a value's elements a thread holds."""
        width = max((columns.get(axis, 0) for axis in axes), default=0)
        rows = self.tiling.rows * self.tiling.lanes / THREADS if self.launch.row in axes else 1
        return rows * (width / self.tiling.lanes if width else 1)

    def visit(self, own: Profile, columns: dict[Axis, int], times: float, is_top: bool = False) -> float:
        """Counts a loop that runs `times` times. Returns the registers that it needs."""
        tiling, registers, is_whole = self.tiling, 0.0, False
        if loop := own.loop:
            width = tiling.width(loop.axis, self.launch) if loop.is_tiled else 1
            trips: float = ceil_div(ceil_div(loop.axis.size, width), tiling.split if is_top else 1)
            if band := band_of(loop, self.launch.row):
                visible = band_share(band.low, band.high, loop.axis, band.row) * trips
                trips = min(trips, visible + 1 + tiling.rows * tiling.groups / width / 2)
            is_whole = loop.is_tiled and width >= loop.axis.size
            for fold in loop.folds:
                is_by_thread = loop.is_tiled and not is_partial_dot(fold.args[0])
                count = self.elements(fold.axes | {self.launch.row}, columns | {loop.axis: 0})
                registers += count * (tiling.unit / tiling.lanes if is_by_thread and not is_whole else 1)
                self.instructions += times * count * (2 * math.log2(tiling.lanes) + 2) * is_by_thread
                self.stalls += times * is_by_thread * (25 * math.log2(tiling.lanes)) / math.sqrt(len(loop.folds))
                self.terms = max(self.terms, trips * width / (tiling.unit if loop.is_tiled else 1))
            columns, times = columns | {loop.axis: width if loop.is_tiled else 0}, times * trips
            self.instructions += times * (0 if is_whole else 8 + PIPELINE_TRIP * bool(own.dots))
        work = sum(count * self.elements(axes, columns) for axes, count in own.work.items())
        registers += sum(count * self.elements(axes, columns) for axes, count in own.live.items())
        latency = 0
        for access, count in own.accesses.items():
            held = count * self.elements(access.axes, columns) * (not access.is_store)
            if tiling.stages and not loop:
                pass  # it goes straight into an operand
            elif (is_whole or not loop) and held:
                if access[:2] in self.resident:
                    continue
                self.resident.add(access[:2])
                self.kept += held
            else:
                registers += min(held, 96)  # the compiler starts only so many loads ahead
            requests, lines, size = self.traffic(access, count, columns)
            work += requests * 1.5
            self.lines += times * lines
            self.moved[access.buffer] += times * size
            is_streamed = self.launch.row in access.axes
            latency = max(latency, 0 if access.is_store else MEMORY_LATENCY if is_streamed else CACHE_LATENCY)
        for dot in own.dots:
            tile = columns[dot.attrs[1]] * columns[dot.attrs[2]]
            rate = self.target.matmul_rate if dot.args[0].dtype == "f32" else self.target.half_matmul_rate
            self.flops += times * 2 * tiling.rows * tile / rate
            self.fed += times * tile * DTYPES[dot.args[0].dtype].itemsize
            registers += self.elements(dot.args[0].axes, columns) / 2 if is_partial_dot(dot) else 0
            is_in_step = tiling.groups > 1 and tiling.stages < 3  # warpgroups then wait for each other
            latency += 100 * (1 + is_in_step) + (MEMORY_LATENCY if is_whole or not loop else 0)
        self.instructions += times * work
        self.stalls += times * latency
        self.code += work
        return registers + max((self.visit(inner, columns, times, not loop) for inner in own.inner), default=0)

    def traffic(self, access: Access, count: int, columns: dict[Axis, int]) -> tuple[float, float, float]:
        """A thread's requests, a warp's cache lines, and the block's bytes."""
        tiling, row, kind = self.tiling, self.launch.row, access.buffer.type
        size = DTYPES[kind.dtype].itemsize
        across = min(tiling.lanes, WARP) if not tiling.down else max(1, WARP * tiling.lanes // THREADS)
        elements, length, runs = count * self.elements(access.axes, columns), 1, []
        for dim, p in enumerate(access.pattern):
            stride = size * math.prod(kind.shape[dim + 1 :])
            for axis in [p] if isinstance(p, Axis) else p.axes if isinstance(p, Value) else ():
                if axis is row or columns.get(axis):
                    is_along = (axis is row) == bool(tiling.down)
                    step = stride * (tiling.vector if is_along else 1) if axis is p else LINE
                    runs.append((step, WARP // across if axis is row else across))
                    if is_along and axis is p and stride <= size * count and axis.size % tiling.vector == 0:
                        length = tiling.vector
        if access.pattern[-1:] == (None,) and not access.is_store and kind.shape[-1] % 4 == 0:
            length = max(length, min(count, 4))
        requests = elements / min(length, 16 // size)
        lines = max(math.prod(max(1.0, n * min(step, LINE) / LINE) for step, n in runs), min(length * size, 16) / 8)
        extents = (min(a.size, tiling.rows if a is row else columns.get(a) or 1) for a in access.axes)
        return requests, requests * lines, count * size * math.prod(extents)

    def refusal(self) -> str | None:
        shared = self.target.space("shared")
        limits = {
            "registers": self.registers > min(MAX_REGISTERS, REGISTERS / THREADS / self.tiling.groups - 8),
            "shared memory": self.shared > (shared.bytes if shared else 0),
            "code": self.code > MAX_CODE,
            "terms in one accumulator": self.terms > MAX_TERMS,
            "blocks": self.tiling.blocks(self.launch) >= 2**31,
        }
        return next((name for name, is_over in limits.items() if is_over), None)

    def seconds(self) -> float:
        tiling, target, blocks = self.tiling, self.target, self.tiling.blocks(self.launch)
        main, cache, shared = target.spaces[0], target.space("last_level") or target.spaces[0], target.spaces[-1]
        cycle = target.cores * THREADS / target.map_rate
        at_once = max(1, int(min(16, REGISTERS / THREADS / tiling.groups / self.registers, shared.bytes / self.shared)))
        turns = ceil_div(blocks, int(target.cores))  # blocks on the busiest multiprocessor
        groups = turns * tiling.groups
        memory = self.fed * blocks / cache.bandwidth
        for buffer, size in self.moved.items():
            total = size * blocks * tiling.groups
            once = min(total, buffer.type.bytes)
            # What is read again comes from a cache if the running blocks have not pushed it out.
            is_cached = once / max(1, turns / at_once) < cache.bytes * target.cores
            again = cache.bandwidth * 2 if is_cached or total > 8 * once else main.bandwidth
            memory += max(target.traffic(buffer.type.bytes) * once / buffer.type.bytes, 0) + (total - once) / again
        matrix = self.flops * target.cores / MATRIX_SHARE
        busy = [memory, groups * self.instructions * cycle, groups * 4 * self.lines * cycle, groups * matrix]
        alone = (1.5 * self.instructions + self.stalls + MEMORY_LATENCY) * cycle + matrix
        busy.append(alone * ceil_div(turns, at_once))
        others: list[float] = [2 * points(feed.axes) * DTYPES[feed.value.dtype].itemsize for feed in self.copied]
        others += [2 * self.partial_bytes] if self.partial_bytes else []
        overlapped = sum(time**3 for time in busy) ** (1 / 3)
        return target.launch + overlapped + sum(target.launch + target.traffic(size) for size in others)


def band_share(low: int | None, high: int | None, axis: Axis, row: Axis) -> float:
    """The share of the axis that a row sees, on average."""
    rows = [(k + 0.5) * row.size / 8 for k in range(8)]
    seen = lambda at: (
        min(axis.size, math.inf if high is None else at + high + 1) - max(0, 0 if low is None else at + low)
    )
    return sum(max(0, seen(at)) for at in rows) / 8 / axis.size
