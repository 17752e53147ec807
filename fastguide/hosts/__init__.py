"""The adapters between a trajectory and those who own a sampling loop."""
