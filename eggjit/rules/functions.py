"""The functions that rules may call. They read types, attributes and facts, and build nothing."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from eggjit.ir import DTYPES, OPS, Node
from eggjit.ir.contraction import is_matrix_product
from eggjit.ir.spec import parse_spec
from eggjit.ir.types import extremes, scalar, type_of
from eggjit.rules import gathers, indices, layouts, orders
from eggjit.rules.terms import Member, Term

SCALINGS = ("mul", "div", "neg", "reshape", "view")
PRODUCTS = (*SCALINGS, "einsum", "move")
MAX_SCALES = 8  # or half as many, behind over two contractions
MAX_LOOKED_AT = 48
STRUCTURES = ("select", "pad", "scatter_add", "gather", "concatenate", "triangular_solve")


def low(x: Term) -> Any:
    return x.graph.facts.ask("bounds", x)[0]


def high(x: Term) -> Any:
    return x.graph.facts.ask("bounds", x)[1]


def made_by(x: Term, *ops: str) -> bool:
    return any(node.op in ops for node in x.graph.members(x.id))


def factors(x: Term, depth: int = 4) -> Iterator[tuple[str, list[Term]]]:
    """The ops and operands of x and, where x only scales or rearranges them, of its operands."""
    for node in x.graph.members(x.id):
        operands = [Term(x.graph, k) for k in node.args]
        yield node.op, operands
        for y in operands[: 1 if node.op == "div" else None] if depth and node.op in SCALINGS else ():
            if 2 * y.type.size > x.type.size:
                yield from factors(y, depth - 1)


def is_product(x: Term) -> bool:
    """Whether x is a contraction or an outer product, perhaps scaled or rearranged. It carries a rounding error."""
    return any(len(ys) > 1 if op == "einsum" else op == "mul" and all(map(is_spread, ys)) for op, ys in factors(x))


def has_structure(x: Term) -> bool:
    """Whether a product with x may have a cheaper form than x's size suggests."""
    return is_spread(x) or is_product(x) or any(op in STRUCTURES for op, _ in factors(x))


def behind(xs: Iterable[Term], through: Callable[[Node], bool]) -> Iterator[Node]:
    """The nodes that first made these values and, past those that `through` accepts, their operands. Nearest first."""
    queue = list(xs)
    for x in itertools.islice(queue, MAX_LOOKED_AT):
        yield (node := x.graph.nodes[x.graph.find(x.id)])
        queue += [Term(x.graph, k) for k in node.args] if through(node) else []


def is_rounded(x: Term) -> bool:
    """Whether x is a product that does more than pick rows by a one-hot matrix, which would be exact."""
    is_layout = lambda node: node.op in ("view", "reshape", "convert", "select", "neg")
    sums = (node for node in behind([x], is_layout) if node.op == "einsum" and parse_spec(node.attrs[0]).summed)
    operands = [Term(x.graph, k) for node in sums for k in node.args]
    return is_product(x) and not any(node.op in ("one_hot", "eq") for node in behind(operands, is_layout))


def may_rescale(scale: Term, *xs: Term) -> bool:
    """Whether a scale may move out of a product of these.

    One made from a maximum is there to prevent overflow. So are those in a recurrence, which would pile up.
    """
    is_map = lambda node: node.op == "view" or "elementwise" in OPS[node.op].tags
    if any(node.op in ("reduce_max", "reduce_min") for node in behind([scale], is_map)):
        return False
    operands = lambda node: (Term(scale.graph, k) for k in node.args)
    is_scale = lambda x: not x.type.shape or made_by(x, "full") or is_spread(x)
    products = [node for node in behind(xs, lambda node: node.op in PRODUCTS) if node.op in ("mul", "div", "einsum")]
    is_recurrence = sum(node.op == "einsum" for node in products) > 2
    return sum(any(map(is_scale, operands(node))) for node in products) <= MAX_SCALES // (1 + is_recurrence)


def is_spread(x: Term) -> bool:
    return any(node.op == "view" and x.graph.type(node.args[0]).size < x.type.size for node in x.graph.members(x.id))


