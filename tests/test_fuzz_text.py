"""Generated and mutated rule and IR text gives a diagnostic or a result: never a traceback, and never a hang."""

import faulthandler
import os
import random
import re

import jax
import jax.numpy as jnp
import pytest

import eggjit
from eggjit.diagnostics import EggjitError
from eggjit.ir import OPS
from eggjit.rules import load_rules
from eggjit.rules.functions import FUNCTIONS
from eggjit.rules.loader import SHIPPED
from eggjit.rules.sides import NAMED_OPS

FIRST_SEED = int(os.environ.get("FUZZ_SEED", 0))
SIZES = [1, pytest.param(20, marks=pytest.mark.slow)]
TOKEN = re.compile(r"'[^'\n]*'|\"[^\"\n]*\"|\d+\.\d+|\w+|\s+|<?=>|:=|->|.")
NUMBERS = ["0", "1", "-1", "2", "7", "0.5", "-0.0", "1e999", "nan", "inf", "True", "None", "1j", "2**70", "9" * 19]
ATTRIBUTES = ["()", "(0,)", "(1, 0)", "[]", "''", "'f32'", "'i8'", "'bool'", "'c64'", "'ab->a'", "'->'"]
SYNTAX = [*"_*()[],:=#\\", "*_", "=>", "<=>", ":=", " if ", " for ", " in ", " not ", " else ", ".T", "...", "{}"]
STRANGE = [*'\n\t\0\f\x1b\u2028\xa0\xe9\uff58"', "\n  ", "\\\n", "'''", "b''", "f'{x}'", "9" * 5000]
ODD = NUMBERS + ATTRIBUTES + SYNTAX + STRANGE
OPERATORS = ["+", "-", "*", "/", "**", "@", "//", "==", "<", "&", "in", "and"]


