"""Functions on index notation. Most speak of an einsum's first operand. One that yields may give nothing."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from eggjit.ir.layout import Axes
from eggjit.ir.spec import LETTERS, PRECISIONS, Spec, parse_spec, unique
from eggjit.ir.types import Shape
from eggjit.rules.layouts import as_matrix, axis_groups
from eggjit.rules.terms import Term

__all__ = [
    "counted_axis",
    "counted_index",
    "counted_updates",
    "delta_read",
    "delta_write",
    "doubled",
    "gathered_later",
    "gathered_operands",
    "gathered_view",
    "narrower_index",
    "one_update_each",
    "opened",
    "operand_axes",
    "outer_spec",
    "outside",
    "reshaped_operands",
    "scatter_as_delta",
    "side_by_side",
    "solved_after",
    "solved_before",
    "sparse_entries",
    "sum_spec",
    "terms",
    "transposed_result",
    "transposition",
    "unpadded",
    "unreshaped",
    "unviewed",
    "unviewed_index",
    "without_first",
]

MAX_OPERANDS = 24
Taken = tuple[tuple[int, ...], str]  # which indices an operand is gathered by, and the gather's spec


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


def side_by_side(s: str, x: Term, first: Term, second: Term) -> Iterator[tuple[int, Any, Any]]:
    """For two products of x: an axis that joins their other operands, and each one's ranges in the joint result."""
    spec = parse_spec(s)
    free = [label for label in spec.inputs[1] if label in spec.output and label not in spec.inputs[0]]
    if free and spec.inputs[1].count(free[-1]) == 1 and first.id < second.id:
        sizes, others = sizes_of(spec, [x, first]), sizes_of(spec, [x, second])
        ends = sizes[free[-1]], sizes[free[-1]] + others[free[-1]]
        ranges = lambda *span: tuple((*span, 1) if label == free[-1] else (0, sizes[label], 1) for label in spec.output)
        yield spec.inputs[1].index(free[-1]), ranges(0, ends[0]), ranges(*ends)


# Gathers


def taken(labels: str, indices: dict[str, str]) -> tuple[Taken, str]:
    """How to gather an array along the labels that `indices` maps to an index's labels, and the labels then."""
    hit = [label for label in indices if label in labels]
    source = "".join(str(hit.index(label)) if label in hit else label for label in labels)
    result = unique("".join(indices.get(label, label) for label in labels))
    return (tuple(map(list(indices).index, hit)), text([source, *map(indices.__getitem__, hit)], result)), result


def addressed(g: str, labels: str) -> tuple[dict[str, str], str, dict[str, str]]:
    """A gather from an array with these labels: the labels of its indices, of its result, and the renaming between."""
    spec = parse_spec(g)
    names = dict(zip(spec.inputs[0], labels))
    names |= zip((label for label in spec.output if label not in names), spare(labels, LETTERS[:26]))
    table = str.maketrans(names)
    indices = {names[str(k)]: index.translate(table) for k, index in enumerate(spec.inputs[1:])}
    return indices, spec.output.translate(table), names


def gathered_operands(g: str, s: str) -> Iterator[tuple[list[Taken], str]]:
    """For a gather from an einsum: how to gather each operand, and the einsum of those."""
    spec = parse_spec(s)
    if (
        all(len(set(labels)) == len(labels) and labels.islower() for labels in filter(None, spec.inputs))
        and len(g) < 26
    ):
        indices, output, _ = addressed(g, spec.output)
        hows, inputs = zip(*(taken(labels, indices) for labels in spec.inputs))
        yield list(hows), text(inputs, output, spec.precision)


def gathered_view(g: str, axes: Axes, result: Term) -> Iterator[tuple[Taken, Axes]]:
    """For a gather from a view: how to gather its operand, and the axes that place that in the result."""
    rank = len(parse_spec(g).inputs[0])
    if rank + len(axes) <= 26 and len(g) < 26:
        indices, output, _ = addressed(g, LETTERS[:rank])
        how, labels = taken("".join(LETTERS[rank + k if a is None else a] for k, a in enumerate(axes)), indices)
        yield how, placed(labels, output, dict(zip(output, result.type.shape)))[0]


