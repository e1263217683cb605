"""Optimizes many random programs and their gradients, and holds each result to the reference interpreter.

    python -m benchmarks.soak --count 10000

Each seed fixes a program, its options and its inputs. A fault is printed with the smallest program that still has it.
"""

import argparse
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import eggjit
from eggjit.check import disagreement, error_bounds
from eggjit.check.arrays import STYLES, TAME, Recipe
from eggjit.check.equivalence import listed
from eggjit.check.grower import pruned
from eggjit.check.oracle import compare
from eggjit.check.random_programs import random_program
from eggjit.check.signatures import Dice
from eggjit.egraph import saturate
from eggjit.extract.forms import built
from eggjit.extract.graph import Graph, reachable
from eggjit.extract.search import extract
from eggjit.ir import Program, lower
from eggjit.options import NUMERICS
from eggjit.rules import load_rules

LENGTHS = (1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 17, 33, 70)
DTYPES = (
    ["f32"],
    ["f32"],
    ["f32"],
    ["f32"] * 4 + ["i32"],
    ["f32", "bf16", "f16"],
    ["f32", "f64", "i64"],
    ["i32", "u8"],
)


class Case(NamedTuple):
    program: Program
    numerics: str
    kernels: str
    recipes: Sequence[Recipe]
    target: str = "cpu"
    runs: bool = True  # or is only interpreted
    rules: Sequence[str] = ()  # beside the shipped ones


def gradient(program: Program) -> Program:
    """The program's value, and the gradient of the sum of squares of its float outputs."""
    floats = [k for k, kind in enumerate(program.input_types) if kind.kind == "f"]

    def loss(*args: Any) -> Any:
        results = lower(program, args)
        inexact = [y.astype(jnp.float32) for y, kind in zip(results, program.output_types) if kind.kind == "f"]
        return sum(((y * y).sum() for y in inexact), jnp.float32(0)), results

    examples = Recipe("small", (), 0).arrays(program.input_types)
    return eggjit.trace(jax.grad(loss, floats, has_aux=True))(*examples) if floats else program


def drawn(seed: int, among: Sequence[int] = LENGTHS) -> Case:
    rng = Random(seed)
    lengths = [rng.choice(among) for _ in range(rng.randint(1, 3))] + [0] * (rng.random() < 0.03)
    program = random_program(Dice(rng, lengths, rng.choice(DTYPES), 3, (), rng.random() < 0.8), 20)
    numerics = rng.choice([*NUMERICS, "stable", "stable"])
    styles = [*TAME, *(() if numerics == "fast" else ["aligned", *rng.sample(list(STYLES), 3)])]
    recipes = [Recipe(style, (rng.random(), 1e4), rng.getrandbits(32)) for style in styles]
    program = gradient(program) if rng.random() < 0.4 else program
    return Case(program, numerics, rng.choice(["always", "always", "always", "auto", "never"]), recipes)


def other_forms(case: Case, count: int) -> Iterator[Program]:
    """Forms from the e-graph under random costs. At other sizes or on another target, any might be the cheapest."""
    egraph, rng = saturate(case.program, load_rules(case.rules), case.numerics).graph, Random(0)
    # As in the compiler, a new product of many operands is only a step between orders.
    is_step = lambda k, node: k >= len(case.program.nodes) and node.op == "einsum" and len(node.args) > 2
    numbers = [k for k, node in enumerate(egraph.nodes) if k not in egraph.duplicates and not is_step(k, node)]
    owners, roots = list(map(egraph.find, numbers)), list(map(egraph.find, case.program.outputs))
    children = [tuple(map(egraph.find, egraph.nodes[k].args)) for k in numbers]
    for _ in range(count):
        costs = [rng.lognormvariate(4 * (k < len(case.program.nodes)), 2) for k in numbers]
        graph = Graph(owners, children, costs, roots)
        yield built(egraph, {value: numbers[n] for value, n in reachable(graph, extract(graph)).items()})


