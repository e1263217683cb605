"""Hard inputs, and how to make a failing one simpler."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from eggjit.ir import DTYPES, Program, Type, evaluate
from eggjit.ir.types import extremes, type_of, widened

Array = np.ndarray
Generator = np.random.Generator

SMALL = (0.0, 1.0, -1.0, 2.0, -2.0, 3.0, 0.5, -0.5)
MAX_TRIALS = 600  # of simpler inputs


class Recipe(NamedTuple):
    """Inputs for any types. The arrays of one recipe share a style, so that they can cancel."""

    style: str
    numbers: tuple[float, ...]  # worth trying, beside the usual ones
    seed: int

    def arrays(self, types: Sequence[Type]) -> list[Array]:
        rng = np.random.default_rng(self.seed)
        with np.errstate(all="ignore"):
            return [np.asarray(self.array(kind, rng)).astype(DTYPES[kind.dtype]) for kind in types]

    def inputs(self, program: Program) -> list[Array]:
        args = self.arrays(program.input_types)
        return aligned(program, args, np.random.default_rng(self.seed)) if self.style == "aligned" else args

    def array(self, kind: Type, rng: Generator) -> Any:
        if kind.kind == "b":
            return rng.random(kind.shape) < 0.5
        if kind.kind in "iu":
            small = rng.integers(-2 if kind.kind == "i" else 0, 6, kind.shape).astype(DTYPES[kind.dtype])
            hard = rng.choice(np.array(hard_values(kind.dtype), DTYPES[kind.dtype]), kind.shape)
            return small if self.style in TAME else np.where(rng.random(kind.shape) < 0.4, hard, small)
        if kind.kind == "c":
            result = np.empty(kind.shape, complex)
            result.real, result.imag = (self.array(Type(kind.shape, real_dtype(kind.dtype)), rng) for _ in range(2))
            return result
        return STYLES[self.style](self, kind, rng)


def real_dtype(dtype: str) -> str:
    return {"c64": "f32", "c128": "f64"}.get(dtype, dtype)


@cache
def hard_values(dtype: str) -> tuple[Any, ...]:
    if dtype == "bool":
        return False, True
    if Type((), dtype).kind in "iu":
        low, high = extremes(dtype)
        return low, low + 1, high, high - 1, high // 2 + 1, high // 3, 8 * DTYPES[dtype].itemsize, 100
    info = ml_dtypes.finfo(DTYPES[dtype])
    greatest = float(info.max)
    sizes = [0.0, 0.0, 1.0, math.inf, math.nan, greatest, 2 * math.sqrt(greatest), 1.5 * math.log(greatest)]
    sizes += [float(info.smallest_subnormal), float(info.smallest_normal), float(info.eps), 3 / float(info.eps)]
    return tuple(sign * size for size in sizes for sign in (1, -1))


def ordinary(_: Recipe, kind: Type, rng: Generator) -> Any:
    return rng.standard_normal(kind.shape)


def sprinkled(recipe: Recipe, kind: Type, rng: Generator) -> Any:
    """A hard value or two among ordinary ones, where it shows how far each spreads."""
    hard = rng.choice([math.nan, math.inf, -math.inf, 0.0, -0.0], kind.shape)
    return np.where(rng.random(kind.shape) * (kind.size + 1) < 1, hard, ordinary(recipe, kind, rng))


def cancelling(recipe: Recipe, kind: Type, rng: Generator) -> Any:
    """Every array of a shape is near one base or its negation, unless it is far smaller."""
    shared, eps = np.random.default_rng(recipe.seed + 1), float(ml_dtypes.finfo(DTYPES[kind.dtype]).eps)
    base = shared.uniform(1, 2, kind.shape if shared.random() < 0.5 else ()) * shared.choice([1, 1, 100])
    signs = rng.choice([1, -1], kind.shape if shared.random() < 0.3 else ())
    return base * signs * (1 + eps * rng.integers(-2, 3, kind.shape)) * rng.choice([1, 1, 1, 1, eps])


def spread(_: Recipe, kind: Type, rng: Generator) -> Any:
    """Over the type's range, element by element or as a whole."""
    widest = math.log(float(ml_dtypes.finfo(DTYPES[kind.dtype]).max)) * rng.choice([0.2, 0.6, 1])
    return rng.standard_normal(kind.shape) * np.exp(widest * rng.uniform(-1, 1, kind.shape * rng.integers(2)))


