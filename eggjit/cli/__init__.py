"""An equality-saturation compiler for JAX programs."""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata

from eggjit.diagnostics import EggjitError

# A command is a module here with a docstring, `configure(parser)` and `run(args)`. Only the one asked for is imported,
# and it imports the compiler inside its functions, so that `--help` is quick.
COMMANDS = {
    "optimize": "optimize a program, and show what was done and why",
    "check": "test rules against the class that they claim",
    "extract": "choose the cheapest terms in a serialized e-graph",
    "bench": "time a function under eggjit.jit and jax.jit",
}
BAD_INPUT = 2


def build_parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="eggjit", description=__doc__)
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter)
        if name in argv[:1]:
            module = importlib.import_module(f"{__name__}.{name}")
            command.description = module.__doc__
            module.configure(command)
            command.add_argument("--json", action="store_true", help="print the result, or the errors, as JSON")
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = build_parser(argv)
    args = parser.parse_args(argv)
    if args.version:
        print("eggjit", next((found.version for found in metadata.distributions(name="eggjit")), "(not installed)"))
        return 0
    if args.command is None:
        parser.print_help(sys.stderr)
        return BAD_INPUT
    try:
        status = args.run(args)
        sys.stdout.flush()
        return status
    except EggjitError as problem:
        print(problem, file=sys.stderr)
        if args.json:
            print(json.dumps({"errors": [asdict(diagnostic) for diagnostic in problem.diagnostics]}))
        return BAD_INPUT
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `head`; Python would complain again as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
