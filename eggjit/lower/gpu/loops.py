"""Orders a launch's values into loops. Each value leaves every loop that it does not depend on, and reductions over
one axis share a loop unless one needs another's result.

A block computes on tiles of rows by columns. So a loop takes its axis a tile at a time, as the columns, unless
something in it has columns already: then it takes one position at a time.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eggjit.lower.gpu.graph import Result, is_partial_dot, values_of
from eggjit.lower.gpu.launches import Launch
from eggjit.lower.kernel import Axis, Unsupported, Value, cone
from eggjit.lower.masks import Band


class Loop(NamedTuple):
    """After its steps, each trip adds to the reductions in `folds`."""

    axis: Axis
    is_tiled: bool
    steps: "list[Step]"
    folds: Sequence[Value] = ()


Step = Value | Result | Loop


class Scope(NamedTuple):
    single: frozenset[Axis]  # at one position, or the rows
    columns: frozenset[Axis]
    known: frozenset[Value]


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Loop):
            yield from walk(step.steps)


def band_of(loop: Loop, row: Axis) -> Band | None:
    found = {fold.attrs[2] for fold in loop.folds}
    band = found.pop() if len(found) == 1 else None
    return band if band and band.row is row and loop.is_tiled else None


def loops(launch: Launch) -> list[Step]:
    dots = [x for x in values_of(launch.stores) if x.op == "dot"]
    matrix_axes = frozenset(axis for dot in dots for axis in dot.attrs[1:3])

    def block(terms: Sequence[Value], results: Sequence[Result], scope: Scope) -> list[Step]:
        bound = scope.single | scope.columns
        unbound = lambda result: [p for p in result.index if isinstance(p, Axis) and p not in bound]
        passes = passes_before([*terms, *(result.value for result in results)], bound, scope.known)
        steps: list[Step] = []
        for count in range(max(passes.values(), default=0) + 1):
            ready = [x for x, own in passes.items() if own == count]
            siblings: dict[tuple[Axis, bool], list[Value]] = {}
            for x in ready:
                require_one_column(x, scope)
                if x.op == "reduce":
                    is_outer = x.args[0].op == "reduce" and x.args[0].attrs[0] == x.attrs[0]
                    is_tiled = can_tile(x.attrs[1], [x.args[0]], scope) and not (is_outer and not dots)
                    siblings.setdefault((x.attrs[1], is_tiled), []).append(x)
            for (axis, is_tiled), folds in siblings.items():
                body = block([arg for x in folds for arg in x.args], [], inside(scope, axis, is_tiled))
                steps.append(Loop(axis, is_tiled, body, folds))
            plain = [x for x in ready if x.op != "reduce"]
            plain.sort(key=lambda x: not (dots and x.op == "load" and not x.args))  # loads go before any wait
            steps += plain
            scope = scope._replace(known=scope.known.union(ready))
        maps: dict[tuple[Axis, bool], list[Result]] = {}
        for result in results:
            if len(scope.columns.intersection(result.index)) > 1:  # type: ignore[arg-type]
                raise Unsupported("a result would need tiles of three axes")
            if axes := sorted(unbound(result), key=matrix_axes.__contains__):
                is_tiled = len(axes) == 1 and scope.columns.isdisjoint(result.index)
                maps.setdefault((axes[0], is_tiled and can_tile(axes[0], [result.value], scope)), []).append(result)
            else:
                steps.append(result)
        return steps + [Loop(*key, block([], group, inside(scope, *key))) for key, group in maps.items()]

    def can_tile(axis: Axis, terms: Sequence[Value], scope: Scope) -> bool:
        if axis in matrix_axes:
            return True
        taken = (scope.columns | matrix_axes) - {axis}
        return all(taken.isdisjoint(x.axes) for x in cone(terms) if axis in x.axes or x in terms)

    def inside(scope: Scope, axis: Axis, is_tiled: bool) -> Scope:
        if axis in launch.whole and is_tiled and axis in scope.columns:
            return scope
        if axis is launch.row:
            raise Unsupported(f"a loop over the rows, {axis}, lies inside a block")
        known = frozenset(x for x in scope.known if axis not in x.axes)
        if is_tiled:
            return Scope(scope.single - {axis}, scope.columns | {axis}, known)
        return Scope(scope.single | {axis}, scope.columns - {axis}, known)

    def require_one_column(x: Value, scope: Scope) -> None:
        axes, own = x.axes, x.attrs[1:3] if x.op == "dot" else ()
        if x.op == "reduce" and not is_partial_dot(x.args[0]) and x.attrs[1] in matrix_axes:
            axes = axes | {x.attrs[1]}
        if not scope.columns.issuperset(own) or len((axes & (scope.columns | matrix_axes)) - set(own[:1])) > 1:
            raise Unsupported("a value would need tiles of three axes")

    terms = [crossing.result.value for crossing in launch.crossings]
    return block(terms, launch.results, Scope(frozenset((*launch.batch, launch.row)), launch.whole, frozenset()))


def passes_before(roots: Sequence[Value], bound: frozenset[Axis], known: frozenset[Value]) -> dict[Value, int]:
    """What the roots need that can be computed here, operands first, and how many loops must run before each."""
    found: dict[Value, int] = {}
    seen: dict[tuple[Value, frozenset[Axis]], int] = {}

    def visit(value: Value, inner: frozenset[Axis]) -> int:
        inner = inner & value.axes  # the axes of loops between here and the value
        if (value, inner) not in seen:
            is_here = not inner and value.axes <= bound
            count = 0
            if not (is_here and value in known):
                for arg in value.args:
                    count = max(count, visit(arg, inner | {value.attrs[1]} if value.op == "reduce" else inner))
                if is_here:
                    count = found[value] = count + (value.op == "reduce")
            seen[value, inner] = count
        return seen[value, inner]

    for root in roots:
        visit(root, frozenset())
    return found
