"""Tests whether the output of a stream is readable, without keeping all of it."""

from collections.abc import Callable

from torch import Tensor

from latentmark.audio.overlap import OverlapBuffer
from latentmark.audio.stft import FRAME_RATE
from latentmark.embedding.base import BlockEmbedder
from latentmark.mark.accumulator import CHUNK_FRAMES, CHUNK_OVERLAP_FRAMES
from latentmark.results import Detection

SCREENING_INTERVAL_SECONDS = 6


class StreamReadback:
    """Determines in constant memory whether detection of a stream's whole output would return its message.

    It buffers the output until the embedder finds it clearly readable. Failing that, it runs the detector on the
    same overlapping chunks into which the detector divides a long recording.
    """

    def __init__(
        self,
        detect: Callable[[Tensor], Detection],
        sample_rate: int,
        message: int,
        bits: int,
        false_positive_rate: float,
    ) -> None:
        """`detect` takes audio of shape (1, num_channels, num_samples), and uses `false_positive_rate`."""
        self._detect = detect
        self._sample_rate = sample_rate
        self._payload = (message, bits)
        self._false_positive_rate = false_positive_rate
        self._output = OverlapBuffer()
        self._next_screening_sample = SCREENING_INTERVAL_SECONDS * sample_rate
        self._is_settled = False
        self._num_chunks = 0
        self._strongest_detection: Detection | None = None

    def add_output(self, output: Tensor, embedder: BlockEmbedder) -> None:
        """Consume the next (1, num_channels, num_samples) output of `embedder`."""
        if self._is_settled:
            return
        self._output.append(output.clone())
        if self._output.end >= self._next_screening_sample:
            self._next_screening_sample = self._output.end + SCREENING_INTERVAL_SECONDS * self._sample_rate
            if embedder.is_clearly_readable(0):
                self._is_settled = True
                self.release_output()
                return
        chunk_length = CHUNK_FRAMES * self._sample_rate // FRAME_RATE
        stride = (CHUNK_FRAMES - CHUNK_OVERLAP_FRAMES) * self._sample_rate // FRAME_RATE
        for _, chunk in self._output.pop_windows(chunk_length, stride):
            self._strongest_detection = self._select_strongest(self._detect(chunk))
            self._num_chunks += 1

    def release_output(self) -> None:
        self._output = OverlapBuffer()

    def is_readable(self, embedder: BlockEmbedder) -> bool:
        """Test all output so far, which must not be empty."""
        if self._is_settled or embedder.is_clearly_readable(0):
            return True
        detection = self._select_strongest(self._detect(self._output.read()))
        corrected_p_value = detection.p_value * (self._num_chunks + 1)  # Bonferroni, as in the detector
        return (detection.message, detection.bits) == self._payload and corrected_p_value <= self._false_positive_rate

    def _select_strongest(self, detection: Detection) -> Detection:
        """Return the stronger of `detection` and the strongest of the earlier chunks."""
        earlier = self._strongest_detection
        return detection if earlier is None or detection.p_value < earlier.p_value else earlier
