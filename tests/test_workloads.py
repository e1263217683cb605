"""Every benchmark workload and every numerical trap, through `eggjit.jit`."""

from functools import cache

import jax
import pytest

import eggjit
from benchmarks.traps import TRAPS
from benchmarks.workloads import WORKLOADS, Inputs
from eggjit.timing import agrees, temporary_bytes

SCALE = 0.037  # small, and it makes most sizes odd


@cache
def case(name):
    return WORKLOADS[name].build(Inputs(SCALE))


def test_no_workload_or_trap_is_missing():
    assert (len(WORKLOADS), len(TRAPS)) == (35, 26)


@pytest.mark.parametrize("kernels", ["auto", "always"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_is_right(name, kernels):
    function, args = case(name)
    assert agrees(eggjit.jit(function, kernels=kernels)(*args), function, args)


@pytest.mark.parametrize("name", TRAPS)
def test_trap_accepts_jax_and_catches_the_tempting_rewrite(name):
    program, tempting, args, check = TRAPS[name]
    assert check(jax.jit(program)(*args), program, args)
    assert not check(jax.jit(tempting)(*args), program, args)


@pytest.mark.parametrize("kernels", ["auto", "always"])
@pytest.mark.parametrize("name", TRAPS)
def test_trap_is_avoided(name, kernels):
    program, _, args, check = TRAPS[name]
    assert check(eggjit.jit(program, kernels=kernels)(*args), program, args)


@pytest.mark.parametrize("name", ["gravity", "gaussian_kernel_matvec"])
def test_pairwise_sums_hold_no_square_temporary(name):
    function, args = WORKLOADS[name].build(Inputs(0.5))
    assert temporary_bytes(eggjit.jit(function), args) < len(args[0]) ** 2 / 4


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.1, 0.37, 1])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_is_right_at_larger_sizes(name, scale):
    function, args = WORKLOADS[name].build(Inputs(scale))
    assert agrees(eggjit.jit(function)(*args), function, args)
