"""Flags in, text out. Commands import JAX only once their flags are parsed."""
