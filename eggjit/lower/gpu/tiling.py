"""How a launch's work is shared out among blocks and threads."""

from typing import NamedTuple

from eggjit.lower.gpu.launches import Launch
from eggjit.lower.kernel import Axis, points

THREADS = 128  # in a warpgroup
WARP = 32


class Tiling(NamedTuple):
    rows: int  # in a warpgroup's tile
    columns: int
    lanes: int = 4  # threads that share a row
    vector: int = 2  # neighbouring elements that a thread holds
    down: int = 0  # 1 if those lie down the rows
    split: int = 1  # blocks that share each reduction
    repeat: int = 1  # tiles of rows that a block takes in turn
    groups: int = 1  # warpgroups in a block, which share the operands of contractions
    stages: int = 0  # tiles of each such operand in flight; 0 without tensor cores

    @property
    def unit(self) -> int:
        """The narrowest tile."""
        return 8 if self.stages else self.lanes * (1 if self.down else self.vector)

    def width(self, axis: Axis, launch: Launch) -> int:
        unit = 32 if self.stages else self.unit
        return ceil_div(axis.size, unit) * unit if axis.size <= self.columns or axis in launch.whole else self.columns

    def row_blocks(self, launch: Launch) -> int:
        return ceil_div(launch.row.size, self.rows * self.groups * self.repeat)

    def blocks(self, launch: Launch) -> int:
        return points(launch.batch) * self.row_blocks(launch) * self.split


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
