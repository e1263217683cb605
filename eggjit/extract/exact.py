"""Optimal extraction for additive costs: shrink the graph, split it into parts, and solve each part with HiGHS.

The textbook integer program has a weak relaxation: it spreads a class over many nodes and pays a sliver of each term
below. Extraction is optimal delete-free planning, so that field's remedy applies: landmarks, sets of nodes of which
every selection has one. With them most parts are proved optimal before any branching.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from heapq import heapify, heappop, heappush
from random import Random
from typing import NamedTuple

import highspy
import networkx as nx
import numpy as np

from eggjit.diagnostics import error
from eggjit.extract.graph import Graph, reachable, total_cost
from eggjit.extract.greedy import bits, greedy, settle
from eggjit.extract.search import extract

TOLERANCE = 1e-7  # a selection this close to the bound, as a share of its part's cost, counts as optimal
MAX_BIT_SETS = 50_000  # classes; the sets of what each class needs take quadratic memory
LANDMARKS_PER_ROUND = 10
PATIENCE = 8  # rounds of cuts that together must close a tenth of the gap
VIOLATION = 1e-3  # the least by which a cut must separate the relaxed solution


class Solution(NamedTuple):
    choices: dict[int, int]
    cost: float
    gap: float  # (cost - lower bound) over the larger of their magnitudes; 0 means proved optimal


def extract_exact(graph: Graph, seconds: float) -> Solution:
    """The cheapest selection found in about `seconds`. It is never worse than the default extractor's."""
    if not seconds >= 0:
        raise error("X005", f"the time limit is {seconds} seconds", "give zero or more")
    deadline = time.monotonic() + seconds
    reduced = Reduced(graph, extract(graph))
    reduced.simplify(deadline)
    choices, unproved = dict(reduced.best), 0.0
    parts = sorted(reduced.parts(), key=lambda part: len(part.nodes))
    for part in parts:
        now = time.monotonic()
        solver = Solver(part.graph, part.start, deadline if part is parts[-1] else (now + deadline) / 2)
        unproved += solver.solve()
        choices.update((graph.owner[part.nodes[node]], part.nodes[node]) for node in solver.best.values())
    cost = total_cost(graph, choices)
    return Solution(reachable(graph, choices), cost, unproved and unproved / max(abs(cost), abs(cost - unproved)))


class Part(NamedTuple):
    graph: Graph
    start: dict[int, int]
    nodes: list[int]  # what each node is in the whole graph


class Reduced:
    """A graph under reductions that keep an optimal selection. Classes and nodes keep their numbers."""

    def __init__(self, graph: Graph, start: Mapping[int, int]) -> None:
        # An acyclic choice for every class, removed ones too: the warm start, and the way back to the whole graph.
        self.best = greedy(graph) | dict(start)
        self.cost = list(graph.cost)
        self.children = [frozenset(children) for children in graph.children]
        self.roots = set(graph.roots)
        self.members = {
            eclass: [node for node in graph.members[eclass] if self.best.keys() >= self.children[node]]
            for eclass in self.best
        }
        self.less_is_cheaper = min(graph.cost, default=0) >= 0
        self.users: dict[int, set[int]] = {}
        self._drop_unreachable()

    def simplify(self, deadline: float) -> None:
        """Each reduction feeds the others, so repeat them while a round removes a hundredth of the graph."""
        before = math.inf
        while (size := sum(1 + len(self.children[n]) for ns in self.members.values() for n in ns)) < 0.99 * before:
            before = size
            for reduction in self._inline, self._drop_dominated, self._use_needs, self._detach_roots:
                if time.monotonic() >= deadline:
                    return
                reduction()
                self._drop_unreachable()

    def parts(self) -> Iterator[Part]:
        """The pieces that share no class. Apart, their search trees add up; together they would multiply."""
        for component in nx.connected_components(nx.from_dict_of_lists(self.users)):
            number = {eclass: index for index, eclass in enumerate(sorted(component))}
            owner = {node: number[eclass] for eclass in number for node in self.members[eclass]}
            graph = Graph(
                list(owner.values()),
                [tuple(sorted(number[child] for child in self.children[node])) for node in owner],
                [self.cost[node] for node in owner],
                [number[eclass] for eclass in number if eclass in self.roots],
            )
            best = {self.best[eclass] for eclass in number}
            yield Part(graph, {owner[node]: index for index, node in enumerate(owner) if node in best}, list(owner))

    def _drop_unreachable(self) -> None:
        """Remove the classes that no root reaches, and find the classes that use each of the others."""
        self.users = users = {root: set() for root in self.roots}
        queue = list(self.roots)
        for eclass in queue:
            for node in self.members[eclass]:
                for child in self.children[node]:
                    if child not in users:
                        users[child] = set()
                        queue.append(child)
                    users[child].add(eclass)
        self.members = {eclass: nodes for eclass, nodes in self.members.items() if eclass in users}

    def _drop_dominated(self) -> None:
        """Remove a node if a sibling costs no more and needs no other class."""
        for eclass, nodes in self.members.items():
            if len(nodes) == 1:
                continue
            kept: dict[int, list[int]] = defaultdict(list)  # by one of their children, to avoid comparing all pairs
            for node in sorted(nodes, key=lambda node: (self.cost[node], len(self.children[node]))):
                children = self.children[node]
                covers = children.issuperset if self.less_is_cheaper else children.__eq__
                rivals = (rival for child in (-1, *children) for rival in kept.get(child, ()))
                better = next((rival for rival in rivals if covers(self.children[rival])), None)
                if better is None:
                    kept[max(children, default=-1)].append(node)
                elif self.best[eclass] == node:
                    self.best[eclass] = better
            self.members[eclass] = [node for group in kept.values() for node in group]

    def _use_needs(self) -> None:
        """Find the classes that every term of a class contains. What a root needs is as good as a root, and a node
        that needs its own class is in no acyclic selection."""
        if len(self.members) > MAX_BIT_SETS:
            return
        classes = list(self.members)  # mostly children first, so few sweeps reach the fixed point
        needs = dict.fromkeys(classes, -1)

        def below(node: int) -> int:
            mask = 0
            for child in self.children[node]:
                mask |= needs[child]
            return mask

        stale = set(classes)
        while stale:
            for bit, eclass in enumerate(classes):
                if eclass in stale:
                    stale.remove(eclass)
                    common = -1
                    for node in self.members[eclass]:
                        common &= below(node)
                    if (common := common | 1 << bit) != needs[eclass]:
                        needs[eclass] = common
                        stale |= self.users[eclass]
        forced = 0
        for bit, eclass in enumerate(classes):
            self.members[eclass] = [node for node in self.members[eclass] if not below(node) >> bit & 1]
            if eclass in self.roots:
                forced |= needs[eclass]
        self.roots = {classes[bit] for bit in bits(forced)}

    def _detach_roots(self) -> None:
        """A root is paid for whatever is chosen, so forget the edges to it, except those that could close a cycle."""
        components = nx.strongly_connected_components(nx.from_dict_of_lists(self.users, nx.DiGraph))
        component_of = {eclass: component for component in components for eclass in component}
        for eclass, nodes in self.members.items():
            for node in nodes:
                if free := (self.children[node] & self.roots) - component_of[eclass]:
                    self.children[node] -= free

    def _inline(self) -> None:
        """Merge a class that offers no choice into its users, where that cannot count its cost twice."""
        for eclass in list(self.members):
            (node, *others), users = self.members[eclass], self.users[eclass]
            children, is_root = self.children[node], eclass in self.roots
            cost = 0.0 if is_root else self.cost[node]
            # Copying many children into many users would grow the graph.
            if others or (len(users) > 1 and (cost or len(children) > 2)):
                continue
            if is_root:
                self.roots.remove(eclass)
                self.roots |= children
            for user in users:
                for parent in self.members[user]:
                    if eclass in self.children[parent]:
                        self.children[parent] = self.children[parent] - {eclass} | children
                        self.cost[parent] += cost
            for child in children:
                self.users[child].discard(eclass)
                self.users[child] |= users
            del self.members[eclass]


