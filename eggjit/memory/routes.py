"""The cheapest moves that bring a value from one space to all that want it."""

import itertools
import math
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import networkx as nx

Move = tuple[str, str]


class Tree(NamedTuple):
    cost: float  # for each byte
    moves: tuple[Move, ...]  # each starts at the root, or where an earlier one ends

    def __or__(self, other: "Tree") -> "Tree":
        return Tree(self.cost + other.cost, self.moves + other.moves)


STAY, NO_WAY = Tree(0, ()), Tree(math.inf, ())


class Routes:
    """A value may start or end in the space `closed`, but cannot pass through it."""

    def __init__(self, costs: Mapping[Move, float], closed: str | None = None):
        self.closed = closed
        self.graph = nx.DiGraph([(*move, {"weight": cost}) for move, cost in costs.items()])
        self.path, self.tree = cache(self.find_path), cache(self.find_tree)

    def find_path(self, start: str, end: str) -> Tree:
        if start == end:
            return STAY
        passable = nx.restricted_view(self.graph, {self.closed} - {start, end}, [])
        try:
            cost, spaces = nx.single_source_dijkstra(passable, start, end)
        except (nx.NetworkXNoPath, nx.NodeNotFound):
            return NO_WAY
        return Tree(cost, tuple(itertools.pairwise(spaces)))

    def find_tree(self, start: str, ends: frozenset[str]) -> Tree:
        """A least Steiner tree, by Dreyfus and Wagner's recurrence: go to a fork, and part the ends there."""
        first, *others = sorted(ends - {start}) or [start]
        if not others:
            return self.path(start, first)
        sides = [frozenset(some) for n in range(len(others)) for some in itertools.combinations(others, n + 1)]
        trees = (
            self.path(start, fork) | self.tree(fork, side) | self.tree(fork, ends - side - {start})
            for fork in dict.fromkeys([start, *self.graph])
            if fork == start or fork != self.closed
            for side in sides
        )
        return min(trees, key=lambda tree: (tree.cost, len(tree.moves)))
