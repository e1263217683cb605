"""Draws whole programs, from the outputs down."""

from functools import cache

from eggjit.check.grower import MAKERS, Grower, trimmed
from eggjit.check.signatures import Dice
from eggjit.ir import Program, Type
from eggjit.rules import load_rules
from eggjit.rules.pattern import Pattern

# The ops that real programs are mostly made of
COMMON = ["add", "sub", "mul"] * 3 + ["einsum", "view"] * 4 + ["reduce_sum"] * 3
COMMON += ["reduce_max", "div", "exp", "tanh", "square", "maximum", "select", "lt", "gather", "slice", "reshape"]


@cache
def motifs() -> list[Pattern]:
    """The left sides of the shipped rules, which a program of random ops would seldom hold."""
    return [rule.patterns[0] for rule in load_rules().rewrites("fast")]


class ProgramGrower(Grower):
    """Every operand is grown in turn, until the ops are spent. Values are shared where their types agree."""

    def __init__(self, dice: Dice, ops: int):
        super().__init__(dice, (), 0)
        self.ops = ops

    def leaf(self, kind: Type, depth: int) -> int:
        dice = self.dice
        alike = [k for k, node in enumerate(self.builder.nodes) if node.type == kind]
        if alike and depth and dice.chance(0.25):
            return dice.rng.choice(alike[::-1])
        for _ in range(4 if self.ops > 0 and (not depth or dice.chance(0.85 - 0.08 * depth)) else 0):
            common = Pattern((dice.rng.choice(COMMON),), rest="_")
            pattern = dice.rng.choice([common, common, common, MAKERS[-1], *dice.rng.choices(motifs(), k=2)])
            cost = sum(bool(part.ops) for part in pattern.walk())
            self.ops, self.fuel = self.ops - cost, 30
            if (made := self.node(pattern, kind, {}, depth + 1)) is not None:
                self.fuel = 30
                return made
            self.ops += cost
        return self.builder.input(kind)


def random_program(dice: Dice, max_ops: int) -> Program:
    grower = ProgramGrower(dice, dice.rng.randint(1, max_ops))
    outputs = [grower.leaf(dice.type(), 0)]
    while grower.ops > 0 and len(outputs) < 3:
        outputs.append(grower.leaf(dice.type(), 0))
    return trimmed(grower.builder, outputs)
