"""The whole compiler on random programs. benchmarks/soak.py runs the same check for longer."""

from collections import Counter

import jax
import pytest
from hypothesis import HealthCheck, find, given, settings
from hypothesis import strategies as st

import eggjit
from benchmarks.soak import LENGTHS, Case, drawn, fault, gradient
from eggjit.check import inputs, programs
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


def soak(seeds, lengths=(1, 2, 3, 4), **changes):
    seen = Counter()
    with jax.enable_x64():
        for seed in seeds:
            case = drawn(seed, lengths)._replace(**changes)
            problem = fault(case, seen)
            assert not problem, f"seed {seed}\n{case.program}\n{problem}"
    return seen


def test_rules_fire_and_kernels_are_made_on_what_is_drawn():
    seen = soak(range(25), runs=False)
    assert sum(key.startswith("rule ") for key in seen) >= 40
    assert seen["kernels"] >= 10 and seen["unbounded"] < 0.2 * seen["elements"]


def test_the_check_sees_a_wrong_rule(tmp_path, monkeypatch):
    (tmp_path / "wrong.rules").write_text("rule swapped (exact, replace): x - y => y + x")
    optimize = eggjit.optimize
    monkeypatch.setattr(
        eggjit, "optimize", lambda program, _, *more: optimize(program, tmp_path / "wrong.rules", *more)
    )
    with pytest.raises(AssertionError, match="rewriting: output"):
        soak(range(25), runs=False)


@pytest.mark.slow
def test_a_short_soak():
    assert soak(range(100, 400), LENGTHS)["kernels"] > 300


@pytest.mark.slow
def test_plans_for_a_gpu_keep_the_meaning():
    assert soak(range(100), (64, 128), target="h100", runs=False)["kernels"] > 20
