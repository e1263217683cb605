"""Every shipped rule and fact keeps what it claims."""

import pytest

from eggjit.check import check_rules
from eggjit.rules import load_rules

NAMES = list(dict.fromkeys(rule.name for rule in load_rules().rules if rule.kind != "place"))


def assert_passes(name, **options):
    (verdict,) = check_rules(names=[name], **options)
    assert verdict.passed, f"{name} is {verdict.status}:\n{verdict.counterexample or verdict.detail}"


@pytest.mark.parametrize("name", NAMES)
def test_briefly(name):
    assert_passes(name, examples=30)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_at_length(name):
    assert_passes(name, examples=500, seed=1, proofs=False)
