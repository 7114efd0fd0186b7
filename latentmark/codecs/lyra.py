"""Google's Lyra v2, from a directory that contains its three TFLite models."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from latentmark.audio.resample import pad_or_trim
from latentmark.errors import LatentmarkError, require_extra

MODEL_FILENAMES = ("soundstream_encoder.tflite", "quantizer.tflite", "lyragan.tflite")
NUM_CODEBOOKS_BY_KBPS = {3.2: 16, 6.0: 30, 9.2: 46}
HOP_LENGTH = 320
UNUSED_CODE = -1


class Lyra:
    sample_rate = 16_000

    def __init__(self, directory: Path) -> None:
        if missing_filenames := [name for name in MODEL_FILENAMES if not (directory / name).is_file()]:
            raise LatentmarkError(f"{directory} does not contain Lyra's {', '.join(missing_filenames)}")
        self.directory = directory

    def round_trip(self, audio: Tensor, kbps: float) -> Tensor:
        """Encode and decode (batch_size, num_samples) audio. Lyra's algorithmic delay is not compensated."""
        if kbps not in NUM_CODEBOOKS_BY_KBPS:
            raise LatentmarkError(f"lyra's kbps must be 3.2, 6 or 9.2, not {kbps:g}")
        num_samples = audio.shape[1]
        padded = pad_or_trim(audio, math.ceil(num_samples / HOP_LENGTH) * HOP_LENGTH).numpy(force=True)
        decoded = np.stack([self._round_trip_clip(waveform, NUM_CODEBOOKS_BY_KBPS[kbps]) for waveform in padded])
        return torch.from_numpy(decoded[:, :num_samples]).to(audio.device)

    def _round_trip_clip(self, waveform: np.ndarray, num_codebooks: int) -> np.ndarray:
        with require_extra("lyra"):
            from ai_edge_litert.interpreter import Interpreter
        # The models keep state between frames, so each clip needs new interpreters.
        encoder, quantizer, decoder = (Interpreter(str(self.directory / name)) for name in MODEL_FILENAMES)
        encode = encoder.get_signature_runner()
        quantize = quantizer.get_signature_runner("encode")
        dequantize = quantizer.get_signature_runner("decode")
        decode = decoder.get_signature_runner()

        decoded_frames = []
        for frame in waveform.reshape(-1, 1, HOP_LENGTH):
            latents = encode(input_audio=frame)["output_0"]
            codes = quantize(input_frames=latents, num_quantizers=np.array(num_codebooks, np.int32))["output_0"]
            codes[num_codebooks:] = UNUSED_CODE
            quantized_latents = dequantize(encoding_indices=codes)["output_0"]
            decoded_frames.append(decode(input_audio=quantized_latents)["output_0"].ravel())
        return np.concatenate(decoded_frames)
