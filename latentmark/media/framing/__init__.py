"""Splits a file into the complete files that were concatenated in it, and verifies their framing.

FFmpeg decodes everything, with its strictest checks (media.decoding). It reports the faults below at most to a log that
is global to the process, so a thread cannot observe them. Each module reads headers only, to fill one gap:

| Module                    | What FFmpeg does without it                                                           |
| ------------------------- | ------------------------------------------------------------------------------------- |
| chunked (and media.riff)  | Stops at the declared size, and accepts a truncated file                              |
| elementary, frame_headers | Fails on padding, tags and concatenation; accepts truncation; estimates the duration  |
| ogg                       | Skips a page with a wrong checksum, accepts truncation, fails on a change of codec    |
| matroska                  | Skips to the next cluster, which resembles a gap; accepts truncation; ignores CRC-32  |
| mp4                       | Reads only the first of concatenated files, and stops at a damaged fragment           |
| simple                    | Loses concatenated files; accepts truncated AU, ASF, AVI, FLV and MPEG-TS             |
"""
