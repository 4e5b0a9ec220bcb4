"""Python imports this as it starts, so the simulation reaches every child process with no change to it."""

from gpu_sim.activation import activate_with_torch

activate_with_torch()
