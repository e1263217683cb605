"""The typed view of an e-graph. A value is named by any node that computes it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from eggjit.egraph.matcher import Matcher
from eggjit.ir import OPS, Node, Program, Type
from eggjit.ir.op import infer
from eggjit.rules.facts import Facts


class Step(NamedTuple):
    """A rule, applied to some nodes."""

    rule: str
    nodes: tuple[int, ...]


class EGraph:
    """The first nodes are the program's own, in order. A replaced node matches no rule, but can be extracted."""

    def __init__(self, program: Program, matcher: Matcher, facts: Facts):
        self.program, self.matcher, self.facts = program, matcher, facts
        self.nodes: list[Node] = []
        self.leaders: list[int] = []
        self.classes: dict[int, list[int]] = {}
        self.parents: dict[int, list[int]] = {}
        self.known: dict[Any, int] = {}
        self.replaced: set[int] = set()
        self.leaving: set[int] = set()  # replaced in this round. Guards see them until their successors arrive.
        self.duplicates: set[int] = set()
        self.normalized = 0  # how many nodes there were after the first stage
        self.simplified: set[int] = set()  # the nodes that it replaced
        self.step: Step | None = None  # the one being taken
        self.made_by: dict[int, Step] = {}
        self.shortcuts: list[Step] = []  # steps that ended at a value that was there already
        self.live: set[int] = set()  # values that the outputs reach through nodes that are not replaced
        self.counts: Counter[int] = Counter()
        for node in program.nodes:
            self.insert(self.canonical(node))

    def find(self, value: int) -> int:
        leaders = self.leaders
        while (leader := leaders[value]) != value:
            leaders[value] = leaders[leader]
            value = leader
        return value

    def type(self, value: int) -> Type:
        return self.nodes[value].type

    def members(self, value: int) -> Iterable[Node]:
        return [self.nodes[k] for k in self.classes[self.find(value)] if k not in self.replaced]

    def uses(self, value: int) -> int:
        """As counted when the stage began."""
        return self.counts[self.find(value)] or 1

    def canonical(self, node: Node) -> Node:
        op, args, attrs, kind = node
        args = tuple(map(self.find, args))
        if permute := OPS[op].permute:
            order = tuple(sorted(range(len(args)), key=args.__getitem__))
            if (permuted := permute(order, *attrs)) is not None:
                args, attrs = tuple(args[k] for k in order), permuted
        return Node(op, args, attrs, kind)

    def add(self, op: str, args: Sequence[int], *attrs: Any) -> int:
        types = [self.nodes[k].type for k in args]
        kind, is_identity = infer(op, types, attrs), OPS[op].is_identity
        if is_identity and is_identity(types, *attrs):
            return args[0]
        node = self.canonical(Node(op, tuple(args), attrs, kind))
        known = self.known.get(node.key)
        return self.insert(node) if known is None else known

    def insert(self, node: Node) -> int:
        number, is_opaque = len(self.nodes), "structural" in OPS[node.op].tags and node.op != "move"
        self.nodes.append(node)
        self.leaders.append(number)
        self.classes[number], self.parents[number] = [number], []
        self.matcher.add_node(
            number, node.op, None if is_opaque else (node.op, node.attrs), node.args, len(node.type.shape)
        )
        if self.step:
            self.made_by[number] = self.step
        if not is_opaque:
            for arg in node.args:
                self.parents[arg].append(number)
            if (twin := self.known.setdefault(node.key, number)) != number:
                self.drop_duplicate(number, twin)
        return number

    def drop_duplicate(self, number: int, twin: int) -> None:
        self.replaced.add(number)
        self.duplicates.add(number)
        self.matcher.add_union(number, twin)

    def settle(self) -> None:
        """Hands new nodes and unions to egglog, and takes back the equalities that follow."""
        touched: set[int] = set()
        while self.matcher.rows:
            stale: list[int] = []
            for pair in self.matcher.merges():
                leader, other = sorted(map(self.find, pair))
                if leader != other:
                    self.leaders[other] = leader
                    touched.update(self.classes[other])
                    self.classes[leader] += self.classes.pop(other)
                    stale += self.parents[other]
                    self.parents[leader] += self.parents.pop(other)
                    self.counts[leader] = max(self.counts[leader], self.counts[other])
                    if leader in self.live or other in self.live:
                        self.live.discard(leader)
                        self.revive([leader])
            for number in sorted(set(stale) - self.duplicates):
                self.nodes[number] = node = self.canonical(self.nodes[number])
                touched.add(number)
                if (twin := self.known.setdefault(node.key, number)) != number:
                    self.known[node.key] = min(number, twin)
                    self.drop_duplicate(max(number, twin), min(number, twin))
        # A node made from its own value can never be chosen, and rules would unroll it for ever.
        self.leaving |= {k for k in touched - self.replaced if self.find(k) in self.nodes[k].args}
        # A value must keep a node that rules can see, and that does not lead straight back to it.
        self.replaced |= self.leaving
        for number in sorted(self.leaving):
            value = self.find(number)
            if all(value in node.args for node in self.members(value)):
                self.replaced.discard(self.known.get(self.nodes[number].key, number))
        self.leaving = set()
        self.facts.known.clear()

    def revive(self, values: Iterable[int]) -> None:
        stack = list(values)
        while stack:
            if (value := self.find(stack.pop())) not in self.live:
                self.live.add(value)
                stack += [arg for node in self.members(value) for arg in node.args]

    def recount(self) -> None:
        """Finds the live values and their users. A view hands its users on to its operand."""
        roots = [*self.program.outputs, *self.program.effects]
        self.live = set()
        self.revive(roots)
        operands = {v: {self.find(arg) for node in self.members(v) for arg in node.args} - {v} for v in self.live}
        self.counts = Counter([*map(self.find, roots), *(arg for args in operands.values() for arg in args)])
        for value in sorted(self.live, reverse=True):
            if all(node.op == "view" for node in self.members(value)):
                self.counts.update(dict.fromkeys(operands[value], self.counts[value] - 1))
