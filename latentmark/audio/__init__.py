"""Audio arrays and signal processing, with no file I/O."""
