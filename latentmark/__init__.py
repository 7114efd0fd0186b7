"""A keyed audio watermark that survives neural codecs."""

from latentmark.errors import LatentmarkError, WeakMarkWarning
from latentmark.keys import PUBLIC_KEY, generate_key
from latentmark.results import Detection, Segment
from latentmark.streaming import Stream
from latentmark.watermarker import Watermarker

__all__ = [
    "PUBLIC_KEY",
    "Detection",
    "LatentmarkError",
    "Segment",
    "Stream",
    "Watermarker",
    "WeakMarkWarning",
    "generate_key",
]