def unviewed_index(g: str, axes: Axes, x: Term, result: Term) -> Iterator[tuple[str, Axes]]:
    """For a first index that is a view: the gather by its operand, and the axes that place that in the result."""
    spec = parse_spec(g)
    fresh = spare(*spec.inputs)
    if len(axes) <= len(fresh):
        index = "".join(fresh.pop() if axis is None else spec.inputs[1][axis] for axis in axes)
        inputs = [spec.inputs[0], index, *spec.inputs[2:]]
        output = unique([*(label for label in spec.output if label in "".join(inputs)), *index])
        yield text(inputs, output), placed(output, spec.output, dict(zip(spec.output, result.type.shape)))[0]


def counted_index(g: str, count: int, x: Term) -> Iterator[tuple[str, Taken]]:
    """For a first index that counts along the whole axis: an einsum that reads x so, and the gather that is left."""
    spec = parse_spec(g)
    if x.type.shape[spec.inputs[0].index("0")] == count:
        labels = spec.inputs[0].replace("0", spec.inputs[1])
        left = unique(labels).translate(str.maketrans("123456789", "012345678"))
        letters = str.maketrans(dict(zip("123456789", spare(*spec.inputs))))
        read = text(
            [labels.translate(letters)], unique(labels).translate(letters) if left.strip(LETTERS) else spec.output
        )
        yield read, (tuple(range(len(spec.inputs) - 2)), text([left, *spec.inputs[2:]], spec.output))


def counted_axis(g: str, count: int, base: Term) -> Iterator[str]:
    """For a first index that counts along the whole axis: the spec without it."""
    spec = parse_spec(g)
    own, label = spec.inputs[:2]
    if base.type.shape[own.index("0")] == count and label not in own:
        yield text([own.translate(str.maketrans("0123456789", label + "012345678")), *spec.inputs[2:]], spec.output)


def counted_updates(g: str, count: int, base: Term) -> Iterator[Axes]:
    """For one index that counts along the whole axis: the axes that place the updates in base."""
    spec = parse_spec(g)
    own = spec.inputs[0].replace("0", spec.inputs[1])
    if base.type.shape[spec.inputs[0].index("0")] == count and len(set(own)) == len(own):
        yield placed(spec.output, own, dict(zip(own, base.type.shape)))[0]


def narrower_index(g: str, axes: Axes) -> Iterator[str]:
    """For a first index that is a view: the spec with its operand, if the others still have every label."""
    spec = parse_spec(g)
    inputs = [spec.inputs[0], "".join(spec.inputs[1][axis or 0] for axis in axes if spec.inputs[1]), *spec.inputs[2:]]
    if None not in axes and set(spec.output) <= set("".join(inputs)):
        yield text(inputs, spec.output)


def relabelled(g: str, labels: str, *used: str) -> Iterator[tuple[str, str, str]]:
    """For a gather by one index whose result has these labels: its array's, its index's, and a new one for the axis."""
    spec = parse_spec(g)
    if len(set(labels)) == len(labels) and (fresh := spare(*used)):
        table = str.maketrans(spec.output + "0", labels + fresh[0])
        yield spec.inputs[0].translate(table), spec.inputs[1].translate(table), fresh[0]


def gathered_later(g: str, s: str) -> Iterator[tuple[str, str]]:
    """For a first operand that is gathered along labels of its own: the einsum of its array, and the gather after."""
    spec = parse_spec(s)
    for own, index, label in relabelled(g, spec.inputs[0], *spec.inputs):
        if index and set(index) <= set(spec.output) - set("".join([own, *spec.inputs[1:]])):
            output = unique(label if each in index else each for each in spec.output)
            yield (
                text([own, *spec.inputs[1:]], output, spec.precision),
                text([output.replace(label, "0"), index], spec.output),
            )


