"""Chooses a form for each site, so that all the moves together cost least.

A value pays once for the tree of moves from its own space to every space that its users take it in. That ties the
choices of its maker and its users together. The tied choices are solved by bucket elimination (Dechter), which is
exact, and linear in time, while few of them are tangled at once.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from eggjit.memory.forms import Form, Forms
from eggjit.memory.routes import Routes, Tree

MAX_TABLE = 1 << 16  # entries. A larger bucket is split, and the result may then cost more than the least.
MAX_DIRECT = 64  # entries in a table over a value's maker and all its users
PREFERENCE = 2.0**-16  # the price of each step down a list of forms; it only breaks ties

Options = tuple[str, ...]  # a space for each form of a site


class Site(NamedTuple):
    args: tuple[int, ...]
    forms: Forms
    weight: float  # bytes of its result, times how often it is made
    choice: int  # sites with one number take the same entry of their forms


class Solution(NamedTuple):
    forms: list[Form]
    trees: list[Tree]  # one that costs infinity has no legal way
    is_least: bool


class Factor(NamedTuple):
    variables: tuple[int, ...]
    table: np.ndarray


def solve(sites: Sequence[Site], routes: Routes) -> Solution:
    sizes = {site.choice: len(site.forms) for site in sites if len(site.forms) > 1}
    picks, is_least = minimize(factors(sites, routes, sizes), sizes) if sizes else ({}, True)
    forms = [site.forms[picks.get(site.choice, 0)] for site in sites]
    wanted: list[set[str]] = [set() for _ in sites]
    for site, form in zip(sites, forms):
        for arg, space in zip(site.args, form.takes):
            wanted[arg].add(space)
    return Solution(forms, [routes.tree(form.gives, frozenset(ends)) for form, ends in zip(forms, wanted)], is_least)


def factors(sites: Sequence[Site], routes: Routes, sizes: dict[int, int]) -> list[Factor]:
    """Tables whose sum is the cost. The variables that this adds to `sizes` are negative."""
    found = [Factor((choice,), PREFERENCE * np.arange(size)) for choice, size in sizes.items()]
    fixed: list[set[str]] = [set() for _ in sites]
    open_uses: list[dict[tuple[int, Options], None]] = [{} for _ in sites]
    for site in sites:
        for arg, options in zip(site.args, zip(*(form.takes for form in site.forms))):
            if len(set(options)) == 1:
                fixed[arg].add(options[0])
            else:
                open_uses[arg][site.choice, options] = None
    for k, (site, uses) in enumerate(zip(sites, open_uses)):
        homes, ends = tuple(form.gives for form in site.forms), frozenset(fixed[k])
        variables = [choice for choice, _ in uses]
        wishes: tuple[tuple[Options, ...], ...] = tuple(tuple((space,) for space in own) for _, own in uses)
        if len(uses) > 2 and math.prod(map(len, wishes)) > MAX_DIRECT:
            # The set of spaces that hold the value stands between it and its many users, and keeps them apart.
            spaces = sorted({space for _, options in uses for space in options} - ends)
            holdings = tuple(some for n in range(len(spaces) + 1) for some in itertools.combinations(spaces, n))
            sizes[~k], variables, wishes = len(holdings), [~k], (holdings,)
            found += [Factor((~k, choice), covers(holdings, ends, options)) for choice, options in uses]
        if uses or len(homes) > 1:
            sizes.setdefault(site.choice, 1)
            found.append(merged([site.choice, *variables], prices(routes, homes, ends, wishes) * max(site.weight, 1)))
    return found


@lru_cache(maxsize=1024)
def prices(routes: Routes, homes: Options, ends: frozenset[str], wishes: tuple[tuple[Options, ...], ...]) -> np.ndarray:
    """The cost of one byte, for each home of a value and each wish of each user."""
    costs = [routes.tree(home, ends.union(*more)).cost for home, *more in itertools.product(homes, *wishes)]
    return np.reshape(costs, (len(homes), *map(len, wishes)))


@lru_cache(maxsize=1024)
def covers(holdings: tuple[Options, ...], ends: frozenset[str], options: Options) -> np.ndarray:
    return np.array([[0 if space in held or space in ends else math.inf for space in options] for held in holdings])


def merged(variables: list[int], table: np.ndarray) -> Factor:
    """The factor with each variable once, in ascending order."""
    distinct = sorted(set(variables))
    return Factor(tuple(distinct), np.einsum(table, list(map(distinct.index, variables)), range(len(distinct))))


def minimize(tables: Iterable[Factor], sizes: dict[int, int]) -> tuple[dict[int, int], bool]:
    """A value for each variable, and whether the sum of the tables is then known to be least."""
    holders: dict[int, dict[int, Factor]] = defaultdict(dict)  # by variable: its factors, by their numbers
    numbers = itertools.count()

    def add(factor: Factor) -> None:
        """A variable with one value ties nothing together."""
        free = tuple(v for v in factor.variables if sizes[v] > 1)
        factor, number = Factor(free, factor.table.reshape([sizes[v] for v in free])), next(numbers)
        for v in free:
            holders[v][number] = factor

    def extent(group: Iterable[Factor]) -> int:
        return math.prod(sizes[v] for v in {v for factor in group for v in factor.variables})

    def priority(v: int) -> int:
        """The size of its bucket's table. Of a value with very many users it is not worked out each time."""
        return extent(holders[v].values()) if len(holders[v]) <= 32 else MAX_TABLE * len(holders[v])

    for factor in tables:
        add(factor)
    heap, buckets, is_least = sorted((priority(v), v) for v in holders), [], True
    while heap:
        rank, v = heapq.heappop(heap)
        if v not in holders or rank != priority(v):
            continue
        bucket = holders.pop(v)
        buckets.append((v, list(bucket.values())))
        groups: list[dict[int, None]] = []  # the variables of each part of the bucket
        parts: list[list[Factor]] = []
        for number, factor in bucket.items():
            for other in factor.variables:
                holders.get(other, {}).pop(number, None)
            if not groups or math.prod(sizes[u] for u in {*groups[-1], *factor.variables}) > MAX_TABLE:
                groups.append({})
                parts.append([])
            groups[-1] |= dict.fromkeys(factor.variables)
            parts[-1].append(factor)
        is_least &= len(parts) <= 1
        for variables, part in zip(map(sorted, groups), parts):
            spread = (f.table.reshape([sizes[u] if u in f.variables else 1 for u in variables]) for f in part)
            add(Factor(tuple(u for u in variables if u != v), np.min(sum(spread), variables.index(v))))
        for u in {u for group in groups for u in group} - {v}:
            heapq.heappush(heap, (priority(u), u))
    picks: dict[int, int] = {}
    for v, own in reversed(buckets):
        picks[v] = int(np.argmin(sum(f.table[tuple(picks.get(u, slice(None)) for u in f.variables)] for f in own)))
    return picks, is_least
