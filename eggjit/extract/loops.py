"""Moves work across the edge of a loop, which rules cannot see over."""

from collections.abc import Sequence
from typing import NamedTuple

from eggjit.extract.cost import operations
from eggjit.ir import OPS, Builder, Node, Program
from eggjit.ir.control import trips
from eggjit.ir.program import has_effects

SMALL = 1 << 20  # bytes. A value up to this size may always be kept for the whole loop.
LARGEST = 1 << 28  # One that is dear to make may have up to this many.
DEAR = 64  # operations for each element


class Loop(NamedTuple):
    """What a body knows of its loop: how many of its first inputs never change, and how often it runs."""

    fixed: int = 0
    trips: int = 1


ONCE = Loop()


def loop_of(node: Node) -> tuple[int, Loop] | None:
    """Which attribute is the body, and its loop."""
    if node.op in ("scan", "while_loop") and trips(node) > 1:
        body, fixed = (0, 1) if node.op == "scan" else (1, 3)
        return body, Loop(node.attrs[fixed], trips(node))
    return None


def invariants(nodes: Sequence[Node], loop: Loop) -> set[int]:
    """The nodes that give the same value on every trip, and are small enough to keep."""
    room: dict[int, int] = {}  # for each invariant: the largest array behind it that has to exist anyway
    for k, node in enumerate(nodes if loop.trips > 1 else ()):
        is_movable = k < loop.fixed if node.op == "input" else not (has_effects(node) or node.bodies)
        if is_movable and node.type.kind != "?" and all(arg in room for arg in node.args):
            work = operations(node, [nodes[arg].type for arg in node.args])
            is_dear = work > DEAR * node.type.size and node.type.bytes <= LARGEST
            room[k] = max([SMALL, node.type.bytes * (is_dear or node.op == "input"), *map(room.__getitem__, node.args)])
    return {k for k in room if nodes[k].type.bytes <= room[k] and "free" not in OPS[nodes[k].op].tags}


def split(body: Program, loop: Loop) -> tuple[Program, Program]:
    """What can run once, from the fixed inputs; and the rest, which takes those results as its first inputs."""
    movable, needed = invariants(body.nodes, loop), {*body.outputs, *body.effects}
    for k in reversed(range(len(body.nodes))):
        if k in needed and k not in movable:
            needed.update(body.nodes[k].args)
    moved = sorted(needed & movable)
    once, rest = Builder(), Builder(body.nodes[k].type for k in moved)
    once.nodes, once.inputs = list(body.nodes), list(range(loop.fixed))
    values = dict(zip(moved, rest.inputs))
    for k, node in enumerate(body.nodes):
        if node.op == "input":
            values[k] = rest.input(node.type)
        elif k in needed and k not in values:
            values[k] = rest.append(node._replace(args=tuple(values[arg] for arg in node.args)))
    return once.finish(moved), rest.finish([values[k] for k in body.outputs]) if moved else body


def with_loops_lightened(program: Program) -> Program:
    if not any(map(loop_of, program.nodes)):
        return program
    builder = Builder(program.input_types)
    values = list(builder.inputs)
    for node in program.nodes[len(values) :]:
        node = node._replace(args=tuple(values[arg] for arg in node.args))
        values.append(builder.append(hoisted(builder, node) if loop_of(node) else node))
    return narrowed(builder.finish([values[k] for k in program.outputs]))


def hoisted(builder: Builder, node: Node) -> Node:
    """The loop, with its invariant work added to `builder` before it."""
    at, loop = loop_of(node) or (0, ONCE)
    once, rest = split(node.attrs[at], loop)
    start, count = (0, 1) if node.op == "scan" else (node.attrs[2], 3)
    results, attrs = builder.inline(once, node.args[start : start + loop.fixed]), list(node.attrs)
    attrs[at], attrs[count] = rest, loop.fixed + len(results)
    return node._replace(args=(*node.args[:start], *results, *node.args[start:]), attrs=tuple(attrs))


def narrowed(program: Program) -> Program:
    """A scan that carries nothing, and whose results are all cut to the same rows, runs on those rows alone."""
    nodes = program.nodes
    rows: dict[int, set[tuple[int, ...] | None]] = {k: set() for k, node in enumerate(nodes) if is_row_wise(node)}
    scan_behind = lambda k: nodes[k].args[0] if nodes[k].op == "item" and nodes[k].args[0] in rows else None
    uses = [(arg, node.attrs[0][0] if node.op == "slice" else None) for node in nodes for arg in node.args]
    for arg, cut in [*uses, *((k, None) for k in program.outputs)]:
        if (scan := scan_behind(arg)) is not None:
            rows[scan].add(cut)
    cuts = {k: cut for k, found in rows.items() if len(found) == 1 and (cut := found.pop())}
    builder = Builder(program.input_types)
    values = list(builder.inputs)
    for k, (op, args, attrs, kind) in list(enumerate(nodes))[len(values) :] if cuts else ():
        operands = [values[arg] for arg in args]
        if k in cuts:
            ranges = lambda x, cut=cuts[k]: (cut, *((0, size, 1) for size in builder.type(x).shape[1:]))
            operands[attrs[1] :] = [builder.add("slice", [x], ranges(x)) for x in operands[attrs[1] :]]
            attrs = (*attrs[:3], len(range(*cuts[k])), *attrs[4:])
        elif op == "slice" and scan_behind(args[0]) in cuts:
            attrs = (((0, kind.shape[0], 1), *attrs[0][1:]),)
        values.append(builder.add(op, operands, *attrs))
    return builder.finish([values[k] for k in program.outputs]) if cuts else program


def is_row_wise(node: Node) -> bool:
    return node.op == "scan" and not node.attrs[2] and not has_effects(node)
