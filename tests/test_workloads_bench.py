"""The timer's judge, `eggjit bench`, and the benchmark runner. No test here looks at a time."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

from benchmarks import chart, tables
from benchmarks.applications import APPLICATIONS
from benchmarks.expressions import BEST_FORMS, EXPRESSIONS
from benchmarks.rewritten import REWRITTEN
from benchmarks.workloads import WORKLOADS, Inputs
from eggjit.cli import main
from eggjit.timing import agrees

ROOT = Path(__file__).parent.parent
MODEL = """
def chain(a, b, v):
    print("tracing")
    return a @ b @ v
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "model.py").write_text(MODEL)
    return tmp_path


def test_judge_refuses_each_kind_of_wrong_result():
    function, x = lambda x: {"y": 1 / x}, np.float32([0, 2, 3])
    y = np.float32([np.inf, 1 / 2, 1 / 3])
    assert agrees({"y": y}, function, [x])
    for wrong in (y * np.float32(1.001), y.astype(np.float64), y[:2], np.nan_to_num(y), y + np.float32([0, np.nan, 0])):
        assert not agrees({"y": wrong}, function, [x])
    assert not agrees([y], function, [x])


def test_judge_allows_the_rounding_of_the_function_s_own_types():
    with jax.enable_x64():
        x = np.float64([1, 2, 3])
        assert agrees(x * (1 + 1e-7), lambda x: x.astype(np.float32).astype(np.float64), [x])
        assert not agrees(x * (1 + 1e-7), lambda x: x, [x])
    one = np.ones((), jax.numpy.bfloat16)
    assert agrees(np.nextafter(one, one + one), lambda x: x, [one]) and not agrees(
        (one + 1 / 32).astype(one.dtype), lambda x: x, [one]
    )


@pytest.mark.parametrize("name", [*REWRITTEN, *BEST_FORMS])
def test_rewritten_form_is_the_same_function(name):
    function, args = (WORKLOADS | APPLICATIONS | EXPRESSIONS)[name].build(Inputs(0.02))
    assert agrees(jax.jit((REWRITTEN | BEST_FORMS)[name])(*args), function, args)


def test_bench_prints_json_alone(folder, capsys):
    assert main(["bench", "model.py:chain", "256x256", "256x256", "256", "--rounds", "1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["right"] and result["eggjit"]["temporary_bytes"] < result["baseline"]["temporary_bytes"]


def test_bench_takes_a_program_in_64_bits(folder, capsys):
    (folder / "p.ir").write_text("def main(x: f64[9]):\n    return exp(x)")
    assert main(["bench", "p.ir", "--rounds", "1"]) == 0
    assert "the results agree" in capsys.readouterr().out


def test_bench_fails_when_a_rule_changes_the_result(folder, capsys):
    (folder / "wrong.rules").write_text("rule wrong (exact): tanh(x) => x")
    (folder / "p.ir").write_text("def main(x: f32[99]):\n    return tanh(x)")
    assert main(["bench", "p.ir", "--rounds", "1", "--rules", "wrong.rules"]) == 1
    assert "DIFFER" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.py:chain 2x3 2x3 3", "model.py:4"),
        ("model.py:chian 2", "did you mean `chain`"),
        ("model.py:chain 2 --rounds 0", "--rounds from 1"),
    ],
)
def test_bench_refuses_bad_input(folder, capsys, words, message):
    assert main(["bench", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_tables_and_chart_show_losses_beside_wins(tmp_path):
    side = dict(seconds=0.002, first_call_seconds=0.1, temporary_bytes=0)
    row = dict(family="f", baseline=side, eggjit=side, quartiles=(1, 2), right=True, kernels=0)
    rows = [row | dict(name="a<b", speed_up=8.0), row | dict(name="loss", speed_up=0.5)]
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- speed summary -->\nold\n<!-- end -->\n<!-- memory -->\nkept\n<!-- end -->\n")
    tables.update_page(page, {"speed": {"rows": rows, "conditions": ""}})
    text = page.read_text()
    assert "| f | 2 | 2.00x | 8.00x | **0.50x** |" in text and "old" not in text and "kept" in text
    bars = [shape.attrib for shape in ElementTree.fromstring(chart.chart(rows)) if shape.get("height") == "12"]
    assert [bar["fill"] for bar in bars] == [chart.WIN, chart.LOSS] and float(bars[1]["x"]) < float(bars[0]["x"])


@pytest.mark.slow
def test_every_section_runs():
    command = [sys.executable, "-m", "benchmarks", "--scale", "0.05", "--rounds", "1", "--json", "--only"]
    names = ["gaussian_kernel_matvec", "expressions", "kernel_sum", "training_step", "two arrays"]
    names += ["kernel_density", "tiny_function", "jax.nn"]
    results = json.loads(subprocess.run(command + names, cwd=ROOT, capture_output=True, check=True).stdout)
    assert {*results, "torch", "libraries", "operators", "extraction", "gpu_structure"} == set(tables.COLUMNS)
    assert set(tables.blocks(results)) >= set(results)
