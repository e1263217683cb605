"""Checks each rule and fact against what it claims."""

import itertools
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
from hypothesis import HealthCheck, Phase, find, settings
from hypothesis.errors import NoSuchExample

from eggjit.check.arrays import STYLES, TAME, Recipe, simplified
from eggjit.check.equivalence import listed
from eggjit.check.instances import Instance, instances, simpler_instances
from eggjit.check.oracle import compare
from eggjit.check.proof import Proof, prove
from eggjit.check.strategies import recipes
from eggjit.diagnostics import EggjitError, Place, error, suggest
from eggjit.ir import evaluate
from eggjit.ir.types import scalar, type_of, widened
from eggjit.options import Paths
from eggjit.rules import Rule, RuleSet, load_rules
from eggjit.rules.facts import FACTS
from eggjit.rules.loader import SHIPPED, locate

EXAMPLES = 100  # instances of each rule
EARLY = 40  # are tried before the rest are drawn, so that a wrong rule fails soon
BATCH = 8  # instances that one recipe is tried on


class Counterexample(NamedTuple):
    instance: Instance
    args: list[np.ndarray]
    problem: str

    def __str__(self) -> str:
        left, right = self.instance
        sides = [f"left side: {left}", *([f"right side: {right}"] if isinstance(right, type(left)) else [])]
        return "\n".join(filter(None, [*(side.rstrip() for side in sides), listed(self.args), self.problem]))

    def to_dict(self) -> dict[str, Any]:
        """Elements are text, because JSON has no NaN."""
        numbers = lambda x: [repr(scalar(item, type_of(x).dtype)) for item in x.ravel()]
        return {
            "left": str(self.instance.left),
            "right": str(self.instance.right),
            "inputs": [{"type": str(type_of(x)), "elements": numbers(x)} for x in self.args],
        }


class Verdict(NamedTuple):
    name: str
    claim: str  # a class of numerics, or "fact"
    place: Place
    status: str  # proved, tested, failed or untested
    detail: str
    instances: int
    seconds: float
    counterexample: Counterexample | None = None

    @property
    def passed(self) -> bool:
        return self.status in ("proved", "tested")

    def to_dict(self) -> dict[str, Any]:
        fields = self._asdict() | {"counterexample": self.counterexample and self.counterexample.to_dict()}
        del fields["place"]
        return fields | {"file": self.place.file, "line": self.place.line}


def check_rules(
    files: Paths = (), names: Sequence[str] = (), examples: int = EXAMPLES, seed: int = 0, proofs: bool = True
) -> Iterator[Verdict]:
    """A verdict on each rule and fact in these files and their imports, or with no files on the shipped ones."""
    paths = [files] if isinstance(files, str | os.PathLike) else list(files)
    rules = load_rules(paths)
    named = {locate(path, Path()) for path in paths}
    is_asked = lambda file: not named or file in named or file.parent != SHIPPED or SHIPPED / "default.rules" in named
    groups: dict[str, list[Rule]] = {}
    for rule in (*rules.of_kind("fact"), *rules.of_kind("rule")):
        if is_asked(Path(rule.place.file)):
            groups.setdefault(rule.name, []).append(rule)
    for name in names:
        if name not in groups:
            raise error("C001", f"there is no rule `{name}` to check", suggest(name, groups, "name its file too"))
    return (verdict(groups[name], rules, examples, seed, proofs) for name in names or groups)


