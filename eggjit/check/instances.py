"""Draws programs that a rule's left side matches, from its patterns alone, and applies the rule to them."""

import ast
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

from eggjit.check.grower import FUEL, MAKERS, MAX_SIZE, Grower, pruned, trimmed
from eggjit.check.signatures import Dice
from eggjit.ir import DTYPES, IllTyped, Program, Type
from eggjit.ir.elementwise import PREDICATES
from eggjit.rules import Rule
from eggjit.rules.facts import FACTS, Facts
from eggjit.rules.pattern import Bindings, match_each
from eggjit.rules.terms import ProgramTerms, Term

ATTEMPTS = 20  # for each instance that is wanted
FACT_TRIES = 12  # for each variable
LARGE = 256  # elements
COMMON_DTYPES = ["f32"] * 8 + ["f16"] * 3 + ["i32", "bool"] * 2 + ["i8", "u8", *DTYPES]


class Instance(NamedTuple):
    left: Program
    right: Any  # a Program; for a fact, what is then known


class FactGrower(Grower):
    """Draws each variable again until it has one of the facts that a guard asks for, if its type allows."""

    def __init__(self, dice: Dice, facts: Sequence[Rule], asked: set[str]):
        super().__init__(dice, [fact.patterns[0] for fact in facts if fact.subject[0] in asked], 2)
        self.facts, self.asked = facts, asked

    def leaf(self, kind: Type, depth: int) -> int:
        for _ in range(0 if depth else FACT_TRIES):
            self.fuel = FUEL
            made = self.node(self.dice.rng.choice(self.makers), kind, {}, 1)
            if made is not None and self.has_fact(made):
                return made
        return super().leaf(kind, depth)

    def has_fact(self, value: int) -> bool:
        x = Term(ProgramTerms(Program(tuple(self.builder.nodes), ()), Facts(self.facts)), value)
        return any(x.graph.facts.ask(name, x) != FACTS[name].unknown(x.type) for name in self.asked)


def with_low_thresholds(rule: Rule) -> Rule:
    """A guard such as `size(x) > 100000` says when a rule pays, not when it holds. Small arrays test it far better."""

    def lowered(test: Any) -> Any:
        match test:
            case ast.BoolOp(op, values):
                return ast.BoolOp(op, list(map(lowered, values)))
            case ast.Compare(ast.Call(ast.Name("size")) as size, [ast.Gt() | ast.GtE()], [limit]) | ast.Compare(
                limit, [ast.Lt() | ast.LtE()], [ast.Call(ast.Name("size")) as size]
            ) if isinstance(limit, ast.Constant) and isinstance(limit.value, int | float) and limit.value > LARGE:
                return ast.Compare(size, [ast.GtE()], [ast.Constant(4)])
        return test

    return replace(rule, clauses=tuple(map(lowered, rule.clauses)))


def numbers_in(rule: Rule) -> list[float]:
    """The rule's own numbers and their neighbours: its guards turn there."""
    found: list[Any] = [n.value for tree in rule.clauses for n in ast.walk(tree) if isinstance(n, ast.Constant)]
    attrs = [attr for top in rule.patterns for pattern in top.walk() for attr in pattern.attrs or ()]
    for attr in attrs:
        attrs += attr if type(attr) is tuple else ()
    numbers: list[Any] = [n for n in (*found, *attrs) if type(n) in (int, float) and math.isfinite(n)]
    return [m for n in numbers for m in ((n - 1, n, n + 1) if type(n) is int else (n / 2, n * 0.9, n, n * 2))]


def dice_for(rule: Rule, rng: Random, numbers: Sequence[float]) -> Dice:
    lengths = [rng.choice([1, 2, 2, 2, 3, 3, 4, 5, 6]) for _ in range(rng.choice([1, 2, 2, 3]))]
    if rng.random() < 0.15:
        lengths.append(0)
    elif rng.random() < 0.2:
        lengths.append(rng.choice([1, 8, 12, 40, *(n for n in numbers if type(n) is int and 4 < n <= MAX_SIZE)]))
    if rng.random() < 0.02:
        lengths.append(rng.choice([130, 260]))  # past what 8 bits can count
    dtypes = [rng.choice(COMMON_DTYPES) for _ in range(3)]
    return Dice(rng, lengths, dtypes + dtypes[:1], rng.choice([2, 3, 3, 4]), numbers, rule.numerics == "fast")


