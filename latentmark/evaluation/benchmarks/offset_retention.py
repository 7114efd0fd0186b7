"""DeltaMark's Table 6: how much of a latent offset survives a codec pass, beside three controls of equal norm."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from latentmark.audio.resample import resample_to_mono
from latentmark.codecs import Codec
from latentmark.evaluation.dataset import AudioClip, sample_message
from latentmark.evaluation.intervals import estimate_mean
from latentmark.evaluation.progress import track_progress
from latentmark.evaluation.report import Report, format_table
from latentmark.utils.torch_context import inference_context
from latentmark.watermarker import Watermarker


def measure_offset_retention(watermarker: Watermarker, clips: Sequence[AudioClip], rng: np.random.Generator) -> Report:
    """Project the change in the re-encoded latents onto the offset. The ratio is 1 if the whole offset survives."""
    codec = watermarker.codec
    ratios_by_offset = defaultdict(list)
    with inference_context(watermarker.device):
        for clip in track_progress(clips, "offsets"):
            waveform = resample_to_mono(clip.waveform, clip.sample_rate, codec.sample_rate).to(codec.device)
            latents = codec.encode(codec.pad_to_frames(waveform * codec.compute_level_gain(waveform))).latents
            message = sample_message(rng, watermarker.bits)
            learned_offset = watermarker.mark_latents(torch.zeros_like(latents), message=message)
            reference_latents = _reencode_latents(codec, latents)
            for name, offset in _create_offsets(learned_offset, rng).items():
                difference = _reencode_latents(codec, latents + offset) - reference_latents
                ratios_by_offset[name].append(((difference * offset).sum() / offset.square().sum()).item())

    estimates = {name: estimate_mean(ratios) for name, ratios in ratios_by_offset.items()}
    rows = [[name, estimate.format(decimals=3)] for name, estimate in estimates.items()]
    blocks = [
        f"{len(clips)} clips, after {codec.repository.name} with {codec.num_codebooks} codebooks, with 95% intervals.",
        format_table(["offset", "projection ratio"], rows),
    ]
    return Report({"projection_ratios": estimates}, blocks)


def _reencode_latents(codec: Codec, latents: Tensor) -> Tensor:
    """Decode (batch_size, latent_dim, num_frames), pass the audio through the codec, and encode it again."""
    return codec.encode(codec.round_trip(codec.decode(latents), codec.num_codebooks)).latents


def _create_offsets(learned_offset: Tensor, rng: np.random.Generator) -> dict[str, Tensor]:
    """Return the learned offset, of shape (1, latent_dim, num_frames), and the controls."""
    _, latent_dim, num_frames = learned_offset.shape
    noise = learned_offset.new_tensor(rng.standard_normal(learned_offset.shape))
    return {
        "learned": learned_offset,
        "shuffled in time": learned_offset[:, :, rng.permutation(num_frames)],
        "shuffled across channels": learned_offset[:, rng.permutation(latent_dim)],
        "Gaussian": noise * learned_offset.norm() / noise.norm(),
    }
