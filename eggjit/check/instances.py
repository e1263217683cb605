"""Draws programs that a rule's left side matches, from its patterns alone, and applies the rule to them."""

import ast
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

from eggjit.check.signatures import COUNTS, SIGNATURES, Dice, Signature
from eggjit.ir import DTYPES, OPS, Builder, IllTyped, Program, Type
from eggjit.ir.op import infer
from eggjit.ir.types import scalar
from eggjit.rules import Rule
from eggjit.rules.facts import FACTS, Facts
from eggjit.rules.pattern import Bindings, Pattern, Variable, bind, match_each
from eggjit.rules.terms import ProgramTerms, Term

FUEL = 60  # draws of a node, for one program
RETRIES = 5  # of one node
MAX_SIZE = 1 << 16  # elements in one array
ATTEMPTS = 25  # for each instance that is wanted
COMMON_DTYPES = ["f32"] * 8 + ["f16"] * 3 + ["i32", "bool"] * 2 + ["i8", "u8", *DTYPES]
ANY = Pattern()
# What a variable may stand for besides an input, so that guards on how it was made can hold
MAKERS = [Pattern((op,), rest="_") for op in ("einsum", "einsum", "mul", "view", "full", "full", "iota")]
MAKERS.append(Pattern(tuple(op for op in SIGNATURES if op in OPS), rest="_"))


class Instance(NamedTuple):
    left: Program
    right: Any  # a Program; for a fact, what is then known


class Grower:
    """Builds one program from the top down. Each method gives None where its draws do not fit."""

    def __init__(self, dice: Dice, makers: Sequence[Pattern], depth: int):
        self.dice, self.makers, self.depth = dice, makers, depth
        self.builder, self.fuel = Builder(), FUEL
        self.drawn: dict[tuple[str, Type, int], Signature] = {}  # drawing these again is how variables can repeat

    def value(self, pattern: Pattern, kind: Type, bound: Bindings, depth: int) -> int | None:
        if known := [bound[name] for name in pattern.names if name in bound]:
            return known[0] if self.builder.type(known[0]) == kind else None
        value = self.node(pattern, kind, bound, depth) if pattern.ops else self.leaf(kind, depth)
        if value is not None:
            bound.update(dict.fromkeys(pattern.names, value))
        return value

    def leaf(self, kind: Type, depth: int) -> int:
        for _ in range(2 if depth < self.depth and self.dice.chance(0.7) else 0):
            self.fuel += RETRIES
            made = self.node(self.dice.rng.choice(self.makers), kind, {}, depth + 1)
            if made is not None:
                return made
        alike = [k for k in self.builder.inputs if self.builder.type(k) == kind]
        return self.dice.rng.choice(alike) if alike and self.dice.chance(0.1) else self.builder.input(kind)

    def node(self, pattern: Pattern, kind: Type, bound: Bindings, depth: int) -> int | None:
        for _ in range(RETRIES):
            if (fuel := self.fuel) <= 0:
                break
            self.fuel, trial = fuel - 1, dict(bound)
            op = self.dice.rng.choice(pattern.ops)
            op = trial.setdefault(pattern.family, op) if pattern.family else op
            if not (signature := self.signature(pattern, op, kind, trial)):
                continue
            operands: list[int] = []
            for part, wanted in zip([*pattern.operands, *[ANY] * len(signature[0])], signature[0]):
                if (operand := self.value(part, wanted, trial, depth)) is None:
                    break
                operands.append(operand)
            else:
                if self.builder.nodes[value := self.builder.add(op, operands, *signature[1])].op == op:
                    bound.update(trial)
                    return value
        return None

    def signature(self, pattern: Pattern, op: str, kind: Type, bound: Bindings) -> Signature | None:
        count = len(pattern.operands)
        if pattern.rest:
            count = max(
                count, self.dice.rng.choice(COUNTS.get(op) or ([2, 3] if OPS[op].arity is None else [OPS[op].arity]))
            )
        if pattern.form == "literal":
            assert pattern.attrs
            return literal(pattern.attrs[0], kind)
        key = (pattern.form or op, kind, count)
        draw = OPS[op].draw or SIGNATURES[key[0]]
        is_repeated = key in self.drawn and self.dice.chance(0.4)
        for _ in range(RETRIES):  # until the attributes that the pattern fixes come up, with operands to suit them
            types, attrs = self.drawn[key] if is_repeated else draw(self.dice, kind, count)
            if is_repeated or pattern.attrs is None or bind(pattern.attrs, attrs, dict(bound)):
                break
        if pattern.attrs is not None and not pattern.form:
            attrs = filled(pattern.attrs, attrs, bound)
            if not bind(pattern.attrs, attrs, bound):
                return None
        try:
            if len(types) != count or infer(op, types, attrs) != kind or any(t.size > MAX_SIZE for t in types):
                return None
        except IllTyped:
            return None
        if (loops := OPS[op].nest) and (nest := loops(types, *attrs)) and math.prod(nest.sizes) > 16 * MAX_SIZE:
            return None
        self.drawn[key] = types, attrs
        return types, attrs