def scatter_as_delta(g: str, s: str, z: Term, updates: Term) -> Iterator[tuple[int, Axes, Axes, Shape, str]]:
    """For a first operand scattered by one index: the axis's size, views of a delta and the updates, and their spec."""
    scatter, spec = parse_spec(g), parse_spec(s)
    (own, index), new = scatter.inputs, "".join(a for a in scatter.output if a not in scatter.inputs[0])
    sizes = dict(zip(own + scatter.output, z.type.shape + updates.type.shape))
    if len(set(spec.inputs[0])) == len(own) and len(new) <= len(fresh := spare(*spec.inputs)):
        (delta, shape), (spread, _) = (placed(labels, own + new, sizes) for labels in (index + "0", scatter.output))
        inputs = [spec.inputs[0] + "".join(fresh[: len(new)]), *spec.inputs[1:]]
        yield sizes["0"], delta, spread, shape, text(inputs, spec.output, precision_of(spec))


def sparse_entries(g: str, s: str, z: Term, updates: Term) -> Iterator[tuple[int, Any, list[Taken], str, str]]:
    """For a first operand scattered by two indices, of which the sum runs over the first's axis only.

    Gives that axis's size, a view of its index beside the updates, how to gather the rest, and the two new specs.
    """
    spec = parse_spec(s)
    if len(g) < 26 and all(len(set(labels)) == len(labels) and labels == labels.lower() for labels in spec.inputs):
        indices, entries, _ = addressed(g, spec.inputs[0])
        (summed, first), (kept, second) = indices.items()
        if summed not in spec.output and kept in spec.output:
            (_, scatter), results = taken(spec.output, {kept: second})
            gathers = [taken(labels, indices) for labels in spec.inputs[1:]]
            product = text([entries, *(labels for _, labels in gathers)], results, precision_of(spec))
            beside = placed(first, entries, dict(zip(entries, updates.type.shape)))
            yield z.type.shape[spec.inputs[0].index(summed)], beside, [how for how, _ in gathers], product, scatter


def one_update_each(g: str, base: Term, updates: Term) -> Iterator[tuple[Axes, Axes, int]]:
    """For a scatter in which no two updates meet: the axes that place the updates, and the index's one-hot, in base."""
    spec = parse_spec(g)
    own, index = spec.inputs[0], spec.inputs[1]
    sizes = dict(zip(own, base.type.shape)) | dict(zip(spec.output, updates.type.shape))
    if all(label in own or sizes[label] == 1 for label in index):
        yield placed(spec.output, own, sizes)[0], placed(index + "0", own, sizes)[0], sizes["0"]


# Kronecker deltas: the first operand is `select(view(one_hot(i), axes), x, 0)`.


def delta(spec: Spec, axes: Axes) -> Iterator[tuple[str, str, list[Taken], list[str]]]:
    """The label that the index stands in for, the index's labels, how to gather each operand, and its labels then."""
    if None not in axes and all(len(set(labels)) == len(labels) for labels in spec.inputs):
        *index, label = (spec.inputs[0][axis or 0] for axis in axes)
        hows, inputs = zip(*(taken(labels, {label: "".join(index)}) for labels in spec.inputs))
        yield label, "".join(index), list(hows), list(inputs)


def delta_read(s: str, axes: Axes, *xs: Term) -> Iterator[tuple[Taken, list[Taken], tuple[Axes, Shape], str]]:
    """If the sum runs over the delta: how to gather x and the rest, a view of the index beside x, and the new spec."""
    spec = parse_spec(s)
    for label, index, hows, inputs in delta(spec, axes):
        if label not in spec.output:
            beside = placed(index, inputs[0], sizes_of(spec, xs))
            yield hows[0], hows[1:], beside, text(inputs, spec.output, precision_of(spec))


def delta_write(s: str, axes: Axes, *xs: Term) -> Iterator[tuple[list[Taken], str, str]]:
    """If the sum runs over the index: how to gather each operand, the spec of the updates, and the scatter's."""
    spec = parse_spec(s)
    for label, index, hows, inputs in delta(spec, axes):
        if label in spec.output and not set(index) <= set(spec.output):
            (_, scatter), updates = taken(spec.output, {label: index})
            yield hows, text(inputs, updates, precision_of(spec)), scatter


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
