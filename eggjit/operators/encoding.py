"""Writes an operator as a program of the dialect, whose size follows the kinds of term and not the lattice."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import jax
import numpy as np

from eggjit.ir import DTYPES, Builder, Program, Type, lower
from eggjit.ir.layout import Data
from eggjit.ir.types import DTYPE_NAMES, enough_bits
from eggjit.operators import dialect  # noqa: F401
from eggjit.operators.terms import Operator, Step, Term
from eggjit.tracing import trace

WIDEST_SUM = 16


class Piece(NamedTuple):
    """Rows of one term that are alike in which of their sites coincide, and in the order of those that they write.

    Its table is [slots, rows, columns]. The rows of a slot differ only in sites that do not affect the new state.
    """

    term: Term
    written: list[int]  # a column for each distinct site that a row writes, by rising site

    @property
    def footprints(self) -> list[tuple[int, ...]]:
        return list(map(tuple, self.term.table[:, 0, self.written].tolist()))


def canonical_key(term: Term) -> tuple[Any, ...]:
    return len(term.written), term.table.shape[1], [(step.program.fingerprint, step.parameters) for step in term.steps]


def tables(terms: Sequence[Term]) -> list[Term]:
    """Terms with the same steps as one table. Neither the order of terms nor that of rows leaves a trace."""
    alike: dict[tuple[Step, ...], list[Term]] = defaultdict(list)
    for term in terms:
        alike[term.steps].append(term)
    joined = []
    for steps, members in alike.items():
        table, weights = np.vstack([t.table for t in members]), np.concatenate([t.weights for t in members])
        whole = Term("", steps, table, weights)
        order = np.lexsort([weights.imag, weights.real, *table.T[::-1]])
        joined.append(taken(whole, order))
    return sorted(joined, key=canonical_key)


def taken(term: Term, rows: Any) -> Term:
    return term._replace(table=term.table[rows], weights=term.weights[rows])


def pieces(term: Term) -> Iterator[Piece]:
    """No two slots of a piece write the same sites or, in a diagonal one, read the same."""
    groups: dict[Any, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    seen, columns, is_local = Counter[Any](), term.written, all(step.is_local for step in term.steps)
    for k, (row, weight) in enumerate(zip(map(tuple, term.table.tolist()), term.weights.tolist())):
        footprint = tuple(sorted({row[column] for column in columns}))
        ranks = {site: rank for rank, site in enumerate(footprint)}
        pattern = tuple(ranks.get(site, -1) for site in row), weight == 0
        seen[place := (pattern, row if is_local else footprint)] += 1
        groups[*pattern, seen[place]][footprint or row].append(k)
    for (pattern, *_), slots in sorted(groups.items()):
        rows, most = [slots[key] for key in sorted(slots)], max(map(len, slots.values()))
        piece = taken(term, np.array([own + own[:1] * (most - len(own)) for own in rows]))
        is_padding = np.arange(most) >= np.array([[len(own)] for own in rows])
        written = [pattern.index(rank) for rank in range(max(pattern, default=-1) + 1)]
        yield Piece(piece._replace(weights=np.where(is_padding, 0, piece.weights)), written)


def blocks(found: Sequence[Piece]) -> Iterator[list[Piece]]:
    """Cuts the pieces so that those of a block write the same sites row by row. Only those can be like terms."""
    if diagonal := [piece for piece in found if not piece.written]:
        yield diagonal
    holders: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)  # for a footprint, its row in each piece
    for number, piece in enumerate(found):
        for row, footprint in enumerate(piece.footprints if piece.written else ()):
            holders[footprint][number] = row
    shared: dict[tuple[int, ...], list[dict[int, int]]] = defaultdict(list)
    for footprint in sorted(holders, key=lambda sites: (len(sites), sites)):
        shared[tuple(holders[footprint])].append(holders[footprint])
    for numbers, rows in shared.items():
        yield [found[n]._replace(term=taken(found[n].term, [row[n] for row in rows])) for n in numbers]


@lru_cache(maxsize=256)
def over_rows(step: Step, rows: int) -> Program:
    axes = [0] * step.width + [None] * len(step.parameters)
    shapes = [(rows,) * (axis == 0) for axis in axes]
    run = jax.vmap(lambda *args: lower(step.program, args), tuple(axes), axis_size=rows)
    with enough_bits(node.type for node in step.program.nodes):
        examples = [jax.ShapeDtypeStruct(s, DTYPES[t.dtype]) for s, t in zip(shapes, step.program.input_types)]
        return trace(run)(*examples)


class Encoder:
    def __init__(self, operator: Operator, dtype: str):
        self.space, self.dtype = operator.space, dtype
        self.builder = Builder([Type((self.space.size,), "i32")] * 2)
        self.state, self.wanted = self.builder.inputs
        self.parameters = {
            name: self.builder.input(Type((), DTYPE_NAMES[jax.dtypes.canonicalize_dtype(type(default))]))
            for name, default in operator.parameters.items()
        }

    def total(self, values: list[int]) -> int:
        while len(values) > 1:
            values = [self.builder.add("total", values[k : k + WIDEST_SUM]) for k in range(0, len(values), WIDEST_SUM)]
        return values[0]

    def read(self, sites: np.ndarray) -> int:
        return self.builder.add("read_sites", [self.state], Data(sites), self.space.low, self.space.high)

    def run(self, steps: Sequence[Step], table: np.ndarray) -> tuple[list[int], dict[int, int]]:
        """Each step's elements, and the new states by the first row's sites, which coincide as those of any row."""
        add, zero = self.builder.add, self.builder.full(0, Type((len(table),), self.dtype))
        sites, states, factors = table[0].tolist(), dict[int, int](), []
        columns, allowed = iter(range(len(sites))), None
        for step in steps:
            own, program = [next(columns) for _ in range(step.width)], over_rows(step, len(table))
            args = [states[sites[k]] if sites[k] in states else self.read(table[:, k]) for k in own]
            args += [self.parameters[name] for name in step.parameters]
            args = [add("convert", [x], t.dtype) for x, t in zip(args, program.input_types)]
            guard, element, *new = self.builder.inline(program, args)
            allowed = guard if allowed is None else add("bit_and", [allowed, guard])
            factors.append(add("select", [allowed, add("convert", [element], self.dtype), zero]))
            states |= {sites[own[k]]: new[k] for k in step.written}
        return factors, states

    def connection(self, piece: Piece) -> int:
        add, (_, steps, table, weights) = self.builder.add, piece.term
        first, moved = table[:, 0], self.builder.full(0, Type((len(table), self.space.size), "i32"))
        _, states = self.run(steps, first)
        for sites in first.T[piece.written]:
            moved = add("displace", [moved, add("sub", [states[sites[0]], self.read(sites)])], Data(sites))
        factors, _ = self.run(steps, table.reshape(weights.size, table.shape[2]))
        scale = weights[0, 0]
        if (weights != scale).any():  # the sign is taken out, so that a term is seen to cancel its negation
            scale = -1.0 if (scale.real, scale.imag) < (0, 0) else 1.0
            factors.append(add("constant", [], Data((weights.ravel() * scale + 0.0).astype(DTYPES[self.dtype]))))
        elements = reduce(lambda a, b: add("mul", [a, b]), factors)
        if weights.shape[1] > 1:
            elements = add("reduce_sum", [add("reshape", [elements], weights.shape)], (1,))
        return add("connect", [self.builder.full(scale, Type((), self.dtype)), elements, moved, self.wanted])


def encoded(operator: Operator, dtype: str) -> Program:
    """The program takes a state x, a displacement y - x and the parameters, and gives the element between x and y."""
    encoder, found = Encoder(operator, dtype), [piece for table in tables(operator.terms) for piece in pieces(table)]
    sums = [encoder.total(list(map(encoder.connection, block))) for block in blocks(found)]
    return encoder.builder.finish([encoder.total(sums)])
