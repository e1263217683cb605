"""The shipped back ends pass the conformance suite, and the suite catches one that is wrong."""

import contextlib

import jax
import jax.numpy as jnp
import pytest

from eggjit import EggjitError, conformance
from eggjit.compat import VERSION
from eggjit.ir import DTYPES, OPS
from eggjit.ir.control import KERNEL_CALLS
from eggjit.lower import gpu
from eggjit.rules import load_rules
from eggjit.targets import load_target

needs_mosaic = pytest.mark.skipif(VERSION < (0, 11), reason="GPU kernels need JAX 0.11")
on_any_machine = lambda: contextlib.nullcontext() if jax.default_backend() == "gpu" else gpu.interpreted()


def test_every_op_that_a_kernel_can_hold_has_a_case():
    placed = {op for rule in load_rules("fusion.rules").of_kind("place") for op in rule.patterns[0].ops}
    assert {op for op in placed if not OPS[op].tags & {"dialect", "custom"}} <= set(conformance.BODIES)
    cases = lambda op: list(conformance.cases(op, conformance.DEFAULT_DTYPES, load_target("cpu")))
    assert all(any(op == node.op for body, _ in cases(op) for node in body.nodes) for op in conformance.BODIES)


def test_the_cpu_back_end_conforms_in_float32():
    assert {verdict.outcome for verdict in conformance.check("cpu", dtypes=["f32"])} == {"passed"}


@pytest.mark.slow
def test_the_cpu_back_end_conforms_in_every_real_dtype():
    conformance.assert_conforms("cpu", dtypes=[name for name in DTYPES if name[0] != "c"])


@needs_mosaic
def test_the_gpu_back_end_conforms_on_a_few_ops():
    with on_any_machine():
        conformance.assert_conforms("h100", ["exp"], ["f32"])


@needs_mosaic
@pytest.mark.slow
def test_the_gpu_back_end_conforms():
    with on_any_machine():
        conformance.assert_conforms("h100", dtypes=["f32"])


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda y: y * (1 + 1e-4), "on small inputs, output 0"),
        (jnp.nan_to_num, "on hard inputs"),
        (lambda y: y.astype("float16"), "it gave f16"),
        (lambda y: y.missing, "AttributeError"),
    ],
)
def test_a_wrong_back_end_fails(spoil, reason, monkeypatch):
    real = KERNEL_CALLS["cpu"]
    monkeypatch.setattr(conformance, "KERNEL_CALLS", {"cpu": lambda *args: list(map(spoil, real(*args)))})
    with pytest.raises(AssertionError, match=f"1 of 1 cases failed\n`mul`: {reason}"):
        conformance.assert_conforms("cpu", ["mul"], ["f32"])


def test_a_back_end_that_refuses_everything_does_not_pass(monkeypatch):
    monkeypatch.setattr(conformance, "scheduled", lambda *_: "it is shy")
    with pytest.raises(AssertionError, match="no case ran: it is shy"):
        conformance.assert_conforms("cpu", ["add"])


@pytest.mark.parametrize(
    ("args", "message"), [(["ascend910b"], "only plans"), (["cpu", ["addd"]], "`add`"), (["cpu", None, ["f33"]], "f33")]
)
def test_bad_requests_are_refused(args, message):
    with pytest.raises(EggjitError, match=message):
        conformance.check(*args)
