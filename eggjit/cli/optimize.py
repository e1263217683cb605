"""Optimizes a program, and shows it before and after, with the rules and kernels behind the change.

eggjit optimize model.py:predict 512x512 512x512 512
eggjit optimize program.ir --rules mine.rules --why my_rule --html report.html
"""

import argparse
import json

from eggjit.cli.inputs import add_options, add_source, load_program, options_of
from eggjit.diagnostics import write_text


def configure(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add_options(parser)
    add = parser.add_argument
    add("--why", action="append", default=[], metavar="RULE", help="say what became of a rule; may be repeated")
    add("--html", metavar="FILE", help="write the report as one page, with the graphs drawn")
    add("-o", "--output", metavar="FILE", help="write the optimized program as IR text")
    add("--egglog", action="store_true", help="print the egglog that the rules compile to, in place of the report")


def run(args: argparse.Namespace) -> int:
    from eggjit.explanation import explain

    found = explain(load_program(args.source, args.types), why=args.why, **options_of(args))()
    if args.output:
        write_text(args.output, str(found.after))
    if args.html:
        write_text(args.html, found.html(title=args.source))
    if args.json:
        print(json.dumps(found.to_dict() | ({"egglog": found.egglog()} if args.egglog else {})))
    else:
        print(found.egglog() if args.egglog else found)
    return 0
