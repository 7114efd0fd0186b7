from itertools import combinations, pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentmark.mark.change_points import find_change_point, find_max_subarray, find_viterbi_runs


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=20).filter(lambda values: max(values) >= 0))
def test_max_subarray_matches_exhaustive_search(values):
    start, end = find_max_subarray(np.array(values))
    expected = max(sum(values[low:high]) for low, high in combinations(range(len(values) + 1), 2))
    assert max(sum(values[start:end]), 0) == expected


@pytest.mark.parametrize(("values", "expected"), [([-1, 0, 2, 0, -1], (1, 4)), ([-1, -2], (1, 2))])
def test_max_subarray_includes_zeros_and_is_never_empty(values, expected):
    assert find_max_subarray(np.array(values)) == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [([5, 5, -15, 30], 2), ([5, 5, -13, 30], 4), ([5, -1, -1], 3), ([5, -2, -2], 1), ([], 0)],
    ids=["alarm", "dip", "small drop at edge", "large drop at edge", "empty"],
)
def test_change_point(values, expected):
    assert find_change_point(np.array(values, float)) == expected


@given(st.integers(0, 2**32), st.floats(0.1, 3))
def test_viterbi_path_matches_exhaustive_search(seed, switch_penalty):
    scores = np.random.default_rng(seed).standard_normal((5, 3))

    def score_path(states):
        num_switches = sum(previous != state for previous, state in pairwise(states))
        return scores[range(5), states].sum() - switch_penalty * num_switches

    path = [state for state, start, end in find_viterbi_runs(scores, switch_penalty) for _ in range(start, end)]
    assert tuple(path) == max(product(range(3), repeat=5), key=score_path)
