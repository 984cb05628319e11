"""Files, tokenizers, sources of rows, and the input pipeline."""
