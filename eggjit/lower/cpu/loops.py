"""Chooses each nest's loop order, vector axis and register tile, by counting instructions."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from eggjit.lower.cpu import tuning
from eggjit.lower.cpu.nests import Nest
from eggjit.lower.cpu.tiling import Tiling, ceil_div
from eggjit.lower.cpu.tuning import Machine
from eggjit.lower.kernel import Axis, Buffer, Index, Store, Value, axes_of, points

SQUARE = 4  # vectors are transposed this many at a time
WOVEN = 8  # up to this stride, an access moves whole vectors and shuffles their lanes


class Shape(NamedTuple):
    """A register tile: vectors along one axis, and copies of the body along any."""

    vector: Axis | None
    lanes: int
    copies: dict[Axis, int]

    @property
    def size(self) -> int:
        return math.prod(self.copies.values())

    @property
    def vectors(self) -> int:
        return self.copies.get(self.vector, 1) if self.vector else 1

    def step(self, axis: Axis) -> int:
        return self.copies.get(axis, 1) * (self.lanes if axis is self.vector else 1)

    def count(self, axes: frozenset[Axis]) -> int:
        count = 1
        for axis, copies in self.copies.items():
            count *= copies if axis in axes else 1
        return count

    def transposes(self, unit: Axis | None) -> bool:
        """Whether a strided access that is contiguous along `unit` can go by squares."""
        return unit in self.copies and self.copies[unit] % SQUARE == 0 and self.lanes % SQUARE == 0


class Plan(NamedTuple):
    nest: Nest
    shape: Shape
    order: tuple[Axis, ...]  # outermost first, and the reduced axes last
    inner: dict[Nest, "Plan"]
    split: int  # if not 0, the first reduced axis goes outermost in blocks of this size, and results add up in memory
    slots: float  # for one run
    size: float  # instructions

    def walk(self) -> Iterator["Plan"]:
        yield self
        for plan in self.inner.values():
            yield from plan.walk()


class Access(NamedTuple):
    axes: frozenset[Axis]
    cost: float  # slots
    unit: Axis | None  # set if it is strided, and could be transposed


class Planner:
    def __init__(self, tiling: Tiling, machine: Machine, thorough: bool):
        self.tiling, self.machine, self.thorough = tiling, machine, thorough
        self.known: dict[tuple[Nest, Axis | None, int], tuple[tuple[Axis, ...], list[Access]]] = {}
        work = tiling.row_work * points(tiling.kernel.rows) * 4 / machine.vector_bytes
        self.instruction_price = tuning.COMPILING + tuning.COMPILING_SHARE * work

    def stages(self) -> list[Plan]:
        """The plan of each stage, after those that pack its inputs."""
        plans, packed = [], set()
        for plan in map(self.best, self.tiling.nests):
            for load, buffer in sources(self.tiling, plan):
                if buffer is not load.attrs[0] and buffer not in packed:
                    packed.add(buffer)
                    plans.append(self.best(self.tiling.packing(buffer)))
            plans.append(plan)
        return plans

    def best(self, nest: Nest) -> Plan:
        tiling, merit = self.tiling, self.merit
        free = [a for a in nest.axes if tiling.extent(a) > 1 and not (nest.in_order and a in nest.reduced)]
        vectors: list[Axis | None] = [*free]
        if not self.thorough and len(free) > 1:
            places = [load.attrs for each in nest.walk() for load in each.loads] + [s[:2] for s in nest.stores]
            likely = {tiling.unit_axis(*place) for place in places} | {tiling.axis if tiling.settings.across else None}
            vectors = [axis for axis in free if axis in likely] or vectors
        if not vectors or nest.inner:
            vectors.append(None)
        best = min((self.first_try(nest, vector, free) for vector in vectors), key=merit)
        if not self.thorough:
            return best
        vector, lanes, _ = best.shape
        partners: list[Axis | None] = [axis for axis in free if axis is not vector]
        shapes = [
            Shape(vector, lanes, {axis: n for axis, n in ((partner, m), (vector, k)) if axis})
            for partner in partners[-2:] or [None]
            for m in (tuning.PARTNER_COPIES if partner else (1,))
            for k in (tuning.VECTOR_COPIES if vector else (1,))
        ]
        fitting = (shape for shape in shapes if all(shape.step(a) <= tiling.extent(a) for a in shape.copies))
        return min([best, *(self.plan(nest, shape) for shape in fitting)], key=merit)

    def merit(self, plan: Plan) -> tuple[bool, float]:
        is_large = (
            plan.size > (tuning.STAGE if plan.inner or plan.nest.is_product else tuning.BODY) and plan.shape.size > 1
        )
        return is_large, plan.slots * self.tiling.count + self.instruction_price * plan.size

    def lanes(self, nest: Nest, vector: Axis | None) -> int:
        if vector is None:
            return 1
        return min(self.machine.vector_bytes // nest.element_bytes, 1 << self.tiling.extent(vector).bit_length() - 1)

    def first_try(self, nest: Nest, vector: Axis | None, free: list[Axis]) -> Plan:
        """A register tile by rule of thumb: good enough to choose the vector axis and to estimate the time."""
        extent, lanes = self.tiling.extent, self.lanes(nest, vector)
        copies = {vector: min(self.machine.registers // 8, extent(vector) // lanes)} if vector else {}
        if others := [axis for axis in free if axis is not vector]:
            accesses = [access for each in nest.walk() for access in self.analysed(each, vector, lanes)[1]]
            innermost = [self.analysed(each, vector, lanes)[0][-1:] for each in nest.walk()][-1]
            hot = [access for access in accesses if not access.axes.isdisjoint(innermost)]
            gain = {a: sum(x.cost for x in hot if a not in x.axes or x.unit is a) for a in others[::-1]}
            partner = max(gain, key=gain.__getitem__)
            wanted = SQUARE if gain[partner] else ceil_div(tuning.CHAINS, math.prod(copies.values()))
            copies = {partner: min(wanted, extent(partner))} | copies
        while self.merit(plan := self.plan(nest, Shape(vector, lanes, copies)))[0]:
            widest = max(reversed(copies), key=copies.__getitem__)
            copies = copies | {widest: copies[widest] // 2}
        return plan

    def analysed(self, nest: Nest, vector: Axis | None, lanes: int) -> tuple[tuple[Axis, ...], list[Access]]:
        """The loop order and the cost of each access, for a vector axis."""
        if (nest, vector, lanes) not in self.known:
            tiling = self.tiling
            places = [(tiling.source(nest, load, vector), load.attrs[1], False) for load in nest.loads]
            places += [(store.buffer, store.index, True) for store in nest.stores]
            if tiling.is_crossing(nest):
                places += [(store.buffer, store.index, False) for store in nest.stores if store.combine]
            accesses = [self.access(*place, vector, lanes) for place in places]
            # A tile's rows go inside if they share the other operand of a product, or a load that is not contiguous.
            shares = nest.has_product or any(x.cost > tuning.STORE and tiling.axis not in x.axes for x in accesses)
            last = tiling.axis if shares and tiling.axis not in nest.reduced else vector
            rank = lambda axis: (axis in nest.reduced, axis is last, axis is vector)
            order = tuple(sorted((axis for axis in nest.axes if axis not in tiling.outer), key=rank))
            self.known[nest, vector, lanes] = order, accesses
        return self.known[nest, vector, lanes]

    def access(self, buffer: Buffer, index: Index, is_store: bool, vector: Axis | None, lanes: int) -> Access:
        stride, axes = self.tiling.stride(buffer, index, vector), axes_of(index)
        if stride in (0, 1):
            return Access(axes, tuning.STORE if is_store else tuning.MOVE, None)
        if woven_offset(self.tiling, buffer, index, vector) is not None:
            return Access(axes, 2 * tuning.MOVE * (stride or 1), None)
        unit = self.tiling.unit_axis(buffer, index) if stride else None
        return Access(axes, lanes * (tuning.SCATTER if is_store else tuning.GATHER), unit)

    def inner_shape(self, nest: Nest, outer: Shape) -> Shape:
        """A nested reduction takes the enclosing vectors if it varies along them. If not, it may have its own."""
        tiling, free = self.tiling, nest.results[0].axes
        copies = {axis: n for axis, n in outer.copies.items() if axis in free}
        if outer.vector in free:
            return Shape(outer.vector, outer.lanes, copies)
        loads = [load.attrs for each in nest.walk() for load in each.loads]
        for axis in () if nest.in_order else nest.axes[::-1]:
            if tiling.extent(axis) > 1 and all(tiling.stride(x, index, axis) in (0, 1) for x, index in loads):
                lanes, wanted = self.lanes(nest, axis), ceil_div(tuning.CHAINS, math.prod(copies.values()))
                return Shape(axis, lanes, copies | {axis: min(wanted, tiling.extent(axis) // lanes)})
        return Shape(None, 1, copies)

    def block(self, nest: Nest, shape: Shape, order: tuple[Axis, ...]) -> int:
        """Long sums go in blocks where several register tiles read the same cache lines, or neighbouring ones."""
        tiling, reduced = self.tiling, [axis for axis in order if axis in nest.reduced]
        if not reduced or nest.results or nest.in_order or nest.inner or shape.vector in nest.reduced:
            return 0
        if all(shape.step(axis) >= tiling.extent(axis) for axis in order if axis not in nest.reduced):
            return 0
        arrays = [tiling.source(nest, x, shape.vector) for x in nest.loads if {reduced[0], shape.vector} <= x.axes]
        large = [array for array in arrays if tiling.bytes(array) > tuning.FIRST_LEVEL]
        is_streamed = any(not array.rows for array in large) and not nest.is_product
        block = tuning.STREAM_BLOCK if is_streamed else tuning.CACHE_BLOCK if large or nest.is_product else 0
        block = block and max(block, math.isqrt(reduced[0].size) // 4)
        block = ceil_div(block, step := shape.step(reduced[0])) * step
        return block if tiling.extent(reduced[0]) >= 2 * block else 0

    def can_add(self, store: Store, vector: Axis | None) -> bool:
        """Whether a fold can keep its running total where its result goes."""
        return (
            store.buffer.type.dtype == store.value.dtype and self.tiling.stride(store.buffer, store.index, vector) == 1
        )

    def plan(self, nest: Nest, shape: Shape) -> Plan:
        tiling, (vector, lanes, _) = self.tiling, shape
        order, accesses = self.analysed(nest, vector, lanes)
        runs, depth, kept = [1.0], len(order), len(order) - len(nest.reduced.intersection(order))
        for axis in order:
            runs.append(runs[-1] * ceil_div(tiling.extent(axis), shape.step(axis)))

        def level(axes: frozenset[Axis]) -> int:
            k = depth
            while k and order[k - 1] not in axes:
                k -= 1
            return k

        # Slots for one iteration of each loop, apart from the loops within it.
        ops, moves, size = [0.0] * (depth + 1), [0.0] * (depth + 1), 0.0
        for axes, (whole, by_lane) in nest.arithmetic.items():
            count = shape.count(axes)
            ops[level(axes)] += count * (whole + by_lane * (lanes if vector in axes else 1))
            size += count * whole
        for axes, cost, unit in accesses:
            count, cost = shape.count(axes), lanes * tuning.SHUFFLED if shape.transposes(unit) else cost
            (moves if cost <= tuning.STORE else ops)[level(axes)] += count * cost
            size += count * min(1 + cost, lanes)
        ragged = [axis for axis in order if tiling.grain(axis) % shape.step(axis)]
        ops[depth] = self.stalled(nest, shape, ops[depth], is_masked=not nest.reduced.isdisjoint(ragged))
        totals = len(nest.terms) * shape.size // shape.count(nest.reduced)
        ops[kept] += totals * (shape.count(nest.reduced) + tuning.LANE_FOLD * (vector in nest.reduced))
        size += totals * (2 if nest.is_long else 2 * shape.count(nest.reduced))

        block = self.block(nest, shape, order)
        if split := block and block * all(self.can_add(store, vector) for store in nest.stores if store.combine):
            runs[kept] *= tiling.extent(order[kept]) / split
            size += tuning.SPLIT_SIZE
        slots = runs[depth] * tuning.ITERATION
        for k in range(depth + 1):
            starting = tuning.LOOP if k < depth and runs[k + 1] > runs[k] else 0
            slots += runs[k] * (max(ops[k], moves[k]) + tuning.OVERLAP * min(ops[k], moves[k]) + starting)
        slots *= 1 + tuning.RAGGED * bool(ragged and not nest.has_product) + tuning.UNBLOCKED * (split < block)
        inner = {child: self.plan(child, self.inner_shape(child, shape)) for child in nest.children}
        for child, plan in inner.items():
            slots, size = slots + runs[level(child.results[0].axes)] * plan.slots, size + plan.size
        return Plan(nest, shape, order, inner, split, slots, size)

    def stalled(self, nest: Nest, shape: Shape, ops: float, is_masked: bool) -> float:
        """The arithmetic of an innermost loop, with what it loses to latency, to masks and to spills."""
        terms, tile = len(nest.terms), shape.size
        batch, each = min(tile, batch_size(nest, shape, self.machine)), ops / tile
        ops *= 1 + tuning.STALL / batch * (each > tuning.LONG_CHAIN)
        ops = max(ops + is_masked * tile * (terms + 1) / 2, tuning.LATENCY * bool(terms))
        if nest.inner:
            return ops
        temporaries = 0 if each <= terms else batch if each <= 2 else 2 * batch
        operands = 1 + shape.vectors * (tile > shape.vectors)
        accumulators = terms * (tile // shape.count(nest.reduced) if nest.is_long else tile)
        return ops + tuning.SPILL * max(accumulators + operands + temporaries - self.machine.registers, 0)


def batch_size(nest: Nest, shape: Shape, machine: Machine) -> int:
    """How many copies of a body have their instructions interleaved. Accumulators leave room for few."""
    room = 0 if nest.is_product else machine.registers // tuning.COPY_REGISTERS // (2 if nest.inner else 1)
    return shape.vectors * max(room // shape.vectors, 1)


def woven_offset(tiling: Tiling, buffer: Buffer, index: Index, vector: Axis | None) -> int | None:
    """For an access such as `x[i, 2]` to a few columns, with vectors along i: the column."""
    if index.count(vector) != 1 or buffer.rows or not 1 < (tiling.stride(buffer, index, vector) or 0) <= WOVEN:
        return None
    columns = list(zip(index, tiling.layout(buffer)[0]))[index.index(vector) + 1 :]
    offsets = [position * stride for position, stride in columns if isinstance(position, int)]
    return sum(offsets) if len(offsets) == len(columns) else None


def sources(tiling: Tiling, plan: Plan) -> list[tuple[Value, Buffer]]:
    """Each load of a stage, and the buffer that serves it."""
    return [(load, tiling.source(p.nest, load, p.shape.vector)) for p in plan.walk() for load in p.nest.loads]
