"""Functions on the index notation of gathers, scatters and Kronecker deltas. One that yields may give nothing."""

from collections.abc import Iterator
from typing import Any

from eggjit.ir.layout import Axes
from eggjit.ir.spec import LETTERS, Spec, parse_spec, unique
from eggjit.ir.types import Shape
from eggjit.rules.indices import placed, precision_of, sizes_of, spare, text
from eggjit.rules.terms import Term

__all__ = [
    "counted_axis",
    "counted_index",
    "counted_updates",
    "delta_read",
    "delta_write",
    "gathered_later",
    "gathered_operands",
    "gathered_view",
    "narrower_index",
    "one_update_each",
    "scatter_as_delta",
    "sparse_entries",
    "unviewed_index",
]

Taken = tuple[tuple[int, ...], str]  # which indices an operand is gathered by, and the gather's spec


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
