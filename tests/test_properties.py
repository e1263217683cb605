"""The whole compiler on random programs. benchmarks/soak.py runs the same check for longer."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, find, given, settings
from hypothesis import strategies as st

import eggjit
from benchmarks.soak import LENGTHS, Case, drawn, fault, gradient, other_forms
from eggjit.check import error_bounds, inputs, programs
from eggjit.check.arrays import Recipe
from eggjit.check.oracle import compare
from eggjit.check.strategies import recipes
from eggjit.ir import evaluate
from eggjit.ir.types import type_of
from eggjit.options import NUMERICS

seeded = lambda count: settings(
    max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@seeded(100)
@given(st.data())
def test_drawn_programs_are_well_typed(data):
    program = data.draw(programs())
    assert eggjit.parse(str(program)) == program
    assert tuple(map(type_of, evaluate(program, data.draw(inputs(program))))) == program.output_types


def test_drawn_programs_shrink():
    smallest = find(programs(), lambda program: any(n.op == "einsum" for n in program.nodes), settings=seeded(200))
    assert len(smallest.nodes) - len(smallest.input_types) <= 2


@pytest.mark.parametrize("numerics", NUMERICS)
@seeded(6)
@given(data=st.data())
def test_a_program_and_its_gradient_agree_with_the_interpreter(numerics, data):
    program = data.draw(programs(lengths=(2, 3, 1, 5, 17), max_rank=2))
    chosen = [data.draw(recipes(finite=True)), data.draw(recipes(finite=numerics == "fast"))]
    for each in (program, gradient(program)):
        problem = fault(Case(each, numerics, "always", chosen), Counter())
        assert not problem, problem


# Name: a function that cancels before it multiplies, and its shapes. Each step of opening it is stable by itself.
N, M, V = (24, 24), (2, 24), (24,)
CANCELLING = {
    "squared_residual": (lambda a, h: ((a - h.T @ h) ** 2).sum(), N, M),
    "residual_gram": (lambda a, h, v: (a - h.T @ h).T @ (a - h.T @ h) @ v, N, M, V),
    "two_residuals": (lambda a, h, b, g, v: ((a - h.T @ h) @ (b - g.T @ g)) @ v, N, M, N, M, V),
    "quadratic_form": (lambda a, h, b, g, v: v @ ((a - h.T @ h) * (b - g.T @ g)) @ v, N, M, N, M, V),
    "trace": (lambda a, h, b, g: jnp.trace((a - h.T @ h) @ (b - g.T @ g)), N, M, N, M),
    "nested": (lambda a, b, h, c, v: (c - (a - h.T @ h) @ b) @ v, N, N, M, N, V),
    "weighted": (lambda a, h, w, b: ((a - h.T @ h) * w).sum(1) @ (b - (h * h).sum(0)), N, M, N, V),
    "factorization": (jax.grad(lambda h, a: ((a - h.T @ h) ** 2).sum()), M, N),
}


def unstable_forms(name, rules=()):
    function, *shapes = CANCELLING[name]
    program = eggjit.trace(function)(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    args = Recipe("aligned", (), 0).inputs(program)
    assert all(np.isfinite(bound.error).all() for bound in error_bounds(program, args))
    forms = [
        eggjit.optimize(program, rules).program,
        *other_forms(Case(program, "stable", "auto", (), rules=rules), 30),
    ]
    return [str(form) for form in forms if compare(program, form, args, "stable")]


@pytest.mark.parametrize("name", CANCELLING)
def test_stable_steps_add_up_to_a_stable_whole(name):
    found = unstable_forms(name)
    assert not found, min(found, key=len)


def test_opening_both_factors_is_seen(tmp_path):
    (tmp_path / "open.rules").write_text(
        "rule open_any (stable): einsum(p - (q := einsum(*_, _)), *rest, s)"
        " => einsum(p, *rest, s) - einsum(q, *rest, s)"
    )
    assert unstable_forms("trace", [tmp_path / "open.rules"])


def soak(seeds, lengths=(1, 2, 3, 4), **changes):
    seen = Counter()
    with jax.enable_x64():
        for seed in seeds:
            case = drawn(seed, lengths)._replace(**changes)
            if not case.runs and any(node.op == "primitive" for node in case.program.nodes):
                continue  # the interpreter would have XLA compile it
            problem = fault(case, seen)
            assert not problem, f"seed {seed}\n{case.program}\n{problem}"
    return seen


def test_rules_fire_and_kernels_are_made_on_what_is_drawn():
    seen = soak(range(40), runs=False)
    assert sum(key.startswith("rule ") for key in seen) >= 40
    assert seen["kernels"] >= 10 and seen["unbounded"] < 0.2 * seen["elements"]


def test_the_check_sees_a_wrong_rule(tmp_path):
    (tmp_path / "wrong.rules").write_text("rule swapped (exact, replace): x - y => y + x")
    with pytest.raises(AssertionError, match=" and should be "):
        soak(range(25), runs=False, rules=[tmp_path / "wrong.rules"])


@pytest.mark.slow
def test_a_short_soak():
    assert soak(range(100, 400), LENGTHS)["kernels"] > 300


@pytest.mark.slow
def test_plans_for_a_gpu_keep_the_meaning():
    assert soak(range(100), (64, 128), target="h100", runs=False)["kernels"] > 20
