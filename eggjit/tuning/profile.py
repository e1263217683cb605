"""Measures the device at hand, and prints a target profile for it: `python -m eggjit.tuning.profile > mine.toml`."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from eggjit.targets import SHIPPED, Target, load_target, target_at_hand
from eggjit.tuning.trials import seconds

STEPS = 64  # ops in a row, so that dispatching a call counts for little


def timed(function: Callable[[Any], Any], shape: tuple[int, ...], dtype: str = "float32") -> float:
    return seconds(jax.jit(function), [jax.random.normal(jax.random.key(0), shape, dtype)])


def repeated(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def chain(x: Any) -> Any:
        for _ in range(STEPS):
            x = step(x)
        return x

    return chain


def measured(side: int) -> Target:
    """The nearest shipped profile, with what can be measured or asked replaced. Matrices have this `side`."""
    device, shipped = jax.local_devices()[0], load_target(target_at_hand())
    cores = getattr(device, "core_count", shipped.cores)
    map_rate = shipped.map_rate * cores / shipped.cores
    reversals = repeated(lambda x: lax.sort(x)[::-1] + 1)  # two kernels, which XLA cannot fuse
    polynomials = repeated(lambda x: (((x * x - 1) * x + 1) * x - 1) * x + 1)  # four multiply-adds each
    moved_bytes = 2 * 4 * (4 * side * side)  # a float32 array is read, and another written
    main = shipped.spaces[0]._replace(bandwidth=moved_bytes / timed(jnp.negative, (4 * side, side)))
    return replace(
        shipped,
        cores=cores,
        launch=timed(reversals, (2,)) / (2 * STEPS),
        map_rate=map_rate,
        xla_map_rate=STEPS * 4 * side**2 / timed(polynomials, (side, side)),
        matmul_rate=2 * side**3 / timed(lambda x: x @ x, (side, side)),
        half_matmul_rate=2 * side**3 / timed(lambda x: x @ x, (side, side), "bfloat16"),
        spaces=(main, *shipped.spaces[1:]),
    )


def profile_text(side: int) -> str:
    """The shipped file's text, with the new figures in it."""
    target, text = measured(side), SHIPPED[target_at_hand()].read_text("utf-8")
    for name in ("cores", "launch", "map_rate", "xla_map_rate", "matmul_rate", "half_matmul_rate"):
        text = re.sub(rf"(?m)^{name} = \S+", f"{name} = {getattr(target, name):.3g}", text)
    text = re.sub(r"(?m)^(main = .*bandwidth = )[\d.e+]+", rf"\g<1>{target.spaces[0].bandwidth:.3g}", text)
    return re.sub(r"\A(#.*\n)*", f"# Measured on {jax.local_devices()[0].device_kind}.\n", text)


if __name__ == "__main__":
    print(profile_text(2048 if jax.default_backend() == "cpu" else 8192), end="")
