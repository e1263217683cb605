"""The docs' Python examples run, their links lead somewhere, and their lists are complete."""

import re
import runpy
from pathlib import Path

import pytest

from eggjit.ir import OPS
from eggjit.targets import SHIPPED

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
SHIPPED_OPS = [name for name, op in OPS.items() if not op.tags & {"dialect", "custom"}]
page_id = lambda page: str(page.relative_to(ROOT))


def script(page):
    """The page's examples as one script, each on the lines that it has in the page."""
    text, code = page.read_text("utf-8"), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


@pytest.mark.parametrize("page", list(filter(script, PAGES)), ids=page_id)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / f"{page.stem}_md.py"
    path.write_text(script(page), "utf-8")
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"({page_id(page)})" not in readme] == []


@pytest.mark.parametrize(("page", "names"), [("ir.md", SHIPPED_OPS), ("targets.md", list(SHIPPED))])
def test_reference_is_complete(page, names):
    text = (ROOT / "docs" / page).read_text("utf-8")
    assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []
