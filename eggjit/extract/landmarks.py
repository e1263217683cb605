"""Landmarks: sets of nodes of which every selection has at least one.

The textbook integer program has a weak relaxation: it spreads a class over many nodes and pays a sliver of each term
below. Extraction is optimal delete-free planning, and landmarks are that field's remedy.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from heapq import heapify, heappop, heappush
from random import Random

from eggjit.extract.graph import Graph


def lm_cut(graph: Graph, random: Random) -> Iterator[tuple[float, list[int]]]:
    """Landmarks, each with a share of its nodes' costs that no other has: the shares add up to a lower bound.

    This is Helmert and Domshlak's LM-cut. Follow the costliest chain under a root down through nodes whose cost is
    used up. Some node must lead out of the classes met, so charge all such nodes the cost of the cheapest, and repeat.
    """
    left = [max(0.0, cost) for cost in graph.cost]
    while True:
        height, tallest = _costliest_chains(graph, left, random)
        root = max(graph.roots, key=height.__getitem__)
        if not height[root]:
            return
        queue, zone = [root], {root}
        for eclass in queue:
            for node in graph.members[eclass]:
                if not left[node] and tallest[node] not in zone:
                    zone.add(tallest[node])
                    queue.append(tallest[node])
        landmark = exits(graph, queue)
        share = min(left[node] for node in landmark)
        for node in landmark:
            left[node] -= share
        yield share, landmark


def exits(graph: Graph, classes: Collection[int]) -> list[int]:
    """The nodes of `classes` with no child among them. If any of the classes is live, the lowest has such a node."""
    leaves = set(classes).isdisjoint
    return [node for eclass in classes for node in graph.members[eclass] if leaves(graph.children[node])]


def _costliest_chains(graph: Graph, cost: Sequence[float], random: Random) -> tuple[dict[int, float], dict[int, int]]:
    """Each class's height, the least that the costliest chain in a term of it can cost, and each node's highest child.

    Ties fall at random, so that successive landmarks differ.
    """
    owner, parents = graph.owner, graph.parents
    height: dict[int, float] = {}
    tallest = {}
    missing = [len(children) for children in graph.children]
    ready = [(cost[node], random.random(), node) for node, count in enumerate(missing) if not count]
    heapify(ready)
    while ready:
        price, _, node = heappop(ready)
        if (eclass := owner[node]) in height:
            continue
        height[eclass] = price
        for parent in parents[eclass]:
            missing[parent] -= 1
            if not missing[parent]:
                tallest[parent] = eclass
                if owner[parent] not in height:
                    heappush(ready, (price + cost[parent], random.random(), parent))
    return height, tallest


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
