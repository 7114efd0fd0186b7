"""Measures a speech recognizer's word error rate with and without the watermark."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from latentmark.audio.resample import resample_to_mono
from latentmark.errors import LatentmarkError, get_first_line, require_extra
from latentmark.evaluation.adapters import LatentmarkAdapter
from latentmark.evaluation.dataset import AudioClip, sample_message
from latentmark.evaluation.intervals import estimate_mean
from latentmark.evaluation.progress import track_progress
from latentmark.evaluation.report import Report, format_table
from latentmark.media.paths import find_media_files
from latentmark.media.reader import open_audio_file
from latentmark.watermarker import Watermarker

DEFAULT_RECOGNIZER = "openai/whisper-base"
WHISPER_SAMPLE_RATE = 16_000
WHISPER_MAX_SECONDS = 30


class WhisperScorer:
    """Transcribes English speech, and counts word errors after Whisper's text normalization."""

    def __init__(self, source: str, device: torch.device) -> None:
        with require_extra("bench"):
            import jiwer
            from transformers import WhisperForConditionalGeneration, WhisperProcessor
        self._align_words = jiwer.process_words
        self._device = device
        try:
            self._processor: Any = WhisperProcessor.from_pretrained(source)
            self._model: Any = WhisperForConditionalGeneration.from_pretrained(source)
        except (OSError, ValueError) as error:
            raise LatentmarkError(f"the recognizer {source} could not be loaded ({get_first_line(error)})") from error
        self._model.to(device)

    def normalize_text(self, text: str) -> str:
        return self._processor.tokenizer.normalize(text)

    def count_word_errors(self, clips: Sequence[AudioClip], reference_text: str) -> list[int]:
        """Return the word-level edit distance between each clip's transcription and the normalized `reference_text`."""
        waveforms = [
            resample_to_mono(clip.waveform, clip.sample_rate, WHISPER_SAMPLE_RATE)[0].numpy() for clip in clips
        ]
        with torch.inference_mode():
            inputs = self._processor(
                waveforms, sampling_rate=WHISPER_SAMPLE_RATE, return_tensors="pt", return_attention_mask=True
            )
            tokens = self._model.generate(**inputs.to(self._device), language="en", task="transcribe")
        error_counts = []
        for text in self._processor.batch_decode(tokens, skip_special_tokens=True):
            alignment = self._align_words(reference_text, self.normalize_text(text))
            error_counts.append(alignment.substitutions + alignment.deletions + alignment.insertions)
        return error_counts


def measure_word_error_rate(
    watermarker: Watermarker, directory: Path, max_files: int | None, recognizer_source: str, rng: np.random.Generator
) -> Report:
    """Transcribe whole files, each with its own key and message. Files over WHISPER_MAX_SECONDS are skipped."""
    transcripts = _read_transcripts(directory)
    paths = [path for path in find_media_files(directory) if transcripts.get(path.stem, "").strip()]
    if not paths:
        raise LatentmarkError(f"no file in {directory} has a line `NAME WORDS` in a *.trans.txt file")
    scorer = WhisperScorer(recognizer_source, watermarker.device)
    adapter = LatentmarkAdapter(watermarker)

    counts = []
    path_indices = rng.permutation(len(paths))[:max_files]
    for clip_index, path_index in enumerate(track_progress(path_indices, "transcribing")):
        path = paths[path_index]
        with open_audio_file(path) as reader:
            original = AudioClip(reader.read_excerpt(0, WHISPER_MAX_SECONDS + 1), reader.sample_rate)
        if original.duration > WHISPER_MAX_SECONDS:
            continue
        watermarked = adapter.embed(original, sample_message(rng, adapter.bits), clip_index)
        reference_text = scorer.normalize_text(transcripts[path.stem])
        counts.append([len(reference_text.split()), *scorer.count_word_errors([original, watermarked], reference_text)])
    if not counts:
        raise LatentmarkError(f"every file is longer than {WHISPER_MAX_SECONDS} s")

    word_counts, original_errors, watermarked_errors = np.array(counts).T
    num_words = int(word_counts.sum())
    error_rates = {"original": original_errors.sum() / num_words, "marked": watermarked_errors.sum() / num_words}
    # Dividing by the mean word count makes the mean over files equal to the difference of the two rates.
    increase = estimate_mean(((watermarked_errors - original_errors) / word_counts.mean()).tolist())
    header = ["files", "words", "WER, %: original", "watermarked", "increase, points"]
    rate_cells = [f"{100 * error_rate:.2f}" for error_rate in error_rates.values()]
    row = [len(counts), num_words, *rate_cells, increase.format(scale=100, decimals=2)]
    return Report({"words": num_words, "error_rates": error_rates, "rise": increase}, [format_table(header, [row])])


def _read_transcripts(directory: Path) -> dict[str, str]:
    """Read LibriSpeech's transcript files, in which each line is a file's stem, a space and its text."""
    transcripts = {}
    for path in directory.rglob("*.trans.txt"):
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError) as error:
            raise LatentmarkError(f"{path} cannot be read as UTF-8 text: {error}") from error
        for line in lines:
            stem, _, text = line.partition(" ")
            transcripts[stem] = text
    return transcripts
