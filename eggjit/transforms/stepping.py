"""`walk`: the reference interpreter, one op at a time."""

from collections.abc import Generator
from typing import Any, NamedTuple

import jax
import numpy as np

from eggjit.diagnostics import error
from eggjit.ir import DTYPES, OPS, Node, Program, Type
from eggjit.ir.types import tuple_of, type_of
from eggjit.signature import origin_of

NUMBERS: dict[str, list[type]] = {"b": [bool], "i": [int], "u": [int], "f": [int, float], "c": [int, float, complex]}


class Step(NamedTuple):
    position: int
    node: Node

    def run(self, inputs: list[Any]) -> Any:
        with np.errstate(all="ignore"):
            return as_value(OPS[self.node.op].evaluate(inputs, *self.node.attrs), self.node.type)


def walk(program: Program, /, *args: Any, **kwargs: Any) -> Generator[tuple[Step | None, Any], Any, None]:
    """Yields `(step, inputs)` for each op, and last `(None, result)`.

    Send a value to stand for the op's result, and the op does not run. Send None, as `for` does, and it runs.
    """
    origin = origin_of(program)
    leaves, tree = jax.tree.flatten(origin.prepare((args, kwargs)) if origin.prepare else (args, kwargs))
    if tree != origin.in_tree:
        raise error("P010", "the arguments do not nest as the program's do", f"pass {origin.in_tree!s:.200}")
    values = [checked(x, kind, f"argument {k}") for k, (x, kind) in enumerate(zip(leaves, program.input_types))]
    for k in range(len(values), len(program.nodes)):
        step = Step(k, program.nodes[k])
        inputs = [values[arg] for arg in step.node.args]
        sent = yield step, list(inputs)
        values.append(step.run(inputs) if sent is None else checked(sent, step.node.type, f"`{step.node.op}`"))
    yield None, origin.out_tree.unflatten(values[k] for k in program.outputs)


def as_value(value: Any, kind: Type) -> Any:
    """A Python number takes the dtype that is wanted."""
    if kind.dtype == "tuple" and isinstance(value, list | tuple) and len(value) == len(kind.parts):
        return list(map(as_value, value, kind.parts))
    if kind.dtype not in DTYPES:
        return value
    return np.asarray(value, DTYPES[kind.dtype] if type(value) in NUMBERS[kind.kind] else None)


def checked(value: Any, kind: Type, what: str) -> Any:
    value = as_value(value, kind)
    describe = lambda x: type_of(x) if hasattr(x, "dtype") else Type((), type(x).__name__)
    if (found := tuple_of(*map(describe, value)) if isinstance(value, list) else describe(value)) != kind:
        raise error("M005", f"{what} is {kind}, and was given {found}", "give a value of that type")
    return value
