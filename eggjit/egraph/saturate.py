"""Runs the rules, stage by stage. Budgets count nodes and rounds, so the same program gives the same e-graph."""

import ast
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from eggjit.egraph.graph import EGraph, Step
from eggjit.egraph.matcher import Matcher, calls
from eggjit.ir import Program
from eggjit.rules import Rule, RuleSet
from eggjit.rules.facts import Facts
from eggjit.rules.pattern import match_each
from eggjit.rules.terms import Term


class Budget(NamedTuple):
    nodes: int = 3000  # new ones in each stage, and `nodes_per_op` more for each op of the program
    nodes_per_op: int = 4
    rounds: int = 32  # in each stage
    matches_per_node: int = 3  # in one round, for each node that a stage may add
    share: float = 0.5  # of a stage's nodes that one rule may add
    seconds: float = 120  # an emergency stop


BUDGET = Budget()


@dataclass
class Tally:
    """What became of one rule."""

    matches: int = 0
    fired: int = 0
    seconds: float = 0.0
    refusals: Counter[str] = field(default_factory=Counter)  # by the guard that failed, or another cause


class Saturation(NamedTuple):
    graph: EGraph
    tallies: dict[str, Tally]
    stops: list[str]  # the budgets that ran out
    timed_out: bool


def saturate(program: Program, rules: RuleSet, numerics: str, budget: Budget = BUDGET) -> Saturation:
    with Matcher(rules.rewrites(numerics)) as matcher:
        run = Run(EGraph(program, matcher, Facts(rules.of_kind("fact"))), budget)
        for stage in rules.stages:
            run.stage(stage)
            if stage == rules.stages[0]:
                run.graph.normalized, run.graph.simplified = len(run.graph.nodes), set(run.graph.replaced)
    return Saturation(run.graph, dict(run.tallies), list(run.stops), run.timed_out)


class Run:
    def __init__(self, graph: EGraph, budget: Budget):
        self.graph, self.budget, self.rules = graph, budget, graph.matcher.rules
        self.calls = [calls(rule) for rule in self.rules]
        self.tops = [[found.index(top) for top in rule.patterns] for rule, found in zip(self.rules, self.calls)]
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self.stops: dict[str, None] = {}
        self.seen: set[tuple[int, ...]] = set()
        self.waiting: list[tuple[int, ...]] = []  # matches at values that nothing needs yet
        self.deadline, self.timed_out = time.monotonic() + budget.seconds, False

    def stage(self, stage: str) -> None:
        graph = self.graph
        allowed = self.budget.nodes + self.budget.nodes_per_op * len(graph.program.nodes)
        limit, added = len(graph.nodes) + allowed, Counter[str]()
        graph.settle()
        graph.recount()
        for _ in range(self.budget.rounds):
            if "matches" in self.stops:  # classes have collapsed, and any further search could fill the memory
                return
            found = set(filter(self.has_distinct_tops, map(tuple, graph.matcher.matches(stage)))) - self.seen
            self.seen |= found
            if len(found) > self.budget.matches_per_node * allowed:
                self.stops["matches"] = None
            queue, self.waiting, has_changed = sorted([*found, *self.waiting]), [], False
            for row in queue:
                rule, before = self.rules[row[0]], len(graph.nodes)
                if not (graph.replaced.isdisjoint(row[1:]) and graph.leaving.isdisjoint(row[1:])):
                    continue
                if graph.find(row[1]) not in graph.live or stage not in (rule.stages or [stage]):
                    self.waiting.append(row)
                elif before >= limit or added[rule.name] >= self.budget.share * allowed:
                    self.stops[f"nodes in {stage}" if before >= limit else f"nodes for {rule.name}"] = None
                    self.tallies[rule.name].refusals["the budget of nodes was spent"] += 1
                elif time.monotonic() > self.deadline:
                    self.stops["time"], self.timed_out = None, True
                else:
                    has_changed |= self.apply(row[0], row[1:])
                    added[rule.name] += len(graph.nodes) - before
            graph.settle()
            if not has_changed or len(graph.nodes) >= limit:
                return
        self.stops[f"rounds in {stage}"] = None

    def has_distinct_tops(self, row: tuple[int, ...]) -> bool:
        tops = self.tops[row[0]]
        return len(tops) == 1 or len({row[1 + k] for k in tops}) == len(tops)

    def apply(self, number: int, nodes: tuple[int, ...]) -> bool:
        graph, rule, start = self.graph, self.rules[number], time.perf_counter()
        chosen, tops = dict(zip(self.calls[number], nodes)), [nodes[k] for k in self.tops[number]]
        node_for = lambda p, value: [graph.nodes[chosen[p]]] if graph.find(chosen[p]) == graph.find(value) else []
        tally, has_fired, graph.step = self.tallies[rule.name], False, Step(rule.name, nodes)
        failed: list[Any] = []
        for bound in match_each(rule.patterns, graph, tops, {}, node_for):
            tally.matches += 1
            for results in rule.outcomes(bound, [Term(graph, top) for top in tops], failed):
                for top, result in zip(tops, results):
                    has_fired |= self.equate(rule, top, result.id)
            if has_fired and rule.replaces:
                break
        tally.fired += has_fired
        for cause in failed:
            tally.refusals[reason(cause)] += 1
        tally.seconds += time.perf_counter() - start
        return has_fired

    def equate(self, rule: Rule, old: int, new: int) -> bool:
        graph = self.graph
        is_new = graph.find(old) != graph.find(new)
        if is_new:
            graph.matcher.add_union(old, new)
            graph.revive([new])
            if graph.step and graph.made_by.get(new) is not graph.step:
                graph.shortcuts.append(graph.step)
        if rule.replaces and old != new:
            graph.leaving.add(old)
        return is_new


@lru_cache(maxsize=1024)
def reason(cause: Any) -> str:
    is_guard = isinstance(cause, ast.AST)
    return f"its guard `{ast.unparse(cause)}` failed" if is_guard else f"its right side is ill-typed: {cause}"
