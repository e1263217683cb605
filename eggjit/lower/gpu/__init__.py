"""The GPU back end, on Pallas Mosaic GPU for Hopper. docs/gpu.md describes it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, cast

import jax

from eggjit.compat import VERSION
from eggjit.lower.gpu.choose import is_valid, plans, ranked, varied
from eggjit.lower.gpu.tiling import Tiling
from eggjit.lower.kernel import Kernel, Schedule, Unsupported
from eggjit.targets import Target

INTERPRETING = ContextVar("interpreting", default=False)


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Kernels staged in this context run on the CPU, in Pallas's interpreter, which looks for races."""
    token = INTERPRETING.set(True)
    try:
        yield
    finally:
        INTERPRETING.reset(token)


def schedule(kernel: Kernel, target: Target, exact: bool) -> Schedule:
    return schedules(kernel, target, exact, 1)[0]


def alternatives(kernel: Kernel, target: Target, exact: bool) -> list[dict[str, int]]:
    """A few settings worth timing, the scheduled ones first."""
    return [each.settings for each in schedules(kernel, target, exact, 6)]


def schedules(kernel: Kernel, target: Target, exact: bool, count: int) -> list[Schedule]:
    require_support()
    found: list[Schedule] = []
    refusals = []
    for apart in (False, True):
        try:
            own = plans(kernel, exact, apart)
            rankings = [varied(ranked(plan, target), count) for plan in own]
        except Unsupported as reason:
            refusals.append(reason)
            continue
        unit = "matrix" if any(plan.has_dots for plan in own) else "vector"
        for place in range(max(map(len, rankings))):
            times, tilings = zip(*(ranking[min(place, len(ranking) - 1)] for ranking in rankings))
            found.append(Schedule(settings_of(tilings, exact, apart), sum(times), unit))
        if not any(plan.launch.whole and plan.launch.crossings and not plan.has_dots for plan in own):
            break
    if not found:
        raise refusals[0]
    return sorted(found, key=lambda each: each.seconds)[:count]


def call(kernel: Kernel, settings: Mapping[str, int], operands: Sequence[Any]) -> list[Any]:
    require_support()
    from jax.experimental.pallas import mosaic_gpu as plgpu  # slow to import, and planning does without it

    from eggjit.lower.gpu.emit import emit

    exact = bool(settings.get("exact"))
    interpret = cast(Any, plgpu).InterpretGPUParams(detect_races=True) if INTERPRETING.get() else None
    arrays = dict(zip(kernel.inputs, operands))
    for number, plan in enumerate(plans(kernel, exact, bool(settings.get("apart")))):
        defaults = dict.fromkeys(Tiling._fields, 0) | Tiling._field_defaults
        tiling = Tiling(*(settings.get(setting(field, number), default) for field, default in defaults.items()))
        if not is_valid(plan, tiling):
            raise Unsupported(f"its settings, {dict(settings)}, do not fit it")
        with jax.enable_x64(False):
            arrays |= emit(*plan, tiling, exact, arrays, interpret)
    return [arrays[buffer] for buffer in kernel.outputs]


def settings_of(tilings: Sequence[Tiling], exact: bool, apart: bool) -> dict[str, int]:
    return {name: 1 for name, is_set in dict(exact=exact, apart=apart).items() if is_set} | {
        setting(field, number): value
        for number, tiling in enumerate(tilings)
        for field, value in tiling._asdict().items()
        if value != Tiling._field_defaults.get(field)
    }


def setting(field: str, launch: int) -> str:
    return f"{field}{launch or ''}"


def require_support() -> None:
    if VERSION < (0, 11):
        raise Unsupported("GPU kernels need JAX 0.11 or later")
