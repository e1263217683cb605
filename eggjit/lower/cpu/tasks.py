"""Emits a kernel's task: the tiles of one chunk, and for each of them the stages."""

from typing import NamedTuple

from eggjit.ir import Type
from eggjit.ir.contraction import neutral
from eggjit.lower.cpu import tuning
from eggjit.lower.cpu.builder import Builder, Scalar
from eggjit.lower.cpu.loops import Plan, Planner, Shape, sources
from eggjit.lower.cpu.memory import Memory
from eggjit.lower.cpu.nests import Nest
from eggjit.lower.cpu.stages import Emitter, Range, Scope
from eggjit.lower.cpu.tiling import Settings, Tiling, item_bytes, lifetimes, round_up
from eggjit.lower.cpu.tuning import Machine
from eggjit.lower.kernel import Axis, Buffer, Kernel, Store, Value, points


class Code(NamedTuple):
    module: str
    tasks: int
    scratch_bytes: int
    results: list[Type]
    combines: list[str | None]  # for a result that holds one partial for each chunk, the op that folds them
    slots: float


def generate(kernel: Kernel, settings: Settings, machine: Machine) -> Code:
    tiling, b = Tiling(kernel, settings), Builder()
    planner = Planner(tiling, machine, thorough=True)
    plans, chunks = planner.stages(), settings.chunks
    offsets, scratch_bytes = allocated(tiling, plans)
    tasks = chunks * points(tiling.private)

    # Tasks start in order, so under a causal mask the long ones should come first.
    is_growing = any(band.low is None for band in tiling.bands.values())
    task = b.scalar("sub", tasks - 1, "%task") if is_growing else "%task"
    corner, chunk = unravelled(b, task, tiling.private)
    memories: dict[Buffer, Memory] = {}
    for k, buffer in enumerate(kernel.inputs + kernel.outputs):
        pointer = b.assign("load ptr, ptr " + b.assign(f"getelementptr ptr, ptr %buffers, i64 {k}"))
        memories[buffer] = Memory(pointer, buffer.type.dtype)
        if store := tiling.partials.get(buffer):
            dtype = store.value.dtype
            memories[buffer] = Memory(b.advanced(pointer, dtype, b.scalar("mul", chunk, buffer.type.size)), dtype)
            index = tuple(p if p in corner else Axis("k", size) for p, size in zip(store.index, buffer.type.shape))
            Emitter(b, tiling, memories, {}).stage(
                filling(planner, store._replace(index=index)), Scope({}, corner, {}, {})
            )

    with b.loop(first_tile(b, tiling, chunk), first_tile(b, tiling, b.scalar("add", chunk, 1))) as number:
        corner = corner | unravelled(b, b.scalar("udiv", number, tiling.tiles), tiling.shared)[0]
        unseen = b.scalar("mul", b.scalar("urem", number, tiling.tiles), tiling.tile)
        start = b.scalar("smin", unseen, tiling.axis.size - tiling.tile) if tiling.is_ragged else unseen
        rows = Range(start, b.scalar("add", start, tiling.tile), tiling.tile, tiling.tile)
        ranges = {axis: band_range(b, tiling, plans, axis, corner, rows) for axis in tiling.bands}
        for buffer, offset in offsets.items():
            stride = sum(stride for row, stride in zip(buffer.rows, tiling.layout(buffer)[0]) if row is tiling.axis)
            before = b.scalar("sub", offset, b.scalar("mul", start, stride * item_bytes(buffer)))
            memories[buffer] = Memory(b.advanced("%scratch", "i8", before), buffer.type.dtype)
        emitter = Emitter(b, tiling, memories, ranges)
        for plan in plans:
            own = rows
            if tiling.is_crossing(plan.nest) and tiling.is_ragged:
                is_needed = any(store.buffer in offsets for store in plan.nest.stores)
                can_skip = plan.shape.step(tiling.axis) == 1 and not is_needed
                own = rows._replace(start=unseen, grain=1) if can_skip else rows._replace(unseen=unseen)
            scope = Scope(ranges | {tiling.axis: own}, corner, {}, {})
            for store in plan.nest.stores:
                if plan.split and store.combine and store.buffer not in tiling.partials:
                    emitter.stage(filling(planner, store), scope)
            emitter.stage(plan, scope)

    results, combines = [], []
    for buffer in kernel.outputs:
        store = tiling.partials.get(buffer)
        results.append(Type((chunks, *buffer.type.shape), store.value.dtype) if store else buffer.type)
        combines.append(store.combine if store else None)
    return Code(b.module(), tasks, scratch_bytes, results, combines, tiling.count * sum(plan.slots for plan in plans))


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
    (row, low, high), grain = tiling.bands[axis], tuning.BAND_GRAIN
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
