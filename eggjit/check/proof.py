"""Proves scalar exact rules with z3, once for each way to give their variables dtypes."""

import ast
import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from eggjit.check.grower import literal, trimmed
from eggjit.check.instances import Instance, applied
from eggjit.ir import DTYPES, OPS, Builder, IllTyped, Type
from eggjit.rules import Rule
from eggjit.rules.facts import Facts
from eggjit.rules.functions import FUNCTIONS
from eggjit.rules.pattern import Pattern, Variable, bind

MAX_TYPINGS = 200
# A rule that calls only these does the same at every shape, whatever made its operands.
OF_DTYPES = {"dtype", "is_bool", "is_int", "is_float", "is_complex", "greatest"}


class Proof(NamedTuple):
    typings: int = 0  # in which it was proved: all that it has, or none
    obstacle: str = ""
    refutation: tuple[Instance, list[Any]] | None = None  # to confirm in the interpreter


def can_prove() -> bool:
    return importlib.util.find_spec("z3") is not None


def is_scalar(rule: Rule) -> bool:
    is_map = lambda op: "elementwise" in OPS[op].tags
    for pattern in (part for top in rule.patterns for part in top.walk() if part.form != "literal"):
        has_free_power = "integer_pow" in pattern.ops and (not pattern.attrs or isinstance(pattern.attrs[0], Variable))
        if pattern.rest or pattern.own_axes or has_free_power or not all(map(is_map, pattern.ops)):
            return False
    for node in (node for tree in (*rule.results, *rule.clauses) for node in ast.walk(tree)):
        name = getattr(getattr(node, "func", None), "id", None)
        if isinstance(node, ast.Attribute | ast.MatMult) or (name in OPS and not is_map(name)):
            return False
        if name in FUNCTIONS and name not in OF_DTYPES:
            return False
    return len(rule.patterns) == 1 and not any(compares_operands(clause, rule) for clause in rule.clauses)


def compares_operands(clause: ast.AST, rule: Rule) -> bool:
    """In a guard, `x == y` asks whether two variables are one value, and in a proof they never are."""
    names = {name for pattern in rule.patterns[0].walk() for name in pattern.names}
    return any(isinstance(node, ast.Compare) and getattr(node.left, "id", "") in names for node in ast.walk(clause))


def typed(pattern: Pattern, builder: Builder, bound: dict[str, Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each scalar value that the pattern matches, with a new input for each variable."""
    if known := [bound[name] for name in pattern.names if name in bound]:
        options: Any = [(known[0], bound)]
    elif not pattern.ops:
        options = ((builder.input(Type((), dtype)), bound) for dtype in DTYPES)
    elif pattern.form and pattern.attrs:
        constants = filter(None, (literal(pattern.attrs[0], Type((), dtype)) for dtype in DTYPES))
        options = ((builder.add("full", (), *attrs), bound) for _, attrs in constants)
    else:
        options = typed_nodes(pattern, builder, bound)
    return ((value, more | dict.fromkeys(pattern.names, value)) for value, more in options)


def typed_nodes(pattern: Pattern, builder: Builder, bound: dict[str, Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    def operands(parts: Sequence[Pattern], bound: dict[str, Any]) -> Iterator[tuple[list[int], dict[str, Any]]]:
        if not parts:
            yield [], bound
            return
        for first, more in typed(parts[0], builder, bound):
            yield from (([first, *others], most) for others, most in operands(parts[1:], more))

    for op in [bound[pattern.family]] if pattern.family in bound else pattern.ops:
        choices = [(dtype,) for dtype in DTYPES] if op == "convert" else [pattern.attrs or ()]
        for args, more in operands(pattern.operands, bound | ({pattern.family: op} if pattern.family else {})):
            for attrs in choices:
                trial = dict(more)
                try:
                    if pattern.attrs is None or bind(pattern.attrs, attrs, trial):
                        yield builder.add(op, args, *attrs), trial
                except IllTyped:
                    continue


def prove(rule: Rule) -> Proof:
    if rule.kind != "rule" or rule.numerics != "exact" or not is_scalar(rule) or not can_prove():
        return Proof()
    from eggjit.check.smt import Undecided, difference  # z3 is optional

    builder, count = Builder(), 0
    tops = [top for top, _ in itertools.islice(typed(rule.patterns[0], builder, {}), MAX_TYPINGS + 1)]
    if len(tops) > MAX_TYPINGS:
        return Proof(obstacle=f"it has over {MAX_TYPINGS} typings")
    for instance in (each for top in tops for each in applied(rule, trimmed(builder, [top]), Facts(()), [])):
        try:
            if (args := difference(*instance)) is not None:
                return Proof(0, "it rests on an op that z3 does not know", (instance, args))
        except Undecided as reason:
            return Proof(obstacle=str(reason))
        count += 1
    return Proof(count)
