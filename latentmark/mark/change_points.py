"""Change-point algorithms on sequences of log-likelihood ratios."""

import numpy as np

CUSUM_THRESHOLD = 14.0  # nats by which the cumulative log-likelihood ratio must fall for a watermark to have ended
# A watermark extends to the end of the sequence if it peaks fewer than EDGE_SNAP_SLOTS before that, and falls by less
# than EDGE_SNAP_MAX_DROP nats after the peak.
EDGE_SNAP_SLOTS = 12
EDGE_SNAP_MAX_DROP = CUSUM_THRESHOLD / 4


def find_max_subarray(values: np.ndarray) -> tuple[int, int]:
    """Return the start and the exclusive end of the contiguous subarray with the largest sum.

    Zeros at either end of the subarray are included in it. It is never empty: if every value is negative,
    it is the last value.
    """
    prefix_sums = _compute_prefix_sums(values)
    best_sums_by_end = prefix_sums - np.minimum.accumulate(prefix_sums)
    end = len(values) - int(best_sums_by_end[::-1].argmax())
    return int(prefix_sums[:end].argmin()), end


def find_change_point(log_likelihood_ratios: np.ndarray) -> int:
    """Return how many leading slots carry the watermark, by a CUSUM test that starts inside the watermark."""
    num_slots = len(log_likelihood_ratios)
    prefix_sums = _compute_prefix_sums(log_likelihood_ratios)
    drops = np.maximum.accumulate(prefix_sums) - prefix_sums
    alarm_indices = np.flatnonzero(drops > CUSUM_THRESHOLD)
    if len(alarm_indices) > 0:
        return int(prefix_sums[: alarm_indices[0]].argmax())
    peak_index = int(prefix_sums.argmax())
    if drops[-1] < EDGE_SNAP_MAX_DROP and num_slots - peak_index < EDGE_SNAP_SLOTS:
        return num_slots
    return peak_index


def find_viterbi_runs(scores: np.ndarray, switch_penalty: float) -> list[tuple[int, int, int]]:
    """Find the state sequence that maximizes the total score minus switch_penalty for each change of state.

    Args:
        scores: Shape (num_steps, num_states).
        switch_penalty: In the units of scores.

    Returns:
        The (state, start, end) of each run of one state, in time order. The runs cover every step.
    """
    num_steps, num_states = scores.shape
    totals = np.zeros(num_states)
    best_previous_states = np.empty(num_steps, int)
    is_entered = np.empty((num_steps, num_states), bool)
    for step, step_scores in enumerate(scores):
        best_previous_states[step] = totals.argmax()
        total_after_switch = totals[best_previous_states[step]] - switch_penalty
        is_entered[step] = totals < total_after_switch
        totals = np.maximum(totals, total_after_switch) + step_scores

    runs = []
    state = int(totals.argmax())
    end = num_steps
    for step in range(num_steps - 1, -1, -1):
        if step == 0 or is_entered[step, state]:
            runs.append((state, step, end))
            state = int(best_previous_states[step])
            end = step
    return runs[::-1]


def _compute_prefix_sums(values: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], values.cumsum()])
