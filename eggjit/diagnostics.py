"""Errors in users' programs and rule files, each with its place and a fix."""

import ast
import contextlib
import difflib
import os
import warnings
from collections.abc import Iterable, Iterator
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
        return "\n".join(map(printable, [*lines, f"  fix: {self.fix}"]))


def printable(text: str) -> str:
    """One line that a terminal shows as it is, with the same length."""
    return "".join(character if character.isprintable() else "?" for character in text)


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


@contextlib.contextmanager
def file_errors(verb: str, path: str | os.PathLike[str]) -> Iterator[None]:
    """Reports a failure to read or write `path` as the error F001."""
    try:
        yield
    except EggjitError:
        raise
    except (OSError, ValueError) as problem:
        reason = getattr(problem, "strerror", problem)
        raise error("F001", f"cannot {verb} {path}: {reason}", "check the path") from None


def read_text(path: str | Path, max_characters: int = 64 << 20) -> str:
    with file_errors("read", path), open(path, encoding="utf-8-sig") as file:
        try:
            return limited(file.read(max_characters + 1), str(path), max_characters)
        except UnicodeDecodeError:
            raise error("F002", f"{path} is not UTF-8 text", "save it as UTF-8") from None


def write_text(path: str | Path, text: str) -> None:
    with file_errors("write", path):
        Path(path).write_text(text, encoding="utf-8")


def limited(text: str, file: str, max_characters: int) -> str:
    if len(text) > max_characters:
        raise error("F003", f"{file} has over {max_characters:,} characters", "split it")
    return text


class Source:
    """Text in Python's syntax. It is parsed and never run."""

    def __init__(self, text: str, file: str, max_characters: int):
        self.file, text = file, limited(text, file, max_characters)
        text = text.removeprefix("\ufeff").replace("\xa0", " ")  # as in text that was copied from a page
        self.lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")

    def at(self, line: int, column: int = 0) -> Place:
        line = min(max(line, 1), len(self.lines))
        return Place(self.file, line, min(max(column, 0), len(self.lines[line - 1])), self.lines[line - 1])

    def place(self, node: ast.AST, first_line: int = 1) -> Place:
        """Where a part of `parse(text, first_line)` starts. Python counts its column in bytes."""
        line = getattr(node, "lineno", 1) + first_line - 1
        before = self.at(line).text.encode(errors="replace")[: getattr(node, "col_offset", 0)]
        return self.at(line, len(before.decode(errors="ignore")))

    def parse(self, text: str, first_line: int = 1) -> ast.Module:
        """Parses `text`, which has the layout that this source has from `first_line` on."""
        too_deep = f"an expression is nested over {MAX_NESTING} deep", "name its parts"
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(text)
        except SyntaxError as problem:
            place = self.at((problem.lineno or 1) + first_line - 1, (problem.offset or 1) - 1)
            message = problem.msg.split(" (detected")[0]
            raise error("F004", message, "write expressions in Python's syntax", place) from None
        except ValueError as problem:
            raise error("F004", str(problem), "save the file as plain UTF-8 text", self.at(first_line)) from None
        except (RecursionError, MemoryError):
            raise error("F005", *too_deep, self.at(first_line)) from None
        level: list[ast.AST] = [tree]
        for _ in range(MAX_NESTING):
            if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
                return tree
        raise error("F005", *too_deep, self.place(next((n for n in level if hasattr(n, "lineno")), tree), first_line))
