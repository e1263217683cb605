"""Each feature of the rule language, and each of its errors."""

import gc
import re
import weakref
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import eggjit
from eggjit.diagnostics import EggjitError
from eggjit.egraph import saturate
from eggjit.rules import load_rules
from eggjit.rules.functions import FUNCTIONS

ROOT = Path(__file__).parent.parent
INPUTS = "x: f32[8], y: f32[8], i: i32[8], m: f32[8, 8], n: f32[8, 8], t: f32[2, 8, 8]"


@pytest.fixture
def write(tmp_path):
    def write(text, name="own.rules"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write


def program(expression):
    return eggjit.parse(f"def main({INPUTS}):\n    return {expression}")


def optimize(expression, rules, **options):
    return eggjit.optimize(program(expression), rules=rules, kernels="never", **options)


# These rules show the mechanism, and need not be true. name: the rules, a program, and what it becomes
FEATURES = {
    "operators": ("rule r (exact): (a - b) + b => a", "add(sub(x, y), y)", "x"),
    "either order": ("rule r (exact): (a - b) + b => a", "add(y, sub(x, y))", "x"),
    "a repeated variable": ("rule r (exact): (a - b) + b => a", "add(sub(x, y), x)", None),
    "a named part": ("rule r (exact): sin(inner := cos(_)) => inner", "sin(cos(x))", "cos(x)"),
    "a number": ("rule r (exact): sin(a) * 0.1 => a", "mul(sin(x), full(0.1, (8,), 'f32'))", "x"),
    "a signed zero": ("rule r (exact): sin(a) - -0.0 => a", "sub(sin(x), full(0.0, (8,), 'f32'))", "sin(x)"),
    "a number on the right": ("rule r (exact): sin(_) => 2", "sin(x)", "full(2.0, (8,), 'f32')"),
    "a family": ("family f = sin, cos\nrule r (exact): f(f(a)) => f(a)", "sin(sin(x)), cos(cos(x))", "sin(x), cos(x)"),
    "one member of a family": ("family f = sin, cos\nrule r (exact): f(f(a)) => f(a)", "sin(cos(x))", None),
    "a family by tag": (
        "rule r (exact): fold(sin(a), k) => fold(a, k)",
        "reduce_max(sin(m), (1,))",
        "reduce_max(m, (1,))",
    ),
    "any rank": (
        "rule r (exact): sin(a) @ b => a @ b",
        "einsum(sin(t), t, 'zab,zbc->zac')",
        "einsum(t, t, 'abc,acd->abd')",
    ),
    "a transpose": ("rule r (exact): sin(a.T) => a", "sin(view(m, (1, 0), (8, 8)))", "m"),
    "an axis": (
        "rule r (exact): reduce_max(-a, (k,)) => reduce_min(a, (1 - k,))",
        "reduce_max(neg(m), (0,))",
        "reduce_min(m, (1,))",
    ),
    "a literal axis": ("rule r (exact): reduce_max(-a, (1,)) => reduce_min(a, (1,))", "reduce_max(neg(m), (0,))", None),
    "a list of operands": (
        "rule r (exact): sin(concatenate(*parts, k)) => concatenate(*[parts[1] for _ in parts], k)",
        "sin(concatenate(x, y, 0))",
        "concatenate(y, y, 0)",
    ),
    "a guard": ("rule r (exact): sin(a) => a if rank(a) == 2 and is_float(a)", "sin(x), sin(m)", "sin(x), m"),
    "a guard on identity": ("rule r (exact): pow(a, b) => a if a != b", "pow(x, x), pow(x, y)", "pow(x, x), x"),
    "a for clause": ("rule r (exact): sin(a) => k for k, in [shape(a)] if k", "sin(x)", "full(8.0, (8,), 'f32')"),
    "a choice": ("rule r (exact): pow(a, b) => a if False or rank(a) > 1", "pow(x, y), pow(m, n)", "pow(x, y), m"),
    "a conditional": ("rule r (exact): pow(a, b) => (a if rank(a) > 1 else b)", "pow(x, y), pow(m, n)", "y, m"),
    "an ill-typed right side": ("rule r (exact): reduce_max(a, _) => a", "reduce_max(m, (0,))", None),
    "several patterns": ("rule r (exact): sin(a), cos(a) => -a, a", "sin(x), cos(x), sin(y)", "neg(x), x, sin(y)"),
    "a pattern that only looks": ("rule r (exact): sin(a), (e := exp(a)) => e", "sin(x), exp(x)", "exp(x), exp(x)"),
    "two ways, forward": ("rule r (exact): sin(cos(a)) <=> -a", "sin(cos(x))", "neg(x)"),
    "two ways, back": ("rule r (exact): -a <=> sin(cos(a))", "sin(cos(x))", "neg(x)"),
    "a declared op": (
        "op twice(f) = sin(sin(f))\nrule r (exact): twice(twice(a)) => twice(a)",
        "sin(sin(sin(sin(x))))",
        "sin(sin(x))",
    ),
    "a declared guard": (
        "op wide(a) = size(a) > 8\nrule r (exact): sin(a) => a if wide(a)",
        "sin(x), sin(m)",
        "sin(x), m",
    ),
    "maybe_view": (
        "rule r (exact): sin(maybe_view(cos(a), axes)) => view(a, axes, (8, 8))",
        "sin(cos(m)), sin(view(cos(n), (1, 0), (8, 8)))",
        "m, view(n, (1, 0), (8, 8))",
    ),
    "a class that is too loose": ("rule r (fast): sin(a) => a", "sin(x)", None),
    "disable": ("disable double_negation", "neg(neg(x))", None),
    "bounds that merge": (
        "fact above: sin(_) => bounds(-1, inf)\nfact below: sin(_) => bounds(-inf, 1)\n"
        "rule r (exact): cos(a) => a if low(a) == -1 and high(a) == 1",
        "cos(sin(x)), cos(x)",
        "sin(x), cos(x)",
    ),
    "a sign": (
        "fact f: sqrt(_) => nonnegative()\nrule r (exact): cos(a) => a if is_nonnegative(a)",
        "cos(sqrt(x))",
        "sqrt(x)",
    ),
    "a constant": (
        "fact f: a - a => constant(0) if is_int(a)\nrule r (exact): -a => a if is_constant(a)",
        "neg(sub(i, i))",
        "sub(i, i)",
    ),
    "symmetry": (
        "fact f: sin(_) => symmetric()\nrule r (exact): cos(a) => a if is_symmetric(a)",
        "cos(exp(sin(m)))",
        "exp(sin(m))",
    ),
    "diagonal": (
        "fact f: sin(_) => diagonal()\nrule r (exact): cos(a) => a if is_diagonal(a)",
        "cos(sin(m))",
        "sin(m)",
    ),
    "two triangles": (
        "fact f: sin(_) => lower_triangular()\nfact g: sin(-_) => upper_triangular()\n"
        "rule r (exact): cos(a) => a if is_diagonal(a)",
        "cos(sin(neg(m))), cos(sin(m))",
        "sin(neg(m)), cos(sin(m))",
    ),
    "lines and comments": (
        "# one\n\nrule r (exact):  # two\n  sin(a)\n\n  # three\n\t=> a\n  if dtype(a) != '#'\n",
        "sin(x)",
        "x",
    ),
    "as a page shows it": ("rule\xa0r (exact):\n\xa0\xa0sin(a)\xa0=> a", "sin(x)", "x"),
    "as Windows saves it": ("\ufeffrule r (exact):\r\n    sin(a) => a\r\n", "sin(x)", "x"),
}


@pytest.mark.parametrize("name", FEATURES)
def test_feature(name, write):
    text, before, after = FEATURES[name]
    assert str(optimize(before, write(text)).program) == str(program(after or before))


def test_a_for_clause_gives_a_result_for_each_item(write):
    rules = write("rule r (exact): pow(a, b) => z for z in [a, b] if z == b")
    assert optimize("pow(x, y)", rules).program == program("y")


@pytest.mark.parametrize(("mode", "fired"), [("exact", {"first", "second"}), ("exact, replace", {"first"})])
def test_a_replaced_node_matches_no_later_rule(mode, fired, write):
    rules = write(f"rule first ({mode}): sin(a) => cos(a)\nrule second (exact): sin(a) => tanh(a)")
    assert set(optimize("sin(x)", rules).report.rules_fired) == fired


@pytest.mark.parametrize(("stage", "fires"), [("simplify", False), ("order", True), ("mine", True)])
def test_stages_run_in_order(stage, fires, write):
    stages = ", ".join([*load_rules().stages, "mine"])
    text = (
        f"stages {stages}\nstage explore\nrule a (exact): sin(a) => cos(a)\nstage {stage}\nrule b (exact): cos(a) => a"
    )
    assert ("b" in optimize("sin(x)", write(text)).report.rules_fired) == fires


def test_imports_are_relative_and_may_be_circular(write):
    write('import "../own.rules"\nfamily wave = sin, cos\nrule inner (exact): tanh(a) => a', "lib/waves.rules")
    own = write('import "lib/waves.rules"\nimport "default.rules"\nrule outer (exact): wave(a) => a')
    assert optimize("tanh(cos(x))", own).program == program("x")


def test_an_edited_file_is_read_again(write):
    write('import "part.rules"')
    for op in ("sin", "cos"):
        rules = write(f"rule r (exact): {op}(a) => a", "part.rules").with_name("own.rules")
        assert optimize(f"{op}(x)", rules).program == program("x")


def test_a_short_file_changes_what_jit_runs(write):
    rules = write("# Wrong, so that it shows.\nrule r (stable):\n    tanh(x)\n    => x\n    if is_float(x)\n")
    x = np.float32([1, 2, 3])
    np.testing.assert_array_equal(eggjit.jit(lambda x: jnp.tanh(x), rules=[rules])(x), x)
    np.testing.assert_allclose(eggjit.jit(lambda x: jnp.tanh(x))(x), np.tanh(x), rtol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "op tan(x) = sin(x) / cos(x)\nrule own (fast, replace): tan(x) => x",
        "op scaling(x) = sin(x) / cos(x)\nrule own (fast, replace): scaling(x) => x",
        "op sum(x) = x\nrule own (fast, replace): sin(x) / cos(x) => sum(x)",
        "family root = sin\nfamily inside = cos\nrule own (fast, replace): root(x) / inside(x) => x",
        "family sum = div\nrule own (fast, replace): sum(sin(x), cos(x)) => x  if rank(x) == 1",
        "rule own (fast, replace): sin(scatter) / cos(scatter) => scatter",
    ],
)
def test_a_user_s_name_hides_a_shipped_one(text, write):
    assert optimize("div(sin(x), cos(x))", write(text), numerics="fast").program == program("x")


