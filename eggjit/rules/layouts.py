"""Functions on the attributes of views, reshapes and slices. One that yields gives nothing where it does not apply."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from eggjit.ir import OPS
from eggjit.ir.layout import Axes, view_axes
from eggjit.ir.types import Shape
from eggjit.rules.terms import Member, Term

__all__ = [
    "as_matrix",
    "block_margins",
    "composed",
    "inside",
    "kept_axes",
    "layer_ranges",
    "narrowed",
    "operand_ranges",
    "part_in_range",
    "range_of_range",
    "reshape_axes",
    "reshaped_view",
    "run_of_ranks",
    "shared_view",
    "view_ranges",
    "viewed_layers",
    "viewed_padding",
]

Ranges = tuple[Shape, ...]


def composed(inner: Axes, outer: Axes) -> Axes:
    return tuple(None if axis is None else outer[axis] for axis in inner)


def kept_axes(x: Term, *reduced: int) -> Axes:
    """The axes of a view that spreads a reduction of x back over x."""
    kept = [axis for axis in range(len(x.type.shape)) if axis not in reduced]
    return view_axes(tuple(x.type.shape[axis] for axis in kept), kept)


def reshape_axes(x: Term, shape: Shape) -> Iterator[Axes]:
    """The axes of the view that this reshape is, if it only adds and drops axes of size 1."""
    if [n for n in x.type.shape if n != 1] == [n for n in shape if n != 1]:
        long = (axis for axis, n in enumerate(shape) if n != 1)
        yield tuple(None if n == 1 else next(long) for n in x.type.shape)


def axis_groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements in both shapes. Axes of size 1 join the run before."""
    ends = [{math.prod(shape[:k]): k for k in range(1, len(shape) + 1)} for shape in (old, new)]
    edges = [(0, 0), *((ends[0][count], ends[1][count]) for count in ends[0] if count in ends[1])]
    edges[max(1, len(edges) - 1) :] = [(len(old), len(new))]
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in itertools.pairwise(edges)]


def reshaped_view(axes: Axes, old: Shape, new: Shape) -> Iterator[tuple[Axes, Shape, Shape, Axes]]:
    """For a reshape of a view that repeats whole runs of axes: a view without those, its reshape, and the spread."""
    groups = [(range(len(old))[a], range(len(new))[b]) for a, b in axis_groups(old, new)]
    used = [group for group in groups if any(axis in group[0] for axis in axes)]
    before, after = ([axis for group in used for axis in group[side]] for side in (0, 1))
    inner, merged = tuple(old[axis] for axis in before), tuple(new[axis] for axis in after)
    if math.prod(inner) < math.prod(old):
        yield (
            tuple(None if axis is None else before.index(axis) for axis in axes),
            inner,
            merged,
            view_axes(merged, after),
        )


def narrowed(shape: Shape, *views: Axes) -> tuple[Any, ...]:
    """The smallest shape that these views fit in; the axes that place it in `shape`; and each view's axes in it."""
    longest = max(views, key=lambda axes: sum(axis is not None for axis in axes))
    used = [axis for axis in dict.fromkeys(itertools.chain(longest, *views)) if axis is not None and shape[axis] != 1]
    used = used if set(used) <= set(longest) else sorted(used)
    inside = [tuple(used.index(axis) if axis in used else None for axis in axes) for axes in views]
    return tuple(shape[axis] for axis in used), tuple(used), *inside


def shared_view(shape: Shape, *views: Axes) -> Iterator[tuple[Any, ...]]:
    """`narrowed`, if a map over these views has less to do there, or one transposition in place of several."""
    found = narrowed(shape, *views)
    in_order = lambda axes: (long := [axis for axis in axes if axis is not None]) == sorted(long)
    if len(found[0]) < len(shape) or (not in_order(found[1]) and all(map(in_order, found[2:]))):
        yield found


def tidy(positions: range) -> Shape:
    """The one spelling of a range."""
    if len(positions) < 2:
        return (positions.start, positions.start + 1, 1) if positions else (0, 0, 1)
    return positions.start, positions[-1] + 1, positions.step


def range_of_range(inner: Ranges, outer: Ranges) -> Ranges:
    return tuple(tidy(range(*a)[slice(*b)]) for a, b in zip(inner, outer))