def literal(number: Any, kind: Type) -> Signature | None:
    if kind.kind in "biu" and not (math.isfinite(number) and number == int(number)):
        return None
    return [], (scalar(int(number) % 2**64 if kind.kind in "iu" else number, kind.dtype), kind.shape, kind.dtype)


def filled(wanted: Any, drawn: Any, bound: Bindings) -> Any:
    """A drawn attribute, with the parts that the pattern fixes put in."""
    if isinstance(wanted, Variable):
        return bound.get(wanted.name, drawn)
    if type(wanted) is not tuple:
        return float(wanted) if type(drawn) is float and type(wanted) is int else wanted
    parts = drawn if type(drawn) is tuple and len(drawn) == len(wanted) else (0,) * len(wanted)
    return tuple(filled(part, item, bound) for part, item in zip(wanted, parts))


def numbers_in(rule: Rule) -> list[float]:
    """The rule's own numbers and their neighbours: its guards turn there."""
    found = [n.value for tree in rule.clauses for n in ast.walk(tree) if isinstance(n, ast.Constant)]
    attrs = [attr for top in rule.patterns for pattern in top.walk() for attr in pattern.attrs or ()]
    for attr in attrs:
        attrs += attr if type(attr) is tuple else ()
    numbers = [n for n in (*found, *attrs) if type(n) in (int, float) and math.isfinite(n)]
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


def grown(rule: Rule, dice: Dice, makers: Sequence[Pattern], depth: int) -> Program | None:
    """A program with one output for each of the rule's patterns."""
    grower, bound, tops = Grower(dice, makers, depth), Bindings(), []
    kind = dice.type()
    for pattern in rule.patterns:
        if kind.size > MAX_SIZE or (top := grower.value(pattern, kind, bound, 0)) is None:
            return None
        tops.append(top)
        kind = dice.type() if dice.chance(0.2) else Type(tuple(dice.shuffled(kind.shape)), kind.dtype)
    return trimmed(grower.builder, tops)


def trimmed(builder: Builder, outputs: Sequence[int]) -> Program:
    """The program, without the inputs of abandoned draws."""
    whole, builder = builder.finish(outputs), Builder()
    used = {*whole.outputs, *(k for node in whole.nodes for k in node.args)}
    args = [builder.input(t) if k in used else -1 for k, t in enumerate(whole.input_types)]
    return builder.finish(builder.inline(whole, args))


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
    rng, numbers, seen, found, empty = Random(f"{rule.name} {seed}"), numbers_in(rule), set(), 0, 0
    asked: set[str] = set()  # the facts that the rule reads; their own left sides make values that have them
    for attempt in range(ATTEMPTS * count * 4):
        if found >= count or (attempt >= ATTEMPTS * count and found >= count // 10):
            return
        depth = rng.choice([0, 0, 1, 1, 2] if rule.clauses or asked else [0] * 7 + [1])
        witnesses = [fact.patterns[0] for fact in facts if fact.subject[0] in asked] or MAKERS
        left = grown(rule, dice_for(rule, rng, numbers), rng.choice([MAKERS, witnesses, witnesses]), depth)
        if left is None or (key := tuple(node.key for node in left.nodes)) in seen:
            continue
        seen.add(key)
        is_empty = not left.output_types[0].size
        if is_empty and 20 * empty > found + 20:  # they meet most guards on sizes, and would crowd out the rest
            continue
        failed: list[Any] = []
        outcomes = list(applied(rule, left, known := Facts(facts), failed))
        asked |= {name for name, _ in known.known}
        refusals.update(failed_guard(cause) for cause in failed)
        found, empty = found + bool(outcomes), empty + (is_empty and bool(outcomes))
        yield from rng.sample(outcomes, min(len(outcomes), 2))


def failed_guard(cause: ast.AST | IllTyped) -> str:
    return f"`{ast.unparse(cause)}` failed" if isinstance(cause, ast.AST) else "the right side was ill-typed"
