"""The one training loop, with its optimiser, mesh, checkpoints and logs."""
