"""egglog's side of the e-graph: equality, congruence and the search for matches.

Nodes are rows of a few relations, because rows load a hundred times faster than terms. Each left-hand side becomes a
query that records the nodes of every match. Queries hold no variables for positions, which egglog joins on badly.
"""

import ast
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

from eggjit.ir import OPS
from eggjit.ir.op import MAX_RANK
from eggjit.rules import Rule
from eggjit.rules.pattern import Pattern

PRELUDE = """
(sort Value)
(constructor value (i64) Value)           ; of the node with this number
(relation node (i64 String i64 Value))    ; number, op, count of operands, value
(relation operand (i64 Value))            ; a node, and any of its operands
(relation both (i64 Value Value))         ; a node with two operands, in each order that it allows
(relation early-both (i64 Value Value))   ; the same, if it is among the first users of both
(relation rank (Value i64))
(relation small (i64 i64))                ; a constant that is 0 or 1
(relation family (String String))
(function first (Value) i64 :merge (min old new))
(relation merged (i64 i64))               ; a node, and the first node with its value
(relation new-node (i64 String i64 i64))
(relation new-operand (i64 i64))
(relation new-both (i64 i64 i64 i64))
(relation new-union (i64 i64))
(ruleset load)
(ruleset report)
(ruleset clear)
(rule ((new-node n op count axes))
      ((node n op count (value n)) (rank (value n) axes) (set (first (value n)) n)) :ruleset load)
(rule ((new-operand n x)) ((operand n (value x))) :ruleset load)
(rule ((new-both n x y early)) ((both n (value x) (value y))) :ruleset load)
(rule ((new-both n x y 1)) ((early-both n (value x) (value y))) :ruleset load)
(rule ((new-union x y)) ((union (value x) (value y))) :ruleset load)
(rule ((node n op count v) (= m (first v)) (!= n m)) ((merged n m)) :ruleset report)
(rule ((merged n m)) ((delete (merged n m))) :ruleset clear)
"""
MAX_CONGRUENT_OPERANDS = 32
MAX_SIBLINGS = 32  # users of one value that a rule with several patterns may pair up


def call_declarations(count: int) -> str:
    """Two nodes with one head (op and attributes) and equal operands are equal."""
    xs = [f"x{k}" for k in range(count)]
    return f"""
(relation new-call{count} (i64 i64 {" ".join(["i64"] * count)}))
(constructor call{count} (i64 {" ".join(["Value"] * count)}) Value)
(rule ((new-call{count} n head {" ".join(xs)}))
      ((union (call{count} head {" ".join(f"(value {x})" for x in xs)}) (value n))) :ruleset load)
"""


def match_declarations(width: int) -> str:
    row = f"(match{width} r {' '.join(f'n{k}' for k in range(width))})"
    return (
        f"(relation match{width} ({' '.join(['i64'] * (width + 1))}))\n(rule ({row}) ((delete {row})) :ruleset clear)"
    )


def calls(rule: Rule) -> list[Pattern]:
    """The patterns that a match names a node for, in order."""
    return [pattern for top in rule.patterns for pattern in top.walk() if pattern.ops]


def required_ranks(rule: Rule) -> dict[str, int]:
    """From guards such as `rank(x) == 2`, which spare the binder most matches."""
    ranks = {}
    for clause in itertools.takewhile(lambda clause: not isinstance(clause, ast.comprehension), rule.clauses):
        match clause:
            case ast.Compare(ast.Call(ast.Name("rank"), [ast.Name(name)]), [ast.Eq()], [ast.Constant(int(rank))]):
                ranks[name] = min(int(rank), MAX_RANK + 1)
    return ranks


def query(rule: Rule, number: int, ruleset: str) -> str:
    """Attributes, most guards and the exact positions of operands are left to the binder."""
    nodes, atoms = {pattern: f"n{k}" for k, pattern in enumerate(calls(rule))}, []
    named = [name for top in rule.patterns for pattern in top.walk() for name in pattern.names]
    ranks = required_ranks(rule)
    value = lambda p: f"?{p.names[0]}" if p.names and p.names[0].isascii() else f"v{nodes.get(p, '')}"
    for pattern, n in nodes.items():
        op = f'"{pattern.ops[0]}"' if len(pattern.ops) == 1 else f"op{n}"
        atoms.append(f"(node {n} {op} {f'count{n}' if pattern.rest else len(pattern.operands)} {value(pattern)})")
        if len(pattern.ops) > 1:
            atoms.append(f'(family "{" ".join(pattern.ops)}" {op})')
        if pattern.form == "literal" and pattern.attrs and pattern.attrs[0] in (0, 1):
            atoms.append(f"(small {n} {int(pattern.attrs[0])})")
        is_needed = lambda p: p.ops or (value(p)[0] == "?" and (named.count(p.names[0]) > 1 or p.names[0] in ranks))
        needed = [value(operand) if is_needed(operand) else None for operand in pattern.operands]
        if len(needed) == 2 and not pattern.rest and any(needed):
            table = "early-both" if pattern in rule.patterns and len(rule.patterns) > 1 else "both"
            atoms.append(f"({table} {n} {needed[0] or f'left{n}'} {needed[1] or f'right{n}'})")
        else:
            atoms += [f"(operand {n} {operand})" for operand in filter(None, needed)]
    firsts = {p.names[0] for top in rule.patterns for p in top.walk() if value(p)[0] == "?"}
    atoms += [f"(rank ?{name} {rank})" for name, rank in ranks.items() if name in firsts]
    found = f"(match{len(nodes)} {number} {' '.join(nodes.values())})"
    return f"; {rule.name}\n(rule ({' '.join(atoms)})\n      ({found}) :ruleset {ruleset})"


