"""The training loop, and a recipe for each method. Only `trainer` and `run_directory` need the `train` extra."""