# The caret must point at `^`, which is taken out.
ERRORS = [
    ("R001", "^rul r (exact): -x => x", "did you mean `rule`?"),
    ("R001", "^rule r: -x => x", "double_negation"),
    ("R001", "rule r (exact): -x -> x^", "=>"),
    ("R001", "rule r (exact): -x =>^", ""),
    ("R001", "rule r (exact): sin^(x => x", "brackets"),
    ("R001", "rule r (exact): sin(x) => x^)", "brackets"),
    ("R001", "rule r (exact): sin(x) => x\n^if is_float(x)", "indent"),
    ("R002", f"^rule r (exact): -x => x{' ' * 4000}+ 0", "split"),
    ("R002", f"rule r (exact): ^{'-' * 13}x => x", "split"),
    ("R002", f"rule ^r (exact): -x => x{' for a in ()' * 5}", "split"),
    ("R002", "op f(x) = x + x + x + x + x + x\nrule r (exact): -x => ^f(f(f(f(x))))", "split"),
    ("R003", "rule r (exact): -x => x\nrule ^r (exact): -x => x", "rename"),
    ("R003", "op twice(x) = x + x\nfamily ^twice = add", "another"),
    ("R003", "op f(^x, x) = x", "own"),
    ("R004", "rule r (exact): -^x[0] => x", "ops, variables"),
    ("R004", "rule r (exact): -x => ^x.shape", "did you mean `shape`?"),
    ("R004", "rule r (exact): -x => ^__import__('os').getcwd()", ""),
    ("R004", "rule r (exact): -x => (^lambda: x)", ""),
    ("R004", "rule r (exact): ^reduce_max(x, axes=k) => x", ""),
    ("R005", "rule r (exact):\n    -^expp(x) => x", "did you mean `exp`?"),
    ("R005", "rule r (exact): -é => é if ^is_flot(é)", "did you mean `is_float`?"),
    ("R005", "family f = sin, ^si", "did you mean `sin`?"),
    ("R006", "rule r (exact): ^reduce_max(x) => x", "reduce_max(x, axes)"),
    ("R006", "rule r (exact): -x => x if ^rank(x, 1)", "rank(x)"),
    ("R007", "rule r (exact): ^x => -x", "apply an op"),
    ("R007", "rule r (exact): -x, ^-y => x, y", "share"),
    ("R008", "rule r (exact): ^reduce_max(x, x) => x", "own name"),
    ("R009", "rule r (exact): -value => ^valeu", "did you mean `value`?"),
    ("R009", "rule r (exact): -x => ^plus(x, x)", "use it there"),
    ("R009", "rule r (exact): x - ^y <=> -x", "use it on the left"),
    ("R010", "rule r (exact): -x => x if is_positive(^exp(x))", "match it"),
    ("R010", "rule r (exact): x / x => 1 if ^x != 0", "is_positive(x)"),
    ("R010", "rule r (exact): abs(x) => x if ^x >= 0", "is_positive(x)"),
    ("R010", "rule r (exact): abs(x) => (x if ^x else -x)", "is_positive(x)"),
    ("R011", 'import "^nowhere.rules"', "folder"),
    ("R012", "rule r (^quick): -x => x", "exact, stable, fast"),
    ("R012", "rule r (exact, replace): -x ^<=> ~x", "remove"),
    ("R013", "rule r (exact): -x => ^x, x", "pattern"),
    ("R013", "place p (registers -> registers): -x, ^~x", "one for each"),
    ("R014", "fact f: -x => ^positive()", "nonnegative()"),
    ("R014", "fact f: -x => ^bounds(0)", "bounds(NUMBER, NUMBER)"),
    ("R015", "^disable double_negatoin", "did you mean `double_negation`?"),
    ("R015", "^stage later", "stages"),
    ("F004", "rule r (exact): x + ^* y => x", "Python's syntax"),
    ("F005", f"rule r (exact): -x => {'-' * 58}^{'-' * 20}x", "name its parts"),
]


