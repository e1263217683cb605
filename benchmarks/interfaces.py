"""The applications through each way in: `eggjit.jit`, `eggjit.optimize` and the command line."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import jax

import eggjit
from benchmarks.applications import APPLICATIONS
from benchmarks.settings import INTERFACES, Row, Settings
from benchmarks.speed import medians, runnable
from eggjit import pipeline
from eggjit.timing import agrees, first_call, load_compilers

SOURCE = """
from benchmarks.applications import APPLICATIONS
from benchmarks.workloads import Inputs

function, example_args = APPLICATIONS[{name!r}].build(Inputs({scale!r}, 0, {dtype!r}))
"""


def in_this_process(function: Any, inputs: Any, rounds: int) -> list[Row]:
    """Through `jit`, and through `trace` and `optimize`. Neither finds the other's work in a cache."""
    jitted = eggjit.jit(lambda *args: function(*args))
    pipeline.results.clear()
    firsts = [first_call(jitted, inputs[0])]
    pipeline.results.clear()
    jax.clear_caches()
    start = time.perf_counter()
    program = eggjit.optimize(eggjit.trace(function)(*inputs[0]), target=None).program
    jax.block_until_ready(program(*inputs[0]))
    firsts.append(time.perf_counter() - start)
    theirs, *ours = medians([(f, inputs) for f in (jax.jit(function), jitted, program)], rounds)
    return [
        {"speed_up": theirs / warm, "first": first, "right": agrees(f(*inputs[0]), function, inputs[0])}
        for f, warm, first in zip((jitted, program), ours, firsts)
    ]


def on_the_command_line(name: str, settings: Settings, rounds: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "application.py")
        source.write_text(SOURCE.format(name=name, scale=settings.scale, dtype=settings.dtype))
        command = sys.executable, "-m", "eggjit", "bench", f"{source}:function", "--json", "--rounds", str(rounds)
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    return found | {"first": found["eggjit"]["first_call_seconds"]}


def interfaces(settings: Settings) -> Iterator[Row]:
    load_compilers()
    rounds = settings.rounds // 2 + 1
    for family, cases in groupby(runnable(settings.cases(APPLICATIONS)), lambda case: case[0]["family"]):
        programs = [
            [*in_this_process(function, inputs, rounds), on_the_command_line(row["name"], settings, rounds)]
            for row, function, inputs in cases
        ]
        row: Row = {"name": family, "right": all(run["right"] for runs in programs for run in runs)}
        for interface, runs in zip(INTERFACES, zip(*programs)):
            row[interface] = {
                "mean": statistics.geometric_mean(run["speed_up"] for run in runs),
                "worst": min(run["speed_up"] for run in runs),
                "first_call_seconds": statistics.median(run["first"] for run in runs),
            }
        yield row
