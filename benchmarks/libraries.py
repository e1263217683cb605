"""Times a step of each library's example under `eggjit.jit` and under the jit that its users have today."""

import importlib
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import eggjit
from benchmarks.settings import Row, Settings, in_new_process
from eggjit.timing import first_call, interleaved, load_compilers, seconds

EXAMPLES = ("flax_transformer", "equinox_contrastive", "numpyro_mixture", "diffrax_oscillators", "gpt2")


def jitted(example: Any, **options: Any) -> tuple[Any, Any]:
    """The example's step as its library would jit it, and as eggjit does."""
    via = getattr(example, "VIA", None)
    return (via or jax.jit)(example.step), eggjit.jit(example.step, via=via, **options)


def measured(name: str, rounds: int) -> Row:
    example = importlib.import_module(f"examples.{name}")
    pair, args = jitted(example), example.setup()
    load_compilers()
    firsts = [first_call(f, args) for f in pair]
    times = interleaved([partial(seconds, f, [args]) for f in pair], rounds)
    sides = ({"seconds": statistics.median(own), "first_call_seconds": first} for own, first in zip(times, firsts))
    low, middle, high = np.quantile(np.divide(*times), [0.25, 0.5, 0.75]).tolist()
    right = np.allclose(*(f(*args)[1] for f in pair), rtol=1e-4)
    row = {"name": name, "family": "libraries", "speed_up": middle, "quartiles": (low, high), "right": right}
    return row | dict(zip(("baseline", "eggjit"), sides))


def libraries(settings: Settings) -> Iterator[Row]:
    yield from (in_new_process(measured, name, settings.rounds) for name in EXAMPLES if settings.wants(name))
