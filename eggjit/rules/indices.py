"""Functions on index notation. Most speak of an einsum's first operand. One that yields may give nothing."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from eggjit.ir.layout import Axes
from eggjit.ir.spec import LETTERS, PRECISIONS, Spec, parse_spec
from eggjit.ir.types import Shape
from eggjit.rules.layouts import as_matrix, axis_groups
from eggjit.rules.terms import Term

__all__ = [
    "doubled",
    "opened",
    "operand_axes",
    "outer_spec",
    "outside",
    "reshaped_operands",
    "result_axis",
    "side_by_side",
    "solved_after",
    "solved_before",
    "sum_spec",
    "summed_axes",
    "terms",
    "transposed_result",
    "transposition",
    "unpadded",
    "unreshaped",
    "unviewed",
    "without_first",
]

MAX_OPERANDS = 24


def text(inputs: Sequence[str], output: str, precision: str = "") -> str:
    return Spec(tuple(inputs), output, precision).canonical()


def precision_of(*specs: Spec) -> str:
    """The highest that any asks for. A sum of products that was no matrix product keeps every bit."""
    return max((spec.precision for spec in specs if spec.contracts), key=PRECISIONS.index, default="highest")


def sizes_of(spec: Spec, xs: Sequence[Term]) -> dict[str, int]:
    return {label: n for labels, x in zip(spec.inputs, xs, strict=True) for label, n in zip(labels, x.type.shape)}


def spare(*used: str) -> list[str]:
    return [label for label in reversed(LETTERS) if not any(label in labels for labels in used)]


def placed(labels: str, output: str, sizes: dict[str, int]) -> tuple[Axes, Shape]:
    """The attributes of the view that takes an array with these labels to `output`."""
    axes = tuple(output.index(label) if label in output and sizes[label] != 1 else None for label in labels)
    return axes, tuple(sizes[label] for label in output)


def sum_spec(x: Term, axes: Shape) -> str:
    labels = LETTERS[: len(x.type.shape)]
    return text([labels], "".join(label for axis, label in enumerate(labels) if axis not in axes))


def terms(s: str, *xs: Term) -> int:
    """How many an einsum adds up for each element."""
    spec = parse_spec(s)
    sizes = sizes_of(spec, xs)
    return math.prod(sizes[label] for label in spec.summed)


def doubled(s: str) -> str:
    spec = parse_spec(s)
    return text([spec.inputs[0], *spec.inputs], spec.output, precision_of(spec))


def without_first(s: str) -> str:
    spec = parse_spec(s)
    return text(spec.inputs[1:], spec.output, spec.precision)


def opened(s: str, t: str) -> Iterator[str]:
    """The spec with the operands of its first operand, an einsum with the spec t, in its place."""
    outer, inner = parse_spec(s), parse_spec(t)
    fresh = spare(*outer.inputs)
    if len(inner.summed) <= len(fresh) and len(outer.inputs) + len(inner.inputs) <= MAX_OPERANDS + 1:
        table = str.maketrans(inner.output + inner.summed, outer.inputs[0] + "".join(fresh[: len(inner.summed)]))
        inputs = [labels.translate(table) for labels in inner.inputs]
        yield text([*inputs, *outer.inputs[1:]], outer.output, precision_of(outer, inner))


def unviewed(s: str, axes: Axes, *xs: Term) -> Iterator[tuple[str, int, Axes, Shape]]:
    """The spec with a view's operand in its place; how often the sum repeated each term; and a view of the result."""
    spec = parse_spec(s)
    sizes, fresh = sizes_of(spec, xs), spare(*spec.inputs)
    if len(axes) <= len(fresh):
        inputs = ["".join(fresh.pop() if axis is None else spec.inputs[0][axis] for axis in axes), *spec.inputs[1:]]
        output = "".join(label for label in spec.output if label in "".join(inputs))
        repeats = math.prod(sizes[label] for label in spec.summed if label not in "".join(inputs))
        yield text(inputs, output, precision_of(spec)), repeats, *placed(output, spec.output, sizes)


def outside(s: str, axes: Axes, *xs: Term) -> Iterator[tuple[Axes, Shape]]:
    """The view that spreads a factor of the first operand over the result, if no sum runs along it."""
    spec = parse_spec(s)
    labels = [None if axis is None else spec.inputs[0][axis] for axis in axes]
    long = [label for label in labels if label]
    if set(long) <= set(spec.output) and len(set(long)) == len(long):
        yield (
            tuple(spec.output.index(label) if label else None for label in labels),
            placed("", spec.output, sizes_of(spec, xs))[1],
        )


def operand_axes(s: str, *xs: Term) -> Iterator[tuple[Any, ...]]:
    """For an einsum that only multiplies: the result's shape, and the axes that spread each operand over it."""
    spec = parse_spec(s)
    if terms(s, *xs) == 1 and all(len(set(labels)) == len(labels) for labels in spec.inputs):
        views = [placed(labels, spec.output, sizes_of(spec, xs)) for labels in spec.inputs]
        yield views[0][1], *(axes for axes, _ in views)


def outer_spec(shape: Shape, first: Axes, second: Axes) -> Iterator[str]:
    """The product of two views, if each has an axis that the other lacks and together they have all."""
    if {*first, *second} == set(range(len(shape))) and len(first) < len(shape) > len(second):
        inputs = ["".join(LETTERS[axis or 0] for axis in axes) for axes in (first, second)]
        yield text(inputs, LETTERS[: len(shape)])


