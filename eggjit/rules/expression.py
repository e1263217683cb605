"""Evaluates right-hand sides and guards. They are syntax trees, checked on loading, and never run as Python."""

import ast
import math
import operator
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from eggjit.ir import OPS, Type
from eggjit.ir.layout import view_axes
from eggjit.ir.op import require
from eggjit.ir.spec import matmul_spec
from eggjit.ir.types import scalar
from eggjit.rules.functions import FUNCTIONS
from eggjit.rules.pattern import PRECISION, Bindings, Variable, bind
from eggjit.rules.terms import Member, Term

ROOT = "="  # binds the value being rewritten, which gives a lone number its type
STEPS = "+"  # binds a count of the turns that all `for` clauses have taken in one application
CONSTANTS = {"inf": math.inf, "nan": math.nan}
MAX_ITEMS = 1024
MAX_STEPS = 10_000

# Python's operator: the op on arrays, and the function on attributes
OPERATORS: dict[type, tuple[str | None, Callable[..., Any] | None]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
    ast.FloorDiv: (None, operator.floordiv),
    ast.Mod: (None, operator.mod),
    ast.Pow: ("pow", math.pow),
    ast.MatMult: ("einsum", None),
    ast.BitAnd: ("bit_and", operator.and_),
    ast.BitOr: ("bit_or", operator.or_),
    ast.BitXor: ("bit_xor", operator.xor),
    ast.USub: ("neg", operator.neg),
    ast.Invert: ("bit_not", None),
    ast.Not: (None, operator.not_),
    ast.Eq: ("eq", operator.eq),
    ast.NotEq: ("ne", operator.ne),
    ast.Lt: ("lt", operator.lt),
    ast.LtE: ("le", operator.le),
    ast.Gt: ("gt", operator.gt),
    ast.GtE: ("ge", operator.ge),
    ast.In: (None, lambda item, items: item in items),
    ast.NotIn: (None, lambda item, items: item not in items),
}


def evaluate(tree: Any, bound: Bindings, builds: bool = True) -> Any:
    """In a guard (not `builds`), `x == y` asks whether two values are one, and makes no node."""
    return EVALUATORS[type(tree)](tree, bound, builds)


def items(trees: Iterable[ast.expr], bound: Bindings, builds: bool) -> tuple[Any, ...]:
    found: list[Any] = []
    for tree in trees:
        if isinstance(tree, ast.Starred):
            found += evaluate(tree.value, bound, builds)
        else:
            found.append(evaluate(tree, bound, builds))
    if len(found) > MAX_ITEMS:
        raise ValueError(f"a list has over {MAX_ITEMS} items")
    return tuple(found)


def target(tree: Any) -> Any:
    return Variable(tree.id) if isinstance(tree, ast.Name) else tuple(map(target, tree.elts))


def satisfy(clauses: Sequence[Any], bound: Bindings, failed: list[ast.expr] | None = None) -> Iterator[Bindings]:
    """Runs a chain of `for` clauses and conditions. Those that stop it are appended to `failed`."""
    if not clauses:
        yield bound
        return
    clause, options = clauses[0], []
    if isinstance(clause, ast.comprehension):
        for item in evaluate(clause.iter, bound, False):
            if STEPS in bound and next(bound[STEPS]) > MAX_STEPS:
                raise ValueError(f"its `for` clauses take over {MAX_STEPS:,} turns")
            found: Bindings = {}
            if not bind(target(clause.target), item, found):
                raise ValueError(f"cannot unpack {reprlib.repr(item)} into `{ast.unparse(clause.target)}`")
            options.append(bound | found)
    elif evaluate(clause, bound, False):
        options.append(bound)
    if not options and failed is not None:
        failed.append(getattr(clause, "iter", clause))
    for option in options:
        yield from satisfy(clauses[1:], option, failed)


def clauses_of(generators: Iterable[ast.comprehension]) -> list[Any]:
    """The clauses in order, with each side of an `and` by itself, so that a report can name the one that failed."""
    split = lambda test: test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
    return [clause for g in generators for clause in (g, *(part for test in g.ifs for part in split(test)))]


def as_term(value: Any, kind: Type, bound: Bindings) -> Term:
    if isinstance(value, Term):
        return value
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    require(kind.kind != "?" and (is_whole or (isinstance(value, float) and kind.kind in "fc")), "no such constant")
    number = float(value) if kind.kind in "fc" else int(value) % 2**64
    graph = bound[ROOT].graph
    return Term(graph, graph.add("full", (), scalar(number, kind.dtype), kind.shape, kind.dtype))