def view_ranges(axes: Axes, ranges: Ranges) -> tuple[tuple[Ranges, Axes, Shape]]:
    """For a slice of a view: the ranges in its operand, and the axes and shape of the new view."""
    shape = tuple(len(range(*r)) for r in ranges)
    inner = tuple((0, 1, 1) if axis is None else ranges[axis] for axis in axes)
    return ((inner, view_axes(tuple(len(range(*r)) for r in inner), axes), shape),)


def operand_ranges(member: Member, xs: Sequence[Term], ranges: Ranges) -> list[Ranges]:
    """The part of each operand that a slice of the op's result needs."""
    describe = OPS[member.op].nest
    nest = describe([x.type for x in xs], *member.attrs) if describe else None
    if nest is None:
        raise ValueError(f"`{member.op}` is no map or reduction")
    needed = lambda loop, n: ranges[loop] if loop is not None and 0 <= loop < nest.rank else (0, n, 1)
    return [tuple(map(needed, reads, x.type.shape)) for x, reads in zip(xs, nest.reads)]


def layer_ranges(x: Term, axis: int) -> list[Ranges]:
    """The slice at each position along an axis."""
    whole = [(0, size, 1) for size in x.type.shape]
    return [(*whole[:axis], (k, k + 1, 1), *whole[axis + 1 :]) for k in range(x.type.shape[axis])]


def viewed_layers(xs: Sequence[Term], axes: Axes, axis: int, result: Term) -> list[tuple[Term, Axes, Shape]]:
    """For a view of a stack along `axis`: each layer, with the axes and the shape of its own view."""
    shape = tuple(1 if k == axes[axis] else size for k, size in enumerate(result.type.shape))
    return [(x, view_axes(x.type.shape, axes), shape) for x in xs]


def run_of_ranks(x: Term, axis: int, ranges: Ranges) -> Iterator[tuple[Ranges, int, int]]:
    """For a slice that takes a run of a sorted axis: the part of x that it needs, and the run's ends."""
    start, stop, step = ranges[axis]
    if step == 1:
        yield (*ranges[:axis], (0, x.type.shape[axis], 1), *ranges[axis + 1 :]), start, stop


def part_in_range(xs: Sequence[Term], axis: int, ranges: Ranges) -> Iterator[tuple[int, Ranges]]:
    """The one operand of a concatenation that holds a slice, and the ranges in it."""
    positions, offset = range(*ranges[axis]), 0
    for k, x in enumerate(xs):
        if positions and offset <= positions[0] and positions[-1] < offset + x.type.shape[axis]:
            moved = range(positions.start - offset, positions.stop - offset, positions.step)
            yield k, (*ranges[:axis], tidy(moved), *ranges[axis + 1 :])
        offset += x.type.shape[axis]


def inside(margins: Ranges, x: Term) -> Ranges:
    """Where x lies once it is padded."""
    return tuple((low, low + size, 1) for (low, _), size in zip(margins, x.type.shape, strict=True))


def viewed_padding(margins: Ranges, x: Term, axes: Axes, shape: Shape) -> Iterator[tuple[Axes, Shape, Ranges]]:
    """For a view of a padded x: the view of x itself, and the margins around that."""
    moved = tuple(margins[axes.index(axis)] if axis in axes else (0, 0) for axis in range(len(shape)))
    yield view_axes(x.type.shape, axes), tuple(size - sum(margin) for size, margin in zip(shape, moved)), moved


def block_margins(first: Term, whole: Term, axis: int) -> Iterator[tuple[Ranges, Ranges]]:
    """The margins that place the first block of a concatenation, and those that place the rest."""
    along = lambda *margin: tuple(margin if k == axis else (0, 0) for k in range(len(whole.type.shape)))
    yield along(0, whole.type.shape[axis] - first.type.shape[axis]), along(first.type.shape[axis], 0)


def as_matrix(shape: Shape, leading: Sequence[int]) -> tuple[Axes, Shape, Shape, Axes, Shape]:
    """Brings the `leading` axes to the front and merges the others: a view, a reshape, and the view back."""
    order = [*leading, *(axis for axis in range(len(shape)) if axis not in leading)]
    moved = tuple(shape[axis] for axis in order)
    merged = (*moved[: len(leading)], math.prod(moved[len(leading) :]))
    return view_axes(shape, list(map(order.index, range(len(shape))))), moved, merged, view_axes(moved, order), shape
