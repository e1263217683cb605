"""An explanation for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence

from eggjit.diagnostics import printable
from eggjit.explanation.content import Section, Table, listing
from eggjit.ir import Program

WIDTH = 118


def render(sections: Sequence[Section]) -> str:
    body = lambda section: (f"  {printable(line)}".rstrip() for block in section.blocks for line in lines(block))
    return "\n\n".join("\n".join([printable(section.title), *body(section)]) for section in sections)


def lines(block: str | Table | Program) -> list[str]:
    if isinstance(block, Program):
        return listing(block)
    return list(table(block)) if isinstance(block, Table) else wrapped(block, WIDTH)


def wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False) or [""]


def table(block: Table) -> Iterator[str]:
    """The last column wraps."""
    rows = [block.columns, *block.rows] if block.columns else block.rows
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        cells = [(cell.rjust if k in block.numeric else cell.ljust)(widths[k]) for k, cell in enumerate(row)]
        start = "".join(f"{cell}  " for cell in cells[:-1])
        for k, part in enumerate(wrapped(cells[-1], max(WIDTH - len(start), 40))):
            yield (" " * len(start) if k else start) + part
