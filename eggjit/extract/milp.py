"""Extraction as an integer program on HiGHS."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import highspy
import networkx as nx
import numpy as np

from eggjit.extract.graph import Graph
from eggjit.extract.landmarks import exits

VIOLATION = 1e-3  # the least by which a cut must separate the relaxed solution


class Answer(NamedTuple):
    bound: float  # no selection costs less
    values: list[float]  # of the variables; they may describe a cycle


class Milp:
    """A 0-1 variable for each node, then one for each class. No node may have the same child twice.

    The program starts without a word on cycles: `forbid_cycles` cuts off the ones that turn up.
    """

    def __init__(self, graph: Graph, magnitude: float, deadline: float) -> None:
        """`magnitude` is at least what some selection costs above the sum of the negative costs."""
        self.graph, self.deadline = graph, deadline
        self.first_class = len(graph.owner)
        self.size = self.first_class + len(graph.members)
        # HiGHS's tolerances are absolute. A power of two keeps whole costs whole, which it prunes by.
        self.exponent = 13 - math.frexp(magnitude)[1]
        self.landmark_rows: list[int] = []
        self.highs = highs = highspy.Highs()
        highs.silent()
        highs.setOptionValue("parallel", "off")
        highs.setOptionValue("mip_rel_gap", 0.0)
        lower = np.zeros(self.size)
        lower[self.first_class + np.array(graph.roots)] = 1
        highs.addVars(self.size, lower, np.ones(self.size))
        # A node that costs more than a whole selection is never chosen, and its true cost would only harm precision.
        costs = np.ldexp(np.minimum(graph.cost, 2 * magnitude), self.exponent)
        highs.changeColsCost(self.first_class, np.arange(self.first_class), costs)
        rewards = min(graph.cost) < 0
        for eclass, nodes in enumerate(graph.members):
            live = self.first_class + eclass
            self._require(nodes, [live], at_most=0)
            if lower[live]:
                continue
            # A class chooses one node, so all its uses of a child share a row: far tighter than a row for each.
            uses = defaultdict(list)
            for parent in graph.parents[eclass]:
                uses[graph.owner[parent]].append(parent)
            for parents in uses.values():
                self._require([live], parents)
            if rewards:  # or a negative cost would be collected by a class that nothing uses
                self._require(graph.parents[eclass], [live])

    def add_landmark(self, nodes: list[int]) -> None:
        self.landmark_rows.append(self.highs.getNumRow())
        self._require(nodes, [], at_least=1)

    def drop_landmarks(self) -> None:
        self.highs.deleteRows(len(self.landmark_rows), self.landmark_rows)
        self.landmark_rows = []

    def forbid_cycles(self, values: Sequence[float]) -> bool:
        """Cut off the cycles in `values`, and say if there were any."""
        graph, live = self.graph, values[self.first_class :]
        used = (node for node in range(self.first_class) if values[node] > VIOLATION)
        support = nx.DiGraph((graph.owner[node], child) for node in used for child in graph.children[node])
        found = False
        for knot in nx.strongly_connected_components(support):
            ways_out = exits(graph, knot)
            top = max(knot, key=live.__getitem__)
            if sum(values[node] for node in ways_out) < live[top] - VIOLATION:
                self._require(ways_out, [self.first_class + top])
                found = True
        return found

    def relax(self) -> Answer | None:
        """Solve in fractions, if there is time. Call it before `branch` only."""
        self._run(clock=self.highs.getRunTime())  # the simplex clock runs on from call to call
        if self.highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            return None
        return Answer(self._unscaled(self.highs.getObjectiveValue()), self.highs.getSolution().col_value)

    def branch(self, start: Mapping[int, int]) -> Answer | None:
        """Solve in integers from a selection, as far as time allows."""
        highs, columns = self.highs, np.arange(self.size)
        highs.changeColsIntegrality(self.size, columns, np.ones(self.size, np.uint8))
        values = np.zeros(self.size)
        values[[*start.values(), *(self.first_class + eclass for eclass in start)]] = 1
        highs.setSolution(self.size, columns, values)
        self._run(clock=0.0)  # the clock for branching starts again
        if not (solution := highs.getSolution()).value_valid:
            return None
        return Answer(self._unscaled(highs.getInfo().mip_dual_bound), np.round(solution.col_value).tolist())

    def _run(self, clock: float) -> None:
        self.highs.setOptionValue("time_limit", clock + max(0.0, self.deadline - time.monotonic()))
        self.highs.run()

    def _unscaled(self, objective: float) -> float:
        return math.ldexp(objective, -self.exponent)

    def _require(self, plus: list[int], minus: list[int], at_least: float = 0, at_most: float = math.inf) -> None:
        """Add a row that bounds the sum of the variables in `plus` less the sum of those in `minus`."""
        weights = [1.0] * len(plus) + [-1.0] * len(minus)
        self.highs.addRow(at_least, at_most, len(weights), plus + minus, weights)