def ruleset_of(rule: Rule) -> str:
    return "-".join(["in", *(rule.stages or ["every-stage"])])


def compiled(rules: Sequence[Rule]) -> str:
    """The egglog program that searches for these rules."""
    matcher = Matcher(rules)
    declared = [matcher.declaration(number) for number in range(len(rules))]
    return "\n".join([PRELUDE.strip(), call_declarations(2), *declared, ""])


class Matcher:
    def __init__(self, rules: Sequence[Rule]):
        self.rules = rules
        self.waiting = dict(enumerate(rules))  # a rule is declared once the graph has the ops that it needs
        self.declared: dict[str, None] = {}
        self.ops: set[str] = set()
        self.users = Counter[int]()
        self.heads: dict[Any, int] = {}
        self.rows: dict[str, list[str]] = {}
        self.commands = [PRELUDE]
        self.widths: set[int] = set()

    def __enter__(self) -> "Matcher":
        from egglog import bindings  # takes most of a second, so not before it is needed

        self.folder = tempfile.TemporaryDirectory(prefix="eggjit-")
        self.engine = bindings.EGraph(fact_directory=self.folder.name)
        return self

    def __exit__(self, kind: type | None, problem: BaseException | None, trace: TracebackType | None) -> None:
        self.folder.cleanup()
        del self.engine  # it holds tens of megabytes

    def once(self, declaration: str) -> str:
        is_new, self.declared[declaration] = declaration not in self.declared, None
        return declaration * is_new

    def declaration(self, number: int) -> str:
        rule = self.rules[number]
        families = dict.fromkeys(pattern.ops for pattern in calls(rule) if len(pattern.ops) > 1)
        needed = [f"(ruleset {ruleset_of(rule)})", match_declarations(len(calls(rule)))]
        needed += [" ".join(f'(family "{" ".join(ops)}" "{op}")' for op in ops) for ops in families]
        self.widths.add(len(calls(rule)))
        return "\n".join([*filter(None, map(self.once, needed)), query(rule, number, ruleset_of(rule))])

    def add_node(self, number: int, op: str, head: Any, operands: Sequence[int], rank: int) -> None:
        """A node with no `head` is equal to no other, and matches no pattern."""
        self.rows.setdefault("new-node", []).append(f"{number}\t{op}\t{len(operands)}\t{rank}")
        if head is None:
            return
        self.ops.add(op)
        self.users.update(operands)
        if len(operands) == 2:
            is_early = max(map(self.users.__getitem__, operands)) <= MAX_SIBLINGS
            orders = [operands, operands[::-1]][: 2 if OPS[op].permute else 1]
            self.rows.setdefault("new-both", []).extend(f"{number}\t{x}\t{y}\t{is_early:d}" for x, y in orders)
        if op == "full" and head[1][0] in (0, 1):
            self.rows.setdefault("small", []).append(f"{number}\t{int(head[1][0] == 1)}")
        self.rows.setdefault("new-operand", []).extend(f"{number}\t{x}" for x in operands)
        if 0 < len(operands) <= MAX_CONGRUENT_OPERANDS:
            if (relation := f"new-call{len(operands)}") not in self.rows:
                self.commands.append(self.once(call_declarations(len(operands))))
            row = (number, self.heads.setdefault(head, len(self.heads)), *operands)
            self.rows.setdefault(relation, []).append("\t".join(map(str, row)))

    def add_union(self, first: int, second: int) -> None:
        self.rows.setdefault("new-union", []).append(f"{first}\t{second}")

    def run(self, *commands: str) -> Iterator[list[int]]:
        """Runs the pending commands and these, and gives the rows that they print."""
        text, self.commands = "\n".join([*self.commands, *commands]), []
        for output in self.engine.run_program(*self.engine.parse_program(text)):
            if type(output).__name__ == "PrintFunctionOutput":
                yield from (list(map(int, line.split(",")[1:-1])) for line in str(output).splitlines())

    def merges(self) -> list[list[int]]:
        """Loads what was added. Gives pairs of nodes that have become equal."""
        for relation, rows in self.rows.items():
            if rows:
                Path(self.folder.name, relation).write_text("\n".join(rows), encoding="ascii")
                self.commands.append(f'(input {relation} "{relation}")')
        self.rows = {}
        return list(self.run("(run-schedule load report) (print-function merged :mode csv) (run-schedule clear)"))

    def matches(self, stage: str) -> Iterable[list[int]]:
        """The matches that are new since the last search: each is a rule's number, and then its nodes."""
        for number, rule in list(self.waiting.items()):
            if stage in (rule.stages or [stage]) and not any(self.ops.isdisjoint(p.ops) for p in calls(rule)):
                self.commands.append(self.declaration(number))
                del self.waiting[number]
        active = (r for k, r in enumerate(self.rules) if k not in self.waiting and stage in (r.stages or [stage]))
        search = " ".join(dict.fromkeys(map(ruleset_of, active)))
        printing = (f"(print-function match{width} :mode csv)" for width in sorted(self.widths))
        return self.run(f"(run-schedule {search})", *printing, "(run-schedule clear)")
