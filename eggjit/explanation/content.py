"""The content of an explanation. The text and the page both show these sections."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from eggjit.explanation.units import amount, duration
from eggjit.explanation.why import Verdict
from eggjit.ir import Program
from eggjit.report import KernelReport, Report
from eggjit.rules import RuleSet

MAX_LINES = 300  # of a listing
MAX_WIDTH = 200


class Table(NamedTuple):
    columns: Sequence[str]  # none for a list of names and values
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()  # the columns to align on the right


class Section(NamedTuple):
    title: str
    blocks: Sequence[str | Table | Program]


def sections(
    before: Program, after: Program, report: Report, rules: RuleSet, verdicts: Sequence[Verdict]
) -> list[Section]:
    found = [
        Section(f"Estimates for {report.target}, numerics={report.numerics}", list(summary(report))),
        *(Section(f"Why {v.rule}: {v.cause}", [v.detail, f"It is at {v.place}."]) for v in verdicts),
        Section("Before", [before]),
        Section("After", [after]),
        Section("Rules behind this form", [rules_used(report, rules)]),
        *(Section(f"Kernel {k + 1} of {len(report.kernels)}", [kernel(each)]) for k, each in enumerate(report.kernels)),
        Section("Rules that matched", [matches(report)]),
        Section("Compile time", list(compile_time(report))),
    ]
    return [section for section in found if all(block.rows for block in section.blocks if isinstance(block, Table))]


def summary(report: Report) -> Iterator[str | Table]:
    shown: dict[str, Callable[[float], str]] = dict(time=duration, operations=amount, traffic=partial(amount, unit="B"))
    rows = [
        (name, show(old), show(new), f"{old / new:,.2f}x" if old and new else "")
        for (name, show), old, new in zip(shown.items(), report.before, report.after)
    ]
    yield Table(("estimated", "before", "after", "gain"), rows, (1, 2, 3))
    yield "These come from the cost model. `eggjit bench` measures."
    if not report.is_worthwhile:
        yield "The gain is too small to trust, so `eggjit.jit` runs the function as `jax.jit` does."
    yield from (f"Note: {note}." for note in report.notes)


def rules_used(report: Report, rules: RuleSet) -> Table:
    named = {rule.name: rule for rule in rules.rules if rule.name in report.rules_used}
    rows = [
        (name, rule.numerics, f"{Path(rule.place.file).name}:{rule.place.line}", rule.text.partition(":")[2].strip())
        for name, rule in sorted(named.items())
    ]
    return Table(("rule", "class", "at", "text"), rows)


def counted(items: Iterable[str]) -> str:
    return ", ".join(f"{n} x {item}" if n > 1 else item for item, n in Counter(items).items())


def kernel(report: KernelReport) -> Table:
    seconds, operations, traffic = report.estimate
    rows = [
        ("type", f"({', '.join(report.inputs)}) -> {', '.join(report.outputs)}"),
        ("unit", report.unit),
        ("ops", counted(report.ops)),
        ("moves", ", ".join(" -> ".join(move) for move in report.moves)),
        ("schedule", ", ".join(f"{name}={value}" for name, value in report.settings.items())),
        ("estimated", f"{duration(seconds)}, {amount(operations)} operations, {amount(traffic, 'B')} of traffic"),
    ]
    memory_ops, reductions, accumulators = report.facts
    at = lambda axes: f"[{', '.join(axis or '.' for axis in axes)}]"
    for kind in ("load", "store"):
        each = (f"{op.buffer}{at(op.axes)} {op.dtype} in {op.space}" for op in memory_ops if op.kind == kind)
        rows.append((f"{kind}s", counted(each)))
    for fact in reductions:
        text = f"{fact.size} terms over {at(fact.axes)}, rows {at(fact.row_axes)}"
        if fact.is_crossing:
            text += ", across tasks"
        if fact.row_reread:
            text += ", reads its row again"
        rows.append(("reduces", text))
    rows.append(("accumulators", counted(f"{a.op}{at(a.axes)} of {a.itemsize} bytes" for a in accumulators)))
    return Table((), [row for row in rows if row[1]])


def matches(report: Report) -> Table:
    commonest = lambda refusals: max(refusals, key=refusals.get, default="")
    rows = [
        (name, str(tally.matches), str(tally.fired), f"{tally.seconds * 1e3:.2f}", commonest(tally.refusals))
        for name, tally in sorted(report.rules.items(), key=lambda item: (-item[1].fired, item[0]))
        if tally.matches or tally.refusals
    ]
    return Table(("rule", "matches", "fired", "ms", "commonest refusal"), rows, (1, 2, 3))


def compile_time(report: Report) -> Iterator[str | Table]:
    yield Table(("pass", "ms"), [(name, f"{ms:.1f}") for name, ms in report.passes], (1,))
    yield f"The e-graphs had {report.egraph_nodes:,} nodes."
    if report.cached:
        yield "This result was in the cache. The times are those of the run that made it."


def listing(program: Program) -> list[str]:
    """The program's text, cut short where it is too long to read."""
    lines = [line if len(line) <= MAX_WIDTH else f"{line[:MAX_WIDTH]} ..." for line in str(program).splitlines()]
    if (extra := len(lines) - MAX_LINES) > 0:
        lines[MAX_LINES // 2 : -MAX_LINES // 2] = [f"    ... {extra:,} more lines"]
    return lines
