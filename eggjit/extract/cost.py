"""A roofline model of XLA. Every figure here is an estimate, in seconds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from eggjit.ir import DTYPES, OPS, Node, Program, Type
from eggjit.ir.contraction import is_batch_of_vectors, is_matrix_product
from eggjit.ir.control import trips
from eggjit.ir.spec import parse_spec
from eggjit.lower import scheduled
from eggjit.lower.kernel import Schedule
from eggjit.targets import Target

CHEAP_WORK = 8  # XLA repeats a map up to this dear for each user, and stores a dearer one
SCALAR = 10  # times slower than a loop in vectors
WIDENING = 2  # times slower in 16 bits, on a machine with no arithmetic in them
HUGE = 2  # last-level caches
HOLDING = 3  # passes through memory
FUSED_SHARE = 0.1  # of its traffic that an op is charged when it is taken to be fused


class Demand(NamedTuple):
    """What one op asks of the machine."""

    operations: float
    seconds: float  # for those, in XLA
    reads: tuple[float, ...]  # bytes of each operand


def multiplies_matrices(node: Node) -> bool:
    return node.op == "einsum" and is_matrix_product(parse_spec(node.attrs[0]))


def takes_diagonal(node: Node) -> bool:
    return node.op == "einsum" and any(len(set(labels)) < len(labels) for labels in parse_spec(node.attrs[0]).inputs)


def is_map(node: Node) -> bool:
    """Whether XLA can compute each element where it is used."""
    if node.op == "einsum":
        return not parse_spec(node.attrs[0]).summed
    return node.op in ("pad", "concatenate", "one_hot") or bool(OPS[node.op].tags & {"elementwise", "sparse", "free"})


def operations(node: Node, operands: Sequence[Type]) -> float:
    op = OPS[node.op]
    if op.flops:
        return op.flops(operands, *node.attrs)
    if "elementwise" in op.tags:
        return node.type.size * op.work
    nest = op.nest(operands, *node.attrs) if op.nest and op.work else None
    return math.prod(nest.sizes) * op.work * (len(operands) if node.op == "einsum" else 1) if nest else 0.0


def demand(node: Node, operands: Sequence[Type], target: Target) -> Demand:
    op, kind = OPS[node.op], operands[-1] if operands and "elementwise" in OPS[node.op].tags else node.type
    reads = tuple(min(t.bytes, node.type.bytes) if "sparse" in op.tags else t.bytes for t in operands)
    width = max(1, DTYPES[kind.dtype].itemsize / 4) * (1 + (kind.kind == "c")) if kind.dtype in DTYPES else 1
    if not multiplies_matrices(node):
        is_by_element = node.op == "gather" and parse_spec(node.attrs[0]).inputs[0][-1].isdigit()
        rate = target.matmul_rate / 2 if op.flops else target.xla_map_rate / (SCALAR if is_by_element else 1)
        if kind.dtype in ("f16", "bf16") and target.half_matmul_rate < target.matmul_rate:
            rate /= WIDENING
    elif kind.kind in "iu" or is_batch_of_vectors(parse_spec(node.attrs[0])):
        rate = target.xla_map_rate / 4
    elif width > 1 or parse_spec(node.attrs[0]).precision:  # no matrix unit takes these
        rate = min(target.matmul_rate, 2 * target.map_rate)
    else:
        rate = target.half_matmul_rate if kind.dtype in ("f16", "bf16") else target.matmul_rate
    count = operations(node, operands)
    return Demand(count, count * width / rate, reads)


def holding(kind: Type, target: Target) -> float:
    """The price of room for a very large array. On a CPU its pages are mapped anew at each call."""
    cache = target.space("last_level")
    is_huge = cache and kind.bytes >= HUGE * cache.bytes * target.cores
    return HOLDING * target.traffic(kind.bytes) if is_huge else 0.0


def additive_costs(node: Node, inputs: Sequence[Node], target: Target) -> tuple[float, float]:
    """What a node costs whatever is around it: as XLA would run it, and if fusion hid nearly all its traffic."""
    op, stored = OPS[node.op], lambda kind: target.traffic(kind.bytes) + holding(kind, target)
    can_fuse = op.nest is not None and "position" not in op.tags and not takes_diagonal(node)
    exposed = 0.0 if can_fuse else sum(stored(each.type) for each in inputs if each.op != "input")
    if "free" in op.tags:
        return target.launch / 100, target.launch / 100 + exposed * (node.op == "reshape")
    _, compute, reads = demand(node, [each.type for each in inputs], target)
    traffic = stored(node.type) + sum(map(target.traffic, () if is_map(node) else reads))
    alone = compute + target.launch / (4 if is_map(node) else 1)
    return alone + traffic, alone + exposed + traffic * (FUSED_SHARE if can_fuse else 1)


class Estimate(NamedTuple):
    seconds: float = 0.0
    operations: float = 0.0
    traffic: float = 0.0  # bytes


def stored_by_xla(program: Program, target: Target) -> list[bool]:
    users: list[list[Node]] = [[] for _ in program.nodes]
    stored = [not is_map(node) or node.op in ("input", "item", "constant", "captured") for node in program.nodes]
    for k in program.outputs:
        stored[k] = True
    for k, node in reversed(list(enumerate(program.nodes))):
        fuses = lambda user: (
            is_map(user)
            or (target.xla_fuses_reductions and bool(OPS[user.op].reducer) and not multiplies_matrices(user))
        )
        is_dear = OPS[node.op].work > CHEAP_WORK and len(users[k]) > 1
        stored[k] = stored[k] or is_dear or not all(map(fuses, users[k]))
        # A library takes a transposed or reshaped operand as it lies.
        is_relabelled = node.op in ("view", "reshape") and program.nodes[node.args[0]].type.size == node.type.size
        if is_relabelled and k not in program.outputs:
            stored[k] = False
        for arg in set(node.args):
            users[arg] += users[k][:8] if is_relabelled and k not in program.outputs else [node]
    return stored


def node_estimates(program: Program, target: Target) -> list[Estimate]:
    """Each node's share of the program, as XLA would run it. A kernel is priced by its back end."""
    stored, estimates = stored_by_xla(program, target), []
    for k, node in enumerate(program.nodes):
        if "control" in OPS[node.op].tags:
            estimates.append(total([estimate(body, target) for body in node.bodies], trips(node)))
        elif node.op == "kernel":
            schedule = scheduled(node.attrs[0], node.attrs[2], target, False)
            body = node.attrs[0]
            estimates.append(estimate(body, target) if isinstance(schedule, str) else kernel_estimate(body, schedule))
        elif node.op in ("input", "item", "constant", "captured"):
            is_made = node.op == "item" and program.nodes[node.args[0]].op == "kernel"
            estimates.append(Estimate(holding(node.type, target) * is_made))
        else:
            work, compute, reads = demand(node, program.operand_types(node), target)
            sizes = [*(size for arg, size in dict(zip(node.args, reads)).items() if stored[arg])]
            sizes += [node.type.bytes] * stored[k]
            memory = sum(map(target.traffic, sizes))
            seconds = max(compute, memory) if multiplies_matrices(node) else compute + memory
            seconds += holding(node.type, target) * stored[k]
            estimates.append(Estimate(seconds + target.launch * (stored[k] or 1e-3), work, sum(sizes)))
    return estimates


def kernel_estimate(body: Program, schedule: Schedule) -> Estimate:
    work = sum(operations(node, body.operand_types(node)) for node in body.nodes)
    return Estimate(schedule.seconds, work, sum(t.bytes for t in body.input_types + body.output_types))


def total(estimates: Sequence[Estimate], times: float = 1) -> Estimate:
    return Estimate(*(times * math.fsum(column) for column in zip(*estimates)))


def estimate(program: Program, target: Target) -> Estimate:
    return total(node_estimates(program, target))
