"""Hypothesis strategies for well-typed programs and hard inputs."""

from collections.abc import Sequence
from random import Random

import numpy as np
from hypothesis import strategies as st

from eggjit.check.arrays import STYLES, TAME, Recipe
from eggjit.check.grower import pruned
from eggjit.check.random_programs import random_program
from eggjit.check.signatures import Dice
from eggjit.ir import Program, Type


def recipes(finite: bool = False) -> st.SearchStrategy[Recipe]:
    numbers = st.lists(st.floats(width=16) | st.floats(width=32) | st.floats(), min_size=1, max_size=3).map(tuple)
    return st.builds(Recipe, st.sampled_from(TAME if finite else list(STYLES)), numbers, st.integers(0, 2**32))


def inputs(taker: Program | Sequence[Type], finite: bool = False) -> st.SearchStrategy[list[np.ndarray]]:
    """Arrays for a program's inputs, or of these types. With `finite` they are of ordinary size."""
    return recipes(finite).map(
        lambda recipe: recipe.inputs(taker) if isinstance(taker, Program) else recipe.arrays(taker)
    )


@st.composite
def programs(
    draw: st.DrawFn,
    max_ops: int = 12,
    dtypes: Sequence[str] = ("f32", "f32", "f32", "i32"),
    lengths: Sequence[int] = (2, 3, 1, 4, 5, 8, 17, 0),
    max_rank: int = 3,
) -> Program:
    """Well-typed programs of about `max_ops` ops or fewer. Masks and indices may add bool and i32 to `dtypes`."""
    chosen = draw(st.lists(st.sampled_from(lengths), min_size=1, max_size=3))
    program = random_program(Dice(Random(draw(st.integers(0, 2**32))), chosen, dtypes, max_rank), max_ops)
    # A seed cannot shrink. These draws can: toward an early value as the only output, and toward inputs for ops.
    ops = range(len(program.input_types), len(program.nodes))
    last = draw(st.integers(0, 8 * max_ops))
    cuts = {k for k in ops if not draw(st.integers(0, 99))}
    return pruned(program, ops[last : last + 1] or program.outputs, cuts)
