"""Reads rule files. docs/rule-language.md describes them."""

import ast
import hashlib
import io
import os
import re
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from eggjit.diagnostics import Diagnostic, EggjitError, Place, Source, error, read_text, suggest
from eggjit.ir import OPS
from eggjit.rules.expression import clauses_of
from eggjit.rules.facts import FACTS
from eggjit.rules.functions import FUNCTIONS
from eggjit.options import NUMERICS
from eggjit.rules.rule import Rule, RuleSet
from eggjit.rules.sides import MAX_LOOPS, NAMED_OPS, REFERENCE, Definition, Sides

SHIPPED = Path(__file__).parent
DEFAULT = SHIPPED / "default.rules"
MAX_CHARACTERS = 1 << 20
MAX_STATEMENT = 4000
MAX_IMPORT_DEPTH = 16

NAME = r"[A-Za-z_]\w*"
NAMES = rf"{NAME}(?:\s*,\s*{NAME})*"
# keyword: what follows it, and an example
STATEMENTS = {
    "rule": (rf"({NAME})\s*\(\s*({NAMES})\s*\)\s*:", "rule double_negation (exact): -(-x) => x"),
    "fact": (rf"({NAME})\s*:", "fact exp_is_positive: exp(x) => bounds(0, inf)"),
    "place": (rf"({NAME})\s*\(\s*({NAME})\s*->\s*({NAME})\s*\)\s*:", "place adds (registers -> registers): x + y"),
    "move": (rf"({NAME})\s*->\s*({NAME})\s*$", "move main -> registers"),
    "family": (rf"({NAME})\s*=\s*({NAMES})\s*$", "family wave = sin, cos"),
    "op": (rf"({NAME})\s*\(\s*({NAMES})\s*\)\s*=", "op softplus(x) = log1p(exp(x))"),
    "stages": (rf"({NAMES})\s*$", "stages simplify, explore"),
    "stage": (rf"({NAMES})\s*$", "stage simplify"),
    "import": (r'"([^"\n]+)"\s*$', 'import "other.rules"'),
    "disable": (rf"({NAMES})\s*$", "disable double_negation"),
}


class File(NamedTuple):
    path: Path
    text: str


def load_rules(paths: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] = ()) -> RuleSet:
    """The shipped rules and then these files. Raises EggjitError with every fault."""
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = [DEFAULT, *(locate(path, Path()) for path in paths)]
    rules, read = parse_files(tuple(files))
    if any(path.parent != SHIPPED and read_text(path) != text for path, text in read):
        parse_files.cache_clear()
        rules, _ = parse_files(tuple(files))
    return rules


def locate(name: str | os.PathLike[str], folder: Path) -> Path:
    """A file in `folder`, or else a shipped one."""
    beside, shipped = Path(os.path.abspath(folder / name)), SHIPPED / name
    return shipped if not os.path.exists(beside) and os.path.isfile(shipped) else beside


@lru_cache(maxsize=16)
def parse_files(paths: tuple[Path, ...]) -> tuple[RuleSet, list[File]]:
    loader = shipped_loader().fork() if len(paths) > 1 else Loader()
    for path in paths:
        earlier, loader.rules = loader.rules, []
        loader.attempt(loader.read, path, 0)
        loader.rules += earlier
    return loader.finish(), loader.files


@lru_cache(maxsize=1)
def shipped_loader() -> "Loader":
    loader = Loader()
    loader.read(DEFAULT, 0)
    return loader


class Statement:
    """One declaration: a line, and the indented lines after it. Comments are blanked."""

    def __init__(self, source: Source, first: int, last: int):
        self.source, self.first = source, first
        blank = lambda found: found[0] if found[0][0] != "#" else ""
        self.text = re.sub(r""""[^"\n]*"|'[^'\n]*'|#.*""", blank, "\n".join(source.lines[first - 1 : last])).rstrip()

    def place(self, offset: int) -> Place:
        before = self.text[:offset]
        return self.source.at(self.first + before.count("\n"), offset - before.rfind("\n") - 1)

    def find(self, start: int, *words: str) -> int:
        """Where one of `words` first stands outside brackets, or the end."""
        depth, line = 0, self.text[start:].replace("\n", " ").replace("\t", " ")
        try:
            for token in tokenize.generate_tokens(io.StringIO(line).readline):
                depth += (token.string in ("(", "[", "{")) - (token.string in (")", "]", "}"))
                is_word = token.string in words or (
                    token.type == tokenize.OP and line.startswith(words, token.start[1])
                )
                if is_word and not depth:
                    return start + token.start[1]
        except (tokenize.TokenError, SyntaxError, ValueError):
            pass  # parsing the same text will say what is wrong, and where
        return len(self.text)

    def parse(self, start: int, stop: int, opening: str = "(") -> Any:
        """The expression between two offsets."""
        if opening == "(" and not self.text[start:stop].strip():
            raise error("R001", "expected an expression", REFERENCE, self.place(start))
        layout = re.sub(r"[^\n]", " ", self.text[:start]) + self.text[start:stop]
        match self.source.parse(f"{opening}\n{layout})", self.first - 1).body:
            case [ast.Expr(tree)] if opening == "(" or isinstance(tree, ast.GeneratorExp):
                return tree
        raise error("R001", "a bracket closes too early", "balance the brackets", self.place(start))

    def parse_each(self, start: int, stop: int) -> list[ast.expr]:
        tree = self.parse(start, stop)
        return tree.elts if isinstance(tree, ast.Tuple) and tree.elts else [tree]


