"""The pass `tune`: times kernels beside XLA, and forms beside each other. docs/tuning.md describes it."""

import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax

from eggjit import cache
from eggjit.extract.cost import estimate, multiplies_matrices
from eggjit.ir import Node, Program
from eggjit.ir.program import without_kernels
from eggjit.ir.types import enough_bits
from eggjit.lower import address_of, back_end
from eggjit.lower.describe import describe
from eggjit.lower.kernel import Unsupported
from eggjit.passes import Job, fuse
from eggjit.report import Report
from eggjit.tuning import trials
from eggjit.tuning.programs import Settings, alone, is_self_contained, kernels_in, revised, teams, with_settings

DEFAULT_SECONDS = 20
MAX_SCHEDULES = 6
MAX_RIVALS, RIVAL_SCHEDULES = 2, 1
MAX_RIVAL_NODES = 400  # a longer program takes too long to compile several times
FAR_BEHIND = 3  # a form with this many times the best estimate is not timed
LEAD = 0.98  # of the time of an earlier candidate; a smaller gain may be noise
BAR = 24  # characters in the progress bar

XLA = "xla"


@dataclass
class Contest:
    """One kernel's schedules, and XLA. An outcome is a time in seconds, or the reason why there is none."""

    key: str
    outcomes: dict[str, float | str]
    kernel: Node
    schedules: list[Settings]

    @property
    def has_failed(self) -> bool:
        """After one wrong result, no schedule of the kernel is trusted."""
        return any(isinstance(outcome, str) for outcome in self.outcomes.values())

    @property
    def times(self) -> dict[Settings, float]:
        found = {each: self.outcomes.get(repr(each)) for each in self.schedules}
        return {each: outcome for each, outcome in found.items() if isinstance(outcome, float)}


def tune(program: Program, job: Job) -> Program:
    wish = job.options.tune
    is_on = job.target.platform != "cpu" if wish is None else bool(wish)
    if job.target.only_plans or not is_on:
        return program
    if not (device := device_for(job)):
        if wish:
            job.report.note(f"nothing was timed, since there is no device for `{job.target.name}`")
        return program
    tuner = Tuner(job, device, DEFAULT_SECONDS if wish is None or wish is True else wish)

    def run() -> Program:
        with enough_bits(node.type for node in program.walk()), jax.debug_nans(False), jax.debug_infs(False):
            return tuner.quickest_form(tuner.with_tuned_kernels(program, job.report, MAX_SCHEDULES))

    try:
        with ThreadPoolExecutor(1) as pool:  # a thread of its own is outside the caller's traces and settings
            return pool.submit(run).result()
    finally:
        tuner.show("")


def device_for(job: Job) -> Any:
    try:
        device = jax.local_devices(backend=job.target.platform)[0]
    except RuntimeError:
        return None
    return device if getattr(device, "compute_capability", "9.0") == "9.0" else None


def model_of(device: Any) -> str:
    """Equal on hosts that can share their timings."""
    if device.platform != "cpu":
        return device.device_kind
    return f"{os.cpu_count()} cores with {back_end('cpu').runtime.host_features()}"


