"""Matrix expressions that eager libraries run as written, each beside its best form."""

from functools import cache, reduce
from itertools import pairwise

import jax.numpy as jnp

from benchmarks.workloads import Inputs, Workload

CHAIN = (900, 700, 1000, 40, 800, 600, 1000, 900, 8, 700, 1000, 500, 900, 60, 1000, 800, 700, 20, 900, 1000, 600)


def of_ranks(function, *ranks):
    return lambda i: (function, tuple(i.normal(*[i.n(1024)] * rank, std=i.n(1024) ** -0.5) for rank in ranks))


def chain(i: Inputs):
    matrices = tuple(i.normal(rows, columns, std=rows**-0.5) for rows, columns in pairwise(map(i.n, CHAIN)))
    return lambda *ms: reduce(jnp.matmul, ms), matrices


def best_chain(*matrices):
    """The textbook dynamic program."""
    sizes = [len(matrices[0]), *(m.shape[1] for m in matrices)]

    @cache
    def best(start, stop):
        work = lambda k: best(start, k)[0] + best(k, stop)[0] + sizes[start] * sizes[k] * sizes[stop]
        return min(((work(k), k) for k in range(start + 1, stop)), default=(0, None))

    def product(start, stop):
        split = best(start, stop)[1]
        return product(start, split) @ product(split, stop) if split else matrices[start]

    return product(0, len(matrices))


# name: as written, the best form
CASES = {
    "(A.T @ B).T @ A.T @ B": (of_ranks(lambda a, b: (a.T @ b).T @ a.T @ b, 2, 2), lambda a, b: (s := a.T @ b).T @ s),
    "A.T @ B @ A.T @ B @ y": (
        of_ranks(lambda a, b, y: a.T @ b @ a.T @ b @ y, 2, 2, 1),
        lambda a, b, y: b @ (b @ y @ a) @ a,
    ),
    "(A - H.T @ H) @ x": (of_ranks(lambda a, h, x: (a - h.T @ h) @ x, 2, 2, 1), lambda a, h, x: a @ x - h @ x @ h),
    "B.T @ A @ A.T @ B": (of_ranks(lambda a, b: b.T @ a @ a.T @ b, 2, 2), lambda a, b: (s := b.T @ a) @ s.T),
    "(A @ B)[2, 2]": (of_ranks(lambda a, b: (a @ b)[2, 2], 2, 2), lambda a, b: a[2] @ b[:, 2]),
    "chain of 20 matrices": (chain, best_chain),
}
EXPRESSIONS = {name: Workload("expressions", build) for name, (build, _) in CASES.items()}
BEST_FORMS = {name: best for name, (_, best) in CASES.items()}
