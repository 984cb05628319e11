"""Scores samplers and measures likelihood."""