@pytest.mark.parametrize(("code", "text", "fix"), ERRORS, ids=[f"{code} {text[:40]!r}" for code, text, _ in ERRORS])
def test_error(code, text, fix, write):
    path, before = write(text.replace("^", "")), text.partition("^")[0].split("\n")
    with pytest.raises(EggjitError) as caught:
        load_rules(path)
    (found,) = caught.value.diagnostics
    assert (found.code, found.place.file, found.place.line) == (code, str(path), len(before))
    assert found.place.column == len(before[-1]) and found.fix and fix in found.fix


def test_every_error_is_shown_at_once_with_a_caret(write):
    path = write("rule a (exact): expp(x) => x\nrule b (exact): -x => x\nrule c (exact): -x => y\n")
    with pytest.raises(EggjitError) as caught:
        load_rules(path)
    assert str(caught.value).splitlines() == [
        f"{path}:1:17: error[R005]: there is no op `expp`",
        "    rule a (exact): expp(x) => x",
        "                    ^",
        "  fix: did you mean `exp`?",
        f"{path}:3:23: error[R009]: `y` is not bound",
        "    rule c (exact): -x => y",
        "                          ^",
        "  fix: use it on the left",
    ]


@pytest.mark.parametrize(
    ("code", "content"), [("F001", None), ("F002", "#".encode("utf-16")), ("F003", "#" * 2**21)], ids=range(3)
)
def test_an_unreadable_file(code, content, write, tmp_path):
    with pytest.raises(EggjitError, match=code):
        load_rules(write(content) if content else tmp_path / "absent.rules")


