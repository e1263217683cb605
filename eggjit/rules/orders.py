"""Proposes orders for a product of several operands, one split at a time."""

import math
from collections.abc import Iterator
from functools import cache, lru_cache, reduce
from operator import or_

import opt_einsum

from eggjit.ir.spec import Spec, parse_spec, unique
from eggjit.ir.types import Shape
from eggjit.rules.terms import Term

__all__ = ["splits", "work"]

MAX_ENUMERATED = 6  # operands; opt_einsum proposes one order for more
MAX_PROPOSALS = 3
SLACK = 1.6  # a dearer split may still win, by sharing a part with another product
STORE = 16  # multiply-adds in the time that it takes to write and read one element

Half = tuple[tuple[int, ...], str]  # the positions of its operands, and their einsum


def work(s: str, *xs: Term) -> float:
    """The multiply-adds of an einsum in its best order, with an allowance for what it stores."""
    return plan(s, tuple(x.type.shape for x in xs))[0]


def splits(s: str, *xs: Term) -> Iterator[tuple[Half, Half, str]]:
    """The best few ways to see an einsum as the product of two, unless it is one and each sums nothing alone."""
    spec, shapes = parse_spec(s), tuple(x.type.shape for x in xs)
    if len(xs) < 3 and is_one_step(s):
        return
    for mask in plan(s, shapes)[1]:
        groups = [tuple(k for k in range(len(xs)) if (mask >> k & 1) == side) for side in (1, 0)]
        results = [kept_labels(spec, shapes, group) for group in groups]
        if len(xs) == 2:
            results = [unique(a for a in spec.inputs[k] if a in kept) for (k,), kept in zip(groups, results)]
        sides = [Spec(tuple(spec.inputs[k] for k in g), kept, spec.precision) for g, kept in zip(groups, results)]
        left, right = ((group, half.canonical()) for group, half in zip(groups, sides))
        yield left, right, spec._replace(inputs=tuple(results)).canonical()


@lru_cache(maxsize=1 << 12)
def is_one_step(s: str) -> bool:
    """Whether no operand has a diagonal to take, or a sum of its own."""
    spec = parse_spec(s)
    return all(len(set(own)) == len(own) and all(s.partition(" ")[0].count(a) > 1 for a in own) for own in spec.inputs)


def kept_labels(spec: Spec, shapes: tuple[Shape, ...], group: tuple[int, ...]) -> str:
    """The labels that the rest needs from a group of operands, each about where they have it."""
    needed = spec.output + "".join(labels for k, labels in enumerate(spec.inputs) if k not in group)

    def position(label: str) -> float:
        holders = [(spec.inputs[k], math.prod(shapes[k]) + 1) for k in group if label in spec.inputs[k]]
        return sum(n * (own.index(label) + 0.5) / len(own) for own, n in holders) / sum(n for _, n in holders)

    return "".join(sorted(unique(a for k in group for a in spec.inputs[k] if a in needed), key=position))


@lru_cache(maxsize=1 << 12)
def plan(s: str, shapes: tuple[Shape, ...]) -> tuple[float, list[int]]:
    """The least work, and the best last steps, each as the bit set of one side's operands."""
    spec = parse_spec(s)
    sizes, everything = spec.sizes(shapes), (1 << len(shapes)) - 1
    bits = {label: 1 << k for k, label in enumerate(sizes)}
    *operands, output = (sum(bits[label] for label in set(labels)) for labels in (*spec.inputs, spec.output))
    labels = cache(lambda mask: reduce(or_, (own for k, own in enumerate(operands) if mask >> k & 1), 0))
    points = cache(lambda among: math.prod(size for label, size in sizes.items() if among & bits[label]))
    kept = cache(lambda mask: labels(mask) & (labels(everything ^ mask) | output))
    sides = long_order(spec, shapes) if len(shapes) > MAX_ENUMERATED else None
    least: dict[int, float] = {}
    for mask in sorted(sides) if sides else range(1, everything + 1):
        stored = STORE * points(kept(mask))
        if not mask & (mask - 1):
            options = [(0.0 if kept(mask) == labels(mask) else points(labels(mask)) + stored, 0)]
        else:
            parts = [sides[mask]] if sides else halves(mask)
            options = sorted((least[p] + least[mask ^ p] + points(kept(p) | kept(mask ^ p)) + stored, p) for p in parts)
        least[mask] = options[0][0]
    return least[everything], [p for cost, p in options[:MAX_PROPOSALS] if p and cost <= SLACK * least[everything]]


@cache
def halves(mask: int) -> list[int]:
    """The lesser side of each way to split a bit set in two."""
    return [part for part in range(1, mask) if part & mask == part and part < mask ^ part]


def long_order(spec: Spec, shapes: tuple[Shape, ...]) -> dict[int, int]:
    """For each group of operands on opt_einsum's path, one of its two sides."""
    everywhere = "".join(spec.inputs)
    is_chain = all(len(shape) <= 2 for shape in shapes) and all(everywhere.count(a) <= 2 for a in everywhere)
    search = opt_einsum.DynamicProgramming(f"combo-{STORE}") if is_chain or len(shapes) <= 10 else "greedy"
    path, _ = opt_einsum.contract_path(str(spec._replace(precision="")), *shapes, shapes=True, optimize=search)
    groups = [1 << k for k in range(len(shapes))]
    sides = dict.fromkeys(groups, 0)
    for step in path:
        joined = 0
        for group in [groups.pop(k) for k in sorted(step, reverse=True)]:
            sides.setdefault(joined | group, group)
            joined |= group
        groups.append(joined)
    return sides
