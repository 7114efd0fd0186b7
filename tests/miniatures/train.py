"""Trains a miniature codec for the tests: `python tests/miniatures/train.py encodec|speechtokenizer [DIRECTORY...]`.

A miniature is its library's real class with a small configuration, saved in its publisher's file layout. With a short
hop length and a few minutes of training, it roughly reconstructs the waveform, at many times the real bitrate.
"""

import json
import sys
from pathlib import Path

import full_size
import numpy as np
import torch
from torch import nn
from tqdm import trange

from latentmark import samples
from latentmark.media.dataset import RandomCropDataset

NUM_CLIPS = 700
CLIP_SECONDS = 2
NUM_STEPS = 3000
BATCH_SIZE = 12
CROP_SECONDS = 0.08
RELATIVE_QUANTIZATION_NOISE = 0.1  # Gaussian noise on the latents takes the place of the quantizer in training
NUM_LOSS_BANDS = 16
LOSS_FLOOR = 0.003
BROADBAND_LOSS_WEIGHT = 0.3
NUM_KMEANS_CLIPS = 80
NUM_KMEANS_ITERATIONS = 15

ENCODEC_CONFIG = {
    "num_filters": 10,
    "upsampling_ratios": [6, 4, 4],
    "hidden_size": 64,
    "num_lstm_layers": 1,
    "codebook_size": 128,
    "target_bandwidths": [80.0],  # determines the number of codebooks
}
SPEECHTOKENIZER_CONFIG = full_size.SPEECHTOKENIZER_CONFIG | {
    "n_filters": 10,
    "strides": [4, 4, 4],
    "dimension": 64,
    "semantic_dimension": 48,
    "lstm_layers": 1,
    "codebook_size": 256,
    "n_q": 16,
}


def create_model(name):
    """Return the model, its sample rate and its codebook modules."""
    if name == "encodec":
        from transformers import EncodecConfig, EncodecModel

        model = EncodecModel(EncodecConfig(**ENCODEC_CONFIG))
        return model, model.config.sampling_rate, [layer.codebook for layer in model.quantizer.layers]
    from latentmark.codecs._speechtokenizer import SpeechTokenizer

    model = SpeechTokenizer(SPEECHTOKENIZER_CONFIG)
    return model, model.sample_rate, [layer._codebook for layer in model.quantizer.vq.layers]


def draw_clips(data_directories, sample_rate, rng):
    """Return (NUM_CLIPS, num_samples) speech at random speeds and levels."""
    dataset = RandomCropDataset([samples.FITTING, *map(Path, data_directories)], sample_rate)
    clips = torch.stack(
        [dataset.sample_crop(rng, CLIP_SECONDS * sample_rate, rng.uniform(0.85, 1.15)) for _ in range(NUM_CLIPS)]
    )
    return clips * (torch.empty(NUM_CLIPS, 1).uniform_(0.04, 0.1) / clips.std(1, keepdim=True))


def compute_band_power(audio):
    spectrum = torch.fft.rfft(audio * torch.hann_window(audio.shape[1]))[:, 1:]
    return spectrum.abs().square().mean(0).view(NUM_LOSS_BANDS, -1).sum(1)


def compute_reconstruction_loss(audio, decoded):
    """Return the log noise-to-signal ratio, averaged over bands so that quiet bands count too."""
    error_power = compute_band_power(decoded - audio)
    signal_power = compute_band_power(audio)
    band_loss = (error_power / (signal_power + LOSS_FLOOR * signal_power.mean()) + LOSS_FLOOR).log().mean()
    return band_loss + BROADBAND_LOSS_WEIGHT * (error_power.sum() / signal_power.sum()).log()


@torch.no_grad()
def initialize_from_data(model, audio):
    """Normalize each convolution's output scale. With its library's initialization, the model does not converge."""
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv1d | nn.ConvTranspose1d)]
    output_stds = []
    for convolution in convolutions:
        bias, magnitude, direction = convolution.parameters()  # it has weight normalization
        bias.zero_()
        direction.normal_(0, 0.2)
        with convolution.register_forward_hook(lambda module, inputs, output: output_stds.append(output.std())):
            model.decoder(model.encoder(audio))
        target_std = 0.01 if convolution is convolutions[-1] else 0.1
        magnitude *= target_std / output_stds[-1]


def train_autoencoder(model, clips, sample_rate, rng):
    parameters = [*model.encoder.parameters(), *model.decoder.parameters()]
    # Muon takes only matrices. These views share the memory of the convolution kernels.
    kernel_matrices = {
        parameter: nn.Parameter(parameter.data.flatten(1))
        for parameter in parameters
        if parameter.ndim == 3 and parameter[0].numel() > 1
    }
    optimizers = [
        torch.optim.Muon(kernel_matrices.values(), lr=0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([parameter for parameter in parameters if parameter not in kernel_matrices], lr=5e-4),
    ]
    schedulers = [torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, NUM_STEPS) for optimizer in optimizers]
    crop_length = round(CROP_SECONDS * sample_rate)
    progress_bar = trange(NUM_STEPS, mininterval=10)
    for _ in progress_bar:
        start_sample = rng.integers(clips.shape[1] - crop_length)
        audio = clips[rng.integers(len(clips), size=BATCH_SIZE), start_sample : start_sample + crop_length]
        latents = model.encoder(audio[:, None])
        noise = RELATIVE_QUANTIZATION_NOISE * latents.std(1, keepdim=True) * torch.randn_like(latents)
        loss = compute_reconstruction_loss(audio, model.decoder(latents + noise)[:, 0])

        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        for kernel, matrix in kernel_matrices.items():
            matrix.grad = kernel.grad.flatten(1)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        progress_bar.set_postfix(loss=loss.item(), refresh=False)


@torch.no_grad()
def fit_codebooks(model, codebooks, clips):
    """Run residual k-means on the latents of `clips`."""
    residual = torch.cat([model.encoder(batch[:, None]).mT.flatten(0, 1) for batch in clips.split(10)])
    for codebook in codebooks:
        centroids = residual[torch.randperm(len(residual))[: len(codebook.embed)]]
        for _ in range(NUM_KMEANS_ITERATIONS):
            assignments = torch.cdist(residual, centroids).argmin(1)
            centroids = centroids.index_reduce(0, assignments, residual, "mean", include_self=False)
        residual = residual - centroids[assignments]
        codebook.embed.copy_(centroids)
        codebook.inited.fill_(1)


def save_model(name, model, directory):
    if name == "encodec":
        model.half().save_pretrained(directory)
        return
    directory /= "speechtokenizer_hubert_avg"
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(SPEECHTOKENIZER_CONFIG, indent=2) + "\n")
    torch.save(model.half().state_dict(), directory / "SpeechTokenizer.pt")


def main(name, *data_directories):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model, sample_rate, codebooks = create_model(name)
    clips = draw_clips(data_directories, sample_rate, rng)
    initialize_from_data(model, clips[:8, None, :sample_rate])
    train_autoencoder(model, clips, sample_rate, rng)
    fit_codebooks(model, codebooks, clips[:NUM_KMEANS_CLIPS])
    save_model(name, model, Path(__file__).with_name(name))


if __name__ == "__main__":
    main(*sys.argv[1:])
