"""Times `get_conn_padded` beside NetKet's own operators and nkDSL's, on a periodic square lattice. Needs both."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from functools import partial
from typing import Any

import jax
import netket as nk
import nkdsl
import numpy as np

from benchmarks.__main__ import conditions
from benchmarks.settings import Settings
from eggjit import operators as op
from eggjit.timing import interleaved, seconds

MODELS = ("Ising", "Heisenberg")
CHECKED_STATES = 32


def ours(model: str, hilbert: Any, graph: Any) -> Any:
    space = op.Space.of(hilbert)
    bonds = op.term(space, graph.edges(), op.emit(element=lambda a, b: a * b))
    if model == "Ising":
        return op.compile(bonds - op.term(space, space.sites, op.emit(op.flip())))
    return op.compile(bonds + op.term(space, graph.edges(), op.emit(op.swap(), 2), where=lambda a, b: a != b))


def netkets(model: str, hilbert: Any, graph: Any) -> Any:
    if model == "Ising":
        return nk.operator.IsingJax(hilbert, graph, h=1.0)
    return nk.operator.Heisenberg(hilbert, graph, sign_rule=False).to_jax_operator()


def nkdsls(model: str, hilbert: Any, graph: Any) -> Any:
    """With its diagnostics off, which only slow its compiler."""
    a, b, edges = nkdsl.site("i").value, nkdsl.site("j").value, list(graph.edges())
    terms = (
        nkdsl.SymbolicDiscreteJaxOperator(hilbert, model).for_each(("i", "j"), over=edges).emit(matrix_element=a * b)
    )
    if model == "Ising":
        terms = terms.for_each_site("i").emit(nkdsl.affine("i", scale=-1), matrix_element=-1.0)
    else:
        terms = (
            terms.for_each(("i", "j"), over=edges)
            .where(nkdsl.site("i") != b)
            .emit(nkdsl.swap("i", "j"), matrix_element=2.0)
        )
    options = nkdsl.SymbolicCompilerOptions(diagnostics_enabled=False, cache_enabled=False)
    return nkdsl.SymbolicCompiler(options=options).compile_operator(terms.build())


BUILDERS = {"eggjit": ours, "NetKet": netkets, "nkDSL": nkdsls}


def lattice(args: argparse.Namespace) -> tuple[Any, Any, Any]:
    graph = nk.graph.Square(args.side)
    hilbert = nk.hilbert.Spin(0.5, graph.n_nodes)
    return hilbert, graph, jax.block_until_ready(hilbert.random_state(jax.random.key(0), args.states))


def jitted(operator: Any) -> Any:
    return jax.jit(lambda x: operator.get_conn_padded(x))


def first_call_seconds(name: str, model: str, args: argparse.Namespace) -> float:
    """Building, compiling and one call, in a process that has compiled no operator."""
    sizes = "--side", str(args.side), "--states", str(args.states)
    command = sys.executable, "-m", "benchmarks.operators", *sizes, "--first-call", name, model
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1])


def rows_of_matrix(function: Any, x: Any) -> list[dict[bytes, float]]:
    """Implementations order and pad their slots differently, so compare the summed element of each state."""
    rows = []
    for states, elements in zip(*(np.asarray(part[:CHECKED_STATES]) for part in function(x))):
        row: dict[bytes, float] = {}
        for state, element in zip(states.astype(np.int8), elements):
            row[state.tobytes()] = row.get(state.tobytes(), 0) + element
        rows.append({state: element for state, element in row.items() if element})
    return rows


def measured(model: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    hilbert, graph, x = lattice(args)
    functions = {name: jitted(build(model, hilbert, graph)) for name, build in BUILDERS.items()}
    expected = rows_of_matrix(functions["NetKet"], x)
    times = interleaved([partial(seconds, function, [(x,)]) for function in functions.values()], args.rounds)
    return [
        {
            "model": model,
            "operator": name,
            "slots": function(x)[1].shape[1],
            "seconds": statistics.median(own),
            "ratio": float(np.median(np.divide(own, times[0]))),
            "first_call_seconds": first_call_seconds(name, model, args),
            "right": rows_of_matrix(function, x) == expected,
        }
        for (name, function), own in zip(functions.items(), times)
    ]


def table(rows: list[dict[str, Any]]) -> str:
    lines = ["| Model | Operator | Slots | A call | Over eggjit's | First call |", "|---|---|---|---|---|---|"]
    for model, name, slots, warm, ratio, first, right in map(dict.values, rows):
        cells = model, name + " (WRONG)" * (not right), slots, f"{warm * 1e3:.2f} ms", f"{ratio:.1f}x", f"{first:.2f} s"
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("--side", type=int, default=8)
    parser.add_argument("--states", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--first-call", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side < 3 or min(args.states, args.rounds) < 1:
        parser.error("--side must be 3 or more, and --states and --rounds positive")
    if args.first_call:
        (name, model), (hilbert, graph, x), start = args.first_call, lattice(args), time.perf_counter()
        jax.block_until_ready(jitted(BUILDERS[name](model, hilbert, graph))(x))
        print(time.perf_counter() - start)
        return 0
    rows = [row for model in MODELS for row in measured(model, args)]
    where = f"{conditions(Settings((), 1, 'float64', args.rounds))} NetKet {nk.__version__}."
    print(json.dumps({"conditions": where, "rows": rows}, indent=1) if args.json else f"{table(rows)}\n\n{where}")
    return int(not all(row["right"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
