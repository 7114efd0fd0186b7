"""Copies metadata byte for byte from a source into an encoded file that has the same container.

FFmpeg reduces every tag format to one dictionary of strings, which loses most of it. Each module here replaces what
FFmpeg wrote by the source's own bytes, and omits only what describes the old samples or their encoding.
"""
