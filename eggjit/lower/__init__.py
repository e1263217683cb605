"""Back ends. Each is a module with two functions:

`schedule(kernel, target, exact) -> Schedule` raises `Unsupported` or says how the kernel would run. With `exact`
it may only take XLA's latitude; otherwise it may also use stable forms, such as skipping masked tiles.

`call(kernel, settings, operands) -> results` stages the kernel inside a JAX trace.
"""

import importlib
from collections.abc import Sequence
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

from eggjit.diagnostics import error
from eggjit.ir import Program
from eggjit.ir.control import KERNEL_CALLS
from eggjit.lower.describe import describe
from eggjit.lower.kernel import Schedule, Unsupported
from eggjit.targets import Target

BACK_ENDS = {"cpu": "eggjit.lower.cpu", "cuda": "eggjit.lower.gpu"}


def back_end(platform: str) -> ModuleType:
    return importlib.import_module(BACK_ENDS[platform])


@lru_cache(maxsize=1024)
def scheduled(body: Program, rows: tuple[tuple[int, ...], ...], target: Target, exact: bool) -> Schedule | str:
    """How a kernel would run, or why it cannot."""
    try:
        return back_end(target.platform).schedule(describe(body, rows), target, exact)
    except Unsupported as reason:
        return str(reason)


def call(platform: str, operands: Sequence[Any], body: Program, rows: Any, settings: Any) -> Sequence[Any]:
    try:
        return back_end(platform).call(describe(body, rows), dict(settings), operands)
    except Unsupported as reason:  # the optimizer asks first, so this kernel was written or edited by hand
        raise error("P011", f"a kernel cannot run: {reason}", "optimize the original program again") from None


KERNEL_CALLS.update({platform: partial(call, platform) for platform in BACK_ENDS})
