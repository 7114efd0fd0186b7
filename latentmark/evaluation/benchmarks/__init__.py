"""One module for each benchmark. Each returns a `Report`."""
