"""Compiles an operator: its terms go through the engine, and what remains becomes a kernel."""

import math
import os
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from eggjit.diagnostics import error, suggest
from eggjit.ir import DTYPES, Program
from eggjit.ir.types import DTYPE_NAMES
from eggjit.operators.encoding import canonical_key, encoded
from eggjit.operators.kernel import Kernel
from eggjit.operators.space import Space
from eggjit.operators.terms import Operator
from eggjit.options import Pass, Paths
from eggjit.pipeline import optimize
from eggjit.report import Report, plain
from eggjit.validation import validate

RULES = Path(__file__).with_name("operators.rules")


class TermReport(NamedTuple):
    name: str
    rows: int  # over all its emissions
    fanout: int  # the most states that it connects any state to


class Group(NamedTuple):
    """Connections that one loop writes."""

    slots: tuple[int, ...]  # of each
    sites_written: tuple[int, ...]


class OperatorReport(NamedTuple):
    terms: list[TermReport]  # in canonical order
    fanout: int
    fusion_groups: list[Group]
    engine: Report

    def to_dict(self) -> dict[str, Any]:
        return plain(self._asdict() | {"engine": self.engine.to_dict()})

    def __str__(self) -> str:
        lines = [f"term {name}: {rows} rows, fanout {fanout}" for name, rows, fanout in self.terms]
        lines += [f"rule {name}: fired {count}" for name, count in sorted(self.engine.rules_fired.items())]
        lines += [f"loop: slots {group.slots}, sites written {group.sites_written}" for group in self.fusion_groups]
        return "\n".join([*lines, *(f"note: {note}" for note in self.engine.notes), f"fanout {self.fanout}"])


@dataclass(frozen=True)
class Static:
    """What JAX keys its own caches by."""

    space: Space
    kernel: Kernel
    names: tuple[str, ...]  # of the parameters
    report: OperatorReport = field(compare=False)


@partial(jax.tree_util.register_dataclass, data_fields=["values"], meta_fields=["static"])
@dataclass(frozen=True, eq=False)
class Compiled:
    """A pytree whose leaves are the parameters, so it can be an argument of `jit`, `grad` and `vmap`."""

    static: Static
    values: tuple[Any, ...]

    @property
    def program(self) -> Program:
        return self.static.kernel.program

    @property
    def report(self) -> OperatorReport:
        return self.static.report

    @property
    def max_conn_size(self) -> int:
        return self.static.kernel.slots

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.program.output_types[0].dtype]

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(zip(self.static.names, self.values))

    def with_parameters(self, **given: Any) -> "Compiled":
        """The same kernel at other values. Nothing is compiled again."""
        values, types = self.parameters, dict(zip(self.static.names, self.program.input_types[2:]))
        for name, value in given.items():
            if name not in types:
                fix = suggest(name, types, f"it has {', '.join(types) or 'none'}")
                raise error("D006", f"the operator has no parameter `{name}`", fix)
            if jnp.ndim(value) or (jnp.iscomplexobj(value) and types[name].kind != "c"):
                fix = "give one number; a parameter is complex only if its default is"
                raise error("D006", f"`{name}` cannot be {value!r:.60}", fix)
            values[name] = jnp.asarray(value, DTYPES[types[name].dtype])
        return replace(self, values=tuple(values.values()))

    @jax.jit
    def get_conn_padded(self, x: Any) -> tuple[Any, Any]:
        """For states [..., sites]: the connected states [..., slots, sites], and the elements [..., slots].

        A slot that is not used holds the state itself, and 0.
        """
        x, space = jnp.asarray(x), self.static.space
        batch = x.shape[:-1]
        if x.shape[-1:] != (space.size,) or not holds(x.dtype, space):
            fix = f"give an array [..., {space.size}] of a type that holds {space.low} to {space.high}"
            raise error("D007", f"states cannot be {x.dtype}{list(x.shape)}", fix)
        states, elements = self.static.kernel(x.reshape(math.prod(batch), space.size), self.values)
        return states.reshape(*batch, self.max_conn_size, space.size), elements.reshape(*batch, self.max_conn_size)

    def to_netket(self, hilbert: Any, hermitian: bool = False) -> Any:
        """A `netket.operator.DiscreteJaxOperator`. `hermitian` is a promise, which is not checked."""
        from eggjit.operators.adapter import NetKetOperator  # NetKet is optional

        if Space.of(hilbert) != self.static.space:
            raise error("D005", f"the operator does not act on {hilbert}", "build it on Space.of(hilbert)")
        return NetKetOperator(hilbert, self, hermitian)


def holds(dtype: Any, space: Space) -> bool:
    """Whether it holds each state. Integers wrap around, but a float must hold their differences too."""
    if jnp.issubdtype(dtype, jnp.floating):
        return max(-space.low, space.high) <= 2 ** jnp.finfo(dtype).nmant
    return jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).min <= space.low < space.high <= jnp.iinfo(dtype).max


def validated(program: Program, _: Any) -> Program:
    validate(program, strict=True)
    return program


VALIDATE = Pass("validate", validated, before="rewrite")


def compile(operator: Operator, dtype: Any = None, fuse: bool = True, rules: Paths = ()) -> Compiled:
    """`dtype` is that of the matrix elements. `rules` adds files to the dialect's own."""
    if not isinstance(operator, Operator):
        raise error("D005", f"{operator!r:.60} is no operator", "build one with `term`")
    files = [RULES, *([rules] if isinstance(rules, str | os.PathLike) else rules)]
    program = encoded(operator, element_dtype(operator, dtype))
    program, engine = optimize(program, files, "fast", kernels="never", passes=[VALIDATE])
    kernel = Kernel(program, bool(fuse))
    groups = [Group(*zip(*(connection.sites.shape for connection in group))) for group in kernel.groups]
    report = OperatorReport(term_reports(operator), kernel.slots, groups, engine)
    static = Static(operator.space, kernel, tuple(operator.parameters), report)
    return Compiled(static, ()).with_parameters(**operator.parameters)


def element_dtype(operator: Operator, asked: Any) -> str:
    steps = {step for term in operator.terms for step in term.steps}
    is_complex = any(step.program.output_types[1].kind == "c" for step in steps)
    is_complex |= any(np.iscomplexobj(term.weights) for term in operator.terms)
    choices = ["complex64", "complex128"] if is_complex else ["complex64", "complex128", "float32", "float64"]
    if asked is not None and not any(np.dtype(name) == asked for name in choices):
        raise error("D007", f"these matrix elements cannot be {asked!r:.60}", f"choose one of {', '.join(choices)}")
    return DTYPE_NAMES[jax.dtypes.canonicalize_dtype((complex if is_complex else float) if asked is None else asked)]


def term_reports(operator: Operator) -> list[TermReport]:
    """A row reaches one state at most, and all diagonal rows reach the same one."""
    rows, moving, diagonal = Counter[str](), Counter[str](), set()
    for term in sorted(operator.terms, key=lambda term: (canonical_key(term), term.name)):
        rows[term.name] += len(term.table)
        if term.written:
            moving[term.name] += len(term.table)
        else:
            diagonal.add(term.name)
    return [TermReport(name, count, moving[name] + (name in diagonal)) for name, count in rows.items()]
