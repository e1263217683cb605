"""`eggjit check`, as a rule's author uses it."""

import json
import re

import numpy as np
import pytest

import eggjit
from eggjit.check import check_rules, proof
from eggjit.cli import main


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(text, *options):
        (tmp_path / "mine.rules").write_text(text)
        status = main(["check", "mine.rules", "--examples", "30", *options])
        return status, "".join(capsys.readouterr())

    return run


def test_a_right_rule_passes_and_leaves_no_files(check, tmp_path):
    status, output = check("rule factor (stable): a @ c + b @ c => (a + b) @ c  if may_reorder(a, c)")
    assert status == 0 and re.match(r"tested +factor \(stable\) on \d+ instances\n1 tested\n", output)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.rules"]


def test_a_wrong_rule_gets_its_place_and_a_small_counterexample(check):
    status, output = check("\nrule zero (exact): x + 0 => x  if is_float(x)")
    assert status == 1 and "mine.rules:2" in output
    assert "x0 = -0.\n" in output and "output 0 is -0.0, and should be 0.0" in output


def test_json_holds_a_counterexample_that_can_be_run(check):
    status, output = check("rule zero (exact): x * 0 => 0\nrule fine (exact): abs(-x) => abs(x)", "--json")
    result = json.loads(output, parse_constant=pytest.fail)
    assert status == 1 and not result["ok"] and result["counts"]["failed"] == 1
    found = next(rule for rule in result["rules"] if rule["name"] == "zero")["counterexample"]
    left, right = eggjit.parse(found["left"]), eggjit.parse(found["right"])
    ((kind,), (given,)) = left.input_types, found["inputs"]
    x = np.array([float(text) for text in given["elements"]], eggjit.ir.DTYPES[kind.dtype]).reshape(kind.shape)
    assert eggjit.ir.evaluate(left, [x])[0].tobytes() != eggjit.ir.evaluate(right, [x])[0].tobytes()


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("-x => x  if is_int(x) and is_float(x)", "`is_float(x)` failed"),
        ("-x => x < x", "the right side was ill-typed"),
        ("exp(x < y) => x", "no well-typed program matches it"),
    ],
)
def test_a_rule_that_never_applies_is_untested(check, rule, cause):
    status, output = check(f"rule idle (exact): {rule}", "--examples", "5")
    assert status == 1 and "UNTESTED idle" in output and cause in output


def test_a_rule_that_would_stop_the_compiler_fails(check):
    status, output = check("rule second (exact): -(-x) => x  if shape(x)[1] > 0")
    assert status == 1 and "FAILED   second" in output and "out of range" in output


@pytest.mark.parametrize(
    "text",
    [
        "rule r (exact): reduce_max(-x, axes) => -reduce_min(x, axes)  if is_float(x)",
        "rule r (stable): reduce_sum(x.T, (0,)) => reduce_sum(x, (1,))  if rank(x) == 2",
        "rule r (stable): (a @ b).T <=> b.T @ a.T  if rank(a) == 2 and rank(b) == 2",
        "family odd = sin, tanh, erf\nrule r (exact): odd(-x) => -odd(x)",
        "rule r (exact): map(concatenate(*xs, axis)) => concatenate(*[map(x) for x in xs], axis)",
        "rule r (exact): maximum(x, y) => x  if is_int(x) and low(x) > high(y)",
        "rule r (exact): -(-x) => x  if size(x) > 500",
        "rule r (fast): log(x) + log(y) => log(x * y)",
        "op softplus(x) = log1p(exp(x))\nrule r (fast): log(logistic(x)) => -softplus(-x)",
        "fact r: tanh(x) => bounds(-1, 1)",
        "fact r: x.T => upper_triangular()  if rank(x) == 2 and is_lower_triangular(x)",
    ],
)
def test_right_rules_of_every_kind_pass(check, text):
    status, output = check(text)
    assert status == 0, output


def test_imported_files_are_checked_and_names_choose(check, tmp_path):
    (tmp_path / "other.rules").write_text("rule bad (exact): -x => x")
    text = 'import "other.rules"\nrule good (exact): abs(abs(x)) => abs(x)'
    assert check(text)[0] == 1 and check(text, "--rule", "good")[0] == 0


