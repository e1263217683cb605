"""Left-hand sides, and how they bind variables."""

import ast
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from eggjit.ir import OPS, Node
from eggjit.ir.layout import view_axes
from eggjit.ir.spec import PRECISIONS, matmul_spec, parse_spec
from eggjit.ir.types import scalar
from eggjit.rules.terms import Member, Term, Terms

Bindings = dict[str, Any]
PRECISION = "@"  # binds the highest precision among the products that `@` matched


@dataclass(frozen=True)
class Variable:
    """Stands for an attribute."""

    name: str


@dataclass(frozen=True, eq=False)
class Pattern:
    """A node with one of `ops`. With none, any value."""

    ops: tuple[str, ...] = ()
    operands: tuple["Pattern", ...] = ()
    rest: str | None = None  # binds the remaining operands
    attrs: tuple[Any, ...] | None = None  # literals, Variables and tuples of them; None matches any
    names: tuple[str, ...] = ()  # bound to the value
    family: str | None = None
    form: str | None = None  # a key of FORMS
    own_axes: Any = None  # matched with the axes of a view that changes nothing
    tree: ast.expr | None = None  # as it was written

    def walk(self) -> Iterator["Pattern"]:
        yield self
        for operand in self.operands:
            yield from operand.walk()


# The nodes to try for a pattern, given the value that it must match.
Candidates = Callable[[Pattern, int], Iterable[Node]]


def match(pattern: Pattern, graph: Terms, value: int, bound: Bindings, nodes: Candidates) -> Iterator[Bindings]:
    """Each way to extend `bound`. The operands of an op that permutes match in any order."""
    if pattern.names or pattern.own_axes:
        term, bound = Term(graph, value), dict(bound)
        if not all(bind(Variable(name), term, bound) for name in pattern.names):
            return
        shape = term.type.shape
        if pattern.own_axes and not bind(pattern.own_axes, view_axes(shape, range(len(shape))), bound):
            return
    if not pattern.ops:
        yield bound
        return
    count = len(pattern.operands)
    for node in nodes(pattern, value):
        if node.op not in pattern.ops or len(node.args) < count or (len(node.args) > count and not pattern.rest):
            continue
        permute = OPS[node.op].permute
        for order in orders(pattern, node, nodes) if permute else [None]:
            attrs = permute(order, *node.attrs) if permute else node.attrs
            if attrs is not None:
                args = [node.args[k] for k in order] if order else node.args
                if (extended := bind_node(pattern, graph, node, args, attrs, bound)) is not None:
                    yield from match_each(pattern.operands, graph, args, extended, nodes)


def match_each(
    patterns: Sequence[Pattern], graph: Terms, values: Sequence[int], bound: Bindings, nodes: Candidates
) -> Iterator[Bindings]:
    if not patterns:
        yield bound
        return
    for extended in match(patterns[0], graph, values[0], bound, nodes):
        yield from match_each(patterns[1:], graph, values[1:], extended, nodes)


def search(pattern: Pattern, graph: Terms, value: int) -> Iterator[Bindings]:
    """Each match at one value."""
    return match(pattern, graph, value, {}, lambda _, value: graph.members(value))


def orders(pattern: Pattern, node: Node, nodes: Candidates) -> Iterator[tuple[int, ...]]:
    """The orders of a node's operands that put a possible match in each of the pattern's places."""
    fits = lambda part, value: not part.ops or any(each.op in part.ops for each in nodes(part, value))
    places = [[k for k, value in enumerate(node.args) if fits(part, value)] for part in pattern.operands]
    for first in itertools.islice(itertools.product(*places), 4096):
        if len(set(first)) == len(first):
            yield (*first, *(k for k in range(len(node.args)) if k not in first))


def bind_node(
    pattern: Pattern, graph: Terms, node: Node, args: Sequence[int], attrs: tuple[Any, ...], bound: Bindings
) -> Bindings | None:
    bound = dict(bound)
    if pattern.form:
        return bound if FORMS[pattern.form](pattern, [graph.type(k).shape for k in args], attrs, bound) else None
    if pattern.attrs is not None and not bind(pattern.attrs, attrs, bound):
        return None
    member = Member(node.op, attrs if pattern.attrs is None else ())
    if pattern.family and not bind(Variable(pattern.family), member, bound):
        return None
    rest = tuple(Term(graph, k) for k in args[len(pattern.operands) :]) if pattern.rest else ()
    return bound if bind(Variable(pattern.rest or "_"), rest, bound) else None


def bind(wanted: Any, found: Any, bound: Bindings) -> bool:
    """Matches an attribute, and adds its variables to `bound`."""
    if isinstance(wanted, Variable):
        return wanted.name == "_" or same(bound.setdefault(wanted.name, found), found)
    if type(wanted) is tuple:
        fits = isinstance(found, tuple | list) and len(wanted) == len(found)
        return fits and all(bind(part, item, bound) for part, item in zip(wanted, found))
    return same(wanted, found)


def same(a: Any, b: Any) -> bool:
    """Equality that tells 0.0 from -0.0, and joins NaNs. An integer has one zero, which is like both."""
    if type(b) is float and isinstance(a, int | float):
        return (a == b and math.copysign(1, a) == math.copysign(1, b)) or (a != a and b != b)
    return a is b or a == b


def is_literal(pattern: Pattern, _: Any, attrs: tuple[Any, ...], bound: Bindings) -> bool:
    """A number matches a constant that holds it, rounded to the constant's type if that is a float."""
    assert pattern.attrs
    (number,), (value, _, dtype) = pattern.attrs, attrs
    if type(value) is float and math.isfinite(value) and value:
        number = scalar(float(number), dtype)
    return same(number, value)


def is_matmul(_: Pattern, shapes: Sequence[Any], attrs: tuple[Any, ...], bound: Bindings) -> bool:
    found, wanted = parse_spec(attrs[0]), matmul_spec(*map(len, shapes))
    bound[PRECISION] = max(bound.get(PRECISION, ""), found.precision, key=PRECISIONS.index)
    return wanted is not None and wanted.canonical() == found._replace(precision="").canonical()


def is_transpose(_: Pattern, shapes: Sequence[Any], attrs: tuple[Any, ...], bound: Bindings) -> bool:
    return attrs == (view_axes(shapes[0], range(len(shapes[0]))[::-1]), shapes[0][::-1])


FORMS = {"literal": is_literal, "matmul": is_matmul, "transpose": is_transpose}
