"""Chooses a program's kernels: for each seed, from the last, the group that saves the most over XLA."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from eggjit.extract.cost import Estimate, estimate, holding, node_estimates
from eggjit.extract.flow import Flow
from eggjit.extract.groups import Group, Grower, Policy, Rows, is_bulk, operands_of, row_choices
from eggjit.extract.placement import Body, body_of
from eggjit.ir import OPS, Builder, Program
from eggjit.ir.program import operands_first
from eggjit.lower import address_of, scheduled
from eggjit.lower.kernel import Schedule
from eggjit.rules import RuleSet
from eggjit.targets import Target

MARGIN = 0.25  # of its own time that a kernel must be estimated to save
LEAST_SAVING = 8  # launches; a kernel that saves less is not worth compiling
MAX_ATTEMPTS = 3

Recipe = tuple[Policy, Rows]


class Choice(NamedTuple):
    group: Group
    body: Body
    schedule: Schedule
    saving: float
    recipe: Recipe


class Plan(NamedTuple):
    program: Program
    estimate: Estimate
    choices: list[Choice]
    refusals: list[str]  # why the back end left regions to XLA


@dataclass
class Planner:
    rules: RuleSet
    target: Target
    exact: bool
    always: bool

    def plan(self, program: Program) -> Plan:
        """A value may be computed twice only by kernels, which round alike. Where XLA has a copy too, plan again."""
        estimates, barred = node_estimates(program, self.target), set[int]()
        for attempt in range(MAX_ATTEMPTS + 1):
            flow = Flow(program, self.rules, self.target)
            search = Search(self, flow, estimates, barred if attempt < MAX_ATTEMPTS else range(len(program.nodes)))
            search.run()
            if not (twice := search.rounded_two_ways()):
                break
            barred |= twice
        result = with_kernels(program, search.choices, address_of(self.target))
        return Plan(result, estimate(result, self.target), search.choices, list(search.refusals))


class Search:
    def __init__(self, planner: Planner, flow: Flow, estimates: list[Estimate], barred: set[int] | range):
        self.planner, self.flow, self.estimates, self.barred = planner, flow, estimates, barred
        self.choices: list[Choice] = []
        self.claimed: set[int] = set()  # nodes that a kernel owns, or that nothing needs any more
        self.recipes: dict[int, Recipe | None] = {}  # by role
        self.refusals: dict[str, None] = {}
        self.least = -math.inf if planner.always else LEAST_SAVING * planner.target.launch

    def run(self) -> None:
        for seed in self.seeds():
            if seed not in self.claimed and (choice := self.best(seed)):
                self.claim(choice)

    def seeds(self) -> Iterator[int]:
        flow = self.flow
        solid = [k for k in reversed(range(len(flow.nodes))) if flow.spaces[k] and k not in flow.inlined]
        for k in solid:
            is_large = flow.points(k) * 64 / flow.target.map_rate > self.least
            is_open = not flow.is_matmul[k] or any(is_bulk(flow, k, array) for array in operands_of(flow, k))
            if OPS[flow.nodes[k].op].reducer and is_large and is_open:
                yield k
        yield from solid if self.planner.always else ()

    def best(self, seed: int) -> Choice | None:
        """A seed in the same surroundings as an earlier one tries only what worked there."""
        role = self.flow.roles[seed]
        if role in self.recipes:
            recipe = self.recipes[role]
            choice = recipe and self.best_of(seed, [recipe])[0]
            if choice or not recipe:
                return choice or None
        best = None
        for extras in (True, False):  # plainer groups are tried if the back end refuses one
            policies = [Policy(True, extras)] + ([] if self.flow.is_matmul[seed] else [Policy(False, extras)])
            choice, has_failed = self.best_of(seed, itertools.product(policies, row_choices(self.flow, seed)), best)
            best = choice or best
            if not has_failed:
                break
        self.recipes[role] = best.recipe if best else None
        return best

    def best_of(self, seed: int, recipes: Iterable[Recipe], best: Choice | None = None) -> tuple[Choice | None, bool]:
        """Prices the groups that could save most first. Also says whether any could not be made."""
        has_failed, groups = False, dict[object, tuple[float, Group, Recipe]]()
        for policy, rows in recipes:
            group = Grower(self.flow, policy, self.claimed, self.barred).grow(seed, rows)
            if group and not self.makes_cycle(group):
                groups.setdefault(frozenset(group.members.items()), (self.bound(group), group, (policy, rows)))
            else:
                has_failed = True
        for bound, group, recipe in sorted(groups.values(), key=lambda entry: -entry[0]):
            if bound > (least := best.saving if best else self.least):
                choice = self.priced(group, recipe)
                has_failed |= choice is None
                if choice and choice.saving > max(least, self.least + self.doubt(choice)):
                    best = choice
        return best, has_failed

    def doubt(self, choice: Choice) -> float:
        """What a kernel must save. Its matrix products are already priced above XLA's."""
        products = sum(self.estimates[k].seconds for k in choice.group.owned if self.flow.is_matmul[k])
        return MARGIN * max(choice.schedule.seconds - products, 0)

    def replaced_seconds(self, group: Group) -> float:
        """A copy spares XLA its node only if every other user makes one too."""
        return sum(self.estimates[k].seconds / (1 if k in group.owned else 2) for k in group.members)

    def bound(self, group: Group) -> float:
        traffic = (self.flow.target.traffic(self.flow.nodes[k].type.bytes) for k in group.outputs)
        return self.replaced_seconds(group) - sum(traffic)

    def priced(self, group: Group, recipe: Recipe) -> Choice | None:
        flow = self.flow
        if not (body := body_of(flow, group)):
            return None
        if isinstance(schedule := scheduled(body.program, body.rows, flow.target, self.planner.exact), str):
            self.refusals[schedule] = None
            return None
        inlined = sum(self.estimates[k].seconds / len(flow.readers[k]) for k in body.nodes if k in flow.inlined)
        # What XLA would have fused into a neighbour now has to pass through memory.
        edges = [k for k in (*body.operands, *group.outputs) if not self.planner.always and not flow.stored[k]]
        exposed = sum(flow.target.traffic(flow.nodes[k].type.bytes) for k in edges if flow.nodes[k].op != "reshape")
        exposed += sum(holding(flow.nodes[k].type, flow.target) for k in {*edges, *group.outputs})
        saving = self.replaced_seconds(group) + inlined - exposed - schedule.seconds
        return Choice(group, body, schedule, saving, recipe)

    def makes_cycle(self, group: Group) -> bool:
        """Whether an input needs a chosen kernel that needs this one."""
        needed, pending = group.early, [choice.group for choice in self.choices]
        while reached := [other for other in pending if any(needed >> k & 1 for k in other.outputs)]:
            pending = [other for other in pending if not any(other is found for found in reached)]
            for other in reached:
                needed |= other.early
        return any(needed >> k & 1 for k in group.owned)

    def claim(self, choice: Choice) -> None:
        flow, gone = self.flow, sorted(choice.group.owned)
        for k in choice.body.operands:
            flow.users[k].add(len(flow.nodes) + len(self.choices))
        self.choices.append(choice)
        self.claimed.update(gone)
        while gone:
            for source, _ in flow.sources[k := gone.pop()]:
                flow.users[source].discard(k)
                if not flow.users[source] and source not in flow.results and source not in self.claimed:
                    self.claimed.add(source)
                    gone.append(source)

    def rounded_two_ways(self) -> set[int]:
        flow, stored = self.flow, {k for choice in self.choices for k in choice.group.outputs}
        copies = {k for choice in self.choices for k in choice.body.nodes if k in choice.group.members}
        copies = {k for k in copies if any(k in c.group.members and k not in c.group.owned for c in self.choices)}
        return {
            k
            for k in copies
            if k not in self.claimed or (k in stored and k in flow.unsteady and k in flow.recomputable)
        }


def with_kernels(program: Program, choices: list[Choice], platform: str) -> Program:
    if not choices:
        return program
    builder = Builder(program.input_types)
    values = dict(enumerate(builder.inputs))
    maker = {k: choice for choice in choices for k in choice.group.outputs}
    operands = lambda k: maker[k].body.operands if k in maker else program.nodes[k].args
    needs = lambda k: sorted(operands(k) + program.waits_for.get(k, ()), reverse=True)
    for k in operands_first(sorted({*program.outputs, *program.effects}), needs, values):
        args = tuple(values[arg] for arg in operands(k))
        if choice := maker.get(k):
            attrs = choice.body.program, platform, choice.body.rows, tuple(sorted(choice.schedule.settings.items()))
            values.update(zip(choice.group.outputs, builder.items(builder.add("kernel", args, *attrs))))
        else:
            values[k] = builder.append(program.nodes[k]._replace(args=args))
    return builder.finish([values[k] for k in program.outputs])
