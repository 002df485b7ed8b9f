"""Turns trajectories into rewards."""
