"""The default extractor."""

from collections.abc import Mapping

from eggjit.extract.graph import Graph, reachable, total_cost
from eggjit.extract.greedy import greedy


def extract(graph: Graph, start: Mapping[int, int] | None = None) -> dict[int, int]:
    """A cheap acyclic selection (class -> node) that costs no more than `start`, which wins ties."""
    found = greedy(graph)
    if start is not None and total_cost(graph, start) <= total_cost(graph, found):
        return reachable(graph, start)
    return reachable(graph, found)
