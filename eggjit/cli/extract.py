"""Chooses the cheapest acyclic terms in an e-graph, given as egraph-serialize JSON, plain or gzipped."""

import argparse
import json

from eggjit.diagnostics import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--exact", action="store_true", help="solve to optimality, and report the gap that is left")
    parser.add_argument("--seconds", type=float, default=10, metavar="S", help="the limit for --exact (default: 10)")


def run(args: argparse.Namespace) -> int:
    from eggjit.extract.serialized import extract_file

    result = extract_file(args.file, args.exact, args.seconds)
    if args.json:
        print(json.dumps(result))
        return 0
    gap = f", gap {result['gap']:.2%}" if args.exact else ""
    print(f"cost {result['cost']:.10g}{gap}, {len(result['choices'])} classes")
    for eclass, node in result["choices"].items():
        print(printable(f"  {eclass} = {node}"))
    return 0
