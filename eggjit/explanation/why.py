"""Why a rule did or did not shape the result."""

import ast
import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from eggjit.diagnostics import error, suggest
from eggjit.egraph import EGraph, Tally, saturate
from eggjit.egraph.saturate import reason
from eggjit.explanation.units import duration, times
from eggjit.extract.cost import additive_costs
from eggjit.ir import Node, Program
from eggjit.ir.program import without_kernels
from eggjit.passes import MAX_NODES
from eggjit.report import Report
from eggjit.rules import Rule, RuleSet
from eggjit.rules.pattern import Pattern, match, search
from eggjit.rules.terms import Term
from eggjit.targets import Target


class Verdict(NamedTuple):
    rule: str
    cause: str  # used, disabled, class, no match, replaced, stage, guard, ill-typed, budget, nothing new, cost, applies
    detail: str
    place: str

    def __str__(self) -> str:
        return f"{self.rule} ({self.cause}): {self.detail}"


def saturated(program: Program, rules: RuleSet, numerics: str) -> list[EGraph]:
    """The optimizer keeps no e-graph, so the program and each loop body and branch are saturated again."""
    program = without_kernels(program)
    bodies = (body for node in program.walk() if node.op != "primitive" for body in node.bodies)
    return [saturate(p, rules, numerics).graph for p in dict.fromkeys([program, *bodies]) if len(p.nodes) <= MAX_NODES]


def verdict(name: str, rules: RuleSet, report: Report, target: Target, egraphs: Callable[[], list[EGraph]]) -> Verdict:
    if not (forms := [rule for rule in rules.rules if rule.name == name]):
        fix = suggest(name, {rule.name for rule in rules.rules}, "check the name, and that its file is among the rules")
        raise error("R015", f"there is no rule `{name}`", fix)
    rule, tally = forms[0], report.rules.get(name, Tally())
    if name in rules.disabled:
        found = "disabled", "A `disable` statement switches it off."
    elif rule.kind != "rule":
        found = consulted(forms, egraphs())
    elif rule not in rules.rewrites(report.numerics):
        found = "class", f"It is `{rule.numerics}`, which numerics={report.numerics!r} does not allow."
    elif name in report.rules_used:
        found = "used", f"It fired {times(tally.fired)}, and lies behind the chosen form."
    elif tally.fired:
        found = "cost", f"It fired {times(tally.fired)}, but another form was chosen.{prices(name, egraphs(), target)}"
    elif tally.refusals:
        found = refused(tally)
    elif tally.matches:
        found = "nothing new", f"It matched {times(tally.matches)}, but its result was known to be equal already."
    else:
        found = unmatched(forms, rules, egraphs(), report.notes)
    return Verdict(name, *found, f"{rule.place.file}:{rule.place.line}")


def refused(tally: Tally) -> tuple[str, str]:
    causes = "; ".join(f"{cause} ({times(count)})" for cause, count in Counter(tally.refusals).most_common(5))
    cause = "budget" if "budget" in causes else "guard" if "its guard" in causes else "ill-typed"
    return cause, f"It matched, but {causes}."


def consulted(forms: Sequence[Rule], egraphs: Sequence[EGraph]) -> tuple[str, str]:
    """Tries the left side and the guards on every value. This is all that can be said of a fact or a placement."""
    applied: set[tuple[EGraph, int]] = set()
    failed: list[Any] = []
    for graph in egraphs:
        for rule in forms:
            for value in list(graph.classes):
                for bound in search(rule.patterns[0], graph, value):
                    outcomes = replace(rule, results=()).outcomes(bound, [Term(graph, value)], failed)
                    applied.update((graph, value) for _ in outcomes)
    if applied:
        return "applies", f"This `{forms[0].kind}` holds for {len(applied)} of the e-graph's values."
    if failed:
        return refused(Tally(refusals=Counter(map(reason, failed))))
    return "no match", missing(forms, egraphs) or "Its left side is only in nodes that were replaced."


