"""Writes a group as a kernel's body, with a `move` wherever a value is held in a nearer memory."""

import math
from collections import Counter
from typing import NamedTuple

from eggjit.extract.flow import Flow
from eggjit.extract.groups import Group, Rows
from eggjit.ir import OPS, Builder, Program
from eggjit.lower.axes import SHORT
from eggjit.lower.describe import REGISTERS, is_multiplication, is_short
from eggjit.memory.forms import within
from eggjit.memory.routes import Tree
from eggjit.memory.solver import Site, solve

WORTH_HOLDING = 8  # simple operations; a cheaper value is computed again
ROWS_HELD = 8  # a value is held by choice only if this many of its rows fit
OVERFLOW = 16  # times the room. A product would compute its operand again for each register tile.


class Body(NamedTuple):
    program: Program
    rows: tuple[Rows, ...]
    operands: tuple[int, ...]  # in the outer program
    nodes: tuple[int, ...]  # likewise, with the transparent ones
    moves: tuple[tuple[str, str], ...]


def body_of(flow: Flow, group: Group) -> Body | None:
    """None if the target has no way to load an operand or to store a result."""
    nodes, stack = set(), list(group.outputs)
    while stack:
        if (k := stack.pop()) not in nodes and (k in group.members or k in flow.inlined):
            nodes.add(k)
            stack += flow.nodes[k].args
    order, routes = sorted(nodes), flow.memory.near_routes
    operands = tuple(dict.fromkeys(arg for k in order for arg in flow.nodes[k].args if arg not in nodes))
    homes, trees = routed(flow, operands, order, group.outputs)
    if any(tree.cost == math.inf for tree in trees.values()):
        return None
    moves = {move for tree in trees.values() for move in tree.moves}
    # A value is held wherever its moves pass through a space that the profile gives room to.
    passed = {k: start for k in order for start, _ in trees[k].moves if start != homes[k] and flow.target.space(start)}
    pinned = {k: homes[k] for k in order if flow.nodes[k].op == "pin"}
    held = held_values(flow, group, passed | pinned)
    inner_uses = Counter(arg for k in order for arg in flow.nodes[k].args)
    builder = Builder(flow.nodes[k].type for k in operands)
    values = dict(zip(operands, builder.inputs))
    for k in order:
        node = flow.nodes[k]
        args = tuple(values[arg] for arg in node.args)
        if k in pinned and held.get(node.args[0]) != pinned[k]:
            args = (builder.add("move", args, pinned[k]),)
        values[k] = builder.append(node._replace(args=args))
        if k in held and k not in pinned:
            values[k] = builder.add("move", [values[k]], held[k])
            moves.update(routes.path(homes[k], held[k]).moves, routes.path(held[k], REGISTERS).moves)
        elif is_multiplication(node) and inner_uses[k] == 1 and len(flow.readers[k]) > 1:
            values[k] = builder.add("move", [values[k]], REGISTERS)  # so that no copy fuses it with an add
    rows = tuple(group.members[k] for k in group.outputs)
    return Body(builder.finish([values[k] for k in group.outputs]), rows, operands, tuple(order), tuple(sorted(moves)))


def routed(
    flow: Flow, operands: tuple[int, ...], order: list[int], outputs: list[int]
) -> tuple[dict[int, str], dict[int, Tree]]:
    """Each value's space and moves. None passes through main memory, since a store there is what ends a kernel."""
    at, main = {k: n for n, k in enumerate((*operands, *order))}, (flow.memory.main,)
    sites = [Site((), within(main, 0), flow.bytes[k], at[k]) for k in operands]
    sites += [Site(tuple(map(at.__getitem__, flow.nodes[k].args)), flow.spaces[k], flow.bytes[k], at[k]) for k in order]
    sites += [Site((at[k],), within(main, 1), 0, len(at)) for k in outputs]
    forms, trees, _ = solve(sites, flow.memory.near_routes)
    return {k: form.gives for k, form in zip(at, forms)}, dict(zip(at, trees))


def held_values(flow: Flow, group: Group, required: dict[int, str]) -> dict[int, str]:
    """The space for each member that must be held, or that is dear to repeat."""
    target, members, held = flow.target, sorted(group.members), dict(required)
    users: dict[int, list[int]] = {k: [] for k in members}
    level: dict[int, int] = {}  # how many held values lie before it, on the longest path
    work: dict[int, float] = {}  # since the last of those
    for k in members:
        sources = [source for source, _ in flow.sources[k] if source in group.members]
        for source in sources:
            users[source].append(k)
        level[k] = max((level[s] + (s in held) for s in sources), default=0)
        terms = flow.points(k) / flow.nodes[k].type.size
        work[k] = (OPS[flow.nodes[k].op].work + sum(work[s] for s in set(sources) if s not in held)) * terms

    near = target.spaces[-1]
    path = flow.memory.near_routes.path
    can_hold = (path(REGISTERS, near.name) | path(near.name, REGISTERS)).cost < math.inf
    long_points = lambda sizes: math.prod(size for size in sizes if size > SHORT)
    passes: dict[int, set[tuple[int, int]]] = {}  # the level and size of each loop that evaluates it
    for k in reversed(members):
        nest, kind = flow.nests[k], flow.nodes[k].type
        own = {(level[k], long_points(nest.sizes))}
        passes[k] = set().union(*(passes[user] for user in users[k]), own if k in group.outputs else ())
        row = kind.size / math.prod(nest.sizes[loop] for loop in group.members[k])
        is_repeated = len(passes[k]) > 1 or any(size > SHORT * long_points(kind.shape) for _, size in passes[k])
        feeds_product = any(flow.is_matmul[user] for user in users[k])
        fits = row * kind.bytes / kind.size * ROWS_HELD <= near.bytes * (OVERFLOW if feeds_product else 1)
        if (
            users[k]
            and can_hold
            and fits
            and row > SHORT
            and is_repeated
            and (feeds_product or work[k] > WORTH_HOLDING)
        ):
            held.setdefault(k, near.name)
        if k in held or not is_short(nest):
            passes[k] = own
    return held
