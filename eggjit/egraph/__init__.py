"""Equality saturation. This is the only package that uses egglog."""

from eggjit.egraph.graph import EGraph
from eggjit.egraph.matcher import compiled
from eggjit.egraph.saturate import Budget, Saturation, Tally, saturate

__all__ = ["Budget", "EGraph", "Saturation", "Tally", "compiled", "saturate"]
