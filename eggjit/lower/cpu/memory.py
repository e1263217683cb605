"""Loads and stores a register tile, whatever its strides."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from eggjit.lower.cpu.builder import Builder, Scalar, Vector
from eggjit.lower.cpu.loops import SQUARE, Shape, woven_offset
from eggjit.lower.cpu.tiling import Tiling
from eggjit.lower.kernel import Axis, Buffer, Index, Value

Point = dict[Axis, int]  # a copy of the body: its distance from the corner of the register tile, where that is not 0


class Memory(NamedTuple):
    """Where element 0 of a buffer is, or would be if scratch held every row."""

    pointer: str
    dtype: str


class Window:
    """One access, at the register tile whose corner is `corner`. `lookup` gives the indices that come from data."""

    def __init__(
        self,
        b: Builder,
        tiling: Tiling,
        place: tuple[Buffer, Index],
        memory: Memory,
        shape: Shape,
        corner: dict[Axis, Scalar],
        lookup: Callable[[Value, Point], Vector],
    ):
        (buffer, index), self.b, self.dtype, self.shape, self.lookup = place, b, memory.dtype, shape, lookup
        strides, size = tiling.layout(buffer)
        self.dims, self.offset_type = list(zip(index, strides)), "i32" if size < 2**31 else "i64"
        self.stride = tiling.stride(buffer, index, shape.vector)
        self.lanes = 1 if self.stride == 0 else shape.lanes
        self.column = woven_offset(tiling, buffer, index, shape.vector)
        unit = tiling.unit_axis(buffer, index) if (self.stride or 0) > 1 else None
        self.unit = unit if shape.transposes(unit) else None
        self.squares: dict[tuple[int, ...], list[Vector]] = {}
        self.start = memory.pointer
        for axis, position in corner.items():  # outer loops first, so that their part is hoisted
            stride = sum(stride for p, stride in self.dims if p is axis)
            self.start = b.advanced(self.start, self.dtype, b.scalar("mul", position, stride))

    def address(self, point: Point, shift: int = 0) -> tuple[str, Vector | None]:
        """A pointer, and the offsets of the lanes if they depend on data."""
        b, pointer, offsets = self.b, self.start, None
        for position, stride in self.dims:
            if not isinstance(position, Value):
                shift += stride * (point.get(position, 0) if isinstance(position, Axis) else position)
            elif (at := self.lookup(position, point)).lanes == 1:
                wide = b.assign(f"bitcast {b.cast('sext', at, 'i64').typed} to i64")
                pointer = b.advanced(pointer, self.dtype, b.scalar("mul", wide, stride))
            else:
                at = b.binary("mul", at if self.offset_type == "i32" else b.cast("sext", at, "i64"), stride)
                offsets = b.binary("add", at, offsets or self.ramp())
        return b.advanced(pointer, self.dtype, shift), offsets

    def ramp(self) -> Vector:
        step = sum(stride for position, stride in self.dims if position is self.shape.vector)
        return self.b.ramp(0, step, self.lanes, self.offset_type)

    def load(self, point: Point) -> Vector:
        b, lanes, stride = self.b, self.lanes, self.stride or 0
        if self.column is not None:
            whole = b.load(self.address(point, -self.column)[0], self.dtype, lanes * stride)
            return b.shuffle(whole, range(self.column, whole.lanes, stride))
        if self.unit:
            first, key = self.square(point)
            if key not in self.squares:
                piece = lambda lane: b.load(self.address(first, lane * stride)[0], self.dtype, SQUARE)
                rows = [joined(b, [piece(lane) for lane in range(row, lanes, SQUARE)]) for row in range(SQUARE)]
                self.squares[key] = transposed(b, rows)
            return self.squares[key][point.get(self.unit, 0) % SQUARE]
        pointer, offsets = self.address(point)
        return b.load(pointer, self.dtype, lanes, offsets or (self.ramp() if stride > 1 else None))

    def store(self, point: Point, value: Vector) -> None:
        """The points of a square must come in order. It is stored with its last."""
        b, stride = self.b, self.stride or 0
        if not self.unit:
            return b.store(self.address(point)[0], value, self.ramp() if stride > 1 else None)
        first, key = self.square(point)
        columns = self.squares.setdefault((-1, *key), [])
        columns.append(value)
        for row, vector in enumerate(transposed(b, columns) if len(columns) == SQUARE else ()):
            for lane in range(0, self.lanes, SQUARE):
                b.store(self.address(first, (lane + row) * stride)[0], b.shuffle(vector, range(lane, lane + SQUARE)))

    def square(self, point: Point) -> tuple[Point, tuple[int, ...]]:
        assert self.unit
        first = point | {self.unit: point.get(self.unit, 0) // SQUARE * SQUARE}
        return first, tuple(first.get(axis, 0) for axis in self.shape.copies)


def joined(b: Builder, pieces: Sequence[Vector]) -> Vector:
    if len(pieces) == 1:
        return pieces[0]
    low, high = joined(b, pieces[: len(pieces) // 2]), joined(b, pieces[len(pieces) // 2 :])
    return b.shuffle(low, range(2 * low.lanes), high)


def transposed(b: Builder, rows: Sequence[Vector]) -> list[Vector]:
    """Transposes each 4 x 4 square of four vectors, by the shuffles that every instruction set has."""
    lanes = rows[0].lanes

    def mixed(x: Vector, y: Vector, pattern: Sequence[int]) -> Vector:
        return b.shuffle(x, [at + k % 4 + lanes * (k // 4) for at in range(0, lanes, 4) for k in pattern], y)

    pairs = [[mixed(x, y, pattern) for x, y in (rows[:2], rows[2:])] for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(x, y, pattern) for x, y in pairs for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]
