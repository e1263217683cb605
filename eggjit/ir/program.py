"""Programs: immutable lists of typed nodes."""

import hashlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from eggjit.diagnostics import error
from eggjit.ir.layout import Data
from eggjit.ir.op import OPS, Nest, infer
from eggjit.ir.types import DTYPES, Type, enough_bits, scalar, type_of

Key = TypeVar("Key")


class Node(NamedTuple):
    """An op applied to earlier nodes, named by position. An input has the op "input"."""

    op: str
    args: tuple[int, ...]
    attrs: tuple[Any, ...]
    type: Type

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for equal nodes, which `==` on floats is not: it joins 0.0 with -0.0 and splits NaNs."""
        return (repr(self.attrs[0]), self.type) if self.op == "full" else self

    @property
    def bodies(self) -> list["Program"]:
        return [body for attr in self.attrs for body in programs_in(attr)]


class Origin(NamedTuple):
    """The traced function behind a program. Derivatives come from it, so that custom ones keep their meaning."""

    function: Callable[..., Sequence[Any]]
    in_tree: Any
    out_tree: Any
    prepare: Callable[[Any], Any] | None = None  # takes static arguments out of (args, kwargs)


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Build one with `Builder`, `eggjit.trace` or `eggjit.parse`, which all check types.

    Inputs come first. The nodes in `effects` run in that order, whether or not an output needs them.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    effects: tuple[int, ...] = ()
    origin: Origin | None = field(default=None)

    @cached_property
    def input_types(self) -> tuple[Type, ...]:
        return tuple(node.type for node in self.nodes if node.op == "input")

    @property
    def output_types(self) -> tuple[Type, ...]:
        return tuple(self.nodes[k].type for k in self.outputs)

    @cached_property
    def waits_for(self) -> dict[int, tuple[int]]:
        """For each effect but the first, the one before it."""
        return {k: (earlier,) for earlier, k in pairwise(self.effects)}

    def operand_types(self, node: Node) -> list[Type]:
        return [self.nodes[k].type for k in node.args]

    def nest(self, node: Node) -> Nest | None:
        describe = OPS[node.op].nest
        return describe(self.operand_types(node), *node.attrs) if describe else None

    def walk(self) -> Iterator[Node]:
        """Every node, with those of nested programs."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    @cached_property
    def fingerprint(self) -> str:
        """SHA-256 over every op, type, attribute and constant, but not over the order of independent nodes."""
        digest = lambda *parts: hashlib.sha256(repr(parts).encode()).hexdigest()
        refer = lambda attr: attr.fingerprint if isinstance(attr, Program) else attr.digest
        hashes: list[str] = []
        turn = {k: count for count, k in enumerate(self.effects)}
        for k, (op, args, attrs, kind) in enumerate(self.nodes):
            hashes.append(digest(op, [hashes[a] for a in args], attribute_text(attrs, refer), str(kind), turn.get(k)))
        return digest(
            hashes[: len(self.input_types)], *([hashes[k] for k in ks] for ks in (self.outputs, self.effects))
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return f"<Program {self.fingerprint[:12]}, {len(self.nodes)} nodes>"

    def __str__(self) -> str:
        return program_text(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the program, as it stands, in one XLA executable."""
        if self.origin and self.origin.prepare:
            args, kwargs = self.origin.prepare((args, kwargs))
        return self._compiled(*args, **kwargs)

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        run: Any = lambda *leaves: lower_portably(self, leaves)
        if origin := self.origin:
            run = jax.custom_jvp(run)
            run.defjvp(lambda primals, tangents: jax.jvp(lambda *x: list(origin.function(*x)), primals, tangents))

        def program(*args: Any, **kwargs: Any) -> Any:
            leaves, tree = jax.tree.flatten((args, kwargs))
            if (types := tuple(map(type_of, leaves))) != self.input_types or (origin and tree != origin.in_tree):
                wanted, given = (", ".join(map(str, ts)) for ts in (self.input_types, types))
                fix = "pass arrays of those types, nested as when it was traced; 64-bit types need jax_enable_x64"
                raise error("P010", f"the program takes ({wanted}), and was given ({given})", fix)
            results = run(*leaves)
            if origin:
                return origin.out_tree.unflatten(results)
            return results[0] if len(results) == 1 else tuple(results)

        return jax.jit(program)


def programs_in(attr: Any) -> Iterator[Program]:
    if isinstance(attr, Program):
        yield attr
    elif type(attr) is tuple:
        for item in attr:
            yield from programs_in(item)


def attribute_text(attr: Any, refer: Callable[[Program | Data], str]) -> str:
    if isinstance(attr, Program | Data):
        return refer(attr)
    if type(attr) is tuple:
        return f"({', '.join(attribute_text(item, refer) for item in attr)}{',' * (len(attr) == 1)})"
    if isinstance(attr, complex):
        return f"complex({attr.real!r}, {attr.imag!r})"
    return str(attr) if isinstance(attr, Type) else repr(attr)


def program_text(main: Program) -> str:
    names: dict[Program, str] = {}
    definitions: list[str] = []

    def refer(attr: Program | Data) -> str:
        if isinstance(attr, Program) and attr not in names:
            text = definition(attr)
            names[attr] = f"body{len(names)}"
            definitions.append(f"def {names[attr]}{text}")
        return names[attr] if isinstance(attr, Program) else repr(attr)

    def definition(program: Program) -> str:
        count = len(program.input_types)
        name = lambda k: f"x{k}" if k < count else f"v{k - count}"
        lines = [f"({', '.join(f'{name(k)}: {t}' for k, t in enumerate(program.input_types))}):"]
        for k, (op, args, attrs, kind) in list(enumerate(program.nodes))[count:]:
            shown = attrs[:-1] if "type" in OPS[op].attrs else attrs  # the line gives the type already
            arguments = [*map(name, args), *(attribute_text(attr, refer) for attr in shown)]
            lines.append(f"    {name(k)}: {kind} = {op}({', '.join(arguments)})")
        return "\n".join([*lines, f"    return {', '.join(map(name, program.outputs)) or '()'}\n"])

    text = definition(main)
    return "\n".join([*definitions, f"def main{text}"])


def has_effects(node: Node) -> bool:
    return node.attrs[-2] if node.op == "primitive" else any(body.effects for body in node.bodies)


class Builder:
    """Checks each node as it is added, and shares equal ones."""

    def __init__(self, input_types: Iterable[Type] = ()):
        self.nodes: list[Node] = []
        self.inputs: list[int] = []
        self.effects: list[int] = []
        self.known: dict[Any, int] = {}
        for kind in input_types:
            self.input(kind)

    def input(self, kind: Type) -> int:
        self.inputs.append(self.append(Node("input", (), (len(self.inputs), kind), kind)))
        return self.inputs[-1]

    def type(self, value: int) -> Type:
        return self.nodes[value].type

    def add(self, op: str, args: Sequence[int], *attrs: Any) -> int:
        types = [self.nodes[k].type for k in args]
        node = Node(op, tuple(args), attrs, infer(op, types, attrs))
        is_identity = OPS[op].is_identity
        return args[0] if is_identity and is_identity(types, *attrs) else self.append(node)

    def append(self, node: Node) -> int:
        """Adds a node whose types are known to be right."""
        if "any_type" in OPS[node.op].tags and has_effects(node):
            self.effects.append(len(self.nodes))
        elif (known := self.known.setdefault(node.key, len(self.nodes))) < len(self.nodes):
            return known
        self.nodes.append(node)
        return len(self.nodes) - 1

    def full(self, value: Any, kind: Type) -> int:
        return self.add("full", (), scalar(value, kind.dtype), kind.shape, kind.dtype)

    def items(self, value: int) -> list[int]:
        return [self.add("item", [value], k) for k in range(len(self.type(value).parts))]

    def inline(self, program: Program, args: Sequence[int]) -> list[int]:
        values = list(args)
        for node in program.nodes[len(args) :]:
            values.append(self.add(node.op, [values[k] for k in node.args], *node.attrs))
        return [values[k] for k in program.outputs]

    def finish(self, outputs: Sequence[int]) -> Program:
        """The program, without the nodes that nothing needs."""
        live = {*self.inputs, *outputs, *self.effects}
        for k in reversed(range(len(self.nodes))):
            if k in live:
                live.update(self.nodes[k].args)
        position = {old: new for new, old in enumerate(self.inputs + sorted(live.difference(self.inputs)))}
        renamed = lambda values: tuple(position[k] for k in values)
        nodes = tuple(Node(n.op, renamed(n.args), n.attrs, n.type) for n in map(self.nodes.__getitem__, position))
        return Program(nodes, renamed(outputs), renamed(self.effects))


def operands_first(roots: Sequence[Key], needs: Callable[[Key], Sequence[Key]], done: Container[Key]) -> Iterator[Key]:
    """The roots in turn, each after what it needs. The caller adds to `done` what it is given."""
    stack = list(reversed(roots))
    while stack:
        if stack[-1] in done:
            stack.pop()
        elif pending := [key for key in needs(stack[-1]) if key not in done]:
            stack += pending
        else:
            yield stack.pop()


def changed_bodies(node: Node, change: Callable[[Program], Program]) -> Node:
    """The node, with each body changed if it is a loop or a branch."""

    def changed(attr: Any) -> Any:
        return change(attr) if isinstance(attr, Program) else tuple(map(changed, attr)) if type(attr) is tuple else attr

    return node._replace(attrs=changed(node.attrs)) if "control" in OPS[node.op].tags else node


def map_bodies(program: Program, change: Callable[[Program], Program]) -> Program:
    return replace(program, nodes=tuple(changed_bodies(node, change) for node in program.nodes))


def without_kernels(program: Program, keep: Container[Program] = ()) -> Program:
    """Inlines each kernel, unless its body is in `keep`."""
    builder = Builder(program.input_types)
    values: list[Any] = list(builder.inputs)
    for op, args, attrs, _ in map_bodies(program, lambda body: without_kernels(body, keep)).nodes[len(values) :]:
        operands = [values[k] for k in args]
        if op == "kernel" and attrs[0] not in keep:
            values.append(builder.inline(attrs[0], operands))
        elif op == "item" and isinstance(operands[0], list):
            values.append(operands[0][attrs[0]])
        else:
            values.append(builder.add(op, operands, *attrs))
    return builder.finish([values[k] for k in program.outputs])


def without_moves(program: Program) -> Program:
    """Moves are the optimizer's own choice for one target. Pins stay."""
    if not any(node.op == "move" for node in program.walk()):
        return program
    builder = Builder(program.input_types)
    values = list(builder.inputs)
    for node in map_bodies(program, without_moves).nodes[len(values) :]:
        args = tuple(values[k] for k in node.args)
        values.append(args[0] if node.op == "move" else builder.append(node._replace(args=args)))
    return builder.finish([values[k] for k in program.outputs])


def evaluate(program: Program, args: Sequence[Any]) -> list[Any]:
    """The reference interpreter: op by op in NumPy, each result rounded once."""
    values = [x if t.kind == "?" else np.asarray(x) for x, t in zip(args, program.input_types, strict=True)]
    with np.errstate(all="ignore"):
        for op, operands, attrs, kind in program.nodes[len(values) :]:
            result = OPS[op].evaluate([values[k] for k in operands], *attrs)
            values.append(result if kind.kind == "?" else np.asarray(result))
    return [values[k] for k in program.outputs]


def lower(program: Program, args: Sequence[Any]) -> list[Any]:
    """Runs the program on JAX arrays or tracers."""
    nodes, values = program.nodes, list(args)
    converted_from = lambda k: nodes[nodes[k].args[0]].type.dtype if nodes[k].op == "convert" else None
    with enough_bits(node.type for node in nodes):
        for op, operands, attrs, kind in nodes[len(values) :]:
            if op == "einsum" and (kind.dtype, *set(map(converted_from, operands))) in MIXED_PRODUCTS:
                attrs, operands = (*attrs, DTYPES[kind.dtype]), tuple(nodes[k].args[0] for k in operands)
            values.append(OPS[op].lower([values[k] for k in operands], *attrs))
    return [values[k] for k in program.outputs]


# Matrix units take these narrow operands as they are, and sum in the wide type.
MIXED_PRODUCTS = {("f32", "bf16"), ("f32", "f16"), ("i32", "i8")}


def lower_portably(program: Program, args: Sequence[Any]) -> list[Any]:
    """Kernels run on the platform that they were made for. Anywhere else XLA runs their bodies."""
    platforms = {node.attrs[1].partition(":")[0] for node in program.walk() if node.op == "kernel"}
    native, plain = (lambda *xs: lower(program, xs)), (lambda *xs: lower(without_kernels(program), xs))
    if len(platforms) != 1:
        return (plain if platforms else native)(*args)
    return jax.lax.platform_dependent(*args, default=plain, **{platforms.pop(): native})


def require_program(given: Any) -> None:
    if not isinstance(given, Program):
        fix = "make one with eggjit.trace(f)(*example_args) or eggjit.parse(text)"
        raise error("M001", f"expected a Program, not {given!r:.60}", fix)
