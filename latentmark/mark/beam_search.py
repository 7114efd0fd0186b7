"""Beam search through the tree code, on soft chips that are aligned and folded onto one period."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from latentmark.mark.code import NUM_SYMBOLS, Code
from latentmark.mark.significance import bound_suffix_log_p_values, check_reliability

BEAM_WIDTH = 48  # paths kept in each window
# A path survives if it is within BEAM_THRESHOLD_Z of its window's best path, or if it has SECOND_MESSAGE_MIN_RATIO
# of the best score, as the weaker message does in audio that was watermarked twice.
BEAM_THRESHOLD_Z = 2.0
SECOND_MESSAGE_MIN_RATIO = 0.75
MESSAGES_PER_WINDOW = 2

PRUNING_MARGIN_STD = 2.0  # standard deviations by which a partial path may trail the weakest watermark of interest
FINAL_PRUNING_MARGIN_Z = 1.0  # the margin of a complete path: the exact bound often needs less than the critical z
WINDOW_SORT_STRIDE = 100.0  # exceeds the range of z, since |z| <= sqrt(CHIPS_PER_PERIOD) = 31

_SYMBOL_BYTES = [bytes([symbol]) for symbol in range(NUM_SYMBOLS)]


@dataclass(frozen=True)
class DecodedMessage:
    """A complete path of the beam search.

    Attributes:
        alignment_index: The row of folded_chips that it was decoded from.
        message: The path's bytes, as a big-endian integer.
        log_p_value: The bound for this single hypothesis, before any multiple-testing correction.
        is_reliable: Whether every byte passed `check_reliability`.
    """

    alignment_index: int
    message: int
    log_p_value: float
    is_reliable: bool


def decode_messages(
    code: Code, folded_chips: np.ndarray, window_indices: np.ndarray, initial_scores: np.ndarray, min_z: np.ndarray
) -> list[DecodedMessage]:
    """Search all messages at every alignment. The alignments of one window share a beam.

    Pruning can only lower the best z-score, so the p-values remain upper bounds.

    Args:
        code: The code to decode.
        folded_chips: Shape (num_alignments, CHIPS_PER_PERIOD), with unit-norm rows.
        window_indices: Shape (num_alignments,). The window of each alignment.
        initial_scores: Shape (num_alignments,). Priors in units of z. They affect the ranking, but no p-value.
        min_z: Shape (num_windows,). The z-score of the weakest watermark to look for in each window.

    Returns:
        For each window in which a path survived, its best message, followed by the runner-up if that is reliable.
    """
    alignment_indices = np.arange(len(folded_chips))
    prefixes = [b""] * len(folded_chips)
    scores = initial_scores.astype(np.float32)
    for section_index, chip_indices in enumerate(code.interleaver_indices):
        # No byte precedes the pilot or the first data section, so all paths share their scrambling sequences.
        scrambling = code.generate_scrambling_sequences(section_index, prefixes if section_index > 1 else [b""])
        descrambled = folded_chips.take(chip_indices, axis=1).take(alignment_indices, axis=0) * scrambling
        if 1 <= section_index <= code.num_bytes:
            # The product uses torch, because NumPy's BLAS threads would compete with torch's for the CPU cores.
            extended_scores = (torch.from_numpy(descrambled) @ code.get_codeword_table(section_index).T).numpy()
            extensions = _SYMBOL_BYTES
        else:
            extended_scores = descrambled.sum(axis=1, keepdims=True)
            extensions = [b""]
        extended_scores += scores[:, None]

        min_scores = _compute_min_scores(min_z, decoded_fraction=(section_index + 1) / code.num_sections)
        path_indices, symbols = prune_beam(extended_scores, window_indices[alignment_indices], min_scores)
        if len(path_indices) == 0:
            return []
        alignment_indices = alignment_indices[path_indices]
        scores = extended_scores[path_indices, symbols]
        prefixes = [
            prefixes[path_index] + extensions[symbol]
            for path_index, symbol in zip(path_indices.tolist(), symbols.tolist(), strict=True)
        ]
    return _score_final_paths(code, folded_chips, window_indices, alignment_indices, prefixes)


def prune_beam(scores: np.ndarray, window_indices: np.ndarray, min_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Select at most BEAM_WIDTH path extensions in each window.

    Args:
        scores: Shape (num_paths, num_symbols). The z-score of each path extended by each symbol.
        window_indices: Shape (num_paths,). The window of each path.
        min_scores: Shape (num_windows,). The absolute pruning threshold of each window.

    Returns:
        path_indices and symbols, each of shape (num_selected,), sorted by window and then by descending score.
    """
    best_scores = scores.max(axis=1)
    beam_thresholds = np.minimum(best_scores - BEAM_THRESHOLD_Z, best_scores * SECOND_MESSAGE_MIN_RATIO)
    thresholds = min_scores.astype(np.float32)
    np.maximum.at(thresholds, window_indices, beam_thresholds)

    num_symbols = scores.shape[1]
    flat_indices = np.flatnonzero(scores >= thresholds[window_indices, None])
    candidate_windows = window_indices[flat_indices // num_symbols]
    order = np.argsort(candidate_windows * WINDOW_SORT_STRIDE - scores.ravel()[flat_indices])
    sorted_windows = candidate_windows[order]
    rank_in_window = np.arange(len(order)) - np.searchsorted(sorted_windows, sorted_windows)
    return np.divmod(flat_indices[order[rank_in_window < BEAM_WIDTH]], num_symbols)


def _compute_min_scores(min_z: np.ndarray, decoded_fraction: float) -> np.ndarray:
    """Compute the lowest plausible partial score of a path whose final score is min_z."""
    if decoded_fraction == 1:
        return min_z - FINAL_PRUNING_MARGIN_Z
    # Given its final value, the partial score is a Brownian bridge.
    bridge_std = math.sqrt(decoded_fraction * (1 - decoded_fraction))
    return min_z * decoded_fraction - PRUNING_MARGIN_STD * bridge_std


def _score_final_paths(
    code: Code,
    folded_chips: np.ndarray,
    window_indices: np.ndarray,
    alignment_indices: np.ndarray,
    payloads: list[bytes],
) -> list[DecodedMessage]:
    """Test the best distinct messages of each window. The paths are in the order that `prune_beam` returns."""
    finalists_by_window: defaultdict[int, dict[bytes, int]] = defaultdict(dict)
    path_windows = window_indices[alignment_indices].tolist()
    for window_index, payload, alignment_index in zip(path_windows, payloads, alignment_indices.tolist(), strict=True):
        finalists = finalists_by_window[window_index]
        if len(finalists) < MESSAGES_PER_WINDOW:
            finalists.setdefault(payload, alignment_index)

    messages: list[int] = []
    finalist_alignments: list[int] = []
    is_runner_up: list[bool] = []
    for finalists in finalists_by_window.values():
        for rank, (payload, alignment_index) in enumerate(finalists.items()):
            messages.append(int.from_bytes(payload, "big"))
            finalist_alignments.append(alignment_index)
            is_runner_up.append(rank > 0)

    sections_by_message = {message: code.encode_sections(message) for message in set(messages)}
    expected_sections = np.stack([sections_by_message[message] for message in messages])
    received_sections = folded_chips[finalist_alignments].take(code.interleaver_indices, axis=1)
    suffix_log_p_values = bound_suffix_log_p_values(received_sections * expected_sections, 1 + code.num_bytes)
    log_p_values = suffix_log_p_values[:, 0].tolist()
    is_reliable = check_reliability(suffix_log_p_values[:, 1:], np.array(is_runner_up)).tolist()
    return [
        DecodedMessage(finalist_alignments[index], message, log_p_values[index], is_reliable[index])
        for index, message in enumerate(messages)
        if is_reliable[index] or not is_runner_up[index]
    ]
