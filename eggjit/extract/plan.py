"""Chooses a program's kernels: for each seed, from the last, the group that saves the most over XLA."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from eggjit.extract.cost import Estimate, estimate, multiplies_matrices, node_estimates
from eggjit.extract.flow import Flow
from eggjit.extract.groups import Group, Grower, Policy, is_bulk, row_choices
from eggjit.extract.placement import Body, body_of
from eggjit.ir import OPS, Builder, Program
from eggjit.lower import scheduled
from eggjit.lower.kernel import Schedule
from eggjit.rules import RuleSet
from eggjit.targets import Target

MARGIN = 1.25  # by which a kernel must be estimated to beat XLA
LEAST_SAVING = 8  # launches; a kernel that saves less is not worth compiling
MAX_ATTEMPTS = 3


class Choice(NamedTuple):
    group: Group
    body: Body
    schedule: Schedule
    saving: float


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
        result = with_kernels(program, search.choices, self.target.platform)
        return Plan(result, estimate(result, self.target), search.choices, list(search.refusals))


class Search:
    def __init__(self, planner: Planner, flow: Flow, estimates: list[Estimate], barred: set[int] | range):
        self.planner, self.flow, self.estimates, self.barred = planner, flow, estimates, barred
        self.choices: list[Choice] = []
        self.claimed: set[int] = set()  # nodes that a kernel owns, or that nothing needs any more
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
            arrays = [k, *(source for source, _ in flow.sources[k])]
            is_large = flow.points(k) * 64 / flow.target.map_rate > self.least
            is_open = not multiplies_matrices(flow.nodes[k]) or any(is_bulk(flow, k, array) for array in arrays[1:])
            if OPS[flow.nodes[k].op].reducer and is_large and is_open:
                yield k
        yield from solid if self.planner.always else ()

    def best(self, seed: int) -> Choice | None:
        """Tries the groups that could save most first, and falls back on plainer ones if the back end refuses."""
        best = None
        for extras in (True, False):
            has_failed, groups = False, dict[object, Group]()
            for products in (True, False)[: 2 - multiplies_matrices(self.flow.nodes[seed])]:
                grower = Grower(self.flow, Policy(products, extras), self.claimed, self.barred)
                for rows in row_choices(self.flow, seed):
                    if (group := grower.grow(seed, rows)) and not self.makes_cycle(group):
                        groups.setdefault(frozenset(group.members.items()), group)
                    else:
                        has_failed = True
            for bound, group in sorted(((self.bound(g), g) for g in groups.values()), key=lambda pair: -pair[0]):
                if bound > (best.saving if best else self.least):
                    choice = self.priced(group)
                    has_failed |= choice is None
                    best = choice if choice and choice.saving > (best.saving if best else self.least) else best
            if not has_failed:
                break
        return best

    def replaced_seconds(self, group: Group) -> float:
        """A copy spares XLA its node only if every other user makes one too."""
        return sum(self.estimates[k].seconds / (1 if k in group.owned else 2) for k in group.members)

    def bound(self, group: Group) -> float:
        traffic = (self.flow.target.traffic(self.flow.nodes[k].type.bytes) for k in group.outputs)
        return self.replaced_seconds(group) - sum(traffic)

    def priced(self, group: Group) -> Choice | None:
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
        return Choice(
            group, body, schedule, self.replaced_seconds(group) + inlined - exposed - MARGIN * schedule.seconds
        )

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
    before = dict(zip(program.effects[1:], program.effects))
    stack = sorted({*program.outputs, *program.effects}, reverse=True)
    while stack:
        k, choice = stack[-1], maker.get(stack[-1])
        args = choice.body.operands if choice else program.nodes[k].args
        if k in values:
            stack.pop()
        elif pending := [arg for arg in (*args, before.get(k)) if arg is not None and arg not in values]:
            stack += sorted(pending, reverse=True)
        elif choice:
            attrs = choice.body.program, platform, choice.body.rows, tuple(sorted(choice.schedule.settings.items()))
            values.update(
                zip(choice.group.outputs, builder.items(builder.add("kernel", [values[a] for a in args], *attrs)))
            )
        else:
            values[k] = builder.append(program.nodes[k]._replace(args=tuple(values[arg] for arg in args)))
    return builder.finish([values[k] for k in program.outputs])
