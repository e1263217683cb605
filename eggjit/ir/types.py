"""Array types."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np

Shape = tuple[int, ...]

DTYPES: dict[str, np.dtype[Any]] = {
    "bool": np.dtype(bool),
    **{f"{name[0]}{bits}": np.dtype(f"{name}{bits}") for name in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"c{bits}": np.dtype(f"complex{bits}") for bits in (64, 128)},
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
KINDS = {name: "f" if name == "bf16" else dtype.kind for name, dtype in DTYPES.items()}


class Type(NamedTuple):
    """An array, or the `parts` that an op with several results gives.

    A dtype outside DTYPES (a PRNG key, say) goes by JAX's name for it, and only passes through.
    """

    shape: Shape
    dtype: str
    parts: tuple["Type", ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> str:
        """NumPy's letter: b, i, u, f or c. "?" for a type that passes through."""
        return KINDS.get(self.dtype, "?")

    @property
    def bytes(self) -> int:
        if self.dtype == "tuple":
            return sum(part.bytes for part in self.parts)
        return self.size * (DTYPES[self.dtype].itemsize if self.dtype in DTYPES else 8)

    def __str__(self) -> str:
        if self.dtype == "tuple":
            return f"tuple[{', '.join(map(str, self.parts)) or '()'}]"
        name = self.dtype if self.dtype in DTYPES else repr(self.dtype)
        return f"{name}[{', '.join(map(str, self.shape))}]" if self.shape else name


def tuple_of(*parts: Type) -> Type:
    return Type((), "tuple", parts)


def type_of(array: Any) -> Type:
    return Type(tuple(array.shape), DTYPE_NAMES.get(array.dtype) or str(array.dtype))


def enough_bits(types: Iterable[Type]) -> Any:
    """A context in which JAX does not narrow these types."""
    wide = any(part.dtype in ("i64", "u64", "f64", "c128") for t in types for part in (t, *t.parts))
    return jax.enable_x64() if wide and not jax.enable_x64.value else contextlib.nullcontext()


def widened(x: np.ndarray) -> np.ndarray:
    """Floats in 64 bits, so that the interpreter rounds each op once."""
    return x.astype({"f": np.float64, "c": np.complex128}.get(type_of(x).kind, x.dtype))


def scalar(value: Any, dtype: str) -> Any:
    """`value` as `dtype` holds it, as a Python number."""
    with np.errstate(all="ignore"):
        return widened(np.asarray(value).astype(DTYPES[dtype])).item()


def extremes(dtype: str) -> tuple[Any, Any]:
    """The least and the greatest value."""
    if KINDS[dtype] in "iu":
        return int(np.iinfo(DTYPES[dtype]).min), int(np.iinfo(DTYPES[dtype]).max)
    return (False, True) if dtype == "bool" else (-math.inf, math.inf)
