"""Proposes settings for a kernel, and estimates the time of each on the nominal machine."""

import math
from collections.abc import Iterator
from itertools import takewhile

from eggjit.lower.cpu import tuning
from eggjit.lower.cpu.loops import Plan, Planner, sources
from eggjit.lower.cpu.nests import nests_of
from eggjit.lower.cpu.tiling import Settings, Tiling, bands_of, ceil_div, item_bytes, round_up
from eggjit.lower.kernel import Axis, Buffer, Index, Kernel, Schedule, Unsupported, axes_of, points
from eggjit.targets import Target

LANES = tuning.NOMINAL.vector_bytes // 4


def layouts(kernel: Kernel, target: Target, exact: bool) -> Iterator[Settings]:
    """Both layouts, for the last row axis and for the longest, each with its likely best tiles."""
    rows, skip = kernel.rows, int(not exact and bool(bands_of(kernel)))
    is_flat = all(axis in rows for stage in nests_of(kernel) for nest in stage.walk() for axis in nest.axes)
    for axis in dict.fromkeys([len(rows) - 1, max(reversed(range(len(rows))), key=lambda k: rows[k].size)]):
        for across in (1,) if is_flat else (0, 1) if rows[axis].size >= 4 else (0,):
            settings = Settings(axis, 1, across, 1, skip)
            yield from (settings._replace(tile=tile) for tile in tile_sizes(Tiling(kernel, settings), target))


def tile_sizes(row: Tiling, target: Target) -> Iterator[int]:
    """`row` has tiles of one row. A matrix product may do better on more rows than the cache holds."""
    nests, size, across = row.nests, row.axis.size, row.settings.across
    loads = [load for stage in nests for nest in stage.walk() for load in nest.loads]
    places = [load.attrs for load in loads] + [store[:2] for nest in nests for store in nest.stores]
    is_adjacent = any(
        not buffer.rows and row.unit_axis(buffer, index) is row.axis and not axes_of(index).issubset(row.kernel.rows)
        for buffer, index in places
    )
    has_product = any(nest.has_product for nest in nests)
    fills_vectors = across or (is_adjacent and has_product)
    if fills_vectors:
        tile, least = tuning.STREAM_TILE if is_adjacent and not has_product else tuning.ACROSS_TILE, LANES
    else:
        tile, least = tuning.PRODUCT_TILE if has_product else tuning.ALONG_TILE, 1
    work = row.row_work / LANES
    while tile * work < tuning.TILE_WORK and tile < tuning.MAX_TILE:
        tile *= 2
    cache = min(space.bytes for space in target.spaces)
    held = max((row.layout(b)[1] * item_bytes(b) for b in row.kernel.scratch if row.axis in b.rows), default=0)
    is_scarce = lambda: ceil_div(size, tile) * points(row.outer) < tuning.MIN_TILES and tile * work > tuning.TASK_WORK
    while tile >= 2 * least and is_scarce():
        tile //= 2
    roomy = tile
    while tile >= 2 * least and tile * held > cache:
        tile //= 2
    for rows in dict.fromkeys([tile, roomy] if has_product else [tile]):
        # Tiles of even size leave the last one little to repeat.
        multiple = next(m for m in (tuning.ACROSS_TILE if fills_vectors else 12, LANES, 4, 1) if rows % m == 0)
        yield min(round_up(ceil_div(size, ceil_div(size, rows)), multiple), size)


