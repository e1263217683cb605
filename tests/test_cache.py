import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import eggjit
from eggjit import cache, pipeline

ROOT = Path(__file__).parent.parent
X = np.linspace(0, 1, 16, dtype=np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EGGJIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("EGGJIT_CACHE_MB", raising=False)
    return tmp_path / "cache"


def python(script, *args, **options):
    command = [sys.executable, "-c", script, *map(str, args)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, **options)


def run(scale=1, **options):
    """As a new process would, with nothing in memory."""
    pipeline.results.clear()
    fast = eggjit.jit(lambda x: jnp.exp(scale * x[:, None] * x).sum(1), kernels="always", **options)
    np.testing.assert_allclose(fast(X), np.exp(scale * X[:, None] * X).sum(1), rtol=1e-5)


@pytest.fixture
def misses(monkeypatch):
    found, job_for = [], pipeline.job_for
    monkeypatch.setattr(pipeline, "job_for", lambda options: found.append(options) or job_for(options))
    return found


def test_the_key_covers_program_options_rules_and_source(misses, tmp_path, monkeypatch):
    rules, imported = tmp_path / "mine.rules", tmp_path / "more.rules"
    rules.write_text('import "more.rules"')
    imported.write_text("rule mine (exact): abs(abs(x)) => abs(x)")
    changes = [
        lambda: {},
        lambda: {"scale": 2},
        lambda: {"numerics": "exact"},
        lambda: {"rules": rules},
        lambda: imported.write_text("rule mine (exact): abs(-x) => abs(x)") and {"rules": rules},
        lambda: monkeypatch.setattr(cache, "build", lambda: "another") or {},
    ]
    for count, change in enumerate(changes, 1):
        options = change()
        run(**options)
        run(**options)
        assert len(misses) == count


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b.replace(b"exp", b"log")])
def test_a_damaged_entry_is_replaced(folder, misses, damage):
    run()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    run()
    run()
    assert len(misses) == 2


@pytest.mark.parametrize(
    "content", [[], {"program": 3, "notes": []}, {"program": {"program": [[["exp", [7], []]], [0]]}}]
)
def test_an_entry_that_holds_no_program_is_a_miss(folder, misses, content):
    run()
    (entry,) = folder.iterdir()
    cache.store(entry.stem, content)
    run()
    assert len(misses) == 2


def test_an_unwritable_cache_costs_only_time(folder, misses):
    folder.write_text("a file")
    run()
    run()
    assert len(misses) == 2


def test_it_can_be_switched_off(folder, monkeypatch):
    monkeypatch.setenv("EGGJIT_CACHE_MB", "0")
    run()
    assert not folder.exists()
    monkeypatch.setenv("EGGJIT_CACHE_MB", "lots")
    with pytest.raises(eggjit.EggjitError, match="EGGJIT_CACHE_MB"):
        cache.load(cache.key())


def test_the_entries_used_longest_ago_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("EGGJIT_CACHE_MB", "1")
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    for k in range(12):
        cache.store(cache.key(k), "x" * 200_000)
        os.utime(cache.path_of(cache.key(k)), (k, k))
        cache.load(cache.key(0))
    assert [k for k in range(12) if cache.load(cache.key(k))] == [0, 8, 9, 10, 11]
    assert (folder / "notes.txt").exists()


def test_nothing_is_stored_once_the_source_has_changed(monkeypatch):
    monkeypatch.setattr(cache, "IMPORTED_AT", -1)
    cache.store(cache.key(), 1)
    assert cache.load(cache.key()) is None


def test_memory_is_bounded():
    recent = cache.Recent(2)
    for name in "abac":
        recent.put(name, recent.get(name) or name)
    assert [recent.get(name) for name in "abc"] == ["a", None, "c"]


def test_threads_share_the_caches():
    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(run, [1, 2, 3, 4] * 2))) == 8


SCRIPT = """
import json, sys, jax, jax.numpy as jnp, numpy as np, eggjit
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
light = [name for name in sys.modules if name.startswith("eggjit.ir")]
def f(x):
    x = jax.lax.cond(x[0] > 0, lambda: jax.debug.print("never") or x, lambda: x)
    return jnp.exp(x[:, None] * x).sum(1)
fast = eggjit.jit(f, kernels="always")
result = fast(np.zeros(16, np.float32)).tolist()
eggjit.jit(lambda x: jnp.exp(x[:, None] * x).sum(1), kernels="always")(np.zeros(16, np.float32))
heavy = [name for name in ("egglog", "networkx", "highspy", "eggjit.rules", "eggjit.passes") if name in sys.modules]
print(json.dumps([light, heavy, result, any(hits)]))
"""


def test_a_second_process_loads_no_optimizer_and_uses_jaxs_cache_too(tmp_path):
    cold, warm = (json.loads(python(SCRIPT, tmp_path / "jax").communicate()[0]) for _ in range(2))
    assert "egglog" in cold[1]
    assert warm == [[], [], [16] * 16, True]


WRITER = """
import threading, os, traceback
from eggjit import cache
def work():
    try:
        for turn in range(10**9):
            k = turn % 8
            assert cache.load(cache.key(k)) in (None, str(k) * 200_000)
            cache.store(cache.key(k), str(k) * 200_000)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
for _ in range(8):
    threading.Thread(target=work).start()
print("writing", flush=True)
"""


@pytest.mark.slow
def test_writers_that_are_killed_leave_no_wrong_entry(monkeypatch):
    monkeypatch.setenv("EGGJIT_CACHE_MB", "1")  # so that they trim as well
    writers = [python(WRITER) for _ in range(4)]
    try:
        assert [writer.stdout.readline() for writer in writers] == ["writing\n"] * 4
        time.sleep(2)
        assert [writer.poll() for writer in writers] == [None] * 4
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert all(cache.load(cache.key(k)) in (None, str(k) * 200_000) for k in range(8))
    run()
