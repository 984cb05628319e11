"""The command-line programs. They import JAX only after parsing their flags."""