def transposition(s: str, t: str, *xs: Term) -> Iterator[tuple[Axes, Shape]]:
    """The view that takes the result of t to that of s, if they differ in nothing else."""
    wanted, given = parse_spec(s), parse_spec(t)
    if wanted._replace(output="") == given._replace(output="") and sorted(wanted.output) == sorted(given.output):
        yield placed(given.output, wanted.output, sizes_of(wanted, xs))


def transposed_result(s: str, axes: Axes, shape: Shape) -> Iterator[str]:
    """The spec that gives a view of its result, if the view only moves axes."""
    spec = parse_spec(s)
    if None not in axes and len(axes) == len(shape):
        yield text(spec.inputs, "".join(spec.output[axes.index(axis)] for axis in range(len(shape))), spec.precision)


def regrouped(spec: Spec, sizes: dict[str, int], labels: str, shape: Shape) -> Iterator[tuple[str, list[Shape], Shape]]:
    """The spec once the array with these labels has this shape, the operands' shapes then, and the result's."""
    arrays, fresh = [*spec.inputs, spec.output], spare(*spec.inputs)
    if len(shape) > len(fresh) or 0 in shape or any(len(set(own)) < len(own) for own in arrays):
        return
    for old, new in axis_groups(tuple(sizes[label] for label in labels), shape):
        run, names = labels[old], [fresh.pop() for _ in shape[new]]
        if not run or any(run not in own and not set(run).isdisjoint(own) for own in arrays):
            return
        arrays, sizes = [own.replace(run, "".join(names)) for own in arrays], sizes | dict(zip(names, shape[new]))
    *shapes, result = (tuple(sizes[label] for label in own) for own in arrays)
    yield text(arrays[:-1], arrays[-1], spec.precision), shapes, result


def unreshaped(s: str, source: Shape, *xs: Term) -> Iterator[tuple[str, list[Shape], Shape]]:
    """For a first operand that is a reshape of `source`: the spec without it, the others' shapes, and the result's."""
    spec = parse_spec(s)
    sizes = sizes_of(spec, xs)
    for new, shapes, _ in regrouped(spec, sizes, spec.inputs[0], source):
        yield new, shapes[1:], tuple(sizes[label] for label in spec.output)


def reshaped_operands(s: str, shape: Shape, *xs: Term) -> Iterator[tuple[str, list[Shape]]]:
    """For a reshape of an einsum: the spec that gives that shape, and the shapes of its operands."""
    spec = parse_spec(s)
    yield from (found[:2] for found in regrouped(spec, sizes_of(spec, xs), spec.output, shape))


def unpadded(s: str, margins: tuple[Shape, ...], *xs: Term) -> Iterator[tuple[list[Any], tuple[Shape, ...]]]:
    """For a first operand padded with zeros: the others' ranges that meet no padding, and the result's margins."""
    spec = parse_spec(s)
    sizes, around = sizes_of(spec, xs), dict(zip(spec.inputs[0], margins))
    inside = lambda label, low=0, high=0: (low, sizes[label] - high, 1)
    if len(around) == len(margins):
        ranges = [tuple(inside(label, *around.get(label, ())) for label in labels) for labels in spec.inputs[1:]]
        yield ranges, tuple(around.get(label, (0, 0)) for label in spec.output)


def result_axis(s: str, axis: int) -> Iterator[int]:
    """Where an axis of the first operand goes, if it is neither summed nor part of a diagonal."""
    spec = parse_spec(s)
    if spec.inputs[0].count(label := spec.inputs[0][axis]) == 1 and label in spec.output:
        yield spec.output.index(label)


def summed_axes(s: str) -> tuple[int, ...]:
    """Those of the first operand, apart from diagonals."""
    spec = parse_spec(s)
    return tuple(
        k for k, label in enumerate(spec.inputs[0]) if label in spec.summed and spec.inputs[0].count(label) == 1
    )


def side_by_side(s: str, x: Term, first: Term, second: Term) -> Iterator[tuple[int, Any, Any]]:
    """For two products of x: an axis that joins their other operands, and each one's ranges in the joint result."""
    spec = parse_spec(s)
    free = [label for label in spec.inputs[1] if label in spec.output and label not in spec.inputs[0]]
    if free and spec.inputs[1].count(free[-1]) == 1 and first.id < second.id:
        sizes, others = sizes_of(spec, [x, first]), sizes_of(spec, [x, second])
        ends = sizes[free[-1]], sizes[free[-1]] + others[free[-1]]
        ranges = lambda *span: tuple((*span, 1) if label == free[-1] else (0, sizes[label], 1) for label in spec.output)
        yield spec.inputs[1].index(free[-1]), ranges(0, ends[0]), ranges(*ends)


# Triangular solves: the first of two operands is one, with the labels of its batch, its rows and its columns.


def solved_after(s: str, *xs: Term) -> Iterator[tuple[Any, ...]]:
    """If the product leaves the rows alone: how to see its result as right-hand sides."""
    spec = parse_spec(s)
    (own, other), sizes = spec.inputs, sizes_of(spec, xs)
    if len(set(own)) == len(own) and set(own[:-1]) <= set(spec.output) and own[-2] not in other:
        yield as_matrix(tuple(sizes[label] for label in spec.output), [spec.output.index(a) for a in own[:-1]])


def solved_before(s: str, y: Term) -> Iterator[tuple[Any, ...]]:
    """If the product sums over the rows: how to see the other operand as right-hand sides."""
    spec = parse_spec(s)
    own, other = spec.inputs
    is_plain = all(len(set(labels)) == len(labels) for labels in spec.inputs)
    if is_plain and set(own[:-1]) <= set(other) and own[-2] not in spec.output:
        yield as_matrix(y.type.shape, [other.index(label) for label in own[:-1]])
