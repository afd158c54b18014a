"""Placement as a Gymnasium environment."""
