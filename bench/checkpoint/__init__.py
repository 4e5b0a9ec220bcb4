"""Saving and restoring beside other savers."""