def verdict(forms: Sequence[Rule], rules: RuleSet, examples: int, seed: int, proofs: bool) -> Verdict:
    """`forms` are the rules of one name: both ways of a two-way rule, say. Each must hold."""
    start, total, facts, proved = time.perf_counter(), 0, rules.of_kind("fact"), []
    name, claim = forms[0].name, forms[0].numerics if forms[0].kind == "rule" else "fact"
    end = lambda status, detail, found=None: Verdict(
        name, claim, forms[0].place, status, detail, total, time.perf_counter() - start, found
    )
    for rule in forms:
        refusals = Counter[str]()
        members = max(len(pattern.ops) for top in rule.patterns for pattern in top.walk())
        try:
            pending = instances(rule, facts, examples * (1 + members // 16), seed, refusals)
            drawn = list(itertools.islice(pending, EARLY))
            found = counterexample(rule, facts, drawn, Random(seed))
            if not found and (later := list(pending)):
                drawn += later
                found = counterexample(rule, facts, later, Random(seed + 1))
            total += len(drawn)
            proof = prove(rule) if proofs and not found else Proof()
        except EggjitError as problem:
            return end("failed", problem.diagnostics[0].message)
        if proof.refutation and mismatch(rule, *proof.refutation):
            found = shrunk(rule, *proof.refutation)
        if found:
            return end("failed", found.problem, found)
        if not drawn:
            causes = [f"{cause} {count} times" for cause, count in refusals.most_common(3)]
            return end("untested", f"it never applied: {'; '.join(causes) or 'no well-typed program matches it'}")
        proved.append(proof)
    if all(proof.typings for proof in proved):
        return end("proved", "for every input and dtype")
    obstacles = [f"; not proved, since {proof.obstacle}" for proof in proved if proof.obstacle]
    return end("tested", f"on {total} instances{''.join(obstacles[:1])}")


def mismatch(rule: Rule, instance: Instance, args: Sequence[np.ndarray]) -> object:
    if rule.kind == "rule":
        return compare(instance.left, instance.right, args, rule.numerics)
    (value,), fact = evaluate(instance.left, args), rule.subject[0]
    if FACTS[fact].holds(widened(value), instance.right):
        return None
    claim = fact if instance.right is True else f"{fact}{instance.right}"
    return f"the value {widened(value).tolist()!s:.300} does not have the fact {claim}"


def counterexample(rule: Rule, facts: Sequence[Rule], drawn: Sequence[Instance], rng: Random) -> Counterexample | None:
    """Tries each instance on about four of Hypothesis's recipes."""
    # Only float16 must not overflow in another order, and few inputs show that. So it gets more turns.
    halves = [each for each in drawn if rule.numerics == "stable" and each.left.output_types[0].dtype == "f16"]
    queue = [*drawn, *halves * 3]
    failures, turns = [], itertools.cycle(queue)

    def fails(recipe: Recipe) -> bool:
        for k, instance in enumerate(itertools.islice(turns, BATCH)):
            styles = TAME if rule.numerics == "fast" else list(STYLES)
            varied = Recipe(rng.choice(styles), recipe.numbers, rng.getrandbits(32)) if k else recipe
            if mismatch(rule, instance, varied.inputs(instance.left)):
                failures.append((instance, varied))
        return bool(failures)

    how = settings(
        max_examples=max(4 * len(queue) // BATCH, 25), phases=[Phase.generate], database=None, deadline=None,
        suppress_health_check=list(HealthCheck), derandomize=False,
    )  # fmt: skip
    try:
        find(recipes(finite=rule.numerics == "fast"), fails, settings=how, random=Random(rng.random()))
    except NoSuchExample:
        return None
    instance, recipe = failures[0]
    args = recipe.inputs(instance.left)

    def first_failing(others: Iterable[Instance]) -> tuple[Instance, list[np.ndarray]] | None:
        trials = ((other, recipe._replace(seed=seed).inputs(other.left)) for other in others for seed in range(8))
        return next((trial for trial in trials if mismatch(rule, *trial)), None)

    smaller = sorted((other for other in drawn if weight(other) < weight(instance)), key=weight)
    instance, args = first_failing(smaller[:60]) or (instance, args)
    while found := first_failing(simpler_instances(rule, instance.left, facts)):
        instance, args = found
    return shrunk(rule, instance, args)


def weight(instance: Instance) -> tuple[int, int]:
    """Small is easy to read, and so is float32."""
    nodes = instance.left.nodes
    return len(nodes), sum(n.type.size + len(n.type.shape) + 4 * (n.type.dtype not in ("f32", "i32")) for n in nodes)


def shrunk(rule: Rule, instance: Instance, args: list[np.ndarray]) -> Counterexample:
    args = simplified(args, lambda trial: mismatch(rule, instance, trial))
    return Counterexample(instance, args, str(mismatch(rule, instance, args)))
