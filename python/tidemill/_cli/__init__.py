"""The `tidemill` command. Importing any module here imports neither torch nor transformers."""
