"""Costs and times of the extractors on a folder of serialized e-graphs, against the folder's costs.tsv."""

import csv
import math
import time
from collections.abc import Iterator
from statistics import geometric_mean

import highspy
import networkx as nx
import numpy as np

from benchmarks.settings import Row, Settings
from eggjit.extract.exact import Solution, extract_exact
from eggjit.extract.graph import Graph, total_cost
from eggjit.extract.search import extract
from eggjit.extract.serialized import load

ROUNDING = 1e-6  # costs.tsv has six decimals
SECONDS = 10  # for each e-graph


def default(graph: Graph, seconds: float) -> Solution:
    choices = extract(graph)
    return Solution(choices, total_cost(graph, choices), math.nan)


def plain(graph: Graph, seconds: float) -> Solution:
    """The textbook program: a variable for each node and class, a row for each edge, and cycles cut as they appear."""
    deadline = time.monotonic() + seconds
    highs = highspy.Highs()
    highs.silent()
    nodes, size = len(graph.owner), len(graph.owner) + len(graph.members)
    lower = np.zeros(size)
    lower[nodes + np.array(graph.roots)] = 1
    highs.addVars(size, lower, np.ones(size))
    highs.changeColsIntegrality(size, np.arange(size), np.ones(size, np.uint8))
    highs.changeColsCost(nodes, np.arange(nodes), np.array(graph.cost))
    for eclass, members in enumerate(graph.members):
        highs.addRow(0, 0, len(members) + 1, [*members, nodes + eclass], [1.0] * len(members) + [-1.0])
    for node, children in enumerate(graph.children):
        if graph.owner[node] in children:
            highs.changeColBounds(node, 0, 0)
        for child in set(children):
            highs.addRow(-math.inf, 0, 2, [node, nodes + child], [1, -1])
    while (left := deadline - time.monotonic()) > 0:
        highs.setOptionValue("time_limit", left)
        highs.run()
        if not (solution := highs.getSolution()).value_valid:
            break
        choices = {graph.owner[node]: node for node, value in enumerate(solution.col_value[:nodes]) if value > 0.5}
        edges = nx.from_dict_of_lists({eclass: graph.children[node] for eclass, node in choices.items()}, nx.DiGraph)
        knots = [knot for knot in nx.strongly_connected_components(edges) if len(knot) > 1]
        if not knots:
            proved = highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
            return Solution(choices, total_cost(graph, choices), 0.0 if proved else highs.getInfo().mip_gap)
        for knot in knots:
            cycle = [choices[eclass] for eclass, _ in nx.find_cycle(edges.subgraph(knot))]
            highs.addRow(-math.inf, len(cycle) - 1, len(cycle), cycle, [1] * len(cycle))
    return Solution({}, math.inf, math.inf)


def extraction(settings: Settings) -> Iterator[Row]:
    if not settings.egraphs:
        return
    table = (settings.egraphs / "costs.tsv").read_text(encoding="utf-8-sig").splitlines()
    listed = list(csv.DictReader(table, delimiter="\t"))
    for name, extractor in {"default": default, "exact": extract_exact, "plain HiGHS": plain}.items():
        solved, spent = [], 0.0
        for entry in listed:
            graph = load(settings.egraphs / entry["file"]).graph  # afresh, so that each pays for the graph's indexes
            start, solution = time.perf_counter(), extractor(graph, SECONDS)
            spent += time.perf_counter() - start
            if solution.choices:
                solved.append((solution, float(entry["greedy"]), float(entry["best_known"])))
        yield {
            "name": name,
            "graphs": len(listed),
            "solved": len(solved),
            "proved": sum(found.gap == 0 for found, _, _ in solved),
            "over_best": geometric_mean(found.cost / best for found, _, best in solved if found.cost > 0 and best > 0),
            "worse_than_greedy": sum(found.cost > greedy + ROUNDING for found, greedy, _ in solved),
            "worse": sum(found.cost > best + ROUNDING for found, _, best in solved),
            "better": sum(found.cost < best - ROUNDING for found, _, best in solved),
            "seconds": spent,
        }
