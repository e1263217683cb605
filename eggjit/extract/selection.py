"""A selection that is edited in place, with reference counts, a topological order and undo."""

import math
from collections.abc import Mapping
from heapq import heappop, heappush

from eggjit.extract.graph import Graph, reachable

RANK_GAP = 1 << 20  # room between levels, so that new classes rarely displace the ones above them
TIE = 1e-12  # a relative saving below this is rounding


class Selection:
    """Reference counts give the exact cost of an edit from the classes it touches. Ranks rule out most cycles
    without a walk. Edits stay pending until `commit_if_cheaper`, so several can be judged as one move."""

    def __init__(self, graph: Graph, choices: Mapping[int, int]) -> None:
        size = len(graph.members)
        self.graph = graph
        self.node = [-1] * size  # meaningful for live classes only
        self.refs = refs = [0] * size  # a class is live while this is positive
        self.rank = rank = [0] * size  # a live class ranks above its children
        self.trail: list[tuple[list[int], int, int]] = []  # (table, class, old value) since the last commit
        self.spent: list[float] = []  # costs added and removed since the last commit
        for root in graph.roots:
            refs[root] += 1
        for eclass, node in reachable(graph, choices).items():
            self.node[eclass] = node
            level = 0
            for child in graph.children[node]:
                refs[child] += 1
                if rank[child] > level:
                    level = rank[child]
            rank[eclass] = level + RANK_GAP

    def choices(self) -> dict[int, int]:
        return {eclass: node for eclass, node in enumerate(self.node) if self.refs[eclass]}

    def users(self, eclass: int) -> list[int]:
        """The live classes whose chosen node uses `eclass`, once for each use."""
        owner, chosen, refs = self.graph.owner, self.node, self.refs
        return [user for node in self.graph.parents[eclass] if chosen[user := owner[node]] == node and refs[user]]

    def switch(self, eclass: int, node: int, plan: Mapping[int, int]) -> None:
        """Give a live class another node. `plan` holds, children first, the classes below it that are new or rank
        too high, and does not depend on `eclass`."""
        children, rank = self.graph.children, self.rank
        old = self.node[eclass]
        for below, choice in plan.items():
            self._set(self.node, below, choice)
            self._set(rank, below, self._lowest_rank(choice))
        self._set(self.node, eclass, node)
        self.spent += self.graph.cost[node], -self.graph.cost[old]
        # Acquiring first keeps the release from running through all that the two nodes have in common.
        self._count(children[node], +1)
        self._count(children[old], -1)
        self._lift(eclass)

    def _set(self, table: list[int], eclass: int, value: int) -> None:
        self.trail.append((table, eclass, table[eclass]))
        table[eclass] = value

    def _lowest_rank(self, node: int) -> int:
        return max(map(self.rank.__getitem__, self.graph.children[node]), default=0) + 1

    def _count(self, classes: tuple[int, ...], step: int) -> None:
        """Add or remove a reference to each class, and go on below those that come to life or die."""
        refs, trail = self.refs, self.trail
        stack = list(classes)
        while stack:
            eclass = stack.pop()
            before = refs[eclass]
            trail.append((refs, eclass, before))
            refs[eclass] = before + step
            if not before or not refs[eclass]:
                node = self.node[eclass]
                self.spent.append(step * self.graph.cost[node])
                stack += self.graph.children[node]

    def _lift(self, eclass: int) -> None:
        """Raise a class above its new children, and its users above it in turn."""
        queue = [(self.rank[eclass], eclass)]
        while queue:
            _, eclass = heappop(queue)
            lowest = self._lowest_rank(self.node[eclass])
            if self.rank[eclass] < lowest:
                self._set(self.rank, eclass, lowest)
                for user in self.users(eclass):
                    if self.rank[user] <= lowest:
                        heappush(queue, (self.rank[user], user))

    def commit_if_cheaper(self) -> list[int]:
        """Keep the edits if they save anything, and return the classes whose node or count they changed. Otherwise
        undo them and return nothing."""
        if math.fsum(self.spent) >= -TIE * sum(map(abs, self.spent)):
            self._undo()
            return []
        before = {
            (table is self.refs, eclass): old for table, eclass, old in self.trail[::-1] if table is not self.rank
        }
        self.trail.clear()
        self.spent.clear()
        return [eclass for (count, eclass), old in before.items() if old != (self.refs if count else self.node)[eclass]]

    def _undo(self) -> None:
        for table, eclass, old in reversed(self.trail):
            table[eclass] = old
        self.trail.clear()
        self.spent.clear()
