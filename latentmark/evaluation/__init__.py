"""Quality metrics, the trial runner, and the benchmarks behind `latentmark bench`."""
