"""Loads and stores a register tile, whatever its strides."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from eggjit.lower.cpu import tuning
from eggjit.lower.cpu.builder import Builder, Vector
from eggjit.lower.cpu.loops import SQUARE, Shape, woven_offset
from eggjit.lower.cpu.scopes import Key, Point, Scope, key
from eggjit.lower.cpu.tiling import Tiling, item_bytes
from eggjit.lower.kernel import Axis, Buffer, Index, Value


@dataclass
class Memory:
    """Where element 0 of a buffer is, or would be if scratch held every row."""

    pointer: str
    dtype: str
    waiting: dict[Any, dict[int, Vector]] = field(default_factory=dict)  # stores that go out with their neighbours


class Window:
    """One access, at the register tile of a scope."""

    def __init__(
        self, b: Builder, tiling: Tiling, buffer: Buffer, index: Index, memory: Memory, shape: Shape, scope: Scope
    ):
        self.b, self.dtype, self.waiting, self.shape, self.lookup = b, memory.dtype, memory.waiting, shape, scope.lookup
        self.line = tuning.LINE // item_bytes(buffer)
        self.dims, self.offset_type = tiling.steps(buffer, index), "i32" if tiling.layout(buffer)[1] < 2**31 else "i64"
        self.stride = tiling.stride(buffer, index, shape.vector)
        self.lanes = 1 if self.stride == 0 else shape.lanes
        self.column = woven_offset(tiling, buffer, index, shape.vector)
        unit = tiling.unit_axis(buffer, index) if (self.stride or 0) > 1 else None
        self.unit = unit if shape.transposes(unit) else None
        self.squares: dict[Key, list[Vector]] = {}
        self.start = memory.pointer
        for axis, position in scope.corner.items():  # outer loops first, so that their part is hoisted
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
            first, place = self.square(point)
            if (at := key(self.shape.copies, first)) not in self.squares:
                piece = lambda lane: b.load(self.address(first, lane * stride)[0], self.dtype, SQUARE)
                rows = [joined(b, [piece(lane) for lane in range(row, lanes, SQUARE)]) for row in range(SQUARE)]
                self.squares[at] = transposed(b, rows)
            return self.squares[at][place]
        pointer, offsets = self.address(point)
        return b.load(pointer, self.dtype, lanes, offsets or (None if stride in (0, 1) else self.ramp()))

    def store(self, point: Point, value: Vector) -> None:
        b, lanes, stride = self.b, self.lanes, self.stride or 0
        if self.column is not None:
            if columns := self.completed(point, self.column, stride, value):
                order = [lane + lanes * column for lane in range(lanes) for column in range(stride)]
                b.store(self.address(point, -self.column)[0], b.shuffle(joined(b, columns), order))
        elif self.unit:
            first, place = self.square(point)
            columns = self.completed(first, place, SQUARE, value)
            for row, vector in enumerate(transposed(b, columns) if columns else ()):
                for lane in range(0, lanes, SQUARE):
                    b.store(
                        self.address(first, (lane + row) * stride)[0], b.shuffle(vector, range(lane, lane + SQUARE))
                    )
        else:
            b.store(self.address(point)[0], value, self.ramp() if stride > 1 else None)

    def completed(self, point: Point, place: int, count: int, value: Vector) -> list[Vector]:
        """Holds a vector back until all `count` of its group are known, and then gives them."""
        fixed = sum(position * stride for position, stride in self.dims if isinstance(position, int))
        group = fixed - (self.column or 0), key(self.shape.copies, point)
        self.waiting.setdefault(group, {})[place] = value
        return [x for _, x in sorted(self.waiting.pop(group).items())] if len(self.waiting[group]) == count else []

    def square(self, point: Point) -> tuple[Point, int]:
        """The first point of the square that this one is in, and its place there."""
        assert self.unit
        place = point.get(self.unit, 0) % SQUARE
        return point | {self.unit: point.get(self.unit, 0) - place}, place

    def prefetch(self, points: Sequence[Point], ahead: int) -> None:
        """A hint for each cache line, to the second-level cache. It reads nothing, so any address will do."""
        for point in points:
            if self.shape.vector and point[self.shape.vector] % self.line == 0:
                self.b.emit(f"call void @llvm.prefetch.p0(ptr {self.address(point, ahead)[0]}, i32 0, i32 2, i32 1)")


def joined(b: Builder, pieces: Sequence[Vector]) -> Vector:
    if len(pieces) == 1:
        return pieces[0]
    low, high = joined(b, pieces[: len(pieces) // 2]), joined(b, pieces[len(pieces) // 2 :])
    return b.shuffle(low, range(low.lanes + high.lanes), high)


def transposed(b: Builder, rows: Sequence[Vector]) -> list[Vector]:
    """Transposes each 4 x 4 square of four vectors, by the shuffles that every instruction set has."""
    lanes = rows[0].lanes

    def mixed(x: Vector, y: Vector, pattern: Sequence[int]) -> Vector:
        return b.shuffle(x, [at + k % 4 + lanes * (k // 4) for at in range(0, lanes, 4) for k in pattern], y)

    pairs = [[mixed(x, y, pattern) for x, y in (rows[:2], rows[2:])] for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(x, y, pattern) for x, y in pairs for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]
