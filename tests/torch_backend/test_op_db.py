"""A seeded slice of PyTorch's own operator tests. `python -m benchmarks pytorch op-db` runs them all."""

import random

import pytest

from tests.support import op_db

SEED, OPERATORS = 0, 24


@pytest.mark.filterwarnings("ignore")
def test_a_slice_of_pytorchs_operator_tests():
    pytest.importorskip("expecttest")
    chosen = random.Random(SEED).sample(op_db.operators(), OPERATORS)
    outcomes = [outcome for op in chosen for outcome in op_db.outcomes(op, SEED, "cpu")]
    assert [each for each in outcomes if each.verdict in ("wrong", "crashes")] == []
    assert sum(each.verdict == "right" for each in outcomes) > len(outcomes) / 2
