"""A Program as a JAX function: its source, and how its arguments and results nest."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
from jax.extend import core

from eggjit import compat
from eggjit.diagnostics import error
from eggjit.ir import Program, lower
from eggjit.ir.foreign import abstract
from eggjit.ir.program import Origin, require_program, without_kernels
from eggjit.ir.types import enough_bits


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """The place of a static argument in a program's pytree. It tells 1 from 1.0 and True."""

    value: Any
    kind: type = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", type(self.value))


def is_static(node: Any) -> bool:
    return isinstance(node, Static)


def flatten(tree: Any, is_leaf: Any = None) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, for a type checker that cannot see a PyTreeDef's methods."""
    return jax.tree.flatten(tree, is_leaf)


def origin_of(program: Program) -> Origin:
    require_program(program)
    return program.origin or ops_as_origin(program)


def ops_as_origin(program: Program, refusal: tuple[str, str] | None = None) -> Origin:
    """For a program with no source. `refusal` is the message and the fix for an attempt to differentiate it."""

    def refuse(*_: Any) -> Any:
        assert refusal
        raise error("M002", *refusal)

    function: Any = lambda *leaves: lower(without_kernels(program), leaves)
    if refusal:
        function = jax.custom_jvp(function)
        function.defjvp(refuse)
    results = 0 if len(program.outputs) == 1 else (0,) * len(program.outputs)
    return Origin(function, jax.tree.structure(((0,) * len(program.input_types), {})), jax.tree.structure(results))


def with_origin(program: Program, origin: Origin) -> Program:
    """The program, called as `origin` says. Static arguments are checked, and kept from JAX."""
    template = origin.in_tree.unflatten([0] * origin.in_tree.num_leaves)
    has_statics = any(map(is_static, jax.tree.leaves(template, is_static)))
    return replace(program, origin=origin._replace(prepare=partial(hide_statics, template) if has_statics else None))


def hide_statics(template: Any, arguments: Any) -> Any:
    leaves, tree = flatten(template, is_static)
    try:
        given = tree.flatten_up_to(arguments)
    except ValueError:
        raise error("P010", "the arguments do not nest as they did in tracing", "pass static ones too") from None
    for wanted, value in zip(leaves, given):
        if is_static(wanted) and not (type(value) is wanted.kind and (value is wanted.value or value == wanted.value)):
            message = f"the program was traced with the static argument {wanted.value!r:.60}, not {value!r:.60}"
            raise error("M003", message, "specialize the function again for that value")
    return tree.unflatten([wanted if is_static(wanted) else value for wanted, value in zip(leaves, given)])


def wide_enough(program: Program) -> Any:
    return enough_bits(node.type for node in program.walk())


def source_jaxpr(program: Program) -> Any:
    with wide_enough(program):
        return jax.make_jaxpr(lambda *leaves: origin_of(program).function(*leaves))(*map(abstract, program.input_types))


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, with those of nested jaxprs."""
    for equation in compat.opened(jaxpr)[0].eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)
