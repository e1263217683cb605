"""The share of equations that eggjit models rather than passes through, over JAX's public functions."""

import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import jax

from benchmarks import sweep
from benchmarks.settings import Row, Settings
from eggjit import compat
from eggjit.importer import CALLS, CONTROL, Importer, Surroundings


class Counting(Importer):
    def __init__(self, *args: Any):
        super().__init__(*args)
        self.seen, self.understood = Counter[str](), Counter[str]()

    def body(self, jaxpr: Any) -> Any:
        body = super().body(jaxpr)
        self.seen += self.inner[body][-1].seen
        self.understood += self.inner[body][-1].understood
        return body

    def equation(self, eqn: Any, args: list[int]) -> list[int]:
        self.seen[eqn.primitive.name] += 1
        return super().equation(eqn, args)

    def modelled(self, eqn: Any, args: list[int], types: Any) -> list[int]:
        results = super().modelled(eqn, args, types)
        self.understood[eqn.primitive.name] += 1
        return results


def counted(function: Any, args: list[Any]) -> Counting:
    importer = Counting("cpu", compat.current_context(), Surroundings(""))
    importer.program(jax.make_jaxpr(function)(*args))
    return importer


def coverage(settings: Settings) -> Iterator[Row]:
    module_of = lambda pair: ".".join(pair[0].split(".")[:2])
    for module, members in groupby(sweep.functions(), module_of):
        if not settings.wants(module):
            continue
        with warnings.catch_warnings(action="ignore"):
            cases = [sweep.applied(*member) for member in members]
            counts = [counted(*case) for case in cases if case]
        seen = sum((count.seen for count in counts), Counter[str]())
        passed = seen - sum((count.understood for count in counts), Counter[str]())
        equations = sum(n for name, n in seen.items() if name not in CALLS | CONTROL)
        yield {
            "name": f"`{module}`",
            "functions": len(cases),
            "run": len(counts),
            "wholly_modelled": sum(not count.seen - count.understood for count in counts),
            "equations": equations,
            "modelled": equations - passed.total(),
            "commonest": [name for name, _ in passed.most_common(3)],
        }
