"""The shipped passes. Each takes a program and the job, and gives a program."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property

from eggjit.diagnostics import error
from eggjit.egraph import Budget, saturate
from eggjit.extract.cost import Estimate, estimate, kernel_estimate
from eggjit.extract.forms import Form, forms
from eggjit.extract.loops import ONCE, Loop, loop_of, split, with_loops_lightened
from eggjit.extract.plan import Plan, Planner
from eggjit.extract.regions import Blocks, distinct_blocks
from eggjit.ir import Program
from eggjit.ir.program import map_bodies, without_kernels, without_moves
from eggjit.lower import address_of
from eggjit.lower.describe import describe
from eggjit.lower.facts import Facts, facts
from eggjit.memory.forms import memory_of
from eggjit.memory.kernels import planned
from eggjit.options import Options
from eggjit.report import KernelReport, Report
from eggjit.rules import RuleSet
from eggjit.rules.loader import is_shipped
from eggjit.targets import Target

MAX_NODES = 100_000  # a larger program goes to XLA as it is
MAX_COMPARED = 400  # nodes. In a larger program the first form that gains is taken, to save planning another.


@dataclass
class Job:
    """One call of `optimize`."""

    options: Options
    rules: RuleSet
    target: Target
    report: Report
    budget: Budget = field(default_factory=Budget)
    rivals: list[Program] = field(default_factory=list)  # the forms that lost
    is_repeatable: bool = True  # not after an emergency stop

    @cached_property
    def plan(self) -> Callable[[Program], Plan]:
        if self.options.kernels == "never" or self.target.only_plans:
            return lambda program: Plan(program, estimate(program, self.target), [], [])
        return cache(Planner(self.rules, self.target, self.options.numerics == "exact", self.always).plan)

    @property
    def always(self) -> bool:
        return self.options.kernels == "always"


Pass = Callable[[Program, Job], Program]


def is_too_large(program: Program, job: Job) -> bool:
    if is_large := len(program.nodes) > MAX_NODES:
        job.report.note(f"a program of over {MAX_NODES:,} nodes was left as written")
    return is_large


@contextmanager
def without_collections() -> Iterator[None]:
    """Rewriting makes many small objects and few cycles. Python's collector would add a quarter to its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def unfuse(program: Program, job: Job) -> Program:
    """An optimized program can be optimized again, for any target."""
    return without_moves(without_kernels(program) if any(node.op == "kernel" for node in program.walk()) else program)


@without_collections()
def rewrite(program: Program, job: Job, loop: Loop = ONCE) -> Program:
    """Saturates each loop body and then the program around them, and takes the form that costs least once fused."""
    if is_too_large(program, job):
        return program
    loops = {node.attrs[at[0]]: at[1] for node in program.nodes if (at := loop_of(node))}
    program = map_bodies(program, cache(lambda body: rewrite(body, job, loops.get(body, ONCE))))
    if not job.target.only_plans:  # there a product that left its loop could not be added to an accumulator
        program = with_loops_lightened(program)
    blocks = distinct_blocks(program) if loop == ONCE else Blocks(program, lambda form: form)
    found = saturate(blocks.program, job.rules, job.options.numerics, job.budget)
    job.report.count(found.tallies)
    job.report.egraph_nodes += len(found.graph.nodes)
    job.report.note(*(f"the budget of {stop} was spent" for stop in found.stops))
    job.is_repeatable &= not found.timed_out

    def price(form: Program, after: Callable[[Program], Estimate]) -> float:
        if loop == ONCE:
            return after(form).seconds
        once, rest = split(form, loop)
        return estimate(once, job.target).seconds / loop.trips + after(rest).seconds

    best, least = Form(program, ()), price(program, lambda rest: estimate(rest, job.target))
    rivals = []
    for form in forms(found.graph, job.target, job.options.kernels != "never", loop):
        form = form._replace(program=blocks.assemble(form.program))
        rivals.append(form.program)
        seconds = price(form.program, lambda rest: job.plan(rest).estimate)
        if seconds < least or (job.always and best.program is program):
            best, least = form, seconds
            if len(program.nodes) > MAX_COMPARED:
                break
    job.rivals = [rival for rival in (*rivals, program) if rival is not best.program]  # the outermost call is last
    job.report.used_own_rules |= any(rule.name in best.rules and not is_shipped(rule.place) for rule in job.rules.rules)
    job.report.rules_used = sorted({*job.report.rules_used, *best.rules})
    return best.program


def plan_with_pins(program: Program, job: Job) -> Plan:
    """Only a kernel can hold a value near, so a pin there makes kernels whatever they cost."""
    plan, main = job.plan(program), job.target.spaces[0].name
    loose = lambda plan: [node for node in plan.program.nodes if node.op == "pin" and node.attrs[0] != main]
    if job.options.kernels != "never" and loose(plan):
        plan = Planner(job.rules, job.target, job.options.numerics == "exact", True).plan(program)
        for node in loose(plan):
            message = f"no kernel can hold the {node.type} pinned in {node.attrs[0]}"
            raise error("Y006", ": ".join([message, *plan.refusals[:1]]), "pin it elsewhere, or remove the pin")
    return plan


def place_all(program: Program, job: Job) -> Program:
    """A target that only plans has no XLA to leave work to, so all that its rules take goes into kernels."""
    program, kernels = planned(program, memory_of(job.rules, job.target), address_of(job.target))
    for kernel in kernels:
        body, moves = kernel.placed.program, tuple(kernel.layout.moves.values())
        inputs, outputs = (tuple(map(str, types)) for types in (body.input_types, body.output_types))
        ops = tuple(node.op for node in body.nodes[len(inputs) :])
        details = kernel.settings, estimate(body, job.target), Facts((), (), ()), tuple(kernel.tiling.buffers)
        job.report.kernels.append(KernelReport(kernel.unit, moves, ops, inputs, outputs, *details))
        if not kernel.placed.is_least:
            job.report.note("a kernel's choices were too tangled to prove its moves least")
    return program


def fuse(program: Program, job: Job) -> Program:
    if is_too_large(program, job):
        return program
    if job.target.only_plans and job.options.kernels != "never":
        return place_all(program, job)
    plan = plan_with_pins(map_bodies(program, cache(lambda body: fuse(body, job))), job)
    job.report.note(*(f"a region went to XLA: {reason}" for reason in plan.refusals))
    for _, body, schedule, *_ in reversed(plan.choices):
        inputs, outputs = (tuple(map(str, types)) for types in (body.program.input_types, body.program.output_types))
        ops = tuple(node.op for node in body.program.nodes[len(inputs) :])
        cost, derived = kernel_estimate(body.program, schedule), facts(describe(body.program, body.rows))
        job.report.kernels.append(
            KernelReport(schedule.unit, body.moves, ops, inputs, outputs, schedule.settings, cost, derived)
        )
    return plan.program


PASSES: dict[str, Pass] = {"unfuse": unfuse, "rewrite": rewrite, "fuse": fuse}
