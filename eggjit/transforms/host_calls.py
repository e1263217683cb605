"""Independent levels of a program, and its pure host calls (`jax.pure_callback`): run together, or remembered."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import groupby, islice, pairwise
from typing import Any

import jax
import networkx as nx
import numpy as np

from eggjit.cache import Recent
from eggjit.diagnostics import error
from eggjit.ir import Builder, Node, Program, Type, foreign
from eggjit.ir.layout import Data
from eggjit.ir.program import map_bodies, require_program
from eggjit.ir.types import enough_bits
from eggjit.tracing import trace

Callback = Callable[..., Sequence[Any]]


def dependencies(program: Program) -> nx.DiGraph:
    graph = nx.DiGraph()
    graph.add_nodes_from(range(len(program.input_types), len(program.nodes)))
    graph.add_edges_from([(arg, k) for k in graph for arg in program.nodes[k].args if arg in graph])
    graph.add_edges_from(pairwise(program.effects))
    return graph


def levels(program: Program) -> list[list[int]]:
    """The positions of the ops, each in the earliest level that follows its operands and the effects before it."""
    require_program(program)
    return list(map(sorted, nx.topological_generations(dependencies(program))))


def is_host_call(node: Node) -> bool:
    name = node.attrs[0] if node.op == "primitive" else None
    is_call = isinstance(name, foreign.Host) and name.value.name == "pure_callback"
    return is_call and dict(node.attrs[1]).get("sharding") is None


def callback_of(node: Node) -> Callback:
    return foreign.decode(dict(node.attrs[1])["callback"])


def add_call(builder: Builder, callback: Callback, args: Sequence[int], results: Sequence[Type]) -> list[int]:
    types, shapes = list(map(builder.type, args)), list(map(foreign.abstract, results))
    with enough_bits([*types, *results]):
        call = trace(lambda *xs: jax.pure_callback(callback, shapes, *xs))(*map(foreign.abstract, types))
    return builder.inline(call, args)


def rebuilt(program: Program, groups: Sequence[Sequence[int]], add_calls: Callable[..., list[int]]) -> Program:
    """Adds the nodes group by group. `add_calls(builder, nodes, args)` gives the results of a group of host calls."""
    builder = Builder(program.input_types)
    values: dict[int, Any] = dict(enumerate(builder.inputs))
    for group in groups:
        nodes = [program.nodes[k] for k in group]
        if is_host_call(nodes[0]):
            results = iter(add_calls(builder, nodes, [values[arg] for node in nodes for arg in node.args]))
            values |= {k: list(islice(results, len(node.type.parts))) for k, node in zip(group, nodes)}
            continue
        for k, (op, args, attrs, _) in zip(group, nodes):
            operands = [values[arg] for arg in args]
            is_result = op == "item" and isinstance(operands[0], list)
            values[k] = operands[0][attrs[0]] if is_result else builder.add(op, operands, *attrs)
    return replace(builder.finish([values[k] for k in program.outputs]), origin=program.origin)


def check_count(name: str, count: Any) -> None:
    if type(count) is not int or count < 1:
        raise error("M001", f"{count!r:.60} is no value of `{name}`", "give a whole number from 1")


def schedule(program: Program, threads: int = 32) -> Program:
    """Joins host calls that do not depend on each other into one, which runs them on up to `threads` threads."""
    require_program(program)
    check_count("threads", threads)
    program = map_bodies(program, cache(lambda body: schedule(body, threads)))
    graph, is_call = dependencies(program), list(map(is_host_call, program.nodes))
    depth: dict[int, int] = {}  # in host calls, so that array ops between them do not keep them apart
    for k in graph:
        depth[k] = max((depth[earlier] + is_call[earlier] for earlier in graph.pred[k]), default=0)
    level = lambda k: (depth[k], is_call[k])

    def add_calls(builder: Builder, nodes: list[Node], args: list[int]) -> list[int]:
        if len(nodes) == 1:
            return builder.items(builder.add("primitive", args, *nodes[0].attrs))
        return add_call(builder, together(nodes, threads), args, [part for node in nodes for part in node.type.parts])

    return rebuilt(program, [list(group) for _, group in groupby(sorted(graph, key=level), level)], add_calls)


def together(nodes: Sequence[Node], threads: int) -> Callback:
    calls = [(callback_of(node), len(node.args)) for node in nodes]

    def run(*args: Any) -> list[Any]:
        remaining = iter(args)
        with ThreadPoolExecutor(threads) as pool:
            futures = [pool.submit(callback, *islice(remaining, count)) for callback, count in calls]
            return [result for future in futures for result in future.result()]

    return run


def memoize(program: Program, size: int = 128) -> Program:
    """Each host function remembers its last `size` results by the bits of its arguments, and equal calls become one."""
    require_program(program)
    check_count("size", size)
    remembered = cache(lambda callback: remembering(callback, size))

    def changed(program: Program) -> Program:
        calls: dict[Any, list[int]] = {}

        def add_calls(builder: Builder, nodes: list[Node], args: list[int]) -> list[int]:
            callback, results = remembered(callback_of(nodes[0])), nodes[0].type.parts
            if (key := (callback, tuple(args), results)) not in calls:
                calls[key] = add_call(builder, callback, args, results)
            return calls[key]

        groups = [[k] for k in range(len(program.input_types), len(program.nodes))]
        return rebuilt(map_bodies(program, cache(changed)), groups, add_calls)

    return changed(program)


def remembering(callback: Callback, size: int) -> Callback:
    results = Recent[list[np.ndarray]](size)

    def run(*args: Any) -> list[np.ndarray]:
        key = tuple(Data(x).digest for x in args)
        if (found := results.get(key)) is None:
            results.put(key, found := list(map(np.array, callback(*args))))
        return found

    return run