@pytest.fixture(autouse=True)
def no_hang():
    faulthandler.dump_traceback_later(900, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()


def mutated(rng, text):
    """Most changes put a token in the place of its like, so that the text gets past the syntax."""
    tokens = TOKEN.findall(text)
    kind = lambda token: (token[:1].isdigit(), token[:1].isalpha(), token[:1] in "'\"")
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        words = [k for k, token in enumerate(tokens) if any(kind(token))] or [0]
        k, roll = rng.choice(words), rng.random()
        if roll < 0.5:
            tokens[k] = rng.choice([token for token in tokens if kind(token) == kind(tokens[k])])
        elif roll < 0.7:
            tokens[k] = rng.choice(ODD)
        elif roll < 0.8:
            tokens[k] = rng.choice([*OPS, *FUNCTIONS])
        else:
            k = rng.randrange(len(tokens))
            tokens[k] = rng.choice(["", tokens[k] * rng.choice([2, 300]), tokens[k] + rng.choice(ODD)])
    return "".join(tokens)


def generated_rule(rng):
    names = []

    def variable():
        names.append(rng.choice("xyz"))
        return names[-1]

    def attribute():
        names.append(f"k{len(names)}")
        return rng.choice([names[-1]] * 6 + ["_", "(0,)"])

    def pattern(depth):
        op = OPS[rng.choice(["einsum", "view", "add", "mul", "exp", "slice", "reduce_max", "gather", "full", "pad"])]
        operand = lambda: pattern(depth - 1) if depth and rng.random() < 0.3 else variable()
        operands = [operand() for _ in range(rng.choice([1, 2]) if op.arity is None else op.arity)]
        return f"{op.name}({', '.join([*operands, *(attribute() for _ in op.attrs)])})"

    def value(depth, builds):
        inner = lambda count=1: ", ".join(value(depth - 1, builds) for _ in range(count))
        if not depth or rng.random() < 0.25:
            return rng.choice(names * 8 + NUMBERS[:10] + ATTRIBUTES[::3])
        op, function = OPS[rng.choice(NAMED_OPS)], rng.choice(list(FUNCTIONS))
        forms = [
            lambda: f"{function}({inner(FUNCTIONS[function].__code__.co_argcount)})",
            lambda: f"({inner()} {rng.choice(OPERATORS)} {inner()})",
            lambda: rng.choice([f"({inner()},)", f"({inner()})[0]", f"({inner()}).T", f"[q for q in {inner()}]"]),
            lambda: f"{op.name}({inner((2 if op.arity is None else op.arity) + len(op.attrs))})",
            lambda: f"{op.name}(*{inner()})",
        ]
        return rng.choices(forms, [2, 3, 1, 4 * builds, builds / 2])[0]()

    left = pattern(2)
    guard = rng.choice(["", "", "", f" if {value(2, False)}", f" for x in {value(2, False)}"])
    return rng.choice(
        [f"rule r (exact{mode}): {left} => {value(2, True)}{guard}" for mode in ("", ", replace")] * 2
        + [f"place p (registers -> {rng.choice(['registers', 'accumulator', 'main', 'elsewhere'])}): {left}{guard}"]
        + [f"fact f: {left} => bounds({value(1, False)}, {value(1, False)}){guard}\n{ASKS}"]
    )


ASKS = "rule asks (exact): y := map(*_) => y if low(y) > high(y)"


def algebra(a, v, i):
    shifted = jnp.exp(a - a.max(0)) * v + jnp.pad(v[:2], (1, 1))
    return (a @ shifted @ v)[i] / 2, jax.nn.one_hot(i, 4) @ (a.T * 1 + 0), a.reshape(-1).argmax(), (a**2).sum(1)


def control(a, v, i):
    carry, rows = jax.lax.scan(lambda c, row: (c + row, jnp.sort(row)), v, a)
    return jax.lax.cond(i[0] > 0, jnp.cumsum, lambda x: x + jnp.array([1.0, 2, 3, 4]), carry), rows.at[i].add(1)


def traced(function):
    return eggjit.trace(function)(jnp.ones((4, 4)), jnp.ones(4), jnp.ones(3, int))


def outcome(read, text):
    try:
        read(text)
    except EggjitError as problem:
        assert all(re.fullmatch(r"[A-Z]\d{3}", found.code) and found.fix for found in problem.diagnostics)
        assert len(str(problem)) < 100_000 and str(problem).replace("\n", "").isprintable()
        return problem.diagnostics[0].code
    except Exception as problem:
        problem.add_note(f"on the text {text!r:.3000}")
        raise
    return "result"


def outcomes(read, make, count):
    return {outcome(read, make(random.Random(FIRST_SEED + seed))) for seed in range(count)}


@pytest.fixture
def apply_rules(tmp_path):
    program = traced(algebra)

    def read(text):
        (tmp_path / "fuzz.rules").write_text(text, encoding="utf-8")
        load_rules(tmp_path / "fuzz.rules")
        kernels = "always" if "place" in text else "never"
        result = eggjit.optimize(program, rules=tmp_path / "fuzz.rules", numerics="fast", kernels=kernels).program
        assert eggjit.parse(str(result)).output_types == program.output_types

    return read


@pytest.mark.parametrize("size", SIZES)
def test_mutated_rules(size, apply_rules):
    files = "\n".join(path.read_text(encoding="utf-8") for path in sorted(SHIPPED.glob("*.rules")))
    shipped = [
        re.sub(r"^(rule|fact|place|op|family) ", r"\1 my_", s) for s in re.findall(r"(?m)^\w.*(?:\n .*)*", files)
    ]
    found = outcomes(apply_rules, lambda rng: mutated(rng, rng.choice(shipped)), 50 * size)
    assert found >= {"result", "R001", "R009", "F004"}


@pytest.mark.parametrize("size", SIZES)
def test_generated_rules(size, apply_rules):
    assert outcomes(apply_rules, generated_rule, 40 * size) >= {"result", "R010", "R020"}


@pytest.mark.parametrize("size", SIZES)
def test_mutated_programs(size):
    programs = [traced(algebra), traced(control), eggjit.optimize(traced(algebra), kernels="always").program]

    def read(text):
        program = eggjit.parse(text)
        assert eggjit.parse(str(program)) == program
        assert "<svg" in eggjit.explain(program, target="cpu")().html()

    found = outcomes(read, lambda rng: mutated(rng, str(rng.choice(programs))), 200 * size)
    assert found >= {"result", "P005", "P006", "F004"}


@pytest.mark.parametrize("size", SIZES)
def test_generated_programs(size):
    def call(rng):
        op = OPS[rng.choice([name for name in OPS if rng.random() < 0.1 or OPS[name].attrs])]
        operands = rng.choices("abicke", k=rng.randrange(4) if op.arity is None else op.arity)
        attrs = [*NUMBERS, *ATTRIBUTES, "(2, 3)", "((0, 1, 1),)", "'a,a->'", "'0,a->a'", "((1, 1),)", "'sin'", "body"]
        inputs = "a: f32[2, 3], b: f32[3], i: i32[3], c: c64, k: 'key<fry>', e: bool[0]"
        value = f"{op.name}({', '.join([*operands, *rng.choices(attrs, k=len(op.attrs.keys() - {'type'}))])})"
        stated = rng.choice(["", "", ": f32[3]", ": tuple[f32[3]]"])
        return f"def body(x: f32[3]):\n    return x\ndef main({inputs}):\n    y{stated} = {value}\n    return y"

    assert outcomes(lambda text: eggjit.optimize(eggjit.parse(text)), call, 2000 * size) >= {"result", "P005"}


@pytest.mark.parametrize(
    "body",
    ["neg(" * 100_000, "-" * 100_000 + "x", "x" + "+x" * 100_000, "x\n" + " y\n" * 3_000_000, f"iota({'9' * 9999})"],
    ids=range(5),
)
def test_outsized_programs_are_refused(body):
    assert outcome(eggjit.parse, f"def main(x: f32):\n    return {body}") in ("F003", "F004", "F005")