def fault(case: Case, seen: Counter[str]) -> str | None:
    """What is wrong with this case, if anything. `seen` counts what it reached."""
    program, numerics = case.program, case.numerics
    # An einsum leaves open the order of its factors and terms, which the interpreter's float64 cannot always hide.
    is_open = any(n.op == "einsum" and (len(n.args) > 2 or n.type.dtype == "f64") for n in program.nodes)
    held_to = "stable" if is_open and numerics == "exact" else numerics
    try:
        optimized, report = eggjit.optimize(program, case.rules, numerics, case.target, False, case.kernels)
        seen.update({"kernels": len(report.kernels), **{f"rule {name}": 1 for name in report.rules_fired}})
        plain = eggjit.Program(optimized.nodes, optimized.outputs)  # it takes and gives flat arrays
        forms = dict.fromkeys([optimized, *other_forms(case, 2)])
        for recipe in case.recipes:
            args = recipe.inputs(program)
            for form in forms:
                if problem := compare(program, form, args, held_to):
                    return f"{'rewriting' if form is optimized else 'another form'}: {problem}\n{listed(args)}\n{form}"
            for bound in error_bounds(program, args) if recipe.style == "ordinary" else ():
                seen.update({"elements": bound.error.size, "unbounded": int(np.isinf(bound.error).sum())})
            judge = optimized if numerics == "fast" else program
            if case.runs and disagreement(judge, args, jax.tree.leaves(plain(*args))):
                # Within one executable XLA makes rewrites of its own, which are not ours to answer for.
                if problem := disagreement(judge, args, lower(optimized, list(map(jnp.asarray, args)))):
                    return f"running: {problem}\n{listed(args)}\n{optimized}"
                seen["changed by XLA"] += 1
    except Exception:
        return f"error: {traceback.format_exc(limit=-4)}"
    return None


def smaller(program: Program) -> Iterator[Program]:
    """The program with one value as its output, or with one value made an input."""
    ops = range(len(program.input_types), len(program.nodes))
    yield from (pruned(program, [k]) for k in ops if program.nodes[k].type.kind != "?")
    yield from (pruned(program, program.outputs, {k}) for k in reversed(ops))


def reduced(case: Case, problem: str, seconds: float) -> tuple[Case, str]:
    deadline, size = time.monotonic() + seconds, lambda p: len(p.nodes) - len(p.input_types)
    pending = smaller(case.program)
    while time.monotonic() < deadline and (program := next(pending, None)):
        if size(program) < size(case.program) and (found := fault(case._replace(program=program), Counter())):
            case, problem, pending = case._replace(program=program), found, smaller(program)
    return case, problem


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop early after this long")
    parser.add_argument("--reduce", type=float, default=20, help="seconds to spend on making each fault smaller")
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS, help="of the arrays' axes")
    parser.add_argument("--rules", nargs="+", default=(), metavar="FILE", help="add these to the shipped rules")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--interpret", action="store_true", help="compile nothing: check the rewriting and the plans")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    seen, deadline = Counter[str](), time.monotonic() + args.seconds
    for seed in range(args.first, args.first + args.count):
        if time.monotonic() > deadline:
            break
        case = drawn(seed, args.lengths)._replace(target=args.target, runs=not args.interpret, rules=args.rules)
        if problem := fault(case, seen):
            case, problem = reduced(case, problem, args.reduce)
            print(f"seed {seed}, numerics={case.numerics}, kernels={case.kernels}\n{case.program}{problem}", flush=True)
        seen.update(programs=1, faults=bool(problem))
        if seen["programs"] % 100 == 0:
            jax.clear_caches()
    names = {rule.name for rule in load_rules(args.rules).of_kind("rule")}
    idle = sorted(name for name in names if not seen[f"rule {name}"])
    print(", ".join(f"{key}: {seen[key]}" for key in ("programs", "faults", "kernels", "changed by XLA")))
    print(f"{seen['unbounded']} of {seen['elements']} output elements had no bound on ordinary inputs")
    print(f"{len(names) - len(idle)} of {len(names)} rules fired; not {', '.join(idle) or 'none'}")
    return int(bool(seen["faults"]))


if __name__ == "__main__":
    sys.exit(main())
