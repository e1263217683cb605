"""Memory spaces, for any target. docs/memory-spaces.md describes them.

forms.py and routes.py read what a target's `place` and `move` statements say, and solver.py chooses among them for
every kernel of every target. The other modules take a whole program through that solver, for a target that only plans.
"""

from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from eggjit.diagnostics import error
from eggjit.ir.layout import PIN


def pin(x: Any, space: str) -> Any:
    """`x`, held in this memory space of the target. It may be a pytree. Outside eggjit it is just `x`."""
    if not (isinstance(space, str) and space.isidentifier()):
        raise error("Y001", f"{space!r:.60} is not the name of a memory space", 'write it like `pin(x, "Mat")`')
    return jax.tree.map(lambda leaf: checkpoint_name(leaf, PIN + space), x)
