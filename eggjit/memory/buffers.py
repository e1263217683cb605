"""Gives each value of a placed kernel a buffer. Values that are never live together share an address."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from eggjit.ir import OPS
from eggjit.memory.placing import Layout
from eggjit.memory.steps import ENTER, LEAVE, is_control

ALIASES = ("view", "slice", "reshape", "pin", "move")  # where the result is in its operand's space

AxisSets = Sequence[frozenset[int]]


class Buffer(NamedTuple):
    space: str
    offset: int
    bytes: int
    step: int  # that makes its value
    first: int  # the steps that it is live for
    last: int


def owners(layout: Layout) -> list[int]:
    """For each step, the step whose buffer it is in. An operand that a body never writes is passed as it lies."""
    steps, found = layout.steps, list[int]()
    written = {step.channel for step in steps if step.node.op == LEAVE}
    for k, (node, _, _, channel, _) in enumerate(steps):
        is_alias = node.op in ALIASES or (node.op == ENTER and k not in written)
        is_alias = is_alias and layout.spaces[node.args[0]] == layout.spaces[k]
        found.append(found[node.args[0]] if is_alias else found[channel] if channel != k else k)
    return found


def lives(layout: Layout, owner: list[int], spanned: AxisSets, loops: AxisSets) -> dict[int, tuple[int, int]]:
    """The first and last step of each buffer. `loops` has the axes that each step reduces a tile at a time."""
    last: dict[int, int] = {}
    for k, step in enumerate(layout.steps):
        kept = step.node.attrs if is_control(step.node) else ()  # a loop's operands last to its end
        last |= dict.fromkeys((owner[value] for value in (k, *step.node.args, *kept)), k)
    # What does not run along such an axis, as a total does not, stays through all the steps that do.
    looped, spans = frozenset[int]().union(*loops), dict[int, list[int]]()
    for k, (own, reduced) in enumerate(zip(spanned, loops)):
        for axis in (own | reduced) & looped:
            spans.setdefault(axis, [k, k])[1] = k
    regions: list[tuple[int, int, set[int]]] = []
    for axis, (start, stop) in spans.items():
        if regions and start <= regions[-1][1]:
            regions[-1][2].add(axis)
            regions[-1] = regions[-1][0], max(stop, regions[-1][1]), regions[-1][2]
        else:
            regions.append((start, stop, {axis}))
    around = {k: region for region in regions for k in range(region[0], region[1] + 1)}
    widened = lambda value, k: around[k][:2] if k in around and not around[k][2] <= spanned[value] else (k, k)
    return {value: (widened(value, value)[0], widened(value, k)[1]) for value, k in last.items()}


def allocate(layout: Layout, sizes: Sequence[int], spanned: AxisSets, loops: AxisSets) -> list[Buffer]:
    """A value takes the smallest free slot that holds it, or a new one. A map may overwrite an operand's last use."""
    steps, owner = layout.steps, owners(layout)
    spaces = {space.name: space for space in steps.memory.target.spaces[1:]}
    free: dict[str, dict[int, list[int]]] = defaultdict(dict)  # by space and size: offsets
    tops: dict[str, int] = defaultdict(int)
    slots: dict[int, tuple[int, int]] = {}  # of the live values: size and offset
    ending: list[tuple[int, int]] = []
    buffers = []
    life = lives(layout, owner, spanned, loops)
    for k in sorted((k for k in life if layout.spaces[k] in spaces), key=life.__getitem__):
        (first, last), node, space = life[k], steps[k].node, spaces[layout.spaces[k]]
        while ending and ending[0][0] < first:
            if (done := heapq.heappop(ending)[1]) in slots:
                size, offset = slots.pop(done)
                free[layout.spaces[done]].setdefault(size, []).append(offset)
        need = -(-sizes[k] // space.align) * space.align
        in_step = first == k and (node.op in (ENTER, LEAVE) or (node.op in OPS and "elementwise" in OPS[node.op].tags))
        rearranged = {owner[arg] for arg in node.args if owner[arg] != arg and steps[arg].node.op != "pin"}
        spent = (
            value
            for value in (map(owner.__getitem__, node.args) if in_step else ())
            if value in slots and value not in rearranged and life[value][1] == k
            if (layout.spaces[value], sizes[value]) == (space.name, sizes[k])
        )
        if (value := next(spent, None)) is not None:
            slots[k] = slots.pop(value)
        elif size := min((size for size, left in free[space.name].items() if left and size >= need), default=0):
            slots[k] = size, free[space.name][size].pop()
        else:
            slots[k] = need, tops[space.name]
            tops[space.name] += need
        heapq.heappush(ending, (last, k))
        buffers.append(Buffer(space.name, slots[k][1], sizes[k], k, first, last))
    return buffers
