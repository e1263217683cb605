"""Optimal extraction for additive costs: shrink the graph, split it into parts, and close each part's gap."""

import math
import time
from collections.abc import Mapping, Sequence
from random import Random
from typing import NamedTuple

from eggjit.diagnostics import error
from eggjit.extract.graph import Graph, reachable, total_cost
from eggjit.extract.greedy import settle
from eggjit.extract.landmarks import avoided_landmark, lm_cut
from eggjit.extract.milp import VIOLATION, Answer, Milp
from eggjit.extract.presolve import Reduced
from eggjit.extract.search import extract

TOLERANCE = 1e-7  # a selection this close to the bound, as a share of its part's cost, counts as optimal
LM_CUT_WORK = 16_000_000  # the most nodes that LM-cut would visit to close the whole gap at its pace so far
LANDMARKS_PER_ROUND = 10
PATIENCE = 8  # rounds of cuts that together must close a tenth of the gap


class Solution(NamedTuple):
    choices: dict[int, int]
    cost: float
    gap: float  # (cost - lower bound) over the larger of their magnitudes; 0 means proved optimal


def extract_exact(graph: Graph, seconds: float) -> Solution:
    """The cheapest selection found in about `seconds`. It is never worse than the default extractor's."""
    if not seconds >= 0:
        raise error("X005", f"the time limit is {seconds} seconds", "give zero or more")
    deadline = time.monotonic() + seconds
    reduced = Reduced(graph, extract(graph))
    reduced.simplify(deadline)
    choices, unproved = dict(reduced.best), 0.0
    parts = sorted(reduced.parts(), key=lambda part: len(part.nodes))
    for part in parts:
        # Smallest first, each with half of the time left, so that one hard part cannot starve the rest.
        halfway = (time.monotonic() + deadline) / 2
        solver = Solver(part.graph, part.start, deadline if part is parts[-1] else halfway)
        unproved += solver.solve()
        choices.update((graph.owner[part.nodes[node]], part.nodes[node]) for node in solver.best.values())
    cost = total_cost(graph, choices)
    gap = unproved / max(abs(cost), abs(cost - unproved)) if unproved else 0.0
    return Solution(reachable(graph, choices), cost, gap)


class Solver:
    """Raises a lower bound and lowers the best cost known, for one part, until they meet.

    The means grow dearer: landmarks alone, the relaxed program with cuts, then branching. Most parts stop early.
    """

    def __init__(self, graph: Graph, start: Mapping[int, int], deadline: float) -> None:
        self.graph, self.deadline = graph, deadline
        self.best, self.cost = reachable(graph, start), total_cost(graph, start)
        self.bound = math.fsum(min(0.0, *(graph.cost[node] for node in nodes)) for nodes in graph.members)
        self.magnitude = max(self.cost - self.bound, -self.bound)
        self.random = Random(0)

    def solve(self) -> float:
        """Improve `best` until it is optimal or time is up. Returns how much cheaper the optimum might still be."""
        landmarks = self._lm_cut()
        if self._open():
            milp = Milp(self.graph, self.magnitude, self.deadline)
            self._tighten(milp, landmarks)
            self._branch(milp)
        return 0.0 if self._proved() else self.cost - self.bound

    def _proved(self) -> bool:
        return self.cost - self.bound <= TOLERANCE * self.magnitude

    def _open(self) -> bool:
        return not self._proved() and time.monotonic() < self.deadline

    def _lm_cut(self) -> list[list[int]]:
        """Raise the bound by landmarks. Each takes a pass over the graph, so give up if they close the gap slowly."""
        landmarks = []
        floor = self.bound
        cuts = lm_cut(self.graph, self.random)
        while self._open() and (cut := next(cuts, None)):
            share, landmark = cut
            self.bound += share
            landmarks.append(landmark)
            closed = (self.bound - floor) / (self.cost - floor)
            if len(landmarks) * len(self.graph.owner) > closed * LM_CUT_WORK:
                break
        return landmarks

    def _tighten(self, milp: Milp, landmarks: list[list[int]]) -> None:
        """Add `landmarks` and the cuts that the relaxed solution breaks, for as long as they raise the bound."""
        gaps = []
        while self._open() and (answer := milp.relax()):
            gaps.append(self.cost - answer.bound)
            self._learn(answer)
            stalled = len(gaps) > PATIENCE and gaps[-1] > 0.9 * gaps[-1 - PATIENCE]
            if stalled or not self._open():
                break
            landmarks += [nodes for nodes in self._broken_landmarks(answer.values) if nodes not in landmarks]
            for landmark in landmarks:
                milp.add_landmark(landmark)
            if not milp.forbid_cycles(answer.values) and not landmarks:
                break
            landmarks = []
        # Landmarks are dense, and drawn at random they hide the graph's symmetry from HiGHS. Weak ones do harm.
        if gaps and gaps[-1] > gaps[0] / 3:
            milp.drop_landmarks()

    def _broken_landmarks(self, values: Sequence[float]) -> list[list[int]]:
        broken = []
        for _ in range(LANDMARKS_PER_ROUND):
            if self._open():
                landmark = avoided_landmark(self.graph, values, self.random)
                if sum(values[node] for node in landmark) < 1 - VIOLATION and landmark not in broken:
                    broken.append(landmark)
        return broken

    def _branch(self, milp: Milp) -> None:
        """Solve in integers from the best selection known, again and again while the answer has a cycle."""
        while self._open() and (answer := milp.branch(self.best)):
            self._learn(answer)
            if not milp.forbid_cycles(answer.values):
                break

    def _learn(self, answer: Answer) -> None:
        """Take an answer's bound, and try the acyclic selection that strays least from its values."""
        self.bound = max(self.bound, answer.bound)
        straying = {node: max(0.0, 1 - answer.values[node]) for node in range(len(self.graph.owner))}
        choices = settle(self.graph, straying, {}, [])
        if (cost := total_cost(self.graph, choices)) < self.cost:
            self.best, self.cost = reachable(self.graph, choices), cost
