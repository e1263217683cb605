"""An explanation as HTML, with no script and no outside resource."""

import re
from collections.abc import Sequence
from html import escape
from pathlib import Path

from eggjit.explanation.content import Section, Table, listing
from eggjit.explanation.drawing import drawings
from eggjit.ir import Program
from eggjit.targets import Target

STYLE = Path(__file__).with_name("page.css")
LEGEND = (
    "The redder an op, the larger its share of its graph's estimated time. The wider a line, the larger its array. "
    "A double border marks an output. Point at an op for its attributes and its estimate."
)


def document(title: str, body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f'<title>{escape(title)}</title></head>\n<body class="eggjit"><h1>{escape(title)}</h1>\n{body}</body></html>\n'
    )


def fragment(sections: Sequence[Section], target: Target) -> str:
    """For a page or a notebook. The style reaches nothing outside it."""
    parts = []
    for title, blocks in sections:
        kind = "program" if isinstance(blocks[0], Program) else "wide"
        content = "\n".join(render(block, target) for block in blocks)
        parts.append(f'<section class="{kind}"><h2>{escape(title)}</h2>\n{content}</section>\n')
    return f'<div class="eggjit"><style>\n{STYLE.read_text("utf-8")}</style>\n<main>{"".join(parts)}</main></div>'


def render(block: str | Table | Program, target: Target) -> str:
    if isinstance(block, str):
        return f"<p>{prose(block)}</p>"
    if isinstance(block, Table):
        return table(block)
    figures = "".join(
        f"<figure><figcaption>{escape(name)}</figcaption>{drawing}</figure>"
        for name, drawing in drawings(block, target)
    )
    text = escape("\n".join(listing(block)))
    return f'{figures}<p class="legend">{LEGEND}</p><details open><summary>As text</summary><pre>{text}</pre></details>'


def prose(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))


def table(block: Table) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        kind = lambda k: "number" if k in block.numeric else "last" if k == len(cells) - 1 else "name"
        return f"<tr>{''.join(f'<{tag} class={kind(k)}>{prose(cell)}</{tag}>' for k, cell in enumerate(cells))}</tr>\n"

    return f"<table>{row(block.columns, 'th')}{''.join(row(cells, 'td') for cells in block.rows)}</table>"
