"""A new process's first call: under `jax.jit`, and under `eggjit.jit` with an empty and a warm disk cache.

The child processes import this module, so it imports eggjit only where that is timed.
"""

import os
import sys
import tempfile
import time
from collections.abc import Iterator

import jax

from benchmarks.settings import Row, Settings, in_new_process
from benchmarks.workloads import WORKLOADS

NAMES = (
    "tiny_function",
    "chain_times_vector",
    "gravity",
    "attention_gradient",
    "gaussian_process_gradient",
    "transformer_forward",
    "transformer_training_step",
)
REPEATS = 3


def measured(settings: Settings, name: str, cache: str | None) -> Row:
    """With no cache, `jax.jit`."""
    os.environ.update(EGGJIT_CACHE_DIR=cache or "", EGGJIT_CACHE_MB="")
    function, args = jax.block_until_ready(WORKLOADS[name].build(settings.inputs()))
    start = time.perf_counter()
    import eggjit

    imported = time.perf_counter()
    jax.block_until_ready((eggjit.jit if cache else jax.jit)(function)(*args))
    seconds = time.perf_counter() - imported
    return {"seconds": seconds, "import_seconds": imported - start, "has_egglog": "egglog" in sys.modules}


def startup(settings: Settings) -> Iterator[Row]:
    for name in filter(settings.wants, NAMES):
        runs: dict[str, list[Row]] = {"jax": [], "cold": [], "warm": []}
        for _ in range(REPEATS):
            with tempfile.TemporaryDirectory() as cache:
                for kind, own in runs.items():
                    own.append(in_new_process(measured, settings, name, None if kind == "jax" else cache))
        medians = {kind: sorted(own, key=lambda run: run["seconds"])[REPEATS // 2] for kind, own in runs.items()}
        yield {"name": name, "family": WORKLOADS[name].family, **medians}
