"""Cuts a whole program into placed kernels, for a target that only plans.

Views, fills and pins are *light*: each kernel that needs one has its own copy. The other ops that a rule takes are
shared out. Those that touch form one kernel, or several if their buffers do not fit.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import networkx as nx

from eggjit.diagnostics import EggjitError
from eggjit.ir import Builder, Program
from eggjit.ir.program import map_bodies, without_moves
from eggjit.memory.forms import Memory
from eggjit.memory.placing import Layout, Placed, place, verify
from eggjit.memory.steps import is_control
from eggjit.memory.tiles import Tiling, tiling

LIGHT = ("view", "slice", "reshape", "pin", "full", "iota")
MIXED = "mixed"


class Kernel(NamedTuple):
    placed: Placed
    layout: Layout
    tiling: Tiling
    operands: list[int]  # in the outer program
    outputs: list[int]

    @property
    def unit(self) -> str:
        """Its spaces' unit, if they have just one."""
        target = self.layout.steps.memory.target
        units = {space.unit for space in target.spaces if space.unit and space.name in self.layout.spaces}
        return MIXED if len(units) > 1 else units.pop() if units else "vector"

    @property
    def settings(self) -> dict[str, int]:
        return {f"tile{k}_of_{size}": tile for k, (size, tile) in enumerate(self.tiling.tiles)}


def takes_all(program: Program, memory: Memory) -> list[bool]:
    """Whether each node can be in a kernel. A loop or a branch can if all that it holds can."""
    is_data = lambda node: node.op in ("input", "item", "constant")
    holds = lambda body: all(taken or is_data(node) for node, taken in zip(body.nodes, takes_all(body, memory)))
    return [
        all(map(holds, node.bodies)) if is_control(node) else bool(forms)
        for node, forms in zip(program.nodes, memory.forms(program))
    ]


