"""Custom ops: a function as one op of the IR, with its own derivative and batching, that rule files can name."""

import functools
import keyword
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad

from eggjit.diagnostics import error
from eggjit.extract.cost import estimate
from eggjit.importer import CALLS, CONTROL
from eggjit.importer.primitives import RENAMED, TRANSLATIONS
from eggjit.ir import OPS, IllTyped, Program, Type, evaluate, foreign
from eggjit.ir.op import define
from eggjit.ir.types import enough_bits, type_of
from eggjit.rules.facts import FACTS
from eggjit.rules.functions import FUNCTIONS
from eggjit.targets import load_target
from eggjit.tracing import trace
from eggjit.transforms.primitives import define_primitive

Function = Callable[..., Any]


def custom(function: Function | None = None, /, *, name: str | None = None) -> Any:
    """A decorator. The function takes arrays and gives one array, and has no effects."""
    return functools.partial(custom, name=name) if function is None else CustomOp(function, name)


class CustomOp:
    """By default, derivatives and batches come from the function's body."""

    def __init__(self, function: Function, name: str | None):
        self.function, self.name = function, checked_name(name or getattr(function, "__name__", ""))
        functools.update_wrapper(self, function)
        self.batch_rule: Function | None = None
        self.body = functools.lru_cache(256)(self.traced)
        self.primitive = define_primitive(self.name, function, self.batched)
        self.primitive.def_abstract_eval(self.abstract_result)
        ad.primitive_jvps[self.primitive] = self.pushed
        self.call: Any = self.bind

        target = load_target("cpu")
        define(
            self.name, None, {}, self.result_type, self.evaluate, lambda xs: self(*xs),
            flops=lambda types: estimate(self.body(tuple(types)), target).operations, tags="custom",
        )  # fmt: skip
        TRANSLATIONS[self.name] = lambda builder, args, _: builder.add(self.name, args), ""

    def __call__(self, *args: Any) -> Any:
        return self.call(*map(jnp.asarray, args))

    def bind(self, *args: Any) -> Any:
        return self.primitive.bind(*args)

    def set_pushforward(self, rule: Function) -> Function:
        """`rule(primals, tangents)` gives `(result, tangent)`. JAX transposes it for pullbacks."""
        self.call = jax.custom_jvp(self.without_derivative())
        self.call.defjvp(rule)
        return rule

    def set_pullback(self, rule: Function) -> Function:
        """`rule(primals, result, cotangent)` gives a tuple of cotangents. The op then has no pushforward."""
        self.call = jax.custom_vjp(self.without_derivative())
        self.call.defvjp(lambda *args: (y := self(*args), (args, y)), lambda saved, cotangent: rule(*saved, cotangent))
        return rule

    def set_batch(self, rule: Function) -> Function:
        """`rule(size, is_batched, *args)` gives the batch of results. A batch is on axis 0."""
        self.batch_rule = rule
        return rule

    def without_derivative(self) -> Function:
        if self.call != self.bind:
            raise error("M007", f"`{self.name}` has a derivative already", "give a pushforward or a pullback, once")
        return self.bind

    def traced(self, types: tuple[Type, ...]) -> Program:
        with enough_bits(types):
            body = trace(self.function)(*map(foreign.abstract, types))
        if body.effects or not (body.origin and jax.tree_util.treedef_is_leaf(body.origin.out_tree) and body.outputs):
            message = f"the custom op `{self.name}` must give one array, and have no effects"
            raise error("M007", message, "define an op for each result, and mark checkpoints outside it")
        return body

    def abstract_result(self, *avals: Any) -> Any:
        result = foreign.abstract(self.body(tuple(map(type_of, avals))).output_types[0])
        return jax.core.ShapedArray(result.shape, result.dtype)

    def result_type(self, types: Sequence[Type]) -> Type:
        try:
            return self.body(tuple(types)).output_types[0]
        except (TypeError, ValueError, IndexError) as problem:  # JAX refused the shapes that a rule or a text gave
            raise IllTyped(f"`{self.name}` cannot take ({', '.join(map(str, types))}): {problem!s:.200}") from None

    def evaluate(self, xs: Sequence[Any]) -> Any:
        return evaluate(self.body(tuple(map(type_of, xs))), xs)[0]

    def pushed(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        _, tangent = jax.jvp(self.function, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))
        return self.bind(*primals), tangent

    def batched(self, args: Sequence[Any], axes: Sequence[int | None]) -> tuple[Any, int]:
        if not self.batch_rule:
            return jax.vmap(self.function, tuple(axes))(*args), 0
        size = next(x.shape[axis] for x, axis in zip(args, axes) if axis is not None)
        moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(args, axes)]
        result = self.batch_rule(size, tuple(axis is not None for axis in axes), *moved)
        wanted = jax.eval_shape(jax.vmap(self.function, tuple(axes)), *args)
        if not hasattr(result, "shape") or type_of(result) != type_of(wanted):
            message = f"the batch rule of `{self.name}` must give {type_of(wanted)}"
            raise error("M007", message, "put the batch on axis 0")
        return result, 0


def checked_name(name: str) -> str:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise error("M007", f"{name!r:.60} is no name for an op", 'give an identifier, as in custom(f, name="swish")')
    taken = OPS, FUNCTIONS, FACTS, TRANSLATIONS, RENAMED, CALLS, CONTROL, foreign.public(core.Primitive)
    is_redefinition = name in OPS and "custom" in OPS[name].tags
    if not is_redefinition and any(name in names for names in taken):
        raise error("M007", f"the name `{name}` is taken", 'choose another, as in @custom(name="my_op")')
    return name
