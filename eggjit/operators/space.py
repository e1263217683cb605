"""The configurations that an operator acts on."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from eggjit.diagnostics import error

MAX_SITES = 1 << 20
MAX_VALUE = 1 << 24  # float32 holds every integer up to here
MAX_ROWS = 1 << 20  # of one table


@dataclass(frozen=True, init=False)
class Space:
    """`size` sites, each of which holds one of `states`: evenly spaced integers."""

    size: int
    states: tuple[int, ...]

    def __init__(self, size: int, states: Iterable[int]):
        if not (isinstance(size, Integral) and 0 < size <= MAX_SITES):
            raise error("D001", f"a space cannot have {size!r:.40} sites", f"give an integer from 1 to {MAX_SITES:,}")
        values = np.asarray(states)
        is_whole = values.ndim == 1 and values.dtype.kind in "iuf" and (abs(values) <= MAX_VALUE).all()
        steps = np.diff(np.sort(values)) if is_whole and (values % 1 == 0).all() else np.zeros(1)
        if not (steps.size and steps[0] and (steps == steps[0]).all()):
            fix = "give two or more evenly spaced integers, such as (-1, 1) or range(4)"
            raise error("D001", f"a site cannot hold the states {states!r:.60}", fix)
        object.__setattr__(self, "size", int(size))
        object.__setattr__(self, "states", tuple(sorted(map(int, values))))

    @classmethod
    def of(cls, hilbert: Any) -> "Space":
        """The space of a NetKet Hilbert space, less any constraint."""
        if getattr(hilbert, "local_states", None) is None:
            raise error("D001", f"{hilbert!r:.60} has no `local_states`", "give a space whose sites are all alike")
        return cls(hilbert.size, np.asarray(hilbert.local_states))

    @property
    def low(self) -> int:
        return self.states[0]

    @property
    def high(self) -> int:
        return self.states[-1]

    @property
    def step(self) -> int:
        return self.states[1] - self.states[0]

    @property
    def sites(self) -> np.ndarray:
        return np.arange(self.size)

    @property
    def pairs(self) -> np.ndarray:
        """Each (i, j) with i < j."""
        check_rows(self.size * (self.size - 1) // 2)
        return np.transpose(np.triu_indices(self.size, 1))

    def table(self, rows: Any) -> np.ndarray:
        """Rows of sites, checked. A list of sites is a table with one column."""
        fix = "give a list of sites, or a list of rows of sites that all have one length"
        try:
            table = np.array(list(rows) if isinstance(rows, Iterable) and not hasattr(rows, "shape") else rows)
        except ValueError:
            raise error("D002", "the rows of the table differ in length", fix) from None
        if table.ndim not in (1, 2) or not len(table) or (table.size and table.dtype.kind not in "iu"):
            raise error("D002", f"{rows!r:.60} is no table of sites", fix)
        check_rows(len(table))
        table = table[:, None] if table.ndim == 1 else table
        if (outside := np.flatnonzero(((table < 0) | (table >= self.size)).any(1))).size:
            message = f"row {outside[0]} of the table, {table[outside[0]].tolist()}, names a site that is not there"
            raise error("D002", message, f"number the sites from 0 to {self.size - 1}")
        return table.astype(np.int32)


def check_rows(count: int) -> None:
    if count > MAX_ROWS:
        fix = "write fewer rows; a product has one for each pair of its factors' rows"
        raise error("D002", f"a table would have {count:,} rows, and the limit is {MAX_ROWS:,}", fix)
