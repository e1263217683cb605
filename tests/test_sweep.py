"""A sample of `python -m benchmarks.sweep`."""

import jax
import numpy as np

from benchmarks import coverage, sweep

SAMPLE = dict(list(sweep.functions())[::41])


def test_coverage_counts_inside_loops():
    count = coverage.counted(lambda x: jax.lax.map(lambda row: jax.lax.cummax(row) + 1, x), [np.ones((2, 3), "f4")])
    assert count.seen - count.understood == {"cummax": 1} and count.understood["add"] == 1


def test_a_sample_of_jax_agrees():
    cases = {name: case for name, function in SAMPLE.items() if (case := sweep.applied(name, function))}
    assert len(cases) > len(SAMPLE) / 2
    assert {name: sweep.disagreement(*case, "always") for name, case in cases.items()} == dict.fromkeys(cases)
