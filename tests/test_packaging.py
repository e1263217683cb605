"""eggjit works once installed, away from the checkout and with no C compiler. These tests download packages."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.slow

MAIN_JOB = """
import shutil, sys
import jax.numpy as jnp, numpy as np
import eggjit

assert eggjit.__file__.startswith(sys.prefix)
assert not any(map(shutil.which, ["cc", "gcc", "clang", "c++", "ld"]))

def f(x, a, v):
    return jnp.exp(-((x[:, None] - x) ** 2).sum(-1)) @ a @ v

rng = np.random.default_rng(0)
x, a, v = (rng.random(shape, np.float32) for shape in [(1500, 3), (1500, 64), (64,)])
report = eggjit.optimize(eggjit.trace(f)(x, a, v)).report
assert report.kernels and report.rules_fired
np.testing.assert_allclose(eggjit.jit(f)(x, a, v), np.exp(-((x[:, None] - x) ** 2).sum(-1)) @ a @ v, rtol=1e-4)
"""
CHAIN = """
def main(a: f32[512, 512], b: f32[512, 512], v: f32[512]):
    return einsum(einsum(a, b, "ab,bc->ac"), v, "ab,b->a")
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


def wheel(venv, folder):
    run(venv / "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("eggjit-*.whl"))


def git_url(venv, folder):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_installed_package_does_its_main_job(source, venv, tmp_path):
    run(venv / "pip", "uninstall", "--yes", "eggjit")
    run(venv / "pip", "install", "--no-compile", source(venv, tmp_path), cwd=tmp_path)
    away = dict(cwd=tmp_path, env={"PATH": str(venv), "HOME": str(tmp_path), "LANG": os.environ.get("LANG", "C")})
    run(venv / "python", "-I", "-c", MAIN_JOB, **away)
    (tmp_path / "chain.ir").write_text(CHAIN)
    assert "rules_fired" in json.dumps(json.loads(run(venv / "eggjit", "optimize", "chain.ir", "--json", **away)))
