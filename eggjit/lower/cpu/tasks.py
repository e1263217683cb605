"""Emits a kernel's task: the tiles of one chunk, and for each of them the stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from eggjit.ir import Type
from eggjit.ir.contraction import neutral
from eggjit.lower.cpu import tuning
from eggjit.lower.cpu.builder import Builder, Scalar
from eggjit.lower.cpu.loops import Plan, Planner, Shape, sources
from eggjit.lower.cpu.memory import Memory
from eggjit.lower.cpu.nests import Nest
from eggjit.lower.cpu.scopes import Range, Scope
from eggjit.lower.cpu.stages import Emitter, Prefetch
from eggjit.lower.cpu.tiling import Settings, Tiling, is_whole, item_bytes, lifetimes, round_up
from eggjit.lower.cpu.tuning import Machine
from eggjit.lower.kernel import Axis, Buffer, Index, Kernel, Store, Value, axes_of, points
from eggjit.lower.masks import Floor


class Code(NamedTuple):
    module: str
    tasks: int
    scratch_bytes: int
    results: list[Type]
    combines: list[str | None]  # for a result that holds one partial for each chunk, the op that folds them
    orders: list[tuple[int, ...]]  # the output's dimensions, as each result lays them out
    slots: float


def generate(kernel: Kernel, settings: Settings, machine: Machine) -> Code:
    tiling, b = Tiling(kernel, settings), Builder()
    planner = Planner(tiling, machine, thorough=True)
    plans, tasks = planner.stages(), settings.chunks * points(tiling.private)
    offsets, scratch_bytes = allocated(tiling, plans)
    emitter = Emitter(b, tiling, machine, {}, prefetches=prefetches(tiling, plans))

    # Tasks start in order, so under a causal mask the long ones should come first.
    is_growing = any(band.low is None for band in tiling.bands.values())
    corner, chunk = unravelled(b, b.scalar("sub", tasks - 1, "%task") if is_growing else "%task", tiling.private)
    for k, buffer in enumerate(kernel.inputs + kernel.outputs):
        pointer = b.assign("load ptr, ptr " + b.assign(f"getelementptr ptr, ptr %buffers, i64 {k}"))
        emitter.memories[buffer] = Memory(pointer, buffer.type.dtype)
    for buffer, store in tiling.partials.items():
        start, dtype = b.scalar("mul", chunk, buffer.type.size), store.value.dtype
        emitter.memories[buffer] = Memory(b.advanced(emitter.memories[buffer].pointer, dtype, start), dtype)
        index = tuple(p if p in corner else Axis("k", size) for p, size in zip(store.index, buffer.type.shape))
        emitter.stage(filling(planner, store._replace(index=index)), Scope({}, corner, {}, {}))
    with b.loop(first_tile(b, tiling, chunk), first_tile(b, tiling, b.scalar("add", chunk, 1))) as number:
        corner = corner | unravelled(b, b.scalar("udiv", number, tiling.tiles), tiling.shared)[0]
        emit_tile(emitter, planner, plans, offsets, corner, b.scalar("urem", number, tiling.tiles))

    partials = [tiling.partials.get(buffer) for buffer in kernel.outputs]
    orders = [tiling.orders.get(buffer, tuple(range(len(buffer.type.shape)))) for buffer in kernel.outputs]
    results = [
        Type((settings.chunks, *(buffer.type.shape[dim] for dim in order)), store.value.dtype) if store else buffer.type
        for buffer, store, order in zip(kernel.outputs, partials, orders)
    ]
    combines = [store.combine if store else None for store in partials]
    slots = tiling.count * sum(plan.slots for plan in plans)
    return Code(b.module(), tasks, scratch_bytes, results, combines, orders, slots)


def emit_tile(
    emitter: Emitter,
    planner: Planner,
    plans: list[Plan],
    offsets: dict[Buffer, int],
    corner: dict[Axis, Scalar],
    number: Scalar,
) -> None:
    b, tiling = emitter.b, emitter.tiling
    unseen = b.scalar("mul", number, tiling.tile)
    start = b.scalar("smin", unseen, tiling.axis.size - tiling.tile) if tiling.is_ragged else unseen
    rows = Range(start, b.scalar("add", start, tiling.tile), tiling.tile, tiling.tile)
    emitter.bands = {axis: band_range(b, tiling, plans, axis, corner, rows) for axis in tiling.bands}
    for buffer, offset in offsets.items():
        before = b.scalar("sub", offset, b.scalar("mul", start, tiling.row_stride(buffer) * item_bytes(buffer)))
        emitter.memories[buffer] = Memory(b.advanced("%scratch", "i8", before), buffer.type.dtype)

    def emit_stages(plans: list[Plan]) -> None:
        for plan in plans:
            own = rows
            if tiling.is_crossing(plan.nest) and tiling.is_ragged:  # the rows of the tile before must not count twice
                is_needed = any(store.buffer in offsets for store in plan.nest.stores)
                can_skip = plan.shape.step(tiling.axis) == 1 and not is_needed
                own = rows._replace(start=unseen, grain=1) if can_skip else rows._replace(unseen=unseen)
            scope = Scope(emitter.bands | {tiling.axis: own}, corner, {}, {})
            for store in plan.nest.stores:
                if plan.split and store.combine and store.buffer not in tiling.partials:
                    emitter.stage(filling(planner, store), scope)
            emitter.stage(plan, scope)

    for axis, (*_, floor) in tiling.bands.items():
        ends = [k + 1 for k, p in enumerate(plans) if floor and any(s.buffer is floor.maxima for s in p.nest.stores)]
        if floor and ends:
            with whole_axis_unless_cleared(emitter, axis, floor, rows):
                emit_stages(plans[: ends[0]])
            plans = plans[ends[0] :]
    emit_stages(plans)


@contextmanager
def whole_axis_unless_cleared(emitter: Emitter, axis: Axis, floor: Floor, rows: Range) -> Iterator[None]:
    """Runs the body on the band. If a row does not clear the floor, it and all later stages take the whole axis."""
    b, band, maxima = emitter.b, emitter.bands[axis], emitter.memories[floor.maxima]
    stride = emitter.tiling.row_stride(floor.maxima)
    b.emit(f"store i64 0, ptr {(failed := b.variable('i64'))}")

    def widen_if_failed() -> str:
        flag = b.assign(f"load i64, ptr {failed}")
        start = b.scalar("mul", band.start, b.scalar("sub", 1, flag))
        stop = b.scalar("smax", band.stop, b.scalar("mul", flag, axis.size))
        emitter.bands[axis] = band._replace(start=start, stop=stop)
        return flag

    with b.loop(0, 2) as attempt, b.when(b.assign(f"icmp eq i64 {attempt}, {widen_if_failed()}")):
        yield
        with b.loop(rows.start, rows.stop) as row:
            greatest = b.load(b.advanced(maxima.pointer, maxima.dtype, b.scalar("mul", row, stride)), maxima.dtype, 1)
            with b.when(b.assign(f"bitcast {b.compare('ule', greatest, floor.score / 2).typed} to i1")):
                b.emit(f"store i64 1, ptr {failed}")
    widen_if_failed()


def prefetches(tiling: Tiling, plans: list[Plan]) -> dict[Nest, list[Prefetch]]:
    """Only the first pass over a tile of a large array waits for memory. So another pass fetches it meanwhile."""
    firsts: dict[Buffer, tuple[int, Index]] = {}
    for k, plan in enumerate(plans):
        places = [(buffer, load.attrs[1]) for load, buffer in sources(tiling, plan)]
        for buffer, index in places + [store[:2] for store in plan.nest.stores]:
            is_tile = tiling.axis in index and is_whole(buffer, index)
            if is_tile and not buffer.rows and buffer.type.bytes >= tuning.PREFETCH_FROM:
                firsts.setdefault(buffer, (k, index))
    found: dict[Nest, list[Prefetch]] = {}
    for buffer, (first, index) in firsts.items():
        hosts = [
            (plan.slots / (1 + len(found.get(plan.nest, ()))), k)
            for k, plan in enumerate(plans)
            if k != first and not plan.nest.has_product and {*plan.order} == axes_of(index).difference(tiling.outer)
            if tiling.stride(buffer, index, plan.shape.vector) == 1
        ]
        if hosts:
            k = max(hosts)[1]
            found.setdefault(plans[k].nest, []).append(Prefetch(buffer, index, tiling.tile if k > first else 0))
    return found


def unravelled(b: Builder, number: Scalar, axes: list[Axis]) -> tuple[dict[Axis, Scalar], Scalar]:
    """The point that a number stands for, and what is left of the number."""
    point = {}
    for axis in reversed(axes):
        point[axis], number = b.scalar("urem", number, axis.size), b.scalar("udiv", number, axis.size)
    return point, number


def first_tile(b: Builder, tiling: Tiling, chunk: Scalar) -> Scalar:
    """A shifted tile goes with the one that it overlaps, so that no two tasks store the same element."""
    number = b.scalar("udiv", b.scalar("mul", chunk, tiling.tiles * points(tiling.shared)), tiling.settings.chunks)
    if not tiling.is_ragged:
        return number
    return b.scalar("add", number, b.scalar("udiv", b.scalar("urem", number, tiling.tiles), tiling.tiles - 1))


def band_range(
    b: Builder, tiling: Tiling, plans: list[Plan], axis: Axis, corner: dict[Axis, Scalar], rows: Range
) -> Range:
    """The part of an axis that a tile can see, widened to whole grains and to one step of every loop over it."""
    (row, low, high, _), grain = tiling.bands[axis], tuning.BAND_GRAIN
    first, count = (rows.start, tiling.tile) if row is tiling.axis else (corner[row], 1)
    least = min(round_up(max(p.shape.step(axis) for plan in plans for p in plan.walk()), grain), axis.size)

    def grain_below(offset: int) -> Scalar:
        position = b.scalar("smax", b.scalar("add", first, max(min(offset, 1 << 32), -1 << 32)), 0)
        return b.scalar("mul", b.scalar("udiv", position, grain), grain)

    stop = axis.size if high is None else b.scalar("smax", grain_below(high + count + grain - 1), least)
    stop = b.scalar("smin", stop, axis.size)
    start = 0 if low is None else b.scalar("smin", grain_below(low), b.scalar("sub", stop, least))
    return Range(start, stop, axis.size, tiling.grain(axis))


def filling(planner: Planner, store: Store) -> Plan:
    """A stage that sets what a store folds into to the neutral element."""
    assert store.combine
    start = Value("constant", (), (neutral(store.combine, store.value.dtype),), store.value.dtype, frozenset())
    axes = [position for position in store.index if isinstance(position, Axis)]
    nest, vector = (
        Nest(axes, frozenset(), [Store(store.buffer, store.index, start)]),
        planner.tiling.unit_axis(*store[:2]),
    )
    lanes = planner.lanes(nest, vector)
    return planner.plan(nest, Shape(vector, lanes, {vector: 1}) if vector and lanes > 1 else Shape(None, 1, {}))


def allocated(tiling: Tiling, plans: list[Plan]) -> tuple[dict[Buffer, int], int]:
    """The offset of each scratch buffer, and the size of all. Buffers that are never live together share space."""
    uses = [[buffer for _, buffer in sources(tiling, p)] + [store.buffer for store in p.nest.stores] for p in plans]
    spans = lifetimes(tiling.kernel, uses)
    offsets: dict[Buffer, int] = {}
    for buffer, (first, _) in spans.items():
        live = sorted((other for other in offsets if spans[other][1] >= first), key=offsets.__getitem__)
        ending = (old for old in live if spans[old][1] == first and can_overwrite(tiling, plans[first], old, buffer))
        heirless = [old for old in ending if sum(offsets[other] == offsets[old] for other in live) == 1]
        offset = 0
        for other in live:
            if offset + tiling.bytes(buffer) > offsets[other]:
                offset = max(offset, offsets[other] + tiling.bytes(other))
        offsets[buffer] = offsets[heirless[0]] if heirless else offset
    return offsets, max((offset + tiling.bytes(buffer) for buffer, offset in offsets.items()), default=0)


def can_overwrite(tiling: Tiling, plan: Plan, old: Buffer, new: Buffer) -> bool:
    """Whether a stage reads each element of `old` only where it writes that of `new`, and only once."""
    nest, stores = plan.nest, [store for store in plan.nest.stores if store.buffer is new]
    reads = [load for load, buffer in sources(tiling, plan) if buffer is old]
    return (
        (tiling.layout(old), item_bytes(old)) == (tiling.layout(new), item_bytes(new))
        and [store.combine for store in stores] == [None]
        and all(load.attrs[1] == stores[0].index for load in reads)
        and not any(load in each.loads for each in nest.walk() if each is not nest for load in reads)
        and all(tiling.grain(axis) % plan.shape.step(axis) == 0 for axis in plan.order)
    )
