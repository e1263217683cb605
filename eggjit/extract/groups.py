"""Grows a group of nodes around a seed. All of them run over the same rows, so one task can do its rows alone."""

import heapq
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from eggjit.extract.flow import Flow, Reads
from eggjit.ir import OPS

MAX_MEMBERS = 96
MAX_PASSES = 16
THIN = 64  # multiplications for each element of an array

Rows = tuple[int, ...]  # a node's loop for each row axis


class Policy(NamedTuple):
    """What a group may take in."""

    products: bool
    extras: bool  # gathers, and copies of nodes that are needed before the kernel runs


@dataclass
class Group:
    members: dict[int, Rows] = field(default_factory=dict)
    inputs: dict[int, Rows | None] = field(default_factory=dict)
    early: int = 0  # a bit set: the nodes that the inputs depend on
    owned: set[int] = field(default_factory=set)  # the members that no one else computes
    outputs: list[int] = field(default_factory=list)


def row_choices(flow: Flow, seed: int) -> Iterator[Rows]:
    """Leading loops of the seed's largest array, and all of its loops but one."""
    nest = flow.nests[seed]
    extent = lambda loops: math.prod(nest.sizes[loop] for loop in loops)
    arrays = [[a for a in reads if a is not None and a >= 0] for reads in (*nest.reads, range(nest.rank))]
    loops = tuple(loop for loop in dict.fromkeys(max(arrays, key=extent)) if nest.sizes[loop] > 1)
    prefixes = [loops[:count] for count in range(1, max(len(loops), 2))]
    kept = tuple(loop for loop in loops if loop < nest.rank)
    others = [loops[:k] + loops[k + 1 :] for k in range(len(loops))]
    return (rows for rows in dict.fromkeys([kept, *reversed(prefixes), *others]) if rows)


def operands_of(flow: Flow, product: int) -> list[int]:
    """The arrays behind a matrix product, with any mask that XLA would have to store for it."""
    masks = [k for k in flow.nodes[product].args if k in flow.inlined and flow.stored[k]]
    return masks + [source for source, _ in flow.sources[product]]


def is_bulk(flow: Flow, product: int, array: int) -> bool:
    """Whether an operand or the result of a matrix product is worth not storing.

    It is if it is much the largest array, or if the product is so thin that its time goes to moving arrays.
    """
    size, others = flow.nodes[array].type.size, [k for k in (product, *operands_of(flow, product)) if k != array]
    is_thin = flow.points(product) <= THIN * size
    return all(flow.nodes[k].type.size <= size * (2 if is_thin else 2 / 3) for k in others)


def rows_in(reads: Reads, rows: Rows) -> Rows | None:
    """The dimensions of an operand that a reader's rows run along."""
    return tuple(map(reads.index, rows)) if all(reads.count(loop) == 1 for loop in rows) else None


class Grower:
    def __init__(self, flow: Flow, policy: Policy, claimed: Container[int], barred: Container[int]):
        self.flow, self.policy, self.claimed, self.barred = flow, policy, claimed, barred

    def grow(self, seed: int, rows: Rows) -> Group | None:
        flow = self.flow
        group = self.with_producers(Group(), seed, rows)
        offered, heap = {seed}, list[int]()
        while group:
            for k, dims in [*group.members.items(), *group.inputs.items()]:
                is_shared = k in group.members or 2 * flow.nodes[k].type.size >= self.bulk(seed)
                if ~k not in offered and dims and is_shared:
                    offered.add(~k)
                    for user in flow.users[k] - offered:
                        heapq.heappush(heap, user)
            while heap and (user := heapq.heappop(heap)) is not None:
                if user not in offered and (larger := self.with_consumer(group, user)):
                    group = larger
                    break
                offered.add(user)
            else:
                return self.settled(group, seed)
        return None

    def bulk(self, seed: int) -> int:
        return max(self.flow.nodes[k].type.size for k in (seed, *self.flow.nodes[seed].args))

    def may_join(self, group: Group, k: int, array: int) -> bool:
        """`array` is what joins node k to the group."""
        flow, node = self.flow, self.flow.nodes[k]
        if not flow.spaces[k] or len(group.members) >= MAX_MEMBERS or (node.op == "gather" and not self.policy.extras):
            return False
        if OPS[node.op].reducer and sum(bool(OPS[flow.nodes[m].op].reducer) for m in group.members) >= MAX_PASSES:
            return False
        return not flow.is_matmul[k] or (self.policy.products and is_bulk(flow, k, array))

    def may_copy(self, k: int) -> bool:
        return self.policy.extras and k not in self.barred and (k in self.flow.recomputable or k in self.flow.unsteady)

    def with_consumer(self, group: Group, k: int) -> Group | None:
        flow = self.flow
        if k >= len(flow.nodes) or k in group.members or k in self.claimed or group.early >> k & 1:
            return None
        for source, reads in flow.sources[k]:
            dims = group.members.get(source) or group.inputs.get(source)
            rows = tuple(reads[dim] if dim < len(reads) else None for dim in dims or ())
            if dims and None not in rows and self.may_join(group, k, source):
                larger = self.with_producers(group, k, rows)  # type: ignore[arg-type]
                is_late = lambda m: larger and larger.early >> m & 1 and not group.early >> m & 1  # noqa: B023
                if larger and not any(is_late(m) and not self.may_copy(m) for m in group.members):
                    return larger
        return None

    def with_producers(self, group: Group, first: int, rows: Rows) -> Group | None:
        """A new group with `first` and what it can take of that node's producers, latest first."""
        flow, group = self.flow, replace(group, members=dict(group.members), inputs=dict(group.inputs))
        wanted: dict[int, Rows | None] = {first: rows}
        while wanted:
            dims = wanted.pop(k := max(wanted))
            is_early = k in self.claimed or group.early >> k & 1
            if dims and (k == first or (self.may_join(group, k, k) and (not is_early or self.may_copy(k)))):
                group.members[k] = dims
                for source, reads in flow.sources[k]:
                    at = rows_in(reads, dims)
                    has_route = not flow.spaces[source] or flow.memory.joins(flow.spaces[source], flow.spaces[k])
                    if source in group.members and (group.members[source] != at or not has_route):
                        return None
                    if source not in group.members and source not in group.inputs:
                        wanted[source] = at if has_route and wanted.get(source, at) == at else None
            else:
                group.inputs[k] = dims
                group.early |= flow.ancestors[k]
        return group

    def settled(self, group: Group, seed: int) -> Group | None:
        """Decides which members the kernel stores, and which others must compute again."""
        flow = self.flow
        for k in sorted(group.members, reverse=True):
            outside = flow.users[k] - group.owned
            if k in self.claimed or group.early >> k & 1:
                continue
            can_recompute = all(user < len(flow.nodes) and flow.spaces[user] for user in outside)
            if outside and can_recompute and k in flow.recomputable and k not in flow.results and self.may_copy(k):
                continue
            group.owned.add(k)
            if outside or k in flow.results:
                group.outputs.insert(0, k)
        echoes = [k for k in group.inputs if k in flow.unsteady]
        copies = [k for k in group.members if k in flow.unsteady and k not in group.owned]
        is_consistent = not any(flow.ancestors[echo] >> k & 1 for echo in echoes for k in copies)
        return group if seed in group.owned and group.outputs and is_consistent else None
