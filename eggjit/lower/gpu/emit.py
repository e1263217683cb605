"""From a launch's loops to a Pallas kernel."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from eggjit.ir import DTYPES, OPS, Type
from eggjit.ir.contraction import neutral
from eggjit.ir.types import DTYPE_NAMES
from eggjit.lower.gpu import feeds, matrix
from eggjit.lower.gpu.graph import Result, is_partial_dot, unwidened, values_of
from eggjit.lower.gpu.launches import Launch
from eggjit.lower.gpu.loops import Loop, Step, band_of
from eggjit.lower.gpu.maps import Maps, constant, ptx
from eggjit.lower.gpu.shortcuts import EXTREMES
from eggjit.lower.gpu.tiles import COLUMNS, ROWS, Place, Shape, Span, Tile, Tiles, joined
from eggjit.lower.gpu.tiling import Tiling, ceil_div
from eggjit.lower.gpu.trips import Stretch, banded_stretches, clipped, plain_stretches
from eggjit.lower.kernel import Axis, Buffer, Value

REDUCERS: dict[str, Any] = {
    "add": jnp.sum,
    "maximum": jnp.max,
    "minimum": jnp.min,
    "bit_or": jnp.any,
    "bit_and": jnp.all,
}
PART = Axis("part", 0)  # stands for a block's place among those that share a reduction


class Output(NamedTuple):
    """An array that a launch writes. With `op`, its leading dimensions hold partial results for XLA to fold."""

    type: Type
    op: str | None = None


def emit(
    launch: Launch, steps: list[Step], tiling: Tiling, exact: bool, arrays: Mapping[Buffer, Any], interpret: Any
) -> dict[Buffer, Any]:
    rings, slots = feeds.rings(steps, launch, tiling), feeds.slots(steps, launch, tiling)
    loaded = [x.attrs[0] for x in values_of(launch.stores) if x.op == "load"]
    inputs: dict[Any, Any] = {buffer: arrays[buffer] for buffer in loaded}
    for feed, slot in {feed: slot for ring in rings.values() for feed, slot in ring.items()}.items():
        inputs[feed] = matrix.feed_array(feed, arrays, slot.shape[1:])
    outputs = outputs_of(launch, tiling)
    scratch: dict[Any, Any] = {slot: matrix.allocation(slot, slots) for slot in slots}
    for key, ring in rings.items():
        count = next(iter(ring.values())).shape[0]
        scratch[key] = [plgpu.Barrier(num_arrivals=n, num_barriers=count) for n in (len(ring), tiling.groups)]

    def eggjit_kernel(*refs: Any) -> None:
        tiles = Tiles(tiling, bool(interpret))
        Emitter(launch, steps, tiling, Maps(tiles, exact), dict(zip([*inputs, *outputs, *scratch], refs))).block()

    # The interpreter stores whole tiles, so it needs a margin.
    margins = {launch.row: tiling.rows * tiling.groups * tiling.repeat}
    margin = lambda p: margins.get(p) or tiling.width(p, launch) if interpret and isinstance(p, Axis) else 0
    types = []
    for buffer, (kind, _) in outputs.items():
        index = next(result.index for result in launch.stores if result.buffer is buffer)
        extra = [0] * (len(kind.shape) - len(index)) + [0 if p in launch.batch else margin(p) for p in index]
        types.append(jax.ShapeDtypeStruct(tuple(map(int.__add__, kind.shape, extra)), DTYPES[kind.dtype]))
    results = plgpu.kernel(
        eggjit_kernel,
        out_type=types,
        scratch_types=list(scratch.values()),
        grid=(tiling.blocks(launch),),
        grid_names=("block",),
        num_threads=tiling.groups,
        thread_name="group",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret,
    )(*inputs.values())
    finished = {}
    for (buffer, (kind, op)), array in zip(outputs.items(), results):
        array = array[tuple(map(slice, kind.shape))]
        if op:
            array = REDUCERS[op](array, tuple(range(array.ndim - len(buffer.type.shape))))
        finished[buffer] = array.astype(DTYPES[buffer.type.dtype])
    return finished


def outputs_of(launch: Launch, tiling: Tiling) -> dict[Buffer, Output]:
    parts = lambda result, op, *sizes: Output(Type(sizes + result.buffer.type.shape, result.value.dtype), op)
    rows = tiling.row_blocks(launch) * tiling.groups * tiling.rows
    return {
        r.buffer: parts(r, r.value.attrs[0], tiling.split) if tiling.split > 1 else Output(r.buffer.type)
        for r in launch.results
    } | {
        result.buffer: parts(result, op, *(rows if axis is launch.row else axis.size for axis in over))
        for result, op, over in launch.crossings
    }


class Scope(NamedTuple):
    places: dict[Axis, Place]
    values: dict[Value, Any]
    arrived: Mapping[feeds.Feed, Any] = {}


class Emitter:
    def __init__(self, launch: Launch, steps: list[Step], tiling: Tiling, maps: Maps, refs: dict[Any, Any]):
        self.launch, self.steps, self.tiling, self.refs = launch, steps, tiling, refs
        self.maps, self.tiles = maps, maps.tiles
        self.group = lax.axis_index("group") if tiling.groups > 1 else 0
        self.rings, self.staged = feeds.rings(steps, launch, tiling), feeds.staged(steps, launch, tiling)

    def block(self) -> None:
        launch, tiling, left = self.launch, self.tiling, lax.axis_index("block")
        places: dict[Axis, Any] = {axis: self.columns(axis, 0, True) for axis in launch.whole}
        sizes = {launch.row: tiling.row_blocks(launch), PART: tiling.split} | {a: a.size for a in launch.batch[::-1]}
        for axis, size in sizes.items():
            left, places[axis] = lax.div(left, size), Tile(lax.rem(left, size))
        block, height = places[launch.row].array, tiling.rows * tiling.groups
        bands = [band_of(step, launch.row) for step in self.steps if isinstance(step, Loop)]
        if any(band and band.low is None for band in bands):  # the last rows have most to do, so they start first
            block = tiling.row_blocks(launch) - 1 - block

        def rows(tile: Any, size: int) -> Span:
            is_ragged = size % (height * tiling.repeat) > 0
            return Span(tile * height + self.group * tiling.rows, ROWS, tiling.rows, size, is_ragged)

        def store_part(crossing: Any, tile: Tile, own: dict[Axis, Place]) -> None:
            self.store(crossing.result._replace(index=crossing.over + crossing.result.index), tile, own)

        def turn(count: Any, totals: list[Any]) -> list[Any]:
            scope = Scope(places | {launch.row: rows(block * tiling.repeat + count, launch.row.size)}, {})
            ring = self.ring(self.steps, scope, None, 0, 1)
            with ring(0) as arrived:
                self.run(self.steps, scope._replace(arrived=arrived))
            for crossing in launch.crossings:
                if crossing not in summed:
                    store_part(crossing, scope.values[crossing.result.value], scope.places)
            terms = (self.masked(scope.values[c.result.value], scope.places[launch.row], c.op) for c in summed)
            return [self.maps(c.op, Tile(x, tuple(s)), t).array for c, s, x, t in zip(summed, shapes, totals, terms)]

        summed = [crossing for crossing in launch.crossings if launch.row in crossing.over]
        shapes = [{ROWS: tiling.rows} | self.shape(c.result.value.axes - {launch.row}, places) for c in summed]
        totals = [self.start(c.op, c.result.value.dtype, shape) for c, shape in zip(summed, shapes)]
        for crossing, shape, total in zip(summed, shapes, repeated(0, tiling.repeat, turn, totals)):
            store_part(crossing, Tile(total, tuple(shape)), places | {launch.row: rows(block, 0)})

    def run(self, steps: Sequence[Step], scope: Scope, peaks: Any = None) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self.loop(step, scope, steps is self.steps)
            elif isinstance(step, Result):
                result = step._replace(index=(PART, *step.index)) if self.tiling.split > 1 else step
                self.store(result, scope.values[step.value], scope.places)
            elif step.op == "peak":
                scope.values[step] = peaks(step)
            elif step not in scope.values:
                scope.values[step] = self.compute(step, scope)

    def compute(self, value: Value, scope: Scope) -> Any:
        args = [scope.values[arg] for arg in value.args]
        if value.op == "index":
            return self.tiles.positions(scope.places[value.attrs[0]])
        if value.op == "load":
            at = lambda p: p if isinstance(p, int) else scope.places[p] if isinstance(p, Axis) else scope.values[p]
            return self.tiles.load(self.refs[value.attrs[0]], list(map(at, value.attrs[1])))
        if value.op == "operand":
            return self.operand(value, args[0], scope)
        if value.op != "dot":
            return self.maps.compute(value, args)
        feed = feeds.feed_of(value)
        b = scope.arrived[feed] if feed.axes[-2] is value.attrs[1] else scope.arrived[feed].transpose((1, 0))
        product = partial(matrix.multiply, self.tiles, args[0], b)
        return product if value.attrs[3] else product()  # a loop passes its total in

    def operand(self, value: Value, x: Tile, scope: Scope) -> Any:
        axis, is_rounded = value.attrs
        x = self.masked(x, scope.places[axis], "add")
        if value not in self.staged:
            return x.array
        if is_rounded:
            x = self.tiles.instruction(ptx("cvt.rna.tf32.f32"), lambda x: lax.reduce_precision(x, 8, 10), x)
        ref = self.refs[self.staged[value]].at[self.group]
        ref[...] = x.array
        plgpu.commit_smem()
        return ref

    def store(self, result: Result, tile: Tile, places: Mapping[Axis, Place]) -> None:
        ref = self.refs[result.buffer]
        index = [places[p] if isinstance(p, Axis) else p for p in result.index]
        self.tiles.store(ref, index, self.maps.convert(tile, ref.dtype))  # type: ignore[arg-type]

    def loop(self, loop: Loop, outer: Scope, is_top: bool) -> None:
        axis, maps = loop.axis, self.maps
        width = self.tiling.width(axis, self.launch) if loop.is_tiled else 1
        stretches = self.stretches(loop, outer, width, is_top)
        # The values of a loop with one trip stay in registers for later passes, unless it hides an outer loop's.
        is_whole = loop.is_tiled and width >= axis.size and not isinstance(outer.places.get(axis), Tile)
        ring = self.ring(loop.steps, outer, axis, stretches[0].start, stretches[-1].stop, width)

        # Each thread folds its own columns, and the threads' totals meet once, after the loop.
        peaks = {unwidened(x.args[0]): x for x in loop.steps if isinstance(x, Value) and x.op == "peak"}
        maxima = {x: unwidened(x.args[0]) for x in loop.folds if x.attrs[0] == "maximum"}
        tops = {x: peaks[term] for x, term in maxima.items() if term in peaks}
        positions = {x: extreme_of(x, loop) for x in loop.folds if x.attrs[0] in EXTREMES}
        folds = list(dict.fromkeys([*(x for x in loop.folds if x not in tops), *positions.values()]))
        by_thread = [x for x in folds if loop.is_tiled and not is_partial_dot(x.args[0])]
        shapes = {x: self.shape(x.axes - {axis}, outer.places) for x in (*peaks.values(), *folds)}
        shapes |= {x: {ROWS: self.tiling.rows, COLUMNS: self.tiling.unit} for x in by_thread}
        # A position counts as a sum, so that it starts at 0.
        op_of = lambda x: "maximum" if x.op == "peak" else "add" if x in positions else x.attrs[0]
        opened = lambda arrays: {x: Tile(array, tuple(shapes[x])) for x, array in zip(shapes, arrays)}

        def trip(stretch: Stretch, count: Any, arrays: list[Any]) -> list[Any]:
            place = self.columns(axis, count * width, stretch.is_edge) if loop.is_tiled else Tile(jnp.int32(count))
            values = outer.values if is_whole else {x: t for x, t in outer.values.items() if axis not in x.axes}
            values.update({test: constant(answer, bool) for test, answer in stretch.answers.items()})
            totals, decays = opened(arrays), {}

            def advance(peak: Value) -> Tile:
                x, before = self.masked(values[peak.args[0]], place, "maximum"), totals[peak]
                x = self.across("maximum", x) if loop.is_tiled else x
                totals[peak] = maps("maximum", before, x)
                zero = constant(0, x.array.dtype)
                old, new = (maps("select", maps("is_finite", t), t, zero) for t in (before, totals[peak]))
                gap = maps("sub", *(maps.convert(t, np.float32) for t in (old, new)))
                decays[peak] = maps.quick_exp(maps("minimum", gap, constant(0, np.float32)), peak.attrs[1])
                return new

            with ring(count) as arrived:
                self.run(loop.steps, Scope(outer.places | {axis: place}, values, arrived), advance)
                for at, top in positions.items():
                    x, here = self.masked(values[top.args[0]], place, op_of(top)), self.tiles.positions(place)
                    terms = x, Tile(self.tiles.spread(here, x.shape), x.dims)
                    for x, here in zip(*map(self.pieces, terms)) if loop.is_tiled else [terms]:
                        before, totals[top] = totals[top], maps(op_of(top), totals[top], x)
                        is_kept = holds(maps, before, totals[top])
                        totals[at] = maps("select", is_kept, totals[at], here)
                for fold in (x for x in folds if x not in positions and x not in positions.values()):
                    term, total, op = values[fold.args[0]], totals[fold], op_of(fold)
                    if len(fold.args) > 1 and not is_whole:
                        total = maps("mul", total, decays[fold.args[1]])
                    if is_partial_dot(fold.args[0]):
                        totals[fold] = term(total)
                    else:
                        parts = self.pieces(self.masked(term, place, op)) if loop.is_tiled else [term]
                        totals[fold] = reduce(partial(maps, op), parts, total)
            return [totals[x].array for x in shapes]

        arrays = [self.start(op_of(x), x.dtype, shape) for x, shape in shapes.items()]
        for stretch in stretches:
            arrays = repeated(stretch.start, stretch.stop, partial(trip, stretch), arrays)
        totals = opened(arrays)
        for x in sorted(folds, key=positions.__contains__):
            total = totals[x]
            if x in positions:
                is_best = holds(maps, totals[positions[x]], outer.values[positions[x]])
                total = maps("select", is_best, total, constant(axis.size, np.int32))
            outer.values[x] = self.across("minimum" if x in positions else op_of(x), total) if x in by_thread else total
        outer.values.update({x: maps.convert(totals[peak], DTYPES[x.dtype]) for x, peak in tops.items()})

    def stretches(self, loop: Loop, scope: Scope, width: int, is_top: bool) -> list[Stretch]:
        trips, tiling = ceil_div(loop.axis.size, width), self.tiling
        if is_top and tiling.split > 1:
            share = ceil_div(trips, tiling.split)
            start = clipped(self.tiles.positions(scope.places[PART]).array * share, 0, trips)
            return plain_stretches(start, clipped(start + share, 0, trips), loop.axis.size, width)
        if trips > 1 and (band := band_of(loop, self.launch.row)):
            first = scope.places[band.row].start  # type: ignore[union-attr]
            block = first - self.group * tiling.rows, tiling.rows * tiling.groups
            return banded_stretches(loop, band, width, block, (first, tiling.rows))
        return plain_stretches(0, trips, loop.axis.size, width)

    def ring(self, steps: Sequence[Step], scope: Scope, axis: Any, start: Any, stop: Any, width: int = 1) -> Any:
        """Starts the steps' feeds. Returns what gives each trip its tiles."""
        if id(steps) not in self.rings:
            return lambda _: contextlib.nullcontext({})
        own = self.rings[id(steps)]
        tiles, sources = {feed: self.refs[own[feed]] for feed in own}, {feed: self.refs[feed] for feed in own}
        full, free = self.refs[id(steps)]
        ring = matrix.Ring(tiles, sources, full, free, self.group == 0, self.tiling.groups > 1)
        fixed = {a: p.start if isinstance(p, Span) else self.tiles.positions(p).array for a, p in scope.places.items()}
        starts = lambda count: fixed | {axis: (start + count) * width}
        ring.fill(stop - start, starts)
        return lambda trip: ring.trip(trip - start, stop - start, starts)

    def columns(self, axis: Axis, start: Any, is_edge: bool) -> Span:
        width = self.tiling.width(axis, self.launch)
        return Span(start, COLUMNS, width, axis.size, is_edge and axis.size % width > 0)

    def shape(self, axes: frozenset[Axis], places: Mapping[Axis, Place]) -> Shape:
        """With rows always, since a reduction's result has them."""
        return {ROWS: self.tiling.rows} | joined(*(places[axis] for axis in axes))

    def start(self, op: str, dtype: str, shape: Shape) -> Any:
        return self.tiles.spread(constant(neutral(op, dtype), DTYPES[dtype]), shape)

    def masked(self, x: Tile, place: Place, op: str) -> Tile:
        """A term with all its positions along `place`. Those past the edge are neutral for `op`."""
        if not isinstance(place, Span):
            return x
        if place.is_ragged:
            is_inside = self.maps("lt", self.tiles.positions(place), constant(place.size, np.int32))
            x = self.maps("select", is_inside, x, constant(neutral(op, DTYPE_NAMES[x.array.dtype]), x.array.dtype))
        shape = {ROWS: self.tiling.rows} | joined(x, place)
        return Tile(self.tiles.spread(x, shape), tuple(shape))

    def pieces(self, x: Tile) -> Iterator[Tile]:
        unit = self.tiling.unit
        return (Tile(x.array[:, start : start + unit], x.dims) for start in range(0, x.array.shape[1], unit))

    def across(self, op: str, x: Tile) -> Tile:
        """Folds each row."""
        if x.array.dtype == np.bool_:
            counts = self.maps.convert(x, np.int32)
            return self.maps.convert(self.across("maximum" if op == "bit_or" else "minimum", counts), bool)
        return Tile(OPS[REDUCTIONS[op]].lower([x.array], (COLUMNS,)), (ROWS,))


REDUCTIONS = {"add": "reduce_sum", "maximum": "reduce_max", "minimum": "reduce_min"}


def extreme_of(position: Value, loop: Loop) -> Value:
    """The fold that an argmin or argmax follows. It is the loop's own if that needs the extreme too."""
    (x,), attrs = position.args, (EXTREMES[position.attrs[0]], *position.attrs[1:])
    own = (fold for fold in loop.folds if (fold.args, fold.attrs) == (position.args, attrs))
    return next(own, Value("reduce", (x,), attrs, x.dtype, position.axes))


def holds(maps: Maps, x: Tile, extreme: Tile) -> Tile:
    return maps("bit_or", maps("eq", x, extreme), maps("ne", x, x))


def repeated(start: Any, stop: Any, body: Any, state: list[Any]) -> list[Any]:
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= 1:
        return body(start, state) if start < stop else state
    return lax.fori_loop(start, stop, body, state)
