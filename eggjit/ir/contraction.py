"""Ops that reduce: sums of products in index notation, plain reductions and triangular solves."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from eggjit.ir.elementwise import MAPS
from eggjit.ir.layout import view
from eggjit.ir.op import Nest, define, is_bool, is_count, is_dtype, is_shape, is_text, require
from eggjit.ir.spec import LETTERS, Spec, parse_spec, permuted, unique
from eggjit.ir.types import DTYPES, KINDS, Shape, Type, extremes, type_of, widened


def neutral(reducer: str, dtype: str) -> Any:
    """The value that a reduction starts from."""
    low, high = extremes(dtype)
    return {"add": 0, "mul": 1, "maximum": low, "minimum": high, "bit_or": False, "bit_and": True}[reducer]


def infer_einsum(types: Sequence[Type], text: str) -> Type:
    spec = parse_spec(text)
    sizes = spec.sizes([t.shape for t in types])
    require(all(label.isalpha() for label in sizes), "the labels of `einsum` are letters")
    require(len({t.dtype for t in types}) == 1 and types[0].kind != "b", "`einsum` needs numbers of one dtype")
    return Type(tuple(sizes[label] for label in spec.output), types[0].dtype)


@lru_cache(maxsize=1 << 12)
def einsum_nest(text: str, *types: Type) -> Nest:
    return parse_spec(text).nest([t.shape for t in types])


def einsum(xs: Sequence[np.ndarray], text: str) -> np.ndarray:
    spec = parse_spec(text)
    if not spec.summed:  # np.einsum would lose the sign of a zero
        factors = [(np.einsum(f"{a}->{unique(a)}", widened(x)), unique(a)) for x, a in zip(xs, spec.inputs)]
        return np.asarray(spread_product(np, factors, spec.output)).astype(xs[0].dtype)
    # A path that sums before it multiplies could turn a NaN into an infinity, so small cases take none.
    points = math.prod(spec.sizes([x.shape for x in xs]).values())
    subscripts = str(spec._replace(precision=""))
    operands, is_large = list(map(widened, xs)), points > 1 << 20
    if not is_large and type_of(xs[0]).dtype in ("f64", "c128"):  # these too should round once, as near as can be
        operands = [x.astype(np.result_type(x, np.longdouble)) for x in operands]
    return np.asarray(np.einsum(subscripts, *operands, optimize=is_large)).astype(xs[0].dtype)


def spread_product(xp: Any, factors: Sequence[tuple[Any, str]], labels: str) -> Any:
    sizes = {label: size for x, own in factors for label, size in zip(own, x.shape)}
    shape = tuple(sizes[label] for label in labels)
    return reduce(xp.multiply, (view(xp, x, tuple(map(labels.index, own)), shape) for x, own in factors))


@lru_cache(maxsize=1 << 12)
def is_matrix_product(spec: Spec) -> bool:
    """Whether a library's matmul does it: two operands share a summed label, and one has a label to itself."""
    if len(spec.inputs) != 2:
        return False
    left, right = map(set, spec.inputs)
    return bool(left & right - set(spec.output)) and bool((left ^ right) & set(spec.output))


def is_batch_of_vectors(spec: Spec) -> bool:
    """Whether each matrix meets only a vector of its own. A loop does that as well as a library, with no transposes."""
    left, right = map(set, spec.inputs)
    return bool(left & right & set(spec.output)) and (left <= right or right <= left)


