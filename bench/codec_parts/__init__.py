"""What the codec benchmarks measure (states of real models) and measure against (the peers)."""
