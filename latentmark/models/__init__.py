"""The neural networks: the waveform model, the keyed heads for codecs, and the two published keyless methods."""
