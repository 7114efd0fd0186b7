"""Applies a watermark pattern to audio, in blocks of bounded size."""
