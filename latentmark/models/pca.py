"""Principal component analysis of a codec's latents. Small networks converge far faster in this basis."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VARIANCE_FLOOR = 0.02  # times the mean variance is added to each component's, which bounds the gain of whitening


class PCA(nn.Module):
    """The `rank` components of largest variance. The projection is lossless if `rank` is at least `latent_dim`.

    Attributes:
        mean: Shape (latent_dim,).
        components: Shape (rank, latent_dim). Rows beyond `latent_dim` are zero.
        stds: Shape (rank,). The standard deviation along each component, including VARIANCE_FLOOR.
    """

    mean: Tensor
    components: Tensor
    stds: Tensor

    def __init__(self, latent_dim: int, rank: int) -> None:
        super().__init__()
        self.rank = rank
        self.register_buffer("mean", torch.ones(latent_dim, dtype=torch.float32))
        self.register_buffer("components", torch.ones(rank, latent_dim, dtype=torch.float32))
        self.register_buffer("stds", torch.ones(rank, dtype=torch.float32))

    @property
    def rms_std(self) -> Tensor:
        """The root mean square of `stds`: the scale of the latents."""
        return self.stds.square().mean().sqrt()

    def fit(self, latents: Tensor) -> None:
        """Set the buffers from latents of shape (num_frames, latent_dim)."""
        self.mean.copy_(latents.mean(0))
        variances, eigenvectors = torch.linalg.eigh(latents.T.cpu().double().cov())  # in ascending order
        padding = self.rank - len(variances)  # negative padding drops the smallest components
        self.components.copy_(F.pad(eigenvectors.T.flip(0), (0, 0, 0, padding)))
        self.stds.copy_((F.pad(variances.flip(0), (0, padding)) + VARIANCE_FLOOR * variances.mean()).sqrt())

    def whiten(self, latents: Tensor) -> Tensor:
        """Map (..., latent_dim, num_frames) latents to (..., num_frames, rank), with zero mean and unit variance."""
        return (latents.mT - self.mean) @ self.components.T / self.stds

    def unproject(self, coefficients: Tensor) -> Tensor:
        """Map (..., num_frames, rank) coefficients to an offset of shape (..., latent_dim, num_frames)."""
        return (coefficients @ self.components).mT
