"""What a kernel's settings mean: its tiles and tasks, and the layout of its scratch."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from eggjit.ir import DTYPES
from eggjit.lower.cpu import tuning
from eggjit.lower.cpu.nests import Nest, nests_of
from eggjit.lower.kernel import Axis, Buffer, Index, Kernel, Position, Store, Value, cone, points
from eggjit.lower.linear import linear
from eggjit.lower.masks import Band, bands

LONG = 16  # elements; a shorter dimension does not fill a vector

bands_of = lru_cache(maxsize=64)(partial(bands, checks_floors=True))


class Settings(NamedTuple):
    axis: int  # which row axis is cut into tiles; the others go one point at a time
    tile: int  # rows
    across: int  # 1 if the tile's rows are adjacent in scratch, 0 if each is in one piece
    chunks: int  # the runs of tiles that tasks take. Each has its own partial results.
    skip: int  # 1 to skip what an index mask hides


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def item_bytes(buffer: Buffer) -> int:
    return DTYPES[buffer.type.dtype].itemsize


class Tiling:
    def __init__(self, kernel: Kernel, settings: Settings):
        self.kernel, self.settings, self.nests = kernel, settings, nests_of(kernel)
        self.axis, self.tile = kernel.rows[settings.axis], settings.tile
        self.bands: dict[Axis, Band] = bands_of(kernel) if settings.skip else {}
        self.outer = [axis for axis in kernel.rows if axis is not self.axis]
        crossing = [nest for nest in self.nests if self.is_crossing(nest)]
        self.partials = {store.buffer: store for nest in crossing for store in nest.stores if store.combine}
        # Tasks that differ on an axis that nothing folds over can share one partial result.
        self.private = [a for a in self.outer if crossing and not any(a in nest.reduced for nest in crossing)]
        self.shared = [axis for axis in self.outer if axis not in self.private]
        self.tiles = ceil_div(self.axis.size, self.tile)  # along the axis; the last is shifted back to fit
        self.is_ragged = self.axis.size % self.tile > 0
        self.count = self.tiles * points(self.outer)
        self.packs: dict[tuple[Buffer, tuple[Axis | None, ...]], Buffer] = {}
        self.layouts: dict[Buffer, tuple[tuple[int, ...], int]] = {}
        self.extents = {axis: self.mean_width(axis, band) for axis, band in self.bands.items()} | {self.axis: self.tile}
        self.orders: dict[Buffer, tuple[int, ...]] = {}  # of the dimensions in memory, where it is not row-major
        self.orders = {buffer: order for buffer, store in self.partials.items() if (order := self.better_order(store))}

    def better_order(self, store: Store) -> tuple[int, ...] | None:
        """A partial product is contiguous along an axis that one of its factors is, so that vectors need no shuffle."""
        loads = [value for value in cone([store.value]) if value.op == "load"] if store.value.op == "product" else []
        units = {self.unit_axis(*load.attrs) for load in loads}
        dims = [dim for dim, at in enumerate(store.index) if at in units and store.buffer.type.shape[dim] >= LONG]
        if not dims or dims[-1] == len(store.index) - 1:
            return None
        return (*(dim for dim in range(len(store.index)) if dim != dims[-1]), dims[-1])

    def is_crossing(self, nest: Nest) -> bool:
        return not nest.reduced.isdisjoint(self.kernel.rows)

    def extent(self, axis: Axis) -> int:
        """How much of an axis a tile covers, on average."""
        return self.extents.get(axis) or (1 if axis in self.outer else axis.size)

    def grain(self, axis: Axis) -> int:
        """What that is always a multiple of."""
        return math.gcd(axis.size, tuning.BAND_GRAIN) if axis in self.bands else self.extent(axis)

    def mean_width(self, axis: Axis, band: Band) -> int:
        samples, slack = 8, max(self.tile if band.row is self.axis else 1, tuning.BAND_GRAIN)
        total = 0
        for row in (band.row.size * (2 * k + 1) // (2 * samples) for k in range(samples)):
            start = 0 if band.low is None else max(row + band.low - slack // 2, 0)
            stop = axis.size if band.high is None else min(row + band.high + slack // 2, axis.size)
            total += max(stop - start, min(slack, axis.size))
        return total // samples

    def layout(self, buffer: Buffer) -> tuple[tuple[int, ...], int]:
        """The strides of a buffer, and its size. Of scratch only a tile exists."""
        if buffer not in self.layouts:
            rows = buffer.rows or (None,) * len(buffer.type.shape)
            size, strides = self.tile if self.settings.across and self.axis in rows else 1, [0] * len(rows)
            for dim in reversed(self.orders.get(buffer, range(len(rows)))):
                strides[dim], size = (0, size) if rows[dim] else (size, size * buffer.type.shape[dim])
            if self.axis in rows:
                line = tuning.LINE // item_bytes(buffer)
                if not self.settings.across and size > line:  # an odd number of lines spreads rows over the cache
                    size = (ceil_div(size, line) | 1) * line
                strides[rows.index(self.axis)] = 1 if self.settings.across else size
                size *= 1 if self.settings.across else self.tile
            self.layouts[buffer] = tuple(strides), size
        return self.layouts[buffer]

    def bytes(self, buffer: Buffer) -> int:
        return round_up(self.layout(buffer)[1] * item_bytes(buffer), tuning.LINE)

    def row_stride(self, scratch: Buffer) -> int:
        return sum(stride for row, stride in zip(scratch.rows, self.layout(scratch)[0]) if row is self.axis)

    def steps(self, buffer: Buffer, index: Index) -> list[tuple[Position, int]]:
        """Positions and strides, whose products add up to an element's place. A sliding window needs no gather."""
        found: list[tuple[Position, int]] = []
        for position, stride in zip(index, self.layout(buffer)[0]):
            form = linear(position) if isinstance(position, Value) else None
            found += [(axis or 1, factor * stride) for axis, factor in form.items()] if form else [(position, stride)]
        return found

    def stride(self, buffer: Buffer, index: Index, axis: Axis | None) -> int | None:
        """How far a step along an axis moves an access. None if that depends on data."""
        total = 0
        for position, stride in self.steps(buffer, index):
            if position is axis:
                total += stride
            elif isinstance(position, Value) and axis in position.axes:
                return None
        return total

    def unit_axis(self, buffer: Buffer, index: Index) -> Axis | None:
        """The axis along which an access is contiguous."""
        ones = (p for p, stride in zip(index, self.layout(buffer)[0]) if stride == 1 and isinstance(p, Axis))
        return next((p for p in ones if p.size > 1 and self.stride(buffer, index, p) == 1), None)

    def source(self, nest: Nest, load: Value, vector: Axis | None) -> Buffer:
        """What a load reads. Vectors across rows read a transposed copy of an input's tile."""
        buffer, index = load.attrs
        if not self.settings.across or vector is not self.axis or buffer.rows or vector not in index:
            return buffer
        rows = tuple(p if p in self.kernel.rows else None for p in index)
        is_packing = any(store.buffer in self.packs.values() for store in nest.stores)
        if (
            is_packing
            or not is_whole(buffer, index)
            or load.axes.issubset(rows)
            or self.stride(buffer, index, vector) == 1
        ):
            return buffer
        return self.packs.setdefault((buffer, rows), Buffer(buffer.name, buffer.type, "cache", rows))

    def packing(self, pack: Buffer) -> Nest:
        buffer = next(buffer for (buffer, _), found in self.packs.items() if found is pack)
        index = tuple(row or Axis("k", size) for row, size in zip(pack.rows, pack.type.shape))
        load = Value("load", (), (buffer, index), pack.type.dtype, frozenset(index))
        return Nest(index, frozenset(), [Store(pack, index, load)])

    @cached_property
    def row_work(self) -> float:
        """Roughly, the lane operations for one row."""
        return sum(nest.work(self.kernel.rows) for nest in self.nests)

    @cached_property
    def live_bytes(self) -> int:
        """The most scratch that is held from one stage to the next."""
        spans = lifetimes(self.kernel, [touched(nest) for nest in self.nests])
        held = lambda k: sum(self.bytes(buffer) for buffer, (first, last) in spans.items() if first <= k < last)
        return max(map(held, range(len(self.nests))))


def is_whole(buffer: Buffer, index: Index) -> bool:
    """Whether an access runs over every element."""
    positions = [position for position, size in zip(index, buffer.type.shape) if size > 1]
    return all(isinstance(position, Axis) for position in positions) and len(set(positions)) == len(positions)


def touched(nest: Nest) -> list[Buffer]:
    return [load.attrs[0] for each in nest.walk() for load in each.loads] + [store.buffer for store in nest.stores]


def lifetimes(kernel: Kernel, uses: Sequence[Sequence[Buffer]]) -> dict[Buffer, tuple[int, int]]:
    """The first and the last stage of each scratch buffer."""
    spans: dict[Buffer, tuple[int, int]] = {}
    arrays = {*kernel.inputs, *kernel.outputs}
    for k, buffers in enumerate(uses):
        spans |= {buffer: (spans.get(buffer, (k, k))[0], k) for buffer in buffers if buffer not in arrays}
    return spans