class Tuner:
    def __init__(self, job: Job, device: Any, budget: float):
        self.job, self.device, self.budget = job, device, budget
        self.exact = job.options.numerics == "exact"
        self.start = self.last = time.perf_counter()
        self.longest = 0.0

    def has_time(self, activity: str) -> bool:
        """A compilation cannot be stopped, so a step starts only if the longest so far would end in time."""
        now = time.perf_counter()
        self.longest, self.last = max(self.longest, now - self.last), now
        done = min(int(BAR * (now - self.start) / self.budget), BAR)
        self.show(f"eggjit: tuning [{'#' * done:{BAR}}] {now - self.start:.0f} of {self.budget:g} s, {activity}")
        return now + self.longest - self.start < self.budget

    def show(self, line: str) -> None:
        if sys.stderr and sys.stderr.isatty():
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)

    def with_tuned_kernels(self, program: Program, report: Report, most: int) -> Program:
        """Every kernel gets one trial, the dearest first, before any gets a second."""
        kernels = sorted(dict.fromkeys(kernels_in(program)), key=lambda node: -self.estimated(alone(node)))
        contests = {node.attrs: self.contest(node) for node in kernels}
        for count in (1, most):
            for number, contest in enumerate(contests.values(), 1):
                schedules = [each for each in contest.schedules[:count] if each not in contest.times]
                if schedules and not contest.has_failed and self.has_time(f"kernel {number} of {len(contests)}"):
                    contest.outcomes.update(self.outcomes(contest.kernel, schedules, contest.outcomes))
                    cache.store(contest.key, {} if contest.has_failed else contest.outcomes)
        chosen: dict[Any, Settings | None] = {}
        for team in teams(program):
            chosen.update(zip(team, self.winners([contests[attrs] for attrs in team], report)))
        report.kernels = list(revised(report.kernels, chosen))
        dropped = {attrs[0] for attrs, settings in chosen.items() if settings is None}
        program = with_settings(program, chosen)
        return without_kernels(program, {attrs[0] for attrs in chosen} - dropped) if dropped else program

    def estimated(self, program: Program) -> float:
        return estimate(program, self.job.target).seconds

    def contest(self, kernel: Node) -> Contest:
        body, back_end, rows, settings = kernel.attrs
        key = cache.key("kernel times", body.fingerprint, back_end, rows, self.exact, model_of(self.device))
        schedules = list(dict.fromkeys([settings, *self.schedules(body, rows)]))[:MAX_SCHEDULES]
        outcomes = saved(key)
        return Contest(key, outcomes if XLA in outcomes else {}, kernel, schedules)

    def schedules(self, body: Program, rows: Any) -> list[Settings]:
        target = self.job.target
        alternatives = getattr(back_end(address_of(target)), "alternatives", None)
        found = alternatives(describe(body, rows), target, self.exact) if alternatives else []
        return [tuple(sorted(settings.items())) for settings in found]

    def outcomes(self, kernel: Node, schedules: Sequence[Settings], known: dict[str, Any]) -> dict[str, float | str]:
        body, platform, rows, _ = kernel.attrs
        small = body
        while not trials.fits(small, self.job.target, self.device) and (smaller := trials.halved(small)) != small:
            small = smaller
        candidate = lambda own, settings: alone(kernel._replace(attrs=(own, platform, rows, settings)))
        try:
            if not trials.fits(small, self.job.target, self.device):
                return {XLA: "there is no room to compare it with XLA"}
            if small is body:
                return self.raced(body, {repr(each): candidate(body, each) for each in schedules}, XLA not in known)
            # XLA's version cannot run at full size, so a right kernel wins, with the schedule that it has.
            outcome = self.raced(small, {"small": candidate(small, self.schedules(small, rows)[0])}, True)["small"]
            return {XLA: sys.float_info.max, **{repr(each): outcome for each in schedules}}
        except (jax.errors.JaxRuntimeError, Unsupported) as problem:
            return {XLA: f"its trial failed: {str(problem).splitlines()[0]}"}

    def raced(self, body: Program, candidates: dict[str, Program], is_first: bool) -> dict[str, float | str]:
        theirs = trials.compiled(body, self.device)
        for is_positive in (False, True):  # a logarithm of negative numbers would leave nothing to compare
            args = trials.arguments(body, self.device, is_positive)
            if trials.is_finite(trials.sampled(theirs(*args))):
                break
        has_tf32 = self.device.platform != "cpu" and any(map(multiplies_matrices, body.nodes))
        tolerance = trials.tolerance_of(body, has_tf32)
        found: dict[str, float | str] = {XLA: trials.seconds(theirs, args)} if is_first else {}
        for name, candidate in candidates.items():
            if not is_first and not self.has_time("other schedules"):
                break
            ours = trials.compiled(candidate, self.device)
            if not trials.agree(ours, theirs, args, tolerance):
                warnings.warn(f"eggjit dropped a kernel that disagreed with XLA:\n{candidate}", stacklevel=1)
                return found | {name: "its results differed from XLA's"}
            found[name] = trials.seconds(ours, args)
        return found

    def winners(self, team: list[Contest], report: Report) -> list[Settings | None]:
        """None is XLA."""
        reasons = [outcome for contest in team for outcome in contest.outcomes.values() if isinstance(outcome, str)]
        is_untried = not all(contest.times for contest in team)
        self.job.is_repeatable &= not (reasons or is_untried)
        best = [quickest(contest.times) if contest.times else contest.schedules[0] for contest in team]
        if not reasons and (self.job.always or (is_untried and self.device.platform == "cpu")):
            return list(best)
        if not reasons and not is_untried:
            ours = sum(contest.times[own] for contest, own in zip(team, best))
            if ours < LEAD * (theirs := sum(float(contest.outcomes[XLA]) for contest in team)):
                return list(best)
            reasons = [f"it took {theirs * 1e6:.0f} µs there, and {ours * 1e6:.0f} µs as a kernel"]
        reason = reasons[0] if reasons else "the time for tuning ran out before its trial"
        report.note(f"a region went to XLA: {reason}")
        return [None] * len(team)

    def quickest_form(self, program: Program) -> Program:
        """Estimates chose the form, so its near rivals, and the program as written, may be quicker."""
        job, report = self.job, self.job.report
        can_run = lambda form: is_self_contained(form) and trials.fits(form, job.target, self.device)
        is_prescribed = job.always or job.options.passes or report.used_own_rules
        if is_prescribed or not job.rivals or len(program.nodes) > MAX_RIVAL_NODES or not can_run(program):
            return program
        forms = {program: report}
        for form, own in self.rivals():
            if can_run(form) and self.estimated(form) < FAR_BEHIND * self.estimated(program):
                forms.setdefault(self.with_tuned_kernels(form, own, RIVAL_SCHEDULES), own)
        key = cache.key("form times", job.rivals[-1].fingerprint, model_of(self.device))
        times, args = saved(key), None
        for form in forms if len(forms) > 1 else ():
            if form.fingerprint not in times and self.has_time("whole forms"):
                args = args or trials.arguments(program, self.device)
                times[form.fingerprint] = trials.seconds(trials.compiled(form, self.device), args)
                cache.store(key, times)
        if program.fingerprint not in times:
            return program
        best = quickest({form: times[form.fingerprint] for form in forms if form.fingerprint in times})
        if best is not program:
            gain = float(times[program.fingerprint]) / float(times[best.fingerprint])
            report.note(f"timing chose another form than the estimates did; it was {gain:.2f} times as quick")
            report.kernels = forms[best].kernels
        return best

    def rivals(self) -> Iterator[tuple[Program, Report]]:
        """The last rival is nearest to the program as written. It goes first, without kernels."""
        job = self.job
        blank = lambda: Report(job.report.target, job.report.numerics)
        yield job.rivals[-1], blank()
        for rival in job.rivals[:MAX_RIVALS]:
            if self.has_time("other forms"):
                own = replace(job, report=blank())
                yield fuse(rival, own), own.report


def saved(key: str) -> dict[str, float | str]:
    found = cache.load(key)
    is_valid = isinstance(found, dict) and all(isinstance(outcome, float) for outcome in found.values())
    return found if is_valid else {}


def quickest(times: dict[Any, Any]) -> Any:
    """The first that is within noise of the least."""
    least = min(times.values())
    return next(candidate for candidate, seconds in times.items() if LEAD * seconds <= least)
