"""Index notation, as in "ab,bc->ac". A precision may follow after a space."""

import re
import string
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from eggjit.ir.op import Nest, require
from eggjit.ir.types import Shape

LETTERS = string.ascii_letters
PRECISIONS = ("", "high", "highest")


class Spec(NamedTuple):
    """In a gather or a scatter, the digit k marks an axis that the k-th index operand addresses."""

    inputs: tuple[str, ...]
    output: str
    precision: str = ""

    @property
    def summed(self) -> str:
        return unique(label for labels in self.inputs for label in labels if label not in self.output)

    @property
    def contracts(self) -> bool:
        """Whether it sums over products, which is when a device may use a lower precision."""
        return len(self.inputs) > 1 and bool(self.summed)

    def sizes(self, shapes: Sequence[Shape]) -> dict[str, int]:
        require(len(shapes) == len(self.inputs), f'"{self}" names {len(self.inputs)} operands, not {len(shapes)}')
        sizes: dict[str, int] = {}
        for labels, shape in zip(self.inputs, shapes):
            require(len(labels) == len(shape), f'"{labels}" does not fit the shape {shape}')
            for label, size in zip(labels, shape):
                require(sizes.setdefault(label, size) == size, f"`{label}` is both {sizes[label]} and {size} long")
        require(len({*self.output} & {*sizes}) == len(self.output), "each output label must be new and in an input")
        return sizes

    def nest(self, shapes: Sequence[Shape]) -> Nest:
        sizes = self.sizes(shapes)
        loops = self.output + "".join(filter(str.isalpha, self.summed))
        loop = lambda label: ~(int(label) + 1) if label.isdigit() else loops.index(label)
        reads = tuple(tuple(map(loop, labels)) for labels in self.inputs)
        return Nest(tuple(sizes[label] for label in loops), len(self.output), reads)

    def canonical(self) -> str:
        """The text, with labels in order of first appearance."""
        labels = "".join(filter(str.isalpha, unique("".join(self.inputs))))
        table = str.maketrans(labels, LETTERS[: len(labels)])
        inputs = tuple(labels.translate(table) for labels in self.inputs)
        return str(Spec(inputs, self.output.translate(table), self.precision if self.contracts else ""))

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{self.output} {self.precision}".rstrip()


def unique(labels: Iterable[str]) -> str:
    return "".join(dict.fromkeys(labels))


@lru_cache(maxsize=1 << 14)
def parse_spec(text: str) -> Spec:
    found = re.fullmatch(r"([a-zA-Z0-9,]*)->([a-zA-Z]*)(?: (high|highest))?", text)
    require(found, f'{text!r:.60} is not index notation, such as "ab,bc->ac"')
    assert found
    return Spec(tuple(found[1].split(",")), found[2], found[3] or "")


@lru_cache(maxsize=1 << 14)
def permuted(text: str, order: tuple[int, ...]) -> str:
    spec = parse_spec(text)
    return spec._replace(inputs=tuple(spec.inputs[k] for k in order)).canonical()


def matmul_spec(left_rank: int, right_rank: int) -> Spec | None:
    """What `@` means at these ranks. None where it would broadcast one batch over another."""
    if not left_rank or not right_rank or (min(left_rank, right_rank) > 2 and left_rank != right_rank):
        return None
    batch = LETTERS[3 : 1 + max(left_rank, right_rank)]
    left = (batch + "ab")[-left_rank:]
    right = (batch + "bc")[-right_rank:] if right_rank > 1 else "b"
    return Spec((left, right), batch + "a" * (left_rank > 1) + "c" * (right_rank > 1))
