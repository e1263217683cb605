"""Errors in users' programs and rule files, each with its place and a fix."""

import ast
import difflib
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

MAX_NESTING = 60


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    column: int = 0
    text: str = ""


@dataclass(frozen=True)
class Diagnostic:
    code: str
    message: str
    fix: str
    place: Place | None = None

    def __str__(self) -> str:
        lines = [f"error[{self.code}]: {self.message}"]
        if place := self.place:
            lines[0] = f"{place.file}:{place.line}:{place.column + 1}: {lines[0]}"
            start = max(0, place.column - 100)
            shown = place.text[start : start + 160].replace("\t", " ")
            lines += [f"    {shown}", f"    {' ' * (place.column - start)}^"] if shown else []
        return "\n".join([*lines, f"  fix: {self.fix}"])


class EggjitError(ValueError):
    """Everything that is wrong with one input."""

    def __init__(self, *diagnostics: Diagnostic):
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


def error(code: str, message: str, fix: str, place: Place | None = None) -> EggjitError:
    return EggjitError(Diagnostic(code, message, fix, place))


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    close = difflib.get_close_matches(name, list(known), 1)
    return f"did you mean `{close[0]}`?" if close else otherwise


def read_text(path: str | Path) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise error("F002", f"{path} is not UTF-8 text", "save it as UTF-8") from None
    except (OSError, ValueError) as problem:
        raise error("F001", f"cannot read {path}: {problem}", "check the path") from None


class Source:
    """Text in Python's syntax. It is parsed and never run."""

    def __init__(self, text: str, file: str, max_characters: int):
        if len(text) > max_characters:
            raise error("F003", f"{file} has over {max_characters:,} characters", "split it")
        self.file = file
        self.lines = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")

    def at(self, line: int, column: int = 0) -> Place:
        line = min(max(line, 1), len(self.lines))
        return Place(self.file, line, min(max(column, 0), len(self.lines[line - 1])), self.lines[line - 1])

    def place(self, node: ast.AST) -> Place:
        return self.at(getattr(node, "lineno", 1), getattr(node, "col_offset", 0))

    def parse(self, text: str, first_line: int = 1) -> ast.Module:
        """Parses `text`, which has the layout that this source has from `first_line` on."""
        too_deep = f"an expression is nested over {MAX_NESTING} deep", "name its parts"
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(text)
        except SyntaxError as problem:
            place = self.at((problem.lineno or 1) + first_line - 1, (problem.offset or 1) - 1)
            raise error("F004", problem.msg, "write expressions in Python's syntax", place) from None
        except ValueError as problem:
            raise error("F004", str(problem), "save the file as plain UTF-8 text", self.at(first_line)) from None
        except (RecursionError, MemoryError):
            raise error("F005", *too_deep, self.at(first_line)) from None
        ast.increment_lineno(tree, first_line - 1)
        level: list[ast.AST] = [tree]
        for _ in range(MAX_NESTING):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
        if level:
            raise error("F005", *too_deep, self.place(next((n for n in level if hasattr(n, "lineno")), tree)))
        return tree