class Solver:
    """Closes the gap between a lower bound and the best selection known, for one part.

    The program has a 0-1 variable for each node, then one for each class. It starts without a word on cycles: cuts
    forbid the ones that turn up.
    """

    def __init__(self, graph: Graph, start: Mapping[int, int], deadline: float) -> None:
        self.graph, self.deadline = graph, deadline
        self.best, self.cost = reachable(graph, start), total_cost(graph, start)
        self.bound = math.fsum(min(0.0, *(graph.cost[node] for node in nodes)) for nodes in graph.members)
        self.magnitude = max(self.cost - self.bound, -self.bound)
        # HiGHS's tolerances are absolute. A power of two keeps whole costs whole, which it prunes by.
        self.exponent = 13 - math.frexp(self.magnitude)[1]
        self.first_class = len(graph.owner)
        self.size = self.first_class + len(graph.members)
        self.random = Random(0)

    def solve(self) -> float:
        """Improve `best` until it is optimal or time is up. Returns how much cheaper the optimum might still be."""
        landmarks = []
        cuts = lm_cut(self.graph, self.random)
        while self._open() and (cut := next(cuts, None)):
            self.bound += cut[0]
            landmarks.append(cut[1])
        if self._open():
            self._build()
            self._tighten(landmarks)
        if self._open():
            self._branch()
        return 0.0 if self._proved() else self.cost - self.bound

    def _proved(self) -> bool:
        return self.cost - self.bound <= TOLERANCE * self.magnitude

    def _open(self) -> bool:
        return not self._proved() and time.monotonic() < self.deadline

    def _build(self) -> None:
        graph = self.graph
        self.highs = highs = highspy.Highs()
        highs.silent()
        highs.setOptionValue("parallel", "off")
        highs.setOptionValue("mip_rel_gap", 0.0)
        lower = np.zeros(self.size)
        lower[self.first_class + np.array(graph.roots)] = 1
        highs.addVars(self.size, lower, np.ones(self.size))
        # A node that costs more than the whole start is never chosen, and its true cost would only harm precision.
        costs = np.ldexp(np.minimum(graph.cost, 2 * self.magnitude), self.exponent)
        highs.changeColsCost(self.first_class, np.arange(self.first_class), costs)
        rewards = min(graph.cost) < 0
        for eclass, nodes in enumerate(graph.members):
            live = self.first_class + eclass
            self._require(nodes, [live], at_most=0)
            if lower[live]:
                continue
            # A class chooses one node, so all its uses of a child share a row: far tighter than a row for each.
            uses = defaultdict(list)
            for parent in graph.parents[eclass]:
                uses[graph.owner[parent]].append(parent)
            for parents in uses.values():
                self._require([live], parents)
            if rewards:  # or a negative cost would be collected by a class that nothing uses
                self._require(graph.parents[eclass], [live])

    def _require(self, plus: list[int], minus: list[int], at_least: float = 0, at_most: float = math.inf) -> None:
        """Add a row that bounds the sum of the variables in `plus` less the sum of those in `minus`."""
        weights = [1.0] * len(plus) + [-1.0] * len(minus)
        self.highs.addRow(at_least, at_most, len(weights), plus + minus, weights)

    def _tighten(self, landmarks: list[list[int]]) -> None:
        """Add the cuts that the relaxed solution breaks, for as long as they raise the bound."""
        rows: list[int] = []
        gaps = []
        while self._open() and (values := self._relax()):
            gaps.append(self.cost - math.ldexp(self.highs.getObjectiveValue(), -self.exponent))
            self.bound = max(self.bound, self.cost - gaps[-1])
            self._round(values)
            if not self._open() or (len(gaps) > PATIENCE and gaps[-1] > 0.9 * gaps[-1 - PATIENCE]):
                break
            count = self.highs.getNumRow()
            for _ in range(LANDMARKS_PER_ROUND):
                if self._open():
                    landmark = avoided_landmark(self.graph, values, self.random)
                    if sum(values[node] for node in landmark) < 1 - VIOLATION and landmark not in landmarks:
                        landmarks.append(landmark)
            for landmark in landmarks:
                rows.append(self.highs.getNumRow())
                self._require(landmark, [], at_least=1)
            landmarks = []
            self._forbid_cycles(values)
            if count == self.highs.getNumRow():
                break
        # Landmarks are dense, and drawn at random they hide the graph's symmetry from HiGHS. Weak ones do harm.
        if rows and gaps[-1] > gaps[0] / 3:
            self.highs.deleteRows(len(rows), rows)

    def _relax(self) -> list[float] | None:
        # The simplex clock runs on from call to call; the clock for branching starts again.
        self.highs.setOptionValue("time_limit", self.highs.getRunTime() + max(0.0, self.deadline - time.monotonic()))
        self.highs.run()
        solved = self.highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
        return self.highs.getSolution().col_value if solved else None

    def _branch(self) -> None:
        """Solve in integers from the best selection known, again and again while the answer has a cycle."""
        highs, columns = self.highs, np.arange(self.size)
        highs.changeColsIntegrality(self.size, columns, np.ones(self.size, np.uint8))
        while self._open():
            start = np.zeros(self.size)
            start[[*self.best.values(), *(self.first_class + eclass for eclass in self.best)]] = 1
            highs.setSolution(self.size, columns, start)
            highs.setOptionValue("time_limit", max(0.0, self.deadline - time.monotonic()))
            highs.run()
            if not (solution := highs.getSolution()).value_valid:
                break
            self.bound = max(self.bound, math.ldexp(highs.getInfo().mip_dual_bound, -self.exponent))
            values = [float(round(value)) for value in solution.col_value]
            self._round(values)
            if not self._forbid_cycles(values):
                break

    def _round(self, values: Sequence[float]) -> None:
        """Try the acyclic selection that strays least from `values`: the same one, if they are a selection."""
        choices = settle(self.graph, {node: max(0.0, 1 - values[node]) for node in range(self.first_class)}, {}, [])
        if (cost := total_cost(self.graph, choices)) < self.cost:
            self.best, self.cost = reachable(self.graph, choices), cost

    def _forbid_cycles(self, values: Sequence[float]) -> bool:
        """Cut off the cycles in `values`, and say if there were any. Of any set of live classes one is lowest, and
        its node has no child in the set."""
        graph, live = self.graph, values[self.first_class :]
        used = (node for node in range(self.first_class) if values[node] > VIOLATION)
        support = nx.DiGraph((graph.owner[node], child) for node in used for child in graph.children[node])
        found = False
        for knot in nx.strongly_connected_components(support):
            exits = [node for eclass in knot for node in graph.members[eclass] if knot.isdisjoint(graph.children[node])]
            top = max(knot, key=live.__getitem__)
            if sum(values[node] for node in exits) < live[top] - VIOLATION:
                self._require(exits, [self.first_class + top])
                found = True
        return found


