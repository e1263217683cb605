"""How often the cost model puts two forms of one program in the wrong order."""

import itertools
import math
import statistics
from collections.abc import Iterator

import jax

import eggjit
from benchmarks.applications import APPLICATIONS
from benchmarks.settings import Row, Settings
from benchmarks.speed import medians
from benchmarks.workloads import WORKLOADS
from eggjit.extract.cost import estimate
from eggjit.ir.program import without_kernels
from eggjit.targets import load_target, target_at_hand

DISTINCT = 1.1  # two times closer than this have no right order


def forms_measured(function, inputs, rounds: int) -> list[tuple[float, float]]:
    """The estimate and the time as written, with algebra alone, as chosen, as chosen but unfused, and all fused."""
    target, written = load_target(target_at_hand()), eggjit.trace(function)(*inputs[0])
    optimized = [eggjit.optimize(written, target=target, kernels=k).program for k in ("never", "auto", "always")]
    forms = list(dict.fromkeys([written, *optimized, without_kernels(optimized[1])]))
    times = medians([(jax.jit(form), inputs) for form in forms], rounds)
    return [(estimate(form, target).seconds, seconds) for form, seconds in zip(forms, times)]


def ranking(settings: Settings) -> Iterator[Row]:
    for family, cases in itertools.groupby(settings.cases(WORKLOADS | APPLICATIONS), lambda case: case[0]["family"]):
        programs = [forms_measured(function, inputs, settings.rounds // 3 + 1) for _, function, inputs in cases]
        pairs = [pair for forms in programs for pair in itertools.permutations(forms, 2)]
        ordered = [(fast, slow) for fast, slow in pairs if fast[1] * DISTINCT < slow[1]]
        wrong = [slow[1] / fast[1] for fast, slow in ordered if fast[0] > slow[0]]
        errors = [abs(math.log(guess / seconds)) for forms in programs for guess, seconds in forms]
        yield {
            "name": family,
            "pairs": len(ordered),
            "wrong": len(wrong),
            "worst": max(wrong, default=1.0),
            "median_error": math.exp(statistics.median(errors)),
        }
