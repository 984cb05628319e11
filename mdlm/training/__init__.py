"""The one training loop, with its optimiser, checkpoints and logs."""