def lower_einsum(xs: Sequence[Any], text: str, dtype: Any = None) -> Any:
    """With `dtype`, operands of a narrower type are multiplied and summed in it."""
    spec = parse_spec(text)
    dtype = dtype or xs[0].dtype
    wide = jnp.float32 if (spec.summed or len(xs) > 2) and type_of(xs[0]).dtype in ("f16", "bf16") else dtype
    xs, inputs = zip(*map(without_repeats, xs, spec.inputs))
    spec = spec._replace(inputs=inputs)
    sizes = spec.sizes([x.shape for x in xs])
    if 0 in sizes.values():  # a sum of nothing is 0, even if a part of its product overflows
        return jnp.zeros([sizes[label] for label in spec.output], dtype)
    if len(xs) > 2:
        subscripts = str(spec._replace(precision=""))
        operands = [x.astype(wide) for x in xs]
        return jnp.einsum(subscripts, *operands, precision=spec.precision or "default").astype(dtype)
    is_sum = any(sizes[label] != 1 for label in spec.summed)
    if not (is_sum and is_matrix_product(spec)) or is_batch_of_vectors(spec):
        labels = unique("".join(sorted(spec.inputs, key=len, reverse=True))) if is_sum else spec.output + spec.summed
        product = spread_product(jnp, [(x.astype(wide), own) for x, own in zip(xs, spec.inputs)], labels)
        x, kept = summed_except(product, labels, spec.output)
        return x.astype(dtype).transpose([kept.index(label) for label in spec.output])
    (x, left), (y, right) = (
        summed_except(x, own, spec.output + other) for x, own, other in zip(xs, spec.inputs, spec.inputs[::-1])
    )
    batch = [label for label in spec.output if label in left and label in right]
    if next(label for label in spec.output if label not in batch) in right:
        x, left, y, right = y, right, x, left
    summed = [label for label in left if label not in spec.output]
    numbers = [[[labels.index(a) for a in group] for labels in (left, right)] for group in (summed, batch)]
    result = lax.dot_general(x, y, numbers, spec.precision or "default", dtype)  # type: ignore[arg-type]
    order = batch + [label for label in left + right if label in spec.output and label not in batch]
    return result.transpose([order.index(label) for label in spec.output])


def without_repeats(x: Any, labels: str) -> tuple[Any, str]:
    """Takes the diagonals by a gather. `jnp.einsum` would mask the whole array and sum it."""
    if (kept := unique(labels)) == labels:
        return x, labels
    shape = tuple(x.shape[labels.index(label)] for label in kept)
    if not x.size:
        return jnp.zeros(shape, x.dtype), kept
    return x[tuple(lax.broadcasted_iota(np.int32, shape, kept.index(label)) for label in labels)], kept


def summed_except(x: Any, labels: str, keep: str) -> tuple[Any, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in keep]
    return jnp.sum(x, axes, x.dtype) if axes else x, "".join(label for label in labels if label in keep)


def reduction_spec(rank: int, axes: Shape) -> Spec:
    require(len(set(axes)) == len(axes) and all(axis < rank for axis in axes), f"{axes} are not axes of the operand")
    return Spec((LETTERS[:rank],), "".join(LETTERS[axis] for axis in range(rank) if axis not in axes))


def reduction_nest(types: Sequence[Type], axes: Shape) -> Nest:
    return reduction_spec(len(types[0].shape), axes).nest([types[0].shape])


def define_reduction(name: str, reducer: str, kinds: str, meaning: Any, lowering: Any) -> None:
    def infer(types: Sequence[Type], axes: Shape) -> Type:
        require(types[0].kind in kinds, f"`{name}` cannot take {types[0]}")
        nest = reduction_nest(types, axes)
        return Type(nest.sizes[: nest.rank], types[0].dtype)

    def evaluate(xs: Sequence[np.ndarray], axes: Shape) -> np.ndarray:
        if reducer == "add":
            return einsum(xs, str(reduction_spec(xs[0].ndim, axes)))
        start = neutral(reducer, type_of(xs[0]).dtype)
        result = np.asarray(meaning(widened(xs[0]), axis=axes, initial=start))
        if reducer in ("maximum", "minimum") and type_of(xs[0]).kind == "f":  # -0 is below +0
            signs = (np.all if reducer == "maximum" else np.any)(np.signbit(xs[0]), axes)
            result = np.where(result == 0, np.where(signs, -0.0, 0.0), result)
        return result.astype(xs[0].dtype)

    define(
        name, 1, {"axes": is_shape}, infer, evaluate, lambda xs, axes: lowering(xs[0], axes), MAPS[reducer][4],
        reduction_nest, reducer=reducer, is_identity=lambda _, axes: not axes, tags="reduction",
    )  # fmt: skip


