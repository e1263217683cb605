"""Cuts a long program where rules have little to gain, so that a repeated block is rewritten once."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from networkx.utils import UnionFind

from eggjit.extract.cost import multiplies_matrices
from eggjit.ir import OPS, Builder, Node, Program
from eggjit.ir.program import operands_first

MIN_NODES = 300
WORTH_CUTTING = 0.85  # of the nodes may remain once repeats are dropped
MANY_USERS = 8
SLICE_REACH = 48  # ops before a slice that stay in one piece, so that it can move through them
LINEAR = ("add", "sub", "neg", "mul", "div", "square", "integer_pow", "select", "convert")


class Blocks(NamedTuple):
    """A program's distinct regions side by side, and how to put any equivalent of those back together."""

    program: Program
    assemble: Callable[[Program], Program]


def distinct_blocks(program: Program) -> Blocks:
    whole = Blocks(program, lambda form: form)
    if len(program.nodes) < MIN_NODES:
        return whole
    nodes, cuts = program.nodes, cut_points(program)
    builder, outputs = Builder(), list[int]()
    known: dict[Any, tuple[int, int]] = {}  # where a region's inputs and outputs start
    sources: list[dict[int, int]] = []  # for each region: the value behind each of its inputs
    made_by: dict[int, tuple[int, int]] = {}  # for each value that a region gives: the region, and the output
    for members, repeated in regions(program, cuts):
        operands = list(dict.fromkeys(a for k in members for a in nodes[k].args if a in cuts or is_opaque(nodes[a])))
        local = {k: n for n, k in enumerate(members, len(operands))}
        read = local | {k: n for n, k in enumerate(operands)}
        body = [nodes[k]._replace(args=tuple(map(read.__getitem__, nodes[k].args))) for k in members]
        results = [k for k in members if k in cuts and k not in repeated]
        types = tuple(nodes[k].type for k in operands)
        key = types, tuple(node.key for node in body), tuple(map(local.__getitem__, results))
        if key not in known:
            known[key] = len(builder.inputs), len(outputs)
            values = list(map(builder.input, types))
            for node in body:
                values.append(builder.append(node._replace(args=tuple(map(values.__getitem__, node.args)))))
            outputs += [values[local[k]] for k in results]
        made_by |= {k: (len(sources), n) for n, k in enumerate(results, known[key][1])}
        sources.append(dict(enumerate(operands, known[key][0])))
    if len(builder.nodes) - len(builder.inputs) > WORTH_CUTTING * (len(nodes) - len(program.input_types)):
        return whole
    return Blocks(builder.finish(outputs), lambda form: assembled(program, form, made_by, sources))


def is_opaque(node: Node) -> bool:
    return "structural" in OPS[node.op].tags


def cut_points(program: Program) -> set[int]:
    """Rules see through neither a function such as `tanh`, nor much through a sum that several ops need."""
    nodes, cuts = program.nodes, set(program.outputs)
    users: list[list[int]] = [[] for _ in nodes]
    varies = [is_opaque(node) for node in nodes]
    for k, node in enumerate(nodes):
        varies[k] |= any(varies[arg] for arg in node.args)
        cuts.update(node.args if is_opaque(node) else ())
        for arg in set(node.args):
            users[arg].append(k)
    reach = [0] * len(nodes)
    for k, (op, args, _, kind) in reversed(list(enumerate(nodes))):
        is_narrowing = "sparse" in OPS[op].tags and 2 * kind.size <= nodes[args[0]].type.size
        reach[k] = SLICE_REACH if is_narrowing else min((reach[user] for user in users[k]), default=0) - 1
        if not varies[k] or op == "view" or (reach[k] > 0 and not is_narrowing):
            continue
        if op in ("add", "sub"):  # one that only meets matrices may be expanded
            is_barrier = len(users[k]) > 2 and not all(multiplies_matrices(nodes[user]) for user in users[k])
        elif op in ("mul", "select"):  # a gradient, on its way to the weights and to the layer before
            is_barrier = len(users[k]) > 1 and not any(
                "free" in OPS[nodes[arg].op].tags and not is_opaque(nodes[arg]) for arg in args[:2]
            )
        else:
            is_barrier = "elementwise" in OPS[op].tags and op not in LINEAR and kind.kind == "f"
        if is_barrier or len(users[k]) > MANY_USERS:
            cuts.add(k)
    return {k for k in cuts if not is_opaque(nodes[k])}


def regions(program: Program, cuts: set[int]) -> list[tuple[list[int], set[int]]]:
    """The nodes of each region, in order, and those among them that it only repeats: constants, and views of cuts."""
    nodes, groups = program.nodes, UnionFind()
    is_edge = lambda k: k in cuts or is_opaque(nodes[k])
    behind: dict[int, set[int]] = {}  # for each node that is repeated: what comes with it
    for k, node in enumerate(nodes):
        inner = [arg for arg in node.args if not is_edge(arg)]
        if (
            not is_edge(k)
            and all(arg in behind for arg in inner)
            and (node.op == "view" or len(inner) == len(node.args))
        ):
            behind[k] = {k}.union(*map(behind.__getitem__, inner))
        elif not is_opaque(node):
            groups.union(k, *(arg for arg in inner if arg not in behind))
    own = defaultdict(list)
    for k in groups:
        own[groups[k]].append(k)
    copies = lambda members: set().union(*(behind.get(arg, ()) for k in members for arg in nodes[k].args))
    return [(sorted([*members, *(repeated := copies(members))]), repeated) for members in own.values()]


def assembled(
    program: Program, form: Program, made_by: dict[int, tuple[int, int]], sources: list[dict[int, int]]
) -> Program:
    """A value is known by its region and its node in `form`, or by None and its node in `program`."""

    def resolved(region: int | None, k: int) -> tuple[int | None, int]:
        while k < len(form.input_types) if region is not None else k in made_by:
            region, k = (
                (None, sources[region][k]) if region is not None else (made_by[k][0], form.outputs[made_by[k][1]])
            )
        return region, k

    builder = Builder(program.input_types)
    values: dict[tuple[int | None, int], int] = {(None, k): k for k in builder.inputs}
    node_at = lambda region, k: (program if region is None else form).nodes[k]
    needs = lambda key: [resolved(key[0], arg) for arg in node_at(*key).args]
    roots = [resolved(None, k) for k, node in enumerate(program.nodes) if k in made_by or is_opaque(node)]
    for key in operands_first(roots, needs, values):
        values[key] = builder.append(node_at(*key)._replace(args=tuple(values[arg] for arg in needs(key))))
    return builder.finish([values[resolved(None, k)] for k in program.outputs])
