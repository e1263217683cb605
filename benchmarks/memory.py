"""Peak resident memory of programs whose temporaries would not fit, each in a process of its own."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

import eggjit
from benchmarks.settings import Row, Settings, in_new_process, peak_resident_bytes
from benchmarks.workloads import Case, Inputs, causal_attention, cross_entropy, squared_distances
from eggjit.timing import load_compilers, seconds, temporary_bytes

MAX_TEMPORARY_BYTES = 4 << 30  # a program that asks for more is reported and not run


def kernel_sum(i: Inputs, points: int) -> Case:
    loss = lambda x, v: (v * (jnp.exp(-squared_distances(x, x)) @ v)).sum()
    return loss, (i.normal(i.n(points), 3), i.normal(i.n(points)))


def attention(i: Inputs, length: int) -> Case:
    loss = lambda qkv, c: (causal_attention(*qkv) * c).sum()
    return loss, (tuple(i.normal(4, i.n(length), 64) for _ in range(3)), i.normal(4, i.n(length), 64))


def projected_cross_entropy(i: Inputs, rows: int) -> Case:
    rows, classes = i.n(rows), i.n(32768)
    loss = lambda hw, labels: cross_entropy(hw[0] @ hw[1], labels)
    return loss, ((i.normal(rows, 128), i.normal(128, classes, std=0.1)), i.labels(rows, classes))


CASES = {
    "Gaussian kernel sum, 160,000 points": (kernel_sum, 160_000),
    "attention, length 8,192": (attention, 8192),
    "attention, length 16,384": (attention, 16384),
    "projection and cross-entropy, 8,192 x 32,768": (projected_cross_entropy, 8192),
}
FORMS = {
    "jit(f)": lambda jit, f: jit(f),
    "jit(grad(f))": lambda jit, f: jit(jax.grad(f)),
    "grad(jit(f))": lambda jit, f: jax.grad(jit(f)),
}


def bytes_asked(function, args) -> int:
    """Temporaries as XLA counts them, or the residuals between the two halves of an outside `grad`."""
    if hasattr(function, "lower"):
        return temporary_bytes(function, args)
    equations = jax.make_jaxpr(function)(*args).eqns
    return sum(var.aval.size * var.aval.dtype.itemsize for equation in equations for var in equation.outvars)


def measured(settings: Settings, name: str, form: str) -> Row:
    build, size = CASES[name]
    loss, args = build(settings.inputs(), size)
    load_compilers()
    row: Row = {"name": name, "form": form, "idle_bytes": peak_resident_bytes()}
    ours = FORMS[form](eggjit.jit, loss)
    row["asked_bytes"] = bytes_asked(ours, args)
    if row["asked_bytes"] <= MAX_TEMPORARY_BYTES:
        row["seconds"] = seconds(ours, [args])
        row["peak_bytes"] = peak_resident_bytes()
    return row | {"jax_asked_bytes": bytes_asked(FORMS[form](jax.jit, loss), args)}


def memory(settings: Settings) -> Iterator[Row]:
    for name, (build, _) in CASES.items():
        if settings.wants(name, build.__name__):
            yield from (in_new_process(measured, settings, name, form) for form in FORMS)