def lm_cut(graph: Graph, random: Random) -> Iterator[tuple[float, list[int]]]:
    """Landmarks, each with a share of its nodes' costs that no other has: the shares add up to a lower bound.

    This is Helmert and Domshlak's LM-cut. Follow the costliest chain under a root down through nodes whose cost is
    used up. Some node must lead out of the classes met, so charge all such nodes the cost of the cheapest, and repeat.
    """
    owner, children = graph.owner, graph.children
    left = [max(0.0, cost) for cost in graph.cost]
    while True:
        height: dict[int, float] = {}  # the cost of the costliest chain in a term, at its least
        tallest = {}  # node -> its highest child
        missing = [len(below) for below in children]
        ready = [(left[node], random.random(), node) for node, count in enumerate(missing) if not count]
        heapify(ready)
        while ready:
            price, _, node = heappop(ready)
            if (eclass := owner[node]) not in height:
                height[eclass] = price
                for parent in graph.parents[eclass]:
                    missing[parent] -= 1
                    if not missing[parent]:
                        tallest[parent] = eclass
                        if owner[parent] not in height:
                            heappush(ready, (price + left[parent], random.random(), parent))
        queue = [max(graph.roots, key=height.__getitem__)]
        if not height[queue[0]]:
            return
        zone = set(queue)
        for eclass in queue:
            for node in graph.members[eclass]:
                if not left[node] and tallest[node] not in zone:
                    zone.add(tallest[node])
                    queue.append(tallest[node])
        landmark = [node for eclass in queue for node in graph.members[eclass] if zone.isdisjoint(children[node])]
        share = min(left[node] for node in landmark)
        for node in landmark:
            left[node] -= share
        yield share, landmark


def avoided_landmark(graph: Graph, values: Sequence[float], random: Random) -> list[int]:
    """A landmark of which `values` has little. Allow nodes one by one, roughly the most used first, but refuse each
    that would complete a term for a root: every selection needs one of those refused."""
    owner, children = graph.owner, graph.children
    goal = random.choice(graph.roots)
    built: set[int] = set()
    waiting = defaultdict(list)  # class -> the allowed nodes that use it
    refused = []
    for node in sorted(range(len(owner)), key=lambda node: -(values[node] + 1e-9) * (0.5 + random.random())):
        if owner[node] in built:
            continue
        if not built.issuperset(children[node]):
            for child in children[node]:
                waiting[child].append(node)
            continue
        new = [owner[node]]
        built.add(owner[node])
        for eclass in new:
            if goal in built:
                built.difference_update(new)
                refused.append(node)
                break
            for parent in waiting[eclass]:
                if owner[parent] not in built and built.issuperset(children[parent]):
                    built.add(owner[parent])
                    new.append(owner[parent])
    return sorted(refused)
