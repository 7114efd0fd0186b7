"""Runs a backend's networks over audio, and tests their output for a watermark."""
