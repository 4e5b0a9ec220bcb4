"""Benchmarks: each module measures tidemill beside its peers in one run. `make bench` runs them all."""
