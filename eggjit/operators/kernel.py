"""From a program of the dialect to the loops that list connected states."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from eggjit.diagnostics import error
from eggjit.ir import DTYPES, Builder, Program, lower

MAX_NARROW = 4  # a slot that writes more sites looks its amounts up, and does not test each site against each


class Connection(NamedTuple):
    """A slot for each row. The other fields are values of the program."""

    sites: np.ndarray  # [rows, sites written]
    scale: int
    elements: int
    amounts: list[int]  # for each column of `sites`


def is_zero(program: Program, value: int) -> bool:
    node = program.nodes[value]
    return is_zero(program, node.args[0]) if node.op == "view" else node.op == "full" and node.attrs[0] == 0


def connections(program: Program) -> Iterator[Connection]:
    def operands(value: int, op: str) -> tuple[int, ...]:
        """None at all, for a zero."""
        if program.nodes[value].op == op:
            return program.nodes[value].args
        if not is_zero(program, value):
            message = f"a rule left `{program.nodes[value].op}` where the operator needs `{op}`"
            raise error("D008", message, "keep the program a `total` of `connect`, each of a chain of `displace`")
        return ()

    stack = list(program.outputs)
    while stack:
        if program.nodes[value := stack.pop()].op == "total":
            stack += program.nodes[value].args
        elif found := operands(value, "connect"):
            scale, elements, moved, _ = found
            rows, columns, amounts = program.nodes[elements].type.size, [], []
            while link := operands(moved, "displace"):
                columns.append(program.nodes[moved].attrs[0].array)
                moved = link[0]
                amounts.append(link[1])
            yield Connection(np.array(columns, np.int32).reshape(len(columns), rows).T, scale, elements, amounts)


@dataclass(frozen=True)
class Kernel:
    """Equal kernels compute the same: the program's fingerprint covers each table."""

    program: Program
    fuse: bool

    @cached_property
    def groups(self) -> list[list[Connection]]:
        """The connections that share a loop, in the order of their slots. The diagonal comes first."""
        ordered = sorted(connections(self.program), key=lambda c: (c.sites.shape[1], c.sites.tolist()))
        groups = defaultdict(list)
        for k, connection in enumerate(ordered):
            groups[max(connection.sites.shape[1], MAX_NARROW) if self.fuse else k].append(connection)
        return list(groups.values())

    @property
    def slots(self) -> int:
        """One at least, as NetKet expects."""
        return sum(len(connection.sites) for group in self.groups for connection in group) or 1

    @cached_property
    def operands(self) -> Program:
        """For each connection in turn: its scale, its elements and its amounts."""
        values = [value for group in self.groups for c in group for value in (c.scale, c.elements, *c.amounts)]
        builder, whole = Builder(self.program.input_types), Program(self.program.nodes, tuple(values))
        return builder.finish(builder.inline(whole, builder.inputs))

    def evaluated(self, x: Any, parameters: Sequence[Any]) -> Iterator[tuple[Any, list[Any]]]:
        """For each connection, its elements and its amounts, each [states, rows]."""
        run = lambda state: lower(self.operands, [state, state, *parameters])
        values = iter(jax.vmap(run)(x.astype(jnp.int32)))
        for connection in (connection for group in self.groups for connection in group):
            scale, elements = next(values), next(values)
            yield scale[:, None] * elements, [next(values) for _ in connection.amounts]

    def __call__(self, x: Any, parameters: Sequence[Any]) -> tuple[Any, Any]:
        """From [states, sites] to the connected states [states, slots, sites] and their elements."""
        if not self.groups:
            return x[:, None], jnp.zeros((len(x), 1), DTYPES[self.program.output_types[0].dtype])
        elements, amounts = zip(*self.evaluated(x, parameters))
        live = [each != 0 for each in elements]
        if parameters:
            # An element that is zero only at these values has a derivative, which needs its state. So try others.
            others = [jnp.asarray(np.log(np.pi + k), p.dtype) for k, p in enumerate(parameters)]
            live = [a | (b != 0) for a, (b, _) in zip(live, self.evaluated(x, others))]
        moves = iter([jnp.where(a, amount, 0).astype(x.dtype) for amount in each] for a, each in zip(live, amounts))
        written = [displaced(x, group, [next(moves) for _ in group]) for group in self.groups]
        return jnp.concatenate(written, 1), jnp.concatenate(elements, 1)


def displaced(x: Any, group: Sequence[Connection], amounts: Sequence[list[Any]]) -> Any:
    """One loop over [states, slots, sites] that writes each byte once, with no scatter and no copy."""
    width, size = max(connection.sites.shape[1] for connection in group), x.shape[1]
    sites = np.vstack([np.pad(c.sites, ((0, 0), (0, width - c.sites.shape[1])), constant_values=-1) for c in group])
    column = lambda k, c, own: own[k] if k < len(own) else jnp.zeros((len(x), len(c.sites)), x.dtype)
    columns = [jnp.concatenate([column(k, *pair) for pair in zip(group, amounts)], 1) for k in range(width)]
    result = jnp.broadcast_to(x[:, None], (len(x), len(sites), size))
    if width > MAX_NARROW:
        slot, source = np.arange(len(sites))[:, None], np.full((len(sites), size), width)
        source[slot, sites] = np.arange(width)
        return result + jnp.stack([*columns, jnp.zeros_like(columns[0])], -1)[:, slot, source]
    for k, amount in enumerate(columns):
        result += jnp.where(sites[:, k, None] == np.arange(size), amount[:, :, None], 0)
    return result
