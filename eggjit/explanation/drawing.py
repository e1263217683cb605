"""Draws a program as SVG: ops in layers, operands above their users."""

import itertools
import math
from collections.abc import Hashable, Iterator
from html import escape

import networkx as nx
import numpy as np
from scipy.optimize import isotonic_regression

from eggjit.explanation.units import amount, duration
from eggjit.extract.cost import node_estimates
from eggjit.ir import OPS, Program
from eggjit.ir.program import attribute_text
from eggjit.targets import Target

MAX_NODES = 300  # in one drawing
MAX_DRAWINGS = 24
MAX_LABEL = 34
SWEEPS = 8
# In pixels
CHARACTER, HEIGHT, LAYER, GAP = 7.3, 34, 56, 14

Centres = dict[Hashable, float]


def drawings(main: Program, target: Target) -> Iterator[tuple[str, str]]:
    """The program and its bodies, under the names that they have in its text."""
    names: dict[Program, str] = {}

    def name_bodies(program: Program) -> None:
        for body in (body for node in program.nodes for body in node.bodies):
            if body not in names:
                name_bodies(body)
                names[body] = f"body{len(names)}"

    name_bodies(main)
    for program, name in [(main, "main"), *names.items()][:MAX_DRAWINGS]:
        is_drawn = 0 < len(program.nodes) <= MAX_NODES
        yield name, svg(program, names, target) if is_drawn else f"<p>{len(program.nodes):,} nodes, not drawn</p>"


def layered(program: Program) -> tuple[nx.DiGraph, list[list[Hashable]]]:
    """Each op sits just above its first user. An operand that passes a layer has a point (operand, layer) there."""
    graph = nx.DiGraph((arg, k) for k, node in enumerate(program.nodes) for arg in node.args)
    graph.add_nodes_from(range(len(program.nodes)))
    layers: list[list[Hashable]] = [*map(sorted, nx.topological_generations(graph.reverse()))][::-1]
    level = {k: depth for depth, layer in enumerate(layers) for k in layer}
    for arg, user in list(graph.edges):
        if points := [(arg, depth) for depth in range(level[arg] + 1, level[user])]:
            graph.remove_edge(arg, user)
            for point in points:
                if point not in graph:
                    layers[point[1]].append(point)
            nx.add_path(graph, [arg, *points, user])
    return graph, layers


def centres(graph: nx.DiGraph, layers: list[list[Hashable]], widths: Centres) -> Centres:
    """Sweeps down and up. Each layer comes as near to its neighbours as it can without overlapping."""
    x: Centres = dict.fromkeys(graph, 0.0)
    for sweep in range(SWEEPS):
        neighbours = graph.succ if sweep % 2 else graph.pred
        for layer in layers[:: -1 if sweep % 2 else 1]:
            wanted = {k: np.mean([x[other] for other in neighbours[k]] or [x[k]]) for k in layer}
            layer.sort(key=wanted.__getitem__)
            room = np.array([widths.get(k, 0) + GAP for k in layer])
            packed = room.cumsum() - room / 2
            x.update(zip(layer, isotonic_regression([wanted[k] for k in layer] - packed).x + packed))
    left = min(x[k] - widths.get(k, 0) / 2 for k in x) - GAP
    return {k: centre - left for k, centre in x.items()}


def svg(program: Program, names: dict[Program, str], target: Target) -> str:
    graph, layers = layered(program)
    labels = [label(program, k, names) for k in range(len(program.nodes))]
    widths: Centres = {k: CHARACTER * max(map(len, lines)) + 12 for k, lines in enumerate(labels)}
    x = centres(graph, layers, widths)
    y = {k: GAP + depth * LAYER for depth, layer in enumerate(layers) for k in layer}
    parts = []
    for source, user in graph.edges:
        size = program.nodes[source[0] if isinstance(source, tuple) else source].type.bytes
        start, end = y[source] + HEIGHT, y[user]
        middle, through = (start + end) / 2, f" v{HEIGHT}" if isinstance(user, tuple) else ""
        curve = f"M{x[source]:.0f} {start} C{x[source]:.0f} {middle} {x[user]:.0f} {middle} {x[user]:.0f} {end}"
        parts.append(f'<path d="{curve}{through}" stroke-width="{max(1, math.log10(size + 1) - 3):.1f}"/>')
    estimates = node_estimates(program, target)
    whole = sum(estimate.seconds for estimate in estimates) or 1
    for k, node, (head, kind), (seconds, _, traffic) in zip(itertools.count(), program.nodes, labels, estimates):
        box = lambda pad, w=widths[k]: (
            f'<rect x="{-w / 2 - pad:.0f}" y="{-pad}" width="{w + 2 * pad:.0f}" height="{HEIGHT + 2 * pad}" rx="6"'
        )
        attrs = attribute_text(node.attrs, lambda attr: names[attr] if isinstance(attr, Program) else "data")
        tip = f"{node.op}{attrs:.300}\n{node.type}\nestimated: {duration(seconds)}, {amount(traffic, 'B')} of traffic"
        parts += [
            f'<g class="{node.op}" transform="translate({x[k]:.0f} {y[k]})"><title>{escape(tip)}</title>',
            f'{box(3)} fill="none"/>' if k in program.outputs else "",
            f'{box(0)} fill="hsl(8 95% {99 - 26 * math.sqrt(seconds / whole):.0f}%)"/>',
            f'<text y="14">{escape(head)}</text><text y="28" class="type">{escape(kind)}</text></g>',
        ]
    width, height = max(x[k] + widths.get(k, 0) / 2 for k in x) + GAP, max(y.values()) + HEIGHT + GAP
    return f'<svg role="img" aria-label="data flow" width="{width:.0f}" height="{height}">{"".join(parts)}</svg>'


def label(program: Program, k: int, names: dict[Program, str]) -> list[str]:
    node, inputs = program.nodes[k], len(program.input_types)
    detail = [names[body] for body in node.bodies]
    if node.op in ("move", "integer_pow", "item", "primitive", "full") or "spec" in OPS[node.op].attrs:
        detail = [f"{first:.4g}" if isinstance(first := node.attrs[0], float) else str(first), *detail]
    head = f"x{k}" if k < inputs else " ".join([f"v{k - inputs}", node.op, *detail])
    return [text if len(text) <= MAX_LABEL else f"{text[: MAX_LABEL - 3]}..." for text in (head, str(node.type))]
