"""Tags: labels on the ops traced in a block. They are JAX's named scopes, so transforms and profiles keep them."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

from eggjit import compat
from eggjit.diagnostics import error
from eggjit.importer import Importer, Path
from eggjit.ir import OPS, Node, Program
from eggjit.signature import equations, source_jaxpr, wide_enough
from eggjit.sources import keys, places

NAME = r"[\w.:-]+"
made: set[str] = set()  # until there is one, no program needs a search


@contextlib.contextmanager
def tag(*names: str) -> Iterator[None]:
    """Labels the ops traced in the block. Nested blocks add up."""
    with contextlib.ExitStack() as scopes:
        for name in names:
            if not (isinstance(name, str) and re.fullmatch(NAME, name)):
                raise error("M001", f"{name!r:.60} is no name for a tag", "use letters, digits and any of _ . : -")
            made.add(name)
            scopes.enter_context(jax.named_scope(f"tag={name}"))
        yield


def tagged(program: Program) -> dict[str, list[int]]:
    """For each tag, the positions of the nodes that do its work. A kernel or a loop stands for what it holds."""
    if not (made and program.origin):
        return {}
    source = Importer(None, compat.current_context())
    with wide_enough(program):
        source.program(source_jaxpr(program))
    labels = {k: tags_on(path) for k, path in source.paths.items()}
    found: dict[str, set[int]] = {name: set() for name in sorted(set().union(*labels.values()))}
    for old, new in successors(source, program) if found else ():
        for name in labels[old]:
            found[name].add(new)
    return {name: sorted(positions) for name, positions in found.items()}


def tags_on(path: Path) -> set[str]:
    inner = [equation for jaxpr in core.jaxprs_in_params(path[-1].params) for equation in equations(jaxpr)]
    return {name for e in (*path, *inner) for name in re.findall(f"tag=({NAME})", str(e.source_info.name_stack))}


def does_work(node: Node) -> bool:
    return "free" not in OPS[node.op].tags


def successors(source: Importer, program: Program) -> Iterator[tuple[int, int]]:
    """Pairs each source node with the node most like it, by its inputs, the outputs that it reaches, type and op."""
    nodes, owners, outputs = with_kernels_opened(program)
    alike: dict[Any, list[int]] = defaultdict(list)
    by_inputs: dict[int, int] = {}
    for node, owner, place in zip(nodes, owners, places(nodes, outputs)):
        if does_work(node):
            by_inputs.setdefault(place[0], owner)
            for key in enumerate(keys(node, place)):
                alike[key].append(owner)
    turns, live = Counter[Any](), {*source.outputs, *source.effects}
    for k in reversed(range(len(source.nodes))):
        live.update(source.nodes[k].args if k in live else ())
    for k, (node, place) in enumerate(zip(source.nodes, places(source.nodes, source.outputs))):
        if k not in live or not does_work(node):
            continue
        if shared := [key for key in enumerate(keys(node, place)) if key in alike]:
            key = shared[0]
            yield k, alike[key][min(turns[key], len(alike[key]) - 1)]
            turns[key] += 1
        elif covering := [inputs for inputs in by_inputs if inputs & place[0] == place[0]]:  # it was rewritten
            yield k, by_inputs[min(covering, key=int.bit_count)]


def with_kernels_opened(program: Program) -> tuple[list[Node], list[int], list[int]]:
    """The nodes, with each kernel's body in its place; the position that each one comes from; and the outputs."""
    nodes: list[Node] = []
    owners: list[int] = []
    values: list[Any] = []

    def added(node: Node, names: list[Any], owner: int) -> int:
        nodes.append(node._replace(args=tuple(names[arg] for arg in node.args)))
        owners.append(owner)
        return len(nodes) - 1

    for k, node in enumerate(program.nodes):
        if node.op == "kernel":
            body, inner = node.attrs[0], [values[arg] for arg in node.args]
            for part in body.nodes[len(inner) :]:
                inner.append(added(part, inner, k))
            values.append([inner[output] for output in body.outputs])
        elif node.op == "item" and isinstance(values[node.args[0]], list):
            values.append(values[node.args[0]][node.attrs[0]])
        else:
            values.append(added(node, values, k))
    return nodes, owners, [values[k] for k in program.outputs]
