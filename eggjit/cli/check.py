"""Tests each rule and fact against the class that it claims, over shapes, axes, dtypes and hard values.

With z3 installed, it also proves scalar exact rules. The exit status is 1 if any rule is wrong or never applied.
"""

import argparse
import importlib.util
import json
import tempfile
import textwrap
from collections import Counter
from typing import TYPE_CHECKING

from eggjit.diagnostics import error

if TYPE_CHECKING:
    from eggjit.check.rules import Verdict

MAX_EXAMPLES = 100_000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="rule files; with none, the shipped rules")
    parser.add_argument("--rule", action="append", default=[], metavar="NAME", help="check only this; may be repeated")
    parser.add_argument("--examples", type=int, default=100, metavar="N", help="instances of each rule (default 100)")
    parser.add_argument("--seed", type=int, default=0, help="draw other instances and inputs")
    parser.add_argument("--no-proofs", action="store_true", help="test every rule, and prove none")


def run(args: argparse.Namespace) -> int:
    if not 0 < args.examples <= MAX_EXAMPLES:
        raise error("C002", f"cannot draw {args.examples} examples", f"ask for 1 to {MAX_EXAMPLES:,}")
    if not importlib.util.find_spec("hypothesis"):
        raise error("C003", "checking rules needs Hypothesis", "pip install hypothesis")
    from hypothesis.configuration import set_hypothesis_home_dir

    from eggjit.check.proof import can_prove
    from eggjit.check.rules import check_rules

    verdicts = []
    with tempfile.TemporaryDirectory() as folder:  # or Hypothesis leaves a folder among the user's files
        set_hypothesis_home_dir(folder)
        try:
            for verdict in check_rules(args.files, args.rule, args.examples, args.seed, not args.no_proofs):
                verdicts.append(verdict)
                if not args.json:
                    print(described(verdict), flush=True)
        finally:
            set_hypothesis_home_dir(None)
    counts, passed = Counter(verdict.status for verdict in verdicts), all(verdict.passed for verdict in verdicts)
    if args.json:
        print(json.dumps({"ok": passed, "counts": counts, "rules": [each.to_dict() for each in verdicts]}, indent=2))
    else:
        totals = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
        print(totals or "no rules or facts to check")
        if not can_prove() and not args.no_proofs:
            print("To prove scalar exact rules, install z3-solver.")
    return 0 if passed else 1


def described(verdict: "Verdict") -> str:
    title = f"{verdict.name} ({verdict.claim})"
    if verdict.passed:
        return f"{verdict.status:<9}{title} {verdict.detail}"
    lines = [f"{verdict.place.file}:{verdict.place.line}", str(verdict.counterexample or verdict.detail)]
    return f"{verdict.status.upper():<9}{title}\n" + textwrap.indent("\n".join(lines), " " * 9)