class Cutter:
    def __init__(self, program: Program, memory: Memory, platform: str):
        self.program, self.nodes, self.memory, self.platform = program, program.nodes, memory, platform
        self.taken = takes_all(program, memory)
        self.is_light = [taken and node.op in LIGHT for node, taken in zip(self.nodes, self.taken)]
        self.source: list[int] = []  # the node behind each, through the light ones
        self.is_pinned: list[bool] = []  # whether a pin lies on the way there
        self.items: dict[int, list[int]] = defaultdict(list)  # of the loops and branches that are taken
        for k, node in enumerate(self.nodes):
            looks_through = self.is_light[k] and bool(node.args)
            self.source.append(self.source[node.args[0]] if looks_through else k)
            self.is_pinned.append(looks_through and (node.op == "pin" or self.is_pinned[node.args[0]]))
            if node.op == "item" and self.taken[node.args[0]]:
                self.items[node.args[0]].append(k)
                self.taken[k] = True
        self.maker = {item: k for k, items in self.items.items() for item in items}
        self.stored = {*program.outputs, *(a for k, n in enumerate(self.nodes) if not self.taken[k] for a in n.args)}
        is_solid = lambda k: self.taken[k] and not self.is_light[k]
        ends_kernel = lambda k: k in self.stored and (self.is_pinned[k] or is_solid(self.source[k]))
        self.roots = {k for k in range(len(self.nodes)) if k not in self.maker and (is_solid(k) or ends_kernel(k))}
        self.users: dict[int, set[int]] = defaultdict(set)  # the roots that read each source
        for k in self.roots:
            for arg in self.nodes[k].args:
                self.users[self.source[arg]].add(k)
        self.kernels: list[Kernel] = []
        self.builder = Builder(program.input_types)
        self.values = dict(enumerate(self.builder.inputs))

    def regions(self) -> Iterator[list[int]]:
        """Roots that touch, and other nodes alone, in an order that can run. Roots have the odd levels."""
        levels, before = list[int](), dict(zip(self.program.effects[1:], self.program.effects))
        for k, node in enumerate(self.nodes):
            level = max((levels[arg] for arg in (*node.args, *([before[k]] if k in before else ()))), default=0)
            is_even = not self.taken[k]
            levels.append(level | 1 if k in self.roots else level + level % 2 if is_even else level)
        touching = nx.utils.UnionFind()
        for source, users in self.users.items():
            for k in users if self.nodes[source].op != "full" else ():
                touching.union((k, levels[k]), (self.maker.get(source, source), levels[k]))
        found: dict[object, list[int]] = defaultdict(list)
        for k in sorted(range(len(self.values), len(self.nodes)), key=levels.__getitem__):
            if k in self.roots or not self.taken[k]:
                found[touching[k, levels[k]] if k in self.roots else k].append(k)
        yield from found.values()

    def run(self) -> Program:
        for region in self.regions():
            start = 0
            while start < len(region):
                start += self.emit_first(region, start) if region[0] in self.roots else self.emit_plain(region)
        return self.builder.finish(list(map(self.value, self.program.outputs)))

    def emit_first(self, region: list[int], start: int) -> int:
        """Makes a kernel of all the roots, or else of as many from `start` on as fit. Gives their number."""
        left = len(region) - start
        good, bad, best = 0, left + 1, None
        count = 1 if start else left
        while good + 1 < bad:
            found = self.fitted(region[start : start + count])
            good, bad, best = (count, bad, found) if isinstance(found, Kernel) else (good, count, best)
            most = left if bad > left else (good + bad) // 2  # double until a count fails, and then bisect
            count = min(2 * good or 1, most)
        roots = region[start : start + (good or 1)]
        if best is None:
            assert isinstance(found, EggjitError)
            return self.emit_around(roots[0], found)
        if not best.layout.moves:  # it only renames parts of main memory
            return self.emit_plain(roots)
        attrs = best.placed.program, self.platform, ((),) * len(best.outputs), ()  # no back end reads settings
        call = self.builder.add("kernel", list(map(self.value, best.operands)), *attrs)
        self.values.update(zip(best.outputs, self.builder.items(call)))
        self.kernels.append(best)
        return good

    def emit_around(self, k: int, problem: EggjitError) -> int:
        """A loop or a branch that does not fit runs outside the kernels, if that overrides no pin."""
        if not is_control(self.nodes[k]) or any(self.is_pinned[arg] for arg in self.nodes[k].args):
            raise problem
        return self.emit_plain([k], plans_bodies=True)

    def emit_plain(self, members: list[int], plans_bodies: bool = False) -> int:
        def planned_body(body: Program) -> Program:
            body, kernels = planned(body, self.memory, self.platform)
            self.kernels += kernels
            return body

        for k in self.with_items(members):
            node = self.nodes[k]._replace(args=tuple(map(self.value, self.nodes[k].args)))
            if plans_bodies or not self.taken[k]:
                (node,) = map_bodies(Program((node,), ()), planned_body).nodes
            self.values[k] = self.builder.append(node)
        return len(members)

    def value(self, k: int) -> int:
        """Outside the kernels. A light node is written there only when something needs it."""
        chain = [k]
        while chain[-1] not in self.values and self.nodes[chain[-1]].args:
            chain.append(self.nodes[chain[-1]].args[0])
        for light in itertools.filterfalse(self.values.__contains__, reversed(chain)):
            node = self.nodes[light]
            self.values[light] = self.builder.append(node._replace(args=tuple(self.values[a] for a in node.args)))
        return self.values[k]

    def with_items(self, roots: Sequence[int]) -> list[int]:
        return [k for root in roots for k in (root, *self.items.get(root, ()))]

    def fitted(self, roots: list[int]) -> Kernel | EggjitError:
        """Users that share a load or a fill share its tiles, so each loads its own if those do not fit."""
        for shares_loads in (True, False):
            body, operands, outputs = self.body(roots, shares_loads)
            placed = place(body, self.memory)
            layout = verify(placed.program, self.memory)
            try:
                return Kernel(placed, layout, tiling(layout), operands, outputs)
            except EggjitError as problem:
                refusal = problem
        return refusal

    def body(self, roots: list[int], shares_loads: bool) -> tuple[Program, list[int], list[int]]:
        own = self.with_items(roots)
        members, inside, stack = set(own), set(own), [arg for k in roots for arg in self.nodes[k].args]
        while stack:
            k = stack.pop()
            is_needed = shares_loads or self.source[k] in members or self.is_pinned[k]
            if self.is_light[k] and k not in inside and is_needed:
                inside.add(k)
                stack += self.nodes[k].args
        builder, values, operands = Builder(), dict[int, int](), list[int]()

        def operand(k: int) -> int:
            if k not in inside and not (shares_loads and k in values):
                values[k] = builder.input(self.nodes[k].type)
                operands.append(k)
            return values[k]

        for k in sorted(inside):
            values[k] = builder.append(self.nodes[k]._replace(args=tuple(map(operand, self.nodes[k].args))))
        outputs = [k for k in own if k in self.stored or not members.issuperset(self.users.get(k, ()))]
        return builder.finish([values[k] for k in outputs]), operands, outputs


def planned(program: Program, memory: Memory, platform: str) -> tuple[Program, list[Kernel]]:
    cutter = Cutter(without_moves(program), memory, platform)
    return cutter.run(), cutter.kernels