MANY = str([0] * 200)


@pytest.mark.parametrize(
    "guard",
    [
        "if shape(a)[5]",
        "if rank(3)",
        "if all(z != 0 for z in [a])",
        "for p, q in shape(a)",
        f"for p in {MANY} for q in {MANY} for s in {MANY} for t in {MANY} if p",
    ],
    ids=lambda guard: guard[:24],
)
def test_a_guard_that_fails_as_it_runs_names_its_rule(guard, write):
    with pytest.raises(EggjitError, match=r"own.rules:1:6: error\[R020\]: `r` failed on f32\[8\]"):
        optimize("sin(x)", write(f"rule r (exact): sin(a) => a {guard}"))


def test_an_ill_typed_right_side_keeps_no_egraph_alive(write):
    rules = load_rules(write("rule r (exact): reduce_max(a, _) => a"))
    found = saturate(program("reduce_max(m, (0,))"), rules, "exact")
    graph, refusals = weakref.ref(found.graph), found.tallies["r"].refusals
    del found
    gc.collect()
    assert refusals and graph() is None


def test_a_rule_that_never_ends_spends_a_budget(write):
    result = optimize("sin(x)", write("rule r (exact): sin(a) => sin(-a)\ndisable double_negation"))
    assert result.program == program("sin(x)") and "budget" in result.report.notes[0]


def test_the_reference_has_every_code_and_function():
    reference = (ROOT / "docs/rule-language.md").read_text(encoding="utf-8")
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "eggjit/rules").glob("*.py"))
    codes = set(re.findall(r'"(R\d{3})"', sources))
    assert codes == set(re.findall(r"R\d{3}", reference)) == {code for code, *_ in ERRORS if code[0] == "R"} | {"R020"}
    general = {name for name, function in FUNCTIONS.items() if function.__module__ == "eggjit.rules.functions"}
    assert not general - set(re.findall(r"`(\w+)", reference))


def test_a_users_rule_may_have_a_shipped_rules_name(write):
    text = "rule double_negation (exact): sin(cos(x)) => x\n"
    used = lambda text: set(optimize("sin(cos(x)), neg(neg(y))", write(text)).report.rules_used)
    assert used(text) == {"double_negation", "shipped_double_negation"}
    assert used(text + "disable shipped_double_negation") == {"double_negation"}
    assert used(text + "disable double_negation") == {"shipped_double_negation"}
    assert optimize("neg(neg(y))", ()).report.rules_used == ["double_negation"]
