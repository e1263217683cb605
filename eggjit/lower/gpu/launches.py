"""Shares a kernel's results out among launches, and finds the contractions that tensor cores can do.

Blocks of one launch cannot wait for each other. So a reduction over the rows either leaves a partial result for
each block, which XLA folds, or gets a launch of its own, whose rows are the axes that it keeps.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from eggjit.ir import Type
from eggjit.lower.gpu.graph import Graph, Result, unwidened, values_of
from eggjit.lower.gpu.online import online
from eggjit.lower.gpu.shortcuts import by_reciprocal, one_pass_position, quick_exp, scale_after_shift, widened
from eggjit.lower.kernel import Axis, Buffer, Value, axes_of, cone, points

UNROLLED = 32  # a loop up to this long may be written out
MIN_MATRIX = 16  # a contraction with a shorter axis does without tensor cores
MAX_MATRIX = 128  # a contraction's axis up to this long is held whole
MAX_CROSSING = 4096  # the columns for which a block can hold partial results
MAX_EXPORT = 512  # the values for each row that one launch may leave for the next


class Crossing(NamedTuple):
    """A term, to be folded over some of the row axes."""

    result: Result
    op: str
    over: tuple[Axis, ...]


class Launch(NamedTuple):
    """Blocks share out the points of `batch` and the tiles of `row`. The axes in `whole` need no loop."""

    batch: tuple[Axis, ...]
    row: Axis
    results: Sequence[Result]
    crossings: Sequence[Crossing] = ()
    whole: frozenset[Axis] = frozenset()

    @property
    def stores(self) -> list[Result]:
        return [*self.results, *(crossing.result for crossing in self.crossings)]


def launches(
    graph: Graph, rows: tuple[Axis, ...], results: list[Result], exact: bool, matrix: bool, apart: bool
) -> list[Launch]:
    """With `apart`, no block keeps a row of partial results."""
    row = tiled_row(rows, results)
    is_contraction = lambda x: any(contraction(x, axis, rows) for axis in (row, *x.axes))
    matrix = matrix and any(map(is_contraction, values_of(results)))
    if not exact:
        results = list(widened(graph, results, is_contraction if matrix else lambda _: False))
        for change in (scale_after_shift, by_reciprocal):
            results = graph.rewrite(results, partial(change, graph))
    own, crossings, apart = list[Result](), list[Crossing](), apart or matrix
    later: dict[tuple[tuple[Axis, ...], Axis], list[Result]] = {}
    for result in results if apart else (part for whole in results for part in narrowed(graph, whole, rows)):
        if not (crossing := as_crossing(result, rows)):
            own.append(result)
            continue
        columns = axes_of(result.index).difference(rows)
        held = columns.union(*(axes_of(c.result.index) for c in crossings)).difference(rows)
        if len(held) <= 1 and (not columns or (not apart and points(columns) <= MAX_CROSSING)):
            crossings.append(crossing)
            continue
        values = cone([result.value])
        key = lambda axis, values=values: (sum(axis in x.axes and x.op != "load" for x in values), axis.size)
        major = max((axis for axis in result.index if isinstance(axis, Axis) and axis in columns), key=key)
        later.setdefault((tuple(axis for axis in rows if axis in result.index), major), []).append(result)
    exports: dict[Value, Value] = {}
    others = []
    for (batch, major), group in later.items():
        for value in shared_with(group, rows, major):
            index = (*rows, *sorted(value.axes.difference(rows), key=lambda axis: axis.name))
            buffer = Buffer(f"t{len(exports)}", Type(tuple(axis.size for axis in index), value.dtype))
            if value not in exports:
                exports[value] = graph.load(buffer, index)
                own.append(Result(buffer, index, value))
        others.append(Launch(batch, major, [r._replace(value=graph.replace(r.value, exports)) for r in group]))
    whole = frozenset().union(*(axes_of(c.result.index) for c in crossings)).difference(rows)
    first = Launch(tuple(axis for axis in rows if axis is not row), row, own, crossings, whole)
    return [refined(graph, launch, exact, matrix) for launch in (first, *others) if launch.stores]


def tiled_row(rows: tuple[Axis, ...], results: Sequence[Result]) -> Axis:
    """The row axis that a block takes a tile of: the one that shares most loads, or else the last long one."""
    loads = [x for x in values_of(results) if x.op == "load"]
    shared = lambda axis: sum(axis not in x.axes and points(x.axes.difference(rows)) >= 64 for x in loads)
    return max(reversed(rows), key=lambda axis: (min(axis.size, 32), shared(axis)))


def as_crossing(result: Result, rows: tuple[Axis, ...]) -> Crossing | None:
    term, over = result.value, []
    while term.op == "reduce" and term.attrs[1] in rows and term.attrs[1] not in result.index:
        over.append(term.attrs[1])
        term = term.args[0]
    return Crossing(result._replace(value=term), result.value.attrs[0], tuple(over)) if over else None


def narrowed(graph: Graph, result: Result, rows: tuple[Axis, ...]) -> list[Result]:
    """A block keeps partial results along one axis. A crossing result with a second, short one is written out."""
    columns = [p for p in result.index if isinstance(p, Axis) and p not in rows]
    if len(columns) != 2 or not as_crossing(result, rows):
        return [result]
    short = min(reversed(columns), key=lambda axis: axis.size)
    return parts(graph, result, short) if short.size <= UNROLLED and points(columns) <= MAX_CROSSING // 4 else [result]


def parts(graph: Graph, result: Result, axis: Axis) -> list[Result]:
    at = lambda k: tuple(k if p is axis else p for p in result.index)
    return [Result(result.buffer, at(k), graph.substitute(result.value, {axis: k})) for k in range(axis.size)]


def shared_with(results: Sequence[Result], rows: tuple[Axis, ...], major: Axis) -> Iterator[Value]:
    """The largest values that hold a reduction and are the same all along `major`."""
    values = values_of(results)
    costly: set[Value] = set()
    for value in values:
        if value.op == "reduce" or not costly.isdisjoint(value.args):
            costly.add(value)
    needed = {result.value for result in results}
    for value in reversed(values):
        if value in needed and value in costly:
            is_small = major not in value.axes and points(value.axes.difference(rows)) <= MAX_EXPORT
            if is_small and value.op != "product" and not value.axes.isdisjoint(rows):
                yield value
            else:
                needed.update(value.args)


def refined(graph: Graph, launch: Launch, exact: bool, matrix: bool) -> Launch:
    rows = (*launch.batch, launch.row)
    launch = launch._replace(results=[part for r in launch.results for part in unrolled(graph, r, launch, matrix)])
    stores = graph.rewrite(written_out(graph, launch.stores, launch, matrix), partial(one_pass_position, graph))
    stores = stores if exact else graph.rewrite(online(graph, stores), partial(quick_exp, graph))
    if matrix:
        found = {x: c for x in values_of(stores) if (c := contraction(x, launch.row, rows))}
        streamed = {x.attrs[1] for x in values_of(stores) if x.op == "reduce" and x not in found}
        axes = {axis for x, (_, _, n) in found.items() for axis in (x.attrs[1], n)}
        kept = {n for x, (_, _, n) in found.items() if x.attrs[1] in streamed}
        whole = frozenset(axis for axis in axes if axis.size <= MAX_MATRIX and (axis in kept or axis not in streamed))
        launch = launch._replace(whole=whole)
        stores = graph.rewrite(stores, lambda x: on_tensor_cores(graph, x, launch))
    count = len(launch.results)
    crossings = [crossing._replace(result=result) for crossing, result in zip(launch.crossings, stores[count:])]
    return launch._replace(results=stores[:count], crossings=crossings)


def contraction(value: Value, row: Axis, rows: Sequence[Axis]) -> tuple[Value, Value, Axis] | None:
    """For a sum of a[row, k] * b[k, n] at a precision that tensor cores have: a, b and n."""
    if value.op != "reduce" or value.attrs[0] != "add" or value.args[0].op != "product":
        return None
    product, k = value.args[0], value.attrs[1]
    narrow = [unwidened(x) for x in product.args]
    a, b = narrow if narrow[0].dtype == narrow[1].dtype else product.args
    a, b = (b, a) if row in b.axes else (a, b)
    free = b.axes - a.axes - set(rows)
    is_precise_enough = a.dtype == b.dtype and (a.dtype in ("bf16", "f16") or (a.dtype, *product.attrs) == ("f32", ""))
    if not is_precise_enough or not {row, k} <= a.axes or row in b.axes or k not in b.axes or len(free) != 1:
        return None
    (n,) = free
    is_plain = all(x.op not in ("reduce", "peak", "dot") for x in cone([b]))  # XLA computes b beforehand
    return (a, b, n) if is_plain and min(row.size, k.size, n.size) >= MIN_MATRIX else None


def on_tensor_cores(graph: Graph, value: Value, launch: Launch) -> Value:
    if not (found := contraction(value, launch.row, (*launch.batch, launch.row))):
        return value
    (a, b, n), k = found, value.attrs[1]
    is_looped = k not in launch.whole or len(value.args) > 1
    dot = graph.value("dot", "f32", [graph.value("operand", a.dtype, [a], k, is_looped)], b, k, n, is_looped)
    return graph.rebuild(value, [dot, *value.args[1:]]) if is_looped else dot


def unrolled(graph: Graph, result: Result, launch: Launch, matrix: bool) -> list[Result]:
    """Writes out a short axis of a result, so that all its elements can share one pass of a long reduction."""
    rows = (*launch.batch, launch.row)
    for axis in result.index:
        if isinstance(axis, Axis) and axis.size <= UNROLLED and axis not in (*rows, *launch.whole):
            passes = [x for x in cone([result.value]) if x.op == "reduce" and axis in x.axes]
            if passes and not (matrix and any(contraction(x, launch.row, rows) for x in passes)):
                return [piece for part in parts(graph, result, axis) for piece in unrolled(graph, part, launch, matrix)]
    return [result]


def written_out(graph: Graph, results: Sequence[Result], launch: Launch, matrix: bool) -> list[Result]:
    """Writes out each short reduction that lies inside another loop. Its loads can then leave that loop."""
    rows = (*launch.batch, launch.row)

    def change(value: Value) -> Value:
        if value.op != "reduce" or value.attrs[1].size > UNROLLED or value.axes.issubset(rows):
            return value
        if matrix and contraction(value, launch.row, rows):
            return value
        op, axis, _ = value.attrs
        total = graph.constant(0, value.dtype) if op == "add" else None
        for term in (graph.substitute(value.args[0], {axis: k}) for k in range(axis.size)):
            if total and term.op == "product":
                total = graph.value("fma", value.dtype, [*(graph.convert(x, value.dtype) for x in term.args), total])
            else:
                total = graph.value(op, value.dtype, [total, term]) if total else term
        assert total
        return total

    return graph.rewrite(results, change)
