import importlib

import numpy as np
import pytest

from benchmarks.libraries import jitted

LIBRARIES = {
    "flax_transformer": "flax.linen",
    "equinox_contrastive": "equinox",
    "numpyro_mixture": "numpyro",
    "diffrax_oscillators": "diffrax",
}


def results(step, state, data, count):
    found = []
    for _ in range(count):
        state, value = step(state, data)
        found.append(value)
    return np.array(found)


def assert_trains_alike(name, kernels, size):
    for library in ("optax", LIBRARIES[name]):
        pytest.importorskip(library, exc_type=ImportError)
    example = importlib.import_module(f"examples.{name}")
    args = example.setup(size)
    theirs, ours = (results(step, *args, 3) for step in jitted(example, kernels=kernels))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert ours[-1] < ours[0]


def test_equinox_trains_alike():
    assert_trains_alike("equinox_contrastive", "always", 16)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "always"])
@pytest.mark.parametrize("name", LIBRARIES)
def test_each_example_trains_alike(name, kernels):
    assert_trains_alike(name, kernels, 128)


@pytest.mark.slow
def test_gpt2_gives_the_same_greedy_tokens():
    for library in ("huggingface_hub", "safetensors", "tokenizers"):
        pytest.importorskip(library)
    example = importlib.import_module("examples.gpt2")
    args = example.setup(32)
    theirs, ours = (results(step, *args, 16) for step in jitted(example))
    np.testing.assert_array_equal(ours, theirs)
    assert len(set(ours)) > 8
