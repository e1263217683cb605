"""The README's chart: every workload's speed-up on a log scale, by family. Losses point left."""

import math
from html import escape

from benchmarks.settings import Row
from benchmarks.tables import LEVEL, families, mean_speed_up, times

WIDTH, LEFT, RIGHT, LINE = 760, 250, 700, 17
WIN, EVEN, LOSS, INK, GRID = "#2a78b8", "#8a8f98", "#d1495b", "#24292f", "#dde1e6"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words)}</text>'


def chart(rows: list[Row]) -> str:
    ratios = [row["speed_up"] for row in rows]
    low, high = math.log(min(0.5, *ratios)), math.log(max(10, *ratios))
    at = lambda ratio: LEFT + (RIGHT - LEFT) * (math.log(ratio) - low) / (high - low)
    marks, y = [], 2 * LINE
    for family, group in families(rows).items():
        y += LINE + 8
        marks.append(text(12, y, f"{family}: {times(mean_speed_up(group))} geometric mean", 'font-weight="bold"'))
        for row in sorted(group, key=lambda row: -row["speed_up"]):
            y, ratio = y + LINE, row["speed_up"]
            start, end = sorted([at(1), at(ratio)])
            colour = LOSS if ratio < LEVEL or not row["right"] else WIN if ratio > 1 / LEVEL else EVEN
            marks += [
                text(24, y, row["name"]),
                f'<rect x="{start:.1f}" y="{y - 10}" width="{max(end - start, 1):.1f}" height="12" fill="{colour}"/>',
                text(end + 5, y, times(ratio) + ("" if row["right"] else " wrong")),
            ]
    axis = [text(12, LINE + 2, "eggjit.jit over jax.jit", 'font-size="14" font-weight="bold"')]
    for tick in (ratio for ratio in (0.1, 0.5, 1, 2, 5, 10, 100, 1000) if low <= math.log(ratio) <= high):
        axis.append(f'<path d="M{at(tick):.1f} {2 * LINE + 5}V{y + 6}" stroke="{INK if tick == 1 else GRID}"/>')
        axis.append(text(at(tick), 2 * LINE, f"{tick}x", 'text-anchor="middle"'))
    size = f'width="{WIDTH}" height="{y + LINE}"'
    start_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="{INK}">'
    return "\n".join([start_tag, f'<rect {size} fill="white"/>', *axis, *marks, "</svg>\n"])
