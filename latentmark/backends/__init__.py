"""One `Backend` class for each way of embedding and detecting a watermark, and the registry of their names."""
