"""Runs the cases in specs/. specs/README.md describes them."""

import ast
import os
import re
from pathlib import Path
from typing import NamedTuple

import jax
import pytest

import eggjit
from eggjit.check.oracle import compare
from eggjit.cli.inputs import random_arrays
from eggjit.ir.foreign import abstract
from eggjit.ir.program import attribute_text
from eggjit.rules import load_rules
from eggjit.rules.expression import evaluate
from eggjit.rules.facts import Facts
from eggjit.rules.loader import SHIPPED
from eggjit.rules.terms import ProgramTerms, Term

SPECS = Path(__file__).parent.parent / "specs"
CASE = re.compile(r"^case (\w+)\n((?:  .*\n)+)", re.MULTILINE)
FIELD = re.compile(r"^  (\w+) +(.*(?:\n   +.*)*)", re.MULTILINE)
INPUTS = {"given", "jax", "ir", "with", "rules", "needs"}


class Case(NamedTuple):
    path: Path
    name: str
    fields: list[tuple[str, str]]

    def values(self, *keys):
        return [value for key, value in self.fields if key in keys]

    def names(self, *keys):
        return [name for value in self.values(*keys) for name in re.findall(r"\w+", value)]


def read_cases(path):
    text = path.read_text(encoding="utf-8")
    stray = re.findall(r"^[^#\n].*", CASE.sub(lambda case: FIELD.sub("", case[2]), text), re.MULTILINE)
    assert not stray, f"{path}: this line is in no case: {stray[0]}"
    fields = lambda body: [(key, " ".join(value.split())) for key, value in FIELD.findall(body)]
    return [Case(path, name, fields(body)) for name, body in CASE.findall(text)]


CASES = [case for path in sorted(SPECS.glob("*.spec")) for case in read_cases(path)]


class Run:
    """One case, optimized."""

    def __init__(self, case, folder, without=None):
        (given,) = case.values("given") or [""]
        self.names = re.findall(r"(\w+):", given)
        self.program = eggjit.parse(f"def main({given}):\n    return {''.join(case.values('ir')) or '()'}")
        for expression in case.values("jax"):
            modules = {"jax": jax, "jnp": jax.numpy, "lax": jax.lax, "pin": eggjit.pin}
            function = eval(f"lambda {', '.join(self.names)}: ({expression})", modules)
            self.program = eggjit.trace(function)(*map(abstract, self.program.input_types))
        self.rules = folder / f"without_{without}.rules"
        self.rules.write_text("\n".join([*case.values("rules"), f"disable {without}" if without else ""]))
        self.options = dict(pair.split("=") for line in case.values("with") for pair in line.split())
        self.result, self.report = eggjit.optimize(self.program, rules=[self.rules], **self.options)

    def expression(self):
        """The result on one line."""
        texts = list(self.names)
        for node in self.result.nodes[len(texts) :]:
            attrs = [attribute_text(attr, lambda _: "...") for attr in node.attrs]
            texts.append(f"{node.op}({', '.join([*(texts[k] for k in node.args), *attrs])})")
        return ", ".join(texts[k] for k in self.result.outputs)

    def holds(self, guard):
        graph = ProgramTerms(self.program, Facts(load_rules(self.rules).of_kind("fact")))
        return evaluate(ast.parse(guard, mode="eval").body, {"result": Term(graph, self.program.outputs[0])}, False)

    def unmet(self, case):
        return [f"{key} {value}" for key, value in case.fields if key not in INPUTS and not EXPECT[key](self, value)]


def words(value):
    return set(re.findall(r"\w+", value))


def moves(run):
    return [" -> ".join(move) for kernel in run.report.kernels for move in kernel.moves]


def main_text(run):
    """Without the inputs, and without the bodies of kernels and loops."""
    return str(run.result).partition("def main")[2].partition("\n")[2]


