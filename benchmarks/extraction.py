"""Costs and times of the extractors on a folder of serialized e-graphs, against the folder's costs.tsv."""

import argparse
import csv
import math
import time
from pathlib import Path
from statistics import geometric_mean

import highspy
import networkx as nx
import numpy as np

from eggjit.extract.exact import Solution, extract_exact
from eggjit.extract.graph import Graph, total_cost
from eggjit.extract.search import extract
from eggjit.extract.serialized import load

ROUNDING = 1e-6  # costs.tsv has six decimals

Row = dict[str, str]  # of costs.tsv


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


def summary(solutions: list[Solution], rows: list[Row]) -> str:
    solved = [(solution.cost, row) for solution, row in zip(solutions, rows) if solution.choices]
    ratios = [cost / best for cost, row in solved if cost > 0 and (best := float(row["best_known"])) > 0]
    return (
        f"{len(solved)} solved, {sum(solution.gap == 0 for solution in solutions)} proved optimal, "
        f"{sum(cost > float(row['greedy']) + ROUNDING for cost, row in solved)} worse than greedy, "
        f"{sum(cost > float(row['best_known']) + ROUNDING for cost, row in solved)} worse and "
        f"{sum(cost < float(row['best_known']) - ROUNDING for cost, row in solved)} better than best_known, "
        f"{geometric_mean(ratios) if ratios else math.nan:.4f} of it in geometric mean"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds costs.tsv and the files that it lists")
    parser.add_argument("--seconds", type=float, default=10, help="the time limit for each graph (default: 10)")
    parser.add_argument("--no-plain", action="store_true", help="skip the plain HiGHS program, which takes minutes")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the files with TEXT in their names")
    options = parser.parse_args()
    if not (table := options.folder / "costs.tsv").is_file():
        parser.error(f"{table} is missing")
    lines = table.read_text(encoding="utf-8-sig").splitlines()
    rows = [row for row in csv.DictReader(lines, delimiter="\t") if options.only in row["file"]]
    if not rows:
        parser.error(f"{table} lists no such file")

    extractors = {"default": default, "exact": extract_exact} | ({} if options.no_plain else {"plain": plain})
    solutions: dict[str, list[Solution]] = {name: [] for name in extractors}
    spent = dict.fromkeys(extractors, 0.0)
    print(f"{'file':44}{'greedy':>10}{'best_known':>11}", *(f"|{name:>10}{'gap':>8}{'s':>7}" for name in extractors))
    for row in rows:
        file = row["file"].removesuffix(".json.gz")
        label = file if len(file) < 44 else f"{file[:24]}..{file[-17:]}"
        line = [f"{label:44}{row['greedy']:>10}{row['best_known']:>11}"]
        for name, extractor in extractors.items():
            graph = load(options.folder / row["file"]).graph  # afresh, so that each pays for the graph's indexes
            began = time.perf_counter()
            solution = extractor(graph, options.seconds)
            seconds = time.perf_counter() - began
            solutions[name].append(solution)
            spent[name] += seconds
            gap = f"{solution.gap:.2%}" if math.isfinite(solution.gap) else "-"
            line.append(f"|{solution.cost:10.7g}{gap:>8}{seconds:7.2f}")
        print(*line, flush=True)

    listed = sum(float(row["ilp_s"]) for row in rows)
    print(f"\n{len(rows)} graphs; costs.tsv lists {listed:.1f} s of ilp_s")
    for name in extractors:
        print(f"{name}: {spent[name]:.1f} s, {summary(solutions[name], rows)}")
    if "plain" in spent:
        print(f"exact takes {spent['exact'] / spent['plain']:.2f} of the plain program's time")


if __name__ == "__main__":
    main()
