"""Runs the tests that Optax ships, with `jax.jit` swapped for `eggjit.jit`. Other arguments go to pytest."""

import argparse
import functools
import importlib.util
import tempfile
import zlib
from collections import Counter
from typing import Any

import jax
import pytest

import eggjit
from eggjit import staging


class Sample:
    """A pytest plugin that keeps one test in `every`, chosen by its name."""

    def __init__(self, every: int):
        self.every = every

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if zlib.crc32(item.name.encode()) % self.every == 0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", default="auto", choices=["auto", "always", "never"])
    parser.add_argument("--stock", action="store_true", help="leave jax.jit as it is, for comparison")
    parser.add_argument("--every", type=int, default=1, help="run one test in this many")
    options, others = parser.parse_known_args()
    programs, improved = Counter[bool](), staging.improved

    def counted(*args: Any) -> Any:
        result = improved(*args)
        programs[result is not None] += 1
        return result

    staging.improved = counted
    if not options.stock:
        jax.jit = functools.partial(eggjit.jit, kernels=options.kernels)
    (folder,) = importlib.util.find_spec("optax").submodule_search_locations
    with tempfile.NamedTemporaryFile(suffix=".ini") as settings:  # so that eggjit's own do not apply
        arguments = ["-q", "-c", settings.name, "--rootdir", folder, "-p", "no:cacheprovider", folder, *others]
        status = pytest.main([*arguments, "--continue-on-collection-errors"], [Sample(options.every)])
    print(f"eggjit saw {programs.total()} programs, and changed {programs[True]}")
    return status


if __name__ == "__main__":
    raise SystemExit(main())
