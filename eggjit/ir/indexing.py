"""Ops that address an array by the values of others."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from eggjit.ir.layout import view
from eggjit.ir.op import Nest, define, is_count, is_text, require
from eggjit.ir.spec import Spec, parse_spec, unique
from eggjit.ir.types import Type, widened


def infer_gather(types: Sequence[Type], text: str) -> Type:
    """`gather(x, i, "0b,a->ab")` is `x[i[a], b]`, with indices clamped into range."""
    spec = parse_spec(text)
    sizes = spec.sizes([t.shape for t in types])
    digits = [label for labels in spec.inputs for label in labels if label.isdigit()]
    require(sorted(digits) == [str(k) for k in range(len(types) - 1)], "each index operand needs one digit")
    require(all(digit in spec.inputs[0] and sizes[digit] for digit in digits), "digits mark axes that have elements")
    require(set(spec.summed) == set(digits), "every letter must reach the output")
    require(all(len(set(labels)) == len(labels) for labels in spec.inputs), "an operand cannot repeat a label")
    require(len({t.dtype for t in types[1:]}) == 1 and types[1].kind in "iu", "indices are integers of one dtype")
    return Type(tuple(sizes[label] for label in spec.output), types[0].dtype)


def permute_indices(arrays: int, order: tuple[int, ...], text: str) -> tuple[str] | None:
    """The indices may come in any order, after the arrays."""
    if order[:arrays] != tuple(range(arrays)):
        return None
    spec, moved = parse_spec(text), [old - arrays for old in order[arrays:]]
    source = spec.inputs[0].translate({ord(str(old)): str(new) for new, old in enumerate(moved)})
    return (Spec((source, *(spec.inputs[k + 1] for k in moved)), spec.output).canonical(),)


def positions(spec: Spec, x: np.ndarray, indices: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each axis of `x`, the position that each output element refers to."""
    sizes = spec.sizes([x.shape, *(index.shape for index in indices)])
    shape = tuple(sizes[label] for label in spec.output)
    spread = lambda index, labels: view(np, index, tuple(map(spec.output.index, labels)), shape)
    return [
        spread(indices[int(label)], spec.inputs[int(label) + 1]) if label.isdigit() else spread(np.arange(n), label)
        for label, n in zip(spec.inputs[0], x.shape)
    ]


def gather(xs: Sequence[np.ndarray], text: str) -> np.ndarray:
    at = positions(parse_spec(text), xs[0], xs[1:])
    return xs[0][tuple(np.clip(p, 0, max(n - 1, 0)) for p, n in zip(at, xs[0].shape))]


def scatter(combine: Callable[..., Any], xs: Sequence[np.ndarray], text: str) -> np.ndarray:
    base, updates, *indices = xs
    at = positions(parse_spec(text), base, indices)
    inside = np.logical_and.reduce([(p >= 0) & (p < n) for p, n in zip(at, base.shape)])
    result = widened(base)
    combine(result, tuple(p[inside].astype(np.intp) for p in at), widened(updates)[inside])
    return result.astype(base.dtype)


def infer_scatter(kinds: str, types: Sequence[Type], text: str) -> Type:
    """The transpose of the gather with this spec. Updates out of range are dropped."""
    require(len(types) > 2 and types[0].kind in kinds, "a scatter takes numbers, updates and indices")
    require(infer_gather([types[0], *types[2:]], text) == types[1], "the updates must have the gather's type")
    return types[0]


def scatter_flops(types: Sequence[Type], text: str) -> float:
    """As many as XLA could do in the time. It adds rows quickly, and columns one element at a time."""
    own = parse_spec(text).inputs[0]
    is_strided = own[-1].isdigit() and types[1].size > types[2].size
    return (1500 if is_strided else 20) * types[1].size + 300 * max(t.size for t in types[2:])


def xla_indices(spec: Spec, x: Any, indices: Sequence[Any]) -> tuple[Any, list[tuple[int, ...]]]:
    """The indices stacked as XLA wants them, and the five tuples of its dimension numbers."""
    sizes = spec.sizes([x.shape, *(index.shape for index in indices)])
    own, indexed = spec.inputs[0], unique("".join(spec.inputs[1:]))
    batch = [label for label in spec.output if label in indexed]
    shape = tuple(sizes[label] for label in batch)
    spread = [view(jnp, i, tuple(map(batch.index, labels)), shape) for i, labels in zip(indices, spec.inputs[1:])]
    shared = [label for label in own if label in batch]
    addressed = tuple(own.index(str(k)) for k in range(len(indices)))
    window = tuple(axis for axis, label in enumerate(spec.output) if label not in batch)
    numbers = [window, tuple(sorted(addressed)), addressed, *(tuple(map(s.index, shared)) for s in (own, batch))]
    return jnp.stack(spread, -1), numbers


def window_in_order(spec: Spec) -> Spec:
    """XLA keeps the axes that no index touches in the operand's order."""
    indexed = "".join(spec.inputs[1:])
    window = iter(label for label in spec.inputs[0] if label.isalpha() and label not in indexed)
    return spec._replace(output="".join(label if label in indexed else next(window) for label in spec.output))


def lower_gather(xs: Sequence[Any], text: str) -> Any:
    spec = window_in_order(parse_spec(text))
    indices, numbers = xla_indices(spec, xs[0], xs[1:])
    sizes = [min(n, 1) if axis in numbers[1] + numbers[3] else n for axis, n in enumerate(xs[0].shape)]
    result = lax.gather(xs[0], indices, lax.GatherDimensionNumbers(*numbers), sizes, mode="clip")
    return result.transpose([spec.output.index(label) for label in parse_spec(text).output])


def lower_scatter(primitive: Callable[..., Any], xs: Sequence[Any], text: str) -> Any:
    spec = window_in_order(parse_spec(text))
    indices, numbers = xla_indices(spec, xs[0], xs[2:])
    updates = xs[1].transpose([parse_spec(text).output.index(label) for label in spec.output])
    return primitive(xs[0], indices, updates, lax.ScatterDimensionNumbers(*numbers), mode="drop")


def infer_one_hot(types: Sequence[Type], size: int) -> Type:
    require(types[0].kind in "iu", "`one_hot` takes integers")
    return Type((*types[0].shape, size), "bool")


def one_hot(xp: Any, index: Any, size: int) -> Any:
    return index[..., None] == xp.arange(size, dtype=index.dtype if size <= np.iinfo(index.dtype).max else None)


# fmt: off
define(
    "gather", None, {"spec": is_text}, infer_gather, gather, lower_gather, 4,
    lambda types, text: parse_spec(text).nest([t.shape for t in types]),
    permute=partial(permute_indices, 1), tags="sparse",
)
for name, kinds, combine, primitive in (
    ("scatter_add", "iufc", np.add.at, lax.scatter_add), ("scatter_set", "biufc", operator.setitem, lax.scatter),
):
    define(
        name, None, {"spec": is_text}, partial(infer_scatter, kinds), partial(scatter, combine),
        partial(lower_scatter, primitive), flops=scatter_flops, permute=partial(permute_indices, 2),
    )
define(
    "one_hot", 1, {"size": is_count}, infer_one_hot,
    lambda xs, size: one_hot(np, xs[0], size), lambda xs, size: one_hot(jnp, xs[0], size), 1,
    lambda types, size: Nest((*types[0].shape, size), len(types[0].shape) + 1, (tuple(range(len(types[0].shape))),)),
)
# fmt: on
