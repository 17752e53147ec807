"""Whole trajectories, from noise to data."""
