"""A traced program means what the function means: in the interpreter, in XLA, and after a trip through the cache."""

import itertools
import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import eggjit
from eggjit import storage
from eggjit.ir import evaluate

rng = np.random.default_rng(0)
X = rng.normal(size=(4, 6)).astype(np.float32)
INDICES = np.array([3, -1, 0, 9, 3], np.int32)
TRIANGLE = (np.eye(6) * 3 + rng.normal(size=(6, 6))).astype(np.float32)

MODELLED = {
    "clipped gather": lambda x, i: x[i],
    "filled gather": lambda x, i: x.at[:, i].get(mode="fill", fill_value=7),
    "batched gather": lambda x, i: jnp.take_along_axis(x, i[:4, None], 1),
    "dynamic index": lambda x, i: [lax.dynamic_slice(x, (i[k], i[k - 1]), (1 + 3 * (k % 2), 1)) for k in range(4)],
    "tile": lambda x, i: jnp.tile(x, (2, 1, 3)),
    "scatter": lambda x, i: x.at[i].add(1.0),
    "layout": lambda x, i: jnp.stack(jnp.split(jnp.pad(x.T, 1)[::2], 2, 1), 1).reshape(-1),
    "mixed product": lambda x, i: lax.dot(x, x.T.astype(jnp.bfloat16), preferred_element_type=np.float32),
    "scan": lambda x, i: lax.scan(lambda c, r: (c + r, c * r), x[0], x, reverse=True),
    "while and cond": lambda x, i: lax.fori_loop(0, i[0], lambda k, y: lax.switch(k, [jnp.sin, jnp.cos], y), x),
    "constants": lambda x, i: (x * X, x.astype(np.complex64) * 1j, jnp.where(x > 0, -0.0, np.nan)),
}
for side, low, turned in itertools.product([False, True], repeat=3):
    solve = partial(lax.linalg.triangular_solve, TRIANGLE, left_side=side, lower=low, transpose_a=turned)
    MODELLED[f"solve {side} {low} {turned}"] = lambda x, i, solve=solve, side=side: solve(x.T if side else x)
PASSED = {
    "sort": lambda x, i: jnp.sort(x, stable=False),
    "scatter max": lambda x, i: x.at[i].max(0.0),
    "random": lambda x, i: jax.random.uniform(jax.random.key(i[0]), (3,)),
}


@pytest.mark.parametrize("name", [*MODELLED, *PASSED])
def test_meaning(name):
    function = (MODELLED | PASSED)[name]
    program = eggjit.trace(function)(X, INDICES)
    assert any(node.op == "primitive" for node in program.walk()) == (name in PASSED)
    wanted = jax.tree.leaves(jax.jit(function)(X, INDICES))
    for results in (evaluate(program, [X, INDICES]), jax.tree.leaves(program(X, INDICES))):
        for got, expected in zip(results, wanted, strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)
    assert storage.decoded(json.loads(json.dumps(storage.encoded(program)))) == program


def test_a_closure_that_changes_after_tracing_does_not_change_the_derivative():
    scale = [2.0]
    program = eggjit.trace(lambda x: x * scale[0])(1.0)
    scale[0] = 3.0
    assert jax.grad(program)(jnp.float32(1)) == 2
