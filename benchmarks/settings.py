"""What one run of the benchmarks was asked for."""

import multiprocessing
import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workloads import Inputs, Workload

Row = dict[str, Any]
Cases = Iterator[tuple[Row, Any, Any]]

INTERFACES = ("jit", "optimize", "eggjit bench")
VARIANTS = {
    f"{dtype} at {scale}": (dtype, scale) for dtype in ("float32", "float64", "bfloat16") for scale in (0.13, 1.3)
}


class Settings(NamedTuple):
    only: tuple[str, ...] = ()  # names and families; none means all
    scale: float = 1.0
    dtype: str = "float32"
    rounds: int = 12
    egraphs: Path | None = None  # a folder of serialized e-graphs

    def inputs(self, seed: int = 0) -> Inputs:
        return Inputs(self.scale, seed, self.dtype)

    def wants(self, *names: str) -> bool:
        return not self.only or any(name in self.only for name in names)

    def cases(self, workloads: dict[str, Workload], among: Iterable[str] | None = None) -> Cases:
        """The start of each chosen workload's row, its function, and two sets of arguments."""
        for name in workloads if among is None else among:
            family, build = workloads[name]
            if self.wants(name, family):
                function, args = build(self.inputs())
                yield {"name": name, "family": family}, function, [args, build(self.inputs(seed=1))[1]]


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def peak_resident_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage starts a child from its parent's peak.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
