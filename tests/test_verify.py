import functools
import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eggjit
from eggjit.ir import OPS
from eggjit.ir.control import KERNEL_CALLS
from eggjit.verify import NotVerified, VerificationError, culprits

X = np.linspace(-1, 1, 64, dtype=np.float32)
M = np.random.default_rng(0).standard_normal((64, 64), np.float32)


@pytest.fixture(autouse=True)
def every_call_is_verified():
    with warnings.catch_warnings(action="error", category=NotVerified):
        yield


@pytest.fixture
def rules(tmp_path):
    def write(text):
        (tmp_path / "own.rules").write_text(text)
        return [tmp_path / "own.rules"]

    return write


def finding(function, *args, **options):
    with pytest.raises(VerificationError) as caught:
        eggjit.jit(function, verify=True, **options)(*args)
    return caught.value.finding


def test_right_results_pass():
    f = lambda a, v: {"chain": a @ a @ v, "soft": jax.nn.softmax(a * 30)}
    found = eggjit.jit(f, verify=True, kernels="always")(M, X)
    np.testing.assert_allclose(found["chain"], M @ M @ X, atol=1e-3)


def test_static_keyword_donated_and_key_arguments():
    @functools.partial(eggjit.jit, verify=True, static_argnums=1, donate_argnums=0)
    def f(x, mode, *, scale, key):
        return x * scale + len(mode), jax.random.split(key), jax.random.uniform(key, (3,))

    found, keys, _ = f(jnp.array(X), mode="abc", scale=2.0, key=jax.random.key(0))
    np.testing.assert_allclose(found, X * 2 + 3, rtol=1e-6)
    assert keys.shape == (2,) and f.__name__ == "f"
    assert "stablehlo" in f.lower(X, "abc", scale=2.0, key=jax.random.key(0)).as_text()


def test_a_wrong_rule_is_named_with_those_that_it_needs(rules):
    own = rules("rule fine (exact): abs(abs(x)) => abs(x)\nrule wrong (stable): sqrt(square(x)) => x\n")
    found = finding(lambda x: jnp.sqrt(x**2) + abs(abs(x)), X, rules=own)
    assert (found.cause, [rule.name for rule in found.rules]) == ("rules", ["wrong", "second_power"])
    assert "own.rules:2" in str(found) and "output 0 at [0] is 0.0, and should be 2.0" in str(found)


def test_it_is_the_users_own_inputs_that_count(rules):
    f = eggjit.jit(lambda x: jnp.sqrt(jnp.square(x)), verify=True, rules=rules("rule r (stable): sqrt(square(x)) => x"))
    np.testing.assert_array_equal(f(abs(X)), abs(X))
    with pytest.raises(VerificationError):
        f(X)


def test_a_wrong_fact_is_named_inside_a_loop(rules):
    f = lambda xs: jax.lax.map(lambda i: abs(-i), xs)
    own = rules("fact wrong: -x => nonnegative()")
    found = finding(f, np.arange(12, dtype=np.int32).reshape(3, 4), rules=own, kernels="always")
    assert [rule.name for rule in found.rules] == ["wrong", "absolute_of_nonnegative"]


def test_a_wrong_kernel_is_found_among_right_ones(monkeypatch):
    real = KERNEL_CALLS["cpu"]
    has_tanh = lambda body: any(node.op == "tanh" for node in body.nodes)
    faulty = lambda operands, body, *more: [y + has_tanh(body) for y in real(operands, body, *more)]
    monkeypatch.setitem(KERNEL_CALLS, "cpu", faulty)
    f = lambda a, b, c: (jnp.exp(a).sum(1), jnp.tanh(b).sum(1), jnp.sin(c).sum(1))
    with jax.default_device(jax.devices("cpu")[0]):
        found = finding(f, M, M[:32], M[:16], kernels="always", target="cpu")
    assert found.cause == "kernel" and [has_tanh(body) for body in found.kernels] == [True]


def test_xlas_own_fault_is_a_warning(monkeypatch):
    monkeypatch.setitem(OPS, "sin", replace(OPS["sin"], evaluate=OPS["cos"].evaluate))  # so that XLA seems wrong
    with pytest.warns(NotVerified, match="`jax.jit` is no nearer"):
        eggjit.jit(lambda x: jnp.sin(x), verify=True)(X)


def test_a_call_that_cannot_be_verified_says_so_and_runs_once():
    with pytest.warns(NotVerified, match="outermost"):
        np.testing.assert_allclose(jax.grad(eggjit.jit(lambda x: (x * x).sum(), verify=True))(X), 2 * X)
    calls = []
    with pytest.warns(NotVerified, match="effects"):
        eggjit.jit(lambda x: jax.debug.callback(calls.append, x), verify=True)(X)
    jax.effects_barrier()
    assert len(calls) == 1


def test_the_environment_switches_it_on_and_eggjit_off(monkeypatch, rules):
    own = rules("rule wrong (stable): abs(x) => x")
    monkeypatch.setenv("EGGJIT_VERIFY", "1")
    with pytest.raises(VerificationError):
        eggjit.jit(lambda x: abs(x), rules=own)(X)
    monkeypatch.setenv("EGGJIT_DISABLE", "1")
    np.testing.assert_array_equal(eggjit.jit(lambda x: abs(x), rules=own)(X), abs(X))


@pytest.mark.parametrize("guilty", [(0,), (99,), (70, 41, 3)])
def test_bisection_takes_few_runs(guilty):
    runs = []
    assert culprits(range(100), lambda some: runs.append(some) or set(guilty) <= set(some)) == guilty
    assert len(runs) <= 2 + 8 * len(guilty)


def test_bisection_blames_nobody_without_cause():
    assert culprits(range(9), lambda _: False) == culprits(range(9), lambda _: True) == ()


def test_verifying_through_via_is_never_skipped_in_silence(monkeypatch):
    with pytest.raises(eggjit.EggjitError, match="`via`"):
        eggjit.jit(jnp.sin, via=jax.jit, verify=True)
    monkeypatch.setenv("EGGJIT_VERIFY", "1")
    with pytest.warns(NotVerified, match="`via`"):
        eggjit.jit(jnp.sin, via=jax.jit)
