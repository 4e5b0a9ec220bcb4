"""Saving and restoring Python and PyTorch state through the snapshot engine."""