def estimated(kernel: Kernel, settings: Settings, target: Target) -> Schedule:
    """Fills in the number of chunks."""
    tiling = Tiling(kernel, settings)
    plans = Planner(tiling, tuning.NOMINAL, thorough=False).stages()
    if sum(map(tiling.bytes, (*kernel.scratch, *tiling.packs.values()))) > tuning.MAX_SCRATCH:
        raise Unsupported(f"a tile needs over {tuning.MAX_SCRATCH >> 20} MiB of scratch")
    slot = LANES / target.map_rate  # with every core at work
    computing = tiling.count * (tuning.TILE + sum(plan.slots for plan in plans)) * slot
    computing = max(computing, tuning.LIBRARY_LEAD * product_flops(tiling, plans) / target.matmul_rate)
    moving = traffic(tiling, plans, target)
    busy = max(computing, moving) + tuning.OVERLAP * min(computing, moving)

    groups = points(tiling.private)
    most = min((tiling.tiles - tiling.is_ragged) * points(tiling.shared), ceil_div(tuning.MAX_TASKS, groups))
    chunks = min(most, math.ceil(busy / slot / tuning.TASK_WORK / groups))
    if partial := sum(
        tuning.PARTIAL_PASSES * target.traffic(max(buffer.type.bytes, tuning.LINE)) for buffer in tiling.partials
    ):
        needed = math.ceil(target.cores * (2 if tiling.bands else 1) / groups)  # under a mask they are uneven
        affordable = max(int(tuning.PARTIAL_SHARE * busy / partial), needed)
        fitting = max(tuning.PARTIAL_BYTES // sum(buffer.type.bytes for buffer in tiling.partials), tuning.FEW_PARTIALS)
        chunks = min(chunks, affordable, fitting, tuning.MAX_PARTIALS)
        chunks = 1 << chunks.bit_length() - 1
        busy += (chunks > 1) * (chunks * partial + target.launch * len(tiling.partials))
    tasks = chunks * groups
    together = busy * target.cores * math.ceil(tasks / target.cores) / tasks + tuning.WORKER_WORK * slot
    return Schedule(settings._replace(chunks=chunks)._asdict(), target.launch + min(busy * target.cores, together))


def product_flops(tiling: Tiling, plans: list[Plan]) -> float:
    nests = [p.nest for plan in plans for p in plan.walk() if p.nest.is_product]
    spans = [(nest, frozenset().union(*(load.axes for load in nest.loads))) for nest in nests]
    return tiling.count * sum(2 * math.prod(map(tiling.extent, axes)) * nest.element_bytes / 4 for nest, axes in spans)


def traffic(tiling: Tiling, plans: list[Plan], target: Target) -> float:
    """Seconds for each array to pass through once, or for the stages to read a tile from the cache that holds it."""
    arrays, packs = {*tiling.kernel.inputs, *tiling.kernel.outputs}, tiling.packs.values()
    parts: dict[Buffer, tuple[float, float]] = {}
    passes = 0.0
    for plan in plans:
        places = [(buffer, load.attrs[1]) for load, buffer in sources(tiling, plan)]
        found = {b: footprint(tiling, b, index) for b, index in places + [store[:2] for store in plan.nest.stores]}
        parts |= {b: max(part, parts.get(b, part)) for b, part in found.items() if b in arrays}
        passes += sum(size for size, _ in found.values())
        if sum(map(tiling.bytes, packs)) > target.spaces[-1].bytes:  # then they come again for each register tile
            passes += sum(tiling.bytes(b) * (sweeps(tiling, plan, index) - 1) for b, index in places if b in packs)
    once = 0.0
    for buffer, (size, run) in parts.items():
        whole = max(buffer.type.bytes, 1)
        once += target.traffic(whole) * min(size * tiling.count / whole, 1) * (1 + tuning.SHORT_RUN / run)
    working = tiling.live_bytes + sum(size for size, _ in parts.values())
    space = next((space for space in reversed(target.spaces) if working <= space.bytes), target.spaces[0])
    return max(once, passes * tiling.count / space.bandwidth if working > tuning.FIRST_LEVEL else 0)


def sweeps(tiling: Tiling, plan: Plan, index: Index) -> int:
    around = takewhile(lambda axis: axis not in axes_of(index), plan.order)
    return 1 if plan.split else math.prod(ceil_div(tiling.extent(axis), plan.shape.step(axis)) for axis in around)


def footprint(tiling: Tiling, buffer: Buffer, index: Index) -> tuple[float, float]:
    """The bytes that a tile touches by one access, and how many of them lie together."""
    run, axes = item_bytes(buffer), set(axes_of(index))
    for position, size in zip(index[::-1], buffer.type.shape[::-1]):
        extent = tiling.extent(position) if isinstance(position, Axis) else size if size <= LANES else 1
        run *= extent
        axes.discard(position)  # type: ignore[arg-type]
        if extent < size:
            break
    jumps = math.prod(map(tiling.extent, axes))
    if buffer.rows:
        return min(jumps * run, tiling.bytes(buffer)), math.inf
    is_gather = not all(isinstance(position, Axis | int) for position in index)
    size = min(jumps * max(run, tuning.LINE), buffer.type.bytes)
    if jumps > 1 and not is_gather and tiling.axis is index[-1] and tiling.axis.size * item_bytes(buffer) % tuning.LINE:
        return size, run / 2  # tiles of columns share the lines at their edges
    return size, run if jumps > 1 or is_gather else math.inf
