"""A program with its loop bodies and branches written out in one list, so that demand can cross their edges.

A *channel* is what passes such an edge: an operand, the inputs that it becomes in the bodies, the outputs that come
back to it, and the `item` that takes it. All of a channel is in one space.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from eggjit.ir import OPS, Node, Program, Type
from eggjit.ir.control import trips
from eggjit.memory.forms import Forms, Memory, within

ENTER, LEAVE = "enter", "leave"  # the ops of the steps that take a control op's operand and a body's output


class Channel(NamedTuple):
    operand: int | None
    inputs: tuple[tuple[int, int], ...] = ()  # a body, and a position in it
    outputs: tuple[tuple[int, int], ...] = ()
    item: int | None = None


class Step(NamedTuple):
    node: Node  # its `args` are steps
    forms: Forms  # none if no rule takes it
    times: int
    channel: int  # the first step of its channel, or itself
    depth: int


@dataclass
class Scope:
    """Where one program's nodes and outputs are among the steps."""

    program: Program
    nodes: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    bodies: dict[int, list["Scope"]] = field(default_factory=dict)  # by node


def is_control(node: Node) -> bool:
    return node.op in OPS and "control" in OPS[node.op].tags


def channels(node: Node) -> Iterator[Channel]:
    """All but those that steer, which are a branch's index and a test's result. These are read in main memory."""
    count, results = len(node.args), len(node.type.parts)
    if node.op == "cond":
        each = lambda position: tuple((body, position) for body in range(len(node.bodies)))
        yield from (Channel(k, each(k - 1)) for k in range(1, count))
        yield from (Channel(None, (), each(k), k) for k in range(results))
    elif node.op == "scan":
        fixed, carried = node.attrs[1:3]
        yield from (Channel(k, ((0, k),)) for k in (*range(fixed), *range(fixed + carried, count)))
        yield from (Channel(fixed + k, ((0, fixed + k),), ((0, k),), k) for k in range(carried))
        yield from (Channel(None, (), ((0, k),), k) for k in range(carried, results))
    else:
        test, body = node.attrs[2:]
        yield from (Channel(k, ((0, k) if k < test else (1, k - test),)) for k in range(test + body))
        yield from (Channel(test + body + k, ((0, test + k), (1, body + k)), ((1, k),), k) for k in range(results))


class Steps(list[Step]):
    def __init__(self, program: Program, memory: Memory):
        super().__init__()
        self.memory, self.firsts = memory, dict[object, int]()
        self.top = self.scope(program, {}, {}, 1, 0)

    def add(self, node: Node, forms: Forms, times: int, depth: int) -> int:
        self.append(Step(node, forms, times, len(self), depth))
        return len(self) - 1

    def edge(self, node: Node, channel: object, times: int, depth: int) -> int:
        """A step of a channel. With none, it is in main memory."""
        spaces = self.memory.spaces if channel and node.type.kind != "?" else (self.memory.main,)
        first = self.firsts.setdefault(channel, len(self)) if channel else len(self)
        self.append(Step(node, within(spaces, len(node.args)), times, first, depth))
        return len(self) - 1

    def scope(self, program: Program, inputs: dict, outputs: dict, times: int, depth: int) -> Scope:
        """`inputs` and `outputs` give the channel at each position."""
        scope, items = Scope(program), dict[tuple[int, int], object]()
        for k, (node, forms) in enumerate(zip(program.nodes, self.memory.forms(program))):
            own = node._replace(args=tuple(scope.nodes[arg] for arg in node.args))
            if node.op == "input":
                step = self.edge(own, inputs.get(k), times, depth)
            elif node.op == "item" and is_control(program.nodes[node.args[0]]):
                step = self.edge(own._replace(args=()), items[own.args[0], node.attrs[0]], times, depth)
            elif is_control(node):
                step, scope.bodies[k], results = self.control(own, times, depth)
                items |= {(step, index): channel for index, channel in results.items()}
            else:
                step = self.add(own, forms, times, depth)
            scope.nodes.append(step)
        for position, k in enumerate(program.outputs):
            node = passing(LEAVE, scope.nodes[k], program.nodes[k].type)
            scope.outputs.append(self.edge(node, outputs.get(position), times, depth))
        return scope

    def control(self, node: Node, times: int, depth: int) -> tuple[int, list[Scope], dict]:
        """The op's own step comes after its bodies, and names the steps that take its operands as its attributes."""
        found = [(len(self), each) for each in channels(node)]
        operands = {each.operand: (start, each) for start, each in found}
        entries = [
            self.edge(passing(ENTER, arg, self[arg].node.type), operands.get(slot), times, depth)
            for slot, arg in enumerate(node.args)
        ]
        scopes = []
        for number, body in enumerate(node.bodies):
            inputs = {k: key for key in found for own, k in key[1].inputs if own == number}
            outputs = {k: key for key in found for own, k in key[1].outputs if own == number}
            scopes.append(self.scope(body, inputs, outputs, times * trips(node), depth + 1))
        step = self.add(node._replace(args=(), attrs=tuple(entries)), within((self.memory.main,), 0), times, depth)
        return step, scopes, {key[1].item: key for key in found}


def passing(op: str, step: int, kind: Type) -> Node:
    return Node(op, (step,), (), kind)
