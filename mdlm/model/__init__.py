"""The transformer that every model type shares."""
