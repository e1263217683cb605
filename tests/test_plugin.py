"""examples/plugin adds a target, a pass and a back end through its entry points alone."""

import importlib
import tomllib
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eggjit
from eggjit import EggjitError, conformance, lower, pipeline
from eggjit.targets import load_target

PLUGIN = Path(__file__).parent.parent / "examples" / "plugin"
X = np.random.default_rng(0).standard_normal((32, 64), np.float32)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes what an installer would: the entry points, in a dist-info folder on the path."""

    def install(name, groups):
        (folder := tmp_path / f"{name}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        lines = [line for group, own in groups.items() for line in (f"[{group}]", *map(" = ".join, own.items()))]
        (folder / "entry_points.txt").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(tmp_path)
        lower.back_ends.cache_clear()

    yield install
    lower.back_ends.cache_clear()


@pytest.fixture
def toy(install, monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)
    install("eggjit_toy", tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]["entry-points"])
    return importlib.import_module("eggjit_toy")


def test_its_target_pass_and_back_end_work_together(toy):
    program, report = eggjit.optimize(eggjit.trace(jax.nn.softmax)(X), target="toy", passes=[toy.hold_exponentials])
    assert "hold_exponentials" in [timing.name for timing in report.passes]
    assert "'cpu:dense'" in str(program) and "'scratchpad')" in str(program)
    assert ("scratchpad", "dram") in report.kernels[0].moves
    np.testing.assert_allclose(eggjit.parse(str(program))(X), jax.nn.softmax(X), rtol=1e-5)


def test_jit_runs_its_back_end(toy, monkeypatch):
    dense, kernels = lower.back_end("dense"), []
    monkeypatch.setattr(dense, "call", lambda *args, real=dense.call: kernels.append(args[0]) or real(*args))
    function = lambda x: jnp.exp(x[:, None] - x).sum(1)
    np.testing.assert_allclose(eggjit.jit(function, target="toy", kernels="always")(X), function(X), rtol=1e-5)
    assert kernels


def test_an_edited_back_end_gets_no_stale_plan(toy, monkeypatch):
    def refuse(*_):
        raise lower.Unsupported("it was edited")

    dense, kernels = lower.back_end("dense"), []
    run = lambda: eggjit.jit(lambda x: jnp.cos(x[:, None] - x).sum(1), target="toy", kernels="always")(X)
    run()
    monkeypatch.setattr(dense, "schedule", refuse)
    monkeypatch.setattr(dense, "call", lambda *args, real=dense.call: kernels.append(args[0]) or real(*args))
    pipeline.results.clear()  # as in a new process
    lower.scheduled.cache_clear()
    run()
    lower.scheduled.cache_clear()
    assert not kernels


def test_it_conforms_on_each_kind_of_op(toy):
    ops = ["exp", "select", "reduce_max", "einsum", "gather", "pad", "move"]
    assert {verdict.outcome for verdict in conformance.check("toy", ops, ["f32"])} == {"passed"}


@pytest.mark.slow
def test_it_conforms(toy):
    assert {verdict.outcome for verdict in conformance.check("toy")} == {"passed"}


def test_auto_resolves_to_one_back_end(toy, install, monkeypatch):
    auto = replace(load_target("toy"), back_end="auto")
    assert lower.address_of(auto) == "cpu"
    with pytest.raises(EggjitError, match="which has no back end"):
        lower.address_of(replace(auto, platform="tpu"))
    monkeypatch.setattr(lower.back_end("dense"), "PLATFORM", "tpu")
    assert lower.address_of(replace(auto, platform="tpu")) == "tpu:dense"
    install("other", {lower.GROUP: {"twin": "eggjit_toy.dense"}})
    with pytest.raises(EggjitError, match=r"which has \w+ and \w+"):
        lower.address_of(replace(auto, platform="tpu"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(back_end="dens"), "did you mean `dense`"),
        (dict(platform="cuda"), "is for cpu"),
        (dict(back_end="hollow"), "lacks PLATFORM and schedule and call"),
        (dict(back_end="lost"), "cannot load the back end `lost`"),
    ],
)
def test_a_wrong_back_end_is_refused(changes, message, toy, install):
    install("other", {lower.GROUP: {"hollow": "eggjit_toy", "lost": "eggjit_toy.lost"}})
    with pytest.raises(EggjitError, match=message):
        eggjit.optimize(eggjit.trace(jnp.exp)(X), target=replace(load_target("toy"), **changes))


def test_without_the_package_its_names_are_refused():
    text = 'def body(x: f32[3]):\n    return exp(x)\ndef main(x: f32[3]):\n    return item(kernel(x, body, "cpu:absent", ((0,),), ()), 0)'  # noqa: E501
    with pytest.raises(EggjitError, match="no back end for 'cpu:absent'"):
        eggjit.parse(text)
