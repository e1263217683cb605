"""Builds a program that a pattern matches, from the top down."""

import math
from collections.abc import Container, Sequence
from typing import Any

from eggjit.check.signatures import COUNTS, SIGNATURES, Dice, Signature
from eggjit.ir import OPS, Builder, IllTyped, Program, Type
from eggjit.ir.op import infer
from eggjit.ir.types import scalar
from eggjit.rules.pattern import Bindings, Pattern, Variable, bind

FUEL = 60  # draws of a node, for one program
RETRIES = 5  # of one node
MAX_SIZE = 1 << 16  # elements in one array
ANY = Pattern()
# What a variable may stand for besides an input, so that guards on how it was made can hold
MAKERS = [Pattern((op,), rest="_") for op in ("einsum", "einsum", "mul", "view", "full", "full", "iota")]
MAKERS.append(Pattern(tuple(op for op in SIGNATURES if op in OPS), rest="_"))


class Grower:
    """Builds one program from the top down. Each method gives None where its draws do not fit."""

    def __init__(self, dice: Dice, makers: Sequence[Pattern], depth: int):
        self.dice, self.makers, self.depth = dice, makers, depth
        self.builder, self.fuel = Builder(), FUEL
        self.used: list[Pattern] = []  # of the makers
        self.drawn: dict[tuple[str, Type, int], Signature] = {}  # drawing these again is how variables can repeat

    def value(self, pattern: Pattern, kind: Type, bound: Bindings, depth: int) -> int | None:
        if known := [bound[name] for name in pattern.names if name in bound]:
            return known[0] if self.builder.type(known[0]) == kind else None
        value = self.node(pattern, kind, bound, depth) if pattern.ops else self.leaf(kind, depth)
        if value is not None:
            bound.update(dict.fromkeys(pattern.names, value))
        return value

    def leaf(self, kind: Type, depth: int) -> int:
        if depth and self.dice.chance(0.3):
            return self.builder.full(self.dice.constant(kind.dtype), kind)
        for _ in range(2 if depth < self.depth and self.dice.chance(0.7) else 0):
            self.fuel += RETRIES
            made = self.node(maker := self.dice.rng.choice(self.makers), kind, {}, depth + 1)
            if made is not None:
                self.used.append(maker)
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
            arity = OPS[op].arity
            count = max(count, self.dice.rng.choice(COUNTS.get(op, (2, 3))) if arity is None else arity)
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


def trimmed(builder: Builder, outputs: Sequence[int]) -> Program:
    """The program, without the inputs of abandoned draws."""
    whole, builder = builder.finish(outputs), Builder()
    used = {*whole.outputs, *(k for node in whole.nodes for k in node.args)}
    args = [builder.input(t) if k in used else -1 for k, t in enumerate(whole.input_types)]
    return builder.finish(builder.inline(whole, args))


def pruned(program: Program, outputs: Sequence[int], cuts: Container[int] = ()) -> Program:
    """The program with these values as its outputs, and those in `cuts` made inputs."""
    builder = Builder(program.input_types)
    values = list(builder.inputs)
    for k, (op, args, attrs, kind) in list(enumerate(program.nodes))[len(values) :]:
        is_cut = k in cuts and kind.kind != "?"
        values.append(builder.input(kind) if is_cut else builder.add(op, [values[a] for a in args], *attrs))
    return trimmed(builder, [values[k] for k in outputs])
