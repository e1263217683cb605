"""An e-graph with additive costs, as the extractors see it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Graph:
    """Nodes and classes are dense integers. A selection pays once for each class that the roots reach."""

    owner: Sequence[int]  # node -> class
    children: Sequence[tuple[int, ...]]  # node -> classes, which may repeat
    cost: Sequence[float]  # node -> a finite cost
    roots: Sequence[int]

    @cached_property
    def size(self) -> int:
        return 1 + max(itertools.chain(self.owner, *self.children), default=-1)

    @cached_property
    def members(self) -> list[list[int]]:
        """The nodes of each class."""
        members: list[list[int]] = [[] for _ in range(self.size)]
        for node, eclass in enumerate(self.owner):
            members[eclass].append(node)
        return members

    @cached_property
    def parents(self) -> list[list[int]]:
        """The nodes that use each class, once for each use."""
        parents: list[list[int]] = [[] for _ in self.members]
        for node, children in enumerate(self.children):
            for child in children:
                parents[child].append(node)
        return parents


def reachable(graph: Graph, choices: Mapping[int, int]) -> dict[int, int]:
    """The choices that the roots reach, children first. Raises ValueError unless they are a valid selection."""
    owner, children = graph.owner, graph.children
    done: dict[int, int] = {}
    entered = set()
    stack = list(graph.roots)
    while stack:
        eclass = stack.pop()
        if eclass < 0:  # ~eclass marks the end of its children
            done[~eclass] = choices[~eclass]
        elif eclass not in entered:
            node = choices.get(eclass, -1)
            if not 0 <= node < len(owner) or owner[node] != eclass:
                raise ValueError(f"the selection needs class {eclass}: choose one of its nodes")
            entered.add(eclass)
            stack.append(~eclass)
            stack += children[node]
        elif eclass not in done:
            raise ValueError(f"the selection has a cycle through class {eclass}")
    return done


def total_cost(graph: Graph, choices: Mapping[int, int]) -> float:
    """What a selection costs. Raises ValueError if it is incomplete or has a cycle."""
    return math.fsum(graph.cost[node] for node in reachable(graph, choices).values())