def build(op: str, operands: Sequence[Any], attrs: Sequence[Any], bound: Bindings) -> Term:
    """A number among the operands takes the type of the arrays beside it."""
    graph, terms = bound[ROOT].graph, [x for x in operands if isinstance(x, Term)]
    if len(terms) < len(operands):
        shape = (terms or [bound[ROOT]])[0].type.shape if "elementwise" in OPS[op].tags else ()
        typed = [x for x in operands[op == "select" :] if isinstance(x, Term)]
        terms = [as_term(x, Type(shape, (typed or [bound[ROOT]])[0].type.dtype), bound) for x in operands]
    if op == "full" and len(attrs) == 3 and not isinstance(attrs[0], complex):
        return as_term(attrs[0], Type(*attrs[1:]), bound)
    return Term(graph, graph.add(op, [x.id for x in terms], *attrs))


def call(tree: Any, bound: Bindings, builds: bool) -> Any:
    name, args = tree.func.id, items(tree.args, bound, builds)
    if name == "sum" and builds and name not in bound:
        return pairwise_sum(args[0], bound)
    if name in FUNCTIONS and name not in bound:
        return FUNCTIONS[name](*args)
    if name == "abs" and not isinstance(args[0], Term):
        return abs(*args)
    op, carried = bound.get(name) or Member(name, ())
    split = len(args) - len(OPS[op].attrs) + len(carried)
    return build(op, args[:split], carried + args[split:], bound)


def pairwise_sum(terms: Sequence[Any], bound: Bindings) -> Any:
    if len(terms) < 2:
        return terms[0] if terms else 0
    halves = terms[: len(terms) // 2], terms[len(terms) // 2 :]
    return operate(ast.Add, [pairwise_sum(half, bound) for half in halves], bound, True)


def operate(kind: type, args: Sequence[Any], bound: Bindings, builds: bool) -> Any:
    op, function = OPERATORS[kind]
    if not (builds and op and any(isinstance(x, Term) for x in args)):
        is_bounded = issubclass(kind, ast.cmpop | ast.Not) or all(isinstance(x, int | float) for x in args)
        if any(isinstance(x, Term) for x in args) and any(isinstance(x, int | float) for x in args):
            raise TypeError("a guard cannot see the elements of an array")
        if function is None or not is_bounded or any(type(x) is int and x.bit_length() > 1024 for x in args):
            raise TypeError(f"this operator cannot take {' and '.join(map(reprlib.repr, args))}")
        return function(*args)
    if kind is ast.Pow and type(args[1]) is int:
        return build("integer_pow", args[:1], args[1:], bound)
    if kind is ast.MatMult:
        spec = matmul_spec(*(len(x.type.shape) for x in args))
        require(spec, "`@` cannot take these ranks")
        assert spec
        return build(op, args, [spec._replace(precision=bound.get(PRECISION, "")).canonical()], bound)
    return build(op, args, (), bound)


def compare(tree: Any, bound: Bindings, builds: bool) -> Any:
    sides = items([tree.left, *tree.comparators], bound, builds)
    results = [operate(type(op), sides[k : k + 2], bound, builds) for k, op in enumerate(tree.ops)]
    return results[0] if len(results) == 1 else all(results)


def transpose(tree: Any, bound: Bindings, builds: bool) -> Term:
    x = evaluate(tree.value, bound, builds)
    shape = x.type.shape
    return build("view", [x], [view_axes(shape, range(len(shape))[::-1]), shape[::-1]], bound)


def comprehension(tree: Any, bound: Bindings, builds: bool) -> tuple[Any, ...]:
    return tuple(evaluate(tree.elt, each, builds) for each in satisfy(clauses_of(tree.generators), bound))


def boolean(tree: Any, bound: Bindings, _: bool) -> bool:
    return (all if isinstance(tree.op, ast.And) else any)(evaluate(value, bound, False) for value in tree.values)


EVALUATORS: dict[type, Callable[[Any, Bindings, bool], Any]] = {
    ast.Constant: lambda t, bound, _: t.value,
    ast.Name: lambda t, bound, _: bound[t.id] if t.id in bound else CONSTANTS[t.id],
    ast.Tuple: lambda t, *context: items(t.elts, *context),
    ast.List: lambda t, *context: items(t.elts, *context),
    ast.Call: call,
    ast.BinOp: lambda t, *context: operate(type(t.op), items([t.left, t.right], *context), *context),
    ast.UnaryOp: lambda t, *context: operate(type(t.op), items([t.operand], *context), *context),
    ast.Compare: compare,
    ast.BoolOp: boolean,
    ast.IfExp: lambda t, bound, builds: evaluate(t.body if evaluate(t.test, bound, False) else t.orelse, bound, builds),
    ast.Subscript: lambda t, *context: evaluate(t.value, *context)[evaluate(t.slice, *context)],
    ast.Attribute: transpose,
    ast.ListComp: comprehension,
    ast.GeneratorExp: comprehension,
}
