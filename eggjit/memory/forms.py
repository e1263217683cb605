"""What a target's `place` rules allow each node."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from eggjit.diagnostics import error, suggest
from eggjit.ir import Node, Program
from eggjit.ir.program import has_effects
from eggjit.memory.routes import Routes
from eggjit.rules import Rule, RuleSet
from eggjit.rules.facts import Facts
from eggjit.rules.pattern import Bindings, search
from eggjit.rules.terms import ProgramTerms, Term
from eggjit.targets import Target

SAME = "same"
MAX_SPACES = 10  # the work for one value is exponential in the number of spaces that want it
MAX_FORMS = 32


class Form(NamedTuple):
    """One way to run a node: the space of each operand, and of the result."""

    takes: tuple[str, ...]
    gives: str


Forms = tuple[Form, ...]  # the earlier wins a tie


@cache
def within(spaces: tuple[str, ...], operands: int) -> Forms:
    """The forms of a node whose result is where its operands are."""
    return tuple(Form((space,) * operands, space) for space in spaces)


class Memory:
    """A target's spaces, the moves between them, and its `place` rules."""

    def __init__(self, rules: RuleSet, target: Target):
        self.rules, self.target, self.main = rules, target, target.spaces[0].name
        self.costs = dict(zip(rules.moves, rules.move_costs))
        self.spaces = tuple(dict.fromkeys([self.main, *itertools.chain(*rules.moves)]))
        if len(self.spaces) > MAX_SPACES:
            raise error("Y002", f"the moves of `{target.name}` join over {MAX_SPACES} spaces", "merge some")
        self.routes, self.near_routes = Routes(self.costs), Routes(self.costs, closed=self.main)
        self.joins = cache(self.can_join)
        self.stated = {rule: self.read(rule) for rule in rules.of_kind("place")}
        self.rules_for = cache(lambda op: [rule for rule in self.stated if op in rule.patterns[0].ops])
        is_deep = lambda pattern: any(inner.ops for operand in pattern.operands for inner in operand.operands)
        self.deep_ops = {op for rule in self.stated if is_deep(rule.patterns[0]) for op in rule.patterns[0].ops}

    def can_join(self, maker: Forms, user: Forms) -> bool:
        """Whether a value can pass between two nodes without a store to main memory."""
        ends = {space for form in user for space in form.takes}
        return any(self.near_routes.path(form.gives, end).cost < math.inf for form in maker for end in ends)

    def read(self, rule: Rule) -> Forms:
        """The rule's forms, with a space for each operand that its head lists."""
        *takes, gives = (tuple(map(str.strip, part.split("|"))) for part in ",".join(rule.subject).split(","))
        is_inherited = gives == (SAME,)
        if math.prod(map(len, (*takes, gives))) > MAX_FORMS:
            raise error("Y002", f"`{rule.name}` allows over {MAX_FORMS} choices of spaces", "allow fewer", rule.place)
        for space in itertools.chain(*takes, () if is_inherited else gives):
            self.require(space, f"`{rule.name}`", rule.place)
        choices = itertools.product(itertools.product(*takes), gives)
        return tuple(Form(spaces, spaces[0] if is_inherited else space) for spaces, space in choices)

    def require(self, space: str, user: str, place: Any = None) -> str:
        if space not in self.spaces:
            fix = suggest(space, self.spaces, f"name one of {', '.join(self.spaces)}")
            raise error("Y001", f"{user} names `{space:.60}`, which is no space of `{self.target.name}`", fix, place)
        return space

    def forms(self, program: Program) -> list[Forms]:
        """Each node's, by the first rule that takes it. Patterns and `uses` look through pins and moves."""
        behind, nodes = list(range(len(program.nodes))), list(program.nodes)
        if markers := [k for k, node in enumerate(nodes) if node.op in ("pin", "move")]:
            for k in markers:
                behind[k] = behind[nodes[k].args[0]]
            nodes = [node._replace(args=tuple(behind[arg] for arg in node.args)) for node in nodes]
        graph = ProgramTerms(Program(tuple(nodes), ()), Facts(self.rules.of_kind("fact")))
        reads = (arg for k, node in enumerate(nodes) if behind[k] == k for arg in set(node.args))
        graph.counts = Counter([*reads, *(behind[k] for k in program.outputs)])
        # Equal nodes with like operands are matched once, unless a pattern looks deeper than that.
        kinds = [(n.op, n.type, n.attrs if n.op != "input" else (), graph.uses(k)) for k, n in enumerate(nodes)]
        known: dict[Any, Forms] = {}
        found = []
        for k, node in enumerate(nodes):
            key = (kinds[k], *map(kinds.__getitem__, node.args), *map(node.args.index, node.args))
            if key not in known or node.op in self.deep_ops:
                known[key] = self.first_match(graph, k)
            found.append(known[key])
        return found

    def first_match(self, graph: ProgramTerms, k: int) -> Forms:
        node = graph.nodes[k]
        if node.op == "pin":
            return within((self.require(node.attrs[0], "a pin"),), 1)
        for rule in () if has_effects(node) else self.rules_for(node.op):
            for bound in search(rule.patterns[0], graph, k):
                for _ in rule.outcomes(bound, [Term(graph, k)]):
                    ranks = ranks_in_pattern(rule, bound, node)
                    spread = lambda takes, ranks=ranks: tuple(takes[min(rank, len(takes) - 1)] for rank in ranks)
                    return tuple(dict.fromkeys(Form(spread(takes), gives) for takes, gives in self.stated[rule]))
        return ()


def ranks_in_pattern(rule: Rule, bound: Bindings, node: Node) -> Sequence[int]:
    """Where each operand stands in the pattern, which may have matched them in another order."""
    slots = list(range(len(node.args)))
    named = {}
    for rank, operand in enumerate(rule.patterns[0].operands):
        value = next((bound[name].id for name in operand.names if name in bound), None)
        if (slot := next((slot for slot in slots if node.args[slot] == value), None)) is not None:
            named[slot] = rank
            slots.remove(slot)
    rest = (rank for rank in range(len(node.args)) if rank not in named.values())
    return [named[slot] if slot in named else next(rest) for slot in range(len(node.args))]


@lru_cache(maxsize=16)
def memory_of(rules: RuleSet, target: Target) -> Memory:
    return Memory(rules, target)
