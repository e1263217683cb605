"""Warm calls and first calls: eggjit.jit beside jax.jit, rewritten forms and torch.compile."""

import statistics
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import eggjit
from benchmarks.applications import APPLICATIONS
from benchmarks.expressions import BEST_FORMS, EXPRESSIONS
from benchmarks.rewritten import REWRITTEN
from benchmarks.settings import VARIANTS, Cases, Row, Settings
from benchmarks.workloads import WORKLOADS
from eggjit.timing import agrees, compare, interleaved, load_compilers, seconds

OVERHEAD_ROUNDS = 10  # times as many as usual, since the difference sought is small


def runnable(cases: Cases) -> Cases:
    for row, function, inputs in cases:
        try:
            jax.jit(function).lower(*inputs[0])
        except (NotImplementedError, TypeError) as reason:  # JAX has no factorizations in 16 bits
            print(f"{row['name']} is skipped: {reason}", file=sys.stderr)
        else:
            yield row, function, inputs


def compared(cases: Cases, baselines: dict[str, Any], rounds: int) -> Iterator[Row]:
    load_compilers()
    for row, function, inputs in runnable(cases):
        comparison = compare(function, inputs, rounds, baselines.get(row["name"]))
        program = eggjit.optimize(eggjit.trace(function)(*inputs[0]), target=None).program
        kernels = {node.attrs for node in program.walk() if node.op == "kernel"}
        yield row | comparison.to_dict() | {"kernels": len(kernels)}


def speed(settings: Settings) -> Iterator[Row]:
    return compared(settings.cases(WORKLOADS), {}, settings.rounds)


def applications(settings: Settings) -> Iterator[Row]:
    return compared(settings.cases(APPLICATIONS), {}, settings.rounds)


def sizes(settings: Settings) -> Iterator[Row]:
    """Each application in other types, small and large."""
    for name, (family, _) in APPLICATIONS.items():
        row: Row = {"name": name, "family": family}
        for title, (dtype, scale) in VARIANTS.items() if settings.wants(name, family) else ():
            cases = settings._replace(dtype=dtype, scale=scale * settings.scale).cases(APPLICATIONS, [name])
            with jax.enable_x64(dtype == "float64"):
                for found in compared(cases, {}, settings.rounds // 2 + 1):
                    row |= {title: found, "right": row.get("right", True) and found["right"]}
        if "right" in row:
            yield row


def rewritten(settings: Settings) -> Iterator[Row]:
    best = REWRITTEN | BEST_FORMS
    return compared(settings.cases(WORKLOADS | APPLICATIONS | EXPRESSIONS, best), best, settings.rounds)


def medians(functions_and_inputs: Iterable[tuple[Any, Any]], rounds: int) -> list[float]:
    times = interleaved([partial(seconds, *pair) for pair in functions_and_inputs], rounds)
    return list(map(statistics.median, times))


def torch(settings: Settings) -> Iterator[Row]:
    from benchmarks import torch_peer

    for row, function, inputs in settings.cases(WORKLOADS, torch_peer.PEERS):
        peer, tensors = torch_peer.compiled(row["name"]), list(map(torch_peer.tensors, inputs))
        right = agrees(torch_peer.like(peer(*tensors[0]), jax.eval_shape(function, *inputs[0])), function, inputs[0])
        theirs, ours = medians([(peer, tensors), (eggjit.jit(function), inputs)], settings.rounds)
        yield row | {"torch_seconds": theirs, "seconds": ours, "speed_up": theirs / ours, "torch_agrees": right}


def overhead(settings: Settings) -> Iterator[Row]:
    """Functions so small that a call is all dispatch."""
    x = jax.device_put(np.ones(8, np.float32))
    cases = {
        "two arrays": (lambda x, y: x * y + 1, (x, x)),
        "a pytree of 20 arrays": (lambda tree: sum(tree.values()), (dict.fromkeys(range(20), x),)),
    }
    for name, (function, args) in cases.items():
        if settings.wants(name):
            pairs = [(jit(function), [args]) for jit in (jax.jit, eggjit.jit)]
            theirs, ours = medians(pairs, OVERHEAD_ROUNDS * settings.rounds)
            yield {"name": name, "jax_seconds": theirs, "seconds": ours}
