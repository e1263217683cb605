"""The CPU back end: explicit vectors through LLVM, on XLA's threads. docs/cpu.md describes it."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any

import jax
import numpy as np
from jax import lax

from eggjit.ir import DTYPES, OPS, Type
from eggjit.lower.cpu import runtime, tuning
from eggjit.lower.cpu.estimate import estimated, layouts
from eggjit.lower.cpu.tasks import Code, generate
from eggjit.lower.cpu.tiling import Settings
from eggjit.lower.kernel import Kernel, Schedule, Unsupported, points
from eggjit.targets import Target

REDUCTIONS = {op.reducer: op for op in OPS.values() if "reduction" in op.tags}


def schedule(kernel: Kernel, target: Target, exact: bool) -> Schedule:
    return ranked(kernel, list(layouts(kernel, target, exact)), target)[0]


def alternatives(kernel: Kernel, target: Target, exact: bool) -> list[dict[str, int]]:
    """A few settings worth timing, the scheduled ones first."""
    found = [Settings(**each.settings) for each in ranked(kernel, list(layouts(kernel, target, exact)), target)]
    best, size = found[0], kernel.rows[found[0].axis].size
    resized = [best._replace(tile=min(max(tile, 1), size)) for tile in (best.tile // 2, best.tile * 2)]
    found[1:1] = [Settings(**each.settings) for each in ranked(kernel, [best, *resized], target)]
    return [settings._asdict() for settings in dict.fromkeys(found)]


def ranked(kernel: Kernel, candidates: list[Settings], target: Target) -> list[Schedule]:
    schedules = []
    for settings in candidates:
        try:
            schedules.append(estimated(kernel, settings, target))
        except Unsupported:
            if not schedules and settings is candidates[-1]:
                raise
    return sorted(schedules, key=lambda each: each.seconds)


def call(kernel: Kernel, settings: Mapping[str, int], operands: Sequence[Any]) -> list[Any]:
    machine = tuning.Machine(
        runtime.host_vector_bytes(), runtime.host_vector_registers(), "neon" in runtime.host_features()
    )
    code = generated(kernel, checked(kernel, settings), machine)
    slots = code.slots + tuning.BYTE * sum(buffer.type.bytes for buffer in kernel.inputs + kernel.outputs)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    results = runtime.launch(
        code.module,
        operands,
        [jax.ShapeDtypeStruct(kind.shape, DTYPES[kind.dtype]) for kind in code.results],
        tasks=code.tasks,
        workers=max(min(cores, int(slots / tuning.WORKER_WORK)), 1),
        scratch_bytes=code.scratch_bytes,
    )
    return [
        lax.transpose(combined(x, op, y.type), np.argsort(order)) if op else x
        for x, op, order, y in zip(results, code.combines, code.orders, kernel.outputs)
    ]


def combined(partials: jax.Array, op: str, kind: Type) -> jax.Array:
    if len(partials) > tuning.FEW_PARTIALS:
        return REDUCTIONS[op].lower([partials], (0,)).astype(DTYPES[kind.dtype])
    slices = (lax.index_in_dim(partials, k, keepdims=False) for k in range(len(partials)))
    return reduce(lambda x, y: OPS[op].lower([x, y]), slices).astype(DTYPES[kind.dtype])


@lru_cache(maxsize=64)
def generated(kernel: Kernel, settings: Settings, machine: tuning.Machine) -> Code:
    return generate(kernel, settings, machine)


def checked(kernel: Kernel, given: Mapping[str, int]) -> Settings:
    """Settings come from a program's text, and must not lead a kernel outside its buffers."""
    if set(given) != set(Settings._fields):
        raise Unsupported(f"its settings must be {', '.join(Settings._fields)}")
    settings, rows = Settings(**given), kernel.rows
    size = rows[settings.axis].size if 0 <= settings.axis < len(rows) else 0
    if not (0 < settings.tile <= size and 0 < settings.chunks <= min(points(rows), tuning.MAX_TASKS)):
        raise Unsupported(f"its settings {dict(given)} do not fit its rows")
    return settings
