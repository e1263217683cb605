"""Lists everything that is wrong with a Program, such as one that a pass put together from nodes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from eggjit import compat
from eggjit.diagnostics import Diagnostic, EggjitError, suggest
from eggjit.ir import DTYPES, OPS, IllTyped, Node, Program, Type, foreign
from eggjit.ir.op import infer, is_shape
from eggjit.ir.parser import MAX_BODY_DEPTH, MAX_ELEMENTS, MAX_EXPANDED_NODES
from eggjit.ir.program import has_effects, require_program

USE_BUILDER = "make programs with eggjit.ir.Builder"

Problem = tuple[str, str, str]  # a code, a message and a fix


@dataclass(frozen=True)
class Fault(Diagnostic):
    """`path` leads to the node at fault: its position, or a loop's, the number of a body, and a path in that."""

    path: tuple[int, ...] = ()


def validate(program: Program, strict: bool = False) -> list[Fault]:
    """Every fault, in order; none if the program is valid. With `strict`, faults raise one EggjitError."""
    require_program(program)
    found = list(Validator().faults(program, ()))
    if strict and found:
        raise EggjitError(*found)
    return found


class Validator:
    def __init__(self) -> None:
        self.room = MAX_EXPANDED_NODES

    def faults(self, program: Program, path: tuple[int, ...]) -> Iterator[Fault]:
        if self.room < 0:  # reported already
            return
        self.room -= len(program.nodes)
        if self.room < 0 or len(path) >= 2 * MAX_BODY_DEPTH:
            limits = f"bodies nest over {MAX_BODY_DEPTH} deep, or hold over {MAX_EXPANDED_NODES:,} nodes"
            yield fault(path, ("V008", limits, "split the program"))
            return
        sound: list[bool] = []  # whether each node's stated type can be relied on
        effects = []
        for k, node in enumerate(program.nodes):
            is_node = isinstance(node, Node) and type(node.args) is type(node.attrs) is tuple
            bodies = node.bodies if is_node else []
            inner = [f for number, body in enumerate(bodies) for f in self.faults(body, (*path, k, number))]
            if not is_node:
                problem: Problem | None = "V001", "this is not a Node of tuples", USE_BUILDER
            else:
                problem = form_problem(program.nodes, k)
                if not (problem or inner or self.room < 0) and all(sound[arg] for arg in node.args):
                    problem = type_problem(program.operand_types(node), node)
                    if not problem and has_effects(node):
                        effects.append(k)
            yield from inner
            if problem:
                yield fault((*path, k), problem)
            sound.append(is_node and is_type(node.type))
        yield from (fault(path, problem) for problem in end_problems(program, sound, effects))


def fault(path: tuple[int, ...], problem: Problem) -> Fault:
    code, message, fix = problem
    where = ", ".join(f"{('node', 'body')[k % 2]} {number}" for k, number in enumerate(path))
    return Fault(code, f"{where}: {message}" if where else message, fix, path=path)


def is_type(kind: Any) -> bool:
    if not (isinstance(kind, Type) and is_shape(kind.shape) and type(kind.dtype) is str and type(kind.parts) is tuple):
        return False
    if kind.dtype == "tuple":
        return not kind.shape and all(is_type(part) and part.dtype != "tuple" for part in kind.parts)
    is_known = kind.dtype in DTYPES or compat.other_dtype(kind.dtype) is not None or not kind.shape  # a token, say
    return is_known and not kind.parts and math.prod(filter(None, kind.shape)) <= MAX_ELEMENTS


def are_positions(values: Sequence[Any], count: int) -> bool:
    return all(type(k) is int and 0 <= k < count for k in values)


def form_problem(nodes: Sequence[Node], k: int) -> Problem | None:
    op, args, attrs, kind = nodes[k]
    if type(op) is not str or op not in OPS:
        return "V002", f"there is no op {op!r:.60}", suggest(str(op), OPS, "see docs/ir.md")
    if not are_positions(args, k):
        return "V003", f"the operands {args!r:.60} of `{op}` are not all earlier nodes", "define a value before its use"
    if not is_type(kind):
        return "V004", f"{kind!r:.80} is not the type of an array", USE_BUILDER
    if op == "input" and (attrs != (k, kind) or (k and getattr(nodes[k - 1], "op", op) != op) or kind.parts):
        return "V005", "inputs are arrays that come first, numbered from 0", USE_BUILDER
    return None


def type_problem(operands: Sequence[Type], node: Node) -> Problem | None:
    try:
        found = infer(node.op, operands, node.attrs)
        if node.op == "primitive" and not foreign.holds_host(node.attrs):
            foreign.check(operands, *node.attrs)
    except IllTyped as problem:
        return "V004", str(problem), f"see `{node.op}` in docs/ir.md"
    return None if found == node.type else ("V004", f"`{node.op}` gives {found}, not {node.type}", USE_BUILDER)


def end_problems(program: Program, sound: Sequence[bool], effects: Sequence[int]) -> Iterator[Problem]:
    for number, k in enumerate(program.outputs):
        if not are_positions([k], len(sound)):
            yield "V006", f"output {number} is {k!r:.60}, which is no node", "give the position of a node"
        elif sound[k] and program.nodes[k].type.dtype == "tuple":
            yield "V006", f"output {number} is a tuple", "take it apart with `item`"
    listed = program.effects
    if not are_positions(listed, len(sound)) or list(listed) != sorted({*listed, *effects}):
        yield "V007", "`effects` must list every node that has one, once, in order", USE_BUILDER