def statements(source: Source) -> Iterator[Statement]:
    starts = [k + 1 for k, line in enumerate(source.lines) if re.match(r"[^\s#]", line)]
    first = next((k + 1 for k, line in enumerate(source.lines) if re.match(r"\s*[^\s#]", line)), None)
    starts = sorted({first, *starts}) if first else []
    return (Statement(source, start, stop - 1) for start, stop in zip(starts, [*starts[1:], len(source.lines) + 1]))


class Loader:
    def __init__(self) -> None:
        self.problems: list[Diagnostic] = []
        self.files: list[File] = []
        self.rules: list[Rule] = []
        self.places: dict[str, Place] = {}  # of each rule, by name
        self.families: dict[str, tuple[str, ...]] = {}
        self.definitions: dict[str, Definition] = {}
        self.moves: list[tuple[str, str]] = []
        self.disabled: dict[str, Place] = {}
        self.stage_uses: dict[str, Place] = {}
        self.stages: list[str] = []
        self.stage: list[str] = []  # of the rules being read

    def fork(self) -> "Loader":
        other = Loader()
        vars(other).update({name: part.copy() for name, part in vars(self).items()})
        return other

    def attempt(self, read: Any, *args: Any) -> None:
        try:
            read(*args)
        except EggjitError as problem:
            self.problems += problem.diagnostics

    def read(self, path: Path, depth: int) -> None:
        if any(file.path == path for file in self.files):
            return
        self.files.append(File(path, read_text(path)))
        outer_stage, self.stage = self.stage, []
        for statement in statements(Source(self.files[-1].text, str(path), MAX_CHARACTERS)):
            self.attempt(self.statement, statement, path, depth)
        self.stage = outer_stage

    def statement(self, s: Statement, path: Path, depth: int) -> None:
        keyword, at = s.text.split()[0], s.place(0)
        if len(s.text) > MAX_STATEMENT:
            raise error("R002", f"a statement has over {MAX_STATEMENT:,} characters", "split it", at)
        if keyword not in STATEMENTS:
            fix = suggest(keyword, STATEMENTS, f"start with one of {', '.join(STATEMENTS)}; indent a continued line")
            raise error("R001", f"no statement starts with {keyword[:30]!r}", fix, at)
        form, example = STATEMENTS[keyword]
        if not (head := re.match(rf"\s*{keyword}\s+{form}", s.text, re.ASCII)):
            raise error("R001", f"this is not the form of `{keyword}`", f"write it like `{example}`", at)
        words = re.findall(NAME, head[head.lastindex or 0])
        match keyword:
            case "rule" | "fact" | "place":
                self.rule(s, keyword, head, words)
            case "family" | "op":
                self.declare(s, keyword, head, words)
            case "move":
                self.moves.append((head[1], head[2]))
            case "stages":
                self.stages = words
            case "stage":
                self.stage = words
                self.stage_uses |= dict.fromkeys(words, at)
            case "disable":
                self.disabled |= dict.fromkeys(words, at)
            case "import":
                if depth == MAX_IMPORT_DEPTH or not os.path.isfile(found := locate(head[1], path.parent)):
                    fix = f"give a path from this file's folder, and nest imports at most {MAX_IMPORT_DEPTH} deep"
                    raise error("R011", f"cannot import {head[1]!r}", fix, s.place(head.start(1)))
                self.read(found, depth + 1)

    def declare(self, s: Statement, keyword: str, head: re.Match[str], words: list[str]) -> None:
        name, sides = head[1], Sides(s.source, self.families, self.definitions)
        if any(name in taken for taken in (OPS, FUNCTIONS, FACTS, self.families, self.definitions, ["maybe_view"])):
            raise error("R003", f"the name `{name}` is taken", "choose another", s.place(head.start(1)))
        if keyword == "op":
            meaning = sides.expanded(s.parse(head.end(), len(s.text)))
            sides.checked(meaning, set(words), builds=True)
            if any(isinstance(node, ast.comprehension) for node in ast.walk(meaning)):
                raise sides.refuse("R004", meaning, "the meaning of an op cannot hold `for`", "move it to the rule")
            self.definitions[name] = Definition(tuple(words), meaning)
            return
        members: list[str] = []
        for word in words:
            if not (found := self.families.get(word) or [op for op in NAMED_OPS if word in (op, *OPS[op].tags)]):
                fix = suggest(word, [*NAMED_OPS, *self.families], REFERENCE)
                raise error("R005", f"there is no op `{word}`", fix, s.place(s.text.index(word, head.start(2))))
            members += found
        self.families[name] = tuple(dict.fromkeys(members))

    def rule(self, s: Statement, kind: str, head: re.Match[str], words: list[str]) -> None:
        name, at = head[1], s.place(head.start(1))
        if (earlier := self.places.setdefault(name, at)) is not at:
            raise error("R003", f"`{name}` is declared already, at {earlier.file}:{earlier.line}", "rename it", at)
        rule = Rule(kind, name, (), (), (), at, " ".join(s.text.split()), stages=tuple(self.stage))
        if kind == "rule" and (words[0] not in NUMERICS or words[1:] not in ([], ["replace"])):
            fix = f"write one of {', '.join(NUMERICS)}, and then `replace` or nothing"
            raise error("R012", f"`{head[2]}` is not a class", fix, s.place(head.start(2)))
        arrow = s.find(head.end(), *(("if", "for") if kind == "place" else ("=>", "<=>")))
        left = s.parse_each(head.end(), arrow)
        if kind == "place":
            return self.add(s, replace(rule, subject=(head[2], head[3])), left[:1], [], arrow)
        if arrow == len(s.text):
            raise error("R001", "expected `=>`", f"write it like `{STATEMENTS[kind][1]}`", s.place(arrow))
        start = s.text.index(">", arrow) + 1
        right = s.parse_each(start, guards := s.find(start, "if", "for"))
        if len(right) > len(left) or (s.text[arrow] == "<" and len(right) < len(left)):
            raise error("R013", "the sides have different numbers of terms", "give each a pattern", s.place(start))
        if kind == "fact":
            fact, claim = getattr(right[0], "func", right[0]), getattr(right[0], "args", [])
            if len(left) > 1 or getattr(FACTS.get(getattr(fact, "id", "")), "arity", None) != len(claim):
                fix = f"give one pattern, and one of {', '.join(FACTS)}; bounds takes the least and the greatest"
                raise error("R014", "this is not a fact", fix, s.source.place(fact))
            return self.add(s, replace(rule, subject=(fact.id,)), left, claim, guards)  # type: ignore[union-attr]
        rule = replace(rule, numerics=words[0], replaces="replace" in words)
        if s.text[arrow] == "<" and rule.replaces:
            raise error("R012", "a two-way rule cannot replace", "remove `replace`, or use `=>`", s.place(arrow))
        self.add(s, rule, left, right, guards)
        if s.text[arrow] == "<":
            self.add(s, rule, right, left, guards)

    def add(self, s: Statement, rule: Rule, left: list[ast.expr], right: list[ast.expr], guards: int) -> None:
        sides = Sides(s.source, self.families, self.definitions)
        forms, bound = sides.left(left)
        tail = sides.expanded(s.parse(guards, len(s.text), "(0 for _ in ()"))
        right = [sides.expanded(tree) for tree in right]
        if (
            sum(isinstance(node, ast.comprehension) for tree in (tail, *right) for node in ast.walk(tree))
            > MAX_LOOPS + 1
        ):
            raise error("R002", f"a rule has over {MAX_LOOPS} `for` clauses", "split it", rule.place)
        sides.checked_clauses(tail.generators, bound)
        for tree in right:
            sides.checked(tree, bound, builds=rule.kind == "rule")
        clauses = tuple(clauses_of(tail.generators)[1:])
        self.rules += [replace(rule, patterns=form, results=tuple(right), clauses=clauses) for form in forms]

    def finish(self) -> RuleSet:
        for what, uses, known in (("rule", self.disabled, self.places), ("stage", self.stage_uses, self.stages)):
            for name in [name for name in uses if name not in known]:
                fix = suggest(name, known, "list it in `stages`" if what == "stage" else "check the name")
                self.problems.append(Diagnostic("R015", f"there is no {what} `{name}`", fix, uses[name]))
        if self.problems:
            raise EggjitError(*self.problems)
        digest = hashlib.sha256(repr([file.text for file in self.files]).encode()).hexdigest()
        return RuleSet(tuple(self.rules), tuple(self.stages), tuple(self.moves), frozenset(self.disabled), digest)
