"""Finds the kernels in a program, and puts the tuner's choices back into it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import networkx as nx

from eggjit.ir import OPS, Builder, Node, Program
from eggjit.ir.program import map_bodies
from eggjit.report import KernelReport

Settings = tuple[tuple[str, int], ...]


def kernels_in(program: Program) -> Iterable[Node]:
    return (node._replace(args=()) for node in program.walk() if node.op == "kernel")


def is_self_contained(program: Program) -> bool:
    """Whether any arguments will do: it has no effects, calls nothing foreign, and is sure to end."""
    is_plain = lambda node: node.op not in ("primitive", "while_loop", "captured")
    return (
        not program.effects and all(map(is_plain, program.walk())) and all(t.kind != "?" for t in program.input_types)
    )


def alone(kernel: Node) -> Program:
    builder = Builder(kernel.attrs[0].input_types)
    return builder.finish(builder.items(builder.add("kernel", builder.inputs, *kernel.attrs)))


def with_settings(program: Program, chosen: dict[Any, Settings | None]) -> Program:
    def changed(node: Node) -> Node:
        settings = chosen[node.attrs] if node.op == "kernel" else None
        return node if settings is None else node._replace(attrs=(*node.attrs[:3], settings))

    inner = map_bodies(program, lambda body: with_settings(body, chosen))
    return replace(inner, nodes=tuple(map(changed, inner.nodes)))


def revised(reports: Sequence[KernelReport], chosen: dict[Any, Settings | None]) -> Iterator[KernelReport]:
    def outline(body: Program) -> tuple[Any, ...]:
        ops = tuple(node.op for node in body.nodes[len(body.input_types) :])
        return ops, tuple(map(str, body.input_types)), tuple(map(str, body.output_types))

    by_outline = {outline(attrs[0]): settings for attrs, settings in chosen.items()}
    for report in reports:
        if (settings := by_outline.get((report.ops, report.inputs, report.outputs))) is not None:
            yield report._replace(settings=dict(settings))


def teams(program: Program) -> list[set[Any]]:
    """The attributes of kernels that compute one value. XLA might round it otherwise, so it gets all or none."""
    graph, known = nx.Graph(), dict[Any, int]()
    for scope in (program, *(body for node in program.walk() if node.op != "kernel" for body in node.bodies)):
        names: list[Any] = []
        for k, node in enumerate(scope.nodes):
            names.append(known.setdefault((scope, k), len(known)))
            if node.op != "kernel":
                continue
            graph.add_node(node.attrs)
            own = [names[arg] for arg in node.args]
            for op, args, attrs, kind in node.attrs[0].nodes[len(own) :]:
                operands = tuple(own[arg] for arg in args)
                own.append(operands[0] if op == "move" else known.setdefault((op, operands, repr(attrs)), len(known)))
                if args and kind.kind == "f" and OPS[op].work and op != "move":
                    graph.add_edge(node.attrs, own[-1])
    return [{x for x in part if isinstance(x, tuple)} for part in nx.connected_components(graph)]
