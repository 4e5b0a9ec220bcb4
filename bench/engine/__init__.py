"""The Engine and `tidemill train` beside plain PyTorch."""
