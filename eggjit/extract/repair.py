"""Price the other nodes of one live class, with the rest of the selection held fixed.

Under an alternative lie three kinds of class. One that stays live anyway is free. A dead one needs a node, which a
small greedy extraction picks. One in the cone, which only the present node keeps alive, costs what dropping it would
save. Every walk is cut short, so a price is an estimate that takes bounded work; `Selection` decides.
"""

from collections.abc import Set
from typing import NamedTuple

from eggjit.extract.greedy import FREE, Term, bits, join, settle
from eggjit.extract.selection import Selection

MAX_DEPTH = 48  # of the new classes under an alternative
MAX_NODES = 8000  # considered for one class; with MAX_CONE, under greedy.MAX_BITS, so that no bit is reused
FRESH_DEPTH = 2  # deeper classes reuse the node found best before, which keeps a sweep over the graph linear
MAX_CONE = 96  # live classes counted as dying with the present node
CONE_SLACK = 2  # how far the cone runs on below a class that an alternative uses


class Option(NamedTuple):
    """One other node that the class could take."""

    regret: float  # estimated cost of switching, negative for a saving
    node: int
    mask: int  # the classes it pays for: those of the cone in the low bits, then the new ones
    unsure: bool  # it drops a part of the cone whose end was not seen, so it may save more


class Repair(NamedTuple):
    """The options of one class. They hold until the selection next changes."""

    options: list[Option]  # cheapest first
    seen: Set[int]  # the classes that the prices depend on
    choices: dict[int, int]  # for the classes under the options that are new or rank too high, children first
    terms: dict[int, Term]
    first_new_bit: int
    new: list[int]  # the class of each bit from first_new_bit on

    def pays_for(self, option: Option) -> list[int]:
        """The classes with a cost that an option would bring to life."""
        return [self.new[bit] for bit in bits(option.mask >> self.first_new_bit)]


class Repairer:
    def __init__(self, selection: Selection, hints: dict[int, int]) -> None:
        self.selection = selection
        self.graph = selection.graph
        self.hints = hints  # class -> the node last found best for it
        self.work = 0  # nodes looked at

    def price(self, eclass: int, banned: Set[int] = frozenset()) -> Repair | None:
        """The acyclic alternatives for `eclass` that bring in no use of a banned class, if there are any."""
        graph = self.graph
        tops, offers, frontier, seen = self._explore(eclass, {eclass, *banned})
        if not frontier and all(graph.children[node] for node in (*tops, *offers)):
            return None
        terms = dict.fromkeys(frontier, FREE)
        paid, cut = self._cone(eclass, terms)
        present = graph.cost[self.selection.node[eclass]] + sum(paid)
        first_new_bit = len(paid)
        choices = settle(graph, offers, terms, paid) if offers else {}
        if not banned:
            self.hints.update(choices)
        options = []
        for node in tops:
            for child in graph.children[node]:
                if child not in terms:
                    break
            else:
                price, mask = join(graph.cost[node], graph.children[node], terms, paid)
                options.append(Option(price - present, node, mask, bool(cut & ~mask)))
        options.sort()
        new = [below for below, node in choices.items() if offers[node]]
        return Repair(options, seen, choices, terms, first_new_bit, new) if options else None

    def apply(self, eclass: int, repair: Repair, option: Option) -> None:
        """Switch to an option, with the part of the repair's choices that it reaches. The edit stays pending."""
        children = self.graph.children
        needed = set(children[option.node])
        plan = []
        for below, node in reversed(repair.choices.items()):
            if below in needed:
                needed.update(children[node])
                plan.append((below, node))
        self.selection.switch(eclass, option.node, dict(reversed(plan)))

    def _explore(self, eclass: int, blocked: set[int]) -> tuple[list[int], dict[int, float], list[int], set[int]]:
        """The other nodes of `eclass`, the nodes on offer below them, the live classes they end in, and all seen."""
        members, children, cost = self.graph.members, self.graph.children, self.graph.cost
        chosen, refs, rank, hints = self.selection.node, self.selection.refs, self.selection.rank, self.hints
        allowed = blocked.isdisjoint
        tops = [node for node in members[eclass] if node != chosen[eclass] and allowed(children[node])]
        offers: dict[int, float] = {}
        frontier = []
        seen = set()
        layer = [child for node in tops for child in children[node]]
        for depth in range(MAX_DEPTH):
            below: list[int] = []
            for child in layer:
                if child in seen:
                    continue
                seen.add(child)
                if refs[child]:
                    if rank[child] <= rank[eclass]:  # so it cannot depend on `eclass`
                        frontier.append(child)
                    elif allowed(children[node := chosen[child]]):
                        # It may depend on `eclass`. If so it is never settled, and no cycle comes of it.
                        offers[node] = 0.0
                        below += children[node]
                elif len(offers) < MAX_NODES:
                    reuse = depth >= FRESH_DEPTH and child in hints and allowed(children[hints[child]])
                    for node in (hints[child],) if reuse else members[child]:
                        if allowed(children[node]):
                            offers[node] = cost[node]
                            below += children[node]
            if not below:
                break
            layer = below
        self.work += len(members[eclass]) + len(offers) + len(seen)
        return tops, offers, frontier, seen

    def _cone(self, eclass: int, terms: dict[int, Term]) -> tuple[list[float], int]:
        """Put a price in `terms` on the live classes that only `eclass` keeps alive: reusing those is not free.

        Returns their costs, by bit, and the bits of the ones below which the walk stopped.
        """
        children, cost = self.graph.children, self.graph.cost
        chosen, refs = self.selection.node, self.selection.refs
        dropped: dict[int, int] = {}
        cone = [(eclass, MAX_CONE)]  # a class, and how many more levels to walk below it
        cut = set()
        for above, slack in cone:
            for child in children[chosen[above]]:
                if not slack or len(cone) > MAX_CONE:
                    cut.add(above)
                    break
                dropped[child] = count = dropped.get(child, 0) + 1
                if count == refs[child] and (children[node := chosen[child]] or cost[node]):
                    cone.append((child, CONE_SLACK if child in terms else slack - 1))
        self.work += len(cone)
        paid: list[float] = []
        cut_bits = 0
        for dying, _ in reversed(cone[1:]):  # children first
            node = chosen[dying]
            price, mask = join(cost[node], [child for child in children[node] if child in terms], terms, paid)
            bit = 1 << len(paid)
            terms[dying] = price, mask | bit
            paid.append(cost[node])
            if dying in cut:
                cut_bits |= bit
        return paid, cut_bits