def prices(name: str, egraphs: Sequence[EGraph], target: Target) -> str:
    """The two sides' own costs, at the largest value that the rule rebuilt."""
    steps = [(graph, step) for graph in egraphs for step in graph.made_by.values() if step.rule == name]
    if not steps:
        return ""
    graph, step = max(steps, key=lambda pair: pair[0].type(pair[1].nodes[0]).size)

    def price(numbers: Iterable[int]) -> float:
        nodes = [graph.nodes[k] for k in set(numbers)]
        return sum(additive_costs(node, [graph.nodes[k] for k in node.args], target)[0] for node in nodes)

    left, right = price(step.nodes), price(k for k, maker in graph.made_by.items() if maker is step)
    remark = " The matched ops have other users, or a third form is no dearer." if right < left else ""
    return (
        f" At a value of {graph.type(step.nodes[0])}, the ops that it matched are estimated at {duration(left)}, "
        f"and those that it added at {duration(right)}.{remark}"
    )


def unmatched(forms: Sequence[Rule], rules: RuleSet, egraphs: Sequence[EGraph], notes: list[str]) -> tuple[str, str]:
    if absent := missing(forms, egraphs):
        return "no match", absent
    replacing = {rule.name for rule in rules.rules if rule.replaces}
    for part in (part for rule in forms for part in parts(rule)):
        for graph in egraphs:
            if (found := set(matching_nodes(part, graph))) and found <= graph.replaced:
                steps = (*graph.made_by.values(), *graph.shortcuts)
                if takers := sorted({s.rule for s in steps if s.nodes[0] in found and s.rule in replacing}):
                    return "replaced", f"{spelled(part)} was replaced by {', '.join(takers)}. Match what that gives."
    if len(forms[0].patterns) > 1:
        return "no match", "Each pattern matches alone, but not with the same operands as the others."
    if (tried := consulted(forms, egraphs))[0] == "guard":  # the search itself tests some guards
        return tried
    if spent := [note for note in notes if "budget" in note]:
        return "budget", f"Its left side is in the e-graph, but {spent[0]}."
    stages = ", ".join(forms[0].stages or rules.stages)
    return "stage", f"Its left side is in the e-graph, but no output needed it in the stages where it runs: {stages}."


def missing(forms: Sequence[Rule], egraphs: Sequence[EGraph]) -> str | None:
    """The smallest part of the left side that matches nothing, unless some form of the rule has none."""
    is_found = lambda part: any(True for graph in egraphs for _ in matching_nodes(part, graph))
    gaps = [next((part for part in parts(rule) if not is_found(part)), None) for rule in forms]
    if None in gaps or not (gap := gaps[-1]):
        return None
    inner = " and ".join(dict.fromkeys(spelled(operand) for operand in gap.operands if operand.ops))
    return f"Nothing has the form {spelled(gap)}{f', though the e-graph has {inner}' if inner else ''}."


def parts(rule: Rule) -> list[Pattern]:
    """Operands before their users."""
    return [part for top in rule.patterns for part in list(top.walk())[::-1] if part.ops]


def matching_nodes(pattern: Pattern, graph: EGraph) -> Iterator[int]:
    """Replaced nodes count too."""
    for k, node in enumerate(graph.nodes):

        def candidates(part: Pattern, value: int, top: Node = node) -> Iterable[Node]:
            return [top] if part is pattern else [graph.nodes[n] for n in graph.classes[graph.find(value)]]

        if node.op in pattern.ops and any(True for _ in match(pattern, graph, k, {}, candidates)):
            yield k


def spelled(pattern: Pattern) -> str:
    assert pattern.tree
    return f"`{ast.unparse(WithoutNames().visit(copy.deepcopy(pattern.tree)))}`"


class WithoutNames(ast.NodeTransformer):
    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.AST:
        return self.visit(node.value)
