"""`explain`: what the optimizer does to a function, and why, as text, as a page or as data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from eggjit.egraph import EGraph, compiled
from eggjit.explanation import page, text
from eggjit.explanation.content import Section, sections
from eggjit.explanation.why import Verdict, saturated, verdict
from eggjit.ir import Program
from eggjit.options import Options, checked_options
from eggjit.pipeline import job_for, optimize_with
from eggjit.report import Report
from eggjit.rules import RuleSet
from eggjit.targets import Target
from eggjit.tracing import trace

__all__ = ["Explanation", "Verdict", "explain"]


def explain(
    function: Callable[..., Any], why: Iterable[str] | str = (), **options: Any
) -> Callable[..., "Explanation"]:
    """`explain(f, **options)(*example_args)`, with `optimize`'s options. A Program needs no arguments.

    `why` names rules whose fate is to be shown. The options of an `eggjit.jit` function are the defaults.
    """
    defaults = getattr(function, "eggjit_options", Options())._asdict()
    checked, asked = checked_options(**defaults | options), [why] if isinstance(why, str) else list(why)

    def explained(*args: Any, **kwargs: Any) -> Explanation:
        program = function if isinstance(function, Program) else trace(function)(*args, **kwargs)
        job = job_for(checked)
        found = Explanation(program, *optimize_with(program, checked), job.rules, job.target)
        found.verdicts += map(found.why, asked)
        return found

    return explained


@dataclass(eq=False, repr=False)
class Explanation:
    before: Program
    after: Program
    report: Report
    rules: RuleSet
    target: Target
    verdicts: list[Verdict] = field(default_factory=list)  # those that are shown

    def why(self, name: str) -> Verdict:
        """What became of one rule, fact or placement."""
        return verdict(name, self.rules, self.report, self.target, lambda: self.egraphs)

    @cached_property
    def egraphs(self) -> list[EGraph]:
        return saturated(self.before, self.rules, self.report.numerics)

    def egglog(self) -> str:
        """The program that searches for the rules that may fire."""
        return compiled(self.rules.rewrites(self.report.numerics))

    def sections(self) -> list[Section]:
        return sections(self.before, self.after, self.report, self.rules, self.verdicts)

    def to_dict(self) -> dict[str, Any]:
        why = [found._asdict() for found in self.verdicts]
        return {"before": str(self.before), "after": str(self.after), "report": self.report.to_dict(), "why": why}

    def html(self, title: str = "eggjit") -> str:
        """One page that needs no other file and no network."""
        return page.document(title, self._repr_html_())

    def _repr_html_(self) -> str:
        return page.fragment(self.sections(), self.target)

    def __str__(self) -> str:
        return text.render(self.sections())

    __repr__ = __str__
