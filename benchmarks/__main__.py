"""Measures eggjit. docs/benchmarks.md says what each section shows."""

import argparse
import json
import os
import platform
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax

from benchmarks import (
    compile_time,
    coverage,
    extraction,
    gpu_structure,
    interfaces,
    libraries,
    limits,
    memory,
    operators,
    ranking,
    speed,
    startup,
    tables,
)
from benchmarks.chart import chart
from benchmarks.settings import Settings

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results.json"
# Each section, with the optional packages that it needs.
NEEDS = {
    speed.speed: (),
    speed.applications: (),
    speed.sizes: (),
    interfaces.interfaces: (),
    speed.rewritten: (),
    speed.torch: ("torch",),
    libraries.libraries: ("diffrax", "equinox", "flax", "huggingface_hub", "numpyro", "optax"),
    limits.limits: (),
    memory.memory: (),
    compile_time.compile_time: (),
    startup.startup: (),
    speed.overhead: (),
    ranking.ranking: (),
    coverage.coverage: (),
    operators.operators: ("netket", "nkdsl"),
    extraction.extraction: (),
    gpu_structure.gpu_structure: ("jax_cuda13_plugin",),
}
SECTIONS = {run.__name__: run for run in NEEDS}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--only", nargs="+", default=(), metavar="NAME", help="families or workloads")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every long axis")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64", "bfloat16", "float16"])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--egraphs", type=Path, metavar="FOLDER", help="for `extraction`; it holds costs.tsv")
    parser.add_argument("--json", action="store_true", help="print the results as JSON, and the tables to stderr")
    parser.add_argument("--update-docs", action="store_true", help="rewrite these sections' tables, and the chart")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}; to name workloads, use --only")
    if not (args.scale > 0 and args.rounds > 0):
        parser.error("--scale and --rounds must be positive")
    if args.egraphs and not (args.egraphs / "costs.tsv").is_file():
        parser.error(f"{args.egraphs} holds no costs.tsv; docs/extraction.md describes the folder")
    if args.update_docs and (args.only, args.scale, args.dtype) != ((), 1, "float32"):
        parser.error("the docs show the defaults, so --update-docs cannot go with --only, --scale or --dtype")
    return args


def conditions() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cpu = f"{cores} cores of {model[1] if model else platform.machine()}"
    device = cpu if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
    return f"Measured on {device}, with JAX {jax.__version__}."


def update_docs(results: dict[str, Any]) -> None:
    results = json.loads(RESULTS.read_text()) | results
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        tables.update_page(page, results)
    (ROOT / "docs" / "speed-ups.svg").write_text(chart(results["speed"]["rows"] + results["applications"]["rows"]))


def main() -> int:
    args = parse_arguments()
    settings = Settings(tuple(args.only), args.scale, args.dtype, args.rounds, args.egraphs)
    # Through the environment, for child processes too. With no disk cache, each first call compiles.
    os.environ.update(EGGJIT_CACHE_MB="0", JAX_ENABLE_X64=str(args.dtype == "float64"))
    jax.config.update("jax_enable_x64", args.dtype == "float64")
    show = lambda text: print(text, file=sys.stderr if args.json else sys.stdout, flush=True)
    results = {}
    for section in args.sections or SECTIONS:
        if missing := [name for name in NEEDS[SECTIONS[section]] if not find_spec(name)]:
            print(f"\n{section} is skipped: it needs {', '.join(missing)}", file=sys.stderr)
            continue
        rows = []
        for row in SECTIONS[section](settings):
            if not rows:
                show(f"\n## {section}\n\n{tables.header(*tables.COLUMNS[section])}")
            rows.append(row)
            show(tables.row_line(section, row))
        if rows:
            results[section] = {"conditions": conditions(), "rows": rows}
            if "speed_up" in rows[0] and len(rows) > 1:
                show(f"\n{tables.summary(rows)}")
            if args.update_docs:
                update_docs(results)
    if not results:
        sys.exit("nothing was measured: check the names given to --only, and that `extraction` has --egraphs")
    show(f"\n{conditions()}")
    if args.json:
        print(json.dumps(results, indent=1))
    return int(not all(row.get("right", True) for run in results.values() for row in run["rows"]))


if __name__ == "__main__":
    sys.exit(main())
