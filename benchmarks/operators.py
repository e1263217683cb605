"""Times `get_conn_padded` beside NetKet's own operators and nkDSL's, on a periodic square lattice.

NetKet works in 64-bit types, so only child processes import it.
"""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks.settings import Row, Settings, in_new_process
from eggjit import operators as op
from eggjit.timing import interleaved, seconds

MODELS = ("Ising", "Heisenberg")
SIDE, STATES, CHECKED_STATES = 8, 1024, 32


def ours(model: str, hilbert: Any, graph: Any) -> Any:
    space = op.Space.of(hilbert)
    bonds = op.term(space, graph.edges(), op.emit(element=lambda a, b: a * b))
    if model == "Ising":
        return op.compile(bonds - op.term(space, space.sites, op.emit(op.flip())))
    return op.compile(bonds + op.term(space, graph.edges(), op.emit(op.swap(), 2), where=lambda a, b: a != b))


def netkets(model: str, hilbert: Any, graph: Any) -> Any:
    import netket as nk

    if model == "Ising":
        return nk.operator.IsingJax(hilbert, graph, h=1.0)
    return nk.operator.Heisenberg(hilbert, graph, sign_rule=False).to_jax_operator()


def nkdsls(model: str, hilbert: Any, graph: Any) -> Any:
    """With its diagnostics off, which only slow its compiler."""
    import nkdsl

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


def lattice(settings: Settings) -> tuple[Any, Any, Any]:
    import netket as nk

    jax.config.update("jax_enable_x64", True)
    graph = nk.graph.Square(SIDE)
    hilbert = nk.hilbert.Spin(0.5, graph.n_nodes)
    return hilbert, graph, jax.block_until_ready(hilbert.random_state(jax.random.key(0), settings.inputs().n(STATES)))


def jitted(operator: Any) -> Any:
    return jax.jit(lambda x: operator.get_conn_padded(x))


def first_call_seconds(name: str, model: str, settings: Settings) -> float:
    """Building, compiling and one call."""
    import nkdsl  # noqa: F401 - so that its import is not timed

    (hilbert, graph, x), start = lattice(settings), time.perf_counter()
    jax.block_until_ready(jitted(BUILDERS[name](model, hilbert, graph))(x))
    return time.perf_counter() - start


def rows_of_matrix(function: Any, x: Any) -> list[dict[bytes, float]]:
    """Implementations order and pad their slots differently, so compare the summed element of each state."""
    rows = []
    for states, elements in zip(*(np.asarray(part[:CHECKED_STATES]) for part in function(x))):
        row: dict[bytes, float] = {}
        for state, element in zip(states.astype(np.int8), elements):
            row[state.tobytes()] = row.get(state.tobytes(), 0) + element
        rows.append({state: element for state, element in row.items() if element})
    return rows


def measured(model: str, settings: Settings) -> list[Row]:
    hilbert, graph, x = lattice(settings)
    functions = {name: jitted(build(model, hilbert, graph)) for name, build in BUILDERS.items()}
    expected = rows_of_matrix(functions["NetKet"], x)
    times = interleaved([partial(seconds, function, [(x,)]) for function in functions.values()], 2 * settings.rounds)
    return [
        {
            "name": model,
            "operator": name,
            "slots": function(x)[1].shape[1],
            "seconds": statistics.median(own),
            "ratio": float(np.median(np.divide(own, times[0]))),
            "right": rows_of_matrix(function, x) == expected,
        }
        for (name, function), own in zip(functions.items(), times)
    ]


def operators(settings: Settings) -> Iterator[Row]:
    for model in filter(settings.wants, MODELS):
        for row in in_new_process(measured, model, settings):
            yield row | {"first_call_seconds": in_new_process(first_call_seconds, row["operator"], model, settings)}
