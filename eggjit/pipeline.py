"""`optimize`: runs the passes over a program, and remembers the result.

The passes are imported only when they must run, so that a process with a warm cache never loads egglog.
"""

import copy
import logging
import platform
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from eggjit import cache, storage
from eggjit.diagnostics import Diagnostic, EggjitError, error, suggest
from eggjit.ir import IllTyped, Program, foreign
from eggjit.ir.program import require_program
from eggjit.lower import SHIPPED, address_of
from eggjit.options import Options, Pass, Paths, checked_options
from eggjit.targets import SHIPPED_RULES, Target, load_target, target_at_hand

if TYPE_CHECKING:
    from eggjit.passes import Job
    from eggjit.report import Report

LOOKUP, STORE = "lookup", "store"  # the cache's two places in the order of passes
XLA_PLATFORMS = "cpu", "cuda", "rocm", "tpu"
Steps = dict[str, Callable[[Program, Any], Program]]

log = logging.getLogger("eggjit")


class Result(NamedTuple):
    program: Program
    report: "Report"


results = cache.Recent[Result](128)


def optimize(
    program: Program,
    rules: Paths = (),
    numerics: str = "stable",
    target: Any = "cpu",
    tune: bool | float | None = None,
    kernels: str = "auto",
    passes: Iterable[Pass] = (),
) -> Result:
    """The cheapest form of `program` for `target`, and a report. `rules` adds files to the shipped ones."""
    require_program(program)
    options = checked_options(rules, passes, numerics=numerics, target=target, tune=tune, kernels=kernels)
    return optimize_with(program, options)


def optimize_with(program: Program, options: Options) -> Result:
    from eggjit.tags import tagged

    job = job_for(options)
    program = replace(run_remembered(program, job), origin=program.origin)
    job.report.tags = tagged(program)
    return Result(program, job.report)


def job_for(options: Options) -> "Job":
    from eggjit.passes import Job
    from eggjit.report import Report
    from eggjit.rules import load_rules

    target = load_target(options.target or target_at_hand())
    if target.platform not in XLA_PLATFORMS:  # or a misspelt one would only turn kernels off
        address_of(target)
    return Job(options, load_rules([target.rules, *options.rules]), target, Report(target.name, options.numerics))


def stages(options: Options) -> tuple[Steps, Steps, Steps]:
    """The passes before the cache, those whose result it holds, and those after it."""
    from eggjit.passes import PASSES
    from eggjit.tuning import tune

    runs = PASSES | {"tune": tune}
    names = [LOOKUP, *runs, STORE]
    for step in options.passes:
        name, before = step.name, step.before
        if name in (LOOKUP, STORE):
            raise error("O002", f"`{name}` is a place in the order, and not a pass", "choose another name")
        if name not in names and before not in (*names, None):
            fix = suggest(str(before), names, f"choose one of {', '.join(names)}, or None")
            raise error("O002", f"there is no pass `{before}` for `{name}` to go before", fix)
        if name not in names:
            names.insert(names.index(before) if before else len(names), name)
        runs[name] = partial(run_checked, step)
    first, last = names.index(LOOKUP), names.index(STORE)
    steps = lambda chosen: {name: runs[name] for name in chosen}
    return steps(names[:first]), steps(names[first + 1 : last]), steps(names[last + 1 :])


def run_remembered(program: Program, job: "Job") -> Program:
    early, _, late = stages(job.options)
    program = run_steps(program, job, early)
    earlier, job.report.passes = job.report.passes, []
    key = program.fingerprint, job.rules.digest, job.target, job.options._replace(rules=(), target=None)
    if found := results.get(key):
        program, job.report = found.program, replace(copy.deepcopy(found.report), cached=True)
    else:
        program = run_passes(program, job)
        if job.is_repeatable:
            results.put(key, Result(replace(program, origin=None), copy.deepcopy(job.report)))
    job.report.passes[:0] = earlier
    return run_steps(program, job, late)


def run_passes(program: Program, job: "Job") -> Program:
    from eggjit.extract.cost import estimate

    job.report.before = estimate(program, job.target)
    program = run_steps(program, job, stages(job.options)[1])
    job.report.after = estimate(program, job.target)
    return program


def run_steps(program: Program, job: "Job", steps: Steps) -> Program:
    from eggjit.report import Timing

    for name, run in steps.items():
        start = time.perf_counter()
        try:
            program = run(program, job)
        except Exception as problem:
            problem.add_note(f"in eggjit's pass `{name}`")
            raise
        job.report.passes.append(Timing(name, (time.perf_counter() - start) * 1e3))
    return program


def run_checked(step: Pass, program: Program, job: "Job") -> Program:
    from eggjit.validation import validate

    result = step.run(program, job)
    faults: list[Diagnostic] = [*validate(result)] if isinstance(result, Program) else []
    if not faults and (not isinstance(result, Program) or signature(result) != signature(program)):
        message = "a pass did not give a program with the types of the one that it took"
        faults = [Diagnostic("O003", message, "return a Program with the same inputs and outputs")]
    if faults and step.strict:
        raise EggjitError(*faults)
    for fault in faults:
        job.report.note(f"{fault.code} in the pass `{step.name}`: {fault.message}; its input was left as written")
    return program if faults else result


def signature(program: Program) -> tuple[Any, Any]:
    return program.input_types, program.output_types


def improved(program: Program, options: Options, device: str = "") -> Program | None:
    """What `jit` should run in place of `program`, if anything. The answer is kept on disk."""
    target = load_target(options.target or target_at_hand())
    key = key_on_disk(program, options, target, device)
    if key and (entry := cache.load(key)) is not None:
        try:
            found = storage.decoded(entry["program"])
            if found is None or signature(found) == signature(program):
                log_notes(entry["notes"])
                return found
        except (IllTyped, LookupError, TypeError, ValueError, AttributeError) as problem:
            log.info("cannot use the cache entry %s: %r", key, problem)
    job = job_for(options)
    optimized = run_remembered(program, job)
    log_notes(job.report.notes)
    better = optimized if optimized != program and (job.report.is_worthwhile or options.passes) else None
    if key and job.is_repeatable and not foreign.holds_host(optimized):
        is_uncached = lambda step: step.name not in stages(options)[1]
        if not any(map(is_uncached, options.passes)):  # those must run every time
            cache.store(key, {"program": storage.encoded(better), "notes": job.report.notes})
    return better


def key_on_disk(program: Program, options: Options, target: Target, device: str) -> str | None:
    is_plug_in = (target.platform if target.back_end == "auto" else target.back_end) not in (*SHIPPED, "none")
    if is_plug_in or any(step.version is None for step in options.passes):  # no key covers their code
        return None
    digest = None  # every key covers the shipped rules
    if options.rules or Path(target.rules).parent != SHIPPED_RULES:
        from eggjit.rules import load_rules

        digest = load_rules([target.rules, *options.rules]).digest
    passes = tuple((step.name, step.before, step.version, step.strict) for step in options.passes)
    settings = options.numerics, options.kernels, options.tune, passes
    return cache.key("program", program.fingerprint, digest, target, settings, device, platform.machine())


def log_notes(notes: Iterable[str]) -> None:
    for note in notes:
        log.log(logging.WARNING if note.endswith("left as written") else logging.INFO, "%s", note)
