"""From a user's files to micro-batches: files, rows, examples, render, encode, corpus and then batches."""
