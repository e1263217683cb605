"""Checkpoints: places in a compiled program where values can be read or replaced."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.interpreters import ad

from eggjit.diagnostics import Diagnostic, EggjitError, error
from eggjit.ir import DTYPES
from eggjit.ir.types import type_of
from eggjit.transforms.primitives import define_primitive, marker_effects

EFFECTS = marker_effects(ordered=True)
Collection = str | EllipsisType | None


@dataclass(eq=False)
class Block:
    """An open `collect` or `inject`."""

    collection: Collection
    injects: bool
    values: dict[str, Any]
    problems: list[Diagnostic] = field(default_factory=list)


# For the whole process, since XLA calls back on threads of its own.
blocks: list[Block] = []
lock = threading.Lock()


def checkpoint(value: Any, key: str, collection: str | None = None) -> Any:
    """`value`, marked. In a pytree, each leaf's key ends with its path."""
    if not (isinstance(key, str) and isinstance(collection, str | None)):
        raise error("M001", "a checkpoint's key and collection are strings", 'write checkpoint(x, "name")')

    def marked(path: Any, leaf: Any) -> Any:
        if (kind := type_of(leaf := jnp.asarray(leaf))).dtype not in DTYPES:
            raise error("M001", f"a checkpoint cannot hold {kind}", "for a PRNG key, mark jax.random.key_data(key)")
        return checkpoint_p.bind(leaf, key=key + jax.tree_util.keystr(path), collection=collection, batched=0)

    return jax.tree.map_with_path(marked, value)


def collect(collection: Collection = None) -> contextlib.AbstractContextManager[dict[str, list[np.ndarray]]]:
    """Gives a dict that, after the block, lists each key's values in the order they ran. `...` is every collection."""
    return opened(Block(collection, False, {}))


def inject(
    values: Mapping[str, Sequence[Any]], collection: Collection = None
) -> contextlib.AbstractContextManager[Any]:
    """In the block, each hit of a key takes its next value. When they run out, the real value passes."""
    if not (isinstance(values, Mapping) and all(isinstance(items, list | tuple) for items in values.values())):
        raise error("M001", "`inject` takes a list of values for each key", 'write inject({"name": [value]})')
    return opened(Block(collection, True, {key: deque(map(np.array, items)) for key, items in values.items()}))


@contextlib.contextmanager
def opened(block: Block) -> Iterator[dict[str, Any]]:
    jax.effects_barrier()  # calls are asynchronous: earlier ones end before the block, and its own within it
    with lock:
        blocks.append(block)
    try:
        yield block.values
        jax.effects_barrier()
    finally:
        with lock:
            blocks.remove(block)
    if block.problems:
        raise EggjitError(*dict.fromkeys(block.problems))


def hit(x: np.ndarray, key: str, collection: str | None) -> np.ndarray:
    """Goes outward through the open blocks, as far as one that injects a value."""
    listeners = []
    for block in reversed(blocks):
        if block.collection not in (collection, ...):
            continue
        if not block.injects:
            listeners.append(block)
        elif block.values.get(key):
            x = replaced(x, block.values[key].popleft(), key, block.problems)
            break
    for block in listeners:
        block.values.setdefault(key, []).append(x.copy())
    return x


def replaced(x: np.ndarray, new: np.ndarray, key: str, problems: list[Diagnostic]) -> np.ndarray:
    """A misfit is reported when its block ends: an exception here would fail every later ordered call."""
    given, wanted = type_of(new).kind, type_of(x).kind
    fits = new.shape == x.shape and given in {"c": "biufc", "f": "biuf"}.get(wanted, "biu")
    if fits and (wanted in "fc" or np.array_equal(new.astype(x.dtype), new)):
        return new.astype(x.dtype)
    message = f"the checkpoint {key!r} holds {type_of(x)}, and was given {type_of(new)}"
    problems.append(Diagnostic("M005", message, "inject one value for each hit, as `collect` lists them"))
    return x


def on_host(x: Any, key: str, collection: str | None, batched: int) -> np.ndarray:
    """The first `batched` axes are batches, and each of their elements is a hit."""
    with lock:
        if not blocks:
            return x
        x = np.array(x)
        for index in np.ndindex(x.shape[:batched]):
            x[index] = hit(x[(*index, ...)], key, collection)
    return x


def staged(x: Any, **params: Any) -> Any:
    return io_callback(partial(on_host, **params), jax.ShapeDtypeStruct(x.shape, x.dtype), x, ordered=True)


def batch_rule(args: Sequence[Any], axes: Sequence[int], batched: int, **params: Any) -> tuple[Any, int]:
    return checkpoint_p.bind(jnp.moveaxis(args[0], axes[0], 0), batched=batched + 1, **params), 0


def transposed(cotangent: Any, _: Any, **params: Any) -> list[Any]:
    return [cotangent if isinstance(cotangent, ad.Zero) else checkpoint_p.bind(cotangent, **params)]


checkpoint_p = define_primitive("eggjit_checkpoint", staged, batch_rule)
checkpoint_p.def_effectful_abstract_eval(lambda x, **_: (x, EFFECTS))
ad.deflinear2(checkpoint_p, transposed)
