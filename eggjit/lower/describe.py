"""From the body of a `kernel` op to its description. A `move` stores a value; all else is computed where it is used."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any

from eggjit.ir import OPS, Nest, Node, Program
from eggjit.ir.contraction import neutral
from eggjit.ir.spec import parse_spec
from eggjit.ir.types import KINDS, extremes
from eggjit.lower.axes import SHORT, shared_axes
from eggjit.lower.kernel import Axis, Buffer, Index, Kernel, Position, Stage, Store, Unsupported, Value, axes_of
from eggjit.lower.values import Values

MAX_NODES = 256
MAX_VALUES = 1500
REGISTERS = "registers"  # a move here stores nothing: it only says that the value is rounded as it stands


@lru_cache(maxsize=256)
def describe(body: Program, rows: tuple[tuple[int, ...], ...]) -> Kernel:
    """`rows` gives, for each output, the loops of its nest that are the row axes."""
    if len(body.nodes) > MAX_NODES:
        raise Unsupported(f"it has over {MAX_NODES} nodes")
    return Describer(body, rows).kernel()


def accumulator(dtype: str) -> str:
    return "f32" if dtype in ("f16", "bf16") else dtype


def is_short(nest: Nest) -> bool:
    return math.prod(nest.sizes[nest.rank :]) <= SHORT


def is_multiplication(node: Node) -> bool:
    return node.op in ("mul", "square") or (node.op, node.attrs) == ("integer_pow", (2,))


class Describer(Values):
    def __init__(self, body: Program, rows: tuple[tuple[int, ...], ...]):
        super().__init__(MAX_VALUES)
        self.body, self.row_loops = body, rows
        self.nests: list[Any] = [body.nest(node) for node in body.nodes]
        for node, nest in zip(body.nodes, self.nests):
            if node.op != "input" and (nest is None or "position" in OPS[node.op].tags):
                raise Unsupported(f"`{node.op}` is no map or reduction")
            if not all(0 < size < 2**31 for size in (nest.sizes if nest else node.type.shape)):
                raise Unsupported("an axis is empty, or too long to count in 32 bits")
        self.rows = tuple(Axis(f"i{k}", size) for k, size in enumerate(self.row_sizes()))
        self.axes = shared_axes(body)
        self.uses = Counter(itertools.chain(body.outputs, *(node.args for node in body.nodes)))
        self.inputs = tuple(Buffer(f"x{k}", kind) for k, kind in enumerate(body.input_types))
        self.scratch: dict[tuple[int, tuple[Axis | None, ...]], Buffer] = {}
        self.stages: list[Stage] = []
        self.expanded: dict[tuple[int, Index], Value] = {}

    def row_sizes(self) -> tuple[int, ...]:
        found = set()
        for k, loops in zip(self.body.outputs, self.row_loops):
            sizes = self.nests[k].sizes if self.nests[k] else ()
            if not loops or len(set(loops)) < len(loops) or max(loops) >= len(sizes):
                raise Unsupported(f"{loops} are not loops of an output")
            found.add(tuple(sizes[loop] for loop in loops))
        if len(found) != 1:
            raise Unsupported("the outputs' rows differ in size")
        return found.pop()

    def kernel(self) -> Kernel:
        outputs = tuple(Buffer(f"y{k}", kind) for k, kind in enumerate(self.body.output_types))
        for k, loops, buffer in zip(self.body.outputs, self.row_loops, outputs):
            self.write(k, buffer, dict(zip(loops, self.rows)))
        return Kernel(self.rows, self.inputs, outputs, tuple(self.scratch.values()), tuple(merged(self.stages)))

    def write(self, k: int, buffer: Buffer, rows: dict[int, Axis]) -> None:
        """Adds the stage that fills `buffer` with node k."""
        nest = self.nests[k] or Nest(buffer.type.shape, len(buffer.type.shape), ())
        loops = [rows.get(loop) or self.axes[k, loop] for loop in range(len(nest.sizes))]
        folds = not is_short(nest) or any(loop >= nest.rank for loop in rows)
        choices: list[Sequence[Position]] = [[axis] for axis in loops[: nest.rank]]
        for dim in reversed(range(nest.rank)):
            if dim not in rows and nest.sizes[dim] * math.prod(map(len, choices)) <= SHORT + 1:
                choices[dim] = range(nest.sizes[dim])
        reduced = tuple(loops[nest.rank :]) if folds else ()
        reducer = OPS[self.body.nodes[k].op].reducer
        stores = tuple(
            Store(buffer, index, self.term(k, index + reduced), reducer)
            if folds
            else Store(buffer, index, self.expand(k, index))
            for index in itertools.product(*choices)
        )
        axes = dict.fromkeys(a for a in (*self.rows, *stores[0].index, *reduced) if isinstance(a, Axis))
        self.stages.append(Stage(tuple(axes), frozenset(reduced), stores))

    def expand(self, k: int, index: Index) -> Value:
        """One element of node k."""
        index = tuple(0 if isinstance(p, Axis) and p.size == 1 else p for p in index)  # as a view would spell it
        if (k, index) not in self.expanded:
            self.expanded[k, index] = self.element(k, index)
        return self.expanded[k, index]

    def element(self, k: int, index: Index) -> Value:
        op, args, attrs, kind = self.body.nodes[k]
        if op == "input":
            return self.load(self.inputs[k], index)
        if op == "full":
            return self.constant(attrs[0], kind.dtype)
        if op == "iota":
            return self.convert(self.position(index[0]), kind.dtype)
        if op == "move" and attrs[0] != REGISTERS:
            return self.load(self.stored(k, index), index)
        if OPS[op].reducer:
            return self.convert(self.reduction(k, index), kind.dtype)
        if op == "add" and (mul := next(filter(self.is_private_mul, args), None)) is not None:
            addend = self.expand(args[args[0] == mul], index)
            return self.value("fma", kind.dtype, [*self.factors(mul, index), addend])
        operands = self.operands(k, index)
        if op == "concatenate":
            return self.choose(index[attrs[0]], dict(enumerate(operands[:-1])), operands[-1])
        if op == "pad":
            for at, (low, high) in zip(index, attrs[0]):
                operands[0] = self.choose(at, {low: operands[0]}, operands[1]) if low or high else operands[0]
            return operands[0]
        if op == "one_hot":
            wide = "i32" if operands[0].dtype in ("i8", "u8", "i16", "u16") else operands[0].dtype
            return self.value("eq", "bool", [self.convert(x, wide) for x in (operands[0], self.position(index[-1]))])
        return operands[0] if op in ("view", "move", "pin", "gather") else self.value(op, kind.dtype, operands, *attrs)

    def operands(self, k: int, loops: Index) -> list[Value]:
        """The operands of node k at one point of its nest. Indices come after what they address."""
        args, values = self.body.nodes[k].args, dict[int, Value]()
        for slot, reads in reversed(list(enumerate(self.nests[k].reads))):
            index = [0 if r is None else loops[r] if r >= 0 else values[~r] for r in reads]
            for dim, size in enumerate(self.body.nodes[args[slot]].type.shape):
                index[dim] = self.clamped(index[dim], size) if (reads[dim] or 0) < 0 else index[dim]
            values[slot] = self.expand(args[slot], tuple(index))
        return [values[slot] for slot in range(len(args))]

    def choose(self, at: Position, cases: dict[int, Value], otherwise: Value) -> Value:
        if isinstance(at, int):
            return cases.get(at, otherwise)
        for position, value in cases.items():
            is_here = self.value("eq", "bool", [self.position(at), self.position(position)])
            otherwise = self.value("select", value.dtype, [is_here, value, otherwise])
        return otherwise

    def is_private_mul(self, k: int) -> bool:
        """Whether node k may fuse with its one user. No one else then sees it rounded another way."""
        node = self.body.nodes[k]
        return is_multiplication(node) and self.uses[k] == 1 and node.type.dtype in ("f32", "f64")

    def factors(self, k: int, loops: Index) -> list[Value]:
        """The two of a product or a square."""
        return (self.operands(k, loops) * 2)[:2]

    def term(self, k: int, loops: Index) -> Value:
        """What a reduction folds, at one point of its nest."""
        op, args, attrs, kind = self.body.nodes[k]
        wide, precision = accumulator(kind.dtype), "highest"
        if OPS[op].reducer == "add" and len(args) == 1 and self.is_private_mul(args[0]):
            factors = self.factors(args[0], tuple(loops[r] for r in self.nests[k].reads[0]))
        else:
            factors = self.operands(k, loops)
            precision = parse_spec(attrs[0]).precision if op == "einsum" else precision
        if len(factors) == 1:
            return self.convert(factors[0], wide)
        multiply = lambda a, b: self.value("mul", wide, [self.convert(a, wide), self.convert(b, wide)])
        if len(factors) > 2:
            factors = [reduce(multiply, factors[:-1]), self.convert(factors[-1], wide)]
        return self.value("product", wide, factors, precision)

    def reduction(self, k: int, index: Index) -> Value:
        nest, reducer = self.nests[k], OPS[self.body.nodes[k].op].reducer
        assert reducer
        if not is_short(nest):
            own = (self.axes[k, loop] for loop in range(nest.rank, len(nest.sizes)))
            bound = tuple(Axis(f"{a.name}_{k}", a.size) if a in axes_of(index) else a for a in own)
            term = self.term(k, index + bound)
            return self.value("reduce", term.dtype, [term], reducer, bound)
        terms = [self.term(k, index + point) for point in itertools.product(*map(range, nest.sizes[nest.rank :]))]
        factors = lambda product: [self.convert(x, product.dtype) for x in product.args]
        total = self.value("mul", terms[0].dtype, factors(terms[0])) if terms[0].op == "product" else terms[0]
        is_square = total.op == "mul" and total.args[0] is total.args[1]
        if reducer == "add" and nest.rank < len(nest.sizes) and KINDS[total.dtype] == "f" and not is_square:
            # A sum starts from +0, which shows if every term is -0.
            total, terms = self.constant(neutral(reducer, total.dtype), total.dtype), [total, *terms]
        for term in terms[1:]:
            op, args = ("fma", [*factors(term), total]) if term.op == "product" else (reducer, [total, term])
            total = self.value(op, total.dtype, args)
        return total

    def stored(self, k: int, index: Index) -> Buffer:
        rows = tuple(p if isinstance(p, Axis) and p in self.rows else None for p in index)
        if (k, rows) not in self.scratch:
            node = self.body.nodes[k]
            buffer = self.scratch[k, rows] = Buffer(f"s{len(self.scratch)}", node.type, node.attrs[0], rows)
            self.write(node.args[0], buffer, {dim: axis for dim, axis in enumerate(rows) if axis})
        return self.scratch[k, rows]

    def clamped(self, at: Any, size: int) -> Value:
        for op, bound in (("maximum", 0), ("minimum", min(size - 1, extremes(at.dtype)[1]))):
            at = self.value(op, at.dtype, [at, self.constant(bound, at.dtype)])
        return self.convert(at, "i32")


def merged(stages: Iterable[Stage]) -> list[Stage]:
    """Moves each stage's stores into the earliest pass over the same data that can take them."""
    passes: list[Stage] = []
    writers: dict[Buffer, int] = {}
    for stage in stages:
        loads = [value for value in stage.values if value.op == "load" and value.attrs[0] in writers]
        first = max((writers[load.attrs[0]] for load in loads), default=0)
        at = next((k for k in range(first, len(passes)) if can_share(passes[k], stage, loads)), len(passes))
        if at == len(passes):
            passes.append(stage)
        else:
            passes[at] = Stage(passes[at].axes, passes[at].reduced | stage.reduced, passes[at].stores + stage.stores)
        writers[stage.stores[0].buffer] = at
    return passes


def can_share(host: Stage, guest: Stage, loads: list[Value]) -> bool:
    axes = set(host.axes)
    if axes != set(guest.axes) or (host.reduced and guest.reduced and host.reduced != guest.reduced):
        return False
    written = {store.buffer for store in host.stores}
    at_hand = {(store.buffer, store.index) for store in host.stores if not store.combine}
    forwarded = [load for load in loads if load.attrs[0] in written]
    if any(load.attrs not in at_hand for load in forwarded):
        return False
    # Two matrix products have nothing to share, and would halve each other's register tile.
    return bool(forwarded) or any(value.axes == axes for value in set(host.values).intersection(guest.values))
