"""Operators beside NetKet's own, where it is installed."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("netket"), reason="NetKet is not installed"),
]


def run(*args):
    """In a process of its own, because importing NetKet turns on 64-bit types for good."""
    done = subprocess.run([sys.executable, *args], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_dense_matrices_equal_netkets():
    assert run("-m", "tests.test_operators_netket").split() == ["ising", "heisenberg", "j1_j2", "bose_hubbard"]


def test_a_ground_state_run_converges():
    found, exact = (float(line.split()[-1]) for line in run("examples/operators.py").splitlines()[-2:])
    assert found == pytest.approx(exact, rel=2e-3)


def compare_dense_matrices():
    import jax.numpy as jnp
    import netket as nk
    import numpy as np

    from eggjit.operators import Space, compile, emit, flip, shift, swap, term

    square, ring, chain = nk.graph.Square(3), nk.graph.Chain(8, max_neighbor_order=2), nk.graph.Chain(4)
    spins, balanced = nk.hilbert.Spin(0.5, 9), nk.hilbert.Spin(0.5, 8, total_sz=0)
    bosons = nk.hilbert.Fock(3, 4, n_particles=4)
    zz, exchange = emit(element=lambda a, b: a * b), emit(swap(), 2, where=lambda a, b: a != b)
    hops = (
        emit(shift(-1, 1), lambda a, b: jnp.sqrt(a * (b + 1))),
        emit(shift(1, -1), lambda a, b: jnp.sqrt(b * (a + 1))),
    )
    models = {
        "ising": (
            nk.operator.Ising(spins, square, h=0.7),
            lambda s: term(s, square.edges(), zz) - 0.7 * term(s, s.sites, emit(flip())),
        ),
        "heisenberg": (
            nk.operator.Heisenberg(spins, square, sign_rule=False),
            lambda s: term(s, square.edges(), zz, exchange),
        ),
        "j1_j2": (
            nk.operator.Heisenberg(balanced, ring, J=[1, 0.4], sign_rule=[False, False]),
            lambda s: term(s, ring.edges(), zz, exchange, weights=[(1, 0.4)[color] for color in ring.edge_colors]),
        ),
        "bose_hubbard": (
            nk.operator.BoseHubbard(bosons, chain, U=4, V=0.5, J=1, mu=0.25),
            lambda s: (
                term(s, s.sites, emit(element=lambda n: 2 * n * (n - 1) - 0.25 * n))
                + 0.5 * term(s, chain.edges(), zz)
                - term(s, chain.edges(), *hops)
            ),
        ),
    }
    for name, (theirs, build) in models.items():
        ours = compile(build(Space.of(theirs.hilbert))).to_netket(theirs.hilbert, hermitian=True)
        np.testing.assert_allclose(ours.to_dense(), theirs.to_dense(), atol=1e-12)
        np.testing.assert_allclose(nk.exact.lanczos_ed(ours), nk.exact.lanczos_ed(theirs))
        assert ours.max_conn_size <= theirs.max_conn_size
        print(name)


if __name__ == "__main__":
    compare_dense_matrices()