def infer_position(types: Sequence[Type], axis: int, dtype: str) -> Type:
    nest = reduction_nest(types, (axis,))
    require(types[0].kind in "iuf" and nest.sizes[-1], "a position needs an axis with real numbers on it")
    require(KINDS[dtype] in "iu" and nest.sizes[-1] <= extremes(dtype)[1], f"{dtype} cannot hold the position")
    return Type(nest.sizes[:-1], dtype)


def infer_solve(types: Sequence[Type], lower: bool, transposed: bool, unit: bool) -> Type:
    a, b = types
    fits = len(a.shape) == len(b.shape) >= 2 and a.shape[:-1] == b.shape[:-1] and a.shape[-1] == a.shape[-2]
    require(fits and a.dtype == b.dtype and a.kind == "f", f"`triangular_solve` cannot take {a} and {b}")
    return b


def triangular_solve(xs: Sequence[np.ndarray], lower: bool, transposed: bool, unit: bool) -> np.ndarray:
    a, x = widened(xs[0].mT if transposed else xs[0]), widened(xs[1])
    rows = list(range(a.shape[-1]))[:: 1 if lower != transposed else -1]
    for count, row in enumerate(rows):
        x[..., row, :] -= np.einsum("...k,...kn->...n", a[..., row, rows[:count]], x[..., rows[:count], :])
        x[..., row, :] /= 1 if unit else a[..., row, row, None]
    return x.astype(xs[1].dtype)


def lower_solve(xs: Sequence[Any], lower: bool, transposed: bool, unit: bool) -> Any:
    return lax.linalg.triangular_solve(*xs, left_side=True, lower=lower, transpose_a=transposed, unit_diagonal=unit)


def position(function: Any, xs: Sequence[np.ndarray], axis: int, dtype: str) -> np.ndarray:
    return np.asarray(function(widened(xs[0]), axis)).astype(DTYPES[dtype])


define_reduction(
    "reduce_sum", "add", "iufc", np.sum, lambda x, axes: lower_einsum([x], str(reduction_spec(x.ndim, axes)))
)
define_reduction("reduce_prod", "mul", "iuf", np.prod, lax.reduce_prod)
define_reduction("reduce_max", "maximum", "iuf", np.max, lax.reduce_max)
define_reduction("reduce_min", "minimum", "iuf", np.min, lax.reduce_min)
define_reduction("reduce_any", "bit_or", "b", np.logical_or.reduce, lax.reduce_or)
define_reduction("reduce_all", "bit_and", "b", np.logical_and.reduce, lax.reduce_and)

# fmt: off
for name, reducer in (("argmax", "maximum"), ("argmin", "minimum")):
    define(
        name, 1, {"axis": is_count, "dtype": is_dtype}, infer_position, partial(position, getattr(np, name)),
        lambda xs, axis, dtype, name=name: getattr(lax, name)(xs[0], axis, DTYPES[dtype]), 30,
        lambda types, axis, _: reduction_nest(types, (axis,)), reducer=reducer, tags="position",
    )
define(
    "einsum", None, {"spec": is_text}, infer_einsum, einsum, lower_einsum, 1,
    lambda types, text: einsum_nest(text, *types),
    permute=lambda order, text: (permuted(text, order),), reducer="add",
    is_identity=lambda _, text: parse_spec(text).inputs == (parse_spec(text).output,),
)
define(
    "triangular_solve", 2, {"lower": is_bool, "transposed": is_bool, "unit": is_bool},
    infer_solve, triangular_solve, lower_solve, flops=lambda types, *_: 2 * types[0].size * types[1].shape[-1],
)
# fmt: on
