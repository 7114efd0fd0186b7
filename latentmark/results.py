"""The results of detection."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Segment:
    """A time interval of the audio that carries one watermark.

    Segments overlap only where the audio carries several watermarks at once, in one channel or in
    different channels or tracks.

    Attributes:
        start: Start time, in seconds.
        end: End time, in seconds.
        message: The decoded message, or `None` unless every bit is reliable.
        bits: The payload size: 16, 32 or 64.
        key_name: The name of the matching key, if `keys` was passed.
        p_value: As in `Detection`, for this segment. It is corrected for the whole search too.
    """

    start: float
    end: float
    message: int | None
    bits: int
    key_name: str | None
    p_value: float


@dataclass(frozen=True)
class Detection:
    """The result of `detect` for one clip or file.

    If the audio has several watermarks, `message`, `best_guess`, `bits` and `key_name` describe the
    strongest: the one with the largest log-likelihood ratio, summed over its segments.

    Attributes:
        detected: Whether `p_value` is at most the false-positive rate.
        p_value: An upper bound on the probability that audio made without the key scores this high
            anywhere. For DeltaMark and NeuMark it is an estimate from their calibration.
        message: The decoded message, or `None` unless a watermark was detected and every bit is reliable.
        best_guess: The most likely message, however weak the evidence. Use it only to measure bit accuracy.
        bits: The payload size of `best_guess`: 16, 32 or 64.
        key_name: The name of the detected key, if `keys` was passed.
        segments: Every watermarked interval, sorted by start time.
    """

    detected: bool
    p_value: float
    message: int | None
    best_guess: int
    bits: int
    key_name: str | None
    segments: tuple[Segment, ...]
