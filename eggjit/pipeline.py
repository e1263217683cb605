"""`optimize`: runs the passes over a program, and remembers the result."""

import copy
import threading
import time
from collections import OrderedDict
from dataclasses import replace
from typing import Any, NamedTuple

from eggjit.extract.cost import estimate
from eggjit.ir import Program
from eggjit.options import Options, Paths, checked_options
from eggjit.passes import PASSES, Job
from eggjit.report import Report, Timing
from eggjit.rules import load_rules
from eggjit.targets import load_target, target_at_hand

REMEMBERED = 128


class Result(NamedTuple):
    program: Program
    report: Report


results: OrderedDict[Any, Result] = OrderedDict()
lock = threading.Lock()


def optimize(
    program: Program,
    rules: Paths = (),
    numerics: str = "stable",
    target: Any = "cpu",
    tune: bool | float | None = None,
    kernels: str = "auto",
) -> Result:
    """The cheapest form of `program` for `target`, and a report. `rules` adds files to the shipped ones."""
    return optimize_with(program, checked_options(rules, numerics=numerics, target=target, tune=tune, kernels=kernels))


def optimize_with(program: Program, options: Options) -> Result:
    target = load_target(options.target or target_at_hand())
    rules = load_rules([target.rules, *options.rules])
    key = program.fingerprint, rules.digest, target, options._replace(rules=(), target=None)
    with lock:
        if found := results.get(key):
            results.move_to_end(key)
    if found:
        return Result(replace(found.program, origin=program.origin), replace(copy.deepcopy(found.report), cached=True))
    job = Job(options, rules, target, Report(target.name, options.numerics))
    optimized = run_passes(program, job)
    if job.is_repeatable:
        with lock:
            results[key] = Result(replace(optimized, origin=None), copy.deepcopy(job.report))
            while len(results) > REMEMBERED:
                results.popitem(last=False)
    return Result(replace(optimized, origin=program.origin), job.report)


def run_passes(program: Program, job: Job) -> Program:
    job.report.before = estimate(program, job.target)
    for name, run in PASSES.items():
        start = time.perf_counter()
        try:
            program = run(program, job)
        except Exception as problem:
            problem.add_note(f"in eggjit's pass `{name}`")
            raise
        job.report.passes.append(Timing(name, (time.perf_counter() - start) * 1e3))
    job.report.after = estimate(program, job.target)
    return program
