"""Bottom-up extraction that pays once for a class shared within a term."""

from collections.abc import Container, Iterable, Mapping, Sequence
from heapq import heapify, heappop, heappush

from eggjit.extract.graph import Graph

# The price of a term, and the classes it pays for, as a bit set. Bit i stands for the ith class to be settled.
Term = tuple[float, int]
FREE: Term = (0.0, 0)
MAX_BITS = 8192  # after this many, what is settled counts as paid for: unbounded sets would be quadratic
FAVOUR = 1e-9  # the discount that makes a node win ties, rounding included


def bits(mask: int) -> Iterable[int]:
    """The positions of the set bits, highest first."""
    while mask:
        top = mask.bit_length() - 1
        yield top
        mask ^= 1 << top


def join(price: float, children: Sequence[int], terms: Mapping[int, Term], paid: Sequence[float]) -> Term:
    """The term for a node that costs `price`, over the terms of its children."""
    mask = 0
    for child in children:
        child_price, child_mask = terms[child]
        shared = mask & child_mask
        if not shared:
            price += child_price
        elif shared != child_mask:
            # In a deep graph two terms share nearly everything, so walk the smaller part.
            if 2 * shared.bit_count() < child_mask.bit_count():
                price += child_price - sum(paid[bit] for bit in bits(shared))
            else:
                price += sum(paid[bit] for bit in bits(child_mask ^ shared))
        mask |= child_mask
    return price, mask


def settle(graph: Graph, offers: Mapping[int, float], terms: dict[int, Term], paid: list[float]) -> dict[int, int]:
    """Choose among `offers` (node -> cost), cheapest term first, as in Knuth's generalization of Dijkstra.

    `terms` holds the classes settled already and `paid` the cost of each bit; both are extended. A class comes after
    its children in the result, so there is no cycle. Classes with no acyclic term are left out.
    """
    owner, children = graph.owner, graph.children
    waiting: dict[int, list[int]] = {}
    missing = {}
    ready = []
    for node, cost in offers.items():
        count = 0
        for child in children[node]:
            if child not in terms:
                count += 1
                waiting.setdefault(child, []).append(node)
        if count:
            missing[node] = count
        else:
            price, mask = join(cost, children[node], terms, paid)
            ready.append((price, node, mask))
    heapify(ready)
    choices = {}
    recent: list[int] = []
    while ready:
        if len(paid) >= MAX_BITS:
            terms.update(dict.fromkeys(recent, FREE))
            recent.clear()
            paid.clear()
            ready = [(offers[node], node, 0) for _, node, _ in ready]
            heapify(ready)
        price, node, mask = heappop(ready)
        eclass = owner[node]
        if eclass in terms:
            continue
        choices[eclass] = node
        recent.append(eclass)
        if offers[node]:
            mask |= 1 << len(paid)
            paid.append(offers[node])
        terms[eclass] = price, mask
        for parent in waiting.get(eclass, ()):
            missing[parent] -= 1
            if not missing[parent] and owner[parent] not in terms:
                price, mask = join(offers[parent], children[parent], terms, paid)
                heappush(ready, (price, parent, mask))
    return choices


def greedy(graph: Graph, favoured: Iterable[int] = ()) -> dict[int, int]:
    """A node for every class that has an acyclic term, children first. Favoured nodes win ties."""
    offers = dict(enumerate(graph.cost))
    for node in offers.keys() & favoured:
        offers[node] -= FAVOUR * abs(offers[node])
    return settle(graph, offers, {}, [])


def grounded(graph: Graph) -> Container[int]:
    """The classes that have an acyclic term."""
    return settle(graph, dict.fromkeys(range(len(graph.owner)), 0.0), {}, [])
