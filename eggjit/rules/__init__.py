"""The rule language, and the shipped rule files."""

from eggjit.rules.loader import load_rules
from eggjit.rules.rule import Rule, RuleSet

__all__ = ["Rule", "RuleSet", "load_rules"]