def lopsided(_: Recipe, kind: Type, rng: Generator) -> Any:
    """Two large arrays overflow together, and two small ones underflow."""
    scale = float(ml_dtypes.finfo(DTYPES[kind.dtype]).max) ** 0.6
    return rng.standard_normal(kind.shape) * rng.choice([scale, scale, 1 / scale, 1 / scale, 1])


def aligned(program: Program, args: list[Array], rng: Generator) -> list[Array]:
    """Sets each input that is added to a value, or taken from one, so that the two nearly cancel."""
    free = {k for k, kind in enumerate(program.input_types) if kind.kind == "f"}
    for node in [node for node in program.nodes if node.op in ("add", "sub")]:
        for own, other in (node.args, node.args[::-1]):
            if own in free and own != other:
                (value,) = evaluate(Program(program.nodes[: max(other + 1, len(args))], (other,)), args)
                noise = 1 + float(ml_dtypes.finfo(value.dtype).eps) * rng.integers(-2, 3, value.shape)
                with np.errstate(all="ignore"):
                    args[own] = np.asarray(widened(value) * noise * (1 if node.op == "sub" else -1), value.dtype)
                free -= {own, other}
    return args


STYLES: dict[str, Callable[[Recipe, Type, Generator], Any]] = {
    "small": lambda _, kind, rng: rng.choice(SMALL, kind.shape),
    "ordinary": ordinary,
    "positive": lambda _, kind, rng: rng.uniform(0.25, 4, kind.shape),
    "hard": lambda _, kind, rng: rng.choice(hard_values(kind.dtype), kind.shape),
    "zeros": lambda _, kind, rng: rng.choice([0.0, -0.0, -0.0, 1.0, -1.0], kind.shape),
    "chosen": lambda recipe, kind, rng: rng.choice(recipe.numbers, kind.shape) * rng.choice([1, -1], kind.shape),
    "sprinkled": sprinkled,
    "cancelling": cancelling,
    "aligned": ordinary,
    "spread": spread,
    "lopsided": lopsided,
    "large": lambda _, kind, rng: rng.standard_normal(kind.shape) * 200,
}
TAME = ("small", "ordinary", "positive")  # finite, and far from overflow


def simpler(x: Array) -> Iterator[tuple[Any, Any]]:
    """Changes to try, each a place and its new value: first to the whole array, then to each element."""
    yield from ((..., value) for value in (0, 1))
    for at in np.ndindex(x.shape):
        yield from ((at, value) for value in (0, 1))
        if type_of(x).kind == "f":
            yield from ((at, float(f"{widened(x)[at]:.{digits}g}")) for digits in (1, 3))


def simplified(args: Sequence[Any], fails: Callable[[list[Any]], object]) -> list[Any]:
    """Inputs that still fail, with as many elements as can be made 0, 1 or a short number."""
    args, trials = list(args), 0
    for k in [k for k, x in enumerate(args) if isinstance(x, np.ndarray)]:
        settled = None
        for at, value in simpler(args[k]):
            if at == settled:
                continue
            trial = args[k].copy()
            with np.errstate(all="ignore"):
                trial[at] = value
            if (trials := trials + 1) > MAX_TRIALS:
                return args
            if fails([*args[:k], trial, *args[k + 1 :]]):
                args[k], settled = trial, at
                if at is ...:
                    break
    return args
