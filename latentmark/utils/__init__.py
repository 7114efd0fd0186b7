"""File system, Hub and PyTorch utilities that know nothing of watermarks."""
