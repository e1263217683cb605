"""Times a function under eggjit.jit and jax.jit, taking turns in one process, and checks the result in float64.

    eggjit bench model.py:chain 1024x1024 1024x1024 1024

The exit status is 1 if the results differ.
"""

import argparse
import json

import jax

from eggjit.cli import inputs
from eggjit.diagnostics import error

MAX_ROUNDS = 10_000


def configure(parser: argparse.ArgumentParser) -> None:
    inputs.add_source(parser)
    inputs.add_options(parser)
    parser.add_argument("--rounds", type=int, default=12, help="how many turns each side takes (default: 12)")


def run(args: argparse.Namespace) -> int:
    from eggjit.ir.types import enough_bits
    from eggjit.timing import compare, load_compilers

    if not 0 < args.rounds <= MAX_ROUNDS:
        raise error("L003", f"cannot time {args.rounds} rounds", f"give --rounds from 1 to {MAX_ROUNDS:,}")
    if inputs.names_function(args.source):
        function, arguments = inputs.load_function(args.source, args.types)
        types = tuple(map(inputs.parse_type, args.types))
    else:
        program = inputs.load_program(args.source, args.types)
        function, arguments, types = program, inputs.random_arrays(program.input_types), program.input_types
    with enough_bits(types), inputs.users_code(args.source.rpartition(":")[0]):
        jax.eval_shape(function, *arguments)  # a fault in the function shows before any work is done
        load_compilers()
        comparison = compare(function, [arguments], args.rounds, **inputs.options_of(args))
    print(json.dumps(comparison.to_dict()) if args.json else comparison)
    return int(not comparison.right)
