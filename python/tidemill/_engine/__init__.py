"""Training of models larger than the device: the state stays on the host and layers take turns."""
