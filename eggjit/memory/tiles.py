"""Which axes of a placed kernel can be cut into tiles, and how long the tiles can be."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import networkx as nx

from eggjit.diagnostics import error
from eggjit.ir import OPS, Nest
from eggjit.memory.buffers import Buffer, allocate
from eggjit.memory.placing import Layout, named
from eggjit.memory.steps import ENTER


class Axes(NamedTuple):
    """An axis is a class of loops that run together. Only those that can be cut are listed."""

    sizes: dict[int, int]
    least: dict[int, int]  # the length of the shortest tile
    spanned: list[frozenset[int]]  # by each step's result
    reduced: list[frozenset[int]]  # by each step


class Tiling(NamedTuple):
    tiles: list[tuple[int, int]]  # for each axis that is cut: its length, and a tile's
    buffers: list[Buffer]


def nests_of(layout: Layout) -> dict[int, Nest | None]:
    """The steps whose shapes bear on the tiles: not those that stay in main memory from an input, or to an output."""
    steps, main = layout.steps, layout.steps.memory.main
    after, before = [space != main for space in layout.spaces], [space != main for space in layout.spaces]
    for k, step in enumerate(steps):
        after[k] |= bool(step.depth) or step.channel != k or any(after[arg] for arg in step.node.args)
    for k, step in reversed(list(enumerate(steps))):
        before[k] |= bool(step.depth) or step.node.op == ENTER
        for arg in step.node.args:
            before[arg] |= before[k]
    found = {}
    for k, (node, *_, depth) in enumerate(steps):
        describe = OPS[node.op].nest if node.op in OPS and not depth else None
        if (after[k] and before[k]) or (OPS.get(node.op) and OPS[node.op].reducer):
            found[k] = describe([steps[arg].node.type for arg in node.args], *node.attrs) if describe else None
    return found


def axes_of(layout: Layout) -> Axes:
    """An axis is cut only if each tile needs just one tile of each operand, and no reduction is done twice."""
    steps, nests, classes = layout.steps, nests_of(layout), nx.utils.UnionFind()
    whole = []
    for k, nest in nests.items():
        node = steps[k].node
        whole += [] if nest else [(k, dim) for dim in range(len(node.type.shape))]
        for slot, arg in enumerate(node.args):
            for dim in range(len(steps[arg].node.type.shape) if arg in nests else 0):
                loop = nest.reads[slot][dim] if nest else None
                if loop is None or loop < 0:
                    whole.append((arg, dim))
                else:
                    classes.union((k, loop), (arg, dim))
    numbers: dict[object, int] = {}
    axis = lambda loop: numbers.setdefault(classes[loop], len(numbers))
    loops = {k: [axis((k, loop)) for loop in range(len(nest.sizes))] for k, nest in nests.items() if nest}
    # These are bit sets: the axes that must stay whole, those that a value's makers have reduced, and those that
    # every reduction among its makers runs along.
    uncut, folded, common = bits(map(axis, whole)), dict[int, int](), dict[int, int]()
    order, sizes = nx.DiGraph(), dict[int, int]()
    for k, nest in nests.items():
        own, rank = loops.get(k, []), nest.rank if nest else 0
        sizes |= zip(own, nest.sizes if nest else ())
        folded[k], common[k] = 0, -1
        for arg in filter(nests.__contains__, steps[k].node.args):
            folded[k], common[k] = folded[k] | folded[arg], common[k] & common[arg]
        uncut |= bits(own) & (folded[k] | ~common[k])
        if steps[k].node.op not in ("move", "pin"):  # these may carry a diagonal's tiles
            uncut |= bits(a for a in own if own.count(a) > 1)
        if own[rank:]:
            folded[k], common[k] = folded[k] | bits(own[rank:]), common[k] & bits(own)
            order.add_edges_from((outer, inner) for outer in own[:rank] for inner in own[rank:])
    # A total is finished before its tile is left, so each axis that it keeps is outside each that it reduces.
    order.remove_nodes_from([a for a in order if uncut >> a & 1])
    uncut |= bits(a for cycle in nx.strongly_connected_components(order) if len(cycle) > 1 for a in cycle)
    sizes = {a: size for a, size in sizes.items() if not uncut >> a & 1}
    spanned, reduced = ([frozenset[int]()] * len(steps) for _ in range(2))
    least = dict.fromkeys(sizes, 1)
    for k, own in loops.items():
        rank = len(steps[k].node.type.shape)
        if space := steps.memory.target.space(layout.spaces[k]):
            least |= {a: max(least[a], min(space.granule, sizes[a])) for a in own[:rank][-2:] if a in sizes}
        spanned[k], reduced[k] = (frozenset(filter(sizes.__contains__, part)) for part in (own[:rank], own[rank:]))
    return Axes(sizes, least, spanned, reduced)


def bits(axes: Iterable[int]) -> int:
    return sum(1 << a for a in set(axes))


def tiling(layout: Layout) -> Tiling:
    """Halves the longest tiles in an overfull space until all fit, or raises an error that says what does not."""
    axes, target = axes_of(layout), layout.steps.memory.target

    def attempt(tiles: dict[int, int]) -> tuple[list[Buffer], list[Buffer]]:
        """The buffers, and those of the first space that is too small."""
        part = lambda own: (math.prod(tiles[a] for a in own), math.prod(axes.sizes[a] for a in own))
        sizes = [s.node.type.bytes * n // (d or 1) for s, (n, d) in zip(layout.steps, map(part, axes.spanned))]
        loops = [frozenset(a for a in own if tiles[a] < axes.sizes[a]) for own in axes.reduced]
        buffers = allocate(layout, sizes, axes.spanned, loops)
        room = {space.name: space.bytes for space in target.spaces}
        full = next((b.space for b in buffers if b.offset + b.bytes > room[b.space]), None)
        return buffers, [b for b in buffers if b.space == full]

    tiles = dict(axes.sizes)
    buffers, over = attempt(tiles)
    while over:
        if not (open_axes := {a for b in over for a in axes.spanned[b.step] if tiles[a] > axes.least[a]}):
            largest, need = max(over, key=lambda b: b.bytes), max(b.offset + b.bytes for b in over)
            space = next(space for space in target.spaces if space.name == largest.space)
            message = (
                f"{space.name} holds {space.bytes:,.0f} bytes, and the smallest tiles need {need:,}, of which "
                f"{named(layout.steps[largest.step].node)} takes {largest.bytes:,}"
            )
            fix = "pin a smaller value: one that is sliced, reshaped or in a loop after its pin is held whole"
            raise error("Y005", message, fix)
        longest = max(tiles[a] for a in open_axes)
        for a in open_axes:
            if 2 * tiles[a] > longest:
                tiles[a] = axes.least[a] * math.ceil(tiles[a] / axes.least[a] / 2)
        buffers, over = attempt(tiles)
    return Tiling([(size, tiles[a]) for a, size in axes.sizes.items() if tiles[a] < size], buffers)
