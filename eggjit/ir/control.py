"""Ops that hold other programs: loops, branches and generated kernels."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from eggjit.ir.op import define, is_bool, is_count, is_shape, is_text, require, tuple_with
from eggjit.ir.program import Node, Program, evaluate, lower
from eggjit.ir.types import DTYPES, Type, tuple_of

Values = Sequence[Any]

# By back end: what turns a kernel's operands and attributes into a call. `eggjit.lower` fills it.
KERNEL_CALLS: ChainMap[str, Callable[..., Values]] = ChainMap()
ASSUMED_TRIPS = 10  # of a while loop


def trips(node: Node) -> int:
    return node.attrs[3] if node.op == "scan" else ASSUMED_TRIPS if node.op == "while_loop" else 1


def require_takes(body: Program, types: Sequence[Type]) -> None:
    wanted, given = (", ".join(map(str, ts)) for ts in (body.input_types, types))
    require(wanted == given, f"the body takes ({wanted}), not ({given})")


def infer_scan(types: Sequence[Type], body: Program, fixed: int, carried: int, length: int, *_: Any) -> Type:
    """The operands are `fixed` constants, `carried` starting values, and arrays to step through."""
    stepped = types[fixed + carried :]
    require(all(t.shape[:1] == (length,) for t in stepped), f"`scan` steps through arrays of length {length}")
    require_takes(body, [*types[: fixed + carried], *(Type(t.shape[1:], t.dtype) for t in stepped)])
    carry, results = body.output_types[:carried], body.output_types[carried:]
    require(carry == tuple(types[fixed : fixed + carried]) and len(carry) == carried, "the body changes its carry")
    return tuple_of(*carry, *(Type((length, *t.shape), t.dtype) for t in results))


def scan(xs: Values, body: Program, fixed: int, carried: int, length: int, reverse: bool, _: int) -> Values:
    carry, steps = list(xs[fixed : fixed + carried]), {}
    for step in range(length)[:: -1 if reverse else 1]:
        results = evaluate(body, [*xs[:fixed], *carry, *(x[step] for x in xs[fixed + carried :])])
        carry, steps[step] = results[:carried], results[carried:]
    stack = lambda k, t: np.array([steps[s][k] for s in range(length)], DTYPES[t.dtype]).reshape(length, *t.shape)
    return [*carry, *(stack(k, t) for k, t in enumerate(body.output_types[carried:]))]


def lower_scan(xs: Values, body: Program, fixed: int, carried: int, length: int, reverse: bool, unroll: int) -> Values:
    def step(carry: list[Any], row: Values) -> tuple[list[Any], Values]:
        results = lower(body, [*xs[:fixed], *carry, *row])
        return results[:carried], results[carried:]

    carry, stacked = lax.scan(step, list(xs[fixed : fixed + carried]), xs[fixed + carried :], length, reverse, unroll)
    return [*carry, *stacked]


def infer_while(types: Sequence[Type], test: Program, body: Program, for_test: int, for_body: int) -> Type:
    """The operands are the test's constants, the body's, and the starting values."""
    carry = tuple(types[for_test + for_body :])
    require_takes(test, [*types[:for_test], *carry])
    require_takes(body, types[for_test:])
    require(test.output_types == (Type((), "bool"),), "the test must give one bool")
    require(body.output_types == carry, "the body changes its carry")
    return tuple_of(*carry)


def python_while(test: Callable[[Values], Any], step: Callable[[Values], Values], carry: Values) -> Values:
    while test(carry):
        carry = step(carry)
    return carry


def while_with(loop: Callable[..., Values], run: Callable[[Program, Values], Values]) -> Callable[..., Values]:
    return lambda xs, test, body, for_test, for_body: loop(
        lambda carry: run(test, [*xs[:for_test], *carry])[0],
        lambda carry: run(body, [*xs[for_test : for_test + for_body], *carry]),
        list(xs[for_test + for_body :]),
    )


def infer_cond(types: Sequence[Type], branches: tuple[Program, ...]) -> Type:
    require(branches and types and types[0] == Type((), "i32"), "`cond` takes an i32 that picks one of its branches")
    for branch in branches:
        require_takes(branch, types[1:])
    require(len({branch.output_types for branch in branches}) == 1, "the branches give different types")
    return tuple_of(*branches[0].output_types)


def infer_kernel(types: Sequence[Type], body: Program, platform: str, rows: Any, schedule: Any) -> Type:
    """`rows` gives, for each output, the loops of its nest that the kernel's tasks share out."""
    require_takes(body, types)
    require(platform in KERNEL_CALLS, f"there is no back end for {platform!r}")
    require(len(rows) == len(body.outputs) > 0, "`rows` needs an entry for each output")
    return tuple_of(*body.output_types)


def infer_item(types: Sequence[Type], index: int) -> Type:
    require(index < len(types[0].parts), f"{types[0]} has no item {index}")
    return types[0].parts[index]


def is_program(value: Any) -> bool:
    return isinstance(value, Program)


def is_setting(value: Any) -> bool:
    return type(value) is tuple and len(value) == 2 and is_text(value[0]) and is_count(value[1])


def unbound(*_: Any) -> Any:
    raise AssertionError("inputs take their values from the caller")


# fmt: off
define("input", 0, {"index": is_count, "type": bool}, lambda _, index, t: t, unbound, unbound, tags="free structural")
define(
    "item", 1, {"index": is_count}, infer_item, lambda xs, index: xs[0][index], lambda xs, index: xs[0][index],
    tags="any_type free structural",
)
define(
    "scan", None,
    dict(body=is_program, fixed=is_count, carried=is_count, length=is_count, reverse=is_bool, unroll=is_count),
    infer_scan, scan, lower_scan, tags="any_type control structural",
)
define(
    "while_loop", None, dict(test=is_program, body=is_program, for_test=is_count, for_body=is_count),
    infer_while, while_with(python_while, evaluate), while_with(lax.while_loop, lower),
    tags="any_type control structural",
)
define(
    "cond", None, {"branches": tuple_with(is_program, 1 << 16)}, infer_cond,
    lambda xs, branches: evaluate(branches[np.clip(xs[0], 0, len(branches) - 1)], xs[1:]),
    lambda xs, branches: lax.switch(xs[0], [lambda *args, b=b: lower(b, args) for b in branches], *xs[1:]),
    tags="any_type control structural",
)
define(
    "kernel", None,
    dict(body=is_program, platform=is_text, rows=tuple_with(is_shape, 1 << 10), schedule=tuple_with(is_setting)),
    infer_kernel, lambda xs, body, *_: evaluate(body, xs),
    lambda xs, body, platform, *more: KERNEL_CALLS[platform](xs, body, *more), tags="structural",
)
# fmt: on
