"""Shrink a graph without losing its optimum, and split it into parts that can be solved apart."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import networkx as nx

from eggjit.extract.graph import Graph
from eggjit.extract.greedy import bits, greedy

MAX_BIT_SETS = 50_000  # classes; the sets of what each class needs take quadratic memory
EVERYTHING = -1  # the bit set with all bits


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
        self.less_is_cheaper = min(graph.cost, default=0) >= 0  # with a negative cost, one more child may be a gain
        self.users: dict[int, set[int]] = {}
        self._drop_unreachable()

    def simplify(self, deadline: float) -> None:
        """Each reduction feeds the others, so repeat them while a round removes a hundredth of the graph."""
        before = math.inf
        while (size := self._size()) < 0.99 * before:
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

    def _size(self) -> int:
        return sum(1 + len(self.children[node]) for nodes in self.members.values() for node in nodes)

    def _drop_unreachable(self) -> None:
        """Remove the classes that no root reaches, and find the classes that use each of the others."""
        self.users = {root: set() for root in self.roots}
        users = self.users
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
            kept: dict[int, list[int]] = defaultdict(list)  # by highest child (-1 if none), to avoid trying all pairs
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
        """What a root needs is as good as a root, and a node that needs its own class is in no acyclic selection."""
        if len(self.members) > MAX_BIT_SETS:
            return
        classes = list(self.members)  # mostly children first, so few sweeps reach the fixed point
        needs = self._needs(classes)
        for bit, eclass in enumerate(classes):
            nodes = self.members[eclass]
            self.members[eclass] = [node for node in nodes if not union(needs, self.children[node]) >> bit & 1]
        self.roots = {classes[bit] for bit in bits(union(needs, self.roots))}

    def _needs(self, classes: list[int]) -> dict[int, int]:
        """The classes that every term of each class contains. Bit i stands for `classes[i]`."""
        needs = dict.fromkeys(classes, EVERYTHING)
        stale = set(classes)
        while stale:
            for bit, eclass in enumerate(classes):
                if eclass in stale:
                    stale.remove(eclass)
                    common = EVERYTHING
                    for node in self.members[eclass]:
                        common &= union(needs, self.children[node])
                    common |= 1 << bit
                    if common != needs[eclass]:
                        needs[eclass] = common
                        stale |= self.users[eclass]
        return needs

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


def union(sets: Mapping[int, int], classes: Iterable[int]) -> int:
    mask = 0
    for eclass in classes:
        mask |= sets[eclass]
    return mask
