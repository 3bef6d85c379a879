"""The fuzzer's calls: drawn by Hypothesis, which favours edges, and a slice of its own seeds."""

import fuzz
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st


@pytest.mark.parametrize("part", range(8))
@pytest.mark.slow
def test_drawn_by_hypothesis(target, part):
    @seed(part)
    @settings(
        max_examples=100 if target.fast else 12,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(st.randoms(use_true_random=False))
    def check(rng):
        fuzz.check_call(fuzz.draw_call(rng, fuzz.most_elements_for([target])), [target])

    check()


@pytest.mark.parametrize("part", range(8))
def test_a_slice_of_the_fuzzer(target, part):
    for case in range(part, 2000 if target.fast else 64, 8):
        failure = fuzz.failure_of(case, [target])
        assert failure is None, failure