def folded(member: Member, *xs: Term) -> Iterator[Any]:
    """What an elementwise op makes of constants, if all its operands are."""
    constants = [next((node.attrs for node in x.graph.members(x.id) if node.op == "full"), None) for x in xs]
    if all(constants):
        with np.errstate(all="ignore"):
            operands = [np.array(attrs[0], DTYPES[attrs[2]]) for attrs in constants if attrs]
            result = np.asarray(OPS[member.op].evaluate(operands, *member.attrs))
        if result == result:  # a NaN would lose its sign
            yield scalar(result, type_of(result).dtype)


def holds_exactly(dtype: str, x: Term) -> bool:
    """Whether converting x to this dtype loses nothing."""
    source, wanted = DTYPES[x.type.dtype], DTYPES[dtype]
    if x.type.kind in "biu" and wanted.kind in "iu":
        return extremes(dtype)[0] <= low(x) and high(x) <= extremes(dtype)[1]
    return x.type.kind == "f" and dtype in ("f32", "f64") and source.itemsize <= wanted.itemsize


def may_reorder(*xs: Term) -> bool:
    """Whether sums and products of these may be regrouped: float16 would overflow, and a sum of nothing is 0."""
    return all(x.type.dtype != "f16" and x.type.kind != "b" and x.type.size for x in xs)


def leads(text: str) -> bool:
    """Whether the first operand is the left of a matrix product: the first axis that only one has is its own."""
    spec = parse_spec(text)
    return next((a in spec.inputs[0] for a in spec.output if sum(a in own for own in spec.inputs) == 1), True)


def pick(items: Sequence[Any], positions: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[k] for k in positions)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "shape": lambda x: x.type.shape,
    "rank": lambda x: len(x.type.shape),
    "size": lambda x: x.type.size,
    "dtype": lambda x: x.type.dtype,
    "is_bool": lambda x: x.type.kind == "b",
    "is_int": lambda x: x.type.kind in "iu",
    "is_float": lambda x: x.type.kind == "f",
    "is_complex": lambda x: x.type.kind == "c",
    "greatest": lambda dtype: extremes(dtype)[1],
    "uses": lambda x: x.graph.uses(x.id),
    "is_symmetric": lambda x: x.graph.facts.ask("symmetric", x),
    "is_lower_triangular": lambda x: x.graph.facts.ask("lower_triangular", x),
    "is_upper_triangular": lambda x: x.graph.facts.ask("upper_triangular", x),
    "is_diagonal": lambda x: all(x.graph.facts.ask(f"{side}_triangular", x) for side in ("lower", "upper")),
    "diagonals_of": lambda x: x.graph.facts.ask("diagonals", x) or (),
    "is_constant": lambda x: x.type.kind in "biu" and low(x) == high(x),
    "is_nonnegative": lambda x: x.type.kind != "c" and low(x) >= 0,
    "is_positive": lambda x: x.type.kind != "c" and low(x) > 0,
    "multiplies_matrices": lambda spec: is_matrix_product(parse_spec(spec)),
    "leads": leads,
    "summed": lambda spec: parse_spec(spec).summed,
    "is_power_of_two": lambda number: abs(math.frexp(number)[0]) == 0.5,
    "len": lambda items: len(items),
    "min": lambda first, *others: min(first, *others),
    "max": lambda first, *others: max(first, *others),
    "sum": lambda items: sum(items),
    "all": lambda items: all(items),
    "any": lambda items: any(items),
    "zip": lambda first, *others: tuple(zip(first, *others, strict=True)),
    **{
        f.__name__: f
        for f in (
            low,
            high,
            made_by,
            is_product,
            is_rounded,
            may_rescale,
            has_structure,
            folded,
            holds_exactly,
            may_reorder,
            pick,
        )
    },
    **{name: getattr(module, name) for module in (gathers, indices, layouts, orders) for name in module.__all__},
}


def takes(name: str, count: int) -> str | None:
    """How to call a function, if it does not take `count` arguments."""
    signature = inspect.signature(FUNCTIONS[name])
    try:
        signature.bind(*range(count))
    except TypeError:
        return (
            f"{name}({', '.join('*' * (p.kind == p.VAR_POSITIONAL) + p.name for p in signature.parameters.values())})"
        )
    return None
