"""Reads rule files. docs/rule-language.md describes them."""

import ast
import hashlib
import importlib
import os
import re
from collections.abc import Container, Iterable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from eggjit.diagnostics import Diagnostic, EggjitError, Place, Source, error, read_text, suggest
from eggjit.ir import OPS
from eggjit.ir.op import DIALECTS
from eggjit.options import NUMERICS
from eggjit.rules.expression import clauses_of
from eggjit.rules.facts import FACTS, SHORTHANDS
from eggjit.rules.rule import Rule, RuleSet
from eggjit.rules.sides import NAMED_OPS, Definition, Sides
from eggjit.rules.statement import REFERENCE, Statement, statements

SHIPPED = Path(__file__).parent
DEFAULT = SHIPPED / "default.rules"
MAX_CHARACTERS = 1 << 20
MAX_STATEMENT = 4000
MAX_IMPORT_DEPTH = 16
MAX_LOOPS = 4
MAX_PROBLEMS = 100

NAME = r"[A-Za-z_]\w*"
NAMES = rf"{NAME}(?:\s*,\s*{NAME})*"
CHOICE = rf"{NAME}(?:\s*\|\s*{NAME})*"
COST = r"(?=[0.]*[1-9])\d{1,9}(?:\.\d{1,3})?"  # above zero
# keyword: what follows it, and an example
STATEMENTS = {
    "rule": (rf"({NAME})\s*\(\s*({NAMES})\s*\)\s*:", "rule double_negation (exact): -(-x) => x"),
    "fact": (rf"({NAME})\s*:", "fact exp_is_positive: exp(x) => bounds(0, inf)"),
    "place": (
        rf"({NAME})\s*\(\s*({CHOICE}(?:\s*,\s*{CHOICE})*)\s*->\s*({CHOICE})\s*\)\s*:",
        "place adds (registers -> registers): x + y",
    ),
    "move": (rf"({NAME})\s*->\s*({NAME})(?:\s+cost\s+({COST}))?\s*$", "move main -> registers cost 4"),
    "family": (rf"({NAME})\s*=\s*({NAMES})\s*$", "family wave = sin, cos"),
    "op": (rf"({NAME})\s*\(\s*({NAMES})\s*\)\s*=", "op softplus(x) = log1p(exp(x))"),
    "stages": (rf"({NAMES})\s*$", "stages simplify, explore"),
    "stage": (rf"({NAMES})\s*$", "stage simplify"),
    "import": (r'"([^"\n]+)"\s*$', 'import "other.rules"'),
    "dialect": (rf"({NAME})\s*$", "dialect operators"),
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
    if any(path.parent != SHIPPED and read_text(path, MAX_CHARACTERS) != text for path, text in read):
        parse_files.cache_clear()
        rules, _ = parse_files(tuple(files))
    return rules


def locate(name: str | os.PathLike[str], folder: Path) -> Path:
    """A file in `folder`, or else a shipped one."""
    beside, shipped = Path(os.path.abspath(folder / name)), SHIPPED / name
    return shipped if not os.path.exists(beside) and os.path.isfile(shipped) else beside


def is_shipped(place: Place) -> bool:
    return os.path.dirname(place.file) == str(SHIPPED)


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


class Loader:
    def __init__(self) -> None:
        self.problems: list[Diagnostic] = []
        self.files: list[File] = []
        self.rules: list[Rule] = []
        self.places: dict[tuple[str, bool], Place] = {}  # of each rule, by its name and whether it is shipped
        self.declared: set[tuple[str, bool]] = set()  # families and ops, likewise
        self.families: dict[str, tuple[str, ...]] = {}
        self.definitions: dict[str, Definition] = {}
        self.moves: dict[tuple[str, str], float] = {}  # and their costs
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
        self.files.append(File(path, read_text(path, MAX_CHARACTERS)))
        outer_stage, self.stage = self.stage, []
        for statement in statements(Source(self.files[-1].text, str(path), MAX_CHARACTERS)):
            if len(self.problems) < MAX_PROBLEMS:
                self.attempt(self.statement, statement, path, depth)
        self.stage = outer_stage

    def statement(self, s: Statement, path: Path, depth: int) -> None:
        keyword, at = s.text.split()[0], s.place(len(s.text) - len(s.text.lstrip()))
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
                self.moves[head[1], head[2]] = float(head[3] or 1)
            case "stages":
                self.stages = words
            case "stage":
                self.stage = words
                self.stage_uses |= dict.fromkeys(words, at)
            case "dialect":
                if head[1] not in DIALECTS:
                    fix = suggest(head[1], DIALECTS, f"choose one of {', '.join(DIALECTS)}")
                    raise s.refuse("R011", head.start(1), f"there is no dialect `{head[1]}`", fix)
                importlib.import_module(DIALECTS[head[1]])
            case "disable":
                self.disabled |= dict.fromkeys(words, at)
            case "import":
                if depth == MAX_IMPORT_DEPTH or not os.path.isfile(found := locate(head[1], path.parent)):
                    fix = f"give a path from this file's folder, and nest imports at most {MAX_IMPORT_DEPTH} deep"
                    raise s.refuse("R011", head.start(1), f"cannot import {head[1]!r}", fix)
                self.read(found, depth + 1)

    def declare(self, s: Statement, keyword: str, head: re.Match[str], words: list[str]) -> None:
        name, sides = head[1], Sides(s, self.families, self.definitions)
        # A user's name hides a shipped one, so that no release can take it from them.
        key = name, is_shipped(s.place(0))
        if key in self.declared or name in (*FACTS, "maybe_view"):
            raise s.refuse("R003", head.start(1), f"the name `{name}` is taken", "choose another")
        self.declared.add(key)
        if keyword == "op":
            if len(set(words)) < len(words):
                raise s.refuse("R003", head.start(2), "two parameters have one name", "give each its own")
            meaning = sides.expanded(s.parse(head.end(), s.find(head.end())))
            sides.checked(meaning, set(words), builds=True)
            if any(isinstance(node, ast.comprehension) for node in ast.walk(meaning)):
                raise s.refuse("R004", meaning, "the meaning of an op cannot hold `for`", "move it to the rule")
            self.definitions[name] = Definition(tuple(words), meaning)
            self.families.pop(name, None)
            return
        members: list[str] = []
        for word in words:
            if not (found := self.families.get(word) or [op for op in NAMED_OPS if word in (op, *OPS[op].tags)]):
                fix = suggest(word, [*NAMED_OPS, *self.families], REFERENCE)
                raise s.refuse("R005", s.find(head.start(2), word), f"there is no op `{word}`", fix)
            members += found
        self.families[name] = tuple(dict.fromkeys(members))
        self.definitions.pop(name, None)

    def rule(self, s: Statement, kind: str, head: re.Match[str], words: list[str]) -> None:
        name, at = head[1], s.place(head.start(1))
        if (earlier := self.places.setdefault((name, is_shipped(at)), at)) is not at:
            raise error("R003", f"`{name}` is declared already, at {earlier.file}:{earlier.line}", "rename it", at)
        rule = Rule(kind, name, (), (), (), at, " ".join(s.text.split()), stages=tuple(self.stage))
        if kind == "rule" and (words[0] not in NUMERICS or words[1:] not in ([], ["replace"])):
            fix = f"write one of {', '.join(NUMERICS)}, and then `replace` or nothing"
            raise s.refuse("R012", head.start(2), f"`{head[2]}` is not a class", fix)
        arrow = s.find(head.end(), *(("if", "for") if kind == "place" else ("=>", "<=>")))
        if kind != "place" and arrow == len(s.text):
            raise s.refuse("R001", arrow, "expected `=>`", f"write it like `{STATEMENTS[kind][1]}`")
        left, is_two_way = s.parse_each(head.end(), arrow), s.text.startswith("<", arrow)
        if kind != "rule" and (len(left) > 1 or is_two_way):
            raise s.refuse("R013", left[-1], f"a `{kind}` has one pattern, and goes one way", "write one for each")
        if kind == "place":
            return self.add(s, replace(rule, subject=(head[2], head[3])), left, [], arrow)
        start = s.text.index(">", arrow) + 1
        right = s.parse_each(start, guards := s.find(start, "if", "for"))
        if len(right) > len(left) or (is_two_way and len(right) < len(left)):
            raise s.refuse("R013", right[0], "the sides have different numbers of terms", "give each a pattern")
        if kind == "fact":
            for fact, claim in claims(s, right[0]):
                self.add(s, replace(rule, subject=(fact,)), left, claim, guards)
            return
        rule = replace(rule, numerics=words[0], replaces="replace" in words)
        if is_two_way and rule.replaces:
            raise s.refuse("R012", arrow, "a two-way rule cannot replace", "remove `replace`, or use `=>`")
        self.add(s, rule, left, right, guards)
        if is_two_way:
            self.add(s, rule, right, left, guards)

    def add(self, s: Statement, rule: Rule, left: list[ast.expr], right: list[ast.expr], guards: int) -> None:
        if sum(token == "for" for token, _ in s.tokens) > MAX_LOOPS:
            raise error("R002", f"a rule has over {MAX_LOOPS} `for` clauses", "split it", rule.place)
        families = self.families | ({"primitive": ("primitive",)} if rule.kind == "place" else {})  # never rewritten
        sides = Sides(s, families, self.definitions)
        forms, bound = sides.left(left)
        clauses = []
        if guards < len(s.text):  # they are parsed as the tail of a comprehension
            tail = sides.expanded(s.parse(guards, s.find(guards), "(0 for _ in ()"))
            sides.checked_clauses(tail.generators, bound)
            clauses = clauses_of(tail.generators)[1:]
        results = tuple(map(sides.expanded, right))
        if rule.numerics == "stable" and product_operands(results):
            clauses += not_float16(product_operands(left), bound)
        for tree in results:
            sides.checked(tree, bound, builds=rule.kind == "rule")
        self.rules += [replace(rule, patterns=form, results=results, clauses=tuple(clauses)) for form in forms]

    def finish(self) -> RuleSet:
        own, names = {name for name, shipped in self.places if not shipped}, {}
        for name, shipped in self.places:  # so that a new shipped rule never breaks a user's file
            names[name, shipped] = f"shipped_{name}" if shipped and name in own else name
        for what, uses, known in (("rule", self.disabled, [*names.values()]), ("stage", self.stage_uses, self.stages)):
            for name in [name for name in uses if name not in known]:
                fix = suggest(name, known, "list it in `stages`" if what == "stage" else "check the name")
                self.problems.append(Diagnostic("R015", f"there is no {what} `{name}`", fix, uses[name]))
        if self.problems:
            raise EggjitError(*self.problems)
        digest = hashlib.sha256(repr([file.text for file in self.files]).encode()).hexdigest()
        moves = tuple(self.moves), tuple(self.moves.values())
        renamed = ((rule, names[rule.name, is_shipped(rule.place)]) for rule in self.rules)
        rules = tuple(rule if name == rule.name else replace(rule, name=name) for rule, name in renamed)
        return RuleSet(rules, tuple(self.stages), *moves, frozenset(self.disabled), digest)


def product_operands(trees: Iterable[ast.expr]) -> list[ast.expr]:
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.BinOp))
    return [operand for node in nodes if isinstance(node.op, ast.MatMult) for operand in (node.left, node.right)]


def not_float16(operands: Iterable[ast.expr], bound: Container[str]) -> list[ast.expr]:
    """The guard that `stable` implies for a reordered product, which in float16 would overflow at another point."""
    names = dict.fromkeys(x.id for x in operands if isinstance(x, ast.Name) and x.id in bound and x.id != "_")
    return [ast.parse(f"dtype({name}) != 'f16'", mode="eval").body for name in names]


def claims(s: Statement, tree: ast.expr) -> list[tuple[str, list[ast.expr]]]:
    """The facts that the right side of a `fact` states, each with its arguments."""
    match tree:
        case ast.Call(ast.Name(name), args, []) if not any(isinstance(arg, ast.Starred) for arg in args):
            if name in FACTS and len(args) == FACTS[name].arity:
                return [(name, args)]
            if name in SHORTHANDS and len(args) == SHORTHANDS[name][0]:
                return SHORTHANDS[name][1](*args)
    arities = {name: row[0] for name, row in (FACTS | SHORTHANDS).items()}
    forms = (f"{name}({', '.join(['NUMBER'] * arity)})" for name, arity in arities.items())
    raise s.refuse("R014", tree, "this is not a fact", f"write one of {', '.join(forms)}")
