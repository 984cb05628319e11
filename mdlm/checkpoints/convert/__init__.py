"""Imports and exports models in the Hugging Face folder format."""
