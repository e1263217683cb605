"""A sample of `python -m benchmarks.sweep`."""

from benchmarks import sweep

SAMPLE = dict(list(sweep.functions())[::41])


def test_a_sample_of_jax_agrees():
    cases = {name: case for name, function in SAMPLE.items() if (case := sweep.applied(name, function))}
    assert len(cases) > len(SAMPLE) / 2
    assert {name: sweep.disagreement(*case, "always") for name, case in cases.items()} == dict.fromkeys(cases)
