"""The parts of the offline, serving and soak benchmarks."""
