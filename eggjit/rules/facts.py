"""Facts about values. `fact` rules derive them when a guard asks, and all that apply are merged."""

import ast
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from eggjit.ir import Type
from eggjit.ir.types import extremes
from eggjit.rules.pattern import search
from eggjit.rules.terms import Term

if TYPE_CHECKING:
    from eggjit.rules.rule import Rule

MAX_DEPTH = 16  # of one question; below that nothing is known


class Fact(NamedTuple):
    arity: int
    unknown: Callable[[Type], Any]
    merge: Callable[..., Any]  # what is known, the value's type, and what a rule claims
    holds: Callable[..., Any]  # its meaning: an array, and what is known


def narrowed(known: tuple[Any, Any], kind: Type, low: Any, high: Any) -> tuple[Any, Any]:
    """Finite bounds that leave the type say only that the value may have wrapped around."""
    least, greatest = extremes(kind.dtype)
    low, high = least if low == -math.inf else low, greatest if high == math.inf else high
    return (max(known[0], low), min(known[1], high)) if least <= low <= high <= greatest else known


def matrix_fact(holds: Callable[[np.ndarray], Any]) -> Fact:
    return Fact(0, lambda _: False, lambda _, kind: len(kind.shape) > 1, lambda x, known: not known or holds(x))


def is_symmetric(x: np.ndarray) -> bool:
    return x.shape == x.mT.shape and bool(((x == x.mT) | ((x != x) & (x.mT != x.mT))).all())


def on_diagonals(known: tuple[int, ...] | None, kind: Type, claim: Iterable[int]) -> tuple[int, ...] | None:
    return tuple(sorted(set(claim).intersection(claim if known is None else known))) if len(kind.shape) == 2 else None


def offsets(x: np.ndarray) -> set[int]:
    return {int(column - row) for row, column in np.argwhere(x != 0)}


FACTS = {
    # No element is outside these. A NaN is not outside.
    "bounds": Fact(
        2,
        lambda kind: extremes(kind.dtype if kind.kind != "?" else "f64"),
        lambda known, kind, *claim: narrowed(known, kind, *claim) if kind.kind in "biuf" else known,
        lambda x, known: x.dtype.kind == "c" or not ((x < known[0]) | (x > known[1])).any(),
    ),
    # These speak of the last two axes.
    "symmetric": matrix_fact(is_symmetric),
    "lower_triangular": matrix_fact(lambda x: not np.triu(x != 0, 1).any()),
    "upper_triangular": matrix_fact(lambda x: not np.tril(x != 0, -1).any()),
    # All but these diagonals of a matrix are zero. None stands for all.
    "diagonals": Fact(1, lambda _: None, on_diagonals, lambda x, known: known is None or offsets(x) <= set(known)),
}
# Other ways to state those. name: its count of arguments, and the facts that it makes of their syntax trees
SHORTHANDS: dict[str, tuple[int, Callable[..., list[tuple[str, list[ast.expr]]]]]] = {
    "constant": (1, lambda value: [("bounds", [value, value])]),
    "nonnegative": (0, lambda: [("bounds", [ast.Constant(0), ast.Constant(math.inf)])]),
    "diagonal": (0, lambda: [("lower_triangular", []), ("upper_triangular", [])]),
}


class Facts:
    """What is known in one graph."""

    def __init__(self, rules: Iterable["Rule"]):
        self.rules: dict[tuple[str, str], list[Rule]] = {}
        for rule in rules:
            for op in rule.patterns[0].ops:
                self.rules.setdefault((rule.subject[0], op), []).append(rule)
        self.known: dict[tuple[str, int], Any] = {}
        self.depth = 0

    def ask(self, name: str, x: Term) -> Any:
        fact, key = FACTS[name], (name, x.graph.find(x.id))
        if key in self.known or self.depth == MAX_DEPTH:
            return self.known.get(key, fact.unknown(x.type))
        self.known[key] = fact.unknown(x.type)  # the answer if a cycle leads back here
        self.depth += 1
        try:
            for op in dict.fromkeys(node.op for node in x.graph.members(x.id)):
                for rule in self.rules.get((name, op), ()):
                    for bound in search(rule.patterns[0], x.graph, x.id):
                        for claim in rule.outcomes(bound, [x]):
                            self.known[key] = fact.merge(self.known[key], x.type, *claim)
        finally:
            self.depth -= 1
        return self.known[key]
