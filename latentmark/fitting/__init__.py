"""Trains, tests and caches the head that embeds chips in a frozen codec's latents."""
