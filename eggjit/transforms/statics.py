"""What is settled while a function is traced: static arguments, and folded blocks."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

from eggjit.diagnostics import error
from eggjit.ir import Program
from eggjit.signature import Static, flatten, is_static, origin_of, with_origin
from eggjit.tracing import trace
from eggjit.transforms.retraced import for_each_leaf


def specialize(function: Callable[..., Any], static: Any) -> Callable[..., Program]:
    """`eggjit.trace`, with the leaves that `static` marks taken as literals. It is a prefix of the arguments, of bools.

    The program is still called with them, and refuses any other value.
    """

    def unwrapped(*args: Any, **kwargs: Any) -> Any:
        args = jax.tree.map(lambda leaf: leaf.value if is_static(leaf) else leaf, args, is_leaf=is_static)
        return function(*args, **kwargs)

    def traced(*args: Any, **kwargs: Any) -> Program:
        leaves, tree = flatten(args)
        marks = for_each_leaf(tuple(static) if isinstance(static, list) else static, args, "static")
        if unhashable := [leaf for leaf, mark in zip(leaves, marks) if mark and not isinstance(leaf, Hashable)]:
            message = f"a static argument must be hashable, and {type(unhashable[0]).__name__} is not"
            raise error("M001", message, "close over an array, or leave it dynamic")
        args = tree.unflatten([Static(leaf) if mark else leaf for leaf, mark in zip(leaves, marks)])
        program = trace(unwrapped)(*args, **kwargs)
        return with_origin(program, origin_of(program))

    return traced


@contextlib.contextmanager
def fold() -> Iterator[None]:
    """Runs the block's ops now, so that the program holds their results as constants."""
    try:
        with jax.core.eval_context():
            yield
    except jax.errors.UnexpectedTracerError as problem:
        fix = "move that line out of the block, or make the argument static"
        raise error("M004", "a folded block uses a value that is known only at run time", fix) from problem
