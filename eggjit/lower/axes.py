"""Finds which loops of a kernel's nodes are one axis."""

from eggjit.ir import Program
from eggjit.lower.kernel import Axis

Loop = tuple[int, int]  # a node, and a loop of its nest or a dimension of an input

SHORT = 8  # loops up to this long are written out


def shared_axes(body: Program) -> dict[Loop, Axis]:
    """A loop is joined with the dimension that it indexes, unless that would join two loops of one node."""
    classes: dict[Loop, dict[int, int]] = {}
    sizes: dict[Loop, int] = {}
    links: list[tuple[Loop, Loop]] = []
    for k, node in enumerate(body.nodes):
        nest = body.nest(node)
        for loop, size in enumerate(nest.sizes if nest else node.type.shape):
            classes[k, loop], sizes[k, loop] = {k: loop}, size
        for arg, reads in zip(node.args, nest.reads if nest else ()):
            links += [((k, loop), (arg, dim)) for dim, loop in enumerate(reads) if loop is not None and loop >= 0]
    # What is loaded or made up can be had at any index, so its links come last and give way.
    is_source = [node.op in ("input", "iota", "full") for node in body.nodes]
    for k, node in enumerate(body.nodes):
        is_source[k] |= node.op == "view" and is_source[node.args[0]]
    for user, operand in sorted(links, key=lambda link: (is_source[link[1][0]], is_source[link[0][0]])):
        small, large = sorted((classes[user], classes[operand]), key=len)
        if body.nodes[operand[0]].op != "full" and large.keys().isdisjoint(small):
            large.update(small)
            classes.update(dict.fromkeys(small.items(), large))
    axes: dict[int, Axis] = {}
    return {loop: axes.setdefault(id(c), Axis(f"j{len(axes)}", sizes[loop])) for loop, c in classes.items()}
