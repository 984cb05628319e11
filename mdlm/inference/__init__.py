"""`LanguageModel`: prompts to tokens, batches, streaming, traces and likelihood."""
