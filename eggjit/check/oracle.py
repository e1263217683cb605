"""What a program's results may be under each class of numerics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from eggjit.check.bounds import ANYTHING, Bounded, given, is_inexact, limits, magnitude, plain, rule_for, same
from eggjit.ir import DTYPES, OPS, Node, Program, evaluate
from eggjit.ir.types import type_of, widened

PROBES = 3  # disturbed runs of an op that has no formula
MARGIN = 8  # by which the worst disturbance may exceed the probes'


class Mismatch(NamedTuple):
    output: int
    position: tuple[int, ...]
    expected: Any
    found: Any
    allowed: float

    def __str__(self) -> str:
        where = f"output {self.output}" + (f" at {list(self.position)}" if self.position else "")
        room = f" (give or take {self.allowed:.2g})" if self.allowed > 0 else ""
        return f"{where} is {self.found!s}, and should be {self.expected!s}{room}"


def error_bounds(program: Program, args: Sequence[Any], over_reals: bool = False) -> list[Bounded]:
    """Each output's `value` in the interpreter, and its running `error` bound.

    An infinite error allows any value, and NaN any that is not finite. `over_reals` lets overflow give any value.
    """
    with np.errstate(all="ignore"):
        inputs = [given(x if t.kind == "?" else np.asarray(x)) for x, t in zip(args, program.input_types, strict=True)]
        return run(program, inputs, over_reals)


def run(program: Program, inputs: Sequence[Bounded], over_reals: bool) -> list[Bounded]:
    values: list[Any] = list(inputs)
    for node in program.nodes[len(values) :]:
        xs = [values[k] for k in node.args]
        result = CONTROL[node.op](xs, over_reals, *node.attrs) if node.op in CONTROL else step(node, xs)
        if over_reals and node.type.kind in "fc" and xs:
            result = result._replace(error=np.where(np.isinf(result.value), ANYTHING, result.error))
        values.append(result)
    return [values[k] for k in program.outputs]


def step(node: Node, xs: Sequence[Bounded]) -> Any:
    rule = rule_for(node, xs) if xs else None
    if rule:
        return rule(node, xs, results_of(node, [x.value for x in xs])[0])
    results = probed(node, xs) if xs else list(map(given, results_of(node, [])))
    return results if node.type.dtype == "tuple" else results[0]


def results_of(node: Node, operands: Sequence[Any]) -> list[Any]:
    result = OPS[node.op].evaluate(operands, *node.attrs)
    parts = result if node.type.dtype == "tuple" else [result]
    return [x if type_of(x).kind == "?" else np.asarray(x) for x in parts]


def probed(node: Node, xs: Sequence[Bounded]) -> list[Bounded]:
    """An estimate for an op with no formula: how far its results move when its operands move within their bounds."""
    values, rng = results_of(node, [x.value for x in xs]), np.random.default_rng(0)
    if not all(np.isfinite(x.error).all() for x in xs):
        return [plain(y, ANYTHING) for y in values]
    errors: list[Any] = [MARGIN * limits(y)[0] * magnitude(y).max(initial=0) if is_inexact(y) else 0.0 for y in values]
    disturbed = lambda x: np.asarray(widened(x.value) + x.error * rng.choice([-1, 1], x.error.shape), x.value.dtype)
    for _ in range(PROBES if any(x.error.any() for x in xs) else 0):
        others = results_of(node, [disturbed(x) if is_inexact(x.value) else x.value for x in xs])
        for k, (y, other) in enumerate(zip(values, others)):
            if type_of(y).kind != "?":
                gap = np.where(same(y, other), 0.0, abs(widened(other) - widened(y)) if is_inexact(y) else ANYTHING)
                errors[k] = errors[k] + MARGIN * np.where(gap == gap, gap, ANYTHING).max(initial=0)
    return [plain(y, error) for y, error in zip(values, errors)]


def in_doubt(results: Sequence[Bounded], choice: Bounded) -> list[Bounded]:
    return [plain(y.value, ANYTHING) if choice.error else y for y in results]


def cond(xs: Sequence[Bounded], over_reals: bool, branches: Sequence[Program]) -> list[Bounded]:
    return in_doubt(run(branches[np.clip(xs[0].value, 0, len(branches) - 1)], xs[1:], over_reals), xs[0])


def while_loop(xs: list[Bounded], over_reals: bool, test: Program, body: Program, for_test: int, for_body: int) -> Any:
    carry = xs[for_test + for_body :]
    while True:
        (goes_on,) = run(test, xs[:for_test] + carry, over_reals)
        carry = in_doubt(carry, goes_on)
        if not goes_on.value:
            return carry
        carry = run(body, xs[for_test : for_test + for_body] + carry, over_reals)


def scan(xs: list[Bounded], over_reals: bool, body: Program, *attrs: Any) -> list[Bounded]:
    fixed, carried, length, reverse, _ = attrs
    carry, kinds = xs[fixed : fixed + carried], body.output_types[carried:]
    stacks = [Bounded(*map(np.array, plain(np.zeros((length, *t.shape), DTYPES[t.dtype])))) for t in kinds]
    for k in range(length)[:: -1 if reverse else 1]:
        rows = [Bounded(*(part[k, ...] for part in x)) for x in xs[fixed + carried :]]
        results = run(body, xs[:fixed] + carry + rows, over_reals)
        carry = results[:carried]
        for stack, row in zip(stacks, results[carried:]):
            for whole, part in zip(stack, row):
                whole[k] = part
    return carry + stacks


CONTROL: dict[str, Any] = {
    "item": lambda xs, _, index: xs[0][index],
    "kernel": lambda xs, over_reals, body, *_: run(body, xs, over_reals),
    "cond": cond,
    "while_loop": while_loop,
    "scan": scan,
}


def differs(expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Where any bit differs. All NaNs count as one."""
    x, y = widened(expected), widened(found)
    if x.dtype.kind == "c":
        return differs(x.real, y.real) | differs(x.imag, y.imag)
    return ~same(x, y) | ((x == 0) & (np.signbit(x) != np.signbit(y)))


