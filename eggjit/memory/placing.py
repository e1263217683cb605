"""Gives every value of a program a space, and writes in the moves. `verify` checks the result by other means."""

import math
from typing import NamedTuple

from eggjit.diagnostics import Diagnostic, EggjitError, error
from eggjit.ir import Builder, Node, Program
from eggjit.ir.program import map_bodies, without_moves
from eggjit.memory.forms import Forms, Memory, within
from eggjit.memory.routes import Move
from eggjit.memory.solver import Site, Solution, solve
from eggjit.memory.steps import ENTER, LEAVE, Scope, Step, Steps, is_control


class Placed(NamedTuple):
    program: Program
    cost: float  # of its moves: bytes, times how often, times the move's own cost
    is_least: bool


def place(program: Program, memory: Memory) -> Placed:
    """Inputs, outputs and the ops that no rule takes are in main memory. Earlier moves are dropped, and pins kept."""
    steps = Steps(without_moves(program), memory)
    sites = sites_of(steps)
    solution = solve(sites, memory.routes)
    if stuck := [k for k, tree in enumerate(solution.trees) if tree.cost == math.inf]:
        raise dead_end(steps, stuck[0], memory)
    cost = math.fsum(site.weight * tree.cost for site, tree in zip(sites, solution.trees))
    return Placed(written(steps.top, steps, solution), cost, solution.is_least)


def forms_of(step: Step, memory: Memory) -> Forms:
    return step.forms or within((memory.main,), len(step.node.args))


def sites_of(steps: Steps) -> list[Site]:
    return [Site(s.node.args, forms_of(s, steps.memory), s.node.type.bytes * s.times, s.channel) for s in steps]


def written(scope: Scope, steps: Steps, solution: Solution) -> Program:
    """Each move stands just before the first user that needs it."""
    builder = Builder()
    copies: dict[tuple[int, str], int] = {}

    def copy(step: int, space: str) -> int:
        if (step, space) not in copies:
            source = next(start for start, end in solution.trees[step].moves if end == space)
            copies[step, space] = builder.add("move", [copy(step, source)], space)
        return copies[step, space]

    operands = lambda step: tuple(map(copy, steps[step].node.args, solution.forms[step].takes))
    for k, (node, step) in enumerate(zip(scope.program.nodes, scope.nodes)):
        form, args = solution.forms[step], operands(step)
        if is_control(node):
            bodies = (written(body, steps, solution) for body in scope.bodies[k])
            (node,) = map_bodies(Program((node,), ()), lambda _: next(bodies)).nodes  # noqa: B023
            args = tuple(operands(entry)[0] for entry in steps[step].node.attrs)
        elif node.op == "item" and not args:
            args = (copies[scope.nodes[node.args[0]], steps.memory.main],)
        value = builder.input(node.type) if node.op == "input" else builder.append(node._replace(args=args))
        if node.op not in ("input", "item") and len(results(steps[step].forms, form.takes)) > 1:
            value = builder.add("move", [value], form.gives)  # it moves nothing, and says where the value is made
        copies[step, form.gives] = value
    return builder.finish([operands(step)[0] for step in scope.outputs])


def results(forms: Forms, takes: tuple[str, ...]) -> list[str]:
    return [form.gives for form in forms if form.takes == takes]


def dead_end(steps: Steps, fallback: int, memory: Memory) -> EggjitError:
    """Follows forward where each value can be, to the first user that it cannot reach."""
    fix = "pin it in a space that has a way there, or remove the pin"
    homes: dict[int, set[int]] = {}  # by channel: the forms that are still open
    for step in steps:
        forms = forms_of(step, memory)
        still = homes.setdefault(step.channel, set(range(len(forms))))
        for slot, arg in enumerate(step.node.args):
            starts = sorted({forms_of(steps[arg], memory)[n].gives for n in homes[steps[arg].channel]})
            ends = {n: forms[n].takes[slot] for n in sorted(still)}
            still &= {n for n in still if any(memory.routes.path(s, ends[n]).cost < math.inf for s in starts)}
            if not still:
                where = f"from {' or '.join(starts)} to {' or '.join(dict.fromkeys(ends.values()))}"
                message = f"no moves lead {where}, so {named(steps[arg].node)} cannot reach {user(step)}"
                return error("Y003", message, fix)
    return error("Y003", f"no moves take {named(steps[fallback].node)} to all of its users", fix)


def named(node: Node) -> str:
    how = {"pin": "pinned in", "move": "moved to"}.get(node.op)
    return f"the {node.type} {how} {node.attrs[0]}" if how else f"the {node.type} from `{node.op}`"


def user(step: Step) -> str:
    ends = {ENTER: "a loop or a branch", LEAVE: "the end of its body" if step.depth else "an output"}
    return ends.get(step.node.op, f"`{step.node.op}`")


class Layout(NamedTuple):
    """A placed program that is legal."""

    steps: Steps
    spaces: list[str]
    moves: dict[int, Move]  # by step


def verify(program: Program, memory: Memory) -> Layout:
    """Reads each value's space off the program, without the solver. Raises EggjitError with every fault."""
    steps, spaces, moves, faults = Steps(program, memory), list[str](), dict[int, Move](), list[str]()
    stated = {s.node.args[0]: s.node.attrs[0] for s in reversed(steps) if s.node.op == "move"}
    for k, step in enumerate(steps):
        node, takes = step.node, tuple(spaces[arg] for arg in step.node.args)
        if node.op == "move":
            spaces.append(node.attrs[0])
            if takes[0] != spaces[k]:
                moves[k] = takes[0], spaces[k]
                if moves[k] not in memory.costs:
                    faults.append(f"there is no move from {takes[0]} to {spaces[k]}")
            continue
        forms = forms_of(step, memory)
        allowed = results(forms, takes)
        if step.channel != k:
            allowed = [space for space in allowed if space == spaces[step.channel]]
        if not allowed:
            wanted = [spaces[step.channel]] if step.channel != k else [", ".join(form.takes) for form in forms]
            faults.append(f"{user(step)} takes {' or '.join(dict.fromkeys(wanted))}, not {', '.join(takes)}")
        spaces.append(stated[k] if stated.get(k) in allowed else (allowed or [forms[0].gives])[0])
    if faults:
        raise EggjitError(*(Diagnostic("Y004", fault, "place the program again") for fault in faults))
    return Layout(steps, spaces, moves)
