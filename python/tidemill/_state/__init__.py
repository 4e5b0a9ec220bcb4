"""A state as a tree of plain values and tensors: flattening it, loading it, and restoring into it."""