def strays(expected: Bounded, found: np.ndarray) -> np.ndarray:
    """Where a result leaves its bound. An infinity may become a NaN, and a NaN an infinity."""
    x, y, error = widened(expected.value), widened(found), expected.error
    if not is_inexact(x):
        return (x != y) & (error == 0)
    traded = ~np.isfinite(y) & (np.isnan(error) | np.isnan(x) | np.isnan(y) | (x == y) | (x.dtype.kind == "c"))
    return ~(np.isinf(error) | np.where(np.isfinite(x), abs(x - y) <= error, traded))


def loosened(expected: Bounded, found: Bounded) -> Bounded:
    """For equality over the reals: both sides round, and nothing is asked outside the domain."""
    if not is_inexact(expected.value):
        return expected._replace(error=expected.error + found.error)
    error = expected.error + np.where(np.isnan(found.error), 0.0, found.error)
    return expected._replace(error=np.where(np.isfinite(expected.value), error, ANYTHING))


def bits(x: Any) -> bytes:
    return np.asarray(jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x).tobytes()


def first_mismatch(expected: Sequence[Any], found: Sequence[Any]) -> Mismatch | None:
    """Holds each result to a `Bounded`, or to every bit of an array."""
    for output, (x, y) in enumerate(zip(expected, found, strict=True)):
        value = x.value if isinstance(x, Bounded) else x
        if type_of(value).kind == "?":  # a PRNG key, or another type that only passes through
            if np.any(getattr(x, "error", 0)) or bits(value) == bits(y):
                continue
            return Mismatch(output, (), value, y, 0.0)
        value, y = np.asarray(value), np.asarray(y)
        with np.errstate(all="ignore"):
            wrong = strays(x, y) if isinstance(x, Bounded) else differs(value, y)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return Mismatch(output, at, value[at], y[at], float(x.error[at]) if isinstance(x, Bounded) else 0.0)
    return None


def compare(original: Program, other: Program, args: Sequence[Any], numerics: str) -> Mismatch | None:
    """Where, in the interpreter, `other` fails to preserve what this class must."""
    if numerics == "fast":
        pairs = list(zip(*(error_bounds(program, args, over_reals=True) for program in (original, other))))
        return first_mismatch([loosened(x, y) for x, y in pairs], [y.value for _, y in pairs])
    found = evaluate(other, args)
    mismatch = first_mismatch(evaluate(original, args), found)
    return first_mismatch(error_bounds(original, args), found) if mismatch and numerics == "stable" else mismatch
