"""Writes a group as a kernel's body, with a `move` wherever a value is held in a nearer memory."""

import itertools
import math
from collections import Counter
from typing import NamedTuple

from eggjit.extract.flow import MAIN, Flow
from eggjit.extract.groups import Group, Rows
from eggjit.ir import OPS, Builder, Program
from eggjit.lower.axes import SHORT
from eggjit.lower.describe import REGISTERS, is_short

WORTH_HOLDING = 8  # simple operations; a cheaper value is computed again
ROWS_HELD = 8  # a value is held by choice only if this many of its rows fit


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
    order, held = sorted(nodes), held_values(flow, group)
    inner_uses = Counter(arg for k in order for arg in flow.nodes[k].args)
    builder, values, routes = Builder(), dict[int, int](), []
    for k in order:
        node = flow.nodes[k]
        for arg in node.args:
            if arg not in values:
                values[arg] = builder.input(flow.nodes[arg].type)
            routes.append(
                flow.route(flow.spaces[arg][1] if arg in nodes else MAIN, flow.spaces[k][0], arg not in nodes)
            )
        values[k] = builder.append(node._replace(args=tuple(values[arg] for arg in node.args)))
        if k in held:
            values[k] = builder.add("move", [values[k]], held[k])
            routes += [flow.route(flow.spaces[k][1], held[k]), flow.route(held[k], REGISTERS)]
        elif node.op == "mul" and k not in group.owned and inner_uses[k] == 1 and len(flow.readers[k]) > 1:
            values[k] = builder.add("move", [values[k]], REGISTERS)  # so that no copy fuses it with an add
    routes += [flow.route(flow.spaces[k][1], MAIN, True) for k in group.outputs]
    if None in routes:
        return None
    moves = sorted({move for route in routes for move in itertools.pairwise(route or ())})
    operands = tuple(k for k in values if k not in nodes)
    rows = tuple(group.members[k] for k in group.outputs)
    return Body(builder.finish([values[k] for k in group.outputs]), rows, operands, tuple(order), tuple(moves))


def held_values(flow: Flow, group: Group) -> dict[int, str]:
    """The space for each member that must be held, since its route leads through one, or that is dear to repeat."""
    target, members = flow.target, sorted(group.members)
    users: dict[int, list[int]] = {k: [] for k in members}
    held: dict[int, str] = {}
    level: dict[int, int] = {}  # how many held values lie before it, on the longest path
    work: dict[int, float] = {}  # since the last of those
    for k in members:
        sources = [source for source, _ in flow.sources[k] if source in group.members]
        for source in sources:
            users[source].append(k)
            route = flow.route(flow.spaces[source][1], flow.spaces[k][0]) or ()
            held |= {source: space for space in route[1:-1] if target.space(space)}
        level[k] = max((level[s] + (s in held) for s in sources), default=0)
        terms = flow.points(k) / flow.nodes[k].type.size
        work[k] = (OPS[flow.nodes[k].op].work + sum(work[s] for s in set(sources) if s not in held)) * terms

    near = target.spaces[-1]
    can_hold = flow.route(REGISTERS, near.name) and flow.route(near.name, REGISTERS)
    long_points = lambda sizes: math.prod(size for size in sizes if size > SHORT)
    passes: dict[int, set[tuple[int, int]]] = {}  # the level and size of each loop that evaluates it
    for k in reversed(members):
        nest, kind = flow.nests[k], flow.nodes[k].type
        own = {(level[k], long_points(nest.sizes))}
        passes[k] = set().union(*(passes[user] for user in users[k]), own if k in group.outputs else ())
        row = kind.size / math.prod(nest.sizes[loop] for loop in group.members[k])
        is_repeated = len(passes[k]) > 1 or any(size > SHORT * long_points(kind.shape) for _, size in passes[k])
        feeds_product = any(flow.is_matmul[user] for user in users[k])
        fits = row * kind.bytes / kind.size * ROWS_HELD <= near.bytes
        if users[k] and can_hold and fits and row > SHORT and is_repeated and (feeds_product or work[k] > WORTH_HOLDING):
            held.setdefault(k, near.name)
        if k in held or not is_short(nest):
            passes[k] = own
    return held
