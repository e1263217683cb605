"""Results as Markdown tables, and the pages that hold them."""

import re
from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.settings import INTERFACES, VARIANTS, Row

LEVEL = 0.97  # jax.jit against itself reads this low

Columns = dict[str, Callable[[Row], Any]]


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:,.0f}"


def mb(size: float) -> str:
    return f"{size / 1e6:,.{int(size < 1e7)}f}"


def times(factor: float) -> str:
    return f"{factor:.{2 if factor < 10 else 1 if factor < 100 else 0}f}x"


def ratio(factor: float) -> str:
    return f"**{times(factor)}**" if factor < LEVEL else times(factor)


def speed_up(row: Row) -> str:
    return ratio(row["speed_up"]) + ("" if row.get("right", True) else " WRONG")


def both(key: str, show: Callable[[Any], str]) -> Callable[[Row], str]:
    return lambda row: f"{show(row['baseline'][key])} → {show(row['eggjit'][key])}"


def spread(key: str) -> Callable[[Row], str]:
    """A family's geometric mean and worst speed-up through one interface, and its median first call."""
    return lambda row: f"{times(row[key]['mean'])}, {ratio(row[key]['worst'])}, {row[key]['first_call_seconds']:.2f} s"


def titled(title: str) -> Columns:
    return {title: lambda row: f"`{row['name']}`" if "family" in row else row["name"]}


PROGRAM = titled("Program")
COMPARED = {
    "ms a call": both("seconds", ms),
    "Speed-up": speed_up,
    "Quartiles": lambda row: " to ".join(map(times, row["quartiles"])),
}
FIRST_CALL = {"First call, s": both("first_call_seconds", "{:.2f}".format)}
TEMPORARIES = {"Temporaries, MB": both("temporary_bytes", mb)}
OVER_JAX = {
    **PROGRAM,
    "Family": itemgetter("family"),
    **COMPARED,
    **FIRST_CALL,
    "Kernels": itemgetter("kernels"),
    **TEMPORARIES,
}
COLUMNS: dict[str, Columns] = {
    "speed": OVER_JAX,
    "applications": OVER_JAX,
    "sizes": PROGRAM | {title: lambda row, at=title: speed_up(row[at]) if at in row else "" for title in VARIANTS},
    "interfaces": titled("Family") | {f"`{name}`": spread(name) for name in INTERFACES},
    "rewritten": PROGRAM | COMPARED,
    "torch": {
        **PROGRAM,
        "ms a call": lambda row: f"{ms(row['torch_seconds'])} → {ms(row['seconds'])}",
        "Speed-up": speed_up,
        "Same result": lambda row: "yes" if row["torch_agrees"] else "no",
    },
    "libraries": titled("Example") | COMPARED | FIRST_CALL,
    "limits": {
        **PROGRAM,
        "Kernel": itemgetter("kernel"),
        "ms": lambda row: ms(row["seconds"]),
        "MB moved": lambda row: mb(row["bytes"]),
        "Share of the memory limit": lambda row: f"{row['memory_share']:.0%}",
        "Share of the arithmetic limit": lambda row: f"{row['arithmetic_share']:.0%}",
    },
    "memory": {
        **PROGRAM,
        "Form": lambda row: f"`{row['form']}`",
        "Asked for, MB": lambda row: f"{mb(row['jax_asked_bytes'])} → {mb(row['asked_bytes'])}",
        "Peak resident, MB": lambda row: mb(row["peak_bytes"]) if "peak_bytes" in row else "**not run**",
        "Idle, MB": lambda row: mb(row["idle_bytes"]),
    },
    "compile_time": {
        **PROGRAM,
        "Ops": lambda row: f"{row['ops']:,}",
        "Seconds": lambda row: f"{row['seconds']:.2f}",
        "Peak resident, MB": lambda row: mb(row["peak_bytes"]),
        "Idle, MB": lambda row: mb(row["idle_bytes"]),
        "Chains reordered": lambda row: f"{row['chains'] - row['chains_left']} of {row['chains']}",
    },
    "startup": {
        **PROGRAM,
        "`jax.jit`, s": lambda row: f"{row['jax']['seconds']:.2f}",
        "Empty cache, s": lambda row: f"{row['cold']['seconds']:.2f}",
        "Warm cache, s": lambda row: f"{row['warm']['seconds']:.2f}",
        "Loads egglog when warm": lambda row: "**yes**" if row["warm"]["has_egglog"] else "no",
        "`import eggjit`, ms": lambda row: ms(row["warm"]["import_seconds"]),
    },
    "overhead": PROGRAM | {"µs a call": lambda row: f"{row['jax_seconds'] * 1e6:.2f} → {row['seconds'] * 1e6:.2f}"},
    "ranking": {
        **titled("Family"),
        "Pairs in the wrong order": lambda row: f"{row['wrong']} of {row['pairs']}",
        "The worst costs": lambda row: times(row["worst"]),
        "Median error of an estimate": lambda row: times(row["median_error"]),
    },
    "coverage": {
        **titled("Module"),
        "Functions run": lambda row: f"{row['run']} of {row['functions']}",
        "Wholly modelled": itemgetter("wholly_modelled"),
        "Equations modelled": lambda row: f"{row['modelled'] / row['equations']:.1%} of {row['equations']:,}",
        "Most passed through": lambda row: ", ".join(f"`{name}`" for name in row["commonest"]),
    },
    "operators": {
        **titled("Model"),
        "Operator": lambda row: row["operator"] + " WRONG" * (not row["right"]),
        "Slots": itemgetter("slots"),
        "ms a call": lambda row: ms(row["seconds"]),
        "Over eggjit's": lambda row: ratio(row["ratio"]),
        "First call, s": lambda row: f"{row['first_call_seconds']:.2f}",
    },
    "extraction": {
        **titled("Extractor"),
        "Solved": lambda row: f"{row['solved']} of {row['graphs']}",
        "Proved optimal": itemgetter("proved"),
        "Cost over `best_known`, geometric mean": lambda row: f"{row['over_best']:.4f}",
        "Worse than `greedy`": itemgetter("worse_than_greedy"),
        "Worse than `best_known`": itemgetter("worse"),
        "Better": itemgetter("better"),
        "Seconds in all": lambda row: f"{row['seconds']:.1f}",
    },
    "gpu_structure": {
        **PROGRAM,
        "Type": itemgetter("dtype"),
        "Kernels": both("kernels", str),
        **TEMPORARIES,
        "Registers": itemgetter("registers"),
        "Spilled bytes": itemgetter("spilled_bytes"),
    },
}


