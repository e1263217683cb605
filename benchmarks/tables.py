"""Results as Markdown tables, and the pages that hold them."""

import re
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.settings import Row

LEVEL = 0.97  # jax.jit against itself reads this low


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:,.0f}"


def mb(size: float) -> str:
    return f"{size / 1e6:,.{int(size < 1e7)}f}"


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}x"


def speed_up(row: Row) -> str:
    text = times(row["speed_up"]) + ("" if row.get("right", True) else " WRONG")
    return f"**{text}**" if row["speed_up"] < LEVEL else text


def both(key: str, show: Callable[[Any], str]) -> Callable[[Row], str]:
    return lambda row: f"{show(row['baseline'][key])} → {show(row['eggjit'][key])}"


COMPARED = {
    "ms a call": both("seconds", ms),
    "Speed-up": speed_up,
    "Quartiles": lambda row: " to ".join(map(times, row["quartiles"])),
}
OVER_JAX = {
    "Family": lambda row: row["family"],
    **COMPARED,
    "First call, s": both("first_call_seconds", "{:.2f}".format),
    "Kernels": lambda row: row["kernels"],
    "Temporaries, MB": both("temporary_bytes", mb),
}
COLUMNS: dict[str, dict[str, Callable[[Row], Any]]] = {
    "speed": OVER_JAX,
    "applications": OVER_JAX,
    "ranking": {
        "Pairs in the wrong order": lambda row: f"{row['wrong']} of {row['pairs']}",
        "The worst costs": lambda row: times(row["worst"]),
        "Median error of an estimate": lambda row: times(row["median_error"]),
    },
    "rewritten": COMPARED,
    "torch": {
        "ms a call": lambda row: f"{ms(row['torch_seconds'])} → {ms(row['seconds'])}",
        "Speed-up": speed_up,
        "Same result": lambda row: "yes" if row["torch_agrees"] else "no",
    },
    "limits": {
        "Kernel": lambda row: row["kernel"],
        "ms": lambda row: ms(row["seconds"]),
        "MB moved": lambda row: mb(row["bytes"]),
        "Share of the memory limit": lambda row: f"{row['memory_share']:.0%}",
        "Share of the arithmetic limit": lambda row: f"{row['arithmetic_share']:.0%}",
    },
    "memory": {
        "Form": lambda row: f"`{row['form']}`",
        "Asked for, MB": lambda row: f"{mb(row['jax_asked_bytes'])} → {mb(row['asked_bytes'])}",
        "Peak resident, MB": lambda row: mb(row["peak_bytes"]) if "peak_bytes" in row else "**not run**",
        "Idle, MB": lambda row: mb(row["idle_bytes"]),
    },
    "compile_time": {
        "Ops": lambda row: f"{row['ops']:,}",
        "Seconds": lambda row: f"{row['seconds']:.2f}",
        "Peak resident, MB": lambda row: mb(row["peak_bytes"]),
        "Chains reordered": lambda row: f"{row['chains'] - row['chains_left']} of {row['chains']}",
    },
    "overhead": {"µs a call": lambda row: f"{row['jax_seconds'] * 1e6:.2f} → {row['seconds'] * 1e6:.2f}"},
}


def line(*cells: Any) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*titles: str) -> str:
    return f"{line(*titles)}\n{'|---' * len(titles)}|"


def row_line(section: str, row: Row) -> str:
    return line(f"`{row['name']}`" if "family" in row else row["name"], *(f(row) for f in COLUMNS[section].values()))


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
        table = "\n".join([header("Program", *COLUMNS[section]), *(row_line(section, row) for row in run["rows"])])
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
