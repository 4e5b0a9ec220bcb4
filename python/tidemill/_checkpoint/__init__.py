"""Saving a state: the Checkpointer, single files, and the saves that are in flight."""
