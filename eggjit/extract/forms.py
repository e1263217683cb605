"""From a saturated e-graph to a few candidate programs."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from eggjit.egraph import EGraph
from eggjit.extract.cost import additive_costs, takes_diagonal
from eggjit.extract.graph import Graph, reachable
from eggjit.extract.loops import ONCE, Loop, invariants
from eggjit.extract.search import extract
from eggjit.ir import Builder, Node, Program
from eggjit.ir.program import operands_first
from eggjit.targets import Target

NOVELTY = 1.05  # what a node from after the first stage must save, so that the user's own form wins near-ties
UNSIMPLIFIED = 1.5  # on the cost of a node that the first stage replaced


class Form(NamedTuple):
    program: Program
    rules: tuple[str, ...]  # that lie behind it


def forms(egraph: EGraph, target: Target, fuses: bool, loop: Loop = ONCE) -> Iterator[Form]:
    """If kernels may be made, the cheapest form were everything fused; then the cheapest for XLA alone."""
    program = egraph.program
    written = len(program.nodes)
    # A product of many operands is only a step between orders.
    is_step = lambda k, node: k >= written and node.op == "einsum" and len(node.args) > 2
    numbers = [k for k, node in enumerate(egraph.nodes) if k not in egraph.duplicates and not is_step(k, node)]
    operands = lambda k: egraph.nodes[k].args + program.waits_for.get(k, ())
    # A value is known by its first node. The extractor takes one that has no node here as out of reach.
    owners = list(map(egraph.find, numbers))
    children = [tuple(map(egraph.find, operands(k))) for k in numbers]
    roots = [egraph.find(k) for k in (*program.outputs, *program.effects)]
    start = {k: n for n, k in enumerate(numbers) if k < written and egraph.find(k) == k}
    costs = [additive_costs(egraph.nodes[k], [egraph.nodes[a] for a in egraph.nodes[k].args], target) for k in numbers]
    weights = [UNSIMPLIFIED if k in egraph.simplified else NOVELTY if k >= egraph.normalized else 1 for k in numbers]
    hoisted = invariants(egraph.nodes, loop)
    weights = [weight / (loop.trips if k in hoisted else 1) for k, weight in zip(numbers, weights)]

    def cheapest(prices: list[float]) -> list[int]:
        graph = Graph(owners, children, prices, roots)
        return sorted(numbers[n] for n in reachable(graph, extract(graph, start)).values())

    wholes = narrowed_from(egraph)
    found: list[list[int]] = []
    for is_fused in (True, False) if fuses else (False,):
        own = [cost[is_fused] * weight for cost, weight in zip(costs, weights)]
        chosen, barred = cheapest(own), set[int]()
        # A part of an array that is computed afresh could round differently from the whole, if that is there too.
        while twice := set().union(*(wholes.get(k, ()) for k in chosen)) & set(map(egraph.find, chosen)) - barred:
            barred, penalty = barred | twice, sum(own)
            chosen = cheapest(
                [cost + penalty * (not barred.isdisjoint(wholes.get(k, ()))) for k, cost in zip(numbers, own)]
            )
        if chosen not in found:
            found.append(chosen)
            choices = {egraph.find(k): k for k in chosen}
            yield Form(built(egraph, choices), rules_behind(egraph, choices))


def picks_elements(node: Node) -> bool:
    return node.op in ("slice", "gather") or takes_diagonal(node)


def narrowed_from(egraph: EGraph) -> dict[int, set[int]]:
    """For each node that computes only part of a float array: those arrays."""
    nodes = egraph.nodes
    sources = {egraph.find(node.args[0]) for node in nodes if picks_elements(node)}
    is_given = lambda k: nodes[egraph.find(k)].op in ("input", "view", "full", "constant")
    rounds_one_way = lambda k: is_given(k) or (nodes[k].op in ("add", "sub") and all(map(is_given, nodes[k].args)))
    picked = {k for k in sources if nodes[k].type.kind in "fc" and not rounds_one_way(k)}
    wholes: dict[int, set[int]] = {}
    for k, (_, (top, *inner)) in egraph.made_by.items() if picked else ():
        opened = picked.intersection(map(egraph.find, inner)) if picks_elements(nodes[top]) else set()
        if found := opened.union(*(wholes.get(n, ()) for n in (top, *inner))):
            wholes[k] = found
    return wholes


def built(egraph: EGraph, choices: Mapping[int, int]) -> Program:
    """The chosen nodes, as near to the order of the original as they allow."""
    builder = Builder(egraph.program.input_types)
    values = dict(enumerate(builder.inputs))
    needs = lambda value: list(map(egraph.find, egraph.nodes[choices[value]].args))
    for value in operands_first(sorted(k for k in choices if k < len(egraph.program.nodes)), needs, values):
        args = tuple(values[arg] for arg in needs(value))
        values[value] = builder.append(egraph.nodes[choices[value]]._replace(args=args))
    return builder.finish([values[egraph.find(k)] for k in egraph.program.outputs])


def rules_behind(egraph: EGraph, choices: Mapping[int, int]) -> tuple[str, ...]:
    """The rules that made the chosen nodes or what those were made from, and those that let a node be passed over."""
    chosen = set(choices.values())
    passed_over = {egraph.find(k) for k in range(len(egraph.program.nodes)) if k not in chosen} & choices.keys()
    steps = [
        step for step in egraph.shortcuts if egraph.find(step.nodes[0]) in passed_over and step.nodes[0] not in chosen
    ]
    stack, seen = [*chosen, *(k for step in steps for k in step.nodes)], set()
    while stack:
        if (k := stack.pop()) not in seen and k in egraph.made_by:
            seen.add(k)
            steps.append(egraph.made_by[k])
            stack += egraph.made_by[k].nodes
    return tuple(sorted({step.rule for step in steps}))
