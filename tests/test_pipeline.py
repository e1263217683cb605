import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eggjit
from eggjit import pipeline
from eggjit.ir import Builder, Node, Program
from eggjit.targets import SHIPPED

PROGRAM = eggjit.parse("def main(x: f32[3]):\n    return sin(x)")


def sines_to_cosines(program, job):
    builder = Builder(program.input_types)
    nodes = tuple(node._replace(op="cos") if node.op == "sin" else node for node in program.nodes)
    return builder.finish(builder.inline(Program(nodes, program.outputs), builder.inputs))


def counting(calls, name, **more):
    return eggjit.Pass(name, lambda program, job: calls.append(name) or program, **more)


def test_passes_outside_the_cache_run_every_time():
    calls = []
    passes = [
        counting(calls, "last", before=None),
        counting(calls, "middle"),
        counting(calls, "first", before="lookup"),
    ]
    reports = [eggjit.optimize(PROGRAM, passes=passes).report for _ in range(2)]
    assert calls == ["first", "middle", "last", "first", "last"]
    assert [report.cached for report in reports] == [False, True]
    for report in reports:
        names = [name for name, _ in report.passes]
        assert (names[0], names[names.index("fuse") - 1], names[-1]) == ("first", "middle", "last")


def test_a_pass_can_be_replaced_and_is_part_of_the_key():
    assert eggjit.optimize(PROGRAM).program == PROGRAM
    assert "cos" in str(eggjit.optimize(PROGRAM, passes=[eggjit.Pass("rewrite", sines_to_cosines)]).program)


def test_jit_runs_what_a_pass_gives():
    fast = eggjit.jit(jnp.sin, passes=[eggjit.Pass("swap", sines_to_cosines)])
    np.testing.assert_allclose(fast(np.zeros(3, np.float32)), 1)


@pytest.mark.parametrize(
    ("versions", "before", "count"), [("112", "fuse", 2), ([None] * 3, "fuse", 3), ("111", None, 3)]
)
def test_only_passes_with_a_version_are_cached_on_disk(versions, before, count):
    calls = []
    for version in versions:
        pipeline.results.clear()
        eggjit.jit(jnp.tanh, passes=[counting(calls, "mine", before=before, version=version)])(np.ones(3, np.float32))
    assert len(calls) == count


def ill_typed(program, job):
    return Program((*program.nodes, Node("add", (0,), (), program.nodes[0].type)), (len(program.nodes),))


@pytest.mark.parametrize("run", [lambda program, job: 1 / 0, lambda program, job: None, ill_typed])
def test_a_failure_names_its_pass(run):
    with pytest.raises((ZeroDivisionError, eggjit.EggjitError)) as problem:
        eggjit.optimize(PROGRAM, passes=[eggjit.Pass("mine", run)])
    assert problem.value.__notes__ == ["in eggjit's pass `mine`"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (eggjit.Pass("a", print, "fuze"), "did you mean `fuse`"),
        (eggjit.Pass("store", print), "a place"),
        (print, "not a pass"),
    ],
)
def test_bad_passes_are_refused(given, words):
    with pytest.raises(eggjit.EggjitError, match=words):
        eggjit.optimize(PROGRAM, passes=[given])


@pytest.mark.parametrize(("run", "code"), [(lambda program, job: None, "O003"), (ill_typed, "V004")])
def test_a_pass_that_is_not_strict_has_its_faults_recorded(run, code):
    result = eggjit.optimize(PROGRAM, passes=[eggjit.Pass("mine", run, strict=False)])
    (note,) = result.report.notes
    assert result.program == PROGRAM and note.startswith(f"{code} in the pass `mine`")
    jitted = lambda strict: eggjit.jit(jnp.sin, passes=eggjit.Pass("mine", run, version="1", strict=strict))
    assert jitted(False)(np.zeros(1, np.float32)) == 0
    with pytest.raises(eggjit.EggjitError, match=code):
        jitted(True)(np.zeros(1, np.float32))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: eggjit.optimize(jnp.sin), "expected a Program"),
        (lambda: eggjit.validate("def main(): ..."), "expected a Program"),
        (lambda: eggjit.optimize(PROGRAM, rules=[3]), "not a path"),
        (lambda: eggjit.optimize(PROGRAM, passes=print), "not a pass"),
        (lambda: eggjit.jit(jnp.sin, target={}), "no value of `target`"),
        (lambda: eggjit.jit(jnp.sin, via="nnx"), "no value of `via`"),
        (lambda: eggjit.explain(jnp.sin, numeric="fast"), "did you mean `numerics`"),
    ],
)
def test_bad_arguments_are_refused(call, words):
    with pytest.raises(eggjit.EggjitError, match=words):
        call()


def test_a_device_is_a_target():
    assert eggjit.optimize(PROGRAM, rules=None, target=jax.devices("cpu")[0]).report.target == "cpu"


@pytest.mark.parametrize(("platform", "words"), [("CPU", "`cpu`"), ("gpu", "`cuda`"), ("cpuu", "no back end")])
def test_a_misspelt_platform_is_refused(platform, words, tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(SHIPPED["cpu"].read_text().replace('"cpu"', f'"{platform}"'))
    with pytest.raises(eggjit.EggjitError, match=words):
        eggjit.jit(jnp.sin, target=path)(np.zeros(3, np.float32))
