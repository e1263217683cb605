"""Emits the loops of one stage.

A loop whose step does not divide its range shifts its last iteration back. What the overlap stores again is the
same, and what it would fold again is masked.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple

from eggjit.ir.contraction import neutral
from eggjit.lower.cpu import tuning
from eggjit.lower.cpu.builder import FLOATS, Builder, Vector
from eggjit.lower.cpu.elementwise import apply, fold, running_extreme
from eggjit.lower.cpu.loops import Plan, Shape, batch_size
from eggjit.lower.cpu.memory import Memory, Window
from eggjit.lower.cpu.nests import Nest, factors, is_rounded
from eggjit.lower.cpu.scopes import Key, Point, Range, Scope, key, tile_points
from eggjit.lower.cpu.tiling import Tiling, ceil_div
from eggjit.lower.kernel import Axis, Buffer, Index, Value

Loop = tuple[Axis, int]  # and the size of its blocks, or 0 if it is the loop over register tiles
Totals = list[dict[Key, Vector]]  # for each term


class Prefetch(NamedTuple):
    buffer: Buffer
    at: Index
    rows_ahead: int


@dataclass
class Emitter:
    b: Builder
    tiling: Tiling
    machine: tuning.Machine
    memories: dict[Buffer, Memory]
    bands: dict[Axis, Range] = field(default_factory=dict)
    prefetches: dict[Nest, list[Prefetch]] = field(default_factory=dict)

    def stage(self, plan: Plan, scope: Scope) -> None:
        """A crossing or split stage adds to what is in memory."""
        b, nest, shape = self.b, plan.nest, plan.shape
        kept = [axis for axis in plan.order if axis not in nest.reduced]
        blocks = [(plan.order[len(kept)], plan.split)] if plan.split else []
        adds = plan.split or self.tiling.is_crossing(nest)
        with self.loops(plan, scope._replace(values={}), blocks + [(axis, 0) for axis in kept]) as scope:
            for store, totals in zip((store for store in nest.stores if store.combine), self.fold(plan, scope)):
                window = self.window(plan, scope, store.buffer, store.index)
                for point in tile_points(shape, kept):
                    total = totals[key(kept, point)]
                    if adds:
                        old = window.load(point)
                        total = self.folded_in(old, [total], store.combine, self.mask(shape, scope, kept, point))
                    window.store(point, apply(b, "convert", total, attrs=(window.dtype,)))

    @contextmanager
    def loops(self, plan: Plan, scope: Scope, loops: Sequence[Loop]) -> Iterator[Scope]:
        """Before each loop, computes all that does not vary within it."""
        b = self.b
        with ExitStack() as stack:
            for axis, block in loops:
                self.compute(plan, scope, self.ready(plan, scope))
                start, stop, most, grain, unseen = scope.range(axis)
                step = block or plan.shape.step(axis)
                at = start if most == step else stack.enter_context(b.loop(start, stop, step))
                scope = Scope(*map(dict, scope))  # type: ignore[arg-type]
                if block:
                    end = b.scalar("add", at, block)
                    end = b.scalar("smin", end, stop) if grain % block else end
                    scope.ranges[axis] = Range(at, end, block, math.gcd(grain, block), unseen)
                    continue
                is_ragged = grain % step > 0
                scope.corner[axis] = b.scalar("smin", at, b.scalar("sub", stop, step)) if is_ragged else at
                if is_ragged:
                    unseen = at if unseen is None else b.scalar("smax", at, unseen)
                if unseen is not None:
                    scope.unseen[axis] = unseen
            yield scope

    def ready(self, plan: Plan, scope: Scope) -> list[Value]:
        return [v for v in plan.nest.values if v not in scope.values and v.axes <= scope.corner.keys()]

    # Reductions

    def fold(self, plan: Plan, scope: Scope) -> Totals:
        """Runs the reduced loops, if any, and the body. Totals are keyed by the axes that the nest keeps."""
        nest, shape = plan.nest, plan.shape
        kept = list(nest.results[0].axes) if nest.results else [a for a in plan.order if a not in nest.reduced]
        # A long sum gets a fresh accumulator for each block, so that its error grows slowly.
        levels: list[list[Loop]] = [[]]
        length, is_sum = 1, any(is_rounded(*term) for term in nest.terms)
        for axis in (axis for axis in reversed(plan.order) if axis in nest.reduced):
            trips = ceil_div(scope.range(axis).most, shape.step(axis))
            block = max(tuning.SUM_BLOCK, math.isqrt(trips))
            pieces = [(0, block), (block * shape.step(axis), ceil_div(trips, block))]
            for size, count in pieces if is_sum and trips > 2 * block else [(0, trips)]:
                if is_sum and min(length, count) > 1 and length * count > 2 * tuning.SUM_BLOCK:
                    levels, length = [[], *levels], 1
                levels[0].insert(0, (axis, size))
                length *= count
        totals = self.accumulate(plan, scope, levels, kept)
        if shape.vector not in nest.reduced:
            return totals
        return [{at: fold(self.b, op, x) for at, x in total.items()} for total, (_, op) in zip(totals, nest.terms)]

    def accumulate(self, plan: Plan, scope: Scope, levels: list[list[Loop]], kept: list[Axis]) -> Totals:
        b, nest, shape = self.b, plan.nest, plan.shape
        # In a short innermost loop each copy has its own accumulator, so that none waits for another.
        apart = kept + [axis for axis in plan.order if axis in nest.reduced and not (levels[1:] or nest.is_long)]
        slots: Totals = []
        for term, op in nest.terms:
            start = b.constant(neutral(op, term.dtype), term.dtype, shape.lanes)
            slots.append(
                {key(apart, p): start._replace(name=b.variable(start.type)) for p in tile_points(shape, apart)}
            )
            for slot in slots[-1].values():
                b.emit(f"store {start.typed}, ptr {slot.name}")
        read = lambda slot: slot._replace(name=b.assign(f"load {slot.type}, ptr {slot.name}"))

        def update(k: int, at: Key, operands: list[Vector], mask: Vector | None = None) -> None:
            total = self.folded_in(read(slots[k][at]), operands, nest.terms[k][1], mask)
            b.emit(f"store {total.typed}, ptr {slots[k][at].name}")

        with self.loops(plan, scope, levels[0]) as scope:
            if levels[1:]:
                for k, parts in enumerate(self.accumulate(plan, scope, levels[1:], kept)):
                    for at, part in parts.items():
                        update(k, at, [part])
            else:
                for point in self.body(plan, scope):
                    mask = self.mask(shape, scope, [axis for axis in plan.order if axis in nest.reduced], point)
                    for k, (term, op) in enumerate(nest.terms):
                        operands = [b.splat(scope.lookup(x, point), shape.lanes) for x in factors(term, op)]
                        update(k, key(apart, point), operands, mask)
        totals: Totals = []
        for found, (_, op) in zip(slots, nest.terms):
            totals.append({})
            for at, slot in found.items():
                before = totals[-1].get(at[: len(kept)])
                totals[-1][at[: len(kept)]] = self.folded_in(before, [read(slot)], op) if before else read(slot)
        return totals

    def folded_in(self, total: Vector, operands: list[Vector], op: str | None, mask: Vector | None = None) -> Vector:
        """The total with one more term, which is given whole or as two factors."""
        b, operands = self.b, [apply(self.b, "convert", x, attrs=(total.dtype,)) for x in operands]
        assert op
        if op in ("maximum", "minimum") and total.dtype in FLOATS and not self.machine.has_nan_max:
            return running_extreme(b, op, operands[0], total)
        result = apply(b, "fma" if len(operands) == 2 else op, *operands, total)
        return b.select(b.splat(mask, total.lanes), result, total) if mask and op in ("add", "mul") else result

    def mask(self, shape: Shape, scope: Scope, axes: Sequence[Axis], point: Point) -> Vector | None:
        """The lanes that no earlier iteration along these axes has covered. None for all."""
        b, masks, lanes = self.b, [], shape.lanes if shape.vector in axes else 1
        for axis in (axis for axis in axes if axis in scope.unseen):
            overlap = b.spread(b.scalar("sub", scope.unseen[axis], scope.corner[axis]), lanes)
            masks.append(b.compare("sgt", b.ramp(point.get(axis, 0) + 1, axis is shape.vector, lanes), overlap))
        return reduce(partial(b.binary, "and"), masks) if masks else None

    # Values

    def body(self, plan: Plan, scope: Scope) -> Iterator[Point]:
        """Computes the innermost values and makes the plain stores, a few copies at a time. Yields each when done."""
        shape, values = plan.shape, self.ready(plan, scope)
        self.compute(plan, scope, [value for value in values if value in plan.nest.early])
        values = [value for value in values if value not in plan.nest.early]
        stores = [store for store in plan.nest.stores if not store.combine]
        windows = [self.window(plan, scope, store.buffer, store.index) for store in stores]
        points, loads = tile_points(shape, shape.copies), dict[Value, Window]()
        for buffer, index, ahead in self.prefetches.get(plan.nest, ()):
            self.window(plan, scope, buffer, index).prefetch(
                points, ahead * (self.tiling.stride(buffer, index, self.tiling.axis) or 0)
            )
        size = batch_size(plan.nest, shape, self.machine)
        for batch in (points[k : k + size] for k in range(0, len(points), size)):
            self.compute(plan, scope, values, batch, loads)
            for point in batch:
                for store, window in zip(stores, windows):
                    window.store(point, self.b.splat(scope.lookup(store.value, point), window.lanes))
                yield point

    def compute(
        self,
        plan: Plan,
        scope: Scope,
        values: list[Value],
        batch: list[Point] | None = None,
        windows: dict[Value, Window] | None = None,
    ) -> None:
        """Computes values at some points of the register tile, or at all."""
        b, shape, windows = self.b, plan.shape, {} if windows is None else windows
        for value in values:
            done = scope.values.setdefault(value, {})
            points = {key(value.axes, point): point for point in batch or tile_points(shape, value.axes)}
            missing = {at: point for at, point in points.items() if at not in done}
            if not missing:
                continue
            if value.op == "reduce":
                self.reduce(plan.inner[plan.nest.inner[value]], scope)
            elif value.op == "load":
                if value not in windows:
                    buffer = self.tiling.source(plan.nest, value, shape.vector)
                    windows[value] = self.window(plan, scope, buffer, value.attrs[1])
                done |= {at: windows[value].load(point) for at, point in missing.items()}
            else:
                done |= zip(
                    missing, b.interleaved([partial(self.element, shape, scope, value, p) for p in missing.values()])
                )

    def reduce(self, plan: Plan, scope: Scope) -> None:
        nest, free = plan.nest, plan.nest.results[0].axes
        corner = {axis: at for axis, at in scope.corner.items() if axis in free}
        inside = Scope(self.bands, corner, {}, {value: scope.values[value] for value in nest.given})
        for result, totals in zip(nest.results, self.fold(plan, inside)):
            points = tile_points(plan.shape, free)
            scope.values[result] = {key(result.axes, point): totals[key(free, point)] for point in points}

    def element(self, shape: Shape, scope: Scope, value: Value, point: Point) -> Vector:
        b, lanes = self.b, shape.lanes if shape.vector in value.axes else 1
        if value.op == "constant":
            return b.constant(value.attrs[0], value.dtype, 1)
        if value.op == "index":
            (axis,) = value.attrs
            return b.binary("add", b.spread(scope.corner[axis], lanes), b.ramp(point.get(axis, 0), 1, lanes))
        args = [b.splat(scope.lookup(arg, point), lanes) for arg in value.args]
        return apply(b, value.op, *args, attrs=value.attrs)

    def window(self, plan: Plan, scope: Scope, buffer: Buffer, index: Index) -> Window:
        return Window(self.b, self.tiling, buffer, index, self.memories[buffer], plan.shape, scope)
