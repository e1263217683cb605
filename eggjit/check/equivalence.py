"""Whether two functions or programs agree."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from eggjit.check.arrays import STYLES, TAME, Recipe, simplified
from eggjit.check.oracle import error_bounds, first_mismatch, loosened
from eggjit.ir import Program, Type, lower
from eggjit.ir.types import enough_bits, type_of
from eggjit.options import checked_options
from eggjit.tracing import trace

MAX_SIMPLIFIED = 64  # elements in inputs worth making simpler; each try runs both sides


def disagreement(program: Program, args: Sequence[Any], results: Sequence[Any], numerics: str = "stable") -> str | None:
    """Where results from a back end leave the program's running error bound at these flat inputs, if anywhere.

    Under "fast", overflow and results outside the domain are let pass.
    """
    expected = error_bounds(program, args, over_reals=numerics == "fast")
    mismatch = first_mismatch([loosened(x, x) for x in expected] if numerics == "fast" else expected, results)
    return mismatch and str(mismatch)


def assert_equivalent(
    f: Callable[..., Any], g: Callable[..., Any], *example_args: Any, numerics: str = "stable", trials: int = 24
) -> None:
    """Raises AssertionError unless `g` preserves of `f` what the class `numerics` must.

    Each is a function or a Program. They are compared on the example arguments, and on `trials` hard inputs of
    the same types. A Program needs no example.
    """
    __tracebackhide__ = True  # for pytest
    checked_options(numerics=numerics)
    if not example_args and isinstance(known := f if isinstance(f, Program) else g, Program):
        leaves = Recipe("small", (), 0).arrays(known.input_types)
        example_args = known.origin.in_tree.unflatten(leaves)[0] if known.origin else tuple(leaves)
    leaves, tree = jax.tree.flatten(example_args)
    with enough_bits(t for side in (f, g) if isinstance(side, Program) for t in side.input_types):
        program, other = (side if isinstance(side, Program) else trace(side)(*example_args) for side in (f, g))
        if problem := other_types(program, other, [type_of(x) for x in jax.eval_shape(lambda *xs: xs, *leaves)]):
            raise AssertionError(problem)

        def run(side: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
            """Op by op, since within one executable XLA makes rewrites of its own."""
            args = [jax.numpy.asarray(x) for x in args]
            return (
                lower(side, args)
                if isinstance(side, Program)
                else jax.tree.leaves(side(*jax.tree.unflatten(tree, args)))
            )

        def problem_at(args: Sequence[Any]) -> object:
            if numerics == "exact":
                return first_mismatch(run(f, args), run(g, args))
            if numerics == "stable":
                return disagreement(program, args, run(g, args))
            bounds = (error_bounds(side, args, over_reals=True) for side in (program, other))
            return first_mismatch(list(map(loosened, *bounds)), run(g, args))

        for args in cases(program, other, leaves, TAME if numerics == "fast" else tuple(STYLES), trials):
            if problem_at(args):
                is_small = sum(t.size for t in program.input_types) <= MAX_SIMPLIFIED and not may_hang(program, other)
                args = simplified(args, problem_at) if is_small else args
                raise AssertionError(f"the two differ under {numerics!r}: {problem_at(args)}\n{listed(args)}")


def other_types(program: Program, other: Program, given: Sequence[Type]) -> str | None:
    names = lambda types: f"({', '.join(map(str, types))})"
    if not program.input_types == other.input_types == tuple(given):
        return f"the two take {names(program.input_types)} and {names(other.input_types)}, and got {names(given)}"
    if program.output_types != other.output_types:
        return f"the two give {names(program.output_types)} and {names(other.output_types)}"
    if program.origin and other.origin and program.origin.out_tree != other.origin.out_tree:
        return f"the two give {program.origin.out_tree} and {other.origin.out_tree}"
    return None


def may_hang(*programs: Program) -> bool:
    """A loop that waits on its data might never end on inputs that its author did not choose."""
    return any(node.op == "while_loop" for program in programs for node in program.walk())


def cases(program: Program, other: Program, leaves: list[Any], styles: Sequence[str], trials: int) -> Iterator[Any]:
    types = program.input_types
    if not any(isinstance(x, jax.ShapeDtypeStruct) for x in leaves):
        yield [x if t.kind == "?" else np.asarray(jax.numpy.asarray(x)) for x, t in zip(leaves, types)]
    elif may_hang(program, other) or not trials:
        raise ValueError("this comparison draws no inputs, so it needs arrays as examples, not ShapeDtypeStructs")
    for seed, style in zip(range(0 if may_hang(program, other) else trials), itertools.cycle(styles)):
        recipe = Recipe(style, (0.1, 1e4, 1 / 3, 1e-4), seed)
        if all(t.kind != "?" for t in types):
            yield recipe.inputs(program)
        else:  # a PRNG key stays as it was given
            drawn = iter(recipe.arrays([t for t in types if t.kind != "?"]))
            yield [x if t.kind == "?" else next(drawn) for x, t in zip(leaves, types)]


def listed(args: Sequence[Any]) -> str:
    with np.printoptions(threshold=256, floatmode="unique"):
        shown = [np.array2string(x, separator=", ") if isinstance(x, np.ndarray) else str(x) for x in args]
    return "\n".join(f"x{k} = {' '.join(text.split())}" for k, text in enumerate(shown))
