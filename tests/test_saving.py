"""Program files, and validation."""

import hashlib
import json
import subprocess
import sys
from collections import namedtuple
from dataclasses import asdict, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from jax import lax
from numpy.testing import assert_allclose

import eggjit
from eggjit import EggjitError, saving, trace
from eggjit import transforms as T
from eggjit.check import programs
from eggjit.ir import Builder, Node, Program, Type
from eggjit.saving import HEADER, MAGIC, load, save
from eggjit.validation import validate

HERE = Path(__file__).parent
X = np.float32([0.5, -1, 2])
VECTOR = Type((3,), "f32")
# What tests/version1.eggjit holds. Never write that file again: every later eggjit must read it.
VERSION_1 = """
def step(total: f32, x: f32):
    new = add(total, x)
    return new, new

def main(x: f32[3], k: i32):
    scaled = mul(x, constant(data(f32[3], [2.0, -0.0, 4.0])))
    sums = item(scan(full(-0.0, (), "f32"), scaled, step, 0, 1, 3, False, 1), 1)
    return gather(sums, k, "0,->"), einsum(x, x, "a,a->"), full(complex(inf, nan), (), "c64")
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "p.eggjit"


def again(program, path):
    save(program, path)
    return load(path)


def framed(body, version=1, length=None):
    return HEADER.pack(MAGIC, version, len(body) if length is None else length, hashlib.sha256(body).digest()) + body


@settings(max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(program=programs(dtypes=("f32", "bf16", "f64", "i32", "u8")))
def test_saving_and_loading_keep_the_fingerprint(program, path):
    for each in (program, eggjit.optimize(program, kernels="always").program):
        assert again(each, path).fingerprint == each.fingerprint


def test_a_version_1_file_still_loads():
    program = load(HERE / "version1.eggjit")
    assert program == eggjit.parse(VERSION_1)
    assert_allclose(program(X, np.int32(2))[:2], [9, 5.25])


def test_constants_keep_every_bit_and_files_are_repeatable(path):
    table = np.random.default_rng(0).integers(0, 2**32, 3000, np.uint32).view(np.float32)  # NaNs of many kinds
    make = lambda: trace(lambda x: (table, jnp.sort(x), x.at[1].mul(2.0)))(X)
    assert np.asarray(again(make(), path)(X)[0]).tobytes() == table.tobytes()
    first = path.read_bytes()
    save(make(), path)
    assert path.read_bytes() == first and list(path.parent.iterdir()) == [path]


def test_pytrees_and_static_arguments_are_kept(path):
    function = lambda p, name, *, shift: {"y": [getattr(jnp, name)(p["w"][0]) + shift], 3 * "z": None}
    program = again(T.specialize(function, (False, True))({"w": (X,)}, "abs", shift=X), path)
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(program({"w": (X,)}, "abs", shift=X))) == {
        "y": [[1, 0, 4]],
        "zzz": None,
    }
    with pytest.raises(EggjitError, match="static argument 'abs'"):
        program({"w": (X,)}, "sin", shift=X)


def test_a_class_of_the_users_becomes_flat(path):
    pair = namedtuple("Pair", "a b")
    assert_allclose(again(trace(lambda p: {"sum": p.a + p.b})(pair(X, X)), path)(X, X)["sum"], 2 * X)


def test_a_lost_derivative_is_refused_and_not_replaced(path):
    assert_allclose(jax.grad(again(trace(lambda x: x @ x)(X), path))(X), 2 * X)
    program = trace(lambda x: x @ lax.stop_gradient(x))(X)
    loaded = again(again(program, path), path)
    assert_allclose(T.batch(loaded, 1)(X[None]), [5.25])
    for differentiate in (lambda: jax.grad(loaded)(X), lambda: T.pushforward(loaded)):
        with pytest.raises(EggjitError, match="save its pullback"):
            differentiate()
    assert_allclose(again(T.pullback(program), path)((X,), np.float32(1))[1][0], X)


def test_kernels_and_checkpoints_run_in_another_process(path):
    function = lambda x: T.checkpoint(jnp.exp(x[:, None] * x).sum(1), "k").sum()
    save(eggjit.optimize(trace(function)(X), kernels="always").program, path)
    code = "import sys, eggjit, numpy; print(eggjit.load(sys.argv[1])(numpy.zeros(3, 'float32')))"
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, cwd=HERE.parent)
    assert done.stdout == "9.0\n", done.stderr


def test_every_truncation_and_every_changed_byte_is_refused(path):
    save(trace(lambda x: x * X)(X), path)
    whole = path.read_bytes()
    for k in range(len(whole)):
        path.write_bytes(whole[:k])
        with pytest.raises(EggjitError, match="truncated"):
            load(path)
        path.write_bytes(whole[:k] + bytes([whole[k] ^ 1]) + whole[k + 1 :])
        with pytest.raises(EggjitError, match=r"altered" if k >= 20 else r"S00[2-5]"):
            load(path)


def holding(nodes, outputs=(0,), trees=({"tuple": [{"tuple": [0]}, {"dict": []}]}, 0)):
    first = ["input", [], [0, {"type": [[3], "f32", []]}]]
    return framed(
        json.dumps(dict(program={"program": [[first, *nodes], outputs]}, trees=trees, derivable=True)).encode()
    )


REFUSALS = {
    "newer": (framed(b"{}", version=2), "version 2, and this eggjit reads 1.*\n.*upgrade"),
    "oversized": (framed(b"", length=1 << 40), "the limit is 268,435,456"),
    "longer": (holding([]) + b"\n", "altered"),
    "text": (b"def main(x: f32):\n    return x", "not a saved program"),
    "not JSON": (framed(b"\xff"), "no valid program"),
    "deep": (framed(b"[" * 100_000), "no valid program"),
    "no program": (framed(b'{"program": 1}'), "there is no program"),
    "unknown op": (holding([["swishy", [0], []]]), "there is no op or dtype 'swishy'"),
    "ill-typed": (holding([["reshape", [0], [[4]]]]), "cannot take the shape"),
    "unknown primitive": (
        holding([["primitive", [0], ["nothing", [], False, {"type": [[3], "f32", []]}]]], [1]),
        "no primitive 'nothing'",
    ),
    "no such output": (holding([], [5]), "no valid program"),
    "wrong arguments": (holding([], trees=[0, 0]), "do not fit"),
    "one tree": (holding([], trees=[0]), "do not fit"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_bad_file_is_refused(name, path):
    content, message = REFUSALS[name]
    path.write_bytes(content)
    with pytest.raises(EggjitError, match=message):
        load(path)


def test_what_cannot_be_saved_leaves_the_old_file(path, monkeypatch):
    save(program := trace(jnp.sin)(X), path)
    with pytest.raises(EggjitError, match="Python object"):
        save(trace(lambda x: jax.pure_callback(np.sin, X, x))(X), path)
    with pytest.raises(EggjitError, match="cannot write"):
        save(program, path / "below a file")
    with pytest.raises(EggjitError, match="cannot read"):
        load(path.parent)
    monkeypatch.setattr(saving, "MAX_BYTES", 1000)
    with pytest.raises(EggjitError, match="pass large arrays as arguments"):
        save(trace(lambda x: np.arange(999.0))(X), path)
    assert load(path) == program


def input_node(k):
    return Node("input", (), (k, VECTOR), VECTOR)


def test_validation_lists_every_fault_once_with_its_place():
    body = Program((input_node(0), Node("exp", (0,), (), Type((4,), "f32"))), (0,))
    nodes = (
        input_node(0),
        Node("expp", (0,), (), VECTOR),
        Node("neg", (1,), (), VECTOR),  # sound, given what its operand states
        Node("add", (0, 3), (), VECTOR),
        Node("reshape", (0,), ((2,),), Type((2,), "f32")),
        input_node(1),
        Node("scan", (0,), (body, 0, 1, 2, False, 1), Type((), "tuple", (VECTOR,))),
        "rubbish",
        Node("neg", (0,), (), Type((-1,), "f32")),
        Node("neg", (8,), (), VECTOR),  # not reported: its operand was
    )
    program = Program(nodes, (6, 99), effects=(4, 2))
    faults = validate(program)
    assert [(fault.code, fault.path) for fault in faults] == [
        ("V002", (1,)), ("V003", (3,)), ("V004", (4,)), ("V005", (5,)), ("V004", (6, 0, 1)), ("V001", (7,)),
        ("V004", (8,)), ("V006", ()), ("V006", ()), ("V007", ()),
    ]  # fmt: skip
    assert "did you mean `exp`" in faults[0].fix and "node 6, body 0, node 1: `exp` gives f32[3]" in str(faults[4])
    assert json.loads(json.dumps(asdict(faults[4])))["path"] == [6, 0, 1]
    with pytest.raises(EggjitError) as raised:
        validate(program, strict=True)
    assert list(raised.value.diagnostics) == faults


def test_validation_sees_a_dropped_effect():
    program = trace(lambda x: T.checkpoint(x, "k"))(X)
    assert validate(program, strict=True) == []
    assert [fault.code for fault in validate(replace(program, effects=()))] == ["V007"]


def test_validation_stops_at_its_limit_of_depth():
    program = Program((input_node(0),), (0,))
    for _ in range(40):
        builder = Builder([VECTOR])
        program = builder.finish(builder.items(builder.add("scan", [0], program, 0, 1, 1, False, 1)))
    assert [fault.code for fault in validate(program)] == ["V008"]
