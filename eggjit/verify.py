"""Verify mode: holds each call's result to the function as written, and bisects a mismatch to its rules or kernel."""

import bisect
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from eggjit.check import disagreement
from eggjit.importer import Unstatable, import_jaxpr
from eggjit.ir import Program, evaluate
from eggjit.ir.program import without_kernels
from eggjit.ir.types import enough_bits, type_of
from eggjit.options import Options
from eggjit.passes import rewrite, unfuse
from eggjit.pipeline import job_for, optimize_with
from eggjit.rules import Rule
from eggjit.rules.loader import is_shipped

T = TypeVar("T")


class Finding(NamedTuple):
    mismatch: str
    cause: str  # "rules", "kernel", "xla" or "unknown"
    rules: tuple[Rule, ...] = ()  # all of these are needed for the mismatch; the user's own come first
    kernels: tuple[Program, ...] = ()  # likewise, by their bodies

    def __str__(self) -> str:
        lines = [self.mismatch, ADVICE[self.cause]]
        lines += [f"  {rule.place.file}:{rule.place.line}: {rule.text}" for rule in self.rules]
        return "\n".join([*lines, *map(str, self.kernels)])


ADVICE = {
    "rules": "These rules bring it about. Run `eggjit check` on their files, or `disable` the first:",
    "kernel": 'A generated kernel with this body brings it about. kernels="never" avoids it:',
    "xla": "XLA leaves the bound on the function as written too, so `jax.jit` is no nearer.",
    "unknown": "No rule or kernel brings it about alone. Suspect a pass of your own, or the sharding.",
}


class VerificationError(AssertionError):
    def __init__(self, finding: Finding):
        super().__init__(finding)
        self.finding = finding


class NotVerified(UserWarning):
    """A call whose result verify mode could not vouch for."""


def verifying(fast: Any, function: Callable[..., Any], options: Options, static: dict[str, Any]) -> Any:
    """`fast`, the jitted form of `function`, with every call checked. `static` names its static arguments."""
    name, plain = getattr(function, "__name__", "the function"), jax.jit(function, **static)
    # Only the arguments that are not static become tracers, so this gives the program's inputs, as JAX converts them.
    inputs_of = jax.jit(functools.wraps(function)(lambda *args, **kwargs: tracers((args, kwargs))), **static)
    imported = functools.lru_cache(maxsize=16)(repeatable)

    def call(*args: Any, **kwargs: Any) -> Any:
        inputs, jaxpr = inputs_of(*args, **kwargs), plain.trace(*args, **kwargs).jaxpr
        if tracers((inputs, jaxpr.consts)):
            obstacle = "it is called under jit, grad or vmap. Put `eggjit.jit` outermost."
        elif not (program := imported(jaxpr)):
            obstacle = "it has effects or mutable arrays, which the reference interpreter cannot repeat."
        else:
            copies = [x.copy() if type_of(x).kind == "?" else np.array(x) for x in inputs]  # `fast` may donate them
            results = fast(*args, **kwargs)
            if not (finding := verify(program, copies, options, jax.tree.leaves(results))):
                return results
            if finding.cause != "xla":
                raise VerificationError(finding._replace(mismatch=f"in `{name}`, {finding.mismatch}"))
            warnings.warn(f"in `{name}`, {finding}", NotVerified, stacklevel=2)
            return results
        warnings.warn(f"`{name}` is not verified: {obstacle}", NotVerified, stacklevel=2)
        return fast(*args, **kwargs)

    checked = functools.wraps(function)(call)
    vars(checked).update({method: getattr(fast, method) for method in ("lower", "trace", "eval_shape", "clear_cache")})
    return checked


def tracers(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]


def repeatable(jaxpr: Any) -> Program | None:
    """The program, if the reference interpreter can run it without repeating an effect."""
    backend = jax.default_backend()
    try:
        program = import_jaxpr(jaxpr, "cuda" if backend == "gpu" else backend)
    except Unstatable:
        return None
    return None if program.effects else program


def execute(program: Program, inputs: Sequence[Any]) -> Sequence[Any]:
    with enough_bits(program.input_types):
        return jax.tree.leaves(replace(program, origin=None)(*inputs))


def verify(
    program: Program, inputs: Sequence[Any], options: Options, results: Sequence[Any] | None = None
) -> Finding | None:
    """None if the results of the optimized program lie within the running error bound of `program`."""
    optimized = functools.cache(lambda: optimize_with(program, options).program)
    judge = lambda found: disagreement(program, inputs, found, options.numerics)
    if not (mismatch := judge(execute(optimized(), inputs) if results is None else results)):
        return None
    is_wrong = lambda run, candidate: bool(judge(run(candidate, inputs)))
    rewritten = without_kernels(optimized())
    for run in (evaluate, execute):
        if run is execute and is_wrong(execute, without_kernels(program)):
            return Finding(mismatch, "xla")
        if is_wrong(run, rewritten):
            rules = guilty_rules(program, options, functools.partial(is_wrong, run))
            return Finding(mismatch, "rules" if rules else "unknown", rules=rules)
    bodies = list(dict.fromkeys(node.attrs[0] for node in optimized().walk() if node.op == "kernel"))
    kernels = culprits(bodies, lambda kept: is_wrong(execute, without_kernels(optimized(), kept)))
    return Finding(mismatch, "kernel" if kernels else "unknown", kernels=kernels)


def guilty_rules(program: Program, options: Options, is_wrong: Callable[[Program], bool]) -> tuple[Rule, ...]:
    rules = job_for(options).rules
    named = {rule.name: rule for rule in (*rules.of_kind("fact"), *rules.rewrites(options.numerics))}

    def fails(enabled: Sequence[Rule]) -> bool:
        fewer = replace(rules, disabled=rules.disabled | (named.keys() - {rule.name for rule in enabled}))
        job = replace(job_for(options), rules=fewer)
        return is_wrong(rewrite(unfuse(program, job), job))

    return culprits(sorted(named.values(), key=lambda rule: (not is_shipped(rule.place), rule.kind == "fact")), fails)


def culprits(suspects: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> tuple[T, ...]:
    """A few suspects that fail together, the latest first. Each is the end of a failing prefix, found by bisection."""
    needed: list[T] = []
    while not fails(needed) and (needed or fails(suspects)) and suspects:
        last = bisect.bisect_left(range(len(suspects) - 1), True, key=lambda k: fails([*needed, *suspects[: k + 1]]))
        needed.append(suspects[last])
        suspects = suspects[:last]
    return tuple(needed)