EXPECT = {
    "uses": lambda run, names: words(names) <= set(run.report.rules_used),
    "fires": lambda run, names: words(names) <= set(run.report.rules_fired),
    "never": lambda run, names: all(verdict.cause not in ("used", "cost") for verdict in verdicts(run, names)),
    "has": lambda run, text: text in str(run.result),
    "lacks": lambda run, text: text not in main_text(run),
    "kernels": lambda run, count: len(run.report.kernels) == int(count),
    "moves": lambda run, pairs: set(pairs.split(", ")) <= set(moves(run)),
    "only": lambda run, pairs: sorted(pairs.split(", ")) == sorted(moves(run)),
    "units": lambda run, names: names.split(", ") == [kernel.unit for kernel in run.report.kernels],
    "saves": lambda run, factor: run.report.after.operations * float(factor) <= run.report.before.operations,
    "holds": Run.holds,
    "gives": lambda run, text: run.expression() == text,
}


def verdicts(run, names):
    """A misspelt name is an error here, so that `never` cannot pass for that reason."""
    return eggjit.explain(run.program, words(names), rules=[run.rules], **{"target": "cpu"} | run.options)().verdicts


def updated(text, name, expression):
    def rewrite(case):
        field = lambda found: f"  gives   {expression}" if found[1] == "gives" and case[1] == name else found[0]
        return FIELD.sub(field, case[0])

    return CASE.sub(rewrite, text)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.path.stem}:{case.name}")
def test_spec(case, tmp_path):
    for message in case.values("refused"):
        with pytest.raises(eggjit.EggjitError, match=re.escape(message)):
            Run(case, tmp_path)
        return
    assert any(key in EXPECT for key, _ in case.fields), "the case expects nothing"
    run = Run(case, tmp_path)
    if os.environ.get("UPDATE_SPECS") and case.values("gives"):
        case.path.write_text(updated(case.path.read_text("utf-8"), case.name, run.expression()), "utf-8")
        case = next(each for each in read_cases(case.path) if each.name == case.name)
    report = run.report
    if lacking := [note for note in report.notes if "need JAX" in note]:
        pytest.skip(lacking[0])
    assert not run.unmet(case), f"\n{run.result}\nused: {report.rules_used}\nfired: {report.rules_fired}"
    for name in case.names("needs"):
        assert Run(case, tmp_path, without=name).unmet(case), f"the case is met without `{name}`"
    if run.result != run.program:
        arguments = random_arrays(run.program.input_types)
        assert compare(run.program, run.result, arguments, "fast" if report.numerics == "fast" else "stable") is None


def test_every_shipped_rule_is_reached():
    shipped = {rule.name for path in SHIPPED.glob("*.rules") for rule in load_rules(path).rules}
    reached = {name for case in CASES for name in case.names("uses", "fires", "needs")}
    assert not shipped - reached, "add a case to specs/ that names each of these under uses, fires or needs"


def test_names_are_distinct():
    assert len({(case.path, case.name) for case in CASES}) == len(CASES)


def test_a_wrong_expectation_fails_and_an_update_mends_it(tmp_path):
    path = tmp_path / "one.spec"
    path.write_text("case a\n  given   x: f32[3]\n  jax     -(-x)\n  gives   neg(x)\n  never   double_negation\n")
    (case,) = read_cases(path)
    run = Run(case, tmp_path)
    assert run.unmet(case) == ["gives neg(x)", "never double_negation"]
    path.write_text(updated(path.read_text(), "a", run.expression()))
    assert run.unmet(read_cases(path)[0]) == ["never double_negation"]


def test_the_tutorials_specs_hold(tmp_path):
    page = (SPECS.parent / "docs/rule-tutorial.md").read_text("utf-8")
    (tmp_path / "new.spec").write_text(page.split("```spec\n")[1].split("```")[0])
    rules = "rules", page.rpartition("$ cat mine.rules\n")[2].partition("$")[0]
    cases = [case._replace(fields=[*case.fields, rules]) for case in read_cases(tmp_path / "new.spec")]
    assert [Run(case, tmp_path).unmet(case) for case in cases] == [[], []]
