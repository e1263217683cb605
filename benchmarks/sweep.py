"""Compares `eggjit.jit` with `jax.jit` over the public functions of jax.numpy, jax.lax, jax.nn and jax.scipy.

Each function gets the first arguments of a fixed list that it accepts.
"""

import argparse
import importlib
import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import eggjit

MODULES = [
    "numpy",
    "numpy.linalg",
    "numpy.fft",
    "lax",
    "lax.linalg",
    "nn",
    "scipy.special",
    "scipy.linalg",
    "scipy.signal",
    "scipy.fft",
    "scipy.ndimage",
    "scipy.integrate",
    "scipy.stats",
]
# These read files or change settings.
SKIPPED = {
    "load",
    "save",
    "savez",
    "fromfile",
    "set_printoptions",
    "printoptions",
    "rng_uniform",
    "empty",
    "empty_like",
}

rng = np.random.default_rng(0)
A, B, C = rng.uniform(0.1, 0.9, (3, 6, 6)).astype(np.float32)
SPD = A @ A.T + np.eye(6, dtype=np.float32)
SIGNED = (A - 0.5) * 8
I, J = rng.integers(0, 6, (2, 6, 6), np.int32)  # noqa: E741
Z = (A + 1j * B).astype(np.complex64)
# Arrays are traced, and the rest is static.
ARGUMENTS: list[tuple[Any, ...]] = [
    (SIGNED,), (A, B), (A, B, C), (A > 0.5, B, C), (I,), (I, J), (I > 2,), (A[0],), (A[0], B[0]), (A[0], B[0], C[0]),
    (I[0],), (A, I), (A, I[0]), (Z,), (A, 2), (A, 1), (I, 6), (A[0], 2), (A, (1,)), (I > 2, (1,)), (A, (1, 0)),
    (A, (4, 9)), (A, 0, 1), (A, np.int32), (A, 0, np.int32), (A, I, 1), (A, 1, 4), (A, B, 2, 0), (A, I[0], B),
    ([A, B],), ([A, B], 0), (A, 2, 3, 1), (A, np.float32(0), ((1, 2, 0), (0, 1, 0))), (A, (2, 6, 6), (1, 2)),
    (A, B, C, A), (A, B, C, A, B), (A, (1, 2), (3, 4)), (A, B[:2], (1, 0)), (A[None], B[None], C[None]),
    (A[None, None], B[None, None], (1, 1), "SAME"), (A[0], B[0], SPD), ("ij,kj->ik", A, B), (6,), ((2, 3), 1.5),
    (A[:, :3], B[:, :3]),
]  # fmt: skip


def functions() -> Iterator[tuple[str, Callable[..., Any]]]:
    modules = [importlib.import_module(f"jax.{name}") for name in MODULES]
    modules += [m for m in vars(modules[-1]).values() if inspect.ismodule(m) and m.__name__.startswith("jax.scipy.")]
    for module in modules:
        for name, member in sorted(vars(module).items()):
            if callable(member) and not inspect.isclass(member) and not name.startswith("_") and name not in SKIPPED:
                yield f"{module.__name__}.{name}", member


def applied(name: str, function: Callable[..., Any]) -> tuple[Callable[..., Any], list[Any]] | None:
    """The function of arrays alone, and the arrays."""
    for args in [(SPD,), (SPD, B), *ARGUMENTS] if "linalg" in name else ARGUMENTS:
        leaves, tree = jax.tree.flatten(args)
        arrays = {k: x for k, x in enumerate(leaves) if isinstance(x, np.ndarray)}

        def on_arrays(*xs: Any, leaves: Any = leaves, tree: Any = tree, places: Any = tuple(arrays)) -> Any:
            return function(*tree.unflatten((dict(enumerate(leaves)) | dict(zip(places, xs))).values()))

        try:
            with warnings.catch_warnings(action="ignore"):
                if jax.tree.leaves(jax.jit(on_arrays).lower(*arrays.values()).out_info):
                    return on_arrays, list(arrays.values())
        except Exception:  # JAX refuses unfit arguments with errors of every class
            continue
    return None


def disagreement(function: Callable[..., Any], args: list[Any], kernels: str) -> str | None:
    """A kernel beside the function makes eggjit's lowering of the whole program the one that runs."""
    beside = lambda x: jnp.exp(x[:, None] - x).sum(1) if kernels == "always" else x
    ours = eggjit.jit(lambda x, *args: (function(*args), beside(x)), kernels=kernels)(A[0], *args)[0]
    theirs = jax.jit(function)(*args)
    if jax.tree.map(jax.typeof, ours) != jax.tree.map(jax.typeof, theirs):
        return "the types differ"
    for got, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        scale = np.abs(np.nan_to_num(np.asarray(wanted, complex), posinf=0, neginf=0)).max(initial=0)
        if not np.allclose(got, wanted, rtol=1e-4, atol=1e-5 * min(scale, 100), equal_nan=True):
            return f"{np.ravel(got)[:6]} is not {np.ravel(wanted)[:6]}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of names")
    parser.add_argument("--kernels", nargs="*", default=["auto", "always"])
    parser.add_argument("--verbose", action="store_true", help="name each function")
    options, tally = parser.parse_args(), Counter[str]()
    warnings.simplefilter("ignore")
    for name, function in functions():
        if options.only and not any(part in name for part in options.only):
            continue
        if options.verbose:
            print(name, flush=True)
        if not (case := applied(name, function)):
            tally["without fit arguments"] += 1
            continue
        tally["run"] += 1
        for kernels in options.kernels:
            try:
                problem = disagreement(*case, kernels)
            except Exception as raised:  # reported, so that one fault does not hide the rest
                problem = repr(raised)
            if problem:
                tally["failed"] += 1
                print(f"{name} with kernels={kernels}: {problem}", flush=True)
        if tally["run"] % 100 == 0:
            jax.clear_caches()
    print(dict(tally))
    return bool(tally["failed"])


if __name__ == "__main__":
    raise SystemExit(main())
