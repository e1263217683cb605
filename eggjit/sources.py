"""Gives the nodes of an optimized program the named scopes and source lines of the equations behind them.

Rewriting seldom changes which inputs a value comes from, or which outputs it reaches, so nodes are matched by those.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import takewhile
from operator import add, or_
from typing import Any

from jax.extend import source_info_util

from eggjit.importer import Importer, Path
from eggjit.ir import OPS, Node, Program


def places(nodes: Sequence[Node], outputs: Sequence[int]) -> list[tuple[int, int]]:
    """For each node, its inputs and its outputs as sets of bits."""
    before, after = [0] * len(nodes), [0] * len(nodes)
    for k, node in enumerate(nodes):
        before[k] = 1 << node.attrs[0] if node.op == "input" else reduce(or_, (before[a] for a in node.args), 0)
    for number, k in enumerate(outputs):
        after[k] |= 1 << number
    for k in reversed(range(len(nodes))):
        for arg in nodes[k].args:
            after[arg] |= after[k]
    return list(zip(before, after))


def keys(node: Node, place: tuple[int, int]) -> list[Any]:
    """What a source may share with a node, the most telling first."""
    kind = node.attrs[0].output_types[-1] if node.op == "kernel" else node.type
    return [(place, kind, node.op), (place[0], kind, node.op), (place, kind), place, (place[0], kind), place[0]]


def attributed(program: Program, importer: Importer) -> Callable[[int], Any]:
    """For a node's position, the context to lower it in. What its possible sources disagree on is left out."""
    candidates: dict[Any, list[Path]] = defaultdict(list)
    for k, place in enumerate(places(importer.nodes, importer.outputs)):
        if k in importer.paths and importer.nodes[k].op != "input":
            is_rewritten = "structural" not in OPS[importer.nodes[k].op].tags  # no other op can come from those
            for key in enumerate(keys(importer.nodes[k], place)[: None if is_rewritten else 2]):
                candidates[key].append(importer.paths[k])
    own, shared = places(program.nodes, program.outputs), dict[Any, Any]()

    def around(k: int) -> Any:
        key = next((key for key in enumerate(keys(program.nodes[k], own[k])) if key in candidates), None)
        if key is None:
            return contextlib.nullcontext()
        if key not in shared:
            shared[key] = common_source(candidates[key])
        return at(*shared[key])

    return around


def common_source(paths: Sequence[Path]) -> tuple[tuple[Any, ...], Any]:
    """The scopes that all of these are in, and the traceback of the innermost call that holds them all."""
    stacks = [reduce(add, (eqn.source_info.name_stack.stack for eqn in path)) for path in paths]
    scopes = tuple(level[0] for level in takewhile(lambda level: len(set(level)) == 1, zip(*stacks)))
    calls = [level[0] for level in takewhile(lambda level: len(set(map(id, level))) == 1, zip(*paths))]
    tracebacks = [eqn.source_info.traceback for eqn in reversed(calls) if eqn.source_info.traceback]
    return scopes, reduce(add, tracebacks) if tracebacks else None


def at(scopes: tuple[Any, ...], traceback: Any) -> Any:
    return source_info_util.user_context(traceback, name_stack=source_info_util.NameStack(scopes))
