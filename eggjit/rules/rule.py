"""What a rule file declares, and how one declaration applies to one match."""

import ast
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from eggjit.diagnostics import Place, error
from eggjit.ir import IllTyped
from eggjit.options import NUMERICS
from eggjit.rules.expression import ROOT, STEPS, as_term, evaluate, satisfy
from eggjit.rules.pattern import Bindings, Pattern
from eggjit.rules.terms import Term

MISTAKES = TypeError, ValueError, LookupError, ArithmeticError, AttributeError  # of a rule's author


@dataclass(frozen=True, eq=False)
class Rule:
    """A rewrite, a fact or a placement. A two-way rule, or one with `maybe_view`, is several with one name."""

    kind: str  # "rule", "fact" or "place"
    name: str
    patterns: tuple[Pattern, ...]
    results: tuple[ast.expr, ...]
    clauses: tuple[Any, ...]  # `for` clauses and conditions, in order
    place: Place
    text: str
    numerics: str = "exact"
    replaces: bool = False
    stages: tuple[str, ...] = ()  # none means all
    subject: tuple[str, ...] = ()  # a fact's name; or the text on each side of a placement's arrow

    def outcomes(self, bound: Bindings, roots: list[Term], failed: list[Any] | None = None) -> Iterator[list[Any]]:
        """The results for each way to meet the guards. A guard that fails, or an IllTyped, is appended to `failed`."""
        try:
            for each in satisfy(self.clauses, bound | {ROOT: roots[0], STEPS: itertools.count()}, failed):
                try:
                    yield [self.result(tree, each | {ROOT: root}) for tree, root in zip(self.results, self.each(roots))]
                except IllTyped as problem:
                    if failed is not None:
                        failed.append(IllTyped(*problem.args))  # its traceback would keep the whole e-graph alive
        except (*MISTAKES, IllTyped) as problem:
            fix = "check what each function takes, in docs/rule-language.md"
            raise error("R020", f"`{self.name}` failed on {roots[0]}: {problem!s:.200}", fix, self.place) from problem

    def each(self, roots: list[Term]) -> list[Term]:
        return roots if self.kind == "rule" else roots[:1] * len(self.results)

    def result(self, tree: ast.expr, bound: Bindings) -> Any:
        if self.kind != "rule":
            return evaluate(tree, bound, builds=False)
        kind = bound[ROOT].type
        term = as_term(evaluate(tree, bound), kind, bound)
        if term.type != kind:
            raise IllTyped(f"the right side is {term.type}, and the left is {kind}")
        return term


@dataclass(frozen=True, eq=False)
class RuleSet:
    rules: tuple[Rule, ...]  # in order of priority: the last file's come first
    stages: tuple[str, ...]
    moves: tuple[tuple[str, str], ...]
    move_costs: tuple[float, ...]  # for a byte
    disabled: frozenset[str]
    digest: str  # of every file's text

    def of_kind(self, kind: str) -> list[Rule]:
        return [rule for rule in self.rules if rule.kind == kind and rule.name not in self.disabled]

    def rewrites(self, numerics: str) -> list[Rule]:
        allowed = NUMERICS[: NUMERICS.index(numerics) + 1]
        return [rule for rule in self.of_kind("rule") if rule.numerics in allowed]