def line(*cells: Any) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*titles: str) -> str:
    return f"{line(*titles)}\n{'|---' * len(titles)}|"


def row_line(section: str, row: Row) -> str:
    return line(*(cell(row) for cell in COLUMNS[section].values()))


def families(rows: list[Row]) -> dict[str, list[Row]]:
    return {family: list(group) for family, group in groupby(rows, lambda row: row["family"])}


def mean_speed_up(rows: list[Row]) -> float:
    return geometric_mean(row["speed_up"] for row in rows)


def summary(rows: list[Row]) -> str:
    lines = [header("Family", "Programs", "Geometric mean", "Best", "Worst")]
    for family, group in families(rows).items():
        ends = (pick(group, key=lambda row: row["speed_up"]) for pick in (max, min))
        lines.append(line(family, len(group), times(mean_speed_up(group)), *map(speed_up, ends)))
    return "\n".join(lines)


def blocks(results: dict[str, Any]) -> dict[str, str]:
    """The text for each marked place in the docs."""
    found = {}
    for section, run in results.items():
        table = "\n".join([header(*COLUMNS[section]), *(row_line(section, row) for row in run["rows"])])
        found[section] = f"{table}\n\n{run['conditions']}"
        if "speed_up" in run["rows"][0]:
            found[f"{section} summary"] = summary(run["rows"])
            found[f"{section} conditions"] = run["conditions"]
    return found


def update_page(page: Path, results: dict[str, Any]) -> None:
    """Replaces what lies between `<!-- NAME -->` and `<!-- end -->`."""
    found = blocks(results)
    filled = lambda match: f"<!-- {match[1]} -->\n{found[match[1]]}\n<!-- end -->" if match[1] in found else match[0]
    text = re.sub(r"<!-- ([\w ]+) -->\n.*?<!-- end -->", filled, page.read_text("utf-8"), flags=re.DOTALL)
    page.write_text(text, "utf-8")