def grown(rule: Rule, grower: Grower) -> Program | None:
    """A program with one output for each of the rule's patterns."""
    dice, bound, tops = grower.dice, Bindings(), []
    kind = dice.type()
    if PREDICATES.issuperset(rule.patterns[0].ops):
        kind = Type(kind.shape, "bool")
    for pattern in rule.patterns:
        if kind.size > MAX_SIZE or (top := grower.value(pattern, kind, bound, 0)) is None:
            return None
        tops.append(top)
        kind = dice.type() if dice.chance(0.2) else Type(tuple(dice.shuffled(kind.shape)), kind.dtype)
    return trimmed(grower.builder, tops)


def applied(rule: Rule, left: Program, facts: Facts, failed: list[Any]) -> Iterator[Instance]:
    """Each outcome of the rule at the program's outputs, found by the compiler's own matcher."""
    graph = ProgramTerms(left, facts)
    roots = [Term(graph, k) for k in left.outputs]
    for bound in match_each(rule.patterns, graph, left.outputs, {}, lambda _, value: graph.members(value)):
        for results in rule.outcomes(bound, roots, failed):
            if rule.kind == "rule":
                yield Instance(left, graph.finish([*(y.id for y in results), *left.outputs[len(results) :]]))
            else:
                fact, kind = FACTS[rule.subject[0]], roots[0].type
                yield Instance(left, fact.merge(fact.unknown(kind), kind, *results))


def instances(rule: Rule, facts: Sequence[Rule], count: int, seed: int, refusals: Counter[str]) -> Iterator[Instance]:
    """About `count` distinct instances that meet the guards. `refusals` counts why others did not."""
    rule = with_low_thresholds(rule)
    rng, numbers, seen, empty = Random(f"{rule.name} {seed}"), numbers_in(rule), set(), 0
    asked: set[str] = set()  # the facts that the rule reads; their own left sides make values that have them
    lucky: list[Grower] = []  # those that met the guards
    for attempt in range(4 * ATTEMPTS * count):
        if len(lucky) >= count or (attempt >= ATTEMPTS * count and len(lucky) > count // 10):
            return
        witnesses = [fact.patterns[0] for fact in facts if fact.subject[0] in asked]
        depth = rng.choice([0, 0, 1, 1, 2] if rule.clauses or asked else [0] * 7 + [1])
        grower = Grower(
            dice_for(rule, rng, numbers), rng.choice([MAKERS, witnesses or MAKERS, witnesses + MAKERS]), depth
        )
        if attempt > 8 * len(lucky) > 0 and rng.random() < 0.7:  # the guards are hard to meet
            grower = crossed(grower, rng.choice(lucky))
        if witnesses and attempt > 20 * len(lucky) and rng.random() < 0.3:
            grower = FactGrower(grower.dice, facts, asked)
        left = grown(rule, grower)
        if left is None or (key := tuple(node.key for node in left.nodes)) in seen:
            continue
        seen.add(key)
        is_empty = not left.output_types[0].size
        if is_empty and 20 * empty > len(lucky) + 20:  # they meet most guards on sizes, and would crowd out the rest
            continue
        failed: list[Any] = []
        outcomes = list(applied(rule, left, known := Facts(facts), failed))
        asked |= {name for name, _ in known.known}
        refusals.update(map(failed_guard, failed))
        if outcomes:
            lucky.append(grower)
            empty += is_empty
            yield from rng.sample(outcomes, min(len(outcomes), 2))


def crossed(new: Grower, old: Grower) -> Grower:
    """Most settings of a draw that met the guards, and the rest afresh."""
    pick = lambda kept, fresh: kept if new.dice.chance(0.75) else fresh
    makers = old.used * len(new.makers) + list(new.makers) * len(old.used) or new.makers
    return Grower(Dice(*map(pick, old.dice, new.dice)), makers, pick(old.depth, new.depth))


def simpler_instances(rule: Rule, left: Program, facts: Sequence[Rule]) -> Iterator[Instance]:
    """Those that remain when one op is made an input."""
    for cut in reversed(range(len(left.input_types), len(left.nodes))):
        yield from applied(with_low_thresholds(rule), pruned(left, left.outputs, {cut}), Facts(facts), [])


def failed_guard(cause: ast.AST | IllTyped) -> str:
    return f"`{ast.unparse(cause)}` failed" if isinstance(cause, ast.AST) else "the right side was ill-typed"
