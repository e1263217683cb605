"""Times a step of each library's example under `eggjit.jit` and under the jit that its users have today."""

import argparse
import importlib
import statistics
from functools import partial
from typing import Any

import jax
import numpy as np

import eggjit
from eggjit.timing import first_call, interleaved, load_compilers, seconds

EXAMPLES = ("flax_transformer", "equinox_contrastive", "numpyro_mixture", "diffrax_oscillators")


def jitted(example: Any, **options: Any) -> tuple[Any, Any]:
    """The example's step as its library would jit it, and as eggjit does."""
    via = getattr(example, "VIA", None)
    return (via or jax.jit)(example.step), eggjit.jit(example.step, via=via, **options)


def row(name: str, rounds: int) -> str:
    example = importlib.import_module(f"examples.{name}")
    pair, args = jitted(example), example.setup()
    firsts = [first_call(f, args) for f in pair]
    times = interleaved([partial(seconds, f, [args]) for f in pair], rounds)
    warm = (f"{statistics.median(each) * 1e3:.2f} ms" for each in times)
    agree = "yes" if np.allclose(*(f(*args)[1] for f in pair), rtol=1e-4) else "NO"
    cells = [name, *warm, f"{np.median(np.divide(*times)):.2f}x", *(f"{first:.1f} s" for first in firsts), agree]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=EXAMPLES, help=f"of {', '.join(EXAMPLES)}, gpt2")
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    load_compilers()
    print("| Example | `jax.jit` | `eggjit.jit` | Speed-up | First call, `jax.jit` | `eggjit.jit` | Same result |")
    print("|---" * 7 + "|")
    for name in options.names:
        print(row(name, options.rounds), flush=True)


if __name__ == "__main__":
    main()
