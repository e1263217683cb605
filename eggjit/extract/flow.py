"""A program as the fusion planner sees it: what the placement rules say of each node, and who reads what."""

import math
from typing import Any

from eggjit.extract.cost import multiplies_matrices, stored_by_xla
from eggjit.ir import OPS, Program
from eggjit.lower.describe import is_short
from eggjit.memory.forms import memory_of
from eggjit.rules import RuleSet
from eggjit.targets import Target

MAX_INLINED = 24  # nodes behind one transparent node
ROLE_DEPTH = 6
MAX_RECOMPUTED_WORK = 600  # for each element

Reads = tuple[int | None, ...]  # the reader's loop for each dimension


class Flow:
    """A *transparent* node, such as a view or a mask, is exact and nearly free, and is repeated wherever it is used.

    `sources` and `users` look through those. A *recomputable* node is far larger than what it is made from. An
    *unsteady* one follows from a long sum in such a node, which two kernels may round differently.
    """

    def __init__(self, program: Program, rules: RuleSet, target: Target):
        self.program, self.nodes, self.target = program, program.nodes, target
        self.memory, self.bytes = memory_of(rules, target), [node.type.bytes for node in self.nodes]
        self.is_matmul = list(map(multiplies_matrices, self.nodes))
        self.roles = roles(program)
        forms = self.memory.forms(program)
        is_near = [own and own[0].gives != self.memory.main for own in forms]
        self.nests: list[Any] = [program.nest(node) if near else None for node, near in zip(self.nodes, is_near)]
        self.spaces = [own if nest else () for own, nest in zip(forms, self.nests)]  # none, if no kernel can take it
        self.inlined: dict[int, int] = {}  # the transparent nodes, and how many each stands for
        self.sources: list[list[tuple[int, Reads]]] = []
        self.users: list[set[int]] = [set() for _ in self.nodes]
        self.readers: list[list[int]] = [[] for _ in self.nodes]  # direct ones, once for each use
        self.stored = stored_by_xla(program, target)
        self.ancestors: list[int] = []  # as bit sets, each with the node itself
        self.recomputable: dict[int, tuple[frozenset[int], float]] = {}  # from these nodes, at this work
        self.unsteady: set[int] = set()
        for k, node in enumerate(self.nodes):
            self.sources.append(self.look_through(k))
            self.ancestors.append(1 << k)
            for arg in node.args + program.waits_for.get(k, ()):
                self.ancestors[k] |= self.ancestors[arg]
                self.readers[arg].append(k)
            if self.spaces[k]:
                self.classify(k)
            for source, _ in () if k in self.inlined else self.sources[k]:
                self.users[source].add(k)
        self.results = {
            s for k in program.outputs for s in ([s for s, _ in self.sources[k]] if k in self.inlined else [k])
        }
        self.results.update(program.effects)

    def look_through(self, k: int) -> list[tuple[int, Reads]]:
        found: list[tuple[int, Reads]] = []
        for slot, arg in enumerate(self.nodes[k].args):
            own = self.nests[k].reads[slot] if self.nests[k] else [None] * len(self.nodes[arg].type.shape)
            reads = tuple(None if loop is None or loop < 0 else loop for loop in own)
            through = self.sources[arg] if arg in self.inlined else [(arg, tuple(range(len(reads))))]
            found += [(source, tuple(None if dim is None else reads[dim] for dim in dims)) for source, dims in through]
        return list(dict.fromkeys(found))

    def classify(self, k: int) -> None:
        node, sources = self.nodes[k], [source for source, _ in self.sources[k]]
        is_exact = "elementwise" in OPS[node.op].tags and (node.type.kind in "biu" or node.op in ("select", "convert"))
        is_spread = 4 * sum(self.nodes[s].type.size for s in sources) <= node.type.size
        is_spread |= node.op == "convert" and self.bytes[node.args[0]] < self.bytes[k]  # the narrow one is less to read
        count = 1 + sum(self.inlined.get(arg, 0) for arg in node.args)
        if node.op in ("view", "full", "iota", "one_hot") or (is_exact and is_spread and count <= MAX_INLINED):
            self.inlined[k] = count
            return
        parts = [self.recomputable.get(s, (frozenset([s]), 0)) for s in sources]
        roots = frozenset().union(*(own for own, _ in parts))
        terms = self.points(k) / node.type.size
        work = OPS[node.op].work * terms + max((w for _, w in parts), default=0) * min(terms, 8)
        is_large = node.type.bytes > self.target.spaces[-1].bytes and k not in self.program.outputs
        share = sum(self.bytes[root] for root in roots) / self.bytes[k]
        if is_large and ((work <= MAX_RECOMPUTED_WORK and share <= 0.5) or (work <= 1 and share <= 1)):
            self.recomputable[k] = roots, work
        is_long_sum = node.type.kind == "f" and OPS[node.op].reducer in ("add", "mul") and not is_short(self.nests[k])
        follows = not self.unsteady.isdisjoint(sources) and (k in self.recomputable or not self.is_matmul[k])
        if follows or (is_long_sum and k in self.recomputable):
            self.unsteady.add(k)

    def points(self, k: int) -> int:
        return math.prod(self.nests[k].sizes)


def roles(program: Program) -> list[int]:
    """A number for each node, equal for two whose operands and users look alike for some way around."""
    nodes, numbers = program.nodes, dict[Any, int]()
    number = lambda key: numbers.setdefault(key, len(numbers))
    users: list[list[int]] = [[] for _ in nodes]
    for k, node in enumerate(nodes):
        for arg in node.args if not OPS[node.op].tags & {"structural"} else ():
            users[arg].append(k)
    found = [number((node.op, node.type, node.attrs if node.op == "einsum" else ())) for node in nodes]
    is_leaf = [not node.args or len(own) > 8 for node, own in zip(nodes, users)]
    for _ in range(ROLE_DEPTH):
        at = found.__getitem__
        found = [
            own if is_leaf[k] else number((own, frozenset(map(at, nodes[k].args)), frozenset(map(at, users[k]))))
            for k, own in enumerate(found)
        ]
    return found
