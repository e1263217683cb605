"""A kernel as one graph of values: each stage becomes a reduction, and each scratch buffer its definition.

The graph has the values of `eggjit.lower.kernel`, and these:

| op      | args             | attrs                                                                           |
| reduce  | a term, [a peak] | the op that folds it, or argmin or argmax; one axis; and a band or None         |
| peak    | x                | an axis and a factor c; the maximum of x so far, or 0 while that is not finite  |
| operand | x                | an axis; x, made ready for the tensor cores to sum along that axis              |
| dot     | an operand       | the other factor, the summed axis and the result's axis; one tile's contraction |

A sum with a peak has a term that is proportional to exp(-c * peak), and is rescaled whenever the peak moves.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from eggjit.lower.kernel import Axis, Buffer, Index, Kernel, Position, Value, axes_of, cone
from eggjit.lower.masks import Band
from eggjit.lower.values import Values

MAX_VALUES = 6000


class Result(NamedTuple):
    """A store: the value is rounded to the buffer's type."""

    buffer: Buffer
    index: Index  # type: ignore[assignment]
    value: Value


class Graph(Values):
    def __init__(self) -> None:
        super().__init__(MAX_VALUES)

    def result_axes(self, op: str, axes: frozenset[Axis], attrs: tuple[Any, ...]) -> frozenset[Axis]:
        if op == "dot":
            axes = axes | attrs[0].axes
        return axes - {attrs[1]} if op == "reduce" or (op == "dot" and not attrs[3]) else axes

    def load(self, buffer: Buffer, index: Index) -> Value:
        return super().load(buffer, tuple(0 if size == 1 else p for p, size in zip(index, buffer.type.shape)))

    def reduce(self, op: str, term: Value, axes: Sequence[Axis], bands: Mapping[Axis, Band]) -> Value:
        """A band of either axis holds for a reduction along the other too."""
        for axis in reversed(axes):
            mirrored = (Band(a, negated(b.high), negated(b.low)) for a, b in bands.items() if b.row is axis)
            band = next((b for b in (bands.get(axis), *mirrored) if b and b.row in term.axes), None)
            term = self.value("reduce", term.dtype, [term], op, axis, band)
        return term

    def rebuild(self, value: Value, args: Sequence[Value]) -> Value:
        if value.op != "load":
            return self.value(value.op, value.dtype, args, *value.attrs)
        fresh = iter(args)
        return self.load(value.attrs[0], tuple(next(fresh) if isinstance(p, Value) else p for p in value.attrs[1]))

    def rewrite(self, results: Sequence[Result], change: Callable[[Value], Value]) -> list[Result]:
        """Applies `change` to each value, after its operands."""
        new: dict[Value, Value] = {}
        for value in values_of(results):
            args = tuple(new[arg] for arg in value.args)
            new[value] = change(value if args == value.args else self.rebuild(value, args))
        return [result._replace(value=new[result.value]) for result in results]

    def replace(self, root: Value, new: Mapping[Value, Value]) -> Value:
        done = dict(new)
        for value in cone([root]):
            if value not in done:
                args = tuple(done[arg] for arg in value.args)
                done[value] = value if args == value.args else self.rebuild(value, args)
        return done[root]

    def substitute(self, root: Value, positions: Mapping[Axis, Position]) -> Value:
        """The value at other positions of its axes."""
        moved: dict[Any, Any] = {axis: at for axis, at in positions.items() if at is not axis}
        done: dict[Value, Value] = {}

        def visit(value: Value) -> Value:
            if value.axes.isdisjoint(moved):
                return value
            if value not in done:
                done[value] = shifted(value)
            return done[value]

        def shifted(value: Value) -> Value:
            if value.op == "index":
                return self.position(moved[value.attrs[0]])
            if value.op == "load":
                index = (visit(p) if isinstance(p, Value) else moved.get(p, p) for p in value.attrs[1])
                return self.load(value.attrs[0], tuple(index))
            if value.op != "reduce":
                return self.value(value.op, value.dtype, list(map(visit, value.args)), *value.attrs)
            op, axis, band = value.attrs
            inner = {a: at for a, at in moved.items() if a in value.axes}
            own = Axis(f"{axis.name}'", axis.size) if axis in axes_of(tuple(inner.values())) else axis
            row = band and inner.get(band.row, band.row)
            band = band._replace(row=row) if isinstance(row, Axis) else None
            term = self.substitute(value.args[0], {**inner, axis: own})
            return self.value("reduce", value.dtype, [term], op, own, band)

        return visit(root)


def negated(bound: int | None) -> int | None:
    return None if bound is None else -bound


def values_of(results: Iterable[Result]) -> list[Value]:
    return cone(result.value for result in results)


def unwidened(x: Value) -> Value:
    return x.args[0] if x.op == "convert" and (x.args[0].dtype, x.dtype) in (("bf16", "f32"), ("f16", "f32")) else x


def is_constant(x: Value, number: float) -> bool:
    return x.op == "constant" and x.attrs[0] == number


def is_partial_dot(x: Value) -> bool:
    return x.op == "dot" and x.attrs[3]


def flatten(graph: Graph, kernel: Kernel, bands: Mapping[Axis, Band]) -> list[Result]:
    """What the kernel stores in its outputs, in their order."""
    stored: dict[Buffer, list[Result]] = {buffer: [] for buffer in (*kernel.outputs, *kernel.scratch)}
    new: dict[Value, Value] = {}

    def definition(buffer: Buffer, index: Index) -> Value:
        found = None
        for _, own, value in stored[buffer]:
            fixed = [(at, wanted) for at, wanted in zip(index, own) if isinstance(wanted, int) and at != wanted]
            if any(isinstance(at, int) for at, _ in fixed):
                continue
            value = graph.substitute(value, {a: at for a, at in zip(own, index) if isinstance(a, Axis)})
            for pair in fixed:
                if found:
                    test = graph.value("eq", "bool", list(map(graph.position, pair)))
                    value = graph.value("select", value.dtype, [test, value, found])
            found = value
        assert found
        return graph.convert(found, buffer.type.dtype)

    for stage in kernel.stages:
        for buffer, index, root, combine in stage.stores:
            for value in cone([root]):
                if value in new:
                    continue
                args = [new[arg] for arg in value.args]
                if value.op == "reduce":
                    new[value] = graph.reduce(value.attrs[0], args[0], value.attrs[1], bands)
                else:
                    same = graph.rebuild(value, args)
                    new[value] = definition(*same.attrs) if same.op == "load" and same.attrs[0] in stored else same
            reduced = [axis for axis in stage.axes if axis in stage.reduced]
            value = graph.reduce(combine, new[root], reduced, bands) if combine else new[root]
            stored[buffer].append(Result(buffer, index, value))
    return [result for buffer in kernel.outputs for result in stored[buffer]]
