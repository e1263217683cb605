"""Measures eggjit. docs/benchmarks.md says what each section shows."""

import argparse
import json
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import jax

from benchmarks import compile_time, limits, memory, ranking, speed, tables
from benchmarks.chart import chart
from benchmarks.settings import Settings

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results.json"
RUNS = (
    speed.speed,
    speed.applications,
    speed.rewritten,
    speed.torch,
    limits.limits,
    memory.memory,
    compile_time.compile_time,
    speed.overhead,
    ranking.ranking,
)
SECTIONS = {run.__name__: run for run in RUNS}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--only", nargs="+", default=(), metavar="NAME", help="families or workloads")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every long axis")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64", "bfloat16", "float16"])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--json", action="store_true", help="print the results as JSON, and the tables to stderr")
    parser.add_argument("--update-docs", action="store_true", help="rewrite these sections' tables, and the chart")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}; to name workloads, use --only")
    if not (args.scale > 0 and args.rounds > 0):
        parser.error("--scale and --rounds must be positive")
    if args.update_docs and args.only:
        parser.error("the docs show every workload, so --update-docs cannot go with --only")
    return args


def conditions(settings: Settings) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cpu = f"{cores} cores of {model[1] if model else platform.machine()}"
    device = cpu if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
    return f"Measured on {device}, with JAX {jax.__version__}, in {settings.dtype}, at scale {settings.scale:g}."


def update_docs(results: dict[str, Any]) -> None:
    results = (json.loads(RESULTS.read_text()) if RESULTS.exists() else {}) | results
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    for page in ("README.md", "docs/benchmarks.md"):
        tables.update_page(ROOT / page, results)
    if "speed" in results:
        (ROOT / "docs" / "speed-ups.svg").write_text(chart(results["speed"]["rows"]))


def main() -> int:
    args = parse_arguments()
    settings = Settings(tuple(args.only), args.scale, args.dtype, args.rounds)
    # Through the environment, for child processes too. With no disk cache, each first call compiles.
    os.environ.update(EGGJIT_CACHE_MB="0", JAX_ENABLE_X64=str(args.dtype == "float64"))
    jax.config.update("jax_enable_x64", args.dtype == "float64")
    show = lambda text: print(text, file=sys.stderr if args.json else sys.stdout, flush=True)
    results = {}
    for section in args.sections or SECTIONS:
        rows = []
        for row in SECTIONS[section](settings):
            if not rows:
                show(f"\n## {section}\n\n{tables.header('Program', *tables.COLUMNS[section])}")
            rows.append(row)
            show(tables.row_line(section, row))
        if rows:
            results[section] = {"conditions": conditions(settings), "rows": rows}
            if "speed_up" in rows[0]:
                show(f"\n{tables.summary(rows)}")
            if args.update_docs:
                update_docs(results)
    if not results:
        sys.exit("nothing was measured: check the names given to --only")
    show(f"\n{conditions(settings)}")
    if args.json:
        print(json.dumps(results, indent=1))
    return int(not all(row.get("right", True) for run in results.values() for row in run["rows"]))


if __name__ == "__main__":
    sys.exit(main())
