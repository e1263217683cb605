import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import eggjit
from eggjit.cli import COMMANDS, main
from eggjit.rules import load_rules

ROOT = Path(__file__).parent.parent
MODEL = """
import jax.numpy as jnp
from helper import SCALE
print("loading")

def chain(a, b, v):
    return a @ b @ v

def layer(params, x):
    return jnp.tanh(x @ params["w"]) * SCALE

example_args = {"w": jnp.ones((4, 2))}, jnp.ones(4)
"""
CHAIN = "model.py:chain 256x256 'f32[256, 256]' 256"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("model.py").write_text(MODEL)
    Path("helper.py").write_text("SCALE = 3")


@pytest.fixture
def run(capsys):
    def run(line):
        return main(shlex.split(line)), *capsys.readouterr()

    return run


def test_optimize_prints_json_and_saves_a_program_that_runs(run):
    status, out, err = run(f"optimize {CHAIN} --json --egglog --why split_product -o out.ir --html out.html")
    found = json.loads(out)
    assert (status, err) == (0, "loading\n")
    assert found["report"]["rules_fired"]["split_product"] and found["why"][0]["cause"] == "used"
    assert "; split_product" in found["egglog"] and "<svg" in Path("out.html").read_text()
    assert Path("out.ir").read_text() == found["after"] != found["before"]
    eye, v = np.eye(256, dtype=np.float32), np.arange(256, dtype=np.float32)
    np.testing.assert_array_equal(eggjit.parse(found["after"])(eye, 2 * eye, v), 2 * v)


def test_options_reach_the_optimizer(run):
    Path("own.rules").write_text("disable split_product")
    line = (
        f"optimize {CHAIN} --json --rules own.rules --numerics fast --target h100 --kernels never --why split_product"
    )
    found = json.loads(run(line)[1])
    assert (found["report"]["target"], found["report"]["numerics"]) == ("h100", "fast")
    assert found["why"][0]["cause"] == "disabled"


def test_arguments_may_be_examples_scalars_or_wide(run):
    assert "def main(x0: f32[4, 2], x1: f32[4])" in run("optimize model.py:layer")[1]
    Path("add.py").write_text("add = lambda x, k: x + k")
    assert "def main(x0: f64[3], x1: f64)" in run("optimize add.py:add f64[3] f64 --verify")[1]


def test_verify_exits_1_and_names_the_rule(run):
    Path("p.ir").write_text("def main(x: f32[8]):\n    return abs(x)")
    Path("own.rules").write_text("rule wrong (exact): abs(x) => x")
    status, out, _ = run("optimize p.ir --rules own.rules --verify")
    assert status == 1 and "own.rules:1: rule wrong" in out


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("optimize absent.ir", "F001", "No such file"),
        ("optimize absent.py:f 3", "F001", "No such file"),
        ("optimize .", "F001", "directory"),
        ("optimize model.py", "L001", "FILE.py:FUNCTION"),
        ("optimize model.py:chian 3", "L001", "did you mean `chain`?"),
        ("optimize model.py:chain 3", "L002", "missing 2 required"),
        ("optimize model.py:chain 3x4 3x4 4", "L002", "model.py:7:"),
        ("optimize broken.py:f 3", "L002", "SyntaxError"),
        ("optimize exits.py:f 3", "L002", "SystemExit"),
        ("optimize helper.py:SCALE 3", "L001", "no function"),
        ("optimize plain.py:f", "L003", "example_args"),
        ("optimize plain.py:f float32[3]", "L003", "f32[512,512]"),
        ("optimize plain.py:f 99999999999x99999999999", "L003", "not a type"),
        ("optimize bad.ir 3", "L003", "its own types"),
        ("optimize bad.ir", "P004", "bad.ir:2:12:"),
        ("optimize plain.py:f 3 --why times_on", "R015", "did you mean `times_one`?"),
        ("optimize plain.py:f 3 --rules absent.rules", "F001", "absent.rules"),
        ("optimize plain.py:f 3 --target h10", "T001", "h100"),
        ("optimize plain.py:f 3 --html absent/page.html", "F001", "cannot write"),
        ("extract bad.ir", "X001", "not JSON"),
    ],
)
def test_bad_input_exits_2_with_its_code(line, code, words, run):
    Path("bad.ir").write_text("def main(x: f32):\n    return expp(x)")
    Path("broken.py").write_text("def f(:")
    Path("exits.py").write_text("raise SystemExit(0)")
    Path("plain.py").write_text("f = lambda x: x")
    status, out, err = run(f"{line} --json")
    assert (status, json.loads(out)["errors"][0]["code"]) == (2, code) and words in err


@pytest.mark.parametrize(("flags", "extra"), [("", {}), ("--exact --seconds 5", {"gap": 0})])
def test_extract(flags, extra, run):
    nodes = {"x": {"eclass": "a"}, "dear": {"eclass": "b", "cost": 4}, "cheap": {"eclass": "b", "children": ["x"]}}
    Path("graph.json").write_text(json.dumps({"nodes": nodes, "root_eclasses": ["b"]}))
    expected = {"cost": 2, "choices": {"a": "x", "b": "cheap"}, **extra}
    assert json.loads(run(f"extract graph.json --json {flags}")[1]) == expected
    assert "  b = cheap" in run(f"extract graph.json {flags}")[1]


def test_help_loads_no_compiler():
    script = f"""
import contextlib, sys
from eggjit.cli import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print("loaded", sorted(sys.modules.keys() & {{"egglog", "llvmlite", "hypothesis", "networkx", "eggjit.ir"}}))
"""
    out = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert out.count("--json") >= len(COMMANDS) and out.endswith("loaded []\n")


def test_no_command_prints_the_usage():
    done = subprocess.run([sys.executable, "-m", "eggjit"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and all(command in done.stderr for command in COMMANDS)


def test_version_needs_no_installed_package(run, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [])
    assert run("--version") == (0, "eggjit (not installed)\n", "")
    (record := tmp_path / "site" / "eggjit-7.1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: eggjit\nVersion: 7.1\n")
    sys.path.append(str(record.parent))
    assert run("--version") == (0, "eggjit 7.1\n", "")


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", ["cli.md", "rule-tutorial.md"])
def test_the_docs_commands_print_what_they_show(page, run):
    """`cat` shows a file that the reader has written, and `...` stands for any text."""
    status, expected_status = 0, 0
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks(page, "console"))):
        program, _, rest = command.partition(" ")
        if program == "cat":
            Path(rest).write_text(shown)
        elif program == "echo":
            expected_status = int(shown)
        else:
            assert status == expected_status
            (status, out, _), expected_status = run(rest), 0
            assert re.fullmatch(".*".join(map(re.escape, re.split(r"\.\.\.\n?", shown))), out, re.DOTALL), out
    assert status == expected_status and out


def test_the_references_example_passes_its_check(run):
    Path("example.rules").write_text(blocks("rule-language.md", "rules")[0])
    assert len(load_rules("example.rules").rules) == len(load_rules().rules) + 3
    assert run("check example.rules --examples 20 --no-proofs")[0] == 0
