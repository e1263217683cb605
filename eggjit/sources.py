"""Gives the nodes of an optimized program the named scopes and source lines of the equations behind them.

Rewriting seldom changes which inputs a value comes from, or which outputs it reaches, so nodes are matched by those.
"""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, reduce
from itertools import takewhile
from operator import add, or_
from typing import Any

from jax.extend import source_info_util
from jax.extend.source_info_util import NameStack

from eggjit.importer import Importer, Path
from eggjit.ir import OPS, Builder, Node, Program


def places(nodes: Sequence[Node], outputs: Sequence[int], varying: int | None = None) -> list[tuple[int, int]]:
    """For each node, its inputs and its outputs as sets of bits. With `varying`, only that many last inputs count."""
    before, after = [0] * len(nodes), [0] * len(nodes)
    ignored = 0 if varying is None else sum(node.op == "input" for node in nodes) - varying
    for k, node in enumerate(nodes):
        inherited = reduce(or_, (before[arg] for arg in node.args), 0)
        before[k] = 1 << node.attrs[0] >> ignored if node.op == "input" else inherited
    for number, k in enumerate(outputs):
        after[k] |= 1 << number
    for k in reversed(range(len(nodes))):
        for arg in nodes[k].args:
            after[arg] |= after[k]
    return list(zip(before, after))


def keys(node: Node, place: tuple[int, int]) -> list[Any]:
    """What a source may share with a node, the most telling first."""
    op, kind = node.op, node.type
    return list(enumerate([(place, kind, op), (place[0], kind, op), (place, kind), place, (place[0], kind), place[0]]))


def opened(program: Program) -> tuple[list[Node], list[int], list[Sequence[int]]]:
    """The nodes and outputs with each kernel inlined, and which of those nodes each of the program's own became."""
    builder = Builder(program.input_types)
    values: list[Any] = list(builder.inputs)
    parts: list[Sequence[int]] = [[k] for k in values]
    for node in program.nodes[len(values) :]:
        args, first = tuple(values[k] for k in node.args), len(builder.nodes)
        if node.op == "kernel":
            values.append(builder.inline(node.attrs[0], args))
        elif node.op == "item" and isinstance(args[0], list):
            values.append(args[0][node.attrs[0]])
        else:
            values.append(builder.append(node._replace(args=args)))
        parts.append(range(first, len(builder.nodes)) if node.op == "kernel" else values[-1:])
    return builder.nodes, [values[k] for k in program.outputs], parts


class Sources:
    """Matches a program's nodes with those that some importers made."""

    def __init__(self, program: Program, importers: Sequence[Importer], varying: int | None = None):
        self.program, (self.nodes, outputs, self.parts) = program, opened(program)
        self.places = places(self.nodes, outputs, varying)
        self.candidates: dict[Any, list[tuple[Importer, int]]] = defaultdict(list)
        self.agreed = cache(lambda key: common_source([i.paths[n][i.depth :] for i, n in self.candidates[key]]))
        for importer in importers:
            for k, place in enumerate(places(importer.nodes, importer.outputs, varying)):
                if k in importer.paths and (node := importer.nodes[k]).op != "input":
                    is_rewritten = "structural" not in OPS[node.op].tags  # no other op can come from those
                    for key in keys(node, place)[: None if is_rewritten else 2]:
                        self.candidates[key].append((importer, k))

    def best_keys(self, k: int) -> list[Any]:
        """For node k, or for each op of it if it is a kernel."""
        found = ([key for key in keys(self.nodes[n], self.places[n]) if key in self.candidates] for n in self.parts[k])
        return [own[0] for own in found if own]

    def around(self, k: int) -> Any:
        """The context to lower a node in. A kernel has its last op's line, and names each scope that it spans."""
        if not (found := list(map(self.agreed, self.best_keys(k)))):
            return contextlib.nullcontext()
        shared = common_start([scopes for scopes, _ in found])
        spanned = dict.fromkeys(str(NameStack(scopes[len(shared) :])) for scopes, _ in found if scopes != shared)
        return at(NameStack(shared).extend("+".join(spanned)).stack if spanned else shared, found[-1][1])

    def within(self, k: int, body: Program) -> "Sources":
        """The same for a body of node k. Work that left a loop has become fixed inputs, so those are ignored."""
        node = self.program.nodes[k]
        position = node.bodies.index(body)
        alike = [(i, i.nodes[n]) for key in self.best_keys(k) for i, n in self.candidates[key]]
        twins = [(i, old.bodies[position]) for i, old in alike if old.op == node.op and position < len(old.bodies)]
        importers = list(dict.fromkeys(inner for i, twin in twins for inner in i.inner[twin]))
        if node.op == "cond":
            return Sources(body, importers)
        varying = len(body.input_types) - node.attrs[1 if node.op == "scan" else 2 + position]
        return Sources(body, [i for i in importers if len(i.inputs) >= varying], varying)


def common_start(stacks: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    return tuple(level[0] for level in takewhile(lambda level: len(set(level)) == 1, zip(*stacks)))


def common_source(paths: Sequence[Path]) -> tuple[tuple[Any, ...], Any]:
    """The scopes that all of these are in, and the traceback of the innermost call that holds them all."""
    stacks = [reduce(add, (eqn.source_info.name_stack.stack for eqn in path)) for path in paths]
    calls = [level[0] for level in takewhile(lambda level: len(set(map(id, level))) == 1, zip(*paths))]
    tracebacks = [eqn.source_info.traceback for eqn in reversed(calls) if eqn.source_info.traceback]
    return common_start(stacks), reduce(add, tracebacks) if tracebacks else None


def at(scopes: tuple[Any, ...], traceback: Any) -> Any:
    return source_info_util.user_context(traceback, name_stack=NameStack(scopes))
