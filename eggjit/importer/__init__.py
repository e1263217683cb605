"""From jaxprs to Programs. Calls are inlined; what the op table does not model becomes a `primitive`."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from eggjit import compat
from eggjit.importer.primitives import ArrayBuilder, NotModelled, translated
from eggjit.ir import IllTyped, Program, Type, foreign
from eggjit.ir.layout import Data
from eggjit.ir.types import DTYPES, tuple_of, type_of

# The parameter of each call-like primitive that holds its body.
CALLS = {
    "jit": "jaxpr",
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
}
# Their jaxpr parameters are small scalar functions, which the text form can hold.
WITH_SCALAR_BODIES = ("scatter", "reduce", "select_and_scatter")

Path = tuple[Any, ...]  # the equations of the calls around an equation, and then itself


class Unstatable(Exception):
    """A value has a type that a Program cannot state."""


@dataclass
class Surroundings:
    """What a program that JAX is lowering leaves outside itself, so that it holds no Python object and no array."""

    tag: str
    captured: list[tuple[Any, Any]] = field(default_factory=list)  # closed-over arrays and their types: further inputs
    opaque: list[Path] = field(default_factory=list)
    numbers: dict[int, int] = field(default_factory=dict)  # in `opaque`, by the equation's id


def import_jaxpr(jaxpr: Any, platform: str | None = None) -> Program:
    return Importer(platform, compat.current_context()).program(jaxpr)


def inlined_size(jaxpr: Any, known: dict[int, int]) -> int:
    """How many equations importing would visit. It can be exponential in the size of the jaxpr."""
    if id(jaxpr) not in known:
        eqns = compat.opened(jaxpr)[0].eqns
        nested = (eqn for eqn in eqns if eqn.primitive.name in CALLS or eqn.primitive.name in CONTROL)
        bodies = [body for eqn in nested for body in core.jaxprs_in_params(eqn.params)]
        known[id(jaxpr)] = len(eqns) + sum(inlined_size(body, known) for body in bodies)
    return known[id(jaxpr)]


class Importer(ArrayBuilder):
    def __init__(self, platform: str | None, context: Any, outside: Surroundings | None = None, path: Path = ()):
        super().__init__()
        self.platform, self.context, self.outside, self.path = platform, context, outside, path
        self.captures = outside.captured if outside and not path else None
        self.depth = len(path)
        self.constants: dict[int, int] = {}
        self.paths: dict[int, Path] = {}  # of the equation that made each node
        self.outputs: list[int] = []
        self.inner: dict[Program, list[Importer]] = {}  # those that made each loop body and branch

    def program(self, jaxpr: Any) -> Program:
        args = [self.input(self.stated(var.aval)) for var in compat.opened(jaxpr)[0].invars]
        self.outputs = self.call(jaxpr, args)
        return self.finish(self.outputs)

    def body(self, jaxpr: Any) -> Program:
        importer = type(self)(self.platform, self.context, self.outside, self.path)
        self.inner.setdefault(body := importer.program(jaxpr), []).append(importer)
        return body

    def stated(self, aval: Any) -> Type:
        if self.outside and not compat.is_statable(aval):
            raise Unstatable(str(aval))
        return type_of(aval) if isinstance(aval, jax.core.ShapedArray) else Type((), str(aval))

    def call(self, closed: Any, args: Sequence[int]) -> list[int]:
        jaxpr, consts = compat.opened(closed)
        values = {var: self.constant(x, var.aval) for var, x in zip(jaxpr.constvars, consts, strict=True)}
        values.update(zip(jaxpr.invars, args, strict=True))
        read = lambda v: self.constant(v.val, v.aval) if isinstance(v, core.Literal) else values[v]
        around = self.path
        for eqn in jaxpr.eqns:
            self.path, first = (*around, eqn), len(self.nodes)
            values.update(zip(eqn.outvars, self.equation(eqn, list(map(read, eqn.invars))), strict=True))
            for k in range(first, len(self.nodes)):
                self.paths.setdefault(k, self.path)
        self.path = around
        return list(map(read, jaxpr.outvars))

    def constant(self, value: Any, aval: Any) -> int:
        kind = self.stated(aval)
        is_concrete = kind.dtype in DTYPES and not isinstance(value, jax.core.Tracer)
        # `full` has one NaN, so another is kept as an array, with its sign.
        if is_concrete and not kind.shape and not (value != value and np.signbit(np.real(value))):
            return self.full(np.asarray(value), kind)
        if id(value) not in self.constants:
            if self.captures is not None:
                self.captures.append((value, aval))
                self.constants[id(value)] = self.input(kind)
            elif self.outside:
                self.constants[id(value)] = self.opaque(compat.constant_equation(value, aval), [], [kind])[0]
            elif is_concrete:
                self.constants[id(value)] = self.add("constant", (), Data(np.asarray(value, DTYPES[kind.dtype])))
            else:
                self.constants[id(value)] = self.add("captured", (), foreign.host(value), kind)
        return self.constants[id(value)]

    def equation(self, eqn: Any, args: list[int]) -> list[int]:
        types = [self.stated(var.aval) for var in eqn.outvars]
        is_usual = eqn.ctx == self.context
        if is_usual or (self.outside and compat.differ_in_mesh_only(eqn.ctx, self.context)):
            with contextlib.suppress(NotModelled, IllTyped):
                results = self.modelled(eqn, args, types)
                if list(map(self.type, results)) == types:
                    return results
        if self.outside and not (is_usual and all(compat.is_plain(var.aval) for var in (*eqn.invars, *eqn.outvars))):
            return self.opaque(eqn, args, types)
        params = {**eqn.params, **({} if is_usual else {"context": eqn.ctx})}
        attrs = self.encoded(eqn.primitive, params)
        if self.outside and foreign.holds_host(attrs):
            return self.opaque(eqn, args, types)
        kind = tuple_of(*types) if eqn.primitive.multiple_results else types[0]
        result = self.add("primitive", args, *attrs, is_effectful(eqn), kind)
        return self.items(result) if eqn.primitive.multiple_results else [result]

    def opaque(self, eqn: Any, args: list[int], types: list[Type]) -> list[int]:
        assert self.outside
        number = self.outside.numbers.setdefault(id(eqn), len(self.outside.opaque))
        if number == len(self.outside.opaque):
            self.outside.opaque.append((*self.path[self.depth : -1], eqn))
        return self.items(
            self.add("primitive", args, foreign.OPAQUE, (("number", number),), is_effectful(eqn), tuple_of(*types))
        )

    def encoded(self, primitive: Any, params: dict[str, Any]) -> tuple[Any, Any]:
        def as_program(value: Any) -> Program | None:
            is_jaxpr = isinstance(value, core.Jaxpr | core.ClosedJaxpr)
            is_small = is_jaxpr and primitive.name.startswith(WITH_SCALAR_BODIES)
            return Importer(self.platform, self.context).program(value) if is_small else None

        is_public = foreign.public(core.Primitive).get(primitive.name) is primitive
        name = primitive.name if is_public else foreign.host(primitive)
        return name, tuple((key, foreign.encode(params[key], as_program)) for key in sorted(params))

    def modelled(self, eqn: Any, args: list[int], types: list[Type]) -> list[int]:
        name = eqn.primitive.name
        if name in CALLS:
            return self.nested_call(name, eqn.params, args)
        return CONTROL[name](self, args, eqn.params) if name in CONTROL else translated(self, eqn, args, types)

    def nested_call(self, name: str, params: dict[str, Any], args: list[int]) -> list[int]:
        if name == "jit":
            tag = self.outside.tag if self.outside else ""
            has_own_options = params["name"].startswith(compat.TAG) and not params["name"].startswith(tag)
            if has_own_options or not compat.has_no_placement(params):
                raise NotModelled
        if name == "remat2" and params["differentiated"]:  # the barrier is what makes XLA recompute
            prevent = params["prevent_cse"]
            held = [k for k in range(len(args)) if (prevent[k] if isinstance(prevent, tuple) else prevent)]
            values = [args[k] for k in held]
            if held:
                kind = tuple_of(*map(self.type, values))
                barrier = self.add("primitive", values, lax.optimization_barrier_p.name, (), False, kind)
                shielded = dict(zip(held, self.items(barrier)))
                args = [shielded.get(k, arg) for k, arg in enumerate(args)]
        return self.call(params[CALLS[name]], args)


def is_effectful(eqn: Any) -> bool:
    return bool(eqn.effects) or eqn.primitive.name == "rng_uniform"


def scan(b: Importer, args: list[int], params: dict[str, Any]) -> list[int]:
    if (counts := compat.scan_counts(params)) is None:
        raise NotModelled
    attrs = *counts, params["length"], params["reverse"], int(params["unroll"])
    return b.items(b.add("scan", args, b.body(params["jaxpr"]), *attrs))


def while_loop(b: Importer, args: list[int], params: dict[str, Any]) -> list[int]:
    bodies = b.body(params["cond_jaxpr"]), b.body(params["body_jaxpr"])
    return b.items(b.add("while_loop", args, *bodies, params["cond_nconsts"], params["body_nconsts"]))


def cond(b: Importer, args: list[int], params: dict[str, Any]) -> list[int]:
    if (choices := params.get("branches_platforms")) is None:
        return b.items(b.add("cond", args, tuple(map(b.body, params["branches"]))))
    if b.platform is None and any(names not in (None, ("mosaic",)) for names in choices):
        raise NotModelled
    for names, branch in zip(choices, params["branches"]):
        if names is None or b.platform in names:
            return b.call(branch, args[1:])
    raise NotModelled


def linear_solve(b: Importer, args: list[int], params: dict[str, Any]) -> list[int]:
    """Only `solve` runs. The other three functions serve derivatives."""
    counts = params["const_lengths"]
    start = counts.matvec + counts.vecmat
    return b.call(params["jaxprs"].solve, args[start : start + counts.solve] + args[sum(counts) :])


CONTROL = {"scan": scan, "while": while_loop, "cond": cond, "custom_linear_solve": linear_solve}