def test_a_shipped_file_can_be_named():
    assert {verdict.place.file.rsplit("/")[-1] for verdict in check_rules("solves.rules", examples=3)} == {
        "solves.rules"
    }


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("rule r (exact): -x =>", (), "mine.rules:1:"),
        ("rule negate (exact): -(-x) => x", ("--rule", "negat"), "did you mean `negate`?"),
        ("", ("--examples", "0"), "C002"),
        ("", ("--json", "--rule", "r"), '"code": "C001"'),
    ],
)
def test_bad_input_is_status_2(check, text, options, message):
    status, output = check(text, *options)
    assert status == 2 and message in output


def test_a_seed_repeats(check):
    text = "rule r (stable): (a - b) @ c => a @ c - b @ c"
    assert check(text, "--seed", "7") == check(text, "--seed", "7")


def test_without_z3_rules_are_tested(check, monkeypatch):
    monkeypatch.setattr(proof, "can_prove", lambda: False)
    status, output = check("rule r (exact): abs(-x) => abs(x)")
    assert status == 0 and "1 tested" in output and "install z3" in output


needs_z3 = pytest.mark.skipif(not proof.can_prove(), reason="needs z3")


@needs_z3
@pytest.mark.parametrize(
    ("rule", "status"),
    [
        ("abs(-x) => abs(x)", "proved"),
        ("(x & y) + (x | y) => x + y", "proved"),
        ("select(m, exp(x), exp(y)) => exp(select(m, x, y))", "proved"),
        ("sin(-x) => -sin(x)", "tested"),  # true, but z3 knows no sine
        ("abs(-x) => abs(x)  if size(x) != 7", "tested"),  # a scalar does not stand for every shape
        ("select(x * 3 == 370370367, 0, x) => x  if dtype(x) == 'i32'", "failed"),  # wrong at one value
    ],
)
def test_proofs(check, rule, status):
    assert json.loads(check(f"rule r (exact): {rule}", "--json")[1])["rules"][0]["status"] == status


@needs_z3
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "i8", "u8", "i64", "bool", "c64"])
def test_z3_and_the_interpreter_give_ops_one_meaning(dtype):
    import z3

    from eggjit.check import smt
    from eggjit.check.arrays import Recipe
    from eggjit.ir import DTYPES, OPS, Builder, IllTyped, Type, evaluate
    from eggjit.ir.types import widened

    kind, compared = Type((), dtype), 0
    for op, *attrs in [*zip(smt.MEANINGS[kind.kind]), *(("convert", other) for other in DTYPES)]:
        builder = Builder([kind] * OPS[op].arity)
        try:
            program = builder.finish([builder.add(op, builder.inputs, *attrs)])
        except IllTyped:
            continue
        for seed in range(20 * (program.nodes[-1].op == op)):
            args = Recipe("hard" if seed % 4 else "small", (), seed).arrays(program.input_types)
            found = smt.term(program.nodes[-1], [smt.constant(x, kind) for x in args], kind)
            if found.decl().kind() != z3.Z3_OP_UNINTERPRETED and not np.isnan(widened(args[0]).imag):
                wanted = smt.constant(evaluate(program, args)[0], program.output_types[0])
                assert z3.is_false(z3.simplify(z3.Distinct(found, wanted))), (op, attrs, args)
                compared += 1
    assert compared


def test_three_plain_rules_pass_as_a_newcomer_writes_them(check):
    status, output = check(
        "rule double_negation (exact):  -(-x) => x\n"
        "rule factor_left (stable):     a @ b + a @ c => a @ (b + c)\n"
        "rule log_of_exp (fast):        log(exp(x)) => x  if is_float(x)\n"
    )
    assert status == 0 and all(name in output for name in ("double_negation", "factor_left", "log_of_exp"))
    for dtype, fires in (("f32", True), ("f16", False)):
        inputs = ", ".join(f"{name}: {dtype}[8, 8]" for name in "abc")
        sides = (f"einsum(a, {name}, 'ab,bc->ac')" for name in "bc")
        program = eggjit.parse(f"def main({inputs}):\n    return add({', '.join(sides)})")
        assert ("factor_left" in eggjit.optimize(program, rules="mine.rules").report.rules_fired) == fires
