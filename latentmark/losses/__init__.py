"""Differentiable measures of detectability and of audio quality."""
