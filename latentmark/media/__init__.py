"""Audio and video files: finding, decoding and writing them."""
