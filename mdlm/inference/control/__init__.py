"""Constraints, guidance, and the search for a gap's length."""
