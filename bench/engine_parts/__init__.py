"""What the Engine's benchmarks share."""
