"""What the emitter has at hand inside a kernel's loops."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from eggjit.lower.cpu.builder import Scalar, Vector
from eggjit.lower.cpu.loops import Shape
from eggjit.lower.kernel import Axis, Value

Point = dict[Axis, int]  # a copy of the body: its distance from the corner of the register tile, where that is not 0
Key = tuple[int, ...]  # the same along chosen axes


class Range(NamedTuple):
    start: Scalar
    stop: Scalar
    most: int  # its greatest length
    grain: int  # what its length is a multiple of
    unseen: Scalar | None = None  # positions before this one were folded with an earlier tile


class Scope(NamedTuple):
    ranges: dict[Axis, Range]  # of the axes that do not run in full
    corner: dict[Axis, Scalar]  # of the register tile, on each axis whose loop is open
    unseen: dict[Axis, Scalar]  # where the register tile may overlap the one before, the first new position
    values: dict[Value, dict[Key, Vector]]

    def range(self, axis: Axis) -> Range:
        return self.ranges.get(axis) or Range(0, axis.size, axis.size, axis.size)

    def lookup(self, value: Value, point: Point) -> Vector:
        return self.values[value][key(value.axes, point)]


def key(axes: Iterable[Axis], point: Point) -> Key:
    return tuple([point.get(axis, 0) for axis in axes])


def tile_points(shape: Shape, axes: Iterable[Axis]) -> list[Point]:
    """The copies of the body along some axes, those along the vectors next to each other."""
    varying = sorted(filter(set(axes).__contains__, shape.copies), key=lambda axis: axis is shape.vector)
    offsets = (range(0, shape.step(axis), shape.step(axis) // shape.copies[axis]) for axis in varying)
    return [dict(zip(varying, point)) for point in itertools.product(*offsets)]
