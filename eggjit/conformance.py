"""Holds a target's back end against the reference interpreter, op by op. docs/back-ends.md describes it."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax

from eggjit.check import disagreement
from eggjit.check.arrays import Recipe
from eggjit.diagnostics import EggjitError, error, suggest
from eggjit.ir import DTYPES, OPS, Program, parse
from eggjit.ir.control import KERNEL_CALLS
from eggjit.ir.types import KINDS, enough_bits, type_of
from eggjit.lower import address_of, scheduled
from eggjit.targets import Target, load_target

DEFAULT_DTYPES = ("f32", "bf16", "i32", "u8", "bool")
SHAPES = ((13, 37), (64, 128))  # one that fits no vector or tile, and one that fits most
STYLES = ("small", "ordinary", "positive", "hard", "zeros", "sprinkled", "large")
INPUTS = "x: {t}[{m}, {n}]", "y: {t}[{m}, {n}]", "w: {t}[{n}, {m}]", "v: {t}[{n}]", "c: bool[{m}, {n}]", "i: i32[{m}]"

# By op: kernel bodies, in IR text over the inputs above. Their rows are the first loop, or those given after `@`.
BODIES: dict[str, list[str]] = {
    **{name: [f"{name}({', '.join('xy'[: op.arity])})"] for name, op in OPS.items() if "elementwise" in op.tags},
    **{
        name: [f"{name}(x, (1,))", f"{name}(x, (0,))", f"{name}(x, (0, 1))"]
        for name, op in OPS.items()
        if "reduction" in op.tags
    },
    "select": ["select(c, x, y)"],
    "convert": [f"convert(x, '{dtype}')" for dtype in ("f32", "f16", "i32", "i8", "bool")],
    "integer_pow": ["integer_pow(x, 3)", "integer_pow(x, -2)"],
    "full": ["select(c, x, full({one}, ({m}, {n}), '{t}'))"],
    "iota": ["view(iota({n}, '{t}'), (1,), ({m}, {n}))"],
    "view": ["view(x, (1, 0), ({n}, {m}))", "view(v, (1,), ({m}, {n}))"],
    "one_hot": ["select(one_hot(i, {n}), x, y)"],
    "gather": ["gather(x, i, '0a,b->ba')"],
    "concatenate": ["concatenate(view(x, (0, 1), ({m}, {n}, 1)), view(y, (0, 1), ({m}, {n}, 1)), 2)"],
    "pad": ["pad(view(x, (0, 1), ({m}, {n}, 1)), full({one}, (), '{t}'), ((0, 0), (0, 0), (1, 2)))"],
    "einsum": [
        "einsum(x, w, 'ab,bc->ac highest')",
        "einsum(x, v, 'ab,b->a highest')",
        "einsum(x, y, 'ab,ab->b highest') @ 1",
        "einsum(x, y, v, 'ab,ab,b->a highest')",
    ],
    "move": ["sub(x, view(move(reduce_max(x, (1,)), '{near}'), (0,), ({m}, {n})))"],
}


class Verdict(NamedTuple):
    op: str
    program: Program  # the kernel's body
    outcome: str  # "passed", "refused" or "failed". A back end may refuse any kernel, and XLA then runs it.
    reason: str = ""


def check(target: Any, ops: Iterable[str] | None = None, dtypes: Iterable[str] = DEFAULT_DTYPES) -> list[Verdict]:
    """Runs each op as a kernel of its own, in each dtype that it takes, on ordinary inputs and on hard ones."""
    target, ops, dtypes = load_target(target), list(BODIES if ops is None else ops), list(dtypes)
    if target.only_plans:
        raise error("B003", f"`{target.name}` only plans, so it has no back end to check", "name another target")
    for names, known in ((ops, list(BODIES)), (dtypes, list(DTYPES))):
        for name in names:
            if name not in known:
                fix = suggest(name, known, "see docs/back-ends.md")
                raise error("B003", f"the suite has no case for `{name}`", fix)
    address = address_of(target)
    return [judged(op, *case, target, address) for op in ops for case in cases(op, dtypes, target)]


def assert_conforms(target: Any, ops: Iterable[str] | None = None, dtypes: Iterable[str] = DEFAULT_DTYPES) -> None:
    """Raises AssertionError if a case fails, or if the back end refuses them all."""
    __tracebackhide__ = True  # for pytest
    verdicts = check(target, ops, dtypes)
    if failed := [f"`{each.op}`: {each.reason}\n{each.program}" for each in verdicts if each.outcome == "failed"]:
        raise AssertionError("\n".join([f"{len(failed)} of {len(verdicts)} cases failed", *failed[:10]]))
    if not any(each.outcome == "passed" for each in verdicts):
        raise AssertionError(f"no case ran: {verdicts[0].reason if verdicts else 'no op takes these dtypes'}")


def cases(op: str, dtypes: list[str], target: Target) -> Iterator[tuple[Program, int]]:
    """Maps are all laid out alike, so only `add` runs at both shapes."""
    shapes = SHAPES[:1] if "elementwise" in OPS[op].tags and op != "add" else SHAPES
    for template, dtype, (m, n) in itertools.product(BODIES[op], dtypes, shapes):
        one = {"b": True, "f": 1.0}.get(KINDS[dtype], 1)
        fill = dict(t=dtype, m=m, n=n, one=one, near=target.spaces[-1].name)
        text, _, loop = template.format(**fill).partition(" @ ")
        inputs = [each.format(**fill) for each in INPUTS if re.search(rf"[( ]{each[0]}[,)]", text)]
        with contextlib.suppress(EggjitError):  # the op does not take this dtype
            body = parse(f"def main({', '.join(inputs)}):\n    return {text}")
            if len(body.nodes) > len(inputs):
                yield body, int(loop or 0)


def judged(op: str, body: Program, loop: int, target: Target, address: str) -> Verdict:
    rows = ((loop,),)
    try:
        if isinstance(schedule := scheduled(body, rows, target, True), str):
            return Verdict(op, body, "refused", schedule)
        run = jax.jit(lambda *xs: KERNEL_CALLS[address](xs, body, rows, tuple(sorted(schedule.settings.items()))))
        for seed, style in enumerate(STYLES):
            args = Recipe(style, (), seed).arrays(body.input_types)
            with enough_bits(node.type for node in body.nodes), jax.default_device(device_for(target)):
                results = run(*args)
            if (types := tuple(map(type_of, results))) != body.output_types:
                return Verdict(op, body, "failed", f"it gave {', '.join(map(str, types))}")
            if problem := disagreement(body, args, results):
                return Verdict(op, body, "failed", f"on {style} inputs, {problem}")
    except Exception as problem:  # one fault in a back end must not hide the others
        return Verdict(op, body, "failed", f"{type(problem).__name__}: {problem}")
    return Verdict(op, body, "passed")


def device_for(target: Target) -> Any:
    """Without one of the target's own, a back end may still have an interpreter."""
    try:
        return jax.local_devices(backend=target.platform)[0]
    except RuntimeError:
        return None
