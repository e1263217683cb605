"""Optimizes a program, and shows it before and after, with the rules and kernels behind the change.

eggjit optimize model.py:predict 512x512 512x512 512
eggjit optimize program.ir --rules mine.rules --why my_rule --html report.html
"""

import argparse
import json

from eggjit.cli.inputs import add_options, add_source, load_program, options_of, random_arrays
from eggjit.diagnostics import write_text
from eggjit.options import checked_options


def configure(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add_options(parser)
    add = parser.add_argument
    add("--why", action="append", default=[], metavar="RULE", help="say what became of a rule; may be repeated")
    add("--html", metavar="FILE", help="write the report as one page, with the graphs drawn")
    add("-o", "--output", metavar="FILE", help="write the optimized program as IR text")
    add("--verify", action="store_true", help="run the result on random inputs; exit 1 with the cause of a mismatch")
    add("--egglog", action="store_true", help="print the egglog that the rules compile to, in place of the report")


def run(args: argparse.Namespace) -> int:
    from eggjit.explanation import explain

    found = explain(load_program(args.source, args.types), why=args.why, **options_of(args))()
    if args.output:
        write_text(args.output, str(found.after))
    if args.html:
        write_text(args.html, found.html(title=args.source))
    extras = {"egglog": found.egglog()} if args.egglog else {}
    finding = None
    if args.verify:
        from eggjit.verify import verify

        finding = verify(found.before, random_arrays(found.before.input_types), checked_options(**options_of(args)))
        extras["verify"] = str(finding or "The result agrees with the original on random inputs.")
    if args.json:
        print(json.dumps(found.to_dict() | extras))
    elif args.egglog:
        print(*extras.values(), sep="\n\n")
    else:
        print(found, *extras.values(), sep="\n\n")
    return int(finding is not None and finding.cause != "xla")
