"""Splits a rule file into statements, and parses the expressions in them."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from eggjit.diagnostics import EggjitError, Place, Source, error

REFERENCE = "see docs/rule-language.md"
STRING = r""""[^"\n]*"|'[^'\n]*'"""
STRING_OR_COMMENT = re.compile(rf"({STRING})|#.*")
TOKEN = re.compile(rf"{STRING}|<?=>|\w+|[][(){{}}]")


class Statement:
    """One declaration: a line, and the indented lines after it, without comments."""

    def __init__(self, source: Source, first: int, last: int):
        self.source, self.first = source, first
        self.text = STRING_OR_COMMENT.sub(r"\1", "\n".join(source.lines[first - 1 : last])).rstrip()
        self.tokens = [(found[0], found.start()) for found in TOKEN.finditer(self.text)]

    def place(self, offset: int) -> Place:
        before = self.text[:offset]
        return self.source.at(self.first + before.count("\n"), offset - before.rfind("\n") - 1)

    def refuse(self, code: str, at: int | ast.AST, message: str, fix: str = REFERENCE) -> EggjitError:
        """An error at an offset, or at a part of a tree that `parse` gave."""
        place = self.place(at) if isinstance(at, int) else self.source.place(at, self.first - 1)
        return error(code, message, fix, place)

    def find(self, start: int, *words: str) -> int:
        """Where one of `words` first stands outside brackets, or the end."""
        opened: list[int] = []
        for token, offset in self.tokens:
            if offset < start:
                continue
            if token in words and not opened:
                return offset
            if token in "([{":
                opened.append(offset)
            elif token in ")]}":
                if not opened:
                    raise self.refuse("R001", offset, "this bracket closes nothing", "balance the brackets")
                opened.pop()
        if opened:
            raise self.refuse("R001", opened[-1], "this bracket is never closed", "balance the brackets")
        return len(self.text)

    def parse(self, start: int, stop: int, opening: str = "(") -> Any:
        """The expression between two offsets. It is parsed in brackets, so that it may span lines."""
        if opening == "(" and not self.text[start:stop].strip():
            raise self.refuse("R001", start, "expected an expression")
        before = self.text[:start].split("\n")
        layout = "\n" * len(before) + " " * len(before[-1].encode()) + self.text[start:stop]
        match self.source.parse(f"{opening}{layout})", self.first - 1).body:
            case [ast.Expr(tree)] if opening == "(" or isinstance(tree, ast.GeneratorExp):
                return tree
        raise self.refuse("R001", start, "a bracket closes too early", "balance the brackets")

    def parse_each(self, start: int, stop: int) -> list[ast.expr]:
        tree = self.parse(start, stop)
        return tree.elts if isinstance(tree, ast.Tuple) and tree.elts else [tree]


def statements(source: Source) -> Iterator[Statement]:
    filled = [k for k, line in enumerate(source.lines, 1) if line.lstrip()[:1] not in ("", "#")]
    starts = filled[:1] + [k for k in filled[1:] if not source.lines[k - 1][0].isspace()]
    return (Statement(source, start, stop - 1) for start, stop in zip(starts, [*starts[1:], len(source.lines) + 1]))
