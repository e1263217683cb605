"""The op `primitive`: a JAX primitive that eggjit does not model and hands to XLA unchanged."""

import contextlib
import enum
import uuid
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar

import jax
import numpy as np
from jax.extend import core

from eggjit import compat
from eggjit.diagnostics import error
from eggjit.ir.op import IllTyped, define, is_bool, is_text, require, tuple_with
from eggjit.ir.program import Program, lower
from eggjit.ir.types import DTYPES, Type, enough_bits, tuple_of, type_of

OPAQUE = "opaque"  # the name of a numbered equation that `jit` keeps outside the program


class Host:
    """A parameter with no text form, such as a callback. Its name means something only while it is alive."""

    alive: ClassVar["weakref.WeakValueDictionary[str | int, Host]"] = weakref.WeakValueDictionary()

    def __init__(self, value: Any):
        self.value, self.name = value, f"{type(value).__name__}-{uuid.uuid4().hex[:16]}"
        Host.alive[self.name] = Host.alive[id(value)] = self

    def __repr__(self) -> str:
        return f"host({self.name!r})"


def host(value: Any) -> Host:
    return Host.alive.get(id(value)) or Host(value)


def holds_host(attr: Any) -> bool:
    if isinstance(attr, Program):
        return any(holds_host(node.attrs) for node in attr.nodes)
    return isinstance(attr, Host) or (type(attr) is tuple and any(map(holds_host, attr)))


@cache
def public(base: type) -> dict[str, Any]:
    """JAX's public primitives, enums or named tuples, by name."""
    members = [member for module in compat.primitive_modules() for member in vars(module).values()]
    if base is core.Primitive:
        return {member.name: member for member in members if isinstance(member, base)}
    return {member.__name__: member for member in members if isinstance(member, type) and issubclass(member, base)}


def encode(value: Any, as_program: Callable[[Any], Program | None]) -> Any:
    """A parameter as plain data. Anything but a scalar becomes a tuple that starts with its kind."""
    name = type(value).__name__
    if isinstance(value, enum.Enum):
        return ("enum", name, value.name) if public(enum.Enum).get(name) is type(value) else host(value)
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, np.integer):
        return int(value)
    if type(value) is float:
        return ("float", repr(value))
    if isinstance(value, np.dtype) and name != "VoidDType":
        return ("dtype", value.name)
    if (special := compat.name_of_singleton(value)) is not None:
        return ("jax", special)
    if type(value) in (tuple, list) or public(tuple).get(name) is type(value):
        return (name, *(encode(item, as_program) for item in value))
    if program := as_program(value):
        return ("closed_jaxpr" if isinstance(value, core.ClosedJaxpr) else "jaxpr", program)
    return host(value)


def decode(value: Any) -> Any:
    match value:
        case Host():
            return value.value
        case None | bool() | int() | str():
            return value
        case ("enum", str(kind), str(name)) if name in getattr(public(enum.Enum).get(kind), "__members__", ()):
            return public(enum.Enum)[kind][name]
        case ("float", str(text)):
            return float(text)
        case ("dtype", str(name)):
            return np.dtype(name)
        case ("tuple" | "list" as kind, *items):
            return (tuple if kind == "tuple" else list)(map(decode, items))
        case ("jax", str(name)) if name in compat.singletons():
            return compat.singletons()[name]
        case ("jaxpr" | "closed_jaxpr" as kind, Program() as body):
            closed = jax.make_jaxpr(lambda *xs: lower(body, xs))(*map(abstract, body.input_types))
            return closed if kind == "closed_jaxpr" else closed.jaxpr
        case (str(kind), *items) if kind in public(tuple):
            return public(tuple)[kind](*map(decode, items))
    raise IllTyped(f"{value!r:.60} is not a parameter")


def abstract(kind: Type) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(kind.shape, DTYPES.get(kind.dtype) or compat.other_dtype(kind.dtype))


def primitive_named(name: str | Host) -> core.Primitive:
    require(isinstance(name, Host) or name in public(core.Primitive), f"JAX has no primitive {name!r}")
    return name.value if isinstance(name, Host) else public(core.Primitive)[name]


def bind(xs: Sequence[Any], name: str | Host, params: Any, effectful: bool, result: Type) -> Any:
    """The parameter "context" is not the primitive's own: it holds the settings that it was traced under."""
    if isinstance(name, Host) and not isinstance(name.value, core.Primitive):
        return name.value(*xs)  # a function that staging has put in
    if name == OPAQUE:
        raise error(
            "P008", "this program runs only inside the `jit` that made it", "use eggjit.trace to get a whole one"
        )
    primitive, values = primitive_named(name), {key: decode(value) for key, value in params}
    context = values.pop("context", None)
    with context.manager if context else contextlib.nullcontext():
        return primitive.bind(*xs, **primitive.get_bind_params(values))


def evaluate(xs: Sequence[Any], *attrs: Any) -> Any:
    with enough_bits([attrs[-1], *(type_of(x) for x in xs if isinstance(x, np.ndarray))]):
        return bind([jax.numpy.asarray(x) if isinstance(x, np.ndarray) else x for x in xs], *attrs)


def check(types: Sequence[Type], *attrs: Any) -> None:
    """Asks JAX whether a primitive read from text takes these operands and gives the stated type."""
    if attrs[0] == OPAQUE:
        return
    try:
        with enough_bits([attrs[-1], *types]):
            results = jax.eval_shape(lambda *xs: bind(xs, *attrs), *map(abstract, types))
    except Exception as problem:  # JAX refuses bad parameters with errors of every class
        raise IllTyped(f"JAX refuses this call: {problem!s:.300}") from None
    found = tuple_of(*map(type_of, results)) if isinstance(results, list | tuple) else type_of(results)
    require(found == attrs[-1], f"this call gives {found}")


def is_type(value: Any) -> bool:
    return isinstance(value, Type)


def is_parameter(value: Any) -> bool:
    return type(value) is tuple and len(value) == 2 and is_text(value[0])


define(
    "primitive", None,
    {
        "name": lambda name: isinstance(name, str | Host), "params": tuple_with(is_parameter, 256),
        "effectful": is_bool, "type": is_type,
    },
    lambda types, name, params, effect, result: result, evaluate, bind, tags="any_type structural",
)  # fmt: skip
define(
    "captured", 0, {"value": lambda value: isinstance(value, Host), "type": is_type},
    lambda _, value, kind: kind, lambda _, value, kind: value.value, lambda _, value, kind: value.value,
    tags="any_type free structural",
)  # fmt: skip
