"""The parts of the checkpoint benchmarks."""
