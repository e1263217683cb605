"""Transforms from Program to Program, and markers for traced functions. docs/transforms.md describes them."""

from eggjit.tags import tag, tagged
from eggjit.transforms.checkpoints import checkpoint, collect, inject
from eggjit.transforms.custom_ops import custom
from eggjit.transforms.host_calls import levels, memoize, schedule
from eggjit.transforms.retraced import batch, dce, pullback, pushforward
from eggjit.transforms.statics import fold, specialize
from eggjit.transforms.stepping import walk
from eggjit.transforms.weights import factor, weighted

__all__ = [
    "batch",
    "checkpoint",
    "collect",
    "custom",
    "dce",
    "factor",
    "fold",
    "inject",
    "levels",
    "memoize",
    "pullback",
    "pushforward",
    "schedule",
    "specialize",
    "tag",
    "tagged",
    "walk",
    "weighted",
]
